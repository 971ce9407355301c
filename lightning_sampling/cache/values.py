"""Write small Python values as JSON, with the types that JSON lacks.

>>> from_json(to_json({("label",): [b"a", (1, None)]}))
{('label',): [b'a', (1, None)]}

A named tuple comes back as a plain one, and any mapping as a dict.
"""

import json
from base64 import b64decode, b64encode
from typing import Any

import numpy as np


def to_json(value: object) -> str:
    return json.dumps(_encode(value))


def from_json(text: str) -> Any:
    return json.loads(text, object_hook=_decode)


def _encode(value: object) -> Any:
    if isinstance(value, list):
        return list(map(_encode, value))
    if isinstance(value, tuple):
        return {"tuple": list(map(_encode, value))}
    if isinstance(value, dict):
        return {"dict": [[_encode(key), _encode(item)] for key, item in value.items()]}
    if isinstance(value, bytes):
        return {"bytes": b64encode(value).decode()}
    if isinstance(value, np.ndarray):
        return {"array": [_encode(value.tobytes()), value.dtype.str, value.shape]}
    return value.item() if isinstance(value, np.generic) else value


def _decode(tagged: dict[str, Any]) -> Any:
    ((tag, value),) = tagged.items()
    if tag == "array":
        content, dtype, shape = value
        return np.frombuffer(content, dtype).reshape(shape).copy()
    return b64decode(value) if tag == "bytes" else tuple(value) if tag == "tuple" else dict(value)
