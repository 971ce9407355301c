"""A `collate_fn` for rows whose lists, arrays or tensors differ in length."""

import numbers
from collections.abc import Iterator, Mapping
from functools import reduce
from typing import Any

import numpy as np
import torch

from lightning_sampling.errors import SamplingError, join_names, short_repr
from lightning_sampling.loader.collate import child_path, collate_column, split_columns, to_tensor
from lightning_sampling.sources.fields import as_mapping


class PadCollate:
    """A `collate_fn` that pads lists, arrays and tensors at the end of every axis.

    All other columns are collated as usual. In YAML, write
    `collate_fn: {_target_: lightning_sampling.PadCollate, values: {labels: -100}}`.

    Examples:
        >>> rows = [{"ids": [5, 6, 7], "labels": [1]}, {"ids": [8], "labels": [2, 3]}]
        >>> batch = PadCollate({"labels": -100}, lengths=True)(rows)
        >>> batch["ids"].tolist(), batch["labels"].tolist(), batch["ids_lengths"].tolist()
        ([[5, 6, 7], [8, 0, 0]], [[1, -100], [2, 3]], [3, 1])

    Args:
        values: What to pad with in place of 0, by key, dotted path or tuple position.
        lengths: Add `KEY_lengths` for each padded key, with the rows' sizes along their first axis.
    """

    def __init__(self, values: Mapping[Any, float] | None = None, lengths: bool = False) -> None:
        values = {} if values is None else values
        if not isinstance(values, Mapping) or not all(
            isinstance(fill, numbers.Real) for fill in values.values()
        ):
            raise SamplingError(
                f"PadCollate.values: {short_repr(values)} does not map keys to numbers. Write it "
                "as "
                "{labels: -100}."
            )
        if not isinstance(lengths, bool):
            raise SamplingError(f"PadCollate.lengths: {short_repr(lengths)} is not true or false.")
        self.values, self.lengths = {str(key): values[key] for key in values}, lengths

    def __call__(self, rows: list[Any]) -> Any:
        padded_paths: set[str] = set()
        batch, lengths = self._collate(rows, "", padded_paths)
        if unused := self.values.keys() - padded_paths:
            raise SamplingError(
                f"PadCollate.values: names {join_names(sorted(unused))}, but the lists and arrays "
                f"of this batch are {join_names(sorted(padded_paths))}. Name those. For sources "
                "with other keys, give each its own collate_fn."
            )
        if lengths is not None:
            raise _no_keys_error()
        return batch

    def _collate(self, values: list[Any], path: str, padded_paths: set[str]) -> tuple[Any, Any]:
        """Return a collated column, and the rows' lengths if it is padded and those are wanted.

        The path of each column that is padded is added to `padded_paths`.
        """
        mappings: list[Any] = list(map(as_mapping, values))
        if all(mapping is not None for mapping in mappings):
            return self._collate_mappings(mappings, path, padded_paths), None
        # Only a whole row is split by position. A tuple inside a row is a sequence to pad, even in
        # a batch where all happen to be equally long.
        if not path and set(map(type, values)) == {tuple} and len(set(map(len, values))) == 1:
            return self._collate_tuples(values, padded_paths), None

        tensors = [tensor for tensor in map(_to_sequence, values) if tensor is not None]
        if len(tensors) == len(values):
            padded_paths.add(path)
            return self._pad(tensors, path), _lengths(tensors, path) if self.lengths else None
        if any(map(torch.numel, tensors)):
            other = next(value for value in values if _to_sequence(value) is None)
            raise SamplingError(
                f"PadCollate: {path or 'a row'} is {short_repr(other)} in one row, and numbers to "
                "pad in others. Make it a list in map or transform, or drop the row with filter."
            )
        return collate_column(values, path), None

    def _collate_mappings(
        self, rows: list[Mapping[Any, Any]], path: str, padded_paths: set[str]
    ) -> dict[Any, Any]:
        """Collate each key of some rows, and add the lengths of padded keys if they are wanted."""
        columns = split_columns(rows)
        batch = {}
        for key, values in columns.items():
            batch[key], lengths = self._collate(values, child_path(path, key), padded_paths)
            if lengths is None:
                continue
            if f"{key}_lengths" in columns:
                raise SamplingError(
                    f"PadCollate.lengths: would replace the rows' own {key}_lengths. Turn it off, "
                    "or leave that column out with fields."
                )
            batch[f"{key}_lengths"] = lengths
        return batch

    def _collate_tuples(self, rows: list[tuple[Any, ...]], padded_paths: set[str]) -> list[Any]:
        batch = []
        for position, values in enumerate(zip(*rows, strict=True)):
            column, lengths = self._collate(list(values), str(position), padded_paths)
            if lengths is not None:
                raise _no_keys_error()
            batch.append(column)
        return batch

    def _pad(self, tensors: list[torch.Tensor], path: str) -> torch.Tensor:
        """Return one tensor that holds all of these, each padded at the end of every axis."""
        # An empty list has neither the dtype nor the axes of the other rows.
        filled = [tensor for tensor in tensors if tensor.numel()] or tensors
        if len(ndims := sorted({tensor.ndim for tensor in filled})) > 1:
            raise SamplingError(
                f"PadCollate: {path or 'a row'} has {ndims[0]} axes in one row and {ndims[1]} in "
                "another. Give all rows the same in transform."
            )
        dtype = reduce(torch.promote_types, {tensor.dtype for tensor in filled})
        fill = self.values.get(path, 0)
        if not _can_hold(dtype, fill):
            raise SamplingError(
                f"PadCollate.values.{path}: {fill} does not fit that column's {dtype}. Use "
                "another, or convert the column in transform."
            )
        shape = map(max, zip(*(tensor.shape for tensor in filled), strict=True))
        batch = torch.full((len(tensors), *shape), fill, dtype=dtype)
        for row, tensor in zip(batch, tensors, strict=True):
            if tensor.numel():
                row[tuple(map(slice, tensor.shape))] = tensor
        return batch


def _lengths(tensors: list[torch.Tensor], path: str) -> torch.Tensor:
    """Return the size of each tensor's first axis, and raise if only other axes vary."""
    lengths = list(map(len, tensors))
    if len(set(lengths)) == 1 and len({tensor.shape for tensor in tensors}) > 1:
        raise SamplingError(
            f"PadCollate: lengths are those of the first axis, but {path or 'a row'} varies "
            f"along another, as in {tuple(tensors[0].shape)}. Put time first in transform."
        )
    return torch.tensor(lengths)


def _to_sequence(value: Any) -> torch.Tensor | None:
    """Return a list, tuple, array or tensor of numbers as a tensor, and None for anything else."""
    if isinstance(value, np.ndarray | torch.Tensor):
        return to_tensor(value) if value.ndim else None
    if not isinstance(value, list | tuple):
        return None
    tensor = to_tensor(_tuples_to_lists(value))
    if tensor is None:
        _refuse_ragged(value)
        return None
    if not tensor.numel():
        # An empty list has no dtype, and most sequences that get padded are ids.
        return tensor.long()
    # A list of floats is float32, even if arithmetic in NumPy has made its items float64.
    return tensor.float() if tensor.is_floating_point() else tensor


def _tuples_to_lists(value: Any) -> Any:
    """Return nested tuples as nested lists, which the default collate reads as more axes."""
    if isinstance(value, list | tuple) and value and isinstance(value[0], list | tuple):
        return list(map(_tuples_to_lists, value))
    return list(value) if isinstance(value, tuple) else value


def _refuse_ragged(value: list[Any] | tuple[Any, ...]) -> None:
    """Raise if a row's value holds lists of numbers that differ in length."""
    if isinstance(next(_leaves(value), 0), numbers.Number | np.ndarray | np.generic | torch.Tensor):
        try:
            np.shape(value)
        except ValueError:
            raise SamplingError(
                f"PadCollate: {short_repr(value)} holds lists of several lengths. Pad those in "
                "transform."
            ) from None


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        for item in value:
            yield from _leaves(item)
    else:
        yield value


def _can_hold(dtype: torch.dtype, fill: float) -> bool:
    if dtype.is_floating_point or dtype.is_complex:
        return True
    if dtype == torch.bool:
        return fill in (0, 1)
    return float(fill).is_integer() and torch.iinfo(dtype).min <= fill <= torch.iinfo(dtype).max


def _no_keys_error() -> SamplingError:
    return SamplingError(
        "PadCollate.lengths: adds keys, and these rows have none. Name their values in fields."
    )
