"""How far each lane of a stream has come."""

import logging
import uuid
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from lightning_sampling.errors import SamplingError, printable
from lightning_sampling.plan.layout import Readers
from lightning_sampling.sources.source import Request
from lightning_sampling.streams.lane_reader import HeldRows, LaneReader
from lightning_sampling.streams.lanes import LaneState, count_lanes, reassign
from lightning_sampling.streams.stream import Stream

log = logging.getLogger(__name__)


class Ticket(NamedTuple):
    """Lets any worker read a lane: where that stood when this iteration began."""

    lane: int
    lanes: int
    state: LaneState
    lineage: int


class Receipt(NamedTuple):
    state: LaneState
    """After this batch."""
    rows: HeldRows


@dataclass(frozen=True)
class StreamPosition:
    lanes: int
    known: Mapping[int, tuple[LaneState, int]]
    """By lane, its state and the serial of its next sample."""
    is_shared: bool = False
    """Whether all ranks read its one lane. The plan then says which sample is whose, and the serial
    moves only with `passed`."""
    lineage: int = field(default_factory=lambda: uuid.uuid4().int)
    """A lane that a worker holds open is void for a position that was loaded since."""

    def after(self, request: Request, receipt: Receipt | None) -> "StreamPosition":
        state, serial = self.known[request.ticket.lane]
        serial = serial if self.is_shared else int(request.addresses[-1]) + 1
        known = {**self.known, request.ticket.lane: (receipt.state if receipt else state, serial)}
        return StreamPosition(self.lanes, known, self.is_shared, self.lineage)

    def passed(self, samples: int) -> "StreamPosition":
        state, serial = self.known[0]
        return replace(self, known={0: (state, serial + samples)})

    def without_windows(self) -> "StreamPosition":
        """Go on with the rows that have not been read, leaving those that wait in a window."""
        known = {
            lane: (replace(state, serial=serial, current=None, waiting=()), serial)
            for lane, (state, serial) in self.known.items()
        }
        return replace(self, known=known)

    def tally(self) -> Counter[str]:
        return sum((Counter(state.tally) for state, _ in self.known.values()), Counter[str]())


def for_readers(saved: StreamPosition | None, stream: Stream, readers: Readers) -> StreamPosition:
    """The same position, divided into lanes for these readers, of which a rank keeps its own."""
    lanes = count_lanes(stream, readers.ranks, readers.workers)
    each = max(lanes // readers.ranks, 1)
    kept = range(readers.rank * each, (readers.rank + 1) * each) if lanes > 1 else range(1)
    saved = saved or StreamPosition(lanes, dict.fromkeys(kept, (LaneState(), 0)))
    if not all(
        lane in saved.known for lane in (kept if lanes == saved.lanes else range(saved.lanes))
    ):
        raise SamplingError(
            f"{stream.where}: this state holds only one rank's place in the stream. Load it "
            "on that rank and layout, or save it while torch.distributed is running."
        )
    known = saved.known
    if lanes != saved.lanes:
        if kept[0] == 0:
            log.warning(
                printable(
                    f"{stream.where}: what is left of the stream is dealt to {lanes} readers, not "
                    f"{saved.lanes}. No row is lost or repeated in this pass, but the order "
                    "differs."
                )
            )
        old = []
        for lane, (state, serial) in sorted(saved.known.items()):
            # Ranks that share a lane may have gone on past the last window that this one saw.
            reader = LaneReader(stream, lane, saved.lanes, state)
            reader.reach(serial - 1)
            old.append((reader.state, serial))
        known = {lane: (state, 0) for lane, state in enumerate(reassign(stream, old, lanes))}
    return StreamPosition(lanes, {lane: known[lane] for lane in kept}, lanes < readers.ranks)
