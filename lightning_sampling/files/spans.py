"""Read a file's known spans exactly, with one request for small ones that lie side by side."""

import math
from bisect import bisect_right
from collections.abc import Iterable
from typing import Any

from lightning_sampling.files.raw import RawFile

Span = tuple[int, int]
"""A first byte, and the one after the last."""

_WIDEST_GAP = 1024
"""Some writers put a little metadata after each column."""


class SpanFile(RawFile):
    def __init__(self, stream: Any) -> None:
        super().__init__(stream.seek(0, 2))
        self._stream = stream
        self._spans: list[Span] = []
        self._held: dict[Span, bytes] = {}
        self._tail = b""
        """The read that fetched the footer. In a small file it holds the rows too."""

    def expect(self, spans: Iterable[Span], block: int) -> None:
        """These will be read next. Up to a block of them is fetched when one is first touched."""
        self._spans, self._held = [], {}
        for start, end in sorted(spans):
            first, last = self._spans[-1] if self._spans else (start, start)
            if self._spans and start - last <= _WIDEST_GAP and end - first <= block:
                self._spans[-1] = first, max(end, last)
            else:
                self._spans.append((start, end))

    def fetch_expected(self) -> None:
        self._held = {span: self._fetch(*span) for span in self._spans}

    def read(self, size: int = -1) -> bytes:
        start = self._position
        end = self._end() if size < 0 else min(start + size, self._end())
        index = bisect_right(self._spans, (start, math.inf)) - 1
        if index >= 0 and end <= (span := self._spans[index])[1]:
            if span not in self._held:
                self._held[span] = self._fetch(*span)
            data = self._held[span][start - span[0] : end - span[0]]
        else:
            data = self._fetch(start, end)
        self._position += len(data)
        return data

    def between(self, start: int, end: int) -> bytes:
        self.seek(start)
        return self.read(end - start)

    def _fetch(self, start: int, end: int) -> bytes:
        tail_start = self._end() - len(self._tail)
        pieces, missing = [], min(end, tail_start) - start
        self._stream.seek(start)
        while missing > 0 and (piece := self._stream.read(missing)):
            pieces.append(piece)
            missing -= len(piece)
        if self._tail and end > tail_start:
            pieces.append(self._tail[max(start - tail_start, 0) : end - tail_start])
        data = b"".join(pieces)
        if end == self._end() and not self._tail:
            self._tail = data
        return data
