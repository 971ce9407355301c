"""Plan the sequences of some documents, and read them."""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from lightning_sampling.config.lm import LanguageModelConfig
from lightning_sampling.lm.documents import (
    Documents,
    view_sample,
)
from lightning_sampling.lm.overflow import (
    TRUNCATED,
    choose_packing,
    cut_into_pieces,
    truncate_document,
)
from lightning_sampling.lm.packing import PACKINGS, BestFit, Concat, PackingPlan, Unpacked
from lightning_sampling.lm.remainders import Ranges, keep_within, ranges_of
from lightning_sampling.lm.sample import (
    Piece,
    Pieces,
    make_padding,
)
from lightning_sampling.order.integers import Ints, ints
from lightning_sampling.sources.source import Entries

_LAYOUT_CHUNK = 4096


class Sequences:
    """Some documents, and the plan that packs them into sequences."""

    def __init__(
        self,
        documents: Documents,
        lm: LanguageModelConfig,
        plan: PackingPlan,
        stats: Counter[str],
        keeps_tail: bool,
    ) -> None:
        self._documents, self._lm, self.pieces = documents, lm, plan["pieces"]
        self.packing: Unpacked | Concat | BestFit = _packing_class(lm, stats)(
            plan, lm.max_length, keeps_tail
        )

    def documents_in(self, numbers: Ints, seed: int) -> list[list[int]]:
        """Return the documents in each of these sequences, under a packing seed."""
        layout = self.packing.layout(numbers, seed)
        return layout.by_sequence(self.pieces[0, layout.pieces].tolist())

    def ranges_in(self, numbers: Ints, seed: int) -> Ranges:
        """Return the tokens that these sequences hold, under a packing seed."""
        found = [np.zeros((3, 0), np.int64)]
        for begin in range(0, len(numbers), _LAYOUT_CHUNK):
            layout = self.packing.layout(numbers[begin : begin + _LAYOUT_CHUNK], seed)
            documents, firsts = self.pieces[:2].take(layout.pieces, 1)
            firsts = np.where(firsts == TRUNCATED, firsts, firsts + layout.begins)
            found.append(ints([documents, firsts, layout.ends - layout.begins]))
        return ranges_of(np.concatenate(found, axis=1), self._documents.measure())

    def read(self, numbers: Ints, seed: int, padded: Sequence[Entries] = ()) -> list[Pieces]:
        """Return the pieces of each of these sequences, under a packing seed.

        `padded` lists for each sequence the pieces that become padding. Those are never read.
        """
        layout = self.packing.layout(numbers, seed)
        documents, firsts = self.pieces[:2].take(layout.pieces, 1)
        ranges = np.array([documents, firsts + layout.begins, firsts + layout.ends])
        made: dict[int, Piece] = {}
        for start, entries in zip(accumulate(layout.widths, initial=0), padded, strict=False):
            for place in (int(start + entry) for entry in entries):
                length = int(layout.ends[place] - layout.begins[place])
                made[place] = make_padding(length, self._lm.pad_id or 0)
        for place in set((firsts == TRUNCATED).nonzero()[0].tolist()) - made.keys():
            (document,) = self._documents.read(documents[[place]])
            begin, end = int(layout.begins[place]), int(layout.ends[place])
            made[place] = view_sample(truncate_document(document, self._lm)).crop(begin, end)
        if made:
            ranges = np.delete(ranges, list(made), 1)
        pieces = self._documents.pieces(*ranges) if ranges.size else []
        for place in sorted(made):
            pieces.insert(place, made[place])
        return layout.by_sequence(pieces)


def _packing_class(lm: LanguageModelConfig, stats: Counter[str]) -> Any:
    return PACKINGS[choose_packing(lm, stats)]


def make_plan(
    documents: Documents,
    lm: LanguageModelConfig,
    key: int | None,
    make_error: Callable[[], Exception] = AssertionError,
    left: Ranges | None = None,
) -> tuple[PackingPlan | None, Counter[str]]:
    """Return the plan for some documents and its stats. There is no plan if no token is left.

    Args:
        make_error: Gives the error for a document that is too long. Documents that have had a plan
            under the same options need none.
        left: The only tokens that the plan is to hold.
    """
    pieces, stats = cut_into_pieces(documents, lm, make_error)
    if left is not None:
        pieces, _ = keep_within(pieces, left, documents.measure(), lm.packing)
    stats["kept_tokens"] = int(pieces[2].sum())
    if not pieces.size:
        return None, stats
    return _packing_class(lm, stats).plan(pieces, lm.max_length, key), stats


def add_sequence_stats(stats: Counter[str], count: int, lm: LanguageModelConfig) -> None:
    """Add the number of sequences to the stats, and take off the tokens that fill none."""
    kept = stats["kept_tokens"]
    stats["rows"], stats["tail_tokens"] = count, max(kept - count * lm.max_length, 0)
    stats["kept_tokens"] -= stats["tail_tokens"]
    if _packing_class(lm, stats) is Concat and kept:
        # The cuts move with the packing seed, so the labels that they cost are an expectation.
        unlabelled = stats["tail_tokens"] + max(count - 1, 0)
        stats["trained_tokens"] -= round(stats["trained_tokens"] * unlabelled / kept)
