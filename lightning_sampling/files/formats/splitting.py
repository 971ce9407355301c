"""Split many CSV records at once, where they are so regular that `csv` would give the same cells.

>>> dialect = {"delimiter": ",", "quotechar": "'"}
>>> split = split_records(b"1,'it''s'\\n\\n2,b\\n3,'goes on\\n", 10, dialect, width=2)
>>> list(split.records.rows()), split.last, split.rest
([(11, ['1', "it's"], 5), (13, ['2', 'b'], 2)], 13, b"3,'goes on\\n")

Arrow's own reader takes `"a"b` for `ab`, and does not say on which line a record starts. To learn
those two things is to find every cell, and leaves that reader nothing to do.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lightning_sampling.files.formats.scanning import count_of, ending_lines, places_of
from lightning_sampling.plan.integers import Ints

BLANKS = " \t\x1a"
"""A record that has nothing else is no row. DOS ends a file with Ctrl-Z."""

_LF, _CR = b"\n\r"


@dataclass(frozen=True)
class Records:
    lines: Ints
    """On which each starts."""
    cells: pa.RecordBatch
    characters: Ints

    def __len__(self) -> int:
        return len(self.lines)

    def __getitem__(self, some: slice) -> "Records":
        return Records(self.lines[some], self.cells[some], self.characters[some])

    def rows(self) -> Iterator[tuple[int, list[str], int]]:
        cells = map(list, zip(*(column.to_pylist() for column in self.cells.columns), strict=True))
        return zip(self.lines.tolist(), cells, self.characters.tolist(), strict=True)


class Split(NamedTuple):
    records: Records
    joining: int | None
    """The line on which the first record starts that has several."""
    last: int
    """The last line before the rest."""
    rest: bytes
    """The start of a record whose quote is still open."""


def split_records(data: bytes, before: int, dialect: Mapping[str, Any], width: int) -> Split | None:
    """Of whole lines of UTF-8. None unless each record is a row with a cell for each column."""
    # A block with a NUL is declined, so that can stand for no quote.
    delimiter, quote = dialect["delimiter"], dialect.get("quotechar", "\0")
    special = f"{delimiter}\n\r{quote}".encode()
    is_usual = len(set(special)) == len(special) == 4 and not dialect.get("skipinitialspace")
    if not is_usual or b"\0" in data:
        return None
    text = data if data.endswith((b"\n", b"\r")) else data + b"\n"
    codes = np.frombuffer(text, np.uint8)
    marks = places_of(special, text)
    found = codes.take(marks)
    is_quote, is_break = found == ord(quote), (found == _LF) | (found == _CR)

    # If every quote opens a cell, closes it or is doubled, then an odd count means an open one.
    quotes = marks.compress(is_quote)
    neighbours = codes.take(np.append(quotes[::2] - 1, quotes[1::2] + 1))
    if neighbours.tobytes().translate(None, special):
        return None
    is_quoted = np.bitwise_xor.accumulate(is_quote) | is_quote
    if not (table := _table(marks.compress(~is_quoted), is_break.compress(~is_quoted), width)):
        return None
    begins, ends, size = table
    has_quotes = codes.take(begins) == ord(quote)
    firsts, lasts, begins, ends = begins[0], ends[-1], begins + has_quotes, ends - has_quotes
    may_be_blank = ((begins == ends) | (codes.take(begins) <= ord(" "))).all(axis=0)
    for row in np.flatnonzero(may_be_blank):
        if not text[firsts[row] : lasts[row]].strip(special + BLANKS.encode()):
            return None

    columns = _columns(text, begins, ends)
    if quotes.searchsorted(size) > 2 * np.count_nonzero(has_quotes):
        for index in np.flatnonzero(has_quotes.any(axis=1)):
            columns[index] = pc.replace_substring(columns[index], 2 * quote, quote)
    length = pc.binary_length if text.isascii() else pc.utf8_length
    characters = np.sum([length(column).to_numpy() for column in columns], axis=0)

    line_ends = ending_lines(text, marks.compress(is_break))
    lines = before + 1 + line_ends.searchsorted(firsts)
    joined = marks.compress(is_break & is_quoted & (marks < size))[:1]
    return Split(
        Records(lines, pa.record_batch(columns, list(map(str, range(width)))), characters),
        int(lines[lasts.searchsorted(joined[0])]) if len(joined) else None,
        before + int(line_ends.searchsorted(size)),
        data[size:],
    )


def likely_rest(begun: bytes, data: bytes, quote: str) -> bytes:
    """What splitting the two leaves over, by a count of the quotes in `data` alone."""
    mark, end = quote.encode(), len(data)
    count = count_of(mark, data) + bool(begun)
    while count % 2 and (last := data.rfind(mark, 0, end)) >= 0:
        begin = data.rfind(b"\n", 0, last) + 1
        count, end = count - data.count(mark, begin, end), begin
    return b"" if count % 2 else data[end:]


def _table(ends: Ints, is_last: NDArray[np.bool_], width: int) -> tuple[Ints, Ints, int] | None:
    """Where each cell begins and ends, by column and row, and the bytes of the whole records."""
    if not is_last.any():
        return None
    count = len(ends) - int(is_last[::-1].argmax())
    begins, ends, is_last = np.append(0, ends[: count - 1] + 1), ends[:count], is_last[:count]
    # What lies between CR and LF is an empty line too.
    kept = np.flatnonzero(~(is_last & np.append(True, is_last[:-1]) & (begins == ends)))
    is_last = is_last.take(kept)
    if not (rows := np.count_nonzero(is_last)):
        return None
    given, odd = divmod(len(kept), rows)
    if odd or given < width or not is_last[given - 1 :: given].all():
        return None
    order, size = kept.reshape(rows, given).T.copy(), int(ends[-1]) + 1
    begins, ends = begins.take(order), ends.take(order)
    is_rest_empty = (begins[width:] == ends[width:]).all()
    return (begins[:width], ends[:width], size) if is_rest_empty else None


def _columns(text: bytes, begins: Ints, ends: Ints) -> list[pa.Array]:
    width, rows = begins.shape
    edges = np.empty((rows, width, 2), np.int32)
    edges[..., 0], edges[..., 1] = begins.T, ends.T
    # The text as it lies, in which every other item is a cell.
    items = pa.StringArray.from_buffers(edges.size - 1, pa.py_buffer(edges), pa.py_buffer(text))
    cells = items.take(np.arange(0, edges.size, 2).reshape(rows, width).T.ravel())
    return [cells.slice(rows * index, rows) for index in range(width)]
