"""Count the optimizer steps of a whole run, whose epochs need not be equally long."""

import math
from bisect import bisect_right
from collections import defaultdict
from dataclasses import replace
from statistics import mean
from typing import Any, NamedTuple

from lightning_sampling.config.options import check_whole_number
from lightning_sampling.mixture.plans import TrainingPlan
from lightning_sampling.order.batchers import Cursor
from lightning_sampling.order.layout import Layout
from lightning_sampling.order.spec import StageSpec
from lightning_sampling.state.position import Position
from lightning_sampling.state.steering import Steering

# A run is gone through for this many samples or epochs. Further epochs are taken to be like those.
# Windows get a margin, since a one-cycle schedule fails if the estimate is one step too few.
MAX_COUNTED_SAMPLES = 10**7
MAX_COUNTED_EPOCHS = 200
_MARGIN = 1.005


class RunLength(NamedTuple):
    """The options of a trainer that decide how long its run is. They have Lightning's names."""

    max_epochs: int | None = None
    max_steps: int | None = None
    accumulate_grad_batches: int = 1
    limit_train_batches: int | float = 1.0

    @classmethod
    def of(cls, trainer: Any) -> "RunLength":
        """Return the options that a Lightning Trainer has."""
        return read_limits(*(getattr(trainer, option) for option in cls._fields))

    @property
    def has_end(self) -> bool:
        return self.max_epochs is not None or self.max_steps is not None

    def limit(self, batches: int) -> int:
        """Return how many of an epoch's batches run under `limit_train_batches`."""
        limit = self.limit_train_batches
        return min(batches, limit) if isinstance(limit, int) else int(batches * limit)

    def start_epoch(self, steering: Steering, position: Position, step: int) -> Position:
        """Return a position that knows the trainer's step, accumulation and limit of batches."""
        limit: int | None = None
        if isinstance(self.limit_train_batches, int):
            limit = self.limit_train_batches
        elif self.limit_train_batches != 1:
            limit = self.limit(steering.plan.steps(steering.layout, position.cursor))
        return position.with_step_rate(step, (self.accumulate_grad_batches, 1), limit)


def read_limits(
    max_epochs: Any, max_steps: Any, accumulate_grad_batches: Any, limit_train_batches: Any = None
) -> RunLength:
    """Check a trainer's options as a user gives them, where None and -1 mean no limit."""

    def read_limit(name: str, value: Any) -> int | None:
        return None if value in (None, -1) else check_whole_number(name, value)

    return RunLength(
        read_limit("max_epochs", max_epochs),
        read_limit("max_steps", max_steps),
        check_whole_number("accumulate_grad_batches", accumulate_grad_batches, least=1),
        1.0 if limit_train_batches is None else limit_train_batches,
    )


def count_steps(length: RunLength, steering: Steering, present: Position) -> int:
    """Return the optimizer steps of a run that has an end, with its stages and skips.

    They are those of an unbroken run, so that a resume has the same schedule. A run that has been
    repacked is like no unbroken one, and is counted from its `present` position on.
    """
    if length.max_epochs is None:
        return length.max_steps or 0
    plan, layout = steering.plan, steering.layout
    position = replace(present, streams={}) if present.timeline.is_repacked else Position()
    steering = Steering(plan, layout)  # No stream needs to be followed.
    first_epoch = position.cursor.epoch
    counted_epochs = first_epoch + min(MAX_COUNTED_SAMPLES // plan.size, MAX_COUNTED_EPOCHS)
    boundaries = _list_boundary_epochs(plan, layout, position.cursor)
    # Epochs are alike if they have the same stages, and wait for the same stage or skip.
    lengths_by_kind = defaultdict[tuple[int, int | None], list[int]](list)
    total = float(position.step)
    for epoch in range(first_epoch, length.max_epochs):
        due = steering.next_due(position)
        lengths = lengths_by_kind[bisect_right(boundaries, epoch), due]
        is_change_near = bool(lengths) and due is not None and due < total + 2 * max(lengths)
        if epoch < counted_epochs or not lengths or is_change_near:
            step = math.floor(total)
            position = replace(position, cursor=position.cursor.in_epoch(epoch))
            position = length.start_epoch(steering, position, step)
            position = steering.simulate(position, epoch + 1)
            lengths.append(position.step - step)
            total += lengths[-1]
        else:
            total += mean(lengths) * (_MARGIN if layout.buckets else 1)
        if length.max_steps is not None and total >= length.max_steps:
            return length.max_steps
    return math.ceil(total)


def has_uneven_epochs(plan: TrainingPlan, layout: Layout) -> bool:
    """Return whether epochs may differ in their steps, which Lightning's estimate ignores."""
    if layout.stage_sizes:
        return True
    if layout.buckets:
        return layout.has_varying_steps or plan.mixture.config.batching == "per_source"
    epochs = _list_boundary_epochs(plan, layout, Cursor())
    return len({plan.steps(layout, Cursor(epoch)) for epoch in epochs}) > 1


def _list_boundary_epochs(plan: TrainingPlan, layout: Layout, start: Cursor) -> list[int]:
    """Return the epochs whose steps after `start` may differ from those of the epoch before."""
    schedule = plan.order_since_change(start).schedule
    epochs = {*schedule.boundary_epochs, start.epoch + 1}
    for stage in layout.stage_sizes:
        epoch, _ = schedule.start_of(StageSpec(stage.from_epoch, stage.from_sample, {}))
        epochs |= {epoch, epoch + 1}
    return sorted(epochs)
