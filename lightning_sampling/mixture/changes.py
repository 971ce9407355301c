"""Add a change to a run's history: other weights, or the mixture spec of another config.

A history holds weights as shares of samples. The user gives them in the unit of `weigh_by`, and
`to_sample_weights` converts those.
"""

import sys
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from fractions import Fraction
from itertools import chain

from lightning_sampling.errors import SamplingError, join_names
from lightning_sampling.mixture.mixture import Mixture
from lightning_sampling.mixture.plans import TrainingPlan
from lightning_sampling.order.batchers import Cursor
from lightning_sampling.order.ceilings import ROOT
from lightning_sampling.order.history import Change
from lightning_sampling.order.layout import Layout
from lightning_sampling.order.schedule import Schedule


def to_sample_weights(
    mixture: Mixture, weights: Mapping[str, Fraction], where: str
) -> dict[str, float]:
    """Convert the user's weights to shares of samples, by partition, as a history holds them."""
    weights, known = mixture.counts.by_partition(weights, where), set(mixture.spec.weighted_names)
    for name in weights:
        if weights[name] and name not in known:
            raise SamplingError(
                f"{where}.{name}: {float(weights[name]):g} cannot draw on a source that has no "
                "training rows, or a fraction, max_samples or limit of 0. For a source that is to "
                "be turned on later, set weight: 0."
            )
    try:
        return {
            name: float(weight and weight / mixture.sample_size(name))
            for name, weight in weights.items()
            if name in known
        }
    except OverflowError:
        raise SamplingError(f"{where}: has a weight beyond 1e308. Scale them all down.") from None


def reweight_at(
    plan: TrainingPlan,
    layout: Layout,
    cursor: Cursor,
    weights: Mapping[str, float],
    where: str,
    keeps_steps: bool,
) -> Cursor:
    """Return the cursor with other weights for some sources from there on.

    If it has those weights already, the same object is returned. So a call may be made again after
    a resume.
    """
    schedule = plan.order_since_change(cursor).schedule
    kept, levels = schedule.reweighted_at(cursor.point), plan.mixture.spec.groups.levels(weights)
    by_budget = [name for name in _list_by_budget(plan, cursor, levels) if name not in kept]
    if unset := [name for name in by_budget if name not in weights]:
        raise SamplingError(
            f"{where}: leaves out {join_names(unset)}, with no weight to keep. Name every "
            "source the first time, or give every source a weight."
        )
    now = weights_at(schedule, cursor)
    is_same = all(float(min(now.get(n, 0), sys.float_info.max)) == weights[n] for n in weights)
    # Budgets that happen to equal the new weights must still be replaced by them.
    if is_same and not by_budget:
        return cursor
    moved = add_change(plan, layout, cursor, {**kept, **weights}, where, keeps_steps=keeps_steps)
    schedule = plan.order_since_change(moved).schedule
    tree, spread = schedule.ceilings, list(schedule.source_weights(0).values())
    asked, rooms, counts = (
        tree.sums(spread),
        tree.rooms(spread),
        tree.sums(schedule.exact_counts(0)),
    )
    active = [[name for name in tree.members[level] if asked[name]] for level in levels]
    if active and all(len(of) > 1 and all(counts[n] == rooms[n] for n in of) for of in active):
        raise SamplingError(
            f"{where}: have no effect, because fraction and max_samples settle every count. Set a "
            "smaller epoch_size, or raise those ceilings."
        )
    return moved


def _list_by_budget(plan: TrainingPlan, cursor: Cursor, levels: Collection[str]) -> list[str]:
    """List the members of some groups that neither the config nor a stage has given a weight."""
    mixture, order = plan.mixture, plan.order_since_change(cursor)
    config, spec = mixture.config, mixture.spec
    passed = [
        s.weights for s in order.spec.stages[1:] if order.schedule.start_of(s) <= cursor.point
    ]
    if config.schedule and not (first := config.schedule[0]).start(1):
        passed.append(mixture.counts.by_partition(first.weights, first.where))
    staged = spec.groups.levels(chain.from_iterable(passed))
    return [
        name
        for level, names in spec.groups.levels(spec.weighted_names).items()
        if level in levels and level not in staged
        for name in names
        if (config.groups.get(name) or mixture.opened[name].config).weight is None
    ]


def add_change(
    plan: TrainingPlan,
    layout: Layout,
    cursor: Cursor,
    weights: Mapping[str, float],
    where: str,
    *,
    keeps_steps: bool = False,
    ends_epoch: bool = False,
    is_coming: bool = False,
    remainders: Mapping[str, int | None] = {},
    length: int | None = None,
) -> Cursor:
    """Return the cursor under the config's mixture spec from there on.

    An epoch that has begun keeps its number of steps. Under buckets, quotas or another `length` it
    does not, and a trainer is told the new number.

    Args:
        weights: Weights that override those of the spec.
        where: The config path that an error names.
        keeps_steps: Whether an epoch that is about to begin keeps its number of steps too, because
            a trainer has read it.
        ends_epoch: Whether to give up the rest of the epoch, and go on with the next.
        is_coming: Whether the cursor lies ahead of the run, so an earlier change replaces this one.
        remainders: How each repacked source goes on, as `make_change` takes it.
        length: The samples that an epoch which has begun is to have, in place of its own.
    """
    batcher, spec = plan.batcher(layout, cursor), plan.mixture.spec
    known = set(spec.weighted_names)
    weights = {name: weight for name, weight in weights.items() if name in known}
    if spec.batching == "quota":
        # The quotas alone set the shares, whatever an earlier config was reweighted to.
        weights = {}
    # A window does not outlast its epoch, a switch to quotas, or the packing of its samples.
    leaving = {plan.mixture.renamed.get(name, name) for name in remainders}
    if ends_epoch or spec.batching == "quota":
        leaving = set(plan.order_since_change(cursor).names)
    change = batcher.order.order_since_change.make_change(
        *cursor.point,
        batcher.drawn(0),
        spec,
        weights,
        ends_epoch=ends_epoch,
        renamed=plan.mixture.renamed,
        remainders=remainders,
        length=length,
        waiting=_list_waiting(plan, cursor, leaving),
    )
    # The change comes after an open window, whose samples have been drawn.
    window = cursor.window._replace(left=None) if cursor.window and not ends_epoch else None

    def cursor_with(change: Change) -> Cursor:
        history = plan.history(cursor).with_change(change, spec, is_coming=is_coming)
        steps = None if ends_epoch else cursor.steps
        return Cursor(*change.point, history=history, window=window, steps=steps)

    result = cursor_with(change)
    _check_stages(schedule := plan.order_since_change(result).schedule, where)
    if plan.mixture.batch_rule:
        plan.mixture.batch_rule.check(schedule, layout)
    after = plan.batcher(layout, result)
    has_fixed_steps = after.steps_before is None and (keeps_steps or result.position > 0)
    if has_fixed_steps and after.count != batcher.count:
        start = change.start._replace(kept_steps=(batcher.count, layout.sizes_key))
        return cursor_with(change._replace(start=start))
    return result


def _list_waiting(plan: TrainingPlan, cursor: Cursor, wanted: set[str]) -> dict[str, list[int]]:
    """Return some sources' samples that are drawn, and still wait in a cursor's window."""
    if not wanted:
        return {}
    _, (sources, _, rows, _) = plan.locate_waiting(cursor)
    names = plan.order_since_change(cursor).names
    found = (number for number in set(sources.tolist()) if names[number] in wanted)
    return {names[number]: rows[sources == number].tolist() for number in found}


def with_added_stages(plan: TrainingPlan, layout: Layout, cursor: Cursor) -> Cursor:
    """Return the cursor with the later stages that the config has and the run had not.

    The order stays as it was up to the first of them.
    """
    since_change, spec = plan.order_since_change(cursor), plan.mixture.spec
    schedule = since_change.schedule
    known = set(map(schedule.start_of, since_change.spec.stages))
    added = [start for start in map(schedule.start_of, spec.stages) if start not in known]
    first = min((start for start in added if start >= cursor.point), default=None)
    if first is None:
        return cursor
    # Under per_source a position inside an epoch does not say how far each source has come.
    point = (first[0], 0) if since_change.spec.batching == "per_source" else first
    point = max(point, cursor.point)
    weights = schedule.reweighted_at(point)
    for stage in spec.stages:
        if schedule.start_of(stage) == first == point:
            weights = {name: weights[name] for name in weights if name not in stage.weights}
    if point == cursor.point:
        return add_change(plan, layout, cursor, weights, "schedule")
    ahead = Cursor(*point, history=cursor.history)
    ahead = add_change(plan, layout, ahead, weights, "schedule", is_coming=True)
    return replace(cursor, history=ahead.history)


def with_batch_size(plan: TrainingPlan, cursor: Cursor, size: int) -> Cursor:
    """Return the cursor at which a stage with a `from_step` sets this batch size."""
    history, schedule = plan.history(cursor), plan.order_since_change(cursor).schedule
    entry = schedule.first_sample(cursor.epoch) + cursor.given, size
    return replace(cursor, history=replace(history, batch_sizes=(*history.batch_sizes, entry)))


def check_batch_rule(plan: TrainingPlan, layout: Layout, cursor: Cursor) -> None:
    """Raise if `distinct_by` or `class_batches` cannot be met in some stage from a cursor on."""
    if rule := plan.mixture.batch_rule:
        rule.check(plan.order_since_change(cursor).schedule, layout)
        for _, schedule in _list_step_schedules(plan.mixture):
            rule.check(schedule, layout)


def check_step_stages(plan: TrainingPlan) -> None:
    """Raise at setup what the stages with a `from_step` would raise at their step."""
    for where, schedule in _list_step_schedules(plan.mixture):
        _check_stages(schedule, where)


def _list_step_schedules(mixture: Mixture) -> Iterator[tuple[str, Schedule]]:
    """Yield the config path and the schedule of each stage with a `from_step`.

    If there are stages at epochs or samples too, the weights that such a stage meets are not known
    yet, and its own are only converted.
    """
    weights = dict[str, float]()
    for stage in mixture.config.step_stages:
        where = f"{stage.where}.weights"
        weights |= to_sample_weights(mixture, stage.weights, where)
        if len(mixture.spec.stages) == 1:
            yield where, Schedule(mixture.spec, None, weights)


def weights_at(schedule: Schedule, cursor: Cursor) -> Mapping[str, Fraction]:
    """Return the weights of the sources and groups that are in force at a cursor."""
    return schedule.weights[schedule.stage_at(cursor.point)]


def shares_at(plan: TrainingPlan, cursor: Cursor) -> dict[str, float]:
    """Return each source's share at a cursor, after the ceilings and in the unit of `weigh_by`."""
    since_change, mixture = plan.order_since_change(cursor), plan.mixture
    counts = since_change.schedule.exact_counts(since_change.schedule.stage_at(cursor.point))
    amounts = {
        name: count * mixture.sample_size(name)
        for name, count in zip(since_change.spec.sources, counts, strict=True)
        if count
    }
    total = sum(amounts.values())
    trained = (name for name, opened in mixture.opened.items() if opened.config.split)
    return {name: float(amounts.get(name, 0) / total) for name in trained}


def _check_stages(schedule: Schedule, where: str) -> None:
    """Raise unless the sources that have a weight can fill an epoch in every stage."""
    size, tree = schedule.epoch_size, schedule.ceilings
    for stage, start in enumerate(schedule.starts):
        weights = list(schedule.source_weights(stage).values())
        when = "" if start == schedule.starts[0] else f" at the stage in epoch {start[0]}"
        if not any(weights):
            raise SamplingError(
                f"{where}: would leave no source a weight{when}. Raise one above 0."
            )
        if not tree.can_fill(size, weights):
            asked, rooms = tree.sums(weights), tree.rooms(weights)
            allowed = join_names(f"{n}: {rooms[n]:,}" for n in tree.members[ROOT] if asked[n])
            raise SamplingError(
                f"{where}: cannot fill an epoch of {size:,} samples{when} from the sources that "
                f"have a weight ({allowed}). Give another a weight, lower epoch_size, or raise a "
                "fraction or max_samples."
            )
