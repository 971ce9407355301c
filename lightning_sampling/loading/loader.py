"""The `DataLoader`: tasks go to the workers, and batches come back with their receipts."""

import os
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader

from lightning_sampling.config.module import Config
from lightning_sampling.errors import SamplingError
from lightning_sampling.loading.bad_rows import BadRowCounter, BatchFailures, good_samples
from lightning_sampling.loading.bundles import MOST_STEPS, Bundles, Rounds
from lightning_sampling.loading.origin import LatestOrigin
from lightning_sampling.loading.reader import BatchReader
from lightning_sampling.loading.samplers import SampleNumbers, Steps, StepSampler, TrainingSampler
from lightning_sampling.loading.tasks import Receipts, Task
from lightning_sampling.loading.transport import for_sending
from lightning_sampling.plan.integers import make_key


@dataclass
class Relay:
    """The loader stops at an amendment, and goes on from it when iterated with the same relay."""

    waiting: deque[Callable[[], None]] = field(default_factory=deque)
    """A batch counts as handed out only when its entry is called."""
    steps: Steps | None = None

    @property
    def is_stale(self) -> bool:
        return self.steps is not None and self.steps.is_amended()


class SamplingLoader(DataLoader[Any]):
    """Lightning rebuilds a loader from its arguments to swap the sampler, in `predict` and under
    `overfit_batches`. The order must stay ours, so what it passes in `swapped` decides nothing."""

    dataset: BatchReader
    batch_sampler: Any
    _iterations = 0
    _end_workers: Any = staticmethod(lambda: None)
    relay: Relay | None = None
    """Set by one who reads ahead of the steps, for the next iteration."""

    def __init__(
        self,
        dataset: BatchReader,
        steps: StepSampler,
        latest: LatestOrigin,
        config: Config,
        finish: Callable[[Any], Any],
        **swapped: Any,
    ) -> None:
        self.steps, self.config, self.latest, self.finish = steps, config, latest, finish
        has_streams = steps.has_streams
        # A worker that lives on keeps its streams open for the next epoch.
        persists = has_streams if config.persistent_workers is None else config.persistent_workers
        may_bundle = config.num_workers > 0 and not config.prefetch_factor
        # A stream gives its samples a window at a time, so its workers must be further ahead.
        least = 4 if has_streams and may_bundle else 1
        self._bundles = Bundles(max(config.num_workers, 1), least, MOST_STEPS if may_bundle else 1)
        super().__init__(
            dataset,
            batch_size=None,
            sampler=steps,
            collate_fn=for_sending,
            num_workers=config.num_workers,
            pin_memory=config.pin_memory,
            persistent_workers=persists and config.num_workers > 0,
            prefetch_factor=config.prefetch_factor,
            # Without one, each iteration would draw the workers' seed from the global generator.
            generator=torch.Generator(),
        )
        numbers = swapped.get("batch_sampler")
        if getattr(numbers, "sampler", None) is not steps:
            numbers = SampleNumbers(steps, steps.layout.batch_size, steps.drop_last)
        # A DataLoader refuses to have this set.
        vars(self)["batch_sampler"] = numbers
        if isinstance(steps, TrainingSampler):
            # Attributes and not methods, because Fabric's wrapper takes over only attributes.
            self.state_dict, self.load_state_dict = steps.state_dict, steps.load_state_dict

    @property
    def _index_sampler(self) -> Bundles:
        return self._bundles

    @property
    def _auto_collation(self) -> bool:
        return False

    def _get_iterator(self) -> Any:
        """Start workers. Those that persist are ended when this loader goes, or starts others."""
        self._end_workers()
        iterator = super()._get_iterator()
        if self.persistent_workers:
            # Were the iterator collected in a cycle with us, its queues would close first, and
            # each worker would be waited for until a timeout.
            self._end_workers = weakref.finalize(self, _end_workers, iterator, os.getpid())
            self._end_workers.atexit = False
        return iterator

    def __len__(self) -> int:
        return len(self.steps)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        # A generator: Lightning calls `iter` before `set_epoch`, and workers must start after it.
        sampler, relay, self.relay = self.steps, self.relay, None
        sampler.check_ranks()
        if isinstance(sampler, TrainingSampler):
            # A state may have brought another seed since the loader was made.
            self.config = replace(self.config, seed=sampler.plan.mixture.config.seed)
        steps = (relay and relay.steps) or sampler.begin()
        iteration = self._iterations = self._iterations + 1
        assert self.generator is not None
        self.generator.manual_seed(
            make_key(self.config.seed, "workers", sampler.epoch, sampler.rank)
        )
        # In `predict` this is Lightning's, which notes the numbers that are drawn from it.
        numbers = None if type(self.batch_sampler) is SampleNumbers else iter(self.batch_sampler)
        count_bad_rows = BadRowCounter(sampler.plan)

        def count(task: Task, receipts: Receipts, failures: BatchFailures) -> None:
            count_bad_rows(task, failures)  # First: a batch with one too many is not handed out.
            steps.hand_out(task, receipts)
            indices = next(numbers) if numbers else []
            if failures and sampler.plan.role != "train":
                kept = good_samples(task, steps.sources, failures)
                task = task.evaluated(kept)
                indices[:] = [indices[index] for index in kept] if indices else []
            sampler.last = task
            self.latest.set(task, receipts, steps.sources, failures)

        rounds, is_amended = Rounds(self._bundles, super().__iter__), True
        while is_amended:
            tasks = steps.tasks()
            if self.dataset.admit(steps.sources, self.config):
                # Workers that are running do not have the new source.
                rounds, self._iterator = Rounds(self._bundles, super().__iter__), None
            results: Iterator[tuple[Task, Any]] = ((t, self.dataset.read(t)) for t in tasks)
            if self.num_workers or self.pin_memory:
                if self.config.batching != "per_source":
                    # Before the fork, so that workers share it and do not each build one.
                    self.dataset.gather_for(None)
                results = rounds.run(tasks, steps.turn)
            is_amended = False
            for task, (batch, receipts, failures) in results:
                if relay is None:
                    count(task, receipts, failures)
                else:
                    relay.steps = steps
                    relay.waiting.append(partial(count, task, receipts, failures))
                yield self.finish(batch)
                if self.persistent_workers and iteration != self._iterations:
                    raise SamplingError(
                        "This loader was iterated again while in use, which took its persistent "
                        "workers. To look at a batch, make another loader with train_dataloader()."
                    )
                if steps.is_amended():
                    is_amended = relay is None
                    break
        steps.end()


def _end_workers(iterator: Any, parent: int) -> None:
    # A forked worker has a copy of every loader, and none of their workers are its own.
    if os.getpid() == parent:
        iterator._shutdown_workers()
