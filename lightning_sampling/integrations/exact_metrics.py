"""Makes a Trainer's metrics and predictions the same on any number of ranks.

Every row counts once, and a filler, which is a repeated row that only gives a rank a batch, counts
in nothing. `logged_values` corrects `self.log`, and `metric_states` corrects torchmetrics.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch.distributed as dist
from lightning.pytorch import LightningModule, Trainer
from torchmetrics import Metric, MetricCollection

from lightning_sampling.errors import SamplingError
from lightning_sampling.integrations import lightning_internals as internals
from lightning_sampling.integrations.lightning_internals import Totals
from lightning_sampling.integrations.logged_values import LoggedValues, RunningBatch, add_up
from lightning_sampling.integrations.metric_states import (
    discard_updates,
    find_metrics,
    sync_natively,
    sync_through,
)
from lightning_sampling.integrations.namespaces import Callback
from lightning_sampling.integrations.wrappers import loaders_in, sampler_of
from lightning_sampling.lm.batch import LanguageModelBatch
from lightning_sampling.loader.samplers import StepSampler
from lightning_sampling.rank_store import is_distributed

_TRAINER_ATTRIBUTE = "_lightning_sampling_metrics"


class DataRanks:
    """Gathers one value for each shard of the data. Tensor-parallel ranks have the same shard."""

    def __init__(self) -> None:
        self._leaders_by_size: dict[int, list[int]] = {}
        self._leaders: list[int] | None = None
        """The lowest rank that has each shard, or None if each rank has a shard of its own."""

    def follow(self, sampler: StepSampler | None) -> None:
        """Learn from a sampler which ranks have the same shard. All must call this together."""
        self._leaders = None
        if sampler and _can_gather() and (size := sampler.num_replicas) < dist.get_world_size():
            if size not in self._leaders_by_size:
                shards = self.gather(sampler.rank)
                self._leaders_by_size[size] = [shards.index(shard) for shard in sorted(set(shards))]
            self._leaders = self._leaders_by_size[size]

    def count_peers(self) -> float:
        """Return how many ranks have the same shard."""
        return dist.get_world_size() / len(self._leaders) if self._leaders else 1

    def gather(self, value: Any) -> list[Any]:
        """Return one rank's value for each shard. All ranks must call this together."""
        if not _can_gather():
            return [value]
        values: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(values, value)
        return [values[rank] for rank in self._leaders] if self._leaders else values


class ExactMetrics(Callback):
    """Corrects `self.log`, torchmetrics and predictions for the batches of our loaders."""

    def __init__(self, trainer: Trainer) -> None:
        internals.check_layout(trainer)
        self._trainer, self._ranks = trainer, DataRanks()
        results = internals.training_results(trainer)
        self.training = LoggedValues(trainer, results, self._ranks.count_peers)
        self.resumed_totals: Totals = {}
        """What the training epoch had logged before a resume. Only one rank holds it."""
        self._synced: dict[int, Metric] = {}
        self._filler_step = ExitStack()
        for loop in internals.evaluation_loops(trainer):
            watcher = _EvaluationWatcher(trainer, loop, self._ranks, self._sync_metrics)
            internals.watch_evaluation(loop, watcher)

    @classmethod
    def of(cls, trainer: Trainer) -> "ExactMetrics":
        """Return a Trainer's one instance of this callback, and make it if there is none."""
        # It is not looked for among the callbacks, since a Tuner replaces those.
        if _TRAINER_ATTRIBUTE not in vars(trainer):
            setattr(trainer, _TRAINER_ATTRIBUTE, cls(trainer))
        own: ExactMetrics = getattr(trainer, _TRAINER_ATTRIBUTE)
        return own

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._follow_training():
            self._sync_metrics()

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, *_: Any, **__: Any
    ) -> None:
        _set_batch_size(trainer, batch)
        sampler = self._follow_training()
        task = sampler.last_task if sampler else None
        is_filler = bool(task and len(task.fillers) == len(task.sources))
        self.training.batch = RunningBatch(task.size, is_filler) if task else None
        self._filler_step.close()
        if is_filler:
            self._filler_step.enter_context(discard_updates(partial(_metrics_of, trainer)))

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        self._filler_step.close()

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, *_: Any, **__: Any
    ) -> None:
        _set_batch_size(trainer, batch)

    on_test_batch_start = on_validation_batch_start

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._filler_step.close()
        resumed_totals, self.resumed_totals = self.resumed_totals, {}
        self.training.batch = None
        if self._follow_training():
            self._sync_metrics()
            _report(trainer, self.training, self._ranks, resumed_totals)

    def teardown(self, *_: Any, **__: Any) -> None:
        self._filler_step.close()
        self.training.batch = None
        while self._synced:
            sync_natively(self._synced.popitem()[1])

    on_exception = teardown

    def _follow_training(self) -> StepSampler | None:
        """Learn the ranks' shards from our training sampler, and return it if there is one."""
        samplers = map(sampler_of, internals.running_train_loaders(self._trainer))
        self._ranks.follow(sampler := next(filter(None, samplers), None))
        return sampler

    def _sync_metrics(self) -> None:
        """Have the next `compute` of every metric gather the states of all ranks through us."""
        if not _can_gather():
            return
        for metric in _metrics_of(self._trainer):
            if isinstance(metric, Metric):
                sync_through(metric, self._ranks.gather)
                self._synced[id(metric)] = metric


class _EvaluationWatcher:
    """Watches one loop that validates, tests or predicts."""

    def __init__(
        self, trainer: Trainer, loop: Any, ranks: DataRanks, sync_metrics: Callable[[], None]
    ) -> None:
        self._trainer, self._ranks = trainer, ranks
        self._sync_metrics, results = sync_metrics, internals.results_of(loop)
        self._values: LoggedValues | None = None
        if results is not None:
            self._values = LoggedValues(trainer, results, ranks.count_peers)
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
        task = sampler.last_task if sampler else None
        is_filler = bool(task and task.fillers)
        if self._values:
            self._values.batch = RunningBatch(len(task.sources), is_filler) if task else None
        find = partial(_metrics_of, self._trainer)
        try:
            with discard_updates(find) if is_filler else nullcontext():
                yield is_filler
        finally:
            if self._values:
                self._values.batch = None

    def end_loader(self) -> None:
        """Join the ranks' metrics after a loader's last step."""
        if self._sampler:
            self._sync_metrics()
            if self._values:
                _report(self._trainer, self._values, self._ranks, {})
        self._sampler = None


def _set_batch_size(trainer: Trainer, batch: Any) -> None:
    """Tell Lightning the rows of a language-model batch, by which it weighs logged means.

    It would take the size of each value, and warn that `use_cache` and `cu_seq_lens_q` have others.
    """
    if isinstance(batch, LanguageModelBatch):
        internals.set_logged_batch_size(trainer, batch.sequences or len(batch.input_ids))


def _report(trainer: Trainer, values: LoggedValues, ranks: DataRanks, resumed: Totals) -> None:
    """Have Lightning report the totals of all ranks, with what this one logged before a resume."""
    # Where objects cannot be gathered, as under XLA, Lightning's own reduction stays.
    if trainer.world_size == 1 or _can_gather():
        values.replace_with(add_up(ranks.gather(add_up([resumed, values.totals()]))))


def _metrics_of(trainer: Trainer) -> list[Metric | MetricCollection]:
    return find_metrics([trainer.lightning_module, *internals.callbacks_of(trainer)])


def _can_gather() -> bool:
    return is_distributed() and dist.get_backend() != "xla"


def _refuse_fillers(loaders: list[Any]) -> None:
    """Refuse loaders whose steps we cannot follow, if one of them has a filler."""
    if any(ours.step_sampler.has_fillers() for each in loaders for ours in loaders_in(each)):
        raise SamplingError(
            "Evaluation repeats a row so that every rank has a batch, and that row would count "
            "twice: the loader is wrapped or combined, or the step takes dataloader_iter. Return "
            "the loader as it is, or in a wrapper with the same __len__, and have the step take "
            "the batch. A larger eval_batch_size may also leave no rank without a row."
        )
