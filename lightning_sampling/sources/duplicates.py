"""The digests of the held-out rows, by which a training row is known to be a duplicate.

>>> held_out = HeldOutDigests(np.array([3, 8], np.uint64))
>>> held_out.find([[8], [], [1, 2], [5, 3]]).tolist()
[True, False, False, True]
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import numpy as np
import xxhash
from numpy.typing import NDArray

from lightning_sampling.order.integers import Keys


@dataclass(frozen=True, eq=False)
class HeldOutDigests:
    """Digests of the held-out documents' tokens, or of the held-out pictures and sounds."""

    values: Keys
    """The digests in ascending order. There is at least one."""
    are_decoded: bool = False
    """Whether they are those of decoded pictures, since a stream does not keep the files."""

    @cached_property
    def checksum(self) -> str:
        return xxhash.xxh3_64_hexdigest(self.values.astype("<u8").tobytes())

    def find(self, digests_by_row: Iterable[list[int]]) -> NDArray[np.bool_]:
        """Return whether each row has one of these digests."""
        by_row = list(digests_by_row)
        digests = np.fromiter(chain.from_iterable(by_row), np.uint64)
        is_held = self.values.take(self.values.searchsorted(digests), mode="clip") == digests
        rows = np.arange(len(by_row)).repeat(list(map(len, by_row)))
        return np.bincount(rows[is_held], minlength=len(by_row)) > 0
