"""The history that a state of the first release implies. It saved counts, and no weights."""

import math
from collections.abc import Collection, Mapping
from fractions import Fraction
from typing import Any

from lightning_sampling.checkpoint.position import Position
from lightning_sampling.checkpoint.signature import of_source
from lightning_sampling.checkpoint.steering import Steering
from lightning_sampling.checkpoint.timeline import Pace, Timeline
from lightning_sampling.mixture.mixture import Mixture, identity
from lightning_sampling.plan.layout import Layout
from lightning_sampling.plan.schedule import Point
from lightning_sampling.plan.shares import apportion
from lightning_sampling.plan.terms import SourceTerms, StageTerms, Terms

_MOST_EPOCHS = 1000


def identity_in(saved: Mapping[str, Any], name: str, mixture: Mixture) -> str:
    """Of a source in a saved signature."""
    source = mixture.opened[name].sources.get("train") if name in mixture.opened else None
    return identity(source, of_source(saved["sources"][name]), saved) if source else ""


def first_terms(
    saved: Mapping[str, Any], mixture: Mixture, point: Point, retokenized: Collection[str]
) -> tuple[Terms, bool]:
    """Also whether they are sure up to a point. A stage's counts for a whole epoch do not settle
    those for a part of one, so weights that give those counts are looked for in the config."""
    size, now, sources, given = saved["epoch_size"], mixture.terms, {}, {}
    for name, entry in sorted(saved["sources"].items()):
        rows, options = entry.get("packed rows", entry.get("training rows")), entry["options"]
        limits = [] if options["max_samples"] is None else [options["max_samples"]]
        if options["fraction"] is not None:
            known = rows or (name in now.sources and now.sources[name].size)
            limits += [math.floor(known * Fraction(str(options["fraction"])))] if known else []
        own = "" if name in retokenized else identity_in(saved, name, mixture)
        sources[name] = SourceTerms(rows, entry["resample"], min(limits, default=None), own)
        budget = min(
            [*limits, *([rows] if rows and options["fraction"] is None else [])], default=0
        )
        given[name] = Fraction(str(budget if options["weight"] is None else options["weight"]))

    starts, ceilings = [0, *saved["schedule"]], [source.ceiling for source in sources.values()]
    configured = {s.from_sample or (s.from_epoch or 0) * size: s.weights for s in now.stages}
    stages, is_sure = [], True
    for number, start in enumerate(starts):
        counts = [saved["sources"][name]["samples per epoch"][number] for name in sources]
        named = {name: configured.get(start, {}).get(name, given[name]) for name in sources}
        tried = [named] if number else [given, named]
        fitting = [each for each in tried if apportion(size, [*each.values()], ceilings) == counts]
        given = fitting[0] if fitting else dict(zip(sources, map(Fraction, counts), strict=True))
        edges = (edge for edge in starts[number : number + 2] if edge % size)
        is_sure &= bool(fitting) or not any((edge // size, 0) < point for edge in edges)
        stages.append(StageTerms(None, start, given))
    settings = saved["seed"], saved["shuffle"], saved["batching"]
    return Terms(*settings, size, sources, tuple(stages)), is_sure


def first_timeline(state: Mapping[str, Any], saved: Position, steering: Steering) -> Timeline:
    """That of an unbroken run on the saved layout, if that leads to the saved place and step."""
    step = state.get("trainer", {}).get("logger_step", saved.turn)
    layout = Layout(drop_last=steering.layout.drop_last, **state["layout"])
    if step and saved.cursor.epoch <= _MOST_EPOCHS:
        start = Position(saved.cursor.at_epoch(0)).paced(0, (-(-saved.turn // step) or 1, 1))
        found = Steering(steering.plan, layout, is_timed=False).foreseen(start, None, step)
        if (found.turn, found.cursor.point) == (saved.turn, saved.cursor.point):
            return found.timeline
    return Timeline(first_layout=layout.plain).paced(Pace(step, saved.turn))
