"""Take JSON values one at a time from text that comes in blocks, within the limits on a row.

Python's parser needs a value whole, and builds objects of many times its size. So of a value that
goes past the text at hand, the end is found first, by counting quotes and brackets.
"""

import gc
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from lightning_sampling.files.data_file import DataFile
from lightning_sampling.files.formats.row_text import RowText
from lightning_sampling.files.formats.text import Block, count_lines

MOST_LEVELS = 100

# DOS ends a file with Ctrl-Z.
_FILLED = re.compile(r"[^\s\x1a]")
_COMMA = re.compile(r"\s*,\s*(?=\S)")
_AFTER_WORD = re.compile(r"[\s,\]}]")
_decode_start = json.JSONDecoder().raw_decode


class JsonText:
    def __init__(self, file: DataFile, blocks: Iterable[Block]) -> None:
        self._file, self._blocks = file, iter(blocks)
        self._row = RowText(
            file, "row", "set load.field if it holds the rows, or close its quotes and brackets"
        )
        self._text, self._at, self._before = "", 0, 0
        self._counted = 0, 0
        """A place in the text, and the lines before it. So none is counted twice."""
        self.refills = 0

    def line(self) -> int:
        """That of the next character."""
        at, lines = self._counted
        self._counted = self._at, lines + count_lines(self._text[at : self._at])
        return self._before + self._counted[1] + 1

    def peek(self) -> str:
        """The next character that is no space, or nothing at the end."""
        while not (filled := _FILLED.search(self._text, self._at)):
            self._at = len(self._text)
            if not self._refill():
                return ""
        self._at = filled.start()
        return filled[0]

    def value(self) -> Any:
        """The one that `peek` has come to."""
        text, at = self._text, self._at
        try:
            value, end = _decode_start(text, at)
        except (ValueError, RecursionError):
            return self._gathered_value()
        # A number that is cut off would parse.
        if type(value) in (int, float) or end - at > self._row.sure_length or is_too_deep([value]):
            return self._gathered_value()
        self._at = end
        return value

    def items(self) -> Iterator[Any]:
        """Of the array that `peek` has come to."""
        refills = None
        for _ in self._entries("]"):
            if refills != self.refills:
                refills = self.refills
                yield from self._plain_rows()
            yield self.value()

    def members(self) -> Iterator[str]:
        """The keys of the object that `peek` has come to. The caller takes the value of each."""
        for _ in self._entries("}"):
            self._expect('"')
            key = self.value()
            self._expect(":")
            self._at += 1
            self.peek()
            yield key

    def skip(self) -> None:
        """An array may be of any length, as that of the rows may."""
        for _ in self.items() if self.peek() == "[" else [self.value()]:
            pass

    def _plain_rows(self) -> list[Any]:
        """The next items in this block, as far as nothing about them needs a closer look."""
        text, at, rows = self._text, self._at, []
        with suppress(ValueError, RecursionError):
            while True:
                row, end = _decode_start(text, at)
                if type(row) not in (dict, str) or not (comma := _COMMA.match(text, end)):
                    break
                rows.append(row)
                at = comma.end()
        if at - self._at > self._row.sure_length or is_too_deep(rows):
            return []
        self._at = at
        return rows

    def _entries(self, closing: str) -> Iterator[None]:
        self._at += 1
        if self.peek() != closing:
            yield
            while self._passes_comma(closing):
                yield
        self._at += 1

    def _passes_comma(self, closing: str) -> bool:
        if comma := _COMMA.match(self._text, self._at):
            self._at = comma.end()
        elif self._expect("," + closing) == closing:
            return False
        else:
            self._at += 1
            self.peek()
        return True

    def _expect(self, marks: str) -> str:
        if not (found := self.peek()) or found not in marks:
            raise self._lacks(" or ".join(map(repr, marks)))
        return found

    def _lacks(self, wanted: str) -> Exception:
        error = json.JSONDecodeError(f"Expecting {wanted}", self._text, self._at)
        # At the end of the file, the line at fault is the last that has anything on it.
        line = self._before + count_lines(self._text[: self._at + 1].rstrip()) + 1
        return unreadable(self._file, error, line)

    def _refill(self) -> bool:
        if (block := next(self._blocks, None)) is None:
            return False
        self._text, self._before, self._at, self._counted = block.text, block.before, 0, (0, 0)
        self.refills += 1
        return True

    def _gathered_value(self) -> Any:
        line, finder = self.line(), _EndFinder(self._text[self._at : self._at + 1])
        while (end := finder.find(self._text, self._at)) is None:
            self._row.add(self._text[self._at :], line)
            self._at = end = len(self._text)
            if not self._refill():
                break
        text = self._row.finish(self._text[self._at : end], line).rstrip()
        self._at = end
        if not text:
            raise self._lacks("value")
        try:
            value = json.loads(text)
        except (ValueError, RecursionError) as error:
            earlier = count_lines(text[: getattr(error, "pos", 0)])
            raise unreadable(self._file, error, line + earlier) from None
        check_nesting(self._file, value, line)
        return value


class _EndFinder:
    """Where a value ends that begins with `first`. It is given the value's blocks in turn."""

    def __init__(self, first: str) -> None:
        self._is_word = first not in '[{"'
        self._depth, self._quotes, self._escapes = 0, 0, False

    def find(self, text: str, begin: int) -> int | None:
        if self._is_word:
            after = _AFTER_WORD.search(text, begin)
            return after.start() if after else None
        # Most values are short, and the block after them should cost nothing.
        size = 1 << 12
        while begin < len(text):
            if (end := self._find_in(text[begin : begin + size])) is not None:
                return begin + end
            begin, size = begin + size, size * 2
        return None

    def _find_in(self, text: str) -> int | None:
        # A byte for each character, and no escape that could pass for a quote.
        plain = b"\\" * self._escapes + text.encode("ascii", "replace")
        if b"\\" in plain:
            plain = plain.replace(b"\\\\", b"  ").replace(b'\\"', b"  ")
        codes = np.frombuffer(plain, np.uint8)[int(self._escapes) :]
        self._escapes = plain.endswith(b"\\")
        is_quote = codes == ord('"')
        # Square and curly brackets differ by one bit.
        opens, closes = codes | 32 == ord("{"), codes | 32 == ord("}")
        marks = np.flatnonzero(is_quote | opens | closes)
        if not len(marks):
            return None
        quotes = self._quotes + np.cumsum(is_quote[marks], dtype=np.int32) & 1
        steps = opens[marks].view(np.int8) - closes[marks].view(np.int8)
        depths = self._depth + np.cumsum(steps * (1 - quotes))
        self._depth, self._quotes = int(depths[-1]), int(quotes[-1])
        ends = marks[(depths == 0) & (quotes == 0)]
        return int(ends[0]) + 1 if len(ends) else None


def is_too_deep(values: list[Any]) -> bool:
    # The collector lists the contents of a whole level at once, at a tenth of the cost of parsing.
    for _ in range(MOST_LEVELS):
        if not (values := gc.get_referents(*values)):
            return False
    return any(isinstance(value, dict | list) for value in values)


def check_nesting(file: DataFile, value: Any, line: int) -> None:
    if is_too_deep([value]):
        raise unreadable(file, RecursionError(), line)


def unreadable(file: DataFile, error: Exception, line: int) -> Exception:
    if isinstance(error, RecursionError):
        return file.error(
            f"is nested more than {MOST_LEVELS} levels deep. Flatten the row, or write its deep "
            "part as a string.",
            line,
        )
    reason = str(error)
    if isinstance(error, json.JSONDecodeError):
        reason = f"{error.msg}, near {error.doc[max(error.pos - 30, 0) : error.pos + 30]!r}"
    return file.error(
        f"is not valid JSON ({reason}). Mend or remove the line; if it is the last, the file may "
        "be cut short.",
        line,
    )
