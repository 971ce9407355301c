"""Run requests side by side in threads, which mostly wait for a server.

`ThreadPoolExecutor` joins its threads at exit. A request that stalls or is being retried would then
hold up the end of a job for minutes, also after an error or Ctrl-C. So these are daemon threads.
"""

import atexit
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future
from functools import partial
from typing import Any, TypeVar

T = TypeVar("T")
U = TypeVar("U")

_MOST_THREADS = 32
_THREAD_NAME = "lightning_sampling.requests"
_GRACE_SECONDS = 2.0

_is_exiting = threading.Event()


def map_in_threads(function: Callable[[U], T], items: Sequence[U]) -> list[T]:
    """Return the function's result for each item, in order. A failure cancels the waiting calls."""
    if len(items) < 2:
        return list(map(function, items))
    return list(DaemonExecutor().map(function, items))


class DaemonExecutor(Executor):
    """An executor whose daemon threads start when there is work, and end when there is none."""

    def __init__(self) -> None:
        self._jobs = deque[tuple[Future[Any], Callable[[], Any]]]()
        self._lock = threading.Lock()
        self._thread_count = 0

    def submit(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future = Future[T]()
        with self._lock:
            self._jobs.append((future, partial(function, *args, **kwargs)))
            if self._thread_count < _MOST_THREADS:
                threading.Thread(target=self._work, name=_THREAD_NAME, daemon=True).start()
                self._thread_count += 1
        return future

    def _work(self) -> None:
        while not _is_exiting.is_set():
            with self._lock:
                if not self._jobs:
                    self._thread_count -= 1
                    return
                future, job = self._jobs.popleft()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(job())
                except BaseException as error:
                    future.set_exception(error)


@atexit.register
def _let_threads_finish() -> None:
    """Wait briefly at exit, since ending a thread inside Arrow would abort the process.

    A thread that is still running afterwards is waiting for a server, in Python.
    """
    _is_exiting.set()
    deadline = time.monotonic() + _GRACE_SECONDS
    for thread in threading.enumerate():
        if thread.name == _THREAD_NAME:
            thread.join(max(deadline - time.monotonic(), 0))
