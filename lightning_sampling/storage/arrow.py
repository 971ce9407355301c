"""Read scattered rows of Arrow tables, through views of each chunk.

>>> table = pa.Table.from_batches([pa.record_batch({"x": [[1, 2], [3, 4]]})] * 2)
>>> ArrowReader([table]).columns(np.array([3, 0]))[0].tolist()
[[3, 4], [1, 2]]

Arrow's own `take` first joins all chunks of a table, and a slice costs microseconds for each row
and column. A view is made when its chunk is first read, and taking a row from it copies nothing.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from operator import getitem
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lightning_sampling.plan.integers import Ints

_DTYPES = {
    "bool": bool,
    "int": np.int64,
    "float": np.float64,
    "int list": np.int64,
    "float list": np.float32,
}


class _HasNulls(Exception):
    pass


@dataclass(slots=True)
class _Ragged:
    edges: memoryview
    values: Any

    def __getitem__(self, row: int) -> Any:
        return self.values[self.edges[row] : self.edges[row + 1]]


class _Views(dict[int, Any]):
    """Of one column, by chunk. Indexing one gives a row: a number, an array, or a text's bytes."""

    def __init__(self, chunks: list[pa.RecordBatch], column: int) -> None:
        self._chunks, self._column = chunks, column

    def __missing__(self, chunk: int) -> Any:
        self[chunk] = _view(self._chunks[chunk].column(self._column))
        return self[chunk]

    def rows(self, chunks: list[int], numbers: list[int]) -> Iterator[Any]:
        return map(getitem, map(self.__getitem__, chunks), numbers)


class ArrowReader:
    """Rows are numbered through the tables, whose columns correspond by position."""

    def __init__(self, tables: Sequence[pa.Table]) -> None:
        self._chunks = [chunk for table in tables for chunk in table.to_batches() if len(chunk)]
        self._starts = np.cumsum([0, *map(len, self._chunks)])
        kinds = {tuple(map(_kind, table.schema.types)) for table in tables}
        self._kinds = min(kinds) if len(kinds) == 1 and all(min(kinds)) else ()
        types = zip(*(table.schema.types for table in tables), strict=False)
        self._joins = [_end_to_end if len(set(each)) == 1 else np.concatenate for each in types]
        self._views = [_Views(self._chunks, column) for column in range(tables[0].num_columns)]
        self._joined: dict[int, NDArray[Any]] = {}

    def join_numbers(self, most_bytes: int, stacked: Collection[int] = ()) -> None:
        """Copy columns of single numbers into one array each, as far as they fit. A lookup there is
        several times quicker than a view for each number. `stacked` ones have NaN for nulls."""
        numbers = [c for c, kind in enumerate(self._kinds) if kind in ("int", "float", "bool")]
        for column in numbers[: most_bytes // (8 * max(self._starts[-1], 1))]:
            arrays = [chunk.column(column) for chunk in self._chunks]
            if column in stacked:
                floats = pa.chunked_array([a.cast(pa.float64(), safe=False) for a in arrays])
                self._joined[column] = floats.to_numpy()
                continue
            with suppress(_HasNulls):
                views = list(map(_view, arrays))
                self._joined[column] = np.concatenate(views, dtype=_DTYPES[self._kinds[column]])

    def table(self, rows: Ints) -> pa.Table:
        """With columns of any type."""
        chunks, numbers = self._locate(rows)
        firsts = np.flatnonzero((np.diff(rows, prepend=-2) != 1) | (numbers == 0))
        runs = chunks[firsts], numbers[firsts], np.diff(firsts, append=len(rows))
        slices = [self._chunks[c].slice(at, size) for c, at, size in np.stack(runs, 1).tolist()]
        return pa.Table.from_batches(slices)

    def lists(self, column: int, rows: Ints) -> list[NDArray[Any]]:
        """Of a column of number lists that has no nulls."""
        return list(self._views[column].rows(*(each.tolist() for each in self._locate(rows))))

    def columns(self, rows: Ints) -> list[Any] | None:
        """Each as a list of texts or as one array, or None if any of them cannot be that."""
        if not self._kinds:
            return None
        chunks, numbers = self._locate(rows)
        cells, columns = (chunks.tolist(), numbers.tolist()), list[Any]()
        try:
            for column, kind in enumerate(self._kinds):
                values = self._views[column].rows(*cells)
                if column in self._joined:
                    columns.append(self._joined[column][rows])
                elif kind == "text":
                    columns.append([str(value, "utf-8") for value in values])
                elif "list" not in kind:
                    columns.append(np.fromiter(values, _DTYPES[kind], len(rows)))
                elif len(lengths := set(map(len, lists := list(values)))) == 1 and min(lengths):
                    flat = self._joins[column](lists)
                    columns.append(flat.astype(_DTYPES[kind]).reshape(len(rows), -1))
                else:
                    return None
        except (_HasNulls, UnicodeDecodeError):
            return None
        return columns

    def _locate(self, rows: Ints) -> tuple[Ints, Ints]:
        chunks = self._starts.searchsorted(rows, "right") - 1
        return chunks, rows - self._starts[chunks]


def _end_to_end(arrays: list[Any]) -> NDArray[Any]:
    """Of one dtype. For short ones this takes half the time of `np.concatenate`."""
    return np.frombuffer(b"".join(arrays), arrays[0].dtype)


def _view(array: pa.Array) -> Any:
    kind = _kind(array.type)
    values = array.flatten() if _is_list(array.type) else array
    if array.null_count or values.null_count:
        raise _HasNulls
    if kind == "text":
        edge_type = np.int64 if pa.types.is_large_string(array.type) else np.int32
        edges = np.frombuffer(array.buffers()[1], edge_type, array.offset + len(array) + 1)
        return _Ragged(edges[array.offset :].data, memoryview(array.buffers()[2] or b""))
    flat = values.to_numpy(zero_copy_only=False)
    if not _is_list(array.type):
        return flat
    if not pa.types.is_fixed_size_list(array.type):
        edges = array.offsets.to_numpy()
        if np.ptp(np.diff(edges)):
            return _Ragged((edges - edges[0] if edges[0] else edges).data, flat)
    return flat.reshape(len(array), len(flat) // len(array))


def _kind(arrow_type: pa.DataType) -> str:
    """Empty for a type that `columns` cannot give. The largest uint64 do not fit int64."""
    if pa.types.is_string(arrow_type) or pa.types.is_large_string(arrow_type):
        return "text"
    if pa.types.is_boolean(arrow_type):
        return "bool"
    is_list = _is_list(arrow_type)
    value_type = arrow_type.value_type if is_list else arrow_type
    if pa.types.is_floating(value_type):
        return "float" + " list" * is_list
    is_int = pa.types.is_integer(value_type) and value_type != pa.uint64()
    return "int" + " list" * is_list if is_int else ""


def _is_list(arrow_type: pa.DataType) -> bool:
    return isinstance(arrow_type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)
