"""Which of its samples a source gives next.

A grant is some laps through a source. A whole lap is a fresh permutation of all samples. The last,
partial lap is a shuffled window on a lasting permutation, and `resample` only decides where that
window lies: `rotate` moves it on, `never` leaves it, and `random` changes the permutation under it.

With no change, a source has one grant in each epoch. After a change it finishes its open grant,
then the lasting permutation, and then takes whole laps one after the other, whatever the epochs.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lightning_sampling.plan.blocks import BlockOrder, IndexMap
from lightning_sampling.plan.integers import MAX_SIZE, Ints, Keys, advanced, hashed, ints, make_key
from lightning_sampling.plan.permutation import permute
from lightning_sampling.plan.subset import Subset
from lightning_sampling.plan.terms import Terms

Mask = NDArray[np.bool_]


class Kind(IntEnum):
    SHUFFLED = 0
    IN_ORDER = 1
    SUBSET_IN_ORDER = 2


class Grant(NamedTuple):
    offset: int
    """Added to a draw, it gives how many samples were taken since the grant began."""
    kind: int
    start: int
    """Of the window."""
    size: int
    lap_key: int
    window_key: int
    deal: int
    """A packed source is dealt anew only for whole laps. Otherwise a document could move into a
    sample that has been drawn already, or out of one that has not. 0 is the standing deal."""
    later_key: int = 0
    """Of the laps that follow the lasting permutation. With 0 they are in order."""


def grant_for(terms: Terms, name: str, epoch: int, count: int, earlier: int) -> Grant:
    """An epoch's own, of `count` samples after `earlier` ones."""
    source, seed = terms.sources[name], terms.seed
    size, rotates = source.size or MAX_SIZE, source.resample == "rotate"
    cycle = epoch if source.resample == "random" else 0
    if rotates and count and len(terms.stages) == 1:
        # Once the window is back at the start it would revisit the same subsets.
        cycle = earlier // math.lcm(size, count)
    in_order = Kind.SUBSET_IN_ORDER if source.resample == "random" else Kind.IN_ORDER
    return Grant(
        offset=0,
        kind=Kind.SHUFFLED if terms.shuffle else in_order,
        start=earlier % size if rotates else 0,
        size=count,
        lap_key=make_key(seed, "lap", name, epoch),
        window_key=make_key(seed, "subset", name, cycle),
        deal=0 if count % size else make_key(seed, "deal", name, epoch) or 1,
    )


def carried_on(grant: Grant, terms: Terms, name: str, drawn: int) -> Grant:
    """The same samples up to the end of the lap under way, and then laps under these terms."""

    def later_key(lap_key: int) -> int:
        return make_key(terms.seed, "later", name, lap_key) if terms.shuffle else 0

    if grant.later_key == later_key(grant.lap_key):
        return grant
    size = terms.sources[name].size or MAX_SIZE
    before_laps = grant.size + int(_rest(ints(grant.start), ints(grant.size), ints(size)))
    lap = (grant.offset + drawn - before_laps - 1) // size
    if lap >= 0:
        kind = Kind.SHUFFLED if grant.later_key else Kind.IN_ORDER
        deal = int(_later_deals(_keys([grant.later_key]), ints([lap]))[0])
        offset, key = grant.offset - before_laps - lap * size, advanced(grant.later_key, lap)
        grant = Grant(offset, kind, 0, size, key, grant.window_key, deal)
    return grant._replace(later_key=later_key(grant.lap_key))


NO_GRANT = Grant(0, Kind.IN_ORDER, 0, 0, 0, 0, 0)


class Grants:
    """One for each source, for many draws at once. `in_blocks` is by source too."""

    def __init__(
        self,
        grants: Sequence[Grant],
        sizes: Sequence[int | None],
        in_blocks: Mapping[int, BlockOrder],
    ) -> None:
        self._in_blocks = in_blocks
        columns = list(zip(*grants, strict=True))
        self._offsets, self._kinds, self._starts, self._granted = map(ints, columns[:4])
        self._lap_keys, self._window_keys, self._deals, self._later_keys = map(_keys, columns[4:])
        self._sizes = ints([size or MAX_SIZE for size in sizes])
        self._rests = _rest(self._starts, self._granted, self._sizes)

    def locate(self, sources: Ints, draws: Ints) -> tuple[Ints, Keys]:
        """Numbers among each source's training samples, and the deal that each is of."""
        taken = draws + self._offsets[sources]
        deals, is_later = self._deals[sources], taken >= self._granted[sources]
        if not is_later.any():
            return self._within(sources, taken), deals
        rows, is_within = np.empty_like(taken), ~is_later
        if is_within.any():
            rows[is_within] = self._within(sources[is_within], taken[is_within])
        rows[is_later], deals[is_later] = self._after(sources[is_later], taken[is_later])
        return rows, deals

    def _within(self, sources: Ints, taken: Ints) -> Ints:
        is_shuffled = self._kinds[sources] == Kind.SHUFFLED
        if is_shuffled.all():
            return self._shuffled(sources, taken)
        sizes = self._sizes[sources]
        rows = (self._starts[sources] + taken) % sizes
        is_partial = taken >= self._granted[sources] // sizes * sizes
        for subset, chosen in self._subsets(sources, is_partial):
            rows[chosen] = subset(taken[chosen] % sizes[chosen])
        rows[is_shuffled] = self._shuffled(sources[is_shuffled], taken[is_shuffled])
        return rows

    def _shuffled(self, sources: Ints, taken: Ints) -> Ints:
        sizes = self._sizes[sources]
        laps, indices = np.divmod(taken, sizes)
        lap_sizes = np.minimum(sizes, self._granted[sources] - laps * sizes)
        keys = hashed(self._lap_keys[sources], laps)
        rows, is_partial = permute(indices, lap_sizes, keys), lap_sizes < sizes
        partial, sizes = sources[is_partial], sizes[is_partial]
        windowed = (self._starts[partial] + rows[is_partial]) % sizes
        rows[is_partial] = permute(windowed, sizes, self._window_keys[partial])
        if self._in_blocks:
            for lap, chosen in self._block_laps(sources, self._starts[sources], lap_sizes, keys):
                rows[chosen] = lap(indices[chosen])
        return rows

    def _after(self, sources: Ints, taken: Ints) -> tuple[Ints, Keys]:
        sizes, later_keys = self._sizes[sources], self._later_keys[sources]
        since = taken - self._granted[sources]
        # The rest of the lasting permutation is lap -1.
        laps, rows = np.divmod(since - (rests := self._rests[sources]), sizes)
        is_rest = laps < 0
        indices = np.where(is_rest, since, rows)
        keys = np.where(is_rest, self._window_keys[sources], hashed(later_keys, laps))
        is_shuffled = np.where(is_rest, self._kinds[sources] == Kind.SHUFFLED, later_keys != 0)
        rows[is_shuffled] = permute(rows[is_shuffled], sizes[is_shuffled], keys[is_shuffled])
        if self._in_blocks:
            counts, shuffling = np.where(is_rest, rests, sizes), np.where(is_shuffled, sources, -1)
            for lap, chosen in self._block_laps(shuffling, sizes - counts, counts, keys):
                rows[chosen] = lap(indices[chosen])
        for subset, chosen in self._subsets(sources, is_rest, is_rest=True):
            rows[chosen] = subset(since[chosen])
        return rows, np.where(is_rest, np.uint64(0), _later_deals(later_keys, laps))

    def _block_laps(
        self, sources: Ints, starts: Ints, counts: Ints, keys: Keys
    ) -> Iterator[tuple[IndexMap, Mask]]:
        """Each lap of a source in blocks, and which of the draws are of it."""
        for source in self._in_blocks.keys() & set(np.unique(sources).tolist()):
            own, lasting_key = sources == source, int(self._window_keys[source])
            for key in np.unique(keys[own]):
                first = (chosen := own & (keys == key)).argmax()
                start, count = int(starts[first]), int(counts[first])
                yield self._in_blocks[source].lap(start, count, lasting_key, int(key)), chosen

    def _subsets(
        self, sources: Ints, wanted: Mask, *, is_rest: bool = False
    ) -> Iterator[tuple[IndexMap, Mask]]:
        """Each window that is a subset in order, or the rest beside it, and which of the wanted
        draws are its source's."""
        wanted = wanted & (self._kinds[sources] == Kind.SUBSET_IN_ORDER)
        for source in np.unique(sources[wanted]).tolist():
            size, key = int(self._sizes[source]), int(self._window_keys[source])
            count, chosen = int(self._granted[source]) % size, wanted & (sources == source)
            if order := self._in_blocks.get(source):
                yield order.in_order(*((count, size) if is_rest else (0, count)), key), chosen
            else:
                subset = Subset(size, count, key)
                yield subset.rest() if is_rest else subset, chosen


def _rest(starts: Ints, granted: Ints, sizes: Ints) -> Ints:
    """What a grant leaves of the lasting permutation."""
    return np.where(granted > 0, -(starts + granted) % sizes, sizes - starts)


def _later_deals(keys: Keys, laps: Ints) -> Keys:
    return hashed(~keys, laps) | np.uint64(1)


def _keys(values: Sequence[int]) -> Keys:
    return np.array(values, dtype=np.uint64)
