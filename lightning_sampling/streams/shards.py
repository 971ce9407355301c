"""The shards of a stream, which are the pieces that can be read on their own.

A shard is a file, one shard of a `datasets.IterableDataset`, or the whole of any other iterable.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, count, islice
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from torch.utils.data._utils import worker

from lightning_sampling.cache.failures import attempt_each
from lightning_sampling.cache.mapped import FileWatcher
from lightning_sampling.cache.rows import plain_columns
from lightning_sampling.cache.stored import Batch, features_of, make_row_decoder
from lightning_sampling.config.datasets import is_instance_of
from lightning_sampling.errors import SamplingError, describe_cause, safe_cause
from lightning_sampling.files.data_file import DataFile
from lightning_sampling.files.formats import format_of, read_chunks
from lightning_sampling.files.formats.chunks import Bookmark, Chunk
from lightning_sampling.files.formats.columnar import count_row_group_rows
from lightning_sampling.order.integers import make_key
from lightning_sampling.sources.randomness import fork_generators
from lightning_sampling.sources.selection import row_error
from lightning_sampling.streams.columns import ColumnarRows, concatenate_rows

if TYPE_CHECKING:
    import datasets

_CHUNK_ROWS = 64
_ROW_BY_ROW = {
    "ExamplesIterable", "ArrowExamplesIterable", "RebatchedArrowExamplesIterable",
    "MappedExamplesIterable", "FilteredExamplesIterable", "FormattedExamplesIterable",
    "SelectColumnsIterable",
}  # fmt: skip


class Shard(Protocol):
    """One piece of a stream."""

    @property
    def where(self) -> str: ...

    @property
    def name(self) -> str: ...

    @property
    def size(self) -> int | None:
        """The shard's size in bytes, if that is known."""

    def chunks(self, start: Bookmark, pass_index: int) -> Iterator[Chunk]:
        """Yield the shard's rows in chunks, from a bookmark on."""

    def list_row_groups(self) -> list[int]:
        """Return the rows in each of the shard's row groups, or nothing if it is not Parquet."""


@dataclass(frozen=True)
class FileShard:
    """A data file as a shard."""

    file: DataFile

    @property
    def where(self) -> str:
        return self.file.where

    @property
    def name(self) -> str:
        return self.file.name

    @property
    def size(self) -> int | None:
        return self.file.size

    def chunks(self, start: Bookmark, pass_index: int) -> Iterator[Chunk]:
        return read_chunks(self.file, start, whole=False)

    def list_row_groups(self) -> list[int]:
        return self._row_groups

    @cached_property
    def _row_groups(self) -> list[int]:
        return count_row_group_rows(self.file) if format_of(self.file) == "parquet" else []


@dataclass(frozen=True)
class IterableShard:
    """A user's iterable, or one shard of it.

    Every reader must see the same rows in the same order, unless the iterable shards itself. So it
    runs with seeded generators, and is not told that it is in a worker. The seed is the same in
    every pass, or other rows would come first and the held-out ones would be trained on.
    """

    where: str
    name: str
    dataset: Any
    seed: int
    self_sharding: bool = False
    shard: int | None = None
    size: int | None = None
    files: FileWatcher | None = None

    def chunks(self, start: Bookmark, pass_index: int) -> Iterator[Chunk]:
        rows, done = self._rows(pass_index), 0
        for number in count():
            chunk: list[Any] = []
            if self.files:
                self.files.sweep()
            try:
                with fork_generators(make_key(self.seed, number)), self._worker_hidden():
                    chunk.extend(islice(rows, _CHUNK_ROWS))
            except Exception as error:
                raise SamplingError(
                    f"{self.where}: {self.name}, row {done + len(chunk)}: reading it failed with "
                    f"{describe_cause(error)}"
                ) from safe_cause(error)
            if not chunk:
                return
            done += len(chunk)
            yield Chunk(chunk)

    def list_row_groups(self) -> list[int]:
        return []

    def _rows(self, pass_index: int) -> Iterator[Any]:
        dataset = self.dataset
        if self.shard is not None:
            dataset = dataset.shard(dataset.num_shards, self.shard)
        elif self.self_sharding and hasattr(dataset, "set_epoch"):
            dataset.set_epoch(pass_index)
        yield from dataset

    @contextmanager
    def _worker_hidden(self) -> Iterator[None]:
        info = worker._worker_info
        worker._worker_info = info if self.self_sharding else None
        try:
            yield
        finally:
            worker._worker_info = info


def iterable_shards(
    where: str, dataset: Any, seed: int, self_sharding: bool, paths: list[str]
) -> list[Shard]:
    """Return the shards of a user's iterable. `paths` are the local files that it reads."""
    files = FileWatcher(where, [(0, paths)], is_mapped_for_good=False) if paths else None
    if is_instance_of(dataset, "datasets.IterableDataset") and not self_sharding:
        if getattr(dataset, "_distributed", None):
            raise SamplingError(
                f"{where}.dataset: is already split by node, and would be split again. Pass the "
                "whole dataset, or set self_sharding: true."
            )
        if _shards_stand_alone(dataset):
            return [
                IterableShard(
                    where,
                    f"shard {shard}",
                    dataset,
                    make_key(seed, shard),
                    shard=shard,
                    files=files,
                )
                for shard in range(dataset.num_shards)
            ]
    return [IterableShard(where, type(dataset).__name__, dataset, seed, self_sharding, files=files)]


def _shards_stand_alone(dataset: datasets.IterableDataset) -> bool:
    """Return whether the shards add up to the rows, unlike after `skip`, `take` or numbering."""
    link = getattr(dataset, "_ex_iterable", None)
    while type(link).__name__ in _ROW_BY_ROW and not getattr(link, "with_indices", False):
        if (link := getattr(link, "ex_iterable", None)) is None:
            return True
    return False


class Part(NamedTuple):
    """A lane's rows in one shard: those of a range whose number is `offset` modulo `stride`."""

    begin: int = 0
    end: int | None = None
    stride: int = 1
    offset: int = 0
    bookmark: Bookmark = Bookmark()
    """A bookmark at or before `begin`."""

    def among(self, begin: int, end: int) -> range:
        """Return the numbers of the part's rows in a range that lies within its own."""
        return range(begin + (self.offset - begin) % self.stride, end, self.stride)


WHOLE = Part()


class ShardReader:
    """Reads one shard row by row, and always knows the last bookmark before its next row.

    It gives only the rows of its `part`. Those in between still count among the rows taken.
    """

    def __init__(
        self,
        shard: Shard,
        pass_index: int,
        row: int,
        bookmark: Bookmark,
        end: int | None,
        part: Part = WHOLE,
    ) -> None:
        self.row, self.bookmark, self.part = row, bookmark, part
        self._shard, self._chunks = shard, shard.chunks(bookmark, pass_index)
        self._end = end
        self._chunk: Any = []
        self._chunk_row = bookmark.row

    def take(self, wanted: int) -> list[Any]:
        """Return the next rows, and fewer only at the shard's end. Any may be a `BadRow`."""
        return list(chain.from_iterable(map(self._rows_of, self._runs(wanted))))

    def take_columns(self, wanted: int) -> Sequence[Any]:
        """Return the same rows as `take`, but as `ColumnarRows` if the shard stores columns."""
        return concatenate_rows(
            [self._columns_of(run) or self._rows_of(run) for run in self._runs(wanted)]
        )

    def _runs(self, wanted: int) -> Iterator[Batch]:
        """Yield the next rows in runs. While a run is in use, `row` is where it was taken from."""
        end = self.row + wanted if self._end is None else min(self.row + wanted, self._end)
        while self.row < end:
            begin = self.row - self._chunk_row
            if begin >= len(self._chunk):
                if (chunk := next(self._chunks, None)) is None:
                    break
                self._chunk_row += len(self._chunk)
                self._chunk, self.bookmark = chunk.rows, chunk.bookmark or self.bookmark
                continue
            taken = self._chunk[begin : begin + end - self.row]
            if own := self.part.among(self.row, self.row + len(taken)):
                yield taken[own.start - self.row :: own.step]
            self.row += len(taken)

    def _columns_of(self, batch: Batch) -> ColumnarRows | None:
        if isinstance(batch, list):
            return None
        features = features_of(batch.schema) or {}
        return ColumnarRows.of(batch) if len(plain_columns(features)) == len(features) else None

    def _rows_of(self, batch: Batch) -> list[Any]:
        if isinstance(batch, list):
            return batch
        to_rows = make_row_decoder(batch.schema)

        def read(some: slice) -> list[Any]:
            try:
                return to_rows(batch[some])
            except Exception as error:
                own = self.part.among(self.row, self.row)
                row = f"{own.start + (some.start or 0) * own.step} of {self._shard.name}"
                raise row_error(self._shard.where, row, "reading it", error) from safe_cause(error)

        return attempt_each(read, len(batch))
