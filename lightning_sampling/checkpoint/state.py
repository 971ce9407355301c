"""A position as plain data for a checkpoint, and back."""

import copy
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from lightning_sampling.checkpoint.bad_rows import Ledgers
from lightning_sampling.checkpoint.board import Board
from lightning_sampling.checkpoint.first_encoding import REASON, retokenized
from lightning_sampling.checkpoint.position import Position
from lightning_sampling.checkpoint.signature import differences, signature
from lightning_sampling.errors import SamplingError, brief, listing, warn
from lightning_sampling.lm.encoder import ENCODING
from lightning_sampling.mixture.mixture import Mixture
from lightning_sampling.plan.batchers import Cursor
from lightning_sampling.plan.integers import make_key
from lightning_sampling.plan.layout import Layout, Readers
from lightning_sampling.streams.lanes import LaneState
from lightning_sampling.streams.position import StreamPosition
from lightning_sampling.streams.probe import Probe, probe
from lightning_sampling.streams.source import StreamedSource

FORMAT, VERSION = "lightning_sampling", 1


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


def _stream_to_plain(stream: StreamPosition) -> dict[str, Any]:
    lanes = sorted({**stream.others, **stream.known}.items())
    known = [[lane, serial, state.to_plain()] for lane, (state, serial) in lanes]
    if not stream.others:
        return {"lanes": stream.lanes, "known": known}
    # Ranks hold states of different ages. `torch.distributed.checkpoint` would take each field in
    # a list from another rank, but takes a tuple whole.
    return {"lanes": stream.lanes, "known": tuple(known), "lineage": f"{stream.lineage:x}"}


def _stream_from_plain(saved: Mapping[str, Any]) -> StreamPosition:
    known = {lane: (LaneState.from_plain(state), serial) for lane, serial, state in saved["known"]}
    lineage = int(saved["lineage"], 16) if "lineage" in saved else make_key(repr(known))
    return StreamPosition(saved["lanes"], known, lineage)


class StateCodec:
    def __init__(self, mixture: Mixture) -> None:
        self._mixture = mixture
        self._ledgers = Ledgers({name: opened.ledger for name, opened in mixture.opened.items()})

    @cached_property
    def signature(self) -> dict[str, Any]:
        return signature(self._mixture)

    @cached_property
    def probes(self) -> dict[str, Probe]:
        """By stream. It reads rows and calls the user's filter, so take it before any save."""
        sources = self._mixture.sources("train").values()
        return {s.name: probe(s.stream) for s in sources if isinstance(s, StreamedSource)}

    @cached_property
    def board(self) -> Board:
        return Board(make_key(repr(self.signature)))

    def save(self, position: Position, layout: Layout) -> dict[str, Any]:
        """Whole on any rank, and no other has to take part."""
        position = self.board.freshened(position)
        return {
            "format": FORMAT,
            "version": VERSION,
            "epoch": position.cursor.epoch,
            "position": position.cursor.position,
            "legs": [list(leg) for leg in position.cursor.legs],
            "turn": position.turn,
            "streams": {
                name: {**_stream_to_plain(stream), "probe": self.probes[name]._asdict()}
                for name, stream in position.streams.items()
            },
            "layout": {"batch_size": layout.batch_size, "world_size": layout.world_size},
            "mixture": copy.deepcopy(self.signature),
            **({"encoding": ENCODING} if self._mixture.config.lm else {}),
            **self._ledgers.save(),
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
                streams[name] = _stream_from_plain(saved)
        cut_short = []
        if self._mixture.config.lm and "encoding" not in state:
            cut_short = list(retokenized(self._mixture, state["mixture"]["sources"], streams))
            changes[:0] = (f"sources.{name} {REASON}" for name in cut_short)
        for name, stream in streams.items():
            now = self.probes[name]
            before = Probe(**state["streams"][name].get("probe", now._asdict()))
            if before.left_out != now.left_out:
                changes.append(f"sources.{name}.filter keeps other rows than it did")
                cut_short.append(name)
            elif before.digest != now.digest:
                streams[name] = stream.branched("other functions")
                warn(
                    f"sources.{name}: its filter or map, or a version of what they use, changed "
                    "since the checkpoint was saved. The stream goes on where it was. If they now "
                    "give other rows, some may be lost or repeated here: restore them to be exact."
                )
        cut_short = [name for name in streams if name in cut_short]
        streams |= {name: streams[name].without_windows() for name in cut_short}
        position = Position(cursor, state["turn"], streams)
        if not changes or self._mixture.config.on_mismatch != "error":
            self._ledgers.load(state)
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
            named = listing(f"sources.{name}" for name in cut_short)
            note += f" These go on after the rest of their shuffle buffers: {named}."
        warn(f"The mixture changed ({changed}), so training goes on with epoch {epoch}.{note}")
        return position.at_epoch(epoch)
