"""Read one lane of a stream: fill windows, shuffle them, and hand out samples by number."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from dataclasses import replace
from itertools import chain, count, islice, repeat
from typing import Any, NamedTuple

from lightning_sampling.errors import SamplingError
from lightning_sampling.plan.integers import make_key
from lightning_sampling.plan.permutation import shuffled
from lightning_sampling.sources.kept import copied
from lightning_sampling.sources.randomness import map_seeded, untouched
from lightning_sampling.storage.failures import BadRow, Failures, attempt
from lightning_sampling.streams.batched import as_mapped
from lightning_sampling.streams.lanes import LaneState, Place, Window
from lightning_sampling.streams.parts import PartReader
from lightning_sampling.streams.stream import MOST_IN_VAIN, Item, Stream

_OPEN_PARTS = 4


class HeldRows(NamedTuple):
    """The rows in some samples. Flat lists, since they leave the worker with every batch."""

    parts: list[int]
    rows: list[int]
    sizes: list[int]
    """How many rows each sample holds."""

    @classmethod
    def of(cls, held: list[list[tuple[int, int]]]) -> "HeldRows":
        parts, rows = zip(*chain.from_iterable(held), strict=True)
        return cls(list(parts), list(rows), list(map(len, held)))

    def by_sample(self) -> list[list[tuple[int, int]]]:
        pairs = zip(self.parts, self.rows, strict=True)
        return [list(islice(pairs, size)) for size in self.sizes]


class Drawn(NamedTuple):
    values: list[Any]
    laps: list[int]
    rows: HeldRows
    windows: list[list[Any]]
    """For each sample, all those of its window."""

    @classmethod
    def empty(cls) -> "Drawn":
        return cls([], [], HeldRows([], [], []), [])


class LaneReader:
    def __init__(self, stream: Stream, lane: int, lanes: int, state: LaneState) -> None:
        self.state = state
        self._stream, self._lane, self._lanes = stream, lane, lanes
        self._readers: dict[tuple[int, int, int], PartReader] = {}
        self._assigned: tuple[int, list[int]] = (-1, [])
        self._samples: list[Any] | None = None
        self._limit = stream.preprocessor.max_bad_rows
        self._failures = Failures(self._limit)
        self._vain_rows = 0
        self._vain_parts: set[int] = set()
        self._begun_in_vain: set[int] = set()

    def take(self, serials: list[int]) -> Drawn:
        """Serials ascend, and must not go back before the current window."""
        drawn = Drawn.empty()
        while serials:
            self.reach(serials[0])
            window, inside = self.state.current, bisect_left(serials, self.state.end)
            assert window is not None
            if self._samples is None:
                self._samples = self._replay(window)
            shift = window.begin - self.state.serial
            samples = [self._samples[serial + shift] for serial in serials[:inside]]
            self._add(drawn, samples, window.lap)
            drawn.windows.extend([self._samples] * inside)
            serials = serials[inside:]
        return drawn

    def take_failures(self) -> Failures:
        """The bad rows that have been left out of windows since this was last called."""
        failures, self._failures = self._failures, Failures(self._limit)
        return failures

    def spares(self, window: list[Any], lap: int, key: int) -> Iterator[Drawn]:
        """Copies of a window's samples, one at a time, from a place that the key gives."""
        for step in range(len(window)):
            value, *held = window[(key + step) % len(window)]
            self._add(drawn := Drawn.empty(), [(copied(value), *held)], lap)
            yield drawn

    def _add(self, drawn: Drawn, samples: list[Any], lap: int) -> None:
        if self._stream.packer:
            values, held = zip(*samples, strict=True)
            parts, rows = zip(*chain.from_iterable(held), strict=True)
            drawn.values.extend(values)
            drawn.rows.sizes.extend(map(len, held))
        else:
            _, parts, rows = zip(*samples, strict=True)
            # Mapped only now, so that readers who share a lane each map their own rows alone.
            drawn.values.extend(self._mapped(samples))
            drawn.rows.sizes.extend([1] * len(samples))
        drawn.rows.parts.extend(parts)
        drawn.rows.rows.extend(rows)
        drawn.laps.extend([lap] * len(samples))

    def reach(self, serial: int) -> None:
        """Move on to the window that holds a sample."""
        while serial >= self.state.end:
            self._samples = None
            state = self.state = replace(self.state, serial=self.state.end, current=None)
            if state.waiting and (not state.places or state.waiting[0].lap <= state.places[0].lap):
                self.state = replace(state, current=state.waiting[0], waiting=state.waiting[1:])
            else:
                has_filter = self._stream.preprocessor.filter is not None
                with untouched(f"{self._stream.where}.filter") if has_filter else nullcontext():
                    self._fill()

    def rows_in(self, window: Window) -> list[Any]:
        """After `filter` and `map`, and before any packing."""
        return self._mapped(self._items_in(window))

    def _items_in(self, window: Window) -> list[Item]:
        return [item for start, size in window.slices for item in self._read(start, size)[0]]

    def _fill(self) -> None:
        stream, state = self._stream, self.state
        places, lap, opened = list(state.places), state.lap, state.opened
        if not places and opened >= len(self._parts(lap)):
            lap, opened = lap + 1, 0
        # A window keeps to one pass, so a row cannot come again before the others have come.
        window_lap = places[0].lap if places else lap
        width = 1 if stream.seed is None else _OPEN_PARTS
        runs: dict[int, tuple[Place, int, list[Item]]] = {}
        held = passed = 0
        while held < stream.window and passed < MOST_IN_VAIN:
            while window_lap == lap and len(places) < width and opened < len(self._parts(lap)):
                part = self._parts(lap)[opened]
                places.append(Place(lap, part, stream.start_of(part)))
                self._begun_in_vain.add(part)
                opened += 1
            active = sum(place.lap == window_lap for place in places[:width])
            if not active:
                break
            place, wanted = places.pop(0), min(-(-stream.window // active), stream.window - held)
            items, after = self._read(place, wanted)
            start, size, kept = runs.get(place.part, (place, 0, []))
            kept += items
            runs[place.part] = start, size + after.row - place.row, kept
            held, passed = held + len(items), passed + after.row - place.row
            if after.row - place.row == wanted:
                places.insert(active - 1, after)

        slices = tuple((start, size) for start, size, kept in runs.values() if kept)
        items = [item for *_, kept in runs.values() for item in kept]
        self._samples, lost = self._arrange(slices, items) if items else ([], {})
        size = len(self._samples)
        self.state = replace(
            state,
            current=Window(slices, size, 0, size) if size else None,
            places=tuple(places),
            lap=lap,
            opened=opened,
            tally=dict(Counter(state.tally) + Counter(lost)) if lost else state.tally,
        )
        self._watch_for_emptiness(passed, set(runs) - {place.part for place in places})

    def _watch_for_emptiness(self, rows: int, finished: set[int]) -> None:
        """One lane's parts may all be empty. Only when every part has been is the stream."""
        if self._samples:
            self._vain_rows, self._vain_parts, self._begun_in_vain = 0, set(), set()
            return
        self._vain_rows += rows
        self._vain_parts |= finished & self._begun_in_vain
        if len(self._vain_parts) == len(self._stream.parts) or self._vain_rows >= MOST_IN_VAIN:
            raise self._stream.emptied()

    def _replay(self, window: Window) -> list[Any]:
        samples = self._arrange(window.slices, self._items_in(window))[0]
        if len(samples) != window.size:
            raise SamplingError(
                f"{self._stream.where}: rows that gave {window.size} samples when the checkpoint "
                f"was saved now give {len(samples)}. Restore the data, filter, map and lm as they "
                "were, and the release of lightning_sampling."
            )
        # Only the parts that the lane goes on with need to stay open.
        wanted = {place[:3] for place in self.state.places}
        self._readers = {key: reader for key, reader in self._readers.items() if key in wanted}
        return samples

    def _read(self, place: Place, wanted: int) -> tuple[list[Item], Place]:
        stream = self._stream
        reader = self._readers.pop(place[:3], None)
        reader = reader or stream.reader(place.part, place.lap, place.row, place.bookmark)
        values = reader.take(wanted)
        after = place._replace(row=reader.row, bookmark=reader.bookmark)
        if len(values) == wanted:
            self._readers[after[:3]] = reader
        items = list(zip(values, repeat(place.part), count(place.row)))
        if stream.preprocessor.filter or BadRow in map(type, values):
            kept = () if place.lap or stream.preprocessor.batched else stream.kept_by_probe
            items = [
                item for item in items if stream.keeps(item, self._failures) or item[1:] in kept
            ]
        return items, after

    def _arrange(
        self, slices: tuple[tuple[Place, int], ...], items: list[Item]
    ) -> tuple[list[Any], Mapping[str, int]]:
        stream = self._stream
        key = None if stream.seed is None else make_key(stream.seed, "window", *slices[0][0][:3])
        if key is not None:
            items = [items[index] for index in shuffled(len(items), key).tolist()]
        if stream.packer is None:
            return items, {}
        places = [stream.name_of_row(item) for item in items]
        values = self._mapped(items)

        def pass_over(index: int, bad: BadRow) -> None:
            stream.notes(self._failures, bad, *items[index][1:])

        packed, lost = stream.packer(values, places, key, pass_over if self._limit else None)
        return [(sample, [items[index][1:] for index in held]) for sample, held in packed], lost

    def _mapped(self, items: list[Item]) -> list[Any]:
        """Seeded by the row, so that a random `map` gives it one result, as when cached."""
        stream = self._stream
        values = [item[0] for item in items]
        if stream.preprocessor.batched:
            return list(map(as_mapped, values))
        if not stream.preprocessor.map:
            return values

        def changed(index: int, value: Any) -> Any:
            change, name = stream.preprocessor.changed, stream.name_of_row(items[index])
            return attempt(change, value, name) if self._limit else change(value, name)

        keys = (make_key("map", stream.where, *item[1:]) for item in items)
        return map_seeded(changed, values, keys)

    def _parts(self, lap: int) -> list[int]:
        if self._assigned[0] != lap:
            self._assigned = lap, self._stream.parts_of(lap, self._lane, self._lanes)
        return self._assigned[1]
