"""Work out the sources' shares from weights that count only among the members of one group.

>>> groups = Groups(above={"web/a": "web", "web/b": "web"}, ceilings={"web": None})
>>> weights = {"code": 4, "web": 6, "web/a": 1, "web/b": 2}
>>> shares = groups.spread({name: Fraction(weight) for name, weight in weights.items()})
>>> {name: int(share) for name, share in shares.items()}
{'code': 4, 'web/a': 2, 'web/b': 4}

An amount is a count in the unit of `weigh_by`, such as tokens. A source's weight has been divided
by its mean sample's size, and so is a share of samples. A group's weight stays a share of the
amount. Its mean sample changes with its members' weights and ceilings, so no one size would do.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from itertools import pairwise
from typing import NamedTuple

from lightning_sampling.order.ceilings import ROOT, Ceilings

Weights = Mapping[str, Fraction]


@dataclass(frozen=True)
class Groups:
    """The groups of a mixture. A checkpoint holds the fields by their names.

    Attributes:
        above: The group of each source, partition and group that is in one.
        ceilings: Each group's ceiling, in the order of the names. So a group precedes its members.
        sample_sizes: The size of each source's mean sample in the unit of `weigh_by`, if not 1.
    """

    above: Mapping[str, str] = field(default_factory=dict)
    ceilings: Mapping[str, int | None] = field(default_factory=dict)
    sample_sizes: Weights = field(default_factory=dict)

    def path_to(self, name: str) -> tuple[str, ...]:
        """Return the groups that a name is in, from the outermost one on."""
        group = self.above.get(name)
        return (*self.path_to(group), group) if group else ()

    def make_tree(self, parents: Mapping[str, str], limits: Mapping[str, int | None]) -> Ceilings:
        """Return the tree of these groups and some sources.

        Args:
            parents: For each source, the one that it is a partition of, or else itself.
            limits: The ceiling of each such parent.
        """
        paths = (
            [*self.path_to(name), *dict.fromkeys([parent, name])]
            for name, parent in parents.items()
        )
        return Ceilings(paths, {**limits, **self.ceilings})

    def levels(self, names: Iterable[str]) -> dict[str, list[str]]:
        """Return some names by the group that they are in. Those in no group are under `ROOT`."""
        levels = defaultdict[str, list[str]](list)
        for name in names:
            levels[self.above.get(name, ROOT)].append(name)
        return dict(levels)

    def spread(self, weights: Weights) -> dict[str, Fraction]:
        """Return the sources' weights on the scale of those in no group, ignoring all ceilings."""
        totals, scales = self._sum_members(weights), {ROOT: Fraction(1)}
        for group in self.ceilings:
            outer = scales[self.above.get(group, ROOT)]
            scales[group] = totals[group] and outer * weights[group] / totals[group]
        return {
            name: weight * scales[self.above[name]] if name in self.above else weight
            for name, weight in weights.items()
            if name not in self.ceilings
        }

    def nest(self, amounts: Weights, before: Weights) -> dict[str, Fraction]:
        """Undo `spread`: return weights for groups and members from the sources' shares of amount.

        The weights in each group add up to what they do in `before`, the weights so far. A later
        stage that names one member thus finds its siblings on the scale that the config has. A
        group with no amount is left out, and so is all that it holds.
        """
        sums, totals = defaultdict(Fraction, amounts), self._sum_members(before)
        for name, amount in amounts.items():
            for group in self.path_to(name):
                sums[group] += amount
        scales = {ROOT: Fraction(1)} | {n: totals[n] / sums[n] for n in totals if sums.get(n)}
        return {
            name: amount * scales[self.above.get(name, ROOT)]
            for name, amount in sums.items()
            if self.above.get(name, ROOT) in scales and (amount or name not in self.ceilings)
        }

    def exact_counts(
        self, total: int, weights: Weights, tree: Ceilings, top: str = ROOT
    ) -> list[Fraction]:
        """Share `total` samples out under one name of a tree, unrounded, in the tree's order."""
        if not self.ceilings:
            return tree.exact_shares(total, [weights[name] for name in tree.names])
        # A ceiling changes the mean sample of every group above it, and so the samples that their
        # weights are worth. Each name therefore gets a curve of what it gives at each rate.
        in_unit = {name: weight * self._size(name) for name, weight in weights.items()}
        curves: dict[str, list[_Corner]] = {}
        for name in (*tree.names, *reversed(tree.members)):
            limit = tree.limits.get(name)
            most = Fraction(total if limit is None else min(limit, total))
            if members := tree.members.get(name):
                in_unit.setdefault(name, sum((in_unit[each] for each in members), Fraction()))
                curves[name] = _add_curves([(in_unit[n], curves[n]) for n in members], most)
            else:
                amount = most * self._size(name)
                curves[name] = [_ZERO, _Corner(amount, amount, most)] if most else [_ZERO]
        amounts = defaultdict(Fraction, {top: curves[top][-1].amount})
        for above, members in tree.members.items():
            if rate := _rate_at(curves[above], amounts[above]):
                amounts |= {n: min(rate * in_unit[n], curves[n][-1].amount) for n in members}
        return [amounts[name] / self._size(name) for name in tree.names]

    def _size(self, name: str) -> Fraction | int:
        return self.sample_sizes.get(name, 1)

    def _sum_members(self, weights: Weights) -> dict[str, Fraction]:
        """Return the sum of the members' weights in each group, as shares of the amount.

        An inner group whose own members have no weight adds nothing.
        """
        totals = dict.fromkeys(self.ceilings, Fraction())
        for name in sorted(self.above, reverse=True):
            if totals.get(name, True):
                totals[self.above[name]] += weights[name] * self._size(name)
        return totals


class _Corner(NamedTuple):
    """A corner of a group's or a source's curve.

    Raise the rate at which a group's members are drawn from 0. Its amount and its samples grow in
    straight lines, which bend where a member reaches a ceiling and end where the group is full. A
    curve is the list of those corners. For a source, the rate is its own amount.
    """

    rate: Fraction
    """The amount that a member gets for each unit of its weight, unless it has run out."""
    amount: Fraction
    """What the name gives at that rate, in the unit of `weigh_by`."""
    samples: Fraction


_ZERO = _Corner(Fraction(), Fraction(), Fraction())


def _add_curves(members: list[tuple[Fraction, list[_Corner]]], most: Fraction) -> list[_Corner]:
    """Return a group's curve up to `most` samples, given each member's weight and curve."""
    bends = defaultdict[Fraction, list[Fraction]](lambda: [Fraction(), Fraction()])
    for weight, curve in members:
        for start, end in pairwise(curve) if weight and most else ():
            slope = weight * (end.samples - start.samples) / (end.amount - start.amount)
            for corner, sign in ((start, 1), (end, -1)):
                bend = bends[corner.amount / weight]
                bend[:] = bend[0] + sign * weight, bend[1] + sign * slope
    corners, amounts, samples = [_ZERO], Fraction(), Fraction()
    for rate, next_rate in pairwise(sorted(bends)):
        last, amounts, samples = corners[-1], amounts + bends[rate][0], samples + bends[rate][1]
        step = min(next_rate - rate, (most - last.samples) / samples)
        corners.append(
            _Corner(rate + step, last.amount + step * amounts, last.samples + step * samples)
        )
        if corners[-1].samples == most:
            break
    return corners


def _rate_at(curve: list[_Corner], amount: Fraction) -> Fraction:
    """Return the rate at which a name gives an amount."""
    if not amount:
        return amount
    index = bisect_left(curve, amount, key=lambda corner: corner.amount)
    start, end = curve[index - 1 : index + 1]
    part = (amount - start.amount) / (end.amount - start.amount)
    return start.rate + part * (end.rate - start.rate)
