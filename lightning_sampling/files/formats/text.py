"""Text files: finding their encoding, and reading them as lines, paragraphs or documents."""

import codecs
import io
import json
import re
from collections.abc import Iterator
from itertools import groupby, islice
from typing import Any, NamedTuple

import charset_normalizer

from lightning_sampling.config.load import EncodedOptions, TextOptions
from lightning_sampling.errors import warn
from lightning_sampling.files.data_file import DataFile
from lightning_sampling.files.formats.chunks import CHUNK_BYTES, Bookmark, Chunk

_NOT_ACCENTS = re.compile(rb"[\x80-\xff]{4}|\A[\0-\x7f]*[\xc2-\xf4][\x80-\xbf]+\Z")
"""A word in another script, or a last character of UTF-8 that is cut off."""
_FEW_WORDS = 64


class Lines(NamedTuple):
    lines: list[str]
    """With their line ends."""
    before: int
    """How many lines came earlier."""
    offset: int | None


def read_lines(file: DataFile, start: Bookmark) -> Iterator[Lines]:
    encoding, before, offset = file.options(EncodedOptions).encoding, start.line, start.offset
    with file.open(offset) as stream:
        declared = encoding or ("utf-8" if offset else json.detect_encoding(stream.peek(4)[:4]))
        if codecs.lookup(declared).name.startswith(("utf-16", "utf-32")):
            text = io.TextIOWrapper(stream, declared, newline="")
            while lines := text.readlines(CHUNK_BYTES):
                yield Lines(lines, before, None)
                before += len(lines)
            return
        while block := stream.read(CHUNK_BYTES) + stream.readline():
            size = len(block)
            if not offset and block.startswith(codecs.BOM_UTF8):
                block, encoding = block.removeprefix(codecs.BOM_UTF8), "utf-8"
            # ASCII reads the same in every candidate, so the choice can wait for other bytes.
            if encoding is None and not block.isascii():
                if (encoding := _encoding_of(block)) != "utf-8":
                    warn(
                        f"{file.where}: {file.name}: is not UTF-8, and is read as Windows-1252. "
                        "Set load.encoding to cp1252 to confirm that, or to the true encoding."
                    )
            lines = _decode(file, block.splitlines(keepends=True), encoding or "utf-8", before)
            yield Lines(lines, before, offset)
            before, offset = before + len(lines), offset + size


def read_text(file: DataFile, start: Bookmark) -> Iterator[Chunk]:
    unit, row = file.options(TextOptions).sample_by, start.row
    blocks = read_lines(file, start)
    if unit == "line":
        for block in blocks:
            bookmark = None if block.offset is None else Bookmark(row, block.offset, block.before)
            yield Chunk([{"text": line.rstrip("\r\n")} for line in block.lines], bookmark)
            row += len(block.lines)
        return
    lines = (line for block in blocks for line in block.lines)
    if unit == "document":
        yield Chunk([{"text": "".join(lines)}])
        return
    runs = groupby(lines, key=str.isspace)
    rows: Iterator[Any] = ({"text": "".join(run).rstrip("\r\n")} for gap, run in runs if not gap)
    while chunk := list(islice(rows, 1000)):
        yield Chunk(chunk)


def _encoding_of(block: bytes) -> str:
    """UTF-8 where in doubt, since that fails on the first bad line and Windows-1252 garbles it."""
    # The library reads samples of a block and needs a few words, so alone it would take damaged
    # UTF-8, or one Cyrillic word, for Windows-1252.
    if not block.decode(errors="ignore").isascii() or _NOT_ACCENTS.search(block):
        return "utf-8"
    fits = charset_normalizer.from_bytes(block, cp_isolation=["cp1252"], threshold=1.0)
    return "cp1252" if fits or len(block) < _FEW_WORDS else "utf-8"


def _decode(file: DataFile, lines: list[bytes], encoding: str, before: int) -> list[str]:
    try:
        return [line.decode(encoding) for line in lines]
    except UnicodeDecodeError as error:
        raise file.error(
            f"the bytes {error.object[error.start : error.end]!r} are not {encoding}. Mend the "
            "line, or set load.encoding to the file's encoding, such as cp1252 or shift_jis.",
            before + lines.index(error.object) + 1,
        ) from error
