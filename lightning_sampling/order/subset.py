"""A random subset and its complement, each in ascending order and neither stored.

>>> held_out = Subset(total=10, size=3, key=1)
>>> held_out(ints(range(3))).tolist(), held_out.rest()(ints(range(7))).tolist()
([1, 5, 9], [0, 2, 3, 4, 6, 7, 8])

The range is cut into as many strata as the smaller side has members, and each stratum gives one.
That spreads a hold-out over the whole source, and keeps the rest readable in its own order.
"""

from dataclasses import dataclass, replace

from lightning_sampling.order.integers import Ints, below, ints, muldiv


@dataclass(frozen=True)
class Subset:
    """A keyed choice of `size` numbers from [0, total)."""

    total: int
    size: int
    key: int
    is_rest: bool = False
    """Whether this is the complement. It tells the two apart when they are the same size."""

    def rest(self) -> "Subset":
        """Return the complement of this subset."""
        return replace(self, size=self.total - self.size, is_rest=not self.is_rest)

    def __call__(self, indices: Ints) -> Ints:
        """Return the members that have these indices in ascending order."""
        others = self.total - self.size
        if not others or not len(indices):
            return indices
        if self.size < others or (self.size == others and not self.is_rest):
            return self._picks(indices, self.size)
        quotient, remainder = muldiv(indices + 1, others, self.size)
        stratum = quotient - (remainder == 0)
        members = indices + stratum
        return ints(members + (members >= self._picks(stratum, others)))

    def _picks(self, strata: Ints, count: int) -> Ints:
        """Return the number that is picked from each of these strata, of `count` in all."""
        begin, remainder = muldiv(strata, self.total, count)
        return begin + below((remainder + self.total) // count, self.key, strata)
