"""An open split, sized or streamed, before any option has been applied to its rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from lightning_sampling.cache.failures import BadRow, Failure
from lightning_sampling.cache.rows import Rows
from lightning_sampling.files.data_file import DataFile
from lightning_sampling.files.formats.chunks import Bookmark
from lightning_sampling.files.identity import files_identity
from lightning_sampling.mixture.overlap import Extent
from lightning_sampling.mixture.row_ranges import RowRange
from lightning_sampling.sources.classes import Classes
from lightning_sampling.sources.selection import evenly_spaced
from lightning_sampling.streams.shards import Shard, ShardReader


@dataclass(frozen=True, kw_only=True)
class _Split:
    """What sized and streamed splits have in common."""

    is_table: bool
    """Whether Arrow's types shaped the rows."""
    files: list[DataFile] | None = None
    """The files, where our own readers open them."""
    extents: Sequence[Extent] = ()
    """Where the rows come from, so that an overlap with another split can be found."""
    list_ranges: Callable[[], list[RowRange]] = list
    """Returns the file of each row. It is a function since a folder may have millions."""
    classes: Callable[[], Classes] = dict
    """Returns the names of the classes. It is a function since that may take a request."""
    is_custom: bool = False
    """Whether reading a row runs the user's code."""
    is_read_whole: bool = False
    """Whether setup reads every byte of the files, so that hashing them costs little."""


@dataclass(frozen=True)
class SizedSplit(_Split):
    """A split with a length and random access."""

    rows: Rows
    leftover_tokens: int = 0
    """The tokens at the ends of token files, which fill no row."""
    unparsed: Sequence[Failure] = ()
    """The rows that could not be parsed. They keep their numbers."""
    spans: Sequence[tuple[int, int]] | None = None
    """The ranges of `rows` that belong to the split, if it is a slice."""
    columns: Sequence[str] | None = None
    """The names of the columns, where they are known without reading a row."""

    @property
    def size(self) -> int:
        return len(self.rows)

    @property
    def stored_identity(self) -> str | None:
        """A cache key for the rows as they are stored, if there is a cheap one."""
        return self.rows.stored_identity

    def sample_rows(self, most: int) -> list[Any]:
        """Return a few rows as loaded, from all over the split."""
        return self.rows.read(evenly_spaced(len(self.rows), most))


@dataclass(frozen=True)
class StreamedSplit(_Split):
    """A split that can only be read from start to end."""

    shards: list[Shard]
    count_rows: Callable[[], int | None]
    """Returns the number of rows that the metadata gives, if any. It may be slow."""
    size: None = field(default=None, init=False)
    spans: None = field(default=None, init=False)

    @property
    def stored_identity(self) -> str | None:
        """A cache key for the rows. An iterable has none, since nothing tells when it changes."""
        return files_identity(self.files) if self.files else None

    def sample_rows(self, most: int) -> list[Any]:
        """Return a few rows as loaded, from the start of the split."""
        rows = ShardReader(self.shards[0], 0, 0, Bookmark(), None).take(most)
        return [row for row in rows if type(row) is not BadRow]


Split = SizedSplit | StreamedSplit
