"""Random access to a source's rows, and views that narrow it without copying."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol

import datasets
import numpy as np

from lightning_sampling.errors import SamplingError, cause, listing
from lightning_sampling.plan.integers import Ints, ints
from lightning_sampling.plan.subset import Subset
from lightning_sampling.sources.randomness import borrowed
from lightning_sampling.storage.fingerprint import fingerprint
from lightning_sampling.storage.rows import ArrowView, Rows, undecoded

IndexMap = Callable[[Ints], Ints]

_MOST_FILES = 10_000
"""Of a dataset's list of files, as many as are checked for changes at each start."""


class DatasetRows(Rows):
    """Anything with `__len__` and `__getitem__`."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._size = len(dataset)

    def __len__(self) -> int:
        return self._size

    def read(self, indices: Ints) -> list[Any]:
        read_many = getattr(self._dataset, "__getitems__", None)
        if not read_many:
            return [self._dataset[index] for index in indices.tolist()]
        rows = read_many(indices.tolist())
        if not isinstance(rows, list | tuple) or len(rows) != len(indices):
            raise TypeError("__getitems__ must return a list with one row for each index")
        return list(rows)

    @cached_property
    def identity(self) -> str:
        # An object may keep its rows elsewhere, so the files that it names and a few rows count.
        named = getattr(self._dataset, "__dict__", {}).values()
        listed = (own[:_MOST_FILES] if type(own) in (list, tuple) else [own] for own in named)
        paths = [path for own in listed for path in own if isinstance(path, str | os.PathLike)]
        stats = [os.stat(path) for path in paths if os.path.isfile(path)]
        before_reading = fingerprint(self._dataset, [(s.st_size, s.st_mtime_ns) for s in stats])
        probes = []
        for index in sorted({0, self._size // 2, self._size - 1}) if self._size else ():
            # A broken row is reported, with its number, if and when it is really used.
            with borrowed(0), suppress(Exception):
                probes += self.read(ints([index]))
        return fingerprint(before_reading, self._size, probes)


class HuggingFaceRows(DatasetRows):
    def __init__(self, dataset: datasets.Dataset) -> None:
        gives_tables = dataset.format["type"] in ("arrow", "pandas", "polars")
        super().__init__(dataset.with_format(None) if gives_tables else dataset)

    @cached_property
    def identity(self) -> str:
        return fingerprint(self._dataset)

    @cached_property
    def arrow(self) -> ArrowView | None:
        dataset = self._dataset
        shown = dataset.format["columns"] or []
        is_plain = dataset.format["type"] is None and set(shown) == set(dataset.column_names)
        if type(dataset) is not datasets.Dataset or not is_plain:
            return None
        table = dataset.data.table.select(undecoded(dataset.features))
        if dataset._indices is None:
            return ArrowView(table, dataset.column_names)
        indices = dataset._indices.column(0).to_numpy().view(np.int64)
        return ArrowView(table, dataset.column_names, indices)

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "arrow"}


class Samples(Protocol):
    """What the loader draws from: selected rows, or rows of packed tokens.

    `deal` picks one of the arrangements that packed rows have; 0 is the standing one.
    """

    def __len__(self) -> int: ...

    def locate(self, indices: Ints) -> Ints:
        """The addresses that `read` and `origins` take."""

    def read(self, addresses: Ints, deal: int = 0) -> list[Any]: ...

    def origins(self, addresses: Ints, deal: int = 0) -> list[list[int]]:
        """For each sample, the rows of the source as loaded that it holds."""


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

    def chunks(self, size: int) -> Iterator[Ints]:
        """All addresses, a few at a time."""
        for begin in range(0, self.size, size):
            yield self.locate(np.arange(begin, min(begin + size, self.size)))

    def origin_rows(self, addresses: Ints) -> Ints:
        return self.to_origin(addresses) if self.to_origin else addresses

    def origins(self, addresses: Ints, deal: int = 0) -> list[list[int]]:
        return self.origin_rows(addresses)[:, None].tolist()  # type: ignore[no-any-return]

    def read(self, addresses: Ints, deal: int = 0) -> list[Any]:
        try:
            return self.rows.read(addresses)
        except Exception as error:
            numbers = self.origin_rows(addresses).tolist()
            for index, number in enumerate(numbers):
                try:
                    self.rows.read(addresses[index : index + 1])
                except Exception as own:
                    raise row_error(self.where, number, "reading it", own) from own
            place = f"one of {listing(numbers)}"
            raise row_error(self.where, place, "reading them together", error) from error


def row_error(where: str, row: int | str, doing: str, error: Exception) -> SamplingError:
    if isinstance(error, SamplingError):
        return SamplingError(f"{where}, row {row}: {error}")
    return SamplingError(f"{where}, row {row}: {doing} failed with {cause(error)}")
