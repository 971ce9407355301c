"""What tells the cache that files are still the ones that it has read.

Local files are known by their bytes, since a size and a time survive a move but two files can
share them. Where reading would cost too much, they are known by their place and all their times.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from lightning_sampling.errors import cause
from lightning_sampling.files.data_file import DataFile
from lightning_sampling.files.formats import format_of
from lightning_sampling.files.formats.webdataset import shard_name
from lightning_sampling.storage.cache import CacheError, entry, filled, is_filled
from lightning_sampling.storage.fingerprint import fingerprint
from lightning_sampling.storage.manifest import content_hash
from lightning_sampling.storage.parts import Advance, Part, Runner

T = TypeVar("T")

_ACCESS = ("storage_options", "retries")
"""Options that decide whether a file can be read, and not what its rows are."""
_OPENING = 1 << 16
"""Opening a file counts as reading this many bytes."""
_MOST_AT_EVERY_START = 4 << 20
_MOST_AT_FIRST_START = 1 << 30
_HASH = "hash"


def files_identity(
    files: list[DataFile], *, whole: bool = False, runner: Runner | None = None
) -> str:
    """`whole` says that all of the files would be read anyway, so hashing them costs little."""
    given = files[0].load.items()
    load = sorted((key, value) for key, value in given if key not in _ACCESS and value is not None)
    forms = [[f.url is None, f.suffix, f.is_compressed, dict(f.partition)] for f in files]
    # A shard's name is in its rows.
    forms += [[shard_name(f)] for f in files if format_of(f) == "webdataset"]
    remote = [(f.address, f.size, f.version) for f in files if f.url]
    local = _local([file for file in files if not file.url], whole, runner or Runner())
    return fingerprint(load, forms, remote, local)


def _local(files: list[DataFile], whole: bool, runner: Runner) -> str:
    if (cost := _cost(files)) > _MOST_AT_FIRST_START and not whole:
        return _state(files)
    if cost > _MOST_AT_EVERY_START:
        # A cache that cannot be written may still have the entries of these contents.
        with suppress(CacheError):
            return _remembered(files, runner)
    return fingerprint([_asked(content_hash, file) for file in files])


def _remembered(files: list[DataFile], runner: Runner) -> str:
    """Each large file is a part, so that to add a file reads no other again."""
    where = files[0].where
    if not is_filled(where, folder := entry(where, "contents", _state(files))):
        large = [file for file in files if _cost([file]) > _MOST_AT_EVERY_START]
        parts = {f.path: Part(entry(where, _HASH, _state([f])), partial(_hash, f)) for f in large}
        if parts:
            runner.run(runner.work(where, "hashing"), list(parts.values()))
        hashes = {path: (part.folder / _HASH).read_text() for path, part in parts.items()}
        digest = fingerprint([hashes.get(f.path) or _asked(content_hash, f) for f in files])
        filled(where, folder, lambda draft: (draft / _HASH).write_text(digest))
    return (folder / _HASH).read_text()


def _hash(file: DataFile, folder: Path, advance: Advance) -> None:
    (folder / _HASH).write_text(_asked(content_hash, file))


def _cost(files: list[DataFile]) -> int:
    return sum((file.size or 0) + _OPENING for file in files)


def _state(files: list[DataFile]) -> str:
    # No program can set ctime, so it tells of a write that kept the size and mtime.
    stats = ((file.path, _asked(os.stat, file)) for file in files)
    return fingerprint([(p, s.st_size, s.st_mtime_ns, s.st_ctime_ns, s.st_ino) for p, s in stats])


def _asked(question: Callable[[Path], T], file: DataFile) -> T:
    try:
        return question(Path(file.path))
    except OSError as error:
        raise file.error(
            f"cannot be read ({cause(error)}). Check that it is there, and its permissions."
        ) from error
