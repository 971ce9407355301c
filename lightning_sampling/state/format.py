"""Write a position as plain data for a checkpoint, and read it back.

A state holds only what `torch.load` accepts under `weights_only`. Its keys are the checkpoint
format, so never rename one. States are always written in the newest format, and must pass through
`migrations.upgrade` before `read_position` reads them.
"""

import copy
import json
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from lightning_sampling.errors import SamplingError, join_names, short_repr
from lightning_sampling.lm.encoder import ENCODING
from lightning_sampling.mixture.mixture import Mixture
from lightning_sampling.order.batchers import Cursor, OpenWindow
from lightning_sampling.order.history import History
from lightning_sampling.order.integers import make_key
from lightning_sampling.order.layout import Layout
from lightning_sampling.state.bad_rows import BadRowLogs
from lightning_sampling.state.position import Position
from lightning_sampling.state.shared_lanes import SharedLanes
from lightning_sampling.state.signature import digest_options, digest_packing, make_signature
from lightning_sampling.state.timeline import Timeline
from lightning_sampling.streams.division import Division
from lightning_sampling.streams.lanes import LaneState
from lightning_sampling.streams.position import StreamPosition
from lightning_sampling.streams.probe import Probe, probe
from lightning_sampling.streams.source import StreamedSource

FORMAT, VERSION = "lightning_sampling", 3

_KEYS_SINCE_VERSION = {
    1: ("epoch", "position", "legs", "turn", "streams", "layout", "mixture"),
    2: ("history",),
    3: ("data",),
}
_LAYOUT_KEYS = "batch_size", "world_size"
_MIXTURE_KEYS = "seed", "shuffle", "batching", "epoch_size", "schedule", "lm", "sources", "options"
_STREAM_KEYS = "lanes", "known"

LEFT_TO_TRAINER: Mapping[str, Any] = {}
"""The placeholder that a Trainer loads into our loader. The real state comes through the module."""


def is_state(value: object) -> bool:
    return isinstance(value, Mapping) and value.get("format") == FORMAT


def find_state(checkpoint: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """Return our state in a checkpoint, or None.

    It is found by its content, since Lightning's key is the module's class name, which may change.
    """
    return next((value for value in (checkpoint, *checkpoint.values()) if is_state(value)), None)


def check_format(state: Any) -> None:
    """Raise an error unless a value is a complete state, of a version that this release reads."""
    if not is_state(state):
        raise SamplingError(
            f"{short_repr(state)} is not a state of ours. Pass what state_dict() gave."
        )
    if "version" not in state:
        raise SamplingError(
            "The checkpoint's data state lacks version. Pass all that state_dict() gave."
        )
    if state["version"] not in range(1, VERSION + 1):
        raise SamplingError(
            f"The checkpoint's data state has format version {short_repr(state['version'])}, which "
            f"is newer than this release reads ({VERSION}). Upgrade lightning_sampling."
        )
    if missing := _find_missing_keys(state):
        raise SamplingError(
            f"The checkpoint's data state lacks {join_names(missing)}. Pass all that state_dict() "
            "gave, or resume from another checkpoint."
        )


def _find_missing_keys(state: Mapping[str, Any]) -> list[str]:
    """List the keys that a state of its version must have, and that this state lacks."""
    missing = []
    for version, keys in _KEYS_SINCE_VERSION.items():
        if version <= state["version"]:
            missing += [key for key in keys if key not in state]
    if missing:
        return missing
    sections = [
        ("layout", state["layout"], _LAYOUT_KEYS),
        ("mixture", state["mixture"], _MIXTURE_KEYS),
        *((f"streams.{name}", stream, _STREAM_KEYS) for name, stream in state["streams"].items()),
    ]
    return [f"{path}.{key}" for path, values, keys in sections for key in keys if key not in values]


class StateCodec:
    """Write the states of one mixture, and keep what a state needs beside the position."""

    is_reload_due = False
    """Whether the sources are to be opened again when the next epoch begins."""

    def __init__(self, mixture: Mixture) -> None:
        self._mixture = mixture
        self.options_digest = digest_options(mixture.given_config)
        """A state that awaits a reload holds this, since only its data may differ on a resume."""
        self._packing_digest = digest_packing(mixture.given_config)
        # This reads rows, so it must not wait for a save, which may come in a signal handler.
        self._record = mixture.record.text
        self._probes: dict[str, Probe] = {}
        self.bad_row_logs = BadRowLogs(mixture.bad_row_logs)

    @cached_property
    def signature(self) -> dict[str, Any]:
        return make_signature(self._mixture)

    def probe(self, name: str) -> Probe:
        """Return what a checkpoint records of a stream's `filter` and `map`.

        The first call reads rows and runs the user's filter. Make it before any save, which may
        come in a signal handler.
        """
        if name not in self._probes:
            source = self._mixture.opened[name].sources["train"]
            assert isinstance(source, StreamedSource)
            self._probes[name] = probe(source.stream)
        return self._probes[name]

    @cached_property
    def shared_lanes(self) -> SharedLanes:
        return SharedLanes(make_key(repr(self.signature)))

    def save(self, position: Position, layout: Layout) -> dict[str, Any]:
        """Return the state at a position. It serves all ranks, and needs no call on any other."""
        position, spec = self.shared_lanes.with_latest_states(position), self._mixture.spec
        cursor = position.cursor
        history = (cursor.history or History((spec,))).until(cursor.point)
        state = {
            "format": FORMAT,
            "version": VERSION,
            "epoch": cursor.epoch,
            "position": cursor.position,
            "legs": [list(segment) for segment in cursor.size_segments],
            "turn": position.turn,
            "streams": {
                name: {
                    **_dump_stream(stream),
                    "probe": self.probe(name)._asdict(),
                    "identity": spec.sources[name].identity,
                }
                for name, stream in position.streams.items()
            },
            "layout": {"batch_size": layout.batch_size, "world_size": layout.world_size}
            | ({"repeats": layout.repeats} if layout.repeats > 1 else {}),
            "mixture": copy.deepcopy(self.signature),
            "history": dump_history(history, position),
            "data": self._record,
        }
        if self._mixture.has_divided_streams or position.paused_streams:
            state["stream_layout"] = list(layout.readers(0).stream_layout)
        if self._mixture.total_steps:
            state["total_steps"] = self._mixture.total_steps
        if self._mixture.kept_steps:
            state["kept_steps"] = dict(self._mixture.kept_steps)
        if means := self._mixture.sample_lengths.means:
            state["sample_lengths"] = list(map(list, means))
        if self.is_reload_due:
            state["reload"] = self.options_digest
        if self._mixture.config.lm:
            state["packing_digest"] = self._packing_digest
            state["encoding"] = ENCODING
        return state | self._mixture.given_weights.to_state() | self.bad_row_logs.save()


def dump_history(history: History, position: Position) -> str:
    """Return a history, with a position's timeline, paused streams and open window, as JSON.

    `weights_only` loads a single string quickly, and a sharded save leaves it whole.
    """
    plain = {
        **history.to_plain(),
        "timeline": position.timeline.to_plain(),
        "parked": position.paused_streams,
    }
    if position.cursor.window:
        plain["window"] = position.cursor.window
    if position.cursor.steps:
        plain["steps"] = position.cursor.steps
    return json.dumps(plain)


def read_cursor(state: Mapping[str, Any]) -> Cursor:
    """Return a state's cursor, without its history or its open window."""
    return Cursor(state["epoch"], state["position"], tuple(map(tuple, state["legs"])))


def read_position(state: Mapping[str, Any]) -> Position:
    """Return a state's position with every stream paused. The resume decides which ones go on."""
    plain = json.loads(state["history"])
    window = OpenWindow.from_plain(plain["window"]) if "window" in plain else None
    history = History.from_plain(plain)
    return Position(
        replace(read_cursor(state), history=history, window=window, steps=plain.get("steps")),
        state["turn"],
        timeline=Timeline.from_plain(plain["timeline"]),
        paused_streams={**plain["parked"], **state["streams"]},
    )


def _dump_stream(stream: StreamPosition) -> dict[str, Any]:
    offsets, lanes = stream.offsets.tolist(), sorted(stream.states.items())
    known = [[lane, offsets[lane], state.to_plain()] for lane, state in lanes]
    plain = {
        "lanes": stream.division.lanes,
        "division": list(stream.division),
        "known": known,
        "replaces in turn": stream.replaces_in_turn,
    }
    if stream.own is None:
        return plain
    # Ranks hold lane states of different ages. `torch.distributed.checkpoint` could take each field
    # in a list from another rank, but takes a tuple whole.
    return plain | {"known": tuple(known), "lineage": f"{stream.generation:x}"}


def read_stream(saved: Mapping[str, Any]) -> StreamPosition:
    """Return the position in one entry of a state's `streams`."""
    states, offsets = {}, np.zeros(saved["lanes"], np.int64)
    for lane, offset, state in saved["known"]:
        states[lane], offsets[lane] = LaneState.from_plain(state), offset
    generation = int(saved["lineage"], 16) if "lineage" in saved else make_key(repr(saved["known"]))
    division = Division(*saved["division"])
    return StreamPosition(division, offsets, states, generation, saved["replaces in turn"])
