"""Token files, cut into rows of one length. A block is a run of those.

With `load.documents` a block also says where documents begin. The rows are then what `concat`
makes of the documents in their own order, and need no plan.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from lightning_sampling.config.load import TokenOptions
from lightning_sampling.errors import warn
from lightning_sampling.files.data_file import DataFile
from lightning_sampling.files.formats.token_layouts import HEADER_BYTES, Array, TokenLayout
from lightning_sampling.files.formats.tokens import check_ids, probed_files
from lightning_sampling.files.waiting import at_once
from lightning_sampling.lm.pieces import Pieces
from lightning_sampling.lm.sample import LanguageModelSample
from lightning_sampling.lm.token_ids import runs_of
from lightning_sampling.on_demand.headers import RangedBytes, stamp
from lightning_sampling.on_demand.index import document_starts, read_array
from lightning_sampling.on_demand.rows import BlockRows
from lightning_sampling.plan.integers import Ints, ints, make_key
from lightning_sampling.storage.fingerprint import fingerprint

_FEWEST_BLOCKS, _LEAST_TOKENS, _MOST_TOKENS = 256, 1 << 12, 1 << 22
"""A small corpus has smaller blocks, so that it still shuffles. The order depends on these."""
_PROBED_TOKENS = 512


class TokenBlocks(BlockRows):
    kind = "blocks"

    def __init__(self, files: list[DataFile], layouts: list[TokenLayout], length: int) -> None:
        options, totals = files[0].options(TokenOptions), [each.tokens.size for each in layouts]
        self._layouts, self.length = layouts, length
        self.has_documents, self._eos_id = options.documents, options.eos_id
        self.remainder = sum(total % length for total in totals)
        tokens = min(max(sum(totals) // _FEWEST_BLOCKS, _LEAST_TOKENS), _MOST_TOKENS)
        self._block_rows = most = max(tokens // length, 1)
        rows = [total // length for total in totals]
        sizes = [np.diff(np.arange(0, count, most), append=count) for count in rows]
        flags = 2 / 8 * self.has_documents
        weights = [
            own * length * (layout.tokens.dtype.itemsize + flags)
            for own, layout in zip(sizes, layouts, strict=True)
        ]
        identities = [
            fingerprint(
                [stamp(each) for each in (file, layout.index, layout.mask) if each],
                [layout.tokens.dtype.str, length, most, self.has_documents, self._eos_id],
            )
            for file, layout in zip(files, layouts, strict=True)
        ]
        starts = (RangedBytes().read(file, 0, HEADER_BYTES).hex() for file in files)
        marks = [f"{make_key(*pair):x}" for pair in zip(starts, totals, strict=True)]
        counts, joined = list(map(len, sizes)), (ints(np.concatenate(a)) for a in (sizes, weights))
        super().__init__(files, identities, marks, counts, *joined)

    @property
    def columns(self) -> list[str]:
        return ["input_ids"]

    def check_ids(self, vocabulary: int | None) -> None:
        def probe(number: int) -> None:
            file, tokens = self._files[number], self._layouts[number].tokens
            middle = tokens.size // 2
            some = tokens.part(middle, min(middle + _PROBED_TOKENS, tokens.size))
            ids = np.frombuffer(RangedBytes().read(file, some.offset, some.end), some.dtype)
            check_ids(file, ids, vocabulary)

        at_once(probe, probed_files(len(self._files)))

    def read(self, indices: Ints) -> list[Any]:
        return [{"input_ids": ids.astype(np.int64)} for ids, _, _ in self._rows(indices)]

    def pieces(self, indices: Ints) -> list[Pieces]:
        samples = list[Pieces]()
        for ids, begins, trained in self._rows(indices):
            inner = [] if begins is None else (begins[1:].nonzero()[0] + 1).tolist()
            documents = list(pairwise([0, *inner, self.length]))
            if trained is None:
                samples.append([ids[begin:end] for begin, end in documents])
            else:
                lengths, spans = [end - begin for begin, end in documents], runs_of(trained)
                samples.append([LanguageModelSample(ids.astype(np.int64), lengths, spans)])
        return samples

    def _rows(self, indices: Ints) -> Iterator[list[Any]]:
        """The ids of each, where its documents begin and what is trained, if those are known."""
        for table, row in self._places(indices):
            parts = (c.chunk(0).slice(row * self.length, self.length) for c in table.itercolumns())
            columns = [part.to_numpy(zero_copy_only=False) for part in parts]
            yield [*columns, None, None][:3]

    def _fetch(self, file: DataFile, number: int, block: int) -> pa.Table:
        layout, size = self._layouts[number], self._block_rows * self.length
        begin = block * size
        end = min(begin + size, layout.tokens.size // self.length * self.length)

        def as_patient(other: DataFile | None) -> DataFile | None:
            return other and replace(other, load=file.load)

        with file.open_ranges() as stream:
            ids = read_array(stream, layout.tokens.part(begin, end))
        columns = {"ids": ids.astype(ids.dtype.newbyteorder("="), copy=False)}
        if self.has_documents:
            columns["begins"] = begins = np.zeros(len(ids), bool)
            if self._eos_id is None:
                indexed = replace(layout, index=as_patient(layout.index))
                begins[document_starts(indexed, begin, end) - begin] = True
            else:
                shift = not layout.separator_comes_first
                begins[shift:] = ids[: len(ids) - shift] == self._eos_id
                if not begins.any() and (len(ids) == size or not block):
                    warn(
                        f"{self.where}: a block of {len(ids):,} tokens has no token {self._eos_id}."
                        " Unless a document is that long, check load.eos_id and load.dtype."
                    )
            if mask := as_patient(layout.mask):
                with mask.open_ranges() as stream:
                    flags = Array(np.dtype("u1"), layout.tokens.size).part(begin, end)
                    columns["trained"] = read_array(stream, flags) != 0
                if not (columns["trained"] & ~begins).reshape(-1, self.length)[:, 1:].any(1).all():
                    warn(
                        f"{self.where}: its loss masks leave some samples no token to train on, "
                        "and on_demand cannot leave those out. A batch of them alone has a mean "
                        "loss of NaN. Use larger batches, or remove on_demand."
                    )
        return pa.table(columns)
