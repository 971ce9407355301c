"""The order of a source whose samples have weights.

>>> order = WeightedOrder(np.array([1, 0, 3, 2], np.float32), "digest")
>>> shuffle = ShuffleSpec(0, Kind.SHUFFLED, 0, size=6, pass_key=1, base_key=2, packing_seed=0)
>>> sorted(order.locate(shuffle, np.arange(6)).tolist())
[0, 2, 2, 2, 3, 3]

This is systematic sampling. The samples are laid along a line in a random order, each as long as
its weight, and an epoch takes evenly spaced points of that line. So a sample is drawn its expected
number of times, rounded up or down.

From epoch to epoch all points are shifted, which evens the rounding out. An epoch that takes a
quarter of the samples shifts them by a quarter of their spacing, so equal weights rotate through
the source. Each time that adds up to the whole, a shift by the golden ratio breaks the cycle.

An epoch with more points than samples goes along the line in several passes. With three, the first
takes the points 0, 3, 6 and so on, and the second 1, 4, 7. So a sample's repeats lie far apart.
"""

from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_sampling.order.blocks import BlockOrder
from lightning_sampling.order.integers import MAX_SIZE, Ints, advance_key, hashed, ints, muldiv
from lightning_sampling.order.permutation import permute
from lightning_sampling.order.shuffles import Kind, RowOrder, ShuffleSpec

Weights = NDArray[np.float32]


class WeightedOrder(RowOrder):
    """Draws samples in proportion to their weights.

    Args:
        weights: The weight of each sample.
        blocks: The order by blocks, if the source is read on demand.
    """

    def __init__(self, weights: Weights, digest: str, blocks: BlockOrder | None = None) -> None:
        self.weights, self.digest, self._blocks = weights, digest, blocks
        self.size = int(np.count_nonzero(weights))
        # A batch may reach from one pass into the next.
        self._line, self._sorted_pass = lru_cache(2)(self._lay_out), lru_cache(2)(self._sort_pass)

    def __reduce__(self) -> tuple[Any, ...]:
        return WeightedOrder, (self.weights, self.digest, self._blocks)

    @cached_property
    def drawable(self) -> Ints:
        return np.flatnonzero(self.weights)

    def has_all_in(self, count: int) -> bool:
        """Return whether an epoch of this many draws is sure to have each sample with a weight."""
        weights = self.weights[self.drawable]
        return bool(float(weights.min()) * count >= weights.sum(dtype=np.float64))

    def locate(self, shuffle: ShuffleSpec, draws: Ints) -> Ints:
        # A round is the draws that were planned for the epoch. A change may ask for further rounds.
        count = shuffle.size or self.size
        passes = -(-count // self.size)
        rounds, inside = np.divmod(draws, count)
        each, extra = divmod(count, passes)
        numbers = np.maximum(inside // (each + 1), (inside - extra) // each)
        indices, sizes = (
            inside - numbers * each - np.minimum(numbers, extra),
            each + (numbers < extra),
        )
        serials = rounds * passes + numbers
        if shuffle.kind == Kind.SHUFFLED and not self._blocks:
            indices = permute(indices, sizes, hashed(shuffle.pass_key, serials))
            return self._find_samples(shuffle, rounds, indices * passes + numbers)
        rows = np.empty_like(draws)
        for serial in np.unique(serials).tolist():
            chosen = serials == serial
            rows[chosen] = self._sorted_pass(shuffle, serial, passes)[indices[chosen]]
        return rows

    def _find_samples(self, shuffle: ShuffleSpec, rounds: Ints, points: Ints) -> Ints:
        """Return the sample on which each point falls, given the round that the point is in."""
        (samples, ends), count = self._line(shuffle.base_key), shuffle.size or self.size
        total, (numbers, inverse) = int(ends[-1]), np.unique(rounds, return_inverse=True)

        def find_shift(round_number: int) -> int:
            cycles, taken = divmod(shuffle.offset + round_number * count, self.size)
            golden = advance_key(shuffle.base_key, cycles) * total >> 64
            return (golden + taken * total // self.size) % total

        shifts = ints(list(map(find_shift, numbers.tolist())))[inverse]
        places, remainders = muldiv(points, total, count)
        return samples[ends.searchsorted(places + (remainders + shifts) // count, "right")]

    def _lay_out(self, key: int) -> tuple[Ints, Ints]:
        """Return the samples in a random order, and where on the line each of them ends."""
        # With a sample's number in the low bits of its hash, a plain sort does an argsort's work.
        low_bits = np.uint64((1 << len(self.weights).bit_length()) - 1)
        tagged = hashed(key, self.drawable) & ~low_bits | self.drawable.view(np.uint64)
        tagged.sort()
        samples = (tagged & low_bits).view(np.int64)
        # Whole numbers add up to the same on every platform.
        bits = MAX_SIZE.bit_length() - 1 - self.size.bit_length() - np.frexp(self.weights.max())[1]
        lengths = np.ceil(np.ldexp(self.weights[samples], bits))
        return samples, lengths.astype(np.int64).cumsum()

    def _sort_pass(self, shuffle: ShuffleSpec, serial: int, passes: int) -> Ints:
        """Return all samples of one pass, in the source's own order or in that of its blocks."""
        round_number, number = divmod(serial, passes)
        points = np.arange(number, shuffle.size or self.size, passes)
        samples = np.sort(self._find_samples(shuffle, np.full_like(points, round_number), points))
        if not (self._blocks and shuffle.kind == Kind.SHUFFLED):
            return samples
        drawn = BlockOrder(np.bincount(self._blocks.blocks.run_of(samples)), self._blocks.window)
        key = advance_key(shuffle.pass_key, serial)
        return samples[drawn.block_pass(0, len(samples), 0, key)(np.arange(len(samples)))]
