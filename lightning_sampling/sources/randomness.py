"""Lend the global random generators to users' functions, and hand them back untouched."""

import pickle
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from lightning_sampling.errors import SamplingError


def reseed(key: int) -> None:
    random.seed(key)
    np.random.seed([key & 0xFFFFFFFF, key >> 32])
    # `torch.manual_seed` would reseed the GPUs' generators too, which `borrowed` does not restore.
    torch.default_generator.manual_seed(key)


@contextmanager
def borrowed(key: int | None = None) -> Iterator[None]:
    python, numpy, tensor = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        if key is not None:
            reseed(key)
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(tensor)


@contextmanager
def untouched(where: str) -> Iterator[None]:
    """Refuse a function that draws random numbers where all readers must reach one result."""

    def states() -> tuple[object, ...]:
        tensor = torch.get_rng_state().numpy()
        return random.getstate(), pickle.dumps((np.random.get_state(), tensor))

    before = states()
    yield
    if states() != before:
        raise SamplingError(
            f"{where}: draws random numbers, so readers of the stream would disagree on its rows. "
            "Decide from the row alone, for example by a hash of its text."
        )
