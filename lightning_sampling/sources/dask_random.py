"""Keep Dask's own threads from drawing on the generator that is seeded for users' functions.

Dask draws from Python's `random` to estimate the size of each message, heartbeats included, and to
delay each retry of a connection. Such a draw would take a number from under a seeded function, so
that its rows differ from run to run. No setting turns those draws off, and Python has only one
global generator for all threads. So Dask's modules are given a second copy of `random`.
"""

import importlib.util
import random
import sys
from functools import cache
from types import ModuleType


def give_dask_its_own_generator() -> None:
    """Replace `random` in the modules of Dask that this process has imported. Import none."""
    for name, module in list(sys.modules.items()):
        if name == "dask.sizeof" or name.startswith("distributed."):
            for key, value in list(vars(module).items()):
                if value is random:
                    setattr(module, key, _copy_of_random())
                elif value is vars(random).get(key) and key in random.__all__:
                    setattr(module, key, getattr(_copy_of_random(), key))


@cache
def _copy_of_random() -> ModuleType:
    assert random.__spec__ and random.__spec__.loader
    module = importlib.util.module_from_spec(random.__spec__)
    random.__spec__.loader.exec_module(module)
    return module
