"""Users' datasets as rows."""

import os
from contextlib import suppress
from functools import cached_property
from typing import Any

from lightning_sampling.plan.integers import Ints, ints
from lightning_sampling.sources.randomness import borrowed
from lightning_sampling.storage.fingerprint import fingerprint
from lightning_sampling.storage.rows import Rows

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
