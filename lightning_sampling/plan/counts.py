"""From a config and the sizes of its sources to the terms of the order, with every check."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from itertools import pairwise
from typing import Any

from lightning_sampling.config.module import Config
from lightning_sampling.config.source import SourceConfig
from lightning_sampling.errors import SamplingError, listing
from lightning_sampling.plan.integers import MAX_SIZE, Ints, ints
from lightning_sampling.plan.shares import apportion, quotas, tempered
from lightning_sampling.plan.terms import SourceTerms, StageTerms, Terms


@dataclass(frozen=True)
class Stage:
    """A stretch of the run with one set of weights."""

    start: int
    counts: Ints
    """Of a whole epoch in this stage."""


class Counts:
    """`sizes` holds each source's training rows, or None for a stream of unknown length.

    `worth` gives how much of what the weights are shares of is in a mean sample of a source.
    """

    def __init__(
        self,
        config: Config,
        sizes: Mapping[str, int | None],
        worth: Callable[[str], Fraction] = lambda name: Fraction(1),
    ) -> None:
        self._config = config
        self._sources = [config.sources[name] for name in sorted(sizes)]
        self.names = [source.name for source in self._sources]
        self.sizes = [sizes[name] for name in self.names]
        self._ceilings = list(map(_ceiling, self._sources, self.sizes))
        self._budgets = list(map(_budget, self._sources, self.sizes))
        self.warnings: list[str] = []
        self.notes: list[str] = []

        weights = self._weights(worth)
        drawn = [any(by_stage) for by_stage in zip(*(stage for _, stage in weights), strict=True)]
        self._check_sizes(drawn)
        self.epoch_size = config.epoch_size or self._default_epoch_size(
            drawn, [w for _, w in weights]
        )
        if not 0 < self.epoch_size <= MAX_SIZE:
            raise SamplingError(
                f"sources: an epoch of {listing(self.names)} has {self.epoch_size:,} samples; it "
                "needs between 1 and 2**55. Change a fraction, max_samples or weight."
            )
        starts = [0] + [stage.start(self.epoch_size) for stage in config.schedule]
        for stage, (earlier, later) in zip(config.schedule[1:], pairwise(starts[1:]), strict=True):
            if later <= earlier:
                raise SamplingError(
                    f"{stage.where}: starts at sample {later:,}, not after the stage before "
                    f"it ({earlier:,}). List the stages in the order in which they start."
                )
        self.stages = [
            self._stage(where, start, of_stage)
            for (where, of_stage), start in zip(weights, starts[-len(weights) :], strict=True)
        ]
        self._by_stage = [dict(zip(self.names, of_stage, strict=True)) for _, of_stage in weights]

    def terms(self, identities: Mapping[str, tuple[str, Any]]) -> Terms:
        """`identities` has the `identity` and `subsets` of the sources that can be trained on."""
        config, columns = self._config, (self._sources, self.sizes, self._ceilings)
        sources = {
            source.name: SourceTerms(size, source.resample, ceiling, *identities[source.name])
            for source, size, ceiling in zip(*columns, strict=True)
            if source.name in identities
        }
        first, *later = self._by_stage
        stages = [StageTerms(0, None, {name: first[name] for name in sources})]
        for stage, weights in zip(config.schedule[::-1], later[::-1], strict=False):
            named = {name: weights[name] for name in stage.weights if name in sources}
            stages.insert(1, StageTerms(stage.from_epoch, stage.from_sample, named))
        per_source = config.batching == "per_source"
        return Terms(
            config.seed, config.shuffle, per_source, self.epoch_size, sources, tuple(stages)
        )

    def _weights(self, worth: Callable[[str], Fraction]) -> list[tuple[str, list[Fraction]]]:
        """Each stage's config path and weights, in samples. A source that is off has none."""
        config, stages = self._config, []
        current = {source.name: source.weight for source in self._sources}
        if not config.schedule or config.schedule[0].start(1):
            stages.append(("sources", current))
        for stage in config.schedule:
            current = {**current, **stage.weights}
            stages.append((stage.where, current))
        return [
            (
                where,
                [self._weight(index, given[name], worth) for index, name in enumerate(self.names)],
            )
            for where, given in stages
        ]

    def _weight(
        self, index: int, given: Fraction | None, worth: Callable[[str], Fraction]
    ) -> Fraction:
        source, temperature = self._sources[index], self._config.temperature
        if source.is_off:
            return Fraction(0)
        if given is not None:
            return given and given / worth(source.name)
        budget = self._known_budget(index)
        if not budget:
            self._check_rows(index)
            self._warn_no_rows(index)
        if not (temperature and budget):
            return Fraction(budget)
        each = worth(source.name)
        return tempered(math.ceil(budget * each), temperature) / each

    def _known_budget(self, index: int) -> int:
        budget = self._budgets[index]
        if budget is None:
            raise SamplingError(
                f"sources.{self.names[index]}: a stream of unknown length needs a number of "
                "samples per epoch. Set max_samples or num_rows, or a weight and epoch_size."
            )
        return budget

    def _check_sizes(self, drawn: list[bool]) -> None:
        for index in range(len(self.names)):
            if drawn[index]:
                self._check_rows(index)

    def _check_rows(self, index: int) -> None:
        if self.sizes[index] == 0:
            raise SamplingError(
                f"sources.{self.names[index]}: has no training rows. Check its data, filter, "
                "val_split and test_split, or turn it off with max_samples: 0."
            )

    def _warn_no_rows(self, index: int) -> None:
        source = self._sources[index]
        option = "fraction" if self._ceilings[index] == 0 else "weight"
        fix = "fraction" if option == "fraction" else "weight or epoch_size"
        self.warnings.append(
            f"sources.{source.name}: its share rounds down to no rows in an epoch, so it is not "
            f"trained on. Raise {fix}, or set {option}: 0 to turn it off."
        )

    def _default_epoch_size(self, drawn: list[bool], stages: list[list[Fraction]]) -> int:
        budgets = [self._known_budget(i) if drawn[i] else 0 for i in range(len(drawn))]
        if not self._config.shares_epoch:
            return sum(budgets)
        total = sum(min(b, size or b) for b, size in zip(budgets, self.sizes, strict=True))
        # A stage that draws only on sources with ceilings may not be able to fill that much.
        fillable = [int(sum(quotas(total, weights, self._ceilings))) for weights in stages]
        if 0 < (least := min(fillable)) < total:
            self.notes.append(
                f"An epoch has {least:,} samples: one stage's ceilings allow no more."
            )
        return least or total

    def _stage(self, where: str, start: int, weights: list[Fraction]) -> Stage:
        active = [index for index, weight in enumerate(weights) if weight]
        exact = quotas(self.epoch_size, weights, self._ceilings)
        if sum(exact) < self.epoch_size:
            allowed = listing(f"{self.names[i]}: {self._ceilings[i]:,}" for i in active)
            raise SamplingError(
                f"epoch_size: {self.epoch_size:,} samples cannot be filled from {where}, where "
                f"the sources with a weight allow {int(sum(exact)):,} ({allowed}). Lower "
                "epoch_size, or raise a weight, fraction or max_samples."
            )
        counts = apportion(self.epoch_size, exact, self._ceilings)
        for index in active:
            if not counts[index]:
                self._warn_no_rows(index)
        plain = quotas(self.epoch_size, weights, [None] * len(weights))
        capped = [index for index in active if exact[index] < plain[index]]
        self.notes += [
            f"{self.names[i]}: its ceiling of {counts[i]:,} overrides its weight, which asks for "
            f"{round(plain[i]):,}" + ("." if where == "sources" else f" in {where}.")
            for i in capped
        ]
        if capped and all(counts[i] in (self._ceilings[i], self.sizes[i]) for i in active):
            free = [i for i in active if counts[i] != self._ceilings[i]]
            if len(free) <= 1 and not (free and self._config.epoch_size):
                self.warnings.append(
                    f"{where}: the weights of {listing(self.names[i] for i in active)} have no "
                    "effect, because fraction and max_samples settle every count. Set a smaller "
                    "epoch_size, or raise those ceilings."
                )
        return Stage(start, ints(counts))


def _ceiling(source: SourceConfig, size: int | None) -> int | None:
    limits = [] if source.max_samples is None else [source.max_samples]
    if source.fraction is not None:
        if size is None and source.fraction:
            raise SamplingError(
                f"sources.{source.name}.fraction: {float(source.fraction)} of a stream of unknown "
                "length is no number of rows. Set num_rows, or use max_samples."
            )
        limits.append(math.floor((size or 0) * source.fraction))
    return min(limits, default=None)


def _budget(source: SourceConfig, size: int | None) -> int | None:
    ceiling = _ceiling(source, size)
    if size is None or source.fraction is not None:
        return ceiling
    return size if ceiling is None else min(size, ceiling)
