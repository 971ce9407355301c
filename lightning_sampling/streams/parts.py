"""The pieces of a stream that can be read on their own: files, shards, or a whole iterable."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, count, islice
from typing import Any, Protocol

import datasets
from torch.utils.data._utils import worker

from lightning_sampling.errors import SamplingError, cause, harmless
from lightning_sampling.files.data_file import DataFile
from lightning_sampling.files.formats import read_chunks
from lightning_sampling.files.formats.chunks import Bookmark, Chunk
from lightning_sampling.plan.integers import make_key
from lightning_sampling.sources.randomness import borrowed
from lightning_sampling.sources.selection import row_error
from lightning_sampling.storage.failures import attempt_each
from lightning_sampling.storage.mapped import MappedFiles
from lightning_sampling.storage.rows import undecoded
from lightning_sampling.storage.stored import Batch, features_of, row_maker
from lightning_sampling.streams.columns import Columns, joined

_CHUNK_ROWS = 64
_ROW_BY_ROW = {
    "ExamplesIterable", "ArrowExamplesIterable", "RebatchedArrowExamplesIterable",
    "MappedExamplesIterable", "FilteredExamplesIterable", "FormattedExamplesIterable",
    "SelectColumnsIterable",
}  # fmt: skip


class Part(Protocol):
    @property
    def where(self) -> str: ...

    @property
    def name(self) -> str: ...

    @property
    def size(self) -> int | None:
        """In bytes, where known."""

    def chunks(self, start: Bookmark, lap: int) -> Iterator[Chunk]: ...


@dataclass(frozen=True)
class FilePart:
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

    def chunks(self, start: Bookmark, lap: int) -> Iterator[Chunk]:
        return read_chunks(self.file, start, whole=False)


@dataclass(frozen=True)
class IterablePart:
    """Every reader of this part must see the same rows in the same order, unless it shards itself.

    So it runs with seeded generators, and is not told that it is in a worker. The seed is the same
    in every pass, or other rows would come first and the held-out ones would be trained on.
    """

    where: str
    name: str
    dataset: Any
    seed: int
    self_sharding: bool = False
    shard: int | None = None
    size: int | None = None
    files: MappedFiles | None = None

    def chunks(self, start: Bookmark, lap: int) -> Iterator[Chunk]:
        rows, done = self._rows(lap), 0
        for number in count():
            chunk: list[Any] = []
            if self.files:
                self.files.sweep()
            try:
                with borrowed(make_key(self.seed, number)), self._worker_hidden():
                    chunk.extend(islice(rows, _CHUNK_ROWS))
            except Exception as error:
                raise SamplingError(
                    f"{self.where}: {self.name}, row {done + len(chunk)}: reading it failed with "
                    f"{cause(error)}"
                ) from harmless(error)
            if not chunk:
                return
            done += len(chunk)
            yield Chunk(chunk)

    def _rows(self, lap: int) -> Iterator[Any]:
        dataset = self.dataset
        if self.shard is not None:
            dataset = dataset.shard(dataset.num_shards, self.shard)
        elif self.self_sharding and hasattr(dataset, "set_epoch"):
            dataset.set_epoch(lap)
        yield from dataset

    @contextmanager
    def _worker_hidden(self) -> Iterator[None]:
        info = worker._worker_info
        worker._worker_info = info if self.self_sharding else None
        try:
            yield
        finally:
            worker._worker_info = info


def iterable_parts(
    where: str, dataset: Any, seed: int, self_sharding: bool, paths: list[str]
) -> list[Part]:
    """`paths` are the local files that it is known to read."""
    files = MappedFiles(where, [(0, paths)], is_mapped_for_good=False) if paths else None
    if isinstance(dataset, datasets.IterableDataset) and not self_sharding:
        if getattr(dataset, "_distributed", None):
            raise SamplingError(
                f"{where}.dataset: is already split by node, and would be split again. Pass the "
                "whole dataset, or set self_sharding: true."
            )
        if _shards_stand_alone(dataset):
            return [
                IterablePart(
                    where,
                    f"shard {shard}",
                    dataset,
                    make_key(seed, shard),
                    shard=shard,
                    files=files,
                )
                for shard in range(dataset.num_shards)
            ]
    return [IterablePart(where, type(dataset).__name__, dataset, seed, self_sharding, files=files)]


def _shards_stand_alone(dataset: datasets.IterableDataset) -> bool:
    """After `skip`, `take` or numbering, a dataset's shards no longer add up to its rows."""
    link = getattr(dataset, "_ex_iterable", None)
    while type(link).__name__ in _ROW_BY_ROW and not getattr(link, "with_indices", False):
        if (link := getattr(link, "ex_iterable", None)) is None:
            return True
    return False


class PartReader:
    """Reads one part row by row, and always knows the last bookmark before its next row."""

    def __init__(self, part: Part, lap: int, row: int, bookmark: Bookmark, end: int | None) -> None:
        self.row, self.bookmark = row, bookmark
        self._part, self._chunks = part, part.chunks(bookmark, lap)
        self._end = end
        self._chunk: Any = []
        self._chunk_row = bookmark.row

    def take(self, wanted: int) -> list[Any]:
        """The next rows. There are fewer than wanted only at the part's end. Any may be bad."""
        return list(chain.from_iterable(map(self._rows_of, self._runs(wanted))))

    def take_columns(self, wanted: int) -> Sequence[Any]:
        """The same rows, as `Columns` where the part has those."""
        return joined([self._columns_of(run) or self._rows_of(run) for run in self._runs(wanted)])

    def _runs(self, wanted: int) -> Iterator[Batch]:
        """`row` is that of the run in hand."""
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
            yield taken
            self.row += len(taken)

    def _columns_of(self, batch: Batch) -> Columns | None:
        if isinstance(batch, list):
            return None
        features = features_of(batch.schema) or {}
        return Columns.of(batch) if len(undecoded(features)) == len(features) else None

    def _rows_of(self, batch: Batch) -> list[Any]:
        if isinstance(batch, list):
            return batch
        to_rows = row_maker(batch.schema)

        def read(some: slice) -> list[Any]:
            try:
                return to_rows(batch[some])
            except Exception as error:
                row = f"{self.row + (some.start or 0)} of {self._part.name}"
                raise row_error(self._part.where, row, "reading it", error) from harmless(error)

        return attempt_each(read, len(batch))
