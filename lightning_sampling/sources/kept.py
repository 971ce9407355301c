"""Rows that are kept in memory and handed out many times."""

import copy
from typing import Any

from lightning_sampling.plan.integers import Ints
from lightning_sampling.sources.datasets import DatasetRows

_SCALARS = {str, bytes, int, float, bool, type(None)}


class KeptRows(DatasetRows):
    """A stream gives its held-out rows only once, so whoever edits them gets a copy."""

    def read(self, indices: Ints) -> list[Any]:
        return list(map(copied, super().read(indices)))


def copied(value: Any) -> Any:
    if type(value) is dict:
        return {key: copied(item) for key, item in value.items()}
    if type(value) is list:
        return value[:] if set(map(type, value)) <= _SCALARS else list(map(copied, value))
    try:
        return value if type(value) in _SCALARS else copy.deepcopy(value)
    except (TypeError, RuntimeError):
        # An audio decoder, say, which is only read from.
        return value
