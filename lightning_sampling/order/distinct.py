"""Cut some samples into batches in which no value comes twice.

>>> first_fit([["a"], ["a"], ["b"], ["c"], ["a"]], room=[2] * 5, indices=range(5))
[[0, 2], [1, 3], [4]]

Each sample joins the first batch that has room, and has none of its values. A sample has no effect
on the batches that it does not join. So if whole batches are taken away and the rest is cut again,
the others come out as they were. That is what makes a resume exact.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence

Values = Sequence[Sequence[Hashable]]
"""The values of each sample."""
Batch = list[int]


def first_fit(values: Values, room: Sequence[int], indices: Iterable[int]) -> list[Batch]:
    """Return batches of the samples with these indices.

    `room` has, for each sample, the size of a full batch that begins with that sample.
    """
    batches: list[Batch] = []
    # These are sets of batches, as integers with a bit for each.
    full, holding = 0, defaultdict[Hashable, int](int)
    for index in indices:
        barred, own = full, values[index]
        for value in own:
            barred |= holding[value]
        bit = ~barred & (barred + 1)
        for value in own:
            holding[value] |= bit
        if (number := bit.bit_length()) > len(batches):
            batches.append([])
        batch = batches[number - 1]
        batch.append(index)
        if len(batch) == room[batch[0]]:
            full |= bit
    return batches


def fit_to_the_end(
    values: Values, room: Sequence[int], indices: Sequence[int], smallest: int
) -> tuple[list[Batch], list[Batch]]:
    """Cut an epoch's last samples into batches, of which as few as possible are short.

    `first_fit` leaves the samples with frequent values for last, where nothing fills their batches
    up. So those are given first, with other samples around them.

    Returns:
        The batches that must come first and in this order, and the others. None has fewer than
        `smallest` samples.
    """
    first: list[Batch] = []
    while True:
        batches = first_fit(values, room, indices)
        runnable = [batch for batch in batches if len(batch) >= smallest]
        if sum(len(batch) < room[batch[0]] for batch in batches) < 2:
            return first, runnable
        # The other batches must keep enough samples to run.
        most = max(len(indices) - smallest * (len(batches) - 1), smallest)
        taken = _fill(values, room, [i for batch in batches[::-1] for i in batch[::-1]], most)
        if len(taken) < smallest:
            if not runnable:
                return first, []
            taken = set(runnable[0])
        first.append([index for index in indices if index in taken])
        indices = [index for index in indices if index not in taken]


def _fill(values: Values, room: Sequence[int], indices: Iterable[int], most: int) -> set[int]:
    """Return one batch of up to `most` samples, which takes each sample that fits in turn."""
    batch, held = set[int](), set[Hashable]()
    for index in indices:
        if len(batch) < min(most, room[index]) and held.isdisjoint(values[index]):
            batch.add(index)
            held.update(values[index])
            most = min(most, room[index])
    return batch
