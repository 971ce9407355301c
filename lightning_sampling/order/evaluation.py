"""Evaluation steps: every row once, and the same number of batches on every rank.

A last batch with fewer rows than ranks borrows from the batch before it. Only where there is
nothing to borrow does a rank get a filler, which repeats the last row.
"""

import numpy as np

from lightning_sampling.order.batchers import Batcher, StepSamples
from lightning_sampling.order.integers import Ints, ints, make_key
from lightning_sampling.order.interleave import Interleave
from lightning_sampling.order.layout import Layout, join_ranges
from lightning_sampling.order.permutation import full_permutation
from lightning_sampling.order.sorting import LengthsOf, batches_by_length


class EvaluationBatcher(Batcher):
    """Gives all samples in their own order, in batches of a fixed size.

    Args:
        sizes: Each source's number of samples.
        own_batches: Each source's global batch size, if a batch is to hold a single source.
        interleaved: Whether batches that may hold several sources mix them evenly.
    """

    def __init__(
        self, sizes: Ints, layout: Layout, own_batches: Ints | None, *, interleaved: bool
    ) -> None:
        self.layout, self.samples, per_source = layout, sizes, own_batches is not None
        self._batches = ints([layout.global_batch]) if own_batches is None else own_batches
        self._source_starts = np.cumsum(sizes) - sizes
        # A group is one source, or all of them. No batch crosses from one group into the next.
        self._groups = sizes if per_source else ints([sizes.sum()])
        self._group_steps = -(-self._groups // self._batches)
        self.count = int(self._group_steps.sum())
        mixes = interleaved and not per_source
        self._interleave = Interleave(sizes, make_key("evaluation")) if mixes else None

    def step_samples(self, steps: Ints, rank: int | None) -> StepSamples:
        ranks = self.layout.world_size
        step_ends = np.cumsum(self._group_steps)
        group = np.searchsorted(step_ends, steps, side="right")
        size, count = self._groups[group], self._group_steps[group]
        whole = self._batches[group]
        step = steps - (step_ends[group] - count)
        last_begin = (count - 1) * whole
        last_begin = np.where(whole > ranks, np.clip(size - ranks, 0, last_begin), last_begin)
        is_last = step == count - 1
        begins = np.where(is_last, last_begin, step * whole)
        ends = np.where(is_last, size, np.minimum(begins + whole, last_begin))

        offsets = (np.cumsum(self._groups) - self._groups)[group]
        padded = np.maximum(ends - begins, ranks)
        positions, sizes = self.layout.cut(begins + offsets, padded, rank)
        lasts = np.repeat(ends + offsets - 1, sizes)
        fillers = np.flatnonzero(positions > lasts).tolist()
        positions = np.minimum(positions, lasts)
        if self._interleave:
            sources, rows = self._interleave.locate(positions)
        else:
            sources = np.searchsorted(self._source_starts, positions, side="right") - 1
            rows = positions - self._source_starts[sources]
        return StepSamples(sources, rows, rows, sizes, fillers)


class BucketedEvaluation(Batcher):
    """Sorts all samples by length at once, and cuts them into batches.

    The arguments are those of `EvaluationBatcher`. The batches come longest first, or shuffled if
    they are `interleaved`.
    """

    def __init__(
        self,
        sizes: Ints,
        layout: Layout,
        own_batches: Ints | None,
        lengths_of: LengthsOf,
        *,
        interleaved: bool,
    ) -> None:
        self.layout, self.samples = layout, sizes
        self._sources = np.arange(len(sizes)).repeat(sizes)
        self._rows = join_ranges(np.zeros_like(sizes), sizes)
        groups = np.zeros_like(self._sources) if own_batches is None else self._sources
        batches = ints([layout.global_batch]) if own_batches is None else own_batches
        lengths = lengths_of(self._sources, self._rows)
        members, counts = batches_by_length(lengths, groups, batches, layout)
        # Samples that are too few for all ranks make a step with fillers.
        rest = np.setdiff1d(np.arange(len(groups)), members, assume_unique=True)
        self._members = np.append(members, rest)
        counts = np.append(counts, np.unique(groups[rest], return_counts=True)[1])
        self.count = len(counts)
        turns = full_permutation(self.count, make_key("evaluation")) if interleaved else slice(None)
        self._begins, self._counts = (counts.cumsum() - counts)[turns], counts[turns]

    def step_samples(self, steps: Ints, rank: int | None) -> StepSamples:
        begins, counts = self._begins[steps], self._counts[steps]
        places, sizes = self.layout.cut(begins, np.maximum(counts, self.layout.world_size), rank)
        lasts = np.repeat(begins + counts - 1, sizes)
        members = self._members[np.minimum(places, lasts)]
        rows, fillers = self._rows[members], np.flatnonzero(places > lasts).tolist()
        return StepSamples(self._sources[members], rows, rows, sizes, fillers)
