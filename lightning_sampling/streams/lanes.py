"""How a stream is divided among readers, and what a checkpoint keeps of it.

A lane is an endless sequence of samples from some of a stream's shards, and a sample's offset is
its number in that sequence. A lane is made one window at a time: take `shuffle_buffer` rows from a
few open shards, shuffle them, and hand them out. A window is described by where its rows lie, so a
checkpoint holds no rows, and the rest of a window or a shard can be given to any other lane.
"""

import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from lightning_sampling.files.formats.chunks import Bookmark
from lightning_sampling.streams.stream import Stream

_SHARDS_PER_READER = 4
_MANY_SHARDS = 64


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
    """The windows that another layout left unfinished."""
    places: tuple[Place, ...] = ()
    """The shards that are open, or that another layout left unfinished."""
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


def count_lanes(stream: Stream, ranks: int, workers: int) -> int:
    """Return the number of lanes: one for each reader, one for each rank, or one for all.

    Readers that share a lane each parse all of it and keep their own rows. That costs speed, but a
    reader with a few small files to itself would come round to them again long before the others.
    """
    sizes = [shard.size or 1 for shard in stream.shards]
    # More lanes than this could not be even, since one shard alone would outweigh the others.
    most = sum(sizes) // max(sizes)
    if stream.self_sharding:
        return ranks * workers
    # The bytes of a shard that `limit` cuts say nothing of its rows.
    if stream.seed is None or (stream.last_row is not None and len(sizes) < _MANY_SHARDS):
        return 1
    if ranks * workers <= min(len(sizes) // _SHARDS_PER_READER, most):
        return ranks * workers
    return ranks if len(sizes) >= _MANY_SHARDS and ranks <= most else 1


def reassign(stream: Stream, old: list[tuple[LaneState, int]], lanes: int) -> list[LaneState]:
    """Share among new lanes what the old ones had left. Each comes with its next offset."""
    last_pass = max(state.pass_index for state, _ in old)
    windows: list[Window] = []
    places: list[Place] = []
    for lane, (state, offset) in enumerate(old):
        windows += state.windows_left(offset)
        places += state.places
        for pass_index in range(state.pass_index, last_pass + 1):
            shards = stream.shards_of(pass_index, lane, len(old))[
                state.opened if pass_index == state.pass_index else 0 :
            ]
            places += [Place(pass_index, shard, stream.start_of(shard)) for shard in shards]

    new_windows: list[list[Window]] = [[] for _ in range(lanes)]
    new_places: list[list[Place]] = [[] for _ in range(lanes)]
    for pass_index in sorted(
        {left.pass_index for left in windows} | {left.pass_index for left in places}
    ):
        by_shard = {place.shard: place for place in places if place.pass_index == pass_index}
        cuts = _cut_evenly([window for window in windows if window.pass_index == pass_index], lanes)
        for lane, shards in enumerate(stream.share(list(by_shard), lanes, pass_index)):
            new_windows[lane] += cuts[lane]
            new_places[lane] += [by_shard[shard] for shard in shards]
    done = LaneState(pass_index=last_pass, opened=len(stream.shards))
    states = [
        replace(done, waiting=tuple(waiting), places=tuple(unread))
        for waiting, unread in zip(new_windows, new_places, strict=True)
    ]
    stats = sum((Counter(state.stats) for state, _ in old), Counter[str]())
    return [replace(states[0], stats=dict(stats)), *states[1:]]


def _cut_evenly(windows: list[Window], lanes: int) -> list[list[Window]]:
    """Cut windows so that each lane gets the same number of their samples."""
    total = sum(window.end - window.begin for window in windows)
    cuts: list[list[Window]] = [[] for _ in range(lanes)]
    passed = 0
    for window in windows:
        for lane in range(lanes):
            begin = window.begin + max(total * lane // lanes - passed, 0)
            end = min(window.begin + total * (lane + 1) // lanes - passed, window.end)
            if begin < end:
                cuts[lane].append(window._replace(begin=begin, end=end))
        passed += window.end - window.begin
    return cuts
