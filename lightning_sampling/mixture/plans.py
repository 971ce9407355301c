"""What a loader goes through: some opened sources, and a batcher over them for any layout.

A plan joins the order, which knows only names and numbers, to the sources of the present config.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import partial
from typing import TypeVar

import numpy as np

from lightning_sampling.mixture.mixture import Mixture
from lightning_sampling.order.batchers import (
    Batcher,
    Cursor,
    MixedBatcher,
    PerSourceBatcher,
    QuotaBatcher,
    TrainingBatcher,
)
from lightning_sampling.order.buckets import BucketBatcher
from lightning_sampling.order.epochs import EpochOrder, OrderSinceChange, Positions, Samples
from lightning_sampling.order.evaluation import BucketedEvaluation, EvaluationBatcher
from lightning_sampling.order.history import History
from lightning_sampling.order.integers import Ints, Keys
from lightning_sampling.order.layout import Layout, global_batches
from lightning_sampling.order.log import unpack_ascending
from lightning_sampling.order.shuffles import Mask, SourceOrders
from lightning_sampling.order.sorting import Floats
from lightning_sampling.order.spec import MixtureSpec
from lightning_sampling.order.stage_sizes import StagedBatcher, list_batch_sizes
from lightning_sampling.sources.source import Source

K = TypeVar("K")
T = TypeVar("T")

_MOST_CACHED = 6


class Plan(ABC):
    """The samples of one role.

    Attributes:
        role: `train`, `val`, `test` or `predict`.
        sources: The sources, by their numbers in the mixture.
        size: The number of samples in an epoch.
    """

    def __init__(self, role: str, sources: Mapping[int, Source], size: int) -> None:
        self.role, self.sources, self.size = role, sources, size

    @abstractmethod
    def batcher(self, layout: Layout, cursor: Cursor) -> Batcher:
        """Return the steps from a cursor to the end of its epoch."""


class TrainingPlan(Plan):
    """The training order under any history. `sources` are those that the config itself draws on.

    Attributes:
        repeats_first_epoch: Whether every epoch has the first one's batches, for `overfit_batches`.
        unchanged: The history of a run that has only had this config.
    """

    def __init__(self, mixture: Mixture, repeats_first_epoch: bool = False) -> None:
        super().__init__("train", mixture.sources("train"), mixture.counts.epoch_size)
        self.mixture, self.repeats_first_epoch = mixture, repeats_first_epoch
        self.unchanged = History((mixture.spec,))
        self._batchers: dict[tuple[Layout, Cursor], TrainingBatcher] = {}
        self._orders: dict[tuple[History, int], OrderSinceChange] = {}

    def history(self, cursor: Cursor) -> History:
        return cursor.history or self.unchanged

    def order_since_change(self, cursor: Cursor) -> OrderSinceChange:
        """Return the order that is in force at a cursor."""
        history = self.history(cursor)
        return self.order_after_changes(history, history.count_until(cursor.point))

    def order_after_changes(self, history: History, changes: int) -> OrderSinceChange:
        """Return the order that is in force after a history's first `changes` changes."""
        return _cached(self._orders, (history, changes), partial(self._new_order, history, changes))

    def batcher(self, layout: Layout, cursor: Cursor) -> TrainingBatcher:
        return _cached(self._batchers, (layout, cursor), partial(self._new_batcher, layout, cursor))

    def positions(self, cursor: Cursor) -> Positions:
        """Return the samples of a cursor's epoch by their positions."""
        return Positions(partial(self._order_at, cursor))

    def locate_waiting(self, cursor: Cursor) -> tuple[Ints, Samples]:
        """Return the positions that still wait in a cursor's window, and their samples."""
        places = unpack_ascending(cursor.window.positions if cursor.window else "")
        return places, self.positions(cursor).locate(places)

    def sources_at(self, cursor: Cursor) -> Mapping[int, Source]:
        """Return the sources that may be drawn on from a cursor on, by their numbers."""
        since_change = self.order_since_change(cursor)
        if not since_change.change:
            return self.sources
        if cursor.window:
            # It may hold samples of a source that the change has turned off.
            return self.mixture.trainable
        stages = map(since_change.spec.groups.spread, since_change.schedule.weights)
        weighted = {name for weights in stages for name in weights if weights[name]}
        return {
            number: source
            for number, source in self.mixture.trainable.items()
            if number in self.sources or source.name in weighted
        }

    def steps(self, layout: Layout, cursor: Cursor) -> int:
        """Return the number of steps in the whole of a cursor's epoch."""
        batcher = self.batcher(layout, cursor)
        if batcher.steps_before is not None:
            return batcher.steps_before + batcher.count
        return self.batcher(layout, cursor.at_epoch(cursor.epoch)).count

    def batch_idx(self, layout: Layout, cursor: Cursor) -> int:
        """Return the `batch_idx` of the first step after a cursor."""
        batcher = self.batcher(layout, cursor)
        if batcher.steps_before is not None:
            return batcher.steps_before
        return self.steps(layout, cursor) - batcher.count

    def is_resized(self, cursor: Cursor) -> bool:
        """Return whether a change has given a cursor's epoch another length than it began with."""
        then, now = map(self.order_since_change, (cursor.at_epoch(cursor.epoch), cursor))
        return then.schedule.length(cursor.epoch) != now.schedule.length(cursor.epoch)

    def batch_size_at(self, layout: Layout, cursor: Cursor) -> int:
        """Return the batch size of the first step after a cursor, without any repeats."""
        if not layout.stage_sizes:
            return layout.batch_size
        return list_batch_sizes(layout, cursor, self.order_since_change(cursor).schedule)[0][1]

    def most_left_out(self, layout: Layout) -> Ints:
        """Return, for each source, how many of its last draws in any epoch may be in no step."""
        order = self.order_since_change(Cursor())
        if self.mixture.config.batching != "per_source":
            # Only cutting a whole epoch would tell what `max_total` leaves, which is seldom any.
            has_max_total = layout.buckets and layout.buckets.max_total
            rest = 0 if has_max_total else self.batcher(layout, Cursor()).left_out
            return np.full(len(order.names), rest)
        sizes = global_batches(layout.sizes_key, order.spec.parents(order.spec.sources))
        most = np.zeros(len(order.numbers), np.int64)
        for epoch in order.schedule.boundary_epochs:
            by_stage = np.stack(order.schedule.counts_by_stage(epoch))
            rests = by_stage % sizes
            lost = np.where(rests < layout.smallest_of(sizes), rests, 0)
            # What an earlier stage loses lies among the draws, and so all of them are in doubt.
            most = np.maximum(most, np.where(lost[:-1].any(axis=0), by_stage.sum(axis=0), lost[-1]))
        return order.by_source_number(most)

    def describe_untrained_sources(self, layout: Layout) -> dict[str, str]:
        """Return a message for each source whose batches are all too short to run."""
        if self.mixture.config.batching != "per_source":
            return {}
        counts = self.mixture.counts
        fix = "drop_last: false" if layout.drop_last else "fewer ranks"
        most = np.max([stage.counts for stage in counts.stages], axis=0).tolist()
        sizes = global_batches(layout.sizes_key, self.mixture.spec.parents(counts.names))
        return {
            name: f"sources.{name}: is never trained on. Under batching: per_source a batch needs "
            f"{least:,} of its samples, and an epoch has {count:,}. Raise its "
            f"fraction or weight, or use {fix}."
            for name, count, least in zip(
                counts.names, most, layout.smallest_of(sizes), strict=True
            )
            if 0 < count < least
        }

    def _new_order(self, history: History, changes: int) -> OrderSinceChange:
        change = history.changes[changes - 1] if changes else None
        spec = history.specs[change.spec_number if change else 0]
        names = self._number_sources(history, spec)
        in_blocks, row_orders = {}, {}
        for number, source in self.mixture.trainable.items():
            then, now = spec.sources.get(names[number]), self.mixture.spec.sources[source.name]
            # A source that has changed since has other blocks, and a lookup refuses its steps.
            if then and then.identity == now.identity:
                if row_order := self.mixture.find_row_order(source, then.row_order):
                    row_orders[number] = row_order
                elif source.order and not then.row_order:
                    in_blocks[number] = source.order
        own_orders = SourceOrders(in_blocks, row_orders, self.mixture.remainders)
        return OrderSinceChange(spec, change, names, own_orders)

    def _number_sources(self, history: History, spec: MixtureSpec) -> list[str]:
        """Return the names of all sources that a run has had, by their numbers under one spec.

        Those that have left the config come last. One that has only been renamed has its present
        number, so that the samples which it has in an open window can still be read.
        """
        known = (name for each in history.specs for name in each.sources)
        names = list(dict.fromkeys([*self.mixture.names, *known]))
        later_names = {
            (now.seed_name or name, now.identity): name
            for name, now in self.mixture.spec.sources.items()
            if name not in spec.sources
        }
        for name, then in spec.sources.items():
            later = later_names.get((then.seed_name or name, then.identity))
            if later and name not in self.mixture.opened:
                old, new = names.index(name), names.index(later)
                names[old], names[new] = later, name
        return names

    def _new_batcher(self, layout: Layout, cursor: Cursor) -> TrainingBatcher:
        if layout.stage_sizes:
            sizes = list_batch_sizes(layout, cursor, self.order_since_change(cursor).schedule)
            return StagedBatcher(layout, cursor, sizes, self._new_batcher_of_one_size)
        batcher = self._new_batcher_of_one_size(layout, cursor)
        if batcher.steps_before is None and self.is_resized(cursor):
            # The steps so far no longer follow from those of a whole epoch, so they are counted.
            return StagedBatcher(layout, cursor, [(0, layout.batch_size)], lambda *_: batcher)
        return batcher

    def _new_batcher_of_one_size(self, layout: Layout, cursor: Cursor) -> TrainingBatcher:
        order_at = partial(self._order_at, cursor)
        order = order_at(cursor.position)
        batching = order.order_since_change.spec.batching
        if batching == "quota":
            return QuotaBatcher(order, layout, cursor)
        if batching == "per_source" and not cursor.window:
            return PerSourceBatcher(order, layout, cursor)
        if batching == "mixed" and not (cursor.window or layout.buckets):
            return MixedBatcher(order_at, layout, cursor)
        lengths_of, rule = partial(_lengths_of, self.mixture.trainable), self.mixture.batch_rule
        values_of = rule.values_of if rule else _values_of_rows
        return BucketBatcher(order_at, layout, cursor, lengths_of, values_of)

    def _order_at(self, cursor: Cursor, position: int) -> EpochOrder:
        """Return the order that is in force at some position of a cursor's epoch."""
        epoch = 0 if self.repeats_first_epoch else cursor.epoch
        return self.order_since_change(Cursor(epoch, position, history=cursor.history)).epoch_order(
            epoch
        )


class EvaluationPlan(Plan):
    """Every sample of some sources once, in the same batches each time.

    Args:
        per_source: Whether each batch holds a single source.
        interleaved: Whether to mix the sources, so that the first few batches have them all.
    """

    def __init__(
        self, role: str, sources: Mapping[int, Source], per_source: bool, interleaved: bool
    ) -> None:
        self._per_source, self._interleaved = per_source, interleaved
        self._batchers: dict[Layout, Batcher] = {}
        self._sizes = np.zeros(max(sources, default=0) + 1, np.int64)
        self._sizes[list(sources)] = [source.size or 0 for source in sources.values()]
        super().__init__(role, sources, int(self._sizes.sum()))

    def batcher(self, layout: Layout, cursor: Cursor) -> Batcher:
        return _cached(self._batchers, layout, partial(self._new_batcher, layout))

    def _new_batcher(self, layout: Layout) -> Batcher:
        numbers = range(len(self._sizes))
        parents = [self.sources[n].parent if n in self.sources else "" for n in numbers]
        own = global_batches(layout.sizes_key, parents) if self._per_source else None
        if not layout.buckets:
            return EvaluationBatcher(self._sizes, layout, own, interleaved=self._interleaved)
        lengths_of = partial(_lengths_of, self.sources)
        return BucketedEvaluation(
            self._sizes, layout, own, lengths_of, interleaved=self._interleaved
        )


def _lengths_of(sources: Mapping[int, Source], numbers: Ints, rows: Ints) -> Floats:
    """Return the length of each sample, given its source's number and its number in that source.

    The lengths of a source that has changed or left the config are wrong, and a lookup refuses the
    steps that depend on them.
    """
    lengths, by_source = np.zeros(len(rows)), numbers.argsort(kind="stable")
    if not len(rows):
        return lengths
    for chosen in np.split(by_source, np.flatnonzero(np.diff(numbers[by_source])) + 1):
        source = sources.get(int(numbers[chosen[0]]))
        if source and source.lengths:
            lengths[chosen] = source.lengths.values.take(rows[chosen], mode="clip")
    return lengths


def _values_of_rows(numbers: Ints, rows: Ints) -> tuple[Keys, Mask]:
    """Stand in for a batch rule that has left the config. A lookup refuses the steps it cuts."""
    return np.arange(len(rows), dtype=np.uint64)[:, None], np.ones(len(rows), bool)


def _cached(cache: dict[K, T], key: K, make: Callable[[], T]) -> T:
    """Return a key's value from a small cache of the most recently used, or make it.

    `lru_cache` on a method would keep the plan alive, and could not be pickled with it.
    """
    value = cache.pop(key, None) or make()
    if len(cache) >= _MOST_CACHED:
        cache.pop(next(iter(cache)), None)
    cache[key] = value
    return value
