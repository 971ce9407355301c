"""The order of a source that is fetched in blocks, such that few are needed at any time.

>>> order = BlockOrder(ints([3, 3, 3, 3]), window=2)
>>> (order.block_pass(0, 12, 0, key=5)(np.arange(12)) // 3).tolist()
[3, 2, 2, 3, 2, 3, 1, 0, 1, 0, 0, 1]

The base permutation moves whole blocks, so a part of a source lies in as few as can hold it. A
pass shuffles its blocks, and then the samples within each window of them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from lightning_sampling.order.integers import Ints, hashed, ints, make_key, muldiv
from lightning_sampling.order.permutation import full_permutation, permute

IndexMap = Callable[[Ints], Ints]

_LEAST_RANGES = 16
"""A hold-out comes from at least this many places, so it meets each sixteenth of a sorted file."""
_PHASES = 1 << 20


@dataclass(frozen=True, eq=False)
class Runs:
    """Runs of consecutive numbers, laid end to end, as a map from an index to a number.

    No run is empty.
    """

    begins: Ints
    sizes: Ints

    @classmethod
    def of(cls, sizes: Ints) -> "Runs":
        """Return all numbers from 0 on, in runs of these sizes."""
        return cls(np.cumsum(sizes) - sizes, sizes).only(sizes > 0)

    @cached_property
    def edges(self) -> Ints:
        """The index at which each run begins, and then the end."""
        return np.append(0, np.cumsum(self.sizes))

    @property
    def total(self) -> int:
        return int(self.edges[-1])

    def run_of(self, indices: Ints) -> Ints:
        """Return the number of the run that holds each index."""
        return self.edges.searchsorted(indices, "right") - 1

    def __call__(self, indices: Ints) -> Ints:
        runs = self.run_of(indices)
        return ints(self.begins[runs] + indices - self.edges[runs])

    def only(self, chosen: object) -> "Runs":
        """Return the runs that a NumPy index picks."""
        return Runs(self.begins[chosen], self.sizes[chosen])  # type: ignore[call-overload]

    def shuffled(self, key: int) -> "Runs":
        """Return the same runs in a keyed random order."""
        return self.only(full_permutation(len(self.sizes), key))

    def ascending(self) -> "Runs":
        """Return the same runs in the order of their numbers."""
        return self.only(self.begins.argsort())

    def cut(self, *spans: tuple[int, int]) -> "Runs":
        """Return the parts of the runs that lie in these ranges of indices."""
        begins, sizes = [], []
        for first, end in spans:
            edges = self.edges.clip(first, end)
            begins.append(self.begins + edges[:-1] - self.edges[:-1])
            sizes.append(np.diff(edges))
        runs = Runs(np.concatenate(begins), np.concatenate(sizes))
        return runs.only(runs.sizes > 0)

    def divide(self, begins: Ints, ends: Ints) -> tuple["Runs", "Runs"]:
        """Return the parts that lie in some ascending, disjoint ranges of indices, and the rest."""
        edges = np.unique(np.concatenate([self.edges, begins, ends]))
        parts = Runs(self(edges[:-1]), np.diff(edges))
        is_inside = begins.searchsorted(edges[:-1], "right") > ends.searchsorted(
            edges[:-1], "right"
        )
        return parts.only(is_inside), parts.only(~is_inside)


def spread_ranges(blocks: Runs, size: int, key: int) -> tuple[Ints, Ints]:
    """Return the begins and ends of evenly spaced ranges that have `size` indices in all.

    >>> [edges.tolist()[:4] for edges in spread_ranges(Runs.of(ints([100] * 32)), 160, key=1)]
    [[0, 200, 400, 600], [10, 210, 410, 610]]

    Each range keeps to one block where it can, so that few have to be fetched.
    """
    count = _count_ranges(blocks, size)
    sizes = np.diff(muldiv(np.arange(count + 1), size, count)[0])
    gaps = np.diff(muldiv(np.arange(count + 1), blocks.total - size, count)[0])
    firsts = np.cumsum(sizes + gaps) - sizes - gaps
    # All ranges lie equally far into their strata, so that no long stretch is left without one.
    begins = firsts + muldiv(gaps + 1, key % _PHASES, _PHASES)[0]
    block_ends = blocks.edges[blocks.run_of(begins) + 1]
    begins = np.maximum(np.minimum(begins, block_ends - sizes), firsts)
    return begins, begins + sizes


def spread_fold(blocks: Runs, fold: int, folds: int, key: int) -> tuple[Ints, Ints]:
    """Return the begins and ends of one fold's ranges. The folds take turns along the indices."""
    count = _count_ranges(blocks, blocks.total // folds) * folds
    numbers = np.arange(full_permutation(folds, key)[fold], count, folds)
    return muldiv(numbers, blocks.total, count)[0], muldiv(numbers + 1, blocks.total, count)[0]


def _count_ranges(blocks: Runs, size: int) -> int:
    """Return into how many ranges `size` indices are divided. None is longer than a mean block."""
    return min(max(_LEAST_RANGES, -(-size * len(blocks.sizes) // blocks.total)), size)


@dataclass(frozen=True, eq=False)
class BlockPass:
    """One pass over some blocks, as a map from an index to a sample's number."""

    runs: Runs
    windows: Runs
    """The ranges of indices into `runs` that are shuffled together."""
    key: int

    def __call__(self, indices: Ints) -> Ints:
        numbers = self.windows.run_of(indices)
        begins, sizes = self.windows.begins[numbers], self.windows.sizes[numbers]
        return self.runs(begins + permute(indices - begins, sizes, hashed(self.key, numbers)))

    @property
    def same_block_chance(self) -> float:
        """The chance that two neighbouring samples are of one block."""
        sizes = self.runs.sizes.astype(float)
        of_window = self.windows.sizes[self.windows.run_of(self.runs.edges[:-1])]
        return float((sizes * (sizes - 1) / np.maximum(of_window - 1, 1)).sum() / sizes.sum())


class BlockOrder:
    """The passes over one source that is fetched in blocks.

    Args:
        sizes: The number of samples in each block.
        window: The most blocks whose samples are shuffled together.
    """

    def __init__(self, sizes: Ints, window: int) -> None:
        self.blocks, self.window = Runs.of(sizes), window
        # A batch may reach from one pass into the next, and a lookup may be in a third.
        self.block_pass = lru_cache(3)(self._make_pass)
        self.in_order = lru_cache(2)(self._in_order)

    def __reduce__(self) -> tuple[object, ...]:
        return BlockOrder, (self.blocks.sizes, self.window)

    def _make_pass(self, start: int, count: int, base_key: int, key: int) -> BlockPass:
        """Shuffle `count` samples of the base permutation from `start` on, wrapping around."""
        runs = self.blocks
        if count < runs.total:
            spans = (start, start + count), (0, max(start + count - runs.total, 0))
            runs = runs.shuffled(base_key).cut(*spans)
        runs = runs.shuffled(make_key(key, "blocks"))
        # The windows are even, since a short last one would be shuffled worse than the others.
        windows = -(-len(runs.sizes) // self.window)
        edges = runs.edges[np.arange(windows + 1) * len(runs.sizes) // windows]
        return BlockPass(runs, Runs.of(np.diff(edges)), key)

    def _in_order(self, start: int, end: int, base_key: int) -> Runs:
        """Return a range of the base permutation, sorted into the source's own order."""
        return self.blocks.shuffled(base_key).cut((start, end)).ascending()
