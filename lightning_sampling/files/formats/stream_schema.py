"""Give a stream's rows the columns and types that the cache would give them.

The schema is the one that the cache makes of a sample of the source (see `files/stream_types.py`).
As in the cache, each row has two forms. A user's function sees the values as they were written,
and the default collate sees them in the column's one type, so that all batches have one dtype.

>>> from lightning_sampling.cache.stored import find_schema
>>> schema = find_schema([[{"n": 7}, {"n": 2.5, "tag": "a"}]])
>>> conform_to_schema([{"n": 7}], schema)
[{'n': 7, 'tag': None}]
>>> ColumnPromotion(schema)({"n": 7, "tag": None})
{'n': 7.0, 'tag': None}
"""

from typing import Any

import pyarrow as pa

from lightning_sampling.cache.columns import EXACT_PREFIX, WHOLE_ROW, Sparse, restore_exact
from lightning_sampling.cache.failures import BadRow
from lightning_sampling.cache.stored import Batch
from lightning_sampling.files.formats.json_rows import fill_keys

_LARGEST_EXACT_FLOAT = 2**53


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
    for name, template in _find_promoted_columns(schema).items():
        if isinstance(template, dict):
            for row in rows:
                if type(row) is not BadRow:
                    row[name] = restore_exact(row[name], _promote(row[name], template))
    return rows


class ColumnPromotion:
    """Gives a row's values the types of their columns. It is false if it would change nothing."""

    def __init__(self, schema: pa.Schema) -> None:
        self._templates = _find_promoted_columns(schema)

    def __bool__(self) -> bool:
        return bool(self._templates)

    def __call__(self, row: dict[str, Any]) -> dict[str, Any]:
        return row | {
            name: _promote(row.get(name), template) for name, template in self._templates.items()
        }

    def follow(self, promoted_row: dict[str, Any], mapped_row: dict[str, Any]) -> None:
        """Apply to what `map` returns from now on, given what it made of one promoted row.

        A column that `map` passed on keeps its type, and any other in which it gave a float is one
        of floats.
        """
        self._templates = {
            name: float if type(value) is float else self._templates[name]
            for name, value in mapped_row.items()
            if type(value) is float or (name in self._templates and value is promoted_row[name])
        }


def _find_promoted_columns(schema: pa.Schema) -> dict[str, Any]:
    """Return a template for each column whose type changes some of its values."""
    names = set(schema.names)
    return {
        field.name: _make_template(field.type)
        for field in schema
        if EXACT_PREFIX + field.name in names
    }


def _make_template(kind: pa.DataType) -> Any:
    """Describe an Arrow type in plain Python, which is quicker to walk: `{"xs": [float]}`."""
    if pa.types.is_struct(kind):
        return {field.name: _make_template(field.type) for field in kind}
    if isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        return [_make_template(kind.value_type)]
    return float if pa.types.is_floating(kind) else None


def _promote(value: Any, template: Any) -> Any:
    """Turn integers into floats and add missing keys. A value of another shape stays as it is."""
    if template is float and type(value) is int and abs(value) <= _LARGEST_EXACT_FLOAT:
        return float(value)
    if isinstance(template, list) and isinstance(value, list):
        return [_promote(item, template[0]) for item in value]
    if isinstance(template, dict) and isinstance(value, dict):
        keys = template | value
        return {key: _promote(value.get(key), template.get(key)) for key in keys}
    return value
