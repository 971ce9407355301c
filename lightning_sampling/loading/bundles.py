"""Give a worker several of its steps in one message.

A message to a worker and back costs more than reading a small batch, so bundles grow while they are
quick and small. Workers take turns step by step, as they would without bundles, because each has
its own lane of a stream. So a bundle's size decides only how far ahead they are.
"""

from collections import deque
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Any

from torch._utils import ExceptionWrapper

from lightning_sampling.loading.tasks import Task
from lightning_sampling.loading.transport import MOST_BYTES, Reply

MOST_STEPS = 64
_MOST_BUNDLE_BYTES = 2 * MOST_BYTES
_MOST_SECONDS = 0.05
"""Of a worker's time. A change or an early end waits for the bundles that are under way."""

Bundle = list[Task | None]


class Bundles:
    """What a `DataLoader` draws its workers' requests from. Persistent workers keep this object,
    so it is loaded anew for each iteration. `least` and `most` bound a bundle's steps."""

    def __init__(self, workers: int, least: int, most: int) -> None:
        self.workers, self.least, self.most = workers, least, most
        self.loaded: Iterator[Bundle] = iter(())

    def __iter__(self) -> Iterator[Bundle]:
        return self.loaded

    def __reduce__(self) -> tuple[Any, ...]:
        return Bundles, (self.workers, self.least, self.most)


class Rounds:
    """One iteration's tasks on their way through the workers, a bundle for each in a round.

    `start` makes the `DataLoader`'s iterator.
    """

    def __init__(self, bundles: Bundles, start: Callable[[], Iterator[Reply]]) -> None:
        self._bundles, self._start = bundles, start
        self._replies: Iterator[Reply] = iter(())
        self._size = _Size(bundles)
        self._queue = _Queue(iter(()), is_closed=True)

    def run(self, tasks: Iterator[Task], turn: int) -> Iterator[tuple[Task, Any]]:
        """Each task with its result. Another call takes the workers over from this one."""
        workers, queue = self._bundles.workers, self._queue
        # The loader starts with worker 0. Blanks keep each lane with the worker that has it open.
        padded = chain([None] * (turn % workers), tasks)
        self._size.given = 0
        if queue.is_closed:
            queue = self._queue = _Queue(padded)
            self._bundles.loaded = queue.bundles(workers, self._size)
            self._replies = self._start()
        else:
            queue.tasks, queue.rounds = padded, deque()
            for _ in range(queue.unread):
                # With their errors: a batch that is not to be trained on must not end the run.
                self._next()
        while (first := self._next()) is not None:
            tasks_sent, results = queue.rounds.popleft(), [first]
            for number, task in enumerate(tasks_sent):
                if 0 < number < workers:
                    results.append(self._next() or [])
                result = results[number % workers].pop()
                if type(result) is ExceptionWrapper:
                    result.reraise()  # type: ignore[no-untyped-call]
                if task:
                    self._size.note_task(task)
                    yield task, result
            for _ in range(len(tasks_sent), workers):
                self._next()

    def _next(self) -> list[Any] | None:
        """A bundle's results, the first one last."""
        self._queue.unread -= 1
        if (reply := next(self._replies, None)) is None:
            return None
        self._size.note_reply(reply)
        return reply.results[::-1]


class _Size:
    """How many steps a bundle may hold, by those that have come back."""

    def __init__(self, bundles: Bundles) -> None:
        self._bundles, self._fitting, self._largest = bundles, 0, 1
        self._seen = set[int]()
        """The sources that they have held. Another's batches may be of any size."""
        self.given = 0
        """Steps since the last change."""

    def note_reply(self, reply: Reply) -> None:
        self._largest = max(self._largest, reply.largest)
        in_time = int(len(reply.results) * _MOST_SECONDS / max(reply.seconds, 1e-9))
        self._fitting = min(in_time, _MOST_BUNDLE_BYTES // self._largest, self._bundles.most)

    def note_task(self, task: Task) -> None:
        self.given += 1
        self._seen.update(task.sources.tolist())

    def round(self, tasks: Iterator[Task | None]) -> Bundle:
        """The next tasks: as many for each worker, until they run out."""
        workers = self._bundles.workers
        # A change drops what has been read ahead, so that stays a small share of the work.
        steps = min(self._fitting, self.given // (8 * workers))
        taken = last = list(islice(tasks, workers * self._bundles.least))
        while last and len(taken) < workers * steps and all(map(self._is_seen, last)):
            taken += (last := list(islice(tasks, workers)))
        return taken

    def _is_seen(self, task: Task | None) -> bool:
        return task is None or self._seen.issuperset(task.sources.tolist())


class _Queue:
    """Apart from `Rounds`, so that no cycle through the iterator keeps its workers alive."""

    def __init__(self, tasks: Iterator[Task | None], is_closed: bool = False) -> None:
        self.tasks, self.is_closed = tasks, is_closed
        self.rounds = deque[Bundle]()
        self.unread = 0
        """Bundles of the rounds that have begun."""

    def bundles(self, workers: int, size: _Size) -> Iterator[Bundle]:
        while tasks := size.round(self.tasks):
            self.rounds.append(tasks)
            self.unread += workers
            yield from (tasks[worker::workers] for worker in range(workers))
        self.is_closed = True
