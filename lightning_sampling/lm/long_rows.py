"""Find the rows that are too long for what `lm.overflow` allows, and word the errors for them."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from lightning_sampling.config.lm import LanguageModelConfig
from lightning_sampling.errors import SamplingError
from lightning_sampling.lm.documents import DocumentKind, Documents, Measures
from lightning_sampling.order.integers import ints

NamedDocuments = tuple[Documents, Callable[[int], str]]
"""Some documents, and a function that gives the source and the row of each for a message."""
Flags = NDArray[np.bool_]

_TRUNCATIONS = "truncate, truncate_left or truncate_middle"


def find_masked(measures: Measures, lm: LanguageModelConfig) -> Flags:
    """Return which documents have a mask. One that masks only the first token does not count."""
    is_masked: Flags = measures.kinds == DocumentKind.MASKED
    if lm.keeps_release_rules:
        return is_masked
    return is_masked & (measures.trained < measures.lengths - 1)


def find_splittable(measures: Measures, lm: LanguageModelConfig) -> Flags:
    """Return which documents are split if they are too long."""
    is_text = np.isin(measures.kinds, (DocumentKind.PLAIN, DocumentKind.MASKED))
    if lm.overflow == "split" or (lm.overflow is None and lm.cuts_masked_rows):
        return is_text
    return is_text & ~find_masked(measures, lm) & (lm.overflow is None)


def find_unusable(measures: Measures, lm: LanguageModelConfig) -> Flags:
    """Return which documents have tokens, and none to train on."""
    if lm.prompts_only:
        return np.zeros(len(measures.lengths), bool)
    is_unusable: Flags = (measures.lengths > 0) & (measures.kinds == DocumentKind.UNTRAINED)
    # Without packing a single token would be a whole sample, and it has no label.
    return is_unusable | (measures.lengths == 1) if lm.packing == "none" else is_unusable


def find_bound_to_fit(measures: Measures, lm: LanguageModelConfig) -> Flags:
    """Return which documents are an error if they are too long."""
    if lm.truncates or lm.overflow == "drop":
        return np.zeros(len(measures.lengths), bool)
    return (measures.lengths > 0) & ~find_splittable(measures, lm) & ~find_unusable(measures, lm)


def too_long_error(parts: Sequence[NamedDocuments], lm: LanguageModelConfig) -> SamplingError:
    """Return the error that counts a source's long rows, and gives the lengths that would fit."""
    examples, lengths, sides, has_masked = [], [], [], False
    for documents, name_of in parts:
        measures = documents.measure()
        must_fit = find_bound_to_fit(measures, lm)
        long = np.flatnonzero(must_fit & (measures.lengths > lm.max_length))
        examples += [(name_of(int(number)), measures.lengths[number]) for number in long[:1]]
        lengths.append(measures.lengths[must_fit])
        kinds = measures.kinds[long]
        has_masked |= bool(np.isin(kinds, (DocumentKind.PLAIN, DocumentKind.MASKED)).any())
        for pair in documents.read(ints(long[kinds == DocumentKind.PAIR])):
            sides.append(max(pair.rejected_start or 0, len(pair) - (pair.rejected_start or 0)))
    (name, length), all_lengths = examples[0], np.concatenate(lengths)
    most = int(np.percentile(all_lengths, 99, method="inverted_cdf"))
    message = (
        f"{name}: has {length:,} tokens, more than lm.max_length {lm.max_length:,}. That holds for "
        f"{(all_lengths > lm.max_length).sum():,} of {len(all_lengths):,} rows. A max_length of "
        f"{most:,} would fit 99% of them, and {all_lengths.max():,} would fit all."
    )
    if sides:
        message += (
            " A pair must fit with both answers, each after its own copy of the prompt. In "
            f"{sum(side > lm.max_length for side in sides):,} of the {len(sides):,} long pairs, "
            "one side is too long by itself."
        )
    choices = f"drop, {'split, ' if has_masked and not sides else ''}{_TRUNCATIONS}"
    return SamplingError(f"{message} Raise lm.max_length, or set lm.overflow to {choices}.")


def unstated_overflow_error(where: str, *, can_drop: bool) -> SamplingError:
    """Return the error for a source whose rows' lengths setup does not learn."""
    return SamplingError(
        f"{where}: is not read at setup, and a row of it may be longer than lm.max_length. Say "
        f"what to do then: set lm.overflow, or {where}.lm.overflow, to error, "
        f"{'drop, ' if can_drop else ''}{_TRUNCATIONS}."
    )
