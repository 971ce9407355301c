"""The records of a CSV file. `csv` is given one that spans blocks only once it is known to fit."""

import csv
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from lightning_sampling.files.data_file import DataFile
from lightning_sampling.files.formats.row_text import RowText
from lightning_sampling.files.formats.splitting import Split, split_records
from lightning_sampling.files.formats.text import Block, as_utf8

_MOST_SPLIT_BYTES = 8 << 20
_UNCLOSED = "unexpected end of data"
_QUOTE_FIX = "set load.quotechar: '' if quotes are part of the text"


def read_records(
    file: DataFile,
    blocks: Iterable[Block],
    dialect: dict[str, Any],
    skipped: int,
    width: int | None,
) -> Iterator[tuple[int, int, list[str]] | Split]:
    """The first line, the last line and the cells of each, after some lines that are skipped.

    With a `width`, a block of records that all have it may come as one.
    """
    record, done = RowText(file, "record", f"close its quote, or {_QUOTE_FIX}"), skipped
    try:
        for block in blocks:
            if width and (split := _split(record, block, done, dialect, width)):
                yield split
                done = split.last
                record.clear()
                record.add(split.rest.decode(), done + 1)
                continue
            lines, before = block.lines(), block.before
            if record:
                end = _closing_line(lines, dialect)
                record.add("".join(lines[:end]), done + 1)
                if end is None:
                    continue
                yield done + 1, before + end, _cells(record.finish("", done + 1), dialect)
                done = before + end
            lines, before = lines[done - before :], done
            may_be_long = sum(map(len, lines)) > record.sure_length
            reader = csv.reader(lines, strict=True, **dialect)
            try:
                for cells in reader:
                    last = before + reader.line_num
                    if may_be_long and last > done + 1:
                        record.finish("".join(lines[done - before : last - before]), done + 1)
                    yield done + 1, last, cells
                    done = last
            except csv.Error as error:
                if str(error) != _UNCLOSED:
                    raise
                record.add("".join(lines[done - before :]), done + 1)
        if record:
            raise csv.Error(_UNCLOSED)
    except csv.Error as error:
        raise file.error(
            f"has a quote that does not close its cell ({error}). Mend the line, or {_QUOTE_FIX}.",
            done + 1,
        ) from error


def _split(
    begun: RowText, block: Block, done: int, dialect: dict[str, Any], width: int
) -> Split | None:
    most = min(begun.limit, _MOST_SPLIT_BYTES)
    # A record of many blocks would be gone through again with each.
    if not len(begun) <= len(block.content) <= most:
        return None
    skipped = done - block.before
    content = "".join(block.lines()[skipped:]) if skipped > 0 else block.content
    head, tail = as_utf8(str(begun)), as_utf8(content)
    if not tail or len(head) < len(begun) or len(head) + len(tail) > most:
        return None
    return split_records(head + tail, done, dialect, width)


def _closing_line(lines: list[str], dialect: dict[str, Any]) -> int | None:
    """How many of these lines a record takes that is inside a quote where they begin."""
    quote = dialect["quotechar"]
    if quote not in "".join(lines):
        return None
    reader = csv.reader(chain([quote], lines), strict=True, **dialect)
    try:
        next(reader)
    except csv.Error as error:
        if str(error) != _UNCLOSED:
            raise
        return None
    return reader.line_num - 1


def _cells(record: str, dialect: dict[str, Any]) -> list[str]:
    return next(csv.reader([record], strict=True, **dialect))
