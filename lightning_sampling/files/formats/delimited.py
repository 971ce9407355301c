"""CSV and TSV as spreadsheets save them: look at the start, then let `csv` read."""

import csv
import re
from collections import Counter, deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from lightning_sampling.config.load import DelimitedOptions
from lightning_sampling.errors import SamplingError, brief, listing, warn
from lightning_sampling.files.data_file import DataFile
from lightning_sampling.files.formats.cells import ColumnTypes
from lightning_sampling.files.formats.chunks import START_OVER, Bookmark, Chunk
from lightning_sampling.files.formats.column import Column
from lightning_sampling.files.formats.records import read_records
from lightning_sampling.files.formats.splitting import BLANKS, Records, Split
from lightning_sampling.files.formats.table_doubts import Doubts, warn_once
from lightning_sampling.files.formats.text import Block, check_decoded, read_blocks, uncut
from lightning_sampling.storage.failures import BadRow
from lightning_sampling.storage.stored import Batch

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
    columns: Sequence[Sequence[str]]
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
    chunks = _cells(_rows(file, blocks, shape, whole))
    first = list(islice(chunks, 1))
    if not first and not file.options(DelimitedOptions).column_names:
        problem = f"has a header ({listing(shape.names)}) but no rows."
        problem += " Leave it out of path, or set load.column_names if that line is a row."
        if whole:
            raise file.error(problem)
        warn_once(file, problem, whole)
    if whole:
        texts = yield from _read_whole(file, shape, chain(first, chunks))
        yield Chunk([], texts=texts)
        return
    # A stream's types come from so many rows, even where they are too long to hold at once.
    if first and first[0].is_cut_short:
        rows = _rows(file, _blocks(file), shape, whole)
        types = _types(file, shape, _cells(islice(rows, _CHUNK_ROWS)), whole)
    else:
        types = _types(file, shape, first, whole)
    yield from (Chunk(_typed(types, chunk)) for chunk in chain(first, chunks))


def text_columns(file: DataFile, *, prefer_tabs: bool) -> dict[str, bool]:
    """`Chunk.texts`, with no row converted."""
    shape, blocks = _open(file, prefer_tabs)
    if shape is None:
        return {}
    return _types(file, shape, _cells(_rows(file, blocks, shape, whole=True)), whole=True).texts()


def _read_whole(
    file: DataFile, shape: _Shape, chunks: Iterable[_Cells]
) -> Generator[Chunk, None, dict[str, bool]]:
    """Most files keep the types of their first rows, and need no second pass."""
    types = ColumnTypes(file, shape.names, shape.dialect["delimiter"])
    observed, kinds = _observed(file, shape, types, chunks, whole=True), list[str]()
    for chunk in observed:
        # What is wrong with a row can wait: the types may change, or a worse fault follow.
        try:
            rows, kinds = _typed(types, chunk), kinds or types.kinds()
        except SamplingError:
            break
        if kinds != types.kinds() or (isinstance(rows, list) and BadRow in map(type, rows)):
            break
        yield Chunk(rows)
    else:
        return types.texts()
    deque(observed, maxlen=0)
    yield Chunk([], START_OVER)
    for chunk in _cells(_rows(file, _blocks(file), shape, whole=True)):
        yield Chunk(_typed(types, chunk))
    return types.texts()


def _blocks(file: DataFile) -> Iterator[Block]:
    return uncut(file, read_blocks(file, Bookmark(), by_row=True))


def _open(file: DataFile, prefer_tabs: bool) -> tuple[_Shape | None, Iterator[Block]]:
    # The default refuses a cell of 128 KiB, which is an ordinary document.
    csv.field_size_limit(max(csv.field_size_limit(), 2**31 - 1))
    blocks, held, head = _blocks(file), [], list[str]()
    for block in blocks:
        held.append(block)
        head += block.lines()[: _HEAD_LINES - len(head)]
        if len(head) == _HEAD_LINES or sum(map(len, head)) > _HELD_CHARACTERS:
            break
    return _find_shape(file, head, prefer_tabs), chain(held, blocks)


def _types(file: DataFile, shape: _Shape, chunks: Iterable[_Cells], whole: bool) -> ColumnTypes:
    types = ColumnTypes(file, shape.names, shape.dialect["delimiter"])
    deque(_observed(file, shape, types, chunks, whole), maxlen=0)
    return types


def _observed(
    file: DataFile, shape: _Shape, types: ColumnTypes, chunks: Iterable[_Cells], whole: bool
) -> Iterator[_Cells]:
    doubts = Doubts(file, types, shape.names, shape.header)
    for chunk in chunks:
        if chunk.lines:
            types.observe(chunk.columns)
            doubts.observe(chunk.columns, chunk.lines)
        yield chunk
    doubts.warn(whole)


def _typed(types: ColumnTypes, chunk: _Cells) -> Batch:
    rows = types.convert(chunk.columns, chunk.lines)
    for place, row in chunk.bad:
        rows.insert(place, row)
    return rows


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


def _rows(
    file: DataFile, blocks: Iterable[Block], shape: _Shape, whole: bool
) -> Iterator[_Row | Records]:
    width = len(shape.names)
    # Many tab-separated files are not quoted at all.
    is_told = file.options(DelimitedOptions).quotechar is not None
    warns_of_quotes = shape.dialect["delimiter"] == "\t" and not is_told
    for found in read_records(file, blocks, shape.dialect, shape.body, width if whole else None):
        if warns_of_quotes and (line := _joining(found)):
            warns_of_quotes = False
            warn(
                f"{file.where}: {file.name}: a quote on line {line} joins several lines into "
                "one row. Set load.quotechar to '\"' to confirm, or to '' if quotes are text."
            )
        if isinstance(found, Split):
            yield found.records
            continue
        line, _, cells = found
        if not (text := "".join(cells)).strip(BLANKS):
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


def _joining(found: tuple[int, int, list[str]] | Split) -> int | None:
    return found.joining if isinstance(found, Split) else found[0] if found[1] > found[0] else None


def _cells(rows: Iterable[_Row | Records]) -> Iterator[_Cells]:
    """Doubts are weighed after each chunk, so it ends at the same row however its rows come."""
    held, count, characters = list[_Row | Records](), 0, 0
    rest: _Row | Records | None
    for rest in rows:
        while rest:
            if isinstance(rest, Records):
                totals = characters + rest.characters[: _CHUNK_ROWS - count].cumsum()
                taken = min(len(totals), int(totals.searchsorted(_HELD_CHARACTERS)) + 1)
                held.append(rest[:taken])
                rest, count, characters = rest[taken:], count + taken, int(totals[taken - 1])
            else:
                held.append(rest)
                count, characters, rest = count + 1, characters + rest[2], None
            if count == _CHUNK_ROWS or characters >= _HELD_CHARACTERS:
                yield _by_column(held, count < _CHUNK_ROWS)
                held, count, characters = [], 0, 0
    if held:
        yield _by_column(held, False)


def _by_column(held: list[Any], is_cut_short: bool) -> _Cells:
    if all(isinstance(some, Records) for some in held):
        columns = pa.concat_batches([records.cells for records in held]).columns
        lines = np.concatenate([records.lines for records in held]).tolist()
        return _Cells(lines, list(map(Column, columns)), is_cut_short, [])
    rows = [row for some in held for row in (some.rows() if type(some) is Records else [some])]
    good = [row for row in rows if type(row[1]) is not BadRow]
    bad = [(place, row[1]) for place, row in enumerate(rows) if type(row[1]) is BadRow]
    columns = list(zip(*(row[1] for row in good), strict=True))
    return _Cells([row[0] for row in good], columns, is_cut_short, bad)
