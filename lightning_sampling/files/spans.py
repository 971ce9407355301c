"""Read exact ranges of a file, with one request for small ranges that lie side by side."""

import io
import math
from bisect import bisect_right
from collections.abc import Iterable
from typing import Any

from lightning_sampling.files.raw import RawFile

Span = tuple[int, int]
"""A first byte, and the byte after the last."""

_WIDEST_GAP = 1024
"""Some Parquet writers put a little metadata after each column."""


class SpanFile(RawFile):
    """Wraps an unbuffered stream so that reads are never short, and can be announced ahead."""

    def __init__(self, stream: Any) -> None:
        super().__init__(stream.seek(0, io.SEEK_END))
        self._stream = stream
        self._expected: list[Span] = []
        self._fetched: dict[Span, bytes] = {}
        self._tail = b""
        """The bytes of the read that reached the end. In a small file those hold the rows too."""

    def expect(self, spans: Iterable[Span], block_bytes: int) -> None:
        """Announce the next reads. Neighbours of up to `block_bytes` are then fetched together."""
        self._expected, self._fetched = [], {}
        for start, end in sorted(spans):
            if self._expected:
                first, last = self._expected[-1]
                if start - last <= _WIDEST_GAP and end - first <= block_bytes:
                    self._expected[-1] = first, max(end, last)
                    continue
            self._expected.append((start, end))

    def fetch_expected(self) -> None:
        """Fetch all announced spans now, and not when each is first read."""
        self._fetched = {span: self._fetch(*span) for span in self._expected}

    def read(self, size: int = -1) -> bytes:
        start = self._position
        end = self.size if size < 0 else min(start + size, self.size)
        index = bisect_right(self._expected, (start, math.inf)) - 1
        if index >= 0 and end <= (span := self._expected[index])[1]:
            if span not in self._fetched:
                self._fetched[span] = self._fetch(*span)
            data = self._fetched[span][start - span[0] : end - span[0]]
        else:
            data = self._fetch(start, end)
        self._position += len(data)
        return data

    def read_range(self, start: int, end: int) -> bytes:
        self.seek(start)
        return self.read(end - start)

    def _fetch(self, start: int, end: int) -> bytes:
        tail_start = self.size - len(self._tail)
        pieces, missing = [], min(end, tail_start) - start
        self._stream.seek(start)
        while missing > 0 and (piece := self._stream.read(missing)):
            pieces.append(piece)
            missing -= len(piece)
        if self._tail and end > tail_start:
            pieces.append(self._tail[max(start - tail_start, 0) : end - tail_start])
        data = b"".join(pieces)
        if end == self.size and not self._tail:
            self._tail = data
        return data
