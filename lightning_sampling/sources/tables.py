"""Read a DataFrame, an Arrow table, a mapping of columns or a single series as rows.

>>> TableRows("sources.pets", {"age": [3, 5], "name": ["Ada", None]}).read(np.array([1]))
[{'age': 5, 'name': None}]

Each column is converted once, to one of three forms. Plain values become an Arrow array. Arrays and
tensors stay as they are, to keep their dtype. Objects that Arrow would refuse or garble stay in a
list.
"""

import hashlib
import math
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch.utils.data import TensorDataset

from lightning_sampling.cache.arrow import ArrowReader
from lightning_sampling.cache.columns import ARROW_ERRORS, is_number
from lightning_sampling.cache.fingerprint import fingerprint, fingerprint_user_code
from lightning_sampling.cache.rows import ArrowView, Rows, TensorView
from lightning_sampling.config.datasets import is_column, is_instance_of, is_series
from lightning_sampling.errors import SamplingError, join_names
from lightning_sampling.order.integers import Ints
from lightning_sampling.sources.datasets import watch_memmaps
from lightning_sampling.sources.randomness import fork_generators
from lightning_sampling.sources.tensors import describe_columns

_IF_SPLITS = "If these are splits, name the one to train on in split."
_PYTHON_DTYPES = np.dtype(np.int64), np.dtype(np.float64), np.dtype(np.bool_)
"""The dtypes that a batch gives to Python's numbers, so that Arrow can store them as well."""
_NUMBER_TYPES = int, float, np.integer, np.floating, np.bool_
_MISSING_TYPE_NAMES = {"NoneType", "NAType", "NaTType"}
_CONVERSION_ERRORS = *ARROW_ERRORS, TypeError, ValueError


class TableRows(Rows):
    """The rows of a table in memory. A row is a dict, or for a series its single value."""

    def __init__(self, where: str, table: Any) -> None:
        self._where, self._is_series = where, is_series(table)
        table = dict(table) if isinstance(table, Mapping) else table
        self._files = watch_memmaps(where, table.values()) if isinstance(table, dict) else None
        columns = _convert_columns(where, table)
        self._names, self._size = list(columns), len(next(iter(columns.values())))
        self._table = pa.table({n: c for n, c in columns.items() if isinstance(c, pa.ChunkedArray)})
        self._other_columns = {
            n: c for n, c in columns.items() if not isinstance(c, pa.ChunkedArray)
        }
        if not self._is_series and all(type(c) is torch.Tensor for c in columns.values()):
            dataset = TensorDataset(*columns.values())
            if described := describe_columns(dataset):
                self.tensors = TensorView(dataset, described, self._names)

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key not in ("arrow", "_reader")}

    def __len__(self) -> int:
        return self._size

    def check_files(self, indices: Ints | None) -> None:
        if self._files:
            self._files.check(indices)

    def read(self, indices: Ints) -> list[Any]:
        if not len(indices):
            return []
        cells = {name: _take_cells(column, indices) for name, column in self._other_columns.items()}
        if self._table.num_columns:
            taken = self._reader.table(indices) if self._reader else self._table.take(indices)
            cells |= taken.to_pydict()
        if self._is_series:
            return cells[self._names[0]]
        rows = zip(*map(cells.__getitem__, self._names), strict=True)
        return [dict(zip(self._names, row, strict=True)) for row in rows]

    @cached_property
    def _reader(self) -> ArrowReader | None:
        """A reader for a table in several chunks, which `take` would join for each batch."""
        is_chunked = any(column.num_chunks > 1 for column in self._table.columns)
        return ArrowReader([self._table]) if is_chunked else None

    @cached_property
    def identity(self) -> str:
        digest = hashlib.sha256()
        # A pickle would hold all that a slice was cut from, and uninitialized memory.
        sink = pa.PythonFile(SimpleNamespace(write=digest.update, closed=False), mode="w")
        with pa.ipc.new_stream(sink, self._table.schema) as writer:
            writer.write_table(self._table)
        with fork_generators(0):
            examined = fingerprint_user_code(self._other_columns)
        examined.warn_if_incomplete(self._where)
        return fingerprint(self._names, self._is_series, digest.hexdigest(), examined.identity())

    @cached_property
    def arrow(self) -> ArrowView | None:
        columns, dtypes = dict(zip(self._table.column_names, self._table.columns, strict=True)), {}
        for name, column in self._other_columns.items():
            if (array := _as_exact_array(column)) is not None:
                flat, dtypes[name] = pa.array(array.reshape(-1)), array.dtype.name
                if array.ndim == 1:
                    columns[name] = flat
                else:
                    columns[name] = pa.FixedSizeListArray.from_arrays(flat, array.shape[1])
        if self._is_series or not columns:
            return None
        table = pa.table({name: columns[name] for name in self._names if name in columns})
        return ArrowView(table, self._names, files=self._files, dtypes=dtypes)


def _convert_columns(where: str, table: Any) -> dict[str, Any]:
    """Return the converted columns of any kind of table, by name."""
    if is_series(table):
        return {"": _convert_array(table)}
    if isinstance(table, dict):
        _check_lengths(where, table)
        named = [(name, _convert_array(column)) for name, column in table.items()]
    elif is_instance_of(table, "pandas.DataFrame"):
        named = [(name, _convert_series(column)) for name, column in table.items()]
    elif is_instance_of(table, "polars.DataFrame"):
        named = [(column.name, _convert_series(column)) for column in table.get_columns()]
    else:
        named = list(zip(table.schema.names, map(_convert_series, table.columns), strict=True))
    # pandas names the columns of a MultiIndex with tuples.
    names = [".".join(map(str, n)).rstrip(".") if type(n) is tuple else str(n) for n, _ in named]
    if not names:
        raise SamplingError(f"{where}: the table has no columns. Give it at least one.")
    if repeated := [repr(name) for name, count in Counter(names).items() if count > 1]:
        raise SamplingError(
            f"{where}: several columns are named {join_names(repeated)}. Rename or drop all but "
            "one."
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
        lengths = join_names(f"{name} has {length:,}" for length, name in sorted(by_length.items()))
        raise SamplingError(
            f"{where}: its columns differ in length ({lengths}). Give each one value for each "
            f"row. {_IF_SPLITS}"
        )


def _take_cells(column: Any, indices: Ints) -> list[Any]:
    """Return some cells of a column. An array's cells are copies, so a function may edit them."""
    if isinstance(column, list):
        return [column[index] for index in indices.tolist()]
    return list(column[torch.tensor(indices) if isinstance(column, torch.Tensor) else indices])


def _as_exact_array(column: Any) -> Any:
    """Return a column as a NumPy array that Arrow can hold exactly and cheaply, or else None."""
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


def _convert_array(given: Any) -> Any:
    """Convert one column of a mapping. Numbers keep their dtype, as in a `TensorDataset`."""
    if isinstance(given, torch.Tensor):
        return given.detach()
    if isinstance(given, list | tuple | range):
        return _convert_values(list(given))
    if not isinstance(given, np.ndarray):
        dtype = getattr(given, "dtype", None)
        if not (isinstance(dtype, np.dtype) and dtype.kind in "iuf"):
            return _convert_series(given)
        given = given.to_numpy()
    if np.ma.is_masked(given):
        if given.dtype.kind != "f":
            return _convert_values(given.tolist())
        given = given.filled(np.nan)
    array = np.asarray(given, given.dtype if given.dtype.isnative else given.dtype.newbyteorder())
    if array.dtype.kind in "OUST":
        return _convert_values(array.tolist())
    if array.ndim == 1 and (array.dtype in _PYTHON_DTYPES or array.dtype.kind in "mM"):
        with suppress(*_CONVERSION_ERRORS):
            return pa.chunked_array([pa.array(array)])
    return array


def _convert_series(series: Any) -> Any:
    """Convert one column of a frame. Its cells become Python values, as from a Parquet file."""
    if isinstance(series, pa.Array | pa.ChunkedArray):
        return _convert_arrow(series)
    is_polars = is_instance_of(series, "polars.Series")
    if str(series.dtype).lower() != "object":
        with suppress(*_CONVERSION_ERRORS):
            array = series.to_arrow() if is_polars else pa.array(series, from_pandas=True)
            # Of periods, intervals and the like, Arrow would give only the stored numbers.
            inner = array.type.value_type if pa.types.is_dictionary(array.type) else array.type
            if not isinstance(inner, pa.ExtensionType):
                return _convert_arrow(array)
    return _convert_values(series.to_list() if is_polars else series.tolist())


def _convert_values(values: list[Any]) -> Any:
    """Convert Python values to an Arrow array if all are text or all numbers, else to a list."""
    kinds = {kind for kind in set(map(type, values)) if kind.__name__ not in _MISSING_TYPE_NAMES}
    # Arrow refuses text beside numbers, except for the NaN by which pandas means no text.
    if kinds <= {str, float} or all(issubclass(kind, _NUMBER_TYPES) for kind in kinds):
        with suppress(*_CONVERSION_ERRORS):
            array = pa.array(values, from_pandas=True)
            return _convert_arrow(array.cast(pa.float64()) if kinds == {float} else array)
    return list(map(_convert_cell, values))


def _convert_cell(value: Any) -> Any:
    """Return a user's object, or None for any of the ways to write a missing value."""
    if type(value).__name__ in _MISSING_TYPE_NAMES or (type(value) is float and math.isnan(value)):
        return None
    return _unbox(value)


def _unbox(value: Any) -> Any:
    """Turn arrays of objects into lists. pandas reads a Parquet file's lists as such arrays."""
    if isinstance(value, np.ndarray) and value.dtype == object and value.ndim:
        return list(map(_unbox, value))
    return {key: _unbox(item) for key, item in value.items()} if type(value) is dict else value


def _convert_arrow(array: Any) -> pa.ChunkedArray:
    """Return an Arrow column without dictionary encoding, and with NaN for a missing number."""
    column = array if isinstance(array, pa.ChunkedArray) else pa.chunked_array([array])
    if pa.types.is_dictionary(column.type):
        kind = _supported_type(column.type.value_type)
        chunks = [chunk.dictionary.cast(kind).take(chunk.indices) for chunk in column.chunks]
        column = pa.chunked_array(chunks, kind)
    if (kind := _supported_type(column.type)) != column.type:
        column = column.cast(kind)
    if is_number(kind) and column.null_count:
        # Arrow refuses if a float cannot hold an integer, which is then rather an id than a number.
        with suppress(pa.ArrowInvalid):
            return column.cast(pa.float64()).fill_null(math.nan)
    inner = column
    while isinstance(inner.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        inner = pc.list_flatten(inner)
    if pa.types.is_floating(inner.type) and inner.null_count:
        cells = [cell and _nulls_to_nan(cell) for cell in column.to_pylist()]
        # This fails where a whole inner list is missing, which no NaN stands for.
        with suppress(*_CONVERSION_ERRORS):
            return pa.chunked_array([pa.array(cells, kind)])
    return column


def _nulls_to_nan(cells: list[Any]) -> list[Any]:
    return [math.nan if c is None else _nulls_to_nan(c) if type(c) is list else c for c in cells]


def _supported_type(kind: pa.DataType) -> pa.DataType:
    """Return a type with the same values, for those that Arrow's compute functions refuse."""
    replacements = {
        pa.string_view(): pa.large_string(),
        pa.binary_view(): pa.large_binary(),
        pa.float16(): pa.float32(),
    }
    return next((to for given, to in replacements.items() if given == kind), kind)
