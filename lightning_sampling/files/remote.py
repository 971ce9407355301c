"""Remote reads that survive a dropped connection or a busy server.

fsspec's HTTP files do not retry, and the retries of `datasets` skip a plain server's 5xx answers,
wait a fixed time and cannot be set for one source. So the retry is here, below decompression, where
a read can go on at the very byte that it had reached.
"""

import logging
import re
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import datetime
from email.utils import mktime_tz, parsedate_tz
from typing import Any, NamedTuple, TypeVar

from lightning_sampling.errors import cause, printable
from lightning_sampling.files.raw import RawFile, check_unchanged
from lightning_sampling.redaction import scrubbed

T = TypeVar("T")

_FIRST_WAIT, _LONGEST_WAIT = 0.25, 30.0
_LONGEST_ASKED_WAIT = 300.0
"""The other ranks wait too, and NCCL gives up after ten minutes."""
_VERSION_KEYS = (
    "ETag", "md5Hash", "generation", "etag", "blob_id", "xet_hash", "CRC",
    "Last-Modified", "LastModified", "mtime", "modify", "created",
)  # fmt: skip
"""Those that follow the content come before those that follow the clock."""

log = logging.getLogger(__name__)


class Answer(NamedTuple):
    status: int
    headers: Mapping[str, str]


def retrying(action: Callable[[], T], what: str, retries: int) -> T:
    for attempt in range(retries):
        try:
            return action()
        except Exception as error:
            if not _may_pass(error):
                raise
            wait = max(min(_FIRST_WAIT * 2**attempt, _LONGEST_WAIT), _asked_wait(error))
            message = f"{what}: {describe(error)}. Trying again in {wait:.3g} s."
            log.warning(printable(scrubbed(message)))
            time.sleep(wait)
    return action()


def describe(error: BaseException) -> str:
    if answer := answer_in(error):
        return f"the server answered {answer.status}"
    return cause(error.__cause__ or error)


def answer_in(error: BaseException | None) -> Answer | None:
    """The server's refusal behind an error. Each client keeps it in a place of its own."""
    if error is None:
        return None
    response: Any = getattr(error, "response", None)
    if isinstance(response, Mapping):
        metadata = response.get("ResponseMetadata", {})
        status, headers = metadata.get("HTTPStatusCode"), metadata.get("HTTPHeaders")
    else:
        holder = error if response is None else response
        # gcsfs says `code`, but so does aiohttp's parser, of a reply that was merely cut short.
        name = "code" if type(error).__name__ == "HttpError" else "status_code"
        status = getattr(holder, "status", None) or getattr(holder, name, None)
        headers = getattr(holder, "headers", None)
    if isinstance(status, int) and 400 <= status < 600:
        return Answer(status, headers or {})
    return answer_in(error.__cause__)


def _may_pass(error: BaseException) -> bool:
    if answer := answer_in(error):
        return answer.status >= 500 or answer.status in (408, 429)
    lasting = FileNotFoundError, PermissionError, ValueError, TypeError, ImportError
    is_denial = re.search("Credential|Authentication|error_perm", type(error).__name__)
    return not (isinstance(error, lasting) or is_denial)


def _asked_wait(error: BaseException) -> float:
    """`Retry-After` gives seconds or a date."""
    answer, wait = answer_in(error), 0.0
    asked = answer.headers.get("retry-after", "").strip() if answer else ""
    if re.fullmatch(r"\d+(\.\d*)?", asked):
        wait = float(asked)
    elif date := parsedate_tz(asked):
        wait = mktime_tz(date) - time.time()
    return min(wait, _LONGEST_ASKED_WAIT)


def versions_in(info: Mapping[str, Any]) -> dict[str, str]:
    """Each sign of a file's version, spelled alike whether a listing or a read gave it."""
    found = {}
    for key in _VERSION_KEYS:
        if value := info.get(key):
            value = value.timestamp() if isinstance(value, datetime) else value
            found[key] = f"{key} " + str(value).removeprefix("W/").strip('"')
    return found


class RemoteFile(RawFile):
    """Retries `_fetch`, which reads at the position and checks what it has read."""

    def __init__(
        self, fs: Any, path: str, size: int | None, version: str, what: str, retries: int
    ) -> None:
        super().__init__(size)
        self._fs, self._path, self._version = fs, path, version
        self._what, self._retries = what, retries

    def readinto(self, buffer: Any) -> int:
        wanted = (
            len(buffer) if self._size is None else min(len(buffer), self._size - self._position)
        )
        if wanted <= 0:
            return 0

        def attempt() -> bytes:
            nonlocal wanted
            try:
                if not (data := self._fetch(wanted)) and self._size is not None:
                    raise ConnectionError("the reply ended early")
                return data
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

    def _check(self, size: int | None, info: Mapping[str, Any]) -> None:
        version = versions_in(info).get(self._version.partition(" ")[0], self._version)
        check_unchanged(self._size, size, version == self._version)

    def _fetch(self, wanted: int) -> bytes:
        raise NotImplementedError

    def _drop(self) -> None:
        """Forget the connection, so that the next read makes another."""
        raise NotImplementedError


class StoredFile(RemoteFile):
    """On any file system of fsspec."""

    _file: Any = None

    def _fetch(self, wanted: int) -> bytes:
        is_new = self._file is None
        try:
            if is_new:
                self._forget_info()
                self._file = self._fs.open(self._path, "rb", cache_type="none")
            self._file.seek(self._position)
            data: bytes = self._file.read(wanted)
        except Exception:
            # A change makes a read fail in many ways, and no retry mends it.
            with suppress(OSError):
                self._check_info()
            raise
        # s3fs itself makes each read depend on the version that it opened.
        if is_new or "s3a" not in self._fs.protocol:
            self._check_info()
        return data

    def _forget_info(self) -> None:
        self._fs.invalidate_cache(self._path)
        self._fs.invalidate_cache(self._path.rpartition("/")[0])

    def _check_info(self) -> None:
        self._forget_info()
        info = self._fs.info(self._path)
        self._check(info.get("size"), info)

    def _drop(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            with suppress(Exception):
                file.close()


class PinnedFile(StoredFile):
    """At a commit, where it cannot change. Asking after each read would use up the Hub's quota."""

    def _forget_info(self) -> None:
        pass

    def _check_info(self) -> None:
        pass
