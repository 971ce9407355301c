"""A stream as a source. Its addresses are serials in a lane."""

import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from functools import cached_property, partial
from itertools import accumulate, chain, count, islice, takewhile
from typing import Any

import numpy as np

from lightning_sampling.errors import SamplingError, printable
from lightning_sampling.plan.integers import make_key
from lightning_sampling.plan.layout import Readers
from lightning_sampling.sources.bad_rows import BadRows
from lightning_sampling.sources.source import (
    Entries,
    Finish,
    Occasion,
    Reading,
    Request,
    RowId,
    Served,
    Source,
    culprits,
)
from lightning_sampling.storage.failures import BadRow, Failures
from lightning_sampling.streams.columns import Columns
from lightning_sampling.streams.lane_reader import Drawn, HeldRows, LaneReader
from lightning_sampling.streams.lanes import LaneState, count_lanes
from lightning_sampling.streams.position import Receipt, StreamPosition, Ticket, for_readers
from lightning_sampling.streams.stream import Stream

log = logging.getLogger(__name__)


class StreamedSource(Source):
    is_stream = has_tickets = is_seeded = True

    def __init__(
        self,
        name: str,
        finish: Finish,
        bad_rows: BadRows,
        stream: Stream,
        size: int | None,
        first_row: list[Any],
        rows_to_weigh: int,
    ) -> None:
        """`first_row` is empty unless setup has read one."""
        super().__init__(name, finish, bad_rows)
        self.stream, self._first_row, self._rows_to_weigh = stream, first_row, rows_to_weigh
        self.size = self.rows = size
        self._has_ended = False
        self._digest: str | None = None

    def start(self, saved: StreamPosition | None, readers: Readers) -> StreamPosition:
        if readers.ranks * readers.workers > 1:
            self.digest()  # Raises if they would disagree on the rows.
        return for_readers(saved, self.stream, readers)

    def with_ticket(self, request: Request, occasion: Occasion) -> Request:
        position: StreamPosition | None = occasion.position
        if position is None:
            raise SamplingError(
                f"{self.where}: a stream has no random access, so this step's rows cannot be "
                "looked up. Record data.origin while training."
            )
        lane = list(position.known)[occasion.turn % len(position.known)]
        state, serial = position.known[lane]
        ahead = (
            occasion.batcher.since_cursor(occasion.source, request.draws)
            if position.is_shared
            else np.arange(len(request.draws))
        )
        ticket = Ticket(lane, position.lanes, state, position.lineage)
        return Request(serial + ahead, request.draws, request.epoch, ticket)

    def reader(self) -> Callable[[Request], Reading]:
        take = self._taker(as_columns=False)
        return lambda request: _reading(*take(request))

    def server(self, seed: int) -> Callable[[Request], Served]:
        """Its values may be `Columns`, where only the default collate will see them."""
        if self.bad_rows.limit or self.finish.changes_rows or self.finish.collate_fn:
            return super().server(seed)
        take = self._taker(as_columns=True)

        def serve(request: Request) -> Served:
            lane, drawn = take(request)
            reading, values = _reading(lane, drawn), drawn.values
            picked: Any = isinstance(values, Columns) and values.picked(self.finish.fields)
            return Served(picked or self.finished(request, reading, seed), reading.receipt)

        return serve

    def stand_ins(self, request: Request, receipt: Receipt) -> Collection[int]:
        return receipt.stand_ins

    def _taker(self, as_columns: bool) -> Callable[[Request], tuple[LaneReader, Drawn]]:
        open_lanes: dict[int, tuple[int, LaneReader]] = {}

        def take(request: Request) -> tuple[LaneReader, Drawn]:
            ticket, serials = request.ticket, request.addresses.tolist()
            lineage, lane = open_lanes.pop(ticket.lane, (None, None))
            if lane is None or lineage != ticket.lineage or lane.state.serial > serials[0]:
                lane = LaneReader(self.stream, *ticket[:3], as_columns=as_columns)
            drawn = lane.take(serials)
            # Put back only now, so that a lane which failed half-way is not used again.
            open_lanes[ticket.lane] = ticket.lineage, lane
            return lane, drawn

        return take

    def _tolerant_server(self, seed: int) -> Callable[[Request], Served]:
        take = self._taker(as_columns=False)

        def serve(request: Request) -> Served:
            lane, drawn = take(request)
            reading, failures = _reading(lane, drawn), lane.take_failures()
            values = list(self.finished(request, reading, seed, goes_on=True))
            if BadRow not in map(type, values):
                return Served(values, reading.receipt, list(failures))
            held, stand_ins = drawn.rows.by_sample(), []
            for index in [index for index, value in enumerate(values) if type(value) is BadRow]:
                lap, rows, bad = drawn.laps[index], held[index], values[index]
                own = Drawn([drawn.values[index]], [lap], HeldRows.of([rows]), [])
                spares = lane.spares(drawn.windows[index], lap, make_key("stand-in", lap, *rows[0]))
                finish = partial(self._finished_alone, request, lane, seed)
                # A window may be as small as the one row that has failed.
                for sample in chain([own], spares, self._from_start()):
                    if mended := self._mended(sample, bad, failures, finish):
                        values[index], held[index] = mended
                        stand_ins += [int(request.draws[index])] * (sample is not own)
                        break
                    bad = None
                else:
                    raise self._without_stand_in(failures)
            receipt = Receipt(lane.state, HeldRows.of(held), tuple(stand_ins))
            return Served(values, receipt, list(failures))

        return serve

    def _mended(
        self,
        sample: Drawn,
        bad: BadRow | None,
        failures: Failures,
        finish: Callable[[Drawn, Entries], Any],
    ) -> tuple[Any, list[tuple[int, int]]] | None:
        """A sample with padding for its bad rows, and the other rows, unless nothing is left."""
        (rows,), padded, packer = sample.rows.by_sample(), frozenset[int](), self.stream.packer
        value = bad or finish(sample, padded)
        while isinstance(value, BadRow):
            at_fault = culprits(rows, padded, value, partial(finish, sample))
            for row, reason in at_fault.items():
                self.stream.notes(failures, reason, *row)
            padded |= {entry for entry, row in enumerate(rows) if row in at_fault}
            if not (packer and packer.has_label(packer.with_padding(sample.values[0], padded))):
                return None
            value = finish(sample, padded)
        return value, [row for entry, row in enumerate(rows) if entry not in padded]

    def _finished_alone(
        self, request: Request, lane: LaneReader, seed: int, sample: Drawn, padded: Entries
    ) -> Any:
        if padded and (packer := self.stream.packer):
            rows = [row for at, row in enumerate(sample.rows.by_sample()[0]) if at not in padded]
            value = packer.with_padding(sample.values[0], padded)
            sample = sample._replace(values=[value], rows=HeldRows.of([rows]))
        return self.finished(request, _reading(lane, sample), seed, goes_on=True)[0]

    def _from_start(self) -> Iterator[Drawn]:
        """The samples of one pass, one at a time."""
        lane = LaneReader(self.stream, 0, 1, LaneState())
        return takewhile(lambda drawn: not drawn.laps[0], (lane.take([at]) for at in count()))

    def origins(self, request: Request, receipt: Receipt) -> list[list[RowId]]:
        name_of = self.stream.name_of
        return [[(name_of(part), row) for part, row in held] for held in receipt.rows.by_sample()]

    def notice(self, receipt: Receipt, rank: int) -> None:
        if self.stream.packer:
            self.stream.packer.notice(receipt.state.tally)
        if receipt.state.current and receipt.state.current.lap and not (rank or self._has_ended):
            self._has_ended = True
            log.warning(printable(f"{self.where}: the stream ended, and starts again."))

    def first(self, count: int) -> Request:
        return Request(np.arange(count), np.arange(count), ticket=Ticket(0, 1, LaneState(), 0))

    def has_whole_passes(self, readers: Readers) -> bool:
        return count_lanes(self.stream, readers.ranks, readers.workers) == 1

    def _first_values(self, count: int) -> Iterator[tuple[Any, int]]:
        for row in self._first_row:
            yield row, 0
            yield from ((d.values[0], d.rows.rows[0]) for d in islice(self._from_start(), count))

    def signature(self, loaded_rows: int | None) -> dict[str, Any]:
        stream = self.stream
        described = {
            "parts": len(stream.parts),
            "files": f"{make_key(*(part.size or 0 for part in stream.parts)):x}",
            "shuffle_buffer": stream.window,
            "self_sharding": stream.self_sharding,
            "first row": stream.first_row,
            "last row": stream.last_row,
        }
        return {"stream": described}

    def digest(self) -> str:
        self._digest = self.stream.digest() if self._digest is None else self._digest
        return self._digest

    def by_option(self) -> dict[str, Any]:
        stream = self.stream
        return super().by_option() | {
            "filter": stream.preprocessor.filter,
            "map": stream.preprocessor.map,
            "lm.tokenizer": stream.packer,
            # A stream has one of these two.
            "dataset": stream.parts,
            "load": stream.parts,
        }

    def tally(self, position: StreamPosition | None = None) -> Counter[str] | None:
        return (position.tally() if position else Counter()) if self.stream.packer else None

    def opening_tally(self) -> Counter[str] | None:
        return self._opening_tally

    @cached_property
    def _opening_tally(self) -> Counter[str] | None:
        """Of whole windows with enough rows, or of one pass."""
        if self.stream.packer is None or self.stream.self_sharding:
            return None
        reader, tally = LaneReader(self.stream, 0, 1, LaneState()), Counter[str]()
        while tally["documents"] < self._rows_to_weigh:
            reader.reach(reader.state.end)
            if tally and reader.state.current and reader.state.current.lap:
                break
            tally = Counter(reader.state.tally)
        self.stream.packer.notice(tally)
        return tally


def _reading(lane: LaneReader, drawn: Drawn) -> Reading:
    # By the row itself, since which draw it is depends on the layout.
    rows = drawn.rows
    firsts = zip(drawn.laps, accumulate(rows.sizes, initial=0), strict=False)
    seeds = ((lap, rows.parts[at], rows.rows[at]) for lap, at in firsts)
    return Reading(drawn.values, seeds, Receipt(lane.state, rows))
