"""How far training has come: a cursor for the plan, a position in each stream, and the way here."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from lightning_sampling.checkpoint.timeline import Pace, Timeline
from lightning_sampling.plan.batchers import Cursor, TrainingBatcher
from lightning_sampling.plan.layout import by_rank
from lightning_sampling.sources.source import Source
from lightning_sampling.streams.position import StreamPosition


@dataclass(frozen=True)
class Position:
    cursor: Cursor = field(default_factory=Cursor)
    turn: int = 0
    """Batches so far, skipped ones too. Workers take turns by it, so that every lane is read at
    the same rate."""
    streams: Mapping[str, StreamPosition] = field(default_factory=dict)
    timeline: Timeline = field(default_factory=Timeline)
    parked: Mapping[str, Any] = field(default_factory=dict)
    """As they were saved, the streams that the config has lost or turned off."""

    @property
    def batch(self) -> int:
        """As the timeline counts."""
        return self.turn - self.timeline.skipped

    @property
    def step(self) -> int:
        """Optimizer steps so far."""
        return self.timeline.paces[-1].step_at(self.batch)

    def at_epoch(self, epoch: int) -> "Position":
        return replace(self, cursor=self.cursor.at_epoch(epoch))

    def paced(
        self, step: int, rate: tuple[int, int] = (1, 1), limit: int | None = None
    ) -> "Position":
        """For a loop that stands at this step, and goes on like this."""
        timeline = self.timeline.paced(Pace(step, self.batch, *rate))
        return replace(self, timeline=replace(timeline, rate=rate, limit=limit))


@dataclass(frozen=True, eq=False)
class Stint:
    """Steps of one epoch on one layout, with no amendment. Its tasks depend on this alone."""

    sources: Mapping[int, Source]
    batcher: TrainingBatcher
    start: Position
    epoch: int
    batch_idx: int
    steps: int


class Progress(NamedTuple):
    """A stint after some of its steps. The position is worked out only if someone asks."""

    stint: Stint
    done: int
    streams: Mapping[str, StreamPosition]
    counted: int = 0
    """The steps that the serials of other ranks' lanes include."""

    def caught_up(self, *, with_own: bool = False) -> "Progress":
        """Work out from the plan what other ranks' lanes have given in the steps not counted."""
        stint, streams = self.stint, dict(self.streams)
        behind = {n for n, at in streams.items() if at.others or (with_own and not at.is_shared)}
        if self.counted < self.done and behind:
            steps, size = np.arange(self.counted, self.done), stint.batcher.layout.world_size
            block = stint.batcher.block(steps, None)
            ranks = np.repeat(np.tile(np.arange(size), len(steps)), by_rank(block.sizes, size))
            turns = np.repeat(stint.start.turn + steps, block.sizes)
            for number, source in stint.sources.items():
                if source.name in behind:
                    stream = streams[source.name]
                    chosen, own = np.flatnonzero(block.sources == number), len(stream.known)
                    lanes = ranks[chosen] * own + turns[chosen] % own
                    given = np.bincount(lanes, minlength=stream.lanes)
                    streams[source.name] = stream.dealt(given.tolist(), with_own)
        return Progress(stint, self.done, streams, self.done)

    @property
    def position(self) -> Position:
        start, batcher = self.stint.start, self.stint.batcher
        if not self.done:
            return start
        streams = dict(self.caught_up().streams)
        if any(stream.is_shared for stream in streams.values()):
            drawn = batcher.drawn(self.done)
            for number, source in self.stint.sources.items():
                if source.name in streams and streams[source.name].is_shared:
                    passed = int(batcher.since_cursor(number, drawn[[number]])[0])
                    streams[source.name] = streams[source.name].passed(passed)
        cursor = batcher.cursor_after(self.done)
        return replace(start, cursor=cursor, turn=start.turn + self.done, streams=streams)
