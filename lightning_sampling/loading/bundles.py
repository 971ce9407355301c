"""Give a worker several of its steps in one message.

A message to a worker and back costs more than reading a small batch. Workers take turns step by
step, as they would without bundles, because each has its own lane of a stream.
"""

from collections.abc import Callable, Iterator
from itertools import chain, islice, tee
from typing import Any

from lightning_sampling.loading.tasks import Task


class Bundles:
    """What a `DataLoader` draws its workers' requests from. Persistent workers keep this object,
    so it is loaded anew for each iteration."""

    def __init__(self, workers: int, size: int) -> None:
        self._workers, self._size = workers, size
        self._bundles: Iterator[list[Task | None]] = iter(())

    def __iter__(self) -> Iterator[list[Task | None]]:
        return self._bundles

    def run(
        self, tasks: Iterator[Task], turn: int, start: Callable[[], Iterator[list[Any]]]
    ) -> Iterator[tuple[Task, Any]]:
        """Each task with its result, from the iterator that `start` makes."""
        workers = self._workers
        # The loader starts with worker 0. Blanks keep each lane with the worker that has it open.
        padded = chain([None] * (turn % workers), tasks)
        sent, awaited = tee(iter(lambda: list(islice(padded, workers * self._size)), []))
        self._bundles = (
            round_tasks[worker::workers]
            for round_tasks in sent
            for worker in range(min(workers, len(round_tasks)))
        )
        results = start()
        for round_tasks in awaited:
            bundles = []
            for number, task in enumerate(round_tasks):
                if number < workers:
                    bundles.append(next(results)[::-1])
                result = bundles[number % workers].pop()
                if task:
                    yield task, result

    def __reduce__(self) -> tuple[Any, ...]:
        return Bundles, (self._workers, self._size)
