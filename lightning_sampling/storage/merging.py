"""Bring batches of different schemas to one.

A column's type is settled only after its last row, so a late key, a long run of nulls and a float
among integers all do no harm.
"""

import pickle
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa

from lightning_sampling.storage.columns import (
    ARROW_ERRORS,
    EXACT,
    MOST_SPARE_KEYS,
    WHOLE_ROW,
    Sparse,
    as_written,
    exact_pickles,
    is_pickled,
    pickled_field,
    pickles,
)


def merged(
    tables: list[pa.Table], rows_of: Callable[[pa.RecordBatch], list[Any]]
) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
    batches = [batch for table in tables for batch in table.to_batches()]
    holders = defaultdict(list)
    for table in tables:
        for name in table.column_names:
            holders[name].append(table)
    cells = sum(len(table) * table.num_columns for table in tables)
    if len(holders) > cells / max(sum(map(len, tables)), 1) + MOST_SPARE_KEYS:
        schema = pa.schema([pickled_field(WHOLE_ROW)])
        usual = {name for name, having in holders.items() if len(having) == len(tables)}

        def whole(row: Any) -> tuple[Any]:
            if not isinstance(row, dict):
                return (row,)
            return (Sparse({k: v for k, v in row.items() if v is not None or k in usual}),)

        wholes = (pickles(map(whole, rows_of(batch))) for batch in batches)
        return schema, (pa.record_batch([rows], schema=schema) for rows in wholes)

    fields = {}
    for name, having in holders.items():
        if not (name.startswith(EXACT) and is_pickled(having[0].schema.field(name))):
            fields[name] = common = _common_field(name, having)
            is_evened = any(_evens(common.type, table.schema.field(name).type) for table in having)
            if is_evened or (EXACT + name in holders and not is_pickled(common)):
                fields[EXACT + name] = pickled_field(EXACT + name)
    schema = pa.schema(fields.values(), tables[0].schema.metadata if tables else None)

    def conformed(batch: pa.RecordBatch) -> pa.RecordBatch:
        columns = {name: _conform(batch, field) for name, field in fields.items()}
        for name, column in zip(batch.schema.names, batch.columns, strict=True):
            if name in fields and _evens(fields[name].type, column.type):
                changed = exact_pickles(column.to_pylist(), columns[name])
                columns[EXACT + name] = columns[EXACT + name].fill_null(changed)
        return pa.record_batch(list(columns.values()), schema=schema)

    return schema, map(conformed, batches)


def _evens(common: pa.DataType, given: pa.DataType) -> bool:
    """Whether casting may make an integer a float, or give a mapping more keys."""
    if common == given or not re.search("struct|float|double", str(common)):
        return False
    return bool(re.search("struct|int", str(given)))


def _common_field(name: str, tables: list[pa.Table]) -> pa.Field:
    versions = [table.schema.field(name) for table in tables]
    # Arrow would join text and bytes by turning the text into bytes.
    is_text = {"string" in str(f.type) for f in versions if "null" not in str(f.type)}
    is_bytes = any("binary" in str(field.type) for field in versions)
    listed = {str(f.type) for f in versions if re.search("list<.*struct<", str(f.type))}
    if any(map(is_pickled, versions)) or (is_bytes and len(is_text) > 1) or len(listed) > 1:
        return pickled_field(name)
    try:
        schemas = [pa.schema([pa.field(name, field.type)]) for field in versions]
        field = pa.unify_schemas(schemas, promote_options="permissive").field(0)
        if _leaves(field.type) > max(_leaves(f.type) for f in versions) + MOST_SPARE_KEYS:
            return pickled_field(name)
        for batch in (batch for table in tables for batch in table.to_batches()):
            _conform(batch, field)
    except ARROW_ERRORS:
        return pickled_field(name)
    return field


def _leaves(kind: pa.DataType) -> int:
    return sum(_leaves(kind.field(index).type) for index in range(kind.num_fields)) or 1


def _conform(batch: pa.RecordBatch, field: pa.Field) -> pa.Array:
    if field.name not in batch.schema.names:
        return pa.nulls(len(batch), field.type)
    column = batch.column(field.name)
    if is_pickled(field) and not is_pickled(batch.schema.field(field.name)):
        values = column.to_pylist()
        second = EXACT + field.name
        if second in batch.schema.names and is_pickled(batch.schema.field(second)):
            pairs = zip(batch.column(second).to_pylist(), values, strict=True)
            values = [as_written(pickle.loads(exact), v) if exact else v for exact, v in pairs]
        return pickles(values)
    if column.type != field.type:
        column = column.cast(field.type)
        # Arrow's cast can garble lists of nulls.
        column.validate()
    return column
