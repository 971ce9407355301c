"""Turn a config and the sizes of its sources into a mixture spec, and check that it can be met.

A source's budget is what it offers in an epoch: its rows, or its `fraction` or `max_samples` of
them. With no weights, each source gives its budget. With weights or a `temperature`, the epoch is
shared out among the sources, and `fraction` and `max_samples` are ceilings.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from itertools import compress, pairwise
from typing import Any

from lightning_sampling.config.module import Config
from lightning_sampling.config.source import SourceConfig
from lightning_sampling.errors import SamplingError, join_names, suggest
from lightning_sampling.order.integers import MAX_SIZE, Ints, ints
from lightning_sampling.order.shares import apply_temperature, apportion, exact_shares
from lightning_sampling.order.spec import MixtureSpec, SourceSpec, StageSpec


@dataclass(frozen=True)
class Stage:
    """A part of the run that has one set of weights."""

    start: int
    """The sample of the run at which it starts."""
    counts: Ints
    """Each source's count in a whole epoch under those weights."""


class Counts:
    """The epoch size and each stage's counts that a config gives.

    Partitions take their parent's place in `sizes`, `names` and the stages. Budgets and ceilings
    stay those of the parent. Here a source with no partitions counts as its own parent.

    Args:
        sizes: Each source's number of training samples, or None for a stream of unknown length.
        worth: Returns the size of a source's mean sample, in the unit of `weigh_by`.
        partitions: For each source that has partitions, the share of each.

    Attributes:
        problems: Messages about counts that contradict the config, with which no run may start.
        notes: Messages for the preview, which explain counts that differ from the weights.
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
        self._parent_of = {name: parent for parent in partitions for name in partitions[parent]}
        self._parents = list(dict.fromkeys(self._parent_of.get(name, name) for name in self.names))
        self._sources = [config.sources[name] for name in self._parents]
        self._sizes = [
            sum(sizes[name] or 0 for name in partitions[n]) if n in partitions else sizes[n]
            for n in self._parents
        ]
        self._ceilings = list(map(_ceiling, self._sources, self._sizes))
        self._budgets = list(map(_budget, self._sources, self._sizes))
        self.problems: list[str] = []
        self.notes: list[str] = []

        self._stage_weights = self._weigh_stages(worth)
        of_parents = [self._sum_by_parent(weights) for _, weights in self._stage_weights]
        is_drawn = [any(by_stage) for by_stage in zip(*of_parents, strict=True)]
        for index in compress(range(len(is_drawn)), is_drawn):
            self._check_rows(index)
        if config.quotas:
            self.epoch_size, self._ceilings = self._quota_epoch_size(), [None] * len(self._parents)
        else:
            self.epoch_size = config.epoch_size or self._default_epoch_size(is_drawn, of_parents)
        if not 0 < self.epoch_size <= MAX_SIZE:
            raise SamplingError(
                f"sources: an epoch of {join_names(self._parents)} has {self.epoch_size:,} "
                "samples; it needs between 1 and 2**55. Change a fraction, max_samples or weight."
            )
        # A first stage that starts at 0 has replaced the sources' own weights.
        starts = [0, *self._stage_starts()][-len(of_parents) :]
        self.stages = [
            Stage(start, self._divide_counts(self._count_stage(where, sums), weights))
            for (where, weights), sums, start in zip(
                self._stage_weights, of_parents, starts, strict=True
            )
        ]

    def by_partition(self, weights: Mapping[str, Fraction], where: str) -> dict[str, Fraction]:
        """Share each parent's weight among its partitions. One that is named has its own weight."""
        shared, named = dict[str, Fraction](), dict[str, Fraction]()
        for name, weight in weights.items():
            if name in self._config.sources:
                shares = self._partition_shares(name)
                shared |= {partition: weight * share for partition, share in shares.items()}
            elif name in self._parent_of:
                named[name] = weight
            else:
                raise SamplingError(
                    f"{where}: names {name}, no partition. {suggest(name, self._parent_of)}"
                )
        return dict(sorted((shared | named).items()))

    def make_spec(self, identities: Mapping[str, tuple[str, Any]]) -> MixtureSpec:
        """Return the mixture spec, given the `identity` and `subsets` of each trainable source."""
        config, ceilings = self._config, dict(zip(self._parents, self._ceilings, strict=True))
        sources = {}
        for name in filter(identities.__contains__, self.names):
            parent = self._parent_of.get(name)
            source = config.sources[parent or name]
            size, ceiling = self._size_of[name], ceilings[source.name]
            sources[name] = SourceSpec(size, source.resample, ceiling, *identities[name], parent)
        first, *later = (weights for _, weights in self._stage_weights)
        stages = [StageSpec(0, None, {name: first[name] for name in sources})]
        scheduled = config.schedule[len(config.schedule) - len(later) :]
        for stage, weights in zip(scheduled, later, strict=True):
            given = self.by_partition(stage.weights, stage.where)
            named = {name: weights[name] for name in given if name in sources}
            stages.append(StageSpec(stage.from_epoch, stage.from_sample, named))
        settings = config.seed, config.shuffle, config.order_kind
        return MixtureSpec(*settings, self.epoch_size, sources, tuple(stages))

    def _partition_shares(self, parent: str) -> Mapping[str, Fraction]:
        """Return the share of each partition. A source that has none is its own only one."""
        return self._partitions.get(parent) or {parent: Fraction(1)}

    def _sum_by_parent(self, weights: Mapping[str, Fraction]) -> list[Fraction]:
        return [
            sum((weights[name] for name in self._partition_shares(parent)), Fraction())
            for parent in self._parents
        ]

    def _stage_starts(self) -> list[int]:
        """Return the sample at which each stage of `schedule` starts, and check their order."""
        schedule = self._config.schedule
        starts = [stage.start(self.epoch_size) for stage in schedule]
        for stage, (earlier, later) in zip(schedule[1:], pairwise(starts), strict=True):
            if later <= earlier:
                raise SamplingError(
                    f"{stage.where}: starts at sample {later:,}, not after the stage before "
                    f"it ({earlier:,}). List the stages in the order in which they start."
                )
        return starts

    def _weigh_stages(
        self, worth: Callable[[str], Fraction]
    ) -> list[tuple[str, dict[str, Fraction]]]:
        """Return each stage's config path, and all its weights as shares of samples."""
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
            for index in range(len(self._parents)):
                weights |= self._weigh_source(index, where, given, worth)
            result.append((where, weights))
        return result

    def _weigh_source(
        self,
        index: int,
        where: str,
        given: Mapping[str, Fraction],
        worth: Callable[[str], Fraction],
    ) -> dict[str, Fraction]:
        """Return the weights of one parent's partitions in a stage, as shares of samples.

        They come from the weights that are `given`, or else from the source's budget.
        """
        source, temperature = self._sources[index], self._config.temperature
        shares = self._partition_shares(source.name)
        if source.is_off:
            return dict.fromkeys(shares, Fraction(0))
        if not given.keys().isdisjoint(shares):
            if source.name in self._partitions:
                self._check_partition_weights(index, where, given)
            weights = {name: given.get(name, Fraction(0)) for name in shares}
            return {name: weight and weight / worth(name) for name, weight in weights.items()}
        budget = self._require_budget(index)
        if not budget:
            self._check_rows(index)
            self._note_no_rows(index)
        if not budget or (len(shares) == 1 and not temperature):
            return dict.fromkeys(shares, Fraction(budget))
        samples = {name: share and share / worth(name) for name, share in shares.items()}
        each = 1 / sum(samples.values(), Fraction())
        amount = (
            apply_temperature(math.ceil(budget * each), temperature)
            if temperature
            else budget * each
        )
        return {name: amount * part for name, part in samples.items()}

    def _check_partition_weights(
        self, index: int, where: str, given: Mapping[str, Fraction]
    ) -> None:
        """Check that a stage weighs each partition that has rows, and no other."""
        source = self._sources[index]
        if source.weight:
            self._check_rows(index)
        for name in self._partition_shares(source.name):
            if self._size_of[name] and name not in given:
                raise SamplingError(
                    f"{where}.weights: leaves out {name}, with no weight to keep. Name "
                    f"{source.name} too, or give every source a weight."
                )
            if given.get(name) and not self._size_of[name]:
                raise SamplingError(
                    f"{where}.weights: names {name}, which has no training rows. Leave it out."
                )

    def _divide_counts(self, counts: list[int], weights: Mapping[str, Fraction]) -> Ints:
        """Divide each parent's count among its partitions."""
        result: dict[str, int] = {}
        for parent, count in zip(self._parents, counts, strict=True):
            names = sorted(self._partition_shares(parent))
            parts = apportion(count, [weights[name] for name in names], [None] * len(names))
            result |= zip(names, parts, strict=True)
            if count and (idle := [name for name in names if weights[name] and not result[name]]):
                self.problems.append(
                    f"sources.{parent}: the shares of {join_names(idle, 6)} round down to no rows "
                    "in an epoch, so those are never trained on. Raise the source's count, or in "
                    "partition_weights raise theirs or make them 0."
                )
        return ints([result[name] for name in self.names])

    def _require_budget(self, index: int) -> int:
        """Return a parent's budget, or raise if it is a stream that has none."""
        budget = self._budgets[index]
        if budget is None:
            raise SamplingError(
                f"sources.{self._parents[index]}: a stream of unknown length needs a number of "
                "samples per epoch. Set max_samples or num_rows, or a weight and epoch_size."
            )
        return budget

    def _check_rows(self, index: int) -> None:
        if self._sizes[index] == 0:
            raise SamplingError(
                f"sources.{self._parents[index]}: has no training rows. Check its data, filter, "
                "val_split and test_split, or turn it off with max_samples: 0."
            )

    def _note_no_rows(self, index: int) -> None:
        source = self._sources[index]
        option = "fraction" if self._ceilings[index] == 0 else "weight"
        fix = "fraction" if option == "fraction" else "weight or epoch_size"
        self.problems.append(
            f"sources.{source.name}: its share rounds down to no rows in an epoch, so it is never "
            f"trained on. Raise {fix}, or set {option}: 0 to turn it off."
        )

    def _quota_epoch_size(self) -> int:
        """Return the epoch size under quotas, in whole batches of one rank, for any world size."""
        quotas, given = self._config.quotas, self._config.epoch_size
        trained = [index for index, name in enumerate(self._parents) if name in quotas]
        # A stream of unknown length goes along for as many steps as the others have.
        known = [index for index in trained if self._budgets[index] is not None] or trained
        if given:
            batches = -(-given // sum(quotas.values()))
        else:
            batches = max(-(-self._require_budget(i) // quotas[self._parents[i]]) for i in known)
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

    def _default_epoch_size(self, is_drawn: list[bool], stages: list[list[Fraction]]) -> int:
        """Return the sum of the budgets. Under weights, none counts for more than its rows."""
        budgets = [self._require_budget(i) if drawn else 0 for i, drawn in enumerate(is_drawn)]
        if not self._config.shares_epoch:
            return sum(budgets)
        total = sum(min(b, size or b) for b, size in zip(budgets, self._sizes, strict=True))
        # A stage that draws only on sources with ceilings may not be able to fill that much.
        fillable = [int(sum(exact_shares(total, weights, self._ceilings))) for weights in stages]
        if 0 < (least := min(fillable)) < total:
            self.notes.append(
                f"An epoch has {least:,} samples: one stage's ceilings allow no more."
            )
        return least or total

    def _count_stage(self, where: str, weights: list[Fraction]) -> list[int]:
        """Return each parent's count in a whole epoch, and note where a ceiling decides it."""
        active = [index for index, weight in enumerate(weights) if weight]
        exact = exact_shares(self.epoch_size, weights, self._ceilings)
        if sum(exact) < self.epoch_size:
            allowed = join_names(f"{self._parents[i]}: {self._ceilings[i]:,}" for i in active)
            raise SamplingError(
                f"epoch_size: {self.epoch_size:,} samples cannot be filled from {where}, where "
                f"the sources with a weight allow {int(sum(exact)):,} ({allowed}). Lower "
                "epoch_size, or raise a weight, fraction or max_samples."
            )
        counts = apportion(self.epoch_size, exact, self._ceilings)
        for index in active:
            if not counts[index]:
                self._note_no_rows(index)
        plain = exact_shares(self.epoch_size, weights, [None] * len(weights))
        capped = [index for index in active if exact[index] < plain[index]]
        self.notes += [
            f"{self._parents[i]}: its ceiling of {counts[i]:,} overrides its weight, which asks "
            f"for {round(plain[i]):,}" + ("." if where == "sources" else f" in {where}.")
            for i in capped
        ]
        is_skewed = any(plain[index] - counts[index] >= 1 for index in capped)
        if is_skewed and all(counts[i] in (self._ceilings[i], self._sizes[i]) for i in active):
            free = [i for i in active if counts[i] != self._ceilings[i]]
            if len(free) <= 1 and not (free and self._config.epoch_size):
                self.problems.append(
                    f"{where}: the weights of {join_names(self._parents[i] for i in active)} have "
                    "no effect, because fraction and max_samples settle every count. Set a smaller "
                    "epoch_size, raise those ceilings, or remove the weights."
                )
        return counts


def _ceiling(source: SourceConfig, size: int | None) -> int | None:
    """Return the most samples that `fraction` and `max_samples` allow in an epoch, if any."""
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
    """Return the samples that a source offers in an epoch. Only `fraction` can exceed its size."""
    ceiling = _ceiling(source, size)
    if size is None or source.fraction is not None:
        return ceiling
    return size if ceiling is None else min(size, ceiling)
