"""Warn of two ways in which a CSV file may be misread. Neither warning changes a row.

- The first line is taken for the header, but looks like a row.
- A column is read as text, but most of its cells are numbers.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from lightning_sampling.errors import short_repr, warn
from lightning_sampling.files.data_file import DataFile
from lightning_sampling.files.formats.cell_types import Columns, ColumnTypes
from lightning_sampling.files.formats.table_layout import TableLayout

_YEAR = re.compile(r"(1[89]|20)\d\d")
_FEW_CLASSES = 10

_warned: set[tuple[str, ...]] = set()


def warn_once(file: DataFile, topic: str, problem: str) -> None:
    """Warn once in each process for each file and topic, since a table is read several times."""
    if (key := (file.where, file.name, file.version, topic)) not in _warned:
        warn(f"{file.where}: {file.name}: {problem}")
        _warned.add(key)


@dataclass
class _NumberStats:
    """The counts of one column's cells when it is read with one decimal mark."""

    filled: int = 0
    non_numbers: int = 0
    example: str = ""
    example_line: int = 0


class TableWarnings:
    """Collects the evidence for both warnings. It must observe each chunk after `types` has."""

    def __init__(self, file: DataFile, types: ColumnTypes, layout: TableLayout) -> None:
        self._file, self._types, self._names = file, types, layout.names
        self._unchecked_header = layout.assumed_header
        self._problems: dict[str, str] = {}
        self._stats = {
            (index, mark): _NumberStats()
            for index in range(len(layout.names))
            for mark in types.decimal_marks
        }

    def observe(self, columns: Columns, lines: list[int]) -> None:
        """Look in a chunk for a header that is a row, and for text in a column of numbers."""
        header, self._unchecked_header = self._unchecked_header, None
        if header and (cell := self._find_row_like_cell(header, columns)) is not None:
            self._problems["header"] = (
                f"the header {short_repr(header)} looks like a row: {short_repr(cell)} is like the "
                "cells below it. Set load.column_names, or to confirm the header load.skiprows to "
                "the number of lines above it."
            )
        for (index, mark), stats in list(self._stats.items()):
            filled, positions = self._types.find_non_numbers(index, mark, columns[index])
            if positions and not stats.non_numbers:
                stats.example = columns[index][positions[0]]
                stats.example_line = lines[positions[0]]
            stats.filled += filled
            stats.non_numbers += len(positions)
            if 2 * stats.non_numbers > stats.filled:
                del self._stats[index, mark]

    def emit(self, is_whole_file: bool) -> None:
        """Give the warnings that the observed chunks call for."""
        best_by_column: dict[str, _NumberStats] = {}
        for (index, _), stats in sorted(self._stats.items(), key=lambda item: item[1].non_numbers):
            best_by_column.setdefault(self._names[index], stats)
        for name, stats in best_by_column.items():
            if stats.non_numbers and name not in self._types.declared:
                self._problems[f"column {name}"] = (
                    f"the column {name!r} is read as text, since {stats.non_numbers:,} of its "
                    f"{'' if is_whole_file else 'first '}{stats.filled:,} cells cannot be read as "
                    f"a number, such as {short_repr(stats.example)} on line {stats.example_line}. "
                    "Mend those, set load.thousands or load.decimal, or confirm it with "
                    f"load.dtype: {{{name}: str}}."
                )
        for topic, problem in self._problems.items():
            warn_once(self._file, topic, problem)

    def _find_row_like_cell(self, header: list[str], columns: Columns) -> str | None:
        """Return a cell of the header that looks like the cells below it, if there is one."""
        typed = [index for index in range(len(header)) if self._types.is_typed(index)]
        for index in typed:
            # One name above numbers proves a header. pandas leaves the name of its index empty.
            if not self._types.fits(index, header[index]) or (index == 0 and not header[0]):
                return None
        numbers = [
            header[index]
            for index in typed
            if header[index] and not _is_year_heading(header[index], columns[index])
        ]
        if numbers and not _are_consecutive(numbers):
            return numbers[0]
        # Files that were joined repeat their whole header, and a list of words may have any word.
        rows = [row for row in zip(*columns, strict=True) if list(map(str.strip, row)) != header]
        for index, cells in enumerate(zip(*rows, strict=True)):
            classes = set(map(str.strip, cells)) - {""}
            has_few_classes = len(classes) <= max(len(cells) // 2, _FEW_CLASSES)
            if index not in typed and has_few_classes and header[index] in classes:
                return header[index]
        return None


def _is_year_heading(name: str, cells: Sequence[str]) -> bool:
    """Return whether a name is a year, above cells that mostly are not."""
    if not _YEAR.fullmatch(name):
        return False
    return 2 * sum(bool(_YEAR.fullmatch(cell.strip())) for cell in cells) <= len(cells)


def _are_consecutive(names: list[str]) -> bool:
    """Return whether names count up, as those of a matrix's columns do."""
    if len(names) < 3 or not all(map(str.isdecimal, names)):
        return False
    return all(int(later) == int(earlier) + 1 for earlier, later in pairwise(names))
