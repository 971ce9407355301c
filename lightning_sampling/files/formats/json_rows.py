"""Read rows from JSON Lines or from a JSON document. The content tells which a file is.

A document is an array of rows, an object that holds one under `load.field`, or objects that follow
one another over several lines each. Only JSON Lines has bookmarks.
"""

from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

from lightning_sampling.cache.columns import MOST_SPARE_KEYS
from lightning_sampling.cache.failures import BadRow
from lightning_sampling.config.load import JsonOptions
from lightning_sampling.errors import SamplingError, join_names, short_repr
from lightning_sampling.files.data_file import DataFile
from lightning_sampling.files.formats.chunks import Bookmark, Chunk
from lightning_sampling.files.formats.json_parser import JsonScanner, parse_json
from lightning_sampling.files.formats.text import (
    Block,
    Lines,
    decode_text,
    read_blocks,
    split_lines,
)

_HELD_CHUNKS = 16


def read_json(file: DataFile, start: Bookmark, *, whole: bool) -> Iterator[Chunk]:
    """Yield a JSON file's rows from a bookmark on.

    The cache gives every row the keys of all others. So in a stream, where `whole` is false, a row
    gets None for the keys of its chunk, or in a document for those of the whole file.
    """
    rest = read_blocks(file, start)
    first = next(rest)
    blocks = chain([first], rest)
    if not start.offset and _is_document(file, first):
        chunks = _read_document(file, blocks)
        yield from map(Chunk, chunks if whole else _fill_document_keys(file, chunks))
        return
    row = start.row
    for lines in split_lines(file, blocks):
        rows = _parse_lines(file, lines)
        bookmark = None if lines.offset is None else Bookmark(row, lines.offset, lines.lines_before)
        yield Chunk(rows if whole else fill_keys(rows, _find_keys_to_fill([rows])), bookmark)
        row += len(rows)


def fill_keys(rows: list[Any], keys: Iterable[str]) -> list[Any]:
    """Return the rows with these keys first, and with None for any that a row lacks."""
    if not (nulls := dict.fromkeys(keys)):
        return rows
    return [row if type(row) is BadRow else nulls | row for row in rows]


def _find_keys_to_fill(chunks: Iterable[list[Any]]) -> list[str]:
    """Return the keys of all rows. Return none if no row lacks any, or if the keys are data."""
    keys, row_count, value_count = dict[str, None](), 0, 0
    for chunk in chunks:
        rows = [row for row in chunk if type(row) is not BadRow]
        keys.update(dict.fromkeys(chain.from_iterable(rows)))
        row_count += len(rows)
        value_count += sum(map(len, rows))
    missing = len(keys) * row_count - value_count
    return list(keys) if 0 < missing <= MOST_SPARE_KEYS * row_count else []


def _fill_document_keys(file: DataFile, chunks: Iterator[list[Any]]) -> Iterator[list[Any]]:
    """Give each row the keys of the whole document, reading it twice if it is too large to hold."""
    held = list(islice(chunks, _HELD_CHUNKS))
    keys = _find_keys_to_fill(chain(held, chunks))
    is_held = len(held) < _HELD_CHUNKS
    for rows in held if is_held else _read_document(file, read_blocks(file, Bookmark())):
        yield fill_keys(rows, keys)


def _is_document(file: DataFile, first_block: Block) -> bool:
    """Return whether a file is a document and not JSON Lines, judging by its first two lines."""
    if file.options(JsonOptions).field:
        return True
    lines = (line for line in first_block.data.splitlines() if line.strip())
    first, second = next(lines, b"").strip(), next(lines, b"")
    if first.startswith(b"[") or first == b"{":
        return True
    if not second:
        return not _is_named_json_lines(file)
    return first.endswith((b",", b"[", b"{")) and not second.startswith(b"{")


def _is_named_json_lines(file: DataFile) -> bool:
    return (file.options(JsonOptions).format or file.suffix.lstrip(".")) != "json"


def _parse_lines(file: DataFile, block: Lines) -> list[Any]:
    rows = []
    for number, line in enumerate(block.lines, block.lines_before + 1):
        try:
            if not (line.startswith(b"{") and line.endswith((b"}\n", b"}\r\n"))):
                # Files joined with `cat` keep their byte-order marks, and DOS ends one with Ctrl-Z.
                line = decode_text(file, line, number).strip().strip("\ufeff\x1a").encode()
            if line:
                rows.append(_to_row(file, parse_json(file, line, number), number))
        except SamplingError as error:
            rows.append(file.bad_row(error))
    return rows


def _read_document(file: DataFile, blocks: Iterable[Block]) -> Iterator[list[Any]]:
    """Yield a document's rows, in one list for each block so that memory stays bounded."""
    scanner, field = JsonScanner(file, blocks), file.options(JsonOptions).field
    rows, blocks_read = list[Any](), 0
    for value in _read_field(file, scanner, field) if field else _read_top_level(file, scanner):
        if rows and scanner.blocks_read != blocks_read:
            yield rows
            rows = []
        blocks_read = scanner.blocks_read
        rows.append(value if type(value) is dict else _to_row(file, value, scanner.line))
    yield rows


def _read_top_level(file: DataFile, scanner: JsonScanner) -> Iterator[Any]:
    """Yield the items of one array, or else the values that follow one another."""
    if scanner.peek() == "[":
        yield from scanner.read_items()
        if scanner.peek():
            raise file.error(
                "has more after its array. Put all rows in one array, or write an object on each "
                "line.",
                scanner.line,
            )
    elif scanner.peek():
        first = scanner.read_value()
        if isinstance(first, dict) and not scanner.peek() and not _is_named_json_lines(file):
            _refuse_wrapped_rows(file, first)
        yield first
        while scanner.peek():
            yield scanner.read_value()


def _refuse_wrapped_rows(file: DataFile, only_object: dict[str, Any]) -> None:
    for key, value in only_object.items():
        if isinstance(value, list) and value and isinstance(value[0], dict):
            raise file.error(
                f"is one object, so it could be one row or hold its rows under {key!r}. Set "
                f"load.field: {key}, or load.format: jsonl for one row."
            )


def _read_field(file: DataFile, scanner: JsonScanner, field: str) -> Iterator[Any]:
    """Yield the items of the array that each top-level object holds under `field`."""
    while first := scanner.peek():
        keys, has_rows = [], False
        if first == "{":
            for key in scanner.read_keys():
                if key == field and has_rows:
                    raise file.error(f"has load.field {field!r} twice. Remove one.", scanner.line)
                keys.append(key)
                if key == field and scanner.peek() == "[":
                    has_rows = True
                    yield from scanner.read_items()
                else:
                    scanner.skip_value()
        if not has_rows:
            raise file.error(
                f"has no list under load.field {field!r}. Its keys: {join_names(keys)}."
            )


def _to_row(file: DataFile, value: Any, line: int) -> Any:
    if type(value) is dict:
        return value
    if isinstance(value, str):
        return {"text": value}
    problem = f'{short_repr(value)} is not a row. Write an object: {{"text": ...}}.'
    return file.bad_row(file.error(problem, line))
