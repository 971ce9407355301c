"""Encoded rows, by number: read in place where they are token ids already, else from the cache."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from enum import IntEnum
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lightning_sampling.errors import SamplingError
from lightning_sampling.files.formats.tokens import TokenDocuments, TokenRows
from lightning_sampling.lm.encoder import Encoder
from lightning_sampling.lm.in_place import InPlace, InSample
from lightning_sampling.lm.pairs import both_trained
from lightning_sampling.lm.sample import LanguageModelSample
from lightning_sampling.lm.token_ids import MASKS, runs_of
from lightning_sampling.plan.integers import Ints, ints
from lightning_sampling.sources.bad_rows import BadRows
from lightning_sampling.sources.randomness import borrowed
from lightning_sampling.sources.selection import Selection
from lightning_sampling.storage.arrow import ArrowReader
from lightning_sampling.storage.cache import cached, progress
from lightning_sampling.storage.failures import BadRow, save_failures, saved_failures
from lightning_sampling.storage.fingerprint import fingerprint
from lightning_sampling.storage.rows import ArrowView
from lightning_sampling.storage.stored import StoredRows, write_rows

_CHUNK_ROWS = 1024
_CHUNK_TOKENS = 1 << 20


class Kind(IntEnum):
    PLAIN = 0
    MASKED = 1
    PAIR = 2
    UNTRAINED = 3


def kind_of(sample: LanguageModelSample) -> Kind:
    if sample.chosen_spans:
        return Kind.PAIR
    if sample.loss_spans == ((0, len(sample)),):
        return Kind.PLAIN
    return Kind.MASKED if trained_tokens(sample) else Kind.UNTRAINED


def trained_tokens(sample: LanguageModelSample) -> int:
    """Those with a label. Nothing predicts a document's first token, and spans may overlap."""
    count, reached = 0, 1
    for begin, end in sorted(sample.loss_spans):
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


class Documents(Protocol):
    def measure(self) -> Measures: ...

    def read(self, numbers: Ints) -> Iterable[InPlace]: ...


class ListedDocuments:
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
    """They are checked as they are copied, and not at setup, which would read every token."""

    def __init__(self, tokens: NDArray[Any], rows: Selection, number: int) -> None:
        super().__init__(tokens)
        self._rows, self._number = rows, number

    def _copy(self, begin: int, end: int) -> Ints:
        ids = super()._copy(begin, end)
        if len(ids) and ids[ids.argmin()] < 0:
            error = SamplingError(
                f"{name_of(self._rows, self._number)}: input_ids holds {ids.min()}, which is no "
                "token. Take padding out in map, and mask tokens with labels."
            )
            error.is_fault_of_row = True
            raise error
        return ids


class _ArrowIds:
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
        return Measures.of_plain(_lengths(self._view.table[self._name])[rows])

    def read(self, numbers: Ints) -> Iterable[InPlace]:
        lists = zip(self._reader.lists(0, self._in_table(numbers)), numbers.tolist(), strict=True)
        return (_UncheckedIds(ids, self._rows, number) for ids, number in lists)

    def _in_table(self, numbers: Ints) -> Ints:
        addresses, indices = self._rows.locate(numbers), self._view.indices
        self._rows.rows.check(addresses)
        return addresses if indices is None else indices[addresses]


class TokenFileIds:
    def __init__(self, rows: Selection, length: int) -> None:
        self._rows, self.length = rows, length

    def measure(self) -> Measures:
        return Measures.of_plain(np.full(len(self._rows), self.length))

    def read(self, numbers: Ints) -> Iterable[InPlace]:
        # These rows come as copies, so long ones are read a few at a time.
        addresses, step = self._rows.locate(numbers), max(_CHUNK_TOKENS // self.length, 1)
        for begin in range(0, len(addresses), step):
            for row in self._rows.read(addresses[begin : begin + step]):
                yield InPlace(row["input_ids"])


class _TokenFileDocuments:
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


class _Encoded:
    """`layout` holds the kind, the trained tokens, the first document's length and span edges."""

    def __init__(self, rows: Selection, encoder: Encoder, key: str, bad_rows: BadRows) -> None:
        notes, failures, goes_on = Counter[str](), bad_rows.new_failures(), bool(bad_rows.limit)

        def batches() -> Iterator[pa.RecordBatch]:
            with progress(f"{rows.where}: tokenizing", len(rows)) as bar:
                for addresses in rows.chunks(_CHUNK_ROWS):
                    with borrowed(0):
                        values = (rows.read_tolerantly if goes_on else rows.read)(addresses)
                    numbers = rows.origin_rows(addresses).tolist()
                    encoded, noted = encoder(values, numbers, goes_on=goes_on)
                    for sample, number in zip(encoded, numbers, strict=True):
                        failures.notes(sample, number)
                    samples = emptied(encoded)
                    notes.update(noted)
                    bar.update(len(samples))
                    tokens = _list_array([sample.tokens.numpy() for sample in samples])
                    layouts = _list_array(list(map(_layout, samples)))
                    yield pa.record_batch([tokens, layouts], names=["tokens", "layout"])

        def build(folder: Path) -> None:
            write_rows(folder, batches())
            (folder / "notes.json").write_text(json.dumps(notes))
            save_failures(folder, failures, lambda _: rows.where)

        self._folder = cached(rows.where, "encoded", key, build)
        bad_rows.count_at_setup(saved_failures(self._folder, lambda _: rows.where))
        self._stored = StoredRows(self._folder)

    def measure(self) -> Measures:
        layouts = self._stored.table["layout"]
        kinds, trained = (ints(pc.list_element(layouts, at).to_numpy()) for at in (0, 1))
        notes = json.loads((self._folder / "notes.json").read_text())
        return Measures(_lengths(self._stored.table["tokens"]), kinds, trained, notes)

    def read(self, numbers: Ints) -> Iterable[InPlace]:
        columns = [self._stored.reader.lists(column, numbers) for column in (0, 1)]
        for tokens, layout in zip(*columns, strict=True):
            kind, _, first = layout[:3].tolist()
            spans = None if kind == Kind.PLAIN else layout[3:].reshape(-1, 2)
            yield InPlace(tokens, spans, first if kind == Kind.PAIR else None)


def emptied(encoded: list[Any]) -> list[LanguageModelSample]:
    """A bad row is a document with no tokens, which is in no sample."""
    return [LanguageModelSample([]) if type(sample) is BadRow else sample for sample in encoded]


def name_of(rows: Selection, document: int) -> str:
    return f"{rows.where}, row {rows.origin_rows(rows.locate(ints([document])))[0]}"


def _lengths(lists: pa.ChunkedArray) -> Ints:
    return ints(pc.list_value_length(lists).to_numpy())


def _layout(sample: LanguageModelSample) -> Ints:
    spans = (both_trained(sample) if sample.chosen_spans else sample).loss_spans
    edges = [edge for span in spans for edge in span]
    return ints([kind_of(sample), trained_tokens(sample), sum(sample.lengths[:1]), *edges])


def _list_array(arrays: list[Ints]) -> pa.Array:
    values = pa.array(np.concatenate(arrays)).cast(pa.uint32())
    return pa.LargeListArray.from_arrays(np.cumsum([0, *map(len, arrays)]), values)


def open_documents(rows: Selection, encoder: Encoder, bad_rows: BadRows) -> tuple[Documents, str]:
    """The documents of some rows, and a key that changes when they do."""
    key = fingerprint(rows.identity, encoder.identity)
    if isinstance(rows.rows, TokenRows) and encoder.fields in (None, {"input_ids": "input_ids"}):
        return TokenFileIds(rows, rows.rows.length), key
    if isinstance(rows.rows, TokenDocuments) and encoder.fields is None:
        return _TokenFileDocuments(rows, rows.rows), key
    column = _plain_ids_column(rows, encoder)
    if column is None:
        return _Encoded(rows, encoder, key, bad_rows), key
    return _ArrowIds(rows, column), key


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
