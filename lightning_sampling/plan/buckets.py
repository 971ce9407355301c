"""Training batches of like lengths, from one window of the order at a time.

A window is the order's next stretch, with what the last one left over: the latest samples that
filled no whole batch. A cursor lists the positions that its window has not given. Cutting those
gives the same batches on the same layout, and on any other it gives them all.
"""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from lightning_sampling.plan.batchers import Block, Cursor, OpenWindow, Positions, TrainingBatcher
from lightning_sampling.plan.integers import Ints, Keys, hashed, ints, make_key
from lightning_sampling.plan.layout import Buckets, Layout, by_rank, spread
from lightning_sampling.plan.log import packed_rows, unpacked_rows
from lightning_sampling.plan.order import EpochOrder
from lightning_sampling.plan.sorting import Floats, LengthsOf, batches_by_length


class _Opening(NamedTuple):
    """All that a window needs of those before it."""

    step: int
    position: int
    carried: Ints


class _Window(NamedTuple):
    end: int
    positions: Ints
    samples: tuple[Ints, Ints, Ints, Keys]
    """Their sources, draws, rows and deals."""
    lengths: Floats
    members: Ints
    """Indices into those, step by step."""
    sizes: Ints

    def waiting(self, done: int) -> Ints:
        """The indices of those that are in none of its first steps."""
        is_waiting = np.ones(len(self.positions), bool)
        is_waiting[self.members[: self.sizes[:done].sum()]] = False
        return np.flatnonzero(is_waiting)


class Padding(NamedTuple):
    """Of some batches of single ranks."""

    samples: int
    share: float
    fewest_rows: int
    most_rows: int


class BucketBatcher(TrainingBatcher):
    """It also finishes an epoch whose bucketing was turned off, as if all lengths were equal."""

    def __init__(
        self,
        order_at: Callable[[int], EpochOrder],
        layout: Layout,
        cursor: Cursor,
        lengths_of: LengthsOf,
    ) -> None:
        super().__init__(order_at(cursor.position), layout, cursor)
        self._positions, self._lengths_of = Positions(order_at), lengths_of
        self._buckets = layout.buckets or Buckets(None, layout.global_batch)
        self._per_source = self.order.course.terms.per_source
        self._sizes = self._global_batches(layout.sizes_key)
        self._key = f"{make_key(repr(layout.plain)):x}"
        window = cursor.window or OpenWindow("", -(-cursor.position // layout.global_batch))
        self.steps_before, self._open = window.steps, window
        self._openings = [_Opening(0, cursor.position, unpacked_rows(window.positions))]
        self._latest: tuple[int, _Window] | None = None

    @cached_property
    def count(self) -> int:  # type: ignore[override]
        if self._buckets.max_total is None:
            whole, rests = np.divmod(self._to_come, self._sizes)
            return int(whole.sum() + (rests >= self.layout.smallest_of(self._sizes)).sum())
        if self._open.left and self._open.left[0] == self._key and not self._has_change_ahead:
            return self._open.left[1]
        return self._last_opening.step

    @cached_property
    def left_out(self) -> int:  # type: ignore[override]
        if self._buckets.max_total is None:
            rests = self._to_come % self._sizes
            return int(rests[rests < self.layout.smallest_of(self._sizes)].sum())
        # One rank can take any batch, and that is known without counting.
        return len(self._last_opening.carried) if self.layout.world_size > 1 else 0

    def block(self, steps: Ints, rank: int | None) -> Block:
        found, sizes = [], []
        while len(steps):
            number = self._number_of(int(steps[0]))
            window, own = self._window(number), steps - self._openings[number].step
            own, steps = own[own < len(window.sizes)], steps[own >= len(window.sizes)]
            begins = (window.sizes.cumsum() - window.sizes)[own]
            places, cut = self.layout.cut(begins, window.sizes[own], rank)
            found.append([column[window.members[places]] for column in window.samples])
            sizes.append(cut)
        sources, draws, rows, deals = map(np.concatenate, zip(*found, strict=True))
        return Block(sources, draws, rows, np.concatenate(sizes), (), deals)

    def drawn(self, done: int) -> Ints:
        return self._positions.before(self._after(done)[0])

    def given(self, done: int) -> Ints:
        sources = self._positions.locate(self._after(done)[1])[0]
        return self.drawn(done) - np.bincount(sources, minlength=len(self._sizes))

    def padding(self, windows: int) -> Padding:
        """In its first windows."""
        rows, padded, total = [ints([])], 0.0, 0.0
        for number in range(windows):
            if number == len(self._openings) - 1 and not self._open_next():
                break
            window = self._window(number)
            rows.append(own := by_rank(window.sizes, self.layout.world_size))
            lengths = window.lengths[window.members]
            padded, total = padded + own @ lengths[own.cumsum() - own], total + lengths.sum()
        sizes = np.concatenate(rows).tolist()
        share = float(1 - total / padded) if padded else 0.0
        return Padding(sum(sizes), share, min(sizes, default=0), max(sizes, default=0))

    def _cursor_within(self, done: int) -> Cursor:
        position, waiting = self._after(done)
        left = None if self._has_change_ahead else (self._key, self.count - done)
        window = OpenWindow(packed_rows(waiting), self._open.steps + done, left)
        return replace(self.cursor, position=position, window=window)

    @property
    def _has_change_ahead(self) -> bool:
        """No checkpoint holds it, and so none may hold a count that depends on it."""
        return bool(self.cursor.history and self.cursor.history.coming)

    @property
    def _to_come(self) -> Ints:
        """Each source's samples, or all as the first one's if batches mix them."""
        counts = self._positions.before(self.order.size) - self.given(0)
        return counts if self._per_source else np.pad([counts.sum()], (0, len(counts) - 1))

    def _after(self, done: int) -> tuple[int, Ints]:
        """The position, and those before it that are not given."""
        if not done:
            return self._openings[0][1:]
        window = self._window(number := self._number_of(done - 1))
        return window.end, window.positions[window.waiting(done - self._openings[number].step)]

    @cached_property
    def _last_opening(self) -> _Opening:
        while self._open_next():
            pass
        return self._openings[-1]

    def _number_of(self, step: int) -> int:
        while self._openings[-1].step <= step:
            if not self._open_next():
                raise IndexError(f"The epoch has no step {step}.")
        return bisect_right(self._openings, step, key=lambda opening: opening.step) - 1

    def _open_next(self) -> bool:
        step, position, _ = self._openings[number := len(self._openings) - 1]
        if number and position == self.order.size:
            return False
        window = self._window(number)
        carried = window.positions[window.waiting(len(window.sizes))]
        self._openings.append(_Opening(step + len(window.sizes), window.end, carried))
        return True

    def _window(self, number: int) -> _Window:
        if self._latest is None or self._latest[0] != number:
            _, begin, carried = self._openings[number]
            # Window 0 is what the cursor has left open. A short last one joins that before it.
            end, width = begin + bool(number) * self._buckets.window, self._buckets.window
            if number and self.order.size - end < width // 2:
                end = self.order.size
            end = min(end, self.order.size)
            self._latest = number, self._cut(np.append(carried, np.arange(begin, end)), end)
        return self._latest[1]

    def _cut(self, positions: Ints, end: int) -> _Window:
        samples = sources, _, rows, _ = self._positions.locate(positions)
        lengths = self._lengths_of(sources, rows) if self.layout.buckets else np.zeros(len(rows))
        groups = sources if self._per_source else np.zeros_like(sources)
        used = self._usable(groups, is_last=end == self.order.size)
        members, sizes = batches_by_length(lengths[used], groups[used], self._sizes, self.layout)
        members, begins, terms = used[members], sizes.cumsum() - sizes, self.order.course.terms
        # By a batch's own first sample, so that no other batch has a say in its turn.
        key = make_key(*((terms.seed, self.epoch) if terms.shuffle else ()), "buckets")
        turns = hashed(key, positions[members[begins]]).argsort()
        members = members[spread(begins[turns], sizes[turns])]
        return _Window(end, positions, samples, lengths, members, sizes[turns])

    def _usable(self, groups: Ints, is_last: bool) -> Ints:
        """All but the latest of each group, which would make a short batch."""
        counts = np.bincount(groups, minlength=len(self._sizes))
        if self._buckets.max_total is None:
            rests = counts % self._sizes
            rests *= (rests < self.layout.smallest_of(self._sizes)) | (not is_last)
        else:
            rests = counts % self.layout.world_size * (not is_last)
        order = groups.argsort(kind="stable")
        return order[spread(counts.cumsum() - counts, counts - rests)]
