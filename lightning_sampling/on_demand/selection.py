"""Some of the rows of a source in blocks: whole blocks, with the last one trimmed to the count."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from lightning_sampling.on_demand.rows import BlockRows
from lightning_sampling.plan.blocks import Runs
from lightning_sampling.sources.selection import Selection


@dataclass(frozen=True)
class BlockSelection(Selection):
    rows: BlockRows
    to_address: tuple[Runs]
    """None of them reaches from one block into the next."""

    @classmethod
    def of(cls, rows: BlockRows) -> "BlockSelection":
        return cls(rows.where, rows, len(rows), (Runs.of(rows.blocks.sizes),))

    @property
    def runs(self) -> Runs:
        return self.to_address[0]

    def keeping(self, runs: Runs) -> "BlockSelection":
        return replace(self, size=runs.total, to_address=(runs.ascending(),))

    def within(self, spans: Sequence[tuple[int, int]] | None) -> "BlockSelection":
        """Of all rows."""
        return self if spans is None else self.keeping(self.runs.cut(*spans))

    def split(self, size: int | None, key: int) -> tuple["BlockSelection", "BlockSelection"]:
        return self.stretch(0, self.size if size is None else min(size, self.size), key)

    def stretch(self, begin: int, end: int, key: int) -> tuple["BlockSelection", "BlockSelection"]:
        """Of the rows after their blocks are shuffled, and the others."""
        runs = self.runs.shuffled(key)
        others = runs.cut((0, begin), (end, self.size))
        return self.keeping(runs.cut((begin, end))), self.keeping(others)
