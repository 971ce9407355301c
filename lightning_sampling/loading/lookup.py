"""What a training step held or will hold, from a run's position alone."""

from collections.abc import Mapping
from dataclasses import replace
from operator import attrgetter
from typing import NamedTuple

from lightning_sampling.checkpoint.position import Position
from lightning_sampling.checkpoint.steering import Steering
from lightning_sampling.checkpoint.timeline import Start
from lightning_sampling.errors import SamplingError, listing
from lightning_sampling.loading.tasks import Task, tasks
from lightning_sampling.mixture.plans import TrainingPlan
from lightning_sampling.plan.batchers import Cursor
from lightning_sampling.plan.integers import ints
from lightning_sampling.plan.layout import Layout
from lightning_sampling.plan.log import unpacked_rows
from lightning_sampling.sources.gone import GoneSource
from lightning_sampling.sources.source import Source


class Found(NamedTuple):
    """A global batch, some steps after a cursor."""

    layout: Layout
    cursor: Cursor
    steps: int
    batch_idx: int
    exclusions: Mapping[str, str] | None = None
    """Those that held then, if the timeline has the batch."""


class Lookup:
    def __init__(self, plan: TrainingPlan, position: Position) -> None:
        self._plan, self._position = plan, position

    def batch(self, layout: Layout, epoch: int, batch_idx: int, *, is_any_layout: bool) -> Found:
        """As it was trained on. One that was not, or not on these ranks, is cut by `layout`."""
        position, steering = self._position, Steering(self._plan, layout)
        starts = position.timeline.starts
        ranks = starts[-1].layout[1] if starts else None
        if found := _trained(position, epoch, batch_idx):
            if is_any_layout or layout.world_size in (found.layout.world_size, ranks):
                return found
        if steering.next_due(position) is not None and position.cursor.epoch <= epoch:
            position = steering.foreseen(position, epoch + 1)
            if (found := _trained(position, epoch, batch_idx)) and found.layout == layout:
                return found
        for gap in position.timeline.gaps if ranks in (None, layout.world_size) else ():
            if gap.epoch == epoch and 0 <= batch_idx - gap.batch_idx < gap.batches:
                raise SamplingError(
                    f"batch_idx: step {batch_idx:,} of epoch {epoch} is among those that the run "
                    f"passes over, {gap.batch_idx:,} to {gap.batch_idx + gap.batches - 1:,}. To "
                    "see it, look from an earlier checkpoint, without the skip."
                )
        cursor, first = position.cursor, position.timeline.first_layout
        if first and (is_any_layout or layout.world_size == first[1]):
            # What lies before the first stint that is known ran under the first release.
            known = starts[0].cursor(cursor.history) if starts else cursor
            if (epoch, batch_idx) < (
                known.epoch,
                self._plan.batch_idx(Layout.from_plain(first), known),
            ):
                layout = Layout.from_plain(first)
        if cursor.epoch != epoch or batch_idx < self._plan.batch_idx(layout, cursor):
            cursor = cursor.at_epoch(epoch)
        if not 0 <= batch_idx < (count := self._plan.steps(layout, cursor)):
            raise SamplingError(
                f"batch_idx: there is no step {batch_idx:,} in epoch {epoch}, which has "
                f"{count:,} on {layout.world_size} ranks. Count from 0 in each epoch."
            )
        return Found(layout, cursor, batch_idx - self._plan.batch_idx(layout, cursor), batch_idx)

    def step(self, layout: Layout, step: int, *, is_same_layout: bool = True) -> list[Found]:
        """The batches of an optimizer step. One to come has the run's last layout, if any."""
        if is_same_layout and (starts := self._position.timeline.starts):
            layout = Layout.from_plain(starts[-1].layout)
        position = Steering(self._plan, layout).foreseen(self._position, None, step + 1)
        starts, paces = position.timeline.starts, position.timeline.paces
        known = paces.count_until(step, attrgetter("step"))
        found = []
        for batch in paces[known - 1].batches_of(step) if known else ():
            if count := starts.count_until(batch, attrgetter("batch")):
                found.append(_found(starts[count - 1], position, batch - starts[count - 1].batch))
        if not found:
            raise SamplingError(
                f"global_step: {step:,} is not in the history, because the run went back to an "
                "earlier epoch, or began on the first release. Use origin_at(epoch, batch_idx)."
            )
        return found

    def task(self, found: Found, rank: int | None = None) -> tuple[Task, Mapping[int, Source]]:
        """With the sources that can answer it."""
        batcher, mixture = self._plan.batcher(found.layout, found.cursor), self._plan.mixture
        lengths = dict(mixture.digests_of_lengths)
        before = found.layout.buckets.digests if found.layout.buckets else ()
        if changed := [f"sources.{name}" for name, digest in before if lengths.get(name) != digest]:
            raise SamplingError(
                f"{listing(changed)}: no longer has the lengths by which this step was bucketed. "
                "Load a checkpoint from before that change, under its own config."
            )
        steps = range(found.steps, found.steps + 1)
        drawn = set(batcher.block(ints(steps), rank).sources.tolist())
        # A stage that was added on resume may have brought a newer spec since the cursor.
        taken = int((batcher.drawn(steps.stop) - batcher.order.drawn).sum())
        last = max(batcher.order.start + taken - 1, found.cursor.position)
        course = self._plan.course(replace(found.cursor, position=last))
        sources, gone = {}, []
        for number in sorted(drawn):
            name = course.names[number]
            then, now = course.terms.sources.get(name), mixture.terms.sources.get(name)
            if now and (then is None or then.identity == now.identity):
                sources[number] = mixture.trainable[number]
            elif then and then.subsets is not None:
                sources[number] = GoneSource(name, then, mixture.ledgers.get(name))
            else:
                gone.append(f"sources.{name}")
            if number in sources and found.exclusions is not None:
                rows = unpacked_rows(found.exclusions.get(name, ""))
                sources[number] = sources[number].excluding(rows)
                # Stand-ins were chosen by length only under bucketing.
                sources[number].lengths = found.layout.buckets and sources[number].lengths
        if gone:
            raise SamplingError(
                f"{listing(gone)}: has changed or gone since this step, and the rows of a "
                "filtered, packed or streamed source cannot be named without it. Load a checkpoint "
                "from before that change, under its own config."
            )
        return next(tasks(batcher, sources, Position(found.cursor), rank, steps)), sources


def _trained(position: Position, epoch: int, batch_idx: int) -> Found | None:
    """After a resume with a larger batch an index may have run twice, and the later one counts."""
    for start, batches in reversed(position.timeline.in_epoch(epoch, position.batch)):
        if 0 <= batch_idx - start.batch_idx < batches:
            return _found(start, position, batch_idx - start.batch_idx)
    return None


def _found(start: Start, position: Position, steps: int) -> Found:
    history = position.cursor.history
    if start.is_ambiguous(history):
        raise SamplingError(
            f"batch_idx: step {start.batch_idx + steps:,} of epoch {start.epoch} cannot be looked "
            "up. The run was resumed and changed within one bucketing window, and its checkpoint, "
            "which an older release wrote, does not say which of the two came first."
        )
    cursor = start.cursor(history)
    exclusions = position.timeline.exclusions_at(start.batch + steps)
    layout = Layout.from_plain(start.layout)
    return Found(layout, cursor, steps, start.batch_idx + steps, exclusions)
