"""Rows that are tokenized once, in parts, and read from the cache.

A split is tokenized before it is carved, and each role and partition takes its documents from that.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_sampling.errors import SamplingError
from lightning_sampling.lm.documents import (
    Documents,
    Kind,
    Measures,
    emptied,
    kind_by_spans,
    kind_of,
    labels_in,
    lengths_of,
    trained_tokens,
)
from lightning_sampling.lm.encoder import Bare, Encoder
from lightning_sampling.lm.in_place import InPlace
from lightning_sampling.lm.notes import Note
from lightning_sampling.lm.pairs import both_trained
from lightning_sampling.lm.sample import LanguageModelSample
from lightning_sampling.plan.integers import Ints, ints
from lightning_sampling.sources.bad_rows import BadRows
from lightning_sampling.sources.cutting import (
    Cutter,
    Span,
    batches_in,
    keep_row_failures,
    named_row,
)
from lightning_sampling.sources.randomness import IN_TURN, borrowed, generator_states
from lightning_sampling.sources.selection import IndexMap, Selection
from lightning_sampling.storage.cache import SavedInts, cached, entry
from lightning_sampling.storage.failures import Failure, Failures, TooManyBadRows
from lightning_sampling.storage.fingerprint import fingerprint
from lightning_sampling.storage.parts import Advance, Joining, Part, Runner, assembled
from lightning_sampling.storage.stored import StoredRows, join_rows, write_part

_CHUNK_ROWS = 1024
_BITS = {note: 1 << place for place, note in enumerate(Note)}
_DRAWS = "draws"
"""Marks rows that drew random numbers as they were read, and so depend on their neighbours."""


class _Tokens:
    """Of all rows of a selection. The column `layout` holds the kind, the trained tokens, the first
    document's length and span edges, and `notes` a bit for each note."""

    def __init__(self, rows: Selection, encoder: Encoder, limit: int, runner: Runner) -> None:
        where, self._rows = rows.where, rows

        def cut() -> list[Part]:
            cutter, identity = Cutter(rows, runner.width), encoder.identity
            parts = cutter.cut(
                lambda *span: entry(where, "encoded", fingerprint(identity, cutter.names(*span))),
                _CHUNK_ROWS if rows.rows.stretches is None else 1,
            )
            job = partial(partial, _encode, rows, encoder, limit)
            return [Part(folder, job(span), span[1] - span[0]) for span, folder in parts.items()]

        holds = {"lm.tokenizer": encoder.tokenizer, f"{where}.dataset": rows}
        whole = entry(where, "encoded", fingerprint(rows.identity, encoder.identity))
        joining = Joining(_join, partial(named_row, rows), limit)
        work = runner.work(where, "tokenizing", holds)
        folder, self._failures = assembled(runner, work, whole, cut, joining)
        self.stored, self.draws = StoredRows(folder), (folder / _DRAWS).exists()

    def failures(self, some: Selection) -> list[Failure]:
        if not self._failures:
            return []
        held = set(some.among(ints([failure.row for failure in self._failures])).tolist())
        return [failure for failure in self._failures if failure.row in held]

    def places(self, some: Selection) -> IndexMap | None:
        """Where each of some of its rows is among them all. None if they are all."""
        if len(some) == len(self._rows):
            return None

        def build(folder: Path) -> None:
            own = some.addresses()
            places = self._addresses.searchsorted(own) if self._rows.to_address else own
            np.save(folder / "places.npy", places)

        key = fingerprint(self._rows.identity, some.identity)
        return SavedInts(cached(some.where, "places", key, build) / "places.npy")

    @cached_property
    def _addresses(self) -> Ints:
        return self._rows.addresses()


class Tokenizing:
    """Gives the documents of any rows of `whole`, which is tokenized when the first are asked for.

    Args:
        whole: None to tokenize only what is asked for.
        has_spare_rows: Whether some of its rows are in no role, so that they may be bad.
    """

    def __init__(
        self,
        encoder: Encoder,
        bad_rows: BadRows,
        runner: Runner,
        whole: Selection | None = None,
        has_spare_rows: bool = False,
    ) -> None:
        self.encoder, self._bad_rows, self._runner = encoder, bad_rows, runner
        self._whole, self._has_spare_rows = whole, has_spare_rows
        self._columns: dict[str, Ints] = {}

    def __call__(self, rows: Selection) -> Documents:
        tokens = self._shared
        if tokens is None or (tokens.draws and len(rows) < len(tokens.stored)):
            tokens = self._tokenized(rows)
        self._bad_rows.count_at_setup(failures := tokens.failures(rows))
        columns = self._columns if tokens is self._shared else None
        return _Encoded(tokens.stored, tokens.places(rows), len(rows), len(failures), columns)

    def close(self) -> None:
        """Frees what was held for measuring."""
        self._columns.clear()

    @cached_property
    def _shared(self) -> _Tokens | None:
        try:
            return None if self._whole is None else self._tokenized(self._whole)
        except SamplingError as error:
            if self._has_spare_rows and (
                error.is_fault_of_row or isinstance(error, TooManyBadRows)
            ):
                return None
            raise

    def _tokenized(self, rows: Selection) -> _Tokens:
        return _Tokens(rows, self.encoder, self._bad_rows.limit, self._runner)


class _Encoded(Documents):
    """`columns` keeps the measures of all stored rows, for the next role or partition."""

    def __init__(
        self,
        stored: StoredRows,
        places: IndexMap | None,
        size: int,
        bad: int,
        columns: dict[str, Ints] | None,
    ) -> None:
        self._stored, self._places, self._size, self._bad = stored, places, size, bad
        self._columns = columns

    def measure(self) -> Measures:
        kept = {} if self._columns is None else self._columns
        if not kept:
            table = self._stored.table
            kept["lengths"] = lengths_of(table["tokens"])
            for at, name in enumerate(("kinds", "trained")):
                kept[name] = ints(pc.list_element(table["layout"], at).to_numpy())
            kept["notes"] = table["notes"].to_numpy()
        places = self._places(np.arange(self._size)) if self._places else slice(None)
        lengths, kinds, trained, bits = (of_all[places] for of_all in kept.values())
        notes = Counter({note.value: int(np.count_nonzero(bits & b)) for note, b in _BITS.items()})
        return Measures(lengths, kinds, trained, notes + Counter(bad_documents=self._bad))

    def read(self, numbers: Ints) -> Iterable[InPlace]:
        places = self._places(numbers) if self._places else numbers
        columns = [self._stored.reader.lists(column, places) for column in (0, 1)]
        for tokens, layout in zip(*columns, strict=True):
            kind, _, first = layout[:3].tolist()
            spans = None if kind == Kind.PLAIN else layout[3:].reshape(-1, 2)
            yield InPlace(tokens, spans, first if kind == Kind.PAIR else None)


def _encode(
    rows: Selection, encoder: Encoder, limit: int, span: Span, folder: Path, advance: Advance
) -> None:
    def batches() -> Iterator[pa.RecordBatch]:
        for _, addresses in batches_in(rows, span, _CHUNK_ROWS):
            with IN_TURN, borrowed(0):
                before = generator_states()
                values = (rows.read_tolerantly if limit else rows.read)(addresses)
                if generator_states() != before:
                    (folder / _DRAWS).touch()
            numbers = rows.origin_rows(addresses).tolist()
            encoded, notes = encoder.with_notes(values, numbers, goes_on=bool(limit))
            for sample, number in zip(encoded, numbers, strict=True) if limit else ():
                failures.notes(sample, number)
            samples = emptied(encoded)
            advance(len(samples))
            tokens = _list_array(list(map(_ids, samples)))
            layouts = _list_array(list(map(_layout, samples)))
            bits = [sum(map(_BITS.__getitem__, of_row)) if of_row else 0 for of_row in notes]
            columns = [tokens, layouts, pa.array(bits, pa.uint16())]
            yield pa.record_batch(columns, names=["tokens", "layout", "notes"])

    with Failures(limit) as failures:
        write_part(folder, batches())
    keep_row_failures(folder, rows, span[0], failures)


def _join(folder: Path, parts: Sequence[Part]) -> None:
    join_rows(folder, [part.folder for part in parts])
    if any((part.folder / _DRAWS).exists() for part in parts):
        (folder / _DRAWS).touch()


def _ids(sample: Bare | LanguageModelSample) -> Any:
    return sample.ids if isinstance(sample, Bare) else sample.tokens.numpy()


def _layout(sample: Bare | LanguageModelSample) -> list[int]:
    if isinstance(sample, Bare):
        spans, size = sample.loss_spans, len(sample.ids)
        return [kind_by_spans(spans, size), labels_in(spans), size, *chain(*spans)]
    spans = (both_trained(sample) if sample.chosen_spans else sample).loss_spans
    return [kind_of(sample), trained_tokens(sample), sum(sample.lengths[:1]), *chain(*spans)]


def _list_array(lists: list[Any]) -> pa.Array:
    return pa.array(lists, pa.large_list(pa.int64())).cast(pa.large_list(pa.uint32()))
