"""Read a text file as blocks, lines, paragraphs or one document.

The JSON and CSV readers build on this module. Whatever a file's encoding, they get UTF-8 bytes,
which split only at real line ends and whose length is what `load.max_row_bytes` limits.

A byte that is invalid in the file's encoding travels on as an escape. `decode_text` reports it
once its row is known, so that `max_bad_rows` can skip that one row.
"""

import codecs
import io
import json
import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any, NamedTuple

from lightning_sampling.config.load import EncodedOptions, FileOptions, TextOptions
from lightning_sampling.errors import SamplingError, short_repr
from lightning_sampling.files.data_file import DataFile
from lightning_sampling.files.formats.chunks import CHUNK_BYTES, Bookmark, Chunk

_LINE_ENDS = b"\n", b"\r"


class Block(NamedTuple):
    """About a megabyte of a file, as UTF-8. It may end inside a line, but not inside a CRLF."""

    data: bytes
    lines_before: int
    offset: int | None
    """The byte of the file at which the block starts, if a reader can resume there."""
    is_last: bool


class Lines(NamedTuple):
    """The whole lines that end in one block, with their line ends."""

    lines: list[bytes]
    lines_before: int
    offset: int | None


class RowBuffer:
    """Collects the bytes of one row, and refuses it as soon as it passes `load.max_row_bytes`.

    The error calls the row a `unit`, and offers `fix` besides raising the limit.
    """

    def __init__(self, file: DataFile, unit: str, fix: str) -> None:
        self._file, self._unit, self._fix = file, unit, fix
        self.limit = file.options(FileOptions).max_row_bytes
        self._data = bytearray()
        self._first_line = 0

    def __len__(self) -> int:
        return len(self._data)

    def add(self, data: bytes, line: int) -> None:
        """Append bytes that start on the given line."""
        if not self._data:
            self._first_line = line
        self._data += data
        self.check(self._data, self._first_line)

    def finish(self) -> bytes:
        """Return the row, and empty the buffer."""
        row, self._data = bytes(self._data), bytearray()
        return row

    def check(self, row: bytes | bytearray, line: int) -> None:
        """Raise if a row is over the limit. Its last line end does not count."""
        line_end = 2 if row.endswith(b"\r\n") else int(row.endswith(_LINE_ENDS))
        if len(row) - line_end > self.limit:
            raise self._file.error(
                f"the {self._unit} that starts here has more than the {self.limit:,} bytes of "
                f"load.max_row_bytes. Raise that, or {self._fix}.",
                line,
            )


def read_text(file: DataFile, start: Bookmark) -> Iterator[Chunk]:
    """Yield `{"text": ...}` for each line, paragraph or document, as `load.sample_by` says."""
    unit = file.options(TextOptions).sample_by
    if unit == "document":
        return _read_document(file)
    if unit == "paragraph":
        return _read_paragraphs(file)
    return _read_line_rows(file, start)


def read_lines(file: DataFile, start: Bookmark) -> Iterator[Lines]:
    """Yield a file's lines from a bookmark on, a block at a time."""
    return split_lines(file, read_blocks(file, start))


def read_blocks(file: DataFile, start: Bookmark) -> Iterator[Block]:
    """Yield a file's text from a bookmark on."""
    encoding = file.options(EncodedOptions).encoding
    lines_before, offset = start.line, start.offset
    with file.open(offset) as stream:
        raw, is_last = _read_raw_block(stream, starts_line=True)
        # UTF-16 and UTF-32 have no bookmarks, since a line feed's byte may be half a character.
        encoding = encoding or ("utf-8" if offset else json.detect_encoding(raw))
        has_bookmarks = not codecs.lookup(encoding).name.startswith(("utf-16", "utf-32"))
        decoder = io.IncrementalNewlineDecoder(
            codecs.getincrementaldecoder(encoding)("surrogateescape"), translate=False
        )
        starts_line = True
        while True:
            try:
                text = decoder.decode(raw, is_last)
            except UnicodeDecodeError as error:
                valid = error.object[: error.start].decode(error.encoding, "replace").encode()
                line = lines_before + count_lines(valid) + 1
                bad = error.object[error.start : error.end]
                raise _undecodable(file, bad, encoding, line) from error
            if not offset:
                text = text.removeprefix("\ufeff")
            data = text.encode(errors="surrogatepass")
            resume_at = offset if has_bookmarks and starts_line else None
            yield Block(data, lines_before, resume_at, is_last)
            if is_last:
                return
            lines_before += count_lines(data)
            offset += len(raw)
            starts_line = raw.endswith(b"\n")
            raw, is_last = _read_raw_block(stream, starts_line)


def split_lines(file: DataFile, blocks: Iterable[Block]) -> Iterator[Lines]:
    """Cut blocks into lines, joining any line that spans several and checking each one's size."""
    unfinished = RowBuffer(file, "line", "break the line up")
    for data, lines_before, offset, is_last in blocks:
        if not data and not (is_last and unfinished):
            continue
        lines = data.splitlines(keepends=True) or [b""]
        rest = b"" if is_last or data.endswith(_LINE_ENDS) else lines.pop()
        if unfinished and lines:
            unfinished.add(lines[0], lines_before + 1)
            lines[0] = unfinished.finish()
        if len(data) > unfinished.limit:
            for number, line in enumerate(lines, lines_before + 1):
                unfinished.check(line, number)
        unfinished.add(rest, lines_before + len(lines) + 1)
        yield Lines(lines, lines_before, offset)


def count_lines(data: bytes | bytearray) -> int:
    """Return the number of line ends in UTF-8 text. Each LF, CR and CRLF is one."""
    if b"\r" not in data:
        return data.count(b"\n")
    return data.count(b"\n") + data.count(b"\r") - data.count(b"\r\n")


def decode_text(file: DataFile, data: bytes, line: int) -> str:
    """Return bytes from `read_blocks` as a string, or raise if the file had invalid ones there."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        raise _escaped_bytes_error(file, decode_with_escapes(data), line) from None


def decode_with_escapes(data: bytes) -> str:
    """Return bytes from `read_blocks` as a string, which must later pass `check_no_escapes`."""
    return data.decode("utf-8", "surrogatepass")


def check_no_escapes(file: DataFile, text: str, line: int) -> None:
    """Raise if text that starts on the given line stands for any invalid bytes."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise _escaped_bytes_error(file, text, line) from None


def _escaped_bytes_error(file: DataFile, text: str, line: int) -> SamplingError:
    valid, escapes = re.split("([\ud800-\udfff]+)", text, maxsplit=1)[:2]
    bad = bytes(ord(escape) & 0xFF for escape in escapes)
    encoding = file.options(EncodedOptions).encoding or "UTF-8"
    return _undecodable(file, bad, encoding, line + count_lines(valid.encode()))


def _undecodable(file: DataFile, bad: bytes, encoding: str, line: int) -> SamplingError:
    return file.error(
        f"the bytes {short_repr(bad)} are not {encoding}. Mend the line, or set load.encoding to "
        "the file's encoding. For a file from Windows or Excel, that is most likely cp1252.",
        line,
    )


def _read_raw_block(stream: Any, starts_line: bool) -> tuple[bytes, bool]:
    """Return the next bytes, and whether the file ends with them.

    A block ends at the first line feed after `CHUNK_BYTES`, which is where bookmarks lie. If that
    is as far away again, the block is cut short, and the next one holds the rest of the line.
    """
    head = stream.read(CHUNK_BYTES) if starts_line else b""
    tail = stream.readline(CHUNK_BYTES)
    return head + tail, len(tail) < CHUNK_BYTES and not tail.endswith(b"\n")


def _read_line_rows(file: DataFile, start: Bookmark) -> Iterator[Chunk]:
    row = start.row
    for lines, lines_before, offset in read_lines(file, start):
        rows: list[Any] = []
        for number, line in enumerate(lines, lines_before + 1):
            try:
                rows.append({"text": decode_text(file, line.rstrip(b"\r\n"), number)})
            except SamplingError as error:
                rows.append(file.bad_row(error))
        yield Chunk(rows, None if offset is None else Bookmark(row, offset, lines_before))
        row += len(rows)


def _read_paragraphs(file: DataFile) -> Iterator[Chunk]:
    """Yield a row for each run of lines between blank ones."""
    paragraph = RowBuffer(file, "paragraph", "set load.sample_by to line")

    def finish_row() -> dict[str, str]:
        return {"text": paragraph.finish().rstrip(b"\r\n").decode()}

    for lines, lines_before, _ in read_lines(file, Bookmark()):
        rows, number = [], lines_before + 1
        for is_gap, group in groupby(lines, lambda line: decode_with_escapes(line).isspace()):
            run = list(group)
            if not is_gap:
                data = b"".join(run)
                decode_text(file, data, number)
                paragraph.add(data, number)
            elif paragraph:
                rows.append(finish_row())
            number += len(run)
        yield Chunk(rows)
    if paragraph:
        yield Chunk([finish_row()])


def _read_document(file: DataFile) -> Iterator[Chunk]:
    document = RowBuffer(file, "document", "set load.sample_by to paragraph or line")
    for block in read_blocks(file, Bookmark()):
        document.add(block.data, 1)
    yield Chunk([{"text": decode_text(file, document.finish(), 1)}])
