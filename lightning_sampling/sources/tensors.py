"""Read rows of tensors a column at a time, so that a batch needs no tensor for each row.

>>> dataset = Subset(TensorDataset(torch.arange(10), torch.ones(10, 2)), [9, 8, 7])
>>> describe_columns(dataset)
((torch.int64, ()), (torch.float32, (2,)))
>>> gather(dataset, np.array([2, 0]))[0]
tensor([7, 9])
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from lightning_sampling.order.integers import Ints, ints

Columns = tuple[tuple[torch.dtype, tuple[int, ...]], ...]
"""The dtype of each column, and the shape of one of its rows."""

GATHER_ERRORS = IndexError, RuntimeError
"""What `gather` raises for a wrong index in a `Subset`. Reading row by row then names that."""

_MOST_ROW_BYTES = 1 << 14
"""Mixing columns copies them more often than stacking rows does, which pays only for small rows."""
_UNSUPPORTED_DTYPES = torch.uint16, torch.uint32, torch.uint64
"""`index_select` lacks these."""


def describe_columns(dataset: Any) -> Columns | None:
    """Return a dataset's columns if `gather` can read it.

    That needs a `TensorDataset` with small rows, or a `Subset` or `ConcatDataset` of such.
    """
    if _reads_as(dataset, Subset):
        return describe_columns(dataset.dataset)
    if _reads_as(dataset, ConcatDataset):
        distinct = set(map(describe_columns, dataset.datasets))
        return distinct.pop() if len(distinct) == 1 else None
    if _reads_as(dataset, TensorDataset) and all(map(_can_select, dataset.tensors)):
        return tuple((each.dtype, tuple(each.shape[1:])) for each in dataset.tensors) or None
    return None


def _reads_as(dataset: Any, base: type) -> bool:
    """Return whether a dataset is of a class, and overrides neither way of reading its rows."""
    return isinstance(dataset, base) and all(
        getattr(type(dataset), name, None) is getattr(base, name, None)
        for name in ("__getitem__", "__getitems__")
    )


def _can_select(column: Any) -> bool:
    if type(column) is not Tensor or column.layout is not torch.strided or column.is_nested:
        return False
    is_small = column.nbytes <= _MOST_ROW_BYTES * len(column)
    return is_small and column.is_cpu and column.dtype not in _UNSUPPORTED_DTYPES


def gather(dataset: Any, indices: Ints) -> list[Tensor]:
    """Return a copy of some rows of each of a dataset's columns.

    Nothing is kept from call to call, since a user may replace its tensors or indices.
    """
    if isinstance(dataset, TensorDataset):
        index = torch.from_numpy(indices.copy())
        return [tensor.index_select(0, index) for tensor in dataset.tensors]
    if isinstance(dataset, ConcatDataset):
        starts = ints([0, *dataset.cumulative_sizes])
        numbers = starts[1:].searchsorted(indices, "right")
        return gather_from(dataset.datasets, numbers, indices - starts[numbers])
    if isinstance(chosen := dataset.indices, Tensor | np.ndarray):
        inner = ints(np.asarray(chosen)[indices])
    else:
        inner = ints([chosen[index] for index in indices.tolist()])
    inner[inner < 0] += len(dataset.dataset)
    return gather(dataset.dataset, inner)


def gather_from(
    datasets: Sequence[Any] | Mapping[int, Any], numbers: Ints, indices: Ints
) -> list[Tensor]:
    """Gather the row `indices[i]` of the dataset `numbers[i]` for each i. All have like columns."""
    listed = numbers.tolist()
    if listed.count(listed[0]) == len(listed):
        return gather(datasets[listed[0]], indices)
    order, parts, begin = numbers.argsort(kind="stable"), [], 0
    indices = indices[order]
    for number in sorted(set(listed)):
        end = begin + listed.count(number)
        parts.append(gather(datasets[number], indices[begin:end]))
        begin = end
    places = torch.from_numpy(order.argsort())
    return [torch.cat(column).index_select(0, places) for column in zip(*parts, strict=True)]
