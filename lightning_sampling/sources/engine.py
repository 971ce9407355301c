"""The `executor` while sources are opened: built at first need, and closed if it was built here."""

import time
from concurrent.futures import Executor, Future, wait
from contextlib import ExitStack
from typing import Any, TypeVar

from lightning_sampling.config.executor import GivenExecutor, is_dask_client, is_executor
from lightning_sampling.config.options import is_target
from lightning_sampling.errors import SamplingError, brief, warn
from lightning_sampling.sources.dask_draws import divert_dask_draws
from lightning_sampling.sources.functions import build
from lightning_sampling.sources.randomness import borrowed

T = TypeVar("T")

_ASKING_SECONDS = 2.0
_PATIENCE_SECONDS = 120.0
"""For a cluster that has lost all its workers to get one back."""


class Engine:
    def __init__(self, given: GivenExecutor | None) -> None:
        self._given: Any = given.value if given else None
        self._is_left_behind = given is not None and self._given is None
        self._executor: Executor | None = None
        self._client: Any = None
        self._had_workers, self._has_warned = False, False
        self._closing = ExitStack()
        if self.is_given:
            divert_dask_draws()

    def __reduce__(self) -> tuple[Any, ...]:
        return Engine, (None,)

    def close(self) -> None:
        self._given = self._executor = self._client = None
        self._closing.close()

    @property
    def is_given(self) -> bool:
        return self._given is not None

    def warn_if_left_behind(self) -> None:
        if self._is_left_behind:
            self._is_left_behind = False
            warn(
                "executor: is running in another process and cannot be used from this one, so the "
                "parts run here. Call prepare_data() before ranks are started, or give a _target_ "
                "config."
            )

    @property
    def executor(self) -> Executor:
        if self._executor is None:
            # A model that is made later must not depend on whether the cache was full.
            with borrowed():
                self._executor = self._opened()
                divert_dask_draws()
        return self._executor

    def result(self, future: Future[T]) -> T:
        """Dask runs a dead worker's part on another, and if there is none would wait for ever."""
        seen = time.monotonic()
        while self._client and not future.done() and not wait([future], _ASKING_SECONDS).done:
            if self._client.nthreads():
                self._had_workers, seen = True, time.monotonic()
            elif self._had_workers and time.monotonic() - seen > _PATIENCE_SECONDS:
                raise SamplingError(
                    f"executor: its Dask cluster has had no worker for {_PATIENCE_SECONDS:g} "
                    "seconds. See their logs for why they ended, and start again: the finished "
                    "parts are kept."
                )
            elif not (self._had_workers or self._has_warned):
                self._has_warned = True
                warn("executor: its Dask cluster has no worker yet. The parts wait for the first.")
        result, self._had_workers = future.result(), True
        return result

    def _opened(self) -> Executor:
        given, made = self._given, build(self._given, "executor")
        if not is_executor(made):
            raise SamplingError(
                f"executor: {given['_target_']} gives {brief(made)}, which is no executor. Name a "
                "concurrent.futures.Executor or distributed.Client, whose address may be a cluster."
            )
        if not is_dask_client(made):
            if is_target(given):
                self._closing.callback(made.shutdown)
            return made  # type: ignore[no-any-return]
        if is_target(given):
            # A client does not close a cluster that it was handed.
            if is_target(given.get("address")) and made.cluster:
                self._closing.callback(made.cluster.close)
            self._closing.callback(made.close)
        self._client, self._had_workers = made, bool(made.nthreads())
        executor: Executor = made.get_executor(pure=False)
        self._closing.callback(executor.shutdown, wait=False)
        return executor
