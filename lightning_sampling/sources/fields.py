"""Pick, rename and stack the columns of a row, whatever kind of object it is."""

import dataclasses
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from lightning_sampling.errors import SamplingError, brief, listing
from lightning_sampling.storage.columns import Sparse

Fields = Mapping[str, str | int | tuple[str | int, ...]]
"""By batch key, a column or the columns to stack."""

_PLAIN = {float, int, bool, type(None)}


def as_mapping(row: Any) -> Mapping[Any, Any] | None:
    """A row's named columns, if it has any."""
    if isinstance(row, Mapping):
        return row
    if dataclasses.is_dataclass(row) and not isinstance(row, type):
        return {field.name: getattr(row, field.name) for field in dataclasses.fields(row)}
    return row._asdict() if isinstance(row, tuple) and hasattr(row, "_asdict") else None


def pick(row: Any, fields: Fields | None) -> Any:
    if fields is None:
        return row
    return {
        key: _stacked(row, key, column) if isinstance(column, tuple) else _column(row, key, column)
        for key, column in fields.items()
    }


def pick_for(where: str, row: Any, column: str | int | tuple[str | int, ...]) -> Any:
    """One column for another option than `fields`, which an error then names."""
    try:
        return pick(row, {"": column})[""]
    except SamplingError as error:
        raise SamplingError(where + str(error).removeprefix("fields.")) from None


def _stacked(row: Any, key: str, columns: tuple[str | int, ...]) -> NDArray[np.float32]:
    values = [_column(row, key, column) for column in columns]
    if not _PLAIN.issuperset(map(type, values)):
        pairs = zip(columns, values, strict=True)
        return np.concatenate([_numbers(value, key, column) for column, value in pairs])
    # NumPy makes NaN of None.
    return np.array(values, np.float32)


def _numbers(value: Any, key: str, column: str | int) -> NDArray[np.float32]:
    """Text is refused even if it reads as a number, as a postcode does."""
    if isinstance(value, torch.Tensor) and not value.is_complex():
        value = value.detach().float().cpu().numpy()
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        return value.astype(np.float32).reshape(-1)
    if value is None or isinstance(value, int | float | Decimal):
        return np.array([value], np.float32)
    if isinstance(value, list | tuple):
        if _PLAIN.issuperset(map(type, value)):
            return np.array(value, np.float32)
        return np.concatenate([_numbers(item, key, column) for item in value])
    raise SamplingError(
        f"fields.{key}: the column {column!r} holds {'the text ' * isinstance(value, str)}"
        f"{brief(value, 40)}, and only numbers stack. Give it a key of its own, or make numbers "
        "of it in map."
    )


def _column(row: Any, key: str, column: str | int) -> Any:
    if (type(row) is dict or isinstance(row, Mapping)) and column in row:
        return row[column]
    value = row
    for step in str(column).split(".") if column != "." else ():
        named = as_mapping(value)
        if value is None:
            break
        if named is not None and (step in named or isinstance(named, Sparse)):
            value = named[step]
        elif step.lstrip("-").isdigit() and not isinstance(value, Mapping | str | bytes):
            try:
                value = value[int(step)]
            except (IndexError, TypeError):
                raise _missing(key, column, value) from None
        elif named is None and hasattr(value, "__dict__") and hasattr(value, step):
            value = getattr(value, step)
        else:
            raise _missing(key, column, value)
    return value


def _missing(key: str, column: str | int, holder: Any) -> SamplingError:
    named = as_mapping(holder)
    if named is not None:
        has = f"the columns {listing(named, 40)}"
    elif isinstance(holder, list | tuple):
        has = f"a {type(holder).__name__} of {len(holder)}, with positions from 0"
    else:
        has = f"a single {type(holder).__name__}, which '.' picks"
    return SamplingError(
        f"fields.{key}: there is no column {column!r}, only {has}. Name one of them."
    )
