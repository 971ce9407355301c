"""What a checkpoint knows of each file, so that it can tell a changed file from a moved one.

A local file is known by its size and its bytes: all of them where that is cheap, and otherwise
those at its two ends. A remote file is known by its size and by the version that its server gives,
so that nothing is downloaded.

>>> old = [FileRecord("a.csv", 5, "x"), FileRecord("b.csv", 5, "y")]
>>> describe_changed_files(old, [FileRecord("1.csv", 5, "x"), FileRecord("2.csv", 5, "y")])
>>> describe_changed_files(old, [FileRecord("a.csv", 5, "x"), FileRecord("b.csv", 5, "z")])
'b.csv has changed'
"""

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

import xxhash

from lightning_sampling.cache.entries import CacheError, cached_value
from lightning_sampling.errors import join_names
from lightning_sampling.files.data_file import DataFile
from lightning_sampling.files.identity import fingerprint_stamps, hash_local_files

_END_BYTES = 1 << 14
_MOST_OPENED_FILES = 20_000
"""Of more files than this, such as a folder of pictures, only evenly spaced ones are opened."""
_MOST_OPENED_AT_EVERY_START = 64
_MOST_RECORDS = 1024
"""More files than this are recorded in runs, so that a checkpoint does not grow with them."""


class FileRecord(NamedTuple):
    """One file, or a run of files. A checksum that is not known is empty.

    A checkpoint holds the fields in this order.
    """

    name: str
    size: int | None
    ends: str = ""
    """A checksum of the first and last bytes."""
    whole: str = ""
    """A checksum of all bytes."""
    address: str = ""
    """A checksum of a remote file's address."""
    version: str = ""
    """A checksum of its version, which means something only at that address."""

    def differs(self, other: "FileRecord") -> bool:
        """Return whether two files are known to differ."""
        pairs = [(self.size, other.size), (self.ends, other.ends), (self.whole, other.whole)]
        if self.address == other.address:
            pairs.append((self.version, other.version))
        return any(own != theirs for own, theirs in pairs if {own, theirs}.isdisjoint((None, "")))

    def is_same(self, other: "FileRecord") -> bool:
        """Return whether two files are known to be the same."""
        pairs = (self.ends, other.ends), (self.whole, other.whole), (self.address, other.address)
        return any(own and own == theirs for own, theirs in pairs) and not self.differs(other)


class FileIndex:
    """Finds, among many files, those that are known to be the same as another."""

    def __init__(self, records: Iterable[FileRecord]) -> None:
        self._by_checksum = defaultdict[str, list[tuple[int, FileRecord]]](list)
        for number, record in enumerate(records):
            self._by_checksum[record.ends or record.address].append((number, record))

    def find(self, record: FileRecord) -> list[int]:
        """Return the numbers of the files that are the same as this one."""
        checksum = record.ends or record.address
        candidates = self._by_checksum.get(checksum, ()) if checksum else ()
        return [number for number, other in candidates if record.is_same(other)]


def record_files(named: Sequence[tuple[str, DataFile]], *, is_read_whole: bool) -> list[FileRecord]:
    """Return a record of each named file. `is_read_whole` says that setup has hashed them all."""
    local = [file for _, file in named if not file.url]
    wholes = iter(hash_local_files(local, whole=is_read_whole) or ())
    ends = iter(_hash_ends_of_all(local))
    return [
        FileRecord(name, file.size, "", "", _checksum(file.address), _checksum(file.version))
        if file.url
        else FileRecord(name, file.size, next(ends), next(wholes, "")[:16])
        for name, file in named
    ]


def join_into_runs(records: Sequence[FileRecord]) -> list[FileRecord]:
    """Return the records as a checkpoint holds them: one for each run, if the files are many."""
    length = -(-len(records) // _MOST_RECORDS)
    if length <= 1:
        return list(records)
    runs = []
    for begin in range(0, len(records), length):
        names, sizes, ends, *others = zip(*records[begin : begin + length], strict=True)
        # Not every file has been opened, so the sizes must show a change of order too.
        checksums = [_checksum(*map(str, sizes), *ends), *(_checksum(*each) for each in others)]
        name = f"one of the files from {names[0]} to {names[-1]}"
        runs.append(FileRecord(name, sum(filter(None, sizes)), *checksums))
    return runs


def describe_changed_files(old: Sequence[FileRecord], new: Sequence[FileRecord]) -> str | None:
    """Say how a list of files has changed, or return None if it has at most moved."""
    is_in_order = len(old) == len(new) and not any(map(FileRecord.differs, old, new))
    if is_in_order and not _has_remote_file_moved(old, new):
        return None
    old_by_name, new_names = {file.name: file for file in old}, {file.name for file in new}
    old_index, new_index = FileIndex(old), FileIndex(new)
    unknown = [file for file in new if not old_index.find(file)]
    changes = [
        f"{file.name} has changed"
        for file in unknown
        if file.name in old_by_name and file.differs(old_by_name[file.name])
    ]
    changes += [f"{file.name} is new" for file in unknown if file.name not in old_by_name]
    gone = (file for file in old if file.name not in new_names and not new_index.find(file))
    changes += [f"{file.name} is gone" for file in gone]
    if changes:
        return join_names(changes, 3)
    renamed = [file.name for file in new if file.name not in old_by_name]
    moved = (now.name for before, now in zip(old, new, strict=False) if not now.is_same(before))
    return f"the files have another order or number, from {join_names(renamed or moved, 3)}"


def _has_remote_file_moved(old: Sequence[FileRecord], new: Sequence[FileRecord]) -> bool:
    """Return whether an address or a version that both lists have is at other places in them."""

    def find_places(records: Sequence[FileRecord]) -> dict[str, list[int]]:
        places = defaultdict(list)
        for number, record in enumerate(records):
            for checksum in filter(None, (record.address, record.version)):
                places[checksum].append(number)
        return places

    before, now = find_places(old), find_places(new)
    return any(before[checksum] != now[checksum] for checksum in before.keys() & now.keys())


def _hash_ends_of_all(files: list[DataFile]) -> list[str]:
    step = len(files) // _MOST_OPENED_FILES + 1

    def compute() -> list[str]:
        return ["" if number % step else _hash_ends(file) for number, file in enumerate(files)]

    if len(files) > _MOST_OPENED_AT_EVERY_START:
        with suppress(CacheError):
            key = f"{len(files)} {fingerprint_stamps(files[::step])}"
            return cached_value(files[0].where, "ends", key, compute)
    return compute()


def _hash_ends(file: DataFile) -> str:
    with file.naming_errors(), open(file.path, "rb") as stream:
        start = stream.read(_END_BYTES)
        stream.seek(-min(_END_BYTES, file.size or 0), os.SEEK_END)
        return xxhash.xxh3_64_hexdigest(start + stream.read())


def _checksum(*texts: str) -> str:
    """Return a checksum of some texts, which is empty if they all are."""
    joined = "\0".join(texts).encode(errors="surrogatepass")
    return xxhash.xxh3_64_hexdigest(joined) if any(texts) else ""
