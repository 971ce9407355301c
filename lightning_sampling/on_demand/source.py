"""A source in blocks. Its ticket names the blocks that its next draws lie in."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from lightning_sampling.on_demand.selection import BlockSelection
from lightning_sampling.plan.batchers import Batcher
from lightning_sampling.plan.blocks import BlockOrder
from lightning_sampling.plan.integers import Ints, ints, make_key
from lightning_sampling.plan.sorting import Floats
from lightning_sampling.sources.bad_rows import BadRows
from lightning_sampling.sources.preprocess import Preprocessor
from lightning_sampling.sources.randomness import map_seeded
from lightning_sampling.sources.sized import Barred, SizedSource
from lightning_sampling.sources.source import Finish, Occasion, Request
from lightning_sampling.storage.failures import Failure

_BLOCKS_AHEAD = 64
"""Or two windows, if that is more. Small blocks are used up faster than one request returns."""
_LEAD = 8
"""It looks this many draws ahead for each one so far, so a short run fetches little in vain."""
_PROBES_PER_BLOCK = 32


class _Ticket(NamedTuple):
    blocks: tuple[int, ...]
    batcher: Batcher
    draws: range
    """For which it will do."""


class OnDemandSource(SizedSource):
    selection: BlockSelection
    order: BlockOrder
    has_tickets = True
    room = 0
    """The bytes of the cache that the blocks in a ticket may take."""

    def __init__(
        self,
        name: str,
        finish: Finish,
        bad_rows: BadRows,
        selection: BlockSelection,
        window: int,
        preprocessor: Preprocessor,
        map_key: int,
    ) -> None:
        super().__init__(name, finish, bad_rows, selection)
        self.order = BlockOrder(selection.runs.sizes, window)
        self._preprocessor, self._map_key = preprocessor, map_key
        self._ticket: _Ticket | None = None
        # A batch may reach from one window into the next.
        selection.rows.most_open = max(selection.rows.most_open, window + 2)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_ticket": None}

    @property
    def window_bytes(self) -> int:
        """Of a mean window, or of the largest block."""
        rows = self.selection.rows
        weights = rows.weights[rows.blocks.run_of(self.selection.runs.begins)]
        count = min(self.order.window, len(weights))
        return int(max(weights.mean() * count, weights.max())) if count else 0

    def signature(self, loaded_rows: int | None) -> dict[str, Any]:
        runs = self.selection.runs
        digest = make_key(np.append(runs.begins, runs.sizes).astype("<i8").tobytes().hex())
        own = {"blocks": f"{digest:x}", "shuffle_blocks": self.order.window}
        return super().signature(loaded_rows) | own

    def by_option(self) -> dict[str, Any]:
        return super().by_option() | {"map": self._preprocessor.map}

    def with_ticket(self, request: Request, occasion: Occasion) -> Request:
        batcher, draw, ticket = occasion.batcher, int(request.draws[0]), self._ticket
        if not (ticket and ticket.batcher is batcher and draw in ticket.draws):
            ticket = self._ticket = self._ahead(batcher, occasion.source, draw)
        return request._replace(ticket=ticket.blocks)

    def example(self) -> list[Any]:
        """Only its keys matter, and unless a function may change those, they take no block."""
        columns, fields = self.selection.rows.columns, self.finish.fields
        picked = (c for given in (fields or {}).values() for c in np.ravel(given).tolist())
        if self._preprocessor.map or self.finish.transforms or not set(picked) <= set(columns):
            return super().example()
        return [dict.fromkeys(fields or columns)]

    def _ahead(self, batcher: Batcher, number: int, draw: int) -> _Ticket:
        """Not beyond the epoch, since there may be no other."""
        rows, block_size = self.selection.rows, self.size / len(self.selection.runs.sizes)
        most = int(max(2 * self.order.window, _BLOCKS_AHEAD) * block_size)
        lead = _LEAD * int(batcher.since_cursor(number, ints([draw]))[0])
        count = max(min(lead, most, int(batcher.samples[number]) - draw), 0)
        probes = min(count, int(_PROBES_PER_BLOCK * (count / block_size + self.order.window)))
        draws = draw + np.arange(probes) * count // max(probes, 1)
        needed = rows.blocks.run_of(self.locate(batcher.rows_at(number, draws))) if count else draws
        blocks = ints(list(dict.fromkeys(needed.tolist())))
        fits = np.cumsum(rows.weights[blocks]) <= self.room
        if fits.any() and not fits.all():
            count = int(draws[(needed == blocks[fits.argmin()]).argmax()]) - draw
        # The blocks of a window that does not fit come when they are read.
        count = max(count, min(lead, int(block_size)))
        return _Ticket(tuple(blocks[fits].tolist()), batcher, range(draw, draw + count // 4 + 1))

    def _read(self, request: Request) -> list[Any]:
        self._fetch_ahead(request)
        return self._values(request.addresses)

    def _fetch_ahead(self, request: Request) -> None:
        if request.ticket:
            self.selection.rows.want(request.ticket)

    def _values(self, addresses: Ints) -> list[Any]:
        rows, numbers = self.selection.read(addresses), addresses.tolist()
        if not self._preprocessor.map:
            return rows
        # By the row and not by the draw, since a row is to be the same each time that it comes.
        keys = (make_key(self._map_key, number) for number in numbers)
        change, held = self._preprocessor.changed, self._preprocessor.generators
        return map_seeded(lambda at, row: change(row, numbers[at]), rows, keys, held)

    def _stand_ins(
        self, lost: Request, barred: Barred, failures: Iterable[Failure] | None, room: Floats | None
    ) -> Ints:
        """From the same block, which is at hand, unless that has none."""
        selection, addresses = self.selection, lost.addresses.copy()
        runs = selection.runs.begins.searchsorted(addresses, "right") - 1
        for run in np.unique(runs):
            near = selection.keeping(selection.runs.only([run]))
            source = SizedSource(self.name, self.finish, self.bad_rows, near)
            source.spare = SizedSource(self.name, self.finish, self.bad_rows, selection)
            own = runs == run
            addresses[own] = source._stand_ins(lost.only(own), barred, failures, room)
        return addresses
