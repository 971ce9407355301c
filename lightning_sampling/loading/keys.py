"""Which columns of a table make each key of a gathered batch, and how."""

from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch

from lightning_sampling.sources.fields import Fields
from lightning_sampling.storage.rows import ArrowView


class Key(NamedTuple):
    name: str
    stacked: int
    """How many columns it stacks, or 0 if it is one as that is."""
    dtype: Any
    """The name of the dtype that it keeps, if any."""


def keys_of(
    view: ArrowView, fields: Fields | None, kept: list[str] | None
) -> tuple[tuple[Key, ...], list[str]]:
    """And their columns in turn. Both are empty unless the view has all of those."""
    named = fields or {name: name for name in view.all_columns}
    keys, columns = [], list[str]()
    for name in kept or named:
        if (given := named.get(name)) is None:
            return (), []
        if isinstance(given, tuple):
            keys.append(Key(name, len(given), None))
            columns += map(str, given)
        else:
            keys.append(Key(name, 0, view.dtypes.get(str(given))))
            columns.append(str(given))
    return (tuple(keys), columns) if set(columns) <= set(view.table.column_names) else ((), [])


def stacked_among(keys: Sequence[Key]) -> set[int]:
    """The numbers of the columns that are stacked."""
    flags = (key.stacked for key in keys for _ in range(key.stacked or 1))
    return {number for number, is_stacked in enumerate(flags) if is_stacked}


def batch_of(keys: Sequence[Key], columns: list[Any]) -> dict[str, Any] | None:
    """None if text would be stacked, for which the plain path has the error."""
    batch, left = dict[str, Any](), iter(columns)
    for name, stacked, dtype in keys:
        if stacked:
            parts = list(islice(left, stacked))
            if list in map(type, parts):
                return None
            batch[name] = torch.from_numpy(np.column_stack(parts).astype(np.float32))
        elif isinstance(column := next(left), list):
            batch[name] = column
        else:
            batch[name] = torch.from_numpy(column.astype(dtype, copy=False) if dtype else column)
    return batch
