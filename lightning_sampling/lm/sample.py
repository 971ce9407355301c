"""A sample of tokens, and the pieces that it is joined from.

>>> masked = LanguageModelSample([7, 8], loss_spans=[(1, 2)])
>>> sample = join_pieces([np.array([5, 6], np.uint16), masked])
>>> sample.tokens.tolist(), sample.lengths, sample.loss_spans
([5, 6, 7, 8], (2, 2), ((0, 2), (3, 4)))

Making a `LanguageModelSample` costs more than copying its tokens. So a piece with no mask stays a
plain array unless a user's function is to see it, and goes from its file to the batch in one copy.
"""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, compress, pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from lightning_sampling.errors import SamplingError, short_repr

Span = tuple[int, int]

IGNORE_INDEX = -100
"""The label of a token that is not trained on, which PyTorch's cross-entropy skips."""

_SPAN_FIELDS = ("loss_spans", "chosen_spans", "rejected_spans", "padding_spans", "unscored_spans")


@dataclass(eq=False, init=False)
class LanguageModelSample:
    """A sequence of tokens, with its documents and what is trained on.

    Spans are half-open, `[begin, end)`.

    Examples:
        >>> first = LanguageModelSample([5, 6, 7], loss_spans=[(1, 3)])
        >>> joined = LanguageModelSample.join([first, LanguageModelSample([8, 9])])
        >>> row = joined.crop(2, 5).pad(4, 0)
        >>> row.tokens.tolist(), row.lengths, row.loss_spans, row.padding_spans
        ([7, 8, 9, 0], (1, 2, 1), ((0, 1), (1, 3)), ((3, 4),))

    Args:
        tokens: The token ids.
        lengths: The documents' lengths. Documents do not attend to each other. Default: just one.
        loss_spans: The tokens that are trained on. Default: all.
        chosen_spans: Each preference pair's better answer.
        rejected_spans: Each pair's worse answer, in the document after the better one.
        padding_spans: The padding. Each span of it counts as a document in `lengths`.
        unscored_spans: The tokens inside an answer of several turns that are not the assistant's.
        columns: The columns of `lm.keep` by name, each with a value for every document. A pair has
            one value, and padding has none.
        token_columns: The values of `lm.keep_per_token` by name, each with one for every token.
    """

    tokens: torch.Tensor
    lengths: tuple[int, ...]
    loss_spans: tuple[Span, ...]
    chosen_spans: tuple[Span, ...]
    rejected_spans: tuple[Span, ...]
    padding_spans: tuple[Span, ...]
    unscored_spans: tuple[Span, ...]
    columns: dict[str, list[Any]]
    token_columns: dict[str, torch.Tensor]

    def __init__(
        self,
        tokens: Any,
        lengths: Iterable[int] | None = None,
        loss_spans: Iterable[Sequence[int]] | None = None,
        chosen_spans: Iterable[Sequence[int]] = (),
        rejected_spans: Iterable[Sequence[int]] = (),
        padding_spans: Iterable[Sequence[int]] = (),
        unscored_spans: Iterable[Sequence[int]] = (),
        columns: Mapping[str, Iterable[Any]] | None = None,
        token_columns: Mapping[str, Any] | None = None,
    ) -> None:
        self.tokens = torch.as_tensor(tokens, dtype=torch.int64)
        if self.tokens.ndim != 1:
            raise SamplingError(f"tokens: has the shape {tuple(self.tokens.shape)}. Give one row.")
        size = self.tokens.shape[0]
        self.lengths = tuple(map(int, filter(None, (size,) if lengths is None else lengths)))
        if sum(self.lengths) != size or min(self.lengths, default=0) < 0:
            raise SamplingError(
                f"lengths: {short_repr(self.lengths)} must add up to the {size} tokens."
            )
        trained = [(0, size)] if loss_spans is None else loss_spans
        self.loss_spans = normalize_spans("loss_spans", trained, size)
        self.chosen_spans = normalize_spans("chosen_spans", chosen_spans, size)
        self.rejected_spans = normalize_spans("rejected_spans", rejected_spans, size)
        self.padding_spans = normalize_spans("padding_spans", padding_spans, size)
        self.unscored_spans = normalize_spans("unscored_spans", unscored_spans, size)
        if len(self.chosen_spans) != len(self.rejected_spans):
            raise SamplingError(
                f"chosen_spans {short_repr(self.chosen_spans)} and rejected_spans "
                f"{short_repr(self.rejected_spans)} do not pair up. Keep both answers of a pair."
            )
        self.columns = {name: list(values) for name, values in (columns or {}).items()}
        for name, values in self.columns.items():
            if len(values) != (count := count_entries([self])):
                raise SamplingError(
                    f"columns: {name} has {len(values)} values for {count} documents. Give one "
                    "each."
                )
        self.token_columns = {}
        for name, given in (token_columns or {}).items():
            self.token_columns[name] = tensor = torch.as_tensor(given)
            if tensor.shape != self.tokens.shape:
                raise SamplingError(
                    f"{name} has {tensor.numel():,} values for {size:,} tokens. Give one each, "
                    "also for any EOS that is added, or move it from lm.keep_per_token to lm.keep."
                )

    def __len__(self) -> int:
        return self.tokens.shape[0]

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, LanguageModelSample)
            and torch.equal(self.tokens, other.tokens)
            and all(
                getattr(self, name) == getattr(other, name) for name in ("lengths", *_SPAN_FIELDS)
            )
            and self.columns == other.columns
            and self.token_columns.keys() == other.token_columns.keys()
            and all(torch.equal(v, other.token_columns[k]) for k, v in self.token_columns.items())
        )

    def crop(self, begin: int, end: int) -> "LanguageModelSample":
        """Return a range of the tokens, with documents and spans counted from its start.

        Args:
            begin: The first token's position.
            end: The position after the last.

        Examples:
            >>> LanguageModelSample([5, 6, 7]).crop(1, 3).tokens
            tensor([6, 7])
        """
        if not 0 <= begin <= end <= len(self):
            raise SamplingError(f"Cannot crop [{begin}, {end}) from {len(self)} tokens.")

        def clip(spans: Iterable[Span]) -> list[Span]:
            clipped = ((max(a, begin) - begin, min(b, end) - begin) for a, b in spans)
            return [(a, b) for a, b in clipped if a < b]

        edges = list(pairwise(accumulate(self.lengths, initial=0)))
        stays = [bool(clip([span])) for span in self._entry_spans(edges)] if self.columns else []
        return LanguageModelSample(
            self.tokens[begin:end],
            [b - a for a, b in clip(edges)],
            **{name: clip(getattr(self, name)) for name in _SPAN_FIELDS},
            columns={name: compress(values, stays) for name, values in self.columns.items()},
            token_columns={name: each[begin:end] for name, each in self.token_columns.items()},
        )

    def _entry_spans(self, documents: list[Span]) -> list[Span]:
        """Return the spans of the documents, without any padding and with each pair as one."""
        spans: list[Span] = []
        for begin, end in documents:
            if any(begin <= start < end for start, _ in self.rejected_spans):
                spans[-1] = spans[-1][0], end
            elif (begin, end) not in self.padding_spans:
                spans.append((begin, end))
        return spans

    @staticmethod
    def join(samples: Sequence["LanguageModelSample"]) -> "LanguageModelSample":
        """Concatenate samples. Each keeps its documents and its spans.

        Args:
            samples: The samples, in order.

        Examples:
            >>> LanguageModelSample.join([LanguageModelSample([5, 6])] * 2).lengths
            (2, 2)
        """
        if len(samples) <= 1:
            return samples[0] if samples else LanguageModelSample([])
        starts = list(accumulate(map(len, samples[:-1]), initial=0))

        def shift(name: str) -> list[Span]:
            return [
                (begin + start, end + start)
                for sample, start in zip(samples, starts, strict=True)
                for begin, end in getattr(sample, name)
            ]

        return LanguageModelSample(
            torch.cat([sample.tokens for sample in samples]),
            [length for sample in samples for length in sample.lengths],
            **{name: shift(name) for name in _SPAN_FIELDS},
            columns=join_columns(samples),
            token_columns=_join_token_columns(samples),
        )

    def pad(self, length: int, pad_id: int, side: str = "right") -> "LanguageModelSample":
        """Fill the sample up with tokens that are marked as padding and never trained on.

        Args:
            length: The number of tokens that it is to have.
            pad_id: The token to fill it with.
            side: `right` or `left`.

        Examples:
            >>> LanguageModelSample([5, 6]).pad(3, 0, "left").tokens
            tensor([0, 5, 6])
        """
        check_padding(len(self), length, side)
        if not (missing := length - len(self)):
            return self
        tokens = self.tokens.new_full((missing,), pad_id)
        padding = LanguageModelSample(tokens, loss_spans=(), padding_spans=[(0, missing)])
        return self.join([self, padding] if side == "right" else [padding, self])

    def to(self, *args: Any, **kwargs: Any) -> "LanguageModelSample":
        """Return a copy whose tokens and `token_columns` have gone through `Tensor.to`.

        Args:
            *args: The arguments of `Tensor.to`, such as a device.
            **kwargs: Its named arguments.

        Examples:
            >>> LanguageModelSample([5, 6]).to("cpu").tokens.device
            device(type='cpu')
        """
        return self._map_tensors(lambda tensor: tensor.to(*args, **kwargs))

    def pin_memory(self) -> "LanguageModelSample":
        """Return a copy whose tokens and `token_columns` are in pinned memory.

        Examples:
            ```python
            on_gpu = sample.pin_memory().to("cuda", non_blocking=True)
            ```
        """
        return self._map_tensors(lambda tensor: tensor.pin_memory())

    def _map_tensors(
        self, function: Callable[[torch.Tensor], torch.Tensor]
    ) -> "LanguageModelSample":
        token_columns = {name: function(each) for name, each in self.token_columns.items()}
        return replace(self, tokens=function(self.tokens), token_columns=token_columns)


def join_columns(pieces: Sequence[Any]) -> dict[str, list[Any]]:
    """Concatenate the `columns` of some samples, among which plain arrays of tokens have none."""
    samples = [piece for piece in pieces if isinstance(piece, LanguageModelSample)]
    columns: dict[str, list[Any]] = {}
    for sample in samples:
        for name, values in sample.columns.items():
            columns.setdefault(name, []).extend(values)
    for name, values in columns.items():
        if len(values) != count_entries(pieces):
            raise lost_column_error(name)
    return columns


def _join_token_columns(samples: Sequence[LanguageModelSample]) -> dict[str, torch.Tensor]:
    """Concatenate the `token_columns` of some samples, with zeros for those that are padding."""
    examples = {name: each for sample in samples for name, each in sample.token_columns.items()}

    def values_of(sample: LanguageModelSample, name: str) -> torch.Tensor:
        if name in sample.token_columns:
            return sample.token_columns[name]
        if count_documents([sample]):
            raise lost_column_error(name)
        return examples[name].new_zeros(len(sample))

    return {name: torch.cat([values_of(each, name) for each in samples]) for name in examples}


def lost_column_error(name: str) -> SamplingError:
    return SamplingError(
        f"only some of the samples have the column {name!r}. A transform that makes a new sample "
        "must pass on its columns and token_columns, as dataclasses.replace does."
    )


Piece = NDArray[Any] | LanguageModelSample
"""Part of a sample. An array is one document that is never empty and is trained on in full."""
Pieces = list[Piece]


def join_pieces(pieces: Pieces) -> LanguageModelSample:
    """Join pieces into one sample. Arrays are copied, since they may be views of a file."""
    samples = [
        LanguageModelSample(piece.astype(np.int64)) if isinstance(piece, np.ndarray) else piece
        for piece in pieces
    ]
    return LanguageModelSample.join(samples)


def count_documents(pieces: Sequence[Piece]) -> int:
    """Return how many documents some pieces hold, without their padding."""
    return sum(
        1 if isinstance(piece, np.ndarray) else len(piece.lengths) - len(piece.padding_spans)
        for piece in pieces
    )


def count_entries(pieces: Sequence[Piece]) -> int:
    """Return how many entries some pieces have in an origin, where a pair has only one."""
    pairs = sum(len(each.chosen_spans) for each in pieces if isinstance(each, LanguageModelSample))
    return count_documents(pieces) - pairs


def make_padding(length: int, pad_id: int) -> LanguageModelSample:
    """Return a sample that is all padding."""
    return LanguageModelSample([]).pad(length, pad_id)


def make_pair(better: LanguageModelSample, worse: LanguageModelSample) -> LanguageModelSample:
    """Join two documents, each with its own copy of the prompt, into a preference pair.

    >>> better = LanguageModelSample([1, 2, 3, 4], loss_spans=[(1, 2), (3, 4)])
    >>> pair = make_pair(better, LanguageModelSample([1, 5], loss_spans=[(1, 2)]))
    >>> pair.chosen_spans, pair.rejected_spans, pair.unscored_spans
    (((1, 4),), ((5, 6),), ((2, 3),))

    Only the better answer gets labels, since a plain loss must not learn the other. If either
    document has no trained token, the result is no pair, and has nothing to train on.
    """
    both = LanguageModelSample.join([better, worse])
    count = len(better.loss_spans)
    chosen, rejected = both.loss_spans[:count], both.loss_spans[count:]
    if not (chosen and rejected):
        return LanguageModelSample(both.tokens, loss_spans=())
    gaps = [(a[1], b[0]) for spans in (chosen, rejected) for a, b in pairwise(spans)]
    return replace(
        both,
        loss_spans=chosen,
        chosen_spans=((chosen[0][0], chosen[-1][1]),),
        rejected_spans=((rejected[0][0], rejected[-1][1]),),
        unscored_spans=tuple(gaps),
        columns=better.columns,
    )


def train_both_answers(pair: LanguageModelSample) -> LanguageModelSample:
    """Undo `make_pair`: return its two documents, with both answers in `loss_spans`."""
    spans = *pair.chosen_spans, *pair.rejected_spans, *pair.unscored_spans
    edges = sorted(edge for span in spans for edge in span)
    return LanguageModelSample(pair.tokens, pair.lengths, zip(edges[::2], edges[1::2], strict=True))


def mask_to_spans(mask: NDArray[np.bool_]) -> list[Span]:
    """Return the runs of true values in a mask."""
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False)).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))


def check_padding(size: int, length: int, side: str) -> None:
    """Raise unless `size` tokens can be padded to `length` on that side."""
    if size > length or side not in ("left", "right"):
        raise SamplingError(
            f"Cannot pad {size} tokens to {length} on the side {side!r}. Crop them first, and pad "
            "on the left or right."
        )


def normalize_spans(name: str, spans: Iterable[Sequence[int]], size: int) -> tuple[Span, ...]:
    """Check spans against `size` tokens, and return those that are not empty as Python integers."""
    result = []
    for span in spans:
        try:
            begin, end = map(operator.index, span)
        except (TypeError, ValueError):
            raise SamplingError(
                f"{name}: {short_repr(span)} is no span. Give [begin, end]."
            ) from None
        if not 0 <= begin <= end <= size:
            raise SamplingError(
                f"{name}: [{begin}, {end}) is out of range for {size} tokens. Spans are half-open "
                "and count tokens from 0."
            )
        if begin < end:
            result.append((begin, end))
    return tuple(result)
