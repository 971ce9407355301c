"""Turn a config and the sizes of its sources into a mixture spec, and check that it can be met.

A source's budget is what it offers in an epoch: its rows, or its `fraction` or `max_samples` of
them. With no weights, each source gives its budget. With weights or a `temperature`, the epoch is
shared out among the sources, and `fraction` and `max_samples` are ceilings. A group counts as one
source among its siblings, and shares its count out among its members by the same rules.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from itertools import pairwise
from typing import Any

from lightning_sampling.config.groups import GroupConfig, Member
from lightning_sampling.config.module import Config
from lightning_sampling.config.source import SourceConfig
from lightning_sampling.errors import SamplingError, join_names, suggest
from lightning_sampling.order.ceilings import ROOT
from lightning_sampling.order.groups import Groups, Weights
from lightning_sampling.order.integers import MAX_SIZE, Ints, ints
from lightning_sampling.order.shares import apply_temperature, exact_shares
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
        self._config, self._partitions, self._worth = config, partitions, worth
        self.names = sorted(sizes)
        self._parent_of = {name: parent for parent in partitions for name in partitions[parent]}
        parents = {name: self._parent_of.get(name, name) for name in self.names}
        self._sources = {parent: config.sources[parent] for parent in parents.values()}
        self._members: dict[str, Member] = {**self._sources, **config.groups}
        self._sizes = {**sizes}
        self._sizes |= {n: sum(sizes[each] or 0 for each in of) for n, of in partitions.items()}
        self._ceilings = {n: _ceiling(each, self._sizes[n]) for n, each in self._sources.items()}
        self._budgets = {n: _budget(each, self._sizes[n]) for n, each in self._sources.items()}
        self.problems: list[str] = []
        self.notes: list[str] = []

        self._given = self._list_given_weights()
        for group in reversed([*config.groups.values()]):
            size, self._sizes[group.name] = self._measure_group(group)
            self._ceilings[group.name] = _ceiling(group, size)
            self._budgets[group.name] = _budget(group, size)
        self._groups = self._describe_groups(self.names)
        self._tree = self._groups.make_tree(parents, {} if config.quotas else self._ceilings)
        self._stage_weights = self._weigh_stages()
        spread = [self._spread(weights) for _, weights in self._stage_weights]
        drawn = {name for each in spread for name, total in self._tree.sums(each).items() if total}
        for name in filter(drawn.__contains__, self._sources):
            self._check_rows(name)
        if config.quotas:
            self.epoch_size, self._ceilings = self._quota_epoch_size(), dict.fromkeys(self._sources)
        else:
            self.epoch_size = config.epoch_size or self._default_epoch_size(drawn, spread)
        if not 0 < self.epoch_size <= MAX_SIZE:
            raise SamplingError(
                f"sources: an epoch of {join_names(self._sources)} has {self.epoch_size:,} "
                "samples; it needs between 1 and 2**55. Change a fraction, max_samples or weight."
            )
        # A first stage that starts at 0 has replaced the sources' own weights.
        starts = [0, *self._stage_starts()][-len(spread) :]
        self.stages = [
            Stage(start, self._count_stage(where, weights))
            for (where, weights), start in zip(self._stage_weights, starts, strict=True)
        ]

    def by_partition(self, weights: Mapping[str, Fraction], where: str) -> dict[str, Fraction]:
        """Share each parent's weight among its partitions. One that is named has its own weight."""
        shared, named = dict[str, Fraction](), dict[str, Fraction]()
        for name, weight in weights.items():
            if name in self._config.sources:
                shares = self._partition_shares(name)
                shared |= {partition: weight * share for partition, share in shares.items()}
            elif name in self._parent_of or name in self._config.groups:
                named[name] = weight
            else:
                raise SamplingError(
                    f"{where}: names {name}, no partition. {suggest(name, self._parent_of)}"
                )
        return dict(sorted((shared | named).items()))

    def make_spec(self, identities: Mapping[str, Mapping[str, Any]]) -> MixtureSpec:
        """Return the spec, given the fields of each trainable source that only its data tells."""
        config, sources = self._config, {}
        for name in filter(identities.__contains__, self.names):
            parent = self._parent_of.get(name)
            source = config.sources[parent or name]
            size, ceiling = self._sizes[name], self._ceilings[source.name]
            own = identities[name]
            sources[name] = SourceSpec(size, source.resample, ceiling, parent=parent, **own)
        groups = self._describe_groups(list(sources))
        names = dict.fromkeys([*sources, *groups.ceilings])
        first, *later = (weights for _, weights in self._stage_weights)
        stages = [StageSpec(0, None, {name: first[name] for name in names})]
        scheduled = config.schedule[len(config.schedule) - len(later) :]
        for stage, weights in zip(scheduled, later, strict=True):
            given = self.by_partition(stage.weights, stage.where)
            named = {name: weights[name] for name in given if name in names}
            stages.append(StageSpec(stage.from_epoch, stage.from_sample, named))
        settings = config.seed, config.shuffle, config.order_kind
        return MixtureSpec(*settings, self.epoch_size, sources, tuple(stages), groups)

    def _describe_groups(self, names: list[str]) -> Groups:
        """Return the groups that hold some of these sources and partitions."""
        sources = {name: self._sources[self._parent_of.get(name, name)] for name in names}
        above: dict[str, str] = {}
        for name, source in sources.items():
            above |= {member: group for group, member in pairwise([*source.groups, name])}
        ceilings = {group: self._ceilings[group] for group in sorted(set(above.values()))}
        sizes = {n: self._worth(n) for n in names if ceilings and not sources[n].is_off}
        return Groups(above, ceilings, {name: size for name, size in sizes.items() if size != 1})

    def _measure_group(self, group: GroupConfig) -> tuple[int | None, int | None]:
        """Return a group's samples as a default `epoch_size` counts them, and without repeats."""
        budgets, is_shared = {}, bool(group.temperature)
        for member in self._config.members(group):
            names = self._partition_shares(member.name)
            weights = [given.get(name) for _, given in self._given for name in names]
            is_shared |= any(weights)
            if not member.is_off and set(weights) != {0}:
                budgets[member.name] = self._budgets[member.name]
        known = {name: budget for name, budget in budgets.items() if budget is not None}
        if known != budgets:
            return None, None
        return self._add_budgets(known, is_shared), self._add_budgets(known, is_shared=True)

    def _add_budgets(self, budgets: Mapping[str, int], is_shared: bool) -> int:
        """Return the sum of some budgets. Under weights, none counts for more than its rows."""
        if not is_shared:
            return sum(budgets.values())
        return sum(min(budget, self._sizes[name] or budget) for name, budget in budgets.items())

    def _partition_shares(self, parent: str) -> Mapping[str, Fraction]:
        """Return the share of each partition. A source that has none is its own only one."""
        return self._partitions.get(parent) or {parent: Fraction(1)}

    def _spread(self, weights: Weights) -> list[Fraction]:
        """Return the weight of each of `names` among all of them."""
        spread = self._groups.spread(weights)
        return [spread[name] for name in self.names]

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

    def _list_given_weights(self) -> list[tuple[str, dict[str, Fraction]]]:
        """Return each stage's config path, and the weights that the config has given by then."""
        config, stages = self._config, []
        weighted = {n: each.weight for n, each in self._members.items() if each.weight is not None}
        weighted |= {name: Fraction(rows) for name, rows in config.quotas.items()}
        current = self.by_partition(weighted, "sources")
        if not config.schedule or config.schedule[0].start(1):
            stages.append(("sources", current))
        for stage in config.schedule:
            current = current | self.by_partition(stage.weights, f"{stage.where}.weights")
            stages.append((stage.where, current))
        return stages

    def _weigh_stages(self) -> list[tuple[str, dict[str, Fraction]]]:
        """Return each stage's config path, and all its weights as `Groups` has them."""
        stages: list[tuple[str, dict[str, Fraction]]] = []
        for where, given in self._given:
            weights = dict.fromkeys(self._config.groups, Fraction())
            for source in self._sources.values():
                weights |= self._weigh_source(source, where, given)
            for name, group in reversed([*self._config.groups.items()]):
                if name in given:
                    weights[name] = given[name]
                elif stages:
                    weights[name] = stages[-1][1][name]
                elif not group.is_off:
                    weights[name] = self._weigh_group(group, weights)
            stages.append((where, weights))
        return stages

    def _temperature_around(self, member: Member) -> Fraction | None:
        """Return the temperature under which a source or a group gets its share."""
        config = self._config
        return config.groups[member.groups[-1]].temperature if member.groups else config.temperature

    def _weigh_group(self, group: GroupConfig, weights: Weights) -> Fraction:
        """Return the weight that a group has from its budget, given those of its members."""
        budget = self._require_budget(group.name)
        counts = self._groups.exact_counts(budget, weights, self._tree, group.name)
        pairs = zip(self.names, counts, strict=True)
        amount = sum((count * self._worth(name) for name, count in pairs if count), Fraction())
        if not amount:
            raise SamplingError(
                f"{group.where}: has no weight, and its members give no sample at the start to "
                "stand for one. Give it a weight, which may be 0, or raise a member's share."
            )
        temperature = self._temperature_around(group)
        return apply_temperature(math.ceil(amount), temperature) if temperature else amount

    def _weigh_source(
        self, source: SourceConfig, where: str, given: Weights
    ) -> dict[str, Fraction]:
        """Return the weights of one parent's partitions in a stage, as shares of samples.

        They come from the weights that are `given`, or else from the source's budget.
        """
        temperature, worth = self._temperature_around(source), self._worth
        shares = self._partition_shares(source.name)
        if source.is_off:
            return dict.fromkeys(shares, Fraction(0))
        if not given.keys().isdisjoint(shares):
            if source.name in self._partitions:
                self._check_partition_weights(source, where, given)
            weights = {name: given.get(name, Fraction(0)) for name in shares}
            return {name: weight and weight / worth(name) for name, weight in weights.items()}
        budget = self._require_budget(source.name)
        if not budget:
            self._check_rows(source.name)
            self._note_no_rows(source.name)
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

    def _check_partition_weights(self, source: SourceConfig, where: str, given: Weights) -> None:
        """Check that a stage weighs each partition that has rows, and no other."""
        if source.weight:
            self._check_rows(source.name)
        for name in self._partition_shares(source.name):
            if self._sizes[name] and name not in given:
                raise SamplingError(
                    f"{where}.weights: leaves out {name}, with no weight to keep. Name "
                    f"{source.name} too, or give every source a weight."
                )
            if given.get(name) and not self._sizes[name]:
                raise SamplingError(
                    f"{where}.weights: names {name}, which has no training rows. Leave it out."
                )

    def _require_budget(self, name: str) -> int:
        """Return a parent's or a group's budget, or raise if a stream leaves it unknown."""
        budget, member = self._budgets[name], self._members[name]
        if budget is None and isinstance(member, GroupConfig):
            raise SamplingError(
                f"{member.where}: holds a stream of unknown length, and so needs a number of "
                "samples per epoch. Set its max_samples, or its weight and epoch_size."
            )
        if budget is None:
            raise SamplingError(
                f"{member.where}: a stream of unknown length needs a number of "
                "samples per epoch. Set max_samples or num_rows, or a weight and epoch_size."
            )
        return budget

    def _check_rows(self, name: str) -> None:
        if self._sizes[name] == 0:
            raise SamplingError(
                f"{self._members[name].where}: has no training rows. Check its data, filter, "
                "val_split and test_split, or turn it off with max_samples: 0."
            )

    def _note_no_rows(self, name: str) -> None:
        option = "fraction" if self._ceilings[name] == 0 else "weight"
        fix = "fraction" if option == "fraction" else "weight or epoch_size"
        self.problems.append(
            f"{self._members[name].where}: its share rounds down to no rows in an epoch, so it is "
            f"never trained on. Raise {fix}, or set {option}: 0 to turn it off."
        )

    def _quota_epoch_size(self) -> int:
        """Return the epoch size under quotas, in whole batches of one rank, for any world size."""
        quotas, given = self._config.quotas, self._config.epoch_size
        trained = [name for name in self._sources if name in quotas]
        # A stream of unknown length goes along for as many steps as the others have.
        known = [name for name in trained if self._budgets[name] is not None] or trained
        if given:
            batches = -(-given // sum(quotas.values()))
        else:
            batches = max(-(-self._require_budget(name) // quotas[name]) for name in known)
        for name in trained:
            source, budget = self._sources[name], self._budgets[name] or 0
            is_subset = source.resample == "never" and budget < (self._sizes[name] or 0)
            if is_subset and batches * quotas[name] > budget:
                raise SamplingError(
                    f"{source.where}.resample: 'never' cannot keep to {budget:,} rows, since its "
                    f"quota draws {batches * quotas[name]:,} in an epoch. Use limit for a "
                    "fixed subset, which then goes round again."
                )
        return batches * sum(quotas.values())

    def _default_epoch_size(self, drawn: set[str], stages: list[list[Fraction]]) -> int:
        """Return the sum of the drawn names' budgets, as far as every stage can fill it."""
        budgets = {n: self._require_budget(n) for n in self._tree.members[ROOT] if n in drawn}
        total = self._add_budgets(budgets, self._config.shares_epoch)
        if not self._config.shares_epoch:
            return total
        # A stage that draws only on sources with ceilings may not be able to fill that much.
        rooms = (self._tree.rooms(weights)[ROOT] for weights in stages)
        if 0 < (least := min([total, *(room for room in rooms if room is not None)])) < total:
            self.notes.append(
                f"An epoch has {least:,} samples: one stage's ceilings allow no more."
            )
        return least or total

    def _count_stage(self, where: str, weights: Weights) -> Ints:
        """Return each source's count in a whole epoch, and note what is odd about the counts."""
        tree, spread = self._tree, self._spread(weights)
        asked, rooms = tree.sums(spread), tree.rooms(spread)
        if not tree.can_fill(self.epoch_size, spread):
            allowed = join_names(f"{n}: {rooms[n]:,}" for n in tree.members[ROOT] if asked[n])
            raise SamplingError(
                f"epoch_size: {self.epoch_size:,} samples cannot be filled from {where}, where "
                f"the sources with a weight allow {rooms[ROOT]:,} ({allowed}). Lower "
                "epoch_size, or raise a weight, fraction or max_samples."
            )
        exact = self._groups.exact_counts(self.epoch_size, weights, tree)
        counts = tree.sums(tree.apportion(self.epoch_size, exact))
        for above, members in tree.members.items():
            if not counts[above]:
                continue
            active = {name: asked[name] for name in members if asked[name]}
            if above not in self._partitions:
                self._check_level(where, above, active, counts, rooms)
            elif idle := [name for name in active if not counts[name]]:
                self.problems.append(
                    f"{self._members[above].where}: the shares of {join_names(idle, 6)} round down "
                    "to no rows in an epoch, so those are never trained on. Raise the source's "
                    "count, or in partition_weights raise theirs or make them 0."
                )
        return ints([counts[name] for name in self.names])

    def _check_level(
        self,
        where: str,
        above: str,
        weights: Weights,
        counts: Mapping[str, int],
        rooms: Mapping[str, int | None],
    ) -> None:
        """Note where a ceiling decides the count of a member of one group, or of the module."""
        for name in weights:
            if not counts[name]:
                self._note_no_rows(name)
        total, asked = counts[above], list(weights.values())
        plain = dict(zip(weights, exact_shares(total, asked, [None] * len(asked)), strict=True))
        capped = [n for n in weights if (room := rooms[n]) is not None and room < plain[n]]
        self.notes += [
            f"{name}: its ceiling of {counts[name]:,} overrides its weight, which asks "
            f"for {round(plain[name]):,}" + ("." if where == "sources" else f" in {where}.")
            for name in capped
        ]
        is_skewed = any(plain[name] - counts[name] >= 1 for name in capped)
        if is_skewed and all(counts[n] in (rooms[n], self._sizes[n]) for n in weights):
            free = [name for name in weights if counts[name] != rooms[name]]
            # A count that the rest of the mixture asks of a group is no accident of its budgets.
            is_given = self._config.epoch_size or (above and total != self._sizes[above])
            if len(free) <= 1 and not (free and is_given):
                self.problems.append(
                    f"{where}: the weights of {join_names(weights)} have "
                    "no effect, because fraction and max_samples settle every count. Set a smaller "
                    "epoch_size, raise those ceilings, or remove the weights."
                )


def _ceiling(source: Member, size: int | None) -> int | None:
    """Return the most samples that `fraction` and `max_samples` allow in an epoch, if any."""
    limits = [] if source.max_samples is None else [source.max_samples]
    if source.fraction is not None:
        if size is None and source.fraction:
            raise SamplingError(
                f"{source.where}.fraction: {float(source.fraction)} of a stream of unknown "
                "length is no number of rows. Set num_rows, or use max_samples."
            )
        limits.append(math.floor((size or 0) * source.fraction))
    return min(limits, default=None)


def _budget(source: Member, size: int | None) -> int | None:
    """Return the samples that a source offers in an epoch. Only `fraction` can exceed its size."""
    ceiling = _ceiling(source, size)
    if size is None or source.fraction is not None:
        return ceiling
    return size if ceiling is None else min(size, ceiling)
