"""Class labels: which columns name their classes, and giving a row other numbers for them."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import datasets
import numpy as np
import torch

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
        return declared_in(dataset.features)
    # How torchvision's datasets name the classes of their (image, label) rows.
    numbers = getattr(dataset, "class_to_idx", None)
    if not isinstance(numbers, Mapping) or getattr(dataset, "target_transform", None):
        return {}
    names = sorted(numbers, key=numbers.__getitem__)
    is_list = [numbers[name] for name in names] == list(range(len(names)))
    return {(1,): list(map(str, names))} if is_list else {}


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
