"""The tokens that a pass has not given yet, from which a resume under another packing goes on.

All documents are laid end to end, so a set of tokens is some ranges of that line. An array holds
the ranges' begins in its first row, and their ends in its second.

>>> left = keep_ungiven(ints([[0], [10]]), given=ints([[2, 6], [4, 8]]), ungiven=ints([[7], [8]]))
>>> left.T.tolist()
[[0, 2], [4, 6], [7, 10]]
"""

import numpy as np

from lightning_sampling.lm.documents import DocumentKind, Measures
from lightning_sampling.lm.overflow import TRUNCATED
from lightning_sampling.order.integers import Ints, ints
from lightning_sampling.order.layout import join_ranges

Ranges = Ints


def all_tokens(measures: Measures) -> Ranges:
    return ints([[0], [measures.lengths.sum()]])


def ranges_of(pieces: Ints, measures: Measures) -> Ranges:
    """Return the range of each piece. A truncated document stands for all of its tokens."""
    documents, firsts, lengths = pieces
    starts, is_whole = measures.lengths.cumsum() - measures.lengths, firsts == TRUNCATED
    begins = starts[documents] + np.where(is_whole, 0, firsts)
    return ints([begins, begins + np.where(is_whole, measures.lengths[documents], lengths)])


def keep_ungiven(left: Ranges, given: Ranges, ungiven: Ranges) -> Ranges:
    """Return `left` without the tokens of the samples that were given, as ascending ranges.

    A truncated document that lies in two samples is in both `given` and `ungiven`, and then stays.
    """
    edges = np.unique(np.concatenate([left, given, ungiven], axis=1))

    def covers(ranges: Ranges) -> Ints:
        begun, ended = (np.sort(each).searchsorted(edges, "right") for each in ranges)
        return ints(begun > ended)

    is_kept = covers(left) & (covers(ungiven) | 1 - covers(given))
    return edges[np.flatnonzero(np.diff(is_kept, prepend=0))].reshape(-1, 2).T


def keep_within(pieces: Ints, left: Ranges, measures: Measures, packing: str) -> tuple[Ints, Ints]:
    """Return the parts of some pieces that lie in ascending ranges, and the piece of each part.

    Only plain text that is packed is cut. Any other piece is kept whole if a part of it is left,
    since an answer needs its prompt, and an unpacked sample its context.
    """
    begins, ends = ranges_of(pieces, measures)
    firsts = left[1].searchsorted(begins, "right")
    counts = left[0].searchsorted(ends) - firsts
    is_cut = (measures.kinds[pieces[0]] == DocumentKind.PLAIN) & (pieces[1] != TRUNCATED)
    is_cut &= packing != "none"
    counts = np.where(is_cut, counts, np.minimum(counts, 1))
    of_parts, own = np.arange(len(counts)).repeat(counts), left[:, join_ranges(firsts, counts)]
    parts, is_cut = pieces[:, of_parts], is_cut[of_parts]
    skipped = np.where(is_cut, np.maximum(own[0] - begins[of_parts], 0), 0)
    parts[1] += skipped
    parts[2] -= skipped + np.where(is_cut, np.maximum(ends[of_parts] - own[1], 0), 0)
    # A single token has nothing to predict, and a sequence of such parts would have no label.
    is_kept = ~is_cut | (parts[2] > 1)
    return parts[:, is_kept], of_parts[is_kept]
