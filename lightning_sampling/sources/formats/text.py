"""Text files: finding their encoding, and reading them as lines, paragraphs or documents."""

import codecs
import io
import re
from collections.abc import Iterator
from itertools import groupby, islice
from typing import Any, NamedTuple

from lightning_sampling.errors import warn
from lightning_sampling.sources.files import DataFile
from lightning_sampling.sources.formats.chunks import CHUNK_BYTES, Bookmark, Chunk

_WIDE_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


class Lines(NamedTuple):
    lines: list[str]
    """With their line ends."""
    before: int
    """How many lines came earlier."""
    offset: int | None


def read_lines(file: DataFile, start: Bookmark) -> Iterator[Lines]:
    encoding, before, offset = file.load.get("encoding"), start.line, start.offset
    with file.open(offset) as stream:
        if not offset and (wide := _wide_encoding(stream.peek(4)[:4], encoding)):
            text = io.TextIOWrapper(stream, wide, newline="")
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
                if (encoding := _guess(block)) != "utf-8":
                    warn(
                        f"{file.where}: {file.name}: is not UTF-8, and is read as Windows-1252. "
                        "Set load.encoding to cp1252 to confirm that, or to the true encoding."
                    )
            lines = _decode(file, block.splitlines(keepends=True), encoding or "utf-8", before)
            yield Lines(lines, before, offset)
            before, offset = before + len(lines), offset + size


def read_text(file: DataFile, start: Bookmark) -> Iterator[Chunk]:
    unit, row = file.load.get("sample_by") or "line", start.row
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


def _wide_encoding(head: bytes, given: str | None) -> str | None:
    if given is not None:
        return given if codecs.lookup(given).name.startswith(("utf-16", "utf-32")) else None
    for mark, encoding in _WIDE_MARKS.items():
        if head.startswith(mark):
            return encoding
    return {b"x\0x\0": "utf-16-le", b"\0x\0x": "utf-16-be"}.get(re.sub(rb"[^\0]", b"x", head))


def _guess(block: bytes) -> str:
    """Windows-1252 only where nothing is UTF-8 and other bytes stand alone, as accents do.

    Damaged UTF-8, a cut-off last character, Cyrillic and East Asian code pages all fail as UTF-8
    and so get an error, where Windows-1252 would garble them unseen.
    """
    has_utf8 = not block.decode(errors="ignore").isascii()
    is_cut = re.fullmatch(rb"[\0-\x7f]*[\xc2-\xf4][\x80-\xbf]+", block)
    return "utf-8" if has_utf8 or is_cut or re.search(rb"[\x80-\xff]{4}", block) else "cp1252"


def _decode(file: DataFile, lines: list[bytes], encoding: str, before: int) -> list[str]:
    try:
        return [line.decode(encoding) for line in lines]
    except UnicodeDecodeError as error:
        raise file.error(
            f"the bytes {error.object[error.start : error.end]!r} are not {encoding}. Mend the "
            "line, or set load.encoding to the file's encoding, such as cp1252 or shift_jis.",
            before + lines.index(error.object) + 1,
        ) from error
