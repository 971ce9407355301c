"""Make documents fit a row, and count every token that this costs."""

from collections import Counter
from collections.abc import Callable

import numpy as np

from lightning_sampling.config.lm import LanguageModelConfig
from lightning_sampling.errors import SamplingError
from lightning_sampling.lm.documents import Documents, Kind, kind_of, trained_tokens
from lightning_sampling.lm.in_place import InPlace
from lightning_sampling.lm.pairs import pair_of
from lightning_sampling.lm.sample import LanguageModelSample, Span
from lightning_sampling.plan.integers import Ints, ints
from lightning_sampling.plan.layout import spread

SHORTENED = -1
"""In place of a piece's first token: the piece is `shorten` of its document."""


def cut(
    documents: Documents, lm: LanguageModelConfig, name_of: Callable[[int], str]
) -> tuple[Ints, Counter[str]]:
    """The pieces to pack, as the lines (document, first token, length), and a tally."""
    lengths, kinds, trained, notes = documents.measure()
    size, tally = lm.max_length, Counter(notes)
    tally.update(documents=len(lengths), tokens=int(lengths.sum()))
    tally["pairs"] = int((kinds == Kind.PAIR).sum())
    tally["empty_documents"] = int((lengths == 0).sum()) - tally["bad_documents"]

    untrained = (lengths > 0) & (
        (kinds == Kind.UNTRAINED) | ((lengths == 1) & (lm.packing == "none"))
    )
    is_long = (lengths > size) & ~untrained
    if lm.overflow == "error" and is_long.any():
        first = int(is_long.argmax())
        raise SamplingError(
            f"{name_of(first)}: has {lengths[first]:,} tokens, more than lm.max_length {size:,}. "
            "Raise that, or set lm.overflow to split, truncate or drop."
        )
    dropped = is_long & (lm.overflow == "drop")
    splittable = (kinds == Kind.PLAIN) | ((kinds == Kind.MASKED) & (lm.overflow == "split"))
    is_split = is_long & splittable & (lm.overflow in (None, "split"))
    is_shortened = is_long & ~dropped & ~is_split

    kept, trained = np.where(is_shortened, size, lengths), trained.copy()
    for number in np.flatnonzero(is_shortened & (kinds != Kind.PLAIN)):
        (document,) = documents.read(ints([number]))
        sample = shorten(document, lm)
        kept[number], untrained[number] = len(sample), kind_of(sample) == Kind.UNTRAINED
        trained[number] = trained_tokens(sample)
    tally["long_prompt_documents"] = int((is_shortened & untrained).sum())
    is_shortened &= ~untrained
    tally["untrainable_documents"] = int(untrained.sum())
    tally["dropped_documents"] = int(dropped.sum())
    tally["dropped_tokens"] = int(lengths[dropped | untrained].sum())
    tally["truncated_documents"] = int(is_shortened.sum())
    tally["truncated_tokens"] = int((lengths - kept)[is_shortened].sum())

    kept[dropped | untrained] = 0
    joins = lm.packing == "concat" and not tally["pairs"]
    pieces = _split(kept, max(int(kept.max(initial=1)), 1) if joins else size)
    pieces[1, is_shortened[pieces[0]]] = SHORTENED

    is_plain = kinds[pieces[0]] == Kind.PLAIN
    labels = np.where(is_plain, pieces[2] - 1, trained[pieces[0]])
    useless = np.zeros(pieces.shape[1], bool)
    for number in np.flatnonzero(is_split & (kinds == Kind.MASKED)):
        (document,) = documents.read(ints([number]))
        for index in range(*np.searchsorted(pieces[0], [number, number + 1])):
            _, begin, length = pieces[:, index].tolist()
            piece = document.crop(begin, begin + length)
            useless[index], labels[index] = kind_of(piece) == Kind.UNTRAINED, trained_tokens(piece)
    tally["trained_tokens"] = int(labels.sum())
    tally["dropped_tokens"] += int(pieces[2, useless].sum())
    return pieces[:, ~useless], tally


def _split(lengths: Ints, size: int) -> Ints:
    counts = -(-lengths // size)
    documents = np.repeat(np.arange(len(lengths)), counts)
    begins = spread(np.zeros_like(counts), counts) * size
    ends = np.minimum(begins + size, lengths[documents])
    # A last piece of one token could not be trained on, so it takes one from the piece before.
    lone = np.flatnonzero((ends - begins == 1) & (begins > 0) & (size > 2))
    begins[lone] -= 1
    ends[lone - 1] -= 1
    return np.stack([documents, begins, ends - begins])


def shorten(document: InPlace, lm: LanguageModelConfig) -> LanguageModelSample:
    rule, size, middle = lm.overflow or "truncate", len(document), document.middle
    if middle is None:
        return _side(document, 0, _gap(size, size - lm.max_length, rule), lm.max_length)

    prompt = excess = 0
    if rule in ("truncate_left", "truncate_middle"):
        # Both answers must go on seeing the same prompt, and a fair part of it.
        begins = [begin for begin, _ in document.spans_near(0, size)]
        prompt = min(begins[0], next(begin for begin in begins if begin >= middle) - middle)
        excess = min(-(-(size - lm.max_length) // 2), max(prompt - lm.max_length // 4 - 1, 0))
    gap, second = _gap(prompt, excess, rule), size - middle - excess
    first = min(middle - excess, max(lm.max_length // 2, lm.max_length - second))
    second = min(second, lm.max_length - first)
    return pair_of(_side(document, 0, gap, first), _side(document, middle, gap, second))


def _gap(length: int, excess: int, rule: str) -> Span:
    begins = {"truncate_left": 0, "truncate_middle": (length - excess) // 2}
    begin = begins.get(rule, length - excess)
    return begin, begin + excess


def _side(document: InPlace, start: int, gap: Span, length: int) -> LanguageModelSample:
    """So many tokens from `start` on, without those in a gap that is counted from there."""
    head, resume = min(gap[0], length), start + gap[1]
    return document.keep((start, start + head), (resume, resume + length - head))
