"""A stream as a source. Its addresses are serials in a lane."""

import logging
from collections import Counter
from collections.abc import Callable
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np

from lightning_sampling.errors import SamplingError, printable
from lightning_sampling.plan.integers import make_key
from lightning_sampling.plan.layout import Readers
from lightning_sampling.sources.source import Finish, Occasion, Reading, Request, RowId, Source
from lightning_sampling.streams.lane_reader import LaneReader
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
        stream: Stream,
        size: int | None,
        first_row: list[Any],
        rows_to_weigh: int,
    ) -> None:
        """`first_row` is empty unless setup has read one."""
        super().__init__(name, finish)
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
        open_lanes: dict[int, tuple[int, LaneReader]] = {}

        def read(request: Request) -> Reading:
            ticket, serials = request.ticket, request.addresses.tolist()
            lineage, lane = open_lanes.pop(ticket.lane, (None, None))
            if lane is None or lineage != ticket.lineage or lane.state.serial > serials[0]:
                lane = LaneReader(self.stream, ticket.lane, ticket.lanes, ticket.state)
            values, laps, rows = lane.take(serials)
            # Put back only now, so that a lane which failed half-way is not used again.
            open_lanes[ticket.lane] = ticket.lineage, lane
            # By the row itself, since which draw it is depends on the layout.
            firsts = zip(laps, accumulate(rows.sizes, initial=0), strict=False)
            seeds = ((lap, rows.parts[at], rows.rows[at]) for lap, at in firsts)
            return Reading(values, seeds, Receipt(lane.state, rows))

        return read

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

    def example(self) -> list[tuple[Any, int]]:
        return [(row, 0) for row in self._first_row]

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
