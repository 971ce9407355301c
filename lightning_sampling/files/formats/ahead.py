"""Work on the next few blocks in other threads. Arrow and NumPy do not hold the interpreter."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import TypeVar

import pyarrow as pa

from lightning_sampling.errors import SamplingError
from lightning_sampling.files.waiting import Waiters

T = TypeVar("T")
U = TypeVar("U")

_MOST_THREADS = 4
"""The one that reads and writes keeps up with no more."""


def ahead(function: Callable[[T], U], items: Iterable[T]) -> Iterator[tuple[T, U]]:
    """Each item with its result, in order. An error of `items` comes in its turn too.

    Only `function` runs in other threads, so none of them ever waits for a file or a server.
    """
    threads, pending = min(pa.cpu_count(), _MOST_THREADS), deque[tuple[T, Future[U]]]()

    def finished(spared: int) -> Iterator[tuple[T, U]]:
        while len(pending) > spared:
            item, future = pending.popleft()
            yield item, future.result()

    # A pool would have to be joined, which can deadlock when the collector closes this generator.
    waiters = Waiters()
    try:
        for item in items:
            pending.append((item, waiters.submit(function, item)))
            yield from finished(threads)
    except SamplingError:
        yield from finished(0)
        raise
    yield from finished(0)
