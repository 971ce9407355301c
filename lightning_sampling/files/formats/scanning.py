"""Find and count bytes, several times as fast as `bytes` does."""

from collections.abc import Iterator
from functools import reduce
from operator import ior

import numpy as np
from numpy.typing import NDArray

from lightning_sampling.plan.integers import Ints

_PIECE = 1 << 18
"""Masks of this size stay in the processor's cache."""


def places_of(wanted: bytes, data: bytes) -> Ints:
    """Where any of the wanted bytes is."""
    places = [start + np.flatnonzero(mask) for start, mask in _masks(wanted, data)]
    return np.concatenate(places) if places else np.empty(0, np.int64)


def count_of(wanted: bytes, data: bytes) -> int:
    return sum(int(np.count_nonzero(mask)) for _, mask in _masks(wanted, data))


def ending_lines(data: bytes, breaks: Ints) -> Ints:
    """Those places of CR and LF at which a line ends."""
    codes = np.frombuffer(data, np.uint8)
    here, following = codes.take(breaks), codes.take(breaks + 1, mode="clip")
    return breaks.compress((here == ord("\n")) | (following != ord("\n")))


def _masks(wanted: bytes, data: bytes) -> Iterator[tuple[int, NDArray[np.bool_]]]:
    codes, present = np.frombuffer(data, np.uint8), [code for code in wanted if code in data]
    for start in range(0, len(data), _PIECE) if present else ():
        yield start, reduce(ior, (codes[start : start + _PIECE] == code for code in present))
