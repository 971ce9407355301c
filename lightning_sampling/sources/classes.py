"""Find the columns that hold class labels, and give those labels other numbers.

>>> renumber = Renumbering(("objects", "kind"), {0: 2, "dog": 0})
>>> renumber({"objects": [{"kind": 0}, {"kind": "dog"}, {"kind": -1}]})
{'objects': [{'kind': 2}, {'kind': 0}, {'kind': -1}]}
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Subset

from lightning_sampling.config.datasets import is_instance_of
from lightning_sampling.errors import SamplingError, short_repr
from lightning_sampling.sources.randomness import fork_generators

_PROBED_ROWS = 32
_MOST_LABELS_IN_ARRAY = 1 << 14
"""An array with more values than this is taken for a picture or a sound."""
_UNLABELLED = {-1, -100}

Column = tuple[str | int, ...]
"""The keys or tuple positions that lead to a value in a row. They apply to each item of a list."""
Classes = dict[Column, list[str]]
"""The names of the classes by number, for each column that holds labels."""


def classes_in_features(feature: Any, column: Column = ()) -> Classes:
    """Return the classes that the features of a Hugging Face dataset declare, at any depth."""
    if is_instance_of(feature, "datasets.ClassLabel"):
        return {column: list(feature.names)}
    if isinstance(feature, Mapping):
        inner = (classes_in_features(child, (*column, key)) for key, child in feature.items())
        return {path: names for classes in inner for path, names in classes.items()}
    return classes_in_features(feature.feature, column) if hasattr(feature, "feature") else {}


def find_classes(dataset: Any) -> Classes:
    """Return the classes that a Hugging Face or torchvision dataset names."""
    if is_instance_of(dataset, "datasets.Dataset", "datasets.IterableDataset"):
        declared = classes_in_features(dataset.features).items()
        return {
            column: names
            for column, names in declared
            if not _transform_changes_labels(dataset, column)
        }
    if isinstance(dataset, Subset):
        return find_classes(dataset.dataset)
    # This is how torchvision's datasets name the classes of their (image, label) rows.
    numbers = getattr(dataset, "class_to_idx", None)
    if not isinstance(numbers, Mapping) or getattr(dataset, "target_transform", None):
        return {}
    names = sorted(numbers, key=numbers.__getitem__)
    is_consecutive = [numbers[name] for name in names] == list(range(len(names)))
    return {(1,): list(map(str, names))} if is_consecutive else {}


def _transform_changes_labels(dataset: Any, column: Column) -> bool:
    """Return whether the dataset's own `with_transform` gives the column other numbers."""
    if not is_instance_of(dataset, "datasets.Dataset") or dataset.format["type"] != "custom":
        return False
    indices = list(range(0, len(dataset), max(len(dataset) // _PROBED_ROWS, 1)))
    stored = dataset.with_format(None, columns=[column[0]]).__getitems__(indices)
    with fork_generators(0):
        given = list(iter_labels(dataset.__getitems__(indices), column))
    return bool(given) and given != list(iter_labels(stored, column))


class Renumbering(NamedTuple):
    """A function that returns a row with other numbers for the labels in one column."""

    column: Column
    numbers: Mapping[Any, int]
    """The new number for each old number or name. Other values, such as -1 for no label, stay."""
    is_strict: bool = False
    """Whether a name, or a number from 0 on, is an error if it has no new number."""

    def __call__(self, row: Any) -> Any:
        return self._renumber(row, self.column)

    def _renumber(self, value: Any, path: Column) -> Any:
        if path and isinstance(value, Mapping) and path[0] in value:
            return {**value, path[0]: self._renumber(value[path[0]], path[1:])}
        if path and type(value) is tuple:
            cells = enumerate(value)
            return tuple(self._renumber(v, path[1:]) if at == path[0] else v for at, v in cells)
        if isinstance(value, list):
            return [self._renumber(item, path) for item in value]
        if isinstance(value, torch.Tensor):
            return value.new_tensor(self._renumber(value.tolist(), path))
        if isinstance(value, np.ndarray | np.generic):
            dtype = value.dtype if value.dtype.kind in "biuf" else None
            return np.asarray(self._renumber(value.tolist(), path), dtype)[()]
        if path or type(value) not in (int, str):
            return value
        is_label = isinstance(value, str) or value >= 0
        if self.is_strict and is_label and value not in self.numbers:
            raise SamplingError(
                f"has the label {short_repr(value)} in {self.column[-1]}, which is none of the "
                "classes. Add it to classes, or leave the row out with filter."
            )
        return self.numbers.get(value, value)


def iter_labels(value: Any, path: Column) -> Iterator[Any]:
    """Yield each label that a row has in a column, also from lists and arrays."""
    if path and isinstance(value, Mapping) and path[0] in value:
        yield from iter_labels(value[path[0]], path[1:])
    elif path and type(value) is tuple and path[0] in range(len(value)):
        yield from iter_labels(value[int(path[0])], path[1:])
    elif isinstance(value, list):
        yield from (label for item in value for label in iter_labels(item, path))
    elif hasattr(value, "tolist"):
        yield from iter_labels(value.tolist(), path)
    elif not path:
        yield value


def find_label_columns(value: Any, number: int, column: Column = ()) -> set[Column]:
    """Return the columns of a row in which every label is `number`, apart from missing ones."""
    if isinstance(value, Mapping) or type(value) is tuple:
        cells = value.items() if isinstance(value, Mapping) else enumerate(value)
        return {
            found
            for key, cell in cells
            for found in find_label_columns(cell, number, (*column, key))
        }
    if isinstance(value, list) and value and all(isinstance(item, Mapping) for item in value):
        return set.intersection(*(find_label_columns(item, number, column) for item in value))
    if math.prod(getattr(value, "shape", ())) > _MOST_LABELS_IN_ARRAY:
        return set()
    labels = list(iter_labels(value, ()))
    are_integers = all(type(label) is int for label in labels)
    return {column} if are_integers and set(labels) - _UNLABELLED == {number} else set()
