"""Run parts outside this process: in those of `num_proc`, or on the `executor`."""

import multiprocessing
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from typing import Any

import torch

from lightning_sampling.errors import SamplingError, cause, harmless
from lightning_sampling.sources import parcel
from lightning_sampling.sources.engine import Engine
from lightning_sampling.sources.outcome import Outcome, outcome_of
from lightning_sampling.sources.parcel import Parcel, Receiver, Titled
from lightning_sampling.sources.shipment import run_shipped, shipped
from lightning_sampling.storage.cache import using
from lightning_sampling.storage.parts import Advance, Finishing, Part, Runner, Work

# Forking, where it is safe, lets lambdas and closures through without pickling.
_START_METHOD = "fork" if sys.platform == "linux" else None
_PROCESS = Receiver("a process of num_proc", "leave out num_proc")
_EXECUTOR_WIDTH = 64
"""An executor does not say how many workers it has, and may get more."""


class SourceRunner(Runner):
    """`titles` are by config path, for what cannot be sent."""

    def __init__(self, engine: Engine, num_proc: int | None, titles: Mapping[str, str]) -> None:
        super().__init__()
        self._engine, self._titles = engine, titles
        self.width = _EXECUTOR_WIDTH if engine.is_given else num_proc or 1

    def _finishing(self, work: Work, parts: list[Part], advance: Advance) -> Finishing:
        self._engine.warn_if_left_behind()
        if self.width == 1:
            return super()._finishing(work, parts, advance)
        other = f"{work.where}: its data"
        titled = [(self._titles.get(path, other), value) for path, value in work.holds.items()]
        run = self._on_executor if self._engine.is_given else self._in_processes
        return run(work, parts, [*titled, (other, parts)], advance)

    def _in_processes(
        self, work: Work, parts: list[Part], titled: Titled, advance: Advance
    ) -> Finishing:
        context = multiprocessing.get_context(_START_METHOD)
        sent: Any = parts if context.get_start_method() == "fork" else Parcel(titled, _PROCESS)
        try:
            with ProcessPoolExecutor(min(self.width, len(parts)), context, _adopt, (sent,)) as pool:
                with _submitted(
                    lambda n: pool.submit(_run_adopted, work.where, n), parts
                ) as futures:
                    for future in futures:
                        yield future.result().report(advance)
        except BrokenProcessPool as error:
            raise SamplingError(
                f"{work.where}.num_proc: a process died during {work.doing}. It crashed, exited, "
                "or was killed for want of memory. Lower num_proc, or leave it out to see the "
                "failure in this process."
            ) from harmless(error)

    def _on_executor(
        self, work: Work, parts: list[Part], titled: Titled, advance: Advance
    ) -> Finishing:
        engine, cache = self._engine, parts[0].folder.parent

        @contextmanager
        def asking() -> Iterator[None]:
            try:
                yield
            except SamplingError:
                raise
            except Exception as error:
                raise SamplingError(
                    f"executor: failed during {work.doing} for {work.where} ({cause(error)}). "
                    "Check that it is running, that its workers have this package and enough "
                    "memory, and start again: the finished parts are kept."
                ) from harmless(error)

        def submit(number: int) -> Future[Outcome]:
            with asking():
                return engine.executor.submit(run_shipped, shipment, number)

        with shipped(work.where, titled) as shipment, _submitted(submit, parts) as futures:
            for part, future in zip(parts, futures, strict=True):
                with asking():
                    outcome = engine.result(future)
                outcome.report(advance)
                # A listing also makes a network disk forget that the entry was not there.
                with using(work.where, cache):
                    if not (part.folder.exists() or part.folder.name in os.listdir(cache)):
                        raise shipment.not_shared()
                yield


@contextmanager
def _submitted(
    submit: Callable[[int], Future[Outcome]], parts: list[Part]
) -> Iterator[list[Future[Outcome]]]:
    futures: list[Future[Outcome]] = []
    try:
        futures.extend(map(submit, range(len(parts))))
        yield futures
    finally:
        # A thread that went on would reseed the generators under whatever this process does next.
        wait([future for future in reversed(futures) if not future.cancel() and future.running()])


_adopted: list[Part] | parcel.Failure


def _adopt(parts: list[Part] | parcel.Failure) -> None:
    global _adopted
    _adopted = parts
    torch.set_num_threads(1)
    # An orphan would wait for work for ever, or hold the lock of the part that it has.
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    # Not `os.getppid`, which may be a fork server that lives as long as this process does.
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _run_adopted(where: str, number: int) -> Outcome:
    return outcome_of(lambda advance: _adopted[number].run(where, advance))
