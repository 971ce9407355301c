"""The rows of several splits, one after another."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from lightning_sampling.plan.integers import Ints
from lightning_sampling.storage.fingerprint import fingerprint
from lightning_sampling.storage.rows import Rows


class JoinedRows(Rows):
    def __init__(self, members: Sequence[Rows]) -> None:
        self._members = members
        self._begins = np.cumsum([0, *map(len, members)])

    def __len__(self) -> int:
        return int(self._begins[-1])

    @property
    def identity(self) -> str:
        return fingerprint("joined", [rows.identity for rows in self._members])

    def check(self, indices: Ints | None) -> None:
        if indices is None:
            for rows in self._members:
                rows.check(None)
        else:
            for rows, _, own in self._by_member(indices):
                rows.check(own)

    def read(self, indices: Ints) -> list[Any]:
        return self._gathered(indices, lambda rows, own: rows.read(own))

    def read_uniform(self, indices: Ints) -> list[Any]:
        return self._gathered(indices, lambda rows, own: rows.read_uniform(own))

    def _gathered(self, indices: Ints, read: Callable[[Rows, Ints], list[Any]]) -> list[Any]:
        found: dict[int, Any] = {}
        for rows, places, own in self._by_member(indices):
            found.update(zip(places.tolist(), read(rows, own), strict=True))
        return [found[place] for place in range(len(indices))]

    def _by_member(self, indices: Ints) -> Iterator[tuple[Rows, Ints, Ints]]:
        """Each that has some of these: their places among them, and its own indices."""
        members = self._begins.searchsorted(indices, "right") - 1
        for member in np.unique(members).tolist():
            places = np.flatnonzero(members == member)
            yield self._members[member], places, indices[places] - self._begins[member]
