"""A document where it lies, from which only the tokens that a sample needs are copied.

>>> document = InPlace(np.arange(10, dtype=np.uint16), np.array([[1, 4], [8, 10]]))
>>> sample = document.keep((0, 2), (7, 10))
>>> sample.tokens.tolist(), sample.loss_spans
([0, 1, 7, 8, 9], ((1, 2), (3, 5)))
"""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from lightning_sampling.lm.pairs import both_trained, pair_of
from lightning_sampling.lm.pieces import Piece
from lightning_sampling.lm.sample import LanguageModelSample, Span

_FEW_SPANS = 32


class InPlace:
    """`spans` has a line for each span that is scored, or is None if all tokens are.

    A pair has a `middle`, where its second document begins.
    """

    def __init__(
        self, tokens: NDArray[Any], spans: NDArray[Any] | None = None, middle: int | None = None
    ) -> None:
        self._tokens, self._spans, self.middle = tokens, spans, middle

    def __len__(self) -> int:
        return len(self._tokens)

    def crop(self, begin: int, end: int) -> LanguageModelSample:
        """A pair is only ever taken whole."""
        if self._spans is None:
            return LanguageModelSample(torch.from_numpy(self._copy(begin, end)))
        if self.middle is None:
            return self.keep((begin, end))
        return pair_of(self.keep((begin, self.middle)), self.keep((self.middle, end)))

    def piece(self, begin: int, end: int) -> Piece:
        """The same, with no copy where that will do."""
        return self._ids(begin, end) if self._spans is None else self.crop(begin, end)

    def keep(self, head: Span, tail: Span | None = None) -> LanguageModelSample:
        """One range of tokens, or two with a gap between them, as one document."""
        (begin, gap), (resume, end) = head, tail or (head[1], head[1])
        ids = self._copy(begin, gap)
        if resume < end:
            ids = np.concatenate([ids, self._copy(resume, end)])
        if self._spans is None:
            return LanguageModelSample(torch.from_numpy(ids))

        def moved(edge: int) -> int:
            return min(max(edge, begin), gap) - begin + min(max(edge, resume), end) - resume

        spans = [(moved(a), moved(b)) for a, b in self.spans_near(begin, end)]
        return LanguageModelSample(torch.from_numpy(ids), None, spans)

    def spans_near(self, begin: int, end: int) -> list[Span]:
        """All that reach into a range, and perhaps a few more."""
        spans = self._spans
        assert spans is not None
        if len(spans) > _FEW_SPANS:
            latest_ends, earliest_begins = self._extents
            spans = spans[
                latest_ends.searchsorted(begin, "right") : earliest_begins.searchsorted(end)
            ]
        return spans.tolist()  # type: ignore[no-any-return]

    @cached_property
    def _extents(self) -> tuple[NDArray[Any], NDArray[Any]]:
        """Both ascend and so can be searched, even if a user's spans overlap or are unsorted."""
        assert self._spans is not None
        begins, ends = self._spans.T.astype(np.int64)
        return np.maximum.accumulate(ends), np.minimum.accumulate(begins[::-1])[::-1].copy()

    def _copy(self, begin: int, end: int) -> NDArray[np.int64]:
        return self._ids(begin, end).astype(np.int64)

    def _ids(self, begin: int, end: int) -> NDArray[Any]:
        return self._tokens[begin:end]


class InSample(InPlace):
    """A document that is a sample already. Most are taken whole, and need nothing else."""

    def __init__(self, sample: LanguageModelSample) -> None:
        self._sample = sample
        self.middle = sample.lengths[0] if sample.chosen_spans else None

    def __len__(self) -> int:
        return len(self._sample)

    def crop(self, begin: int, end: int) -> LanguageModelSample:
        return self._sample if end - begin == len(self) else super().crop(begin, end)

    piece = crop

    @cached_property
    def _tokens(self) -> NDArray[Any]:  # type: ignore[override]
        return self._sample.tokens.numpy()

    @cached_property
    def _spans(self) -> NDArray[Any]:  # type: ignore[override]
        return np.array((both_trained(self._sample) if self.middle else self._sample).loss_spans)
