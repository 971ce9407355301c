"""Read rows of tensors a column at a time, so that a batch needs no tensor for each row.

>>> dataset = Subset(TensorDataset(torch.arange(10), torch.ones(10, 2)), [9, 8, 7])
>>> rows = gather(dataset, np.array([2, 0]))
>>> rows.tensors[0], rows[1]
(tensor([7, 9]), (tensor(9), tensor([1., 1.])))
"""

from collections.abc import Iterator, Sequence
from itertools import repeat
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from lightning_sampling.order.integers import Ints, ints
from lightning_sampling.sources.fields import Fields

_MOST_ROW_BYTES = 1 << 14
"""Mixing columns copies them more often than stacking rows does, which pays only for small rows."""


class TensorRows(Sequence[Any]):
    """A sequence of rows that is stored as tensors. A row is a tuple, or with `keys` a dict."""

    def __init__(self, tensors: list[Tensor], keys: list[str] | None = None) -> None:
        self.tensors, self.keys = tensors, keys

    def __len__(self) -> int:
        return self.tensors[0].shape[0]

    def __iter__(self) -> Iterator[Any]:
        rows = zip(*map(Tensor.unbind, self.tensors), strict=True)
        return rows if self.keys is None else map(dict, map(zip, repeat(self.keys), rows))

    def __getitem__(self, index: int) -> Any:  # type: ignore[override]
        row = tuple(tensor[index] for tensor in self.tensors)
        return row if self.keys is None else dict(zip(self.keys, row, strict=True))

    def pick_fields(self, fields: Fields | None) -> "TensorRows | None":
        """Apply `fields`, or return None unless each field is another of the columns."""
        columns: dict[Any, Tensor] = dict(
            zip(self.keys or range(len(self.tensors)), self.tensors, strict=True)
        )
        if not fields or len(columns.keys() & set(fields.values())) < len(fields):
            return None
        return TensorRows([columns[column] for column in fields.values()], list(fields))


def interleave_rows(parts: Sequence[Sequence[Any]], places: Sequence[Ints]) -> Sequence[Any]:
    """Return the rows of several parts, each at its place. Columns that are alike stay so."""
    if len(parts) == 1:
        return parts[0]
    order = np.concatenate(places).argsort()
    columnar = [part for part in parts if type(part) is TensorRows]
    if len(columnar) == len(parts) and all(_are_alike(columnar[0], part) for part in columnar[1:]):
        by_column = zip(*[part.tensors for part in columnar], strict=True)
        return select_rows(list(map(torch.cat, by_column)), order, columnar[0].keys)
    rows = [row for part in parts for row in part]
    return [rows[index] for index in order.tolist()]


def _are_alike(first: TensorRows, second: TensorRows) -> bool:
    if first.keys != second.keys or len(first.tensors) != len(second.tensors):
        return False
    pairs = zip(first.tensors, second.tensors, strict=True)
    return all(a.dtype is b.dtype and a.shape[1:] == b.shape[1:] for a, b in pairs)


def select_rows(tensors: Sequence[Tensor], indices: Ints, keys: list[str] | None) -> TensorRows:
    """Return a copy of some rows of some columns."""
    index = torch.from_numpy(indices.copy())
    return TensorRows([tensor.index_select(0, index) for tensor in tensors], keys)


def can_select(columns: Sequence[Any]) -> bool:
    """Return whether some columns are plain tensors with small rows."""
    # `index_select` lacks the unsigned integers of more than one byte.
    lacking = torch.uint16, torch.uint32, torch.uint64
    return bool(columns) and all(
        type(column) is Tensor
        and column.is_cpu
        and column.layout is torch.strided
        and not (column.is_nested or column.dtype in lacking)
        and column.nbytes <= _MOST_ROW_BYTES * len(column)
        for column in columns
    )


def can_gather(dataset: Any) -> bool:
    """Return whether a dataset is a `TensorDataset`, or a `Subset` or `ConcatDataset` of such."""
    if _reads_as(dataset, Subset):
        return can_gather(dataset.dataset)
    if _reads_as(dataset, ConcatDataset):
        return all(map(can_gather, dataset.datasets))
    return _reads_as(dataset, TensorDataset) and can_select(dataset.tensors)


def _reads_as(dataset: Any, base: type) -> bool:
    """Return whether a dataset is of a class, and overrides neither way of reading its rows."""
    return isinstance(dataset, base) and all(
        getattr(type(dataset), name, None) is getattr(base, name, None)
        for name in ("__getitem__", "__getitems__")
    )


def gather(dataset: Any, indices: Ints) -> Sequence[Any]:
    """Return some rows of a dataset that `can_gather`.

    Nothing is kept from call to call, since a user may replace its tensors or indices.
    """
    if isinstance(dataset, Subset):
        chosen = dataset.indices
        if isinstance(chosen, Tensor | np.ndarray):
            inner = ints(np.asarray(chosen)[indices])
        else:
            inner = ints([chosen[index] for index in indices.tolist()])
        return gather(dataset.dataset, inner + (inner < 0) * len(dataset.dataset))  # type: ignore[arg-type]
    if isinstance(dataset, ConcatDataset):
        starts = ints([0, *dataset.cumulative_sizes])
        numbers = starts[1:].searchsorted(indices, "right")
        places = {n: (numbers == n).nonzero()[0] for n in set(numbers.tolist())}
        parts = [gather(dataset.datasets[n], indices[at] - starts[n]) for n, at in places.items()]
        return interleave_rows(parts, list(places.values()))
    return select_rows(dataset.tensors, indices, None)
