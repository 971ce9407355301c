"""How far each lane of a stream has come. `lanes.py` explains lanes, offsets and windows."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from lightning_sampling.errors import SamplingError
from lightning_sampling.order.integers import Ints, ints, make_key
from lightning_sampling.order.layout import Readers, join_ranges
from lightning_sampling.sources.source import Flags
from lightning_sampling.streams.division import Division
from lightning_sampling.streams.lane_reader import LaneReader
from lightning_sampling.streams.lanes import LaneState
from lightning_sampling.streams.stream import Stream

OFFSET_BITS = 44
"""A sample's address is one number, with its lane above this many bits and its offset below."""


class LaneArguments(NamedTuple):
    """The states of a request's lanes when the iteration began, from which any worker reads on."""

    division: Division
    states: Mapping[int, LaneState]
    generation: int
    replaces_in_turn: bool = False


@dataclass(frozen=True, eq=False)
class StreamPosition:
    """A stream's position, as one rank knows it."""

    division: Division
    offsets: Ints
    """The offset of each lane's next sample, which every rank works out from the order."""
    states: Mapping[int, LaneState]
    """Each lane's state. It may be that of an earlier window, since a reader goes on from it."""
    generation: int
    """Positions of one generation have the same sample at each offset of a lane, on every rank. A
    lane that a worker holds open, or a state that a rank has posted, serves no other generation."""
    replaces_in_turn: bool = False
    """Whether a bad row's replacement is sought in the window's own order. A run that began on an
    earlier release keeps to that, so that it gives the same samples."""
    own: range | None = None
    """The lanes that this rank reads, if other ranks read the rest."""

    @property
    def others(self) -> list[int]:
        """The lanes whose states only other ranks keep up to date."""
        return [] if self.own is None else [lane for lane in self.states if lane not in self.own]

    def after(self, offsets: Ints, states: Mapping[int, LaneState]) -> "StreamPosition":
        """Return the position after a step, given the states of the lanes that this rank read."""
        if any(self.states[lane] is not state for lane, state in states.items()):
            states = {**self.states, **states}
        else:
            states = self.states
        # This runs for every batch, and is quicker than `replace`.
        return StreamPosition(
            self.division, offsets, states, self.generation, self.replaces_in_turn, self.own
        )

    def address(self, is_drawn: Flags, sizes: Ints, turn: int, real: Readers) -> tuple[Ints, Ints]:
        """Return the addresses of the stream's samples in the next global batches.

        Also return all lanes' offsets after each of those batches, as a row for each.

        Args:
            is_drawn: Whether each slot of the batches has a sample of this stream.
            sizes: The number of slots in each batch.
            turn: The number of batches that the run has had before them.
        """
        division, steps = self.division, np.arange(len(sizes)).repeat(sizes)[is_drawn]
        lanes = division.find_lanes(sizes, turn, division.is_aligned(real))[is_drawn]
        cells = np.bincount(steps * division.lanes + lanes, minlength=len(sizes) * division.lanes)
        after = self.offsets + cells.reshape(len(sizes), -1).cumsum(axis=0)
        offsets = np.empty_like(lanes)
        offsets[lanes.argsort(kind="stable")] = join_ranges(self.offsets, after[-1] - self.offsets)
        return ints(lanes << OFFSET_BITS | offsets), after

    def branch(self, reason: str | int) -> "StreamPosition":
        """Return the position in a new generation, since its lanes may now give other samples."""
        return replace(self, generation=make_key(self.generation, reason, *self.offsets.tolist()))

    def without_windows(self) -> "StreamPosition":
        """Return a position that goes on with unread rows, and drops those left in windows."""
        states = {}
        for lane, state in self.states.items():
            # From an earlier window's state, the reader still has to pass what was given since.
            end = state.end + sum(window.end - window.begin for window in state.waiting)
            offset = min(int(self.offsets[lane]), end)
            states[lane] = replace(state, offset=offset, current=None, waiting=())
        return replace(self, states=states).branch("without windows")

    def stats(self, *, with_others: bool = False) -> Counter[str]:
        """Return the packing stats of this rank's lanes, or `with_others` those of all lanes."""
        lanes = self.states if with_others or self.own is None else self.own
        return sum((Counter(self.states[lane].stats) for lane in lanes), Counter[str]())


def start_position(saved: StreamPosition | None, stream: Stream, real: Readers) -> StreamPosition:
    """Return a saved position, or the first, for one real rank."""
    if saved is None:
        lanes = (division := stream.divide(real)).lanes
        states = dict.fromkeys(range(lanes), LaneState())
        saved = StreamPosition(division, np.zeros(lanes, np.int64), states, lanes)
    elif stream.self_sharding:
        division = stream.divide(real)
        if division.lanes != saved.division.lanes:
            return start_position(None, stream, real)
        saved = replace(saved, division=division)
    own, is_own_layout = saved.division.list_lanes_of(real), real.ranks == saved.division.ranks
    if not saved.states.keys() >= set(own if is_own_layout else range(saved.division.lanes)):
        raise SamplingError(
            f"{stream.where}: this state holds only one rank's place in the stream. Load it "
            "on that rank and layout."
        )
    return replace(saved, own=own if len(own) < saved.division.lanes else None)


def repack_position(
    position: StreamPosition, before: Stream, settings: str, stream: Stream
) -> StreamPosition:
    """Return a saved position for a stream that packs otherwise than it did `before`.

    Each lane first gives what is left of its windows, packed anew. `before` is the stream with the
    old packing, and `settings` is the text of that packing's options, which the windows record.
    """
    states = {}
    for lane, state in position.states.items():
        # Other ranks may have gone on past the last window that the one which saved knew of.
        reader = LaneReader(before, lane, position.division, state)
        reader.reach((offset := int(position.offsets[lane])) - 1)
        waiting, new_reader = [], LaneReader(stream, lane, position.division, LaneState())
        for left in reader.state.windows_left(offset):
            packed_before = *left.packed_before, (settings, left.begin, left.end)
            window = left._replace(packed_before=packed_before)
            if size := len(new_reader.samples_in(window)):
                waiting.append(window._replace(size=size, begin=0, end=size))
        states[lane] = replace(reader.state, offset=offset, current=None, waiting=tuple(waiting))
    return replace(position, states=states).branch(settings)
