"""Some of the rows of a source that is read on demand, with the blocks in which they lie.

A random subset takes runs of neighbouring rows, so that few blocks are fetched. `limit` takes whole
blocks, and a hold-out takes short runs from all over the source.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lightning_sampling.cache.fingerprint import fingerprint
from lightning_sampling.on_demand.mapping import BlockMap
from lightning_sampling.on_demand.rows import BlockRows
from lightning_sampling.order.blocks import IndexMap, Runs, spread_fold, spread_ranges
from lightning_sampling.order.integers import Ints
from lightning_sampling.sources.selection import Selection


@dataclass(frozen=True)
class BlockSelection(Selection):
    """A selection whose first index map is a `Runs`, none of which spans two blocks."""

    rows: BlockRows
    map: BlockMap | None = None
    """The source's `map`, which runs as rows are read."""

    @classmethod
    def of(cls, rows: BlockRows) -> "BlockSelection":
        """Return the selection of all rows."""
        return cls(rows.where, rows, len(rows), (Runs.of(rows.blocks.sizes),))

    @property
    def runs(self) -> Runs:
        runs = self.to_address[0]
        assert isinstance(runs, Runs)
        return runs

    @property
    def identity(self) -> str:
        runs, mapped = self.runs, self.map and self.map.identity
        return fingerprint(self.rows.identity, runs.begins, runs.sizes, self.to_address[1:], mapped)

    def run_addresses(self) -> Ints:
        """Return the address of the first row of each run."""
        return self.locate(self.runs.edges[:-1])

    def read(self, addresses: Ints, *, is_uniform: bool = False) -> list[Any]:
        return self.map(addresses) if self.map else super().read(addresses, is_uniform=is_uniform)

    def with_column(self, where: str, column: Any) -> Selection:
        return Selection(
            self.where, self.rows.fetch_column(where, column), self.size, self.to_address
        )

    def within(self, spans: Sequence[tuple[int, int]] | None) -> "BlockSelection":
        if spans is None:
            return self
        return self._keep(self.runs.cut(*map(tuple, self.count_before(np.array(spans)).tolist())))

    def split(self, size: int | None, key: int) -> tuple["BlockSelection", "BlockSelection"]:
        return self.split_range(0, self.size if size is None else min(size, self.size), key)

    def split_range(
        self, begin: int, end: int, key: int
    ) -> tuple["BlockSelection", "BlockSelection"]:
        """Shuffle the blocks, and return the rows in a range of that order and the rest."""
        runs = self.runs.shuffled(key)
        return self._keep(runs.cut((begin, end))), self._keep(
            runs.cut((0, begin), (end, self.size))
        )

    def spread(self, size: int | None, key: int) -> tuple["BlockSelection", "BlockSelection"]:
        if not size or size >= self.size:
            return self.split(size, key)
        return self._divide(*spread_ranges(self.runs, size, key))

    def spread_fold(
        self, fold: int, folds: int, key: int
    ) -> tuple["BlockSelection", "BlockSelection"]:
        """Return the rows of one fold, which come from all over the source, and the rest."""
        return self._divide(*spread_fold(self.runs, fold, folds, key))

    def _divide(self, begins: Ints, ends: Ints) -> tuple["BlockSelection", "BlockSelection"]:
        inside, rest = self.runs.divide(begins, ends)
        return self._keep(inside), self._keep(rest)

    def narrow(self, chosen: IndexMap, size: int) -> "BlockSelection":
        return self._with_runs(super().narrow(chosen, size))

    def grouped(self, key: str, numbers: Callable[[], Ints], count: int) -> list[Selection]:
        return list(map(self._with_runs, super().grouped(key, numbers, count)))

    def _keep(self, runs: Runs) -> "BlockSelection":
        return replace(self, size=runs.total, to_address=(runs.ascending(), *self.to_address[1:]))

    def _with_runs(self, rows: Selection) -> "BlockSelection":
        """Return any selection of these rows, with one run for each block that it touches."""
        in_blocks = np.diff(rows.count_before(self.rows.blocks.begins), append=len(rows))
        return replace(self, size=len(rows), to_address=(Runs.of(in_blocks), *rows.to_address))
