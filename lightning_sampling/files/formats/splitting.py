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

from lightning_sampling.plan.integers import Ints

BLANKS = " \t\x1a"
"""A record that has nothing else is no row. DOS ends a file with Ctrl-Z."""

_LF, _CR = b"\n\r"
_Codes = NDArray[np.uint8]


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
    delimiter, quote = dialect["delimiter"], dialect.get("quotechar", "")
    special = f"{delimiter}\n\r{quote}".encode()
    is_usual = special.isascii() and len(set(special)) == len(special)
    if not (data and is_usual) or dialect.get("skipinitialspace") or b"\0" in data:
        return None
    text = data if data.endswith((b"\n", b"\r")) else data + b"\n"
    codes, is_special = np.frombuffer(text, np.uint8), np.zeros(len(text), bool)
    for code in filter(text.__contains__, special):
        is_special |= codes == code
    marks = np.flatnonzero(is_special)
    found = codes[marks]

    # If every quote opens a cell, closes it or is doubled, then an odd count means an open one.
    is_quote = found == ord(quote or "\0")
    quotes = marks[is_quote]
    if not (is_special[quotes[::2] - 1].all() and is_special[quotes[1::2] + 1].all()):
        return None
    is_quoted = np.bitwise_xor.accumulate(is_quote) | is_quote
    if not (table := _table(codes, marks[~is_quoted], ord(delimiter), width)):
        return None
    begins, ends, size = table
    for row in np.flatnonzero(_may_be_blank(codes, begins, ends, quote)):
        if not text[begins[row, 0] : ends[row, -1]].strip(special + BLANKS.encode()):
            return None

    line_ends = _line_ends(codes, marks[(found == _LF) | (found == _CR)])
    lines = before + 1 + line_ends.searchsorted(begins[:, 0])
    joining = lines[lines <= before + line_ends.searchsorted(ends[:, -1])]
    return Split(
        Records(lines, *_cells(text, begins, ends, quote, len(quotes))),
        int(joining[0]) if len(joining) else None,
        before + int(line_ends.searchsorted(size)),
        data[size:],
    )


def _table(codes: _Codes, ends: Ints, delimiter: int, width: int) -> tuple[Ints, Ints, int] | None:
    """Where each cell begins and ends, by row and column, and the bytes of the whole records."""
    is_last = codes[ends] != delimiter
    if not is_last.any():
        return None
    count = len(ends) - int(is_last[::-1].argmax())
    begins, ends, is_last = np.append(0, ends[: count - 1] + 1), ends[:count], is_last[:count]
    size = int(ends[-1]) + 1
    # This also drops what lies between CR and LF.
    if (is_empty_line := is_last & np.append(True, is_last[:-1]) & (begins == ends)).any():
        kept = np.flatnonzero(~is_empty_line)
        begins, ends, is_last = begins[kept], ends[kept], is_last[kept]
    if not (rows := np.count_nonzero(is_last)):
        return None
    given, odd = divmod(len(ends), rows)
    if odd or given < width or not is_last[given - 1 :: given].all():
        return None
    begins, ends = begins.reshape(rows, given), ends.reshape(rows, given)
    is_trailing = (begins[:, width:] == ends[:, width:]).all()
    return (begins[:, :width], ends[:, :width], size) if is_trailing else None


def _may_be_blank(codes: _Codes, begins: Ints, ends: Ints, quote: str) -> Any:
    """By the first byte of each cell."""
    has_quotes = codes[begins] == ord(quote or "\0")
    begins = begins + has_quotes
    return ((begins == ends - has_quotes) | (codes[begins] <= ord(" "))).all(axis=1)


def _line_ends(codes: _Codes, breaks: Ints) -> Ints:
    is_followed = codes.take(breaks + 1, mode="clip") == _LF
    return breaks[(codes[breaks] == _LF) | ~is_followed]  # type: ignore[no-any-return]


def _cells(
    text: bytes, begins: Ints, ends: Ints, quote: str, quotes: int
) -> tuple[pa.RecordBatch, Ints]:
    rows, width = begins.shape
    has_quotes = np.frombuffer(text, np.uint8)[begins] == ord(quote or "\0")
    edges = np.stack([begins + has_quotes, ends - has_quotes], axis=-1, dtype=np.int32)
    # The text as it lies, in which every other item is a cell.
    items = pa.StringArray.from_buffers(edges.size - 1, pa.py_buffer(edges), pa.py_buffer(text))
    cells = items.take(np.arange(0, edges.size, 2).reshape(rows, width).T.ravel())
    columns = [cells.slice(rows * index, rows) for index in range(width)]
    if quotes > 2 * np.count_nonzero(has_quotes):
        for index in np.flatnonzero(has_quotes.any(axis=0)):
            columns[index] = pc.replace_substring(columns[index], 2 * quote, quote)
    length = pc.binary_length if text.isascii() else pc.utf8_length
    characters = sum(length(column).to_numpy() for column in columns)
    return pa.record_batch(columns, list(map(str, range(width)))), characters
