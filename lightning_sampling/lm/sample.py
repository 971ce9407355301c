"""Tokens, the documents that they form, and the spans that are trained on."""

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any

import torch

from lightning_sampling.errors import SamplingError, brief

Span = tuple[int, int]

_SPANS = ("loss_spans", "chosen_spans", "rejected_spans", "padding_spans", "unscored_spans")


@dataclass(eq=False, init=False)
class LanguageModelSample:
    """One row of tokens. Spans are half-open, `[begin, end)`.

    >>> first = LanguageModelSample([5, 6, 7], loss_spans=[(1, 3)])
    >>> row = LanguageModelSample.join([first, LanguageModelSample([8, 9])]).crop(2, 5).pad(4, 0)
    >>> row.tokens.tolist(), row.lengths, row.loss_spans, row.padding_spans
    ([7, 8, 9, 0], (1, 2, 1), ((0, 1), (1, 3)), ((3, 4),))

    Args:
        tokens: The token ids.
        lengths: Of the documents, which do not attend to each other. Default: one document.
        loss_spans: What is trained on. Default: everything.
        chosen_spans: Each preference pair's better answer.
        rejected_spans: Each pair's worse answer, in the document after the better one.
        padding_spans: What is padding. It counts as a document in `lengths`.
        unscored_spans: Inside an answer of several turns, what is not the assistant's.
    """

    tokens: torch.Tensor
    lengths: tuple[int, ...]
    loss_spans: tuple[Span, ...]
    chosen_spans: tuple[Span, ...]
    rejected_spans: tuple[Span, ...]
    padding_spans: tuple[Span, ...]
    unscored_spans: tuple[Span, ...]

    def __init__(
        self,
        tokens: Any,
        lengths: Iterable[int] | None = None,
        loss_spans: Iterable[Sequence[int]] | None = None,
        chosen_spans: Iterable[Sequence[int]] = (),
        rejected_spans: Iterable[Sequence[int]] = (),
        padding_spans: Iterable[Sequence[int]] = (),
        unscored_spans: Iterable[Sequence[int]] = (),
    ) -> None:
        self.tokens = torch.as_tensor(tokens, dtype=torch.int64)
        if self.tokens.ndim != 1:
            raise SamplingError(f"tokens: has the shape {tuple(self.tokens.shape)}. Give one row.")
        size = self.tokens.shape[0]
        self.lengths = tuple(map(int, filter(None, (size,) if lengths is None else lengths)))
        if sum(self.lengths) != size or min(self.lengths, default=0) < 0:
            raise SamplingError(f"lengths: {brief(self.lengths)} must add up to the {size} tokens.")
        trained = [(0, size)] if loss_spans is None else loss_spans
        self.loss_spans = checked_spans("loss_spans", trained, size)
        self.chosen_spans = checked_spans("chosen_spans", chosen_spans, size)
        self.rejected_spans = checked_spans("rejected_spans", rejected_spans, size)
        self.padding_spans = checked_spans("padding_spans", padding_spans, size)
        self.unscored_spans = checked_spans("unscored_spans", unscored_spans, size)
        if len(self.chosen_spans) != len(self.rejected_spans):
            raise SamplingError(
                f"chosen_spans {brief(self.chosen_spans)} and rejected_spans "
                f"{brief(self.rejected_spans)} do not pair up. Keep both answers of a pair."
            )

    def __len__(self) -> int:
        return self.tokens.shape[0]

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, LanguageModelSample)
            and torch.equal(self.tokens, other.tokens)
            and all(getattr(self, name) == getattr(other, name) for name in ("lengths", *_SPANS))
        )

    def crop(self, begin: int, end: int) -> "LanguageModelSample":
        """The tokens in `[begin, end)`, with documents and spans counted from `begin`."""
        if not 0 <= begin <= end <= len(self):
            raise SamplingError(f"Cannot crop [{begin}, {end}) from {len(self)} tokens.")

        def inside(spans: Iterable[Span]) -> list[Span]:
            clipped = ((max(a, begin) - begin, min(b, end) - begin) for a, b in spans)
            return [(a, b) for a, b in clipped if a < b]

        documents = inside(pairwise(accumulate(self.lengths, initial=0)))
        spans = (inside(getattr(self, name)) for name in _SPANS)
        return LanguageModelSample(self.tokens[begin:end], [b - a for a, b in documents], *spans)

    @staticmethod
    def join(samples: Sequence["LanguageModelSample"]) -> "LanguageModelSample":
        """The samples one after the other, each keeping its documents and spans."""
        if len(samples) <= 1:
            return samples[0] if samples else LanguageModelSample([])
        placed = list(zip(samples, accumulate(map(len, samples), initial=0), strict=False))
        return LanguageModelSample(
            torch.cat([sample.tokens for sample in samples]),
            [length for sample in samples for length in sample.lengths],
            *(
                [(a + at, b + at) for sample, at in placed for a, b in getattr(sample, name)]
                for name in _SPANS
            ),
        )

    def pad(self, length: int, pad_id: int, side: str = "right") -> "LanguageModelSample":
        """Fill up to `length` with tokens that are marked as padding and never trained on."""
        check_padding(len(self), length, side)
        if not (missing := length - len(self)):
            return self
        tokens = self.tokens.new_full((missing,), pad_id)
        padding = LanguageModelSample(tokens, loss_spans=(), padding_spans=[(0, missing)])
        return self.join([self, padding] if side == "right" else [padding, self])

    def to(self, *args: Any, **kwargs: Any) -> "LanguageModelSample":
        return replace(self, tokens=self.tokens.to(*args, **kwargs))

    def pin_memory(self) -> "LanguageModelSample":
        return replace(self, tokens=self.tokens.pin_memory())


def check_padding(size: int, length: int, side: str) -> None:
    if size > length or side not in ("left", "right"):
        raise SamplingError(
            f"Cannot pad {size} tokens to {length} on the side {side!r}. Crop them first, and pad "
            "on the left or right."
        )


def checked_spans(name: str, spans: Iterable[Sequence[int]], size: int) -> tuple[Span, ...]:
    """As pairs of Python integers, without the empty ones."""
    result = []
    for span in spans:
        try:
            begin, end = map(operator.index, span)
        except (TypeError, ValueError):
            raise SamplingError(f"{name}: {brief(span)} is no span. Give [begin, end].") from None
        if not 0 <= begin <= end <= size:
            raise SamplingError(
                f"{name}: [{begin}, {end}) is out of range for {size} tokens. Spans are half-open "
                "and count tokens from 0."
            )
        if begin < end:
            result.append((begin, end))
    return tuple(result)
