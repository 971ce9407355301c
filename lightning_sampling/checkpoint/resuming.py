"""Where a run goes on from a state, under a config that may have changed since."""

import sys
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from lightning_sampling.checkpoint.first_encoding import REASON, retokenized
from lightning_sampling.checkpoint.first_format import first_terms, first_timeline, identity_in
from lightning_sampling.checkpoint.position import Position
from lightning_sampling.checkpoint.signature import differences, signature
from lightning_sampling.checkpoint.state import StateCodec, position_in, stream_from_plain
from lightning_sampling.checkpoint.steering import Steering, begun
from lightning_sampling.checkpoint.timeline import Gap
from lightning_sampling.errors import SamplingError, listing, warn
from lightning_sampling.mixture.changes import (
    changed,
    in_samples,
    shares_at,
    weights_at,
    with_added_stages,
)
from lightning_sampling.mixture.mixture import Mixture
from lightning_sampling.plan.batchers import Cursor, OpenWindow
from lightning_sampling.plan.history import History
from lightning_sampling.plan.integers import ints
from lightning_sampling.plan.layout import Layout
from lightning_sampling.plan.log import packed_rows, unpacked_rows
from lightning_sampling.plan.schedule import Schedule
from lightning_sampling.plan.terms import StageTerms
from lightning_sampling.streams.position import StreamPosition
from lightning_sampling.streams.probe import Probe


def resumed(state: Mapping[str, Any], codec: StateCodec, steering: Steering) -> Position:
    position = _Resume(state, codec, steering).position()
    codec.ledgers.load(state)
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
    def __init__(self, state: Mapping[str, Any], codec: StateCodec, steering: Steering) -> None:
        self._saved = position_in(state)
        self._state, self._codec, self._steering = state, codec, steering
        self._plan, self._mixture = steering.plan, steering.plan.mixture
        self._changes: list[str] = []
        self._cut_short: list[str] = []
        """Sources whose open windows, or packed samples, are no longer what they were."""

    def position(self) -> Position:
        earlier, on_mismatch = self._without_added_stages(), self._mixture.config.on_mismatch
        now = self._codec.signature if earlier is self._mixture else signature(earlier)
        self._changes += differences(self._state["mixture"], now)
        streams, parked = self._streams()
        is_sure = self._saved.cursor.history is not None or self._imply_history(earlier)
        position = replace(self._saved, streams=streams, parked=parked)
        self._check_skips()
        self._compare_steered()
        if not self._changes:
            cursor = with_added_stages(self._plan, self._steering.layout, position.cursor)
            return replace(position, cursor=self._counting_on(cursor))

        changes = listing(self._changes, 10)
        if on_mismatch == "error":
            raise SamplingError(
                f"The mixture changed since the checkpoint was saved: {changes}. Restore it, or "
                "set on_mismatch: continue to go on at this step under the new one, or "
                "on_mismatch: next_epoch to start the next epoch under it."
            )
        unsure = (
            "The first release did not save the weights of a stage in mid-epoch, and the config "
            "no longer has them, so rows that were trained on may come again. To be exact, resume "
            "once under the old config and save."
        )
        if on_mismatch == "continue" and not is_sure:
            raise SamplingError(f"on_mismatch: 'continue' cannot go on from here. {unsure}")
        position = self._under_config(position, on_mismatch == "next_epoch")
        epoch, sample = position.cursor.point
        shares = shares_at(self._plan, position.cursor)
        notes = [
            f"The mixture changed ({changes}), so training goes on with epoch {epoch}"
            f"{f', at its sample {sample:,}' * (sample > 0)}, and the shares "
            f"{listing(f'{name} {share:.1%}' for name, share in shares.items() if share)}.",
            *self._notes_on_sources(position),
        ]
        warn(" ".join(notes + [unsure] * (not is_sure)))
        return position

    def _without_added_stages(self) -> Mixture:
        """A stage that starts after the checkpoint changes nothing that has been."""
        saved, cursor, schedule = self._state["mixture"], self._saved.cursor, None
        if cursor.history:
            schedule = self._plan.course(cursor).schedule
        size, stages = saved["epoch_size"], self._mixture.config.schedule

        def is_added(from_epoch: int | None, from_sample: int | None) -> bool:
            sample = from_sample or (from_epoch or 0) * size
            stage = StageTerms(from_epoch, from_sample, {})
            start = schedule.start_of(stage) if schedule else divmod(sample, size)
            return sample not in (0, *saved["schedule"]) and start >= cursor.point

        kept = tuple(stage for stage in stages if not is_added(stage.from_epoch, stage.from_sample))
        try:
            return self._mixture if len(kept) == len(stages) else self._mixture.with_schedule(kept)
        except SamplingError:
            return self._mixture

    def _streams(self) -> tuple[dict[str, StreamPosition], dict[str, Any]]:
        """Those that go on, and those that stay parked."""
        state, mixture, streams, parked = self._state, self._mixture, {}, {}
        readers = self._steering.layout.readers(0)
        lanes = readers.ranks * readers.workers
        for name, saved in self._saved.parked.items():
            before = saved.get("identity") or identity_in(state["mixture"], name, mixture)
            if name not in mixture.terms.sources:
                parked[name] = {**saved, "identity": before}
            elif mixture.opened[name].config.self_sharding and saved["lanes"] != lanes:
                self._changes.append(
                    f"sources.{name} shards itself, over {lanes} readers (ranks x workers) "
                    f"where there were {saved['lanes']}"
                )
            elif before == mixture.terms.sources[name].identity:
                streams[name] = stream_from_plain(saved)
        if mixture.config.lm and "encoding" not in state:
            self._cut_short += retokenized(mixture, state["mixture"]["sources"], streams)
            self._changes[:0] = (f"sources.{name} {REASON}" for name in self._cut_short)
        for name, stream in streams.items():
            now = self._codec.probe(name)
            then = Probe(**self._saved.parked[name].get("probe", now._asdict()))
            if then.left_out != now.left_out:
                self._changes.append(f"sources.{name}.filter keeps other rows than it did")
                self._cut_short.append(name)
            elif then.digest != now.digest:
                streams[name] = stream.branched("other functions")
                warn(
                    f"sources.{name}: its filter or map, or a version of what they use, changed "
                    "since the checkpoint was saved. The stream goes on where it was. If they now "
                    "give other rows, some may be lost or repeated here: restore them to be exact."
                )
        cut = {name: streams[name].without_windows() for name in streams if name in self._cut_short}
        return streams | cut, parked

    def _imply_history(self, earlier: Mixture) -> bool:
        """For a state that has none. Gives whether that is sure."""
        saved, terms, is_sure = self._saved, earlier.terms, True
        if self._changes:
            terms, is_sure = first_terms(
                self._state["mixture"], self._mixture, saved.cursor.point, self._cut_short
            )
        saved = replace(saved, cursor=replace(saved.cursor, history=History((terms,))))
        self._saved = replace(saved, timeline=first_timeline(self._state, saved, self._steering))
        return is_sure

    @property
    def _last_step(self) -> int:
        """That at which the latest batches began. Several optimizers count a step each."""
        return self._saved.step - max(self._saved.timeline.paces[-1].steps, 1)

    def _check_skips(self) -> None:
        made = dict(self._saved.timeline.skips)
        for skip in self._mixture.config.skip:
            if (
                made.get(skip.at_step, skip.steps if skip.at_step > self._last_step else 0)
                != skip.steps
            ):
                other = f"one of {made[skip.at_step]:,} steps" if skip.at_step in made else "none"
                raise SamplingError(
                    f"{skip.where}: at_step {skip.at_step:,} with steps {skip.steps:,} lies behind "
                    f"the checkpoint, which is at step {self._saved.step:,} and made {other} "
                    "there. Resume from an earlier checkpoint, or remove this skip."
                )

    def _compare_steered(self) -> None:
        """What a signature does not hold."""
        timeline, sources = self._saved.timeline, self._mixture.terms.sources
        made = dict(timeline.stages)
        now = dict(map(begun, self._mixture.config.step_stages))
        for step in sorted(made.keys() | {step for step in now if step <= self._last_step}):
            if made.get(step) != now.get(step):
                self._changes.append(f"the stage from step {step:,} is not as it was then")
        course = self._plan.course(self._saved.cursor)
        for name, weight in course.change.reweighted.items() if course.change else ():
            if weight and name not in self._state["mixture"]["sources"]:
                if course.terms.sources[name] != sources.get(name):
                    self._changes.append(f"sources.{name}, which was turned on, is not as it was")

    def _under_config(self, position: Position, ends_epoch: bool) -> Position:
        steering, cursor, timeline = self._steering, position.cursor, position.timeline
        stages = [s for s in self._mixture.config.step_stages if self._has_begun(s.from_step or 0)]
        timeline = replace(timeline, stages=tuple(map(begun, stages)))
        if ends_epoch := ends_epoch and cursor.position > 0:
            stint = steering.stint(position, cursor.epoch)
            timeline = replace(timeline, gaps=(*timeline.gaps, steering.gap(stint, stint.steps)))
        weights = self._kept_weights() if timeline.stages == position.timeline.stages else {}
        for stage in () if weights else stages:
            weights |= in_samples(self._mixture, stage.weights, f"{stage.where}.weights")
        cursor = changed(
            self._plan, steering.layout, cursor, weights, "sources", ends_epoch=ends_epoch
        )
        return self._readable(
            replace(position, cursor=self._counting_on(cursor), timeline=timeline)
        )

    def _counting_on(self, cursor: Cursor) -> Cursor:
        """Buckets that are turned on in mid-epoch go on from the run's own `batch_idx`."""
        if not (self._steering.layout.buckets and cursor.position) or cursor.window:
            return cursor
        starts = self._saved.timeline.starts
        layout = Layout.from_plain(starts[-1].layout) if starts else Layout(**self._state["layout"])
        steps = self._plan.batch_idx(layout, self._saved.cursor)
        return replace(cursor, window=OpenWindow("", steps))

    def _readable(self, position: Position) -> Position:
        """Without those of an open window's samples whose source has changed or gone."""
        if not (window := (cursor := position.cursor).window):
            return position
        now, kept, dropped = self._mixture.terms, [], Counter[str]()
        places = unpacked_rows(window.positions)
        sources = self._plan.positions(cursor).locate(places)[0].tolist()
        for place, number in zip(places.tolist(), sources, strict=True):
            course = self._plan.course(replace(cursor, position=place))
            name = course.names[number]
            then, source = course.terms.sources[name], now.sources.get(name)
            if source and then.identity == source.identity and now.batching != "quota":
                kept.append(place)
            else:
                dropped[name] += 1
        gaps = [Gap(cursor.epoch, window.steps, 0, dropped)] * bool(dropped)
        timeline = replace(position.timeline, gaps=(*position.timeline.gaps, *gaps))
        window = (
            None if now.batching == "quota" else window._replace(positions=packed_rows(ints(kept)))
        )
        return replace(position, cursor=replace(cursor, window=window), timeline=timeline)

    def _has_begun(self, step: int) -> bool:
        return step <= self._last_step or step in dict(self._saved.timeline.stages)

    def _kept_weights(self) -> dict[str, float]:
        """What was reweighted stays, unless the config now has other weights for its sources."""
        cursor, terms = self._saved.cursor, self._mixture.terms
        course, config = self._plan.course(cursor), self._mixture.config
        reweighted = course.schedule.reweighted_at(cursor.point)
        if not (kept := {name: reweighted[name] for name in reweighted if name in terms.sources}):
            return {}
        outset, saved = course.schedule.outset, self._state["mixture"]["sources"]
        before, now = (weights_at(Schedule(t, outset), cursor) for t in (course.terms, terms))
        for name in before.keys() & now.keys():
            # A weight in samples also moves with a source's size, or its tokens in a sample.
            if course.terms.sources[name].identity == terms.sources[name].identity:
                if before[name] != now[name]:
                    return {}
            elif name in saved and name in self._codec.signature["sources"]:
                then, given = (
                    s[name]["options"] for s in (saved, self._codec.signature["sources"])
                )
                if then["weight"] != given["weight"]:
                    return {}
        is_weighted = config.schedule or any(source.weight for source in config.sources.values())
        if not is_weighted and now.keys() - kept.keys() and any(kept.values()):
            # A new source has its budget, so the others together must have theirs.
            budgets = float(min(sum(now[name] for name in kept), sys.float_info.max))
            kept = {name: weight / sum(kept.values()) * budgets for name, weight in kept.items()}
        weights = list(weights_at(Schedule(terms, outset, kept), cursor).values())
        return kept if terms.ceilings.can_fill(terms.epoch_size, weights) else {}

    def _notes_on_sources(self, position: Position) -> list[str]:
        saved = self._saved.cursor
        standings = self._plan.course(saved).order(saved.epoch).standings
        afresh = [
            f"sources.{name}"
            for source in self._plan.sources_at(position.cursor).values()
            if (name := source.name) not in position.streams
            if name in self._saved.parked
            or name not in standings
            or standings[name].identity != self._mixture.terms.sources[name].identity
        ]
        cut = [f"sources.{name}" for name in position.streams if name in self._cut_short]
        reweighted = [
            self._plan.course(cursor).schedule.reweighted_at(cursor.point)
            for cursor in (saved, position.cursor)
        ]
        dropped = sorted(
            reweighted[0].keys() & self._mixture.terms.sources.keys() - {*reweighted[1]}
        )
        notes = {
            f"The config's weights replace what reweight gave to {listing(dropped)}.": dropped,
            f"These are new or changed, and start afresh: {listing(afresh)}.": afresh,
            f"These go on after the rest of their shuffle buffers: {listing(cut)}.": cut,
        }
        return [note for note, names in notes.items() if names]
