"""Sort some samples by length, and cut them into global batches.

>>> from lightning_sampling.order.layout import Buckets
>>> lengths, layout = np.array([2, 9, 3, 4, 2.5, 8]), Layout(1, buckets=Buckets(9, window=6))
>>> members, sizes = batches_by_length(lengths, np.zeros(6, int), ints([1]), layout)
>>> [lengths[batch].tolist() for batch in np.split(members, sizes.cumsum()[:-1])]
[[9.0], [8.0], [4.0, 3.0], [2.5, 2.0]]

A batch's size depends only on its own longest sample. So if whole batches are taken away and the
rest is cut again, the others come out as they were. That is what makes a resume exact.
"""

from collections.abc import Callable
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from lightning_sampling.order.integers import Ints, ints
from lightning_sampling.order.layout import Layout

Floats = NDArray[np.float64]
LengthsOf = Callable[[Ints, Ints], Floats]
"""Returns the lengths of samples, given their sources and their numbers in those."""


def batches_by_length(
    lengths: Floats, groups: Ints, global_batches: Ints, layout: Layout
) -> tuple[Ints, Ints]:
    """Return the samples' indices, batch by batch and longest first, and the batches' sizes.

    No batch holds two groups. `global_batches` has each group's batch size, which counts unless
    there is a `max_total`. Samples that are too few to give every rank one are left out.
    """
    order = np.lexsort((-lengths, groups))
    ranks, room = layout.world_size, find_room(lengths, global_batches[groups], layout)[order]
    bounds = [0, *(np.flatnonzero(np.diff(groups[order])) + 1).tolist(), len(order)]
    is_kept, sizes = np.ones(len(order), bool), []
    for begin, end in pairwise(bounds):
        of_group = _batch_sizes(room[begin:end], ranks)
        sizes += of_group
        is_kept[begin + sum(of_group) : end] = False
    return order[is_kept], ints(sizes)


def find_room(lengths: Floats, global_batches: Ints, layout: Layout) -> Ints:
    """Return the size of a global batch in which each sample is the longest."""
    if not (layout.buckets and layout.buckets.max_total):
        return global_batches
    rows = _rows_that_fit(lengths, layout.buckets.max_total)
    return ints(layout.world_size * rows.clip(1, layout.max_rows))


def _rows_that_fit(lengths: Floats, max_total: float) -> Ints:
    """Return how many samples of each length one rank's batch can hold."""
    rows = np.floor(max_total / np.maximum(lengths, max_total / 2**32))
    # The quotient may have been rounded up to a whole number.
    return np.maximum(ints(rows - (rows * lengths > max_total)), 1)


def _batch_sizes(room: Ints, ranks: int) -> list[int]:
    """Cut sorted samples into batches, given the size of a batch that begins with each.

    A last batch with fewer samples than ranks borrows from the one before it, or is left out.
    """
    sizes, at = [], 0
    while at < len(room):
        sizes.append(min(room.item(at), len(room) - at))
        at += sizes[-1]
    if sizes and (lacking := ranks - sizes[-1]) > 0:
        if len(sizes) < 2 or sizes[-2] - lacking < ranks:
            return sizes[:-1]
        sizes[-2:] = sizes[-2] - lacking, ranks
    return sizes
