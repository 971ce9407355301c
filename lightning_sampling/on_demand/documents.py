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
        for table, file, begin, numbers in self._locate_documents(indices):
            pieces = []
            for number in numbers:
                start, ids = table["start"][number].as_py(), table["ids"][number].values.to_numpy()
                document = {"input_ids": ids.astype(np.int64)}
                if "trained" in table.column_names:
                    document["loss_mask"] = np.array(table["trained"][number].values)
                elif has_masks:
                    document["loss_mask"] = np.ones(len(ids), bool)
                span = max(begin - start, 0), min(begin + self.length - start, len(ids))
                pieces.append(DocumentPiece(document, span, (file, start)))
            yield pieces

    def count_documents(self, indices: Ints) -> list[int]:
        """Return how many documents reach into each row."""
        return [len(numbers) for *_, numbers in self._locate_documents(indices)]

    def read(self, indices: Ints) -> list[Any]:
        cuts = (
            [piece.document["input_ids"][slice(*piece.span)] for piece in pieces]
            for pieces in self.documents(indices)
        )
        return [{"input_ids": np.concatenate(parts)} for parts in cuts]

    def _locate_documents(self, indices: Ints) -> Iterator[tuple[pa.Table, int, int, range]]:
        """Yield each row's block, its file, its offset there, and its documents in the block."""
        blocks = self.blocks.run_of(indices).tolist()
        for block, (table, row) in zip(blocks, self._places(indices), strict=True):
            file, block_in_file = self._place(block)
            begin = (block_in_file * self._block_rows + row) * self.length
            starts = table["start"].to_numpy()
            first, end = starts.searchsorted([begin + 1, begin + self.length]).tolist()
            yield table, file, begin, range(first - 1, end)

    def _key(self, block: int) -> str:
        return f"{super()._key(block)}-documents"

    def _fetch(self, file: DataFile, number: int, block: int) -> pa.Table:
        begin, end = self._span_of(number, block)
        begin, end = self._find_edge(file, number, begin, -1), self._find_edge(file, number, end, 1)
        columns = self._read_tokens(file, number, begin, end)
        starts = np.union1d([0], np.flatnonzero(columns.pop("begins")))
        offsets = pa.array(np.append(starts, end - begin))
        lists = {
            name: pa.LargeListArray.from_arrays(offsets, flat) for name, flat in columns.items()
        }
        return pa.table({"start": begin + starts, **lists})

    def _find_edge(self, file: DataFile, number: int, offset: int, direction: int) -> int:
        """Return the nearest edge of a document from an offset on: backwards (-1) or ahead (1)."""
        size, margin = self._layouts[number].tokens.size, _FIRST_MARGIN
        while True:
            low, high = sorted((offset, min(max(offset + direction * margin, 0), size)))
            # Whether a token begins a document may show only in the token before it.
            begin, end = max(low - 1, 0), min(high + 1, size)
            starts = begin + np.flatnonzero(self._read_tokens(file, number, begin, end)["begins"])
            edges = [edge for edge in (0, *starts.tolist(), size) if low <= edge <= high]
            if edges:
                return min(edges, key=lambda edge: abs(edge - offset))
            margin *= 2
