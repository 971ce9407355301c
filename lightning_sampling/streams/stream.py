"""A stream's shards, which of them each lane reads in each pass, and what is done to their rows."""

import heapq
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, Protocol

import numpy as np

from lightning_sampling.cache.failures import BadRow, Failures
from lightning_sampling.cache.fingerprint import fingerprint
from lightning_sampling.errors import SamplingError, join_names
from lightning_sampling.files.formats.chunks import Bookmark
from lightning_sampling.order.integers import Ints, below, ints, make_key
from lightning_sampling.order.layout import Readers
from lightning_sampling.order.permutation import full_permutation
from lightning_sampling.sources.pipeline import BATCH_ROWS, RowPipeline
from lightning_sampling.sources.replacements import exclusion_keys
from lightning_sampling.sources.source import Entries
from lightning_sampling.streams.batched import filter_rows, map_rows, open_shard
from lightning_sampling.streams.columns import ColumnarRows, concatenate_rows
from lightning_sampling.streams.division import Division, Share
from lightning_sampling.streams.shards import WHOLE, IterableShard, Part, Shard, ShardReader

MOST_ROWS_SEARCHED = 1_000_000
"""An endless stream cannot be told from a long one, so a search through it stops here."""
_SHARDS_PER_GROUP = 4
_MANY_SHARDS = 64
"""With this many shards, a single one is enough for a rank."""


@dataclass(slots=True)
class Items:
    """Rows of a stream, each with its shard and its number there.

    The three lie side by side, so that no object is made for a row. After packing, each value is a
    sample, and has a list of shards and a list of rows.
    """

    values: Sequence[Any]
    shards: Sequence[Any]
    rows: Sequence[Any]

    @classmethod
    def join(cls, runs: Sequence["Items"]) -> "Items":
        if len(runs) == 1:
            return runs[0]
        shards = list(chain.from_iterable(run.shards for run in runs))
        rows = list(chain.from_iterable(run.rows for run in runs))
        return cls(concatenate_rows([run.values for run in runs]), shards, rows)

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[tuple[Any, Any, Any]]:
        return zip(self.values, self.shards, self.rows, strict=True)

    def only(self, chosen: slice | list[int]) -> "Items":
        """Return the items at some indices."""
        return Items(*(take_from(each, chosen) for each in (self.values, self.shards, self.rows)))


def take_from(values: Sequence[Any], chosen: slice | list[int]) -> Any:
    """Return the values at a slice or a list of indices."""
    if isinstance(chosen, slice) or type(values) is ColumnarRows:
        return values[chosen]  # type: ignore[index]
    return [values[index] for index in chosen]


class Packer(Protocol):
    """Makes language-model samples of the rows of one window."""

    def __call__(
        self,
        values: list[Any],
        places: list[str],
        key: int | None,
        pass_over: Callable[[int, BadRow], object] | None,
        packed_before: Sequence[tuple[str, int, int]],
    ) -> tuple[list[tuple[Any, list[int]]], Mapping[str, int], list[int]]:
        """Return the samples, each with the indices of the values in it, the packing's stats, and
        the indices of the values that are duplicates of held-out rows.

        `pass_over` is told the index of each bad value. Without it, a bad value is an error.
        `packed_before` is the window's.
        """

    def with_padding(self, sample: Any, entries: Entries) -> Any:
        """Return a sample in which some documents have become padding."""

    def has_label(self, sample: Any) -> bool:
        """Return whether a sample has a token to train on."""

    @property
    def warn_of(self) -> Callable[[Mapping[str, int]], None]:
        """A function that warns of what the stats show."""


@dataclass(frozen=True)
class Stream:
    """The training rows of a stream, and the options by which every reader goes through them."""

    where: str
    shards: list[Shard]
    pipeline: RowPipeline
    seed: int | None
    """The seed of the shuffle. With None, the shards and their rows are read in order."""
    window: int
    """The number of rows that are shuffled together."""
    self_sharding: bool
    first_shard: int = 0
    """How many shards of the split were held out whole."""
    first_row: int = 0
    """The first row of the first shard that is not held out."""
    last_row: int | None = None
    """The row at which `limit` ends the last shard."""
    is_from_files: bool = False
    """Whether the stream was opened from a path, and so gives the same rows each time."""
    packer: Packer | None = None
    probed: dict[tuple[int, int], bool] = field(default_factory=dict)
    """What the filter said of each shard and row on which it was probed. The first pass keeps what
    it kept then, or a filter that leaves out what it has seen before would lose those rows."""

    def divide(self, real: Readers) -> Division:
        """Return how the stream is divided when it starts.

        There are as many groups as the files allow, up to one for each reader. A group needs a few
        files, or it would come round to them again long before the others. The readers of a group
        have a lane each if that saves them work, and otherwise share one.
        """
        if self.self_sharding:
            return Division(real.ranks, real.workers, *[real.ranks * real.workers] * 2)
        (ranks, workers), sizes = real.stream_layout, [shard.size or 1 for shard in self.shards]
        if self.seed is None or ranks * workers == 1:
            return Division()
        groups = min(len(sizes) // _SHARDS_PER_GROUP, ranks * workers)
        if len(sizes) >= _MANY_SHARDS:
            groups = max(groups, min(ranks, len(sizes)))
        elif self.last_row is not None:
            groups = 1  # The bytes of a shard that `limit` cuts say nothing of its rows.
        # More groups than this could not be even, since one shard alone would outweigh the others.
        groups = max(min(groups, sum(sizes) // max(sizes)), 1)
        # Readers of one lane can each map just their own rows, but cannot so pack or map a batch.
        is_costly = self.packer or (self.pipeline.batched and self.pipeline.map)
        if groups < ranks * workers and (is_costly or self._has_row_groups_for(ranks * workers)):
            return Division(ranks, workers, ranks * workers, groups)
        return Division(ranks, workers, groups, groups) if groups > 1 else Division()

    def _has_row_groups_for(self, readers: int) -> bool:
        """Return whether each reader could fetch only its own share, going by the first file."""
        row_groups = len(self.shards[0].list_row_groups()) * len(self.shards)
        return row_groups >= _SHARDS_PER_GROUP * readers

    def shards_of(self, pass_index: int, group: int, division: Division) -> list[int]:
        """Return a group's shards in one pass, in the order in which they are read.

        They are shared out evenly by bytes, since a group that runs out begins a new pass. Large
        ones are placed first, with enough noise that each pass has other shares.
        """
        if self.self_sharding:
            return [group]
        if self.seed is None:
            return list(range(len(self.shards)))
        shards = full_permutation(len(self.shards), make_key(self.seed, pass_index)).tolist()
        noise = below(1 << 16, make_key(self.seed, "share", pass_index), ints(shards)) + (1 << 16)
        sizes = {shard: self.shards[shard].size or 1 for shard in shards}
        ranked = sorted(zip(shards, noise.tolist(), strict=True), key=lambda p: -sizes[p[0]] * p[1])
        readers, group_of = division.readers_by_group, {}
        loads = [(0.0, number, 0) for number in range(division.groups)]
        for shard, _ in ranked:
            _, least, load = loads[0]
            group_of[shard], load = least, load + sizes[shard]
            heapq.heapreplace(loads, (load / readers[least], least, load))
        return [shard for shard in shards if group_of[shard] == group]

    def find_part(self, shard: int, pass_index: int, share: Share) -> Part:
        """Return the rows of a shard that one of the lanes of its group takes in a pass.

        In a file that can be entered anywhere, that is a range. In any other, the lanes take a
        row each in turn.
        """
        first, end = self.start_of(shard), self._end_of(shard)
        if share.lanes == 1:
            return Part(first, end)
        index = share.find_part(shard + pass_index)
        if not (row_groups := self.shards[shard].list_row_groups()):
            return Part(first, end, share.lanes, index)
        edges = np.cumsum([0, *row_groups])
        rows = max((int(edges[-1]) if end is None else end) - first, 0)
        begin, end = (first + rows * number // share.lanes for number in (index, index + 1))
        # A batched function's batch may begin before the range does.
        start = begin - begin % BATCH_ROWS if self.pipeline.batched else begin
        number = int(edges.searchsorted(start, "right")) - 1
        return Part(begin, end, bookmark=Bookmark(int(edges[number]), number))

    def start_of(self, shard: int) -> int:
        """Return a shard's first training row."""
        return self.first_row if shard == 0 else 0

    def _end_of(self, shard: int) -> int | None:
        """Return the row at which `limit` ends a shard, or None if the shard is read whole."""
        return self.last_row if shard == len(self.shards) - 1 else None

    def training_rows_among(self, rows: Ints) -> Ints:
        """Return those of some rows that are neither held out nor beyond `limit`.

        The rows ascend, and are numbered as `Source.excluded` numbers them.
        """
        last_shard = self.first_shard + len(self.shards) - 1
        end = (last_shard + 1, 0) if self.last_row is None else (last_shard, self.last_row)
        edges = exclusion_keys(*ints([(self.first_shard, self.first_row), end]).T)
        return rows[slice(*rows.searchsorted(edges))]

    def reader(
        self, shard: int, pass_index: int, row: int, bookmark: Bookmark, part: Part = WHOLE
    ) -> ShardReader:
        number = self.first_shard + shard
        if self.self_sharding:
            whole = self.shards[0]
            assert isinstance(whole, IterableShard)
            seeded = replace(whole, seed=make_key(whole.seed, pass_index, shard))
            return open_shard(seeded, pass_index, row, bookmark, None, self.pipeline, number)
        end = self._end_of(shard)
        return open_shard(
            self.shards[shard], pass_index, row, bookmark, end, self.pipeline, number, part
        )

    def filter_items(self, items: Items, failures: Failures) -> list[bool]:
        """Return which items the filter keeps. Bad rows are added to `failures` instead."""
        verdicts = filter_rows(self.pipeline, items.values, self.name_rows(items))
        return [
            not self.note_failure(failures, verdict, shard, row) and bool(verdict)
            for verdict, shard, row in zip(verdicts, items.shards, items.rows, strict=True)
        ]

    def map_items(self, items: Items) -> Sequence[Any]:
        """Return the items' values after `map`. A row's seed is the same in every pass."""
        if not (self.pipeline.map or self.pipeline.batched):
            return items.values
        keys = (make_key("map", self.where, shard, row) for _, shard, row in items)
        return map_rows(self.pipeline, items.values, self.name_rows(items), keys)

    def note_failure(self, failures: Failures, value: object, shard: int, row: int) -> bool:
        """Add a value to `failures` if it is a `BadRow`, and return whether it is."""
        return failures.add_if_bad(value, row, self.first_shard + shard)

    def name_rows(self, items: Items) -> list[str]:
        """Return a name for each item, as in "3 of a.jsonl"."""
        names = {shard: self.name_of(shard) for shard in set(items.shards)}
        return [f"{row} of {names[shard]}" for _, shard, row in items]

    def name_of(self, shard: int) -> str:
        return f"reader {shard}" if self.self_sharding else self.shards[shard].name

    def digest(self) -> str:
        """Return a digest of an iterable's first rows, or raise if they differ between readings."""
        shard = self.shards[0]
        if not isinstance(shard, IterableShard) or self.self_sharding or self.is_from_files:
            return ""
        first, second = (
            fingerprint(ShardReader(shard, 0, 0, Bookmark(), None).take(64)) for _ in "12"
        )
        if first != second:
            raise SamplingError(
                f"{self.where}.dataset: gives other rows each time that it is read, so readers "
                "would repeat rows and held-out ones would leak. Leave shuffling to shuffle_buffer "
                "and augmentation to transform, or set self_sharding: true."
            )
        return first

    def empty_error(self) -> SamplingError:
        """Return the error for a stream that gives a reader no sample."""
        if self.self_sharding:
            return SamplingError(
                f"{self.where}: the stream gives nothing to one of its readers. Under "
                "self_sharding each rank and worker needs rows: use fewer, or check the filter."
            )
        return empty_error(self.where, self.shards)


def empty_error(where: str, shards: list[Shard]) -> SamplingError:
    return SamplingError(
        f"{where}: the stream ({join_names((shard.name for shard in shards), 3)}) gives nothing to "
        f"train on, in a whole pass or in {MOST_ROWS_SEARCHED:,} rows on end. It is empty or has a "
        "header but no rows, or its filter, limit or hold-out leaves no rows: check those."
    )
