"""Read a map-style dataset or a Hugging Face `Dataset` as rows."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
from torch import Tensor
from torch.utils.data import Dataset

from lightning_sampling.cache.encoded import is_media_file
from lightning_sampling.cache.fingerprint import fingerprint, fingerprint_user_code
from lightning_sampling.cache.mapped import FileWatcher
from lightning_sampling.cache.rows import ArrowView, Rows, TensorView, plain_columns
from lightning_sampling.cache.versions import local_stamp
from lightning_sampling.order.integers import Ints, ints
from lightning_sampling.sources.randomness import fork_generators
from lightning_sampling.sources.stored_rows import stored_row_reader
from lightning_sampling.sources.tensors import GATHER_ERRORS, describe_columns, gather

if TYPE_CHECKING:
    import datasets

_PROBED_LABELS = 32
_MOST_FILES = 10_000
"""How many of the files that a dataset lists are checked for changes at each start."""


class DatasetRows(Rows):
    """The rows of any object with `__len__` and `__getitem__`."""

    def __init__(self, where: str, dataset: Any, is_custom: bool = False) -> None:
        self._dataset, self._where = dataset, where
        self._size = len(dataset)
        if columns := describe_columns(dataset):
            self.tensors = TensorView(dataset, columns)
        self.custom_dataset = dataset if is_custom else None
        self._files = watch_memmaps(where, [dataset, *getattr(dataset, "__dict__", {}).values()])

    def __len__(self) -> int:
        return self._size

    def check_files(self, indices: Ints | None) -> None:
        if self._files:
            self._files.check(indices)

    def read(self, indices: Ints) -> list[Any]:
        if self.tensors and len(indices):
            with suppress(*GATHER_ERRORS):
                return list(zip(*map(Tensor.unbind, gather(self._dataset, indices)), strict=True))
        read_many = getattr(self._dataset, "__getitems__", None)
        if not read_many:
            return [self._dataset[index] for index in indices.tolist()]
        rows = read_many(indices.tolist())
        if not isinstance(rows, list | tuple) or len(rows) != len(indices):
            raise TypeError("__getitems__ must return a list with one row for each index")
        return list(rows)

    def read_stored(self, indices: Ints) -> list[Any]:
        if self.custom_dataset is None:
            return self.read(indices)
        return list(map(stored_row_reader(self._dataset), indices.tolist()))

    @cached_property
    def stored_identity(self) -> str | None:
        """A key for a dataset that lists the files of its pictures or sounds."""
        if self.custom_dataset is None or not self._size:
            return None
        if not is_media_file(self.read_stored(ints([0]))[0]):
            return None
        rows = self.read_stored(np.arange(self._size))
        paths = [str(row["path"]) if is_media_file(row) else "" for row in rows]
        checked = filter(os.path.isfile, paths[:: len(paths) // _MOST_FILES + 1])
        return fingerprint("\0".join(paths), list(map(local_stamp, checked)))

    def column(self, column: str | int) -> pa.ChunkedArray | None:
        """Return the labels that a torchvision dataset lists, so that no picture is decoded."""
        labels, pairs = (getattr(self._dataset, name, ()) for name in ("targets", "samples"))
        if isinstance(pairs, list) and all(type(p) is tuple and len(p) == 2 for p in pairs):
            # `ImageFolder` serves `samples`. A user who corrects those may leave `targets` stale.
            labels = [label for _, label in pairs]
        has_labels = isinstance(labels, list | np.ndarray | Tensor) and len(labels) == self._size
        if str(column) != "1" or not has_labels:
            return None
        # The list is trusted only if some rows really have those labels.
        probed = np.linspace(0, self._size - 1, _PROBED_LABELS, dtype=np.int64)
        with fork_generators(0), suppress(Exception):
            labels = np.asarray(labels)
            if (
                labels.ndim == 1
                and [row[1] for row in self.read(probed)] == labels[probed].tolist()
            ):
                return pa.chunked_array([labels])
        return None

    @cached_property
    def identity(self) -> str:
        # An object may keep its rows elsewhere, so the files that it names and a few rows count.
        attributes = getattr(self._dataset, "__dict__", {}).values()
        paths = dict.fromkeys(
            p for value in attributes for p in islice(_find_paths(value), _MOST_FILES)
        )
        stats = [os.stat(path) for path in paths if os.path.isfile(path)]
        with fork_generators(0):
            examined = fingerprint_user_code(self._dataset)
        examined.warn_if_incomplete(self._where)
        probes = []
        probed = sorted({0, self._size // 2, self._size - 1}) if self._size else []
        for index in probed:
            # A broken row is reported, with its number, if and when it is really used.
            with fork_generators(0), suppress(Exception):
                probes += self.read(ints([index]))
        files = [(stat.st_size, stat.st_mtime_ns) for stat in stats]
        return fingerprint(examined.identity(), files, self._size, probes)


class HuggingFaceRows(DatasetRows):
    """The rows of a Hugging Face `Dataset`, with a view of its Arrow table where that is exact."""

    def __init__(self, where: str, dataset: datasets.Dataset) -> None:
        gives_tables = dataset.format["type"] in ("arrow", "pandas", "polars")
        is_custom = dataset.format["type"] == "custom"
        super().__init__(where, dataset.with_format(None) if gives_tables else dataset, is_custom)
        blocks = [
            (len(tables[0]), [table.path for table in tables if hasattr(table, "path")])
            for tables in _table_blocks(dataset)
        ]
        is_mapped = any(paths for _, paths in blocks)
        self._files = FileWatcher(where, blocks, is_mapped_for_good=True) if is_mapped else None

    def check_files(self, indices: Ints | None) -> None:
        if self._files and indices is not None and self._indices is not None:
            indices = self._indices[indices]
        super().check_files(indices)

    def read_stored(self, indices: Ints) -> list[Any]:
        return list(self._dataset.with_format("arrow")[indices.tolist()].to_pylist())

    @cached_property
    def stored_identity(self) -> str:
        return str(self._dataset._fingerprint)

    @property
    def rows_per_file(self) -> list[int]:
        return [len(tables[0]) for tables in _table_blocks(self._dataset)]

    @cached_property
    def identity(self) -> str:
        # The dataset's format may hold a function of the user's.
        with fork_generators(0):
            examined = fingerprint_user_code(self._dataset)
        examined.warn_if_incomplete(self._where)
        return examined.identity()

    @cached_property
    def arrow(self) -> ArrowView | None:
        import datasets

        dataset = self._dataset
        shown = dataset.format["columns"] or []
        is_plain = dataset.format["type"] is None and set(shown) == set(dataset.column_names)
        if type(dataset) is not datasets.Dataset or not is_plain:
            return None
        table = dataset.data.table.select(plain_columns(dataset.features))
        return ArrowView(table, dataset.column_names, self._indices, self._files)

    @cached_property
    def _indices(self) -> Ints | None:
        """Where each row lies in the table, if the dataset was shuffled or selected from."""
        indices = self._dataset._indices
        return None if indices is None else indices.column(0).to_numpy().view(np.int64)

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key not in ("arrow", "_indices")}


def fully_used_files(dataset: datasets.Dataset) -> list[str]:
    """Return a dataset's Arrow files, or none if it has only some of their rows."""
    tables = (table for tables in _table_blocks(dataset) for table in tables)
    steps = (step for table in tables for step, *_ in getattr(table, "replays", ()))
    is_subset = dataset._indices is not None or "slice" in steps
    return [] if is_subset else [file["filename"] for file in dataset.cache_files]


def watch_memmaps(where: str, values: Iterable[Any]) -> FileWatcher | None:
    """Return a check for changes to the files of any read-only memory maps among the values."""
    maps = [str(a.filename) for a in values if isinstance(a, np.memmap) and a.mode in ("r", "c")]
    return FileWatcher(where, [(0, maps)], is_mapped_for_good=True) if maps else None


def _find_paths(value: Any, depth: int = 5) -> Iterator[str | os.PathLike[str]]:
    """Yield whatever may name a file, also from `(path, label)` pairs and from wrapped datasets."""
    if isinstance(value, str | os.PathLike):
        yield value
    elif depth and type(value) in (list, tuple):
        # A long list of numbers need not be searched to its end.
        is_numeric = bool(value) and type(value[0]) in (int, float)
        for item in value[: 8 if is_numeric else _MOST_FILES]:
            yield from _find_paths(item, depth - 1)
    elif depth and isinstance(value, Dataset):
        for attribute in vars(value).values():
            yield from _find_paths(attribute, depth - 1)


def _table_blocks(dataset: datasets.Dataset) -> list[list[Any]]:
    """Return the tables that a dataset is concatenated from: a list for each range of rows."""
    return list(getattr(dataset.data, "blocks", [[dataset.data]]))
