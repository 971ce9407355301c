"""A `collate_fn` for rows whose lists, arrays or tensors differ in length."""

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from lightning_sampling.errors import SamplingError, brief, listing
from lightning_sampling.loading.collate import collate
from lightning_sampling.sources.fields import as_mapping


class PadCollate:
    """Pads at the end of every axis. All else is collated as it would be by default.

    >>> rows = [{"ids": [5, 6, 7], "labels": [1]}, {"ids": [8], "labels": [2, 3]}]
    >>> batch = PadCollate({"labels": -100}, lengths=True)(rows)
    >>> batch["ids"].tolist(), batch["labels"].tolist(), batch["ids_lengths"].tolist()
    ([[5, 6, 7], [8, 0, 0]], [[1, -100], [2, 3]], [3, 1])

    Args:
        values: By key, dotted path or tuple position, what to pad with in place of 0.
        lengths: Add `KEY_lengths` for each padded key, with the rows' sizes along their first axis.
    """

    def __init__(self, values: Mapping[Any, float] | None = None, lengths: bool = False) -> None:
        values = {} if values is None else values
        if not isinstance(values, Mapping) or not all(
            isinstance(fill, numbers.Real) for fill in values.values()
        ):
            raise SamplingError(
                f"PadCollate.values: {brief(values)} does not map keys to numbers. Write it as "
                "{labels: -100}."
            )
        if not isinstance(lengths, bool):
            raise SamplingError(f"PadCollate.lengths: {brief(lengths)} is not true or false.")
        self.values, self.lengths = {str(key): values[key] for key in values}, lengths

    def __call__(self, rows: list[Any]) -> Any:
        padded: set[str] = set()
        batch, lengths = self._column(rows, "", padded)
        if unused := self.values.keys() - padded:
            raise SamplingError(
                f"PadCollate.values: names {listing(sorted(unused))}, but the lists and arrays of "
                f"this batch are {listing(sorted(padded))}. Name those. For sources with other "
                "keys, give each its own collate_fn."
            )
        if lengths is not None:
            raise _unnamed()
        return batch

    def _column(self, values: list[Any], path: str, padded: set[str]) -> tuple[Any, Any]:
        """And its lengths, if those are wanted."""
        prefix, named = f"{path}." * bool(path), list(map(as_mapping, values))
        if all(row is not None for row in named):
            batch = {}
            for key in dict.fromkeys(key for row in named for key in row or ()):
                cells = [(row or {}).get(key) for row in named]
                batch[key], lengths = self._column(cells, f"{prefix}{key}", padded)
                if lengths is not None:
                    if any(f"{key}_lengths" in (row or ()) for row in named):
                        raise SamplingError(
                            f"PadCollate.lengths: would replace the rows' own {key}_lengths. Turn "
                            "it off, or leave that column out with fields."
                        )
                    batch[f"{key}_lengths"] = lengths
            return batch, None
        # Inside a row, a tuple of numbers is a sequence, even in a batch where all are as long.
        if not path and {*map(type, values)} == {tuple} and len(set(map(len, values))) == 1:
            columns = enumerate(zip(*values, strict=True))
            pairs = [self._column(list(cells), f"{prefix}{at}", padded) for at, cells in columns]
            if any(lengths is not None for _, lengths in pairs):
                raise _unnamed()
            return [batch for batch, _ in pairs], None
        tensors = [tensor for tensor in map(_sequence, values) if tensor is not None]
        if any(map(torch.numel, tensors)) and len(tensors) < len(values):
            odd = next(value for value in values if _sequence(value) is None)
            raise SamplingError(
                f"PadCollate: {path or 'a row'} is {brief(odd)} in one row, and numbers to pad in "
                "others. Make it a list in map or transform, or drop the row with filter."
            )
        if len(tensors) < len(values):
            return collate([{path: value} for value in values])[path], None
        padded.add(path)
        return self._padded(tensors, path), self._lengths(tensors, path) if self.lengths else None

    def _padded(self, tensors: list[torch.Tensor], path: str) -> torch.Tensor:
        # An empty list has neither the others' type nor their axes.
        full = [tensor for tensor in tensors if tensor.numel()] or tensors
        if len(ranks := sorted({tensor.ndim for tensor in full})) > 1:
            raise SamplingError(
                f"PadCollate: {path or 'a row'} has {ranks[0]} axes in one row and {ranks[1]} in "
                "another. Give all rows the same in transform."
            )
        dtype, fill = full[0].dtype, self.values.get(path, 0)
        for other in {tensor.dtype for tensor in full}:
            dtype = torch.promote_types(dtype, other)
        if not (dtype.is_floating_point or dtype.is_complex) and not _holds(dtype, fill):
            raise SamplingError(
                f"PadCollate.values.{path}: {fill} does not fit that column's {dtype}. Use "
                "another, or convert the column in transform."
            )
        shape = map(max, zip(*(tensor.shape for tensor in full), strict=False))
        batch = torch.full((len(tensors), *shape), fill, dtype=dtype)
        for row, tensor in zip(batch, tensors, strict=True):
            if tensor.numel():
                row[tuple(map(slice, tensor.shape))] = tensor
        return batch

    def _lengths(self, tensors: list[torch.Tensor], path: str) -> torch.Tensor:
        lengths = list(map(len, tensors))
        if len(set(lengths)) == 1 < len({tensor.shape for tensor in tensors}):
            raise SamplingError(
                f"PadCollate: lengths are those of the first axis, but {path or 'a row'} varies "
                f"along another, as in {tuple(tensors[0].shape)}. Put time first in transform."
            )
        return torch.tensor(lengths)


def _sequence(value: Any) -> torch.Tensor | None:
    """As a tensor, if it is a list or an array of numbers."""
    if isinstance(value, torch.Tensor):
        return value if value.ndim else None
    if not isinstance(value, list | tuple | np.ndarray):
        return None
    leaf: Any = value
    while isinstance(leaf, list | tuple) and leaf:
        leaf = next((item for item in leaf if not isinstance(item, list) or item), leaf[0])
    if not isinstance(leaf, numbers.Number | list | tuple | np.ndarray | np.generic | torch.Tensor):
        return None
    try:
        array = np.array(value, order="C")
    except ValueError:
        raise SamplingError(
            f"PadCollate: {brief(value)} holds lists of several lengths. Pad those in transform."
        ) from None
    if array.dtype.kind not in "biufc" or not array.ndim:
        return None
    if not isinstance(value, np.ndarray) and array.dtype.kind == "f":
        array = array.astype(np.float32 if array.size else np.int64)
    return torch.from_numpy(array)


def _holds(dtype: torch.dtype, fill: float) -> bool:
    if dtype == torch.bool:
        return fill in (0, 1)
    return float(fill).is_integer() and torch.iinfo(dtype).min <= fill <= torch.iinfo(dtype).max


def _unnamed() -> SamplingError:
    return SamplingError(
        "PadCollate.lengths: adds keys, and these rows have none. Name their values in fields."
    )
