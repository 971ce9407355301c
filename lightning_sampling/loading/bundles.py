"""Give a worker several of its steps in one message.

A message to a worker and back costs more than reading a small batch. Workers take turns step by
step, as they would without bundles, because each has its own lane of a stream.
"""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any

from lightning_sampling.errors import SamplingError
from lightning_sampling.loading.tasks import Task

Bundle = list[Task | None]


class Bundles:
    """What a `DataLoader` draws its workers' requests from. Persistent workers keep this object,
    so it is loaded anew for each iteration."""

    def __init__(self, workers: int, size: int) -> None:
        self.workers, self.size = workers, size
        self.loaded: Iterator[Bundle] = iter(())

    def __iter__(self) -> Iterator[Bundle]:
        return self.loaded

    def __reduce__(self) -> tuple[Any, ...]:
        return Bundles, (self.workers, self.size)


class Rounds:
    """One iteration's tasks on their way through the workers, a bundle for each in a round.

    `start` makes the `DataLoader`'s iterator.
    """

    def __init__(self, bundles: Bundles, start: Callable[[], Iterator[list[Any]]]) -> None:
        self._bundles, self._start = bundles, start
        self._results: Iterator[list[Any]] = iter(())
        self._queue = _Queue(iter(()), is_closed=True)

    def run(self, tasks: Iterator[Task], turn: int) -> Iterator[tuple[Task, Any]]:
        """Each task with its result. Another call takes the workers over from this one."""
        workers, queue = self._bundles.workers, self._queue
        # The loader starts with worker 0. Blanks keep each lane with the worker that has it open.
        padded = chain([None] * (turn % workers), tasks)
        if queue.is_closed:
            queue = self._queue = _Queue(padded)
            self._bundles.loaded = queue.bundles(workers, self._bundles.size)
            self._results = self._start()
        else:
            queue.tasks, queue.rounds = padded, deque()
            for _ in range(queue.unread):
                # A batch that is not to be trained on must not end the run.
                with suppress(SamplingError):
                    self._next()
        while (first := self._next()) is not None:
            tasks_sent, results = queue.rounds.popleft(), [first]
            for number, task in enumerate(tasks_sent):
                if 0 < number < workers:
                    results.append(self._next() or [])
                result = results[number % workers].pop()
                if task:
                    yield task, result
            for _ in range(len(tasks_sent), workers):
                self._next()

    def _next(self) -> list[Any] | None:
        """A bundle's results, the first one last."""
        self._queue.unread -= 1
        results = next(self._results, None)
        return results and results[::-1]


class _Queue:
    """Apart from `Rounds`, so that no cycle through the iterator keeps its workers alive."""

    def __init__(self, tasks: Iterator[Task | None], is_closed: bool = False) -> None:
        self.tasks, self.is_closed = tasks, is_closed
        self.rounds = deque[Bundle]()
        self.unread = 0
        """Bundles of the rounds that have begun."""

    def bundles(self, workers: int, size: int) -> Iterator[Bundle]:
        while tasks := list(islice(self.tasks, workers * size)):
            self.rounds.append(tasks)
            self.unread += workers
            yield from (tasks[worker::workers] for worker in range(workers))
        self.is_closed = True
