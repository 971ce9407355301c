"""Some of a source's rows, chosen without copying them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from lightning_sampling.errors import SamplingError, cause, harmless, listing
from lightning_sampling.plan.integers import Ints, ints
from lightning_sampling.plan.subset import Subset
from lightning_sampling.sources.faults import is_fault_of_row
from lightning_sampling.storage.cache import SavedInts, cached
from lightning_sampling.storage.failures import attempt_each
from lightning_sampling.storage.fingerprint import fingerprint
from lightning_sampling.storage.rows import Rows

_CHUNK_ROWS = 1 << 16

IndexMap = Callable[[Ints], Ints]


@dataclass(frozen=True)
class _Skipping:
    gaps: Ints
    """For each index that is left out, how many that are kept come before it."""

    def __call__(self, indices: Ints) -> Ints:
        return indices + self.gaps.searchsorted(indices, "right")


@dataclass(frozen=True)
class _Listed:
    addresses: SavedInts
    begin: int

    def __call__(self, indices: Ints) -> Ints:
        return self.addresses(indices + self.begin)


@dataclass(frozen=True)
class _Runs:
    ends: Ints
    """For each run of indices that are kept, how many are kept up to its end."""
    shifts: Ints

    def __call__(self, indices: Ints) -> Ints:
        return indices + self.shifts[self.ends[:-1].searchsorted(indices, "right")]


@dataclass(frozen=True)
class Selection:
    """Some rows of a source, in ascending order."""

    where: str
    rows: Rows
    size: int
    to_address: tuple[IndexMap, ...] = ()
    to_origin: IndexMap | None = None

    @classmethod
    def whole(cls, where: str, rows: Rows) -> "Selection":
        return cls(where, rows, len(rows))

    def __len__(self) -> int:
        return self.size

    @property
    def identity(self) -> str:
        return fingerprint(self.rows.identity, self.size, self.to_address)

    def narrow(self, chosen: IndexMap, size: int) -> "Selection":
        return replace(self, size=size, to_address=(chosen, *self.to_address))

    def without(self, indices: Ints) -> "Selection":
        """These ascend."""
        if not len(indices):
            return self
        return self.narrow(_Skipping(indices - np.arange(len(indices))), self.size - len(indices))

    def within(self, spans: Sequence[tuple[int, int]] | None) -> "Selection":
        """The rows whose numbers lie in these, which ascend and are apart. None means all."""
        if spans is None:
            return self
        begins, ends = self.count_before(ints(spans)).T
        kept = np.cumsum(ends - begins)
        return self.narrow(_Runs(kept, ends - kept), int(kept[-1]))

    def count_among(self, numbers: Ints) -> int:
        """How many of these row numbers it has."""
        return len(self.among(numbers))

    def among(self, numbers: Ints) -> Ints:
        """Those of these row numbers that it has."""
        places = self.count_before(numbers)
        numbers, places = numbers[places < self.size], places[places < self.size]
        return numbers[self.numbers_at(places) == numbers] if len(numbers) else numbers

    def count_before(self, numbers: Ints) -> Ints:
        """Its rows below each row number. It bisects for all at once, and lists no rows."""
        low, high = np.zeros_like(numbers), np.full_like(numbers, self.size)
        while (is_open := low < high).any():
            middle = (low[is_open] + high[is_open]) // 2
            is_below = self.numbers_at(middle) < numbers[is_open]
            low[is_open] = np.where(is_below, middle + 1, low[is_open])
            high[is_open] = np.where(is_below, high[is_open], middle)
        return low

    def numbers_at(self, indices: Ints) -> Ints:
        return self.origin_rows(self.locate(indices))

    def split(self, size: int | None, key: int) -> tuple["Selection", "Selection"]:
        """A random `size` of the rows, or all if there are no more, and the others."""
        if size is None or size >= self.size:
            return self, replace(self, size=0)
        if not size:
            return replace(self, size=0), self
        subset = Subset(self.size, size, key)
        return self.narrow(subset, size), self.narrow(subset.rest(), self.size - size)

    def locate(self, indices: Ints) -> Ints:
        for step in self.to_address:
            indices = step(indices)
        return indices

    def addresses(self) -> Ints:
        addresses = np.arange(self.size)
        for begin in range(0, self.size if self.to_address else 0, _CHUNK_ROWS):
            chunk = addresses[begin : begin + _CHUNK_ROWS]
            chunk[:] = self.locate(chunk)
        return addresses

    def grouped(self, key: str, numbers: Callable[[], Ints], count: int) -> list["Selection"]:
        """The rows that `numbers` gives 0, 1 and so on. `key` names that function's result."""

        def build(folder: Path) -> None:
            given = numbers().astype(np.min_scalar_type(count))
            np.save(folder / "addresses.npy", self.addresses()[given.argsort(kind="stable")])
            np.save(folder / "sizes.npy", np.bincount(given, minlength=count))

        folder = cached(self.where, "groups", fingerprint(self.identity, key), build)
        saved, sizes = SavedInts(folder / "addresses.npy"), np.load(folder / "sizes.npy").tolist()
        return [
            replace(self, size=size, to_address=(_Listed(saved, begin),))
            for size, begin in zip(sizes, accumulate(sizes, initial=0), strict=False)
        ]

    def chunks(self, size: int) -> Iterator[Ints]:
        """All addresses, a few at a time."""
        for begin in range(0, self.size, size):
            yield self.locate(np.arange(begin, min(begin + size, self.size)))

    def origin_rows(self, addresses: Ints) -> Ints:
        return self.to_origin(addresses) if self.to_origin else addresses

    def read_tolerantly(self, addresses: Ints) -> list[Any]:
        """With a `BadRow` for each that fails."""
        return attempt_each(lambda some: self.read(addresses[some]), len(addresses))

    def read(self, addresses: Ints, *, is_uniform: bool = False) -> list[Any]:
        self.rows.check(addresses)
        try:
            return self.rows.read_uniform(addresses) if is_uniform else self.rows.read(addresses)
        except Exception as error:
            numbers = self.origin_rows(addresses).tolist()
            for index, number in enumerate(numbers):
                try:
                    self.rows.read(addresses[index : index + 1])
                except Exception as reason:
                    raise row_error(self.where, number, "reading it", reason) from harmless(reason)
            place = f"one of {listing(numbers)}"
            raise row_error(self.where, place, "reading them together", error) from harmless(error)


def row_error(where: str, row: int | str, doing: str, error: Exception) -> SamplingError:
    reason = error if isinstance(error, SamplingError) else f"{doing} failed with {cause(error)}"
    named = SamplingError(f"{where}, row {row}: {reason}")
    named.is_fault_of_row = is_fault_of_row(error)
    return named
