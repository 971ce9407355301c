"""Cut a window into global batches that follow `distinct_by` or `class_batches`.

Only full batches are cut, and the other samples wait for the next window. So under `distinct_by`
only an epoch's last window has short batches, and under `class_batches` none has.
"""

from collections.abc import Callable, Iterator
from itertools import chain

import numpy as np

from lightning_sampling.order.distinct import Batch, first_fit, fit_to_the_end
from lightning_sampling.order.epochs import Samples
from lightning_sampling.order.integers import Ints, Keys, ints
from lightning_sampling.order.layout import Layout
from lightning_sampling.order.shuffles import Mask
from lightning_sampling.order.sorting import Floats, find_room

ValuesOf = Callable[[Ints, Ints], tuple[Keys, Mask]]
"""Returns a row of hashed values for each sample, and whether the sample may be given at all. Its
arguments are the samples' sources and their numbers in those."""


def batches_by_values(
    values: Keys, lengths: Floats, groups: Ints, global_batches: Ints, layout: Layout, is_last: bool
) -> tuple[Ints, Ints, int]:
    """Cut batches in which no value comes twice, with the longest samples first.

    Args:
        groups: A number for each sample, such that no batch may hold two. It is the sample's source
            under `batching: per_source`, and otherwise 0.
        global_batches: The batch size for each of those numbers.
        is_last: Whether this is the epoch's last window, after which no sample can wait.

    Returns:
        The samples' indices batch by batch, the batches' sizes, and how many of the first batches
        must keep their places. The others are in the order in which they fill up.
    """
    of_samples, room = values.tolist(), find_room(lengths, global_batches[groups], layout).tolist()
    first, others = list[Batch](), list[Batch]()
    for group, indices in _split_by_group(groups, np.argsort(-lengths, kind="stable")):
        if is_last:
            smallest = int(layout.smallest_of(global_batches)[group])
            early, late = fit_to_the_end(of_samples, room, indices.tolist(), smallest)
            first, others = first + early, others + late
        else:
            batches = first_fit(of_samples, room, indices.tolist())
            others += (batch for batch in batches if len(batch) == room[batch[0]])
    batches = first + sorted(others, key=max)
    return ints(list(chain.from_iterable(batches))), ints(list(map(len, batches))), len(first)


def batches_by_class(
    classes: Keys, samples: Samples, groups: Ints, global_batches: Ints, layout: Layout
) -> tuple[Ints, Ints]:
    """Cut batches of whole runs of draws, in which each rank's runs are of different classes."""
    assert layout.rule is not None
    rows, ranks = layout.rule.class_rows, layout.world_size
    runs, steps = _find_whole_runs(samples, rows), list[Batch]()
    of_runs = classes[runs[:, 0]].tolist()
    for group, indices in _split_by_group(groups[runs[:, 0]], np.arange(len(runs))):
        size = int(global_batches[group]) // rows
        # With enough classes for a whole step, the steps do not depend on the number of ranks.
        parts = 1 if size <= layout.rule.fewest_classes else ranks
        batches = first_fit(of_runs, [size // parts] * len(runs), indices.tolist())
        full = sorted((batch for batch in batches if len(batch) == size // parts), key=max)
        steps += (list(chain(*full[at - parts : at])) for at in range(parts, len(full) + 1, parts))
    steps.sort(key=max)
    return runs[list(chain.from_iterable(steps))].ravel(), ints(list(map(len, steps))) * rows


def _find_whole_runs(samples: Samples, rows: int) -> Ints:
    """Return the indices of the samples in each run that is complete, in the order they end."""
    order = np.lexsort((samples.draws, samples.sources))
    sources, draws = samples.sources[order], samples.draws[order]
    firsts = np.flatnonzero(draws[: max(len(draws) - rows + 1, 0)] % rows == 0)
    lasts = firsts + rows - 1
    firsts = firsts[(sources[lasts] == sources[firsts]) & (draws[lasts] - draws[firsts] < rows)]
    runs = order[firsts[:, None] + np.arange(rows)]
    return ints(runs[runs[:, -1].argsort()])


def _split_by_group(groups: Ints, indices: Ints) -> Iterator[tuple[int, Ints]]:
    """Yield each group with those of the indices that belong to it, in their order."""
    indices = indices[groups[indices].argsort(kind="stable")]
    numbers, firsts = np.unique(groups[indices], return_index=True)
    return zip(numbers.tolist(), np.split(indices, firsts[1:]), strict=False)
