"""Keep Dask's own threads from drawing on the generator that users' functions are lent.

Dask samples each message that it sends, heartbeats included, to estimate its size. That would take
numbers from under a seeded function, and make every other function seem random.
"""

import importlib.util
import random
import sys
from functools import cache
from types import ModuleType


def divert_dask_draws() -> None:
    """In this process, for good. It imports nothing of Dask's."""
    for name, module in list(sys.modules.items()):
        if name == "dask.sizeof" or name.startswith("distributed."):
            for key, value in list(vars(module).items()):
                if value is random:
                    setattr(module, key, _other_random())
                elif value is vars(random).get(key) and key in random.__all__:
                    setattr(module, key, getattr(_other_random(), key))


@cache
def _other_random() -> ModuleType:
    """A second copy of the module, with a generator of its own."""
    assert random.__spec__ and random.__spec__.loader
    module = importlib.util.module_from_spec(random.__spec__)
    random.__spec__.loader.exec_module(module)
    return module
