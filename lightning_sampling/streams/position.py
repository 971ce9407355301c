"""How far each lane of a stream has come."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from lightning_sampling.errors import SamplingError, printable
from lightning_sampling.plan.integers import make_key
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
    stand_ins: tuple[int, ...] = ()
    """By draw."""


@dataclass(frozen=True)
class StreamPosition:
    lanes: int
    known: Mapping[int, tuple[LaneState, int]]
    """By lane, a state and the serial of its next sample. The state may be of an earlier window,
    since a reader goes forward from it."""
    lineage: int
    """Positions of one lineage have the same sample at each serial of a lane, on every rank. A lane
    that a worker holds open, or a state that a rank has posted, is void for any other."""
    others: Mapping[int, tuple[LaneState, int]] = field(default_factory=dict)
    """The same for the lanes that other ranks read. Their serials move with `dealt`."""
    is_shared: bool = False
    """Whether all ranks read its one lane. The plan then says which sample is whose, and the serial
    moves only with `passed`."""

    def after(self, request: Request, receipt: Receipt | None) -> "StreamPosition":
        state, serial = self.known[request.ticket.lane]
        serial = serial if self.is_shared else int(request.addresses[-1]) + 1
        known = {**self.known, request.ticket.lane: (receipt.state if receipt else state, serial)}
        return StreamPosition(self.lanes, known, self.lineage, self.others, self.is_shared)

    def passed(self, samples: int) -> "StreamPosition":
        state, serial = self.known[0]
        return replace(self, known={0: (state, serial + samples)})

    def dealt(self, samples: Sequence[int], with_own: bool) -> "StreamPosition":
        """After each lane has given this many more. This rank's own move with `after`, unless
        their samples are skipped."""
        known, others = (
            {lane: (state, at + samples[lane]) for lane, (state, at) in lanes.items()}
            for lanes in (self.known, self.others)
        )
        return replace(self, known=known if with_own else self.known, others=others)

    def branched(self, reason: str | int) -> "StreamPosition":
        """With a lineage of its own, for lanes that may give other samples from here on."""
        serials = (serial for _, (_, serial) in sorted(self.known.items()))
        return replace(self, lineage=make_key(self.lineage, reason, *serials))

    def without_windows(self) -> "StreamPosition":
        """Go on with the rows that have not been read, leaving those that wait in a window."""
        known = {}
        for lane, (state, serial) in self.known.items():
            # From an earlier window's state, the reader still has to pass what was given since.
            end = state.end + sum(window.end - window.begin for window in state.waiting)
            known[lane] = replace(state, serial=min(serial, end), current=None, waiting=()), serial
        return replace(self, known=known).branched("without windows")

    def tally(self, *, with_others: bool = False) -> Counter[str]:
        lanes = {**self.others, **self.known} if with_others else self.known
        return sum((Counter(state.tally) for state, _ in lanes.values()), Counter[str]())


def for_readers(saved: StreamPosition | None, stream: Stream, readers: Readers) -> StreamPosition:
    """The same position, divided into lanes for these readers, of which a rank reads its own."""
    lanes = count_lanes(stream, readers.ranks, readers.workers)
    each = max(lanes // readers.ranks, 1)
    kept = range(readers.rank * each, (readers.rank + 1) * each) if lanes > 1 else range(1)
    saved = saved or StreamPosition(lanes, dict.fromkeys(range(lanes), (LaneState(), 0)), lanes)
    known, lineage = {**saved.others, **saved.known}, saved.lineage
    if not all(lane in known for lane in (kept if lanes == saved.lanes else range(saved.lanes))):
        raise SamplingError(
            f"{stream.where}: this state holds only one rank's place in the stream. Load it "
            "on that rank and layout."
        )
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
        for lane, (state, serial) in sorted(known.items()):
            # Other ranks may have gone on past the last window that the one which saved knew of.
            reader = LaneReader(stream, lane, saved.lanes, state)
            reader.reach(serial - 1)
            old.append((reader.state, serial))
        lineage = replace(saved, known=known).branched(lanes).lineage
        known = {lane: (state, 0) for lane, state in enumerate(reassign(stream, old, lanes))}
    own = {lane: known.pop(lane) for lane in kept}
    return StreamPosition(lanes, own, lineage, known, lanes < readers.ranks)
