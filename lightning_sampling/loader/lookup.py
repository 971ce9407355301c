"""Look up what a training step held or will hold, from a run's position alone.

The timeline leads from a step to the cursor and the layout that it was cut from, and the plan cuts
it again. Where the present config lacks something that this needs, the lookup raises. It never
names other rows than were trained on.
"""

import copy
from collections.abc import Mapping
from dataclasses import replace
from operator import attrgetter
from typing import NamedTuple, cast

from lightning_sampling.config.schedule import require_placed_stages
from lightning_sampling.errors import SamplingError, join_names
from lightning_sampling.loader.tasks import Task, make_tasks
from lightning_sampling.mixture.mixture import duplicates_entry
from lightning_sampling.mixture.plans import TrainingPlan
from lightning_sampling.order.batchers import Cursor
from lightning_sampling.order.epochs import OrderSinceChange
from lightning_sampling.order.integers import ints
from lightning_sampling.order.layout import Layout
from lightning_sampling.order.log import unpack_ascending
from lightning_sampling.sources.gone import gone_source
from lightning_sampling.sources.sized import SizedSource
from lightning_sampling.sources.source import Source
from lightning_sampling.state.position import Position
from lightning_sampling.state.steering import Steering
from lightning_sampling.state.timeline import SegmentStart


class FoundBatch(NamedTuple):
    """Where a global batch lies: some `steps` after a cursor, on a layout."""

    layout: Layout
    cursor: Cursor
    steps: int
    batch_idx: int
    exclusions: Mapping[str, str] | None = None
    """The packed rows that each source excluded then, or None for those of the config."""
    is_past: bool = False
    """Whether the run has had this batch."""


class Lookup:
    """The past and future steps of a run that stands at a position."""

    def __init__(self, plan: TrainingPlan, position: Position) -> None:
        require_placed_stages(plan.mixture.config.step_stages)
        self._plan, self._position = plan, position

    def batch(
        self, layout: Layout, epoch: int, batch_idx: int, *, is_any_layout: bool
    ) -> FoundBatch:
        """Find a global batch as it was trained on, or else as `layout` would cut it.

        Args:
            is_any_layout: Whether the user left the world size open. If it is given, and is not
                the run's, the question is what the batch would have been on that many ranks.
        """
        position, steering = self._position, Steering(self._plan, layout)
        starts = position.timeline.starts
        ranks = Layout.from_plain(starts[-1].layout).world_size if starts else None
        if found := self._find_recorded(position, epoch, batch_idx):
            if is_any_layout or layout.world_size in (found.layout.world_size, ranks):
                return found
        if steering.next_due(position) is not None and position.cursor.epoch <= epoch:
            position = steering.simulate(position, epoch + 1)
            found = self._find_recorded(position, epoch, batch_idx)
            if found and found.layout == layout:
                return found
        if ranks in (None, layout.world_size):
            _refuse_skipped(position, epoch, batch_idx)
        first = self._format_1_layout(position, epoch, batch_idx)
        if first and (is_any_layout or layout.world_size == first.world_size):
            layout = first
        cursor = position.cursor
        if cursor.epoch != epoch or batch_idx < self._plan.batch_idx(layout, cursor):
            cursor = cursor.at_epoch(epoch)
        count = self._plan.steps(layout, cursor)
        if not 0 <= batch_idx < count:
            raise SamplingError(
                f"batch_idx: there is no step {batch_idx:,} in epoch {epoch}, which has "
                f"{count:,} on {layout.world_size} ranks. Count from 0 in each epoch."
            )
        return FoundBatch(
            layout, cursor, batch_idx - self._plan.batch_idx(layout, cursor), batch_idx
        )

    def step(self, layout: Layout, step: int, *, is_same_layout: bool = True) -> list[FoundBatch]:
        """Find the global batches of an optimizer step.

        Args:
            is_same_layout: Whether a step to come is cut on the run's last layout, if it has had
                one. Otherwise it is cut on `layout`.
        """
        if is_same_layout and (starts := self._position.timeline.starts):
            layout = Layout.from_plain(starts[-1].layout)
        position = Steering(self._plan, layout).simulate(self._position, None, step + 1)
        starts, paces = position.timeline.starts, position.timeline.paces
        found = []
        if known := paces.count_until(step, attrgetter("step")):
            for batch in paces[known - 1].batches_of(step):
                if count := starts.count_until(batch, attrgetter("batch")):
                    start = starts[count - 1]
                    found.append(self._find_in_segment(start, position, batch - start.batch))
        if not found:
            raise SamplingError(
                f"global_step: {step:,} is not in the history, because the run went back to an "
                "earlier epoch, or began on the first release. Use origin_at(epoch, batch_idx)."
            )
        return found

    def task(self, found: FoundBatch, rank: int | None = None) -> tuple[Task, Mapping[int, Source]]:
        """Return a batch's task for one rank or for all, and its sources as they were then."""
        batcher = self._plan.batcher(found.layout, found.cursor)
        self._check_windows(found.layout, batcher.order.order_since_change)
        steps = range(found.steps, found.steps + 1)
        # A stage that was added on resume may have brought a newer mixture spec since the cursor.
        taken = int((batcher.drawn(steps.stop) - batcher.order.drawn).sum())
        last = max(batcher.order.start + taken - 1, found.cursor.position)
        order = self._plan.order_since_change(replace(found.cursor, position=last))
        sources, gone = {}, []
        for number in sorted(set(batcher.step_samples(ints(steps), rank).sources.tolist())):
            name = order.names[number]
            source = self._source_as_it_was(number, name, order)
            if source is None:
                gone.append(f"sources.{name}")
                continue
            sources[number] = _with_replacements_of(found, source)
        if gone:
            raise SamplingError(
                f"{join_names(gone)}: has changed or gone since this step, and the rows of a "
                "filtered, mapped, weighted, packed, streamed or on-demand source cannot be named "
                "without it. Load a checkpoint from before that change, under its own config."
            )
        return next(make_tasks(batcher, sources, Position(found.cursor), rank, steps)), sources

    def _find_recorded(self, position: Position, epoch: int, batch_idx: int) -> FoundBatch | None:
        """Find a batch in a position's timeline, if that has it.

        After a resume with a larger batch size an index may have run twice. The later one counts.
        """
        for start, batches in reversed(position.timeline.in_epoch(epoch, position.batch)):
            if 0 <= batch_idx - start.batch_idx < batches:
                return self._find_in_segment(start, position, batch_idx - start.batch_idx)
        return None

    def _find_in_segment(self, start: SegmentStart, position: Position, steps: int) -> FoundBatch:
        """Find the batch that comes some steps after the start of an epoch segment."""
        history, batch_idx = position.cursor.history, start.batch_idx + steps
        if start.is_ambiguous(batch_idx, history, position.timeline.gaps):
            raise SamplingError(
                f"batch_idx: step {batch_idx:,} of epoch {start.epoch} cannot be looked up. The "
                "run was resumed and changed within one bucketing window, and its checkpoint, "
                "which an older release wrote, does not say which of the two came first. Look "
                "ahead from a checkpoint before this step, under the config that the step ran with."
            )
        layout, batch = Layout.from_plain(start.layout), start.batch + steps
        exclusions, is_past = position.timeline.exclusions_at(batch), batch < self._position.batch
        return FoundBatch(layout, start.cursor(history), steps, batch_idx, exclusions, is_past)

    def _format_1_layout(self, position: Position, epoch: int, batch_idx: int) -> Layout | None:
        """Return the layout of a batch that ran under format 1, before the timeline's first."""
        timeline, cursor = position.timeline, position.cursor
        if not timeline.first_layout:
            return None
        layout = Layout.from_plain(timeline.first_layout)
        known = timeline.starts[0].cursor(cursor.history) if timeline.starts else cursor
        is_earlier = (epoch, batch_idx) < (known.epoch, self._plan.batch_idx(layout, known))
        return layout if is_earlier else None

    def _check_windows(self, layout: Layout, order: OrderSinceChange) -> None:
        """Raise unless every source still has the lengths and values by which a window was cut."""
        if not layout.buckets:
            return
        mixture, before = self._plan.mixture, dict(layout.buckets.digests)
        now = dict(mixture.digests_of_lengths)
        # A digest covers all partitions of a source, but not their names.
        for number, (name, then) in zip(order.numbers, order.spec.sources.items(), strict=True):
            has_lost_order = then.row_order and number not in order.own_orders.row_orders
            if name not in mixture.spec.sources or has_lost_order:
                now.pop(then.parent or name, None)
        if changed := [f"sources.{name}" for name in before if now.get(name) != before[name]]:
            raise SamplingError(
                f"{join_names(changed)}: no longer has the lengths or values by which this step's "
                "rows were chosen. Load a checkpoint from before that change, under its own config."
            )

    def _source_as_it_was(self, number: int, name: str, order: OrderSinceChange) -> Source | None:
        """Return a source that names the rows that it had in an order, or None if none can."""
        mixture = self._plan.mixture
        then, now = order.spec.sources[name], mixture.spec.sources.get(name)
        if now and then.identity == now.identity:
            source = copy.copy(mixture.trainable[number])
            source.row_order = order.own_orders.row_orders.get(number)
            return None if then.row_order and not source.row_order else source
        if then.subsets is not None:
            return gone_source(name, then, mixture.bad_row_logs.get(name))
        return None


def _with_replacements_of(found: FoundBatch, source: Source) -> Source:
    """Return a source that replaces excluded and bad rows as it did at a batch."""
    if found.exclusions is None:
        return source
    source = source.excluding(unpack_ascending(found.exclusions.get(source.name, "")))
    if not (checksum := found.exclusions.get(duplicates_entry(source))):
        source.held_out = None
    elif source.held_out is None or source.held_out.checksum != checksum:
        raise SamplingError(
            f"{source.where}: replaced the duplicates of other held-out rows at this step, so its "
            "rows cannot be named. Load a checkpoint from before that change, under its own config."
        )
    if isinstance(source, SizedSource) and source.fallback:
        source.fallback = cast(SizedSource, _with_replacements_of(found, source.fallback))
    if not found.layout.buckets:
        # Replacements are chosen by length only under bucketing.
        source.lengths = None
    if found.is_past:
        # Beyond the last draw that it has seen, the log expects a bad row to fail again. Buckets
        # and other ranks give later draws early, so here it must go by its records alone.
        log = replace(source.bad_rows.log, last_draw=(found.cursor.epoch + 1, 0))
        source.bad_rows = source.bad_rows._replace(log=log)
    return source


def _refuse_skipped(position: Position, epoch: int, batch_idx: int) -> None:
    """Raise if a batch is among those that the run passes over."""
    for gap in position.timeline.gaps:
        if gap.epoch == epoch and 0 <= batch_idx - gap.batch_idx < gap.batches:
            raise SamplingError(
                f"batch_idx: step {batch_idx:,} of epoch {epoch} is among those that the run "
                f"passes over, {gap.batch_idx:,} to {gap.batch_idx + gap.batches - 1:,}. To "
                "see it, look from an earlier checkpoint, without the skip."
            )
