"""Move a position on one layout: reweight it, skip, or see where the config will take it."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import chain

from lightning_sampling.checkpoint.position import Position, Progress, Stint
from lightning_sampling.checkpoint.timeline import Gap, Pace
from lightning_sampling.config.schedule import StageConfig
from lightning_sampling.errors import SamplingError
from lightning_sampling.mixture.changes import changed, in_samples, reweighted
from lightning_sampling.mixture.plans import TrainingPlan
from lightning_sampling.plan.batchers import Cursor
from lightning_sampling.plan.integers import make_key
from lightning_sampling.plan.layout import Layout

_MOST_EPOCHS_AHEAD = 10_000


@dataclass(frozen=True)
class Steering:
    """Without a rank, no stream is followed."""

    plan: TrainingPlan
    layout: Layout
    rank: int | None = None
    probe: Callable[[str], object] = str
    """Called for each stream that is followed, since a save may come in a signal handler."""
    is_timed: bool = True
    """Whether the config's exclusions, and its stages and skips at optimizer steps, apply."""

    def localized(self, position: Position) -> Position:
        """With each stream's lanes for this layout, of which it reads this rank's."""
        if self.rank is None:
            return replace(position, streams={})
        readers, drawn = self.layout.readers(self.rank), self.plan.sources_at(position.cursor)
        starts = {
            source.name: source.start(position.streams.get(source.name), readers)
            for number, source in self.plan.mixture.trainable.items()
            if number in drawn or source.name in position.streams
        }
        streams = {name: at for name, at in starts.items() if at}
        for name in streams:
            self.probe(name)
        return replace(position, streams=streams)

    def stint(self, start: Position, epoch: int, batch_idx: int | None = None) -> Stint:
        """It is empty if its epoch has ended."""
        cursor, limit = start.cursor, start.timeline.limit
        batcher, sources = self.plan.batcher(self.layout, cursor), self.plan.sources_at(cursor)
        if cursor.epoch != epoch:
            return Stint(sources, batcher, start, epoch, batch_idx or 0, 0)
        batch_idx = self.plan.batch_idx(self.layout, cursor) if batch_idx is None else batch_idx
        steps = batcher.count if limit is None else max(min(batcher.count, limit - batch_idx), 0)
        timeline = start.timeline.started(start.batch, batch_idx, cursor, self.layout)
        if self.is_timed:
            timeline = timeline.excluding(start.batch, self.plan.mixture.exclusions)
        return Stint(sources, batcher, replace(start, timeline=timeline), epoch, batch_idx, steps)

    def reweighted(
        self, position: Position, weights: Mapping[str, Fraction], where: str, keeps_steps: bool
    ) -> Position:
        self.check_reweighting(where)
        numbers = in_samples(self.plan.mixture, weights, where)
        cursor = reweighted(self.plan, self.layout, position.cursor, numbers, where, keeps_steps)
        return (
            position
            if cursor is position.cursor
            else self.localized(replace(position, cursor=cursor))
        )

    def rewound(self, position: Position) -> Position:
        """For an epoch that runs again: later changes are forgotten, and their outcome holds."""
        cursor, history = position.cursor, self.plan.history(position.cursor)
        position = replace(
            position, timeline=position.timeline.rewound(cursor.epoch, position.batch)
        )
        if not history.made or (last := history.made[-1]).point <= cursor.point:
            return position
        if cursor.epoch:
            cursor = replace(cursor, history=history.until(cursor.point))
        else:
            cursor = Cursor()
        if cursor.history or last.reweighted:
            cursor = changed(self.plan, self.layout, cursor, last.reweighted, "weights")
        return self.localized(replace(position, cursor=cursor))

    def next_due(self, position: Position) -> int | None:
        """The optimizer step of the next stage or skip that waits for one."""
        config, timeline = self.plan.mixture.config, position.timeline
        if timeline.owed:
            return 0
        stages = {stage.from_step or 0 for stage in config.step_stages} - dict(
            timeline.stages
        ).keys()
        skips = {skip.at_step for skip in config.skip} - dict(timeline.skips).keys()
        return min(chain(stages, skips), default=None) if self.is_timed else None

    def with_due(self, position: Position, step: int) -> Position:
        """After the stages and skips up to an optimizer step. A skip stops at its epoch's end."""
        config, timeline = self.plan.mixture.config, position.timeline
        for stage in config.step_stages:
            if (start := stage.from_step or 0) <= step and start not in dict(timeline.stages):
                position = self.reweighted(position, stage.weights, f"{stage.where}.weights", True)
                timeline = replace(timeline, stages=(*timeline.stages, begun(stage)))
        for skip in config.skip:
            if skip.at_step <= step and skip.at_step not in dict(timeline.skips):
                skips = (*timeline.skips, (skip.at_step, skip.steps))
                timeline = replace(timeline, skips=skips, owed=timeline.owed + skip.steps)
        position = replace(position, timeline=timeline)
        return self._skipped(position) if timeline.owed else position

    def foreseen(self, position: Position, epoch: int | None, step: int | None = None) -> Position:
        """As if training went on to the start of an epoch, or to an optimizer step."""
        self._check_distance(position, epoch, step)
        while (epoch is None or position.cursor.epoch < epoch) and (
            step is None or position.step < step
        ):
            at, now = position.cursor.epoch, position.step
            if (due := self.next_due(position)) is not None and due <= now:
                position = self.with_due(position, now)
                due = self.next_due(position)
            stint, (each, stride) = self.stint(position, at), position.timeline.rate
            if not (stint.steps or self.plan.steps(self.layout, position.cursor)):
                raise SamplingError(f"sources: epoch {at} has no batch. Use a smaller batch_size.")
            wanted = [later - now for later in (due, step) if later]
            batches = _batches_of(stint, max(min(wanted), 1))[0] if wanted else stint.steps
            position = Progress(stint, batches, {}).position
            timeline, batch = position.timeline, stint.start.batch
            # An epoch's last step may be short, and so may the first after a new batch size.
            first = min(-stint.batch_idx % each, batches)
            for size, count in (
                (first, 1),
                (each, (batches - first) // each),
                ((batches - first) % each, 1),
            ):
                if size and count:
                    timeline = timeline.paced(Pace(now, batch, size, stride))
                    now, batch = now + count * stride, batch + size * count
            position = replace(position, streams=stint.start.streams, timeline=timeline)
            position = position.at_epoch(at + 1) if batches == stint.steps else position
        return position

    def _check_distance(self, position: Position, epoch: int | None, step: int | None) -> None:
        """Refuse to look so far ahead that going through the epochs would seem to hang."""
        if epoch is not None:
            target, epochs = f"epoch: {epoch:,}", epoch - position.cursor.epoch
        elif step is not None and step > position.step:
            each, stride = position.timeline.rate
            steps = math.ceil(max(self.plan.steps(self.layout, position.cursor), 1) / each) * stride
            target, epochs = f"global_step: {step - 1:,}", (step - position.step) // steps
        else:
            return
        if epochs > _MOST_EPOCHS_AHEAD:
            raise SamplingError(
                f"{target} lies about {epochs:,} epochs ahead of the run, and optimizer steps are "
                f"counted at most {_MOST_EPOCHS_AHEAD:,} epochs ahead. Ask for an earlier one, or "
                "load a later checkpoint first."
            )

    def gap(self, stint: Stint, batches: int) -> Gap:
        batcher = stint.batcher
        counts = (batcher.given(batches) - batcher.given(0)).tolist()
        samples = {n: c for n, c in zip(batcher.order.course.names, counts, strict=True) if c}
        return Gap(stint.epoch, stint.batch_idx, batches, samples)

    def check_reweighting(self, where: str) -> None:
        self.refuse_overfitting(where)
        if self.plan.mixture.config.quotas:
            raise SamplingError(
                f"{where}: cannot be used under batching: quota, where each source's batch_size "
                "sets its share. Resume with others, under on_mismatch: continue."
            )

    def refuse_overfitting(self, where: str) -> None:
        if self.plan.repeats_first_epoch:
            raise SamplingError(
                f"{where}: cannot be used under overfit_batches, which repeats the same batches. "
                "Remove one of them."
            )

    def _skipped(self, position: Position) -> Position:
        stint = self.stint(position, position.cursor.epoch)
        batches, steps = _batches_of(stint, position.timeline.owed)
        moved = Progress(stint, batches, position.streams).caught_up(with_own=True).position
        timeline = replace(
            position.timeline,
            owed=max(position.timeline.owed - steps, 0),
            gaps=(*position.timeline.gaps, self.gap(stint, batches)),
            skipped=position.timeline.skipped + batches,
        )
        moved = moved.at_epoch(stint.epoch + 1) if batches == stint.steps else moved
        return replace(moved, timeline=timeline)


def begun(stage: StageConfig) -> tuple[int, str]:
    """As a timeline notes it."""
    return stage.from_step or 0, f"{make_key(repr(sorted(stage.weights.items()))):x}"


def _batches_of(stint: Stint, steps: int) -> tuple[int, int]:
    """In a stint's first optimizer steps, and how many of those it has."""
    (each, stride), first = stint.start.timeline.rate, stint.batch_idx
    end = min((first // each + math.ceil(steps / stride)) * each, first + stint.steps)
    return end - first, (-(-end // each) - first // each) * stride if stint.steps else 0
