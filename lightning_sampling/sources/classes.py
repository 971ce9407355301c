"""Class labels: which columns name their classes, and giving a row other numbers for them."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import datasets
import numpy as np
import torch
from torch.utils.data import Subset

from lightning_sampling.sources.randomness import borrowed

_PROBED_ROWS = 32
_MOST_LABELS = 1 << 14
"""An array with more values is a picture or a sound."""
_UNLABELLED = {-1, -100}

Column = tuple[str | int, ...]
"""The keys or positions that lead to it in a row. Lists are passed through."""
Classes = dict[Column, list[str]]


def declared_in(feature: Any, column: Column = ()) -> Classes:
    """In a Hugging Face dataset's features."""
    if isinstance(feature, datasets.ClassLabel):
        return {column: list(feature.names)}
    if isinstance(feature, Mapping):
        inner = (declared_in(held, (*column, key)) for key, held in feature.items())
        return {path: names for classes in inner for path, names in classes.items()}
    return declared_in(feature.feature, column) if hasattr(feature, "feature") else {}


def classes_of(dataset: Any) -> Classes:
    if isinstance(dataset, datasets.Dataset | datasets.IterableDataset):
        declared = declared_in(dataset.features).items()
        return {column: names for column, names in declared if not _is_reset(dataset, column)}
    if isinstance(dataset, Subset):
        return classes_of(dataset.dataset)
    # How torchvision's datasets name the classes of their (image, label) rows.
    numbers = getattr(dataset, "class_to_idx", None)
    if not isinstance(numbers, Mapping) or getattr(dataset, "target_transform", None):
        return {}
    names = sorted(numbers, key=numbers.__getitem__)
    is_list = [numbers[name] for name in names] == list(range(len(names)))
    return {(1,): list(map(str, names))} if is_list else {}


def _is_reset(dataset: Any, column: Column) -> bool:
    """Whether the dataset's own `with_transform` gives the column other numbers."""
    if not isinstance(dataset, datasets.Dataset) or dataset.format["type"] != "custom":
        return False
    some = list(range(0, len(dataset), max(len(dataset) // _PROBED_ROWS, 1)))
    stored = dataset.with_format(None, columns=[column[0]]).__getitems__(some)
    with borrowed(0):
        given = list(labels_in(dataset.__getitems__(some), column))
    return bool(given) and given != list(labels_in(stored, column))


class Renumbering(NamedTuple):
    column: Column
    numbers: list[int]
    """By a class's own number. Other values, such as -1 for no label, stay."""

    def __call__(self, row: Any) -> Any:
        return self._changed(row, self.column)

    def _changed(self, value: Any, steps: Column) -> Any:
        if steps and isinstance(value, Mapping) and steps[0] in value:
            return {**value, steps[0]: self._changed(value[steps[0]], steps[1:])}
        if steps and type(value) is tuple:
            cells = enumerate(value)
            return tuple(self._changed(v, steps[1:]) if at == steps[0] else v for at, v in cells)
        if isinstance(value, list):
            return [self._changed(item, steps) for item in value]
        if isinstance(value, torch.Tensor):
            return value.new_tensor(self._changed(value.tolist(), steps))
        if isinstance(value, np.ndarray | np.generic):
            return np.asarray(self._changed(value.tolist(), steps), value.dtype)[()]
        is_class = not steps and type(value) is int and 0 <= value < len(self.numbers)
        return self.numbers[value] if is_class else value


def labels_in(value: Any, steps: Column) -> Iterator[Any]:
    if steps and isinstance(value, Mapping) and steps[0] in value:
        yield from labels_in(value[steps[0]], steps[1:])
    elif steps and type(value) is tuple and steps[0] in range(len(value)):
        yield from labels_in(value[int(steps[0])], steps[1:])
    elif isinstance(value, list):
        yield from (label for item in value for label in labels_in(item, steps))
    elif hasattr(value, "tolist"):
        yield from labels_in(value.tolist(), steps)
    elif not steps:
        yield value


def columns_of(value: Any, number: int, column: Column = ()) -> set[Column]:
    """Those of a row in which every label is this number."""
    if isinstance(value, Mapping) or type(value) is tuple:
        cells = value.items() if isinstance(value, Mapping) else enumerate(value)
        return {found for key, cell in cells for found in columns_of(cell, number, (*column, key))}
    if isinstance(value, list) and value and all(isinstance(item, Mapping) for item in value):
        return set.intersection(*(columns_of(item, number, column) for item in value))
    if math.prod(getattr(value, "shape", ())) > _MOST_LABELS:
        return set()
    labels = list(labels_in(value, ()))
    is_whole = all(type(label) is int for label in labels)
    return {column} if is_whole and set(labels) - _UNLABELLED == {number} else set()
