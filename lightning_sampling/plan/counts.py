"""From a config and the sizes of its sources to the terms of the order, with every check."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from itertools import pairwise
from typing import Any

from lightning_sampling.config.module import Config
from lightning_sampling.config.source import SourceConfig
from lightning_sampling.errors import SamplingError, listing, suggestion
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
    `partitions` has, for a source that has such, the share of each. They take its place in `sizes`,
    `names` and the stages, while budgets and ceilings stay those of the whole.
    """

    def __init__(
        self,
        config: Config,
        sizes: Mapping[str, int | None],
        worth: Callable[[str], Fraction] = lambda name: Fraction(1),
        partitions: Mapping[str, Mapping[str, Fraction]] = {},
    ) -> None:
        self._config, self._partitions, self._size_of = config, partitions, sizes
        self.names = sorted(sizes)
        self._whole_of = {name: whole for whole in partitions for name in partitions[whole]}
        self._wholes = list(dict.fromkeys(self._whole_of.get(name, name) for name in self.names))
        self._sources = [config.sources[name] for name in self._wholes]
        self._sizes = [
            sum(sizes[name] or 0 for name in partitions[n]) if n in partitions else sizes[n]
            for n in self._wholes
        ]
        self._ceilings = list(map(_ceiling, self._sources, self._sizes))
        self._budgets = list(map(_budget, self._sources, self._sizes))
        self.warnings: list[str] = []
        self.notes: list[str] = []

        self._by_stage = self._weights(worth)
        weights = [
            (
                where,
                [sum(map(given.__getitem__, self._shares(n)), Fraction()) for n in self._wholes],
            )
            for where, given in self._by_stage
        ]
        drawn = [any(by_stage) for by_stage in zip(*(stage for _, stage in weights), strict=True)]
        self._check_sizes(drawn)
        if config.quotas:
            self.epoch_size, self._ceilings = self._size_by_quota(), [None] * len(self._wholes)
        else:
            stages = [of_wholes for _, of_wholes in weights]
            self.epoch_size = config.epoch_size or self._default_epoch_size(drawn, stages)
        if not 0 < self.epoch_size <= MAX_SIZE:
            raise SamplingError(
                f"sources: an epoch of {listing(self._wholes)} has {self.epoch_size:,} samples; it "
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
            Stage(start, self._partitioned(self._counts(where, of_wholes), given))
            for (where, of_wholes), (_, given), start in zip(
                weights, self._by_stage, starts[-len(weights) :], strict=True
            )
        ]

    def by_partition(self, weights: Mapping[str, Fraction], where: str) -> dict[str, Fraction]:
        """A whole's weight is shared out, and then a partition that is named has its own."""
        result, own = (
            dict[str, Fraction](),
            {n: w for n, w in weights.items() if n not in self._config.sources},
        )
        for whole in weights.keys() - own.keys():
            result |= {name: weights[whole] * part for name, part in self._shares(whole).items()}
        for name in own.keys() - self._whole_of.keys():
            raise SamplingError(
                f"{where}: names {name}, no partition. {suggestion(name, self._whole_of)}"
            )
        return dict(sorted((result | own).items()))

    def terms(self, identities: Mapping[str, tuple[str, Any]]) -> Terms:
        """`identities` has the `identity` and `subsets` of the sources that can be trained on."""
        config, ceilings = self._config, dict(zip(self._wholes, self._ceilings, strict=True))
        sources = {}
        for name in (name for name in self.names if name in identities):
            source = config.sources[(whole := self._whole_of.get(name)) or name]
            size, ceiling = self._size_of[name], ceilings[source.name]
            sources[name] = SourceTerms(size, source.resample, ceiling, *identities[name], whole)
        first, *later = (weights for _, weights in self._by_stage)
        stages = [StageTerms(0, None, {name: first[name] for name in sources})]
        for stage, weights in zip(config.schedule[::-1], later[::-1], strict=False):
            given = self.by_partition(stage.weights, stage.where)
            named = {name: weights[name] for name in given if name in sources}
            stages.insert(1, StageTerms(stage.from_epoch, stage.from_sample, named))
        settings = config.seed, config.shuffle, config.order_kind
        return Terms(*settings, self.epoch_size, sources, tuple(stages))

    def _shares(self, whole: str) -> Mapping[str, Fraction]:
        return self._partitions.get(whole) or {whole: Fraction(1)}

    def _weights(self, worth: Callable[[str], Fraction]) -> list[tuple[str, dict[str, Fraction]]]:
        """Each stage's config path and weights, in samples. A source that is off has none."""
        config, stages, result = self._config, [], []
        weighted = {s.name: s.weight for s in self._sources if s.weight is not None}
        weighted |= {name: Fraction(rows) for name, rows in config.quotas.items()}
        current = self.by_partition(weighted, "sources")
        if not config.schedule or config.schedule[0].start(1):
            stages.append(("sources", current))
        for stage in config.schedule:
            current = current | self.by_partition(stage.weights, f"{stage.where}.weights")
            stages.append((stage.where, current))
        for where, given in stages:
            weights: dict[str, Fraction] = {}
            for index in range(len(self._wholes)):
                weights |= self._weights_in(index, where, given, worth)
            result.append((where, weights))
        return result

    def _weights_in(
        self,
        index: int,
        where: str,
        given: Mapping[str, Fraction],
        worth: Callable[[str], Fraction],
    ) -> dict[str, Fraction]:
        """Of one whole."""
        source, temperature = self._sources[index], self._config.temperature
        shares = self._shares(source.name)
        if source.is_off:
            return dict.fromkeys(shares, Fraction(0))
        if not given.keys().isdisjoint(shares):
            if source.weight and source.name in self._partitions:
                self._check_rows(index)
            for name in shares if source.name in self._partitions else ():
                if self._size_of[name] and name not in given:
                    raise SamplingError(
                        f"{where}.weights: leaves out {name}, with no weight to keep. Name "
                        f"{source.name} too, or give every source a weight."
                    )
                if given.get(name) and not self._size_of[name]:
                    raise SamplingError(
                        f"{where}.weights: names {name}, which has no training rows. Leave it out."
                    )
            weights = {name: given.get(name, Fraction(0)) for name in shares}
            return {name: weight and weight / worth(name) for name, weight in weights.items()}
        budget = self._known_budget(index)
        if not budget:
            self._check_rows(index)
            self._warn_no_rows(index)
        if not budget or (len(shares) == 1 and not temperature):
            return dict.fromkeys(shares, Fraction(budget))
        samples = {name: share and share / worth(name) for name, share in shares.items()}
        each = 1 / sum(samples.values(), Fraction())
        amount = tempered(math.ceil(budget * each), temperature) if temperature else budget * each
        return {name: amount * part for name, part in samples.items()}

    def _partitioned(self, counts: list[int], weights: Mapping[str, Fraction]) -> Ints:
        result: dict[str, int] = {}
        for whole, count in zip(self._wholes, counts, strict=True):
            names = sorted(self._shares(whole))
            parts = apportion(count, [weights[name] for name in names], [None] * len(names))
            result |= zip(names, parts, strict=True)
            if count and (idle := [name for name in names if weights[name] and not result[name]]):
                self.warnings.append(
                    f"sources.{whole}: the shares of {listing(idle, 6)} round down to no rows in "
                    "an epoch, so those are not trained on. Raise the source's count, or their "
                    "partition_weights."
                )
        return ints([result[name] for name in self.names])

    def _known_budget(self, index: int) -> int:
        budget = self._budgets[index]
        if budget is None:
            raise SamplingError(
                f"sources.{self._wholes[index]}: a stream of unknown length needs a number of "
                "samples per epoch. Set max_samples or num_rows, or a weight and epoch_size."
            )
        return budget

    def _check_sizes(self, drawn: list[bool]) -> None:
        for index in range(len(self._wholes)):
            if drawn[index]:
                self._check_rows(index)

    def _check_rows(self, index: int) -> None:
        if self._sizes[index] == 0:
            raise SamplingError(
                f"sources.{self._wholes[index]}: has no training rows. Check its data, filter, "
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

    def _size_by_quota(self) -> int:
        """That of whole batches of one rank, so that it holds on any number of ranks."""
        quotas, given = self._config.quotas, self._config.epoch_size
        trained = [index for index, name in enumerate(self._wholes) if name in quotas]
        # A stream of unknown length goes along for as many steps as the others have.
        known = [index for index in trained if self._budgets[index] is not None] or trained
        if given:
            batches = -(-given // sum(quotas.values()))
        else:
            batches = max(-(-self._known_budget(i) // quotas[self._wholes[i]]) for i in known)
        for index in trained:
            source, budget = self._sources[index], self._budgets[index] or 0
            is_subset = source.resample == "never" and budget < (self._sizes[index] or 0)
            if is_subset and batches * quotas[source.name] > budget:
                raise SamplingError(
                    f"{source.where}.resample: 'never' cannot keep to {budget:,} rows, since its "
                    f"quota draws {batches * quotas[source.name]:,} in an epoch. Use limit for a "
                    "fixed subset, which then goes round again."
                )
        return batches * sum(quotas.values())

    def _default_epoch_size(self, drawn: list[bool], stages: list[list[Fraction]]) -> int:
        budgets = [self._known_budget(i) if drawn[i] else 0 for i in range(len(drawn))]
        if not self._config.shares_epoch:
            return sum(budgets)
        total = sum(min(b, size or b) for b, size in zip(budgets, self._sizes, strict=True))
        # A stage that draws only on sources with ceilings may not be able to fill that much.
        fillable = [int(sum(quotas(total, weights, self._ceilings))) for weights in stages]
        if 0 < (least := min(fillable)) < total:
            self.notes.append(
                f"An epoch has {least:,} samples: one stage's ceilings allow no more."
            )
        return least or total

    def _counts(self, where: str, weights: list[Fraction]) -> list[int]:
        active = [index for index, weight in enumerate(weights) if weight]
        exact = quotas(self.epoch_size, weights, self._ceilings)
        if sum(exact) < self.epoch_size:
            allowed = listing(f"{self._wholes[i]}: {self._ceilings[i]:,}" for i in active)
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
            f"{self._wholes[i]}: its ceiling of {counts[i]:,} overrides its weight, which asks for "
            f"{round(plain[i]):,}" + ("." if where == "sources" else f" in {where}.")
            for i in capped
        ]
        if capped and all(counts[i] in (self._ceilings[i], self._sizes[i]) for i in active):
            free = [i for i in active if counts[i] != self._ceilings[i]]
            if len(free) <= 1 and not (free and self._config.epoch_size):
                self.warnings.append(
                    f"{where}: the weights of {listing(self._wholes[i] for i in active)} have no "
                    "effect, because fraction and max_samples settle every count. Set a smaller "
                    "epoch_size, or raise those ceilings."
                )
        return counts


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
