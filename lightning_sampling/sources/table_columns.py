"""One column of a user's table, in the form that it is read from.

That is an Arrow array if its cells are plain values, an array or tensor if its cells are those, or
else a list of the user's own objects, which Arrow would refuse or garble.
"""

import math
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from lightning_sampling.config.datasets import is_a
from lightning_sampling.storage.columns import ARROW_ERRORS

_AS_PYTHON = np.dtype(np.int64), np.dtype(np.float64), np.dtype(np.bool_)
"""What a batch makes of Python's numbers anyway."""
_NUMBERS = int, float, np.integer, np.floating, np.bool_
_MISSING = {"NoneType", "NAType", "NaTType"}
_REFUSALS = *ARROW_ERRORS, TypeError, ValueError


def is_number(arrow_type: pa.DataType) -> bool:
    kinds = pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean
    return any(is_kind(arrow_type) for is_kind in kinds)


def of_array(given: Any) -> Any:
    """Numbers keep their dtype, as they would in a `TensorDataset`."""
    if isinstance(given, torch.Tensor):
        return given.detach()
    if isinstance(given, list | tuple | range):
        return _of_values(list(given))
    if not isinstance(given, np.ndarray):
        if not (
            isinstance(dtype := getattr(given, "dtype", None), np.dtype) and dtype.kind in "iuf"
        ):
            return of_series(given)
        given = given.to_numpy()
    if np.ma.is_masked(given):
        if given.dtype.kind != "f":
            return _of_values(given.tolist())
        given = given.filled(np.nan)
    array = np.asarray(given, given.dtype if given.dtype.isnative else given.dtype.newbyteorder())
    if array.dtype.kind in "OUST":
        return _of_values(array.tolist())
    if array.ndim == 1 and (array.dtype in _AS_PYTHON or array.dtype.kind in "mM"):
        with suppress(*_REFUSALS):
            return pa.chunked_array([pa.array(array)])
    return array


def of_series(series: Any) -> Any:
    """Cells are Python's values, as they would be from a Parquet file."""
    if isinstance(series, pa.Array | pa.ChunkedArray):
        return _of_arrow(series)
    is_polars = is_a(series, "polars.Series")
    if str(series.dtype).lower() != "object":
        with suppress(*_REFUSALS):
            array = series.to_arrow() if is_polars else pa.array(series, from_pandas=True)
            # Arrow has only the storage of such as periods and intervals.
            inner = array.type.value_type if pa.types.is_dictionary(array.type) else array.type
            if not isinstance(inner, pa.ExtensionType):
                return _of_arrow(array)
    return _of_values(series.to_list() if is_polars else series.tolist())


def _of_values(values: list[Any]) -> Any:
    kinds = {kind for kind in set(map(type, values)) if kind.__name__ not in _MISSING}
    # Arrow refuses text beside numbers, except for the NaN by which pandas means no text.
    if kinds <= {str, float} or all(issubclass(kind, _NUMBERS) for kind in kinds):
        with suppress(*_REFUSALS):
            array = pa.array(values, from_pandas=True)
            return _of_arrow(array.cast(pa.float64()) if kinds == {float} else array)
    return list(map(_cell, values))


def _cell(value: Any) -> Any:
    if type(value).__name__ in _MISSING or (type(value) is float and math.isnan(value)):
        return None
    return _unboxed(value)


def _unboxed(value: Any) -> Any:
    """pandas reads a Parquet file's lists of text or of mappings as arrays of objects."""
    if isinstance(value, np.ndarray) and value.dtype == object and value.ndim:
        return list(map(_unboxed, value))
    return {key: _unboxed(held) for key, held in value.items()} if type(value) is dict else value


def _of_arrow(array: Any) -> pa.ChunkedArray:
    column = array if isinstance(array, pa.ChunkedArray) else pa.chunked_array([array])
    if pa.types.is_dictionary(column.type):
        kind = _plain(column.type.value_type)
        chunks = [chunk.dictionary.cast(kind).take(chunk.indices) for chunk in column.chunks]
        column = pa.chunked_array(chunks, kind)
    if (kind := _plain(column.type)) != column.type:
        column = column.cast(kind)
    if is_number(kind) and column.null_count:
        # Arrow refuses if a float cannot hold an integer, which is then rather an id than a number.
        with suppress(pa.ArrowInvalid):
            return column.cast(pa.float64()).fill_null(math.nan)
    inner = column
    while isinstance(inner.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        inner = pc.list_flatten(inner)
    if pa.types.is_floating(inner.type) and inner.null_count:
        cells = [cell and _with_nan(cell) for cell in column.to_pylist()]
        # It fails where a whole inner list is missing, which no NaN stands for.
        with suppress(*_REFUSALS):
            return pa.chunked_array([pa.array(cells, kind)])
    return column


def _with_nan(cells: list[Any]) -> list[Any]:
    return [math.nan if c is None else _with_nan(c) if type(c) is list else c for c in cells]


def _plain(kind: pa.DataType) -> pa.DataType:
    """Arrow can do little with these three."""
    plain = {
        pa.string_view(): pa.large_string(),
        pa.binary_view(): pa.large_binary(),
        pa.float16(): pa.float32(),
    }
    return next((to for given, to in plain.items() if given == kind), kind)
