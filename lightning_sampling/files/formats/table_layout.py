"""Find a CSV or TSV file's delimiter and header from its first lines, as spreadsheets save them.

For example, these lines give the delimiter `;`, the columns `city` and `sales`, and three lines
before the first row:

    Sales report

    city;sales;
    Oslo;1,5;
"""

import csv
import re
from collections import Counter
from dataclasses import dataclass
from itertools import islice
from typing import Any

from lightning_sampling.config.load import DelimitedOptions
from lightning_sampling.errors import short_repr, warn
from lightning_sampling.files.data_file import DataFile
from lightning_sampling.files.formats.text import check_no_escapes

Dialect = dict[str, Any]
"""The keyword arguments of `csv.reader`."""
_Record = tuple[int, list[str]]
"""The line on which a record ends, and its cells."""

_DELIMITERS = ",;\t|"
_SAMPLED_RECORDS = 200
_MOST_TITLE_RECORDS = 20


@dataclass(frozen=True)
class TableLayout:
    dialect: Dialect
    names: list[str]
    skipped_lines: int
    """The number of lines before the first row."""
    assumed_header: list[str] | None = None
    """The header as it is written, unless an option confirms that this line is the header."""


def find_layout(file: DataFile, head: list[str]) -> TableLayout | None:
    """Return the layout that the options and the first lines give, or None for an empty file."""
    options = file.options(DelimitedOptions)
    usual = "\t" if (options.format or file.suffix.lstrip(".")) == "tsv" else ","
    skipped, delimiter = options.skiprows or 0, options.delimiter or options.sep
    if head and (declared := re.fullmatch(r'"?sep=(.)"?[,;\t|]*\s*', head[0], re.I)):
        delimiter, skipped = delimiter or declared[1], max(skipped, 1)
    head = head[skipped:]
    delimiter = delimiter or _find_delimiter(file, head, usual)
    dialect = _make_dialect(file, head, delimiter or usual)
    if not delimiter:
        dialect["skipinitialspace"] = False
    if not (records := _sample_records(head, dialect)):
        return None
    if options.column_names:
        return TableLayout(dialect, options.column_names, skipped)

    is_confirmed = options.skiprows is not None
    index = 0 if is_confirmed or not delimiter else _find_header(records)
    line = skipped + records[index][0]
    header = [cell.strip() for cell in trim_cells(records[index][1])]
    check_no_escapes(file, "".join(header), line)
    if index:
        warn(
            f"{file.where}: {file.name}: line {line} is read as the header, and the lines above "
            "it as a title. Set load.skiprows to confirm or change that."
        )
    if not is_confirmed and all(re.fullmatch(r"-?\d+[.,]\d+|-?\d{1,3}", name) for name in header):
        raise file.error(
            f"{short_repr(header)} looks like a row, not a header. Set load.column_names, or "
            f"confirm the header with load.skiprows: {line - 1}.",
            line,
        )
    names = [name or f"column_{position}" for position, name in enumerate(header)]
    for name, count in Counter(names).items():
        if count > 1:
            raise file.error(
                f"has {count} columns named {name!r}. Rename one, or set load.column_names and "
                "load.skiprows.",
                line,
            )
    return TableLayout(dialect, names, line, None if is_confirmed else header)


def trim_cells(cells: list[str]) -> list[str]:
    """Return a record without the blank cells at its end."""
    end = len(cells)
    while end and not cells[end - 1].strip():
        end -= 1
    return cells[:end]


def _make_dialect(file: DataFile, head: list[str], delimiter: str) -> Dialect:
    quote = file.options(DelimitedOptions).quotechar
    if quote == "":
        return {"delimiter": delimiter, "quoting": csv.QUOTE_NONE}
    # A space after a delimiter is the user's text, unless the header has one after every delimiter.
    header = next((line for line in head if delimiter in line), "")
    lines = [line for line in head[:_SAMPLED_RECORDS] if delimiter in line]
    is_spaced = (
        bool(header)
        and header.count(delimiter) == header.count(f"{delimiter} ")
        and all(f"{delimiter} " in line for line in lines)
    )
    return {"delimiter": delimiter, "quotechar": quote or '"', "skipinitialspace": is_spaced}


def _sample_records(head: list[str], dialect: Dialect) -> list[_Record]:
    """Return the first records that are not blank."""
    reader = csv.reader(head, **dialect)
    records = ((reader.line_num, cells) for cells in reader if trim_cells(cells))
    return list(islice(records, _SAMPLED_RECORDS))


def _find_header(records: list[_Record]) -> int:
    """Return the index of the first record that is not a title.

    A title has one filled cell, or at most half as many as the usual record.
    """
    widths = Counter(len(trim_cells(cells)) for _, cells in records)
    width = max(widths, key=lambda each: (widths[each], each))
    for index, (_, cells) in enumerate(records[:_MOST_TITLE_RECORDS]):
        filled = sum(bool(cell.strip()) for cell in cells)
        # pandas leaves the name of its index column empty.
        has_unnamed_column = len(trim_cells(cells)) == width and filled == width - 1
        if (filled > 1 and 2 * filled > width) or has_unnamed_column or width == 1:
            return index
    return 0


def _find_delimiter(file: DataFile, head: list[str], usual: str) -> str | None:
    """Return the delimiter under which most rows are as wide as the header, or None for one column.

    `usual` is the delimiter that the file's format suggests.
    """
    scores = {}
    for delimiter in _DELIMITERS:
        dialect = _make_dialect(file, head, delimiter)
        if not (records := _sample_records(head, dialect)):
            continue
        index = _find_header(records)
        header, rows = records[index][1], [cells for _, cells in records[index + 1 :]]
        width = len(trim_cells(header))
        # In a file of one column, a sentence with a comma must not pass for a header under a title.
        is_sentence = index > 0 and (dialect.get("skipinitialspace") or _looks_like_prose(header))
        if width > 1 and not is_sentence:
            fitting = sum(len(trim_cells(cells)) <= width <= len(cells) for cells in rows)
            scores[delimiter] = fitting / len(rows) if rows else 1.0, -index
    best = [delimiter for delimiter, score in scores.items() if score == max(scores.values())]
    if usual == "\t" and usual in best:
        return usual
    if len(best) > 1:
        raise file.error(
            f"could be separated by {' or '.join(map(repr, best))}. Set load.delimiter."
        )
    return best[0] if best else None


def _looks_like_prose(cells: list[str]) -> bool:
    return any((cell.startswith(" ") and cell.count(" ") > 1) or len(cell) > 64 for cell in cells)
