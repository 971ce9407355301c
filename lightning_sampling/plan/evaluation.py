"""Evaluation steps: every row once, and the same number of batches on every rank.

A last batch with fewer rows than ranks borrows from the batch before it. Only where there is
nothing to borrow does a rank get a filler, which repeats the last row.
"""

import numpy as np

from lightning_sampling.plan.batchers import Batcher, Block
from lightning_sampling.plan.integers import Ints, ints, make_key
from lightning_sampling.plan.interleave import Interleave
from lightning_sampling.plan.layout import Layout


class EvaluationBatcher(Batcher):
    def __init__(self, sizes: Ints, layout: Layout, *, per_source: bool, interleaved: bool) -> None:
        self.layout, self.samples = layout, sizes
        self._source_starts = np.cumsum(sizes) - sizes
        # No batch crosses from one group into the next.
        self._groups = sizes if per_source else ints([sizes.sum()])
        self._group_steps = -(-self._groups // layout.global_batch)
        self.count = int(self._group_steps.sum())
        mixes = interleaved and not per_source
        self._interleave = Interleave(sizes, make_key("evaluation")) if mixes else None

    def block(self, steps: Ints, rank: int | None) -> Block:
        whole, ranks = self.layout.global_batch, self.layout.world_size
        step_ends = np.cumsum(self._group_steps)
        group = np.searchsorted(step_ends, steps, side="right")
        size, count = self._groups[group], self._group_steps[group]
        step = steps - (step_ends[group] - count)
        last_begin = (count - 1) * whole
        if self.layout.batch_size > 1:
            last_begin = np.clip(size - ranks, 0, last_begin)
        is_last = step == count - 1
        begins = np.where(is_last, last_begin, step * whole)
        ends = np.where(is_last, size, np.minimum(begins + whole, last_begin))

        offsets = (np.cumsum(self._groups) - self._groups)[group]
        padded = np.maximum(ends - begins, ranks)
        positions, sizes = self.layout.cut(begins + offsets, padded, rank)
        positions = np.minimum(positions, np.repeat(ends + offsets - 1, sizes))
        if self._interleave:
            sources, rows = self._interleave.locate(positions)
        else:
            sources = np.searchsorted(self._source_starts, positions, side="right") - 1
            rows = positions - self._source_starts[sources]
        fillers = np.flatnonzero((rank or 0) >= ends - begins).tolist()
        return Block(sources, rows, rows, sizes, fillers)
