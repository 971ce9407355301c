"""Turn Python rows into Arrow columns, and lose nothing.

Values that Arrow would refuse or garble (tensors, tuples, mixed types) are pickled into their
column. Values that it merely promotes (7 beside 2.5, a mapping that lacks a key) are kept both
ways: in a uniform column for batches, and pickled in an exact column for users' functions.

>>> batch = to_arrow([{"n": 7}, {"n": 2.5}])
>>> batch["n"].to_pylist(), pickle.loads(batch[EXACT_PREFIX + "n"][0].as_py())
([7.0, 2.5], 7)
"""

import io
import pickle
from collections.abc import Iterable
from enum import IntEnum
from itertools import chain
from typing import Any

import pyarrow as pa
import torch

WHOLE_ROW = "\0row"
"""The name of the column for rows that are pickled whole."""
EXACT_PREFIX = "\0exact "
"""This and a promoted column's name make the name of the column with its exact values."""
MOST_SPARE_KEYS = 256
"""If the mean row lacks more keys than this, the keys are data and do not become columns."""
ARROW_ERRORS = (pa.ArrowException, OverflowError, UnicodeError)

_PICKLED = {b"lightning_sampling": b"pickled"}
_MOST_DEPTH = 30
"""Arrow's files allow 64 levels of nesting."""


class _Fit(IntEnum):
    """How well Arrow holds some values, from worst to best."""

    NONE = 0
    PROMOTED = 1
    EXACT = 2


class Sparse(dict[str, Any]):
    """A mapping that lacks keys which others in its column have. Those keys read as None."""

    def __missing__(self, key: str) -> None:
        return None


def to_arrow(rows: list[Any]) -> pa.RecordBatch:
    """Return rows as a batch with a column for each key, or else with each row pickled whole."""
    names = _union_of_keys(rows) if set(map(type, rows)) == {dict} else []
    columns: list[tuple[pa.Field, pa.Array]] = []
    if not names or len(names) > sum(map(len, rows)) / len(rows) + MOST_SPARE_KEYS:
        # The tuple tells a row that is None from a missing value.
        wrapped = ((Sparse(row) if names else row,) for row in rows)
        columns.append((pickled_field(WHOLE_ROW), pickle_column(wrapped)))
    else:
        for name in names:
            columns += _make_columns(name, [row.get(name) for row in rows])
    fields, arrays = zip(*columns, strict=True)
    return pa.record_batch(list(arrays), schema=pa.schema(fields))


def is_pickled(field: pa.Field) -> bool:
    return bool(field.metadata == _PICKLED)


def has_promotions(schema: pa.Schema) -> bool:
    """Return whether a schema has a column whose one type changes some of its values."""
    return any(name.startswith(EXACT_PREFIX) for name in schema.names)


def pickled_field(name: str) -> pa.Field:
    return pa.field(name, pa.large_binary(), metadata=_PICKLED)


def pickle_column(values: Iterable[Any]) -> pa.Array:
    """Return a column of pickles, in which None stays null."""
    return pa.array(
        [None if value is None else _pickle_value(value) for value in values], pa.large_binary()
    )


def pickle_changed(values: list[Any], uniform: pa.Array) -> pa.Array:
    """Return the exact column: a pickle of each value that `uniform` has changed, else null."""
    pairs = zip(values, uniform.to_pylist(), strict=True)
    return pickle_column(None if _is_identical(value, stored) else value for value, stored in pairs)


def restore_exact(exact: Any, uniform: Any) -> Any:
    """Return an exact value, with `Sparse` for each mapping that lacks keys of its uniform one."""
    if not (isinstance(exact, dict) and isinstance(uniform, dict)):
        return exact
    inner = {key: restore_exact(value, uniform.get(key)) for key, value in exact.items()}
    return Sparse(inner) if len(inner) < len(uniform) else type(exact)(inner)


class _Pickler(pickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        # A row that is a view would carry the whole dataset's storage with it.
        if type(obj) is torch.Tensor and obj.layout == torch.strided:
            copy: Any = obj.detach().clone()
            return copy.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        return NotImplemented


def _pickle_value(value: Any) -> bytes:
    buffer = io.BytesIO()
    _Pickler(buffer).dump(value)
    return buffer.getvalue()


def _make_columns(name: str, values: list[Any]) -> list[tuple[pa.Field, pa.Array]]:
    """Return the column for these values, followed by its exact column if it needs one."""
    try:
        array = pa.array(values) if (fit := _judge_fit(values)) else None
    except ARROW_ERRORS:
        array = None
    if array is None:
        return [(pickled_field(name), pickle_column(values))]
    uniform = pa.field(name, array.type), array
    if fit == _Fit.EXACT:
        return [uniform]
    return [uniform, (pickled_field(EXACT_PREFIX + name), pickle_changed(values, array))]


def _union_of_keys(mappings: list[Any]) -> list[str]:
    """Return all keys in the order in which they first come, or none unless all are text."""
    keys = list(dict.fromkeys(chain.from_iterable(mappings)))
    return keys if set(map(type, keys)) <= {str} else []


def _judge_fit(values: list[Any], in_list: bool = False, depth: int = 0) -> _Fit:
    """Return whether an Arrow column can hold these values exactly, promoted, or not at all."""
    kinds = set(map(type, values)) - {type(None)}
    if depth > _MOST_DEPTH:
        return _Fit.NONE
    if kinds == {list}:
        return _judge_fit(list(chain.from_iterable(filter(None, values))), True, depth + 1)
    if kinds and kinds <= {dict, Sparse}:
        mappings = [value for value in values if value is not None]
        has_same_keys = kinds == {dict} and len(set(map(tuple, mappings))) == 1
        keys = _union_of_keys(mappings)
        if not 0 < len(keys) <= MOST_SPARE_KEYS or (in_list and not has_same_keys):
            return _Fit.NONE
        fit = min(_judge_fit([m.get(key) for m in mappings], in_list, depth + 1) for key in keys)
        if fit == _Fit.PROMOTED and in_list:
            # Mappings in lists are turns and tool calls, which make no tensor and stay exact.
            return _Fit.NONE
        return fit if has_same_keys else min(fit, _Fit.PROMOTED)
    if kinds == {int, float}:
        return _Fit.PROMOTED
    return _Fit.EXACT if kinds in (set(), {int}, {float}, {str}, {bool}, {bytes}) else _Fit.NONE


def _is_identical(value: Any, stored: Any) -> bool:
    """Return whether a stored value has kept all its types, and the order of its keys."""
    if type(value) is not type(stored):
        return False
    if type(value) is dict:
        has_same_keys = list(value) == list(stored)
        return has_same_keys and all(map(_is_identical, value.values(), stored.values()))
    return type(value) is not list or all(map(_is_identical, value, stored))


def is_number(arrow_type: pa.DataType) -> bool:
    """Return whether an Arrow type holds integers, floats or booleans."""
    kinds = pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean
    return any(is_kind(arrow_type) for is_kind in kinds)
