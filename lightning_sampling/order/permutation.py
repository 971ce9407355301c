"""Keyed permutations that are evaluated at any index and never stored.

>>> permute(np.arange(5), 5, key=7).tolist()
[1, 2, 0, 4, 3]
"""

import numpy as np

from lightning_sampling.order.integers import Ints, Keys, hashed, ints

_ROUNDS = 8
_SMALL = 64
"""A Feistel network on fewer values than this is measurably uneven."""


def permute(indices: Ints, size: int | Ints, key: int | Keys) -> Ints:
    """Map indices in [0, size) one to one onto [0, size).

    `size` and `key` may differ from index to index, so one call serves any number of sources.
    """
    sizes = np.broadcast_to(ints(size), indices.shape)
    keys = np.broadcast_to(np.asarray(key, dtype=np.uint64), indices.shape)
    small = sizes <= _SMALL
    result = np.empty_like(indices)
    for method, chosen in ((_rank_among_hashes, small), (_cycle_walk, ~small)):
        if chosen.all() and len(indices):
            return method(indices, sizes, keys)
        if chosen.any():
            result[chosen] = method(indices[chosen], sizes[chosen], keys[chosen])
    return result


def full_permutation(size: int, key: int) -> Ints:
    """Return a whole permutation of [0, size), for things that are in memory anyway."""
    return np.argsort(hashed(key, np.arange(size)), kind="stable")


def _rank_among_hashes(indices: Ints, sizes: Ints, keys: Keys) -> Ints:
    """Map each index to the rank of its hash among those of all indices."""
    candidates = np.arange(sizes.max())
    smaller = hashed(keys[:, None], candidates) < hashed(keys, indices)[:, None]
    return ints((smaller & (candidates < sizes[:, None])).sum(axis=1))


def _cycle_walk(indices: Ints, sizes: Ints, keys: Keys) -> Ints:
    """Apply the Feistel network again and again, until each result is below its size."""
    result = _feistel(indices, sizes, keys)
    outside = np.flatnonzero(result >= sizes)
    while len(outside):
        result[outside] = _feistel(result[outside], sizes[outside], keys[outside])
        outside = outside[result[outside] >= sizes[outside]]
    return result


def _feistel(indices: Ints, sizes: Ints, keys: Keys) -> Ints:
    """Permute a grid of `height` x 2**`bits` cells, which exceeds `size` by under one line."""
    bits = (np.frexp(sizes)[1] // 2).astype(np.uint64)
    one, half_word = np.uint64(1), np.uint64(32)
    mask = (one << bits) - one
    height = (sizes.view(np.uint64) + mask) >> bits
    high: Keys = indices.view(np.uint64) >> bits
    low: Keys = indices.view(np.uint64) & mask
    for number in range(0, _ROUNDS, 2):
        high += (hashed(keys, low | np.uint64(number << 32)) >> half_word) * height >> half_word
        # Unsigned: the difference wraps to a huge number unless `high` is out of range.
        high = np.minimum(high, high - height)
        low = (low + hashed(keys, high | np.uint64(number + 1 << 32))) & mask
    return (high << bits | low).view(np.int64)
