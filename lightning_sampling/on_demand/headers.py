"""Fetch the headers and footers that setup needs once, and keep them in the cache."""

from collections.abc import Callable
from typing import TypeVar

from lightning_sampling.cache.entries import cached_value
from lightning_sampling.cache.fingerprint import fingerprint
from lightning_sampling.files.data_file import DataFile
from lightning_sampling.files.formats.token_layouts import HeaderReader
from lightning_sampling.files.spans import SpanFile

T = TypeVar("T")


def block_file_key(file: DataFile) -> str:
    """Return a cache key that changes with the file. Raise if the file can't be read in blocks."""
    if file.is_compressed or file.size is None:
        problem = "is compressed whole" if file.is_compressed else "has no known size"
        raise file.whole_file_error(problem)
    return fingerprint(file.stamp())


def recall_header(file: DataFile, key: str, read: Callable[[SpanFile], T]) -> T:
    """Return what `read` takes from a file. `key` must cover the file's stamp and what is read."""

    def fetch() -> T:
        with file.open_ranges() as stream:
            return read(stream)

    return cached_value(file.where, "header", key, fetch)


class RangedHeaderReader(HeaderReader):
    """Reads headers and indexes by ranges, without copying their files."""

    def size(self, file: DataFile) -> int:
        block_file_key(file)
        return file.size or 0

    def read(self, file: DataFile, begin: int, end: int) -> bytes:
        key = fingerprint(block_file_key(file), begin, end)
        return recall_header(file, key, lambda stream: stream.read_range(begin, end))
