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
    TrainingBatcher,
)
from lightning_sampling.plan.evaluation import EvaluationBatcher
from lightning_sampling.plan.history import History
from lightning_sampling.plan.integers import Ints, ints
from lightning_sampling.plan.layout import Layout
from lightning_sampling.plan.order import Course, EpochOrder
from lightning_sampling.sources.source import Source

K = TypeVar("K")
T = TypeVar("T")

_MOST_KEPT = 6


class Plan(ABC):
    def __init__(self, role: str, sources: Mapping[int, Source], size: int) -> None:
        self.role, self.sources, self.size = role, sources, size

    @abstractmethod
    def batcher(self, layout: Layout, cursor: Cursor) -> Batcher: ...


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
            return Course(history.terms[change.terms if change else 0], change, names)

        return _recent(self._courses, (history, changes), make)

    def batcher(self, layout: Layout, cursor: Cursor) -> TrainingBatcher:
        def make() -> TrainingBatcher:
            order_at = partial(self._order_at, cursor)
            if (order := order_at(cursor.position)).course.terms.per_source:
                return PerSourceBatcher(order, layout, cursor)
            return MixedBatcher(order_at, layout, cursor)

        return _recent(self._batchers, (layout, cursor), make)

    def _order_at(self, cursor: Cursor, position: int) -> EpochOrder:
        epoch = 0 if self.repeats_first_epoch else cursor.epoch
        return self.course(Cursor(epoch, position, history=cursor.history)).order(epoch)

    def sources_at(self, cursor: Cursor) -> Mapping[int, Source]:
        if not (course := self.course(cursor)).change:
            return self.sources
        weighted = {
            name for weights in course.schedule.weights for name in weights if weights[name]
        }
        trainable = self.mixture.trainable.items()
        return {
            n: source for n, source in trainable if n in self.sources or source.name in weighted
        }

    def steps(self, layout: Layout, cursor: Cursor) -> int:
        """Of the whole of a cursor's epoch."""
        return self.batcher(layout, cursor.at_epoch(cursor.epoch)).count

    def batch_idx(self, layout: Layout, cursor: Cursor) -> int:
        """That with which a run goes on from a cursor."""
        return self.steps(layout, cursor) - self.batcher(layout, cursor).count

    def most_left_out(self, layout: Layout) -> Ints:
        """For each source, how many of its last draws of any epoch may be in no step."""
        course = self.course(Cursor())
        if self.mixture.config.batching == "mixed":
            return np.full(len(course.names), _left_out(ints(self.size), layout))
        most = np.zeros(len(course.numbers), np.int64)
        for era in course.schedule.eras:
            segments = np.stack(course.schedule.segments(era))
            lost = _left_out(segments, layout)
            most = np.maximum(most, np.where(lost[:-1].any(axis=0), segments.sum(axis=0), lost[-1]))
        return course.numbered(most)

    def starved(self, layout: Layout) -> dict[str, str]:
        """A warning for each source whose batches are all too short to run."""
        if self.mixture.config.batching == "mixed":
            return {}
        counts = self.mixture.counts
        fix = "drop_last: false" if layout.drop_last else "fewer ranks"
        most = np.max([stage.counts for stage in counts.stages], axis=0).tolist()
        return {
            name: f"sources.{name}: is never trained on. Under batching: per_source a batch needs "
            f"{layout.smallest_batch:,} of its samples, and an epoch has {count:,}. Raise its "
            f"fraction or weight, or use {fix}."
            for name, count in zip(counts.names, most, strict=True)
            if 0 < count < layout.smallest_batch
        }


def _recent(kept: dict[K, T], key: K, make: Callable[[], T]) -> T:
    """`lru_cache` on a method would keep the plan alive, and could not be pickled with it."""
    value = kept.pop(key, None) or make()
    if len(kept) >= _MOST_KEPT:
        kept.pop(next(iter(kept)), None)
    kept[key] = value
    return value


def _left_out(samples: Ints, layout: Layout) -> Ints:
    rest = samples % layout.global_batch
    return np.where(rest < layout.smallest_batch, rest, 0)


class EvaluationPlan(Plan):
    def __init__(
        self, role: str, sources: Mapping[int, Source], per_source: bool, interleaved: bool
    ) -> None:
        self._interleaved = interleaved
        self._sizes, self._per_source = np.zeros(max(sources) + 1, np.int64), per_source
        self._sizes[list(sources)] = [source.size or 0 for source in sources.values()]
        super().__init__(role, sources, int(self._sizes.sum()))

    def batcher(self, layout: Layout, cursor: Cursor) -> Batcher:
        return EvaluationBatcher(
            self._sizes, layout, per_source=self._per_source, interleaved=self._interleaved
        )
