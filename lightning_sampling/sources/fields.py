"""Pick and rename the columns of a row, whatever kind of object it is."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from lightning_sampling.errors import SamplingError, listing
from lightning_sampling.storage.columns import Sparse

Fields = Mapping[str, str | int]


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
    return {key: _column(row, key, column) for key, column in fields.items()}


def _column(row: Any, key: str, column: str | int) -> Any:
    if isinstance(row, Mapping) and column in row:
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
