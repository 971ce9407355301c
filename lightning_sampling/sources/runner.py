"""Choose the executor for a source's shards: the user's, a pool of `num_proc`, or this process."""

import multiprocessing
import os
import sys
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import BrokenExecutor, Executor, ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial

import torch

from lightning_sampling.cache.outcome import Outcome, record_outcome
from lightning_sampling.cache.shards import Advance, CacheShard, PreparationStep, ShardRunner, Task
from lightning_sampling.errors import SamplingError, safe_cause
from lightning_sampling.sources.executor import LazyExecutor
from lightning_sampling.sources.payload import Labelled, write_payload

# Where forking is safe, it passes on objects that cannot be pickled, such as a connection.
_START_METHOD = "fork" if sys.platform == "linux" else None
_EXECUTOR_WIDTH = 64
"""A guess, since an executor does not say how many workers it has, and may get more."""

_inherited_shards: list[CacheShard] = []
"""In a forked process of `num_proc`, the shards of the step that it was forked for."""


class SourceRunner(ShardRunner):
    """Builds the shards of one source.

    Args:
        labels: How errors name the user's objects, by config path.
    """

    def __init__(
        self, lazy_executor: LazyExecutor, num_proc: int | None, labels: Mapping[str, str]
    ) -> None:
        super().__init__()
        self._engine, self._labels = lazy_executor, labels
        self.is_remote = lazy_executor.is_given
        self.width = _EXECUTOR_WIDTH if lazy_executor.is_given else num_proc or 1

    @contextmanager
    def _open_executor(
        self, step: PreparationStep, shards: list[CacheShard], advance: Advance
    ) -> Iterator[tuple[Executor, Task]]:
        self._engine.warn_if_in_another_process()
        if self._engine.is_given:
            opening = self._open_users_executor(step, shards)
        elif self.width > 1:
            opening = self._open_process_pool(step, shards)
        else:
            opening = super()._open_executor(step, shards, advance)
        with opening as executor_and_task:
            yield executor_and_task

    @contextmanager
    def _open_users_executor(
        self, step: PreparationStep, shards: list[CacheShard]
    ) -> Iterator[tuple[Executor, Task]]:
        try:
            with write_payload(step.where, "executor", shards, self._label(step)) as task:
                yield self._engine, task
        except BrokenExecutor as error:
            raise SamplingError(
                f"executor: failed during {step.name} for {step.where} ({error}). Check that it "
                "is running, that its workers have this package and enough memory, and start "
                "again: the finished shards are kept."
            ) from safe_cause(error)

    @contextmanager
    def _open_process_pool(
        self, step: PreparationStep, shards: list[CacheShard]
    ) -> Iterator[tuple[Executor, Task]]:
        """Start the processes of `num_proc`, and yield them with the task that builds a shard."""
        context = multiprocessing.get_context(_START_METHOD)
        with ExitStack() as stack:
            task: Task
            if context.get_start_method() == "fork":
                inherited, task = shards, partial(_build_inherited, step.where)
            else:
                payload = write_payload(step.where, "num_proc", shards, self._label(step))
                inherited, task = [], stack.enter_context(payload)
            pool = ProcessPoolExecutor(min(self.width, len(shards)), context, _set_up, (inherited,))
            stack.callback(pool.shutdown, cancel_futures=True)
            try:
                yield pool, task
            except BrokenExecutor as error:
                raise SamplingError(
                    f"{step.where}.num_proc: a process died during {step.name}. It crashed, "
                    "exited, or was killed for want of memory. Lower num_proc, or leave it out to "
                    "see the failure in this process."
                ) from safe_cause(error)

    def _label(self, step: PreparationStep) -> Labelled:
        """Pair each of the user's objects in a step with the name that an error gives it."""
        return [
            (self._labels.get(path, f"{step.where}: its data"), value)
            for path, value in step.user_objects.items()
        ]


def _set_up(shards: list[CacheShard]) -> None:
    """Prepare a new process of `num_proc`."""
    _inherited_shards[:] = shards
    torch.set_num_threads(1)
    # An orphan would wait for work for ever, or hold the lock of its shard.
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    # `os.getppid` may name a fork server, which lives as long as this process does.
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _build_inherited(where: str, index: int) -> Outcome:
    return record_outcome(partial(_inherited_shards[index].build, where))
