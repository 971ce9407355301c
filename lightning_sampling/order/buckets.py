"""Training batches that are cut from one window of the order at a time, by length or by a rule.

A window holds the order's next positions, and what the window before it left over: the samples that
filled no whole batch. A cursor lists the positions that its window has not given yet.
Cutting those again gives the same batches on the same layout, and on any other it loses none.
"""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from lightning_sampling.order.batchers import Cursor, OpenWindow, StepSamples, TrainingBatcher
from lightning_sampling.order.epochs import EpochOrder, Positions, Samples
from lightning_sampling.order.integers import Ints, hashed, ints, make_key
from lightning_sampling.order.layout import Buckets, Layout, join_ranges, sizes_by_rank
from lightning_sampling.order.log import pack_ascending, unpack_ascending
from lightning_sampling.order.rules import ValuesOf, batches_by_class, batches_by_values
from lightning_sampling.order.sorting import Floats, LengthsOf, batches_by_length

_STEPS_OF_LAST_WINDOW = 8
"""A rule arranges this many steps together at an epoch's end, so that few of them are short."""


class _WindowStart(NamedTuple):
    """All that a window needs to know of the windows before it."""

    step: int
    position: int
    carried: Ints
    """The positions that the window before left over."""


class _Window(NamedTuple):
    """A window that is cut into batches.

    Attributes:
        end: The position at which the next window begins.
        members: Indices into `positions`, `samples` and `lengths`, one step after the other.
        sizes: The number of samples in each step.
    """

    end: int
    positions: Ints
    samples: Samples
    lengths: Floats
    members: Ints
    sizes: Ints

    def waiting(self, done: int) -> Ints:
        """Return the positions that are in none of the window's first `done` steps."""
        is_waiting = np.ones(len(self.positions), bool)
        is_waiting[self.members[: self.sizes[:done].sum()]] = False
        return self.positions[is_waiting]


class Padding(NamedTuple):
    """How full some batches of single ranks are. The preview shows the fields by their names."""

    samples: int
    share: float
    """The share of the padded batches that is padding."""
    fewest_rows: int
    most_rows: int


class BucketBatcher(TrainingBatcher):
    """Cuts each window into batches. Under bucketing it sorts the samples and shuffles the batches.

    It also finishes an epoch whose bucketing was turned off, as if all lengths were equal.
    """

    def __init__(
        self,
        order_at: Callable[[int], EpochOrder],
        layout: Layout,
        cursor: Cursor,
        lengths_of: LengthsOf,
        values_of: ValuesOf,
    ) -> None:
        super().__init__(order_at(cursor.position), layout, cursor)
        self._positions, self._lengths_of = Positions(order_at), lengths_of
        self._values_of = values_of
        self._is_in_order = bool(layout.rule and not layout.rule.is_sorted)
        """Whether batches come as they fill up, so that it does not matter where windows end."""
        self._buckets = layout.buckets or Buckets(None, layout.global_batch)
        self._per_source = self.order.order_since_change.spec.per_source
        self._sizes = self._global_batches(layout.sizes_key)
        self._layout_key = f"{make_key(repr(layout.plain)):x}"
        self._open = cursor.window or OpenWindow("", -(-cursor.position // layout.global_batch))
        self.steps_before = self._open.steps
        # Window 0 is what the cursor has left open, which may be nothing.
        self._starts = [_WindowStart(0, cursor.position, unpack_ascending(self._open.positions))]
        self._latest: tuple[int, _Window] | None = None

    @cached_property
    def count(self) -> int:  # type: ignore[override]
        if not self.layout.has_varying_steps:
            whole, rests = np.divmod(self._samples_to_come(), self._sizes)
            return int(whole.sum() + (rests >= self.layout.smallest_of(self._sizes)).sum())
        saved = self._open.left
        if saved and saved[0] == self._layout_key and not self._has_change_ahead:
            return saved[1]
        return self._end.step

    @cached_property
    def left_out(self) -> int:  # type: ignore[override]
        if not self.layout.has_varying_steps:
            rests = self._samples_to_come() % self._sizes
            return int(rests[rests < self.layout.smallest_of(self._sizes)].sum())
        # A single rank can take any batch, so the epoch need not be cut to know that.
        return len(self._end.carried) if self.layout.world_size > 1 or self.layout.rule else 0

    def step_samples(self, steps: Ints, rank: int | None) -> StepSamples:
        found, sizes = [], []
        while len(steps):
            number = self._window_of(int(steps[0]))
            window, inside = self._window(number), steps - self._starts[number].step
            is_inside = inside < len(window.sizes)
            inside, steps = inside[is_inside], steps[~is_inside]
            begins = (window.sizes.cumsum() - window.sizes)[inside]
            places, of_rank = self.layout.cut(begins, window.sizes[inside], rank)
            found.append([column[window.members[places]] for column in window.samples])
            sizes.append(of_rank)
        sources, draws, rows, packing_seeds = map(np.concatenate, zip(*found, strict=True))
        return StepSamples(sources, draws, rows, np.concatenate(sizes), (), packing_seeds)

    def drawn(self, done: int) -> Ints:
        position, _ = self._place_after(done)
        return self._positions.before(position)

    def given(self, done: int) -> Ints:
        _, waiting = self._place_after(done)
        sources = self._positions.locate(waiting).sources
        return self.drawn(done) - np.bincount(sources, minlength=len(self._sizes))

    def padding(self, windows: int) -> Padding:
        """Measure the padding of the batches in the first few windows."""
        rows, padded, total = [ints([])], 0.0, 0.0
        for number in range(windows):
            if number == len(self._starts) - 1 and not self._find_next_start():
                break
            window = self._window(number)
            of_ranks = sizes_by_rank(window.sizes, self.layout.world_size)
            rows.append(of_ranks)
            lengths = window.lengths[window.members]
            # Each rank's first sample is its longest.
            padded += of_ranks @ lengths[of_ranks.cumsum() - of_ranks]
            total += lengths.sum()
        sizes = np.concatenate(rows).tolist()
        share = float(1 - total / padded) if padded else 0.0
        return Padding(sum(sizes), share, min(sizes, default=0), max(sizes, default=0))

    def cursor_within(self, done: int) -> Cursor:
        position, waiting = self._place_after(done)
        # No checkpoint holds a change that is ahead, so none may hold a count that depends on it.
        left = None if self._has_change_ahead else (self._layout_key, self.count - done)
        window = OpenWindow(pack_ascending(waiting), self._open.steps + done, left)
        return replace(self.cursor, position=position, window=window)

    @property
    def _has_change_ahead(self) -> bool:
        return bool(self.cursor.history and self.cursor.history.coming)

    def _samples_to_come(self) -> Ints:
        """Return each source's samples to come. If batches mix sources, all count as source 0's."""
        counts = self._positions.before(self.order.size) - self.given(0)
        return counts if self._per_source else np.pad([counts.sum()], (0, len(counts) - 1))

    def _place_after(self, done: int) -> tuple[int, Ints]:
        """Return the position after `done` steps, and the earlier positions that still wait."""
        if not done:
            return self._starts[0].position, self._starts[0].carried
        number = self._window_of(done - 1)
        window, (step, begin, _) = self._window(number), self._starts[number]
        end, waiting = window.end, window.waiting(done - step)
        if self._is_in_order and end < self.order.size:
            # Later samples have had no effect yet, so a change can take effect before them.
            last = window.members[: window.sizes[: done - step].sum()].max()
            end = max(int(window.positions[last]) + 1, begin)
        return end, waiting[waiting < end]

    @cached_property
    def _end(self) -> _WindowStart:
        """What follows the epoch's last window. It takes cutting every window to find."""
        while self._find_next_start():
            pass
        return self._starts[-1]

    def _window_of(self, step: int) -> int:
        """Return the number of the window that holds a step."""
        while self._starts[-1].step <= step:
            if not self._find_next_start():
                raise IndexError(f"The epoch has no step {step}.")
        return bisect_right(self._starts, step, key=lambda start: start.step) - 1

    def _find_next_start(self) -> bool:
        """Cut the last known window to learn where the next starts. Return False at the end."""
        number = len(self._starts) - 1
        step, position, _ = self._starts[number]
        if number and position == self.order.size:
            return False
        window = self._window(number)
        steps = len(window.sizes)
        self._starts.append(_WindowStart(step + steps, window.end, window.waiting(steps)))
        return True

    def _window(self, number: int) -> _Window:
        """Return a window whose start is known."""
        if self._latest is None or self._latest[0] != number:
            _, begin, carried = self._starts[number]
            end, width = begin, self._buckets.window
            if number and self._is_in_order:
                last_begin = self.order.size - _STEPS_OF_LAST_WINDOW * int(self._sizes.max())
                end = min(begin + width, last_begin) if begin < last_begin else self.order.size
            elif number:
                end += width
                # A short last window joins the one before it.
                if self.order.size - end < width // 2:
                    end = self.order.size
            end = min(end, self.order.size)
            self._latest = number, self._cut(np.append(carried, np.arange(begin, end)), end)
        return self._latest[1]

    def _cut(self, positions: Ints, end: int) -> _Window:
        """Cut the samples at some positions into batches, in the order in which they are given."""
        samples, layout = self._positions.locate(positions), self.layout
        is_last = end == self.order.size
        if layout.rule:
            # An excluded sample is passed over, since its replacement could break the rule.
            values, is_kept = self._values_of(samples.sources, samples.rows)
            positions, values = positions[is_kept], values[is_kept]
            samples = Samples._make(column[is_kept] for column in samples)
        is_sorted = layout.rule.is_sorted if layout.rule else bool(layout.buckets)
        sources, _, rows, _ = samples
        lengths = self._lengths_of(sources, rows) if is_sorted else np.zeros(len(rows))
        groups, fixed = sources if self._per_source else np.zeros_like(sources), 0
        if not layout.rule:
            used = self._usable(groups, is_last)
            members, sizes = batches_by_length(lengths[used], groups[used], self._sizes, layout)
            members = used[members]
        elif layout.rule.class_rows:
            members, sizes = batches_by_class(values, samples, groups, self._sizes, layout)
        else:
            members, sizes, fixed = batches_by_values(
                values, lengths, groups, self._sizes, layout, is_last
            )
        if not self._is_in_order:
            members, sizes = self._shuffle_batches(positions, members, sizes, fixed)
        return _Window(end, positions, samples, lengths, members, sizes)

    def _shuffle_batches(
        self, positions: Ints, members: Ints, sizes: Ints, fixed: int
    ) -> tuple[Ints, Ints]:
        """Return the members and the sizes with all batches but the first `fixed` shuffled."""
        begins, spec = sizes.cumsum() - sizes, self.order.order_since_change.spec
        varying = (spec.seed, self.epoch) if spec.shuffle else ()
        # A batch's turn depends only on its own first sample, so the others may be taken away.
        keys = hashed(make_key(*varying, "buckets"), positions[members[begins[fixed:]]])
        turns = np.append(np.arange(fixed), fixed + keys.argsort())
        return members[join_ranges(begins[turns], sizes[turns])], sizes[turns]

    def _usable(self, groups: Ints, is_last: bool) -> Ints:
        """Return the indices of all samples but each group's latest, which make a short batch.

        The epoch's last window keeps those too, if they are enough to run.
        """
        counts = np.bincount(groups, minlength=len(self._sizes))
        if self._buckets.max_total is None:
            rests = counts % self._sizes
            if is_last:
                rests[rests >= self.layout.smallest_of(self._sizes)] = 0
        else:
            rests = np.zeros_like(counts) if is_last else counts % self.layout.world_size
        order = groups.argsort(kind="stable")
        return order[join_ranges(counts.cumsum() - counts, counts - rests)]
