"""Threads that mostly wait for a server.

Those of `ThreadPoolExecutor` are joined at exit, so a server that stalls would hold up the end of
the process, and Ctrl-C.
"""

import atexit
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")
U = TypeVar("U")

_MOST_THREADS = 32
_NAME = "lightning_sampling.waiting"
_GRACE_SECONDS = 2.0

_is_exiting = threading.Event()


class Waiters:
    """A thread is started when there is a job for it, and ends when there is none."""

    def __init__(self) -> None:
        self._jobs = deque[tuple[Future[Any], Callable[[Any], Any], Any]]()
        self._lock, self._threads = threading.Lock(), 0

    def submit(self, ask: Callable[[U], T], item: U) -> Future[T]:
        future = Future[T]()
        with self._lock:
            self._jobs.append((future, ask, item))
            if self._threads < _MOST_THREADS:
                threading.Thread(target=self._work, name=_NAME, daemon=True).start()
                self._threads += 1
        return future

    def _work(self) -> None:
        while not _is_exiting.is_set():
            with self._lock:
                if not self._jobs:
                    self._threads -= 1
                    return
                future, ask, item = self._jobs.popleft()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(ask(item))
                except BaseException as error:
                    future.set_exception(error)


def at_once(ask: Callable[[U], T], items: Sequence[U]) -> list[T]:
    """Side by side. After a failure no other is begun."""
    if len(items) < 2:
        return list(map(ask, items))
    waiters = Waiters()
    futures = [waiters.submit(ask, item) for item in items]
    try:
        return [future.result() for future in futures]
    finally:
        for future in futures:
            future.cancel()


@atexit.register
def _let_finish() -> None:
    """A thread that the exit ends inside Arrow would abort the process. One that is still there
    after this is waiting for a server, in Python."""
    _is_exiting.set()
    deadline = time.monotonic() + _GRACE_SECONDS
    for thread in threading.enumerate():
        if thread.name == _NAME:
            thread.join(max(deadline - time.monotonic(), 0))
