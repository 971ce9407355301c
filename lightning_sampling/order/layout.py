"""The batch sizes and ranks of a run, and how a global batch is cut among the ranks.

>>> positions, sizes = Layout(batch_size=3, world_size=2).cut(ints([0, 6]), ints([6, 3]), rank=1)
>>> positions.tolist(), sizes.tolist()
([3, 4, 5, 8], [3, 1])
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from lightning_sampling.order.integers import Ints, ints

SizesKey = int | str
"""The sources' global batch sizes: the one that all have, or else a JSON text that lists them."""


class Buckets(NamedTuple):
    """The windows of `bucketing` or of a `Rule`. A checkpoint holds the fields in this order."""

    max_total: float | None
    window: int
    digests: tuple[tuple[str, str], ...] = ()
    """Each source's name and a digest of its lengths and values, which a lookup compares."""


class Rule(NamedTuple):
    """How `distinct_by` or `class_batches` cuts a window. A checkpoint holds these in this order.

    Attributes:
        is_sorted: Whether the samples are sorted by length first, under `bucketing`.
        class_rows: The rows of each class under `class_batches`, or 0 under `distinct_by`.
        fewest_classes: The number of classes in the source that has the fewest.
    """

    is_sorted: bool
    class_rows: int = 0
    fewest_classes: int = 0


class StageSize(NamedTuple):
    """The `batch_size` of a stage. A checkpoint holds the fields in this order.

    A stage at an optimizer step has neither start. The history says where the run has reached it.
    """

    from_epoch: int | None
    from_sample: int | None
    batch_size: int


class Readers(NamedTuple):
    """The processes that read a stream, as one rank sees them."""

    rank: int
    ranks: int
    workers: int
    """The readers on each rank. Without workers, the rank's own process counts as one."""
    stream_layout: tuple[int, int]
    """The ranks and workers among which a stream that starts now is divided."""
    step_sizes: tuple[int, ...]
    """The sizes that a whole global batch may have."""


@dataclass(frozen=True)
class Layout:
    """All that decides how an order is cut into batches.

    Attributes:
        batch_size: The number of different samples in one rank's batch.
        workers: The number of workers on each rank. It decides no step.
        own_sizes: The name and `batch_size` of each source that has its own, under `per_source`.
        repeats: How often each sample comes in a row. The order is the same for any number.
        max_rows: The most different samples in one rank's batch, under `buckets.max_total`.
        stage_sizes: The batch sizes that take the place of `batch_size` in the course of the run.
        rule: How `distinct_by` or `class_batches` cuts the windows.
        stream_ranks: The ranks of `stream_layout`, if they are not the real ones and decide which
            short batches run.
        stream_layout: The ranks and workers that streams are divided among, if not the real ones.
    """

    batch_size: int
    world_size: int = 1
    drop_last: bool = False
    workers: int = field(default=0, compare=False)
    own_sizes: tuple[tuple[str, int], ...] = ()
    buckets: Buckets | None = None
    repeats: int = 1
    max_rows: int | None = None
    stage_sizes: tuple[StageSize, ...] = ()
    rule: Rule | None = None
    stream_ranks: int | None = None
    stream_layout: tuple[int, int] | None = field(default=None, compare=False)

    @property
    def plain(self) -> tuple[Any, ...]:
        """The layout without its workers, as values that `json` can write."""
        extras: tuple[Any, ...] = self.own_sizes, self.buckets
        extras += self.repeats, self.max_rows, self.stage_sizes, self.rule, self.stream_ranks
        # Checkpoints of earlier releases are compared with this, and hold fewer values.
        if extras[2:] == (1, None, (), None, None):
            extras = extras[:2] if self.own_sizes or self.buckets else ()
        return self.batch_size, self.world_size, self.drop_last, *extras

    @classmethod
    def from_plain(cls, plain: Sequence[Any]) -> "Layout":
        size, ranks, drop_last, *extras = plain
        own_sizes, buckets, *others = extras or ([], None)
        if buckets:
            buckets = Buckets(buckets[0], buckets[1], tuple(map(tuple, buckets[2])))
        layout = cls(size, ranks, drop_last, 0, tuple(map(tuple, own_sizes)), buckets, *others)
        stage_sizes = tuple(map(StageSize._make, layout.stage_sizes))
        return replace(layout, stage_sizes=stage_sizes, rule=layout.rule and Rule(*layout.rule))

    @property
    def has_varying_steps(self) -> bool:
        """Whether an epoch's steps can be counted only by cutting all of its windows."""
        return bool(self.rule or (self.buckets and self.buckets.max_total))

    @property
    def batch_sizes(self) -> list[int]:
        """All batch sizes that the run may have, apart from the sources' own."""
        return [self.batch_size, *(stage.batch_size for stage in self.stage_sizes)]

    @property
    def rows_per_batch(self) -> int:
        """The samples in one rank's batch, with their repeats. This is the user's `batch_size`."""
        return self.batch_size * self.repeats

    @property
    def global_batch(self) -> int:
        return self.batch_size * self.world_size

    @property
    def sizes_key(self) -> SizesKey:
        """The global batch sizes, in the form that `global_batches` reads."""
        own = {name: size * self.world_size for name, size in self.own_sizes}
        return json.dumps([self.global_batch, own]) if own else self.global_batch

    @property
    def smallest_batch(self) -> int:
        """The fewest samples that a global batch needs. A shorter one is left out."""
        return self.global_batch if self.drop_last else self.stream_ranks or self.world_size

    def smallest_of(self, global_batches: Ints) -> Ints:
        """Return the fewest samples that a batch needs, for each of these global batch sizes."""
        return (
            global_batches if self.drop_last else np.full_like(global_batches, self.smallest_batch)
        )

    def readers(self, rank: int) -> Readers:
        real = self.world_size, max(self.workers, 1)
        return Readers(rank, *real, self.stream_layout or real, self.step_sizes)

    @property
    def step_sizes(self) -> tuple[int, ...]:
        """All sizes that a whole global batch may have."""
        sizes = *self.batch_sizes, *dict(self.own_sizes).values()
        return tuple(size * self.world_size for size in sizes)

    def split(self, sizes: Ints) -> Ints:
        """Return how many samples of each global batch each rank gets, as a row for each batch.

        Where the real ranks and `stream_ranks` divide each other, a short batch is first split
        among the latter. A rank thus keeps to the lanes that it has open, but may get no sample.
        """
        ranks, among = self.world_size, self.stream_ranks or self.world_size
        if ranks % among == 0:
            return sizes_by_rank(sizes_by_rank(sizes, among), ranks // among).reshape(-1, ranks)
        parts = sizes_by_rank(sizes, ranks if among % ranks else among)
        return ints(parts.reshape(len(sizes), ranks, -1).sum(axis=2))

    def first_rank_with(self, rank: int) -> int:
        """Return the first of the real ranks that `split` has share samples with this one."""
        each, rest = divmod(self.world_size, self.stream_ranks or self.world_size)
        return 0 if rest else rank - rank % each

    def steps(self, samples: int) -> int:
        """Return the number of steps that this many samples make."""
        whole, rest = divmod(samples, self.global_batch)
        return whole + (rest >= self.smallest_batch)

    def cut(self, begins: Ints, sizes: Ints, rank: int | None) -> tuple[Ints, Ints]:
        """Return a rank's positions in some global batches, and how many it has in each.

        The batches are the ranges [begin, begin + size). With no rank, they are returned whole.
        """
        if rank is not None:
            each, extra = np.divmod(sizes, self.world_size)
            begins, sizes = begins + rank * each + np.minimum(rank, extra), each + (rank < extra)
        return join_ranges(begins, sizes), sizes


def global_batches(key: SizesKey, names: Sequence[str]) -> Ints:
    """Return the global batch size of each named source. A partition goes by its parent's name."""
    usual, own = json.loads(key) if isinstance(key, str) else (key, dict[str, int]())
    return ints([own.get(name, usual) for name in names])


def sizes_by_rank(sizes: Ints, ranks: int) -> Ints:
    """Return the size of every rank's part of each global batch, as `Layout.cut` makes them."""
    each, extra = np.divmod(sizes[:, None], ranks)
    return ints(each + (np.arange(ranks) < extra)).ravel()


def join_ranges(begins: Ints, sizes: Ints) -> Ints:
    """Return the numbers in the ranges [begin, begin + size), one range after the other."""
    shifts = (begins - sizes.cumsum() + sizes).repeat(sizes)
    return ints(shifts + np.arange(len(shifts)))
