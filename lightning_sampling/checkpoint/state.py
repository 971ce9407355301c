"""A position as plain data for a checkpoint, and back."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from datetime import timedelta
from functools import cached_property
from typing import Any

from lightning_sampling.checkpoint.first_encoding import REASON, retokenized
from lightning_sampling.checkpoint.position import Position
from lightning_sampling.checkpoint.ranks import from_all_ranks
from lightning_sampling.checkpoint.signature import differences, signature
from lightning_sampling.errors import SamplingError, brief, listing, warn
from lightning_sampling.lm.encoder import ENCODING
from lightning_sampling.mixture.mixture import Mixture
from lightning_sampling.plan.batchers import Cursor
from lightning_sampling.plan.layout import Layout, Readers
from lightning_sampling.streams.lanes import LaneState
from lightning_sampling.streams.position import StreamPosition

FORMAT, VERSION = "lightning_sampling", 1
PATIENCE = timedelta(minutes=10)


def is_state(value: object) -> bool:
    return isinstance(value, Mapping) and value.get("format") == FORMAT


def find_state(checkpoint: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """By content: Lightning files it under the class's name, which a subclass may have changed."""
    return next((value for value in (checkpoint, *checkpoint.values()) if is_state(value)), None)


def check_format(state: Any) -> None:
    if not is_state(state):
        raise SamplingError(f"{brief(state)} is not a state of ours. Pass what state_dict() gave.")
    if state.get("version") != VERSION:
        raise SamplingError(
            f"The checkpoint's data state has format version {brief(state.get('version'))}, which "
            f"is newer than this release reads ({VERSION}). Upgrade lightning_sampling."
        )


def of_all_ranks(position: Position, patience: timedelta = PATIENCE) -> Position:
    """Only rank 0's state is saved, so it must hold the other ranks' lanes too."""
    divided = {name: stream for name, stream in position.streams.items() if stream.lanes > 1}
    if not divided:
        return position
    everyone = from_all_ranks(divided, "Saving the position of a stream", patience)
    merged = {
        name: replace(
            stream, known={k: v for rank in everyone for k, v in rank[name].known.items()}
        )
        for name, stream in divided.items()
    }
    return replace(position, streams={**position.streams, **merged})


class StateCodec:
    def __init__(self, mixture: Mixture) -> None:
        self._mixture = mixture

    @cached_property
    def signature(self) -> dict[str, Any]:
        return signature(self._mixture)

    def save(self, position: Position, layout: Layout) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "version": VERSION,
            "epoch": position.cursor.epoch,
            "position": position.cursor.position,
            "legs": [list(leg) for leg in position.cursor.legs],
            "turn": position.turn,
            "streams": {
                name: {
                    "lanes": stream.lanes,
                    "known": [
                        [lane, at, s.to_plain()] for lane, (s, at) in sorted(stream.known.items())
                    ],
                }
                for name, stream in position.streams.items()
            },
            "layout": {"batch_size": layout.batch_size, "world_size": layout.world_size},
            "mixture": copy.deepcopy(self.signature),
            **({"encoding": ENCODING} if self._mixture.config.lm else {}),
        }

    def load(self, state: Mapping[str, Any], readers: Readers) -> Position:
        check_format(state)
        lanes = readers.ranks * readers.workers
        cursor = Cursor(state["epoch"], state["position"], tuple(map(tuple, state["legs"])))
        changes = differences(state["mixture"], self.signature)
        streams = {}
        for name, saved in state["streams"].items():
            before, now = (
                mixture["sources"].get(name, {}).get("stream")
                for mixture in (state["mixture"], self.signature)
            )
            if before["self_sharding"] and saved["lanes"] != lanes:
                changes.append(
                    f"sources.{name} shards itself, over {lanes} readers (ranks x workers) "
                    f"where there were {saved['lanes']}"
                )
            elif before == now and all(
                state["mixture"][key] == self.signature[key] for key in ("seed", "shuffle", "lm")
            ):
                known = {k: (LaneState.from_plain(s), at) for k, at, s in saved["known"]}
                streams[name] = StreamPosition(saved["lanes"], known)
        cut_short = []
        if self._mixture.config.lm and "encoding" not in state:
            for name in list(retokenized(self._mixture, state["mixture"]["sources"], streams)):
                changes.insert(0, f"sources.{name} {REASON}")
                if name in streams:
                    streams[name] = streams[name].without_windows()
                    cut_short.append(f"sources.{name}")
        position = Position(cursor, state["turn"], streams)
        if not changes:
            return position

        changed = listing(changes, 10)
        if self._mixture.config.on_mismatch == "error":
            raise SamplingError(
                f"The mixture changed since the checkpoint was saved: {changed}. Restore it, or "
                "set on_mismatch: next_epoch to start the next epoch under the new one."
            )
        epoch = cursor.epoch + (cursor.position > 0)
        restarted = [f"sources.{name}" for name in state["streams"] if name not in streams]
        note = f" These streams start again: {listing(restarted)}." if restarted else ""
        if cut_short:
            note += f" These go on after the rest of their shuffle buffers: {listing(cut_short)}."
        warn(f"The mixture changed ({changed}), so training goes on with epoch {epoch}.{note}")
        return position.at_epoch(epoch)
