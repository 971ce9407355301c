"""Seed the random generators for a user's function, and restore them afterwards.

The global generators are those of Python, NumPy and torch on the CPU.

>>> before = generator_states()
>>> with fork_generators(7):
...     random.random() == random.Random(7).random()
True
>>> generator_states() == before
True
"""

import pickle
import random
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import starmap
from typing import Any, TypeVar

import numpy as np
import torch

from lightning_sampling.errors import SamplingError
from lightning_sampling.order.integers import make_key
from lightning_sampling.sources import generators
from lightning_sampling.sources.generators import Generator

T = TypeVar("T")

GENERATOR_LOCK = threading.RLock()
"""A shard holds this lock while it uses the global generators, which all threads share."""


class HeldGenerators:
    """The generators that some of the user's objects hold. Each process finds those of its copy."""

    def __init__(self, *holders: object) -> None:
        self._holders, self._searches = holders, 0
        self._found: list[Generator] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return HeldGenerators, self._holders

    def find(self) -> list[Generator]:
        """Return the generators that the objects hold."""
        # An object may make its generator when it is first called, so it is searched twice.
        if self._searches < 2:
            self._found = generators.find_generators(*self._holders)
            self._searches += 1
        return self._found

    def call(self, key: int, function: Callable[..., T], *arguments: Any) -> T:
        """Call a function with the held generators seeded by `key`.

        Their states are restored afterwards, since the user's other code may draw from them too.
        """
        if not (found := self.find()):
            return function(*arguments)
        states = list(map(generators.get_generator_state, found))
        try:
            for number, generator in enumerate(found):
                generators.seed(generator, make_key(key, "held", number))
            return function(*arguments)
        finally:
            for generator, state in zip(found, states, strict=True):
                generators.set_state(generator, state)


def _reseed(key: int) -> None:
    random.seed(key)
    np.random.seed([key & 0xFFFFFFFF, key >> 32])
    # `torch.manual_seed` would reseed the GPUs' generators too, which `fork_generators` does not
    # restore.
    torch.default_generator.manual_seed(key)


@contextmanager
def fork_generators(key: int | None = None) -> Iterator[None]:
    """Restore the global generators after a block. With a `key`, seed them for that block."""
    python, numpy, tensor = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        if key is not None:
            _reseed(key)
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(tensor)


@contextmanager
def watch_draws(key: int) -> Iterator[Callable[[], bool]]:
    """Seed the global generators for one batch of a shard, and keep other shards' threads out.

    The block is given a function that returns whether any number has been drawn so far.
    """
    with GENERATOR_LOCK, fork_generators(key):
        before = generator_states()
        yield lambda: generator_states() != before


def map_seeded(
    function: Callable[[int, Any], T],
    values: Iterable[Any],
    keys: Iterable[int] | None,
    held: HeldGenerators,
) -> list[T]:
    """Call `function(index, value)` on each value, with all generators seeded by that value's key.

    Nothing is seeded if `keys` is None.
    """
    if keys is None:
        return list(starmap(function, enumerate(values)))
    results = []
    with fork_generators():
        for index, (value, key) in enumerate(zip(values, keys, strict=False)):
            _reseed(key)
            results.append(held.call(key, function, index, value))
    return results


def generator_states() -> tuple[object, ...]:
    """Return the global generators' states, which change whenever a number is drawn."""
    tensor = torch.get_rng_state().numpy()
    return random.getstate(), pickle.dumps((np.random.get_state(), tensor))


@contextmanager
def forbid_draws(where: str) -> Iterator[None]:
    """Raise if a block draws random numbers. Use this where all ranks and workers must agree."""
    before = generator_states()
    yield
    if generator_states() != before:
        raise SamplingError(
            f"{where}: draws random numbers, so readers of the stream would disagree on its rows. "
            "Decide from the row alone, for example by a hash of its text."
        )
