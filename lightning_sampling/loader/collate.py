"""Turn the values of one batch into tensors, column by column.

A source hands over its values as rows or as columns. Rows are first split into columns, and
`collate_column` then decides the dtype and the shape of each, so both give the same batch.

>>> collate([{"x": [1, 2], "y": "a"}, {"x": [3, 4], "y": "b"}])["x"].tolist()
[[1, 2], [3, 4]]
>>> collate_column(np.array([[1, 2], [3, 4]], np.uint8), "x").dtype
torch.int64

The results are those of PyTorch's default collate, except that a column of lists becomes one
tensor, a null among numbers becomes NaN, and values that make no tensor (text, mixed kinds) stay a
list with one entry a row.
"""

import copy
import dataclasses
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import default_collate, get_worker_info

from lightning_sampling.cache.arrow import Column
from lightning_sampling.errors import SamplingError, join_names
from lightning_sampling.loader.pictures import (
    in_one_mode,
    is_image,
    picture_to_tensor,
    settle_images,
)
from lightning_sampling.loader.transport import MAX_PIPED_BYTES
from lightning_sampling.sources.fields import as_mapping
from lightning_sampling.streams.columns import ColumnarRows

_PYTHON_NUMBERS = {int, float, bool}


def collate(rows: list[Any] | ColumnarRows, columns: Sequence[str] | None = None) -> Any:
    """Return the batch of some rows.

    If `columns` is given, the batch has just those keys, with None where a row lacks one.
    """
    if isinstance(rows, ColumnarRows):
        arrays, nulls = rows.arrays(), [None] * len(rows)
        names = arrays if columns is None else columns
        return {name: collate_column(arrays.get(name, nulls), name) for name in names}
    if columns is not None:
        mappings = [as_mapping(row) or {} for row in rows]
        has_one_type = len(set(map(type, rows))) == 1
        if has_one_type and type(rows[0]) is not dict and list(mappings[0]) == list(columns):
            # No column is left out, so the batch can be of the rows' own class.
            return collate_column(rows, "")
        return _collate_mappings(mappings, "", columns)
    if all(
        isinstance(row, list) and not _PYTHON_NUMBERS.issuperset(map(type, row)) for row in rows
    ):
        return _collate_tuples(rows, "")
    return collate_column(rows, "")


def collate_column(values: Column, path: str, keep_dtype: bool = False) -> Any:
    """Return what a batch holds for one column.

    Args:
        values: A list with one value a row, or an array whose first axis is the rows.
        path: The column's dotted name, for errors. It is empty for whole rows.
        keep_dtype: Whether an array stands for rows of NumPy values, which keep their dtype. By
            default it stands for Python numbers, or for lists of them.
    """
    if isinstance(values, list):
        return _collate_values(values, path)
    if values.dtype == object or not values.size:
        return _collate_values(values.tolist(), path)
    if keep_dtype:
        return torch.from_numpy(values)
    return _from_python_numbers(values, in_lists=values.ndim > 1)


def split_columns(
    rows: Sequence[Mapping[Any, Any]], keys: Iterable[Any] | None = None
) -> dict[Any, list[Any]]:
    """Return the columns of some rows, with None where a row lacks a key.

    The default `keys` are those of any row, in the order in which they first appear.
    """
    if keys is None:
        first_has_all = len(set().union(*rows)) == len(rows[0])
        keys = rows[0] if first_has_all else dict.fromkeys(chain.from_iterable(rows))
    return settle_images({key: [row.get(key) for row in rows] for key in keys})


def to_tensor(value: Any) -> torch.Tensor | None:
    """Return one row's value as a tensor, or None if it is not numbers of a regular shape."""
    if isinstance(value, torch.Tensor):
        return value
    if isinstance(value, list | tuple):
        return _from_list(list(value))
    if isinstance(value, np.ndarray | np.generic | int | float):
        array = np.array(value, order="C")
        return torch.from_numpy(array) if array.dtype.kind in "biufc" else None
    return picture_to_tensor(value) if is_image(value) else None


def to_floats(values: Any) -> torch.Tensor | None:
    """Return numbers and nulls as float64 with NaN, or None if they would not all be kept."""
    numbers = values.tolist() if isinstance(values, torch.Tensor) else values
    if not _PYTHON_NUMBERS.issuperset(type(each) for each in numbers if each is not None):
        return None
    if any(type(each) is int and abs(each) > 2**53 for each in numbers):
        return None
    return torch.from_numpy(np.array(numbers, np.float64))


def child_path(path: str, key: object) -> str:
    """Return the dotted name of a key or position inside the column at `path`."""
    return f"{path}.{key}" if path else str(key)


def _from_python_numbers(array: NDArray[Any], in_lists: bool) -> torch.Tensor:
    """Return a tensor of numbers that bring no dtype of their own.

    Integers become int64. Single floats become float64, as in PyTorch's collate, and floats in
    lists become float32, as in `torch.tensor`.
    """
    if array.dtype.kind == "f":
        array = array.astype(np.float32 if in_lists else np.float64, copy=False)
    elif array.dtype.kind != "b":
        array = array.astype(np.int64, copy=False)
    return torch.from_numpy(array)


def _collate_values(values: list[Any], path: str) -> Any:
    """Return what a batch holds for a list with one value for each row."""
    types = set(map(type, values))
    if types <= _PYTHON_NUMBERS:
        if float not in types and not -(2**63) <= min(values) <= max(values) < 2**63:
            return values
        widest = float if float in types else np.int64 if int in types else bool
        return _from_python_numbers(np.fromiter(values, widest, len(values)), in_lists=False)
    if type(None) in types and len(types) > 1 and (floats := to_floats(values)) is not None:
        return floats
    if types == {str} or type(None) in types:
        return values
    if types == {dict}:
        return _collate_mappings(values, path)
    if types == {torch.Tensor}:
        return _stack(values, path)
    if len(types) == 1 and isinstance(values[0], tuple):
        return _collate_tuples(values, path)
    if as_mapping(values[0]) is not None:
        mappings: list[Any] = list(map(as_mapping, values))
        if any(mapping is None for mapping in mappings):
            return values
        batch = _collate_mappings(mappings, path)
        return _in_class_of(values[0], batch) if len(types) == 1 else batch
    if types == {list} and (tensor := _from_list(values)) is not None:
        return tensor
    if (tensor := _from_numpy_values(values, types)) is not None:
        return tensor
    if all(map(is_image, values)):
        values = in_one_mode(values)
    tensors = [tensor for tensor in map(to_tensor, values) if tensor is not None]
    return _stack(tensors, path) if len(tensors) == len(values) else values


def _collate_mappings(
    rows: Sequence[Mapping[Any, Any]], path: str, keys: Iterable[Any] | None = None
) -> dict[Any, Any]:
    columns = split_columns(rows, keys)
    return {key: _collate_values(values, child_path(path, key)) for key, values in columns.items()}


def _collate_tuples(rows: list[Any], path: str) -> Any:
    """Return a list with an entry for each position, or a named tuple if the rows are named."""
    if len(lengths := set(map(len, rows))) > 1:
        raise SamplingError(
            f"rows of {min(lengths)} and {max(lengths)} values do not line up. Name the positions "
            "that the model needs in each source's fields."
        )
    keys = getattr(rows[0], "_fields", range(len(rows[0])))
    columns = settle_images(dict(zip(keys, map(list, zip(*rows, strict=True)), strict=True)))
    batch = [
        _collate_values(values, child_path(path, position))
        for position, values in enumerate(columns.values())
    ]
    return type(rows[0])(*batch) if hasattr(rows[0], "_fields") else batch


def _in_class_of(row: Any, batch: dict[Any, Any]) -> Any:
    """Return the batch as an object of a row's class, if that is a dataclass or mutable mapping."""
    if dataclasses.is_dataclass(row):
        # The constructor is avoided, since its checks are meant for one row.
        result: Any = copy.copy(row)
        for name, value in batch.items():
            object.__setattr__(result, name, value)
        return result
    if isinstance(row, MutableMapping):
        result = copy.copy(row)
        result.update(batch)
        return result
    return batch


def _stack(tensors: list[torch.Tensor], path: str) -> Any:
    """Stack tensors, or raise an error that names the column if their shapes differ."""
    try:
        # In a worker, PyTorch's collate stacks straight into shared memory, which saves a large
        # batch one copy. It cannot promote dtypes.
        if get_worker_info() and tensors[0].numel() * len(tensors) > MAX_PIPED_BYTES // 4:
            if len({(tensor.dtype, tensor.shape) for tensor in tensors}) == 1:
                return default_collate(tensors)
        return torch.stack(tensors)
    except RuntimeError:
        shapes = sorted({tuple(tensor.shape) for tensor in tensors})
        if len(shapes) == 1:
            dtypes = join_names(sorted({str(tensor.dtype) for tensor in tensors}))
            raise SamplingError(
                f"the column {path!r} has {dtypes}, which do not stack. Convert it in transform."
            ) from None
    subject = f"the column {path!r}" if path else "a row"
    raise SamplingError(
        f"{subject} has the shapes {shapes[0]} and {shapes[1]}, which do not stack. Leave it out "
        "with fields, pad it with PadCollate or through lm, or set batching: per_source."
    )


def _from_list(values: list[Any]) -> torch.Tensor | None:
    """Return nested lists as one tensor, or None if they are ragged or do not hold numbers."""
    first: Any = values
    while isinstance(first, list) and first:
        first = first[0]
    if not isinstance(first, int | float | list):
        has_dtype = isinstance(first, torch.Tensor | np.ndarray | np.generic)
        return _from_typed_items(values) if has_dtype else None
    try:
        array = np.array(values)
    except ValueError:
        return None
    # NumPy rounds an integer to a float if it does not fit int64.
    has_huge_integer = type(first) is int and array.dtype.kind == "f" and array.max() >= 2**63
    if array.dtype.kind not in "bif" or has_huge_integer:
        return None
    return _from_python_numbers(array, in_lists=True)


def _from_numpy_values(items: list[Any], types: set[type]) -> torch.Tensor | None:
    """Return NumPy numbers or arrays of one dtype and shape as one tensor, and else None."""
    if types != {np.ndarray} and not (len(types) == 1 and isinstance(items[0], np.generic)):
        return None
    if len({(item.dtype, item.shape) for item in items}) > 1 or items[0].dtype.kind not in "biufc":
        return None
    return torch.from_numpy(np.array(items, order="C"))


def _from_typed_items(items: list[Any]) -> torch.Tensor | None:
    """Stack tensors or NumPy values in their own dtype. Return None if their shapes differ."""
    if (tensor := _from_numpy_values(items, set(map(type, items)))) is not None:
        return tensor
    tensors = [tensor for tensor in map(to_tensor, items) if tensor is not None]
    if len(tensors) < len(items) or len({tensor.shape for tensor in tensors}) > 1:
        return None
    return torch.stack(tensors)
