"""Which sample stands at each position of an epoch.

An `OrderSinceChange` is the order from one change on, as if no other came. It has an `EpochOrder`
for each epoch, which mixes the schedule's counts and maps each draw to a sample. `Positions` joins
those of one epoch across the changes that lie in it.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from fractions import Fraction
from functools import cached_property
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from lightning_sampling.order.history import Change, SourceProgress
from lightning_sampling.order.integers import MAX_SIZE, Ints, Keys, ints, make_key
from lightning_sampling.order.interleave import Interleave
from lightning_sampling.order.schedule import Schedule, ScheduleStart
from lightning_sampling.order.shuffles import (
    NO_SHUFFLE,
    Shuffles,
    SourceOrders,
    continue_shuffle,
    shuffle_for_epoch,
)
from lightning_sampling.order.spec import MixtureSpec

_OWED_DECIMALS = 6


class Samples(NamedTuple):
    """Some samples, with one entry for each in every array."""

    sources: Ints
    draws: Ints
    rows: Ints
    """Each sample's number among the training samples of its source."""
    packing_seeds: Keys


class OrderSinceChange:
    """The order from one change on, or from the start of the run, as if no other change came.

    Args:
        names: The names of all sources, by their numbers. The spec may have only some of them.

    Attributes:
        numbers: The numbers of the spec's sources, in the order of their names.
    """

    def __init__(
        self,
        spec: MixtureSpec,
        change: Change | None,
        names: Sequence[str],
        own_orders: SourceOrders,
    ) -> None:
        self.spec, self.change, self.names, self.own_orders = spec, change, names, own_orders
        self._progress = change.progress if change else {}
        if change is None:
            self.schedule = Schedule(spec)
        else:
            drawn = [self._progress[n].drawn if n in self._progress else 0 for n in spec.sources]
            self.schedule = Schedule(spec, change.start, change.reweighted, drawn, change.owed)
        numbers = {name: number for number, name in enumerate(names)}
        self.numbers = ints([numbers[name] for name in spec.sources])
        self._latest: EpochOrder | None = None

    def epoch_order(self, epoch: int) -> "EpochOrder":
        """Return the order of one epoch."""
        if self._latest is None or self._latest.epoch != epoch:
            self._latest = EpochOrder(self, epoch)
        return self._latest

    def by_source_number(self, counts: Sequence[int] | Ints) -> Ints:
        """Turn one count for each of the spec's sources into one for each of `names`."""
        result = np.zeros(len(self.names), np.int64)
        result[self.numbers] = counts
        return result

    def progress_at(self, epoch: int) -> dict[str, SourceProgress]:
        """Return how far each source has come at the start of an epoch, or at the change in it."""
        schedule, is_first = self.schedule, epoch == self.schedule.start.epoch
        result = {
            name: progress if is_first else progress.in_next_epoch()
            for name, progress in self._progress.items()
        }
        counts, totals = schedule.epoch_counts(epoch).tolist(), schedule.counts_before(epoch)
        sources = self.spec.sources.items()
        for (name, source), count, earlier in zip(sources, counts, totals, strict=True):
            if source.row_order and not (is_first and schedule.start.position):
                earlier += result[name].shuffle.offset if name in result else 0
                shuffle, drawn = shuffle_for_epoch(self.spec, name, epoch, count, earlier), 0
            elif name in result and (is_first or source.resample == "rotate"):
                _, shuffle, drawn = result[name]
                if earlier:
                    shuffle = shuffle._replace(offset=shuffle.offset + earlier)
            else:
                shuffle, drawn = shuffle_for_epoch(self.spec, name, epoch, count, earlier), 0
            result[name] = SourceProgress(source.order_identity, shuffle, drawn)
        return result

    def make_change(
        self,
        epoch: int,
        position: int,
        drawn: Ints,
        spec: MixtureSpec,
        reweighted: Mapping[str, float],
        *,
        ends_epoch: bool = False,
        renamed: Mapping[str, str] = {},
        remainders: Mapping[str, int | None] = {},
        length: int | None = None,
        waiting: Mapping[str, Sequence[int]] = {},
    ) -> Change:
        """Return the change that goes on from a point under another spec or other weights.

        Args:
            drawn: How many draws each source has had in the epoch up to that point.
            ends_epoch: Whether to give up the rest of the epoch, and go on with the next.
            renamed: The earlier name of each source that is to go on under another.
            remainders: The key of the remainder with which each repacked source is to begin, or
                None for one whose samples are the same rows as before, and which keeps its place.
            length: The samples that an epoch which has begun is to have, in place of its own.
            waiting: Each source's samples that the change takes out of an open window.
        """
        progress, owed = dict(self.epoch_order(epoch).progress), self._owed_after(epoch, drawn)
        carried = {}
        for name, count in zip(self.names, drawn.tolist(), strict=True):
            if name in progress:
                shuffle, carried[name] = progress[name].shuffle.without_carried(count)
                progress[name] = progress[name]._replace(shuffle=shuffle, drawn=count)
        new_names = {
            before: name
            for name, before in renamed.items()
            if before in self.spec.sources and name not in self.spec.sources
        }
        progress, owed, carried, waiting = (
            _rename(values, new_names) for values in (progress, owed, carried, waiting)
        )
        for name, samples in waiting.items():
            carried[name] = [*samples, *carried[name]]
        if ends_epoch:
            epoch, position = epoch + 1, 0
            progress = {name: each.in_next_epoch() for name, each in progress.items()}

        length = (length or self.schedule.length(epoch)) if position else spec.epoch_size
        start = ScheduleStart(epoch, position, self.schedule.first_sample(epoch), length)
        schedule = Schedule(spec, start, reweighted)
        weights = schedule.source_weights(0)
        owed = {name: samples for name, samples in owed.items() if weights.get(name)}
        if position and self._keeps_counts(spec, schedule, new_names):
            stages = len(schedule.shares_from(start.point))
            left = self.epoch_order(epoch).counts_left(drawn, stages)
            start = start._replace(kept_counts=[_rename(counts, new_names) for counts in left])
        for name, key in remainders.items():
            if key is None:
                progress[name] = progress[name]._replace(identity=spec.sources[name].order_identity)
                continue
            carried[name] = []  # The remainder has them.
            count, size = progress[name].drawn, len(self.own_orders.remainders[key])
            shuffle = shuffle_for_epoch(spec, name, epoch, 0, 0)
            shuffle = shuffle._replace(offset=-count - size, remainder=key)
            progress[name] = SourceProgress(spec.sources[name].identity, shuffle, count)
        schedule = Schedule(spec, start, reweighted, owed=owed)
        progress = _continue_sources(progress, carried, spec, schedule)
        return Change(start, 0, reweighted, progress, owed)

    def _keeps_counts(
        self, spec: MixtureSpec, schedule: Schedule, new_names: Mapping[str, str]
    ) -> bool:
        """Return whether another spec leaves the shares of the epoch under way as they are.

        In mid-epoch a source may be several batches ahead of its share or behind it. To share the
        rest out afresh would make that lasting, though nobody asked for other counts. Quotas need
        whole batches, and so are always shared out afresh.
        """
        if spec == self.spec or "quota" in (spec.batching, self.spec.batching):
            return False
        point = schedule.start.point
        if schedule.start.length != self.schedule.length(schedule.start.epoch):
            return False
        before = self.schedule.shares_from(point)
        return schedule.shares_from(point) == [(at, _rename(of, new_names)) for at, of in before]

    def _owed_after(self, epoch: int, drawn: Ints) -> dict[str, float]:
        """Return what each source has had too little of, once an epoch has drawn this much.

        Each change rounds the rest of its epoch anew. If nothing were carried over, frequent
        changes would round a small source's samples away. The epochs that lie whole between two
        changes add nothing.
        """
        if self.change is None:
            return {}
        schedule, first, names = self.schedule, self.schedule.start.epoch, self.spec.sources
        given = {
            first: schedule.epoch_counts(first),
            epoch: (drawn - self.epoch_order(epoch).drawn)[self.numbers],
        }
        owed = [Fraction(repr(self.change.owed.get(name, 0))) for name in names]
        for number, counts in given.items():
            columns = owed, schedule.exact_counts_in(number, int(counts.sum())), counts.tolist()
            owed = [before + due - count for before, due, count in zip(*columns, strict=True)]
        rounded = (float(round(samples, _OWED_DECIMALS)) for samples in owed)
        return {name: samples for name, samples in zip(names, rounded, strict=True) if samples}


def _rename(values: Mapping[str, Any], new_names: Mapping[str, str]) -> dict[str, Any]:
    kept = {name: value for name, value in values.items() if name not in new_names}
    return kept | {new: values[name] for name, new in new_names.items() if name in values}


def _continue_sources(
    before: Mapping[str, SourceProgress],
    carried: Mapping[str, Sequence[int]],
    spec: MixtureSpec,
    schedule: Schedule,
) -> dict[str, SourceProgress]:
    """Return the progress that a change saves, so that each source goes on where it was.

    A source with no saved progress gets a fresh shuffle in each epoch. That is left to happen where
    it repeats nothing early. `carried` has the samples that each source is to give first.
    """
    epoch, position = schedule.start.point
    in_whole_passes = set() if position else _sources_in_whole_passes(spec, schedule)
    progress, carried = dict(before), dict(carried)
    for name, source in spec.sources.items():
        identity, shuffle, drawn = progress.pop(name, None) or (None, NO_SHUFFLE, 0)
        rotates = source.resample == "rotate"
        if identity != source.order_identity or source.row_order:
            carried.pop(name, None)
        if identity != source.order_identity:
            offset = shuffle.offset if source.row_order else -drawn
            shuffle = shuffle_for_epoch(spec, name, epoch, 0, 0)._replace(offset=offset)
        if source.row_order:
            progress[name] = SourceProgress(source.order_identity, shuffle, drawn)
            continue
        if rotates and not shuffle.offset + drawn:
            # Nothing was taken yet, and the slice might lie across the end of the base permutation.
            shuffle = shuffle._replace(size=0)
        taken, size = shuffle.offset + drawn, source.size or MAX_SIZE
        ends_pass = taken >= shuffle.size and not (shuffle.start + taken) % size
        ends_pass &= not carried.get(name)
        if (position or rotates) and not (ends_pass and name in in_whole_passes):
            shuffle = continue_shuffle(shuffle, spec, name, drawn)
            progress[name] = SourceProgress(source.identity, shuffle, drawn)
    return {
        name: each._replace(shuffle=each.shuffle.with_carried(each.drawn, carried.get(name, ())))
        for name, each in progress.items()
    }


def _sources_in_whole_passes(spec: MixtureSpec, schedule: Schedule) -> set[str]:
    """Return the names of the sources of which every epoch takes only whole passes."""
    sizes = ints([source.size or MAX_SIZE for source in spec.sources.values()])
    is_whole = np.all(
        [schedule.epoch_counts(epoch) % sizes == 0 for epoch in schedule.boundary_epochs], axis=0
    )
    return set(compress(spec.sources, is_whole))


class EpochOrder:
    """The part of one epoch that follows a change, or all of a later epoch.

    Attributes:
        start: The position at which this part begins.
        size: The position at which the epoch ends.
        progress: How far each source has come at `start`, by its name.
        drawn: Each source's draws before `start`.
        counts_by_stage: Each source's count from `start` on, with one row for each stage.
        counts: Each source's count in the whole epoch.
    """

    def __init__(self, since_change: OrderSinceChange, epoch: int) -> None:
        self.order_since_change, self.epoch, schedule = since_change, epoch, since_change.schedule
        self.progress = since_change.progress_at(epoch)
        _, self.start = max(schedule.start.point, (epoch, 0))
        by_stage = schedule.counts_by_stage(epoch)
        self.counts_by_stage = np.stack(
            [since_change.by_source_number(counts) for counts in by_stage]
        )
        self._progress = [self.progress.get(name) for name in since_change.names]
        self.drawn = ints([progress.drawn if progress else 0 for progress in self._progress])
        self.counts = ints(self.drawn + self.counts_by_stage.sum(axis=0))
        self.size = self.start + int(self.counts_by_stage.sum())

    def counts_left(self, drawn: Ints, stages: int) -> list[dict[str, int]]:
        """Return what each source still has to give in each of the epoch's last stages."""
        until_ends = self.drawn + self.counts_by_stage.cumsum(axis=0)[-stages:] - drawn
        by_stage = np.diff(np.maximum(until_ends, 0), axis=0, prepend=0).tolist()
        return [
            {
                name: count
                for name, count in zip(self.order_since_change.names, counts, strict=True)
                if count
            }
            for counts in by_stage
        ]

    def interleave(self, counts: Ints, *label: int | str) -> Interleave:
        """Return this epoch's mix of some counts. `label` sets it apart from the epoch's others."""
        spec = self.order_since_change.spec
        varying = (spec.seed, self.epoch) if spec.shuffle else ()
        label = (*label, "from", self.start) if self.start else label
        return Interleave(
            counts, make_key(*varying, "interleave", *label), self.order_since_change.numbers
        )

    @cached_property
    def shuffles(self) -> Shuffles:
        """The map from each source's draws in this epoch to its samples."""
        sources = self.order_since_change.spec.sources
        shuffles = [progress.shuffle if progress else NO_SHUFFLE for progress in self._progress]
        sizes = [
            sources[name].size if name in sources else 1 for name in self.order_since_change.names
        ]
        return Shuffles(shuffles, sizes, self.order_since_change.own_orders)


class StageMixes:
    """One interleave for each stage that an epoch touches, laid end to end.

    Each is made when it is first needed, so that a step costs the same with any number of stages.

    Attributes:
        starts: The position at which each stage begins, and then the end.
    """

    def __init__(self, order: EpochOrder, counts_by_stage: Ints, *label: int) -> None:
        self._order, self._counts, self._label = order, counts_by_stage, label
        self._interleaves: dict[int, Interleave] = {}
        self.starts = sums_before(counts_by_stage.sum(axis=1))

    def __getitem__(self, stage: int) -> Interleave:
        if stage not in self._interleaves:
            counts = self._counts[stage]
            self._interleaves[stage] = self._order.interleave(counts, stage, *self._label)
        return self._interleaves[stage]

    def locate(self, positions: Ints) -> tuple[Ints, Ints, Ints]:
        """Return each position's stage, its source, and that source's draw within the stage."""
        stages, sources, draws = (np.empty_like(positions) for _ in range(3))
        for stage, chosen, inside in group_by_stage(self.starts, positions):
            stages[chosen] = stage
            sources[chosen], draws[chosen] = self[stage].locate(inside)
        return stages, sources, draws

    def before(self, position: int) -> tuple[int, Ints]:
        """Return a position's stage, and each source's draws before it within that stage."""
        stage = int(self.starts[:-1].searchsorted(position, "right")) - 1
        inside = min(position, self.starts[-1]) - self.starts[stage]
        return stage, self[stage].before(inside)


def sums_before(counts: Ints) -> Ints:
    """Return the sum of the rows before each row, and then that of all rows."""
    return ints(np.cumsum(np.insert(counts, 0, 0, axis=0), axis=0))


def group_by_stage(starts: Ints, positions: Ints) -> Iterator[tuple[int, Ints, Ints]]:
    """Yield each stage that has any of the positions, their indices, and where in it they lie."""
    stages = starts[:-1].searchsorted(positions, "right") - 1
    for stage in np.flatnonzero(np.bincount(stages)).tolist():
        chosen = np.flatnonzero(stages == stage)
        yield stage, chosen, positions[chosen] - starts[stage]


class _MixedOrder:
    """An `EpochOrder` whose sources are mixed sample by sample."""

    def __init__(self, order: EpochOrder) -> None:
        self.order = order
        self._first_draws = order.drawn + sums_before(order.counts_by_stage)
        self._mixes = StageMixes(order, order.counts_by_stage)

    def locate(self, positions: Ints) -> Samples:
        stages, sources, draws = self._mixes.locate(positions - self.order.start)
        draws += self._first_draws[stages, sources]
        return Samples(sources, draws, *self.order.shuffles.locate(sources, draws))

    def before(self, position: int) -> Ints:
        stage, draws = self._mixes.before(position - self.order.start)
        return ints(self._first_draws[stage] + draws)


class Positions:
    """An epoch's samples by position, across all changes in that epoch.

    Args:
        order_at: Returns the order that is in force at a position.
    """

    def __init__(self, order_at: Callable[[int], EpochOrder]) -> None:
        self._order_at = order_at
        self._latest: _MixedOrder | None = None

    def locate(self, positions: Ints) -> Samples:
        """Return the samples at some ascending positions."""
        found = []
        while len(positions):
            mixed = self._mixed_at(int(positions[-1]))
            first = positions.searchsorted(mixed.order.start)
            found.append(mixed.locate(positions[first:]))
            positions = positions[:first]
        nothing = Samples(ints([]), ints([]), ints([]), np.zeros(0, np.uint64))
        return Samples(*map(np.concatenate, zip(nothing, *found[::-1], strict=True)))

    def before(self, position: int) -> Ints:
        """Return each source's number of draws before a position."""
        return self._mixed_at(position).before(position)

    def _mixed_at(self, position: int) -> _MixedOrder:
        order = self._order_at(position)
        if self._latest is None or order is not self._latest.order:
            self._latest = _MixedOrder(order)
        return self._latest
