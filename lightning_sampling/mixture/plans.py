"""What a loader goes through: some sources, and a batcher over them for any layout."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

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
from lightning_sampling.plan.integers import Ints, ints
from lightning_sampling.plan.layout import Layout
from lightning_sampling.sources.source import Source

_MOST_BATCHERS = 4


class Plan(ABC):
    def __init__(self, role: str, sources: Mapping[int, Source], size: int) -> None:
        self.role, self.sources, self.size = role, sources, size

    @abstractmethod
    def batcher(self, layout: Layout, cursor: Cursor) -> Batcher: ...


class TrainingPlan(Plan):
    """`repeats_first_epoch` serves `overfit_batches`, which wants the same batches every time."""

    def __init__(self, mixture: Mixture, repeats_first_epoch: bool = False) -> None:
        super().__init__("train", mixture.sources("train"), mixture.counts.epoch_size)
        self.mixture, self.repeats_first_epoch = mixture, repeats_first_epoch
        self._batchers: dict[tuple[Layout, Cursor], TrainingBatcher] = {}

    def batcher(self, layout: Layout, cursor: Cursor) -> TrainingBatcher:
        if (layout, cursor) not in self._batchers:
            if len(self._batchers) >= _MOST_BATCHERS:
                self._batchers.clear()
            order = self.mixture.order(0 if self.repeats_first_epoch else cursor.epoch)
            kind = (
                PerSourceBatcher if self.mixture.config.batching == "per_source" else MixedBatcher
            )
            self._batchers[layout, cursor] = kind(order, layout, cursor)
        return self._batchers[layout, cursor]

    def steps(self, layout: Layout, epoch: int) -> int:
        return self.batcher(layout, Cursor(epoch)).count

    def batch_idx(self, layout: Layout, cursor: Cursor) -> int:
        """That with which a run goes on from a cursor."""
        return self.steps(layout, cursor.epoch) - self.batcher(layout, cursor).count

    def most_left_out(self, layout: Layout) -> Ints:
        """For each source, how many of its last draws of any epoch may be in no step."""
        counts = self.mixture.counts
        if self.mixture.config.batching == "mixed":
            return np.full(len(counts.names), _left_out(ints(self.size), layout))
        most = np.zeros(len(counts.names), np.int64)
        for era in counts.eras():
            segments = np.stack(counts.segments(era))
            lost = _left_out(segments, layout)
            most = np.maximum(most, np.where(lost[:-1].any(axis=0), segments.sum(axis=0), lost[-1]))
        return most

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
