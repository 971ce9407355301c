"""Cut an epoch into steps where the stages of a schedule set the batch size.

A step has the size of the last stage that has started before its first sample. So with a size of 4,
and one of 8 from sample 10, the steps have 4, 4, 4, 8, 8 samples. The order is the same for any
sizes: from a stage on, the rest of the epoch is cut as a resume with another batch size would.
"""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from operator import itemgetter

import numpy as np

from lightning_sampling.order.batchers import Cursor, StepSamples, TrainingBatcher
from lightning_sampling.order.epochs import group_by_stage
from lightning_sampling.order.integers import MAX_SIZE, Ints, ints
from lightning_sampling.order.layout import Layout
from lightning_sampling.order.schedule import Schedule


def list_batch_sizes(layout: Layout, cursor: Cursor, schedule: Schedule) -> list[tuple[int, int]]:
    """Return the position in a cursor's epoch from which each batch size holds, and that size.

    The first is the size at the cursor.
    """
    first = schedule.first_sample(cursor.epoch)
    starts: list[tuple[int, int]] = []
    for sample, size in cursor.history.batch_sizes if cursor.history else ():
        if size:
            starts.append((sample - first, size))
        elif sample - first <= cursor.given:
            starts.clear()
    for epoch, from_sample, size in layout.stage_sizes:
        if from_sample is not None:
            starts.append((from_sample - first, size))
        elif epoch is not None and epoch <= cursor.epoch:
            starts.append((min(schedule.first_sample(epoch) - first, 0), size))
    starts = [(-MAX_SIZE, layout.batch_size), *sorted(starts, key=itemgetter(0))]
    begun = sum(start <= cursor.given for start, _ in starts)
    later = [
        (start, size) for start, size in starts[begun:] if start < schedule.length(cursor.epoch)
    ]
    return [starts[begun - 1], *later]


class StagedBatcher(TrainingBatcher):
    """Joins one batcher for each batch size that the rest of an epoch has.

    Args:
        sizes: What `list_batch_sizes` returns.
        make_batcher: Returns the batcher for a layout that has one batch size.

    Attributes:
        parts: Those batchers. Each could go on to the epoch's end, but the next one takes over.
    """

    def __init__(
        self,
        layout: Layout,
        cursor: Cursor,
        sizes: list[tuple[int, int]],
        make_batcher: Callable[[Layout, Cursor], TrainingBatcher],
    ) -> None:
        self.parts, first_steps, at = list[TrainingBatcher](), [0], replace(cursor, steps=None)
        for (_, size), (end, _) in pairwise([*sizes, (None, None)]):
            assert size is not None
            part = make_batcher(replace(layout, batch_size=size, stage_sizes=()), at)
            steps = part.count + 1 if end is None else part.count_steps_until(end)
            self.parts.append(part)
            first_steps.append(first_steps[-1] + min(steps, part.count))
            if steps > part.count:
                break
            at = part.cursor_within(steps) if steps else at
        super().__init__(self.parts[0].order, layout, cursor)
        self._first_steps, self.count = ints(first_steps), first_steps[-1]
        self.left_out = self.parts[-1].left_out
        self._steps_before = self.steps_before = cursor.steps or 0

    def step_samples(self, steps: Ints, rank: int | None) -> StepSamples:
        parts = group_by_stage(self._first_steps, steps)
        found = [self.parts[part].step_samples(inside, rank) for part, _, inside in parts]
        sources, draws, rows, sizes, _, seeds = map(np.concatenate, zip(*found, strict=True))
        return StepSamples(sources, draws, rows, sizes, (), seeds)

    def drawn(self, done: int) -> Ints:
        part, inside = self._find_part(done)
        return part.drawn(inside)

    def given(self, done: int) -> Ints:
        part, inside = self._find_part(done)
        return part.given(inside)

    def cursor_within(self, done: int) -> Cursor:
        part, inside = self._find_part(done)
        return replace(part.cursor_within(inside), steps=self._steps_before + done)

    def _find_part(self, done: int) -> tuple[TrainingBatcher, int]:
        """Return the part that is under way after `done` steps, and the steps done in that part."""
        number = max(bisect_left(self._first_steps, done) - 1, 0)
        return self.parts[number], done - int(self._first_steps[number])
