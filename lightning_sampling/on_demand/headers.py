"""What setup reads of a file, which is fetched once and then kept in the cache."""

import os
from collections.abc import Callable
from typing import TypeVar

from lightning_sampling.files.data_file import DataFile
from lightning_sampling.files.formats.token_layouts import Bytes
from lightning_sampling.files.spans import SpanFile
from lightning_sampling.storage.cache import remembered
from lightning_sampling.storage.fingerprint import fingerprint

T = TypeVar("T")


def stamp(file: DataFile) -> str:
    """Changes when the file does, and is known without reading it."""
    if file.is_compressed or file.size is None:
        problem = (
            "is compressed whole" if file.is_compressed else "has no size that its server tells"
        )
        raise file.error(
            f"{problem}, so no block can be fetched from it. Remove on_demand, or store it plain."
        )
    # No program can set ctime, so it tells of a write that kept the size and mtime.
    changed = None if file.url else os.stat(file.path).st_ctime_ns
    return fingerprint(file.address, file.size, file.version, changed)


def header(file: DataFile, key: str, read: Callable[[SpanFile], T]) -> T:
    """`key` stands for the file's stamp and for what is read."""

    def fetch() -> T:
        with file.open_ranges() as stream:
            return read(stream)

    return remembered(file.where, "header", key, fetch)


class RangedBytes(Bytes):
    def size(self, file: DataFile) -> int:
        stamp(file)
        return file.size or 0

    def read(self, file: DataFile, begin: int, end: int) -> bytes:
        key = fingerprint(stamp(file), begin, end)
        return header(file, key, lambda stream: stream.between(begin, end))
