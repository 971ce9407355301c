"""JSON Lines and JSON arrays, told apart by their content.

Python's own parser reads them. Arrow's is quicker, but turns text that looks like a date into a
timestamp and cannot name a bad line.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from typing import Any

from lightning_sampling.config.load import JsonOptions
from lightning_sampling.errors import brief, listing
from lightning_sampling.files.data_file import DataFile
from lightning_sampling.files.formats.chunks import Bookmark, Chunk
from lightning_sampling.files.formats.text import Lines, read_lines

_SPACE = re.compile(r"\s*")
_ENDS = ("\n", "\r\n", "")
_decode, _decode_start = json.JSONDecoder().decode, json.JSONDecoder().raw_decode


def read_json(file: DataFile, start: Bookmark, *, whole: bool) -> Iterator[Chunk]:
    blocks = read_lines(file, start)
    first = next(blocks, None)
    if first is None:
        return
    if not start.offset and _is_document(file, first.lines):
        text = "".join(line for block in chain([first], blocks) for line in block.lines)
        rows = _document_rows(file, text)
        rows = rows if whole else _with_all_keys(rows)
        yield from (Chunk(rows[begin : begin + 1000]) for begin in range(0, len(rows), 1000))
        return
    row = start.row
    for block in chain([first], blocks):
        rows = _line_rows(file, block)
        rows = rows if whole else _with_all_keys(rows)
        yield Chunk(
            rows, None if block.offset is None else Bookmark(row, block.offset, block.before)
        )
        row += len(rows)


def _with_all_keys(rows: list[Any]) -> list[Any]:
    """A key that a row lacks is null, as in a cached source, if any row near it has the key."""
    if not rows or len(set().union(*rows)) == min(map(len, rows)):
        return rows
    nulls = dict.fromkeys(chain.from_iterable(rows))
    return [nulls | row for row in rows]


def _is_document(file: DataFile, lines: list[str]) -> bool:
    if file.options(JsonOptions).field:
        return True
    filled = (line for line in lines if not line.isspace())
    first, second = next(filled, "").strip(), next(filled, "")
    if first.startswith("[") or first == "{":
        return True
    if not second:
        return not _says_lines(file)
    return first.endswith((",", "[", "{")) and not second.startswith("{")


def _says_lines(file: DataFile) -> bool:
    return (file.options(JsonOptions).format or file.suffix.lstrip(".")) != "json"


def _line_rows(file: DataFile, block: Lines) -> list[Any]:
    with suppress(json.JSONDecodeError):
        # Where every line is one object and its line end, this is all that is needed.
        parsed = zip(map(_decode_start, block.lines), block.lines, strict=True)
        clean = [row for (row, end), line in parsed if type(row) is dict and line[end:] in _ENDS]
        if len(clean) == len(block.lines):
            return clean
    rows = []
    for number, line in enumerate(block.lines, start=block.before + 1):
        try:
            row = _decode(line)
        except json.JSONDecodeError as error:
            # Files joined with `cat` keep their byte-order marks, and DOS ends one with Ctrl-Z.
            if not (bare := line.strip().strip("\ufeff\x1a")):
                continue
            try:
                row = _decode(bare)
            except json.JSONDecodeError:
                raise _malformed(file, error, number) from error
        rows.append(row if type(row) is dict else _as_row(file, row, number))
    return rows


def _document_rows(file: DataFile, text: str) -> list[Any]:
    values = []
    text, position = text.rstrip().rstrip("\x1a"), 0
    while space := _SPACE.match(text, position):
        if space.end() == len(text):
            break
        try:
            value, position = _decode_start(text, space.end())
        except json.JSONDecodeError as error:
            raise _malformed(file, error, error.lineno) from error
        values.append(value)

    if field := file.options(JsonOptions).field:
        for value in values:
            if not (isinstance(value, dict) and isinstance(value.get(field), list)):
                keys = listing(value) if isinstance(value, dict) else "none"
                raise file.error(f"has no list under load.field {field!r}. Its keys: {keys}.")
        values = [row for value in values for row in value[field]]
    elif len(values) == 1 and isinstance(values[0], list):
        values = values[0]
    elif len(values) == 1 and isinstance(values[0], dict) and not _says_lines(file):
        for key, held in values[0].items():
            if isinstance(held, list) and held and isinstance(held[0], dict):
                raise file.error(
                    f"is one object, so it could be one row or hold its rows under {key!r}. Set "
                    f"load.field: {key}, or load.format: jsonl for one row."
                )
    return [_as_row(file, value, None) for value in values]


def _as_row(file: DataFile, value: Any, line: int | None) -> Any:
    if isinstance(value, str):
        return {"text": value}
    if not isinstance(value, dict):
        raise file.error(f'{brief(value)} is not a row. Write an object: {{"text": ...}}.', line)
    return value


def _malformed(file: DataFile, error: json.JSONDecodeError, line: int) -> Exception:
    near = error.doc[max(error.pos - 30, 0) : error.pos + 30]
    return file.error(
        f"is not valid JSON ({error.msg}, near {near!r}). Mend or remove the line; if it is the "
        "last, the file may be cut short.",
        line,
    )
