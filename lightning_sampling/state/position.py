"""Describe how far training has come, as immutable values.

A `Position` is all that a checkpoint holds about progress. Working one out at every batch would be
slow, so a running loader only counts its steps in a `Progress`, which gives the position on demand.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from lightning_sampling.order.batchers import Cursor, TrainingBatcher
from lightning_sampling.order.layout import sizes_by_rank
from lightning_sampling.sources.source import Source
from lightning_sampling.state.timeline import Pace, Timeline
from lightning_sampling.streams.position import StreamPosition


@dataclass(frozen=True)
class Position:
    """A place in the order and in each stream, with the batches and steps that led to it."""

    cursor: Cursor = field(default_factory=Cursor)
    turn: int = 0
    """The number of batches so far, skipped ones included. It decides which worker reads the next
    batch, so that every lane is read at the same rate."""
    streams: Mapping[str, StreamPosition] = field(default_factory=dict)
    timeline: Timeline = field(default_factory=Timeline)
    paused_streams: Mapping[str, Any] = field(default_factory=dict)
    """The saved entries of streams that the config has dropped or turned off. They may return."""

    @property
    def batch(self) -> int:
        """The number of batches so far, without skipped ones. The timeline counts these."""
        return self.turn - self.timeline.skipped

    @property
    def step(self) -> int:
        """The number of optimizer steps so far."""
        return self.timeline.paces[-1].step_at(self.batch)

    def at_epoch(self, epoch: int) -> "Position":
        """Return this position with its cursor at the start of an epoch."""
        return replace(self, cursor=self.cursor.at_epoch(epoch))

    def with_step_rate(
        self, step: int, rate: tuple[int, int] = (1, 1), limit: int | None = None
    ) -> "Position":
        """Return this position with a note of how the training loop counts from here on.

        Args:
            step: The loop's optimizer step at this position.
            rate: A number of batches, and the optimizer steps that they make.
            limit: The number of batches after which the loop ends an epoch early.
        """
        timeline = self.timeline.with_pace(Pace(step, self.batch, *rate))
        return replace(self, timeline=replace(timeline, rate=rate, limit=limit))


@dataclass(frozen=True, eq=False)
class EpochSegment:
    """An epoch segment: consecutive steps of one epoch on one layout, with no change or skip.

    What the workers are asked to read in those steps depends on nothing else.
    """

    sources: Mapping[int, Source]
    batcher: TrainingBatcher
    start: Position
    epoch: int
    batch_idx: int
    """The index in its epoch of the segment's first batch."""
    steps: int


class Progress(NamedTuple):
    """An epoch segment, and the number of its steps that are done."""

    segment: EpochSegment
    done: int
    streams: Mapping[str, StreamPosition]
    counted: int = 0
    """The number of steps that the offsets of other ranks' lanes include so far."""

    def advance_lanes(self, *, with_own: bool = False) -> "Progress":
        """Advance other ranks' lanes by what the order has given them in the uncounted steps.

        This rank's lanes advance as they are read. For steps that are skipped, pass `with_own`.
        """
        segment, streams = self.segment, dict(self.streams)
        lagging = {
            name
            for name, stream in streams.items()
            if stream.others or (with_own and not stream.is_shared)
        }
        if self.counted < self.done and lagging:
            steps = np.arange(self.counted, self.done)
            world_size = segment.batcher.layout.world_size
            block = segment.batcher.step_samples(steps, None)
            # For each sample, these are the rank that gets it and the number of its batch.
            ranks = np.repeat(
                np.tile(np.arange(world_size), len(steps)), sizes_by_rank(block.sizes, world_size)
            )
            turns = np.repeat(segment.start.turn + steps, block.sizes)
            for number, source in segment.sources.items():
                if source.name in lagging:
                    stream = streams[source.name]
                    samples, per_rank = np.flatnonzero(block.sources == number), len(stream.known)
                    lanes = ranks[samples] * per_rank + turns[samples] % per_rank
                    counts = np.bincount(lanes, minlength=stream.lanes)
                    streams[source.name] = stream.advance_lanes(counts.tolist(), with_own)
        return Progress(segment, self.done, streams, self.done)

    @property
    def position(self) -> Position:
        """The position after the steps that are done."""
        start, batcher = self.segment.start, self.segment.batcher
        if not self.done:
            return start
        streams = dict(self.advance_lanes().streams)
        # A lane that all ranks read has advanced by the samples of all of them.
        if any(stream.is_shared for stream in streams.values()):
            drawn = batcher.drawn(self.done)
            for number, source in self.segment.sources.items():
                if source.name in streams and streams[source.name].is_shared:
                    passed = int(batcher.since_cursor(number, drawn[[number]])[0])
                    streams[source.name] = streams[source.name].advance_shared(passed)
        cursor = batcher.cursor_after(self.done)
        return replace(start, cursor=cursor, turn=start.turn + self.done, streams=streams)
