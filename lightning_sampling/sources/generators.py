"""Find the random generators that a user's function or dataset holds, and seed them.

A copy of such an object in each worker would draw the same numbers in every worker and epoch.

>>> from functools import partial
>>> add_noise = partial(print, steps=[{"rng": np.random.default_rng()}])
>>> len(find_generators(add_noise))
1
"""

import gc
import random
from collections.abc import Iterable, Iterator
from itertools import islice
from logging import Logger
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from lightning_sampling.cache.fingerprint import GLOBAL_GENERATOR_IDS
from lightning_sampling.cache.packages import is_installed
from lightning_sampling.cache.references import cell_contents

Generator = random.Random | np.random.RandomState | np.random.BitGenerator | torch.Generator

_MAX_ITEMS = 256
"""The most items that are searched in a list or dict. A longer one holds rows, and searching those
would take as long as reading them."""
_ATOMS = str, int, float, bool, bytes, type(None)
_FRAMEWORKS = "lightning", "pytorch_lightning", "lightning_sampling"


def find_generators(*roots: object) -> list[Generator]:
    """List the generators that objects refer to, apart from the global ones, in a fixed order."""
    found = (value for value in _walk(roots) if issubclass(type(value), Generator))
    return [value for value in found if not isinstance(value, random.SystemRandom)]


def list_names_in_code(*roots: object) -> set[str]:
    """Return the global and attribute names in the functions that some objects lead to."""
    functions = (value for value in _walk(roots) if type(value) is FunctionType)
    return {name for function in functions for name in _names_in(function.__code__)}


def _walk(roots: Iterable[object]) -> Iterator[Any]:
    """Yield each object that the roots lead to once, in a fixed order."""
    # The values keep the objects alive, so that no id is used twice.
    seen: dict[int, object] = dict.fromkeys(GLOBAL_GENERATOR_IDS)
    waiting = list(roots)
    while waiting:
        value = waiting.pop()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        yield value
        kind = type(value)  # `isinstance` would wake a lazy proxy.
        if issubclass(kind, np.random.Generator):
            waiting.append(value.bit_generator)  # type: ignore[attr-defined]
        elif not issubclass(kind, Generator):
            waiting += _referents(value)


def _referents(value: Any) -> Iterable[object]:
    """Return the objects that a value refers to and that may lead to a generator."""
    kind = type(value)
    if kind in _ATOMS:
        return []
    if issubclass(kind, list | tuple | dict):
        items = dict.values(value) if issubclass(kind, dict) else value
        return [*islice(items, _MAX_ITEMS), getattr(value, "__dict__", None)]
    if kind is FunctionType:
        cells = map(cell_contents, value.__closure__ or ())
        return [*cells, value.__defaults__, value.__kwdefaults__, *_globals_of(value)]
    if issubclass(kind, type):
        is_own = not is_installed(str(value.__module__))
        return [*vars(value).values(), *value.__bases__] if is_own else []
    return [] if is_opaque(kind) else gc.get_referents(value)


def is_opaque(kind: type) -> bool:
    """Return whether a search should stop at such an object, which leads to all of the program."""
    is_framework = str(kind.__module__).partition(".")[0] in _FRAMEWORKS
    return is_framework or issubclass(kind, ModuleType | FrameType | Logger)


def _globals_of(function: FunctionType) -> list[object]:
    """List the globals that a function of the user's names, also in the user's other modules."""
    if is_installed(function.__module__ or "__main__"):
        return []
    names = list(_names_in(function.__code__))
    named = [function.__globals__.get(name) for name in names]
    modules = [value for value in named if type(value) is ModuleType]
    own_modules = [module for module in modules if not is_installed(module.__name__)]
    return named + [vars(module).get(name) for module in own_modules for name in names]


def _names_in(code: CodeType) -> Iterator[str]:
    """Yield the global and attribute names that some code uses, nested code included."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def seed(generator: Generator, key: int) -> None:
    """Seed a generator of any supported kind in place."""
    if isinstance(generator, np.random.BitGenerator):
        generator.state = type(generator)(key).state
    elif isinstance(generator, np.random.RandomState):
        seed(generator._bit_generator, key)
        # This also drops the second of a pair of normal draws, which it may have kept.
        generator.set_state(generator._bit_generator.state)  # type: ignore[arg-type]
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(key)
    else:
        generator.seed(key)


def get_generator_state(generator: Generator) -> Any:
    """Return a generator's state, in the form that `set_state` takes."""
    if isinstance(generator, np.random.BitGenerator):
        return generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy()
    return generator.getstate()


def set_state(generator: Generator, state: Any) -> None:
    """Put a generator back to a state that it had."""
    if isinstance(generator, np.random.BitGenerator):
        generator.state = state
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    elif isinstance(generator, torch.Generator):
        generator.set_state(torch.from_numpy(state))
    else:
        generator.setstate(state)
