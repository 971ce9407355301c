"""Apply `fields`: pick, rename and stack the columns of a row, whatever kind of object it is.

>>> row = pick({"a": 1, "b": {"c": [2, None]}}, {"x": ("a", "b.c"), "y": "b.c.0"})
>>> row["x"].tolist(), row["y"]
([1.0, 2.0, nan], 2)
"""

import dataclasses
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from lightning_sampling.cache.columns import Sparse
from lightning_sampling.errors import SamplingError, join_names, short_repr

Fields = Mapping[str, str | int | tuple[str | int, ...]]
"""Maps each key of a batch to a column, or to a tuple of columns to stack."""

LARGEST_EXACT_FLOAT32 = 1 << 24
_NUMBER_OR_NULL = {float, int, bool, type(None)}
_PLAIN_VALUES = _NUMBER_OR_NULL | {str, bytes, list, tuple}


def as_mapping(row: Any) -> Mapping[Any, Any] | None:
    """Return the columns of a mapping, dataclass or named tuple, and None for any other row."""
    if type(row) in _PLAIN_VALUES:
        return None
    if isinstance(row, Mapping):
        return row
    if dataclasses.is_dataclass(row) and not isinstance(row, type):
        return {field.name: getattr(row, field.name) for field in dataclasses.fields(row)}
    return row._asdict() if isinstance(row, tuple) and hasattr(row, "_asdict") else None


def pick(row: Any, fields: Fields | None) -> Any:
    """Return a dict with the keys of `fields`, or the row itself if there are no fields."""
    if fields is None:
        return row
    return {
        key: _stack(row, key, column) if isinstance(column, tuple) else _look_up(row, key, column)
        for key, column in fields.items()
    }


def pick_column(where: str, row: Any, column: str | int | tuple[str | int, ...]) -> Any:
    """Return one column of a row for an option other than `fields`. An error names `where`."""
    try:
        return pick(row, {"": column})[""]
    except SamplingError as error:
        raise SamplingError(where + str(error).removeprefix("fields.")) from None


def stack_columns(columns: Sequence[NDArray[Any]]) -> NDArray[np.float32]:
    """Stack whole columns of numbers side by side, as `pick` stacks them in each row."""
    # An integer in a row is also rounded to float64 first.
    return np.column_stack(columns).astype(np.float64, copy=False).astype(np.float32)


def _stack(row: Any, key: str, columns: tuple[str | int, ...]) -> NDArray[np.float32]:
    """Return the numbers of several columns as one float32 vector, with NaN for each null."""
    values = [_look_up(row, key, column) for column in columns]
    if _NUMBER_OR_NULL.issuperset(map(type, values)):
        return _to_float32(values, key)
    pairs = zip(columns, values, strict=True)
    return np.concatenate([_flatten(value, key, column) for column, value in pairs])


def _to_float32(values: Sequence[Any], key: str) -> NDArray[np.float32]:
    vector = np.array(values, np.float32)
    for index in np.flatnonzero(np.abs(vector) >= LARGEST_EXACT_FLOAT32).tolist():
        if type(values[index]) is int and values[index] != float(vector[index]):
            raise SamplingError(rounded_integer_problem(key, values[index]))
    return vector


def rounded_integer_problem(key: str, value: int) -> str:
    return (
        f"fields.{key}: stacks the integer {value}, which float32 would round. Give its column a "
        "key of its own, or scale it or make a float of it in map."
    )


def _flatten(value: Any, key: str, column: str | int) -> NDArray[np.float32]:
    """Return a value's numbers as a vector. Text is refused, even a postcode that looks numeric."""
    if isinstance(value, torch.Tensor) and not value.is_complex():
        value = (value.detach().float() if value.is_floating_point() else value).cpu().numpy()
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        if value.dtype.kind in "iu" and value.dtype.itemsize > 2:
            return _to_float32(value.reshape(-1).tolist(), key)
        return value.astype(np.float32).reshape(-1)
    if value is None or isinstance(value, int | float | Decimal):
        return _to_float32([value], key)
    if isinstance(value, list | tuple):
        if _NUMBER_OR_NULL.issuperset(map(type, value)):
            return _to_float32(value, key)
        return np.concatenate([_flatten(item, key, column) for item in value])
    shown = f"the text {short_repr(value, 40)}" if isinstance(value, str) else short_repr(value, 40)
    raise SamplingError(
        f"fields.{key}: the column {column!r} holds {shown}, and only numbers stack. Give it a key "
        "of its own, or make numbers of it in map."
    )


def _look_up(row: Any, key: str, column: str | int) -> Any:
    """Return the value at a name, a position or a dotted path. The path "." is the whole row.

    A path that passes through a null gives None.
    """
    # The test for a dict is much quicker than that for any mapping, and this runs for every cell.
    if (type(row) is dict or isinstance(row, Mapping)) and column in row:
        return row[column]
    if column == ".":
        return row
    value = row
    steps = str(column).split(".")
    while steps:
        if value is None:
            break
        mapping = as_mapping(value)
        # A key may have dots of its own, as WebDataset's `info.json` has.
        names = (".".join(steps[:end]) for end in range(1, len(steps) + 1))
        step = next((name for name in names if name in (mapping or ())), steps[0])
        del steps[: step.count(".") + 1]
        if mapping is not None and (step in mapping or isinstance(mapping, Sparse)):
            value = mapping[step]
        elif step.lstrip("-").isdigit() and not isinstance(value, Mapping | str | bytes):
            try:
                value = value[int(step)]
            except (IndexError, TypeError):
                raise _no_column_error(key, column, value) from None
        elif mapping is None and hasattr(value, "__dict__") and hasattr(value, step):
            value = getattr(value, step)
        else:
            raise _no_column_error(key, column, value)
    return value


def _no_column_error(key: str, column: str | int, container: Any) -> SamplingError:
    mapping = as_mapping(container)
    if mapping is not None:
        found = f"the columns {join_names(mapping, 40)}"
    elif isinstance(container, list | tuple):
        found = f"a {type(container).__name__} of {len(container)}, with positions from 0"
    else:
        found = f"a single {type(container).__name__}, which '.' picks"
    return SamplingError(
        f"fields.{key}: there is no column {column!r}, only {found}. Name one of them."
    )
