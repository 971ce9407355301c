"""Apply `lm.overflow`: make documents fit a sequence, and count every token that this costs.

The result is a table of pieces. With `max_length: 4`, documents of 3 and 9 tokens are split into:

    document      0  1  1  1
    first token   0  0  4  7
    length        3  4  3  2

The last piece takes a token from the one before it, since a single token has nothing to predict.
"""

from collections import Counter
from collections.abc import Callable

import numpy as np

from lightning_sampling.config.lm import LanguageModelConfig
from lightning_sampling.lm.documents import (
    DocumentKind,
    Documents,
    DocumentView,
    count_trained_tokens,
    kind_of,
)
from lightning_sampling.lm.long_rows import (
    find_bound_to_fit,
    find_masked,
    find_splittable,
    find_unusable,
)
from lightning_sampling.lm.sample import LanguageModelSample, Span, make_pair
from lightning_sampling.order.integers import Ints, ints
from lightning_sampling.order.layout import join_ranges

TRUNCATED = -1
"""As a piece's first token, this means that the piece is its document after truncation."""


def cut_into_pieces(
    documents: Documents, lm: LanguageModelConfig, make_error: Callable[[], Exception]
) -> tuple[Ints, Counter[str]]:
    """Return the pieces to pack, and the stats of what was kept and lost.

    The pieces are an array of shape `[3, pieces]`: document, first token and length. `make_error`
    is called if a document is too long, and `lm.overflow` does not say what becomes of it.
    """
    lengths, kinds, trained, encoding_stats = measures = documents.measure()
    stats = Counter(encoding_stats)
    stats.update(documents=len(lengths), tokens=int(lengths.sum()))
    stats["pairs"] = int((kinds == DocumentKind.PAIR).sum())
    stats["empty_documents"] = int((lengths == 0).sum()) - stats["bad_documents"]

    is_untrained = find_unusable(measures, lm)
    is_long = (lengths > lm.max_length) & ~is_untrained
    if (is_long & find_bound_to_fit(measures, lm)).any():
        raise make_error()
    is_dropped = is_long & (lm.overflow == "drop")
    is_split = is_long & find_splittable(measures, lm)
    is_truncated = is_long & ~is_dropped & ~is_split

    # What truncation leaves of a masked document or a pair is known only by trying it.
    kept, trained = np.where(is_truncated, lm.max_length, lengths), trained.copy()
    is_tied = np.zeros_like(is_long)
    for number in np.flatnonzero(is_truncated & (kinds != DocumentKind.PLAIN)):
        (document,) = documents.read(ints([number]))
        sample = truncate_document(document, lm)
        kept[number], trained[number] = len(sample), count_trained_tokens(sample)
        is_untrained[number] = kind_of(sample) == DocumentKind.UNTRAINED and not lm.prompts_only
        is_tied[number] = has_lost_its_difference(sample, lm)
    stats["long_prompt_documents"] = int((is_truncated & is_untrained).sum())
    is_truncated &= ~is_untrained & ~is_tied
    if is_tied.any():
        stats["tied_pairs"] = int(is_tied.sum())
    stats["untrainable_documents"] = int(is_untrained.sum())
    stats["dropped_documents"] = int(is_dropped.sum())
    stats["dropped_tokens"] = int(lengths[is_dropped | is_untrained | is_tied].sum())
    stats["truncated_documents"] = int(is_truncated.sum())
    stats["truncated_tokens"] = int((lengths - kept)[is_truncated].sum())

    kept[is_dropped | is_untrained | is_tied] = 0
    may_cut_masked = lm.packing != "concat" or lm.cuts_masked_rows or lm.keeps_release_rules
    if not may_cut_masked and (masked := int((find_masked(measures, lm) & (kept > 0)).sum())):
        stats["uncut_documents"] = masked
    # `concat` cuts documents wherever a sequence ends, so it takes each as one piece.
    is_concatenated = choose_packing(lm, stats) == "concat"
    pieces = _split(kept, int(kept.max(initial=1)) if is_concatenated else lm.max_length)
    pieces[1, is_truncated[pieces[0]]] = TRUNCATED

    labels = np.where(kinds[pieces[0]] == DocumentKind.PLAIN, pieces[2] - 1, trained[pieces[0]])
    # A piece of a masked document may hold no trained token, and is then left out.
    is_useless = np.zeros(pieces.shape[1], bool)
    for number in np.flatnonzero(is_split & (kinds == DocumentKind.MASKED)):
        (document,) = documents.read(ints([number]))
        for index in range(*np.searchsorted(pieces[0], [number, number + 1])):
            _, begin, length = pieces[:, index].tolist()
            piece = document.crop(begin, begin + length)
            labels[index] = count_trained_tokens(piece)
            is_useless[index] = kind_of(piece) == DocumentKind.UNTRAINED
    stats["trained_tokens"] = int(labels.sum())
    stats["dropped_tokens"] += int(pieces[2, is_useless].sum())
    return pieces[:, ~is_useless], stats


def choose_packing(lm: LanguageModelConfig, stats: Counter[str]) -> str:
    """Return the packing to use. `concat` would cut through pairs and masked documents."""
    is_whole = stats["pairs"] or stats["uncut_documents"]
    return "best_fit" if lm.packing == "concat" and is_whole else lm.packing


def has_lost_its_difference(truncated: LanguageModelSample, lm: LanguageModelConfig) -> bool:
    """Return whether a truncated sample is a pair of which one side begins with the other."""
    if not truncated.chosen_spans or lm.keeps_release_rules:
        return False
    chosen, rejected = truncated.tokens.tensor_split([truncated.lengths[0]])
    return bool(chosen[: len(rejected)].equal(rejected[: len(chosen)]))


def truncate_document(document: DocumentView, lm: LanguageModelConfig) -> LanguageModelSample:
    """Truncate a document or a preference pair to `lm.max_length`, by the rule in `lm.overflow`."""
    rule = lm.overflow or "truncate"
    if document.rejected_start is not None:
        return _truncate_pair(document, document.rejected_start, lm.max_length, rule)
    gap = _range_to_remove(len(document), len(document) - lm.max_length, rule)
    return _take(document, 0, gap, lm.max_length)


def _split(lengths: Ints, max_length: int) -> Ints:
    """Return the table of pieces for documents of these lengths."""
    counts = -(-lengths // max_length)
    documents = np.repeat(np.arange(len(lengths)), counts)
    begins = join_ranges(np.zeros_like(counts), counts) * max_length
    ends = np.minimum(begins + max_length, lengths[documents])
    # A last piece of one token could not be trained on, so it takes one from the piece before.
    single = np.flatnonzero((ends - begins == 1) & (begins > 0) & (max_length > 2))
    begins[single] -= 1
    ends[single - 1] -= 1
    return np.stack([documents, begins, ends - begins])


def _truncate_pair(
    pair: DocumentView, rejected_start: int, max_length: int, rule: str
) -> LanguageModelSample:
    """Truncate a pair so that both answers still follow the same prompt.

    `truncate_left` and `truncate_middle` first shorten both copies of the prompt, down to about a
    quarter of `max_length`. Each side is then cut at its end, to half of `max_length` plus what the
    other side leaves unused.
    """
    prompt = removed = 0
    if rule in ("truncate_left", "truncate_middle"):
        begins = [begin for begin, _ in pair.spans_near(0, len(pair))]
        rejected_answer = next(begin for begin in begins if begin >= rejected_start)
        prompt = min(begins[0], rejected_answer - rejected_start)
        half_of_excess = -(-(len(pair) - max_length) // 2)
        removed = min(half_of_excess, max(prompt - max_length // 4 - 1, 0))
    gap = _range_to_remove(prompt, removed, rule)
    chosen, rejected = rejected_start - removed, len(pair) - rejected_start - removed
    chosen = min(chosen, max(max_length // 2, max_length - rejected))
    rejected = min(rejected, max_length - chosen)
    return make_pair(_take(pair, 0, gap, chosen), _take(pair, rejected_start, gap, rejected))


def _range_to_remove(length: int, excess: int, rule: str) -> Span:
    """Return which `excess` of `length` tokens a truncation rule removes."""
    if rule == "truncate_left":
        begin = 0
    elif rule == "truncate_middle":
        begin = (length - excess) // 2
    else:
        begin = length - excess
    return begin, begin + excess


def _take(document: DocumentView, start: int, gap: Span, length: int) -> LanguageModelSample:
    """Return `length` tokens from `start` on, skipping a gap that is counted from `start`."""
    head_length, tail_start = min(gap[0], length), start + gap[1]
    tail_end = tail_start + length - head_length
    return document.splice((start, start + head_length), (tail_start, tail_end))
