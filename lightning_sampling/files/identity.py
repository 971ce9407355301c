"""What tells the cache that files are still the ones that it has read.

Local files are known by their bytes, since a size and a time survive a move but two files can
share them. Where reading would cost too much, they are known by their place and all their times.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from lightning_sampling.errors import SamplingError, cause
from lightning_sampling.files.data_file import DataFile
from lightning_sampling.files.formats import format_of
from lightning_sampling.files.formats.webdataset import shard_name
from lightning_sampling.storage.cache import remembered
from lightning_sampling.storage.fingerprint import fingerprint
from lightning_sampling.storage.manifest import content_hash

T = TypeVar("T")

_ACCESS = ("storage_options", "retries")
"""Options that decide whether a file can be read, and not what its rows are."""
_OPENING = 1 << 16
"""Opening a file counts as reading this many bytes."""
_MOST_AT_EVERY_START = 4 << 20
_MOST_AT_FIRST_START = 1 << 30


def files_identity(files: list[DataFile], *, whole: bool = False) -> str:
    """`whole` says that all of the files would be read anyway, so hashing them costs little."""
    given = files[0].load.items()
    load = sorted((key, value) for key, value in given if key not in _ACCESS and value is not None)
    forms = [[f.url is None, f.suffix, f.is_compressed, dict(f.partition)] for f in files]
    # A shard's name is in its rows.
    forms += [[shard_name(f)] for f in files if format_of(f) == "webdataset"]
    remote = [(f.address, f.size, f.version) for f in files if f.url]
    return fingerprint(load, forms, remote, _local([f for f in files if not f.url], whole))


def _local(files: list[DataFile], whole: bool) -> str:
    def contents() -> str:
        return fingerprint([_asked(content_hash, file) for file in files])

    cost = sum((file.size or 0) + _OPENING for file in files)
    if cost <= _MOST_AT_EVERY_START:
        return contents()
    # No program can set ctime, so it tells of a write that kept the size and mtime.
    stats = ((file.path, _asked(os.stat, file)) for file in files)
    state = fingerprint([(p, s.st_size, s.st_mtime_ns, s.st_ctime_ns, s.st_ino) for p, s in stats])
    if cost > _MOST_AT_FIRST_START and not whole:
        return state
    # A cache that cannot be written may still have the entries of these contents.
    with suppress(SamplingError):
        return remembered(files[0].where, "contents", state, contents)
    return contents()


def _asked(question: Callable[[Path], T], file: DataFile) -> T:
    try:
        return question(Path(file.path))
    except OSError as error:
        raise file.error(
            f"cannot be read ({cause(error)}). Check that it is there, and its permissions."
        ) from error
