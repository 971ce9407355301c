"""Make documents fit a row, and count every token that this costs."""

from collections import Counter
from collections.abc import Callable

import numpy as np
import torch

from lightning_sampling.config.lm import LanguageModelConfig
from lightning_sampling.errors import SamplingError
from lightning_sampling.lm.documents import Documents, Kind, kind_of, trained_tokens
from lightning_sampling.lm.pairs import both_trained, pair_of, sides
from lightning_sampling.lm.sample import LanguageModelSample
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
    tally["empty_documents"] = int((lengths == 0).sum())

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
        sample = shorten(documents.read(ints([number]))[0], lm)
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
        sample = documents.read(ints([number]))[0]
        for index in range(*np.searchsorted(pieces[0], [number, number + 1])):
            _, begin, length = pieces[:, index].tolist()
            piece = sample.crop(begin, begin + length)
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


def shorten(sample: LanguageModelSample, lm: LanguageModelConfig) -> LanguageModelSample:
    rule = lm.overflow or "truncate"
    if not sample.chosen_spans:
        return _without(sample, *_gap(len(sample), len(sample) - lm.max_length, rule))

    both, (first, second) = sides(both_trained(sample)), sample.lengths
    if rule in ("truncate_left", "truncate_middle"):
        # Both answers must go on seeing the same prompt, and a fair part of it.
        prompt = min(side.loss_spans[0][0] for side in both)
        excess = min(
            -(-(len(sample) - lm.max_length) // 2), max(prompt - lm.max_length // 4 - 1, 0)
        )
        both = [_without(side, *_gap(prompt, excess, rule)) for side in both]
        first, second = map(len, both)
    first = min(first, max(lm.max_length // 2, lm.max_length - second))
    both = [both[0].crop(0, first), both[1].crop(0, min(second, lm.max_length - first))]
    return pair_of(*both)


def _gap(length: int, excess: int, rule: str) -> tuple[int, int]:
    begins = {"truncate_left": 0, "truncate_middle": (length - excess) // 2}
    begin = begins.get(rule, length - excess)
    return begin, begin + excess


def _without(sample: LanguageModelSample, begin: int, end: int) -> LanguageModelSample:
    """One document with some tokens taken out."""

    def moved(edge: int) -> int:
        return edge - min(max(edge - begin, 0), end - begin)

    tokens = torch.cat([sample.tokens[:begin], sample.tokens[end:]])
    return LanguageModelSample(tokens, None, [(moved(a), moved(b)) for a, b in sample.loss_spans])
