"""Read scattered rows of Arrow tables through NumPy views of their chunks.

>>> table = pa.Table.from_batches([pa.record_batch({"x": [[1, 2], [3, 4]]})] * 2)
>>> ArrowReader([table]).columns(np.array([3, 0]))[0].tolist()
[[3, 4], [1, 2]]

Arrow's own `take` first joins all chunks of a table, and a slice costs microseconds for each row
and column. Taking a row from a view costs far less, and copies nothing. Values keep their stored
dtype here, since the dtype of a batch is for the collate to decide.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from operator import getitem
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lightning_sampling.order.integers import Ints

Column = NDArray[Any] | list[Any]
"""One column's values for some rows: an array whose first axis is the rows, or a list."""

_INTEGERS = {
    pa.from_numpy_dtype(name): np.dtype(name)
    for name in ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32")
}
"""uint64 is left out, since its largest values do not fit the int64 of a batch."""
_FLOATS = {pa.from_numpy_dtype(name): np.dtype(name) for name in ("float16", "float32", "float64")}
_NUMBERS = {pa.bool_(): np.dtype(bool), **_INTEGERS, **_FLOATS}


def to_numpy(array: pa.Array) -> NDArray[Any] | None:
    """Return numbers, or equally long lists of numbers, as one array of the stored dtype.

    Return None if the array is of another type, is empty or has a null. Only booleans are copied.
    """
    is_list = _is_list(array.type)
    values = array.flatten() if is_list else array
    if not len(array) or array.null_count or values.null_count or values.type not in _NUMBERS:
        return None
    numbers: NDArray[Any] = values.to_numpy(zero_copy_only=False)
    if not is_list:
        return numbers
    if not pa.types.is_fixed_size_list(array.type) and np.ptp(np.diff(array.offsets.to_numpy())):
        return None
    return numbers.reshape(len(array), len(numbers) // len(array))


def is_text(arrow_type: pa.DataType) -> bool:
    """Return whether a type is `string` or `large_string`."""
    return bool(pa.types.is_string(arrow_type) or pa.types.is_large_string(arrow_type))


class ArrowReader:
    """Reads any rows of some tables, which are numbered as if the tables were concatenated.

    The tables' columns correspond by position.
    """

    def __init__(self, tables: Sequence[pa.Table]) -> None:
        self._chunks = [chunk for table in tables for chunk in table.to_batches() if len(chunk)]
        self._starts = np.cumsum([0, *map(len, self._chunks)])
        types_by_column = zip(*(table.schema.types for table in tables), strict=True)
        self._types = [_common_type(set(types)) for types in types_by_column]
        self._views = [_ChunkViews(self._chunks, column) for column in range(len(self._types))]
        self._in_memory: dict[int, NDArray[Any]] = {}

    def load_numbers(self, max_bytes: int, nulls_as_nan: Collection[int] = ()) -> None:
        """Copy columns of single numbers into one array each, as far as `max_bytes` allows.

        Indexing such an array is several times quicker than a view for each number. A column with
        nulls is left where it is, unless it is among `nulls_as_nan`.
        """
        if not self._chunks or not all(self._types):
            return
        numeric = [column for column, type_ in enumerate(self._types) if type_ and type_.is_number]
        for column in numeric[: max_bytes // (8 * self._starts[-1])]:
            arrays = [chunk.column(column) for chunk in self._chunks]
            if column in nulls_as_nan:
                arrays = [array.cast(pa.float64(), safe=False) for array in arrays]
            elif any(array.null_count for array in arrays):
                continue
            parts = [array.to_numpy(zero_copy_only=False) for array in arrays]
            self._in_memory[column] = np.concatenate(parts)

    def table(self, rows: Ints) -> pa.Table:
        """Return some rows as a table of slices. This works for columns of any type."""
        chunks, offsets = self._locate(rows)
        # Consecutive rows of one chunk share a slice.
        firsts = np.flatnonzero((np.diff(rows, prepend=-2) != 1) | (offsets == 0))
        runs = np.stack([chunks[firsts], offsets[firsts], np.diff(firsts, append=len(rows))], 1)
        slices = [self._chunks[chunk].slice(offset, size) for chunk, offset, size in runs.tolist()]
        return pa.Table.from_batches(slices)

    def lists(self, column: int, rows: Ints) -> list[NDArray[Any]]:
        """Return a view of each row's list, in a column of number lists that has no nulls."""
        chunks, offsets = self._locate(rows)
        lists = self._views[column].cells(chunks.tolist(), offsets.tolist())
        assert lists is not None
        return list(lists)

    def columns(self, rows: Ints) -> list[Column] | None:
        """Return a copy of every column for some rows, as an array or as a list of strings.

        Return None if a column is of another type, or if the rows meet a chunk with nulls, lists of
        unequal lengths or invalid text. Such rows must be read through `table`.
        """
        chunks, offsets = (located.tolist() for located in self._locate(rows))
        columns: list[Column] = []
        for column, type_ in enumerate(self._types):
            if column in self._in_memory:
                columns.append(self._in_memory[column][rows])
                continue
            if type_ is None or (cells := self._views[column].cells(chunks, offsets)) is None:
                return None
            if (values := type_.join(cells)) is None:
                return None
            columns.append(values)
        return columns

    def _locate(self, rows: Ints) -> tuple[Ints, Ints]:
        """Return the chunk of each row, and the row's offset in that chunk."""
        chunks = self._starts.searchsorted(rows, "right") - 1
        return chunks, rows - self._starts[chunks]


class _ColumnType(NamedTuple):
    """What a column holds in all tables of a reader."""

    dtype: np.dtype[Any] | None
    """A dtype that holds the numbers of every table, or None for text."""
    is_list: bool = False
    has_one_dtype: bool = True

    @property
    def is_number(self) -> bool:
        return self.dtype is not None and not self.is_list

    def join(self, cells: Iterator[Any]) -> Column | None:
        """Copy cells into one column, or return None for invalid text or ragged lists."""
        if self.dtype is None:
            try:
                return [str(cell, "utf-8") for cell in cells]
            except UnicodeDecodeError:
                return None
        if not self.is_list:
            return np.fromiter(cells, self.dtype)
        lists = list(cells)
        if len(set(map(len, lists))) > 1:
            return None
        if self.has_one_dtype:
            # For short lists this takes half the time of `np.concatenate`.
            flat = np.frombuffer(bytearray().join(lists), self.dtype)
        else:
            flat = np.concatenate(lists, dtype=self.dtype)
        return flat.reshape(len(lists), len(lists[0]))


def _common_type(types: set[pa.DataType]) -> _ColumnType | None:
    """Return the type in which a column of these Arrow types is read, if there is one.

    Widths may differ, but integers do not mix with floats, nor lists with single numbers.
    """
    if all(map(is_text, types)):
        return _ColumnType(None)
    is_list = all(map(_is_list, types))
    value_types = {arrow_type.value_type for arrow_type in types} if is_list else types
    # A view of lists of booleans would be a copy of their chunk, eight times as large.
    are_flags = not is_list and value_types == {pa.bool_()}
    if are_flags or value_types <= _INTEGERS.keys() or value_types <= _FLOATS.keys():
        dtype = np.result_type(*(_NUMBERS[value_type] for value_type in value_types))
        return _ColumnType(dtype, is_list, has_one_dtype=len(value_types) == 1)
    return None


@dataclass(slots=True)
class _Ragged:
    """Rows of any length, stored end to end."""

    offsets: memoryview
    values: Any

    def __getitem__(self, row: int) -> Any:
        return self.values[self.offsets[row] : self.offsets[row + 1]]


class _ChunkViews(dict[int, Any]):
    """Maps each chunk to a view of one column, which is made when the chunk is first read."""

    def __init__(self, chunks: list[pa.RecordBatch], column: int) -> None:
        self._chunks, self._column = chunks, column
        self._chunks_with_nulls: set[int] = set()

    def __missing__(self, chunk: int) -> Any:
        view = self[chunk] = _view(self._chunks[chunk].column(self._column))
        if view is None:
            self._chunks_with_nulls.add(chunk)
        return view

    def cells(self, chunks: list[int], offsets: list[int]) -> Iterator[Any] | None:
        """Return each row's number, array or UTF-8 bytes, or None if any chunk has nulls."""
        views = list(map(self.__getitem__, chunks))
        if self._chunks_with_nulls and not self._chunks_with_nulls.isdisjoint(chunks):
            return None
        return map(getitem, views, offsets)


def _view(array: pa.Array) -> NDArray[Any] | _Ragged | None:
    """Return an object that a row's offset indexes, or None if the array has nulls."""
    if array.null_count:
        return None
    if is_text(array.type):
        offset_type = np.int64 if pa.types.is_large_string(array.type) else np.int32
        offsets = np.frombuffer(array.buffers()[1], offset_type, array.offset + len(array) + 1)
        return _Ragged(offsets[array.offset :].data, memoryview(array.buffers()[2] or b""))
    if (regular := to_numpy(array)) is not None:
        return regular
    values = array.flatten()
    if values.null_count:
        return None
    offsets = array.offsets.to_numpy()
    if offsets[0]:
        offsets = offsets - offsets[0]
    return _Ragged(offsets.data, values.to_numpy())


def _is_list(arrow_type: pa.DataType) -> bool:
    return isinstance(arrow_type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)
