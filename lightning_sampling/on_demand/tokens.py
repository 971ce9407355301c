"""Read token files on demand, as rows of one length. A block is a run of those rows.

With `load.documents`, a block also says where documents begin. The rows are then what `concat`
makes of the documents in their own order, so they need no packing plan.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lightning_sampling.cache.fingerprint import fingerprint
from lightning_sampling.config.load import TokenOptions
from lightning_sampling.files.data_file import DataFile
from lightning_sampling.files.formats.token_layouts import HEADER_BYTES, StoredArray, TokenLayout
from lightning_sampling.files.formats.tokens import check_ids, choose_probed_files, token_row
from lightning_sampling.files.threads import map_in_threads
from lightning_sampling.lm.documents import masked_sample
from lightning_sampling.lm.sample import Pieces
from lightning_sampling.on_demand.headers import RangedHeaderReader, block_file_key
from lightning_sampling.on_demand.rows import BlockRows
from lightning_sampling.on_demand.token_index import document_starts, read_array
from lightning_sampling.order.integers import Ints, ints, make_key

_TARGET_BLOCKS, _MIN_BLOCK_TOKENS, _MAX_BLOCK_TOKENS = 256, 1 << 12, 1 << 22
"""A small corpus has smaller blocks, so that it still shuffles. The order depends on these."""
_PROBED_TOKENS, _PROBED_BLOCKS = 512, 8


class TokenBlocks(BlockRows):
    """The rows of `length` tokens in some token files. No row or block crosses a file's end."""

    kind = "blocks"

    def __init__(self, files: list[DataFile], layouts: list[TokenLayout], length: int) -> None:
        options = files[0].options(TokenOptions)
        self._layouts, self.length = layouts, length
        self.has_documents, self._eos_id = options.documents, options.eos_id
        self._files_with_separator = set[int]()
        self.has_masks = any(layout.mask for layout in layouts)
        totals = [layout.tokens.size for layout in layouts]
        self.remainder = sum(total % length for total in totals)
        block_tokens = min(max(sum(totals) // _TARGET_BLOCKS, _MIN_BLOCK_TOKENS), _MAX_BLOCK_TOKENS)
        self._block_rows = max(block_tokens // length, 1)

        identities, marks, block_rows, block_bytes = [], [], [], []
        # With documents or a mask, a block holds up to two more bits for each token.
        flag_bytes = 2 / 8 if self.has_documents or self.has_masks else 0
        for file, layout in zip(files, layouts, strict=True):
            dtype, total = layout.tokens.dtype, layout.tokens.size
            versions = [block_file_key(each) for each in (file, layout.index, layout.mask) if each]
            settings = [dtype.str, length, self._block_rows, self.has_documents, self._eos_id]
            identities.append(fingerprint(versions, settings))
            header = RangedHeaderReader().read(file, 0, HEADER_BYTES).hex()
            marks.append(f"{make_key(header, total):x}")
            rows = total // length
            block_rows.append(np.diff(np.arange(0, rows, self._block_rows), append=rows))
            block_bytes.append(block_rows[-1] * length * (dtype.itemsize + flag_bytes))
        counts = list(map(len, block_rows))
        sizes, weights = ints(np.concatenate(block_rows)), ints(np.concatenate(block_bytes))
        super().__init__(files, identities, marks, counts, sizes, weights)

    @property
    def columns(self) -> list[str]:
        return ["input_ids", "loss_mask"] if self.has_masks else ["input_ids"]

    def check_ids(self, vocabulary: int | None) -> None:
        """Raise if some ids from the middle of the files are no tokens, as under a wrong dtype."""

        def probe(number: int) -> None:
            file, tokens = self._files[number], self._layouts[number].tokens
            middle = tokens.size // 2
            some = tokens.part(middle, min(middle + _PROBED_TOKENS, tokens.size))
            ids = np.frombuffer(RangedHeaderReader().read(file, some.offset, some.end), some.dtype)
            check_ids(file, ids, vocabulary)

        map_in_threads(probe, choose_probed_files(self._layouts))

    def read(self, indices: Ints) -> list[Any]:
        return [token_row(ids, mask, self.has_masks) for ids, _, mask in self._rows(indices)]

    def pieces(self, indices: Ints) -> list[Pieces]:
        """Return each row as the pieces of a sample, divided where a document begins."""
        samples: list[Pieces] = []
        for ids, is_start, is_trained in self._rows(indices):
            starts = [] if is_start is None else (is_start[1:].nonzero()[0] + 1).tolist()
            documents = list(pairwise([0, *starts, self.length]))
            if is_trained is None:
                samples.append([ids[begin:end] for begin, end in documents])
            else:
                lengths = [end - begin for begin, end in documents]
                samples.append([masked_sample(ids, is_trained, lengths)])
        return samples

    def _rows(self, indices: Ints) -> Iterator[list[Any]]:
        """Yield each row's ids, document starts and loss mask, with None for what a block lacks."""
        for table, row in self._places(indices):
            parts = (c.chunk(0).slice(row * self.length, self.length) for c in table.itercolumns())
            columns = [part.to_numpy(zero_copy_only=False) for part in parts]
            yield [*columns, None, None][:3]

    def _fetch(self, file: DataFile, number: int, block: int) -> pa.Table:
        """Return a block as a table with one row for each token."""
        begin, end = self._span_of(number, block)
        columns = self._read_tokens(file, number, begin, end)
        if self.has_documents and self._eos_id is not None and not columns["begins"].any():
            self._check_has_separator(file, number)
        return pa.table(columns)

    def _check_has_separator(self, file: DataFile, number: int) -> None:
        """Raise if `load.eos_id` is in none of some blocks from all over a file."""
        tokens, size = self._layouts[number].tokens, self._block_rows * self.length
        if number in self._files_with_separator:
            return
        with file.open_ranges() as stream:
            for begin in np.linspace(max(tokens.size - size, 0), 0, _PROBED_BLOCKS, dtype=int):
                ids = read_array(stream, tokens.part(begin, min(begin + size, tokens.size)))
                if (ids == self._eos_id).any():
                    self._files_with_separator.add(number)
                    return
        raise file.error(f"has no token {self._eos_id}. Check load.eos_id and load.dtype.")

    def _span_of(self, number: int, block: int) -> tuple[int, int]:
        """Return the offsets in its file at which a block begins and ends."""
        size, total = self._block_rows * self.length, self._layouts[number].tokens.size
        return block * size, min((block + 1) * size, total // self.length * self.length)

    def _read_tokens(
        self, file: DataFile, number: int, begin: int, end: int
    ) -> dict[str, NDArray[Any]]:
        """Download a range of ids, and with documents which ids begin one and which are trained."""
        layout = self._layouts[number]
        with file.open_ranges() as stream:
            ids = read_array(stream, layout.tokens.part(begin, end))
        columns = {"ids": ids.astype(ids.dtype.newbyteorder("="), copy=False)}
        # The index and the mask are retried as often as the file, which may be not at all.
        index, mask = (f and replace(f, load=file.load) for f in (layout.index, layout.mask))
        if self.has_documents:
            columns["begins"] = self._find_starts(replace(layout, index=index), ids, begin)
        if mask:
            columns.setdefault("begins", np.zeros(len(ids), bool))
            flags = StoredArray(np.dtype("u1"), layout.tokens.size).part(begin, end)
            with mask.open_ranges() as stream:
                columns["trained"] = read_array(stream, flags) != 0
        return columns

    def _find_starts(self, layout: TokenLayout, ids: NDArray[Any], begin: int) -> NDArray[np.bool_]:
        """Return which of some ids start a document. `begin` is their offset in the file."""
        is_start = np.zeros(len(ids), bool)
        if self._eos_id is None:
            is_start[document_starts(layout, begin, begin + len(ids)) - begin] = True
        else:
            shift = 0 if layout.separator_comes_first else 1
            is_start[shift:] = ids[: len(ids) - shift] == self._eos_id
        return is_start
