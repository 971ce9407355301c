"""Which source holds a position, and how many draws of that source came before it.

>>> source, draw = Interleave([4, 2], key=3).locate(np.arange(6))
>>> source.tolist(), draw.tolist()
([0, 1, 1, 0, 0, 0], [0, 0, 1, 1, 2, 3])

Sources are the leaves of a binary tree, and each node shares its positions between its children in
blocks of 16. The rarer child's k-th draw falls at a random point of its k-th stratum, which fixes
how many it has in each block; their places in the block are a random bit pattern. So every prefix
is within a few rows of its share, every position has the same odds (no rank is favoured, whatever
the layout), and a lookup costs log(sources) wherever it is.
"""

import math
from collections.abc import Sequence

import numpy as np

from lightning_sampling.order.integers import Ints, below, hashed, ints, muldiv

_BITS = 4
_BLOCK = 1 << _BITS
_ONES = sum((np.arange(1 << _BLOCK) >> bit) & 1 for bit in range(_BLOCK)) + ints(0)
# Sorted by their number of ones, then by value: those that fit a short block come first.
_PATTERNS = np.argsort(_ONES.astype(np.uint8), kind="stable")
_CHOOSE = ints([[math.comb(n, k) for k in range(_BLOCK + 1)] for n in range(_BLOCK + 1)])
_FIRST_PATTERN = np.cumsum(_CHOOSE[_BLOCK]) - _CHOOSE[_BLOCK]


class Interleave:
    """An even, keyed mix of sources that have the given counts.

    `ranking` lists the sources in the order of their leaves. By default that is by their numbers.
    """

    def __init__(self, counts: Sequence[int] | Ints, key: int, ranking: Ints | None = None) -> None:
        self.counts = ints(counts)
        self.total = int(self.counts.sum())
        self._drawn = (
            np.flatnonzero(self.counts) if ranking is None else ranking[self.counts[ranking] > 0]
        )
        self._depth = max(len(self._drawn) - 1, 0).bit_length()
        leaves = 1 << self._depth
        # A heap: the children of node n are 2n and 2n + 1.
        self._sizes = np.zeros(2 * leaves, np.int64)
        self._sizes[leaves : leaves + len(self._drawn)] = self.counts[self._drawn]
        for level in reversed(range(self._depth)):
            children = self._sizes[2 << level : 4 << level]
            self._sizes[1 << level : 2 << level] = children[::2] + children[1::2]
        left, right = self._sizes[::2], self._sizes[1::2]
        self._rare_size, self._rare_side = np.minimum(left, right), ints(right <= left)
        self._keys = hashed(key, np.arange(2 * leaves)).reshape(2, leaves)

    def locate(self, positions: Ints) -> tuple[Ints, Ints]:
        """Return the source at each position, and which of that source's draws it is."""
        node = np.ones_like(positions)
        slots = np.arange(len(positions))
        for level in range(self._depth):
            if level:
                # Neighbours in one node share a block, and so the work of finding its pattern.
                order = np.argsort((node & 1).astype(np.uint8), kind="stable")
                node, positions, slots = node[order], positions[order], slots[order]
            is_rare, rare_before = self._share_out(node, positions)
            node = 2 * node + (self._rare_side[node] == is_rare)
            positions = np.where(is_rare, rare_before, positions - rare_before)
        sources, draws = np.empty_like(node), np.empty_like(node)
        sources[slots], draws[slots] = self._drawn[node - (1 << self._depth)], positions
        return sources, draws

    def before(self, position: int | Ints) -> Ints:
        """Return each source's number of draws before a position, or before one position each."""
        positions = np.broadcast_to(ints(position), self.counts.shape)[self._drawn]
        leaf = np.arange(len(self._drawn)) + (1 << self._depth)
        for shift in range(self._depth, 0, -1):
            node, side = leaf >> shift, leaf >> (shift - 1) & 1
            _, rare_before = self._share_out(node, positions)
            is_rare = self._rare_side[node] == side
            positions = np.where(is_rare, rare_before, positions - rare_before)
        result = np.zeros_like(self.counts)
        result[self._drawn] = positions
        return result

    def last_positions(self) -> Ints:
        """Return the position of the last draw of each source that has any."""
        low, high = np.zeros_like(self.counts), np.full_like(self.counts, self.total)
        while (high - low > 1).any():
            middle = (low + high) // 2
            finished = self.before(middle) == self.counts
            low, high = np.where(finished, low, middle), np.where(finished, middle, high)
        return low

    def _share_out(self, nodes: Ints, positions: Ints) -> tuple[Ints, Ints]:
        """Return whether each position goes to its node's rarer child, and how many did before."""
        blocks = positions >> _BITS
        is_new = np.ones(len(blocks), bool)
        is_new[1:] = (blocks[1:] != blocks[:-1]) | (nodes[1:] != nodes[:-1])
        firsts = np.flatnonzero(is_new)
        node, block = nodes[firsts], blocks[firsts]

        begin = block << _BITS
        end = np.minimum(begin + _BLOCK, self._sizes[node])
        earlier = self._rare_before(node, begin)
        ones = self._rare_before(node, end) - earlier
        choice = below(_CHOOSE[end - begin, ones], self._keys[1, node], block)
        repeats = np.diff(firsts, append=len(blocks))
        pattern = np.repeat(_PATTERNS[_FIRST_PATTERN[ones] + choice], repeats)

        bit = positions & (_BLOCK - 1)
        return pattern >> bit & 1, np.repeat(earlier, repeats) + _ONES[pattern & (1 << bit) - 1]

    def _rare_before(self, node: Ints, position: Ints) -> Ints:
        """Return how many draws a node's rarer child has before the edge of a block."""
        size = self._sizes[node]
        stratum, progress = muldiv(position, self._rare_size[node], size)
        return stratum + (below(size, self._keys[0, node], stratum) < progress)
