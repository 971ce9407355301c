"""Read remote files so that a dropped connection or a busy server does not end the run.

fsspec's HTTP files do not retry. The retries of `datasets` skip a plain server's 5xx answers, wait
a fixed time and cannot be set for one source. So the retry is here, below decompression, where a
read can resume at the very byte that it had reached.
"""

import logging
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from email.utils import mktime_tz, parsedate_tz
from typing import Any, NamedTuple, TypeVar

from lightning_sampling.cache.versions import FileVersion
from lightning_sampling.errors import describe_cause, escape_controls
from lightning_sampling.files.raw import VersionedFile
from lightning_sampling.redaction import redact

T = TypeVar("T")

_FIRST_WAIT, _LONGEST_WAIT = 0.25, 30.0
_MOST_ASKED_WAITS = 20
"""A wait that a busy server asks for is no failure, and does not use up `load.retries`."""
_STALL_SECONDS = 20.0
READ_TIMEOUT = 60.0
"""The seconds of silence after which a request fails, and is tried again."""

log = logging.getLogger(__name__)


class ErrorResponse(NamedTuple):
    """The status and headers with which a server refused a request."""

    status: int
    headers: Mapping[str, str]


def call_with_retries(action: Callable[[], T], label: str, retries: int) -> T:
    """Return the result of an action, retrying it with growing waits after transient errors."""
    failures = asked_waits = 0
    while True:
        try:
            with _logging_stall(label):
                return action()
        except Exception as error:
            if not (retries and _is_transient(error)):
                raise
            asked = _read_asked_wait(error)
            wait = max(min(_FIRST_WAIT * 2**failures, _LONGEST_WAIT), asked)
            is_free = asked > 0 and is_rate_limit(error) and asked_waits < _MOST_ASKED_WAITS
            if failures == retries and not is_free:
                raise
            failures, asked_waits = failures + (not is_free), asked_waits + is_free
            _log(f"{label}: {describe_error(error)}. Trying again in {wait:.3g} s.")
            time.sleep(wait)


def is_rate_limit(error: BaseException) -> bool:
    return (answer := find_error_response(error)) is not None and answer.status == 429


@contextmanager
def _logging_stall(label: str) -> Iterator[None]:
    message = f"{label}: the server has not answered in full for {_STALL_SECONDS:g} s. Waiting."
    timer = threading.Timer(_STALL_SECONDS, _log, [message])
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        # A thread that is still there when workers are forked could leave them a held lock.
        timer.join()


def _log(message: str) -> None:
    log.warning(escape_controls(redact(message)))


def describe_error(error: BaseException) -> str:
    """Return a short reason for a failed read, which is the server's status if there is one."""
    if answer := find_error_response(error):
        return f"the server answered {answer.status}" + (
            ", too many requests" * is_rate_limit(error)
        )
    return describe_cause(error.__cause__ or error)


def find_error_response(error: BaseException | None) -> ErrorResponse | None:
    """Return the HTTP refusal behind an error, if any. Each client library keeps it elsewhere."""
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
        return ErrorResponse(status, headers or {})
    return find_error_response(error.__cause__)


def _is_transient(error: BaseException) -> bool:
    if answer := find_error_response(error):
        return answer.status >= 500 or answer.status in (408, 429)
    lasting = FileNotFoundError, PermissionError, ValueError, TypeError, ImportError
    is_denial = re.search("Credential|Authentication|error_perm", type(error).__name__)
    return not (isinstance(error, lasting) or is_denial)


def _read_asked_wait(error: BaseException) -> float:
    """Return the seconds that a server asks to wait, in `Retry-After` or the Hub's `RateLimit`."""
    answer = find_error_response(error)
    headers = {name.lower(): value for name, value in answer.headers.items()} if answer else {}
    asked = headers.get("retry-after", "").strip()
    if re.fullmatch(r"\d+(\.\d*)?", asked):
        return float(asked)
    if date := parsedate_tz(asked):
        return mktime_tz(date) - time.time()
    resets = re.findall(r"\br=0\s*;\s*t=(\d+)", headers.get("ratelimit", ""))
    return max(map(float, resets), default=0.0)


class RemoteFile(VersionedFile):
    """A file on a server. Subclasses fetch the bytes, and this class retries them.

    `label` opens the log line of each retry.
    """

    def __init__(self, fs: Any, path: str, version: FileVersion, label: str, retries: int) -> None:
        super().__init__(path, version)
        self._fs, self._label, self._retries = fs, label, retries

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
                self._disconnect()
                # A link that cuts long replies may still carry short ones.
                wanted = max(wanted // 2, 1)
                raise

        data = call_with_retries(attempt, self._label, self._retries)
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def close(self) -> None:
        self._disconnect()
        super().close()

    def _check_reply(self, size: int | None, info: Mapping[str, Any]) -> None:
        self._check_version(FileVersion.from_info(size, info, self._version))

    def _fetch(self, wanted: int) -> bytes:
        """Return up to `wanted` bytes from the position on, having checked their version."""
        raise NotImplementedError

    def _disconnect(self) -> None:
        """Forget the connection, so that the next read makes another."""
        raise NotImplementedError


class FsspecFile(RemoteFile):
    """A file on any fsspec file system. Its version is looked up by a request of its own."""

    _file: Any = None

    def _fetch(self, wanted: int) -> bytes:
        """Read the next bytes, and raise if the file has changed since setup."""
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
        self._check_reply(info.get("size"), info)

    def _disconnect(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            with suppress(Exception):
                file.close()


def is_web(url: str) -> bool:
    return url.startswith(("http://", "https://"))
