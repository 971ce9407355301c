"""Keep a run's counts in tokens right when a resume gives its samples other lengths.

A state holds the mean lengths of its run. The samples that the run has had keep those, so a stage
starts at its tokens, and the epoch under way gets as many samples as make the tokens that it lacks.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from lightning_sampling.config.module import Config
from lightning_sampling.config.tokens import Tokens
from lightning_sampling.errors import SamplingError
from lightning_sampling.mixture.mixture import Mixture
from lightning_sampling.mixture.sample_lengths import PastSamples, SampleLengths
from lightning_sampling.order.batchers import Cursor
from lightning_sampling.order.schedule import Schedule
from lightning_sampling.state.format import read_position
from lightning_sampling.state.position import Position
from lightning_sampling.state.signature import digest_packing


def read_past_samples(state: Mapping[str, Any], config: Config) -> PastSamples:
    """Return the samples that a state's run has had, if both it and a config count tokens."""
    if not (config.counts_in_tokens and (lengths := _read_lengths(state)).means):
        return PastSamples()
    cursor = read_position(state).cursor
    first, end = _find_epoch(cursor)
    if not is_repacking(state, config):
        return PastSamples(first + cursor.position, lengths)
    if cursor.position and config.on_mismatch == "next_epoch":
        return PastSamples(end, lengths)
    # The samples that wait in an open window are given up, and their tokens are still to come.
    return PastSamples(first + cursor.position, lengths.then(first + cursor.given, 0))


def find_epoch_length(state: Mapping[str, Any], mixture: Mixture, cursor: Cursor) -> int | None:
    """Return the samples with which a state's epoch keeps its tokens, if it is counted in those."""
    saved = _read_lengths(state)
    if not (cursor.position and saved.means and mixture.given_config.has_epochs_in_tokens):
        return None
    first, end = _find_epoch(cursor)
    return max(mixture.sample_lengths.sample_at(saved.tokens_before(end)) - first, cursor.position)


def is_repacking(state: Mapping[str, Any], config: Config) -> bool:
    """Return whether a config, or one of its sources, packs otherwise than a state's run did."""
    if not ((before := state["mixture"]["lm"]) and config.lm):
        return False
    if "packing_digest" in state:
        return bool(state["packing_digest"] != digest_packing(config))
    # Formats 1 and 2 have no digest, and their sources had no options of their own.
    return any(before[key] != getattr(config.lm, key) for key in ("max_length", "packing"))


def note_repacking(state: Mapping[str, Any], config: Config, position: Position) -> Position:
    """Note in a state's position if it is repacked, and refuse stages whose tokens are unknown."""
    timeline = position.timeline
    if position.turn and is_repacking(state, config):
        timeline = replace(timeline, is_repacked=True)
    if timeline.is_repacked and not _read_lengths(state).means:
        timeline = replace(timeline, has_uncounted_tokens=True)
    for stage in config.stages if timeline.has_uncounted_tokens else ():
        if isinstance(stage.from_sample, Tokens) and stage.from_sample:
            raise SamplingError(
                f"{stage.where}.from_sample: {stage.from_sample:,} tokens cannot be placed, since "
                "the run has had samples of another length while no count was in tokens. Give it "
                "in samples, or as from_step."
            )
    return replace(position, timeline=timeline)


def _read_lengths(state: Mapping[str, Any]) -> SampleLengths:
    return SampleLengths(tuple(map(tuple, state.get("sample_lengths", ()))))


def _find_epoch(cursor: Cursor) -> tuple[int, int]:
    """Return the run's samples before a saved cursor's epoch, and those before the next."""
    assert cursor.history is not None
    changes = cursor.history.changes
    schedule = Schedule(cursor.history.specs[-1], changes[-1].start if changes else None)
    return schedule.first_sample(cursor.epoch), schedule.first_sample(cursor.epoch + 1)
