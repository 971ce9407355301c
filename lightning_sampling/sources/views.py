"""How a sized source makes samples from its rows.

`RowView` makes one sample of each row. Packing (`lm.packed`) and reading on demand
(`on_demand.view`) are its subclasses, so nothing else needs to know of them.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import astuple
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_sampling.cache.rows import ArrowView
from lightning_sampling.order.blocks import BlockOrder
from lightning_sampling.order.integers import Ints, make_key
from lightning_sampling.order.subset import Subset
from lightning_sampling.sources.bad_rows import BadRows
from lightning_sampling.sources.digests import digest_media_at
from lightning_sampling.sources.lengths import LengthMeasurer, Lengths
from lightning_sampling.sources.selection import Selection
from lightning_sampling.sources.source import Entries, Flags, ReadContext, Request, RowIds


class RowView:
    """A selection of rows, seen as one sample for each row. `Source` describes the attributes."""

    is_seeded = False
    needs_arguments = False
    stats: Counter[str] | None = None
    order: BlockOrder | None = None
    known_columns: list[str] | None = None

    def __init__(self, selection: Selection, *, is_uniform: bool = False) -> None:
        """With `is_uniform` each column has one type, so that all batches have the same dtype."""
        self.selection, self._is_uniform = selection, is_uniform
        self.size = len(selection)

    @property
    def arrow(self) -> ArrowView | None:
        return self.selection.rows.arrow

    @property
    def subsets(self) -> tuple[tuple[int, int, int, bool], ...] | None:
        steps = self.selection.to_address
        subsets = [step for step in steps if isinstance(step, Subset)]
        if self.selection.to_origin or len(subsets) < len(steps):
            return None
        return tuple(map(astuple, subsets))

    @property
    def user_objects(self) -> dict[str, Any]:
        return {"dataset": self.selection}

    def locate(self, numbers: Ints) -> Ints:
        """Return the addresses of the samples with these numbers."""
        return self.selection.locate(numbers)

    def add_arguments(self, request: Request, context: ReadContext) -> Request:
        return request

    def row_ids(self, request: Request) -> RowIds:
        """Return the rows that each requested sample holds."""
        rows = self.selection.origin_rows(request.addresses).tolist()
        return RowIds.unsharded(rows, [1] * len(rows))

    def load(self, request: Request, padded: Sequence[Entries], for_collate: bool) -> list[Any]:
        """Return the requested samples. `padded` is empty unless a packed sample has padding."""
        return self.selection.read(request.addresses, is_uniform=self._is_uniform)

    def has_label(self, sample: Any) -> bool:
        """Return whether a sample that has padding still has a token to train on."""
        raise NotImplementedError("only a packed sample has padding")

    def find_unlabelled(self, addresses: Ints) -> Flags:
        """Return which of some drawn samples have no token to train on."""
        raise NotImplementedError("setup leaves such samples out, unless they are read on demand")

    def read_documents(self, indices: Ints) -> list[Any]:
        """Return the `DocumentView` or the `BadRow` at each of some indices of the selection."""
        raise NotImplementedError("only a language model's rows are documents")

    def digest_rows(self, addresses: Ints, are_decoded: bool) -> list[list[int]]:
        """Return the digests by which each of some drawn rows is compared with held-out ones."""
        return digest_media_at(self.selection.where, self.selection.rows, addresses, are_decoded)

    def first_rows(self) -> Ints:
        """Return the number of the row with which each sample begins."""
        return self.selection.origin_rows(self.selection.addresses())

    def weigh_stats(self, weights: NDArray[np.float32]) -> Counter[str] | None:
        """Return the stats with each sample counted by its weight, or None if all are alike."""
        return None

    def measure(self, measurer: LengthMeasurer | None, bad_rows: BadRows) -> Lengths:
        """Return the length of each sample: by the measurer, or without one in tokens."""
        assert measurer is not None
        return measurer.lengths(self.selection, bad_rows)

    def neighbourhoods(self, addresses: Ints) -> Iterator[tuple[Flags, range]]:
        """Yield some of these samples, with the sample numbers that are cheap to read beside them.

        Their replacements are sought there first.
        """
        return iter(())

    def estimate_stats(self) -> Counter[str] | None:
        return None

    def signature(self, loaded_rows: int | None) -> dict[str, Any]:
        selection = self.selection
        probes = selection.numbers_at(np.arange(64) * (len(selection) - 1) // 63)
        digest = f"{make_key(*probes.tolist()):x}"
        return {"rows": loaded_rows, "training rows": len(selection), "selection": digest}
