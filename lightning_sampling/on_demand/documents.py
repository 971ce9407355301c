"""Token files on demand whose documents pass through `map` or `fields`.

The rows are the same cuts of `max_length` tokens as without those options. But a function gets each
whole document, as it would from a cached source, so a block holds every document that reaches into
one of its rows.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lightning_sampling.files.data_file import DataFile
from lightning_sampling.on_demand.tokens import TokenBlocks
from lightning_sampling.order.integers import Ints

_FIRST_MARGIN = 4096
"""The search for a document's edge reads this many tokens, and twice as many each further time."""


class DocumentPiece(NamedTuple):
    """A whole document, and the span of it that one row holds."""

    document: dict[str, NDArray[Any]]
    span: tuple[int, int]
    place: tuple[int, int]
    """The number of the document's file, and the offset of its first token there."""


class DocumentBlocks(TokenBlocks):
    """The rows of some token files, in blocks that are tables of whole documents."""

    def documents(self, indices: Ints) -> Iterator[list[DocumentPiece]]:
        """Yield the documents that reach into each row."""
        has_masks = any(layout.mask for layout in self._layouts)
        blocks = self.blocks.run_of(indices).tolist()
        for block, (table, row) in zip(blocks, self._places(indices), strict=True):
            file, block_in_file = self._place(block)
            begin = (block_in_file * self._block_rows + row) * self.length
            starts, end, pieces = table["start"].to_numpy(), begin + self.length, []
            for number in range(starts.searchsorted(begin, "right") - 1, starts.searchsorted(end)):
                start, ids = int(starts[number]), table["ids"][number].values.to_numpy()
                document = {"input_ids": ids.astype(np.int64)}
                if "trained" in table.column_names:
                    document["loss_mask"] = np.array(table["trained"][number].values)
                elif has_masks:
                    document["loss_mask"] = np.ones(len(ids), bool)
                span = max(begin - start, 0), min(end - start, len(ids))
                pieces.append(DocumentPiece(document, span, (file, start)))
            yield pieces

    def _key(self, block: int) -> str:
        return f"{super()._key(block)}-documents"

    def _fetch(self, file: DataFile, number: int, block: int) -> pa.Table:
        begin, end = self._span_of(number, block)
        begin, end = (
            self._find_edges(file, number, begin)[0],
            self._find_edges(file, number, end)[1],
        )
        columns = self._read_tokens(file, number, begin, end)
        starts = np.union1d([0], np.flatnonzero(columns.pop("begins")))
        offsets = pa.array(np.append(starts, end - begin))
        lists = {
            name: pa.LargeListArray.from_arrays(offsets, flat) for name, flat in columns.items()
        }
        return pa.table({"start": begin + starts, **lists})

    def _find_edges(self, file: DataFile, number: int, offset: int) -> tuple[int, int]:
        """Return the nearest edge of a document at or before an offset, and at or after it."""
        size, margin = self._layouts[number].tokens.size, _FIRST_MARGIN
        while True:
            begin, end = max(offset - margin, 0), min(offset + margin, size)
            starts = begin + np.flatnonzero(self._read_tokens(file, number, begin, end)["begins"])
            edges = np.union1d(starts, [edge for edge in (0, size) if begin <= edge <= end])
            before, after = edges[edges <= offset], edges[edges >= offset]
            if len(before) and len(after):
                return int(before[-1]), int(after[0])
            margin *= 2
