"""A DataFrame, an Arrow table, a mapping of columns or one series, as rows."""

import hashlib
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from lightning_sampling.config.datasets import is_a, is_column, is_series
from lightning_sampling.errors import SamplingError, listing
from lightning_sampling.plan.integers import Ints
from lightning_sampling.sources.datasets import mapped_files
from lightning_sampling.sources.randomness import borrowed
from lightning_sampling.sources.table_columns import of_array, of_series
from lightning_sampling.storage.arrow import ArrowReader
from lightning_sampling.storage.fingerprint import examine, fingerprint
from lightning_sampling.storage.rows import ArrowView, Rows

_IF_SPLITS = "If these are splits, name the one to train on in split."


class TableRows(Rows):
    """A row is a dict, or a series' one value."""

    def __init__(self, where: str, table: Any) -> None:
        self._where, self._is_series = where, is_series(table)
        table = dict(table) if isinstance(table, Mapping) else table
        self._files = mapped_files(where, table.values()) if isinstance(table, dict) else None
        columns = _columns(where, table)
        self._names, self._size = list(columns), len(next(iter(columns.values())))
        self._table = pa.table({n: c for n, c in columns.items() if isinstance(c, pa.ChunkedArray)})
        self._others = {n: c for n, c in columns.items() if not isinstance(c, pa.ChunkedArray)}

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key not in ("arrow", "_reader")}

    def __len__(self) -> int:
        return self._size

    def check(self, indices: Ints | None) -> None:
        if self._files:
            self._files.check(indices)

    def read(self, indices: Ints) -> list[Any]:
        if not len(indices):
            return []
        cells = {name: _cells(column, indices) for name, column in self._others.items()}
        if self._table.num_columns:
            taken = self._reader.table(indices) if self._reader else self._table.take(indices)
            cells |= taken.to_pydict()
        if self._is_series:
            return cells[self._names[0]]
        rows = zip(*map(cells.__getitem__, self._names), strict=True)
        return [dict(zip(self._names, row, strict=True)) for row in rows]

    @cached_property
    def _reader(self) -> ArrowReader | None:
        """`take` is quicker, but would join the chunks of a table for each batch."""
        is_chunked = any(column.num_chunks > 1 for column in self._table.columns)
        return ArrowReader([self._table]) if is_chunked else None

    @cached_property
    def identity(self) -> str:
        digest = hashlib.sha256()
        # Not a pickle, which holds all that a slice was cut from, and memory that nothing has set.
        sink = pa.PythonFile(SimpleNamespace(write=digest.update, closed=False), mode="w")
        with pa.ipc.new_stream(sink, self._table.schema) as writer:
            writer.write_table(self._table)
        with borrowed(0):
            examined = examine(self._others)
        examined.warn_of_unseen(self._where)
        return fingerprint(self._names, self._is_series, digest.hexdigest(), examined.identity())

    @cached_property
    def arrow(self) -> ArrowView | None:
        columns, dtypes = dict(zip(self._table.column_names, self._table.columns, strict=True)), {}
        for name, column in self._others.items():
            if (array := _viewable(column)) is not None:
                flat, dtypes[name] = pa.array(array.reshape(-1)), array.dtype.name
                is_flat = array.ndim == 1
                columns[name] = (
                    flat if is_flat else pa.FixedSizeListArray.from_arrays(flat, array.shape[1])
                )
        if self._is_series or not columns:
            return None
        table = pa.table({name: columns[name] for name in self._names if name in columns})
        return ArrowView(table, self._names, files=self._files, dtypes=dtypes)


def _columns(where: str, table: Any) -> dict[str, Any]:
    if is_series(table):
        return {"": of_array(table)}
    if isinstance(table, dict):
        _check_lengths(where, table)
        named = [(name, of_array(column)) for name, column in table.items()]
    elif is_a(table, "pandas.DataFrame"):
        named = [(name, of_series(column)) for name, column in table.items()]
    elif is_a(table, "polars.DataFrame"):
        named = [(column.name, of_series(column)) for column in table.get_columns()]
    else:
        named = list(zip(table.schema.names, map(of_series, table.columns), strict=True))
    names = [".".join(map(str, n)).rstrip(".") if type(n) is tuple else str(n) for n, _ in named]
    if not names:
        raise SamplingError(f"{where}: the table has no columns. Give it at least one.")
    if repeated := [repr(name) for name, count in Counter(names).items() if count > 1]:
        raise SamplingError(
            f"{where}: several columns are named {listing(repeated)}. Rename or drop all but one."
        )
    return {name: column for name, (_, column) in zip(names, named, strict=True)}


def _check_lengths(where: str, columns: dict[Any, Any]) -> None:
    for name, column in columns.items():
        if not is_column(column):
            raise SamplingError(
                f"{where}.{name}: a {type(column).__name__} is not a column. Give an array, a "
                f"tensor, a series or a list, as to_numpy() or toarray() does. {_IF_SPLITS}"
            )
    if len(set(map(len, columns.values()))) > 1:
        by_length = {len(column): name for name, column in reversed(columns.items())}
        lengths = listing(f"{name} has {length:,}" for length, name in sorted(by_length.items()))
        raise SamplingError(
            f"{where}: its columns differ in length ({lengths}). Give each one value for each "
            f"row. {_IF_SPLITS}"
        )


def _cells(column: Any, indices: Ints) -> list[Any]:
    """Those of an array are copies, so a function may edit them."""
    if isinstance(column, list):
        return [column[index] for index in indices.tolist()]
    return list(column[torch.tensor(indices) if isinstance(column, torch.Tensor) else indices])


def _viewable(column: Any) -> Any:
    """As an array whose values Arrow's reader gives exactly, if that takes no large copy."""
    if isinstance(column, torch.Tensor) and column.ndim == 1:
        # A view would dangle once the tensor moves to shared memory, for a spawned worker.
        with suppress(TypeError):
            column = column.numpy().copy()
    if not isinstance(column, np.ndarray) or column.dtype.kind not in "biuf" or not column.size:
        return None
    if column.ndim == 1:
        return column if column.itemsize <= 8 else None
    is_exact = column.dtype.kind in "iu" or column.dtype == np.float32
    return column if column.ndim == 2 and column.flags.c_contiguous and is_exact else None
