"""Read the `executor` option. A running executor stays in the process that was given it."""

import os
from concurrent.futures import Executor
from typing import Any

from lightning_sampling.config.options import Options, is_target


class GivenExecutor:
    """The option's value. A pickle keeps a `_target_` config, but never a running executor."""

    def __init__(self, value: Any) -> None:
        self._value, self._pid = value, os.getpid()

    @property
    def value(self) -> Any:
        """Return the executor or its config, or None if the executor runs in another process.

        A forked copy of an executor has no threads, and would never answer.
        """
        return self._value if is_target(self._value) or self._pid == os.getpid() else None

    def __reduce__(self) -> tuple[Any, ...]:
        return GivenExecutor, (self._value if is_target(self._value) else None,)

    def __deepcopy__(self, memo: object) -> "GivenExecutor":
        return self


def is_dask_client(value: object) -> bool:
    """Return whether a value is a `distributed.Client`, without importing Dask."""
    return all(callable(getattr(type(value), name, None)) for name in ("get_executor", "submit"))


def is_executor(value: object) -> bool:
    """Return whether a value is an executor or a Dask client."""
    return isinstance(value, Executor) or is_dask_client(value)


def read_executor(options: Options, key: str) -> GivenExecutor:
    """Check and return the option at `key`. A `_target_` config is not built yet."""
    value = options.get(key)
    if not (is_target(value) or is_executor(value)):
        options.fail(
            key,
            "is not an executor. Give a concurrent.futures.Executor, a Dask client, or a config "
            "such as {_target_: distributed.Client, address: 'tcp://scheduler:8786'}.",
        )
    return GivenExecutor(value)
