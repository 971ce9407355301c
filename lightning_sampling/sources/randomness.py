"""Lend the global random generators to users' functions, and hand them back untouched."""

import pickle
import random
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import starmap
from typing import Any

import numpy as np
import torch

from lightning_sampling.errors import SamplingError

IN_TURN = threading.RLock()
"""Held by a part while it has the generators, which the threads of an executor share."""


def _reseed(key: int) -> None:
    random.seed(key)
    np.random.seed([key & 0xFFFFFFFF, key >> 32])
    # `torch.manual_seed` would reseed the GPUs' generators too, which `borrowed` does not restore.
    torch.default_generator.manual_seed(key)


@contextmanager
def borrowed(key: int | None = None) -> Iterator[None]:
    python, numpy, tensor = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        if key is not None:
            _reseed(key)
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(tensor)


def map_seeded(
    function: Callable[[int, Any], Any], values: Iterable[Any], keys: Iterable[int] | None
) -> list[Any]:
    """`function(index, value)` of each value, with the generators seeded by that value's key."""
    if keys is None:
        return list(starmap(function, enumerate(values)))
    results = []
    with borrowed():
        for index, (value, key) in enumerate(zip(values, keys, strict=False)):
            _reseed(key)
            results.append(function(index, value))
    return results


def generator_states() -> tuple[object, ...]:
    """Equal to earlier ones if no random number was drawn in between."""
    tensor = torch.get_rng_state().numpy()
    return random.getstate(), pickle.dumps((np.random.get_state(), tensor))


@contextmanager
def untouched(where: str) -> Iterator[None]:
    """Refuse a function that draws random numbers where all readers must reach one result."""
    before = generator_states()
    yield
    if generator_states() != before:
        raise SamplingError(
            f"{where}: draws random numbers, so readers of the stream would disagree on its rows. "
            "Decide from the row alone, for example by a hash of its text."
        )
