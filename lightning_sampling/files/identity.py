"""Make the cache key of some files, which changes whenever their rows could.

Local files are known by their bytes, since a size and a time survive a move but two files can
share them. Where hashing would cost too much, they are known by their stamps, as remote files are.
"""

from contextlib import suppress
from functools import partial
from pathlib import Path

from lightning_sampling.cache.entries import CacheError, build_entry, entry_path, is_built
from lightning_sampling.cache.fingerprint import fingerprint
from lightning_sampling.cache.manifest import content_hash
from lightning_sampling.cache.shards import Advance, CacheShard, ShardRunner
from lightning_sampling.files.data_file import DataFile
from lightning_sampling.files.formats import format_of
from lightning_sampling.files.formats.webdataset import shard_name

OPENING_BYTES = 1 << 16
"""Opening a file costs about as much as reading this many bytes."""

_READERS_REVISION = 4
"""Raise this when a reader would store something else for the same file and options."""
_ACCESS_OPTIONS = ("storage_options", "retries")
"""These decide whether a file can be read, and not what its rows are."""
_MOST_AT_EVERY_START = 4 << 20
"""The hash of more bytes than this is kept in the cache."""
_MOST_AT_FIRST_START = 1 << 30
"""More bytes than this are not hashed, unless they are about to be read anyway."""
_HASH = "hash"


def files_identity(
    files: list[DataFile], *, whole: bool = False, runner: ShardRunner | None = None
) -> str:
    """Return the cache key of these files' rows.

    `whole` says that all of the files would be read anyway, so that hashing them costs little.
    """
    remote = [file.stamp() for file in files if file.url]
    local = [file for file in files if not file.url]
    hashes = hash_local_files(local, whole=whole, runner=runner)
    known_by = fingerprint_stamps(local) if hashes is None else fingerprint(hashes)
    return fingerprint(reading_identity(files), remote, known_by)


def reading_identity(files: list[DataFile]) -> str:
    """Return a key for all that decides these files' rows besides their bytes."""
    load = sorted(
        (key, value)
        for key, value in files[0].load.items()
        if key not in _ACCESS_OPTIONS and value is not None
    )
    forms = [[f.url is None, f.suffix, f.is_compressed, dict(f.partition)] for f in files]
    # A shard's name is in its rows.
    shard_names = [shard_name(file) for file in files if format_of(file) == "webdataset"]
    return fingerprint(_READERS_REVISION, load, forms, shard_names)


def hash_local_files(
    files: list[DataFile], *, whole: bool = False, runner: ShardRunner | None = None
) -> list[str] | None:
    """Return a hash of each local file's bytes, or None if that would cost too much.

    `whole` says that all of the files would be read anyway.
    """
    cost = _hashing_cost(files)
    if cost > _MOST_AT_FIRST_START and not whole:
        return None
    if cost > _MOST_AT_EVERY_START:
        # A cache that cannot be written may still have the entries of these contents.
        with suppress(CacheError):
            return _recall_hashes(files, runner or ShardRunner())
    return list(map(_hash_file, files))


def _recall_hashes(files: list[DataFile], runner: ShardRunner) -> list[str]:
    """Return the hashes of some files from the cache, or compute them.

    Each large file has an entry of its own, so that adding a file reads no other again.
    """
    where = files[0].where
    if not is_built(where, folder := entry_path(where, "hashes", fingerprint_stamps(files))):
        parts = {
            file.path: CacheShard(
                entry_path(where, _HASH, fingerprint_stamps([file])), partial(_write_hash, file)
            )
            for file in files
            if _hashing_cost([file]) > _MOST_AT_EVERY_START
        }
        if parts:
            runner.run(runner.add_step(where, "hashing"), list(parts.values()))
        hashes = {path: (part.folder / _HASH).read_text() for path, part in parts.items()}
        text = " ".join(hashes.get(file.path) or _hash_file(file) for file in files)
        build_entry(where, folder, lambda draft: (draft / _HASH).write_text(text))
    return (folder / _HASH).read_text().split()


def _write_hash(file: DataFile, folder: Path, advance: Advance) -> None:
    (folder / _HASH).write_text(_hash_file(file))


def _hash_file(file: DataFile) -> str:
    with file.naming_errors():
        return content_hash(Path(file.path))


def _hashing_cost(files: list[DataFile]) -> int:
    return sum((file.size or 0) + OPENING_BYTES for file in files)


def fingerprint_stamps(files: list[DataFile]) -> str:
    """Return a key that changes when any of these files is written or moved."""
    return fingerprint([file.stamp() for file in files])
