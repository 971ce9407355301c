"""Run requests side by side in threads, which mostly wait for a server."""

import atexit
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import TypeVar

T = TypeVar("T")
U = TypeVar("U")

_MOST_THREADS = 32
_THREAD_NAME = "lightning_sampling.prefetch"
_GRACE_SECONDS = 2.0

_is_exiting = threading.Event()


def at_once(function: Callable[[U], T], items: Sequence[U]) -> list[T]:
    """Return the function's result for each item, in order. A failure cancels the waiting calls."""
    if len(items) < 2:
        return list(map(function, items))
    pool = ThreadPoolExecutor(_MOST_THREADS)
    try:
        return list(pool.map(function, items))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


class Waiters:
    """Runs prefetches in the background, and discards their results and errors.

    `ThreadPoolExecutor` joins its threads at exit, so a prefetch from a server that stalls would
    keep a finished job alive. These are daemon threads, which end when they find no work.
    """

    def __init__(self) -> None:
        self._jobs = deque[Callable[[], object]]()
        self._lock = threading.Lock()
        self._thread_count = 0

    def submit(self, function: Callable[[U], object], item: U) -> None:
        with self._lock:
            self._jobs.append(partial(function, item))
            if self._thread_count < _MOST_THREADS:
                threading.Thread(target=self._work, name=_THREAD_NAME, daemon=True).start()
                self._thread_count += 1

    def _work(self) -> None:
        while not _is_exiting.is_set():
            with self._lock:
                if not self._jobs:
                    self._thread_count -= 1
                    return
                job = self._jobs.popleft()
            with suppress(Exception):
                job()


@atexit.register
def _let_prefetches_finish() -> None:
    """Wait briefly at exit, since ending a thread inside Arrow would abort the process.

    A thread that is still running afterwards is waiting for a server, in Python.
    """
    _is_exiting.set()
    deadline = time.monotonic() + _GRACE_SECONDS
    for thread in threading.enumerate():
        if thread.name == _THREAD_NAME:
            thread.join(max(deadline - time.monotonic(), 0))
