"""Users' datasets as rows."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
from torch import Tensor
from torch.utils.data import Dataset

from lightning_sampling.plan.integers import Ints, ints
from lightning_sampling.sources.randomness import borrowed
from lightning_sampling.storage.fingerprint import examine, fingerprint
from lightning_sampling.storage.mapped import MappedFiles
from lightning_sampling.storage.rows import Rows

_PROBED_LABELS = 32
_MOST_FILES = 10_000
"""Of a dataset's list of files, as many as are checked for changes at each start."""


class DatasetRows(Rows):
    """Anything with `__len__` and `__getitem__`."""

    def __init__(self, where: str, dataset: Any, is_custom: bool = False) -> None:
        self._dataset, self._where = dataset, where
        self._size = len(dataset)
        self.custom_dataset = dataset if is_custom else None
        self._files = mapped_files(where, [dataset, *getattr(dataset, "__dict__", {}).values()])

    def __len__(self) -> int:
        return self._size

    def check(self, indices: Ints | None) -> None:
        if self._files:
            self._files.check(indices)

    def read(self, indices: Ints) -> list[Any]:
        read_many = getattr(self._dataset, "__getitems__", None)
        if not read_many:
            return [self._dataset[index] for index in indices.tolist()]
        rows = read_many(indices.tolist())
        if not isinstance(rows, list | tuple) or len(rows) != len(indices):
            raise TypeError("__getitems__ must return a list with one row for each index")
        return list(rows)

    def column(self, column: str | int) -> pa.ChunkedArray | None:
        """torchvision's datasets list their labels, which saves decoding every picture."""
        labels, pairs = (getattr(self._dataset, name, ()) for name in ("targets", "samples"))
        if isinstance(pairs, list) and all(type(p) is tuple and len(p) == 2 for p in pairs):
            # What a folder of pictures serves. Whoever corrects those may leave `targets` stale.
            labels = [label for _, label in pairs]
        has_labels = isinstance(labels, list | np.ndarray | Tensor) and len(labels) == self._size
        if str(column) != "1" or not has_labels:
            return None
        some = np.linspace(0, self._size - 1, _PROBED_LABELS, dtype=np.int64)
        with borrowed(0), suppress(Exception):
            labels = np.asarray(labels)
            if labels.ndim == 1 and [row[1] for row in self.read(some)] == labels[some].tolist():
                return pa.chunked_array([labels])
        return None

    @cached_property
    def identity(self) -> str:
        # An object may keep its rows elsewhere, so the files that it names and a few rows count.
        named = getattr(self._dataset, "__dict__", {}).values()
        paths = dict.fromkeys(p for value in named for p in islice(_paths(value), _MOST_FILES))
        stats = [os.stat(path) for path in paths if os.path.isfile(path)]
        with borrowed(0):
            examined = examine(self._dataset)
        examined.warn_of_unseen(self._where)
        probes = []
        for index in sorted({0, self._size // 2, self._size - 1}) if self._size else ():
            # A broken row is reported, with its number, if and when it is really used.
            with borrowed(0), suppress(Exception):
                probes += self.read(ints([index]))
        files = [(stat.st_size, stat.st_mtime_ns) for stat in stats]
        return fingerprint(examined.identity(), files, self._size, probes)


def mapped_files(where: str, held: Iterable[Any]) -> MappedFiles | None:
    """Those of any read-only memory maps among these."""
    maps = [str(a.filename) for a in held if isinstance(a, np.memmap) and a.mode in ("r", "c")]
    return MappedFiles(where, [(0, maps)], is_mapped_for_good=True) if maps else None


def _paths(value: Any, depth: int = 5) -> Iterator[str | os.PathLike[str]]:
    """What may be a file's name, also in `(path, label)` pairs and in the datasets it wraps."""
    if isinstance(value, str | os.PathLike):
        yield value
    elif depth and type(value) in (list, tuple):
        # A long list of numbers need not be searched to its end.
        for held in value[: _MOST_FILES if value and type(value[0]) not in (int, float) else 8]:
            yield from _paths(held, depth - 1)
    elif depth and isinstance(value, Dataset):
        for held in vars(value).values():
            yield from _paths(held, depth - 1)
