"""Exact integer arithmetic and keyed hashes: the same on every platform and NumPy version."""

import hashlib
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

Ints: TypeAlias = NDArray[np.int64]
Keys: TypeAlias = NDArray[np.uint64]

MAX_SIZE = 2**55
"""Up to here the float estimate in `muldiv` is close enough to be corrected in 64 bits."""

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_MULTIPLIERS = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)
_SHIFTS = np.uint64(30), np.uint64(27), np.uint64(31)


def ints(values: ArrayLike) -> Ints:
    """Return the values as an array of int64."""
    return np.asarray(values, dtype=np.int64)


def keys(values: ArrayLike) -> Keys:
    """Return the values as an array of uint64."""
    return np.asarray(values, dtype=np.uint64)


def make_key(*labels: int | str) -> int:
    """Hash a seed, a purpose and whatever else sets one random choice apart to 64 bits."""
    text = "".join([f"{len(label)}:{label}" for label in map(str, labels)])
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


def hashed(key: int | Keys, values: Ints | Keys) -> Keys:
    """Return, for each value, that output of the SplitMix64 generator seeded with `key`."""
    state: Keys = values.view(np.uint64) * _GOLDEN + np.asarray(key, dtype=np.uint64)
    state ^= state >> _SHIFTS[0]
    state *= _MULTIPLIERS[0]
    state ^= state >> _SHIFTS[1]
    state *= _MULTIPLIERS[1]
    state ^= state >> _SHIFTS[2]
    return state


def advance_key(key: int, outputs: int) -> int:
    """Return the key of the same generator once it has given that many outputs."""
    return (key + outputs * int(_GOLDEN)) % 2**64


def below(bound: int | Ints, key: int | Keys, values: Ints) -> Ints:
    """Return a keyed random number in [0, bound) for each value."""
    return (hashed(key, values) % np.asarray(bound, dtype=np.uint64)).view(np.int64)


def muldiv(a: Ints, b: int | Ints, divisor: int | Ints) -> tuple[Ints, Ints]:
    """Return `divmod(a * b, divisor)`, which is exact even where the product overflows."""
    estimate = (a * (b / divisor)).astype(np.int64)
    # Both products wrap around, but their difference is small and so comes out right.
    correction, remainder = np.divmod(a * b - estimate * divisor, divisor)
    return estimate + correction, remainder
