"""The options that act during a run: the stages under `schedule`, and the jumps under `skip`."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import pairwise
from numbers import Real
from typing import Any

from lightning_sampling.config.groups import SourceTree
from lightning_sampling.config.options import Options, option, option_names
from lightning_sampling.config.source import SourceConfig
from lightning_sampling.config.tokens import Tokens, read_count
from lightning_sampling.errors import SamplingError, join_names, short_repr, suggest

_STARTS = "from_epoch", "from_sample", "from_step"
UNKNOWN_STEP = 1 << 62
"""The `from_step` of a stage at a share of the steps, until a trainer has said how many it has."""


@dataclass(frozen=True, kw_only=True)
class StageConfig:
    """New weights or a new batch size, from the epoch, sample or optimizer step that is set."""

    where: str
    from_epoch: int | None = option(Options.whole)
    from_sample: int | None = option(read_count)
    from_step: int | None = option(Options.whole)
    weights: Mapping[str, Fraction] = option(Options.get)
    batch_size: int | None = option(Options.whole, least=1)
    share_of_steps: Fraction | None = None
    """The share of the run's optimizer steps that `from_step` was given as, if it was."""

    def start(self, epoch_size: int) -> int:
        """Return the sample of the run at which the stage starts, or 0 under `from_step`."""
        return self.from_sample or (self.from_epoch or 0) * epoch_size


@dataclass(frozen=True, kw_only=True)
class SkipConfig:
    """A jump over the samples of some optimizer steps."""

    where: str
    at_step: int = option(Options.whole)
    steps: int = option(Options.whole, least=1)


def read_schedule(options: Options, tree: SourceTree) -> list[StageConfig]:
    """Return the stages. One that starts at 0, in any unit, gets `from_sample: 0`."""
    stages, latest = [], dict[tuple[str, bool, bool], Any]()
    for where, value in _list_items(options, "schedule", "{from_epoch: 2, weights: {web: 1}}"):
        stage_options = Options(value, where, option_names(StageConfig))
        if len(keys := [key for key in _STARTS if key in stage_options]) != 1:
            raise SamplingError(
                f"{where}: {short_repr(value)} needs either from_epoch or from_sample or from_step."
            )
        if "weights" not in stage_options and "batch_size" not in stage_options:
            stage_options.fail(
                "weights", "is missing. Give the stage weights, a batch_size or both."
            )
        weights = read_weights(stage_options, "weights", tree) if "weights" in stage_options else {}
        share = _read_share_of_steps(stage_options, "from_step")
        unknown_step = {} if share is None else {"from_step": UNKNOWN_STEP}
        stage = stage_options.read(
            StageConfig, where=where, weights=weights, share_of_steps=share, **unknown_step
        )
        start = getattr(stage, keys[0]) if stage.share_of_steps is None else stage.share_of_steps
        # Starts in different units are compared once they are known in one.
        unit = keys[0], isinstance(start, Tokens), isinstance(start, Fraction)
        if start <= latest.get(unit, -1):
            stage_options.fail(
                keys[0], "is not after the stages before it. List them in the order they start."
            )
        latest[unit] = start
        if start == 0:
            stage = replace(
                stage, from_step=None, from_sample=0, from_epoch=None, share_of_steps=None
            )
        stages.append(stage)
    return stages


def _read_share_of_steps(options: Options, key: str) -> Fraction | None:
    """Return the share if an option is a percentage, and otherwise None."""
    value = options.get(key)
    if not (isinstance(value, str) and value.endswith("%")):
        return None
    if not re.fullmatch(r"\d\d?(\.\d+)? *%", value):
        options.fail(key, "is no share of the steps. Write it as 80%, below 100%.")
    return Fraction(value[:-1].strip()) / 100


def place_stages(
    stages: Sequence[StageConfig], total_steps: int | None, kept_steps: Mapping[str, int]
) -> tuple[StageConfig, ...]:
    """Return stages in which each share of the run's optimizer steps has become a step.

    A share that is in `kept_steps` has that step, whatever the total is.
    """
    placed, step = list(stages), 0
    for index, stage in enumerate(stages):
        if not (share := stage.share_of_steps):
            continue
        if str(share) in kept_steps or total_steps is None:
            step = kept_steps.get(str(share), UNKNOWN_STEP)
        else:
            # In a very short run, such as a `fast_dev_run`, two shares may fall on one step.
            step = max(math.ceil(share * total_steps), step + 1)
        placed[index] = replace(stage, from_step=step)
    return tuple(placed)


def check_placed_stages(stages: Sequence[StageConfig], total_steps: int) -> None:
    """Raise unless the stages that `place_stages` gave start in the order of their list."""
    for earlier, later in pairwise(stages):
        if (later.from_step or 0) <= (earlier.from_step or 0):
            raise SamplingError(
                f"{later.where}.from_step: is step {later.from_step:,} of {total_steps:,}, which "
                f"is not after the stage before it ({earlier.from_step:,}). List the stages in "
                "the order in which they start."
            )


def require_placed_stages(stages: Sequence[StageConfig]) -> None:
    """Raise if a stage is at a share of the steps, and no trainer has said how many it has."""
    for stage in stages:
        if stage.from_step == UNKNOWN_STEP:
            raise SamplingError(
                f"{stage.where}.from_step: is a share of the optimizer steps, whose number only a "
                "Lightning or Hugging Face Trainer that has started, or its checkpoint, can tell. "
                "Give the step as a number."
            )


def read_weights(options: Options, key: str, tree: SourceTree) -> dict[str, Fraction]:
    """Return weights by group, source or partition, without those that `null` removed."""
    named, (sources, groups, removed) = options.get(key), tree
    if not (isinstance(named, Mapping) and named):
        options.fail(key, "does not map sources to weights. Write it as {web: 1}.")
    prefixes = tuple(f"{name}/" for name in removed)
    known = sources.keys() | groups.keys()
    gone = {n for n in named if n not in known and f"{n}/".startswith(prefixes)}
    named = {name: weight for name, weight in named.items() if name not in gone}
    covered = set()
    for name in (name for name in named if name not in groups):
        if (source := parent_source(name, sources)) is None or source.split is None:
            trained = [other for other, source in sources.items() if source.split]
            options.fail(
                key, f"names {name}, no training source. {suggest(name, [*trained, *groups])}"
            )
        covered.add(source.name)
    on = [source for source in sources.values() if not source.is_off]
    outermost = {(*source.groups, source.name)[0] for source in on}
    if len(outermost) > 1 and covered >= {source.name for source in on}:
        # This is how the shares of a mixture without groups are given.
        if groups.keys().isdisjoint(named) and (unnamed := sorted(outermost & groups.keys())):
            options.fail(
                key,
                "names every source and no group, but a member's weight counts only within its "
                f"group. Name {join_names(unnamed)} too.",
            )
    for name, weight in named.items():
        # Weights that are worked out from losses are tensors.
        if getattr(weight, "ndim", None) == 0 and not isinstance(weight, Real):
            named[name] = weight.item()
    weights = Options(named, options.where(key), named)
    return {name: number for name in named if (number := weights.number(name)) is not None}


def parent_source(name: object, sources: Mapping[str, SourceConfig]) -> SourceConfig | None:
    """Return the source with this name, or one that may have a partition with this name.

    Whether the partition exists is known only once the source's rows are read.
    """
    if isinstance(name, str) and name in sources:
        return sources[name]
    for source in sources.values():
        if source.partition_by is not None and str(name).startswith(f"{source.name}/"):
            return source
    return None


def read_skips(options: Options) -> tuple[SkipConfig, ...]:
    """Return the skips in the order of their steps."""
    skips: dict[int, SkipConfig] = {}
    for where, value in _list_items(options, "skip", "{at_step: 500, steps: 20}"):
        skip_options = Options(value, where, option_names(SkipConfig))
        if not ("at_step" in skip_options and "steps" in skip_options):
            raise SamplingError(f"{where}: {short_repr(value)} needs both at_step and steps.")
        skip = skip_options.read(SkipConfig, where=where)
        if skips.setdefault(skip.at_step, skip) is not skip:
            skip_options.fail("at_step", "has a skip already. Make them one, with all the steps.")
    return tuple(skips[step] for step in sorted(skips))


def _list_items(options: Options, key: str, example: str) -> list[tuple[str, Any]]:
    """Return the config path and the value of each item of a list option."""
    given = options.get(key, [])
    if not isinstance(given, list | tuple):
        options.fail(key, f"is not a list. Write [{example}].")
    return [(f"{key}.{number}", value) for number, value in enumerate(given)]
