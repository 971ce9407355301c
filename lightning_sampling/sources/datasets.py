"""Users' datasets as rows."""

import os
from contextlib import suppress
from functools import cached_property
from typing import Any

import datasets
import numpy as np

from lightning_sampling.plan.integers import Ints, ints
from lightning_sampling.sources.randomness import borrowed
from lightning_sampling.storage.fingerprint import fingerprint
from lightning_sampling.storage.rows import ArrowView, Rows, undecoded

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
        listed = (
            value[:_MOST_FILES] if type(value) in (list, tuple) else [value] for value in named
        )
        paths = [path for value in listed for path in value if isinstance(path, str | os.PathLike)]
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
