"""What every reader yields."""

from collections.abc import Mapping
from typing import NamedTuple

from lightning_sampling.storage.stored import Batch

CHUNK_BYTES = 1 << 20


class Bookmark(NamedTuple):
    """A point from which a reader can go on without parsing what is before it."""

    row: int = 0
    offset: int = 0
    """A byte of the decompressed file, or a Parquet row group."""
    line: int = 0


class Chunk(NamedTuple):
    rows: Batch
    bookmark: Bookmark | None = None
    """Of the first row, where there can be one."""
    texts: Mapping[str, bool] | None = None
    """After a whole table's last row: for each column, whether some cell can only be text."""


START_OVER = Bookmark(row=-1)
"""On a chunk with no rows, it takes back all before it. Only a reader of a whole file gives one."""
