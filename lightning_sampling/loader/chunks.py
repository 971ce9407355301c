"""Give a worker a chunk of several steps in one message.

A message to a worker and back costs more than reading a small batch, so chunks grow while they are
quick and small. Workers still take turns step by step, because each reads its own lane of a stream.
With two workers and three steps to a chunk, one round of chunks is:

    worker 0: steps 0, 2, 4
    worker 1: steps 1, 3, 5

So the size of a chunk decides only how far ahead the workers are, and never what a batch holds.
"""

from collections import deque
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Any

from torch._utils import ExceptionWrapper

from lightning_sampling.loader.tasks import Task
from lightning_sampling.loader.transport import MAX_PIPED_BYTES, Reply
from lightning_sampling.sources.timing import ReadTimes

MAX_CHUNK_STEPS = 64
"""The most steps that a chunk ever holds."""
_MAX_CHUNK_BYTES = 2 * MAX_PIPED_BYTES
_MAX_CHUNK_SECONDS = 0.05
"""A worker's time for one chunk. A change or an early end waits for the chunks under way."""

Chunk = list[Task | None]
"""None stands for a turn at which a worker has nothing to do."""


class ChunkSampler:
    """The sampler from which a `DataLoader` draws the chunks for its workers.

    Persistent workers keep this object, so `chunks` is replaced for each iteration.
    """

    def __init__(self, workers: int, max_steps: int) -> None:
        self.workers, self.max_steps = workers, max_steps
        self.chunks: Iterator[Chunk] = iter(())

    def __iter__(self) -> Iterator[Chunk]:
        return self.chunks

    def __reduce__(self) -> tuple[Any, ...]:
        return ChunkSampler, (self.workers, self.max_steps)


class ChunkDispatcher:
    """Sends one iteration's tasks to the workers, in rounds of one chunk for each worker.

    `start` returns a new iterator of the `DataLoader` that draws from `sampler`. The workers' times
    are added to `times`.
    """

    def __init__(
        self, sampler: ChunkSampler, start: Callable[[], Iterator[Reply]], times: ReadTimes
    ) -> None:
        self._sampler, self._start, self._times = sampler, start, times
        self._replies: Iterator[Reply] = iter(())
        self._sizer = _ChunkSizer(sampler)
        self._queue = _TaskQueue(iter(()), is_closed=True)

    def run(self, tasks: Iterator[Task], turn: int) -> Iterator[tuple[Task, Any]]:
        """Yield each task with its result, in order. The first goes to worker `turn % workers`.

        A later call takes the workers over, and drops what they have read ahead for this one.
        """
        workers, queue = self._sampler.workers, self._queue
        # The loader starts at worker 0. Idle turns keep each lane with the worker that opened it.
        turns = chain([None] * (turn % workers), tasks)
        self._sizer.steps_since_change = 0
        if queue.is_closed:
            queue = self._queue = _TaskQueue(turns)
            self._sampler.chunks = queue.take_chunks(workers, self._sizer)
            self._replies = self._start()
        else:
            queue.tasks, queue.rounds = turns, deque()
            for _ in range(queue.unread_chunks):
                # Errors are dropped too: a batch that is not to be trained on must not end the run.
                self._receive()
        while (first := self._receive()) is not None:
            sent, results_by_worker = queue.rounds.popleft(), [first]
            for index, task in enumerate(sent):
                if 0 < index < workers:
                    results_by_worker.append(self._receive() or [])
                result = results_by_worker[index % workers].pop()
                if type(result) is ExceptionWrapper:
                    result.reraise()  # type: ignore[no-untyped-call]
                if task:
                    self._sizer.record_task(task)
                    yield task, result
            # In a short last round, some workers answer an empty chunk.
            for _ in range(len(sent), workers):
                self._receive()

    def _receive(self) -> list[Any] | None:
        """Return the next chunk's results in reverse, ready for `pop`, or None after the last."""
        self._queue.unread_chunks -= 1
        if (reply := next(self._replies, None)) is None:
            return None
        self._sizer.record_reply(reply)
        self._times.add(reply.by_stage)
        return reply.results[::-1]


class _ChunkSizer:
    """Decides how many steps a chunk holds, from the time and size of those that came back."""

    def __init__(self, sampler: ChunkSampler) -> None:
        self._sampler = sampler
        self._affordable_steps = 0
        self._max_result_bytes = 1
        self._measured_sources: set[int] = set()
        self.steps_since_change = 0

    def record_reply(self, reply: Reply) -> None:
        self._max_result_bytes = max(self._max_result_bytes, reply.max_bytes)
        by_time = int(len(reply.results) * _MAX_CHUNK_SECONDS / max(reply.seconds, 1e-9))
        by_size = _MAX_CHUNK_BYTES // self._max_result_bytes
        self._affordable_steps = min(by_time, by_size, self._sampler.max_steps)

    def record_task(self, task: Task) -> None:
        self.steps_since_change += 1
        self._measured_sources.update(task.sources.tolist())

    def take_round(self, tasks: Iterator[Task | None]) -> list[Task | None]:
        """Take the tasks of the next round: as many for each worker, unless they run out."""
        workers = self._sampler.workers
        # A change drops what has been read ahead, so that must stay a small share of the work.
        steps = min(self._affordable_steps, self.steps_since_change // (8 * workers))
        taken = last = list(islice(tasks, workers))
        # A round ends at a source that has not come back yet, whose batches may be of any size.
        while (
            last and len(taken) < workers * steps and all(map(self._has_measured_sources_of, last))
        ):
            last = list(islice(tasks, workers))
            taken += last
        return taken

    def _has_measured_sources_of(self, task: Task | None) -> bool:
        return task is None or self._measured_sources.issuperset(task.sources.tolist())


class _TaskQueue:
    """The tasks that are still to be sent, and the rounds that are under way.

    The `DataLoader`'s iterator refers to this object. If it referred to `ChunkDispatcher`, which
    holds the iterator, the cycle would keep the workers alive.
    """

    def __init__(self, tasks: Iterator[Task | None], is_closed: bool = False) -> None:
        self.tasks, self.is_closed = tasks, is_closed
        self.rounds: deque[list[Task | None]] = deque()
        self.unread_chunks = 0

    def take_chunks(self, workers: int, sizer: _ChunkSizer) -> Iterator[Chunk]:
        while tasks := sizer.take_round(self.tasks):
            self.rounds.append(tasks)
            self.unread_chunks += workers
            yield from (tasks[worker::workers] for worker in range(workers))
        self.is_closed = True
