"""How far training has come: a cursor for the plan, and a position in each stream."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from lightning_sampling.plan.batchers import Cursor, TrainingBatcher
from lightning_sampling.sources.source import Source
from lightning_sampling.streams.position import StreamPosition


@dataclass(frozen=True)
class Position:
    cursor: Cursor = field(default_factory=Cursor)
    turn: int = 0
    """Steps so far. Workers take turns by it, so that every lane is read at the same rate."""
    streams: Mapping[str, StreamPosition] = field(default_factory=dict)

    def at_epoch(self, epoch: int) -> "Position":
        return replace(self, cursor=Cursor(epoch))


@dataclass(frozen=True, eq=False)
class Iteration:
    """One pass over a training loader. Its tasks depend on this alone."""

    sources: Mapping[int, Source]
    batcher: TrainingBatcher
    start: Position
    epoch: int
    steps: int


class Progress(NamedTuple):
    """An iteration after some of its steps. The position is worked out only if someone asks."""

    iteration: Iteration
    done: int
    streams: Mapping[str, StreamPosition]
    counted: int = 0
    """The steps that the serials of other ranks' lanes include."""

    def caught_up(self) -> "Progress":
        """Work out from the plan what other ranks' lanes have given in the steps not counted."""
        iteration, streams = self.iteration, dict(self.streams)
        if self.counted < self.done and any(stream.others for stream in streams.values()):
            steps, size = np.arange(self.counted, self.done), iteration.batcher.layout.world_size
            block = iteration.batcher.block(steps, None)
            # As `Layout.cut` shares a batch out, for all ranks at once.
            each, extra = np.divmod(block.sizes[:, None], size)
            shares = (each + (np.arange(size) < extra)).ravel()
            ranks = np.repeat(np.tile(np.arange(size), len(steps)), shares)
            turns = np.repeat(iteration.start.turn + steps, block.sizes)
            for number, source in iteration.sources.items():
                if (stream := streams.get(source.name)) and stream.others:
                    chosen, own = np.flatnonzero(block.sources == number), len(stream.known)
                    lanes = ranks[chosen] * own + turns[chosen] % own
                    given = np.bincount(lanes, minlength=stream.lanes)
                    streams[source.name] = stream.dealt(given.tolist())
        return Progress(iteration, self.done, streams, self.done)

    @property
    def position(self) -> Position:
        start, batcher = self.iteration.start, self.iteration.batcher
        if not self.done:
            return start
        streams = dict(self.caught_up().streams)
        if any(stream.is_shared for stream in streams.values()):
            drawn = batcher.drawn(self.done)
            for number, source in self.iteration.sources.items():
                if source.name in streams and streams[source.name].is_shared:
                    passed = int(batcher.since_cursor(number, drawn[[number]])[0])
                    streams[source.name] = streams[source.name].passed(passed)
        return Position(batcher.cursor_after(self.done), start.turn + self.done, streams)
