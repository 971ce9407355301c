"""The records of a CSV file. `csv` is given one that spans blocks only once it is known to fit."""

import csv
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, repeat
from typing import Any

from lightning_sampling.files.data_file import DataFile
from lightning_sampling.files.formats.ahead import ahead
from lightning_sampling.files.formats.row_text import RowText
from lightning_sampling.files.formats.splitting import Split, likely_rest, split_records
from lightning_sampling.files.formats.text import Block, as_utf8, count_lines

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
    splitter = width and _Splitter(dialect, skipped, width, min(record.limit, _MOST_SPLIT_BYTES))
    try:
        for block, split in (
            splitter.splits(blocks, record) if splitter else zip(blocks, repeat(None))
        ):
            if split:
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


@dataclass(frozen=True)
class _Splitter:
    dialect: dict[str, Any]
    skipped: int
    width: int
    most_bytes: int

    def splits(
        self, blocks: Iterable[Block], record: RowText
    ) -> Iterator[tuple[Block, Split | None]]:
        """`record` is the one that is open when each block's turn comes."""
        for (guess, block), split in ahead(lambda pair: self._split(*pair), self._guessed(blocks)):
            # A record of many blocks would be gone through again with each.
            if len(record) > len(block.content) or len(begun := as_utf8(str(record))) < len(record):
                yield block, None
            else:
                yield block, split if begun == guess else self._split(begun, block)

    def _guessed(self, blocks: Iterable[Block]) -> Iterator[tuple[bytes, Block]]:
        """So that a block need not wait for the one before it."""
        begun = b""
        for block in blocks:
            yield begun, block
            begun = likely_rest(begun, as_utf8(block.content), self.dialect.get("quotechar", "\0"))

    def _split(self, begun: bytes, block: Block) -> Split | None:
        above = max(self.skipped - block.before, 0)
        data = as_utf8("".join(block.lines()[above:]) if above else block.content)
        if not data or len(begun) + len(data) > self.most_bytes:
            return None
        before = block.before + above - count_lines(begun)
        return split_records(begun + data, before, self.dialect, self.width)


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
