"""The view of a source that is read on demand, which has its blocks fetched before they are due.

Workers hold no position, so they cannot know what comes next. The rank knows, and adds the blocks
of the coming draws to each request.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from lightning_sampling.config.reading import LENGTHS_OF_WHOLE_ROWS, Reading
from lightning_sampling.on_demand.selection import BlockSelection
from lightning_sampling.order.batchers import Batcher
from lightning_sampling.order.blocks import BlockOrder
from lightning_sampling.order.integers import Ints, ints, make_key
from lightning_sampling.sources.bad_rows import BadRows
from lightning_sampling.sources.lengths import LengthMeasurer, Lengths
from lightning_sampling.sources.source import Entries, Flags, ReadContext, Request
from lightning_sampling.sources.views import RowView

_BLOCKS_AHEAD = 64
"""Readers fetch this many blocks ahead, or two windows if that is more. Small blocks are used up
faster than one request returns."""
_LEAD = 8
"""Readers look this many draws ahead for each draw so far, so a short run wastes little."""
_PROBES_PER_BLOCK = 32
_MOST_MAPPED_BLOCKS = 8192
"""Linux lets a process hold 65,530 memory maps."""


class _Upcoming(NamedTuple):
    """The blocks to fetch ahead, and the draws of a batcher for which that list serves."""

    blocks: tuple[int, ...]
    batcher: Batcher
    draws: range


class BlockView(RowView):
    """Rows in blocks, seen as one sample each. They are shuffled within windows of blocks."""

    selection: BlockSelection
    order: BlockOrder
    needs_arguments = True
    prefetch_bytes = 0
    """How much of the block cache the blocks that are fetched ahead may take."""

    def __init__(self, selection: BlockSelection, window: int, *, is_uniform: bool = False) -> None:
        super().__init__(selection, is_uniform=is_uniform)
        self.order = BlockOrder(selection.runs.sizes, window)
        self.known_columns = None if selection.map else selection.rows.columns
        self._upcoming: _Upcoming | None = None
        # The partitions of a source share its rows, and each has a window open.
        rows = selection.rows
        rows.most_open = max(min(rows.most_open + window, _MOST_MAPPED_BLOCKS), window + 2)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_upcoming": None}

    @property
    def user_objects(self) -> dict[str, Any]:
        mapping = self.selection.map
        return {"map": mapping and mapping.pipeline.map} | super().user_objects

    @property
    def window_bytes(self) -> int:
        """The size of a mean window, or of the largest block if that is more."""
        rows = self.selection.rows
        weights = rows.weights[rows.blocks.run_of(self.selection.run_addresses())]
        count = min(self.order.window, len(weights))
        return int(max(weights.mean() * count, weights.max())) if count else 0

    def signature(self, loaded_rows: int | None) -> dict[str, Any]:
        runs = np.append(self.selection.run_addresses(), self.selection.runs.sizes)
        digest = make_key(runs.astype("<i8").tobytes().hex())
        blocks = {"blocks": f"{digest:x}", "shuffle_blocks": self.order.window}
        return super().signature(loaded_rows) | blocks

    def add_arguments(self, request: Request, context: ReadContext) -> Request:
        batcher, draw, upcoming = context.batcher, int(request.draws[0]), self._upcoming
        if not (upcoming and upcoming.batcher is batcher and draw in upcoming.draws):
            upcoming = self._upcoming = self._look_ahead(batcher, context.source, draw)
        return request._replace(arguments=upcoming.blocks)

    def load(self, request: Request, padded: Sequence[Entries], for_collate: bool) -> list[Any]:
        if request.arguments:
            self.selection.rows.prefetch(id(self), request.arguments)
        return self.load_addresses(request.addresses, for_collate)

    def load_addresses(self, addresses: Ints, for_collate: bool) -> list[Any]:
        """Return the samples at some addresses."""
        return self.selection.read(addresses, is_uniform=self._is_uniform)

    def measure(self, measurer: LengthMeasurer | None, bad_rows: BadRows) -> Lengths:
        if measurer is None or measurer.column is None or self.selection.map:
            raise LENGTHS_OF_WHOLE_ROWS.error(Reading.ON_DEMAND, "bucketing:", self.selection.where)
        return super().measure(measurer, bad_rows)

    def neighbourhoods(self, addresses: Ints) -> Iterator[tuple[Flags, range]]:
        """Yield the samples of each block, since a replacement from there costs no download."""
        edges = self.selection.runs.edges
        runs = self.selection.runs.run_of(self.selection.count_before(addresses))
        for run in np.unique(runs):
            yield runs == run, range(edges[run], edges[run + 1])

    def _look_ahead(self, batcher: Batcher, source: int, draw: int) -> _Upcoming:
        """Find the blocks of the next draws, up to the epoch's end, since it may be the last."""
        rows, block_size = self.selection.rows, self.size / len(self.selection.runs.sizes)
        most = int(max(2 * self.order.window, _BLOCKS_AHEAD) * block_size)
        lead = _LEAD * (draw - batcher.first_draw(source))
        count = max(min(lead, most, int(batcher.samples[source]) - draw), 0)
        probes = min(count, int(_PROBES_PER_BLOCK * (count / block_size + self.order.window)))
        draws = draw + np.arange(probes) * count // max(probes, 1)
        needed = rows.blocks.run_of(self.locate(batcher.rows_at(source, draws))) if count else draws
        blocks = ints(list(dict.fromkeys(needed.tolist())))
        fits = np.cumsum(rows.weights[blocks]) <= self.prefetch_bytes
        if fits.any() and not fits.all():
            count = int(draws[(needed == blocks[fits.argmin()]).argmax()]) - draw
        # The blocks of a window that does not fit are fetched when they are read.
        count = max(count, min(lead, int(block_size)))
        return _Upcoming(tuple(blocks[fits].tolist()), batcher, range(draw, draw + count // 4 + 1))
