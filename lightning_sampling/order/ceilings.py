"""Share samples out down a tree of groups, sources and partitions, each under its ceiling.

>>> tree = Ceilings(paths=[["a"], ["b", "b/x"], ["b", "b/y"]], limits={"b": 4})
>>> tree.apportion(10, [Fraction(1), Fraction(3), Fraction(1)])
[6, 3, 1]
"""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from fractions import Fraction
from itertools import pairwise
from typing import Any

from lightning_sampling.order.shares import apportion, exact_shares

ROOT = ""
"""The name of the whole mixture, which no source or group can have."""


class Ceilings:
    """The most samples that each group and source may give.

    The methods take and return one value for each path, in the order of the paths.

    Args:
        paths: For each source that is drawn on, the names that lead to it: its groups, its parent
            if it is a partition, and its own.
        limits: The ceiling of each name that has one.

    Attributes:
        members: The names directly under each name that has any, from the root downwards.
    """

    def __init__(self, paths: Iterable[Sequence[str]], limits: Mapping[str, int | None]) -> None:
        self.names, self.limits = list[str](), limits
        found: dict[str, dict[str, None]] = {ROOT: {}}
        for path in paths:
            self.names.append(path[-1])
            for above, name in pairwise((ROOT, *path)):
                found.setdefault(above, {})[name] = None
        self.members = {above: list(names) for above, names in found.items()}

    def exact_shares(self, total: int, weights: Sequence[Fraction]) -> list[Fraction]:
        """Share `total` out by weight, unrounded."""
        return self._divide(total, weights, lambda _, *of_level: exact_shares(*of_level))

    def apportion(
        self, total: int, weights: Sequence[Fraction], owed: Sequence[Fraction] = ()
    ) -> list[int]:
        """Share `total` out in whole numbers, rounding at each level from the root down.

        `owed` is what each source has had too little of, which decides how its count is rounded.
        """
        debts = self.sums(owed) if owed else {}

        def divide(members: list[str], *of_level: Any) -> list[int]:
            count, own_weights, rooms = of_level
            return apportion(count, own_weights, rooms, [debts[n] for n in members if debts])

        return self._divide(total, weights, divide)

    def rooms(self, weights: Sequence[Fraction]) -> dict[str, int | None]:
        """Return the most that each name can give from its sources that have a weight."""
        rooms = {
            name: self.limits.get(name) if weight else 0
            for name, weight in zip(self.names, weights, strict=True)
        }
        for above, members in reversed(self.members.items()):
            inner = [rooms[name] for name in members]
            together = None if None in inner else sum(filter(None, inner))
            bounds = (each for each in (together, self.limits.get(above)) if each is not None)
            rooms[above] = min(bounds, default=None)
        return rooms

    def can_fill(self, total: int, weights: Sequence[Fraction]) -> bool:
        """Return whether the sources that have a weight may give `total` samples together."""
        room = self.rooms(weights)[ROOT]
        return room is None or room >= total

    def minus(self, counts: Sequence[int]) -> "Ceilings":
        """Return the room that is left once each source has given its count."""
        taken = self.sums(counts)
        return self._with_limits(lambda name, limit: max(limit - taken[name], 0))

    def in_batches(self, sizes: Sequence[int]) -> "Ceilings":
        """Return the limits as numbers of whole batches, given each source's batch size."""
        largest = self.sums(sizes, max)
        return self._with_limits(lambda name, limit: limit // largest[name])

    def without_limits(self) -> "Ceilings":
        return self._with_limits(lambda name, limit: None)

    def sums(self, values: Sequence[Any], combine: Callable[..., Any] = sum) -> dict[str, Any]:
        """Return each source's value, and for any other name its members' values combined."""
        sums = dict(zip(self.names, values, strict=True))
        for above, members in reversed(self.members.items()):
            sums[above] = combine(sums[name] for name in members)
        return sums

    def _divide(
        self, total: int, weights: Sequence[Fraction], divide: Callable[..., Sequence[Any]]
    ) -> list[Any]:
        """Share `total` out from the root down. `divide` does so among the members of one name."""
        sums, rooms, shares = self.sums(weights), self.rooms(weights), {ROOT: total}
        for above, members in self.members.items():
            of_level = shares[above], [sums[n] for n in members], [rooms[n] for n in members]
            shares |= zip(members, divide(members, *of_level), strict=True)
        return [shares[name] for name in self.names]

    def _with_limits(self, change: Callable[[str, int], int | None]) -> "Ceilings":
        other = copy.copy(self)
        limits = self.limits.items()
        other.limits = {name: change(name, limit) for name, limit in limits if limit is not None}
        return other
