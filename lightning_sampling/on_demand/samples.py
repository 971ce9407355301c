"""A source in blocks under `lm`. Each row is one sample, and is encoded as it is drawn."""

from collections import Counter
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from lightning_sampling.config.lm import LanguageModelConfig
from lightning_sampling.errors import SamplingError
from lightning_sampling.lm.batch import LanguageModelBatch
from lightning_sampling.lm.documents import Kind, kind_of, trained_tokens
from lightning_sampling.lm.encoder import Encoder
from lightning_sampling.lm.in_place import InSample
from lightning_sampling.lm.notes import NoteWarnings
from lightning_sampling.lm.overflow import shorten
from lightning_sampling.lm.pieces import IGNORED, count_documents, joined
from lightning_sampling.lm.sample import LanguageModelSample
from lightning_sampling.on_demand.parquet import ParquetRows
from lightning_sampling.on_demand.source import OnDemandSource
from lightning_sampling.on_demand.tokens import TokenBlocks
from lightning_sampling.plan.integers import Ints
from lightning_sampling.sources.selection import row_error
from lightning_sampling.sources.source import Request, RowId
from lightning_sampling.storage.failures import BadRow, attempt_each

_WEIGHED_BLOCKS, _WEIGHED_ROWS = 16, 256
"""Of each of those blocks."""
_CACHED = "Or remove on_demand, and fill the cache with the prepare command."


class OnDemandSamples(OnDemandSource):
    """`is_weighed` says that the weights need the mean sample, for which some are read at setup."""

    def __init__(
        self, *source: Any, encoder: Encoder, lm: LanguageModelConfig, is_weighed: bool
    ) -> None:
        super().__init__(*source)
        rows, where = self.selection.rows, self.where
        is_plain = not (self._preprocessor.map or encoder.fields)
        self._tokens = rows if isinstance(rows, TokenBlocks) and is_plain else None
        """Token files whose rows are samples as they stand."""
        # A worker is sent the tokenizer only if it has a use for it.
        self._encoder = None if self._tokens else encoder
        self._lm, self._is_weighed = replace(lm, tokenizer=None), is_weighed
        self._note_warnings = NoteWarnings(where)
        if isinstance(rows, TokenBlocks):
            if rows.has_documents and not is_plain:
                raise SamplingError(
                    f"{where}.load.documents: True under on_demand gives packed samples, and no "
                    f"rows for map or fields. Use transform. {_CACHED}"
                )
            if not 1 < rows.length <= lm.max_length:
                raise SamplingError(
                    f"{where}.on_demand: True makes one sample of each row, and rows of "
                    f"{rows.length:,} tokens do not fit lm.max_length. Set load.row_length."
                )
            is_full = rows.length == lm.max_length
        else:
            assert isinstance(rows, ParquetRows)
            column = (encoder.fields or {"input_ids": "input_ids"}).get("input_ids")
            is_full = rows.has_length(str(column), lm.max_length)
        self.may_truncate = not (self._tokens or is_full or lm.overflow)
        if lm.packing != "none" and not is_full:
            raise SamplingError(
                f"{where}.on_demand: True never reads all rows, and lm.packing: {lm.packing} needs "
                "the length of each. Use streaming: true, which packs as it goes, or token files, "
                f"or rows of exactly lm.max_length input_ids. {_CACHED}"
            )
        if lm.overflow in ("split", "drop") and not (self._tokens or is_full):
            raise SamplingError(
                f"{where}.on_demand: True makes one sample of each row, and lm.overflow: "
                f"{lm.overflow} would change their number. Use truncate or error. {_CACHED}"
            )

    def by_option(self) -> dict[str, Any]:
        tokenizer = self._encoder and self._encoder.tokenizer
        return super().by_option() | {"lm.tokenizer": tokenizer}

    def tally(self, position: Any = None) -> Counter[str] | None:
        if not self._tokens or self._tokens.has_documents:
            return None
        rows, tokens = self.size, self.size * self._tokens.length
        return Counter(
            documents=rows,
            rows=rows,
            tokens=tokens,
            kept_tokens=tokens,
            trained_tokens=tokens - rows,
        )

    def opening_tally(self) -> Counter[str] | None:
        return self._some_samples if self._is_weighed and not self.tally() else None

    def origins(self, request: Request, receipt: Any) -> list[list[RowId]]:
        """A row of documents has an entry for each, as any packed sample has."""
        origins = super().origins(request, receipt)
        if not (self._tokens and self._tokens.has_documents):
            return origins
        samples = self._tokens.pieces(request.addresses)
        return [row * count_documents(pieces) for row, pieces in zip(origins, samples, strict=True)]

    @cached_property
    def _some_samples(self) -> Counter[str]:
        edges, tally = self.selection.runs.edges, Counter[str]()
        spans = np.column_stack([edges[:-1], edges[1:]])
        spans = spans[np.unique(np.arange(_WEIGHED_BLOCKS) * len(spans) // _WEIGHED_BLOCKS)]
        numbers = [np.arange(a, b, -(-(b - a) // _WEIGHED_ROWS)) for a, b in spans.tolist()]
        self.selection.rows.check(addresses := self.locate(np.concatenate(numbers)))
        for sample in attempt_each(lambda some: self._values(addresses[some]), len(addresses)):
            if not isinstance(sample, BadRow):
                labels = LanguageModelBatch.from_samples([sample]).labels
                trained = (
                    trained_tokens(sample) if sample.chosen_spans else (labels != IGNORED).sum()
                )
                tally.update(
                    documents=1, rows=1, kept_tokens=len(sample), trained_tokens=int(trained)
                )
        return tally

    def _read_for_batch(self, request: Request) -> list[Any]:
        if not self._tokens:
            return self._read(request)
        self._fetch_ahead(request)
        return self._tokens.pieces(request.addresses)

    def _values(self, addresses: Ints) -> list[Any]:
        if self._tokens:
            return list(map(joined, self._tokens.pieces(addresses)))
        assert self._encoder
        numbers = addresses.tolist()
        samples, notes = self._encoder(super()._values(addresses), numbers)
        self._note_warnings(notes)
        return list(map(self._fitted, samples, numbers))

    def _fitted(self, sample: LanguageModelSample, number: int) -> LanguageModelSample:
        lm = self._lm
        if len(sample) > lm.max_length:
            if not (self.may_truncate or str(lm.overflow).startswith("truncate")):
                raise SamplingError(
                    f"{self.where}, row {number}: has {len(sample):,} tokens, more than "
                    f"lm.max_length {lm.max_length:,}. Raise that, or set lm.overflow to truncate."
                )
            sample = shorten(InSample(sample), lm)
        if len(sample) < 2 or kind_of(sample) == Kind.UNTRAINED:
            problem = SamplingError(
                "has no token to train on within lm.max_length, and on_demand cannot leave such "
                "rows out in advance. Set max_bad_rows to let others stand in for them."
            )
            raise row_error(self.where, number, "encoding it", problem)
        return sample
