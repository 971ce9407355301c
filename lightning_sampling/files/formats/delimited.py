"""Read CSV and TSV files with the `csv` module.

A file is read in two steps. The first finds the column types, from all rows for the cache and from
the first rows for a stream. The second converts the cells to those types.
"""

import csv
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

from lightning_sampling.cache.failures import BadRow
from lightning_sampling.config.load import DelimitedOptions
from lightning_sampling.errors import SamplingError, join_names, short_repr
from lightning_sampling.files.data_file import DataFile
from lightning_sampling.files.formats.cell_types import ColumnTypes
from lightning_sampling.files.formats.chunks import Bookmark, Chunk
from lightning_sampling.files.formats.table_checks import TableChecks
from lightning_sampling.files.formats.table_layout import (
    Dialect,
    TableLayout,
    find_layout,
    trim_cells,
)
from lightning_sampling.files.formats.text import (
    Lines,
    RowBuffer,
    check_no_escapes,
    decode_with_escapes,
    read_lines,
)

_HEAD_LINES = 5000
_CHUNK_ROWS = 4096
_HELD_CHARACTERS = 64 << 20
"""The head and each chunk end early at this size, or thousands of long rows would fill memory."""
_BLANKS = " \t\x1a"
"""A record that has nothing else is not a row. DOS ends a file with Ctrl-Z."""
_UNCLOSED_QUOTE = "unexpected end of data"
_QUOTE_FIX = "set load.quotechar: '' if quotes are part of the text"


class _Cells(NamedTuple):
    """One chunk of rows, still as text."""

    columns: Sequence[Sequence[str]]
    lines: list[int]
    """The line on which each good row starts."""
    bad_rows: dict[int, BadRow]
    """The malformed rows, by their index among all rows of the chunk."""
    characters: int


def read_delimited(file: DataFile, *, whole: bool) -> Iterator[Chunk]:
    """Yield a table's rows. With `whole`, every row has a say in the column types."""
    layout, chunks = _open_table(file)
    if layout is None:
        return
    if (first := next(chunks, None)) is None:
        _check_header_alone(file, layout, whole)
        return
    characters = math.inf if whole else 0
    types, chunks_read = _infer_types(file, layout, chain([first], chunks), characters)
    if chunks_read == 1:
        chunks = chain([first], chunks)
    else:
        chunks = _read_cells(file, layout, read_lines(file, Bookmark()))
    kinds = types.resolve({} if whole else file.cell_types)
    for chunk in chunks:
        rows = types.convert(kinds, chunk.columns, chunk.lines)
        for index, bad_row in chunk.bad_rows.items():
            rows.insert(index, bad_row)
        yield Chunk(rows)
    if whole:
        yield Chunk([], columns=types.summarize())


def scan_column_types(file: DataFile, characters: float = math.inf) -> ColumnTypes | None:
    """Return the types that about so much of a table's text allows, or None for an empty file."""
    layout, chunks = _open_table(file)
    return None if layout is None else _infer_types(file, layout, chunks, characters)[0]


def _open_table(file: DataFile) -> tuple[TableLayout | None, Iterator[_Cells]]:
    # The default refuses a cell of 128 KiB, which is an ordinary document.
    csv.field_size_limit(max(csv.field_size_limit(), 2**31 - 1))
    blocks, held, head = read_lines(file, Bookmark()), [], list[str]()
    for block in blocks:
        held.append(block)
        head += map(decode_with_escapes, block.lines[: _HEAD_LINES - len(head)])
        if len(head) == _HEAD_LINES or sum(map(len, head)) > _HELD_CHARACTERS:
            break
    if (layout := find_layout(file, head)) is None:
        return None, iter(())
    return layout, _read_cells(file, layout, chain(held, blocks))


def _check_header_alone(file: DataFile, layout: TableLayout, whole: bool) -> None:
    """Raise for a file of one line, unless a stream's other files show that it is a header."""
    schema = file.stream_schema
    is_known = not whole and (schema is None or set(layout.names) <= set(schema.names))
    if not (is_known or file.options(DelimitedOptions).column_names):
        raise file.error(
            f"has a header ({join_names(layout.names)}) but no rows. Leave it out of path, or set "
            "load.column_names if that line is a row."
        )


def _infer_types(
    file: DataFile, layout: TableLayout, chunks: Iterable[_Cells], characters: float
) -> tuple[ColumnTypes, int]:
    """Return the column types, and the number of chunks that were read to find them.

    They come from at least `_CHUNK_ROWS` rows and the given number of characters.
    """
    types = ColumnTypes(file, layout.names, layout.dialect["delimiter"])
    checks = TableChecks(file, types, layout)
    chunks_read = rows_read = characters_read = 0
    for chunk in chunks:
        if chunk.lines:
            types.observe(chunk.columns)
            checks.observe(chunk.columns, chunk.lines)
        chunks_read += 1
        rows_read += len(chunk.lines) + len(chunk.bad_rows)
        characters_read += chunk.characters
        if rows_read >= _CHUNK_ROWS and characters_read >= characters:
            break
    checks.check_numbers()
    return types, chunks_read


def _read_cells(file: DataFile, layout: TableLayout, blocks: Iterable[Lines]) -> Iterator[_Cells]:
    """Yield the rows in chunks, leaving out blank records and checking the width of the others."""
    width = len(layout.names)
    # Many files with tabs or pipes are not quoted at all.
    delimiter = layout.dialect["delimiter"]
    may_be_unquoted = delimiter in "\t|" and file.options(DelimitedOptions).quotechar is None
    rows, lines, bad_rows, characters = [], [], dict[int, BadRow](), 0
    for line, last_line, cells in _read_records(file, layout, blocks):
        if may_be_unquoted and last_line > line and _has_whole_rows(cells, delimiter, width):
            raise file.error(
                f"has a quote that joins {last_line - line + 1:,} lines into one row, though each "
                "is as wide as a row. Set load.quotechar to '' if quotes are text, or to '\"' to "
                "confirm.",
                line,
            )
        if not (text := "".join(cells)).strip(_BLANKS):
            continue
        try:
            if not text.isascii():
                check_no_escapes(file, text, line)
            rows.append(cells if len(cells) == width else _fit_width(file, layout, cells, line))
        except SamplingError as error:
            bad_rows[len(rows) + len(bad_rows)] = file.bad_row(error)
        else:
            lines.append(line)
            characters += len(text)
        if len(rows) + len(bad_rows) == _CHUNK_ROWS or characters >= _HELD_CHARACTERS:
            yield _Cells(list(zip(*rows, strict=True)), lines, bad_rows, characters)
            rows, lines, bad_rows, characters = [], [], {}, 0
    if rows or bad_rows:
        yield _Cells(list(zip(*rows, strict=True)), lines, bad_rows, characters)


def _has_whole_rows(cells: list[str], delimiter: str, width: int) -> bool:
    """Return whether each line of a record would be a row if its quotes were text."""
    lines = re.split("[\r\n]+", delimiter.join(cells))
    return all(line.count(delimiter) == width - 1 for line in lines if line)


def _fit_width(file: DataFile, layout: TableLayout, cells: list[str], line: int) -> list[str]:
    """Return one cell for each column. Only blank cells at the end of a record may be dropped."""
    width = len(layout.names)
    if not len(trim_cells(cells)) <= width <= len(cells):
        raise file.error(
            f"has {len(cells)} cells for the {width} columns {short_repr(layout.names)}. Mend the "
            "line, or set load.delimiter, load.skiprows or load.quotechar.",
            line,
        )
    return cells[:width]


def _read_records(
    file: DataFile, layout: TableLayout, blocks: Iterable[Lines]
) -> Iterator[tuple[int, int, list[str]]]:
    """Yield the first line, the last line and the cells of each record below the header.

    `csv` holds up to eight bytes for each character of a record, so an unclosed quote could fill
    memory. Each block therefore gets its own reader, and a record that spans blocks is parsed only
    once it is known to end within the row limit.
    """
    spanning = RowBuffer(file, "record", f"close its quote, or {_QUOTE_FIX}")
    dialect, lines_done = layout.dialect, layout.skipped_lines
    try:
        for lines, lines_before, _ in blocks:
            if spanning:
                count = _count_lines_to_close(lines, dialect)
                spanning.add(b"".join(lines[:count]), lines_done + 1)
                if count is None:
                    continue
                cells = next(_make_reader([spanning.finish()], dialect))
                yield lines_done + 1, lines_before + count, cells
                lines_done = lines_before + count
            lines, start, parsed = lines[lines_done - lines_before :], lines_done, 0
            reader = _make_reader(lines, dialect)
            try:
                for cells in reader:
                    if reader.line_num > parsed + 1:
                        spanning.check(b"".join(lines[parsed : reader.line_num]), lines_done + 1)
                    parsed = reader.line_num
                    yield lines_done + 1, start + parsed, cells
                    lines_done = start + parsed
            except csv.Error as error:
                if str(error) != _UNCLOSED_QUOTE:
                    raise
                spanning.add(b"".join(lines[parsed:]), lines_done + 1)
        if spanning:
            raise csv.Error(_UNCLOSED_QUOTE)
    except csv.Error as error:
        raise file.error(
            f"has a quote that does not close its cell ({error}). Mend the line, or {_QUOTE_FIX}.",
            lines_done + 1,
        ) from error


def _count_lines_to_close(lines: list[bytes], dialect: Dialect) -> int | None:
    """Return how many of these lines end a record whose quote is open, or None if it goes on."""
    reader = _make_reader(chain([dialect["quotechar"].encode()], lines), dialect)
    try:
        next(reader)
    except csv.Error as error:
        if str(error) != _UNCLOSED_QUOTE:
            raise
        return None
    return int(reader.line_num) - 1


def _make_reader(lines: Iterable[bytes], dialect: Dialect) -> Any:
    return csv.reader(map(decode_with_escapes, lines), strict=True, **dialect)
