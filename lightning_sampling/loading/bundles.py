"""Give a worker several of its steps in one message.

A message to a worker and back costs more than reading a small batch. Workers take turns step by
step, as they would without bundles, because each has its own lane of a stream.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from lightning_sampling.loading.tasks import Task


@dataclass(frozen=True)
class Bundles:
    tasks: Iterable[Task | None]
    workers: int
    size: int

    def __iter__(self) -> Iterator[list[Task | None]]:
        for own in self._rounds():
            yield from (own[turn :: self.workers] for turn in range(min(self.workers, len(own))))

    def unpack(self, results: Iterator[list[Any]]) -> Iterator[tuple[Task | None, Any]]:
        """Each task with its result. Tasks are cheaper to work out again than to send back."""
        for own in self._rounds():
            bundles = []
            for number, task in enumerate(own):
                if number < self.workers:
                    bundles.append(next(results)[::-1])
                yield task, bundles[number % self.workers].pop()

    def _rounds(self) -> Iterator[list[Task | None]]:
        tasks = iter(self.tasks)
        while own := list(islice(tasks, self.workers * self.size)):
            yield own
