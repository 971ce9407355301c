"""Read tokenized documents by number, and copy only the tokens that a sample needs.

A document is a view of its tokens, with the spans that are trained on. `Documents` holds many of
them, in a list, an Arrow column or token files, and takes pieces from all three in the same way.

>>> document = DocumentView(np.arange(10, dtype=np.uint16), np.array([[1, 4], [8, 10]]))
>>> sample = document.splice((0, 2), (7, 10))
>>> sample.tokens.tolist(), sample.loss_spans
([0, 1, 7, 8, 9], ((1, 2), (3, 5)))
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lightning_sampling.cache.arrow import ArrowReader
from lightning_sampling.cache.entries import cached_value
from lightning_sampling.cache.failures import BadRow
from lightning_sampling.cache.fingerprint import fingerprint
from lightning_sampling.cache.rows import ArrowView
from lightning_sampling.errors import SamplingError
from lightning_sampling.files.formats.tokens import MaskedTokens, TokenDocuments, TokenRows
from lightning_sampling.lm.encoder import Encoder
from lightning_sampling.lm.forms import MASK_COLUMNS
from lightning_sampling.lm.kept import KeptColumns
from lightning_sampling.lm.sample import (
    LanguageModelSample,
    Pieces,
    Span,
    make_pair,
    mask_to_spans,
    train_both_answers,
)
from lightning_sampling.lm.unused import CHECKED_COLUMNS
from lightning_sampling.order.integers import Ints, ints
from lightning_sampling.sources.selection import Selection

_MAX_SCANNED_SPANS = 32
"""A document with more spans than this is searched for those in a range."""


class DocumentKind(IntEnum):
    """How much of a document is trained on. The numbers are stored in the cache."""

    PLAIN = 0
    """Every token."""
    MASKED = 1
    """Some of the tokens."""
    PAIR = 2
    """The better answer of a preference pair."""
    UNTRAINED = 3
    """No token."""


class Measures(NamedTuple):
    """What packing needs to know about all documents. Each array has one entry a document."""

    lengths: Ints
    kinds: Ints
    trained: Ints
    """The number of tokens that have a label."""
    stats: Mapping[str, int] = {}
    """The counts of bad rows and of rows with each warning, from encoding."""

    @classmethod
    def of_plain(cls, lengths: Ints) -> "Measures":
        """Return the measures of documents that are trained on in full."""
        return cls(lengths, np.full_like(lengths, DocumentKind.PLAIN), np.maximum(lengths - 1, 0))


@dataclass(slots=True, eq=False)
class DocumentView:
    """One document, whose tokens may be a view of a file."""

    tokens: NDArray[Any]
    spans: NDArray[Any] | None = None
    """The `[begin, end)` of each trained span, in both answers of a pair. None means all tokens."""
    rejected_start: int | None = None
    """In a preference pair, where the copy of the prompt with the worse answer begins."""
    sample: LanguageModelSample | None = None
    """The whole document, if it has been made into a sample already."""
    unchecked_row: tuple[Selection, int] | None = None
    """The rows and this document's number among them, if its ids must be checked when read."""
    columns: Mapping[str, list[Any]] | None = None
    token_columns: Mapping[str, NDArray[Any]] | None = None
    """The values of `lm.keep` and of `lm.keep_per_token`, if there are any."""
    _span_bounds: tuple[Ints, Ints] | None = field(default=None, init=False)

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def is_only_tokens(self) -> bool:
        """Whether every token is trained on, and no column goes with them."""
        return self.spans is None and not (self.columns or self.token_columns)

    def crop(self, begin: int, end: int) -> LanguageModelSample:
        """Return a range of tokens as a sample. A pair must be taken whole."""
        if self.sample is not None and end - begin == len(self):
            return self.sample
        if self.rejected_start is None:
            return self.splice((begin, end))
        chosen, rejected = (begin, self.rejected_start), (self.rejected_start, end)
        return make_pair(self.splice(chosen), self.splice(rejected))

    def splice(self, head: Span, tail: Span | None = None) -> LanguageModelSample:
        """Return one range of tokens, or two with the gap between them removed, as one document."""
        head_begin, head_end = head
        tail_begin, tail_end = tail or (head_end, head_end)
        ids = self._ids(head_begin, head_end).astype(np.int64)
        if tail_begin < tail_end:
            ids = np.concatenate([ids, self._ids(tail_begin, tail_end).astype(np.int64)])
        if self.is_only_tokens:
            return LanguageModelSample(ids)

        def kept_before(position: int) -> int:
            in_head = min(max(position, head_begin), head_end) - head_begin
            in_tail = min(max(position, tail_begin), tail_end) - tail_begin
            return in_head + in_tail

        spans = [(0, len(self))] if self.spans is None else self.spans_near(head_begin, tail_end)
        return LanguageModelSample(
            ids,
            loss_spans=[(kept_before(a), kept_before(b)) for a, b in spans],
            columns=self.columns if len(ids) else None,
            token_columns={
                name: np.concatenate([values[head_begin:head_end], values[tail_begin:tail_end]])
                for name, values in (self.token_columns or {}).items()
            },
        )

    def spans_near(self, begin: int, end: int) -> list[Span]:
        """Return all spans that overlap a range of tokens, and perhaps a few others."""
        spans = self.spans
        assert spans is not None
        if len(spans) > _MAX_SCANNED_SPANS:
            if self._span_bounds is None:
                # These ascend, and so can be searched, even if a user's spans overlap or are
                # unsorted.
                begins, ends = spans.T.astype(np.int64)
                earliest_begins = np.minimum.accumulate(begins[::-1])[::-1].copy()
                self._span_bounds = earliest_begins, np.maximum.accumulate(ends)
            earliest_begins, latest_ends = self._span_bounds
            first = latest_ends.searchsorted(begin, "right")
            spans = spans[first : earliest_begins.searchsorted(end)]
        return spans.tolist()  # type: ignore[no-any-return]

    def _ids(self, begin: int, end: int) -> NDArray[Any]:
        ids = self.tokens[begin:end]
        if self.unchecked_row:
            _check_ids(ids, *self.unchecked_row)
        return ids


def _check_ids(ids: NDArray[Any], rows: Selection, document: int) -> None:
    """Raise if some of a document's ids are negative."""
    if ids.min(initial=0) < 0:
        error = SamplingError(
            f"{name_document(rows, document)}: input_ids holds {ids.min()}, which is no token. "
            "Take padding out in map, and mask tokens with labels."
        )
        error.is_fault_of_row = True
        raise error


def view_sample(sample: LanguageModelSample) -> DocumentView:
    """Return a view of a sample that holds one document or one preference pair."""
    is_pair = bool(sample.chosen_spans)
    return DocumentView(
        sample.tokens.numpy(),
        ints((train_both_answers(sample) if is_pair else sample).loss_spans),
        sample.lengths[0] if is_pair else None,
        sample,
        columns=sample.columns,
        token_columns={name: values.numpy() for name, values in sample.token_columns.items()},
    )


class Documents(ABC):
    """The tokenized rows of a source, numbered from 0."""

    @abstractmethod
    def measure(self) -> Measures:
        """Return the length, the kind and the trained tokens of every document."""

    @abstractmethod
    def read(self, numbers: Ints) -> Iterable[DocumentView]:
        """Return a view of each of these documents."""

    def pieces(self, numbers: Ints, begins: Ints, ends: Ints) -> Pieces:
        """Return the tokens `begins[i]` to `ends[i]` of each document `numbers[i]`.

        A piece is a view of the tokens if all are trained on, and otherwise a sample. A document
        is opened once, however many pieces it gives.
        """
        listed = numbers.tolist()
        if len(distinct := dict.fromkeys(listed)) == len(listed):
            views = self.read(numbers)
        else:
            opened = dict(zip(distinct, self.read(ints(list(distinct))), strict=True))
            views = map(opened.__getitem__, listed)
        return [
            view.tokens[begin:end] if view.is_only_tokens else view.crop(begin, end)
            for view, begin, end in zip(views, begins.tolist(), ends.tolist(), strict=True)
        ]


class ListedDocuments(Documents):
    """Documents that are samples in memory, such as those of a stream's shuffle buffer."""

    def __init__(self, samples: list[LanguageModelSample], stats: Mapping[str, int]) -> None:
        self._samples, self._stats = samples, stats

    def measure(self) -> Measures:
        return Measures(
            lengths=ints(list(map(len, self._samples))),
            kinds=ints(list(map(kind_of, self._samples))),
            trained=ints(list(map(count_trained_tokens, self._samples))),
            stats=self._stats,
        )

    def read(self, numbers: Ints) -> Iterable[DocumentView]:
        return (view_sample(self._samples[number]) for number in numbers.tolist())


class _ColumnDocuments(Documents):
    """Documents that are the lists in a user's Arrow column of token ids.

    The ids are checked as they are read. A check at setup would have to read every token.
    """

    def __init__(self, rows: Selection, column: str) -> None:
        self._rows, self._column = rows, column

    def __reduce__(self) -> tuple[Any, ...]:
        """Leave the table out, so that no worker is sent the tokens."""
        return _ColumnDocuments, (self._rows, self._column)

    def measure(self) -> Measures:
        table_rows = self._table_rows(np.arange(len(self._rows)))
        return Measures.of_plain(list_lengths(self._view.table[self._column])[table_rows])

    def read(self, numbers: Ints) -> Iterable[DocumentView]:
        lists = self._reader.lists(0, self._table_rows(numbers))
        return [
            DocumentView(ids, None, None, None, (self._rows, number))
            for ids, number in zip(lists, numbers.tolist(), strict=True)
        ]

    def pieces(self, numbers: Ints, begins: Ints, ends: Ints) -> Pieces:
        pieces: list[Any] = super().pieces(numbers, begins, ends)
        if np.concatenate(pieces).min() < 0:
            for ids, number in zip(pieces, numbers.tolist(), strict=True):
                _check_ids(ids, self._rows, number)
        return pieces

    @cached_property
    def _view(self) -> ArrowView:
        view = self._rows.rows.arrow
        assert view is not None
        return replace(view, table=view.table.select([self._column]))

    @cached_property
    def _reader(self) -> ArrowReader:
        return ArrowReader([self._view.table])

    def _table_rows(self, numbers: Ints) -> Ints:
        """Return each document's row in the table, and raise if its file has changed."""
        addresses, indices = self._rows.locate(numbers), self._view.indices
        self._rows.rows.check_files(addresses)
        return addresses if indices is None else indices[addresses]


class FileDocuments(Documents):
    """Documents in memory-mapped token files: the files' own documents, or rows of one length."""

    def __init__(self, rows: Selection, files: TokenRows | TokenDocuments) -> None:
        self._rows, self._files = rows, files
        self.length = files.length if isinstance(files, TokenRows) else 0
        """The length that all documents have, or 0 if they may differ."""

    def measure(self) -> Measures:
        if isinstance(self._files, TokenRows) and not self._files.has_masks:
            return Measures.of_plain(np.full(len(self._rows), self.length))
        addresses = self._rows.addresses()
        lengths, unmasked, labels = (counts[addresses] for counts in self._files.measure())
        kinds = np.select(
            [unmasked == lengths, labels > 0],
            [DocumentKind.PLAIN, DocumentKind.MASKED],
            DocumentKind.UNTRAINED,
        )
        return Measures(lengths, kinds, labels)

    def read(self, numbers: Ints) -> Iterable[DocumentView]:
        addresses = self._rows.locate(numbers)
        return [
            DocumentView(ids, None if mask is None or mask.all() else ints(mask_to_spans(mask)))
            for ids, mask in self.tokens_at(addresses)
        ]

    def count_labels_of_full_rows(self, key: str) -> int | None:
        """Return the labels in rows of one length, or None if a mask leaves some row without."""
        if not self._files.has_masks:
            return len(self._rows) * (self.length - 1)

        def count() -> int | None:
            labels = self.measure().trained
            return int(labels.sum()) if labels.all() else None

        return cached_value(self._rows.where, "labels", key, count)

    def tokens_at(self, addresses: Ints) -> Iterable[MaskedTokens]:
        """Return views of the ids and the mask at each of these addresses."""
        self._files.check_files(addresses)
        return self._files.in_place(addresses)


class DocumentsWithColumns(Documents):
    """Documents that take their kept columns from their rows, so that the cache has no copy."""

    def __init__(self, documents: Documents, rows: Selection, kept: KeptColumns) -> None:
        self._documents, self._rows, self._kept = documents, rows, kept

    def measure(self) -> Measures:
        return self._documents.measure()

    def read(self, numbers: Ints) -> Iterable[DocumentView]:
        views = list(self._documents.read(numbers))
        rows = self._rows.read(self._rows.locate(numbers), is_uniform=True)
        for view, row in zip(views, rows, strict=True):
            view.columns, view.token_columns = self._kept.read(row)
        return views


def open_documents(
    rows: Selection, encoder: Encoder, tokenize: Callable[[Selection], Documents]
) -> tuple[Documents, str]:
    """Return the documents of some rows, and a key that changes when they do.

    Token files and plain columns of ids are read where they lie. Other rows go to `tokenize`.
    """
    key = fingerprint(rows.identity, encoder.identity)
    if not encoder.takes_ids_as_they_are:
        return tokenize(rows), key
    if isinstance(rows.rows, TokenRows | TokenDocuments):
        # Where there is a loss mask, `fields` could leave it out.
        is_plain = isinstance(rows.rows, TokenRows) and not rows.rows.has_masks
        if encoder.fields is None or (is_plain and encoder.fields == {"input_ids": "input_ids"}):
            return FileDocuments(rows, rows.rows), key
    column = _find_plain_ids_column(rows, encoder)
    return tokenize(rows) if column is None else _ColumnDocuments(rows, column), key


def masked_sample(
    ids: NDArray[Any], mask: NDArray[np.bool_], lengths: list[int]
) -> LanguageModelSample:
    """Return the sample of some documents' ids, which trains on those that a mask marks."""
    return LanguageModelSample(ids.astype(np.int64), lengths, mask_to_spans(mask))


def kind_of(sample: LanguageModelSample) -> DocumentKind:
    """Return the kind of a sample that holds one document or one preference pair."""
    return (
        DocumentKind.PAIR if sample.chosen_spans else kind_by_spans(sample.loss_spans, len(sample))
    )


def kind_by_spans(loss_spans: tuple[Span, ...], size: int) -> DocumentKind:
    """Return the kind of a document of `size` tokens that is not a pair."""
    if loss_spans == ((0, size),):
        return DocumentKind.PLAIN
    return DocumentKind.MASKED if count_labels(loss_spans) else DocumentKind.UNTRAINED


def count_trained_tokens(sample: LanguageModelSample) -> int:
    """Return how many tokens have a label, in a sample of one document or one pair."""
    return count_labels(sample.loss_spans)


def count_labels(loss_spans: tuple[Span, ...]) -> int:
    """Return how many tokens of one document get a label from its loss spans.

    Nothing predicts a document's first token, and spans may overlap.
    """
    count, covered_to = 0, 1
    for begin, end in sorted(loss_spans):
        count += max(end - max(begin, covered_to), 0)
        covered_to = max(covered_to, end)
    return count


def blank_bad_rows(encoded: list[Any]) -> list[LanguageModelSample]:
    """Replace each bad row with a document of no tokens, which packing leaves out."""
    return [LanguageModelSample([]) if type(sample) is BadRow else sample for sample in encoded]


def name_document(rows: Selection, document: int) -> str:
    """Return a document's source and row, as an error names them."""
    return f"{rows.where}, row {rows.origin_rows(rows.locate(ints([document])))[0]}"


def list_lengths(lists: pa.ChunkedArray) -> Ints:
    """Return the length of each list in an Arrow column."""
    return ints(pc.list_value_length(lists).to_numpy())


def _find_plain_ids_column(rows: Selection, encoder: Encoder) -> str | None:
    """Return the column of token ids, if every row has ids and nothing masks any of them."""
    view = rows.rows.arrow
    if view is None:
        return None
    fields = encoder.fields or {name: name for name in view.all_columns}
    if fields.keys() & {"labels", "loss_spans", *MASK_COLUMNS, *CHECKED_COLUMNS}:
        return None
    if not _is_integer_list_column(view.table, fields.get("input_ids")):
        return None
    if "attention_mask" in fields:
        if not _is_integer_list_column(view.table, fields["attention_mask"]):
            return None
        chunks = view.table.column(fields["attention_mask"]).chunks
        if not all(chunk.values.to_numpy().all() for chunk in chunks):
            return None
    return str(fields["input_ids"])


def _is_integer_list_column(table: pa.Table, name: object) -> bool:
    """Return whether a table has this column, and it holds lists of integers with no nulls."""
    if name not in table.column_names:
        return False
    column = table.column(name)
    is_list = pa.types.is_list(column.type) or pa.types.is_large_list(column.type)
    if not (is_list and pa.types.is_integer(column.type.value_type)):
        return False
    return not any(chunk.null_count or chunk.values.null_count for chunk in column.chunks)
