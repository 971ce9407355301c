"""Python values as Arrow columns, with nothing lost.

Values that Arrow would refuse or garble (tensors, tuples, mixed types) are pickled into their
column. Those that it merely evens out (7 beside 2.5, a mapping that lacks a key) are kept both
ways: in a uniform column for batches, and pickled in a second column for users' functions.
"""

import io
import pickle
from collections.abc import Iterable
from enum import IntEnum
from itertools import chain
from typing import Any

import pyarrow as pa
import torch

WHOLE_ROW, EXACT = "\0row", "\0exact "
"""The column of rows that are pickled whole, and the prefix of a second column."""
MOST_SPARE_KEYS = 256
"""If a mean row lacks more, the keys are data, and columns would cost rows times keys."""
ARROW_ERRORS = (pa.ArrowException, OverflowError, UnicodeError)

_PICKLED = {b"lightning_sampling": b"pickled"}
_MOST_DEPTH = 30
"""Arrow's files take 64 levels."""


class _Fit(IntEnum):
    NONE, EVENED, EXACT = range(3)


class Sparse(dict[str, Any]):
    """A mapping that lacks keys which others like it have. Those read as None."""

    def __missing__(self, key: str) -> None:
        return None


def to_arrow(rows: list[Any]) -> pa.RecordBatch:
    names = _keys(rows) if set(map(type, rows)) == {dict} else []
    columns: list[tuple[pa.Field, pa.Array]] = []
    if not names or len(names) > sum(map(len, rows)) / len(rows) + MOST_SPARE_KEYS:
        wholes = ((Sparse(row) if names else row,) for row in rows)
        columns.append((pickled_field(WHOLE_ROW), pickles(wholes)))
    else:
        for name in names:
            columns += _columns(name, [row.get(name) for row in rows])
    fields, arrays = zip(*columns, strict=True)
    return pa.record_batch(list(arrays), schema=pa.schema(fields))


def is_pickled(field: pa.Field) -> bool:
    return bool(field.metadata == _PICKLED)


def pickled_field(name: str) -> pa.Field:
    return pa.field(name, pa.large_binary(), metadata=_PICKLED)


def pickles(values: Iterable[Any]) -> pa.Array:
    return pa.array(
        [None if value is None else dumps(value) for value in values], pa.large_binary()
    )


def exact_pickles(values: list[Any], uniform: pa.Array) -> pa.Array:
    """Of those values that the uniform column has changed."""
    pairs = zip(values, uniform.to_pylist(), strict=True)
    return pickles(None if _is_alike(value, stored) else value for value, stored in pairs)


def as_written(exact: Any, uniform: Any) -> Any:
    if not (isinstance(exact, dict) and isinstance(uniform, dict)):
        return exact
    inner = {key: as_written(value, uniform.get(key)) for key, value in exact.items()}
    return Sparse(inner) if len(inner) < len(uniform) else type(exact)(inner)


class _Pickler(pickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        # A row that is a view would carry the whole dataset's storage with it.
        if type(obj) is torch.Tensor and obj.layout == torch.strided:
            copy: Any = obj.detach().clone()
            return copy.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        return NotImplemented


def dumps(value: Any) -> bytes:
    buffer = io.BytesIO()
    _Pickler(buffer).dump(value)
    return buffer.getvalue()


def _columns(name: str, values: list[Any]) -> list[tuple[pa.Field, pa.Array]]:
    try:
        array = pa.array(values) if (fit := _fit(values)) else None
    except ARROW_ERRORS:
        array = None
    if array is None:
        return [(pickled_field(name), pickles(values))]
    uniform = pa.field(name, array.type), array
    if fit == _Fit.EXACT:
        return [uniform]
    return [uniform, (pickled_field(EXACT + name), exact_pickles(values, array))]


def _keys(mappings: list[Any]) -> list[str]:
    """Empty unless all are text."""
    keys = list(dict.fromkeys(chain.from_iterable(mappings)))
    return keys if set(map(type, keys)) <= {str} else []


def _fit(values: list[Any], in_list: bool = False, depth: int = 0) -> _Fit:
    kinds = set(map(type, values)) - {type(None)}
    if depth > _MOST_DEPTH:
        return _Fit.NONE
    if kinds == {list}:
        return _fit(list(chain.from_iterable(filter(None, values))), True, depth + 1)
    if kinds and kinds <= {dict, Sparse}:
        mappings = [value for value in values if value is not None]
        is_even = kinds == {dict} and len(set(map(tuple, mappings))) == 1
        if not 0 < len(keys := _keys(mappings)) <= MOST_SPARE_KEYS or (in_list and not is_even):
            return _Fit.NONE
        fit = min(_fit([m.get(key) for m in mappings], in_list, depth + 1) for key in keys)
        if fit == _Fit.EVENED and in_list:
            # Mappings in lists are turns and tool calls, which make no tensor and are never evened.
            return _Fit.NONE
        return fit if is_even else min(fit, _Fit.EVENED)
    if kinds == {int, float}:
        return _Fit.EVENED
    return _Fit.EXACT if kinds in (set(), {int}, {float}, {str}, {bool}, {bytes}) else _Fit.NONE


def _is_alike(value: Any, stored: Any) -> bool:
    if type(value) is not type(stored):
        return False
    if type(value) is dict:
        return list(value) == list(stored) and all(map(_is_alike, value.values(), stored.values()))
    return type(value) is not list or all(map(_is_alike, value, stored))
