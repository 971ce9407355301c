"""Refuse a CSV file that could be misread in one of two ways.

- The first line is taken for the header, but looks like a row.
- A column would be read as text, but all of its cells are numbers except for a few strays, or
  except for one file that has a placeholder in all its rows.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from lightning_sampling.errors import short_repr
from lightning_sampling.files.data_file import DataFile
from lightning_sampling.files.formats.cell_types import TYPED, Columns, ColumnSummary, ColumnTypes
from lightning_sampling.files.formats.table_layout import TableLayout

_YEAR = re.compile(r"(1[89]|20)\d\d")
_FEW_CLASSES = 10
_COMPARED_ROWS = 200
_KINDS_OF_TEXT = {
    "address": re.compile(r"\w+://\S+|[^\s@]+@\S+\.\w+"),
    "file": re.compile(
        r"(?i).*\.(jpe?g|png|gif|bmp|webp|tiff?|wav|flac|mp3|ogg|mp4|np[yz]|txt|pt)"
    ),
    "path": re.compile(r"\S*[/\\]\S*\d\S*"),
    "date": re.compile(r"\d{1,4}[-/.]\d\d?[-/.]\d{1,4}\b.*"),
    "code": re.compile(r"[\w-]*\d{3}[\w-]*"),
    "question": re.compile(r"(?s).*[?？]"),
    "sentence": re.compile(r"(?s).*[^\W\d]{2}\s?[.!][\"')]?|.*[。！]|(\S+\s+){5}.*"),
}
_COLUMN_WORDS = frozenset(
    "answer caption category chosen class code comment completion content context date description"
    " document english file filename id image input instruction key label language line message"
    " name number output path prompt query question rejected response review score sentence source"
    " summary target text time title transcript translation type url value word".split()
)
_GROUPED_NUMBER = re.compile(r"-?\d{1,3}([.,' ]\d{3})+([.,]\d+)?")
_ROWS_PER_STRAY = 20
_MOST_STRAYS = 1000


@dataclass
class _NumberStats:
    """The counts of one column's cells when it is read with one decimal mark."""

    filled: int = 0
    non_numbers: int = 0
    strays: dict[str, int] = field(default_factory=dict)
    """The distinct cells that are no numbers, each with its first line."""

    @property
    def is_number_column(self) -> bool:
        """Whether the strays are placeholders or formatted numbers, and not text of its own."""
        # A code such as `007` makes its column text by right.
        has_code = any(cell.lstrip("-").isdigit() for cell in self.strays)
        if has_code or not 0 < 2 * self.non_numbers <= self.filled:
            return False
        are_few = len(self.strays) <= min(max(self.filled // _ROWS_PER_STRAY, 1), _MOST_STRAYS)
        return are_few or all(map(_GROUPED_NUMBER.fullmatch, self.strays))


class TableChecks:
    """Collects the evidence for both errors. Give each chunk to `types` first."""

    def __init__(self, file: DataFile, types: ColumnTypes, layout: TableLayout) -> None:
        self._file, self._types, self._layout = file, types, layout
        self._unchecked_header = layout.assumed_header
        texts = {name for name, kind in file.cell_types.items() if kind == "text"}
        self._stats = {
            (index, mark): _NumberStats()
            for index, name in enumerate(layout.names)
            if name not in texts and name not in types.declared
            for mark in types.decimal_marks
        }

    def observe(self, columns: Columns, lines: list[int]) -> None:
        """Raise if the header is like the first chunk's rows, and count a chunk's strays."""
        header, self._unchecked_header = self._unchecked_header, None
        if header and (cell := self._find_row_like_cell(header, columns)) is not None:
            line = self._layout.skipped_lines
            raise self._file.error(
                f"{short_repr(header)} looks like a row, not a header: {short_repr(cell)} is like "
                "the cells below it. Set load.column_names, or confirm the header with "
                f"load.skiprows: {line - 1}.",
                line,
            )
        for (index, mark), stats in list(self._stats.items()):
            filled, positions = self._types.find_non_numbers(index, mark, columns[index])
            stats.filled += filled
            stats.non_numbers += len(positions)
            for position in positions if len(stats.strays) <= _MOST_STRAYS else ():
                stats.strays.setdefault(columns[index][position].strip(), lines[position])
            if 2 * stats.non_numbers > stats.filled:
                del self._stats[index, mark]

    def check_numbers(self) -> None:
        """Raise if a few of the observed cells would turn a column of numbers into text."""
        best_by_column: dict[int, _NumberStats] = {}
        for (index, _), stats in sorted(self._stats.items(), key=lambda item: item[1].non_numbers):
            best_by_column.setdefault(index, stats)
        for index, stats in sorted(best_by_column.items()):
            if stats.is_number_column:
                name, (cell, line) = self._layout.names[index], next(iter(stats.strays.items()))
                raise self._file.error(
                    f"{short_repr(cell)} is no number, unlike {stats.filled - stats.non_numbers:,} "
                    f"other cells of the column {name!r}. Mend such cells, name them in "
                    "load.na_values, set load.thousands or load.decimal, or read the column as "
                    f"text with load.dtype: {{{name}: str}}.",
                    line,
                )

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
        texts = [
            (header[index], [cell.strip() for cell in cells if cell.strip()])
            for index, cells in enumerate(zip(*rows, strict=True))
            if index not in typed
        ]
        for name, cells in texts:
            classes = set(cells)
            if len(classes) <= max(len(rows) // 2, _FEW_CLASSES) and name in classes:
                return name
        return None if typed else _find_row_like_text(texts)


def find_shared_kinds(
    tables: Iterable[tuple[DataFile, Mapping[str, ColumnSummary]]],
) -> dict[str, str]:
    """Return `text` for a column that is text in some file, and else `TYPED` if it has values."""
    by_name = defaultdict[str, list[tuple[DataFile, ColumnSummary]]](list)
    for file, columns in tables:
        for name, column in columns.items():
            by_name[name].append((file, column))
    kinds = {}
    for name, pairs in by_name.items():
        texts = [(file, column.only_value) for file, column in pairs if column.is_text]
        numeric = next((file for file, column in pairs if column.is_typed), None)
        # A code such as `007` makes its column text by right.
        if numeric and texts and all(value and not value.isdigit() for _, value in texts):
            file, value = texts[0]
            raise file.error(
                f"has only {short_repr(value)} in the column {name!r}, where {numeric.name} has "
                "numbers. Name it in load.na_values, or read the column as text with "
                f"load.dtype: {{{name}: str}}."
            )
        if texts or numeric:
            kinds[name] = "text" if texts else TYPED
    return kinds


def _find_row_like_text(columns: Sequence[tuple[str, list[str]]]) -> str | None:
    """Return a name that is the same kind of text as its cells, unless another is a plain name."""
    found = []
    for name, cells in columns:
        words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name)
        has_column_word = not _COLUMN_WORDS.isdisjoint(w.lower().removesuffix("s") for w in words)
        own, kinds = _kind_of_text(name), list(map(_kind_of_text, cells[:_COMPARED_ROWS]))
        is_phrase = " " in name and not (own or name.istitle())
        if own and own in kinds:
            found.append(name)
        elif not own and has_column_word:
            return None
        elif is_phrase and any(" " in cell for cell in cells):
            found.append(name)
        elif not own and kinds and all(kinds):
            return None
    return next(iter(found), None)


def _kind_of_text(cell: str) -> str | None:
    return next(
        (kind for kind, form in _KINDS_OF_TEXT.items() if form.fullmatch(cell[-200:])), None
    )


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
