"""Add a change to a cursor's history: other weights, or the config's own terms."""

import sys
from collections.abc import Mapping
from dataclasses import replace
from fractions import Fraction

from lightning_sampling.errors import SamplingError, listing, warn
from lightning_sampling.mixture.mixture import Mixture
from lightning_sampling.mixture.plans import TrainingPlan
from lightning_sampling.plan.batchers import Cursor
from lightning_sampling.plan.layout import Layout
from lightning_sampling.plan.schedule import Schedule


def in_samples(mixture: Mixture, weights: Mapping[str, Fraction], where: str) -> dict[str, float]:
    """As a history keeps them."""
    weights = mixture.counts.by_partition(weights, where)
    for name in weights:
        if weights[name] and name not in mixture.terms.sources:
            raise SamplingError(
                f"{where}.{name}: {float(weights[name]):g} cannot draw on a source that has no "
                "training rows, or a fraction, max_samples or limit of 0. For a source that is to "
                "be turned on later, set weight: 0."
            )
    try:
        return {
            name: float(weight and weight / mixture.worth(name))
            for name, weight in weights.items()
            if name in mixture.terms.sources
        }
    except OverflowError:
        raise SamplingError(f"{where}: has a weight beyond 1e308. Scale them all down.") from None


def reweighted(
    plan: TrainingPlan,
    layout: Layout,
    cursor: Cursor,
    weights: Mapping[str, float],
    where: str,
    keeps_steps: bool,
) -> Cursor:
    """The cursor itself if those are the weights already, so that a call can be made again."""
    course, config = plan.course(cursor), plan.mixture.config
    kept = course.schedule.reweighted_at(cursor.point)
    stages = course.terms.stages[1:]
    has_weights = any(course.schedule.start_of(stage) <= cursor.point for stage in stages)
    if not (has_weights or (config.schedule and not config.schedule[0].start(1))):
        opened = plan.mixture.opened
        unweighted = (n for n in plan.mixture.terms.sources if opened[n].config.weight is None)
        if unset := [name for name in unweighted if name not in {**kept, **weights}]:
            raise SamplingError(
                f"{where}: leaves out {listing(unset)}, with no weight to keep. Name every source "
                "the first time, or give every source a weight."
            )
    now = weights_at(course.schedule, cursor)
    if all(float(min(now.get(n, 0), sys.float_info.max)) == weights[n] for n in weights):
        if has_weights or kept or any(source.weight for source in config.sources.values()):
            return cursor
    moved = changed(plan, layout, cursor, {**kept, **weights}, where, keeps_steps=keeps_steps)
    schedule = plan.course(moved).schedule
    drawn = schedule.ceilings.drawn(list(schedule.weights[0].values()))
    if len(drawn) > 1 and None not in drawn and sum(filter(None, drawn)) == plan.size:
        warn(
            f"{where}: have no effect, because fraction and max_samples settle every count. Set a "
            "smaller epoch_size, or raise those ceilings."
        )
    return moved


def changed(
    plan: TrainingPlan,
    layout: Layout,
    cursor: Cursor,
    weights: Mapping[str, float],
    where: str,
    *,
    keeps_steps: bool = False,
    ends_epoch: bool = False,
    is_coming: bool = False,
) -> Cursor:
    """Under the config's terms from here on, with `weights` in place of those that they give.

    An epoch that has begun keeps its number of steps, and with `keeps_steps` so does one that is
    about to: a Trainer has read its length. Under buckets and quotas it is told the new one.
    """
    batcher, terms = plan.batcher(layout, cursor), plan.mixture.terms
    weights = {name: weight for name, weight in weights.items() if name in terms.sources}
    change = batcher.order.course.change_at(
        *cursor.point, batcher.drawn(0), terms, weights, ends_epoch=ends_epoch
    )

    def moved() -> Cursor:
        history = plan.history(cursor).plus(change, terms, is_coming=is_coming)
        # The change comes after an open window, whose samples have been drawn.
        window = None if ends_epoch else cursor.window and cursor.window._replace(left=None)
        return Cursor(*change.point, history=history, window=window)

    _check(plan.course(result := moved()).schedule, where)
    is_fixed = plan.batcher(layout, result).steps_before is None
    keeps_steps = is_fixed and (keeps_steps or result.position > 0)
    if keeps_steps and plan.batcher(layout, result).count != batcher.count:
        kept = batcher.count, layout.sizes_key
        change = change._replace(outset=change.outset._replace(kept_steps=kept))
        return moved()
    return result


def with_added_stages(plan: TrainingPlan, layout: Layout, cursor: Cursor) -> Cursor:
    """The order stays as it was up to the first stage that the config has and the run had not."""
    course = plan.course(cursor)
    now, before = (
        set(map(course.schedule.start_of, terms.stages))
        for terms in (plan.mixture.terms, course.terms)
    )
    if not (starts := [start for start in now - before if start >= cursor.point]):
        return cursor
    epoch, position = min(starts)
    # Under per_source a position inside an epoch does not say how far each source has come.
    at = Cursor(
        epoch, 0 if course.terms.batching == "per_source" else position, history=cursor.history
    )
    weights = course.schedule.reweighted_at(max(at.point, cursor.point))
    for stage in plan.mixture.terms.stages:
        if course.schedule.start_of(stage) == (epoch, position) <= max(at.point, cursor.point):
            weights = {name: weights[name] for name in weights if name not in stage.weights}
    if at.point <= cursor.point:
        return changed(plan, layout, cursor, weights, "schedule")
    return replace(
        cursor, history=changed(plan, layout, at, weights, "schedule", is_coming=True).history
    )


def check_step_stages(plan: TrainingPlan) -> None:
    """At setup, and not at their step. With stages at samples too, the weights that one would
    meet are not known before then."""
    mixture, weights = plan.mixture, dict[str, float]()
    for stage in mixture.config.step_stages:
        weights |= in_samples(mixture, stage.weights, where := f"{stage.where}.weights")
        if len(mixture.terms.stages) == 1:
            _check(Schedule(mixture.terms, None, weights), where)


def weights_at(schedule: Schedule, cursor: Cursor) -> Mapping[str, Fraction]:
    """In samples."""
    return schedule.weights[schedule.stage_at(cursor.point)]


def shares_at(plan: TrainingPlan, cursor: Cursor) -> dict[str, float]:
    """Of what weights are shares of, after the ceilings."""
    course, mixture = plan.course(cursor), plan.mixture
    quotas = course.schedule.quotas(course.schedule.stage_at(cursor.point))
    amounts = {
        n: q and q * mixture.worth(n) for n, q in zip(course.terms.sources, quotas, strict=True)
    }
    total, trained = sum(amounts.values()), (n for n, o in mixture.opened.items() if o.config.split)
    return {name: float(amounts.get(name, 0) / total) for name in trained}


def _check(schedule: Schedule, where: str) -> None:
    size = schedule.size
    for start, weights in zip(schedule.starts, schedule.weights, strict=True):
        when = "" if start == schedule.starts[0] else f" at the stage in epoch {start[0]}"
        if not any(weights.values()):
            raise SamplingError(
                f"{where}: would leave no source a weight{when}. Raise one above 0."
            )
        if not schedule.ceilings.can_fill(size, list(weights.values())):
            ceilings = zip(weights.items(), schedule.ceilings.limits, strict=True)
            allowed = listing(f"{name}: {most:,}" for (name, weight), most in ceilings if weight)
            raise SamplingError(
                f"{where}: cannot fill an epoch of {size:,} samples{when} from the sources that "
                f"have a weight ({allowed}). Give another a weight, lower epoch_size, or raise a "
                "fraction or max_samples."
            )
