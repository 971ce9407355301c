"""Keep the training epoch's metrics in a checkpoint, so that a resumed epoch reports them whole.

Without them, an epoch's end that a resume makes up would have nothing to report or monitor.
"""

from typing import Any, TypedDict

from lightning.pytorch import LightningModule, Trainer
from torchmetrics import Metric

from lightning_sampling.checkpoint.ranks import gather_if_all_come
from lightning_sampling.integrations import metric_states
from lightning_sampling.integrations.exact_metrics import ExactMetrics
from lightning_sampling.integrations.logged_values import Totals, add_up
from lightning_sampling.integrations.metric_states import States
from lightning_sampling.integrations.namespaces import Callback
from lightning_sampling.integrations.resume import ExactResume

KEY = "lightning_sampling_epoch_metrics"


class _Snapshot(TypedDict):
    logged: Totals
    states: dict[str, States]
    """By the name of each metric in the model."""


class EpochMetrics(Callback):
    """It must come before `ExactMetrics`, which replaces the totals at an epoch's end."""

    def __init__(self, metrics: ExactMetrics) -> None:
        self._metrics = metrics
        self._snapshot: _Snapshot | None = None
        """This rank's, from before a validation or an early stop, or from a checkpoint."""

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if trainer.state.fn == "fit":
            # The ranks' metrics are added up in the end, so one of them holds all that is past.
            self._snapshot = checkpoint.get(KEY)
            if self._snapshot and _data_rank(trainer):
                emptied: dict[str, States] = {name: {} for name in self._snapshot["states"]}
                self._snapshot = _Snapshot(logged={}, states=emptied)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._snapshot = self._snapshot if _is_in_epoch(trainer) else None
        snapshot = self._snapshot or _Snapshot(logged={}, states={})
        self._metrics.earlier = snapshot["logged"]
        for name, metric in _metrics_in(pl_module).items() if snapshot["states"] else ():
            if name in snapshot["states"]:
                metric_states.set_states(metric, snapshot["states"][name])

    def on_train_batch_start(self, *_: Any, **__: Any) -> None:
        self._snapshot = None

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """The states that validation is about to fill must not be saved with those of training."""
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._snapshot = self._take(pl_module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._snapshot = self._take(pl_module) if _is_at_rest(trainer) else None

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if not _is_at_rest(trainer):
            return
        own = _data_rank(trainer), metric_states.on_device(self._take(pl_module), "cpu")
        gathered = gather_if_all_come(f"metrics/{trainer.global_step}", own) or []
        by_rank, states = list(dict(gathered).values()), {}
        for name, metric in _metrics_in(pl_module).items():
            if held := [each["states"][name] for each in by_rank if each["states"].get(name)]:
                states[name] = metric_states.combine(metric, held) if held[1:] else held[0]
        logged = add_up(each["logged"] for each in by_rank)
        if logged or states:
            checkpoint[KEY] = _Snapshot(logged=logged, states=states)

    def _take(self, model: LightningModule) -> _Snapshot:
        if self._snapshot:
            return self._snapshot
        updated = ((n, metric) for n, metric in _metrics_in(model).items() if metric.update_called)
        states = {name: metric_states.copy_states(metric) for name, metric in updated}
        return _Snapshot(logged=self._metrics.totals(), states=states)


def _resume_of(trainer: Trainer) -> ExactResume:
    callbacks: list[Any] = trainer.callbacks  # type: ignore[attr-defined]
    return next(each for each in callbacks if isinstance(each, ExactResume))


def _is_in_epoch(trainer: Trainer) -> bool:
    return _resume_of(trainer).is_in_epoch(trainer)


def _is_at_rest(trainer: Trainer) -> bool:
    """Within an optimizer step, the metrics hold batches that a resume would run again."""
    return _is_in_epoch(trainer) and _resume_of(trainer).is_between_steps(trainer)


def _metrics_in(model: LightningModule) -> dict[str, Metric]:
    """Strategies that wrap a submodule put their own names in its path."""
    return {
        name.replace("_fsdp_wrapped_module.", ""): module
        for name, module in model.named_modules()
        if isinstance(module, Metric) and module.metric_state and metric_states.is_additive(module)
    }


def _data_rank(trainer: Trainer) -> int:
    return int((trainer.distributed_sampler_kwargs or {}).get("rank", 0))
