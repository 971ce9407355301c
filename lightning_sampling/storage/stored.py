"""Rows of any shape in one memory-mapped Arrow file.

A column's type is settled only after its last row, so a late key, a long run of nulls and a float
among integers all do no harm. Values that Arrow would refuse or alter (tensors, tuples, mixed
types) are pickled into their column; those pickles are only ever ones that this module wrote.
"""

import io
import pickle
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import Any, TypeAlias

import datasets
import pyarrow as pa
import torch

from lightning_sampling.plan.integers import Ints
from lightning_sampling.storage.arrow import ArrowReader
from lightning_sampling.storage.rows import ArrowView, Rows, undecoded

Batch: TypeAlias = list[Any] | pa.RecordBatch

_FILE = "rows.arrow"
_PICKLED = {b"lightning_sampling": b"pickled"}
_WHOLE_ROW = "\0row"
_MOST_KEYS = 256
"""Beyond this the keys of a nested mapping are data, and a column for each would not scale."""
_ARROW_ERRORS = (pa.ArrowException, OverflowError, UnicodeError)


class StoredRows(Rows):
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.table = _open(folder / _FILE)
        self.reader = ArrowReader([self.table])
        self._pickled = [field.name for field in self.table.schema if _is_pickled(field)]
        self._to_rows = row_maker(self.table.schema)

    def __reduce__(self) -> tuple[Any, ...]:
        return StoredRows, (self._folder,)

    def __len__(self) -> int:
        return len(self.table)

    @property
    def identity(self) -> str:
        return self._folder.name

    @property
    def arrow(self) -> ArrowView | None:
        if _WHOLE_ROW in self._pickled:
            return None
        features = _features(self.table.schema)
        names = self.table.column_names if features is None else undecoded(features)
        names = [name for name in names if name not in self._pickled]
        return ArrowView(self.table.select(names), self.table.column_names)

    def read(self, indices: Ints) -> list[Any]:
        if not len(indices):
            return []
        rows = self._to_rows(self.reader.table(indices))
        for name in self._pickled:
            for row in rows:
                row[name] = row[name] and pickle.loads(row[name])
        if _WHOLE_ROW in self._pickled:
            return [row if (whole := row.pop(_WHOLE_ROW)) is None else whole[0] for row in rows]
        return rows


def row_maker(schema: pa.Schema) -> Callable[[Any], list[Any]]:
    """Arrow to Python rows, with images and audio decoded as `datasets` would."""
    features = _features(schema)
    if features is None or len(undecoded(features)) == len(features):
        return lambda table: table.to_pylist()
    return lambda table: [features.decode_example(row) for row in table.to_pylist()]


def write_rows(folder: Path, batches: Iterable[Batch]) -> None:
    segments: list[Path] = []
    with ExitStack() as open_writer:
        schema = None
        for batch in filter(len, batches):
            arrow = _to_arrow(batch) if isinstance(batch, list) else _disarmed(batch)
            if schema is None or not arrow.schema.equals(schema, check_metadata=True):
                open_writer.close()
                schema = arrow.schema
                segments.append(folder / f"segment-{len(segments)}")
                writer = open_writer.enter_context(pa.ipc.new_stream(str(segments[-1]), schema))
            writer.write_batch(arrow)
    if len(segments) == 1:
        segments[0].rename(folder / _FILE)
        return
    _merge([_open(segment) for segment in segments], folder / _FILE)
    for segment in segments:
        segment.unlink()


def _open(path: Path) -> pa.Table:
    return pa.ipc.open_stream(pa.memory_map(str(path))).read_all()


def _features(schema: pa.Schema) -> datasets.Features | None:
    has_features = b"huggingface" in (schema.metadata or {})
    return datasets.Features.from_arrow_schema(schema) if has_features else None


def _is_pickled(field: pa.Field) -> bool:
    return bool(field.metadata == _PICKLED)


def _disarmed(batch: pa.RecordBatch) -> pa.RecordBatch:
    """A data file must not be able to mark its own bytes as ours to unpickle."""
    fields = [field.remove_metadata() if _is_pickled(field) else field for field in batch.schema]
    return pa.record_batch(batch.columns, schema=pa.schema(fields, batch.schema.metadata))


def _to_arrow(rows: list[Any]) -> pa.RecordBatch:
    names = _shared_names(rows, most=None) if set(map(type, rows)) == {dict} else None
    if not names:
        columns = {_WHOLE_ROW: [(row,) for row in rows]}
    else:
        columns = {name: [row.get(name) for row in rows] for name in names}
    fields, arrays = zip(*(_column(name, values) for name, values in columns.items()), strict=True)
    return pa.record_batch(list(arrays), schema=pa.schema(fields))


def _column(name: str, values: list[Any]) -> tuple[pa.Field, pa.Array]:
    if _is_plain(values):
        try:
            array = pa.array(values)
            return pa.field(name, array.type), array
        except _ARROW_ERRORS:
            pass
    return _pickled_field(name), _pickles(values)


def _pickled_field(name: str) -> pa.Field:
    return pa.field(name, pa.large_binary(), metadata=_PICKLED)


def _pickles(values: list[Any]) -> pa.Array:
    return pa.array(
        [None if value is None else dumps(value) for value in values], pa.large_binary()
    )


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


def _shared_names(mappings: list[Any], most: int | None) -> list[str] | None:
    names = list(dict.fromkeys(chain.from_iterable(mappings)))
    return names if set(map(type, names)) <= {str} and len(names) <= (most or len(names)) else None


def _is_plain(values: list[Any], in_list: bool = False, exact: bool = False) -> bool:
    """Mappings inside lists are turns and tool calls, whose text is trained on. So they must come
    back exactly, with no keys filled in or moved and no integer made a float."""
    kinds = set(map(type, values)) - {type(None)}
    if kinds == {list}:
        return _is_plain(list(chain.from_iterable(filter(None, values))), True, exact)
    if kinds == {dict}:
        mappings = [value for value in values if value is not None]
        if in_list and len(set(map(tuple, mappings))) > 1:
            return False
        names = _shared_names(mappings, _MOST_KEYS) or []
        columns = ([mapping.get(name) for mapping in mappings] for name in names)
        return bool(names) and all(_is_plain(column, in_list, in_list) for column in columns)
    is_mixed_number = kinds == {int, float} and not exact
    return is_mixed_number or kinds in (set(), {int}, {float}, {str}, {bool}, {bytes})


def _merge(tables: list[pa.Table], path: Path) -> None:
    names = dict.fromkeys(name for table in tables for name in table.column_names)
    fields = [_common_field(name, [t for t in tables if name in t.column_names]) for name in names]
    schema = pa.schema(fields, tables[0].schema.metadata if tables else None)
    with pa.ipc.new_stream(str(path), schema) as writer:
        for batch in _batches(tables):
            writer.write_batch(pa.record_batch([_conform(batch, f) for f in fields], schema=schema))


def _batches(tables: list[pa.Table]) -> Iterator[pa.RecordBatch]:
    return chain.from_iterable(table.to_batches() for table in tables)


def _common_field(name: str, tables: list[pa.Table]) -> pa.Field:
    versions = [table.schema.field(name) for table in tables]
    # Arrow would join text and bytes by turning the text into bytes.
    is_text = {"string" in str(f.type) for f in versions if "null" not in str(f.type)}
    is_bytes = any("binary" in str(field.type) for field in versions)
    listed = {str(f.type) for f in versions if re.search("list<.*struct<", str(f.type))}
    if any(map(_is_pickled, versions)) or (is_bytes and len(is_text) > 1) or len(listed) > 1:
        return _pickled_field(name)
    try:
        schemas = [pa.schema([pa.field(name, field.type)]) for field in versions]
        field = pa.unify_schemas(schemas, promote_options="permissive").field(0)
        for batch in _batches(tables):
            _conform(batch, field)
    except _ARROW_ERRORS:
        return _pickled_field(name)
    return field


def _conform(batch: pa.RecordBatch, field: pa.Field) -> pa.Array:
    if field.name not in batch.schema.names:
        return pa.nulls(len(batch), field.type)
    column = batch.column(field.name)
    if _is_pickled(field) and not _is_pickled(batch.schema.field(field.name)):
        return _pickles(column.to_pylist())
    return column.cast(field.type)
