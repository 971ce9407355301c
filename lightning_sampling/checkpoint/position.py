"""How far training has come: a cursor for the plan, and a position in each stream."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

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

    @property
    def position(self) -> Position:
        start, batcher, streams = self.iteration.start, self.iteration.batcher, dict(self.streams)
        if not self.done:
            return start
        if any(stream.is_shared for stream in streams.values()):
            drawn = batcher.drawn(self.done)
            for number, source in self.iteration.sources.items():
                if source.name in streams and streams[source.name].is_shared:
                    passed = int(batcher.since_cursor(number, drawn[[number]])[0])
                    streams[source.name] = streams[source.name].passed(passed)
        return Position(batcher.cursor_after(self.done), start.turn + self.done, streams)
