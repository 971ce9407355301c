"""Describe how far training has come, as immutable values.

A `Position` is all that a checkpoint holds about progress. Working one out at every batch would be
slow, so a running loader only counts its steps in a `Progress`, which gives the position on demand.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from lightning_sampling.order.batchers import Cursor, TrainingBatcher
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

    @property
    def position(self) -> Position:
        """The position after the steps that are done."""
        start = self.segment.start
        if not self.done:
            return start
        cursor = self.segment.batcher.cursor_after(self.done)
        return replace(start, cursor=cursor, turn=start.turn + self.done, streams=self.streams)
