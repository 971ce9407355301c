"""Which of its samples a source gives at each draw.

Say that a source of 10 samples gives 25 in an epoch. It makes two whole passes, each a fresh
permutation of all samples, and a partial pass of 5. That partial pass is a shuffled slice of the
source's base permutation, which lasts from epoch to epoch. `resample` only decides where the slice
lies: `rotate` moves it on, `never` leaves it, and `random` changes the permutation under it.

A `ShuffleSpec` describes one such epoch. Until a run has a change, a source gets a new spec in each
epoch. After a change it finishes its spec, then the rest of the base permutation, and then makes
whole passes one after the other, wherever the epochs end. So a change repeats no sample early.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lightning_sampling.order.blocks import BlockOrder, IndexMap
from lightning_sampling.order.integers import (
    MAX_SIZE,
    Ints,
    Keys,
    advance_key,
    hashed,
    ints,
    make_key,
)
from lightning_sampling.order.permutation import permute
from lightning_sampling.order.spec import MixtureSpec
from lightning_sampling.order.subset import Subset

Mask = NDArray[np.bool_]


class Kind(IntEnum):
    """How a source's samples are ordered. The last two serve `shuffle: false`."""

    SHUFFLED = 0
    IN_ORDER = 1
    SUBSET_IN_ORDER = 2


class ShuffleSpec(NamedTuple):
    """Some passes over a source, and their keys. A checkpoint holds the fields in this order.

    Attributes:
        offset: Added to a draw, it gives how many samples were taken since the spec began.
        kind: A `Kind`.
        start: Where the slice of the partial pass begins in the base permutation.
        size: The number of samples that the spec covers.
        pass_key: The key that shuffles its passes.
        base_key: The key of the base permutation.
        packing_seed: The seed that arranges a packed source's documents, where 0 is the default
            arrangement. Only whole passes get another. In a partial one, a document could move
            into a sample that has been drawn already, or out of one that has not.
        later_key: The key of the passes that follow the base permutation. With 0 they are in order.
        remainder: The key of the samples that hold what an earlier packing left of its pass, or 0.
            Those come before the spec begins, and so while `offset` and a draw add up to below 0.
        carried: The samples that still waited in a window when a resume gave it up. They come
            before the spec goes on.
        carried_end: What `offset` and a draw add up to just after the last of those.
    """

    offset: int
    kind: int
    start: int
    size: int
    pass_key: int
    base_key: int
    packing_seed: int
    later_key: int = 0
    remainder: int = 0
    carried: Sequence[int] = ()
    carried_end: int = 0

    def with_carried(self, drawn: int, samples: Sequence[int]) -> "ShuffleSpec":
        """Return a spec that gives some samples after `drawn` draws, and then goes on."""
        if not samples:
            return self
        end = self.offset + drawn
        return self._replace(offset=self.offset - len(samples), carried=samples, carried_end=end)

    def is_carried(self, draw: int) -> bool:
        """Return whether a draw gives one of the `carried` samples."""
        return bool(self.carried) and self.offset + draw < self.carried_end

    def without_carried(self, drawn: int) -> tuple["ShuffleSpec", list[int]]:
        """Undo `with_carried`, and return the samples that `drawn` draws have not reached."""
        left = self.carried_end - self.offset - drawn if self.is_carried(drawn) else 0
        rest = list(self.carried[len(self.carried) - left :])
        return self._replace(offset=self.offset + left, carried=(), carried_end=0), rest


NO_SHUFFLE = ShuffleSpec(0, Kind.IN_ORDER, 0, 0, 0, 0, 0)


class RowOrder(ABC):
    """An order that draws some samples more often than others, by their weights or their classes.

    It gets a shuffle spec for each epoch, whose `size` is the source's count. Under `resample:
    rotate`, its `offset` is the number of the source's samples in all earlier epochs.

    Attributes:
        digest: A text that changes when the order does.
        size: The number of samples that count in the source's budget.
    """

    digest: str
    size: int

    @property
    @abstractmethod
    def drawable(self) -> Ints:
        """The numbers of the samples that can be drawn, in ascending order."""

    @abstractmethod
    def locate(self, shuffle: ShuffleSpec, draws: Ints) -> Ints:
        """Return the sample of each of an epoch's draws."""

    def find_replacements(self, numbers: Ints) -> Iterator[tuple[Mask, Ints]]:
        """Yield some of these samples, with the samples that may take their place."""
        yield np.ones(len(numbers), bool), self.drawable


class SourceOrders(NamedTuple):
    """The sources that have an order of their own, by their numbers."""

    in_blocks: Mapping[int, BlockOrder] = {}
    """The sources that are read on demand."""
    row_orders: Mapping[int, RowOrder] = {}
    remainders: Mapping[int, Ints] = {}
    """The samples of each `ShuffleSpec.remainder` in their order, by that key."""


def shuffle_for_epoch(
    spec: MixtureSpec, name: str, epoch: int, count: int, earlier: int
) -> ShuffleSpec:
    """Return a fresh shuffle spec for a source that gives `count` samples after `earlier` ones."""
    source, seed = spec.sources[name], spec.seed
    name = source.seed_name or name
    size, rotates = source.size or MAX_SIZE, source.resample == "rotate"
    cycle = epoch if source.resample == "random" else 0
    if rotates and count and len(spec.stages) == 1 and not source.row_order:
        # Once the slice is back at the start it would revisit the same subsets.
        cycle = earlier // math.lcm(size, count)
    in_order = Kind.SUBSET_IN_ORDER if source.resample == "random" else Kind.IN_ORDER
    shuffle = ShuffleSpec(
        offset=0,
        kind=Kind.SHUFFLED if spec.shuffle else in_order,
        start=earlier % size if rotates else 0,
        size=count,
        pass_key=make_key(seed, "lap", name, epoch),
        base_key=make_key(seed, "subset", name, cycle),
        packing_seed=0 if count % size else make_key(seed, "deal", name, epoch) or 1,
    )
    return shuffle._replace(offset=earlier) if source.row_order and rotates else shuffle


def continue_shuffle(shuffle: ShuffleSpec, spec: MixtureSpec, name: str, drawn: int) -> ShuffleSpec:
    """Return a shuffle spec that finishes the pass under way, then follows a new mixture spec."""

    def later_key(pass_key: int) -> int:
        seed_name = spec.sources[name].seed_name or name
        return make_key(spec.seed, "later", seed_name, pass_key) if spec.shuffle else 0

    if shuffle.later_key == later_key(shuffle.pass_key):
        return shuffle
    size = spec.sources[name].size or MAX_SIZE
    rest = int(_rest_of_base(ints(shuffle.start), ints(shuffle.size), ints(size)))
    later_pass = (shuffle.offset + drawn - shuffle.size - rest - 1) // size
    if later_pass >= 0:
        # The pass under way depends on the old `later_key`, so it becomes a spec of its own.
        shuffle = ShuffleSpec(
            offset=shuffle.offset - shuffle.size - rest - later_pass * size,
            kind=Kind.SHUFFLED if shuffle.later_key else Kind.IN_ORDER,
            start=0,
            size=size,
            pass_key=advance_key(shuffle.later_key, later_pass),
            base_key=shuffle.base_key,
            packing_seed=int(_packing_seeds(_keys([shuffle.later_key]), ints([later_pass]))[0]),
            remainder=shuffle.remainder,
        )
    return shuffle._replace(later_key=later_key(shuffle.pass_key))


class UnfinishedPass(NamedTuple):
    """The samples that a pass has yet to give, as some draws of a shuffle spec."""

    shuffle: ShuffleSpec
    first_draw: int
    draws: int

    def locate(self, size: int) -> tuple[Ints, int]:
        """Return those samples of a source of this size, and their packing seed."""
        draws = self.first_draw + np.arange(self.draws)
        samples, seeds = Shuffles([self.shuffle], [size], SourceOrders()).locate(0 * draws, draws)
        return samples, int(seeds[0])


def list_unfinished_passes(shuffle: ShuffleSpec, drawn: int, size: int) -> list[UnfinishedPass]:
    """Return the passes after which a source has given each of its samples equally often.

    There may be two, since a whole pass can begin before the base permutation has come to its end,
    and so can a slice that lies across that end.
    """
    taken, whole_passes = shuffle.offset + drawn, shuffle.size // size * size
    end = shuffle.size + int(_rest_of_base(ints(shuffle.start), ints(shuffle.size), ints(size)))
    if shuffle.kind == Kind.IN_ORDER and taken < shuffle.size:
        draws, in_base = -(shuffle.start + taken) % size, 0
    elif taken <= whole_passes:
        draws, in_base = -taken % size, shuffle.start
    elif taken < shuffle.size and shuffle.start + shuffle.size % size > size:
        draws, in_base = shuffle.size - taken, (shuffle.start + shuffle.size) % size
    else:
        draws, in_base = (end - taken) % size, 0
    base = shuffle._replace(offset=0, start=in_base, size=0)
    passes = [UnfinishedPass(shuffle, drawn, draws), UnfinishedPass(base, 0, -in_base % size)]
    return [each for each in passes if each.draws]


class Shuffles:
    """The shuffle specs of all sources, which map many draws to samples at once.

    Args:
        shuffles: Each source's shuffle spec.
        sizes: Each source's number of samples, or None for a stream of unknown length.
    """

    def __init__(
        self,
        shuffles: Sequence[ShuffleSpec],
        sizes: Sequence[int | None],
        own_orders: SourceOrders,
    ) -> None:
        self._shuffles, (self._in_blocks, self._row_orders, self._remainders) = shuffles, own_orders
        columns = list(zip(*shuffles, strict=True))
        self._offsets, self._kinds, self._starts, self._covered = map(ints, columns[:4])
        self._pass_keys, self._base_keys, self._seeds, self._later_keys = map(_keys, columns[4:8])
        self._has_remainder = any(columns[8])
        self._carried = {number: ints(rows) for number, rows in enumerate(columns[9]) if rows}
        self._sizes = ints([size or MAX_SIZE for size in sizes])
        self._rests = _rest_of_base(self._starts, self._covered, self._sizes)

    def locate(self, sources: Ints, draws: Ints) -> tuple[Ints, Keys]:
        """Return each draw's number among its source's training samples, and its packing seed."""
        if not (self._row_orders or self._has_remainder or self._carried):
            return self._locate_in_passes(sources, draws)
        rows, seeds = np.empty_like(draws), np.zeros(len(draws), np.uint64)
        is_usual = np.ones(len(draws), bool)
        for source in self._row_orders.keys() & set(np.unique(sources).tolist()):
            chosen = sources == source
            rows[chosen] = self._row_orders[source].locate(self._shuffles[source], draws[chosen])
            is_usual &= ~chosen
        taken = draws + self._offsets[sources]
        for source in self._carried.keys() & set(np.unique(sources).tolist()):
            from_end = taken - self._shuffles[source].carried_end
            chosen = (sources == source) & (from_end < 0)
            rows[chosen] = self._carried[source][from_end[chosen]]
            is_usual &= ~chosen
        for source in np.unique(sources[is_usual & (taken < 0)]).tolist():
            chosen = is_usual & (sources == source) & (taken < 0)
            # The remainder of a source that has changed since is gone, and a lookup refuses it.
            samples = self._remainders.get(self._shuffles[source].remainder)
            rows[chosen] = 0 if samples is None else samples[taken[chosen]]
            is_usual &= ~chosen
        rows[is_usual], seeds[is_usual] = self._locate_in_passes(sources[is_usual], draws[is_usual])
        return rows, seeds

    def _locate_in_passes(self, sources: Ints, draws: Ints) -> tuple[Ints, Keys]:
        """Do the work of `locate` for sources that give all their samples equally often."""
        taken = draws + self._offsets[sources]
        seeds, is_later = self._seeds[sources], taken >= self._covered[sources]
        if not is_later.any():
            return self._locate_within(sources, taken), seeds
        rows, is_within = np.empty_like(taken), ~is_later
        if is_within.any():
            rows[is_within] = self._locate_within(sources[is_within], taken[is_within])
        rows[is_later], seeds[is_later] = self._locate_later(sources[is_later], taken[is_later])
        return rows, seeds

    def _locate_within(self, sources: Ints, taken: Ints) -> Ints:
        """Locate samples that their source's spec covers."""
        is_shuffled = self._kinds[sources] == Kind.SHUFFLED
        if is_shuffled.all():
            return self._locate_shuffled(sources, taken)
        sizes = self._sizes[sources]
        rows = (self._starts[sources] + taken) % sizes
        is_partial = taken >= self._covered[sources] // sizes * sizes
        for subset, chosen in self._subsets(sources, is_partial):
            rows[chosen] = subset(taken[chosen] % sizes[chosen])
        rows[is_shuffled] = self._locate_shuffled(sources[is_shuffled], taken[is_shuffled])
        return rows

    def _locate_shuffled(self, sources: Ints, taken: Ints) -> Ints:
        """Locate samples that a spec of the kind `SHUFFLED` covers."""
        sizes = self._sizes[sources]
        passes, indices = np.divmod(taken, sizes)
        pass_sizes = np.minimum(sizes, self._covered[sources] - passes * sizes)
        keys = hashed(self._pass_keys[sources], passes)
        rows, is_partial = permute(indices, pass_sizes, keys), pass_sizes < sizes
        partial, sizes = sources[is_partial], sizes[is_partial]
        in_base = (self._starts[partial] + rows[is_partial]) % sizes
        rows[is_partial] = permute(in_base, sizes, self._base_keys[partial])
        if self._in_blocks:
            starts = self._starts[sources]
            for block_pass, chosen in self._block_passes(sources, starts, pass_sizes, keys):
                rows[chosen] = block_pass(indices[chosen])
        return rows

    def _locate_later(self, sources: Ints, taken: Ints) -> tuple[Ints, Keys]:
        """Locate samples beyond their source's spec, and give their packing seeds."""
        sizes, later_keys = self._sizes[sources], self._later_keys[sources]
        since, rests = taken - self._covered[sources], self._rests[sources]
        # The rest of the base permutation is pass -1.
        passes, rows = np.divmod(since - rests, sizes)
        is_rest = passes < 0
        indices = np.where(is_rest, since, rows)
        keys = np.where(is_rest, self._base_keys[sources], hashed(later_keys, passes))
        is_shuffled = np.where(is_rest, self._kinds[sources] == Kind.SHUFFLED, later_keys != 0)
        rows[is_shuffled] = permute(rows[is_shuffled], sizes[is_shuffled], keys[is_shuffled])
        if self._in_blocks:
            counts, shuffling = np.where(is_rest, rests, sizes), np.where(is_shuffled, sources, -1)
            for block_pass, chosen in self._block_passes(shuffling, sizes - counts, counts, keys):
                rows[chosen] = block_pass(indices[chosen])
        for subset, chosen in self._subsets(sources, is_rest, is_rest=True):
            rows[chosen] = subset(since[chosen])
        return rows, np.where(is_rest, np.uint64(0), _packing_seeds(later_keys, passes))

    def _block_passes(
        self, sources: Ints, starts: Ints, counts: Ints, keys: Keys
    ) -> Iterator[tuple[IndexMap, Mask]]:
        """Yield each pass over a source that is read on demand, and which draws belong to it."""
        for source in self._in_blocks.keys() & set(np.unique(sources).tolist()):
            is_own, base_key = sources == source, int(self._base_keys[source])
            for key in np.unique(keys[is_own]):
                chosen = is_own & (keys == key)
                first = chosen.argmax()
                start, count = int(starts[first]), int(counts[first])
                yield self._in_blocks[source].block_pass(start, count, base_key, int(key)), chosen

    def _subsets(
        self, sources: Ints, wanted: Mask, *, is_rest: bool = False
    ) -> Iterator[tuple[IndexMap, Mask]]:
        """Yield the subset of each `SUBSET_IN_ORDER` source, and which wanted draws are its own.

        With `is_rest`, the subset's complement is given in its place.
        """
        wanted = wanted & (self._kinds[sources] == Kind.SUBSET_IN_ORDER)
        for source in np.unique(sources[wanted]).tolist():
            size, key = int(self._sizes[source]), int(self._base_keys[source])
            count, chosen = int(self._covered[source]) % size, wanted & (sources == source)
            if order := self._in_blocks.get(source):
                start, end = (count, size) if is_rest else (0, count)
                yield order.in_order(start, end, key), chosen
            else:
                subset = Subset(size, count, key)
                yield subset.rest() if is_rest else subset, chosen


def _rest_of_base(starts: Ints, covered: Ints, sizes: Ints) -> Ints:
    """Return how many samples of the base permutation follow the slice of each shuffle spec."""
    return np.where(covered > 0, -(starts + covered) % sizes, sizes - starts)


def _packing_seeds(later_keys: Keys, passes: Ints) -> Keys:
    """Return the packing seed of each pass that follows the base permutation. It is never 0."""
    return hashed(~later_keys, passes) | np.uint64(1)


def _keys(values: Sequence[int]) -> Keys:
    return np.array(values, dtype=np.uint64)
