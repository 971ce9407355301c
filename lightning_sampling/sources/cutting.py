"""Cut a selection's rows into parts, and name each by its rows and not by their numbers.

No part reaches over the end of a file, so a file's parts stay the same when others are added.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import xxhash

from lightning_sampling.plan.integers import Ints, ints
from lightning_sampling.sources.selection import Selection
from lightning_sampling.storage.failures import NO_PART, Failure
from lightning_sampling.storage.parts import keep_failures

PART_ROWS = tuple(256 << doubled for doubled in range(9))
"""The sizes that a part may be cut to."""
_LEAST_ALONE = 8192
"""In one process smaller parts gain nothing but a shorter way back after a kill."""
_LEAST_PARTS, _PARTS_EACH = 16, 4

Span = tuple[int, int]
"""Of places in the selection."""


class Cutter:
    def __init__(self, rows: Selection, width: int) -> None:
        self._rows, self._width, self._stretches = rows, width, rows.rows.stretches
        if self._stretches is None:
            self._keys, self._edges = [rows.identity], [0, len(rows)]
            return
        # A function may remember what it has seen, so a copy of a file has parts of its own.
        seen, self._keys = Counter[str](), []
        for key, _ in self._stretches:
            self._keys.append(f"{key} {seen[key]}")
            seen[key] += 1
        self._firsts = np.cumsum([0, *(size for _, size in self._stretches)])
        by_address = replace(rows, to_origin=None)
        edges = by_address.count_before(self._firsts) if rows.to_address else self._firsts
        self._edges = edges.tolist()

    def names(self, begin: int, end: int) -> list[object]:
        """Of some rows: the same wherever they are in a source."""
        if self._stretches is None:
            return [*self._keys, begin, end]
        addresses, names = self._rows.locate(np.arange(begin, end)), list[object]()
        first, last = self._firsts.searchsorted(addresses[[0, -1]], "right") - 1
        for stretch in range(first, last + 1):
            low, high = addresses.searchsorted(self._firsts[stretch : stretch + 2])
            own = addresses[low:high] - self._firsts[stretch]
            names += self._keys[stretch], xxhash.xxh3_128_hexdigest(own.data)
        return names

    def cut(self, folder_of: Callable[[int, int], Path], multiple: int = 1) -> dict[Span, Path]:
        """Each part begins at a `multiple`. Rows that were cut before are cut the same way, so
        that their parts are found whatever runs the others."""
        parts: dict[Span, Path] = {}
        for begin, end in pairwise(self._edges):
            usual = list(self._spans(begin, end, self._part_rows, multiple))
            folders = {span: folder_of(*span) for span in usual[:1]}
            if usual and not folders[usual[0]].exists():
                sizes = {next(self._spans(begin, end, size, multiple)): size for size in PART_ROWS}
                found = (n for s, n in sizes.items() if s not in folders and folder_of(*s).exists())
                if size := next(found, None):
                    usual = list(self._spans(begin, end, size, multiple))
            parts |= {span: folders.get(span) or folder_of(*span) for span in usual}
        return parts

    def rounded(self, place: int, multiple: int) -> int:
        return min(-(-place // multiple) * multiple, len(self._rows))

    @property
    def _part_rows(self) -> int:
        wanted = len(self._rows) // max(_LEAST_PARTS, _PARTS_EACH * self._width)
        wanted = max(wanted, _LEAST_ALONE if self._width == 1 else 0)
        return max((size for size in PART_ROWS if size <= wanted), default=PART_ROWS[0])

    def _spans(self, begin: int, end: int, size: int, multiple: int) -> Iterator[Span]:
        for low in range(begin, end, size):
            span = self.rounded(low, multiple), self.rounded(min(low + size, end), multiple)
            if span[0] < span[1]:
                yield span


def batches_in(rows: Selection, span: Span, size: int) -> Iterator[tuple[int, Ints]]:
    """The place of each batch's first row, and the addresses of its rows."""
    for begin in range(*span, size):
        yield begin, rows.locate(np.arange(begin, min(begin + size, span[1])))


def keep_row_failures(folder: Path, rows: Selection, begin: int, failed: Iterable[Failure]) -> None:
    """Of the part that begins there."""
    if failures := list(failed):
        places = rows.count_before(ints([failure.row for failure in failures])) - begin
        messages = (f.message.removeprefix(_opening(rows, f.row)) for f in failures)
        keep_failures(
            folder, [Failure(0, *pair) for pair in zip(places.tolist(), messages, strict=True)]
        )


def named_row(rows: Selection, kept: Failure) -> Failure:
    (number,) = rows.numbers_at(ints([kept.row])).tolist()
    return Failure(NO_PART, number, _opening(rows, number) + kept.message)


def _opening(rows: Selection, number: int) -> str:
    return f"{rows.where}, row {number}: "
