"""Cut what remains of an epoch's order into steps, and a step into ranks."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from lightning_sampling.plan.integers import Ints, ints
from lightning_sampling.plan.interleave import Interleave
from lightning_sampling.plan.layout import Layout
from lightning_sampling.plan.order import EpochOrder


@dataclass(frozen=True)
class Cursor:
    epoch: int = 0
    position: int = 0
    """Samples of this epoch that are behind us, over all ranks."""
    legs: tuple[tuple[int, int], ...] = ()
    """With `batching: per_source` the order depends on the global batch, so the way here is kept:
    (global batch, batches passed) for each size that this epoch has run with."""


class Block(NamedTuple):
    """Several steps' samples."""

    sources: Ints
    draws: Ints
    rows: Ints
    """Numbers among each source's samples."""
    sizes: Ints
    """Of each step."""
    fillers: Collection[int] = ()
    """The steps, counted in this block, whose one sample only repeats another rank's."""


class Batcher(ABC):
    """Steps are numbered from 0, at the cursor where there is one."""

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


class TrainingBatcher(Batcher):
    left_out: int
    """Samples in batches that are too short to run."""

    def __init__(self, order: EpochOrder, layout: Layout, cursor: Cursor) -> None:
        self.order, self.layout, self.cursor = order, layout, cursor
        self.epoch, self.samples = order.epoch, order.counts

    @abstractmethod
    def drawn(self, done: int) -> Ints:
        """The number of each source's next draw after this many steps."""

    @abstractmethod
    def _cursor_within(self, done: int) -> Cursor: ...

    def cursor_after(self, done: int) -> Cursor:
        if done >= self.count:
            return Cursor(self.cursor.epoch + 1)
        return self._cursor_within(done) if done else self.cursor

    def since_cursor(self, source: int, draws: Ints) -> Ints:
        first = self._without_gaps(source, self._drawn_at_cursor[[source]])
        return self._without_gaps(source, draws) - first

    @cached_property
    def _drawn_at_cursor(self) -> Ints:
        return self.drawn(0)

    def _without_gaps(self, source: int, draws: Ints) -> Ints:
        """Renumber draws so that those in left-out batches take no number."""
        return draws

    def _block(self, sources: Ints, draws: Ints, sizes: Ints) -> Block:
        return Block(sources, draws, self.order.rows(sources, draws), sizes)


class _Segments:
    """Interleaves end to end: one for each stage of the schedule that an epoch touches."""

    def __init__(self, interleaves: list[Interleave]) -> None:
        self.interleaves = interleaves
        self.starts = np.cumsum([0, *(interleave.total for interleave in interleaves)])

    def locate(self, positions: Ints) -> tuple[Ints, Ints, Ints]:
        """The segment, the source, and the draw within that segment."""
        segments = np.searchsorted(self.starts, positions, side="right") - 1
        sources, draws = np.empty_like(positions), np.empty_like(positions)
        for number, interleave in enumerate(self.interleaves):
            chosen = segments == number
            if chosen.any():
                sources[chosen], draws[chosen] = interleave.locate(
                    positions[chosen] - self.starts[number]
                )
        return segments, sources, draws

    def before(self, position: int) -> Ints:
        """Draws before a position, by segment and source."""
        inside = np.clip(position - self.starts[:-1], 0, np.diff(self.starts)).tolist()
        return np.stack(
            [interleave.before(p) for interleave, p in zip(self.interleaves, inside, strict=True)]
        )


class MixedBatcher(TrainingBatcher):
    """Each global batch is the next stretch of the epoch's order."""

    def __init__(self, order: EpochOrder, layout: Layout, cursor: Cursor) -> None:
        super().__init__(order, layout, cursor)
        counts = np.stack(order.segments)
        self._first_draws = np.cumsum(counts, axis=0) - counts
        self._segments = _Segments(
            [order.interleave(segment, n) for n, segment in enumerate(counts)]
        )
        self.count = layout.steps(order.size - cursor.position)
        self.left_out = order.size - self._position(self.count)

    def block(self, steps: Ints, rank: int | None) -> Block:
        begins = self.cursor.position + steps * self.layout.global_batch
        sizes = np.minimum(self.layout.global_batch, self.order.size - begins)
        positions, sizes = self.layout.cut(begins, sizes, rank)
        segments, sources, draws = self._segments.locate(positions)
        return self._block(sources, draws + self._first_draws[segments, sources], sizes)

    def drawn(self, done: int) -> Ints:
        return ints(self._segments.before(self._position(done)).sum(axis=0))

    def _cursor_within(self, done: int) -> Cursor:
        return Cursor(self.cursor.epoch, self._position(done))

    def _position(self, done: int) -> int:
        return min(self.cursor.position + done * self.layout.global_batch, self.order.size)


class PerSourceBatcher(TrainingBatcher):
    """Each source's draws are cut into global batches, and those are interleaved.

    Batches that are too short keep their slot and are stepped over, so that the others' order
    depends on the global batch alone.
    """

    def __init__(self, order: EpochOrder, layout: Layout, cursor: Cursor) -> None:
        super().__init__(order, layout, cursor)
        self._counts = np.stack(order.segments)
        self._ends = np.cumsum(self._counts, axis=0)
        self._left = self._counts
        self._legs, self._first_slot = cursor.legs, 0
        if self._legs and self._legs[-1][0] == layout.global_batch:
            self._legs, self._first_slot = self._legs[:-1], self._legs[-1][1]
        for leg, (size, passed) in enumerate(self._legs):
            self._left = np.maximum(self._left - self._slots(size, leg).before(passed) * size, 0)
        self._segments = self._slots(layout.global_batch, len(self._legs))

        tails = self._left % layout.global_batch
        self._gaps = np.where(tails < layout.smallest_batch, tails, 0)
        skipped = []
        for number, interleave in enumerate(self._segments.interleaves):
            if (short := self._gaps[number] > 0).any():
                skipped += (
                    interleave.last_positions()[short] + self._segments.starts[number]
                ).tolist()
        ahead = ints(
            sorted(slot - self._first_slot for slot in skipped if slot >= self._first_slot)
        )
        self._steps_before_skips = ahead - np.arange(len(ahead))
        self.count = int(self._segments.starts[-1]) - self._first_slot - len(ahead)
        self.left_out = int(self._gaps.sum())

    def block(self, steps: Ints, rank: int | None) -> Block:
        segments, sources, batches = self._segments.locate(self._slot(steps))
        left = self._left[segments, sources] - batches * self.layout.global_batch
        begins = self._ends[segments, sources] - left
        draws, sizes = self.layout.cut(begins, np.minimum(self.layout.global_batch, left), rank)
        return self._block(np.repeat(sources, sizes), draws, sizes)

    def drawn(self, done: int) -> Ints:
        batches = self._segments.before(self._slots_passed(done))
        left = np.maximum(self._left - batches * self.layout.global_batch, 0)
        return ints((self._counts - left).sum(axis=0))

    def _without_gaps(self, source: int, draws: Ints) -> Ints:
        passed = draws[:, None] >= self._ends[:, source]
        return ints(draws - (passed * self._gaps[:, source]).sum(axis=1))

    def _cursor_within(self, done: int) -> Cursor:
        leg = self.layout.global_batch, self._slots_passed(done)
        return Cursor(self.cursor.epoch, int(self.drawn(done).sum()), (*self._legs, leg))

    def _slots(self, size: int, leg: int) -> _Segments:
        batches = -(-self._left // size)
        return _Segments(
            [self.order.interleave(segment, n, leg) for n, segment in enumerate(batches)]
        )

    def _slot(self, steps: Ints) -> Ints:
        skips = np.searchsorted(self._steps_before_skips, steps, side="right")
        return self._first_slot + steps + skips

    def _slots_passed(self, done: int) -> int:
        return int(self._slot(ints([done - 1]))[0]) + 1 if done else self._first_slot
