"""How a stream is divided among readers, and what a checkpoint keeps of it.

A lane is an endless, numbered sequence of samples from some of a stream's parts. It is made a
window at a time: take `shuffle_buffer` rows from a few open parts, shuffle them, hand them out.
A window is described by where its rows lie, so a checkpoint needs no rows, and what is left of a
window or a part can be given to any other lane.
"""

import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from lightning_sampling.files.formats.chunks import Bookmark
from lightning_sampling.streams.stream import Stream

_PARTS_PER_READER = 4
_MANY_PARTS = 64


class Place(NamedTuple):
    """The next row to read in a part. A lap is one pass over the stream."""

    lap: int
    part: int
    row: int
    bookmark: Bookmark = Bookmark()


class Window(NamedTuple):
    slices: tuple[tuple[Place, int], ...]
    """Where each run of rows starts, and its length before the filter."""
    size: int
    begin: int
    end: int
    """Of its `size` samples, those in [begin, end) are this lane's."""

    @property
    def lap(self) -> int:
        return self.slices[0][0].lap


@dataclass(frozen=True)
class LaneState:
    serial: int = 0
    """The number of the current window's first sample."""
    current: Window | None = None
    waiting: tuple[Window, ...] = ()
    """Windows that another layout left unfinished."""
    places: tuple[Place, ...] = ()
    """Parts that are open, or that another layout left."""
    lap: int = 0
    opened: int = 0
    """How many of the parts assigned to this lane in `lap` it has begun."""
    tally: Mapping[str, int] = field(default_factory=dict)

    @property
    def end(self) -> int:
        return self.serial + (self.current.end - self.current.begin if self.current else 0)

    def to_plain(self) -> dict[str, Any]:
        return {declared.name: _lists(getattr(self, declared.name)) for declared in fields(self)}

    @cached_property
    def as_json(self) -> str:
        return json.dumps(self.to_plain())

    def __reduce__(self) -> tuple[Any, ...]:
        """A state travels with every batch but changes once a window, so both ends cache it."""
        return _from_json, (self.as_json,)

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> "LaneState":
        def place(saved: list[Any]) -> Place:
            return Place(saved[0], saved[1], saved[2], Bookmark(*saved[3]))

        def window(saved: list[Any]) -> Window:
            return Window(tuple((place(start), size) for start, size in saved[0]), *saved[1:])

        return cls(
            serial=plain["serial"],
            current=plain["current"] and window(plain["current"]),
            waiting=tuple(map(window, plain["waiting"])),
            places=tuple(map(place, plain["places"])),
            lap=plain["lap"],
            opened=plain["opened"],
            tally=dict(plain["tally"]),
        )


@lru_cache(256)
def _from_json(text: str) -> LaneState:
    return LaneState.from_plain(json.loads(text))


def _lists(value: Any) -> Any:
    return [_lists(item) for item in value] if isinstance(value, tuple) else value


def count_lanes(stream: Stream, ranks: int, workers: int) -> int:
    """One lane for each reader, for each rank, or for all.

    Readers that share a lane each parse all of it and keep their own rows. That costs speed, but a
    reader with a few small files to itself would come round to them again long before the others.
    """
    sizes = [part.size or 1 for part in stream.parts]
    # More lanes than this could not be even, since one part alone would outweigh the others.
    most = sum(sizes) // max(sizes)
    if stream.self_sharding:
        return ranks * workers
    # The bytes of a part that `limit` cuts say nothing of its rows.
    if stream.seed is None or (stream.last_row is not None and len(sizes) < _MANY_PARTS):
        return 1
    if ranks * workers <= min(len(sizes) // _PARTS_PER_READER, most):
        return ranks * workers
    return ranks if len(sizes) >= _MANY_PARTS and ranks <= most else 1


def reassign(stream: Stream, old: list[tuple[LaneState, int]], lanes: int) -> list[LaneState]:
    """Share what the old lanes had left, from their next serials on, among new lanes."""
    last_lap = max(state.lap for state, _ in old)
    windows: list[Window] = []
    places: list[Place] = []
    for lane, (state, serial) in enumerate(old):
        if state.current and serial < state.end:
            windows.append(
                state.current._replace(begin=state.current.begin + serial - state.serial)
            )
        windows += state.waiting
        places += state.places
        for lap in range(state.lap, last_lap + 1):
            parts = stream.parts_of(lap, lane, len(old))[state.opened if lap == state.lap else 0 :]
            places += [Place(lap, part, stream.start_of(part)) for part in parts]

    new_windows: list[list[Window]] = [[] for _ in range(lanes)]
    new_places: list[list[Place]] = [[] for _ in range(lanes)]
    for lap in sorted({left.lap for left in windows} | {left.lap for left in places}):
        by_part = {place.part: place for place in places if place.lap == lap}
        cuts = _cut_evenly([window for window in windows if window.lap == lap], lanes)
        for lane, parts in enumerate(stream.share(list(by_part), lanes, lap)):
            new_windows[lane] += cuts[lane]
            new_places[lane] += [by_part[part] for part in parts]
    done = LaneState(lap=last_lap, opened=len(stream.parts))
    states = [
        replace(done, waiting=tuple(waiting), places=tuple(unread))
        for waiting, unread in zip(new_windows, new_places, strict=True)
    ]
    tally = sum((Counter(state.tally) for state, _ in old), Counter[str]())
    return [replace(states[0], tally=dict(tally)), *states[1:]]


def _cut_evenly(windows: list[Window], lanes: int) -> list[list[Window]]:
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
