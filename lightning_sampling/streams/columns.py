"""Hold a stream's rows as columns, so that a batch needs no Python object for each row.

>>> rows = ColumnarRows.of(pa.record_batch({"x": [[1, 2], [3, 4]], "y": ["a", None]}))[[1, 0]]
>>> rows.arrays()["x"].shape, rows[0]
((2, 2), {'x': [3, 4], 'y': None})
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain, repeat
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lightning_sampling.cache.arrow import is_text, to_numpy
from lightning_sampling.order.integers import Ints
from lightning_sampling.sources.fields import Fields

Arrays = dict[Any, NDArray[Any]]
"""Maps a column's name to an array of numbers, of equally long lists, or of Python objects."""


class _Table:
    """The arrays that all selections from one record batch share."""

    def __init__(self, arrays: Arrays) -> None:
        self.arrays = arrays
        self._by_fields: dict[tuple[Any, ...], _Table] = {}

    def pick(self, fields: Fields) -> "_Table":
        """Return a table of the columns in `fields`. It is kept, so its rows are made once."""
        if (pairs := tuple(fields.items())) not in self._by_fields:
            self._by_fields[pairs] = _Table({key: self.arrays[column] for key, column in pairs})
        return self._by_fields[pairs]

    @cached_property
    def rows(self) -> list[dict[str, Any]]:
        """All rows as dicts. They are made together, since a mixed batch takes a few at a time."""
        cells = zip(*(array.tolist() for array in self.arrays.values()), strict=True)
        return list(map(dict, map(zip, repeat(self.arrays), cells)))


class ColumnarRows(Sequence[Any]):
    """A sequence of rows that is stored as columns.

    An integer index gives the dict that Arrow's `to_pylist` would. A slice or a list of indices
    gives another `ColumnarRows`, and copies no values.
    """

    def __init__(self, table: _Table, indices: Ints) -> None:
        self._table, self._indices = table, indices

    @classmethod
    def of(cls, batch: pa.RecordBatch) -> "ColumnarRows | None":
        """Return a record batch's rows, or None if it has no columns or an unreadable value.

        The caller then reads the batch row by row, which names the bad row.
        """
        try:
            arrays = dict(zip(batch.schema.names, map(_to_array, batch.columns), strict=True))
        except Exception:
            return None
        return cls(_Table(arrays), np.arange(len(batch))) if arrays else None

    def __len__(self) -> int:
        return len(self._indices)

    def __iter__(self) -> Iterator[Any]:
        return map(self._table.rows.__getitem__, self._indices.tolist())

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, int):
            return self._table.rows[self._indices[index]]
        return ColumnarRows(self._table, self._indices[index])

    def arrays(self) -> Arrays:
        """Return a copy of each column."""
        return {name: array[self._indices] for name, array in self._table.arrays.items()}

    def pick_fields(self, fields: Fields | None) -> "ColumnarRows | None":
        """Apply `fields`, or return None if any field is a path, a stack or a missing column."""
        if not fields:
            return self
        if not self._table.arrays.keys() >= set(fields.values()):
            return None
        return ColumnarRows(self._table.pick(fields), self._indices)

    def schema(self) -> list[tuple[Any, ...]]:
        """Return the name, the dtype and the shape of one value, for each column."""
        return [(name, array.dtype, array.shape[1:]) for name, array in self._table.arrays.items()]


def concatenate_rows(runs: Sequence[Sequence[Any]]) -> Sequence[Any]:
    """Join runs of rows: as `ColumnarRows` if all are that with one schema, else as a list."""
    runs = [run for run in runs if len(run)]
    if len(runs) == 1:
        return runs[0]
    columnar = [run for run in runs if type(run) is ColumnarRows]
    is_uniform = all(run.schema() == columnar[0].schema() for run in columnar)
    if not (runs and len(columnar) == len(runs) and is_uniform):
        return list(chain.from_iterable(runs))
    parts = [run.arrays() for run in columnar]
    arrays = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    return ColumnarRows(_Table(arrays), np.arange(sum(map(len, runs))))


def _to_array(column: pa.Array) -> NDArray[Any]:
    if (numbers := to_numpy(column)) is not None:
        return numbers
    if is_text(column.type):
        return column.to_numpy(zero_copy_only=False)  # type: ignore[no-any-return]
    return np.fromiter(column.to_pylist(), object, len(column))
