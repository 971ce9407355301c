"""Share samples out under ceilings, each of which holds for all of a source's partitions together.

>>> Ceilings(parents=["a", "b", "b"], limits=[None, 4, 4]).apportion(10, [Fraction(1), 3, 1])
[6, 3, 1]
"""

from collections.abc import Hashable, Iterable, Sequence
from fractions import Fraction
from typing import Any

from lightning_sampling.order.shares import apportion, exact_shares


class Ceilings:
    """The most samples that each source may give.

    Args:
        parents: Each source's parent. A source that is no partition is its own.
        limits: The limit of each source's parent, or None where it has none.
    """

    def __init__(self, parents: Sequence[Hashable], limits: Sequence[int | None]) -> None:
        self._parents, self.limits = parents, limits
        members: dict[Hashable, list[int]] = {}
        for index, parent in enumerate(parents):
            members.setdefault(parent, []).append(index)
        self._members = list(members.values())
        self._parent_limits = [limits[first] for first, *_ in self._members]

    def exact_shares(self, total: int, weights: Sequence[Fraction]) -> list[Fraction]:
        """Share `total` out by weight, unrounded."""
        sums = self._sum_by_parent(weights)
        shares = exact_shares(total, sums, self._parent_limits)
        return self._by_source(
            [share] if len(members) == 1 else [share * weights[at] / (of or 1) for at in members]
            for members, share, of in zip(self._members, shares, sums, strict=True)
        )

    def apportion(
        self, total: int, weights: Sequence[Fraction], owed: Sequence[Fraction] = ()
    ) -> list[int]:
        """Share `total` out in whole numbers. A parent gets what it would without partitions."""

        def divide(members: list[int], count: int) -> list[int]:
            if len(members) == 1:
                return [count]
            own = [Fraction(weights[at]) for at in members]
            return apportion(count, own, [None] * len(own), owed and [owed[at] for at in members])

        owed_to_parents = self._sum_by_parent(owed) if owed else ()
        counts = apportion(
            total, self._sum_by_parent(weights), self._parent_limits, owed_to_parents
        )
        return self._by_source(map(divide, self._members, counts))

    def limits_in_use(self, weights: Sequence[Fraction]) -> list[int | None]:
        """Return the limit of each parent that has a weight."""
        pairs = zip(self._parent_limits, self._sum_by_parent(weights), strict=True)
        return [limit for limit, weight in pairs if weight]

    def can_fill(self, total: int, weights: Sequence[Fraction]) -> bool:
        """Return whether the sources that have a weight may give `total` samples together."""
        limits = self.limits_in_use(weights)
        return sum(total if limit is None else limit for limit in limits) >= total

    def minus(self, counts: Sequence[int]) -> "Ceilings":
        """Return the room that is left once each source has given its count."""
        taken = zip(self._members, self._parent_limits, self._sum_by_parent(counts), strict=True)
        left = ([limit and max(limit - count, 0)] * len(members) for members, limit, count in taken)
        return Ceilings(self._parents, self._by_source(left))

    def in_batches(self, sizes: Sequence[int]) -> "Ceilings":
        """Return the limits as numbers of whole batches, given each source's batch size."""
        pairs = zip(self.limits, sizes, strict=True)
        return Ceilings(self._parents, [limit and limit // size for limit, size in pairs])

    def without_limits(self) -> "Ceilings":
        return Ceilings(self._parents, [None] * len(self.limits))

    def _sum_by_parent(self, values: Sequence[Any]) -> list[Any]:
        return [
            sum((values[at] for at in others), values[first]) for first, *others in self._members
        ]

    def _by_source(self, by_parent: Iterable[Sequence[Any]]) -> list[Any]:
        """Turn one list for each parent's members into one value for each source."""
        result: list[Any] = [None] * len(self.limits)
        for members, values in zip(self._members, by_parent, strict=True):
            for at, value in zip(members, values, strict=True):
                result[at] = value
        return result
