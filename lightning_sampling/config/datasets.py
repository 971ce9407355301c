"""What kind of thing a user's `dataset` is."""

import difflib
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from lightning_sampling.config.options import is_target
from lightning_sampling.errors import SamplingError, brief, suggestion

_MOST_IN_PAIR = 4
"""Such as features, labels, weights and groups."""


def is_a(value: object, *classes: str) -> bool:
    """By import path. A library that has not been imported has made no object."""
    paths = (path.rpartition(".") for path in classes)
    return any(isinstance(value, getattr(sys.modules.get(m), name, ())) for m, _, name in paths)


def is_frame(value: object) -> bool:
    frames = "pandas.DataFrame", "polars.DataFrame", "pyarrow.Table", "pyarrow.RecordBatch"
    return is_a(value, *frames)


def is_series(value: object) -> bool:
    series = "pandas.Series", "polars.Series", "pyarrow.Array", "pyarrow.ChunkedArray"
    return is_a(value, *series, "pandas.Index", "pandas.api.extensions.ExtensionArray")


def is_array(value: Any) -> bool:
    return is_series(value) or (is_a(value, "numpy.ndarray", "torch.Tensor") and value.ndim > 0)


def is_column(value: object) -> bool:
    return is_array(value) or isinstance(value, list | tuple | range)


def has_columns(value: object) -> bool:
    """Whether it is a mapping that could be a table. Lists of rows alone are rather splits."""
    return (
        isinstance(value, Mapping)
        and not is_target(value)
        and any(
            is_array(held)
            or (is_column(held) and held and not isinstance(held[0], Mapping | tuple))
            for held in value.values()
        )
    )


def is_bare_table(source: Mapping[Any, Any]) -> bool:
    """Whether a source's mapping holds columns, and not options.

    Of the options that give data, only `dataset` takes an array. So a mapping of arrays without
    that key is no config, unless the key is misspelt.
    """
    likeness = 0.85 if len(source) > 1 else 0.6
    names_dataset = difflib.get_close_matches("dataset", list(map(str, source)), 1, likeness)
    return bool(source) and not names_dataset and all(map(is_array, source.values()))


def column_hints(source: Mapping[Any, Any], options: list[str]) -> dict[str, str]:
    """For columns that stand where options do."""
    if "path" in source or "dataset" in source or not has_columns(source):
        return {}
    return {
        key: f"{suggestion(key, options)} If it is a column, put the columns under dataset."
        for key, value in source.items()
        if is_column(value)
    }


def doubt_of_pair(dataset: object) -> str | None:
    """`(X, y)` is a valid dataset of two rows, and hardly ever meant as one."""
    if not isinstance(dataset, list | tuple) or not 2 <= len(dataset) <= _MOST_IN_PAIR:
        return None
    if not all(isinstance(held, list) or is_array(held) or is_frame(held) for held in dataset):
        return None
    ranks = {len(getattr(held, "shape", [0])) for held in dataset}
    # A list of rows that are alike is the usual dataset.
    if len(set(map(len, dataset))) > 1 or (isinstance(dataset, list) and len(ranks) == 1):
        return None
    first = "X.to_numpy()" if is_a(dataset[0], "pandas.DataFrame", "polars.DataFrame") else "X"
    return (
        f"This {type(dataset).__name__} is read as {len(dataset)} rows, and not as columns of "
        f'{len(dataset[0]):,}. For (X, y), write {{"x": {first}, "y": y}}.'
    )


def is_stream(dataset: object) -> bool:
    """Iterable datasets inherit a `__getitem__` that does not work, so the name decides first."""
    if any(base.__name__ == "IterableDataset" for base in type(dataset).__mro__):
        return True
    return not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__"))


def is_split_mapping(dataset: object) -> bool:
    return isinstance(dataset, Mapping) and not is_target(dataset)


def check_dataset(dataset: object, where: str) -> None:
    if isinstance(dataset, Iterator) and iter(dataset) is dataset:
        raise SamplingError(
            f"{where}: {brief(dataset)} can be read only once, and training reads it many times. "
            "Give an object whose __iter__ starts anew."
        )
    if is_a(dataset, "polars.LazyFrame"):
        raise SamplingError(
            f"{where}: a LazyFrame has no rows yet, and may order them differently each time. "
            "Call collect() on it, after sort() if its query groups or joins."
        )
    is_text = isinstance(dataset, str | bytes | os.PathLike)
    if (
        is_text
        or (is_split_mapping(dataset) and not has_columns(dataset))
        or (is_stream(dataset) and not isinstance(dataset, Iterable))
    ):
        raise SamplingError(
            f"{where}: {brief(dataset)} is not a dataset. Give an object with __len__ and "
            "__getitem__, a table, an iterable or a _target_ config; for files or a Hub name, use "
            "path."
        )
