"""When a stream's rows pass through the row pipeline.

A function of one row runs as late as it can: `filter` as a window is filled, and `map` as a sample
is drawn, so that readers who share a lane each map only their own rows.

A batched function runs as the rows are read. Its batch is a fixed run of one shard's rows, whoever
reads it and from where, so even a function that looks at a row's neighbours gives one result on
any layout. Where lanes take turns at a shard's rows, a batch has one lane's rows of a longer run.
`filter_rows` and `map_rows` then only look up what it gave.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from lightning_sampling.cache.failures import BadRow
from lightning_sampling.errors import SamplingError
from lightning_sampling.files.formats.chunks import Bookmark
from lightning_sampling.order.integers import make_key
from lightning_sampling.sources.pipeline import BATCH_ROWS, RowPipeline
from lightning_sampling.sources.randomness import fork_generators
from lightning_sampling.streams.shards import WHOLE, Part, Shard, ShardReader


class _Processed(NamedTuple):
    """What batched functions made of a row.

    A row on which only `map` failed is kept. It holds its place in the window and gets a
    replacement, so that readers agree on the other rows even if it fails for just one of them.
    """

    verdict: bool | BadRow
    value: Any
    loaded: Any


def filter_rows(
    pipeline: RowPipeline, rows: Sequence[Any], names: Sequence[object]
) -> list[bool | BadRow]:
    """Return whether the filter keeps each row that a reader from `open_shard` gave."""
    return [row.verdict for row in rows] if pipeline.batched else pipeline.filter_rows(rows, names)


def map_rows(
    pipeline: RowPipeline, rows: Sequence[Any], names: Sequence[object], keys: Iterable[int] | None
) -> Sequence[Any]:
    """Return what `map` makes of each row that the filter kept."""
    return [row.value for row in rows] if pipeline.batched else pipeline.map_rows(rows, names, keys)


def unmapped_rows(pipeline: RowPipeline, rows: Sequence[Any]) -> Sequence[Any]:
    """Return each row that a reader from `open_shard` gave as it was loaded."""
    return [row.loaded for row in rows] if pipeline.batched else rows


def open_shard(
    shard: Shard,
    pass_index: int,
    row: int,
    bookmark: Bookmark,
    end: int | None,
    pipeline: RowPipeline,
    number: int,
    part: Part = WHOLE,
) -> ShardReader:
    """Return a reader of a shard from `row` up to `end`. `number` is the shard's in its split."""
    if pipeline.batched:
        return _BatchedReader(shard, pass_index, row, bookmark, end, pipeline, number, part)
    return ShardReader(shard, pass_index, row, bookmark, end, part)


class _BatchedReader(ShardReader):
    """Gives rows after batched functions. Its bookmark never lies past their batch's start."""

    def __init__(
        self,
        shard: Shard,
        pass_index: int,
        row: int,
        bookmark: Bookmark,
        end: int | None,
        pipeline: RowPipeline,
        number: int,
        part: Part,
    ) -> None:
        self.part, self._run = part, BATCH_ROWS * part.stride
        self._first = row - row % self._run
        # A run without `batched` may have saved a later bookmark.
        self.row, self.bookmark = row, bookmark if bookmark.row <= self._first else Bookmark()
        self._loaded = ShardReader(shard, pass_index, self._first, self.bookmark, end, part)
        self._shard, self._pipeline, self._number = shard, pipeline, number
        self._batch: list[_Processed] = []

    def take(self, wanted: int) -> list[Any]:
        rows: list[Any] = []
        end = self.row + wanted
        while self.row < end:
            if self.row >= self._loaded.row:
                first, bookmark = self._loaded.row, self._loaded.bookmark
                loaded = self._loaded.take(self._run)
                if self._loaded.row == first:
                    break
                self._first, self.bookmark = first, bookmark
                self._batch = self._process(loaded) if loaded else []
                continue
            edges = self.row, min(end, self._loaded.row)
            rows += self._batch[slice(*(len(self.part.among(self._first, at)) for at in edges))]
            self.row = edges[1]
        return rows

    def _process(self, rows: list[Any]) -> list[_Processed]:
        pipeline, numbers = self._pipeline, self.part.among(self._first, self._loaded.row)
        names = [f"{number} of {self._shard.name}" for number in numbers]
        key = make_key("batch", pipeline.where, self._number, numbers[0])
        if not (self._number or self._first):
            self._check_filter(rows, names, key)
        return list(map(_Processed, *pipeline.run_batch(rows, names, key), rows))

    def _check_filter(self, rows: list[Any], names: list[str], key: int) -> None:
        """Refuse a filter with a memory, which would lose the rows that a resume reads again."""

        def find_kept() -> list[bool]:
            with fork_generators(key):
                return [verdict is True for verdict in self._pipeline.filter_rows(rows, names)]

        if find_kept() != find_kept():
            raise SamplingError(
                f"{self._pipeline.where}.filter: keeps other rows when it is given the same "
                "batch again, so readers of the stream would disagree. Decide from the batch alone."
            )
