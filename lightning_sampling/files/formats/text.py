"""Text files: finding their encoding, and reading them as lines, paragraphs or documents."""

import codecs
import io
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

import charset_normalizer
import numpy as np
import pyarrow as pa

from lightning_sampling.config.load import EncodedOptions, TextOptions
from lightning_sampling.errors import SamplingError, brief, warn
from lightning_sampling.files.data_file import DataFile
from lightning_sampling.files.formats.chunks import CHUNK_BYTES, Bookmark, Chunk
from lightning_sampling.files.formats.row_text import RowText
from lightning_sampling.files.formats.scanning import count_of, ending_lines, places_of

_WIDE_STARTS = {
    rb"\xff\xfe\0\0|\0\0\xfe\xff": "utf-32",
    rb"\xff\xfe|\xfe\xff": "utf-16",
    rb"[^\0]\0[^\0]\0": "utf-16-le",
    rb"\0[^\0]\0[^\0]": "utf-16-be",
}
_NOT_ACCENTS = re.compile(rb"[\x80-\xff]{4}|\A[\0-\x7f]*[\xc2-\xf4][\x80-\xbf]+\Z")
"""A word in another script, or a last character of UTF-8 that is cut off."""
_FEW_WORDS = 64
_ESCAPED = re.compile("[\udc80-\udcff]+")


@dataclass(frozen=True)
class Block:
    content: str | bytes
    """Bytes are sound UTF-8, which a reader that wants no string need never decode."""
    before: int
    """How many lines ended earlier."""
    offset: int | None
    """Where a reader can go on from its start."""
    is_cut: bool
    """Its last line may go on in the next block."""
    line_ends: int

    @cached_property
    def text(self) -> str:
        return self.content if isinstance(self.content, str) else self.content.decode()

    def lines(self) -> list[str]:
        lines = self.text.splitlines(keepends=True)
        if len(lines) == self.line_ends + (not self.text.endswith(("\r", "\n"))):
            return lines
        # That is the quicker way, but it also parts lines at form feeds and Unicode's separators.
        return io.StringIO(self.text, newline="").readlines()


class Lines(NamedTuple):
    lines: list[str]
    """With their line ends."""
    before: int
    offset: int | None


def read_blocks(file: DataFile, start: Bookmark, *, by_row: bool = False) -> Iterator[Block]:
    """With `by_row`, bytes that cannot be decoded may come as escapes, for `check_decoded`."""
    errors = "surrogateescape" if by_row and file.max_bad_rows else "strict"
    encoding, before, offset = file.options(EncodedOptions).encoding, start.line, start.offset
    with file.open(offset) as stream:
        wide = _wide_encoding(b"" if offset else stream.peek(4), encoding)
        blocks = _cut_up(io.TextIOWrapper(stream, wide, newline="") if wide else stream)
        decoder, was_cut = None, False
        for block, is_cut in blocks:
            size, line_ends = len(block), count_lines(block)
            if not wide:
                if not offset and block.startswith(codecs.BOM_UTF8):
                    block, encoding = block.removeprefix(codecs.BOM_UTF8), "utf-8"
                # ASCII reads the same in every candidate, so the choice can wait for other bytes.
                if encoding is None and not block.isascii():
                    # The cut may lie just after the first byte of a character.
                    following = stream.peek(1)[:1] if is_cut else b""
                    encoding = _guess_encoding(file, block + following)
                if encoding and not decoder:
                    decoder = codecs.getincrementaldecoder(encoding)(errors)
                try:
                    if is_cut or was_cut or not _is_utf8(block, encoding):
                        block = decoder.decode(block, not is_cut) if decoder else block.decode()
                except UnicodeDecodeError as error:
                    line = before + count_lines(error.object[: error.start]) + 1
                    bad = error.object[error.start : error.end]
                    raise _undecodable(file, bad, encoding, line) from error
            yield Block(block, before, None if wide or was_cut else offset, is_cut, line_ends)
            before, offset, was_cut = before + line_ends, offset + size, is_cut


def read_lines(file: DataFile, start: Bookmark, *, by_row: bool = False) -> Iterator[Lines]:
    blocks = uncut(file, read_blocks(file, start, by_row=by_row))
    return (Lines(block.lines(), block.before, block.offset) for block in blocks)


def as_utf8(content: str | bytes) -> bytes:
    """Empty if it has escapes."""
    try:
        return content.encode() if isinstance(content, str) else content
    except UnicodeEncodeError:
        return b""


def has_escapes(file: DataFile, texts: Iterable[str]) -> bool:
    return bool(file.max_bad_rows) and any(not t.isascii() and _ESCAPED.search(t) for t in texts)


def check_decoded(file: DataFile, text: str, line: int) -> None:
    """Of text that was read `by_row`, and starts on this line."""
    if file.max_bad_rows and not text.isascii() and (found := _ESCAPED.search(text)):
        bad = found[0].encode(errors="surrogateescape")
        encoding = file.options(EncodedOptions).encoding or "of the file's encoding"
        raise _undecodable(file, bad, encoding, line + count_lines(text[: found.start()]))


def uncut(file: DataFile, blocks: Iterable[Block]) -> Iterator[Block]:
    """A long line comes with the lines before it, just as if it had not been cut."""
    row = RowText(file, "line", "break the line up")
    held = None
    for block in blocks:
        if not (held or row or block.is_cut or len(block.content) > row.sure_length):
            yield block
            continue
        lines = block.lines()
        rest = lines.pop() if block.is_cut and lines and lines[-1][-1] not in "\r\n" else ""
        if row and not (lines or block.is_cut):
            lines = [""]
        # The first may have begun earlier. Under a usual limit no other can be too long.
        for index in range(len(lines) if len(block.text) > row.sure_length else bool(lines)):
            lines[index] = row.finish(lines[index], block.before + index + 1)
        row.add(rest, block.before + len(lines) + 1)
        goes_on = block.is_cut and not (held and lines)
        held = held or Lines([], block.before, block.offset)
        held.lines.extend(lines)
        if not goes_on:
            text = "".join(held.lines)
            yield Block(text, held.before, held.offset, False, count_lines(text))
            held = None


def count_lines(text: str | bytes) -> int:
    """Those that end in it."""
    plain = text if isinstance(text, bytes) else text.encode("ascii", "replace")
    if b"\r" not in plain:
        return count_of(b"\n", plain)
    return len(ending_lines(plain, places_of(b"\r\n", plain)))


def read_text(file: DataFile, start: Bookmark) -> Iterator[Chunk]:
    unit, row = file.options(TextOptions).sample_by, start.row
    if unit == "document":
        document = RowText(file, unit, "set load.sample_by to paragraph or line")
        for block in read_blocks(file, start):
            document.add(block.text, 1)
        yield Chunk([{"text": document.finish("", 1)}])
    elif unit == "paragraph":
        for texts in _paragraphs(file, read_lines(file, start)):
            yield Chunk([{"text": text.rstrip("\r\n")} for text in texts])
    else:
        for lines, before, offset in read_lines(file, start, by_row=True):
            rows: list[Any] = [{"text": line.rstrip("\r\n")} for line in lines]
            for index, line in enumerate(lines if has_escapes(file, lines) else ()):
                try:
                    check_decoded(file, line, before + index + 1)
                except SamplingError as error:
                    rows[index] = file.bad_row(error)
            yield Chunk(rows, None if offset is None else Bookmark(row, offset, before))
            row += len(lines)


def _paragraphs(file: DataFile, blocks: Iterable[Lines]) -> Iterator[list[str]]:
    paragraph = RowText(file, "paragraph", "set load.sample_by to line")
    for lines, before, _ in blocks:
        texts, done = [], 0
        for is_gap, group in groupby(lines, key=str.isspace):
            run, line = list(group), before + done + 1
            done += len(run)
            if not is_gap and done == len(lines):
                paragraph.add("".join(run), line)
            elif not is_gap or paragraph:
                texts.append(paragraph.finish("" if is_gap else "".join(run), line))
        yield texts
    if paragraph:
        yield [paragraph.finish("", 0)]


def _cut_up(stream: Any) -> Iterator[tuple[Any, bool]]:
    """Bytes or text, in blocks that end with a line unless that takes as much again.

    Bookmarks, and the keys that a stream fills in, depend on where the uncut blocks end.
    """
    is_cut, head = False, stream.read(CHUNK_BYTES)
    while head or is_cut:
        tail = stream.readline(CHUNK_BYTES)
        is_cut = len(tail) == CHUNK_BYTES and tail[-1:] not in (b"\n", "\n")
        # A last CR waits for the next block, so that no CRLF is parted.
        end = len(tail) - (is_cut and tail[-1:] in (b"\r", "\r"))
        yield head + tail[:end], is_cut
        head = tail[end:] if is_cut else stream.read(CHUNK_BYTES)


def _wide_encoding(start: bytes, given: str | None) -> str | None:
    if given is not None:
        return given if codecs.lookup(given).name.startswith(("utf-16", "utf-32")) else None
    return next((name for mark, name in _WIDE_STARTS.items() if re.match(mark, start)), None)


def _is_utf8(block: bytes, encoding: str | None) -> bool:
    """With no encoding yet, the block is ASCII."""
    if encoding is None or codecs.lookup(encoding).name != "utf-8":
        return encoding is None
    edges = pa.py_buffer(np.array([0, len(block)], np.int32))
    try:
        pa.StringArray.from_buffers(1, edges, pa.py_buffer(block)).validate(full=True)
    except pa.ArrowInvalid:
        return False
    return True


def _guess_encoding(file: DataFile, block: bytes) -> str:
    if (encoding := _encoding_of(block)) != "utf-8":
        warn(
            f"{file.where}: {file.name}: is not UTF-8, and is read as Windows-1252. "
            "Set load.encoding to cp1252 to confirm that, or to the true encoding."
        )
    return encoding


def _encoding_of(block: bytes) -> str:
    """UTF-8 where in doubt, since that fails on the first bad line and Windows-1252 garbles it."""
    # The library reads samples of a block and needs a few words, so alone it would take damaged
    # UTF-8, or one Cyrillic word, for Windows-1252.
    if not block.decode(errors="ignore").isascii() or _NOT_ACCENTS.search(block):
        return "utf-8"
    fits = charset_normalizer.from_bytes(block, cp_isolation=["cp1252"], threshold=1.0)
    return "cp1252" if fits or len(block) < _FEW_WORDS else "utf-8"


def _undecodable(file: DataFile, bad: bytes, encoding: str | None, line: int) -> Exception:
    return file.error(
        f"the bytes {brief(bad)} are not {encoding}. Mend the "
        "line, or set load.encoding to the file's encoding, such as cp1252 or shift_jis.",
        line,
    )
