"""Seed the random generators for a user's function, and restore them afterwards.

The global generators are those of Python, NumPy and torch on the CPU.

>>> before = generator_states()
>>> with fork_generators(7):
...     random.random() == random.Random(7).random()
True
>>> generator_states() == before
True
"""

import ctypes
import pickle
import random
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import starmap
from typing import Any, NamedTuple, TypeVar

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

    @property
    def has_any(self) -> bool:
        """Whether the objects hold a generator, or may still turn out to."""
        return bool(self._found) or self._searches < 2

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


class _NumPyState:
    """Gets and sets the state of NumPy's global generator, as bytes that can be compared.

    NumPy takes as long to copy that state out as we take to make a small batch. So the last copy is
    used again while the generator's memory is the same.
    """

    _MERSENNE_BYTES = 625 * 4

    def __init__(self) -> None:
        self._last: tuple[bytes | None, bytes] = None, b""

    def get(self) -> bytes:
        memory, (last_memory, pickled) = self._read_memory(), self._last
        if memory is None or memory != last_memory:
            state = np.random.get_state(legacy=False)
            self._remember(state, pickled := pickle.dumps(state))
        return pickled

    def set(self, pickled: bytes) -> None:
        np.random.set_state(state := pickle.loads(pickled))
        self._remember(state, pickled)

    def _remember(self, state: dict[str, Any], pickled: bytes) -> None:
        # The second of a pair of normal draws waits outside that memory.
        self._last = None if state["has_gauss"] else self._read_memory(), pickled

    def _read_memory(self) -> bytes | None:
        bits = np.random.get_bit_generator()  # type: ignore[attr-defined]
        if type(bits) is not np.random.MT19937:
            return None
        return ctypes.string_at(bits.ctypes.state_address, self._MERSENNE_BYTES)


class _GlobalGenerator(NamedTuple):
    seed: Callable[[int], object]
    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]
    names: str
    """A pattern for the names by which code may reach it."""


_numpy_state = _NumPyState()
_PYTHON = _GlobalGenerator(random.seed, random.getstate, random.setstate, r"\b(random|getstate)\b")
_NUMPY = _GlobalGenerator(
    lambda key: np.random.seed([key & 0xFFFFFFFF, key >> 32]),
    _numpy_state.get,
    _numpy_state.set,
    r"\b(random|get_state)\b",
)
# `torch.manual_seed` would reseed the GPUs' generators too, which nothing here restores.
_TORCH = _GlobalGenerator(
    torch.default_generator.manual_seed,
    lambda: torch.get_rng_state().numpy().tobytes(),
    lambda state: torch.set_rng_state(torch.frombuffer(bytearray(state), dtype=torch.uint8)),
    r"\brand|normal|uniform|bernoulli|multinomial|initial_seed|_rng|get_state",
)
_GLOBAL = _PYTHON, _NUMPY, _TORCH


class GeneratorUse:
    """Learns which global generators a function draws from, since seeding outweighs a cheap one.

    The first rows have all generators seeded, and later ones those that were used so far. A use
    shows in a generator's state. The names in the function's own code count as a use too, since it
    may draw only rarely, or read a state and leave it as it was.

    Attributes:
        has_missed: Whether a generator was used that had not been seeded. The caller must then drop
            the results and make them again, from rows that are loaded anew.
    """

    def __init__(self, *functions: object) -> None:
        names = " ".join(generators.list_names_in_code(*functions))
        self.unused = [each for each in _GLOBAL if not re.search(each.names, names)]
        self.is_known = self.has_missed = False

    def watch(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call a function, and take the generators that it draws from off `unused`."""
        before = [(generator, generator.get_state()) for generator in self.unused]
        try:
            return function(*arguments)
        finally:
            self.unused = [
                generator for generator, state in before if generator.get_state() == state
            ]


@contextmanager
def fork_generators(key: int | None = None) -> Iterator[None]:
    """Restore the global generators after a block. With a `key`, seed them for that block."""
    states = generator_states()
    try:
        if key is not None:
            for generator in _GLOBAL:
                generator.seed(key)
        yield
    finally:
        for generator, state in zip(_GLOBAL, states, strict=True):
            generator.set_state(state)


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
    use: GeneratorUse | None = None,
) -> list[T]:
    """Call `function(index, value)` on each value, with the generators seeded by that value's key.

    Nothing is seeded if `keys` is None. With a `use`, see its `has_missed` afterwards.
    """
    if keys is None:
        return list(starmap(function, enumerate(values)))
    skipped = use.unused if use and use.is_known else []
    seeders = [generator.seed for generator in _GLOBAL if generator not in skipped]
    if use and not use.is_known:
        function, use.is_known = partial(use.watch, function), True
    results, states = [], generator_states()
    try:
        if not (seeders or held.has_any):
            return list(starmap(function, enumerate(values)))
        for index, (value, key) in enumerate(zip(values, keys, strict=False)):
            for seed in seeders:
                seed(key)
            results.append(held.call(key, function, index, value))
    finally:
        for generator, state in zip(_GLOBAL, states, strict=True):
            if use and generator in skipped:
                if generator.get_state() == state:
                    continue
                use.unused, use.has_missed = [g for g in use.unused if g is not generator], True
            generator.set_state(state)
    return results


def generator_states() -> tuple[object, ...]:
    """Return the global generators' states, which change whenever a number is drawn."""
    return tuple([generator.get_state() for generator in _GLOBAL])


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
