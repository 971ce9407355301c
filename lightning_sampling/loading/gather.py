"""Collate Arrow rows straight from their buffers, for all sources of a batch at once.

Arrow's own `take` joins a table's chunks first, and slicing costs microseconds for each row and
column. Here every buffer is seen as part of one span of memory, so that a column of a batch is a
single NumPy lookup by address. Only addresses inside the tables' buffers are ever read.

Whatever this cannot do exactly as `collate` would, it declines, and the plain path runs.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray

from lightning_sampling.plan.integers import Ints, ints
from lightning_sampling.sources.rows import ArrowView


class _Chunk(NamedTuple):
    """Where one chunk of one column keeps its data."""

    kind: str
    values: int
    value_type: np.dtype[Any]
    offsets: int = 0
    offset_type: np.dtype[Any] = np.dtype(np.int32)
    width: int = 0
    """Of a fixed-size list, which has no offsets."""
    has_nulls: bool = False


def _describe(array: pa.Array) -> _Chunk | None:
    kind, buffers = array.type, array.buffers()
    is_text = pa.types.is_string(kind) or pa.types.is_large_string(kind)
    is_large = pa.types.is_large_string(kind) or pa.types.is_large_list(kind)
    is_fixed = pa.types.is_fixed_size_list(kind)
    is_list = pa.types.is_list(kind) or pa.types.is_large_list(kind) or is_fixed
    values = array.values if is_list else array
    is_number = pa.types.is_integer(values.type) or pa.types.is_floating(values.type)
    if not (is_text or is_number) or values.type == pa.uint64() or buffers[-1] is None:
        return None

    value_type = np.dtype(np.uint8 if is_text else values.type.to_pandas_dtype())
    first = 0 if is_text else values.offset + (array.offset * kind.list_size if is_fixed else 0)
    number = "float" if value_type.kind == "f" else "int"
    chunk = _Chunk(
        kind="text" if is_text else f"{number} list" if is_list else number,
        values=buffers[-1].address + first * value_type.itemsize,
        value_type=value_type,
        width=kind.list_size if is_fixed else 0,
        has_nulls=bool(array.null_count or values.null_count),
    )
    if is_fixed or not (is_text or is_list):
        return chunk._replace(kind=f"fixed {chunk.kind}") if is_fixed else chunk
    offset_type = np.dtype(np.int64 if is_large else np.int32)
    offsets = buffers[1].address + array.offset * offset_type.itemsize
    return chunk._replace(offsets=offsets, offset_type=offset_type)


class _Memory:
    def __init__(self, batches: list[pa.RecordBatch]) -> None:
        buffers = [own for batch in batches for column in batch for own in column.buffers() if own]
        self.start = min(own.address for own in buffers)
        size = max(own.address + own.size for own in buffers) - self.start
        self.bytes = memoryview(pa.foreign_buffer(self.start, size, base=batches))
        self._windows: dict[int, NDArray[Any]] = {}

    def can_read(self, size: int) -> bool:
        return 0 < size * len(self.bytes) < 2**63

    def read(self, addresses: Ints, dtype: np.dtype[Any], count: int) -> NDArray[Any]:
        """`count` values from each address, as `[addresses, count]`."""
        size = count * dtype.itemsize
        if size not in self._windows:
            if len(self._windows) > 64:
                self._windows.clear()
            shape = (len(self.bytes) - size + 1,)
            self._windows[size] = np.ndarray(shape, f"V{size}", self.bytes, strides=(1,))
        return self._windows[size][addresses].view(dtype).reshape(-1, count)


class _Arrays:
    """An array in each chunk, of whatever type that chunk has."""

    def __init__(self, memory: _Memory, addresses: list[int], dtypes: list[np.dtype[Any]]) -> None:
        self._memory, self._dtypes = memory, list(dict.fromkeys(dtypes))
        self.addresses = ints(addresses) - memory.start
        self._codes = ints([self._dtypes.index(dtype) for dtype in dtypes])

    def read(self, chunks: Ints, indices: Ints, count: int, dtype: Any) -> NDArray[Any]:
        addresses = self.addresses[chunks]
        if len(self._dtypes) == 1:
            own = self._dtypes[0]
            values = self._memory.read(addresses + indices * own.itemsize, own, count)
            return values.astype(dtype, copy=False)
        result, codes = np.empty((len(chunks), count), dtype), self._codes[chunks]
        for code, own in enumerate(self._dtypes):
            if (chosen := codes == code).any():
                at = addresses[chosen] + indices[chosen] * own.itemsize
                result[chosen] = self._memory.read(at, own, count)
        return result


class _Column:
    def __init__(self, memory: _Memory, chunks: list[_Chunk]) -> None:
        self._memory, self._kind, self._width = memory, chunks[0].kind, chunks[0].width
        self._values = _Arrays(memory, [c.values for c in chunks], [c.value_type for c in chunks])
        self._offsets = _Arrays(
            memory, [c.offsets for c in chunks], [c.offset_type for c in chunks]
        )
        is_float = "float" in self._kind
        self._dtype = (
            np.int64 if not is_float else np.float32 if "list" in self._kind else np.float64
        )

    def read(self, chunks: Ints, indices: Ints) -> Any:
        if self._kind in ("int", "float"):
            return torch.from_numpy(self._values.read(chunks, indices, 1, self._dtype).reshape(-1))
        if self._width:
            begins, width = indices * self._width, self._width
        else:
            edges = self._offsets.read(chunks, indices, 2, np.int64)
            if self._kind == "text":
                edges += self._values.addresses[chunks, None]
                data = self._memory.bytes
                return [str(data[begin:end], "utf-8") for begin, end in edges.tolist()]
            begins = edges[:, 0]
            width, *others = set((edges[:, 1] - begins).tolist())
            if others:
                return None
        if not self._memory.can_read(8 * width):
            return None
        return torch.from_numpy(self._values.read(chunks, begins, width, self._dtype))


class Gather:
    """`views` and `columns` are by source; `columns` maps each batch key to a column."""

    def __init__(self, views: Mapping[int, ArrowView], columns: Mapping[int, Mapping[str, str]]):
        self._columns: dict[str, _Column] = {}
        self._indices = {s: view.indices for s, view in views.items() if view.indices is not None}
        self._first_rows = np.zeros(max(views) + 1, np.int64)
        batches: list[pa.RecordBatch] = []
        keys, total = list(next(iter(columns.values()))), 0
        for source, view in views.items():
            table = view.table.select([columns[source][key] for key in keys])
            batches += filter(len, table.to_batches())
            self._first_rows[source], total = total, total + len(table)

        described = [[_describe(batch.column(at)) for batch in batches] for at in range(len(keys))]
        chunks = [[chunk for chunk in own if chunk] for own in described]
        if any(
            len(own) < len(batches) or len({(c.kind, c.width) for c in own}) != 1 for own in chunks
        ):
            return
        self._ends = np.cumsum(list(map(len, batches)))
        self._starts = np.append(0, self._ends[:-1])
        has_nulls = np.any([[chunk.has_nulls for chunk in own] for own in chunks], axis=0)
        self._has_nulls = has_nulls if has_nulls.any() else None
        memory = _Memory(batches)
        self._columns = {key: _Column(memory, own) for key, own in zip(keys, chunks, strict=True)}

    def __call__(self, sources: Ints, rows: Ints) -> dict[str, Any] | None:
        if not self._columns:
            return None
        if self._indices:
            rows = rows.copy()
            for source in self._indices.keys() & set(sources.tolist()):
                rows[sources == source] = self._indices[source][rows[sources == source]]
        rows = rows + self._first_rows[sources]
        chunks = self._ends.searchsorted(rows, "right")
        if self._has_nulls is not None and self._has_nulls[chunks].any():
            return None
        rows -= self._starts[chunks]
        batch = {}
        for key, column in self._columns.items():
            if (values := column.read(chunks, rows)) is None:
                return None
            batch[key] = values
        return batch
