"""A sample as the pieces that it is joined from, and a batch laid out from such samples.

>>> sample = joined([np.array([5, 6], np.uint16), LanguageModelSample([7, 8], loss_spans=[(1, 2)])])
>>> sample.tokens.tolist(), sample.lengths, sample.loss_spans
([5, 6, 7, 8], (2, 2), ((0, 2), (3, 4)))

Making a `LanguageModelSample` costs more than copying its tokens. So unless a user's function is to
see one, tokens go from their file to the batch in one copy.
"""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from lightning_sampling.lm.sample import LanguageModelSample, Span, check_padding
from lightning_sampling.plan.integers import Ints, ints

IGNORED = -100

Piece = NDArray[Any] | LanguageModelSample
"""An array is one document, never empty, that is trained on whole. It may be a view of a file."""
Pieces = list[Piece]


def as_sample(piece: Piece) -> LanguageModelSample:
    if isinstance(piece, LanguageModelSample):
        return piece
    return LanguageModelSample(torch.from_numpy(piece.astype(np.int64)))


def joined(pieces: Pieces) -> LanguageModelSample:
    return LanguageModelSample.join(list(map(as_sample, pieces)))


class Flat:
    """Samples that are padded to one width, end to end. Padding counts as a document."""

    def __init__(self, samples: Sequence[Pieces], width: int, pad_id: int, pad_side: str) -> None:
        self._arrays: list[NDArray[Any]] = []
        self._marked: list[tuple[int, LanguageModelSample]] = []
        self._padding: list[Span] = []
        self.lengths: list[int] = []
        for row, pieces in enumerate(samples):
            at, size = row * width, sum(map(len, pieces))
            check_padding(size, width, pad_side)
            if size < width and pad_side == "left":
                at = self._pad(at, width - size, pad_id)
            for piece in pieces:
                if isinstance(piece, LanguageModelSample):
                    self._arrays.append(piece.tokens.cpu().numpy())
                    self._marked.append((at, piece))
                    self.lengths += piece.lengths
                else:
                    self._arrays.append(piece)
                    self.lengths.append(len(piece))
                at += len(piece)
            if size < width and pad_side == "right":
                self._pad(at, width - size, pad_id)
        self.edges = list(accumulate(self.lengths, initial=0))
        self.tokens: Ints = np.concatenate(self._arrays, dtype=np.int64, casting="unsafe")

    def spans(self, name: str) -> list[Span]:
        return [(a + at, b + at) for at, piece in self._marked for a, b in getattr(piece, name)]

    def labels(self) -> Ints:
        labels = self.tokens.copy()
        for begin, end in self._padding:
            labels[begin:end] = IGNORED
        for at, piece in self._marked:
            labels[at : at + len(piece)] = IGNORED
            for begin, end in piece.loss_spans:
                labels[at + begin : at + end] = self.tokens[at + begin : at + end]
        labels.put(self.edges[:-1], IGNORED)
        return labels

    def positions(self) -> Ints:
        counting = np.arange(max(self.lengths))
        return np.concatenate([counting[:length] for length in self.lengths])

    def entries(self) -> Ints:
        """For each token, its entry in the origin, or -1 on padding."""
        entries = np.arange(len(self.lengths))
        if self._padding or self._marked:
            padding = self._documents_of(self._padding + self.spans("padding_spans"))
            has_entry = np.ones_like(entries)
            # A pair's two documents came from one row, and so share an entry.
            has_entry[padding + self._documents_of(self.spans("rejected_spans"))] = 0
            entries = has_entry.cumsum() - 1
            entries[padding] = -1
        return ints(entries.repeat(self.lengths))

    def _documents_of(self, spans: list[Span]) -> list[int]:
        return [bisect_right(self.edges, begin) - 1 for begin, _ in spans]

    def _pad(self, at: int, length: int, pad_id: int) -> int:
        self._arrays.append(np.full(length, pad_id))
        self._padding.append((at, at + length))
        self.lengths.append(length)
        return at + length


def count_documents(pieces: Pieces) -> int:
    """Without padding."""
    return sum(
        len(piece.lengths) - len(piece.padding_spans)
        if isinstance(piece, LanguageModelSample)
        else 1
        for piece in pieces
    )
