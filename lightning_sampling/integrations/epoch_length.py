"""Keeps Lightning informed of how long each epoch is, and of how many steps a whole run has.

Lightning reads a loader's length once, and takes every epoch to be as long as the first. Ours
differ under bucketing, and a reweight or a changed quota can alter the epoch that is running.
"""

import math
from bisect import bisect_right
from collections import defaultdict
from statistics import mean

from lightning.pytorch import Trainer

from lightning_sampling.integrations import lightning_internals as internals
from lightning_sampling.integrations.wrappers import training_samplers
from lightning_sampling.mixture.plans import TrainingPlan
from lightning_sampling.order.batchers import Cursor
from lightning_sampling.order.layout import Layout
from lightning_sampling.state.position import Position
from lightning_sampling.state.run_state import RunState, TrainerRun
from lightning_sampling.state.steering import Steering

# `count_steps` goes through this many samples or epochs. It takes further epochs to be like those,
# with a margin, since a one-cycle schedule fails if the estimate is one step too few.
_MAX_COUNTED_SAMPLES = 10**7
_MAX_COUNTED_EPOCHS = 200
_MARGIN = 1.005


def apply_batch_limit(trainer: Trainer, batches: int) -> int:
    """Return how many of an epoch's batches run under `limit_train_batches`."""
    limit = trainer.limit_train_batches
    return min(batches, limit) if isinstance(limit, int) else int(batches * limit)


class EpochLength:
    """Sets the length of a Trainer's epochs, where the length that it has read does not hold."""

    def __init__(self) -> None:
        self._has_varied = False

    def find_limit(self, trainer: Trainer, run: RunState, cursor: Cursor) -> int | None:
        """Return the number of batches at which the Trainer ends an epoch early, if it does."""
        whole, limit = run.plan.steps(run.layout, cursor), trainer.limit_train_batches
        if not self._must_set(trainer, run, cursor):
            batches = trainer.num_training_batches
            return int(batches) if batches < whole else None
        if isinstance(limit, int):
            return limit  # It may not bind now, but a reweight can lengthen the epoch.
        return apply_batch_limit(trainer, whole) if limit < 1 else None

    def update_running_epoch(self, trainer: Trainer) -> None:
        """Tell the Trainer the present length of the epoch that is running."""
        for sampler in training_samplers(trainer):
            run, position = sampler.run, sampler.run.segment_start
            is_running = position.cursor.epoch == trainer.current_epoch
            if isinstance(run, TrainerRun) and is_running:
                if self._must_set(trainer, run, position.cursor):
                    whole = run.plan.steps(run.layout, position.cursor)
                    limit = position.timeline.limit or whole
                    internals.set_epoch_length(trainer, min(whole, limit))

    def update(self, trainer: Trainer, cursor: Cursor) -> None:
        """Update the running epoch, and reload the loader if a cursor's epoch is of another length.

        A change can alter an epoch's size, or under `batching: per_source` its short batches.
        """
        self.update_running_epoch(trainer)
        for sampler in training_samplers(trainer):
            if not self._must_set(trainer, sampler.run, cursor):
                if sampler.plan.steps(sampler.layout, cursor) != len(sampler):
                    internals.reload_train_loader(trainer)

    def _must_set(self, trainer: Trainer, run: RunState, cursor: Cursor) -> bool:
        """Return whether we must set Lightning's epoch length.

        Once it has been set for one epoch, it must be set for all later ones. Beside other loaders,
        ours does not decide the length.
        """
        if run.plan.batcher(run.layout, cursor).steps_before is not None:
            self._has_varied = True
        return self._has_varied and len(internals.train_loaders(trainer)) == 1


def count_steps(trainer: Trainer, steering: Steering) -> int:
    """Return the optimizer steps of an unbroken run of `max_epochs`, with its stages and skips."""
    plan, position, rate = steering.plan, Position(), (trainer.accumulate_grad_batches, 1)
    max_steps = math.inf if trainer.max_steps == -1 else trainer.max_steps
    limit_option = trainer.limit_train_batches
    is_limited = isinstance(limit_option, int) or limit_option != 1
    counted_epochs = min(_MAX_COUNTED_SAMPLES // plan.size, _MAX_COUNTED_EPOCHS)
    eras = plan.order_since_change(position.cursor).schedule.boundary_epochs
    # Epochs are alike if they have the same stages, and wait for the same stage or skip.
    lengths_by_kind = defaultdict[tuple[int, int | None], list[int]](list)
    total = 0.0
    for epoch in range(trainer.max_epochs or 0):
        due = steering.next_due(position)
        lengths = lengths_by_kind[bisect_right(eras, epoch), due]
        is_change_near = bool(lengths) and due is not None and due < total + 2 * max(lengths)
        if epoch < counted_epochs or not lengths or is_change_near:
            position, step = position.at_epoch(epoch), math.floor(total)
            limit = apply_batch_limit(trainer, plan.steps(steering.layout, position.cursor))
            position = position.with_step_rate(step, rate, limit if is_limited else None)
            position = steering.simulate(position, epoch + 1)
            lengths.append(position.step - step)
            total += lengths[-1]
        else:
            total += mean(lengths) * _MARGIN
        if total >= max_steps:
            return int(max_steps)
    return math.ceil(total)


def has_uneven_epochs(plan: TrainingPlan, layout: Layout) -> bool:
    """Return whether epochs may differ in their steps, which Lightning's estimate ignores."""
    if layout.buckets:
        return bool(layout.buckets.max_total) or plan.mixture.config.batching == "per_source"
    eras = plan.order_since_change(Cursor()).schedule.boundary_epochs
    return len({plan.steps(layout, Cursor(era)) for era in eras}) > 1
