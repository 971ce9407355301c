"""Lightning steps a plateau scheduler only after it has saved the epoch's checkpoint.

So that checkpoint carries the values that the step is about to use, and a resume makes the step.
"""

from collections.abc import Iterator, Mapping

from lightning.pytorch import Trainer
from lightning.pytorch.utilities.types import LRSchedulerConfig


def monitored_values(trainer: Trainer) -> dict[str, float]:
    names = (str(config.monitor) for config in _plateau_configs(trainer))
    metrics = trainer.callback_metrics
    return {name: float(metrics[name]) for name in names if name in metrics}


def step_plateaus(trainer: Trainer, values: Mapping[str, float]) -> None:
    """For the epoch before the current one."""
    for config in _plateau_configs(trainer):
        if config.monitor in values and trainer.current_epoch % config.frequency == 0:
            trainer.lightning_module.lr_scheduler_step(
                config.scheduler, values[str(config.monitor)]
            )


def _plateau_configs(trainer: Trainer) -> Iterator[LRSchedulerConfig]:
    configs = (
        trainer.lr_scheduler_configs if trainer.lightning_module.automatic_optimization else []
    )
    return (config for config in configs if config.reduce_on_plateau and config.interval == "epoch")
