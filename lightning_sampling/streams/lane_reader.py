"""Read one lane of a stream: fill windows, shuffle them, and hand out samples by number."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import chain, islice
from typing import Any, NamedTuple

from lightning_sampling.errors import SamplingError
from lightning_sampling.plan.integers import make_key
from lightning_sampling.plan.permutation import shuffled
from lightning_sampling.sources.kept import copied
from lightning_sampling.sources.randomness import map_seeded, untouched
from lightning_sampling.storage.failures import BadRow, Failures, attempt
from lightning_sampling.streams.batched import as_mapped
from lightning_sampling.streams.columns import joined
from lightning_sampling.streams.items import Items
from lightning_sampling.streams.lanes import LaneState, Place, Window
from lightning_sampling.streams.parts import PartReader
from lightning_sampling.streams.stream import MOST_IN_VAIN, Stream

_OPEN_PARTS = 4
_LEAST_FOR_COLUMNS = 32
"""Fewer rows than this are quicker to read as rows."""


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
    values: Any
    """A list, unless `Columns` were allowed."""
    laps: list[int]
    rows: HeldRows
    windows: list[Items]
    """For each sample, all those of its window."""

    @classmethod
    def joined(cls, runs: list["Drawn"]) -> "Drawn":
        if len(runs) == 1:
            return runs[0]
        values, laps, rows, windows = zip(*runs, strict=True)
        held = HeldRows(*map(_flat, zip(*rows, strict=True)))
        return cls(joined(values), _flat(laps), held, _flat(windows))


class LaneReader:
    def __init__(
        self, stream: Stream, lane: int, lanes: int, state: LaneState, *, as_columns: bool = False
    ) -> None:
        """`as_columns` lets values be `Columns`, if no function has to see their rows."""
        self.state, preprocessor = state, stream.preprocessor
        has_function = preprocessor.filter or preprocessor.map or preprocessor.batched
        self._as_columns = as_columns and not (has_function or stream.packer)
        self._stream, self._lane, self._lanes = stream, lane, lanes
        self._readers: dict[tuple[int, int, int], PartReader] = {}
        self._assigned: tuple[int, list[int]] = (-1, [])
        self._samples: Items | None = None
        self._limit = stream.preprocessor.max_bad_rows
        self._failures = Failures(self._limit)
        self._vain_rows = 0
        self._vain_parts: set[int] = set()
        self._begun_in_vain: set[int] = set()

    def take(self, serials: list[int]) -> Drawn:
        """Serials ascend, and must not go back before the current window."""
        drawn = []
        while serials:
            self.reach(serials[0])
            window, inside = self.state.current, bisect_left(serials, self.state.end)
            assert window is not None
            if self._samples is None:
                self._samples = self._replay(window)
            shift = window.begin - self.state.serial
            if serials[:inside] == list(range(first := serials[0], first + inside)):
                samples = self._samples.only(slice(first + shift, first + shift + inside))
            else:
                samples = self._samples.only([serial + shift for serial in serials[:inside]])
            drawn.append(self._drawn(samples, window.lap, self._samples))
            serials = serials[inside:]
        return Drawn.joined(drawn)

    def take_failures(self) -> Failures:
        """The bad rows that have been left out of windows since this was last called."""
        failures, self._failures = self._failures, Failures(self._limit)
        return failures

    def spares(self, window: Items, lap: int, key: int) -> Iterator[Drawn]:
        """Copies of a window's samples, one at a time, from a place that the key gives."""
        for step in range(len(window)):
            spare = window.only([(key + step) % len(window)])
            yield self._drawn(replace(spare, values=[copied(spare.values[0])]), lap, window)

    def _drawn(self, samples: Items, lap: int, window: Items) -> Drawn:
        count, parts, rows = len(samples), samples.parts, samples.rows
        if self._stream.packer:
            values, held = samples.values, HeldRows(_flat(parts), _flat(rows), list(map(len, rows)))
        else:
            # Mapped only now, so that readers who share a lane each map their own rows alone.
            values, held = self._mapped(samples), HeldRows(list(parts), list(rows), [1] * count)
        return Drawn(values, [lap] * count, held, [window] * count)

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
        return list(self._mapped(self._items_in(window)))

    def _items_in(self, window: Window) -> Items:
        return Items.joined([self._read(start, size)[0] for start, size in window.slices])

    def _fill(self) -> None:
        stream, state = self._stream, self.state
        places, lap, opened = list(state.places), state.lap, state.opened
        if not places and opened >= len(self._parts(lap)):
            lap, opened = lap + 1, 0
        # A window keeps to one pass, so a row cannot come again before the others have come.
        window_lap = places[0].lap if places else lap
        width = 1 if stream.seed is None else _OPEN_PARTS
        runs: dict[int, tuple[Place, int, list[Items]]] = {}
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
            kept += [items] if items else []
            runs[place.part] = start, size + after.row - place.row, kept
            held, passed = held + len(items), passed + after.row - place.row
            if after.row - place.row == wanted:
                places.insert(active - 1, after)

        slices = tuple((start, size) for start, size, kept in runs.values() if kept)
        items = Items.joined([items for *_, kept in runs.values() for items in kept])
        self._samples, lost = self._arrange(slices, items) if items else (items, {})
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

    def _replay(self, window: Window) -> Items:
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

    def _read(self, place: Place, wanted: int) -> tuple[Items, Place]:
        stream = self._stream
        reader = self._readers.pop(place[:3], None)
        reader = reader or stream.reader(place.part, place.lap, place.row, place.bookmark)
        as_columns = self._as_columns and wanted >= _LEAST_FOR_COLUMNS
        values = reader.take_columns(wanted) if as_columns else reader.take(wanted)
        after = place._replace(row=reader.row, bookmark=reader.bookmark)
        if len(values) == wanted:
            self._readers[after[:3]] = reader
        items = Items(values, [place.part] * len(values), range(place.row, after.row))
        if stream.preprocessor.filter or (type(values) is list and BadRow in map(type, values)):
            kept = () if place.lap or stream.preprocessor.batched else stream.kept_by_probe
            verdicts = (stream.keeps(item, self._failures) or item[1:] in kept for item in items)
            items = items.only([index for index, keeps in enumerate(verdicts) if keeps])
        return items, after

    def _arrange(
        self, slices: tuple[tuple[Place, int], ...], items: Items
    ) -> tuple[Items, Mapping[str, int]]:
        stream = self._stream
        key = None if stream.seed is None else make_key(stream.seed, "window", *slices[0][0][:3])
        if key is not None:
            items = items.only(shuffled(len(items), key).tolist())
        if stream.packer is None:
            return items, {}
        places = [stream.name_of_row(item) for item in items]
        values = list(self._mapped(items))

        def pass_over(index: int, bad: BadRow) -> None:
            stream.notes(self._failures, bad, items.parts[index], items.rows[index])

        packed, lost = stream.packer(values, places, key, pass_over if self._limit else None)
        parts = [[items.parts[index] for index in held] for _, held in packed]
        rows = [[items.rows[index] for index in held] for _, held in packed]
        return Items([sample for sample, _ in packed], parts, rows), lost

    def _mapped(self, items: Items) -> Sequence[Any]:
        """Seeded by the row, so that a random `map` gives it one result, as when cached."""
        stream, values = self._stream, items.values
        if stream.preprocessor.batched:
            return list(map(as_mapped, values))
        if not stream.preprocessor.map:
            return values

        def changed(index: int, value: Any) -> Any:
            change = stream.preprocessor.changed
            name = stream.name_of_row((value, items.parts[index], items.rows[index]))
            return attempt(change, value, name) if self._limit else change(value, name)

        keys = (make_key("map", stream.where, *item[1:]) for item in items)
        return map_seeded(changed, values, keys, stream.preprocessor.generators)

    def _parts(self, lap: int) -> list[int]:
        if self._assigned[0] != lap:
            self._assigned = lap, self._stream.parts_of(lap, self._lane, self._lanes)
        return self._assigned[1]


def _flat(lists: Iterable[Iterable[Any]]) -> list[Any]:
    return list(chain.from_iterable(lists))
