"""Encoded rows, by number. Those that are token ids already are read in place."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from enum import IntEnum
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lightning_sampling.errors import SamplingError
from lightning_sampling.files.formats.tokens import TokenDocuments, TokenRows
from lightning_sampling.lm.encoder import Encoder
from lightning_sampling.lm.in_place import InPlace, InSample
from lightning_sampling.lm.pieces import Pieces
from lightning_sampling.lm.sample import LanguageModelSample, Span
from lightning_sampling.lm.token_ids import MASKS, runs_of
from lightning_sampling.plan.integers import Ints, ints
from lightning_sampling.sources.selection import Selection
from lightning_sampling.storage.arrow import ArrowReader
from lightning_sampling.storage.failures import BadRow
from lightning_sampling.storage.fingerprint import fingerprint
from lightning_sampling.storage.rows import ArrowView


class Kind(IntEnum):
    PLAIN = 0
    MASKED = 1
    PAIR = 2
    UNTRAINED = 3


def kind_of(sample: LanguageModelSample) -> Kind:
    return Kind.PAIR if sample.chosen_spans else kind_by_spans(sample.loss_spans, len(sample))


def kind_by_spans(loss_spans: tuple[Span, ...], size: int) -> Kind:
    if loss_spans == ((0, size),):
        return Kind.PLAIN
    return Kind.MASKED if labels_in(loss_spans) else Kind.UNTRAINED


def trained_tokens(sample: LanguageModelSample) -> int:
    return labels_in(sample.loss_spans)


def labels_in(loss_spans: tuple[Span, ...]) -> int:
    """Nothing predicts a document's first token, and spans may overlap."""
    count, reached = 0, 1
    for begin, end in sorted(loss_spans):
        count, reached = count + max(end - max(begin, reached), 0), max(reached, end)
    return count


class Measures(NamedTuple):
    """Of every document."""

    lengths: Ints
    kinds: Ints
    trained: Ints
    notes: Mapping[str, int] = {}

    @classmethod
    def of_plain(cls, lengths: Ints) -> "Measures":
        return cls(lengths, np.full_like(lengths, Kind.PLAIN), np.maximum(lengths - 1, 0))


class Documents(ABC):
    @abstractmethod
    def measure(self) -> Measures: ...

    @abstractmethod
    def read(self, numbers: Ints) -> Iterable[InPlace]: ...

    def pieces(self, numbers: Ints, begins: Ints, ends: Ints) -> Pieces:
        """A range of each of these. A document is opened once, however many it gives."""
        listed = numbers.tolist()
        distinct = list(dict.fromkeys(listed))
        opened = dict(zip(distinct, self.read(ints(distinct)), strict=True))
        ranges = zip(listed, begins.tolist(), ends.tolist(), strict=True)
        return [opened[number].piece(begin, end) for number, begin, end in ranges]


class ListedDocuments(Documents):
    def __init__(self, samples: list[LanguageModelSample], notes: Mapping[str, int]) -> None:
        self._samples, self._notes = samples, notes

    def measure(self) -> Measures:
        lengths, kinds, trained = (
            ints([measure(sample) for sample in self._samples])
            for measure in (len, kind_of, trained_tokens)
        )
        return Measures(lengths, kinds, trained, self._notes)

    def read(self, numbers: Ints) -> Iterable[InPlace]:
        return (InSample(self._samples[number]) for number in numbers.tolist())


class _UncheckedIds(InPlace):
    """They are checked as they are taken, and not at setup, which would read every token."""

    def __init__(self, tokens: NDArray[Any], rows: Selection, number: int) -> None:
        super().__init__(tokens)
        self._rows, self._number = rows, number

    def _ids(self, begin: int, end: int) -> NDArray[Any]:
        ids = self._tokens[begin:end]
        if len(ids) and ids[ids.argmin()] < 0:
            error = SamplingError(
                f"{name_of(self._rows, self._number)}: input_ids holds {ids.min()}, which is no "
                "token. Take padding out in map, and mask tokens with labels."
            )
            error.is_fault_of_row = True
            raise error
        return ids


class _ArrowIds(Documents):
    def __init__(self, rows: Selection, column: str) -> None:
        self._rows, self._name = rows, column

    def __getstate__(self) -> dict[str, Any]:
        """The reader is made again in each process, so that no worker is sent the tokens."""
        return {"_rows": self._rows, "_name": self._name}

    @cached_property
    def _view(self) -> ArrowView:
        view = self._rows.rows.arrow
        assert view is not None
        return replace(view, table=view.table.select([self._name]))

    @cached_property
    def _reader(self) -> ArrowReader:
        return ArrowReader([self._view.table])

    def measure(self) -> Measures:
        rows = self._in_table(np.arange(len(self._rows)))
        return Measures.of_plain(lengths_of(self._view.table[self._name])[rows])

    def read(self, numbers: Ints) -> Iterable[InPlace]:
        lists = zip(self._reader.lists(0, self._in_table(numbers)), numbers.tolist(), strict=True)
        return (_UncheckedIds(ids, self._rows, number) for ids, number in lists)

    def pieces(self, numbers: Ints, begins: Ints, ends: Ints) -> Pieces:
        lists = self._reader.lists(0, self._in_table(numbers))
        ranges = zip(lists, begins.tolist(), ends.tolist(), strict=True)
        pieces: list[Any] = [ids[begin:end] for ids, begin, end in ranges]
        # The slower way names the row.
        return (
            pieces if np.concatenate(pieces).min() >= 0 else super().pieces(numbers, begins, ends)
        )

    def _in_table(self, numbers: Ints) -> Ints:
        addresses, indices = self._rows.locate(numbers), self._view.indices
        self._rows.rows.check(addresses)
        return addresses if indices is None else indices[addresses]


class TokenFileIds(Documents):
    def __init__(self, rows: Selection, files: TokenRows) -> None:
        self._rows, self._files, self.length = rows, files, files.length

    def measure(self) -> Measures:
        return Measures.of_plain(np.full(len(self._rows), self.length))

    def read(self, numbers: Ints) -> Iterable[InPlace]:
        return map(InPlace, self.at(self._rows.locate(numbers)))

    def at(self, addresses: Ints) -> Iterable[NDArray[Any]]:
        self._files.check(addresses)
        return self._files.in_place(addresses)


class _TokenFileDocuments(Documents):
    def __init__(self, rows: Selection, files: TokenDocuments) -> None:
        self._rows, self._files = rows, files

    def measure(self) -> Measures:
        addresses = self._rows.addresses()
        lengths, trained, labelled = (of_all[addresses] for of_all in self._files.measure())
        masked = np.where(labelled > 0, Kind.MASKED, Kind.UNTRAINED)
        return Measures(lengths, np.where(trained == lengths, Kind.PLAIN, masked), labelled)

    def read(self, numbers: Ints) -> Iterable[InPlace]:
        self._files.check(addresses := self._rows.locate(numbers))
        for ids, mask in self._files.in_place(addresses):
            is_plain = mask is None or mask.all()
            yield InPlace(ids, None if is_plain else ints(runs_of(mask)).reshape(-1, 2))

    def pieces(self, numbers: Ints, begins: Ints, ends: Ints) -> Pieces:
        if self._files.has_masks:
            return super().pieces(numbers, begins, ends)
        self._files.check(addresses := self._rows.locate(numbers))
        return [ids for ids, _ in self._files.in_place(addresses, (begins, ends))]


def emptied(encoded: list[Any]) -> list[LanguageModelSample]:
    """A bad row is a document with no tokens, which is in no sample."""
    return [LanguageModelSample([]) if type(sample) is BadRow else sample for sample in encoded]


def name_of(rows: Selection, document: int) -> str:
    return f"{rows.where}, row {rows.origin_rows(rows.locate(ints([document])))[0]}"


def lengths_of(lists: pa.ChunkedArray) -> Ints:
    return ints(pc.list_value_length(lists).to_numpy())


def open_documents(
    rows: Selection, encoder: Encoder, tokenize: Callable[[Selection], Documents]
) -> tuple[Documents, str]:
    """The documents of some rows, and a key that changes when they do."""
    key = fingerprint(rows.identity, encoder.identity)
    if isinstance(rows.rows, TokenRows) and encoder.fields in (None, {"input_ids": "input_ids"}):
        return TokenFileIds(rows, rows.rows), key
    if isinstance(rows.rows, TokenDocuments) and encoder.fields is None:
        return _TokenFileDocuments(rows, rows.rows), key
    column = _plain_ids_column(rows, encoder)
    return tokenize(rows) if column is None else _ArrowIds(rows, column), key


def _plain_ids_column(rows: Selection, encoder: Encoder) -> str | None:
    """The column of token ids, if every row is that and nothing masks any of them."""
    view = rows.rows.arrow
    if view is None:
        return None
    names = encoder.fields or {name: name for name in view.all_columns}
    if names.keys() & {"labels", "loss_spans", *MASKS}:
        return None
    for key in {"input_ids"} | (names.keys() & {"attention_mask"}):
        if names.get(key) not in view.table.column_names:
            return None
        column = view.table.column(names[key])
        is_list = pa.types.is_list(column.type) or pa.types.is_large_list(column.type)
        if not (is_list and pa.types.is_integer(column.type.value_type)) or column.null_count:
            return None
        if any(chunk.values.null_count for chunk in column.chunks):
            return None
        if key == "attention_mask" and not all(c.values.to_numpy().all() for c in column.chunks):
            return None
    return str(names["input_ids"])
