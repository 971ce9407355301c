"""Bring batches of different schemas to one schema.

A column's type is settled only after its last row, so a late key, a long run of nulls and a float
among integers all do no harm.
"""

import pickle
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa

from lightning_sampling.cache.columns import (
    ARROW_ERRORS,
    EXACT_PREFIX,
    MOST_SPARE_KEYS,
    WHOLE_ROW,
    Sparse,
    is_pickled,
    pickle_changed,
    pickle_column,
    pickled_field,
    restore_exact,
)


def merge_schemas(tables: list[pa.Table]) -> pa.Schema:
    """Return the one schema that holds the rows of all tables."""
    tables_by_column = defaultdict(list)
    for table in tables:
        for name in table.column_names:
            tables_by_column[name].append(table)
    cells = sum(len(table) * table.num_columns for table in tables)
    if len(tables_by_column) > cells / max(sum(map(len, tables)), 1) + MOST_SPARE_KEYS:
        return pa.schema([pickled_field(WHOLE_ROW)])
    fields = {}
    for name, having in tables_by_column.items():
        if name.startswith(EXACT_PREFIX) and is_pickled(having[0].schema.field(name)):
            continue
        fields[name] = common = _find_common_field(name, having)
        exact_name = EXACT_PREFIX + name
        is_promoted = any(may_promote(common.type, t.schema.field(name).type) for t in having)
        if is_promoted or (exact_name in tables_by_column and not is_pickled(common)):
            fields[exact_name] = pickled_field(exact_name)
    return pa.schema(fields.values(), tables[0].schema.metadata if tables else None)


def merge_tables(
    tables: list[pa.Table], to_rows: Callable[[pa.RecordBatch], list[Any]]
) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
    """Return the tables' common schema, and all their batches converted to it.

    `to_rows` reads a batch back, which is needed if the rows must be pickled whole.
    """
    schema = merge_schemas(tables)
    batches = [batch for table in tables for batch in table.to_batches()]
    if schema.names != [WHOLE_ROW] or all(table.column_names == [WHOLE_ROW] for table in tables):
        return schema, (conform_batch(batch, schema) for batch in batches)
    shared_keys = set.intersection(*(set(table.column_names) for table in tables))

    def wrap(row: Any) -> tuple[Any]:
        if not isinstance(row, dict):
            return (row,)
        return (Sparse({k: v for k, v in row.items() if v is not None or k in shared_keys}),)

    columns = (pickle_column(map(wrap, to_rows(batch))) for batch in batches)
    return schema, (pa.record_batch([column], schema=schema) for column in columns)


def conform_batch(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    """Cast a batch to a schema, and keep each value that this changes in its exact column."""
    columns = {field.name: _conform_column(batch, field) for field in schema}
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        if EXACT_PREFIX + name in columns and may_promote(columns[name].type, column.type):
            changed = pickle_changed(column.to_pylist(), columns[name])
            columns[EXACT_PREFIX + name] = columns[EXACT_PREFIX + name].fill_null(changed)
    return pa.record_batch(list(columns.values()), schema=schema)


def may_promote(common: pa.DataType, given: pa.DataType) -> bool:
    """Return whether a cast to `common` may make an integer a float, or add keys to a mapping."""
    if common == given or not re.search("struct|float|double", str(common)):
        return False
    return bool(re.search("struct|int", str(given)))


def _find_common_field(name: str, tables: list[pa.Table]) -> pa.Field:
    """Return the field that holds a column of all these tables. It is pickled if no type does."""
    versions = [table.schema.field(name) for table in tables]
    # Arrow would join text and bytes by turning the text into bytes.
    is_text = {"string" in str(f.type) for f in versions if "null" not in str(f.type)}
    is_bytes = any("binary" in str(field.type) for field in versions)
    # Mappings in lists are turns and tool calls, which must not gain keys.
    lists_of_mappings = {str(f.type) for f in versions if re.search("list<.*struct<", str(f.type))}
    would_garble = (is_bytes and len(is_text) > 1) or len(lists_of_mappings) > 1
    if would_garble or any(map(is_pickled, versions)):
        return pickled_field(name)
    try:
        schemas = [pa.schema([pa.field(name, field.type)]) for field in versions]
        field = pa.unify_schemas(schemas, promote_options="permissive").field(0)
        widest = max(_count_leaves(version.type) for version in versions)
        if _count_leaves(field.type) > widest + MOST_SPARE_KEYS:
            return pickled_field(name)
        for batch in (batch for table in tables for batch in table.to_batches()):
            _conform_column(batch, field)
    except ARROW_ERRORS:
        return pickled_field(name)
    return field


def _count_leaves(kind: pa.DataType) -> int:
    return sum(_count_leaves(kind.field(index).type) for index in range(kind.num_fields)) or 1


def _conform_column(batch: pa.RecordBatch, field: pa.Field) -> pa.Array:
    """Return a batch's column in the type of `field`, or nulls if the batch lacks it."""
    if field.name not in batch.schema.names:
        return pa.nulls(len(batch), field.type)
    column = batch.column(field.name)
    if is_pickled(field) and not is_pickled(batch.schema.field(field.name)):
        values = column.to_pylist()
        exact_name = EXACT_PREFIX + field.name
        if exact_name in batch.schema.names and is_pickled(batch.schema.field(exact_name)):
            pairs = zip(batch.column(exact_name).to_pylist(), values, strict=True)
            values = [restore_exact(pickle.loads(exact), v) if exact else v for exact, v in pairs]
        return pickle_column(values)
    if column.type != field.type:
        column = column.cast(field.type)
        # Arrow's cast can garble lists of nulls.
        column.validate()
    return column
