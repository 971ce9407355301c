"""Find the position at which a run goes on from a saved state.

If the config is as it was, that is the saved position. If not, `on_mismatch` decides: the resume
stops with an error, or the new config enters the history as a change, there or at the epoch's end.
"""

import logging
import sys
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from lightning_sampling.errors import SamplingError, escape_controls, join_names, warn
from lightning_sampling.mixture.changes import (
    add_change,
    shares_at,
    to_sample_weights,
    weights_at,
    with_added_stages,
)
from lightning_sampling.order.batchers import Cursor, OpenWindow
from lightning_sampling.order.integers import ints
from lightning_sampling.order.layout import Layout
from lightning_sampling.order.log import pack_ascending
from lightning_sampling.order.schedule import Schedule
from lightning_sampling.state.data_changes import find_changes, find_refusals
from lightning_sampling.state.format import StateCodec, read_position, read_stream
from lightning_sampling.state.migrations import Caveats, read_stream_layout, upgrade
from lightning_sampling.state.position import Position
from lightning_sampling.state.repacking import Repacking, restore_remainders
from lightning_sampling.state.signature import (
    describe_resharding,
    list_differences,
    make_signature,
    without_added_stages,
)
from lightning_sampling.state.steering import Steering, describe_stage
from lightning_sampling.state.timeline import Gap
from lightning_sampling.state.token_counts import find_epoch_length, is_repacking, note_repacking
from lightning_sampling.streams.position import StreamPosition
from lightning_sampling.streams.probe import Probe

log = logging.getLogger(__name__)


def restore_position(state: Mapping[str, Any], codec: StateCodec, steering: Steering) -> Position:
    """Return the position to go on from, and add the state's bad rows to the sources' logs."""
    state, mixture = upgrade(state, steering), steering.plan.mixture
    mixture.kept_steps = state.get("kept_steps", {})
    steering.place_stages_in(state.get("total_steps"))
    position = steering.follow_step_sizes(_Resume(state, codec, steering).find_position())
    position = note_repacking(state, mixture.given_config, position)
    if is_repacking(state, mixture.given_config):
        steering.unplace_coming_stages(position)
    codec.bad_row_logs.load(state)
    codec.is_reload_due = bool(state.get("reload") and state["position"])
    return position


def accept_inexact(on_mismatch: str, problem: str, fix: str) -> None:
    """Stop a resume that could repeat or lose rows, unless `on_mismatch` accepts that."""
    if on_mismatch == "error":
        raise SamplingError(
            f"The data cannot resume exactly, since {problem}. {fix}, or set on_mismatch: continue "
            "to accept that rows may be repeated or skipped."
        )
    warn(f"The data goes on under on_mismatch: {on_mismatch}, though {problem}.")


class _Resume:
    """The comparison of one upgraded state with the current config. Use it once."""

    def __init__(self, state: Mapping[str, Any], codec: StateCodec, steering: Steering) -> None:
        self._state, self._codec, self._steering = state, codec, steering
        self._plan, self._mixture = steering.plan, steering.plan.mixture
        self._saved = read_position(state)
        self._saved_streams = dict(self._saved.paused_streams)
        for name, before in self._mixture.renamed.items():
            if before in self._saved_streams:
                self._saved_streams[name] = self._saved_streams.pop(before)
        restore_remainders(self._mixture, self._saved.timeline)
        self._repacking, self._repacked = Repacking(self._plan, state["mixture"]), set[str]()
        self._caveats: Caveats = state.get("caveats", Caveats())
        changes = find_changes(state, self._mixture)
        self._mismatches = changes.mismatches + [
            f"sources.{name} {reason}" for name, reason in self._caveats.changed_sources.items()
        ]
        self._stale_buffers = changes.other_results | set(self._caveats.changed_sources)
        """The sources whose shuffle buffers, if they have any, would now give other samples."""

    def find_position(self) -> Position:
        """Return the position to go on from, as `on_mismatch` decides if the config differs."""
        self._compare_signatures()
        position = self._restore_streams()
        self._check_skips()
        self._compare_step_stages()
        self._compare_sources_turned_on()
        self._compare_quotas()
        self._compare_stream_layouts()
        self._mismatches = list(dict.fromkeys(self._mismatches))
        self._check_held_out_rows()
        if not self._mismatches:
            cursor = with_added_stages(self._plan, self._steering.layout, position.cursor)
            return replace(position, cursor=self._keep_batch_idx(cursor))

        if self._is_reload():
            position = self._switch_to_config(position, ends_epoch=False)
            log.info(escape_controls(self._describe_switch(position)))
            return position

        on_mismatch = self._mixture.config.on_mismatch
        if on_mismatch == "error":
            raise SamplingError(
                "The mixture changed since the checkpoint was saved: "
                f"{join_names(self._mismatches, 10)}. Restore it, or set on_mismatch: continue to "
                "go on at this step under the new one, or on_mismatch: next_epoch to start the "
                "next epoch under it."
            )
        if on_mismatch == "continue" and self._caveats.inexact_history:
            raise SamplingError(
                f"on_mismatch: 'continue' cannot go on from here. {self._caveats.inexact_history}"
            )
        ends_epoch = on_mismatch == "next_epoch" and position.cursor.position > 0
        position = self._switch_to_config(position, ends_epoch)
        warn(self._describe_switch(position))
        return position

    def _is_reload(self) -> bool:
        """Return whether the run was to read its data again here, and only that has changed."""
        is_due = self._state.get("reload") == self._codec.options_digest
        return is_due and not self._saved.cursor.position

    def _check_held_out_rows(self) -> None:
        """Refuse to go on if rows that the run may have trained on would be evaluated."""
        for refusal in find_refusals(self._state, self._mixture).values():
            for source in self._mixture.trainable.values():
                if self._mixture.recalls[source.parent].refusals:
                    self._repacking.refuse_new_cuts(source)
            changes = join_names(self._mismatches, 10) if self._mismatches else ""
            raise SamplingError(
                f"The mixture changed since the checkpoint was saved{changes and f': {changes}'}. "
                f"Neither on_mismatch: continue nor on_mismatch: next_epoch can go on. {refusal}"
            )

    def _compare_signatures(self) -> None:
        saved = self._state["mixture"]
        mixture = without_added_stages(self._plan, saved, self._saved.cursor)
        current = self._codec.signature if mixture is self._mixture else make_signature(mixture)
        self._mismatches += list_differences(saved, current)

    def _restore_streams(self) -> Position:
        """Return the saved position, with the streams that can go on where they were.

        A stream that has left the config stays paused. One in which more than the packing has
        changed will start afresh.
        """
        sources, streams, paused = self._mixture.spec.sources, {}, {}
        for name, saved in self._saved_streams.items():
            if name not in sources:
                paused[name] = saved
            elif resharding := describe_resharding(name, saved["lanes"], self._steering):
                self._mismatches.append(resharding)
            elif saved["identity"] == sources[name].identity:
                streams[name] = self._restore_stream(name, saved)
            elif self._mixture.config.on_mismatch != "error":
                stream = self._restore_stream(name, saved)
                if name not in self._stale_buffers:
                    if repacked := self._repacking.repack_stream(name, saved["identity"], stream):
                        streams[name] = repacked
                        self._repacked.add(name)
        return replace(self._saved, streams=streams, paused_streams=paused)

    def _restore_stream(self, name: str, saved: Mapping[str, Any]) -> StreamPosition:
        """Return a stream's position, after comparing its `filter` and `map` with the saved probe.

        A stream that was saved with no probe is taken to be unchanged.
        """
        stream, now = read_stream(saved), self._codec.probe(name)
        before = Probe(**saved["probe"]) if "probe" in saved else now
        if before.left_out != now.left_out:
            self._mismatches.append(f"sources.{name}.filter keeps other rows than it did")
            self._stale_buffers.add(name)
        elif before.digest != now.digest:
            stream = stream.branch("other functions")
            if self._state["version"] < 3 or self._mixture.opened[name].config.self_sharding:
                warn(
                    f"sources.{name}: its filter or map, or a version of what they use, changed "
                    "since the checkpoint was saved, which does not say what they gave. The stream "
                    "goes on where it was. To be exact, restore them."
                )
        return stream.without_windows() if name in self._stale_buffers else stream

    @property
    def _last_step(self) -> int:
        """The optimizer step at which the last trained batches began.

        A batch counts one step for each optimizer, so this may lie several steps back.
        """
        return self._saved.step - max(self._saved.timeline.paces[-1].steps, 1)

    def _check_skips(self) -> None:
        """Refuse a `skip` that the run has passed, unless the run made that very skip."""
        made = dict(self._saved.timeline.skips)
        for skip in self._mixture.config.skip:
            is_passed = skip.at_step in made or skip.at_step <= self._last_step
            if is_passed and made.get(skip.at_step, 0) != skip.steps:
                other = f"one of {made[skip.at_step]:,} steps" if skip.at_step in made else "none"
                raise SamplingError(
                    f"{skip.where}: at_step {skip.at_step:,} with steps {skip.steps:,} lies behind "
                    f"the checkpoint, which is at step {self._saved.step:,} and made {other} "
                    "there. Resume from an earlier checkpoint, or remove this skip."
                )

    def _compare_step_stages(self) -> None:
        """Compare the `from_step` stages that the run has reached, which no signature holds."""
        before = dict(self._saved.timeline.stages)
        now = dict(map(describe_stage, self._mixture.config.step_stages))
        for step in sorted(before.keys() | {step for step in now if step <= self._last_step}):
            if before.get(step) != now.get(step):
                self._mismatches.append(f"the stage from step {step:,} is not as it was then")

    def _compare_quotas(self) -> None:
        """Compare the quotas. A signature holds only their counts, which others may give too."""
        spec = self._plan.order_since_change(self._saved.cursor).spec
        if spec.batching != "quota":
            return
        for name, now in self._mixture.config.quotas.items():
            before = spec.stages[0].weights.get(name)
            if before and before != now:
                self._mismatches.append(f"sources.{name}.batch_size was {before}, now {now}")

    def _compare_stream_layouts(self) -> None:
        saved, given = read_stream_layout(self._state), self._mixture.config.stream_layout
        if saved and given and saved != given:
            before, now = (f"{{ranks: {r}, workers: {w}}}" for r, w in (saved, given))
            self._mismatches.append(
                f"stream_layout was {before}, now {now}, which only streams that start afresh take"
            )

    def _compare_sources_turned_on(self) -> None:
        """Compare the sources that only a reweight has turned on, which no signature holds."""
        order = self._plan.order_since_change(self._saved.cursor)
        if not order.change:
            return
        for name in order.spec.sources:
            names = name, *order.spec.groups.path_to(name)
            is_raised = any(map(order.change.reweighted.get, names))
            if is_raised and name not in self._state["mixture"]["sources"]:
                if order.spec.sources[name] != self._mixture.spec.sources.get(name):
                    self._mismatches.append(
                        f"sources.{name}, which a stage or reweight turned on, has other samples"
                    )

    def _switch_to_config(self, position: Position, ends_epoch: bool) -> Position:
        """Return the position after a change to the current config, here or at the epoch's end."""
        steering, cursor, timeline = self._steering, position.cursor, position.timeline
        step_stages = self._mixture.config.step_stages
        stages = [stage for stage in step_stages if self._has_reached(stage.from_step or 0)]
        timeline = replace(timeline, stages=tuple(map(describe_stage, stages)))
        if ends_epoch:
            rest = steering.segment(position, cursor.epoch)
            timeline = replace(timeline, gaps=(*timeline.gaps, steering.gap(rest, rest.steps)))
        weights = self._keep_reweights() if timeline.stages == position.timeline.stages else {}
        if not weights:
            for stage in stages:
                weights |= to_sample_weights(self._mixture, stage.weights, f"{stage.where}.weights")
        position = replace(position, timeline=timeline)
        timeline, remainders = self._repacking.repack_sized(
            position, steering.layout, self._stale_buffers
        )
        self._repacked |= remainders.keys()
        cursor = add_change(
            self._plan,
            steering.layout,
            cursor,
            weights,
            "sources",
            ends_epoch=ends_epoch,
            remainders=remainders,
            length=find_epoch_length(self._state, self._mixture, cursor),
        )
        position = replace(position, cursor=self._keep_batch_idx(cursor), timeline=timeline)
        return self._drop_unreadable_samples(position)

    def _has_reached(self, step: int) -> bool:
        """Return whether the saved run had come to a stage that starts at this optimizer step."""
        return step <= self._last_step or step in dict(self._saved.timeline.stages)

    def _keep_batch_idx(self, cursor: Cursor) -> Cursor:
        """Have an epoch with no fixed number of steps count on from the run's `batch_idx`."""
        layout, starts = self._steering.layout, self._saved.timeline.starts
        counts_steps = layout.stage_sizes or self._plan.is_resized(cursor)
        if not (cursor.position and (layout.buckets or counts_steps)):
            return replace(cursor, steps=None)
        steps = cursor.window.steps if cursor.window else cursor.steps
        if steps is None:
            saved = (
                Layout.from_plain(starts[-1].layout) if starts else Layout(**self._state["layout"])
            )
            steps = self._plan.batch_idx(saved, self._saved.cursor)
        window = cursor.window or (OpenWindow("", steps) if layout.buckets else None)
        return replace(cursor, window=window, steps=steps if counts_steps else None)

    def _drop_unreadable_samples(self, position: Position) -> Position:
        """Remove from an open bucketing window the samples whose source has changed or gone.

        Quotas have no windows, so under them every sample goes. The timeline notes the gap.
        """
        cursor, timeline, spec = position.cursor, position.timeline, self._mixture.spec
        if not (window := cursor.window):
            return position
        has_quotas, kept, dropped = spec.batching == "quota", [], Counter[str]()
        places, samples = self._plan.locate_waiting(cursor)
        for place, number in zip(places.tolist(), samples.sources.tolist(), strict=True):
            order = self._plan.order_since_change(replace(cursor, position=place))
            name = order.names[number]
            source = self._mixture.trainable.get(number)
            before, now = order.spec.sources[name], source and spec.sources[source.name]
            if now and before.order_identity == now.order_identity and not has_quotas:
                kept.append(place)
            else:
                dropped[name] += 1
        if dropped:
            gap = Gap(cursor.epoch, window.steps, 0, dropped)
            timeline = replace(timeline, gaps=(*timeline.gaps, gap))
        window = None if has_quotas else window._replace(positions=pack_ascending(ints(kept)))
        return replace(position, cursor=replace(cursor, window=window), timeline=timeline)

    def _keep_reweights(self) -> dict[str, float]:
        """Return the weights that `reweight` gave, or none if the config is to replace them.

        The config wins if its own weights were edited, or if the kept ones cannot fill an epoch.
        """
        cursor, spec, config = self._saved.cursor, self._mixture.spec, self._mixture.config
        schedule = self._plan.order_since_change(cursor).schedule
        reweighted = schedule.reweighted_at(cursor.point)
        known = set(spec.weighted_names)
        kept = {name: weight for name, weight in reweighted.items() if name in known}
        if not kept or self._were_weights_edited():
            return {}
        configured = weights_at(Schedule(spec, schedule.start), cursor)
        for level, names in spec.groups.levels(configured).items():
            members = config.members(config.groups.get(level))
            has_weights = any(member.weight for member in members) or any(
                level in spec.groups.levels(stage.weights) for stage in config.schedule
            )
            own = {name: kept[name] for name in names if name in kept}
            if not has_weights and len(own) < len(names) and (total := sum(own.values())):
                # A new source is weighted by its budget, so the others must add up to theirs.
                budgets = float(min(sum(configured[name] for name in own), sys.float_info.max))
                kept |= {name: weight / total * budgets for name, weight in own.items()}
        weights = spec.groups.spread(weights_at(Schedule(spec, schedule.start, kept), cursor))
        return kept if spec.ceilings.can_fill(spec.epoch_size, list(weights.values())) else {}

    def _were_weights_edited(self) -> bool:
        """Return whether the config gives a source another weight than the saved config did."""
        cursor, spec = self._saved.cursor, self._mixture.spec
        order = self._plan.order_since_change(cursor)
        before = weights_at(Schedule(order.spec, order.schedule.start), cursor)
        now = weights_at(Schedule(spec, order.schedule.start), cursor)
        saved, current = self._state["mixture"]["sources"], self._codec.signature["sources"]
        for name in before.keys() & now.keys():
            if name not in order.spec.sources or name not in spec.sources:
                # A group without a weight has one from its budget, which moves with its members.
                group = self._mixture.config.groups.get(name)
                if group and group.weight is not None and before[name] != now[name]:
                    return True
            elif order.spec.sources[name].order_identity == spec.sources[name].order_identity:
                if before[name] != now[name]:
                    return True
            # A weight in samples moves with a source's size and with its tokens in a sample. So for
            # a source that has changed, only the option itself tells.
            elif name in saved and name in current:
                if saved[name]["options"]["weight"] != current[name]["options"]["weight"]:
                    return True
        return False

    def _describe_switch(self, position: Position) -> str:
        """Tell the user what changed, where training goes on, and what becomes of the sources."""
        epoch, sample = position.cursor.point
        place = f"epoch {epoch}, at its sample {sample:,}" if sample else f"epoch {epoch}"
        shares = shares_at(self._plan, position.cursor)
        sentences = [
            f"The mixture changed ({join_names(self._mismatches, 10)}), so training goes on with "
            f"{place}, and the shares "
            f"{join_names(f'{name} {share:.1%}' for name, share in shares.items() if share)}."
        ]
        if names := self._find_replaced_reweights(position.cursor):
            sentences.append(
                f"The config's weights replace what reweight gave to {join_names(names)}."
            )
        if names := [f"sources.{name}" for name in self._find_restarted_sources(position)]:
            sentences.append(f"These are new or changed, and start afresh: {join_names(names)}.")
        if names := [f"sources.{name}" for name in sorted(self._repacked)]:
            sentences.append(
                f"These are packed anew, and first give what they have not: {join_names(names)}."
            )
        if names := [f"sources.{name}" for name in position.streams if name in self._stale_buffers]:
            sentences.append(f"These skip the rest of their shuffle buffers: {join_names(names)}.")
        if self._caveats.inexact_history:
            sentences.append(self._caveats.inexact_history)
        return " ".join(sentences)

    def _find_replaced_reweights(self, cursor: Cursor) -> list[str]:
        """List the sources that had a weight from `reweight`, and have lost it at this cursor."""
        saved = self._saved.cursor
        before = self._plan.order_since_change(saved).schedule.reweighted_at(saved.point)
        now = self._plan.order_since_change(cursor).schedule.reweighted_at(cursor.point)
        return sorted((before.keys() & self._mixture.spec.weighted_names) - now.keys())

    def _find_restarted_sources(self, position: Position) -> list[str]:
        """List the sources that are drawn on at this position, and do not go on where they were."""
        saved, spec = self._saved.cursor, self._mixture.spec
        progress = self._plan.order_since_change(saved).epoch_order(saved.epoch).progress

        def keep_going(name: str) -> bool:
            if name in self._saved_streams:
                return name in position.streams
            if name in self._repacked:
                return True
            before = progress.get(self._mixture.renamed.get(name, name))
            return bool(before and before.identity == spec.sources[name].order_identity)

        drawn = self._plan.sources_at(position.cursor).values()
        return [source.name for source in drawn if not keep_going(source.name)]
