"""A stream's rows held as columns, so that a batch can be made with no object for each row.

>>> rows = Columns.of(pa.record_batch({"x": [[1, 2], [3, 4]], "y": ["a", None]}))[[1, 0]]
>>> rows.arrays()["x"].shape, rows[0]
((2, 2), {'x': [3, 4], 'y': None})
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain, repeat
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lightning_sampling.plan.integers import Ints
from lightning_sampling.sources.fields import Fields

Arrays = dict[Any, NDArray[Any]]
"""Numbers, lists of numbers of one length, or else Python's objects."""

_NUMBERS = {
    pa.bool_(), pa.int8(), pa.int16(), pa.int32(), pa.int64(),
    pa.uint8(), pa.uint16(), pa.uint32(), pa.float32(), pa.float64(),
}  # fmt: skip


class _Table:
    def __init__(self, arrays: Arrays) -> None:
        self.arrays = arrays
        self._picked: dict[tuple[Any, ...], _Table] = {}

    def picked(self, fields: Fields) -> "_Table":
        if (key := tuple(fields.items())) not in self._picked:
            self._picked[key] = _Table({name: self.arrays[column] for name, column in key})
        return self._picked[key]

    @cached_property
    def rows(self) -> list[dict[str, Any]]:
        """All at once, since a mixed batch may want only a few of them."""
        cells = zip(*(array.tolist() for array in self.arrays.values()), strict=True)
        return list(map(dict, map(zip, repeat(self.arrays), cells)))


class Columns(Sequence[Any]):
    """Read one by one, they are the rows of Arrow's `to_pylist`. To choose some copies nothing."""

    def __init__(self, table: _Table, chosen: Ints) -> None:
        self._table, self._chosen = table, chosen

    @classmethod
    def of(cls, batch: pa.RecordBatch) -> "Columns | None":
        """None if a value cannot be read. To read the rows will name it."""
        try:
            arrays = dict(zip(batch.schema.names, map(_array, batch.columns), strict=True))
        except Exception:
            return None
        return cls(_Table(arrays), np.arange(len(batch))) if arrays else None

    def __len__(self) -> int:
        return len(self._chosen)

    def __iter__(self) -> Iterator[Any]:
        return map(self._table.rows.__getitem__, self._chosen.tolist())

    def __getitem__(self, chosen: Any) -> Any:
        if isinstance(chosen, int):
            return self._table.rows[self._chosen[chosen]]
        return Columns(self._table, self._chosen[chosen])

    def arrays(self) -> Arrays:
        """Copies."""
        return {name: array[self._chosen] for name, array in self._table.arrays.items()}

    def picked(self, fields: Fields | None) -> "Columns | None":
        """None unless each field is a whole column."""
        if not fields:
            return self
        if not self._table.arrays.keys() >= set(fields.values()):
            return None
        return Columns(self._table.picked(fields), self._chosen)

    def shapes(self) -> list[tuple[Any, ...]]:
        return [(name, each.dtype, each.shape[1:]) for name, each in self._table.arrays.items()]


def joined(runs: Sequence[Sequence[Any]]) -> Sequence[Any]:
    """`Columns` if all are such and alike, and otherwise a list."""
    if len(runs := [run for run in runs if len(run)]) == 1:
        return runs[0]
    held = [run for run in runs if type(run) is Columns]
    if not runs or len(held) < len(runs) or any(run.shapes() != held[0].shapes() for run in held):
        return list(chain.from_iterable(runs))
    each = [run.arrays() for run in held]
    arrays = {name: np.concatenate([arrays[name] for arrays in each]) for name in each[0]}
    return Columns(_Table(arrays), np.arange(sum(map(len, runs))))


def _array(column: pa.Array) -> NDArray[Any]:
    if not column.null_count:
        if column.type in _NUMBERS or column.type in (pa.string(), pa.large_string()):
            return column.to_numpy(zero_copy_only=False)  # type: ignore[no-any-return]
        is_list = isinstance(column.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)
        if is_list and column.type.value_type in _NUMBERS:
            values, lengths = column.flatten(), pc.list_value_length(column).to_numpy()
            if len(values) and not (values.null_count or np.ptp(lengths)):
                return _array(values).reshape(len(column), -1)
    return np.fromiter(column.to_pylist(), object, len(column))
