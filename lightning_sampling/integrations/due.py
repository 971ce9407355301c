"""What Lightning still had to do when a checkpoint was saved, and a resume therefore does first.

After a batch come, in this order: any validation, the plateau schedulers that step by batch, the
hooks of the epoch's end, and the plateau schedulers that step by epoch. A checkpoint may be saved
before any of them. This module leans on the private layout of Lightning's loops.
"""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Trainer

from lightning_sampling.integrations.lightning_internals import Counters
from lightning_sampling.integrations.patching import replaced


class Due(NamedTuple):
    """Says of each part whether it is still to do. It is true if any is."""

    batches: int = 0
    """The number of batches that the epoch has had."""
    validation: bool = False
    step_schedulers: bool = False
    epoch_end: bool = False
    epoch_schedulers: bool = False

    def __bool__(self) -> bool:
        return any(self[1:])

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "Due":
        """Read what is due from a state. One with `plateau` is from an earlier release."""
        return cls(**state.get("due", {"epoch_schedulers": bool(state.get("plateau"))}))


def find_due(trainer: Trainer, counters: Counters, is_validated: bool) -> Due:
    """Return what is left to do for the last optimizer step, before the next batch has begun."""
    fit_loop: Any = trainer.fit_loop
    loop, epochs = fit_loop.epoch_loop, fit_loop.epoch_progress.total
    plateaus = {each.interval for each in trainer.lr_scheduler_configs if each.reduce_on_plateau}
    is_running = epochs.ready > epochs.processed
    is_step_open = is_running and loop._batches_that_stepped < counters.logger_step
    is_ending = trainer.is_last_batch and epochs.ready > epochs.completed
    validation = is_step_open and not is_validated
    return Due(
        batches=loop.batch_progress.current.ready,
        validation=validation and loop._should_check_val_fx(fit_loop._data_fetcher),
        step_schedulers=is_step_open and "step" in plateaus,
        # An exception may have cut the hooks of the epoch's end short.
        epoch_end=is_ending and (is_running or trainer.interrupted),
        epoch_schedulers=is_ending and "epoch" in plateaus,
    )


def after_train_start(trainer: Trainer, due: Due, call: Callable[[], None]) -> None:
    """Call a function in the coming `fit`, between its `on_train_start` hooks and its batches."""
    fit_loop, once = trainer.fit_loop, ExitStack()

    def on_run_start() -> None:
        once.close()
        fit_loop.on_run_start()
        call()

    def run() -> None:
        del fit_loop.run
        with once:
            once.enter_context(replaced(fit_loop, "on_run_start", on_run_start))
            fit_loop.setup_data()
            if (due.validation or due.epoch_end) and trainer.limit_train_batches and fit_loop.done:
                # The checkpoint is of the run's last batch, and Lightning would return at once.
                fit_loop.reset()
                fit_loop.on_run_start()
                fit_loop.on_run_end()
            else:
                fit_loop.run()

    fit_loop.run = run  # type: ignore[method-assign]


def catch_up(trainer: Trainer, due: Due) -> None:
    """Put the loops back to just after the checkpoint's batch, and let them go on from there."""
    fit_loop: Any = trainer.fit_loop
    loop, logger_step = fit_loop.epoch_loop, fit_loop.epoch_loop._batches_that_stepped
    fit_loop._restarting = loop.restarting = False
    loop.batch_progress.current.increment_by(due.batches)
    loop.batch_progress.is_last_batch = is_last = due.epoch_end or due.epoch_schedulers
    if is_last:
        # The loop was loaded as standing before the next epoch.
        for epochs in (fit_loop.epoch_progress.total, fit_loop.epoch_progress.current):
            epochs.processed, epochs.completed = epochs.processed - 1, epochs.completed - 1

    if due.validation or due.step_schedulers:
        validates = due.validation and loop._should_check_val_epoch()
        loop._batches_that_stepped -= 1
        with replaced(loop, "_should_check_val_fx", lambda fetcher: validates):
            loop.on_advance_end(fit_loop._data_fetcher)
        loop._batches_that_stepped = logger_step
    is_stopped = trainer.should_stop and fit_loop._can_stop_early
    is_stopped |= 0 <= trainer.max_steps <= trainer.global_step
    epochs = fit_loop.epoch_progress.total
    if due.epoch_end or (due.validation and is_stopped and epochs.ready > epochs.processed):
        fit_loop.on_advance_end()
    elif due.epoch_schedulers:
        loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)
        fit_loop.epoch_progress.increment_processed()
        fit_loop.epoch_progress.increment_completed()


def skip_validation(trainer: Trainer, until: int) -> None:
    """Skip the validations that a resume would repeat as it accumulates a step's gradients again.

    `until` is the number of the batch, counted over the run, that the last validation followed.
    """
    loop, step = trainer.fit_loop.epoch_loop, trainer.global_step

    def should_validate(fetcher: Any) -> bool:
        if trainer.global_step == step and loop.batch_progress.total.ready <= until:
            return False
        del loop._should_check_val_fx
        return loop._should_check_val_fx(fetcher)

    loop._should_check_val_fx = should_validate  # type: ignore[method-assign, assignment]


def read_monitored(trainer: Trainer, due: Due) -> dict[str, float]:
    """Return the numbers that schedulers and callbacks may monitor."""
    of_step = trainer.fit_loop.epoch_loop._results.metrics(on_step=True)["callback"]
    metrics: dict[str, Any] = {**trainer._logger_connector._callback_metrics, **of_step}
    if due.epoch_schedulers and not (due.epoch_end or trainer.interrupted):
        # Reading this reduces the epoch's values, so it needs all ranks and a finished epoch.
        metrics |= trainer.callback_metrics
    numbers = (item for item in metrics.items() if isinstance(item[1], torch.Tensor))
    return {name: float(value.detach()) for name, value in numbers if value.numel() == 1}


def restore_monitored(trainer: Trainer, values: Mapping[str, float]) -> None:
    device = trainer.strategy.root_device
    tensors = {name: torch.tensor(value, device=device) for name, value in values.items()}
    trainer._logger_connector._callback_metrics.update(tensors)
