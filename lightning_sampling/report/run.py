"""Work out the preview's figures for a whole run, stage by stage.

The run is simulated from where it stands, so no row is read. A stage's figures begin with the first
optimizer step that lies wholly within it.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lightning_sampling.config.schedule import UNKNOWN_STEP
from lightning_sampling.mixture.mixture import Mixture
from lightning_sampling.order.integers import Ints
from lightning_sampling.order.spec import StageSpec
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


def summarize_run(steering: Steering, start: Position, length: RunLength) -> dict[str, Any] | None:
    """Return the figures of a run from a position on, or None if it has no stages to show."""
    plan, mixture = steering.plan, steering.plan.mixture
    stages = mixture.config.stages
    if not stages or any(stage.from_step == UNKNOWN_STEP for stage in stages):
        return None
    most_epochs = MAX_COUNTED_EPOCHS
    if steering.layout.buckets:
        most_epochs = min(max(MAX_COUNTED_SAMPLES // plan.size, 1), most_epochs)
    position, totals = replace(start, streams={}), list[_StageTotals]()
    last_epoch, max_steps = start.cursor.epoch + most_epochs, length.max_steps or math.inf
    for epoch in range(start.cursor.epoch, last_epoch + 1):
        is_over = epoch >= (length.max_epochs or math.inf) or position.step >= max_steps
        if not length.has_end:
            is_over = bool(totals) and len(totals[-1].begun) == len(stages)
        if is_over or epoch == last_epoch:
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
        "from_step": start.step,
        **_describe(mixture, position.step - start.step, whole),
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
    schedule = plan.order_since_change(position.cursor).schedule
    now = epoch, position.cursor.given
    stages = plan.mixture.config.stages
    starts = [
        schedule.start_of(StageSpec(each.from_epoch, each.from_sample, {})) for each in stages
    ]
    batcher, (group, _) = plan.batcher(layout, position.cursor), position.timeline.rate
    ends = [max_steps, steering.next_due(position) or math.inf]
    if ahead := [start[1] for start in starts if now < start < (epoch + 1, 0)]:
        ends.append(step + math.ceil(batcher.count_steps_until(min(ahead)) / group))
    after = steering.simulate(
        position, epoch + 1, None if min(ends) == math.inf else int(min(ends))
    )

    samples = batcher.given(after.batch - position.batch) - batcher.given(0)
    samples = samples[: len(plan.mixture.names)]  # The others have left the config.
    pairs = zip(stages, starts, strict=True)
    begun = frozenset(
        each.where for each, at in pairs if at <= now and (each.from_step or 0) <= step
    )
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
