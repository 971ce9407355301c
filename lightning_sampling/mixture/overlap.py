"""Notice the same rows on both sides: trained on in one split or source, evaluated in another."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")


class Holding(NamedTuple):
    """A file or a dataset that a split takes rows from."""

    place: Hashable
    """The same under all its names."""
    name: str
    begin: float = 0
    end: float = math.inf
    frame: Hashable = None
    """The whole split that those two count in. Where a file lies in it is not known."""

    def meets(self, other: "Holding") -> bool:
        if self.frame != other.frame:
            return self.begin < self.end and other.begin < other.end
        return max(self.begin, other.begin) < min(self.end, other.end)


class Holders(Generic[T]):
    def __init__(self) -> None:
        self._by_place: dict[Hashable, list[tuple[T, Holding]]] = defaultdict(list)

    def add(self, holder: T, holdings: Iterable[Holding]) -> None:
        for holding in holdings:
            self._by_place[holding.place].append((holder, holding))

    def sharing(self, holdings: Iterable[Holding]) -> Iterator[tuple[T, Holding]]:
        """Each holder that has rows of one of these, and that one."""
        for holding in holdings:
            for holder, held in self._by_place.get(holding.place, ()):
                if held.meets(holding):
                    yield holder, holding
