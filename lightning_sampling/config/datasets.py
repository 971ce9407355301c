"""Tell what a user's `dataset` is: a table, a stream, a mapping of splits, or no dataset."""

import difflib
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

from lightning_sampling.config.options import is_target
from lightning_sampling.errors import SamplingError, short_repr, suggest

_MOST_ARRAYS_IN_TUPLE = 4
"""The longest tuple that may be meant as columns: features, labels, weights and groups."""


def is_instance_of(value: object, *class_paths: str) -> bool:
    """Return whether a value is an instance of one of the classes with these import paths.

    Nothing is imported, since a library that has not been imported has made no object.
    """
    for path in class_paths:
        module, _, name = path.rpartition(".")
        if isinstance(value, getattr(sys.modules.get(module), name, ())):
            return True
    return False


def is_frame(value: object) -> bool:
    frames = "pandas.DataFrame", "polars.DataFrame", "pyarrow.Table", "pyarrow.RecordBatch"
    return is_instance_of(value, *frames)


def is_series(value: object) -> bool:
    series = "pandas.Series", "polars.Series", "pyarrow.Array", "pyarrow.ChunkedArray"
    return is_instance_of(value, *series, "pandas.Index", "pandas.api.extensions.ExtensionArray")


def is_array(value: Any) -> bool:
    return is_series(value) or (
        is_instance_of(value, "numpy.ndarray", "torch.Tensor") and value.ndim > 0
    )


def is_column(value: object) -> bool:
    return is_array(value) or isinstance(value, list | tuple | range)


def list_sized_objects(dataset: object) -> list[Sized]:
    """Return what a user could resize: a map-style dataset, or the lists in a mapping."""
    if isinstance(dataset, Mapping):
        return [each for each in dataset.values() if isinstance(each, list)]
    if is_instance_of(dataset, "datasets.Dataset"):
        return []
    return [dataset] if isinstance(dataset, Sized) and not is_stream(dataset) else []


def measure_lengths(dataset: object) -> tuple[int, ...]:
    """Return the length of each object that `list_sized_objects` finds."""
    return tuple(map(len, list_sized_objects(dataset)))


def has_columns(value: object) -> bool:
    """Return whether a value is a mapping that could be a table.

    A mapping that holds only lists of rows is taken for a mapping of splits.
    """
    if not isinstance(value, Mapping) or is_target(value):
        return False
    return any(
        is_array(item) or (is_column(item) and item and not isinstance(item[0], Mapping | tuple))
        for item in value.values()
    )


def is_bare_table(source: Mapping[Any, Any]) -> bool:
    """Return whether a source's mapping holds columns, and not options.

    Of the options that give data, only `dataset` takes an array. So a mapping of arrays without
    that key is no config, unless the key is misspelt.
    """
    cutoff = 0.85 if len(source) > 1 else 0.6
    names_dataset = difflib.get_close_matches("dataset", list(map(str, source)), 1, cutoff)
    return bool(source) and not names_dataset and all(map(is_array, source.values()))


def column_hints(source: Mapping[Any, Any], options: list[str]) -> dict[str, str]:
    """Return a hint for each key of a source that looks like a column among its options."""
    if "path" in source or "dataset" in source or not has_columns(source):
        return {}
    return {
        key: f"{suggest(key, options)} If it is a column, put the columns under dataset."
        for key, value in source.items()
        if is_column(value)
    }


def _describe_tuple_of_columns(dataset: object) -> str | None:
    """Say what is wrong with a dataset that looks like `(X, y)`, which would be two rows."""
    if not isinstance(dataset, list | tuple) or not 2 <= len(dataset) <= _MOST_ARRAYS_IN_TUPLE:
        return None
    if not all(isinstance(item, list) or is_array(item) or is_frame(item) for item in dataset):
        return None
    dimensions = {len(getattr(item, "shape", [0])) for item in dataset}
    # A list of rows that are alike is the usual dataset.
    if len(set(map(len, dataset))) > 1 or (isinstance(dataset, list) and len(dimensions) == 1):
        return None
    first = (
        "X.to_numpy()"
        if is_instance_of(dataset[0], "pandas.DataFrame", "polars.DataFrame")
        else "X"
    )
    return (
        f"this {type(dataset).__name__} could be {len(dataset)} rows, or columns of "
        f'{len(dataset[0]):,}. For (X, y), write {{"x": {first}, "y": y}}. For rows, give a list '
        "of dicts."
    )


def is_stream(dataset: object) -> bool:
    """Return whether a dataset lacks random access."""
    # Iterable datasets inherit a `__getitem__` that does not work, so the class decides first.
    if any(base.__name__ == "IterableDataset" for base in type(dataset).__mro__):
        return True
    return not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__"))


def is_split_mapping(dataset: object) -> bool:
    """Return whether a dataset may map split names to datasets. It may also map to columns."""
    return isinstance(dataset, Mapping) and not is_target(dataset)


def check_dataset(dataset: object, where: str) -> None:
    """Raise unless an object can be read as a dataset, more than once and in the same order."""
    if isinstance(dataset, Iterator) and iter(dataset) is dataset:
        raise SamplingError(
            f"{where}: {short_repr(dataset)} can be read only once, and training reads it many "
            "times. Give an object whose __iter__ starts anew."
        )
    if is_instance_of(dataset, "polars.LazyFrame"):
        raise SamplingError(
            f"{where}: a LazyFrame has no rows yet, and may order them differently each time. "
            "Call collect() on it, after sort() if its query groups or joins."
        )
    if problem := _describe_tuple_of_columns(dataset):
        raise SamplingError(f"{where}: {problem}")
    is_text = isinstance(dataset, str | bytes | os.PathLike)
    if (
        is_text
        or (is_split_mapping(dataset) and not has_columns(dataset))
        or (is_stream(dataset) and not isinstance(dataset, Iterable))
    ):
        raise SamplingError(
            f"{where}: {short_repr(dataset)} is not a dataset. Give an object with __len__ and "
            "__getitem__, a table, an iterable or a _target_ config; for files or a Hub name, use "
            "path."
        )
