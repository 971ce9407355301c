"""Work out the preview's figures for a whole run, stage by stage.

The run is the one that the config plans: unbroken, and with no `reweight`. It is simulated, so no
row is read. A stage's figures begin with the first optimizer step that lies wholly within it.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from lightning_sampling.config.schedule import UNKNOWN_STEP, StageConfig
from lightning_sampling.mixture.mixture import Mixture
from lightning_sampling.order.integers import Ints
from lightning_sampling.state.position import Position
from lightning_sampling.state.run_length import MAX_COUNTED_EPOCHS, MAX_COUNTED_SAMPLES, RunLength
from lightning_sampling.state.steering import Steering


@dataclass
class _StageTotals:
    """What a run has between the start of one stage and that of the next."""

    from_step: int
    batch_size: int
    samples: Ints
    begun: frozenset[str]
    """The config paths of all stages that have begun."""
    steps: int = 0


def summarize_run(steering: Steering, length: RunLength) -> dict[str, Any] | None:
    """Return the figures of each stage and of the whole run, or None if there are none to show."""
    plan, mixture = steering.plan, steering.plan.mixture
    stages = mixture.config.stages
    if not stages or any(stage.from_step == UNKNOWN_STEP for stage in stages):
        return None
    most_epochs = MAX_COUNTED_EPOCHS
    if steering.layout.buckets:
        most_epochs = min(max(MAX_COUNTED_SAMPLES // plan.size, 1), most_epochs)
    position, totals, max_steps = Position(), list[_StageTotals](), length.max_steps or math.inf
    for epoch in range(most_epochs + 1):
        is_over = epoch == length.max_epochs or position.step >= max_steps
        if not length.has_end:
            is_over = bool(totals) and len(totals[-1].begun) == len(stages)
        if is_over or epoch == most_epochs:
            break
        if not plan.steps(steering.layout, position.cursor):
            return None
        position = length.start_epoch(steering, position, position.step)
        while position.cursor.epoch == epoch and position.step < max_steps:
            position = _count_until_next_stage(steering, position, max_steps, totals)
    if not totals:
        return None
    whole = np.sum([each.samples for each in totals], axis=0)
    return {
        **_describe(mixture, position.step, whole),
        "is_whole": is_over,
        "stages": [
            {"from_step": each.from_step, "batch_size": each.batch_size}
            | _describe(mixture, each.steps, each.samples)
            for each in totals
        ],
    }


def _count_until_next_stage(
    steering: Steering, position: Position, max_steps: float, totals: list[_StageTotals]
) -> Position:
    """Go on to the next stage, skip or epoch, and add what lies between to the totals."""
    plan, layout, epoch, step = steering.plan, steering.layout, position.cursor.epoch, position.step
    position = steering.apply_due(position, step)
    if position.cursor.epoch > epoch:
        return position  # A skip has taken the rest of the epoch.
    first, stages = epoch * plan.size, plan.mixture.config.stages

    def has_begun(stage: StageConfig) -> bool:
        is_reached = stage.start(plan.size) <= first + position.cursor.given
        return is_reached and (stage.from_step or 0) <= step

    batcher, (group, _) = plan.batcher(layout, position.cursor), position.timeline.rate
    ends = [max_steps, steering.next_due(position) or math.inf]
    starts = (stage.start(plan.size) - first for stage in stages)
    if ahead := [start for start in starts if position.cursor.given < start < plan.size]:
        ends.append(step + math.ceil(batcher.count_steps_until(min(ahead)) / group))
    after = steering.simulate(
        position, epoch + 1, None if min(ends) == math.inf else int(min(ends))
    )

    samples = batcher.given(after.batch - position.batch) - batcher.given(0)
    begun = frozenset(stage.where for stage in stages if has_begun(stage))
    if not totals or totals[-1].begun != begun:
        size = plan.batch_size_at(layout, position.cursor) * layout.repeats
        totals.append(_StageTotals(step, size, np.zeros_like(samples), begun))
    totals[-1].samples += samples
    totals[-1].steps += after.step - step
    return after


def _describe(mixture: Mixture, steps: int, samples: Ints) -> dict[str, Any]:
    """Return the figures of some steps that hold so many samples of each source."""
    counts = dict(zip(mixture.names, samples.tolist(), strict=True))
    tokens = None
    if mixture.config.lm:
        means = [(n, mixture.tokens_per_sample(name)) for name, n in counts.items() if n]
        if all(mean for _, mean in means):
            tokens = round(sum(count * mean["tokens"] for count, mean in means if mean))
    sizes = {name: mixture.opened[name].exact_samples for name in counts}
    repeats = {name: counts[name] / size if size else None for name, size in sizes.items()}
    return {"steps": steps, "counts": counts, "tokens": tokens, "repeats": repeats}
