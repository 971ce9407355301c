"""Some of a source's rows, chosen without copying them.

A slice, a `limit`, a filter, a hold-out and a partition each add one map from indices to indices.
A row of a selection has three numbers:

- its index, from 0 to the selection's size;
- its address, at which `Selection.rows` stores it;
- its row number in the source as loaded, which users see in `origin.rows`. That is the address,
  unless `map` has written the rows anew.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from lightning_sampling.cache.entries import CachedArray, cached
from lightning_sampling.cache.failures import attempt_each
from lightning_sampling.cache.fingerprint import fingerprint
from lightning_sampling.cache.rows import Rows
from lightning_sampling.errors import SamplingError, describe_cause, join_names, safe_cause
from lightning_sampling.order.blocks import IndexMap, Runs
from lightning_sampling.order.integers import Ints, ints
from lightning_sampling.order.subset import Subset
from lightning_sampling.sources.faults import is_fault_of_row

_CHUNK_ROWS = 1 << 16


@dataclass(frozen=True)
class _Skipping:
    """An index map that passes over a few indices."""

    gaps: Ints
    """For each index that is left out, how many that are kept come before it."""

    def __call__(self, indices: Ints) -> Ints:
        return indices + self.gaps.searchsorted(indices, "right")


@dataclass(frozen=True)
class _Picked:
    """An index map that is looked up in memory."""

    indices: Ints

    def __call__(self, indices: Ints) -> Ints:
        return self.indices[indices]


@dataclass(frozen=True)
class _Listed:
    """An index map that is looked up in a saved list, from `begin` on."""

    addresses: CachedArray
    begin: int

    def __call__(self, indices: Ints) -> Ints:
        return self.addresses(indices + self.begin)


@dataclass(frozen=True)
class Selection:
    """Some rows of a source, in ascending order."""

    where: str
    rows: Rows
    size: int
    to_address: tuple[IndexMap, ...] = ()
    """The maps that lead, one after another, from an index to an address."""
    to_origin: IndexMap | None = None
    """The map from an address to a row number, if those differ."""

    @classmethod
    def whole(cls, where: str, rows: Rows) -> "Selection":
        """Return the selection of all rows."""
        return cls(where, rows, len(rows))

    def __len__(self) -> int:
        return self.size

    @property
    def identity(self) -> str:
        """A key that changes when the selected rows do."""
        return fingerprint(self.rows.identity, self.size, self.to_address)

    def narrow(self, chosen: IndexMap, size: int) -> "Selection":
        """Return the `size` rows whose indices a map gives."""
        return replace(self, size=size, to_address=(chosen, *self.to_address))

    def only(self, indices: Ints) -> "Selection":
        """Return the rows at some ascending indices."""
        return self if len(indices) == self.size else self.narrow(_Picked(indices), len(indices))

    def without(self, indices: Ints) -> "Selection":
        """Return all rows but those at some ascending indices."""
        if not len(indices):
            return self
        return self.narrow(_Skipping(indices - np.arange(len(indices))), self.size - len(indices))

    def within(self, spans: Sequence[tuple[int, int]] | None) -> "Selection":
        """Return the rows whose numbers lie in some ascending, disjoint ranges. None means all."""
        if spans is None:
            return self
        begins, ends = self.count_before(ints(spans)).T
        runs = Runs(begins, ends - begins).only(ends > begins)
        return self.narrow(runs, runs.total)

    def among(self, numbers: Ints) -> Ints:
        """Return those of these row numbers that are selected."""
        return self.numbers_at(self.indices_of(numbers))

    def indices_of(self, numbers: Ints) -> Ints:
        """Return the indices of those of these row numbers that are selected."""
        places = self.count_before(numbers)
        numbers, places = numbers[places < self.size], places[places < self.size]
        return places[self.numbers_at(places) == numbers] if len(numbers) else numbers

    def count_before(self, numbers: Ints) -> Ints:
        """Return how many selected rows lie below each row number, by bisection."""
        low, high = np.zeros_like(numbers), np.full_like(numbers, self.size)
        while (is_open := low < high).any():
            middle = (low[is_open] + high[is_open]) // 2
            is_below = self.numbers_at(middle) < numbers[is_open]
            low[is_open] = np.where(is_below, middle + 1, low[is_open])
            high[is_open] = np.where(is_below, high[is_open], middle)
        return low

    def numbers_at(self, indices: Ints) -> Ints:
        """Return the row numbers at some indices."""
        return self.origin_rows(self.locate(indices))

    def numbers(self) -> Ints:
        """Return all row numbers."""
        return ints(self.origin_rows(self.addresses()))

    def spread(self, size: int | None, key: int) -> tuple["Selection", "Selection"]:
        """Return what `split` does, but with rows from all over, even where that costs reads."""
        return self.split(size, key)

    def split(self, size: int | None, key: int) -> tuple["Selection", "Selection"]:
        """Return a random `size` of the rows, or all if there are no more, and the others."""
        if size is None or size >= self.size:
            return self, replace(self, size=0)
        if not size:
            return replace(self, size=0), self
        subset = Subset(self.size, size, key)
        return self.narrow(subset, size), self.narrow(subset.rest(), self.size - size)

    def locate(self, indices: Ints) -> Ints:
        """Return the addresses at some indices."""
        for step in self.to_address:
            indices = step(indices)
        return indices

    def addresses(self) -> Ints:
        """Return all addresses. They are located in chunks, which bounds the memory it takes."""
        addresses = np.arange(self.size)
        if not self.to_address:
            return addresses
        for begin in range(0, self.size, _CHUNK_ROWS):
            chunk = addresses[begin : begin + _CHUNK_ROWS]
            chunk[:] = self.locate(chunk)
        return addresses

    def grouped(self, key: str, numbers: Callable[[], Ints], count: int) -> list["Selection"]:
        """Divide the rows into `count` groups.

        `numbers` returns each row's group. The result is cached under `key`, which names it.
        """

        def build(folder: Path) -> None:
            given = numbers().astype(np.min_scalar_type(count))
            np.save(folder / "addresses.npy", self.addresses()[given.argsort(kind="stable")])
            np.save(folder / "sizes.npy", np.bincount(given, minlength=count))

        folder = cached(self.where, "groups", fingerprint(self.identity, key), build)
        saved, sizes = CachedArray(folder / "addresses.npy"), np.load(folder / "sizes.npy").tolist()
        return [
            replace(self, size=size, to_address=(_Listed(saved, begin),))
            for size, begin in zip(sizes, accumulate(sizes, initial=0), strict=False)
        ]

    def with_column(self, where: str, column: Any) -> "Selection":
        """Return the same rows, from which all other columns may be missing if that is cheaper.

        `where` is the option that names the column.
        """
        return self

    def chunks(self, size: int) -> Iterator[Ints]:
        """Yield all addresses, `size` at a time."""
        for begin in range(0, self.size, size):
            yield self.locate(np.arange(begin, min(begin + size, self.size)))

    def origin_rows(self, addresses: Ints) -> Ints:
        """Return the row numbers at some addresses."""
        return self.to_origin(addresses) if self.to_origin else addresses

    def read_tolerantly(self, addresses: Ints) -> list[Any]:
        """Return the rows at some addresses, with a `BadRow` for each that cannot be read."""
        return attempt_each(lambda some: self.read(addresses[some]), len(addresses))

    def read_stored(self, addresses: Ints) -> list[Any]:
        """Return what `Rows.read_stored` does, with a `BadRow` for each that cannot be read."""

        def read(some: slice) -> list[Any]:
            try:
                return self.rows.read_stored(addresses[some])
            except Exception as error:
                first = int(self.origin_rows(addresses[some])[0])
                raise row_error(self.where, first, "reading it", error) from safe_cause(error)

        self.rows.check_files(addresses)
        return attempt_each(read, len(addresses))

    def read(self, addresses: Ints, *, is_uniform: bool = False) -> list[Any]:
        """Return the rows at some addresses, or raise an error that names the row at fault."""
        self.rows.check_files(addresses)
        try:
            return self.rows.read_uniform(addresses) if is_uniform else self.rows.read(addresses)
        except Exception as error:
            for address in addresses.reshape(-1, 1):
                self._raise_if_unreadable(address)
            place = f"one of {join_names(self.origin_rows(addresses).tolist())}"
            named = row_error(self.where, place, "reading them together", error)
            raise named from safe_cause(error)

    def _raise_if_unreadable(self, address: Ints) -> None:
        try:
            self.rows.read(address)
        except Exception as error:
            number = int(self.origin_rows(address)[0])
            raise row_error(self.where, number, "reading it", error) from safe_cause(error)


def evenly_spaced(total: int, most: int) -> Ints:
    """Return up to `most` evenly spaced numbers below `total`.

    >>> evenly_spaced(10, 4).tolist()
    [0, 2, 5, 7]
    """
    count = min(total, most)
    step, rest = divmod(total, count or 1)
    return ints(np.arange(count) * step + np.arange(count) * rest // (count or 1))


def row_error(where: str, row: int | str, doing: str, error: Exception) -> SamplingError:
    """Return an error that names the source, the row, and what was being done to the row."""
    reason = (
        error
        if isinstance(error, SamplingError)
        else f"{doing} failed with {describe_cause(error)}"
    )
    named = SamplingError(f"{where}, row {row}: {reason}")
    named.is_fault_of_row = is_fault_of_row(error)
    return named
