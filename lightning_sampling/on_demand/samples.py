"""Language-model samples that are read on demand. Each row is one sample, so none needs a plan."""

from collections import Counter
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from lightning_sampling.cache.failures import BadRow, attempt_each
from lightning_sampling.config.lm import LanguageModelConfig
from lightning_sampling.config.reading import PACKING, RESIZING_OVERFLOW, Reading
from lightning_sampling.errors import SamplingError
from lightning_sampling.lm.batch import LanguageModelBatch, has_label
from lightning_sampling.lm.documents import (
    DocumentKind,
    DocumentView,
    ListedDocuments,
    count_trained_tokens,
    kind_of,
    view_sample,
)
from lightning_sampling.lm.encoder import Encoder
from lightning_sampling.lm.long_rows import too_long_error, unstated_overflow_error
from lightning_sampling.lm.overflow import (
    cut_into_pieces,
    has_lost_its_difference,
    truncate_document,
)
from lightning_sampling.lm.packed import stats_of_equal_rows
from lightning_sampling.lm.row_warnings import RowWarningLog
from lightning_sampling.lm.sample import (
    IGNORE_INDEX,
    LanguageModelSample,
    count_documents,
    join_pieces,
)
from lightning_sampling.on_demand.documents import DocumentBlocks, DocumentPiece
from lightning_sampling.on_demand.parquet import ParquetRows
from lightning_sampling.on_demand.selection import BlockSelection
from lightning_sampling.on_demand.tokens import TokenBlocks
from lightning_sampling.on_demand.view import BlockView
from lightning_sampling.order.integers import Ints
from lightning_sampling.sources.digests import digest_tokens
from lightning_sampling.sources.selection import row_error
from lightning_sampling.sources.source import Flags, Request, RowIds

_ESTIMATED_BLOCKS, _ESTIMATED_ROWS = 16, 256
"""The mean sample is estimated from this many blocks, and this many rows of each."""


def language_model_view(
    selection: BlockSelection, window: int, encoder: Encoder, lm: LanguageModelConfig
) -> "LanguageModelBlockView":
    """Return the view that makes samples of these rows, or raise if `lm` needs a pass over all."""
    rows, where = selection.rows, selection.where
    is_plain = isinstance(rows, TokenBlocks) and not (selection.map or encoder.fields)
    is_plain = is_plain and encoder.takes_ids_as_they_are
    if isinstance(rows, TokenBlocks):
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
    if lm.packing != "none" and not is_full:
        raise PACKING.error(Reading.ON_DEMAND, f"lm.packing: {lm.packing}", where)
    if is_plain:
        return TokenBlockView(selection, window)
    if isinstance(rows, DocumentBlocks):
        return DocumentBlockView(selection, window, encoder, lm)
    if lm.overflow in ("split", "drop") and not is_full:
        raise RESIZING_OVERFLOW.error(Reading.ON_DEMAND, f"lm.overflow: {lm.overflow}", where)
    if not (lm.overflow or lm.truncates or is_full or isinstance(rows, TokenBlocks)):
        raise unstated_overflow_error(where, can_drop=False)
    return EncodedBlockView(selection, window, encoder, lm)


class LanguageModelBlockView(BlockView):
    """Blocks of rows that each make one language-model sample."""

    is_weighed_by_tokens = False
    """Whether the weights need the mean sample's length, which costs a few blocks at setup."""
    may_lack_labels = False
    """Whether a mask or a truncation may leave a sample nothing to train on."""

    def estimate_stats(self) -> Counter[str] | None:
        return self._stats_of_some if self.is_weighed_by_tokens and not self.stats else None

    def read_documents(self, indices: Ints) -> list[Any]:
        return self._documents_at(self.locate(indices))

    def digest_rows(self, addresses: Ints, are_decoded: bool) -> list[list[int]]:
        return list(map(digest_tokens, self._documents_at(addresses)))

    def _documents_at(self, addresses: Ints) -> list[Any]:
        """Return each row as one document, or as a `BadRow`."""
        return [DocumentView(row["input_ids"]) for row in self.selection.rows.read(addresses)]

    def _sample_addresses(self, blocks: int) -> Ints:
        """Return the addresses of a few rows from each of so many evenly spaced blocks."""
        edges = self.selection.runs.edges
        spans = np.column_stack([edges[:-1], edges[1:]])
        spans = spans[np.unique(np.arange(blocks) * len(spans) // blocks)]
        numbers = [np.arange(a, b, -(-(b - a) // _ESTIMATED_ROWS)) for a, b in spans.tolist()]
        addresses = self.locate(np.concatenate(numbers))
        self.selection.rows.check_files(addresses)
        return addresses

    @cached_property
    def _stats_of_some(self) -> Counter[str]:
        """The stats of a few rows from evenly spaced blocks."""
        addresses, stats = self._sample_addresses(_ESTIMATED_BLOCKS), Counter[str]()

        def load(some: slice) -> list[Any]:
            return self.load_addresses(addresses[some], for_collate=False)

        for sample in attempt_each(load, len(addresses)):
            if isinstance(sample, BadRow):
                continue
            if sample.chosen_spans:
                trained = count_trained_tokens(sample)
            else:
                trained = int(
                    (LanguageModelBatch.from_samples([sample]).labels != IGNORE_INDEX).sum()
                )
            stats.update(documents=1, rows=1, kept_tokens=len(sample), trained_tokens=trained)
        return stats


class TokenBlockView(LanguageModelBlockView):
    """Rows of token files, which are samples as they stand."""

    def __init__(self, selection: BlockSelection, window: int) -> None:
        super().__init__(selection, window)
        assert isinstance(selection.rows, TokenBlocks)
        self._tokens, self.may_lack_labels = selection.rows, selection.rows.has_masks
        if not self._tokens.has_documents:
            self.stats = stats_of_equal_rows(self.size, self._tokens.length)

    def load_addresses(self, addresses: Ints, for_collate: bool) -> list[Any]:
        samples = self._tokens.pieces(addresses)
        return samples if for_collate else list(map(join_pieces, samples))

    def find_unlabelled(self, addresses: Ints) -> Flags:
        return np.array([not has_label(join_pieces(own)) for own in self._tokens.pieces(addresses)])

    def row_ids(self, request: Request) -> RowIds:
        """Return each row once for every document in it, as any packed sample's origin does."""
        if not self._tokens.has_documents:
            return super().row_ids(request)
        counts = list(map(count_documents, self._tokens.pieces(request.addresses)))
        return RowIds.unsharded(request.addresses.repeat(counts).tolist(), counts)


class DocumentBlockView(LanguageModelBlockView):
    """Rows of token files, whose documents pass through `map` and `fields` as they are drawn."""

    def __init__(
        self, selection: BlockSelection, window: int, encoder: Encoder, lm: LanguageModelConfig
    ) -> None:
        super().__init__(selection, window)
        assert isinstance(selection.rows, DocumentBlocks)
        self._tokens, self._encoder = selection.rows, encoder
        self._may_cut_masked = lm.cuts_masked_rows or lm.keeps_release_rules

    @property
    def user_objects(self) -> dict[str, Any]:
        return super().user_objects | {"lm.tokenizer": self._encoder.tokenizer}

    def load_addresses(self, addresses: Ints, for_collate: bool) -> list[Any]:
        return list(map(self._encode, addresses.tolist(), self._tokens.documents(addresses)))

    def row_ids(self, request: Request) -> RowIds:
        counts = self._tokens.count_documents(request.addresses)
        return RowIds.unsharded(request.addresses.repeat(counts).tolist(), counts)

    def _encode(self, number: int, pieces: list[DocumentPiece]) -> LanguageModelSample:
        """Map and encode whole documents, and return the sample that holds their pieces."""
        where, documents = self.selection.where, [piece.document for piece in pieces]
        lengths, names = [len(row["input_ids"]) for row in documents], [number] * len(pieces)
        if mapping := self.selection.map:
            documents = mapping.map_rows(documents, names, [piece.place for piece in pieces])
        encoded = self._encoder(documents, names)[0]
        for document, length in zip(encoded, lengths, strict=True):
            if document.lengths != (length,):
                raise SamplingError(
                    f"{where}, row {number}: map or fields made {len(document):,} tokens of a "
                    f"document of {length:,}. On demand the files are cut into samples as they "
                    "lie, so keep each document's length, or remove on_demand."
                )
            if count_trained_tokens(document) < length - 1 and not self._may_cut_masked:
                raise cut_masks_error(where)
        crops = [each.crop(*piece.span) for each, piece in zip(encoded, pieces, strict=True)]
        if not has_label(sample := LanguageModelSample.join(crops)):
            raise _untrained_error(where, number)
        return sample


class EncodedBlockView(LanguageModelBlockView):
    """Rows that are each tokenized into one sample as they are drawn."""

    def __init__(
        self,
        selection: BlockSelection,
        window: int,
        encoder: Encoder,
        lm: LanguageModelConfig,
    ) -> None:
        super().__init__(selection, window)
        self._encoder, self._lm = encoder, replace(lm, tokenizer=None)
        self.may_lack_labels = lm.truncates and not lm.prompts_only
        self._warn_of = RowWarningLog(selection.where)
        self._compared: dict[int, Any] = {}
        """The samples that were last checked for being barred, and are likely to be loaded."""

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_compared": {}}

    @property
    def user_objects(self) -> dict[str, Any]:
        return super().user_objects | {"lm.tokenizer": self._encoder.tokenizer}

    def load_addresses(self, addresses: Ints, for_collate: bool) -> list[Any]:
        numbers, compared, self._compared = addresses.tolist(), self._compared, {}
        samples: list[Any] = list(map(compared.get, numbers))
        if not all(isinstance(sample, LanguageModelSample) for sample in samples):
            samples = self._encode(addresses)
        return list(map(self._fit, samples, numbers))

    def find_unlabelled(self, addresses: Ints) -> Flags:
        documents = self._documents_at(addresses)
        return np.array(
            [type(each) is not BadRow and self._shorten(each.sample) is None for each in documents]
        )

    def estimate_stats(self) -> Counter[str] | None:
        if not self._lm.truncates:
            return super().estimate_stats()
        return Counter({**self._stats_of_truncation, **(super().estimate_stats() or {})})

    @cached_property
    def _stats_of_truncation(self) -> Counter[str]:
        """What truncation does to the rows of the first block, or of those that weights need."""
        addresses = self._sample_addresses(_ESTIMATED_BLOCKS if self.is_weighed_by_tokens else 1)
        encoded = attempt_each(lambda some: self._encode(addresses[some]), len(addresses))
        documents = ListedDocuments([each for each in encoded if type(each) is not BadRow], {})
        lm = replace(self._lm, packing="none", overflow=self._lm.overflow or "truncate")
        pieces, stats = cut_into_pieces(
            documents, lm, lambda: too_long_error([(documents, str)], lm)
        )
        stats.update(rows=pieces.shape[1], kept_tokens=int(pieces[2].sum()))
        return stats

    def _documents_at(self, addresses: Ints) -> list[Any]:
        samples: list[Any] = list(map(self._compared.get, addresses.tolist()))
        if any(sample is None for sample in samples):
            samples = attempt_each(lambda some: self._encode(addresses[some]), len(addresses))
        # A transform may edit a sample, so one that is drawn twice is not handed out twice.
        is_distinct = len(np.unique(addresses)) == len(addresses)
        self._compared = dict(zip(addresses.tolist(), samples, strict=True)) if is_distinct else {}
        return [each if isinstance(each, BadRow) else view_sample(each) for each in samples]

    def _encode(self, addresses: Ints) -> list[Any]:
        rows = self.selection.read(addresses, is_uniform=bool(self._encoder.kept))
        samples, notes = self._encoder(rows, addresses.tolist())
        self._warn_of(notes)
        return samples

    def _fit(self, sample: LanguageModelSample, number: int) -> LanguageModelSample:
        """Return a sample of at most `lm.max_length` tokens, or raise if it trains on nothing."""
        lm, where = self._lm, self.selection.where
        if len(sample) > lm.max_length and not lm.truncates:
            raise SamplingError(
                f"{where}, row {number}: has {len(sample):,} tokens, more than "
                f"lm.max_length {lm.max_length:,}. Raise that, or set lm.overflow to truncate."
            )
        if (shortened := self._shorten(sample)) is None:
            raise _untrained_error(where, number)
        return shortened

    def _shorten(self, sample: LanguageModelSample) -> LanguageModelSample | None:
        """Truncate a sample if it is too long. Return None if there is nothing to learn from it."""
        if len(sample) > self._lm.max_length:
            sample = truncate_document(view_sample(sample), self._lm)
            if has_lost_its_difference(sample, self._lm):
                return None
        if self._lm.prompts_only:
            return sample if len(sample) else None
        return None if len(sample) < 2 or kind_of(sample) == DocumentKind.UNTRAINED else sample


def cut_masks_error(where: str) -> SamplingError:
    return SamplingError(
        f"{where}.on_demand: cuts the files into samples as they lie, which may part a masked "
        f"prompt from its answer. Set {where}.lm.packing: concat to accept that, or remove "
        "on_demand."
    )


def _untrained_error(where: str, number: int) -> SamplingError:
    problem = SamplingError(
        "has no token to train on within lm.max_length, and on_demand cannot leave such rows out "
        "in advance. Set max_bad_rows to let others replace them."
    )
    return row_error(where, number, "encoding it", problem)
