"""The default collate: PyTorch's results, except that a list column becomes one tensor."""

import copy
import dataclasses
import sys
from collections.abc import Iterable, MutableMapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import default_collate, get_worker_info

from lightning_sampling.errors import SamplingError
from lightning_sampling.loading.transport import MOST_BYTES
from lightning_sampling.sources.fields import as_mapping
from lightning_sampling.streams.columns import Columns

_DTYPES = {"b": (bool, bool), "i": (np.int64, np.int64), "f": (np.float64, np.float32)}
"""By kind, of numbers and of lists of them."""


def collate(rows: list[Any] | Columns, columns: Sequence[str] | None = None) -> Any:
    """`columns` keeps only those of rows with named columns."""
    if isinstance(rows, Columns):
        arrays, nulls = rows.arrays(), np.full(len(rows), None)
        names = arrays if columns is None else columns
        return {name: _from_array(arrays.get(name, nulls), name) for name in names}
    if columns is not None:
        named = [as_mapping(row) or {} for row in rows]
        kinds = set(map(type, rows))
        keeps_kind = len(kinds) == 1 and kinds != {dict} and list(named[0]) == list(columns)
        return _column(rows, "") if keeps_kind else _mapping(named, columns, "")
    if all(isinstance(row, list) and not _is_numbers(row) for row in rows):
        return _tuples(rows, "")
    return _column(rows, "")


def _column(values: list[Any], path: str) -> Any:
    """Values that make no tensor (text, nulls, mixed kinds) stay a list with one entry a row."""
    kinds = set(map(type, values))
    if kinds <= {int, float, bool}:
        dtype = np.float64 if float in kinds else np.int64 if int in kinds else np.bool_
        fits = float in kinds or -(2**63) <= min(values) <= max(values) < 2**63
        return torch.from_numpy(np.fromiter(values, dtype, len(values))) if fits else values
    if kinds == {dict}:
        return _mapping(values, _keys(values), path)
    if kinds == {torch.Tensor}:
        return _stack(values, path)
    if len(kinds) == 1 and isinstance(values[0], np.floating | np.integer):
        if (array := np.array(values)).dtype.kind in "iuf":
            return torch.from_numpy(array)
    if kinds == {str} or type(None) in kinds:
        return values
    if all(issubclass(kind, tuple) for kind in kinds) and len(kinds) == 1:
        return _tuples(values, path)
    if as_mapping(values[0]) is not None:
        named: list[Any] = list(map(as_mapping, values))
        if any(row is None for row in named):
            return values
        batch = _mapping(named, _keys(named), path)
        return _like(values[0], batch) if len(kinds) == 1 else batch
    if kinds == {list} and (whole := _from_list(values)) is not None:
        return whole
    tensors = [tensor for tensor in map(_tensor, values) if tensor is not None]
    return _stack(tensors, path) if len(tensors) == len(values) else values


def _from_array(array: NDArray[Any], path: str) -> Any:
    """As `_column` of its values."""
    if array.dtype == object:
        return _column(array.tolist(), path)
    dtype = _DTYPES[array.dtype.kind.replace("u", "i")][array.ndim - 1]
    return torch.from_numpy(array.astype(dtype, copy=False))


def _stack(tensors: list[torch.Tensor], path: str) -> Any:
    try:
        # In a worker, PyTorch's collate stacks straight into shared memory, but does not promote.
        if get_worker_info() and tensors[0].numel() * len(tensors) > MOST_BYTES // 4:
            if len({(tensor.dtype, tensor.shape) for tensor in tensors}) == 1:
                return default_collate(tensors)
        return torch.stack(tensors)
    except RuntimeError:
        if len(shapes := sorted({tuple(tensor.shape) for tensor in tensors})) == 1:
            raise
    raise SamplingError(
        f"{f'the column {path!r}' if path else 'a row'} has the shapes {shapes[0]} and "
        f"{shapes[1]}, which do not stack. Leave it out with fields, pad it with PadCollate or "
        "through lm, or set batching: per_source."
    )


def _keys(rows: list[Any]) -> Iterable[Any]:
    """Of any of them, in the order in which they come."""
    is_alike = len(set().union(*rows)) == len(rows[0])
    return rows[0] if is_alike else dict.fromkeys(chain.from_iterable(rows))


def _mapping(rows: list[Any], keys: Iterable[Any], path: str) -> dict[Any, Any]:
    prefix = f"{path}." if path else ""
    return {key: _column([row.get(key) for row in rows], f"{prefix}{key}") for key in keys}


def _like(example: Any, batch: dict[Any, Any]) -> Any:
    if dataclasses.is_dataclass(example):
        # Not through the constructor, whose checks are about one row.
        result: Any = copy.copy(example)
        for name, value in batch.items():
            object.__setattr__(result, name, value)
        return result
    if type(example) is not dict and isinstance(example, MutableMapping):
        result = copy.copy(example)
        result.update(batch)
        return result
    return batch


def _tuples(rows: list[Any], path: str) -> Any:
    if len(lengths := set(map(len, rows))) > 1:
        raise SamplingError(
            f"rows of {min(lengths)} and {max(lengths)} values do not line up. Name the positions "
            "that the model needs in each source's fields."
        )
    prefix = f"{path}." if path else ""
    columns = enumerate(zip(*rows, strict=True))
    collated = [_column(list(values), f"{prefix}{position}") for position, values in columns]
    return type(rows[0])(*collated) if hasattr(rows[0], "_fields") else collated


def _is_numbers(values: list[Any]) -> bool:
    return set(map(type, values)) <= {int, float, bool}


def _tensor(value: Any) -> torch.Tensor | None:
    if isinstance(value, torch.Tensor):
        return value
    if isinstance(value, list | tuple):
        return _from_list(list(value))
    if isinstance(value, np.ndarray | np.generic | int | float):
        array = np.array(value, order="C")
        return torch.from_numpy(array) if array.dtype.kind in "biufc" else None
    if (images := sys.modules.get("PIL.Image")) and isinstance(value, images.Image):
        return torch.from_numpy(np.atleast_3d(np.array(value))).permute(2, 0, 1)
    return None


def _from_list(values: list[Any]) -> torch.Tensor | None:
    """Python floats become float32, as in `torch.tensor`."""
    leaf: Any = values
    while isinstance(leaf, list) and leaf:
        leaf = leaf[0]
    if not isinstance(leaf, int | float | list):
        if not isinstance(leaf, torch.Tensor | np.ndarray | np.generic):
            return None
        tensors = list(map(_tensor, values))
        stacks = len({None if tensor is None else tensor.shape for tensor in tensors} - {None}) == 1
        return torch.stack(tensors) if stacks and all(p is not None for p in tensors) else None  # type: ignore[arg-type]
    try:
        array = np.array(values)
    except ValueError:
        return None
    is_huge_integer = type(leaf) is int and array.dtype.kind == "f" and array.max() >= 2**63
    if array.dtype.kind not in "bif" or is_huge_integer:
        return None
    return torch.from_numpy(array.astype(np.float32) if array.dtype.kind == "f" else array)
