"""Find the splits that share rows, so that no row is both trained on and evaluated unnoticed.

>>> trained = ExtentIndex[str]()
>>> trained.add("web", [Extent("/data/a.jsonl", "a.jsonl", begin=0, end=80)])
>>> [owner for owner, _ in trained.find_overlaps([Extent("/data/a.jsonl", "b", begin=79)])]
['web']
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")


class Extent(NamedTuple):
    """A file or a dataset that a split takes rows from, with the range of rows if it is a slice."""

    place: Hashable
    """Identifies the file or dataset, and is the same under all its names."""
    name: str
    """What a message calls it."""
    begin: float = 0
    end: float = math.inf
    sliced_split: Hashable = None
    """Identifies the split in which `begin` and `end` count."""

    def overlaps(self, other: "Extent") -> bool:
        """Return whether two extents of one place may share a row."""
        if self.sliced_split != other.sliced_split:
            # Where the file lies in each split is not known, so any two ranges may overlap.
            return self.begin < self.end and other.begin < other.end
        return max(self.begin, other.begin) < min(self.end, other.end)


class ExtentIndex(Generic[T]):
    """An index of extents by place, each with the owner that reads it."""

    def __init__(self) -> None:
        self._by_place: dict[Hashable, list[tuple[T, Extent]]] = defaultdict(list)

    def add(self, owner: T, extents: Iterable[Extent]) -> None:
        for extent in extents:
            self._by_place[extent.place].append((owner, extent))

    def find_overlaps(self, extents: Iterable[Extent]) -> Iterator[tuple[T, Extent]]:
        """Yield each owner whose rows overlap one of these extents, with that extent."""
        for extent in extents:
            for owner, known in self._by_place.get(extent.place, ()):
                if known.overlaps(extent):
                    yield owner, extent
