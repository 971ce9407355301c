"""Read scattered rows of Arrow tables, through views of each chunk.

>>> table = pa.Table.from_batches([pa.record_batch({"x": [[1, 2], [3, 4]]})] * 2)
>>> ArrowReader([table]).columns(np.array([3, 0]))[0].tolist()
[[3, 4], [1, 2]]

Arrow's own `take` first joins all chunks of a table, and a slice costs microseconds for each row
and column. A view is made when its chunk is first read, and cutting a row out of it copies nothing.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lightning_sampling.plan.integers import Ints

Cells = list[tuple[int, int]]
"""For each row, its chunk and its number there."""


class _View(NamedTuple):
    """One column of one chunk. Row n is `values[edges[n] : edges[n + 1]]`."""

    edges: Sequence[int]
    values: memoryview
    dtype: np.dtype[Any]


class _NotPlain(Exception):
    """A chunk has nulls, or lists differ in length."""


class _Views(dict[int, _View]):
    """Of one column, by chunk."""

    def __init__(self, chunks: list[pa.RecordBatch], column: int) -> None:
        self._chunks, self._column = chunks, column

    def __missing__(self, chunk: int) -> _View:
        array = self._chunks[chunk].column(self._column)
        kind, width = _kind(array.type)
        values = array.values if "list" in kind else array
        if array.null_count or values.null_count:
            raise _NotPlain
        edges: Sequence[int]
        if width:
            first = array.offset * width if "list" in kind else 0
            edges = range(first, first + (len(array) + 1) * width, width)
        else:
            is_large = pa.types.is_large_string(array.type) or pa.types.is_large_list(array.type)
            edge_type = np.int64 if is_large else np.int32
            offsets = np.frombuffer(array.buffers()[1], edge_type, array.offset + len(array) + 1)
            edges = offsets[array.offset :].data
        flat = (
            np.frombuffer(array.buffers()[2] or b"", np.uint8)
            if kind == "text"
            else values.to_numpy()
        )
        self[chunk] = _View(edges, flat.view(f"u{flat.itemsize}").data, flat.dtype)
        return self[chunk]


class ArrowReader:
    """Rows are numbered through the tables, whose columns correspond by position."""

    def __init__(self, tables: Sequence[pa.Table]) -> None:
        self._chunks = [chunk for table in tables for chunk in table.to_batches() if len(chunk)]
        self._starts = np.cumsum([0, *map(len, self._chunks)])
        by_column = zip(*(table.schema.types for table in tables), strict=True)
        self._types = list(map(set, by_column))
        self._kinds = [set(map(_kind, types)) for types in self._types]
        # Its largest values do not fit int64.
        has_uint64 = any("uint64" in str(one) for types in self._types for one in types)
        self._are_plain = not has_uint64 and all(len(k) == 1 and min(k)[0] for k in self._kinds)
        self._views = [_Views(self._chunks, column) for column in range(len(self._types))]

    def table(self, rows: Ints) -> pa.Table:
        """With columns of any type."""
        chunks, numbers = self._locate(rows)
        firsts = np.flatnonzero((np.diff(rows, prepend=-2) != 1) | (numbers == 0))
        runs = chunks[firsts], numbers[firsts], np.diff(firsts, append=len(rows))
        slices = [self._chunks[c].slice(at, size) for c, at, size in np.stack(runs, 1).tolist()]
        return pa.Table.from_batches(slices)

    def lists(self, column: int, rows: Ints) -> list[NDArray[Any]]:
        """Of a column of number lists that has no nulls."""
        return self._arrays(column, self._cells(rows))

    def columns(self, rows: Ints) -> list[Any] | None:
        """Each as a list of texts or one array, or None if any of them cannot be that.

        Integers become int64, floats float64, and lists of floats float32.
        """
        if not self._are_plain:
            return None
        cells = self._cells(rows)
        try:
            return [self._column(n, *kind, cells) for n, (kind,) in enumerate(self._kinds)]
        except _NotPlain:
            return None

    def _column(self, column: int, kind: str, width: int, cells: Cells) -> Any:
        pieces = self._pieces(column, cells)
        if kind == "text":
            return [str(piece, "utf-8") for piece in pieces]
        if not width and (len(set(map(len, pieces))) > 1 or not pieces[0]):
            raise _NotPlain
        dtype = {"float": np.float64, "float list": np.float32}.get(kind, np.int64)
        if len(self._types[column]) == 1:
            flat = np.frombuffer(b"".join(pieces), self._views[column][cells[0][0]].dtype)
            flat = flat.astype(dtype)
        else:
            flat = np.concatenate(self._arrays(column, cells), dtype=dtype, casting="unsafe")
        return flat.reshape(len(cells), -1) if "list" in kind else flat

    def _arrays(self, column: int, cells: Cells) -> list[NDArray[Any]]:
        views, pieces = self._views[column], self._pieces(column, cells)
        return [np.frombuffer(p, views[c].dtype) for p, (c, _) in zip(pieces, cells, strict=True)]

    def _pieces(self, column: int, cells: Cells) -> list[memoryview]:
        views = self._views[column]
        return [
            values[edges[number] : edges[number + 1]]
            for chunk, number in cells
            for edges, values, _ in (views[chunk],)
        ]

    def _cells(self, rows: Ints) -> Cells:
        chunks, numbers = self._locate(rows)
        return list(zip(chunks.tolist(), numbers.tolist(), strict=True))

    def _locate(self, rows: Ints) -> tuple[Ints, Ints]:
        chunks = self._starts.searchsorted(rows, "right") - 1
        return chunks, rows - self._starts[chunks]


def _kind(arrow_type: pa.DataType) -> tuple[str, int]:
    """Empty for a type that no view can show. Then the values in each row, or 0 if that varies."""
    if pa.types.is_string(arrow_type) or pa.types.is_large_string(arrow_type):
        return "text", 0
    is_fixed = pa.types.is_fixed_size_list(arrow_type)
    is_list = is_fixed or pa.types.is_list(arrow_type) or pa.types.is_large_list(arrow_type)
    value_type = arrow_type.value_type if is_list else arrow_type
    number = "float" if pa.types.is_floating(value_type) else "int"
    if number == "int" and not pa.types.is_integer(value_type):
        return "", 0
    return (f"{number} list", arrow_type.list_size if is_fixed else 0) if is_list else (number, 1)
