"""How far training has come: a cursor for the plan, and a place in each lane of each stream."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from lightning_sampling.errors import SamplingError, printable
from lightning_sampling.plan.steps import Cursor
from lightning_sampling.sources.lane_reader import LaneReader
from lightning_sampling.sources.lanes import LaneState, redeal
from lightning_sampling.sources.stream import Stream

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StreamPosition:
    lanes: int
    known: Mapping[int, tuple[LaneState, int]]
    """By lane, its state and the serial of its next sample."""

    def without_windows(self) -> "StreamPosition":
        """Go on with the rows that have not been read, leaving those that wait in a window."""
        known = {
            lane: (replace(state, serial=serial, current=None, waiting=()), serial)
            for lane, (state, serial) in self.known.items()
        }
        return replace(self, known=known)

    def for_lanes(self, stream: Stream, lanes: int, own: range) -> "StreamPosition":
        """The same position, divided into this many lanes, of which a rank keeps its own."""
        needed = own if lanes == self.lanes else range(self.lanes)
        if not all(lane in self.known for lane in needed):
            raise SamplingError(
                f"{stream.where}: this state holds only one rank's place in the stream. Load it "
                "on that rank and layout, or save it while torch.distributed is running."
            )
        if lanes == self.lanes:
            return replace(self, known={lane: self.known[lane] for lane in own})
        old = []
        for lane in needed:
            state, serial = self.known[lane]
            # Ranks that share a lane may have gone on past the last window that this one saw.
            reader = LaneReader(stream, lane, self.lanes, state)
            reader.reach(serial - 1)
            old.append((reader.state, serial))
        if own[0] == 0:
            log.warning(
                printable(
                    f"{stream.where}: what is left of the stream is dealt to {lanes} readers, not "
                    f"{self.lanes}. No row is lost or repeated in this pass, but the order differs."
                )
            )
        states = redeal(stream, old, lanes)
        return StreamPosition(lanes, {lane: (states[lane], 0) for lane in own})


@dataclass(frozen=True)
class Position:
    cursor: Cursor = field(default_factory=Cursor)
    turn: int = 0
    """Steps so far. Workers take turns by it, so that every lane is read at the same rate."""
    streams: Mapping[str, StreamPosition] = field(default_factory=dict)

    def at_epoch(self, epoch: int) -> "Position":
        return replace(self, cursor=Cursor(epoch))
