"""Give a stream's rows the columns that the cache would give them.

The schema is the one that the cache makes of a sample of the source (see `files/stream_types.py`).
The values stay as they were written, which is how a user's function gets them from the cache too.

>>> from lightning_sampling.cache.stored import find_schema
>>> schema = find_schema([[{"n": 7}, {"n": 2.5, "tag": "a"}]])
>>> conform_to_schema([{"n": 7}], schema)
[{'n': 7, 'tag': None}]
"""

from typing import Any

import pyarrow as pa

from lightning_sampling.cache.columns import EXACT_PREFIX, WHOLE_ROW, Sparse
from lightning_sampling.cache.failures import BadRow
from lightning_sampling.cache.stored import Batch
from lightning_sampling.files.formats.json_rows import fill_keys


def conform_to_schema(rows: Batch, schema: pa.Schema) -> Batch:
    """Return rows with the schema's columns first, and with None wherever a key is missing."""
    if WHOLE_ROW in schema.names:
        # The rows have so many keys of their own that the cache fills in none.
        if not isinstance(rows, list):
            return rows
        return [row if type(row) is BadRow else Sparse(row) for row in rows]
    names = [name for name in schema.names if not name.startswith(EXACT_PREFIX)]
    if not isinstance(rows, list):
        for name in names:
            if name not in rows.schema.names:
                rows = rows.append_column(name, pa.nulls(len(rows)))
        return rows.select(list(dict.fromkeys([*names, *rows.schema.names])))
    rows = fill_keys(rows, names)
    for field in schema:
        if pa.types.is_struct(field.type):
            keys = _nested_keys(field.type)
            for row in rows:
                if type(row) is not BadRow:
                    row[field.name] = _allow_missing_keys(row[field.name], keys)
    return rows


def _nested_keys(kind: pa.DataType) -> dict[str, Any]:
    """Return the keys of a struct as nested dicts, which are quicker to walk than Arrow's types."""
    fields = kind if pa.types.is_struct(kind) else ()
    return {field.name: _nested_keys(field.type) for field in fields}


def _allow_missing_keys(value: Any, keys: dict[str, Any]) -> Any:
    """Return a value in which each mapping that lacks some of its keys reads them as None."""
    if not (keys and isinstance(value, dict)):
        return value
    inner = {key: _allow_missing_keys(item, keys.get(key, {})) for key, item in value.items()}
    return inner if inner.keys() >= keys.keys() else Sparse(inner)
