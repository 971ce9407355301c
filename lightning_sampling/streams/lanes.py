"""How far one lane of a stream has come, as a checkpoint keeps it.

A lane is an endless sequence of samples from some of a stream's shards, and a sample's offset is
its number in that sequence. A lane is made one window at a time: take `shuffle_buffer` rows from a
few open shards, shuffle them, and hand them out. A window is described by where its rows lie, so a
checkpoint holds no rows.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from lightning_sampling.files.formats.chunks import Bookmark


class Place(NamedTuple):
    """The next row to read in a shard, in one pass over the stream."""

    pass_index: int
    shard: int
    row: int
    bookmark: Bookmark = Bookmark()


class Window(NamedTuple):
    """The rows that are shuffled together."""

    slices: tuple[tuple[Place, int], ...]
    """Where each run of rows starts, and its length before the filter."""
    size: int
    begin: int
    end: int
    """Of the window's `size` samples, those from `begin` up to `end` belong to this lane."""
    packed_before: tuple[tuple[str, int, int], ...] = ()
    """The options of each other packing that the window has had, with the `begin` and `end` of the
    samples that were left under it. The window holds only what those held."""

    @property
    def pass_index(self) -> int:
        return self.slices[0][0].pass_index


@dataclass(frozen=True)
class LaneState:
    """All that a reader needs to go on with a lane."""

    offset: int = 0
    """The offset of the current window's first sample."""
    current: Window | None = None
    waiting: tuple[Window, ...] = ()
    """Windows that come before any new one: repacked ones, or those of an earlier release."""
    places: tuple[Place, ...] = ()
    """The shards that are open, or that an earlier release dealt to the lane half read."""
    pass_index: int = 0
    opened: int = 0
    """How many of its shards of this pass the lane has begun."""
    stats: Mapping[str, int] = field(default_factory=dict)
    """What tokenizing and packing have made of the lane's rows so far."""

    @property
    def end(self) -> int:
        """The offset that follows the current window."""
        return self.offset + (self.current.end - self.current.begin if self.current else 0)

    def windows_left(self, offset: int) -> list[Window]:
        """Return what is left of the lane's windows, if `offset` is that of its next sample."""
        if not (self.current and offset < self.end):
            return list(self.waiting)
        return [
            self.current._replace(begin=self.current.begin + offset - self.offset),
            *self.waiting,
        ]

    def to_plain(self) -> dict[str, Any]:
        """Return the state as a checkpoint holds it. The keys are part of the saved format."""
        return {
            "serial": self.offset,
            "current": _as_lists(self.current),
            "waiting": _as_lists(self.waiting),
            "places": _as_lists(self.places),
            "lap": self.pass_index,
            "opened": self.opened,
            "tally": self.stats,
        }

    @cached_property
    def as_json(self) -> str:
        return json.dumps(self.to_plain())

    def __reduce__(self) -> tuple[Any, ...]:
        # A state travels with every batch but changes once a window, so both ends cache it.
        return _from_json, (self.as_json,)

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> "LaneState":
        """Return the state that `to_plain` wrote."""

        def place(saved: list[Any]) -> Place:
            return Place(saved[0], saved[1], saved[2], Bookmark(*saved[3]))

        def window(saved: list[Any]) -> Window:
            slices = tuple((place(start), size) for start, size in saved[0])
            packed_before = tuple(map(tuple, saved[4])) if len(saved) > 4 else ()
            return Window(slices, saved[1], saved[2], saved[3], packed_before)

        return cls(
            offset=plain["serial"],
            current=plain["current"] and window(plain["current"]),
            waiting=tuple(map(window, plain["waiting"])),
            places=tuple(map(place, plain["places"])),
            pass_index=plain["lap"],
            opened=plain["opened"],
            stats=dict(plain["tally"]),
        )


@lru_cache(256)
def _from_json(text: str) -> LaneState:
    return LaneState.from_plain(json.loads(text))


def _as_lists(value: Any) -> Any:
    if isinstance(value, Window) and not value.packed_before:
        value = value[:-1]
    return [_as_lists(item) for item in value] if isinstance(value, tuple) else value
