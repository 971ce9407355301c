"""Cut what remains of an epoch's order into steps, and a step into ranks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from lightning_sampling.plan.history import History
from lightning_sampling.plan.integers import Ints, Keys, ints
from lightning_sampling.plan.interleave import Interleave
from lightning_sampling.plan.layout import Layout, SizesKey, global_batches
from lightning_sampling.plan.order import EpochOrder


class OpenWindow(NamedTuple):
    """What bucketing has drawn and not yet given."""

    positions: str
    """Packed."""
    steps: int
    """Of the epoch so far, which no layout could work out from the position."""
    left: tuple[str, int] | None = None
    """A key of a layout, and the steps that remain on it. It saves a resume from counting them."""

    @classmethod
    def from_plain(cls, plain: Sequence[Any]) -> "OpenWindow":
        positions, steps, left = plain
        return cls(positions, steps, left and tuple(left))


@dataclass(frozen=True)
class Cursor:
    epoch: int = 0
    position: int = 0
    """Samples of this epoch that are behind us or in the open window, over all ranks."""
    legs: tuple[tuple[SizesKey, int], ...] = ()
    """With `batching: per_source` the order depends on the global batch, so the way here is kept:
    (global batch, batches passed) for each size that this epoch has had since its last change."""
    history: History | None = None
    """None for a run that has had the config's terms and no change."""
    window: OpenWindow | None = None

    @property
    def point(self) -> tuple[int, int]:
        return self.epoch, self.position

    def at_epoch(self, epoch: int) -> "Cursor":
        return Cursor(epoch, history=self.history)

    def in_epoch(self, epoch: int) -> "Cursor":
        return self if epoch == self.epoch else self.at_epoch(epoch)


class Block(NamedTuple):
    """Several steps' samples."""

    sources: Ints
    draws: Ints
    rows: Ints
    """Numbers among each source's samples."""
    sizes: Ints
    """Of each step."""
    fillers: Collection[int] = ()
    """The indices of the samples that are only there so that every rank has a batch."""
    deals: Keys | None = None
    """For the samples of packed sources."""


class Batcher(ABC):
    """Steps are numbered from 0, at the cursor where there is one."""

    layout: Layout
    count: int
    samples: Ints
    """Each source's, in the whole epoch."""
    epoch = 0

    @abstractmethod
    def block(self, steps: Ints, rank: int | None) -> Block:
        """Without a rank, the whole global batches."""

    def since_cursor(self, source: int, draws: Ints) -> Ints:
        """How many of a source's samples all ranks are given before each of these draws."""
        return draws

    def rows_at(self, source: int, draws: Ints) -> Ints:
        """Which of a source's samples these draws of the epoch are, unless a change comes first."""
        return draws


class TrainingBatcher(Batcher):
    left_out: int
    """Samples in batches that are too short to run."""
    steps_before: int | None = None
    """The epoch's steps before the cursor, if its length does not follow from its start."""

    def __init__(self, order: EpochOrder, layout: Layout, cursor: Cursor) -> None:
        self.order, self.layout, self.cursor = order, layout, cursor
        self.epoch, self.samples = order.epoch, order.counts

    @abstractmethod
    def drawn(self, done: int) -> Ints:
        """The number of each source's next draw after this many steps."""

    def given(self, done: int) -> Ints:
        """Each source's samples in the epoch's steps so far."""
        return self.drawn(done)

    def _global_batches(self, key: SizesKey) -> Ints:
        course = self.order.course
        return global_batches(key, course.terms.wholes(course.names))

    @abstractmethod
    def _cursor_within(self, done: int) -> Cursor: ...

    def cursor_after(self, done: int) -> Cursor:
        if done >= self.count:
            return self.cursor.at_epoch(self.cursor.epoch + 1)
        return self._cursor_within(done) if done else self.cursor

    def since_cursor(self, source: int, draws: Ints) -> Ints:
        first = self._without_gaps(source, self._drawn_at_cursor[[source]])
        return self._without_gaps(source, draws) - first

    def rows_at(self, source: int, draws: Ints) -> Ints:
        return self.order.grants.locate(np.full_like(draws, source), draws)[0]

    @cached_property
    def _drawn_at_cursor(self) -> Ints:
        return self.drawn(0)

    def _without_gaps(self, source: int, draws: Ints) -> Ints:
        """Renumber draws so that those in left-out batches take no number."""
        return draws


class _Segments:
    """Interleaves end to end: one for each stage of the schedule that an epoch touches.

    Each is made when it is first needed, so that a step costs the same with any number of stages.
    """

    def __init__(self, order: EpochOrder, counts: Ints, *label: int) -> None:
        self._order, self._counts, self._label = order, counts, label
        self._interleaves: dict[int, Interleave] = {}
        self.starts = _sums_before(counts.sum(axis=1))

    def __getitem__(self, number: int) -> Interleave:
        if number not in self._interleaves:
            counts = self._counts[number]
            self._interleaves[number] = self._order.interleave(counts, number, *self._label)
        return self._interleaves[number]

    def locate(self, positions: Ints) -> tuple[Ints, Ints, Ints]:
        """The segment, the source, and the draw within that segment."""
        segments, sources, draws = (np.empty_like(positions) for _ in range(3))
        for number, chosen, inside in _by_segment(self.starts, positions):
            segments[chosen] = number
            sources[chosen], draws[chosen] = self[number].locate(inside)
        return segments, sources, draws

    def before(self, position: int) -> tuple[int, Ints]:
        """The segment of a position, and each source's draws before it in that segment."""
        number = int(self.starts[:-1].searchsorted(position, "right")) - 1
        inside = min(position, self.starts[-1]) - self.starts[number]
        return number, self[number].before(inside)


def _sums_before(counts: Ints) -> Ints:
    """For each segment, and then for the end."""
    return ints(np.cumsum(np.insert(counts, 0, 0, axis=0), axis=0))


def _by_segment(starts: Ints, positions: Ints) -> Iterator[tuple[int, Ints, Ints]]:
    """Each segment that has any of the positions, which those are, and where in it they lie."""
    segments = starts[:-1].searchsorted(positions, "right") - 1
    for number in np.flatnonzero(np.bincount(segments)).tolist():
        chosen = np.flatnonzero(segments == number)
        yield number, chosen, positions[chosen] - starts[number]


class _Mixed:
    """An epoch's order, sample by sample."""

    def __init__(self, order: EpochOrder) -> None:
        self.order, counts = order, np.stack(order.segments)
        self._first_draws = order.drawn + _sums_before(counts)
        self._segments = _Segments(order, counts)

    def locate(self, positions: Ints) -> tuple[Ints, Ints, Ints, Keys]:
        """Sources, draws, rows and deals."""
        segments, sources, draws = self._segments.locate(positions - self.order.start)
        draws += self._first_draws[segments, sources]
        return sources, draws, *self.order.grants.locate(sources, draws)

    def before(self, position: int) -> Ints:
        segment, draws = self._segments.before(position - self.order.start)
        return ints(self._first_draws[segment] + draws)


class Positions:
    """An epoch's samples by position. `order_at` gives the order that holds at one."""

    def __init__(self, order_at: Callable[[int], EpochOrder]) -> None:
        self._order_at = order_at
        self._mixed: _Mixed | None = None

    def locate(self, positions: Ints) -> tuple[Ints, Ints, Ints, Keys]:
        """Sources, draws, rows and deals. The positions ascend, and a change may lie among them."""
        found = []
        while len(positions):
            mixed = self._mixed_at(int(positions[-1]))
            first = positions.searchsorted(mixed.order.start)
            found.append(mixed.locate(positions[first:]))
            positions = positions[:first]
        nothing = ints([]), ints([]), ints([]), np.zeros(0, np.uint64)
        sources, draws, rows, deals = map(np.concatenate, zip(nothing, *found[::-1], strict=True))
        return sources, draws, rows, deals

    def before(self, position: int) -> Ints:
        return self._mixed_at(position).before(position)

    def _mixed_at(self, position: int) -> _Mixed:
        order = self._order_at(position)
        if self._mixed is None or order is not self._mixed.order:
            self._mixed = _Mixed(order)
        return self._mixed


class MixedBatcher(TrainingBatcher):
    """Each global batch is the next stretch of the epoch's order."""

    def __init__(
        self, order_at: Callable[[int], EpochOrder], layout: Layout, cursor: Cursor
    ) -> None:
        super().__init__(order := order_at(cursor.position), layout, cursor)
        self._positions = Positions(order_at)
        self.count = layout.steps(order.size - cursor.position)
        self.left_out = order.size - self._position(self.count)

    def block(self, steps: Ints, rank: int | None) -> Block:
        begins = self.cursor.position + steps * self.layout.global_batch
        sizes = np.minimum(self.layout.global_batch, self.order.size - begins)
        positions, sizes = self.layout.cut(begins, sizes, rank)
        sources, draws, rows, deals = self._positions.locate(positions)
        return Block(sources, draws, rows, sizes, (), deals)

    def drawn(self, done: int) -> Ints:
        return self._positions.before(self._position(done))

    def _cursor_within(self, done: int) -> Cursor:
        return replace(self.cursor, position=self._position(done))

    def _position(self, done: int) -> int:
        return min(self.cursor.position + done * self.layout.global_batch, self.order.size)


class PerSourceBatcher(TrainingBatcher):
    """Each source's draws are cut into global batches, and those are interleaved.

    Batches that are too short keep their slot and are stepped over, so that the others' order
    depends on the global batch alone.
    """

    def __init__(self, order: EpochOrder, layout: Layout, cursor: Cursor) -> None:
        super().__init__(order, layout, cursor)
        self._left, self._sizes = np.stack(order.segments), self._global_batches(layout.sizes_key)
        self._ends = order.drawn + np.cumsum(self._left, axis=0)
        self._legs, self._first_slot = cursor.legs, 0
        if self._legs and self._legs[-1][0] == layout.sizes_key:
            self._legs, self._first_slot = self._legs[:-1], self._legs[-1][1]
        for leg, (key, passed) in enumerate(self._legs):
            size = self._global_batches(key)
            segment, batches = self._slots(size, leg).before(passed)
            self._left[:segment] = 0
            self._left[segment] = np.maximum(self._left[segment] - batches * size, 0)
        self._segments = self._slots(self._sizes, len(self._legs))
        self._first_draws = order.counts - self._left.sum(axis=0) + _sums_before(self._left)

        tails = self._left % self._sizes
        self._gaps = np.where(tails < layout.smallest_of(self._sizes), tails, 0)
        self._gaps_before = _sums_before(self._gaps)
        self._skips: dict[int, Ints] = {}
        # These two count steps from the leg's start, and not from the cursor.
        self._step_starts = self._segments.starts - _sums_before((self._gaps > 0).sum(axis=1))
        ((segment, _, slot),) = _by_segment(self._segments.starts, ints([self._first_slot]))
        skipped = self._skipped(segment).searchsorted(slot)
        self._first_step = int(self._step_starts[segment] + slot[0] - skipped[0])
        self.count = int(self._step_starts[-1]) - self._first_step
        self.left_out = int(self._gaps.sum())

    def block(self, steps: Ints, rank: int | None) -> Block:
        segments, sources, batches = self._segments.locate(self._slot(steps))
        left = self._left[segments, sources] - batches * self._sizes[sources]
        begins = self._ends[segments, sources] - left
        draws, sizes = self.layout.cut(begins, np.minimum(self._sizes[sources], left), rank)
        sources = np.repeat(sources, sizes)
        rows, deals = self.order.grants.locate(sources, draws)
        return Block(sources, draws, rows, sizes, (), deals)

    def drawn(self, done: int) -> Ints:
        segment, batches = self._segments.before(self._slots_passed(done))
        draws = np.minimum(batches * self._sizes, self._left[segment])
        return ints(self._first_draws[segment] + draws)

    def _without_gaps(self, source: int, draws: Ints) -> Ints:
        segments = self._ends[:, source].searchsorted(draws, "right")
        return ints(draws - self._gaps_before[segments, source])

    def _cursor_within(self, done: int) -> Cursor:
        leg = self.layout.sizes_key, self._slots_passed(done)
        position = self.order.start + int((self.drawn(done) - self.order.drawn).sum())
        return replace(self.cursor, position=position, legs=(*self._legs, leg))

    def _slots(self, size: Ints, leg: int) -> _Segments:
        return _Segments(self.order, -(-self._left // size), leg)

    def _skipped(self, segment: int) -> Ints:
        """The slots in a segment whose batches are too short."""
        if segment not in self._skips:
            short = self._gaps[segment] > 0
            slots = self._segments[segment].last_positions()[short] if short.any() else ints([])
            self._skips[segment] = np.sort(slots)
        return self._skips[segment]

    def _slot(self, steps: Ints) -> Ints:
        slots = np.empty_like(steps)
        for segment, chosen, inside in _by_segment(self._step_starts, self._first_step + steps):
            skipped = self._skipped(segment)
            skips = (skipped - np.arange(len(skipped))).searchsorted(inside, "right")
            slots[chosen] = self._segments.starts[segment] + inside + skips
        return slots

    def _slots_passed(self, done: int) -> int:
        return int(self._slot(ints([done - 1]))[0]) + 1 if done else self._first_slot
