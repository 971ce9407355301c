"""Hand out copies of rows that are kept in memory, so that a user's function may edit them."""

import copy
from typing import Any

from lightning_sampling.order.integers import Ints
from lightning_sampling.sources.datasets import DatasetRows

_SCALARS = {str, bytes, int, float, bool, type(None)}


class InMemoryRows(DatasetRows):
    """A list of rows that cannot be read again, such as those that a stream holds out."""

    def read(self, indices: Ints) -> list[Any]:
        return list(map(copy_row, super().read(indices)))


def copy_row(value: Any) -> Any:
    """Return a deep copy of a row. For plain values this is much quicker than `deepcopy`."""
    if type(value) is dict:
        return {key: copy_row(item) for key, item in value.items()}
    if type(value) is list:
        return value[:] if set(map(type, value)) <= _SCALARS else list(map(copy_row, value))
    try:
        return value if type(value) in _SCALARS else copy.deepcopy(value)
    except Exception:
        # An audio decoder cannot be copied, but is only read from. Nor can a broken picture, whose
        # error is reported with its row when a function meets it.
        return value
