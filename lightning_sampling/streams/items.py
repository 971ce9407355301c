"""Rows of a stream, and where each lies."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

from lightning_sampling.streams.columns import Columns, joined
from lightning_sampling.streams.stream import Item


@dataclass(slots=True)
class Items:
    """Side by side, so that no object is made for a row unless something looks at it alone.

    Once they are packed, a value is a sample, and has a list of parts and one of rows.
    """

    values: Sequence[Any]
    parts: Sequence[Any]
    rows: Sequence[Any]

    @classmethod
    def joined(cls, runs: Sequence["Items"]) -> "Items":
        if len(runs) == 1:
            return runs[0]
        parts = list(chain.from_iterable(run.parts for run in runs))
        rows = list(chain.from_iterable(run.rows for run in runs))
        return cls(joined([run.values for run in runs]), parts, rows)

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[Item]:
        return zip(self.values, self.parts, self.rows, strict=True)

    def only(self, chosen: slice | list[int]) -> "Items":
        return Items(*(_only(each, chosen) for each in (self.values, self.parts, self.rows)))


def _only(values: Sequence[Any], chosen: slice | list[int]) -> Any:
    if isinstance(chosen, slice) or type(values) is Columns:
        return values[chosen]  # type: ignore[index]
    return [values[index] for index in chosen]
