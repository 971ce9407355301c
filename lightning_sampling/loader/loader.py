"""The `DataLoader`, which sends tasks to its workers and yields the batches that come back.

Workers hold no position. A batch moves the run only when it is yielded, so prefetching never moves
a checkpoint. After a reweight or a skip, the loader drops what was read ahead and sends new tasks.
"""

import os
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader

from lightning_sampling.config.datasets import list_sized_objects
from lightning_sampling.config.module import Config
from lightning_sampling.errors import SamplingError
from lightning_sampling.loader.bad_rows import BadRowCounter, BatchFailures, good_samples
from lightning_sampling.loader.chunks import MAX_CHUNK_STEPS, ChunkDispatcher, ChunkSampler
from lightning_sampling.loader.origin import LatestOrigin
from lightning_sampling.loader.reader import BatchReader
from lightning_sampling.loader.samplers import (
    SampleNumbers,
    StepSampler,
    TaskFeed,
    TrainingSampler,
)
from lightning_sampling.loader.tasks import ReaderStates, Task
from lightning_sampling.loader.transport import pickle_reply
from lightning_sampling.order.integers import make_key
from lightning_sampling.sources.source import Source
from lightning_sampling.sources.timing import ReadTimes


@dataclass
class ReadAheadQueue:
    """Lets a wrapper read ahead of the training steps without moving the run.

    A loader that is given this queue does not record the batches that it yields. It stops when its
    tasks change, and goes on from there when it is iterated with the same queue again.
    """

    unrecorded: deque[Callable[[], None]] = field(default_factory=deque)
    """For each batch that was read ahead, a function that records it as yielded."""
    feed: TaskFeed | None = None

    def is_stale(self) -> bool:
        """Return whether the batches that were read ahead are no longer the ones to come."""
        return self.feed is not None and self.feed.is_stale()


_STREAM_CHUNKS_AHEAD = 8
"""A stream's worker stops to fill each window, so it must be further ahead than others."""


class SamplingLoader(DataLoader[Any]):
    """Yields the batches of a `StepSampler`, and keeps `data.origin` and the run up to date.

    In `predict` and under `overfit_batches`, Lightning rebuilds a loader from the attributes that
    are named as its arguments, in order to swap the sampler. The order must stay ours, so the
    arguments in `swapped` decide nothing.
    """

    dataset: BatchReader
    batch_sampler: Any
    read_ahead: ReadAheadQueue | None = None
    """A wrapper that reads ahead sets this before each iteration."""
    _iterations_begun = 0

    def __init__(
        self,
        dataset: BatchReader,
        step_sampler: StepSampler,
        latest_origin: LatestOrigin,
        config: Config,
        finish_batch: Callable[[Any], Any],
        **swapped: Any,
    ) -> None:
        self.step_sampler, self.latest_origin = step_sampler, latest_origin
        self.config, self.finish_batch = config, finish_batch
        has_streams = step_sampler.has_streams
        # A worker that lives on keeps its streams open for the next epoch.
        persists = has_streams if config.persistent_workers is None else config.persistent_workers
        may_chunk = config.num_workers > 0 and not config.prefetch_factor
        chunks_ahead = _STREAM_CHUNKS_AHEAD if has_streams and may_chunk else config.prefetch_factor
        max_steps = MAX_CHUNK_STEPS if may_chunk else 1
        self._chunks = ChunkSampler(max(config.num_workers, 1), max_steps)
        self._persistent_guard = _WorkerGuard()
        super().__init__(
            dataset,
            batch_size=None,
            sampler=step_sampler,
            collate_fn=pickle_reply,
            num_workers=config.num_workers,
            pin_memory=config.pin_memory,
            persistent_workers=persists and config.num_workers > 0,
            prefetch_factor=chunks_ahead,
            # Without one, each iteration would draw the workers' seed from the global generator.
            generator=torch.Generator(),
        )
        numbers = swapped.get("batch_sampler")
        if getattr(numbers, "sampler", None) is not step_sampler:
            batch_size = step_sampler.layout.rows_per_batch
            numbers = SampleNumbers(step_sampler, batch_size, step_sampler.drop_last)
        # A DataLoader refuses to have this attribute set in the usual way.
        vars(self)["batch_sampler"] = numbers
        if isinstance(step_sampler, TrainingSampler):
            # These are attributes and not methods, because Fabric's wrapper copies only attributes.
            self.state_dict = step_sampler.state_dict
            self.load_state_dict = step_sampler.load_state_dict

    def __len__(self) -> int:
        return len(self.step_sampler)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        # This is a generator because Lightning calls `iter` before `set_epoch`, and the workers
        # must start after that.
        sampler, asked_at = self.step_sampler, time.perf_counter()
        read_ahead, self.read_ahead = self.read_ahead, None
        sampler.check_ranks()
        feed = read_ahead.feed if read_ahead and read_ahead.feed else sampler.begin_iteration()
        iteration = self._iterations_begun = self._iterations_begun + 1
        self._seed_workers()
        record = self._make_recorder(feed)
        guard = self._persistent_guard if self.persistent_workers else _WorkerGuard()
        times, start_workers = feed.times, partial(self._start_workers, guard)
        # A worker starts with a copy of these, and must report only its own.
        self.dataset.times = ReadTimes() if self.num_workers else times
        rounds, is_stale = ChunkDispatcher(self._chunks, start_workers, times), True
        while is_stale:
            tasks = feed.remaining_tasks()
            if self.dataset.admit(feed.sources, self.config):
                # A source was turned on, and the workers that are running do not have it.
                rounds, self._iterator = ChunkDispatcher(self._chunks, start_workers, times), None
            is_stale = False
            check_lengths = self._watch_lengths(feed.sources)
            check_lengths(feed.sources)
            for task, (batch, reader_states, failures) in self._read(tasks, rounds, feed.turn):
                check_lengths(task.sources.tolist())
                if read_ahead is None:
                    record(task, reader_states, failures)
                else:
                    read_ahead.feed = feed
                    read_ahead.unrecorded.append(partial(record, task, reader_states, failures))
                batch = self.finish_batch(batch)
                times.waited += time.perf_counter() - asked_at
                yield batch
                asked_at = time.perf_counter()
                if self.persistent_workers and iteration != self._iterations_begun:
                    raise SamplingError(
                        "This loader was iterated again while in use, which took its persistent "
                        "workers. To look at a batch, make another loader with train_dataloader()."
                    )
                if feed.is_stale():
                    # A wrapper that reads ahead must first drop its batches, and then asks again.
                    is_stale = read_ahead is None
                    break
        feed.finish()

    def _watch_lengths(self, sources: Mapping[int, Source]) -> Callable[[Iterable[int]], None]:
        """Return a check that some sources' datasets are not resized, which moves held-out rows."""
        configs = self.config.sources
        watched = {
            number: list_sized_objects(configs[source.parent].dataset)
            for number, source in sources.items()
            if source.object_lengths
        }

        def check(numbers: Iterable[int]) -> None:
            for number in watched and watched.keys() & numbers:
                now, then = tuple(map(len, watched[number])), sources[number].object_lengths
                if now != then:
                    raise SamplingError(
                        f"{configs[sources[number].parent].where}.dataset: had {max(then):,} rows "
                        f"when it was opened, and now has {max(now):,}. Change it only between "
                        "epochs, such as in on_train_epoch_end, and then call data.reload()."
                    )

        return check

    def _seed_workers(self) -> None:
        sampler = self.step_sampler
        if isinstance(sampler, TrainingSampler):
            # A state may have brought another seed since the loader was made.
            self.config = replace(self.config, seed=sampler.plan.mixture.config.seed)
        assert self.generator is not None
        key = make_key(self.config.seed, "workers", sampler.epoch, sampler.rank)
        self.generator.manual_seed(key)

    def _start_workers(self, guard: "_WorkerGuard") -> Iterator[Any]:
        iterator = super().__iter__()
        if self.num_workers:
            guard.watch(iterator)
        return iterator

    def _read(
        self, tasks: Iterator[Task], rounds: ChunkDispatcher, turn: int
    ) -> Iterator[tuple[Task, Any]]:
        """Return each task with its result, which the workers read if there are any."""
        if not (self.num_workers or self.pin_memory):
            return ((task, self.dataset.read(task)) for task in tasks)
        if self.config.batching != "per_source":
            # This is built before the fork, so that the workers share it.
            self.dataset.table_reader_for(None)
        return rounds.run(tasks, turn)

    def _make_recorder(self, feed: TaskFeed) -> Callable[[Task, ReaderStates, BatchFailures], None]:
        """Return a function that records a batch of this iteration as yielded."""
        sampler = self.step_sampler
        # In `predict` the batch sampler is Lightning's, which notes the numbers drawn from it.
        numbers = None if type(self.batch_sampler) is SampleNumbers else iter(self.batch_sampler)
        count_bad_rows = BadRowCounter(sampler.plan)

        def record(task: Task, reader_states: ReaderStates, failures: BatchFailures) -> None:
            # This comes first, so that a batch with one bad row too many does not move the run.
            count_bad_rows(task, failures)
            feed.record_batch(task, reader_states)
            indices = next(numbers) if numbers else []
            if failures and sampler.plan.role != "train":
                kept = good_samples(task, feed.sources, failures)
                task = task.keep_samples(kept)
                if indices:
                    indices[:] = [indices[index] for index in kept]
            sampler.last_task = task
            self.latest_origin.set(task, reader_states, feed.sources, failures)

        return record

    @property
    def _index_sampler(self) -> ChunkSampler:
        return self._chunks

    @property
    def _auto_collation(self) -> bool:
        return False


class _WorkerGuard:
    """Stops the workers of a `DataLoader` iterator when this object is collected.

    If the iterator were itself collected as part of a reference cycle, its queues would close
    first. The workers would never hear that they are to stop, and PyTorch would wait 5 seconds for
    each. The finalizer holds the iterator, which keeps it out of any such cycle.
    """

    def __init__(self) -> None:
        self._finalizer: weakref.finalize[..., _WorkerGuard] | None = None
        self._iterator_id: int | None = None

    def watch(self, iterator: Any) -> None:
        """Take charge of an iterator, and stop the workers of the one before it."""
        if id(iterator) == self._iterator_id:
            return
        if self._finalizer:
            self._finalizer()
        self._finalizer = weakref.finalize(self, _stop_workers, iterator, os.getpid())
        self._finalizer.atexit, self._iterator_id = False, id(iterator)


def _stop_workers(iterator: Any, parent_pid: int) -> None:
    # A forked worker has a copy of every loader, and none of their workers are its own.
    if os.getpid() == parent_pid:
        iterator._shutdown_workers()
