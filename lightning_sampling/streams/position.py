"""How far each lane of a stream has come."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from lightning_sampling.errors import SamplingError, escape_controls
from lightning_sampling.order.integers import make_key
from lightning_sampling.order.layout import Readers
from lightning_sampling.sources.source import ReaderState, Request
from lightning_sampling.streams.lane_reader import LaneReader
from lightning_sampling.streams.lanes import LaneState, count_lanes, reassign
from lightning_sampling.streams.stream import Stream

log = logging.getLogger(__name__)


class LaneArguments(NamedTuple):
    """A request's lane, and the lane's state when the iteration began. Any worker can read on."""

    lane: int
    lanes: int
    state: LaneState
    generation: int
    replaces_in_turn: bool = False


@dataclass(frozen=True)
class StreamPosition:
    """One rank's position in a stream."""

    lanes: int
    known: Mapping[int, tuple[LaneState, int]]
    """The state and the next offset of each lane that this rank reads. The state may be that of an
    earlier window, since a reader goes forward from it."""
    generation: int
    """Positions of one generation have the same sample at each offset of a lane, on every rank. A
    lane that a worker holds open, or a state that a rank has posted, serves no other generation."""
    others: Mapping[int, tuple[LaneState, int]] = field(default_factory=dict)
    """The same for the lanes that other ranks read. Their offsets move with `advance_lanes`."""
    is_shared: bool = False
    """Whether all ranks read its one lane. The order then says which sample is whose, and the
    offset moves only with `advance_shared`."""
    replaces_in_turn: bool = False
    """Whether a bad row's replacement is sought in the window's own order. A run that began on an
    earlier release keeps to that, so that it gives the same samples."""

    def after(self, request: Request, reader_state: ReaderState | None) -> "StreamPosition":
        """Return the position after a request, with the lane's new state if it has been read."""
        state, offset = self.known[request.arguments.lane]
        offset = offset if self.is_shared else int(request.addresses[-1]) + 1
        known = {
            **self.known,
            request.arguments.lane: (reader_state.lane if reader_state else state, offset),
        }
        # This runs for every batch, and is quicker than `replace`.
        return StreamPosition(
            self.lanes, known, self.generation, self.others, self.is_shared, self.replaces_in_turn
        )

    def advance_shared(self, samples: int) -> "StreamPosition":
        """Return the position after all ranks together have taken samples from the shared lane."""
        state, offset = self.known[0]
        return replace(self, known={0: (state, offset + samples)})

    def advance_lanes(self, samples: Sequence[int], with_own: bool) -> "StreamPosition":
        """Return the position after each lane has given some more samples.

        This rank's own lanes move with `after`, so `with_own` is for samples that are skipped.
        """
        known, others = (
            {lane: (state, at + samples[lane]) for lane, (state, at) in lanes.items()}
            for lanes in (self.known, self.others)
        )
        return replace(self, known=known if with_own else self.known, others=others)

    def branch(self, reason: str | int) -> "StreamPosition":
        """Return the position in a new generation, since its lanes may now give other samples."""
        offsets = (offset for _, (_, offset) in sorted(self.known.items()))
        return replace(self, generation=make_key(self.generation, reason, *offsets))

    def without_windows(self) -> "StreamPosition":
        """Return a position that goes on with unread rows, and drops those left in windows."""
        known = {}
        for lane, (state, offset) in self.known.items():
            # From an earlier window's state, the reader still has to pass what was given since.
            end = state.end + sum(window.end - window.begin for window in state.waiting)
            known[lane] = replace(state, offset=min(offset, end), current=None, waiting=()), offset
        return replace(self, known=known).branch("without windows")

    def stats(self, *, with_others: bool = False) -> Counter[str]:
        """Return what tokenizing and packing have made of the rows of this rank's lanes, or all."""
        lanes = {**self.others, **self.known} if with_others else self.known
        return sum((Counter(state.stats) for state, _ in lanes.values()), Counter[str]())


def divide_position(
    saved: StreamPosition | None, stream: Stream, readers: Readers
) -> StreamPosition:
    """Return a saved position, or the first, divided into lanes for these readers."""
    lanes = count_lanes(stream, readers.ranks, readers.workers)
    each = max(lanes // readers.ranks, 1)
    kept = range(readers.rank * each, (readers.rank + 1) * each) if lanes > 1 else range(1)
    saved = saved or StreamPosition(lanes, dict.fromkeys(range(lanes), (LaneState(), 0)), lanes)
    known, generation = {**saved.others, **saved.known}, saved.generation
    if not all(lane in known for lane in (kept if lanes == saved.lanes else range(saved.lanes))):
        raise SamplingError(
            f"{stream.where}: this state holds only one rank's place in the stream. Load it "
            "on that rank and layout."
        )
    if lanes != saved.lanes:
        if kept[0] == 0:
            log.warning(
                escape_controls(
                    f"{stream.where}: what is left of the stream is dealt to {lanes} readers, not "
                    f"{saved.lanes}. No row is lost or repeated in this pass, but the order "
                    "differs."
                )
            )
        old = []
        for lane, (state, offset) in sorted(known.items()):
            # Other ranks may have gone on past the last window that the one which saved knew of.
            reader = LaneReader(stream, lane, saved.lanes, state)
            reader.reach(offset - 1)
            old.append((reader.state, offset))
        generation = replace(saved, known=known).branch(lanes).generation
        known = {lane: (state, 0) for lane, state in enumerate(reassign(stream, old, lanes))}
    own = {lane: known.pop(lane) for lane in kept}
    return StreamPosition(
        lanes, own, generation, known, lanes < readers.ranks, saved.replaces_in_turn
    )


def repack_position(
    position: StreamPosition, before: Stream, settings: str, stream: Stream
) -> StreamPosition:
    """Return a saved position for a stream that packs otherwise than it did `before`.

    Each lane first gives what is left of its windows, packed anew. `settings` are the old options.
    """
    known = {}
    for lane, (state, offset) in position.known.items():
        # Other ranks may have gone on past the last window that the one which saved knew of.
        reader = LaneReader(before, lane, position.lanes, state)
        reader.reach(offset - 1)
        waiting, new_reader = [], LaneReader(stream, lane, position.lanes, LaneState())
        for left in reader.state.windows_left(offset):
            window = left._replace(
                packed_before=(*left.packed_before, (settings, left.begin, left.end))
            )
            if size := len(new_reader.samples_in(window)):
                waiting.append(window._replace(size=size, begin=0, end=size))
        state = replace(reader.state, offset=offset, current=None, waiting=tuple(waiting))
        known[lane] = state, offset
    return replace(position, known=known).branch(settings)
