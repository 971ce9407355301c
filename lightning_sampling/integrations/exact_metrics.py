"""The callback that makes a Trainer's numbers those of one rank: every row once, and no filler."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch.distributed as dist
from lightning.pytorch import LightningModule, Trainer
from torchmetrics import Metric, MetricCollection

from lightning_sampling.checkpoint.ranks import is_distributed
from lightning_sampling.errors import SamplingError
from lightning_sampling.integrations import lightning_internals as internals
from lightning_sampling.integrations.logged_values import LoggedValues, Step, Totals, add_up
from lightning_sampling.integrations.metric_states import (
    find_metrics,
    sync_natively,
    sync_through,
    updates_discarded,
)
from lightning_sampling.integrations.namespaces import Callback
from lightning_sampling.integrations.wrappers import loaders_in, sampler_of
from lightning_sampling.loading.samplers import StepSampler

_ATTRIBUTE = "_lightning_sampling_metrics"


class DataRanks:
    """Gathers one value for each shard of the data. Tensor-parallel ranks have the same shard."""

    def __init__(self) -> None:
        self._firsts_by_size: dict[int, list[int]] = {}
        self._firsts: list[int] | None = None
        """The first rank of each shard, unless each rank has its own."""

    def follow(self, sampler: StepSampler | None) -> None:
        """Learn from a sampler which ranks have the same shard. All must call this together."""
        self._firsts = None
        if sampler and _can_gather() and (size := sampler.num_replicas) < dist.get_world_size():
            if size not in self._firsts_by_size:
                shards = self.gather(sampler.rank)
                self._firsts_by_size[size] = [shards.index(shard) for shard in sorted(set(shards))]
            self._firsts = self._firsts_by_size[size]

    def peers(self) -> float:
        return dist.get_world_size() / len(self._firsts) if self._firsts else 1

    def gather(self, value: Any) -> list[Any]:
        if not _can_gather():
            return [value]
        values: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(values, value)
        return [values[rank] for rank in self._firsts] if self._firsts else values


class ExactMetrics(Callback):
    """Corrects `self.log`, torchmetrics and predictions for the batches of our loaders."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._ranks = trainer, DataRanks()
        self.training = LoggedValues(trainer, internals.train_results(trainer), self._ranks.peers)
        self.earlier: Totals = {}
        """What this rank has of the training epoch's steps from before a resume."""
        self._synced: dict[int, Metric] = {}
        for loop in internals.evaluation_loops(trainer):
            watcher = _Evaluation(trainer, loop, self._ranks, self._sync_metrics)
            internals.watch_evaluation(loop, watcher)

    @classmethod
    def of(cls, trainer: Trainer) -> "ExactMetrics":
        """Return a Trainer's one instance of this callback, and make it if there is none."""
        # It is not looked for among the callbacks, since a Tuner replaces those.
        if _ATTRIBUTE not in vars(trainer):
            setattr(trainer, _ATTRIBUTE, cls(trainer))
        own: ExactMetrics = getattr(trainer, _ATTRIBUTE)
        return own

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._follow_training():
            self._sync_metrics()

    def on_train_batch_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        sampler = self._follow_training()
        self.training.step = Step(len(sampler.last.sources)) if sampler and sampler.last else None

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        earlier, self.earlier, self.training.step = self.earlier, {}, None
        if self._follow_training():
            self._sync_metrics()
            _report(trainer, self.training, self._ranks, earlier)

    def teardown(self, *_: Any, **__: Any) -> None:
        self.training.step = None
        while self._synced:
            sync_natively(self._synced.popitem()[1])

    on_exception = teardown

    def _follow_training(self) -> StepSampler | None:
        samplers = map(sampler_of, internals.running_train_loaders(self._trainer))
        self._ranks.follow(sampler := next(filter(None, samplers), None))
        return sampler

    def _sync_metrics(self) -> None:
        """Have the next `compute` of every metric gather the states of all ranks through us."""
        for metric in _metrics_of(self._trainer) if _can_gather() else ():
            if isinstance(metric, Metric):
                sync_through(metric, self._ranks.gather)
                self._synced[id(metric)] = metric


class _Evaluation:
    """Watches one loop that validates, tests or predicts."""

    def __init__(
        self, trainer: Trainer, loop: Any, ranks: DataRanks, sync_metrics: Callable[[], None]
    ) -> None:
        self._trainer, self._loop, self._ranks = trainer, loop, ranks
        self._sync_metrics, results = sync_metrics, internals.results_of(loop)
        self._values = None if results is None else LoggedValues(trainer, results, ranks.peers)
        self._sampler: StepSampler | None = None

    @contextmanager
    def step(self, loaders: list[Any], batch_idx: int, is_fetched: bool) -> Iterator[bool]:
        """Surround a step and its hooks, and say whether its batch is a filler.

        `loaders` are those that the batch comes from. `is_fetched` is false for a step that
        fetches its own batches.
        """
        is_followed = is_fetched and len(loaders) == 1
        self._sampler = sampler = sampler_of(loaders[0]) if is_followed else None
        if batch_idx == 0:
            self._ranks.follow(sampler)
            if sampler is None:
                _refuse_fillers(loaders)
        task = sampler.last if sampler else None
        is_filler = bool(task and task.fillers)
        if self._values:
            self._values.step = task and Step(len(task.sources), is_filler)
        find = partial(_metrics_of, self._trainer)
        try:
            with updates_discarded(find) if is_filler else nullcontext():
                yield is_filler
        finally:
            if self._values:
                self._values.step = None

    def end_loader(self) -> None:
        if self._sampler:
            self._sync_metrics()
            if self._values:
                _report(self._trainer, self._values, self._ranks, {})
        self._sampler = None


def _report(trainer: Trainer, values: LoggedValues, ranks: DataRanks, earlier: Totals) -> None:
    """Have Lightning report the totals of all ranks, with what this one logged before a resume."""
    # Where objects cannot be gathered, as under XLA, Lightning's own reduction stays.
    if trainer.world_size == 1 or _can_gather():
        values.replace_with(add_up(ranks.gather(add_up([earlier, values.totals()]))))


def _metrics_of(trainer: Trainer) -> list[Metric | MetricCollection]:
    return find_metrics([trainer.lightning_module, *trainer.callbacks])  # type: ignore[attr-defined]


def _can_gather() -> bool:
    return is_distributed() and dist.get_backend() != "xla"


def _refuse_fillers(loaders: list[Any]) -> None:
    if any(loader.steps.has_fillers() for each in loaders for loader in loaders_in(each)):
        raise SamplingError(
            "Evaluation repeats a row so that every rank has a batch, and that row would count "
            "twice: the loader is wrapped or combined, or the step takes dataloader_iter. Return "
            "the loader as it is, or in a wrapper with the same __len__, and have the step take "
            "the batch. A larger eval_batch_size may also leave no rank without a row."
        )
