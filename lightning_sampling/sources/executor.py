"""Use the `executor` option while sources are opened.

A `_target_` config is built when the first shard needs it, and is closed afterwards. An executor
that the user has built stays open.
"""

import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Executor, Future, wait
from contextlib import ExitStack
from typing import Any, TypeVar

from lightning_sampling.config.executor import GivenExecutor, is_dask_client, is_executor
from lightning_sampling.config.options import is_target
from lightning_sampling.errors import SamplingError, describe_cause, safe_cause, short_repr, warn
from lightning_sampling.sources.dask_random import give_dask_its_own_generator
from lightning_sampling.sources.functions import build
from lightning_sampling.sources.randomness import fork_generators

T = TypeVar("T")

_POLL_SECONDS = 2.0
_NO_WORKER_TIMEOUT = 120.0
"""The seconds that a Dask cluster has to get a worker back after it has lost them all."""


class LazyExecutor(Executor):
    """The user's executor, opened at first use. Its own failures become `BrokenExecutor`."""

    def __init__(self, option: GivenExecutor | None) -> None:
        self._given: Any = option.value if option else None
        self._is_in_another_process = option is not None and self._given is None
        self._executor: Executor | None = None
        self._dask_client: Any = None
        self._has_had_workers = False
        self._has_warned_of_no_worker = False
        self._cleanup = ExitStack()
        if self.is_given:
            give_dask_its_own_generator()

    def __reduce__(self) -> tuple[Any, ...]:
        return LazyExecutor, (None,)

    @property
    def is_given(self) -> bool:
        """Return whether there is an executor that this process can use."""
        return self._given is not None

    def warn_if_in_another_process(self) -> None:
        """Warn, once, if the user's executor could not follow the module into this process."""
        if self._is_in_another_process:
            self._is_in_another_process = False
            warn(
                "executor: is running in another process and cannot be used from this one, so the "
                "shards run here. Call prepare_data() before ranks are started, or give a _target_ "
                "config."
            )

    def map(self, fn: Callable[..., T], *iterables: Iterable[Any], **_: Any) -> Iterator[T]:
        """Submit all calls and yield their results in order. Closing waits for running calls."""
        futures: list[Future[T]] = []
        try:
            executor = self._open()
            for arguments in zip(*iterables, strict=False):
                futures.append(executor.submit(fn, *arguments))
            for future in futures:
                yield self._wait_for(future)
        except SamplingError:
            raise
        except Exception as error:
            raise BrokenExecutor(describe_cause(error)) from safe_cause(error)
        finally:
            # A thread that went on would reseed the generators under this process's next work.
            started = [future for future in reversed(futures) if not future.cancel()]
            wait([future for future in started if future.running()])

    def close(self) -> None:
        """Close whatever was built here, and drop the executor."""
        self._given = self._executor = self._dask_client = None
        self._cleanup.close()

    def _open(self) -> Executor:
        if self._executor is None:
            # The weights of a model that is made later must not depend on whether this ran.
            with fork_generators():
                self._executor = self._build()
                give_dask_its_own_generator()
        return self._executor

    def _build(self) -> Executor:
        """Make the executor that the option describes, and arrange to close what we have made."""
        given, built = self._given, build(self._given, "executor")
        if not is_executor(built):
            raise SamplingError(
                f"executor: {given['_target_']} gives {short_repr(built)}, which is no executor. "
                "Name a concurrent.futures.Executor or distributed.Client, whose address may be a "
                "cluster."
            )
        if not is_dask_client(built):
            if is_target(given):
                self._cleanup.callback(built.shutdown)
            return built  # type: ignore[no-any-return]
        if is_target(given):
            # A client does not close a cluster that it was handed.
            if is_target(given.get("address")) and built.cluster:
                self._cleanup.callback(built.cluster.close)
            self._cleanup.callback(built.close)
        self._dask_client, self._has_had_workers = built, bool(built.nthreads())
        executor: Executor = built.get_executor(pure=False)
        self._cleanup.callback(executor.shutdown, wait=False)
        return executor

    def _wait_for(self, future: Future[T]) -> T:
        """Return a future's result, or raise if a Dask cluster has lost all its workers.

        Dask gives a dead worker's task to another worker, and would wait for one for ever.
        """
        last_seen = time.monotonic()
        while self._dask_client and not future.done() and not wait([future], _POLL_SECONDS).done:
            if self._dask_client.nthreads():
                self._has_had_workers, last_seen = True, time.monotonic()
            elif self._has_had_workers and time.monotonic() - last_seen > _NO_WORKER_TIMEOUT:
                raise SamplingError(
                    f"executor: its Dask cluster has had no worker for {_NO_WORKER_TIMEOUT:g} "
                    "seconds. See their logs for why they ended, and start again: the finished "
                    "shards are kept."
                )
            elif not (self._has_had_workers or self._has_warned_of_no_worker):
                self._has_warned_of_no_worker = True
                warn("executor: its Dask cluster has no worker yet. The shards wait for the first.")
        result = future.result()
        self._has_had_workers = True
        return result
