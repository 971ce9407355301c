"""The order of a source under `class_batches`: a few rows of one class, and then of the next.

>>> from lightning_sampling.order.shuffles import NO_SHUFFLE
>>> order = ClassOrder(ints([0, 0, 0, 1, 2, 2]), rows=2, digest="")
>>> order.locate(NO_SHUFFLE, np.arange(12)).reshape(-1, 2).tolist()
[[0, 1], [3, 3], [4, 5], [2, 0], [3, 3], [4, 5]]

The source's draws come in runs of `rows`. The runs go through all classes in passes, and each run
takes the next rows of its class.
"""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from lightning_sampling.order.integers import Ints, hashed, ints
from lightning_sampling.order.permutation import permute
from lightning_sampling.order.shuffles import Kind, Mask, RowOrder, ShuffleSpec

NO_CLASS = -1


class ClassOrder(RowOrder):
    """Draws all classes evenly.

    Args:
        classes: The number of each sample's class, or `NO_CLASS` for one that is never drawn.
        rows: The length of a run.
    """

    def __init__(self, classes: Ints, rows: int, digest: str) -> None:
        self._classes, self._rows, self.digest = classes, rows, digest
        self._members = classes.argsort(kind="stable")[np.count_nonzero(classes == NO_CLASS) :]
        self._numbers, self._firsts, self._sizes = np.unique(
            classes[self._members], return_index=True, return_counts=True
        )
        self.size, self.class_count = len(self._members), len(self._numbers)

    @cached_property
    def drawable(self) -> Ints:
        return np.sort(self._members)

    def locate(self, shuffle: ShuffleSpec, draws: Ints) -> Ints:
        runs, inside = np.divmod(draws, self._rows)
        passes, classes = np.divmod(runs + shuffle.offset // self._rows, self.class_count)
        is_shuffled, key = shuffle.kind == Kind.SHUFFLED, np.uint64(shuffle.base_key)
        if is_shuffled:
            classes = permute(classes, self.class_count, hashed(shuffle.base_key, passes))
        taken, sizes = passes * self._rows + inside, self._sizes[classes]
        indices = taken % sizes
        if is_shuffled:
            # A class is shuffled anew only between two runs, or one run could hold a row twice.
            cycles = taken // np.lcm(sizes, self._rows)
            indices = permute(indices, sizes, hashed(hashed(int(~key), classes), cycles))
        return ints(self._members[self._firsts[classes] + indices])

    def find_replacements(self, numbers: Ints) -> Iterator[tuple[Mask, Ints]]:
        classes = self._numbers.searchsorted(self._classes[numbers])
        for number in np.unique(classes):
            first = self._firsts[number]
            yield classes == number, self._members[first : first + self._sizes[number]]
