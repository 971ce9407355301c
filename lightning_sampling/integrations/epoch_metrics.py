"""Keeps the training epoch's metrics in a checkpoint, so that a resumed epoch reports them whole.

Without them, a scheduler that monitors the epoch's loss would see another number after a resume,
or none at all.
"""

from typing import Any, NamedTuple

from lightning.pytorch import LightningModule, Trainer
from torchmetrics import Metric

from lightning_sampling.integrations import metric_states
from lightning_sampling.integrations.exact_metrics import ExactMetrics
from lightning_sampling.integrations.lightning_internals import Totals
from lightning_sampling.integrations.logged_values import add_up
from lightning_sampling.integrations.metric_states import States
from lightning_sampling.integrations.namespaces import Callback
from lightning_sampling.integrations.resume import ExactResume
from lightning_sampling.state.ranks import gather_if_all_come

KEY = "lightning_sampling_epoch_metrics"


class _Snapshot(NamedTuple):
    """What one rank has collected in an epoch, up to an optimizer step."""

    logged: list[Totals]
    """What `self.log` has collected, in parts that are still to be added up."""
    states: dict[str, States]
    """The states of each torchmetrics object, by its name in the model."""


class EpochMetrics(Callback):
    """Saves and restores the metrics as they stood at the last optimizer step.

    A resume runs any later batch again, and validation fills metrics of its own. So a snapshot is
    taken just before either begins. This callback must come before `ExactMetrics`, which replaces
    the logged values at an epoch's end.
    """

    def __init__(self, metrics: ExactMetrics) -> None:
        self._exact_metrics, self._metrics = metrics, dict[str, Metric]()
        self._snapshot = _Snapshot([], {})
        self._taken_after: int | None = None
        """The number of batches that the run had had when the snapshot was taken."""

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if trainer.state.fn != "fit":
            return
        saved = checkpoint.get(KEY, {"logged": {}, "states": {}})
        # The ranks' metrics are added up in the end, so rank 0 takes all that was saved.
        if _data_rank(trainer) == 0:
            self._snapshot = _Snapshot([saved["logged"]], saved["states"])
        else:
            self._snapshot = _Snapshot([], {name: {} for name in saved["states"]})
        self._taken_after = _resume_of(trainer).committed_batches

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._metrics, resume = _find_additive_metrics(pl_module), _resume_of(trainer)
        if not (resume.is_in_epoch(trainer) and self._taken_after == resume.committed_batches):
            self._snapshot = _Snapshot([], {})
        self._exact_metrics.resumed_totals = add_up(self._snapshot.logged)
        for name in self._metrics.keys() & self._snapshot.states.keys():
            metric_states.set_states(self._metrics[name], self._snapshot.states[name])

    def on_train_batch_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._snapshot = self._take_snapshot(trainer)
            self._taken_after = _resume_of(trainer).committed_batches

    on_validation_start = on_train_epoch_end = on_train_batch_start

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        resume = _resume_of(trainer)
        if not resume.is_in_epoch(trainer):
            return
        snapshot = self._take_snapshot(trainer)
        logged = add_up(snapshot.logged)
        states = metric_states.move_states(snapshot.states, "cpu")
        # Within a step this rank may be saving alone, and should not wait for nothing.
        if not (logged or states or resume.is_between_steps(trainer)):
            return
        own = _data_rank(trainer), (logged, states)
        # The dict keeps one entry for tensor-parallel ranks, which have the same data rank.
        by_rank = dict(gather_if_all_come(f"metrics/{trainer.global_step}", own) or []).values()
        logged, states = add_up(totals for totals, _ in by_rank), {}
        for name, metric in self._metrics.items():
            if parts := [of_rank[name] for _, of_rank in by_rank if of_rank.get(name)]:
                states[name] = metric_states.combine(metric, parts) if len(parts) > 1 else parts[0]
        if logged or states:
            checkpoint[KEY] = {"logged": logged, "states": states}

    def _take_snapshot(self, trainer: Trainer) -> _Snapshot:
        """Return the snapshot of the last optimizer step, which is taken now if there is none."""
        if self._taken_after == _resume_of(trainer).committed_batches:
            return self._snapshot
        updated = (item for item in self._metrics.items() if item[1].update_called)
        states = {name: metric_states.copy_states(metric) for name, metric in updated}
        return _Snapshot(
            [self._exact_metrics.resumed_totals, self._exact_metrics.training.totals()], states
        )


def _resume_of(trainer: Trainer) -> ExactResume:
    resume = ExactResume.find(trainer)
    assert resume is not None  # The module adds both callbacks together.
    return resume


def _find_additive_metrics(model: LightningModule) -> dict[str, Metric]:
    """Return the model's metrics that can be saved, by names that no strategy changes."""
    return {
        name.replace("_fsdp_wrapped_module.", ""): module
        for name, module in model.named_modules()
        if isinstance(module, Metric) and module.metric_state and metric_states.is_additive(module)
    }


def _data_rank(trainer: Trainer) -> int:
    return int((trainer.distributed_sampler_kwargs or {}).get("rank", 0))
