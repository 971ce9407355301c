"""Parse a line of JSON, or the values of a JSON document that is too large to hold.

jiter parses any value whose extent is known, such as a line. In a document only the standard
library's decoder can tell where a value ends, so `JsonScanner` steps through each block with that.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

import jiter

from lightning_sampling.errors import SamplingError
from lightning_sampling.files.data_file import DataFile
from lightning_sampling.files.formats.text import Block, RowBuffer, count_lines, decode_text

_MOST_LEVELS = 200
"""The limit on nesting, which is jiter's."""

_NOT_SPACE = re.compile(r"[^\s\x1a]")
"""DOS ends a file with Ctrl-Z."""
_AFTER_WORD = re.compile(r"[\s,\]}]")
_STRING_BODY = re.compile(r'[^"\\]*(?:\\.[^"\\]*)*', re.DOTALL)
_UP_TO_BRACKET = re.compile(rf'[^"\[\]{{}}]*(?:"{_STRING_BODY.pattern}"[^"\[\]{{}}]*)*', re.DOTALL)
"""This skips whole strings, and stops at the opening quote of one that the text does not close."""

_decode_prefix = json.JSONDecoder().raw_decode


def parse_json(file: DataFile, data: bytes, line: int) -> Any:
    """Return the one value in `data`, which starts on the given line of the file."""
    try:
        return jiter.from_json(data, cache_mode="keys")
    except ValueError as error:
        if "recursion limit" in str(error):
            raise _too_deep(file, line) from None
    # jiter also refuses half a surrogate pair, as where an emoji was cut. That is valid JSON, which
    # a user may mend in `map`, so the standard library has the last word on what jiter refuses.
    text = decode_text(file, data, line).rstrip()
    try:
        return json.loads(text)
    except RecursionError:
        raise _too_deep(file, line) from None
    except json.JSONDecodeError as error:
        reason = f"{error.msg}, near {text[max(error.pos - 30, 0) : error.pos + 30]!r}"
        raise _invalid(file, reason, line + count_lines(text[: error.pos].encode())) from None
    except ValueError as error:
        raise _invalid(file, str(error), line) from None


class JsonScanner:
    """Steps through a JSON document, holding only one block and the current value."""

    def __init__(self, file: DataFile, blocks: Iterable[Block]) -> None:
        self._file, self._blocks = file, iter(blocks)
        self._row = RowBuffer(
            file, "row", "set load.field if it holds the rows, or close its quotes and brackets"
        )
        self._text, self._position = "", 0
        self._line, self._counted_to = 1, 0
        self.blocks_read = 0

    @property
    def line(self) -> int:
        """The line of the next character, or at the end of the file that of the last value."""
        self._line += count_lines(self._text[self._counted_to : self._position].encode())
        self._counted_to = self._position
        return self._line

    def peek(self) -> str:
        """Skip white space and return the next character, which is empty at the end of the file."""
        last_line = None
        while not (found := _NOT_SPACE.search(self._text, self._position)):
            last_line = last_line or self.line
            if not self._read_block():
                self._line = last_line
                return ""
        self._position = found.start()
        return found[0]

    def read_value(self) -> Any:
        """Parse and return the next value."""
        # A number at the end of a block would parse even though it goes on in the next.
        if self.peek() not in ("{", "[", '"'):
            return self._parse_collected(_find_word_end)
        with suppress(ValueError, RecursionError):
            value, end = _decode_prefix(self._text, self._position)
            if self._is_surely_within_limits(end):
                self._position = end
                return value
        # The value goes on in the next block, is malformed, or is close to a limit.
        return self._parse_collected(_BracketCounter().find_end)

    def read_items(self) -> Iterator[Any]:
        """Yield the items of the array that comes next."""
        for _ in self._step_through("]"):
            yield self.read_value()

    def read_keys(self) -> Iterator[str]:
        """Yield the keys of the object that comes next. The caller must consume each value."""
        for _ in self._step_through("}"):
            if self.peek() != '"':
                raise self._expected("a key in double quotes")
            key = self.read_value()
            self._consume(":")
            yield key

    def skip_value(self) -> None:
        """Pass over the next value. An array may be of any size, like the array of rows."""
        if self.peek() == "[":
            for _ in self.read_items():
                pass
        else:
            self.read_value()

    def _step_through(self, closing: str) -> Iterator[None]:
        """Consume an array's or object's brackets and commas, yielding before each entry."""
        self._consume("[{")
        if self.peek() == closing:
            self._consume(closing)
            return
        yield
        while self._consume("," + closing) != closing:
            yield

    def _consume(self, allowed: str) -> str:
        """Move past the next character, which must be one of those allowed, and return it."""
        if not (found := self.peek()) or found not in allowed:
            raise self._expected(" or ".join(map(repr, allowed)))
        self._position += 1
        return found

    def _is_surely_within_limits(self, end: int) -> bool:
        """Return whether the value up to `end` is too short to be too large or too deep."""
        text, start = self._text, self._position
        # A character takes up to four bytes, and a level of nesting takes two characters.
        return 4 * (end - start) <= self._row.limit and (
            end - start <= 2 * _MOST_LEVELS
            or text.count("[", start, end) + text.count("{", start, end) <= _MOST_LEVELS
        )

    def _parse_collected(self, find_end: Callable[[str, int], int | None]) -> Any:
        """Collect the next value's text within the row limit, and only then parse it.

        Parsed objects take many times the size of their text, so an endless row would fill memory.
        """
        line = self.line
        while True:
            end = find_end(self._text, self._position)
            self._row.add(self._text[self._position : end].encode(), line)
            if end is not None:
                self._position = end
                break
            if not self._read_block():
                break
        if not self._row:
            self._line = line
            raise self._expected("value")
        return parse_json(self._file, self._row.finish(), line)

    def _read_block(self) -> bool:
        """Move on to the next block, and return False if the file has none left."""
        self._text, self._position, self._counted_to = "", 0, 0
        if (block := next(self._blocks, None)) is None:
            return False
        self._line = block.lines_before + 1
        # An invalid byte fails the whole document, since no line of it is known to be a row.
        self._text = decode_text(self._file, block.data, self._line)
        self.blocks_read += 1
        return True

    def _expected(self, wanted: str) -> SamplingError:
        near = self._text[max(self._position - 30, 0) : self._position + 30]
        place = f"near {near!r}" if near else "at the end"
        return _invalid(self._file, f"Expecting {wanted}, {place}", self.line)


class _BracketCounter:
    """Finds the end of one string, array or object, given the blocks of its text in turn."""

    def __init__(self) -> None:
        self._depth = 0
        self._in_string = False
        self._ended_in_escape = False

    def find_end(self, text: str, position: int) -> int | None:
        """Return the position after the value, or None if it goes on beyond this text."""
        if self._ended_in_escape and text:
            self._ended_in_escape, position = False, position + 1
        while True:
            if self._in_string or self._depth:
                skipped = (_STRING_BODY if self._in_string else _UP_TO_BRACKET).match(
                    text, position
                )
                position = skipped.end() if skipped else position
            if position == len(text):
                return None
            mark, position = text[position], position + 1
            if mark == '"':
                self._in_string = not self._in_string
            elif mark == "\\":
                self._ended_in_escape = True
            else:
                self._depth += 1 if mark in "[{" else -1
            if not (self._depth or self._in_string):
                return position


def _find_word_end(text: str, position: int) -> int | None:
    """Return the position after a number or a literal, or None if it may go on beyond this text."""
    after = _AFTER_WORD.search(text, position)
    return after.start() if after else None


def _too_deep(file: DataFile, line: int) -> SamplingError:
    return file.error(
        f"is nested more than {_MOST_LEVELS} levels deep. Flatten the row, or write its deep part "
        "as a string.",
        line,
    )


def _invalid(file: DataFile, reason: str, line: int) -> SamplingError:
    return file.error(
        f"is not valid JSON ({reason}). Mend or remove the line; if it is the last, the file may "
        "be cut short.",
        line,
    )
