"""CSV and TSV as spreadsheets save them: look at the start, then let `csv` read."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, NamedTuple

from lightning_sampling.config.load import DelimitedOptions
from lightning_sampling.errors import SamplingError, brief, listing, warn
from lightning_sampling.files.data_file import DataFile
from lightning_sampling.files.formats.cells import ColumnTypes
from lightning_sampling.files.formats.chunks import Bookmark, Chunk
from lightning_sampling.files.formats.records import read_records
from lightning_sampling.files.formats.table_doubts import Doubts, warn_once
from lightning_sampling.files.formats.text import Lines, check_decoded, read_lines
from lightning_sampling.storage.failures import BadRow

_DELIMITERS = ",;\t|"
_HEAD_LINES, _LOOKED_AT = 5000, 200
_CHUNK_ROWS = 4096
_HELD_CHARACTERS = 64 << 20
"""The head and a chunk end early at this, or long rows would add up to thousands of limits."""

_Row = tuple[int, list[str] | BadRow, int]
"""Its first line, its cells, and their characters."""


class _Cells(NamedTuple):
    lines: list[int]
    """On which each row starts."""
    columns: list[tuple[str, ...]]
    is_cut_short: bool
    bad: list[tuple[int, BadRow]]
    """The other rows, each with its place among all."""


@dataclass(frozen=True)
class _Shape:
    dialect: dict[str, Any]
    names: list[str]
    body: int
    """How many lines come before the first row."""
    header: list[str] | None = None
    """As written, unless the options say that it is one."""


def read_delimited(file: DataFile, *, prefer_tabs: bool, whole: bool) -> Iterator[Chunk]:
    shape, blocks = _open(file, prefer_tabs)
    if shape is None:
        return
    chunks = _cells(_rows(file, blocks, shape))
    first = list(islice(chunks, 1))
    if not first and not file.options(DelimitedOptions).column_names:
        problem = f"has a header ({listing(shape.names)}) but no rows."
        problem += " Leave it out of path, or set load.column_names if that line is a row."
        if whole:
            raise file.error(problem)
        warn_once(file, problem, whole)
    # A stream's types come from so many rows, even where they are too long to hold at once.
    if whole or (first and first[0].is_cut_short):
        rows = _rows(file, read_lines(file, Bookmark(), by_row=True), shape)
        types = _types(file, shape, _cells(islice(rows, None if whole else _CHUNK_ROWS)), whole)
    else:
        types = _types(file, shape, first, whole)
    for lines, columns, _, bad in chain(first, chunks):
        converted = types.convert(columns, lines)
        for place, row in bad:
            converted.insert(place, row)
        yield Chunk(converted)


def text_columns(file: DataFile, *, prefer_tabs: bool) -> dict[str, bool]:
    """For each column, whether some cell can only be text."""
    shape, blocks = _open(file, prefer_tabs)
    if shape is None:
        return {}
    types = _types(file, shape, _cells(_rows(file, blocks, shape)), whole=True)
    return dict(zip(shape.names, types.are_text(), strict=True))


def _open(file: DataFile, prefer_tabs: bool) -> tuple[_Shape | None, Iterator[Lines]]:
    # The default refuses a cell of 128 KiB, which is an ordinary document.
    csv.field_size_limit(max(csv.field_size_limit(), 2**31 - 1))
    blocks, held, head = read_lines(file, Bookmark(), by_row=True), [], list[str]()
    for block in blocks:
        held.append(block)
        head += block.lines[: _HEAD_LINES - len(head)]
        if len(head) == _HEAD_LINES or sum(map(len, head)) > _HELD_CHARACTERS:
            break
    return _find_shape(file, head, prefer_tabs), chain(held, blocks)


def _types(file: DataFile, shape: _Shape, chunks: Iterable[_Cells], whole: bool) -> ColumnTypes:
    types = ColumnTypes(file, shape.names, shape.dialect["delimiter"])
    doubts = Doubts(file, types, shape.names, shape.header)
    for lines, columns, *_ in (chunk for chunk in chunks if chunk.lines):
        types.observe(columns)
        doubts.observe(columns, lines)
    doubts.warn(whole)
    return types


def _find_shape(file: DataFile, head: list[str], prefer_tabs: bool) -> _Shape | None:
    load = file.options(DelimitedOptions)
    skipped, delimiter = load.skiprows or 0, load.delimiter or load.sep
    if head and (declared := re.fullmatch(r'"?sep=(.)"?[,;\t|]*\s*', head[0], re.I)):
        delimiter, skipped = delimiter or declared[1], max(skipped, 1)
    head = head[skipped:]
    delimiter = delimiter or _find_delimiter(file, head, prefer_tabs)
    dialect = _dialect(file, head, delimiter or ("\t" if prefer_tabs else ","))
    if not delimiter:
        dialect["skipinitialspace"] = False
    records = _records(head, dialect)
    if not records:
        return None
    if load.column_names:
        return _Shape(dialect, load.column_names, skipped)

    is_told = load.skiprows is not None
    end, cells = records[0 if is_told or not delimiter else _header_index(records)]
    header = [cell.strip() for cell in _trimmed(cells)]
    check_decoded(file, "".join(header), skipped + end)
    if end != records[0][0]:
        warn(
            f"{file.where}: {file.name}: line {skipped + end} is read as the header, and the "
            "lines above it as a title. Set load.skiprows to confirm or change that."
        )
    if all(re.fullmatch(r"-?\d+[.,]\d+|-?\d{1,3}", name) for name in header) and not is_told:
        raise file.error(
            f"{brief(header)} looks like a row, not a header. Set load.column_names, or "
            "load.skiprows to the number of lines above the header.",
            skipped + end,
        )
    names = [name or f"column_{index}" for index, name in enumerate(header)]
    for name, times in Counter(names).items():
        if times > 1:
            raise file.error(
                f"has {times} columns named {name!r}. Rename one, or set load.column_names and "
                "load.skiprows.",
                skipped + end,
            )
    return _Shape(dialect, names, skipped + end, None if is_told else header)


def _dialect(file: DataFile, head: list[str], delimiter: str) -> dict[str, Any]:
    quote = file.options(DelimitedOptions).quotechar
    if quote == "":
        return {"delimiter": delimiter, "quoting": csv.QUOTE_NONE}
    # Only where the header has a space after every delimiter are such spaces not the user's text.
    header = next((line for line in head if delimiter in line), "")
    spaced = bool(header) and header.count(delimiter) == header.count(f"{delimiter} ")
    rows = [line for line in head[:_LOOKED_AT] if delimiter in line]
    spaced = spaced and all(f"{delimiter} " in line for line in rows)
    return {"delimiter": delimiter, "quotechar": quote or '"', "skipinitialspace": spaced}


def _records(head: list[str], dialect: dict[str, Any]) -> list[tuple[int, list[str]]]:
    """The first records that are not empty, each with the line on which it ends."""
    reader = csv.reader(head, **dialect)
    filled = ((reader.line_num, cells) for cells in reader if _trimmed(cells))
    return list(islice(filled, _LOOKED_AT))


def _trimmed(cells: list[str]) -> list[str]:
    end = len(cells)
    while end and not cells[end - 1].strip():
        end -= 1
    return cells[:end]


def _header_index(records: list[tuple[int, list[str]]]) -> int:
    """Step over titles: leading records with one filled cell, or fewer than half the usual."""
    width = _usual([len(_trimmed(cells)) for _, cells in records])
    for index, (_, cells) in enumerate(records[:20]):
        filled = sum(bool(cell.strip()) for cell in cells)
        is_index_header = len(_trimmed(cells)) == width and filled == width - 1
        if (filled > 1 and 2 * filled > width) or is_index_header or width == 1:
            return index
    return 0


def _usual(widths: list[int]) -> int:
    return max(Counter(widths).items(), key=lambda item: (item[1], item[0]))[0]


def _find_delimiter(file: DataFile, head: list[str], prefer_tabs: bool) -> str | None:
    """The one that gives the header and the rows below it the same number of cells, if any does."""
    scores = {}
    for delimiter in _DELIMITERS:
        dialect = _dialect(file, head, delimiter)
        records = _records(head, dialect)
        if not records:
            continue
        start = _header_index(records)
        header = records[start][1]
        width, rows = len(_trimmed(header)), [cells for _, cells in records[start + 1 :]]
        fitting = sum(len(_trimmed(cells)) <= width <= len(cells) for cells in rows)
        if width > 1 and not (start and (dialect.get("skipinitialspace") or _is_prose(header))):
            scores[delimiter] = fitting / len(rows) if rows else 1.0, -start
    usual = "\t" if prefer_tabs else ","
    best = [key for key, score in scores.items() if score == max(scores.values())]
    if len(best) > 1 and not (prefer_tabs and usual in best):
        raise file.error(
            f"could be separated by {' or '.join(map(repr, best))}. Set load.delimiter."
        )
    return usual if usual in best else next(iter(best), None)


def _is_prose(cells: list[str]) -> bool:
    """In a file of one column, a sentence with a comma must not pass for a header under a title."""
    return any(cell.startswith(" ") and cell.count(" ") > 1 or len(cell) > 64 for cell in cells)


def _rows(file: DataFile, blocks: Iterable[Lines], shape: _Shape) -> Iterator[_Row]:
    width = len(shape.names)
    # Many tab-separated files are not quoted at all.
    is_told = file.options(DelimitedOptions).quotechar is not None
    warns_of_quotes = shape.dialect["delimiter"] == "\t" and not is_told
    for line, last, cells in read_records(file, blocks, shape.dialect, shape.body):
        if warns_of_quotes and last > line:
            warns_of_quotes = False
            warn(
                f"{file.where}: {file.name}: a quote on line {line} joins several lines into "
                "one row. Set load.quotechar to '\"' to confirm, or to '' if quotes are text."
            )
        if not (text := "".join(cells)).strip(" \t\x1a"):
            continue
        try:
            check_decoded(file, text, line)
            if len(cells) != width and not len(_trimmed(cells)) <= width < len(cells):
                raise file.error(
                    f"has {len(cells)} cells for the {width} columns {brief(shape.names)}. "
                    "Mend the line, or set load.delimiter, load.skiprows or load.quotechar.",
                    line,
                )
        except SamplingError as error:
            yield line, file.bad_row(error), 0
        else:
            yield line, cells[:width], len(text)


def _cells(rows: Iterable[_Row]) -> Iterator[_Cells]:
    lines, held, bad, characters = [], list[list[str]](), list[tuple[int, BadRow]](), 0
    for line, cells, length in rows:
        if isinstance(cells, BadRow):
            bad.append((len(held) + len(bad), cells))
        else:
            lines.append(line)
            held.append(cells)
        characters += length
        if len(held) + len(bad) == _CHUNK_ROWS or characters >= _HELD_CHARACTERS:
            is_cut_short = len(held) + len(bad) < _CHUNK_ROWS
            yield _Cells(lines, list(zip(*held, strict=True)), is_cut_short, bad)
            lines, held, bad, characters = [], [], [], 0
    if held or bad:
        yield _Cells(lines, list(zip(*held, strict=True)), False, bad)
