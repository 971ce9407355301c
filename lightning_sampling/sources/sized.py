"""A source with a length and random access, whether it is cached, in memory or read on demand."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from lightning_sampling.cache.rows import ArrowView
from lightning_sampling.order.integers import Ints, below, ints, make_key
from lightning_sampling.order.permutation import permute
from lightning_sampling.order.row_weights import WeightedOrder
from lightning_sampling.order.sorting import Floats
from lightning_sampling.sources.bad_rows import BadRows
from lightning_sampling.sources.duplicates import HeldOutDigests
from lightning_sampling.sources.postprocess import Postprocess
from lightning_sampling.sources.reading import read_one_by_one
from lightning_sampling.sources.source import (
    Accepts,
    Flags,
    ReadContext,
    Request,
    RowIds,
    Samples,
    Source,
)
from lightning_sampling.sources.views import RowView

_MOST_CANDIDATES = 1024
"""At most this many candidates are tested at once for each lost sample."""


class SizedSource(Source):
    """Maps a sample's number to its value, through a view of its rows."""

    size: int
    fallback: "SizedSource | None" = None
    """Another partition of the same rows, which gives replacements when this one has none left."""

    def __init__(
        self, name: str, parent: str, postprocess: Postprocess, bad_rows: BadRows, view: RowView
    ) -> None:
        super().__init__(name, parent, postprocess, bad_rows, view.user_objects)
        self.view, self.selection = view, view.selection
        self.size, self.rows = view.size, len(view.selection)
        self.is_seeded, self.needs_arguments = view.is_seeded, view.needs_arguments
        self.stats, self.order, self.subsets = view.stats, view.order, view.subsets
        self.known_columns = view.known_columns
        self.custom_dataset = view.selection.rows.custom_dataset

    @property
    def arrow(self) -> ArrowView | None:  # type: ignore[override]
        return self.view.arrow

    @cached_property
    def weighted_stats(self) -> Counter[str] | None:
        """The stats of the samples as row weights draw them, where that makes a difference."""
        if isinstance(self.row_order, WeightedOrder) and self.row_order.size:
            return self.view.weigh_stats(self.row_order.weights)
        return None

    def locate(self, numbers: Ints) -> Ints:
        return self.view.locate(numbers)

    def add_arguments(self, request: Request, context: ReadContext) -> Request:
        return self.view.add_arguments(request, context)

    def reader(self, *, for_collate: bool = False) -> Callable[[Request], Samples]:
        return lambda request: _SizedSamples(request=request, source=self, for_collate=for_collate)

    def peek(self, count: int) -> Iterator[tuple[Any, int]]:
        return read_one_by_one(self, count)

    def signature(self, loaded_rows: int | None) -> dict[str, Any]:
        return self.view.signature(loaded_rows)

    def estimate_stats(self) -> Counter[str] | None:
        return self.view.estimate_stats()


@dataclass(slots=True, kw_only=True)
class _SizedSamples(Samples):
    source: SizedSource
    for_collate: bool

    def row_ids(self) -> RowIds:
        return self.source.view.row_ids(self.request)

    def load(self) -> Sequence[Any]:
        padded = self.padded_by_sample() if self.padded else ()
        return self.source.view.load(self.request, padded, self.for_collate)

    def find_duplicates(self, held_out: HeldOutDigests) -> Flags:
        digests = self.source.view.digest_rows(self.request.addresses, held_out.are_decoded)
        return held_out.find(digests).repeat(self.row_ids().counts)

    def find_unlabelled(self) -> Flags:
        return self.source.view.find_unlabelled(self.request.addresses)

    def seeds(self) -> Iterator[tuple[int, ...]]:
        epoch, addresses = self.request.epoch, self.request.addresses.tolist()
        for draw, address in zip(self.request.draws.tolist(), addresses, strict=True):
            # A replacement has its own seed, or the numbers that failed one row could fail all.
            yield (epoch, draw, address) if draw in self.replaced else (epoch, draw)

    def only(self, chosen: slice | list[int]) -> "_SizedSamples":
        return replace(self, request=self.request.only(chosen))

    def has_label(self) -> bool:
        return self.source.view.has_label(replace(self, for_collate=False).load()[0])

    def with_replacements(self, lost: Flags, accepts: Accepts) -> Samples | None:
        source, wanted = self.source, self.request.only(lost)
        search = _ReplacementSearch(
            source,
            wanted,
            lambda candidates: accepts(replace(self, request=candidates)),
        )
        if source.row_order:
            lost_numbers = _numbers_at(source, wanted.addresses)
            for chosen, allowed in source.row_order.find_replacements(lost_numbers):
                search.at_any_length(source, allowed, chosen)
        else:
            for chosen, numbers in source.view.neighbourhoods(wanted.addresses):
                search.among(source, numbers, chosen)
            for pool in filter(None, (source, source.fallback)):
                search.at_any_length(pool, range(pool.size), search.waiting)
        if search.waiting.any():
            return None
        addresses = self.request.addresses.copy()
        addresses[lost] = search.found
        return replace(self, request=self.request._replace(addresses=addresses))


class _ReplacementSearch:
    """Finds a replacement for each of some lost samples.

    Each draw goes round the epoch's permutation of the candidates, from a place of its own, to the
    first that is accepted. So barring one more row changes no replacement except that row.
    """

    def __init__(
        self, source: SizedSource, lost: Request, accepts: Callable[[Request], Flags]
    ) -> None:
        self._lost, self._accepts, self._fallback = lost, accepts, source.fallback
        self._longest = _longest_replacements(source, lost.addresses)
        self.found = np.full(len(lost.draws), -1)
        """The address of each replacement, or -1 while there is none."""

    @property
    def waiting(self) -> Flags:
        """Which lost samples have no replacement yet."""
        return self.found < 0

    def at_any_length(self, source: SizedSource, numbers: range | Ints, chosen: Flags) -> None:
        """Search as `among` does, and allow longer samples if none is short enough."""
        longest = self._longest
        while (chosen & self.waiting).any():
            self._search(source, numbers, chosen, longest)
            if longest is None or source.lengths is None or not self.waiting.any():
                return
            lengths = source.lengths.values
            longer = lengths[lengths > longest[self.waiting].min()]
            longest = np.maximum(1.25 * longest, longer.min()) if len(longer) else None

    def among(self, source: SizedSource, numbers: range, chosen: Flags) -> None:
        """Search a range of a source's samples for the chosen lost samples."""
        self._search(source, numbers, chosen, self._longest)

    def _search(
        self, source: SizedSource, numbers: range | Ints, chosen: Flags, longest: Floats | None
    ) -> None:
        """Try candidates in growing chunks, until each chosen sample has one or none is left."""
        lost, size, tried = self._lost, len(numbers), 0
        key = make_key("stand-in", source.name, lost.epoch)
        while tried < size and len(waiting := np.flatnonzero(chosen & self.waiting)):
            steps = np.arange(tried, min(tried + min(tried + 1, _MOST_CANDIDATES), size))
            places = (below(size, key, lost.draws[waiting])[:, None] + steps) % size
            indices = permute(places.ravel(), size, key)
            candidates = numbers.start + indices if isinstance(numbers, range) else numbers[indices]
            addresses, draws = source.locate(candidates), lost.draws[waiting].repeat(len(steps))
            request = lost._replace(addresses=addresses, draws=draws)
            is_fit = self._accepts(request)
            if source is self._fallback:
                # Another partition has excluded rows of its own.
                is_fit &= ~np.isin(source.selection.origin_rows(addresses), source.excluded)
            if longest is not None and source.lengths:
                is_fit &= source.lengths.values[candidates] <= longest[waiting].repeat(len(steps))
            is_fit = is_fit.reshape(places.shape)
            has_fit = is_fit.any(axis=1)
            first_fit = addresses.reshape(places.shape)[has_fit, is_fit[has_fit].argmax(axis=1)]
            self.found[waiting[has_fit]] = first_fit
            tried += len(steps)


def _longest_replacements(source: SizedSource, addresses: Ints) -> Floats | None:
    """Return how long each sample's replacement may be, since its batch is planned already."""
    if source.lengths is None:
        return None
    return np.maximum(source.lengths.values[_numbers_at(source, addresses)], source.lengths.short)


def _numbers_at(source: SizedSource, addresses: Ints) -> Ints:
    """Return the numbers of the samples at some addresses."""

    def address_of(number: int) -> int:
        return int(source.locate(ints([number]))[0])

    return ints([bisect_left(range(source.size), at, key=address_of) for at in addresses.tolist()])
