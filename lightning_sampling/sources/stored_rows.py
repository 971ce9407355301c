"""Find out what a map-style dataset stores for a row, without running the user's code.

That code may be random or slow, or may open a connection that only a worker should hold.

>>> read = stored_row_reader(Subset(["a", "b", "c"], [2, 0]))
>>> read(0), read(1)
('c', 'a')
"""

import os
from bisect import bisect_right
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset, TensorDataset

_SEQUENCES = (list, tuple, range, np.ndarray, torch.Tensor)
PLAIN_CONTAINERS = (*_SEQUENCES, TensorDataset)
"""The datasets that run none of the user's code when a row is read."""


class ListedValues(list[Any]):
    """The entries that a custom dataset's own lists have for a row.

    Other entries show that the data has changed. Equal ones do not prove that a row is the same.
    """


def stored_row_reader(dataset: Any) -> Callable[[int], Any]:
    """Return a function from a row's number to the row, its media file or its `ListedValues`."""
    if type(dataset) in PLAIN_CONTAINERS:
        return dataset.__getitem__  # type: ignore[no-any-return]
    if type(dataset) is Subset:
        read = stored_row_reader(dataset.dataset)
        return lambda number: read(int(dataset.indices[number]))
    if type(dataset) is ConcatDataset:
        readers, firsts = (
            [*map(stored_row_reader, dataset.datasets)],
            [0, *dataset.cumulative_sizes],
        )

        def read_member(number: int) -> Any:
            member = bisect_right(firsts, number) - 1
            return readers[member](number - firsts[member])

        return read_member
    lists = {
        name: value
        for name, value in sorted(getattr(dataset, "__dict__", {}).items())
        if type(value) in _SEQUENCES and getattr(value, "shape", None) != ()
        if len(value) == len(dataset)
    }
    if _is_list_of_files(samples := lists.get("samples", [])):
        return lambda number: {"bytes": None, "path": os.fspath(samples[number][0])}
    return lambda number: ListedValues(value[number] for value in lists.values())


def _is_list_of_files(samples: Any) -> bool:
    """Return whether a value holds `(path, label)` pairs, as in torchvision's `ImageFolder`."""
    if not (type(samples) is list and samples and type(samples[0]) is tuple):
        return False
    path, *labels = samples[0] or [None]
    return len(labels) == 1 and isinstance(path, str | os.PathLike) and os.path.isfile(path)
