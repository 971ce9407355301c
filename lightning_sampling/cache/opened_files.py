"""Notice when a file changes that a user's function read as it ran, such as a blocklist.

The files are recorded under the function's fingerprint, and not under an entry's key, since a
function may read a file once and then use it for many entries. When one of them has changed, the
function gets the next revision, which has its own records and its own entries.

    opened = OpenedFiles.of("sources.web", function_key, function)
    with opened.recording():
        build(entry_path("sources.web", "kept", fingerprint(opened.key, rows)))
"""

import functools
import json
import os
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from lightning_sampling.cache.entries import explain_os_errors
from lightning_sampling.cache.fingerprint import ONE_RUN, find_memoized, fingerprint
from lightning_sampling.cache.folders import cache_root, make_private_folder
from lightning_sampling.cache.manifest import content_hash

_MOST_HASHED_FILES, _MOST_HASHED_BYTES = 16, 1 << 24
"""A few small files are known by their bytes, and any others by their size and time."""
_LISTING_EVENTS = "os.listdir", "os.scandir"
_EVENTS = frozenset({"open", "sqlite3.connect", *_LISTING_EVENTS})


@dataclass
class _Recording:
    stamps: dict[str, str] = field(default_factory=dict)
    written: set[str] = field(default_factory=set)


_recording: ContextVar[_Recording | None] = ContextVar("recording", default=None)
_recorded: set[Path] = set()
"""The folders of the revisions for which this process has begun to record."""


class OpenedFiles(NamedTuple):
    """The records of the files that one revision of a function has read."""

    where: str
    key: str
    """The function's fingerprint with its revision, for the keys of its entries."""
    function: object = None

    @classmethod
    def of(cls, where: str, function_key: str, function: object) -> "OpenedFiles":
        """Return the first revision whose files are all as they were."""
        revisions = (cls(where, fingerprint(function_key, number), function) for number in count())
        return next(revision for revision in revisions if revision._is_current())

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Record the files that this thread reads, except for Python's own modules."""
        _add_audit_hook()
        if self._folder not in _recorded:
            _recorded.add(self._folder)
            # A memoized loader may have read its file already, and would not open it again.
            for memoized in find_memoized(self.function):
                memoized.cache_clear()
        token = _recording.set(own := _Recording())
        try:
            yield
        finally:
            _recording.reset(token)
            stamps = {path: stamp for path, stamp in own.stamps.items() if path not in own.written}
            if stamps and not self.key.startswith(ONE_RUN):
                self._save(json.dumps(stamps))

    @property
    def _folder(self) -> Path:
        return cache_root() / "opened" / self.key

    def _save(self, text: str) -> None:
        record = self._folder / f"{xxhash.xxh3_128_hexdigest(text.encode())}.json"
        with explain_os_errors(self.where, cache_root()):
            if not record.exists():
                make_private_folder(self._folder.parent)
                self._folder.mkdir(exist_ok=True)
                (draft := self._folder / uuid.uuid4().hex).write_text(text)
                draft.replace(record)

    def _is_current(self) -> bool:
        try:
            records = (json.loads(file.read_text()) for file in self._folder.glob("*.json"))
            stamps = {pair for record in records for pair in record.items()}
        except ValueError:
            return False
        return all(_stamp(path, stamp.startswith("bytes")) == stamp for path, stamp in stamps)


@functools.cache
def _add_audit_hook() -> None:
    sys.addaudithook(_note_event)


def _note_event(event: str, arguments: tuple[Any, ...]) -> None:
    """Note a file that is being opened. Once added, this hook sees all of Python's events."""
    if event not in _EVENTS or (own := _recording.get()) is None:
        return
    if not isinstance(arguments[0], str | bytes | os.PathLike):
        return
    path = os.fsdecode(arguments[0])
    if event == "open" and arguments[2] & (os.O_WRONLY | os.O_CREAT | os.O_TRUNC):
        own.written.add(path)
    elif path not in own.stamps and _may_hold_data(path, is_listed=event in _LISTING_EVENTS):
        token = _recording.set(None)
        try:
            own.stamps[path] = _stamp(path, len(own.stamps) < _MOST_HASHED_FILES)
        finally:
            _recording.reset(token)


def _may_hold_data(path: str, *, is_listed: bool) -> bool:
    """Return whether a path is the user's, and no part of Python, the system or the cache."""
    whole = os.path.abspath(path)
    if is_listed:
        # Importing a module lists the folders that Python searches.
        if whole in map(os.path.abspath, sys.path) or os.path.exists(f"{whole}/__init__.py"):
            return False
    elif os.path.isdir(whole):
        return False
    own = os.path.dirname(os.__file__), "/proc", "/sys", "/dev/null", cache_root()
    is_code = whole.endswith((".py", ".pyc")) or "site-packages" in whole or "__pycache__" in whole
    return not (is_code or f"{whole}{os.sep}".startswith(tuple(f"{each}{os.sep}" for each in own)))


def _stamp(path: str, may_hash: bool) -> str:
    """Return a text that changes with a file's contents, or with the names in a folder."""
    with suppress(OSError, ValueError):
        if os.path.isdir(path):
            return f"names {fingerprint(sorted(os.listdir(path)))}"
        if os.path.isfile(path):
            stat = os.stat(path)
            if may_hash and stat.st_size <= _MOST_HASHED_BYTES:
                return f"bytes {content_hash(Path(path))}"
            return f"time {stat.st_size} {stat.st_mtime_ns}"
    return "absent"
