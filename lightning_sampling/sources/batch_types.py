"""Give each column one type in all batches, also where no pass over the rows has settled it.

The cache sees every row, so 7, 8 and 2.5 make a column of floats. A stream, and a `map` that runs
on demand, know only some rows at setup. Their types come from those, and each later row is either
given them or refused.

The types are kept as a template, which has a row's shape, with `int` or `float` in the place of a
number and None in that of any other value. `UNSEEN` stands where no row has had a value yet.

>>> template = template_of_values([{"n": 7, "id": 1}, {"n": 2.5, "id": 2, "tag": "a"}])
>>> template
{'n': <class 'float'>, 'id': <class 'int'>, 'tag': None}
>>> conform({"n": 8, "id": 3}, template)
{'n': 8.0, 'id': 3, 'tag': None}
"""

from collections.abc import Iterable, Sequence
from itertools import chain
from operator import itemgetter
from types import NoneType
from typing import Any

import numpy as np
import pyarrow as pa

from lightning_sampling.cache.columns import EXACT_PREFIX, MOST_SPARE_KEYS, WHOLE_ROW, Sparse
from lightning_sampling.cache.failures import BadRow
from lightning_sampling.errors import SamplingError
from lightning_sampling.sources.fields import Fields

UNSEEN = ...

_LARGEST_EXACT_FLOAT = 2**53


def template_of_schema(schema: pa.Schema) -> dict[str, Any] | None:
    """Return the template of the rows that the cache stores under a schema."""
    if WHOLE_ROW in schema.names:
        return None
    fields = (field for field in schema if not field.name.startswith(EXACT_PREFIX))
    return {field.name: _template_of_type(field.type) for field in fields}


def _template_of_type(kind: pa.DataType, in_list: bool = False) -> Any:
    """Return the template of an Arrow type. `in_list` says that its values are items of lists."""
    if pa.types.is_null(kind):
        return UNSEEN
    # Mappings in lists are turns and tool calls, which make no tensor and stay as they are.
    if pa.types.is_struct(kind) and not in_list:
        return {field.name: _template_of_type(field.type) for field in kind}
    if isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        return [_template_of_type(kind.value_type, in_list=True)]
    return float if pa.types.is_floating(kind) else int if pa.types.is_integer(kind) else None


def template_of_values(values: Sequence[Any], in_list: bool = False) -> Any:
    """Return the template that the cache would give some rows, or the values of one column.

    `in_list` says that the values are items of lists, where mappings are left as they are.
    """
    values = [value for value in values if value is not None and type(value) is not BadRow]
    if not values:
        return UNSEEN
    kinds = set(map(type, values))
    if kinds == {list}:
        return [template_of_values(list(chain.from_iterable(values)), in_list=True)]
    if kinds and kinds <= {dict, Sparse} and not in_list:
        keys = dict.fromkeys(chain.from_iterable(values))
        if len(keys) > sum(map(len, values)) / len(values) + MOST_SPARE_KEYS:
            return None
        return {key: template_of_values([value.get(key) for value in values]) for key in keys}
    return int if kinds == {int} else float if kinds in ({float}, {int, float}) else None


def find_number_columns_with_nulls(rows: Sequence[Any]) -> list[str]:
    """Return the columns in which some rows have numbers, and some have nulls or nothing."""
    dicts = [row for row in rows if isinstance(row, dict)]
    kinds = {key: {type(row.get(key)) for row in dicts} for key in set().union(*dicts)}
    return [key for key, own in kinds.items() if {NoneType} < own <= {NoneType, int, float, bool}]


def fill_unseen(template: Any, found: Any) -> Any:
    """Return a template with the types that `found` has for its unseen values and new keys."""
    if template is UNSEEN:
        return found
    if isinstance(template, list) and isinstance(found, list):
        return [fill_unseen(template[0], found[0])]
    if isinstance(template, dict) and isinstance(found, dict):
        keys = template | found
        return {key: fill_unseen(template.get(key, UNSEEN), found.get(key, UNSEEN)) for key in keys}
    return template


def pick_template(template: Any, fields: Fields | None) -> Any:
    """Return the template of the rows that `fields` makes.

    Columns that a field stacks into one vector need no entry, since that is always float32.
    """
    if not fields:
        return template
    return {
        key: None if isinstance(column, tuple) else _template_at(template, column)
        for key, column in fields.items()
    }


def _template_at(template: Any, column: str | int) -> Any:
    """Return the part of a template that a name or a dotted path picks, if it has one."""
    if column == ".":
        return template
    if isinstance(template, dict) and column in template:
        return template[column]
    for step in str(column).split("."):
        if isinstance(template, dict):
            template = template.get(step, UNSEEN)
        elif template is not UNSEEN:
            template = template[0] if isinstance(template, list) else None
    return template


def fits(values: Iterable[Any], template: Any) -> bool:
    """Return whether some rows, or one column's values, have the template's types and keys."""
    if template is None:
        return True
    if template is UNSEEN:
        return all(value is None for value in values)
    if hasattr(values, "arrays"):
        # A stream may hand over whole columns, and those of numbers are judged by their dtype.
        arrays = values.arrays()
        has_keys = list(arrays) == list(template)
        return has_keys and all(fits(arrays[key], each) for key, each in template.items())
    if isinstance(values, np.ndarray) and values.dtype != object:
        while isinstance(template, list):
            template = template[0]
        return template is not {"f": int, "i": float, "u": float}.get(values.dtype.kind, "")
    if isinstance(template, list):
        return fits(chain.from_iterable(each for each in values if type(each) is list), template[0])
    if isinstance(template, dict):
        rows = [row for row in values if isinstance(row, dict)]
        if set(map(tuple, rows)) - {tuple(template)}:
            return False
        return all(fits(map(itemgetter(key), rows), inner) for key, inner in template.items())
    return (float if template is int else int) not in set(map(type, values))


def conform(value: Any, template: Any, path: str = "") -> Any:
    """Return a value with the template's floats and keys. A value of another shape stays as it is.

    A float in the place of an integer is an error, since earlier batches have held integers there.
    """
    if template is float and type(value) is int and abs(value) <= _LARGEST_EXACT_FLOAT:
        return float(value)
    if template is int and type(value) is float:
        raise SamplingError(
            f"the column {path!r} has {value!r}, but only whole numbers in the first rows that "
            "were read, and a column has one type in all batches. Return float(value) from map, "
            "leave the column out with fields, or exclude the row."
        )
    if isinstance(template, list) and type(value) is list:
        return [conform(item, template[0], path) for item in value]
    if isinstance(template, dict) and isinstance(value, dict):
        return {
            key: conform(value.get(key), template.get(key), f"{path}.{key}" if path else str(key))
            for key in template | value
        }
    return value
