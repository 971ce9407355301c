"""Two things that a table may be read wrongly for. They are warned of, and change no row."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise

from lightning_sampling.errors import brief, warn
from lightning_sampling.files.data_file import DataFile
from lightning_sampling.files.formats.cells import ColumnTypes

Columns = Sequence[Sequence[str]]

_YEAR = re.compile(r"(1[89]|20)\d\d")
_FEW_CLASSES = 10


@dataclass
class _Tally:
    """Of one column, read with one decimal mark."""

    filled: int = 0
    strays: int = 0
    example: tuple[str, int] = ("", 0)


class Doubts:
    """It is shown each chunk after the column types are."""

    def __init__(
        self, file: DataFile, types: ColumnTypes, names: list[str], header: list[str] | None
    ) -> None:
        self._file, self._types, self._names, self._header = file, types, names, header
        self._tallies = {(i, mark): _Tally() for i in range(len(names)) for mark in types.marks}
        self._messages: list[str] = []

    def observe(self, columns: Columns, lines: list[int]) -> None:
        if self._header and (cell := self._like_a_row(self._header, columns)) is not None:
            self._messages.append(
                f"the header {brief(self._header)} looks like a row: {brief(cell)} is like the "
                "cells below it. Set load.column_names, or to confirm the header load.skiprows to "
                "the number of lines above it."
            )
        self._header = None
        for (index, mark), tally in list(self._tallies.items()):
            filled, strays = self._types.misfits(index, mark, columns[index])
            if strays and not tally.strays:
                tally.example = columns[index][strays[0]], lines[strays[0]]
            tally.filled, tally.strays = tally.filled + filled, tally.strays + len(strays)
            if 2 * tally.strays > tally.filled:
                del self._tallies[index, mark]

    def warn(self, whole: bool) -> None:
        fewest: dict[int, _Tally] = {}
        for (index, _), tally in sorted(self._tallies.items(), key=lambda item: item[1].strays):
            fewest.setdefault(index, tally)
        for index, tally in fewest.items():
            name, (cell, line) = self._names[index], tally.example
            if tally.strays and not self._types.is_given(name):
                self._messages.append(
                    f"the column {name!r} is read as text, since {tally.strays:,} of its "
                    f"{'' if whole else 'first '}{tally.filled:,} cells cannot be read as a "
                    f"number, such as {brief(cell)} on line {line}. Mend those, set load.thousands "
                    f"or load.decimal, or confirm it with load.dtype: {{{name}: str}}."
                )
        for message in self._messages:
            warn_once(self._file, message, whole)

    def _like_a_row(self, header: list[str], columns: Columns) -> str | None:
        typed = [i for i in range(len(header)) if self._types.is_typed(i)]
        # One name above numbers shows a header. pandas leaves that of its index empty.
        if not all(self._types.fits(i, header[i]) and (header[i] or i) for i in typed):
            return None
        numbers = [i for i in typed if header[i] and not _is_year_heading(header[i], columns[i])]
        if numbers and not _count_up([header[i] for i in numbers]):
            return header[numbers[0]]
        # Files that were joined repeat their whole header, and a list of words may have any word.
        rows = [row for row in zip(*columns, strict=True) if list(map(str.strip, row)) != header]
        for index, cells in enumerate(zip(*rows, strict=True)):
            classes = set(map(str.strip, cells)) - {""}
            if index not in typed and header[index] in classes:
                if len(classes) <= max(len(cells) // 2, _FEW_CLASSES):
                    return header[index]
        return None


def _is_year_heading(name: str, cells: Sequence[str]) -> bool:
    years = sum(bool(_YEAR.fullmatch(cell.strip())) for cell in cells)
    return bool(_YEAR.fullmatch(name)) and 2 * years <= len(cells)


def _count_up(names: list[str]) -> bool:
    """As the columns of a matrix are named."""
    if len(names) < 3 or not all(map(str.isdecimal, names)):
        return False
    return all(int(later) == int(earlier) + 1 for earlier, later in pairwise(names))


def warn_once(file: DataFile, problem: str, whole: bool) -> None:
    """A stream opens its file again in every pass."""
    _warn_once(f"{file.where}: {file.name}: {problem}", file.version, whole)


@cache
def _warn_once(message: str, version: str, whole: bool) -> None:
    warn(message)
