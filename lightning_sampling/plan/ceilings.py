"""Share samples out under ceilings, each of which holds for all of a source's partitions together.

>>> Ceilings(wholes=["a", "b", "b"], limits=[None, 4, 4]).apportion(10, [Fraction(1), 3, 1])
[6, 3, 1]
"""

from collections.abc import Hashable, Iterable, Sequence
from fractions import Fraction
from typing import Any

from lightning_sampling.plan.shares import apportion, quotas


class Ceilings:
    """Both have an entry for each source. A partition has its whole's limit."""

    def __init__(self, wholes: Sequence[Hashable], limits: Sequence[int | None]) -> None:
        self._wholes, self.limits = wholes, limits
        members: dict[Hashable, list[int]] = {}
        for index, whole in enumerate(wholes):
            members.setdefault(whole, []).append(index)
        self._members = list(members.values())
        self._of_wholes = [limits[first] for first, *_ in self._members]

    def quotas(self, total: int, weights: Sequence[Fraction]) -> list[Fraction]:
        sums = self._sums(weights)
        shared = zip(self._members, quotas(total, sums, self._of_wholes), sums, strict=True)
        return self._spread(
            [quota] if len(members) == 1 else [quota * weights[at] / (of or 1) for at in members]
            for members, quota, of in shared
        )

    def apportion(
        self, total: int, weights: Sequence[Fraction], owed: Sequence[Fraction] = ()
    ) -> list[int]:
        """A whole's count is what it would be without partitions."""

        def among(members: list[int], count: int) -> list[int]:
            if len(members) == 1:
                return [count]
            own = [Fraction(weights[at]) for at in members]
            return apportion(count, own, [None] * len(own), owed and [owed[at] for at in members])

        counts = apportion(total, self._sums(weights), self._of_wholes, owed and self._sums(owed))
        return self._spread(map(among, self._members, counts))

    def drawn(self, weights: Sequence[Fraction]) -> list[int | None]:
        """The limit of each whole that has a weight."""
        return [most for most, w in zip(self._of_wholes, self._sums(weights), strict=True) if w]

    def can_fill(self, total: int, weights: Sequence[Fraction]) -> bool:
        return sum(total if most is None else most for most in self.drawn(weights)) >= total

    def less(self, counts: Sequence[int]) -> "Ceilings":
        taken = zip(self._members, self._of_wholes, self._sums(counts), strict=True)
        left = ([most and max(most - count, 0)] * len(members) for members, most, count in taken)
        return Ceilings(self._wholes, self._spread(left))

    def in_batches(self, sizes: Sequence[int]) -> "Ceilings":
        pairs = zip(self.limits, sizes, strict=True)
        return Ceilings(self._wholes, [most and most // size for most, size in pairs])

    def lifted(self) -> "Ceilings":
        return Ceilings(self._wholes, [None] * len(self.limits))

    def _sums(self, values: Sequence[Any]) -> list[Any]:
        return [
            sum((values[at] for at in others), values[first]) for first, *others in self._members
        ]

    def _spread(self, by_whole: Iterable[Sequence[Any]]) -> list[Any]:
        result: list[Any] = [None] * len(self.limits)
        for members, values in zip(self._members, by_whole, strict=True):
            for at, value in zip(members, values, strict=True):
                result[at] = value
        return result
