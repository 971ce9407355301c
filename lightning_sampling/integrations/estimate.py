"""`Trainer.estimated_stepping_batches` for epochs that differ in their number of steps.

Lightning multiplies the first epoch's, and a one-cycle schedule fails if that is one too few. It
has no hook for this, so the Trainer is given a subclass.
"""

import math
from bisect import bisect_right
from collections import defaultdict
from functools import cache
from statistics import mean
from typing import Any

from lightning.pytorch import Trainer

from lightning_sampling.checkpoint.position import Position
from lightning_sampling.checkpoint.steering import Steering
from lightning_sampling.integrations.lightning_internals import limited
from lightning_sampling.integrations.resume import ExactResume

_MOST_SAMPLES, _MOST_EPOCHS = 10**7, 200
"""That are counted. Further epochs are taken to be like those, with a margin."""
_MARGIN = 1.005


class _Counting:
    plain_class: type

    @property
    def estimated_stepping_batches(self) -> float:
        trainer: Any = self
        # Lightning's also asks for the loader, which a model may rely on.
        usual: float = super().estimated_stepping_batches  # type: ignore[misc]
        for callback in trainer.callbacks if (trainer.max_epochs or 0) > 0 else ():
            if isinstance(callback, ExactResume) and callback.module is trainer.datamodule:
                sampler = callback.sampler(trainer)
                if sampler.layout.buckets and not sampler.plan.repeats_first_epoch:
                    return _counted(trainer, Steering(sampler.plan, sampler.layout))
        return usual

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return object.__new__, (self.plain_class,), vars(self)


@cache
def _counting(plain_class: type) -> type:
    return type(plain_class.__name__, (_Counting, plain_class), {"plain_class": plain_class})


def estimate_by_counting(trainer: Trainer) -> None:
    if not isinstance(trainer, _Counting):
        trainer.__class__ = _counting(trainer.__class__)  # type: ignore[arg-type]


def _counted(trainer: Trainer, steering: Steering) -> int:
    plan, position, rate = steering.plan, Position(), (trainer.accumulate_grad_batches, 1)
    most_steps = math.inf if trainer.max_steps == -1 else trainer.max_steps
    exact = min(_MOST_SAMPLES // plan.size, _MOST_EPOCHS)
    eras, total = plan.course(position.cursor).schedule.eras, 0.0
    by_era = defaultdict[tuple[int, int | None], list[int]](list)
    for epoch in range(trainer.max_epochs or 0):
        due = steering.next_due(position)
        seen = by_era[bisect_right(eras, epoch), due]
        has_change = bool(seen) and due is not None and due < total + 2 * max(seen)
        if epoch < exact or not seen or has_change:
            position, step = position.at_epoch(epoch), math.floor(total)
            limit = limited(trainer, plan.steps(steering.layout, position.cursor))
            is_limited = (
                trainer.limit_train_batches != 1 or type(trainer.limit_train_batches) is int
            )
            position = position.paced(step, rate, limit if is_limited else None)
            position = steering.foreseen(position, epoch + 1)
            seen.append(position.step - step)
            total += seen[-1]
        else:
            total += mean(seen) * _MARGIN
        if total >= most_steps:
            return int(most_steps)
    return math.ceil(total)
