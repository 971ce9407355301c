"""Lightning steps a plateau scheduler only after it has saved the epoch's checkpoint.

So that checkpoint carries the values that the step is about to use, and a resume makes the step.
"""

from collections.abc import Iterator, Mapping

from lightning.pytorch import Trainer
from lightning.pytorch.utilities.types import LRSchedulerConfig


class PlateauStep:
    def __init__(self, loaded: Mapping[str, float] | None = None) -> None:
        self._loaded, self.is_ending_epoch = dict(loaded or {}), False

    def due(self, trainer: Trainer) -> dict[str, float]:
        """The monitored values of a step that has not been made."""
        if not self.is_ending_epoch:
            return dict(self._loaded)
        names = (str(config.monitor) for config in _plateau_configs(trainer))
        metrics = trainer.callback_metrics
        return {name: float(metrics[name]) for name in names if name in metrics}

    def make_up(self, trainer: Trainer) -> None:
        """For the epoch before the current one."""
        values, self._loaded, self.is_ending_epoch = self._loaded, {}, False
        for config in _plateau_configs(trainer):
            if config.monitor in values and trainer.current_epoch % config.frequency == 0:
                value = values[str(config.monitor)]
                trainer.lightning_module.lr_scheduler_step(config.scheduler, value)


def _plateau_configs(trainer: Trainer) -> Iterator[LRSchedulerConfig]:
    configs = (
        trainer.lr_scheduler_configs if trainer.lightning_module.automatic_optimization else []
    )
    return (config for config in configs if config.reduce_on_plateau and config.interval == "epoch")
