"""Move a run's position on one layout: reweight it, skip steps, or work out where it will be.

Every method takes a position and returns another. None changes the run itself, so the same code
serves training, the preview, and lookups of steps that are still to come.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from fractions import Fraction

from lightning_sampling.config.schedule import StageConfig, check_placed_stages
from lightning_sampling.errors import SamplingError
from lightning_sampling.mixture.changes import (
    add_change,
    reweight_at,
    to_sample_weights,
    with_batch_size,
)
from lightning_sampling.mixture.plans import TrainingPlan
from lightning_sampling.order.batchers import Cursor
from lightning_sampling.order.integers import make_key
from lightning_sampling.order.layout import Layout
from lightning_sampling.state.position import EpochSegment, Position, Progress
from lightning_sampling.state.slots import Slots
from lightning_sampling.state.timeline import Gap, Pace, Timeline

_MOST_EPOCHS_AHEAD = 10_000


@dataclass(frozen=True)
class Steering:
    """The moves that a position can make under one plan and layout.

    Attributes:
        rank: The rank whose streams are followed. With None, no stream is.
        probe: Called with the name of each stream that is followed. It takes now what a save will
            need, since a save may come in a signal handler.
        is_timed: Whether the config's exclusions, and its stages and skips at steps, apply.
    """

    plan: TrainingPlan
    layout: Layout
    rank: int | None = None
    probe: Callable[[str], object] = str
    is_timed: bool = True

    def localize(self, position: Position) -> Position:
        """Return the position with each stream's lanes divided for this layout and rank."""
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

    def segment(self, start: Position, epoch: int, batch_idx: int | None = None) -> EpochSegment:
        """Return the segment from a position to the end of an epoch, or an empty one after it."""
        cursor, limit = start.cursor, start.timeline.limit
        batcher, sources = self.plan.batcher(self.layout, cursor), self.plan.sources_at(cursor)
        if cursor.epoch != epoch:
            return EpochSegment(sources, batcher, start, epoch, batch_idx or 0, 0)
        if batch_idx is None:
            batch_idx = self.plan.batch_idx(self.layout, cursor)
        steps = batcher.count if limit is None else max(min(batcher.count, limit - batch_idx), 0)
        timeline = start.timeline.with_segment(start.batch, batch_idx, cursor, self.layout)
        if self.is_timed:
            timeline = timeline.with_exclusions(start.batch, self.plan.mixture.exclusions)
        return EpochSegment(
            sources, batcher, replace(start, timeline=timeline), epoch, batch_idx, steps
        )

    def reweight(
        self, position: Position, weights: Mapping[str, Fraction], where: str, keeps_steps: bool
    ) -> Position:
        """Return the position under other weights, or the same object if it has those already."""
        self.check_reweighting(where)
        numbers = to_sample_weights(self.plan.mixture, weights, where)
        cursor = reweight_at(self.plan, self.layout, position.cursor, numbers, where, keeps_steps)
        if cursor is position.cursor:
            return position
        return self.localize(replace(position, cursor=cursor))

    def rewind(self, position: Position) -> Position:
        """Prepare an epoch to run again. Later changes are forgotten, and the last weights hold."""
        cursor, history = position.cursor, self.plan.history(position.cursor)
        timeline = position.timeline.before_rerun(cursor.epoch, position.batch)
        position = replace(position, timeline=timeline)
        if not history.made or history.made[-1].point <= cursor.point:
            return position
        weights = history.made[-1].reweighted
        cursor = replace(cursor, history=history.until(cursor.point)) if cursor.epoch else Cursor()
        if cursor.history or weights:
            cursor = add_change(self.plan, self.layout, cursor, weights, "weights")
        return self.localize(self.follow_step_sizes(replace(position, cursor=cursor)))

    def place_stages(self, step: int, count_steps: Callable[[str], int]) -> None:
        """Fix the step of each stage at a share of the steps, unless the run has done so before.

        Args:
            step: The optimizer step at which the trainer stands.
            count_steps: Returns the steps of the whole run, given a config path for its errors.
        """
        mixture = self.plan.mixture
        mixture.kept_steps = mixture.kept_steps if step else {}
        if not (shares := self._list_movable_stages()) or (step and mixture.total_steps):
            return

        def count_if_placed_in(total: int | None) -> int:
            mixture.place_stages(total)
            return count_steps(f"{shares[0].where}.from_step")

        total = count_if_placed_in(None)
        if count_if_placed_in(total) != total:
            # A stage's batch size changes the very number of steps that its start is a share of.
            while count_if_placed_in(total) > total:
                total *= 2
            total = bisect_left(range(total), True, key=lambda n: count_if_placed_in(n) <= n)
        self.place_stages_in(total)
        first = self._list_movable_stages()[0]
        if (first.from_step or 0) < step and mixture.config.on_mismatch == "error":
            raise SamplingError(
                f"{first.where}.from_step: is step {first.from_step:,}, and the run has come to "
                f"step {step:,} without it. Resume from an earlier checkpoint, or set on_mismatch: "
                "continue to start the stage now."
            )

    def place_stages_in(self, total_steps: int | None) -> None:
        """Give each stage at a share of the steps its step, in a run of this many."""
        self.plan.mixture.place_stages(total_steps)
        if total_steps is not None:
            check_placed_stages(self.plan.mixture.config.step_stages, total_steps)

    def unplace_coming_stages(self, position: Position) -> None:
        """Have the stages at a share of the steps placed again, unless they have begun.

        Samples of another length change a run's number of steps, so it might never reach them.
        """
        mixture, begun = self.plan.mixture, dict(position.timeline.stages)
        mixture.kept_steps = {
            str(stage.share_of_steps): stage.from_step
            for stage in mixture.config.step_stages
            if stage.share_of_steps and stage.from_step in begun
        }
        mixture.place_stages(None)

    def _list_movable_stages(self) -> list[StageConfig]:
        mixture = self.plan.mixture
        shares = (stage for stage in mixture.config.step_stages if stage.share_of_steps)
        return [stage for stage in shares if str(stage.share_of_steps) not in mixture.kept_steps]

    def follow_step_sizes(self, position: Position) -> Position:
        """Return the position under the batch size of the last `from_step` stage so far."""
        reached, size = dict(position.timeline.stages), 0
        for stage in self.plan.mixture.config.step_stages:
            if stage.batch_size and stage.from_step in reached:
                size = stage.batch_size // self.layout.repeats
        recorded = self.plan.history(position.cursor).batch_sizes
        if size == (recorded[-1][1] if recorded else 0):
            return position
        return replace(position, cursor=with_batch_size(self.plan, position.cursor, size))

    def count_batches(self, position: Position, epoch: int) -> int:
        """Return the batches of a whole epoch, with the batch sizes that its steps will bring."""
        cursor, plan = position.cursor.in_epoch(epoch), self.plan
        if self.layout.stage_sizes and self.next_due(position) is not None:
            ahead = Steering(plan, self.layout).simulate(replace(position, streams={}), epoch + 1)
            sizes = plan.history(ahead.cursor).batch_sizes
            cursor = replace(cursor, history=replace(plan.history(cursor), batch_sizes=sizes))
        return plan.steps(self.layout, cursor)

    def next_due(self, position: Position) -> int | None:
        """Return the optimizer step of the next stage or skip that waits for one, if any does."""
        config, timeline = self.plan.mixture.config, position.timeline
        if timeline.owed:
            return 0
        if not (self.is_timed and (config.step_stages or config.skip)):
            return None
        stages = {stage.from_step or 0 for stage in config.step_stages}
        stages -= {step for step, _ in timeline.stages}
        skips = {skip.at_step for skip in config.skip} - {step for step, _ in timeline.skips}
        return min(stages | skips, default=None)

    def apply_due(self, position: Position, step: int) -> Position:
        """Apply the stages and skips up to an optimizer step. A skip stops at its epoch's end."""
        config, timeline = self.plan.mixture.config, position.timeline
        for stage in config.step_stages:
            start = stage.from_step or 0
            if start <= step and start not in dict(timeline.stages):
                if stage.weights:
                    where = f"{stage.where}.weights"
                    position = self.reweight(position, stage.weights, where, keeps_steps=True)
                if stage.batch_size:
                    size = stage.batch_size // self.layout.repeats
                    cursor = with_batch_size(self.plan, position.cursor, size)
                    position = replace(position, cursor=cursor)
                timeline = replace(timeline, stages=(*timeline.stages, describe_stage(stage)))
        for skip in config.skip:
            if skip.at_step <= step and skip.at_step not in dict(timeline.skips):
                skips = (*timeline.skips, (skip.at_step, skip.steps))
                timeline = replace(timeline, skips=skips, owed=timeline.owed + skip.steps)
        position = replace(position, timeline=timeline)
        return self._skip_owed_steps(position) if timeline.owed else position

    def simulate(self, position: Position, epoch: int | None, step: int | None = None) -> Position:
        """Return where training would be at the start of an epoch or at an optimizer step.

        If both are given, it stops at the first. No row is read, and the streams do not move.
        """
        self._check_distance(position, epoch, step)
        while (epoch is None or position.cursor.epoch < epoch) and (
            step is None or position.step < step
        ):
            position = self._simulate_segment(position, step)
        return position

    def _simulate_segment(self, position: Position, step: int | None) -> Position:
        """Go on to the end of the epoch, the next stage or skip, or `step`, whichever is first."""
        epoch, now = position.cursor.epoch, position.step
        due = self.next_due(position)
        if due is not None and due <= now:
            position = self.apply_due(position, now)
            due = self.next_due(position)
        segment = self.segment(position, epoch)
        if not (segment.steps or self.plan.steps(self.layout, position.cursor)):
            raise SamplingError(f"sources: epoch {epoch} has no batch. Use a smaller batch_size.")
        batches = segment.steps
        if distances := [later - now for later in (due, step) if later]:
            batches, _ = _count_batches(segment, max(min(distances), 1))
        position = Progress(segment, batches, {}).position
        timeline = _record_paces(position.timeline, segment, batches, now)
        position = replace(position, streams=segment.start.streams, timeline=timeline)
        return position.at_epoch(epoch + 1) if batches == segment.steps else position

    def _check_distance(self, position: Position, epoch: int | None, step: int | None) -> None:
        """Refuse to look so far ahead that going through the epochs would seem to hang."""
        if epoch is not None:
            target, epochs = f"epoch: {epoch:,}", epoch - position.cursor.epoch
        elif step is not None and step > position.step:
            group, stride = position.timeline.rate
            batches = max(self.plan.steps(self.layout, position.cursor), 1)
            steps = math.ceil(batches / group) * stride
            target, epochs = f"global_step: {step - 1:,}", (step - position.step) // steps
        else:
            return
        if epochs > _MOST_EPOCHS_AHEAD:
            raise SamplingError(
                f"{target} lies about {epochs:,} epochs ahead of the run, and optimizer steps are "
                f"counted at most {_MOST_EPOCHS_AHEAD:,} epochs ahead. Ask for an earlier one, or "
                "load a later checkpoint first."
            )

    def gap(self, segment: EpochSegment, batches: int) -> Gap:
        """Return the record of passing over a segment's first batches."""
        batcher = segment.batcher
        counts = (batcher.given(batches) - batcher.given(0)).tolist()
        samples = {
            n: c for n, c in zip(batcher.order.order_since_change.names, counts, strict=True) if c
        }
        return Gap(segment.epoch, segment.batch_idx, batches, samples)

    def check_reweighting(self, where: str) -> None:
        """Raise if this run cannot be given other weights."""
        self.refuse_overfitting(where)
        if self.plan.mixture.config.quotas:
            raise SamplingError(
                f"{where}: cannot be used under batching: quota, where each source's batch_size "
                "sets its share. Resume with others, under on_mismatch: continue."
            )

    def refuse_overfitting(self, where: str) -> None:
        """Raise under `overfit_batches`, which no steering goes with."""
        if self.plan.repeats_first_epoch:
            raise SamplingError(
                f"{where}: cannot be used under overfit_batches, which repeats the same batches. "
                "Remove one of them."
            )

    def _skip_owed_steps(self, position: Position) -> Position:
        """Pass over the optimizer steps that are to be skipped, up to the end of the epoch."""
        segment, timeline = self.segment(position, position.cursor.epoch), position.timeline
        batches, steps = _count_batches(segment, timeline.owed)
        slots = Slots(segment.batcher, segment.sources, position.streams, position.turn)
        moved = Progress(segment, batches, slots.skip(batches)).position
        if batches == segment.steps:
            moved = moved.at_epoch(segment.epoch + 1)
        timeline = replace(
            timeline,
            owed=max(timeline.owed - steps, 0),
            gaps=(*timeline.gaps, self.gap(segment, batches)),
            skipped=timeline.skipped + batches,
        )
        return replace(moved, timeline=timeline)


def describe_stage(stage: StageConfig) -> tuple[int, str]:
    """Return a stage's `from_step` and a digest of its weights, as a timeline records them."""
    return stage.from_step or 0, f"{make_key(repr(sorted(stage.weights.items()))):x}"


def _count_batches(segment: EpochSegment, steps: int) -> tuple[int, int]:
    """Return the batches in a segment's first optimizer steps, and how many of the steps it has."""
    if not segment.steps:
        return 0, 0
    (group, stride), first = segment.start.timeline.rate, segment.batch_idx
    end = min((first // group + math.ceil(steps / stride)) * group, first + segment.steps)
    return end - first, (-(-end // group) - first // group) * stride


def _record_paces(timeline: Timeline, segment: EpochSegment, batches: int, step: int) -> Timeline:
    """Record the optimizer steps that a segment's first batches would make, from `step` on."""
    (group, stride), batch = timeline.rate, segment.start.batch
    # An epoch's last step may be short, and so may the first after a new batch size.
    first = min(-segment.batch_idx % group, batches)
    whole, last = divmod(batches - first, group)
    for size, count in ((first, 1), (group, whole), (last, 1)):
        if size and count:
            timeline = timeline.with_pace(Pace(step, batch, size, stride))
            step, batch = step + count * stride, batch + size * count
    return timeline
