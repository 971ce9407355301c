"""JSON Lines and JSON arrays, told apart by their content.

Python's own parser decides what they hold, and names a bad line. On the way into the cache, Arrow's
reads those blocks of lines for which it gives the same.
"""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any

from lightning_sampling.config.load import JsonOptions
from lightning_sampling.errors import SamplingError, brief, listing
from lightning_sampling.files.data_file import DataFile
from lightning_sampling.files.formats.ahead import ahead
from lightning_sampling.files.formats.chunks import Bookmark, Chunk
from lightning_sampling.files.formats.json_batches import json_batch
from lightning_sampling.files.formats.json_values import (
    JsonText,
    check_nesting,
    is_too_deep,
    unreadable,
)
from lightning_sampling.files.formats.text import (
    Block,
    as_utf8,
    check_decoded,
    has_escapes,
    read_blocks,
    uncut,
)
from lightning_sampling.storage.columns import MOST_SPARE_KEYS
from lightning_sampling.storage.failures import BadRow
from lightning_sampling.storage.stored import Batch

_HELD_CHUNKS = 16
_decode, _decode_start = json.JSONDecoder().decode, json.JSONDecoder().raw_decode


def read_json(file: DataFile, start: Bookmark, *, whole: bool) -> Iterator[Chunk]:
    rest = read_blocks(file, start, by_row=True)
    first = next(rest, None)
    if first is None:
        return
    blocks = chain([first], rest)
    if not start.offset and _is_document(file, first.lines()):
        chunks = _document_chunks(file, _decoded(file, blocks))
        yield from map(Chunk, chunks if whole else _with_keys_of_file(file, chunks))
        return
    row = start.row
    for block, rows in (_stored_rows if whole else _streamed_rows)(file, uncut(file, blocks)):
        yield Chunk(
            rows, None if block.offset is None else Bookmark(row, block.offset, block.before)
        )
        row += len(rows)


def _nulls(chunks: Iterable[list[Any]]) -> dict[str, None]:
    """A key that a row lacks is null, as in a cached source, if any row near it has the key."""
    nulls, count, cells = dict[str, None](), 0, 0
    for chunk in chunks:
        rows = [row for row in chunk if type(row) is not BadRow]
        nulls.update(dict.fromkeys(chain.from_iterable(rows)))
        count, cells = count + len(rows), cells + sum(map(len, rows))
    return nulls if 0 < len(nulls) * count - cells <= MOST_SPARE_KEYS * count else {}


def _filled(rows: list[Any], nulls: dict[str, None]) -> list[Any]:
    return [row if type(row) is BadRow else nulls | row for row in rows] if nulls else rows


def _with_keys_of_file(file: DataFile, chunks: Iterator[list[Any]]) -> Iterator[list[Any]]:
    """All rows of a document count as near. One that is too large to hold is read twice."""
    held = list(islice(chunks, _HELD_CHUNKS))
    nulls = _nulls(chain(held, chunks))
    again = _document_chunks(file, read_blocks(file, Bookmark()))
    return (_filled(rows, nulls) for rows in (held if len(held) < _HELD_CHUNKS else again))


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


def _stored_rows(file: DataFile, blocks: Iterable[Block]) -> Iterator[tuple[Block, Batch]]:
    for block, batch in ahead(lambda block: json_batch(as_utf8(block.content)), blocks):
        # Where a partition's columns go, and whether they do, depends on the keys of each row.
        if batch is None or (file.partition and any(column.null_count for column in batch.columns)):
            batch = _line_rows(file, block)
        yield block, batch


def _streamed_rows(file: DataFile, blocks: Iterable[Block]) -> Iterator[tuple[Block, Batch]]:
    for block in blocks:
        rows = _line_rows(file, block)
        yield block, _filled(rows, _nulls([rows]))


def _line_rows(file: DataFile, block: Block) -> list[Any]:
    if clean := _clean_rows(file, block):
        return clean
    rows = []
    for number, line in enumerate(block.lines(), start=block.before + 1):
        try:
            rows += _line_row(file, line, number)
        except SamplingError as error:
            rows.append(file.bad_row(error))
    return rows


def _clean_rows(file: DataFile, block: Block) -> list[Any]:
    """Empty unless every line is one object and its line end. Then none has to be cut out."""
    text, at, rows = block.text, 0, []
    end, size = "\r\n" if text.endswith("\r\n") else "\n", len(text)
    with suppress(ValueError, RecursionError):
        while at < size:
            row, at = _decode_start(text, at)
            if type(row) is not dict or not (text.startswith(end, at) or at == size):
                return []
            rows.append(row)
            at += len(end)
        # An object may have gone on over a line's end.
        is_by_line = len(rows) == block.line_ends + (at > size)
        if is_by_line and not (is_too_deep(rows) or has_escapes(file, [text])):
            return rows
    return []


def _line_row(file: DataFile, line: str, number: int) -> list[Any]:
    """A blank line has none."""
    check_decoded(file, line, number)
    try:
        row = _decode(line)
    except (ValueError, RecursionError) as error:
        # Files joined with `cat` keep their byte-order marks, and DOS ends one with Ctrl-Z.
        if not (bare := line.strip().strip("\ufeff\x1a")):
            return []
        try:
            row = _decode(bare)
        except (ValueError, RecursionError):
            raise unreadable(file, error, number) from None
    check_nesting(file, row, number)
    return [row if type(row) is dict else _as_row(file, row, number)]


def _decoded(file: DataFile, blocks: Iterable[Block]) -> Iterator[Block]:
    """In a document, no line is known to be a row."""
    for block in blocks:
        check_decoded(file, block.text, block.before + 1)
        yield block


def _document_chunks(file: DataFile, blocks: Iterable[Block]) -> Iterator[list[Any]]:
    """A chunk for each block, so that it is as bounded as they are."""
    text, field = JsonText(file, blocks), file.options(JsonOptions).field
    rows, refills = list[Any](), 0
    for value in _under_field(file, text, field) if field else _at_top(file, text):
        if text.refills != refills and rows:
            yield rows
            rows = []
        refills = text.refills
        rows.append(value if type(value) is dict else _as_row(file, value, text.line()))
    yield rows


def _at_top(file: DataFile, text: JsonText) -> Iterator[Any]:
    """The items of one array, or values one after the other."""
    if text.peek() == "[":
        yield from text.items()
        if text.peek():
            raise file.error(
                "has more after its array. Put all rows in one array, or write an object on each "
                "line.",
                text.line(),
            )
    elif text.peek():
        first = text.value()
        if isinstance(first, dict) and not text.peek() and not _says_lines(file):
            _refuse_wrapper(file, first)
        yield first
        while text.peek():
            yield text.value()


def _refuse_wrapper(file: DataFile, only: dict[str, Any]) -> None:
    for key, held in only.items():
        if isinstance(held, list) and held and isinstance(held[0], dict):
            raise file.error(
                f"is one object, so it could be one row or hold its rows under {key!r}. Set "
                f"load.field: {key}, or load.format: jsonl for one row."
            )


def _under_field(file: DataFile, text: JsonText, field: str) -> Iterator[Any]:
    while text.peek():
        keys, has_rows = [], False
        for key in text.members() if text.peek() == "{" else ():
            if key == field and has_rows:
                raise file.error(f"has load.field {field!r} twice. Remove one.", text.line())
            keys.append(key)
            if key == field and text.peek() == "[":
                has_rows = True
                yield from text.items()
            else:
                text.skip()
        if not has_rows:
            raise file.error(f"has no list under load.field {field!r}. Its keys: {listing(keys)}.")


def _as_row(file: DataFile, value: Any, line: int | None) -> Any:
    if isinstance(value, str):
        return {"text": value}
    if not isinstance(value, dict):
        problem = f'{brief(value)} is not a row. Write an object: {{"text": ...}}.'
        return file.bad_row(file.error(problem, line))
    return value
