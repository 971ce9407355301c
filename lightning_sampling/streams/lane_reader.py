"""Read one lane of a stream: fill windows, shuffle them, and hand out samples by their offsets."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

from lightning_sampling.cache.failures import BadRow, Failures
from lightning_sampling.errors import SamplingError
from lightning_sampling.order.integers import advance_key, make_key
from lightning_sampling.order.permutation import full_permutation
from lightning_sampling.sources.randomness import forbid_draws
from lightning_sampling.streams.division import Division
from lightning_sampling.streams.lanes import LaneState, Place, Window
from lightning_sampling.streams.shards import Part, ShardReader
from lightning_sampling.streams.stream import MOST_ROWS_SEARCHED, Items, Stream

OPEN_SHARDS = 4
"""A shuffled window takes its rows from this many shards. The order depends on it."""
_LEAST_FOR_COLUMNS = 32
"""Fewer rows than this are quicker to read as rows."""


class FilledWindow(NamedTuple):
    """All samples of a window, in their shuffled order."""

    samples: Items
    pass_index: int
    duplicates: frozenset[tuple[int, int]]
    """The shard and row of each packed document that is a duplicate of a held-out one."""


class LaneReader:
    """Goes forward through one lane, from a saved state."""

    def __init__(
        self,
        stream: Stream,
        lane: int,
        division: Division,
        state: LaneState,
        *,
        as_columns: bool = False,
    ) -> None:
        """With `as_columns` the values may be `Columns`, if no function has to see their rows."""
        self.state, pipeline = state, stream.pipeline
        self._as_columns = as_columns and not (pipeline.filter or pipeline.map or stream.packer)
        self._stream, self._division = stream, division
        self._group, self._share = division.find_group(lane)
        self._readers: dict[tuple[int, int, int], ShardReader] = {}
        self._assigned: tuple[int, list[int]] = (-1, [])
        self._samples: Items | None = None
        self._duplicates = frozenset[tuple[int, int]]()
        self._failures = Failures(pipeline.max_bad_rows)
        # These say what has been read since the last window that had a sample.
        self._fruitless_rows = 0
        self._begun_shards: set[int] = set()
        self._empty_parts: set[tuple[int, int]] = set()

    def take(self, offsets: list[int]) -> Iterator[tuple[Items, FilledWindow]]:
        """Yield the samples at some offsets, in one run for each window that they lie in.

        The offsets ascend, and none lies before the current window. Unless the stream is packed,
        the samples have not yet passed through `map`.
        """
        while offsets:
            self.reach(offsets[0])
            window, inside = self.state.current, bisect_left(offsets, self.state.end)
            assert window is not None
            if self._samples is None:
                self._samples = self._replay(window)
            shift, first = window.begin - self.state.offset, offsets[0]
            if offsets[:inside] == list(range(first, first + inside)):
                samples = self._samples.only(slice(first + shift, first + shift + inside))
            else:
                samples = self._samples.only([offset + shift for offset in offsets[:inside]])
            yield samples, FilledWindow(self._samples, window.pass_index, self._duplicates)
            offsets = offsets[inside:]

    def take_failures(self) -> Failures:
        """Return the bad rows that have been left out of windows since the last call."""
        failures, self._failures = self._failures, Failures(self._stream.pipeline.max_bad_rows)
        return failures

    def reach(self, offset: int) -> None:
        """Move on to the window that holds the sample at an offset."""
        while offset >= self.state.end:
            self._samples = None
            state = self.state = replace(self.state, offset=self.state.end, current=None)
            waiting, places = state.waiting, state.places
            if waiting and (not places or waiting[0].pass_index <= places[0].pass_index):
                self.state = replace(state, current=waiting[0], waiting=waiting[1:])
            else:
                has_filter = self._stream.pipeline.filter is not None
                with forbid_draws(f"{self._stream.where}.filter") if has_filter else nullcontext():
                    self._fill_window()

    def rows_in(self, window: Window) -> list[Any]:
        """Return a window's rows after `filter` and `map`, and before any packing."""
        return list(self._stream.map_items(self._items_in(window)))

    def samples_in(self, window: Window) -> Items:
        """Return all samples that a window's rows give, whatever its `size` says."""
        items = self._items_in(window)
        return self._shuffle_and_pack(window.slices, items, window.packed_before)[0]

    def _items_in(self, window: Window) -> Items:
        return Items.join([self._read(start, size)[0] for start, size in window.slices])

    def _fill_window(self) -> None:
        """Read the next window's rows from the open shards in turn, and make it the current one."""
        stream, state = self._stream, self.state
        places, pass_index, opened = list(state.places), state.pass_index, state.opened
        if not places and opened >= len(self._shards_of(pass_index)):
            pass_index, opened = pass_index + 1, 0
        # A window keeps to one pass, so a row cannot come again before the others have come.
        window_pass = places[0].pass_index if places else pass_index
        unopened = self._shards_of(pass_index) if window_pass == pass_index else []
        width = 1 if stream.seed is None else OPEN_SHARDS
        runs: dict[int, tuple[Place, int, list[Items]]] = {}
        held = read = 0
        while held < stream.window and read < MOST_ROWS_SEARCHED:
            while len(places) < width and opened < len(unopened):
                shard = unopened[opened]
                part = self._find_part(shard, pass_index)
                places.append(Place(pass_index, shard, part.begin, part.bookmark))
                self._begun_shards.add(shard)
                opened += 1
            active = sum(place.pass_index == window_pass for place in places[:width])
            if not active:
                break
            place, wanted = places.pop(0), min(-(-stream.window // active), stream.window - held)
            stride = self._find_part(place.shard, place.pass_index).stride
            items, after = self._read(place, wanted * stride)
            start, size, kept = runs.get(place.shard, (place, 0, []))
            if items:
                kept.append(items)
            runs[place.shard] = start, size + after.row - place.row, kept
            held, read = held + len(items), read + (after.row - place.row) // stride
            if after.row - place.row == wanted * stride:
                places.insert(active - 1, after)

        slices = tuple((start, size) for start, size, kept in runs.values() if kept)
        items = Items.join([items for *_, kept in runs.values() for items in kept])
        self._samples, stats = self._shuffle_and_pack(slices, items) if items else (items, {})
        size = len(self._samples)
        self.state = replace(
            state,
            current=Window(slices, size, 0, size) if size else None,
            places=tuple(places),
            pass_index=pass_index,
            opened=opened,
            stats=dict(Counter(state.stats) + Counter(stats)) if stats else state.stats,
        )
        self._check_not_empty(read, window_pass, set(runs) - {place.shard for place in places})

    def _check_not_empty(self, rows_read: int, pass_index: int, finished: set[int]) -> None:
        """Raise once no part of any shard has given a sample. One lane's may all be empty."""
        if self._samples:
            self._fruitless_rows, self._begun_shards, self._empty_parts = 0, set(), set()
            return
        self._fruitless_rows += rows_read
        parts = self._share.lanes
        self._empty_parts |= {
            (shard, pass_index % parts) for shard in finished & self._begun_shards
        }
        all_are_empty = len(self._empty_parts) == len(self._stream.shards) * parts
        if all_are_empty or self._fruitless_rows >= MOST_ROWS_SEARCHED:
            raise self._stream.empty_error()

    def _replay(self, window: Window) -> Items:
        """Return the samples of a window that a saved state describes."""
        samples = self.samples_in(window)
        if len(samples) != window.size:
            raise SamplingError(
                f"{self._stream.where}: rows that gave {window.size} samples when the checkpoint "
                f"was saved now give {len(samples)}. Restore the data, filter, map and lm as they "
                "were, and the release of lightning_sampling."
            )
        # Only the shards that the lane goes on with need to stay open.
        wanted = {place[:3] for place in self.state.places}
        self._readers = {key: reader for key, reader in self._readers.items() if key in wanted}
        return samples

    def _read(self, place: Place, wanted: int) -> tuple[Items, Place]:
        """Read rows from a place. Return those that the filter keeps, and the place after them."""
        stream, pipeline = self._stream, self._stream.pipeline
        reader = self._readers.pop(place[:3], None)
        if reader is None:
            part = self._find_part(place.shard, place.pass_index)
            reader = stream.reader(place.shard, place.pass_index, place.row, place.bookmark, part)
        part = reader.part
        count = wanted if part.end is None else min(wanted, part.end - place.row)
        as_columns = self._as_columns and wanted >= _LEAST_FOR_COLUMNS
        values = reader.take_columns(count) if as_columns else reader.take(count)
        after = place._replace(row=reader.row, bookmark=reader.bookmark)
        if after.row - place.row == wanted:
            self._readers[after[:3]] = reader
        items = Items(values, [place.shard] * len(values), part.among(place.row, after.row))
        has_bad_rows = type(values) is list and BadRow in map(type, values)
        if pipeline.filter or pipeline.batched or has_bad_rows:
            probed = {} if place.pass_index or pipeline.batched else stream.probed
            verdicts = zip(stream.filter_items(items, self._failures), items.rows, strict=True)
            is_kept = (verdict or probed.get((place.shard, row)) for verdict, row in verdicts)
            items = items.only([index for index, keeps in enumerate(is_kept) if keeps])
        return items, after

    def _shuffle_and_pack(
        self,
        slices: tuple[tuple[Place, int], ...],
        items: Items,
        packed_before: Sequence[tuple[str, int, int]] = (),
    ) -> tuple[Items, Mapping[str, int]]:
        """Return a window's samples, and the stats of packing them."""
        stream = self._stream
        key = None if stream.seed is None else make_key(stream.seed, "window", *slices[0][0][:3])
        if key is not None:
            # Lanes that take turns start their windows at one row, and must not shuffle alike.
            key = advance_key(key, self._share.index_in_group << 32)
            items = items.only(full_permutation(len(items), key).tolist())
        if stream.packer is None:
            return items, {}

        def pass_over(index: int, bad: BadRow) -> None:
            stream.note_failure(self._failures, bad, items.shards[index], items.rows[index])

        packed, stats, duplicates = stream.packer(
            list(stream.map_items(items)),
            stream.name_rows(items),
            key,
            pass_over if stream.pipeline.max_bad_rows else None,
            packed_before,
        )
        self._duplicates = frozenset((items.shards[at], items.rows[at]) for at in duplicates)
        shards = [[items.shards[index] for index in held] for _, held in packed]
        rows = [[items.rows[index] for index in held] for _, held in packed]
        return Items([sample for sample, _ in packed], shards, rows), stats

    def _shards_of(self, pass_index: int) -> list[int]:
        if self._assigned[0] != pass_index:
            shards = self._stream.shards_of(pass_index, self._group, self._division)
            self._assigned = pass_index, shards
        return self._assigned[1]

    def _find_part(self, shard: int, pass_index: int) -> Part:
        return self._stream.find_part(shard, pass_index, self._share)
