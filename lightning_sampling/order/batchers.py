"""Cut what remains of an epoch's order into steps, and a step into ranks.

There is one batcher for each value of `batching`. Each is made from a cursor and a layout, holds no
position of its own, and answers for any step at once. Bucketing has its batcher in `buckets.py`.
"""

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from lightning_sampling.order.epochs import (
    EpochOrder,
    Positions,
    StageMixes,
    group_by_stage,
    sums_before,
)
from lightning_sampling.order.history import History
from lightning_sampling.order.integers import Ints, Keys, ints
from lightning_sampling.order.layout import Layout, SizesKey, global_batches, join_ranges
from lightning_sampling.order.log import unpack_ascending


class OpenWindow(NamedTuple):
    """The samples that bucketing has drawn and not yet given.

    A checkpoint holds the fields in this order.

    Attributes:
        positions: Their positions in the epoch, packed into a text.
        steps: The epoch's steps so far, which cannot be worked out from the position.
        left: A layout's key and the steps that remain on it, so that a resume need not count them.
    """

    positions: str
    steps: int
    left: tuple[str, int] | None = None

    @classmethod
    def from_plain(cls, plain: Sequence[Any]) -> "OpenWindow":
        positions, steps, left = plain
        return cls(positions, steps, left and tuple(left))


@dataclass(frozen=True)
class Cursor:
    """A place in a run's order.

    Attributes:
        position: The epoch's samples, over all ranks, that were given or are in the open window.
        size_segments: The epoch's batch-size segments since its last change, each as its global
            batch sizes and the batches passed. Under `per_source` the order depends on them.
        history: The run's changes, or None if it has only had the config's own mixture spec.
        window: The open window, under bucketing.
        steps: The epoch's steps so far, where stages set the batch size or the epoch was resized.
    """

    epoch: int = 0
    position: int = 0
    size_segments: tuple[tuple[SizesKey, int], ...] = ()
    history: History | None = None
    window: OpenWindow | None = None
    steps: int | None = None

    @property
    def point(self) -> tuple[int, int]:
        return self.epoch, self.position

    @property
    def given(self) -> int:
        """The epoch's samples so far, without those that wait in the open window."""
        return self.position - (len(unpack_ascending(self.window.positions)) if self.window else 0)

    def at_epoch(self, epoch: int) -> "Cursor":
        """Return the cursor at the start of an epoch, with the same history."""
        return Cursor(epoch, history=self.history)

    def in_epoch(self, epoch: int) -> "Cursor":
        """Return this cursor if it lies in an epoch, or else the one at that epoch's start."""
        return self if epoch == self.epoch else self.at_epoch(epoch)


class StepSamples(NamedTuple):
    """The samples of several steps, one step after the other.

    Attributes:
        rows: Each sample's number among the samples of its source.
        sizes: The number of samples in each step.
        fillers: The indices of the samples that are only there so that every rank has a batch.
        packing_seeds: Each sample's packing seed, which matters for packed sources.
    """

    sources: Ints
    draws: Ints
    rows: Ints
    sizes: Ints
    fillers: Collection[int] = ()
    packing_seeds: Keys | None = None


class Batcher(ABC):
    """The steps that remain of an epoch on one layout, numbered from 0.

    Attributes:
        count: The number of those steps.
        samples: Each source's number of samples in the whole epoch.
    """

    layout: Layout
    count: int
    samples: Ints
    epoch = 0

    @abstractmethod
    def step_samples(self, steps: Ints, rank: int | None) -> StepSamples:
        """Return a rank's samples in some ascending steps, or with None those of all ranks."""

    def first_draw(self, source: int) -> int:
        """Return a source's number of draws in the epoch before step 0."""
        return 0

    def rows_at(self, source: int, draws: Ints) -> Ints:
        """Return which of a source's samples these draws are, unless a change comes first."""
        return draws


class TrainingBatcher(Batcher):
    """The training steps from a cursor to the end of its epoch.

    Attributes:
        left_out: The number of samples in batches that are too short to run.
        steps_before: The epoch's steps before the cursor. It is None where the epoch has a fixed
            number of steps, from which these follow.
    """

    left_out: int
    steps_before: int | None = None

    def __init__(self, order: EpochOrder, layout: Layout, cursor: Cursor) -> None:
        self.order, self.layout, self.cursor = order, layout, cursor
        self.epoch, self.samples = order.epoch, order.counts

    @abstractmethod
    def drawn(self, done: int) -> Ints:
        """Return each source's number of draws in the epoch after `done` steps."""

    def given(self, done: int) -> Ints:
        """Return the same as `drawn`, without the samples that wait in an open window."""
        return self.drawn(done)

    def cursor_after(self, done: int) -> Cursor:
        """Return the cursor after `done` steps. After the last, it is in the next epoch."""
        if done >= self.count:
            return self.cursor.at_epoch(self.cursor.epoch + 1)
        return self.cursor_within(done) if done else self.cursor

    def count_steps_until(self, samples: int) -> int:
        """Return after how many steps the epoch has given some samples, or `count + 1` if never."""
        wanted = samples - self.cursor.given + self.given(0).sum()
        return bisect_left(range(self.count + 1), wanted, key=lambda done: self.given(done).sum())

    def first_draw(self, source: int) -> int:
        return int(self._drawn_at_cursor[source])

    def rows_at(self, source: int, draws: Ints) -> Ints:
        return self.order.shuffles.locate(np.full_like(draws, source), draws)[0]

    @abstractmethod
    def cursor_within(self, done: int) -> Cursor:
        """Return the cursor after one step or more. It stays in this epoch after the last."""

    def _global_batches(self, key: SizesKey) -> Ints:
        """Return each source's global batch size."""
        since_change = self.order.order_since_change
        return global_batches(key, since_change.spec.parents(since_change.names))

    @cached_property
    def _drawn_at_cursor(self) -> Ints:
        return self.drawn(0)


class MixedBatcher(TrainingBatcher):
    """Makes each global batch of the next positions of the epoch's order."""

    def __init__(
        self, order_at: Callable[[int], EpochOrder], layout: Layout, cursor: Cursor
    ) -> None:
        super().__init__(order_at(cursor.position), layout, cursor)
        self._positions = Positions(order_at)
        self.count = layout.steps(self.order.size - cursor.position)
        self.left_out = self.order.size - self._position_after(self.count)

    def step_samples(self, steps: Ints, rank: int | None) -> StepSamples:
        begins = self.cursor.position + steps * self.layout.global_batch
        sizes = np.minimum(self.layout.global_batch, self.order.size - begins)
        positions, sizes = self.layout.cut(begins, sizes, rank)
        sources, draws, rows, packing_seeds = self._positions.locate(positions)
        return StepSamples(sources, draws, rows, sizes, (), packing_seeds)

    def drawn(self, done: int) -> Ints:
        return self._positions.before(self._position_after(done))

    def cursor_within(self, done: int) -> Cursor:
        return replace(self.cursor, position=self._position_after(done))

    def _position_after(self, done: int) -> int:
        return min(self.cursor.position + done * self.layout.global_batch, self.order.size)


class PerSourceBatcher(TrainingBatcher):
    """Cuts each source's draws into global batches, and interleaves those.

    A batch's place in that interleave is its slot. A batch that is too short to run keeps its slot
    and is stepped over, so that the order of the others depends on the global batch size alone.
    """

    def __init__(self, order: EpochOrder, layout: Layout, cursor: Cursor) -> None:
        super().__init__(order, layout, cursor)
        self._sizes = self._global_batches(layout.sizes_key)
        self._ends = order.drawn + order.counts_by_stage.cumsum(axis=0)
        # The last batch-size segment goes on if its sizes are still the same.
        self._ended, self._first_slot = cursor.size_segments, 0
        if cursor.size_segments and cursor.size_segments[-1][0] == layout.sizes_key:
            self._ended, self._first_slot = cursor.size_segments[:-1], cursor.size_segments[-1][1]
        # By stage and source, the samples that the ended segments have left for this one.
        self._left = order.counts_by_stage.copy()
        for segment, (key, passed) in enumerate(self._ended):
            sizes = self._global_batches(key)
            stage, batches = self._mix_batches(sizes, segment).before(passed)
            self._left[:stage] = 0
            self._left[stage] = np.maximum(self._left[stage] - batches * sizes, 0)
        self._slots = self._mix_batches(self._sizes, len(self._ended))
        self._first_draws = order.counts - self._left.sum(axis=0) + sums_before(self._left)

        tails = self._left % self._sizes
        self._too_short = np.where(tails < layout.smallest_of(self._sizes), tails, 0)
        self._short_slots_by_stage: dict[int, Ints] = {}
        # These two count steps from the start of the batch-size segment, and not from the cursor.
        self._step_starts = self._slots.starts - sums_before((self._too_short > 0).sum(axis=1))
        ((stage, _, slot),) = group_by_stage(self._slots.starts, ints([self._first_slot]))
        stepped_over = self._short_slots(stage).searchsorted(slot)
        self._first_step = int(self._step_starts[stage] + slot[0] - stepped_over[0])
        self.count = int(self._step_starts[-1]) - self._first_step
        self.left_out = int(self._too_short.sum())

    def step_samples(self, steps: Ints, rank: int | None) -> StepSamples:
        stages, sources, batches = self._slots.locate(self._slots_of(steps))
        left = self._left[stages, sources] - batches * self._sizes[sources]
        begins = self._ends[stages, sources] - left
        draws, sizes = self.layout.cut(begins, np.minimum(self._sizes[sources], left), rank)
        sources = np.repeat(sources, sizes)
        rows, packing_seeds = self.order.shuffles.locate(sources, draws)
        return StepSamples(sources, draws, rows, sizes, (), packing_seeds)

    def drawn(self, done: int) -> Ints:
        stage, batches = self._slots.before(self._slots_passed(done))
        draws = np.minimum(batches * self._sizes, self._left[stage])
        return ints(self._first_draws[stage] + draws)

    def cursor_within(self, done: int) -> Cursor:
        segment = self.layout.sizes_key, self._slots_passed(done)
        position = self.order.start + int((self.drawn(done) - self.order.drawn).sum())
        return replace(self.cursor, position=position, size_segments=(*self._ended, segment))

    def _mix_batches(self, sizes: Ints, segment: int) -> StageMixes:
        """Interleave the batches that the samples left make at these global batch sizes."""
        return StageMixes(self.order, -(-self._left // sizes), segment)

    def _short_slots(self, stage: int) -> Ints:
        """Return the slots, counted within a stage, whose batches are too short to run."""
        if stage not in self._short_slots_by_stage:
            is_short = self._too_short[stage] > 0
            slots = self._slots[stage].last_positions()[is_short] if is_short.any() else ints([])
            self._short_slots_by_stage[stage] = np.sort(slots)
        return self._short_slots_by_stage[stage]

    def _slots_of(self, steps: Ints) -> Ints:
        """Return the slot of each step."""
        slots = np.empty_like(steps)
        for stage, chosen, inside in group_by_stage(self._step_starts, self._first_step + steps):
            short = self._short_slots(stage)
            stepped_over = (short - np.arange(len(short))).searchsorted(inside, "right")
            slots[chosen] = self._slots.starts[stage] + inside + stepped_over
        return slots

    def _slots_passed(self, done: int) -> int:
        """Return how many slots of this batch-size segment are passed after `done` steps."""
        return int(self._slots_of(ints([done - 1]))[0]) + 1 if done else self._first_slot


class QuotaBatcher(TrainingBatcher):
    """Gives every rank's batch a set number of samples of each source.

    The epoch is a sequence of such batches, and a step takes one for each rank. A last step that
    lacks some is filled up with the first samples of the next epoch.
    """

    def __init__(self, order: EpochOrder, layout: Layout, cursor: Cursor) -> None:
        super().__init__(order, layout, cursor)
        (stage,), ranks = order.order_since_change.spec.stages, layout.world_size
        self._quotas = order.order_since_change.by_source_number(
            list(map(int, stage.weights.values()))
        )
        self._batch_size = int(self._quotas.sum())
        self._first_batch = (cursor.position - order.start) // self._batch_size
        batches = -(-(order.size - cursor.position) // self._batch_size)
        self.count = batches // ranks if layout.drop_last else -(-batches // ranks)
        self.steps_before = -(-cursor.position // (self._batch_size * ranks))
        self.left_out = max(batches - self.count * ranks, 0) * self._batch_size
        self.samples = np.maximum(order.counts, self.drawn(self.count))

    def step_samples(self, steps: Ints, rank: int | None) -> StepSamples:
        ranks = np.arange(self.layout.world_size) if rank is None else ints([rank])
        batches = (self._first_batch + steps[:, None] * self.layout.world_size + ranks).ravel()
        # Sources come in the order of their names. Their numbers move when one leaves the config.
        numbers = self.order.order_since_change.numbers
        quotas = self._quotas[numbers]
        counts = np.tile(quotas, len(batches))
        sources = np.tile(numbers, len(batches)).repeat(counts)
        draws = join_ranges((self.order.drawn[numbers] + batches[:, None] * quotas).ravel(), counts)
        beyond = draws - self.order.counts[sources]
        within, fillers = np.flatnonzero(beyond < 0), np.flatnonzero(beyond >= 0)
        rows, seeds = np.empty_like(draws), np.empty(len(draws), np.uint64)
        if len(within):
            rows[within], seeds[within] = self.order.shuffles.locate(sources[within], draws[within])
        if len(fillers):
            shuffles = self._next_epoch.shuffles
            rows[fillers], seeds[fillers] = shuffles.locate(sources[fillers], beyond[fillers])
        sizes = np.full(len(steps), len(draws) // len(steps))
        return StepSamples(sources, draws, rows, sizes, fillers.tolist(), seeds)

    def drawn(self, done: int) -> Ints:
        batches = self._first_batch + done * self.layout.world_size
        return ints(self.order.drawn + batches * self._quotas)

    @cached_property
    def _next_epoch(self) -> EpochOrder:
        return EpochOrder(self.order.order_since_change, self.epoch + 1)

    def cursor_within(self, done: int) -> Cursor:
        passed = done * self.layout.world_size * self._batch_size
        return replace(self.cursor, position=self.cursor.position + passed)
