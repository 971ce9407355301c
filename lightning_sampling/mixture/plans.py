"""What a loader goes through: some sources, and a batcher over them for any layout."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import partial
from typing import TypeVar

import numpy as np

from lightning_sampling.mixture.mixture import Mixture
from lightning_sampling.plan.batchers import (
    Batcher,
    Cursor,
    MixedBatcher,
    PerSourceBatcher,
    Positions,
    TrainingBatcher,
)
from lightning_sampling.plan.buckets import BucketBatcher
from lightning_sampling.plan.evaluation import BucketedEvaluation, EvaluationBatcher
from lightning_sampling.plan.history import History
from lightning_sampling.plan.integers import Ints
from lightning_sampling.plan.layout import Layout, global_batches
from lightning_sampling.plan.order import Course, EpochOrder
from lightning_sampling.plan.quota import QuotaBatcher
from lightning_sampling.plan.sorting import Floats
from lightning_sampling.sources.source import Source

K = TypeVar("K")
T = TypeVar("T")

_MOST_KEPT = 6


class Plan(ABC):
    def __init__(self, role: str, sources: Mapping[int, Source], size: int) -> None:
        self.role, self.sources, self.size = role, sources, size

    @abstractmethod
    def batcher(self, layout: Layout, cursor: Cursor) -> Batcher: ...


def _lengths_in(sources: Mapping[int, Source], numbers: Ints, rows: Ints) -> Floats:
    """A source that has left the config has none, and a lookup refuses its steps."""
    lengths, order = np.zeros(len(rows)), numbers.argsort(kind="stable")
    for chosen in np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1) if len(rows) else ():
        source = sources.get(int(numbers[chosen[0]]))
        if source and source.lengths:
            lengths[chosen] = source.lengths.values.take(rows[chosen], mode="clip")
    return lengths


class TrainingPlan(Plan):
    """`sources` are those that the config draws on, and a change may add others.

    `repeats_first_epoch` serves `overfit_batches`, which wants the same batches every time.
    """

    def __init__(self, mixture: Mixture, repeats_first_epoch: bool = False) -> None:
        super().__init__("train", mixture.sources("train"), mixture.counts.epoch_size)
        self.mixture, self.repeats_first_epoch = mixture, repeats_first_epoch
        self.unchanged = History((mixture.terms,))
        self._batchers: dict[tuple[Layout, Cursor], TrainingBatcher] = {}
        self._courses: dict[tuple[History, int], Course] = {}

    def history(self, cursor: Cursor) -> History:
        return cursor.history or self.unchanged

    def course(self, cursor: Cursor) -> Course:
        """That in force at a cursor."""
        history = self.history(cursor)
        return self.course_after(history, history.count_until(cursor.point))

    def course_after(self, history: History, changes: int) -> Course:
        """Sources that are no longer in the config are numbered after the others."""

        def make() -> Course:
            change = history.changes[changes - 1] if changes else None
            known = (name for terms in history.terms for name in terms.sources)
            names = list(dict.fromkeys([*self.mixture.names, *known]))
            terms, now = history.terms[change.terms if change else 0], self.mixture.terms.sources
            # A source that has changed since has other blocks, and a lookup refuses its steps.
            in_blocks = {
                number: source.order
                for number, source in self.mixture.trainable.items()
                if source.order and (then := terms.sources.get(source.name))
                if then.identity == now[source.name].identity
            }
            return Course(terms, change, names, in_blocks)

        return _recent(self._courses, (history, changes), make)

    def batcher(self, layout: Layout, cursor: Cursor) -> TrainingBatcher:
        def make() -> TrainingBatcher:
            order_at = partial(self._order_at, cursor)
            order = order_at(cursor.position)
            if (batching := order.course.terms.batching) == "quota":
                return QuotaBatcher(order, layout, cursor)
            if batching == "per_source" and not cursor.window:
                return PerSourceBatcher(order, layout, cursor)
            if batching != "mixed" or cursor.window or layout.buckets:
                lengths_of = partial(_lengths_in, self.mixture.trainable)
                return BucketBatcher(order_at, layout, cursor, lengths_of)
            return MixedBatcher(order_at, layout, cursor)

        return _recent(self._batchers, (layout, cursor), make)

    def positions(self, cursor: Cursor) -> Positions:
        return Positions(partial(self._order_at, cursor))

    def _order_at(self, cursor: Cursor, position: int) -> EpochOrder:
        epoch = 0 if self.repeats_first_epoch else cursor.epoch
        return self.course(Cursor(epoch, position, history=cursor.history)).order(epoch)

    def sources_at(self, cursor: Cursor) -> Mapping[int, Source]:
        if not (course := self.course(cursor)).change:
            return self.sources
        if cursor.window:
            # It may hold samples of a source that the change has turned off.
            return self.mixture.trainable
        weighted = {
            name for weights in course.schedule.weights for name in weights if weights[name]
        }
        trainable = self.mixture.trainable.items()
        return {
            n: source for n, source in trainable if n in self.sources or source.name in weighted
        }

    def steps(self, layout: Layout, cursor: Cursor) -> int:
        """Of the whole of a cursor's epoch."""
        if (batcher := self.batcher(layout, cursor)).steps_before is not None:
            return batcher.steps_before + batcher.count
        return self.batcher(layout, cursor.at_epoch(cursor.epoch)).count

    def batch_idx(self, layout: Layout, cursor: Cursor) -> int:
        """That with which a run goes on from a cursor."""
        if (batcher := self.batcher(layout, cursor)).steps_before is not None:
            return batcher.steps_before
        return self.steps(layout, cursor) - batcher.count

    def most_left_out(self, layout: Layout) -> Ints:
        """For each source, how many of its last draws of any epoch may be in no step."""
        course = self.course(Cursor())
        if self.mixture.config.batching != "per_source":
            # Only counting a whole epoch would tell what a budget leaves, which is seldom anything.
            is_budgeted = layout.buckets and layout.buckets.max_total
            rest = 0 if is_budgeted else self.batcher(layout, Cursor()).left_out
            return np.full(len(course.names), rest)
        sizes = global_batches(layout.sizes_key, course.terms.wholes(course.terms.sources))
        most = np.zeros(len(course.numbers), np.int64)
        for era in course.schedule.eras:
            segments = np.stack(course.schedule.segments(era))
            lost = np.where((rests := segments % sizes) < layout.smallest_of(sizes), rests, 0)
            most = np.maximum(most, np.where(lost[:-1].any(axis=0), segments.sum(axis=0), lost[-1]))
        return course.numbered(most)

    def starved(self, layout: Layout) -> dict[str, str]:
        """A warning for each source whose batches are all too short to run."""
        if self.mixture.config.batching != "per_source":
            return {}
        counts = self.mixture.counts
        fix = "drop_last: false" if layout.drop_last else "fewer ranks"
        most = np.max([stage.counts for stage in counts.stages], axis=0).tolist()
        sizes = global_batches(layout.sizes_key, self.mixture.terms.wholes(counts.names))
        return {
            name: f"sources.{name}: is never trained on. Under batching: per_source a batch needs "
            f"{least:,} of its samples, and an epoch has {count:,}. Raise its "
            f"fraction or weight, or use {fix}."
            for name, count, least in zip(
                counts.names, most, layout.smallest_of(sizes), strict=True
            )
            if 0 < count < least
        }


def _recent(kept: dict[K, T], key: K, make: Callable[[], T]) -> T:
    """`lru_cache` on a method would keep the plan alive, and could not be pickled with it."""
    value = kept.pop(key, None) or make()
    if len(kept) >= _MOST_KEPT:
        kept.pop(next(iter(kept)), None)
    kept[key] = value
    return value


class EvaluationPlan(Plan):
    def __init__(
        self, role: str, sources: Mapping[int, Source], per_source: bool, interleaved: bool
    ) -> None:
        self._interleaved, self._batchers = interleaved, dict[Layout, Batcher]()
        self._sizes, self._per_source = np.zeros(max(sources) + 1, np.int64), per_source
        self._sizes[list(sources)] = [source.size or 0 for source in sources.values()]
        super().__init__(role, sources, int(self._sizes.sum()))

    def batcher(self, layout: Layout, cursor: Cursor) -> Batcher:
        return _recent(self._batchers, layout, partial(self._new_batcher, layout))

    def _new_batcher(self, layout: Layout) -> Batcher:
        wholes = [
            self.sources[n].whole if n in self.sources else "" for n in range(len(self._sizes))
        ]
        own = global_batches(layout.sizes_key, wholes) if self._per_source else None
        if not layout.buckets:
            return EvaluationBatcher(self._sizes, layout, own, interleaved=self._interleaved)
        lengths_of = partial(_lengths_in, self.sources)
        return BucketedEvaluation(
            self._sizes, layout, own, lengths_of, interleaved=self._interleaved
        )
