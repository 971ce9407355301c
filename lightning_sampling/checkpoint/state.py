"""A position as plain data for a checkpoint, and back."""

import copy
import json
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from lightning_sampling.checkpoint.bad_rows import Ledgers
from lightning_sampling.checkpoint.board import Board
from lightning_sampling.checkpoint.position import Position
from lightning_sampling.checkpoint.signature import signature
from lightning_sampling.checkpoint.timeline import Timeline
from lightning_sampling.errors import SamplingError, brief, listing
from lightning_sampling.lm.encoder import ENCODING
from lightning_sampling.mixture.mixture import Mixture
from lightning_sampling.plan.batchers import Cursor, OpenWindow
from lightning_sampling.plan.history import History
from lightning_sampling.plan.integers import make_key
from lightning_sampling.plan.layout import Layout
from lightning_sampling.streams.lanes import LaneState
from lightning_sampling.streams.position import StreamPosition
from lightning_sampling.streams.probe import Probe, probe
from lightning_sampling.streams.source import StreamedSource

FORMAT, VERSION = "lightning_sampling", 2

_KEYS = "epoch", "position", "legs", "turn", "streams", "layout", "mixture"
_LAYOUT_KEYS = "batch_size", "world_size"
_MIXTURE_KEYS = "seed", "shuffle", "batching", "epoch_size", "schedule", "lm", "sources", "options"

LEFT_TO_TRAINER: Mapping[str, Any] = {}
"""What a Trainer gives our loader in place of its state, which comes through the module."""


def is_state(value: object) -> bool:
    return isinstance(value, Mapping) and value.get("format") == FORMAT


def find_state(checkpoint: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """By content: Lightning files it under the class's name, which a subclass may have changed."""
    return next((value for value in (checkpoint, *checkpoint.values()) if is_state(value)), None)


def check_format(state: Any) -> None:
    if not is_state(state):
        raise SamplingError(f"{brief(state)} is not a state of ours. Pass what state_dict() gave.")
    if "version" not in state:
        raise SamplingError(
            "The checkpoint's data state lacks version. Pass all that state_dict() gave."
        )
    if state["version"] not in range(1, VERSION + 1):
        raise SamplingError(
            f"The checkpoint's data state has format version {brief(state['version'])}, which "
            f"is newer than this release reads ({VERSION}). Upgrade lightning_sampling."
        )
    if missing := _missing_keys(state):
        raise SamplingError(
            f"The checkpoint's data state lacks {listing(missing)}. Pass all that state_dict() "
            "gave, or resume from another checkpoint."
        )


def _missing_keys(state: Mapping[str, Any]) -> list[str]:
    """List the keys that every state of this version has, and this one does not."""
    required = (*_KEYS, "history") if state["version"] > 1 else _KEYS
    if missing := [key for key in required if key not in state]:
        return missing
    parts = [
        ("layout", state["layout"], _LAYOUT_KEYS),
        ("mixture", state["mixture"], _MIXTURE_KEYS),
    ]
    parts += [(f"streams.{name}", at, ("lanes", "known")) for name, at in state["streams"].items()]
    return [f"{path}.{key}" for path, part, keys in parts for key in keys if key not in part]


def _stream_to_plain(stream: StreamPosition) -> dict[str, Any]:
    lanes = sorted({**stream.others, **stream.known}.items())
    known = [[lane, serial, state.to_plain()] for lane, (state, serial) in lanes]
    if not stream.others:
        return {"lanes": stream.lanes, "known": known}
    # Ranks hold states of different ages. `torch.distributed.checkpoint` would take each field in
    # a list from another rank, but takes a tuple whole.
    return {"lanes": stream.lanes, "known": tuple(known), "lineage": f"{stream.lineage:x}"}


def stream_from_plain(saved: Mapping[str, Any]) -> StreamPosition:
    known = {lane: (LaneState.from_plain(state), serial) for lane, serial, state in saved["known"]}
    lineage = int(saved["lineage"], 16) if "lineage" in saved else make_key(repr(known))
    return StreamPosition(saved["lanes"], known, lineage)


class StateCodec:
    def __init__(self, mixture: Mixture) -> None:
        self._mixture = mixture
        self._probes: dict[str, Probe] = {}
        self.ledgers = Ledgers(mixture.ledgers)

    @cached_property
    def signature(self) -> dict[str, Any]:
        return signature(self._mixture)

    def probe(self, name: str) -> Probe:
        """Of a stream. It reads rows and calls the user's filter, so take it before any save."""
        if name not in self._probes:
            source = self._mixture.opened[name].sources["train"]
            assert isinstance(source, StreamedSource)
            self._probes[name] = probe(source.stream)
        return self._probes[name]

    @cached_property
    def board(self) -> Board:
        return Board(make_key(repr(self.signature)))

    def save(self, position: Position, layout: Layout) -> dict[str, Any]:
        """Whole on any rank, and no other has to take part."""
        position, terms = self.board.freshened(position), self._mixture.terms
        history = (position.cursor.history or History((terms,))).until(position.cursor.point)
        way_here = {**history.to_plain(), "timeline": position.timeline.to_plain()}
        # The first release would not see a history, and so must refuse one that decides the order.
        is_steered = history.made or history.terms[0].stages[1:] != terms.stages[1:]
        window = {"window": position.cursor.window} if position.cursor.window else {}
        has_own_sizes = any(isinstance(key, str) for key, _ in position.cursor.legs)
        return {
            "format": FORMAT,
            "version": VERSION if is_steered or window or has_own_sizes else 1,
            "epoch": position.cursor.epoch,
            "position": position.cursor.position,
            "legs": [list(leg) for leg in position.cursor.legs],
            "turn": position.turn,
            "streams": {
                name: {
                    **_stream_to_plain(stream),
                    "probe": self.probe(name)._asdict(),
                    "identity": terms.sources[name].identity,
                }
                for name, stream in position.streams.items()
            },
            "layout": {"batch_size": layout.batch_size, "world_size": layout.world_size},
            "mixture": copy.deepcopy(self.signature),
            # One string, which `weights_only` loads at once and a sharded save leaves whole.
            "history": json.dumps({**way_here, "parked": position.parked, **window}),
            **({"encoding": ENCODING} if self._mixture.config.lm else {}),
            **self.ledgers.save(),
        }


def position_in(state: Mapping[str, Any]) -> Position:
    """As it was saved, with every stream parked. The first release saved no history."""
    check_format(state)
    cursor = Cursor(state["epoch"], state["position"], tuple(map(tuple, state["legs"])))
    if "history" not in state:
        return Position(cursor, state["turn"], parked=state["streams"])
    way_here = json.loads(state["history"])
    window = OpenWindow.from_plain(way_here["window"]) if "window" in way_here else None
    cursor = replace(cursor, history=History.from_plain(way_here), window=window)
    timeline, parked = Timeline.from_plain(way_here["timeline"]), way_here["parked"]
    return Position(cursor, state["turn"], {}, timeline, {**parked, **state["streams"]})
