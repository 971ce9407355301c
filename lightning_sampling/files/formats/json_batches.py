"""Arrow's parser for JSON Lines, used only where it gives what Python's would.

>>> json_batch(b'{"day": "2024-01-02", "n": 1}\\n{"day": null}\\n').to_pylist()
[{'day': '2024-01-02', 'n': 1}, {'day': None, 'n': None}]
>>> json_batch(b'{"n": 2.5}\\n{"n": 7}\\n') is None
True

Arrow is never left to infer a type: it takes dates for timestamps, and has no limit on nesting.
Python reads the first lines, and Arrow refuses any later key or type that those do not have.
"""

import json
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from lightning_sampling.files.formats.scanning import count_of, places_of
from lightning_sampling.storage.columns import ARROW_ERRORS, MOST_SPARE_KEYS, is_pickled, to_arrow

_SAMPLE_BYTES = 1 << 12, 1 << 17
"""The second is for rows whose keys are not all there from the start."""
_MOST_BYTES = 1 << 26


def json_batch(data: bytes) -> pa.RecordBatch | None:
    """What `to_arrow` makes of these lines of UTF-8, or None where that is not sure."""
    if len(data) > _MOST_BYTES or not (count := _count_objects(data)):
        return None
    tried = None
    for size in _SAMPLE_BYTES:
        schema = _schema_of(data[: data.find(b"\n", size) + 1 or None])
        if schema is None or schema == tried:
            break
        with suppress(*ARROW_ERRORS):
            batch = _parsed(data, tried := schema)
            return batch if len(batch) == count and _is_exact(batch, data) else None
    return None


def _count_objects(data: bytes) -> int:
    """Of lines, if each begins and ends with a brace. No object then spans two, as Arrow allows."""
    data = data if data.endswith(b"\n") else data + b"\n"
    codes, ends = np.frombuffer(data, np.uint8), places_of(b"\n", data)
    has_return = codes[ends - 1] == ord("\r")
    if count_of(b"\r", data) > has_return.sum():
        return 0
    firsts, lasts = codes[np.append(0, ends[:-1] + 1)], codes[ends - 1 - has_return]
    return len(ends) if (firsts == ord("{")).all() and (lasts == ord("}")).all() else 0


def _schema_of(sample: bytes) -> pa.Schema | None:
    with suppress(ValueError, RecursionError):
        schema = to_arrow([json.loads(line.decode()) for line in sample.splitlines()]).schema
        return None if any(map(is_pickled, schema)) else schema
    return None


def _parsed(data: bytes, schema: pa.Schema) -> pa.RecordBatch:
    table = pyarrow.json.read_json(
        pa.BufferReader(data),
        pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1),
        pyarrow.json.ParseOptions(schema, unexpected_field_behavior="error"),
    )
    # Some versions let bad UTF-8 through, and garble lists of nulls.
    table.validate(full=True)
    return table.combine_chunks().to_batches()[0]


def _is_exact(batch: pa.RecordBatch, data: bytes) -> bool:
    if sum(column.null_count for column in batch.columns) > MOST_SPARE_KEYS * len(batch):
        return False
    if not any(map(_may_be_evened, batch.columns)):
        return True
    member = "|".join(map(_member_pattern, batch.schema))
    pattern = rf"^(?:\{{\s*(?:(?:{member}),?\s*)*\}}\s*)*$"
    return bool(pc.match_substring_regex(pa.array([data]), pattern)[0].as_py())


def _may_be_evened(values: pa.Array) -> bool:
    """Arrow does not tell 7 from 7.0, a missing key from a null, or one order of keys from another.
    It also has words for infinity that Python lacks."""
    if pa.types.is_list(values.type):
        return _may_be_evened(values.flatten())
    if pa.types.is_floating(values.type):
        numbers = values.drop_null().to_numpy()
        return not (numbers > np.floor(numbers)).all()
    return bool(pa.types.is_struct(values.type))


def _member_pattern(field: pa.Field) -> str:
    spellings = {json.dumps(field.name, ensure_ascii=escaped) for escaped in (True, False)}
    # The pattern is matched against bytes.
    keys = ("".join(rf"\x{byte:02x}" for byte in key.encode()) for key in spellings)
    return rf"(?:{'|'.join(keys)})\s*:\s*{_value_pattern(field.type)}"


def _value_pattern(kind: pa.DataType) -> str:
    """It may be loose about syntax, which Arrow has checked."""
    if pa.types.is_struct(kind):
        pattern = r"\{\s*" + r",\s*".join(map(_member_pattern, kind)) + r"\}"
    elif pa.types.is_list(kind):
        pattern = rf"\[\s*(?:{_value_pattern(kind.value_type)}(?:,\s*)?)*\]"
    elif pa.types.is_string(kind):
        pattern = r'"(?:[^"\\]|\\.)*"'
    else:
        pattern = r"-?\d+[.eE][-+\deE]+" if pa.types.is_floating(kind) else r"[-\w]+"
    return rf"(?:null|{pattern})\s*"
