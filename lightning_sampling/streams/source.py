"""A stream as a source. A sample's address is its lane and its offset in that."""

import logging
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import chain, groupby, islice
from typing import Any

import numpy as np

from lightning_sampling.cache.failures import Failure
from lightning_sampling.errors import SamplingError, escape_controls
from lightning_sampling.files.formats.chunks import CHUNK_BYTES
from lightning_sampling.order.integers import Ints, make_key
from lightning_sampling.order.layout import Readers
from lightning_sampling.order.permutation import permute
from lightning_sampling.sources.bad_rows import BadRows
from lightning_sampling.sources.digests import digest_media
from lightning_sampling.sources.duplicates import HeldOutDigests
from lightning_sampling.sources.in_memory import copy_row
from lightning_sampling.sources.postprocess import Postprocess
from lightning_sampling.sources.reading import read_one_by_one
from lightning_sampling.sources.source import (
    Accepts,
    Flags,
    ReadContext,
    Request,
    RowIds,
    Samples,
    Source,
)
from lightning_sampling.streams.batched import unmapped_rows
from lightning_sampling.streams.division import Division
from lightning_sampling.streams.lane_reader import OPEN_SHARDS, FilledWindow, LaneReader
from lightning_sampling.streams.lanes import LaneState
from lightning_sampling.streams.position import (
    OFFSET_BITS,
    LaneArguments,
    StreamPosition,
    start_position,
)
from lightning_sampling.streams.probe import first_items
from lightning_sampling.streams.stream import MOST_ROWS_SEARCHED, Items, Stream, take_from

log = logging.getLogger(__name__)

_FROM_THE_START = LaneArguments(Division(), {0: LaneState()}, 0)
_MEASURED_ROWS = 32
_SPARE_SAMPLES = 1024
"""A window that has no replacement takes one from among this many of the stream's first samples."""


class StreamedSource(Source):
    """Reads its samples in order, from a small state that a checkpoint can hold."""

    is_seeded = needs_arguments = True

    def __init__(
        self,
        name: str,
        postprocess: Postprocess,
        bad_rows: BadRows,
        stream: Stream,
        size: int | None,
        first_row: list[Any],
        rows_to_estimate: int,
    ) -> None:
        """`first_row` is empty unless setup has read one. `estimate_stats` reads at least
        `rows_to_estimate` rows."""
        user_objects = {
            "filter": stream.pipeline.filter,
            "map": stream.pipeline.map,
            "lm.tokenizer": stream.packer,
            # A stream has only one of these two options.
            "dataset": stream.shards,
            "load": stream.shards,
        }
        super().__init__(name, name, postprocess, bad_rows, user_objects)
        self.stream, self._first_row, self._rows_to_estimate = stream, first_row, rows_to_estimate
        self.size = self.rows = size
        self.stats = Counter() if stream.packer else None
        self._has_logged_end, self._logged_copies = False, 1.0

    def locate(self, numbers: Ints) -> Ints:
        return numbers

    def add_arguments(self, request: Request, context: ReadContext) -> Request:
        """Return the request with the states of its lanes."""
        position: StreamPosition | None = context.position
        if position is None:
            raise SamplingError(
                f"{self.where}: a stream has no random access, so this step's rows cannot be "
                "looked up. Record data.origin while training."
            )
        lanes = set(map(_lane_of, request.addresses.tolist()))
        states = {lane: position.states[lane] for lane in lanes}
        arguments = position.division, states, position.generation, position.replaces_in_turn
        return request._replace(arguments=LaneArguments(*arguments))

    def reader(self, *, for_collate: bool = False) -> Callable[[Request], Samples]:
        open_lanes: dict[int, tuple[int, LaneReader]] = {}
        may_replace = bool(self.bad_rows.limit or self.has_barred_rows)
        as_columns = for_collate and not may_replace
        # A function may edit a row in place. A replacement must be the row as it was read, and so
        # must a row that is transformed again with one more generator seeded.
        copies_rows = may_replace and (not for_collate or self.stream.pipeline.map is not None)
        copies_rows |= bool(self.postprocess.transforms)
        first_samples = cache(lambda: list(islice(_first_pass(self.stream), _SPARE_SAMPLES)))

        def read(request: Request) -> Samples:
            wanted, runs = request.arguments or _FROM_THE_START, list[tuple[Items, FilledWindow]]()
            states, failures = {}, list[Failure]()
            for number, addresses in groupby(request.addresses.tolist(), _lane_of):
                offsets = [address - (number << OFFSET_BITS) for address in addresses]
                generation, lane = open_lanes.pop(number, (None, None))
                if (
                    lane is None
                    or generation != wanted.generation
                    or lane.state.offset > offsets[0]
                ):
                    start = wanted.division, wanted.states[number]
                    lane = LaneReader(self.stream, number, *start, as_columns=as_columns)
                runs += lane.take(offsets)
                # A lane is put back only now, so that one which failed is not used again.
                open_lanes[number], states[number] = (wanted.generation, lane), lane.state
                failures += lane.take_failures()
            return _StreamSamples(
                request=request,
                lanes=states,
                failures=failures,
                stream=self.stream,
                items=Items.join([items for items, _ in runs]),
                windows=list(chain.from_iterable([window] * len(items) for items, window in runs)),
                copies_rows=copies_rows,
                first_samples=first_samples,
            )

        return read

    def peek(self, count: int) -> Iterator[tuple[Any, int]]:
        if not self._first_row:
            return
        if not len(self.excluded):
            yield self._first_row[0], 0
        yield from read_one_by_one(self, count)

    def signature(self, loaded_rows: int | None) -> dict[str, Any]:
        stream = self.stream
        described = {
            "parts": len(stream.shards),
            "files": f"{make_key(*(shard.size or 0 for shard in stream.shards)):x}",
            "shuffle_buffer": stream.window,
            "self_sharding": stream.self_sharding,
            "first row": stream.first_row,
            "last row": stream.last_row,
        }
        return {"stream": described}

    def estimate_stats(self) -> Counter[str] | None:
        return self._stats_of_first_windows

    def estimate_lane_bytes(self) -> int:
        """Return about how much memory an open lane takes, going by the stream's first rows."""
        rows = first_items(self.stream, self.excluded, _MEASURED_ROWS).values
        sizes = [_count_bytes(row) for row in unmapped_rows(self.stream.pipeline, rows)]
        row_bytes = sum(sizes) / (len(sizes) or 1)
        chunks = min(len(self.stream.shards), OPEN_SHARDS) * CHUNK_BYTES
        # A chunk is held both as bytes and as rows, and a window's tokens outweigh its text.
        return int(2 * (chunks + self.stream.window * row_bytes))

    def file_of(self, shard: int) -> str:
        return self.stream.name_of(shard - self.stream.first_shard)

    def start(self, saved: StreamPosition | None, readers: Readers) -> StreamPosition:
        position = start_position(saved, self.stream, readers)
        if readers.ranks * readers.workers * position.division.lanes > 1:
            self.check_repeatable()
        copies = position.division.count_copies(readers)
        # Readers of one lane share its parsing by design, unless they must tokenize it too.
        is_costly = position.division.lanes > 1 or self.stream.packer
        if copies > 1 and is_costly and not readers.rank and copies != self._logged_copies:
            self._logged_copies = copies
            log.warning(escape_controls(self._describe_copies(position.division, readers)))
        return position

    def _describe_copies(self, division: Division, real: Readers) -> str:
        cause = f"is divided for {division.ranks:,} ranks x {division.workers:,} workers"
        fix = "Ranks and workers that divide those numbers repeat no work."
        if self.stream.seed is None:
            cause, fix = "is one lane under shuffle: false", "A shuffled stream is divided."
        return (
            f"{self.where}: {cause}, so {real.ranks:,} x {real.workers:,} read each row "
            f"{division.count_copies(real):.3g} times. The samples are the same. {fix}"
        )

    def check_repeatable(self) -> str:
        """Raise if an iterable's first rows differ between readings, and return their digest."""
        return self._digest

    def has_whole_passes(self, readers: Readers) -> bool:
        """Return whether no row comes again before all rows have come."""
        return self.stream.divide(readers).lanes == 1

    def report_progress(self, lane: LaneState, rank: int) -> None:
        """Tell the user what a lane's state shows, as its batch is handed out."""
        if self.stream.packer:
            self.stream.packer.warn_of(lane.stats)
        if lane.current and lane.current.pass_index and not (rank or self._has_logged_end):
            self._has_logged_end = True
            log.warning(escape_controls(f"{self.where}: the stream ended, and starts again."))

    @cached_property
    def _digest(self) -> str:
        return self.stream.digest()

    @cached_property
    def _stats_of_first_windows(self) -> Counter[str] | None:
        """The stats of whole windows with enough rows, or of one pass if that has fewer."""
        if self.stream.packer is None or self.stream.self_sharding:
            return None
        reader, stats = LaneReader(self.stream, 0, Division(), LaneState()), Counter[str]()
        while stats["documents"] < self._rows_to_estimate:
            reader.reach(reader.state.end)
            if stats and reader.state.current and reader.state.current.pass_index:
                break
            stats = Counter(reader.state.stats)
        self.stream.packer.warn_of(stats)
        return stats


def _count_bytes(value: Any) -> int:
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        return sys.getsizeof(value) + sum(map(_count_bytes, items))
    return int(getattr(value, "nbytes", sys.getsizeof(value)))


def _lane_of(address: int) -> int:
    return address >> OFFSET_BITS


def streams_among(sources: Iterable[Source]) -> dict[str, StreamedSource]:
    """Return those of some sources that are streams, by name."""
    return {source.name: source for source in sources if isinstance(source, StreamedSource)}


@dataclass(slots=True, kw_only=True)
class _StreamSamples(Samples):
    stream: Stream
    items: Items
    windows: list[FilledWindow]
    """The window in which each sample lies."""
    copies_rows: bool
    first_samples: Callable[[], list[tuple[Items, FilledWindow]]]

    def row_ids(self) -> RowIds:
        shards, rows, counts = self.items.shards, self.items.rows, [1] * len(self.items)
        if self.stream.packer:
            counts = list(map(len, rows))
            shards, rows = list(chain(*shards)), list(chain(*rows))
        if first_shard := self.stream.first_shard:
            shards = [first_shard + shard for shard in shards]
        return RowIds(list(shards), list(rows), counts)

    def load(self) -> Sequence[Any]:
        items, packer = self.items, self.stream.packer
        if self.copies_rows:
            items = replace(items, values=list(map(copy_row, items.values)))
        if packer is None:
            return self.stream.map_items(items)
        values = list(items.values)
        for index, entries in enumerate(self.padded_by_sample()):
            if entries:
                values[index] = packer.with_padding(values[index], entries)
        return values

    def find_duplicates(self, held_out: HeldOutDigests) -> Flags:
        if self.stream.packer is None:
            return held_out.find(
                map(digest_media, unmapped_rows(self.stream.pipeline, self.items.values))
            )
        return np.array(
            [
                place in window.duplicates
                for window, (_, shards, rows) in zip(self.windows, self.items, strict=True)
                for place in zip(shards, rows, strict=True)
            ]
        )

    def seeds(self) -> Iterator[tuple[int, ...]]:
        # A sample is seeded by its first row, since which draw it is depends on the layout.
        for window, row_ids in zip(self.windows, self.given_row_ids().by_sample(), strict=True):
            shard, row = row_ids[0]
            yield window.pass_index, shard - self.stream.first_shard, row

    def only(self, chosen: slice | list[int]) -> "_StreamSamples":
        return replace(
            self,
            request=self.request.only(chosen),
            items=self.items.only(chosen),
            windows=take_from(self.windows, chosen),
        )

    def has_label(self) -> bool:
        assert self.stream.packer, "only a packed sample has padding"
        return self.stream.packer.has_label(self.load()[0])

    def with_replacements(self, lost: Flags, accepts: Accepts) -> Samples | None:
        chosen = [self.only([index]) for index in range(len(lost))]
        for index in np.flatnonzero(lost).tolist():
            found = next((each for each in chosen[index]._candidates() if accepts(each)[0]), None)
            if found is None:
                return None
            chosen[index] = found
        items = Items.join([sample.items for sample in chosen])
        return replace(self, items=items, windows=[sample.windows[0] for sample in chosen])

    def _candidates(self) -> Iterator["_StreamSamples"]:
        """Yield the samples of one sample's window, then the stream's first ones, then the rest."""
        (window,), (shard, row) = self.windows, self.row_ids().by_sample()[0][0]
        key = make_key("stand-in", window.pass_index, shard - self.stream.first_shard, row)
        in_turn = (self.request.arguments or _FROM_THE_START).replaces_in_turn
        size = len(window.samples)
        order = ((key + step) % size for step in range(size)) if in_turn else _shuffled(size, key)
        for index in order:
            yield replace(self, items=window.samples.only([index]))
        # A window may be as small as the one row that is lost.
        first = [] if in_turn else self.first_samples()
        shuffled = (first[index] for index in _shuffled(len(first), key))
        for items, other in chain(shuffled, islice(_first_pass(self.stream), len(first), None)):
            yield replace(self, items=items, windows=[other])


def _shuffled(size: int, key: int) -> Iterator[int]:
    """Yield the indices below `size` in an order of the key's own, at little cost for the first.

    If they followed in turn, the row after a run of barred ones would replace them all.
    """
    if size:
        yield key % size
    for begin in range(0, size, 16):
        yield from permute(np.arange(begin, min(begin + 16, size)), size, key).tolist()


def _first_pass(stream: Stream) -> Iterator[tuple[Items, FilledWindow]]:
    """Yield the samples of a stream's first pass, one at a time."""
    lane = LaneReader(stream, 0, Division(), LaneState())
    for offset in range(MOST_ROWS_SEARCHED):
        ((items, window),) = lane.take([offset])
        if window.pass_index:
            return
        yield items, window
