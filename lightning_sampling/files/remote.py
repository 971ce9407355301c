"""Remote reads that survive a dropped connection or a busy server.

fsspec's HTTP files do not retry, and the retries of `datasets` skip a plain server's 5xx answers,
wait a fixed time and cannot be set for one source. So the retry is here, below decompression, where
a read can go on at the very byte that it had reached.
"""

import io
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from lightning_sampling.errors import cause, printable

T = TypeVar("T")

_FIRST_WAIT, _LONGEST_WAIT = 0.25, 30.0

log = logging.getLogger(__name__)


def retrying(action: Callable[[], T], what: str, retries: int) -> T:
    for attempt in range(retries):
        try:
            return action()
        except Exception as error:
            if not _may_pass(error):
                raise
            wait = min(_FIRST_WAIT * 2**attempt, _LONGEST_WAIT)
            log.warning(printable(f"{what}: {describe(error)}. Trying again in {wait:g} s."))
            time.sleep(wait)
    return action()


def describe(error: BaseException) -> str:
    """The reason without the URL, whose query may hold a signature."""
    error = error.__cause__ or error
    status = getattr(error, "status", None)
    return f"the server answered {status}" if isinstance(status, int) else cause(error)


def _may_pass(error: BaseException) -> bool:
    status = getattr(error, "status", None)
    if isinstance(status, int):
        return status >= 500 or status in (408, 429)
    if isinstance(error, FileNotFoundError) and type(error.__cause__).__module__.startswith(
        "aiohttp"
    ):
        # fsspec reports every HTTP failure as a missing file.
        return _may_pass(error.__cause__ or error)
    lasting = FileNotFoundError, PermissionError, ValueError, TypeError, ImportError
    return not isinstance(error, lasting) and "Credential" not in type(error).__name__


class RetryingFile(io.RawIOBase):
    def __init__(
        self, open_file: Callable[..., Any], size: int | None, what: str, retries: int
    ) -> None:
        self._open_file, self._size, self._what, self._retries = open_file, size, what, retries
        self._file: Any = None
        self._position = self._file_position = 0
        self._has_ranges = size is not None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_END and self._size is None:
            raise OSError("the server does not give the file's size, which this format needs")
        self._position = offset + (0, self._position, self._size or 0)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        wanted = (
            len(buffer) if self._size is None else min(len(buffer), self._size - self._position)
        )
        if wanted <= 0:
            return 0

        def attempt() -> bytes:
            nonlocal wanted
            try:
                return self._read(wanted)
            except Exception:
                self._drop()
                # A link that cuts long replies may still carry short ones.
                wanted = max(wanted // 2, 1)
                raise

        data = retrying(attempt, self._what, self._retries)
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def close(self) -> None:
        self._drop()
        super().close()

    def _read(self, wanted: int) -> bytes:
        if self._has_ranges:
            try:
                self._file = self._file or self._open_file(size=self._size, cache_type="none")
                self._file.seek(self._position)
                return self._checked(self._file.read(wanted))
            except ValueError:
                # How fsspec says that a server ignores ranges.
                self._has_ranges = False
                self._drop()
        if self._file is None or self._file_position > self._position:
            self._drop()
            self._file, self._file_position = self._open_file(block_size=0), 0
        while (gap := self._position - self._file_position) > 0:
            if not (skipped := self._file.read(min(gap, 1 << 20))):
                raise ConnectionError("the reply ended early")
            self._file_position += len(skipped)
        data = self._checked(self._file.read(wanted))
        self._file_position += len(data)
        return data

    def _checked(self, data: bytes) -> bytes:
        if not data and self._size is not None:
            raise ConnectionError("the reply ended early")
        return data

    def _drop(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            with suppress(Exception):
                file.close()
