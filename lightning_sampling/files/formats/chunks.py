"""The chunks of rows that every reader yields, and the bookmarks from which it can resume."""

from collections.abc import Mapping
from typing import NamedTuple

from lightning_sampling.cache.stored import Batch
from lightning_sampling.files.formats.cell_types import ColumnSummary

CHUNK_BYTES = 1 << 20


class Bookmark(NamedTuple):
    """A point from which a reader can resume without parsing what comes before it.

    Checkpoints of streams hold bookmarks, so the meaning of these fields must never change.
    """

    row: int = 0
    """The number of rows before this point."""
    offset: int = 0
    """A byte of the decompressed file, or the number of a Parquet row group."""
    line: int = 0
    """The number of lines before this point, for error messages."""


class Chunk(NamedTuple):
    """Consecutive rows of one file."""

    rows: Batch
    bookmark: Bookmark | None = None
    """The position of the first row, if the reader can resume there."""
    columns: Mapping[str, ColumnSummary] | None = None
    """What a CSV file's cells say of each column. Only an empty last chunk carries this."""
