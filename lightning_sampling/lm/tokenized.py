"""Tokenize rows once, in shards, and read their documents from the cache.

A split is tokenized before any rows are held out of it, and each role and partition takes its
documents from that one result. The cache has three columns for each row:

- `tokens`: the token ids.
- `layout`: the kind of document, the number of trained tokens, the length of the first document,
  and then the edges of the spans that are trained on.
- `notes`: one bit for each `RowWarning`.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_sampling.cache.entries import CachedArray, cached, entry_path
from lightning_sampling.cache.failures import Failure, Failures, TooManyBadRows
from lightning_sampling.cache.fingerprint import fingerprint
from lightning_sampling.cache.shards import Advance, ShardRunner
from lightning_sampling.cache.stored import StoredRows, write_shard
from lightning_sampling.errors import SamplingError
from lightning_sampling.lm.documents import (
    DocumentKind,
    Documents,
    DocumentView,
    Measures,
    blank_bad_rows,
    count_labels,
    count_trained_tokens,
    kind_by_spans,
    kind_of,
    list_lengths,
)
from lightning_sampling.lm.encoder import Encoder, ListSample
from lightning_sampling.lm.row_warnings import RowWarning
from lightning_sampling.lm.sample import LanguageModelSample, train_both_answers
from lightning_sampling.order.blocks import IndexMap
from lightning_sampling.order.integers import Ints, ints
from lightning_sampling.sources.bad_rows import BadRows
from lightning_sampling.sources.randomness import watch_draws
from lightning_sampling.sources.row_job import RowJob, Span
from lightning_sampling.sources.selection import Selection

_BATCH_ROWS = 1024
_NOTE_BITS = {note: 1 << index for index, note in enumerate(RowWarning)}
_HAS_DRAWN = "draws"
"""A flag for rows that drew random numbers as they were read, and so depend on their neighbours."""


class SplitTokenizer:
    """Gives the documents of any subset of a split, which it tokenizes at the first request.

    Args:
        split: The rows to tokenize together, or None to tokenize only what is asked for.
        has_unused_rows: Whether some of those rows are in no role, and so may be bad without harm.
    """

    def __init__(
        self,
        encoder: Encoder,
        bad_rows: BadRows,
        runner: ShardRunner,
        split: Selection | None = None,
        has_unused_rows: bool = False,
    ) -> None:
        self.encoder, self._bad_rows, self._runner = encoder, bad_rows, runner
        self._split, self._has_unused_rows = split, has_unused_rows
        self._measures: dict[str, Ints] = {}

    def __call__(self, rows: Selection) -> Documents:
        """Return the documents of some of the split's rows, and count the bad ones among them."""
        tokens = self._split_tokens
        if tokens is None or (tokens.has_drawn and len(rows) < len(tokens.stored)):
            tokens = self._tokenize(rows)
        failures = tokens.failures_among(rows)
        self._bad_rows.count_at_setup(failures)
        measures = self._measures if tokens is self._split_tokens else None
        positions = tokens.positions_of(rows)
        return _CachedDocuments(tokens.stored, positions, len(rows), len(failures), measures)

    def close(self) -> None:
        """Free the measures of the whole split, once every role and partition has been packed."""
        self._measures.clear()

    @cached_property
    def _split_tokens(self) -> "_TokenizedRows | None":
        """Return the tokens of the whole split, or None if each request is tokenized alone."""
        if self._split is None:
            return None
        try:
            return self._tokenize(self._split)
        except SamplingError as error:
            is_about_rows = error.is_fault_of_row or isinstance(error, TooManyBadRows)
            if is_about_rows and self._has_unused_rows:
                return None
            raise

    def _tokenize(self, rows: Selection) -> "_TokenizedRows":
        where, encoder = rows.where, self.encoder
        user_objects = {"lm.tokenizer": encoder.tokenizer, f"{where}.dataset": rows}
        step = self._runner.add_step(where, "tokenizing", user_objects)
        joined = entry_path(where, "encoded", fingerprint(rows.identity, encoder.identity))
        job = _TokenizeJob(rows, encoder, self._bad_rows.limit)
        return _TokenizedRows(rows, *job.run(self._runner, step, joined))


class _TokenizeJob(RowJob):
    """Writes the three columns for each row. A bad row becomes an empty document."""

    flags = (_HAS_DRAWN,)

    def __init__(self, rows: Selection, encoder: Encoder, max_bad_rows: int) -> None:
        # Only rows that are not stored can draw as they are read, and then their batches matter.
        super().__init__(rows, max_bad_rows, _BATCH_ROWS if rows.rows.stored_shards is None else 1)
        self._encoder = encoder

    @cached_property
    def _encoder_identity(self) -> str:
        return self._encoder.identity

    def shard_entry(self, span: Span) -> Path:
        key = fingerprint(self._encoder_identity, self.identify(span))
        return entry_path(self.where, "encoded", key)

    def write(self, given: Span, folder: Path, failures: Failures, advance: Advance) -> None:
        def tokenized_batches() -> Iterator[pa.RecordBatch]:
            for _, addresses in self.batches(given, _BATCH_ROWS):
                with watch_draws(0) as has_drawn:
                    loaded = self.read(addresses)
                    if has_drawn():
                        (folder / _HAS_DRAWN).touch()
                batch = self._encode(loaded, self.rows.origin_rows(addresses).tolist(), failures)
                advance(len(batch))
                yield batch

        write_shard(folder, tokenized_batches())

    def _encode(self, rows: list[Any], numbers: list[int], failures: Failures) -> pa.RecordBatch:
        encoded, notes = self._encoder.encode_with_warnings(
            rows, numbers, keep_going=bool(self.max_bad_rows)
        )
        if self.max_bad_rows:
            for sample, number in zip(encoded, numbers, strict=True):
                failures.add_if_bad(sample, number)
        samples = blank_bad_rows(encoded)
        tokens = _list_array(list(map(_ids, samples)))
        layouts = _list_array(list(map(_layout, samples)))
        bits = [sum(_NOTE_BITS[note] for note in own) if own else 0 for own in notes]
        columns = [tokens, layouts, pa.array(bits, pa.uint16())]
        return pa.record_batch(columns, names=["tokens", "layout", "notes"])


class _TokenizedRows:
    """The cached tokens of every row of a selection."""

    def __init__(self, rows: Selection, folder: Path, failures: list[Failure]) -> None:
        self._rows, self._failures = rows, failures
        self.stored = StoredRows(folder)
        self.has_drawn = (folder / _HAS_DRAWN).exists()

    def failures_among(self, subset: Selection) -> list[Failure]:
        """Return the bad rows that belong to a subset."""
        if not self._failures:
            return []
        numbers = set(subset.among(ints([failure.row for failure in self._failures])).tolist())
        return [failure for failure in self._failures if failure.row in numbers]

    def positions_of(self, subset: Selection) -> IndexMap | None:
        """Return where each row of a subset is stored, or None if the subset has every row."""
        if len(subset) == len(self._rows):
            return None

        def build(folder: Path) -> None:
            addresses = subset.addresses()
            if self._rows.to_address:
                addresses = self._addresses.searchsorted(addresses)
            np.save(folder / "positions.npy", addresses)

        key = fingerprint(self._rows.identity, subset.identity)
        return CachedArray(cached(subset.where, "positions", key, build) / "positions.npy")

    @cached_property
    def _addresses(self) -> Ints:
        return self._rows.addresses()


class _CachedDocuments(Documents):
    """The documents of some of the stored rows.

    Args:
        positions: Where each document is stored, or None if these are all the stored rows.
        shared_measures: Keeps the measures of all stored rows for the next role or partition.
    """

    def __init__(
        self,
        stored: StoredRows,
        positions: IndexMap | None,
        size: int,
        bad_row_count: int,
        shared_measures: dict[str, Ints] | None,
    ) -> None:
        self._stored, self._positions, self._size = stored, positions, size
        self._bad_row_count, self._shared_measures = bad_row_count, shared_measures

    def measure(self) -> Measures:
        measures = {} if self._shared_measures is None else self._shared_measures
        if not measures:
            table = self._stored.table
            measures["lengths"] = list_lengths(table["tokens"])
            for index, name in enumerate(("kinds", "trained")):
                measures[name] = ints(pc.list_element(table["layout"], index).to_numpy())
            measures["notes"] = table["notes"].to_numpy()
        positions = self._positions(np.arange(self._size)) if self._positions else slice(None)
        lengths, kinds, trained, bits = (column[positions] for column in measures.values())
        notes = Counter(
            {note.value: int(np.count_nonzero(bits & bit)) for note, bit in _NOTE_BITS.items()}
        )
        return Measures(lengths, kinds, trained, notes + Counter(bad_documents=self._bad_row_count))

    def read(self, numbers: Ints) -> Iterable[DocumentView]:
        positions = self._positions(numbers) if self._positions else numbers
        columns = [self._stored.reader.lists(column, positions) for column in (0, 1)]
        for tokens, layout in zip(*columns, strict=True):
            kind, _, first_length = layout[:3].tolist()
            spans = None if kind == DocumentKind.PLAIN else layout[3:].reshape(-1, 2)
            yield DocumentView(tokens, spans, first_length if kind == DocumentKind.PAIR else None)


def _ids(sample: ListSample | LanguageModelSample) -> Any:
    """Return a sample's value in the column `tokens`."""
    return sample.ids if isinstance(sample, ListSample) else sample.tokens.numpy()


def _layout(sample: ListSample | LanguageModelSample) -> list[int]:
    """Return a sample's value in the column `layout`."""
    if isinstance(sample, ListSample):
        spans, size = sample.loss_spans, len(sample.ids)
        return [kind_by_spans(spans, size), count_labels(spans), size, *chain(*spans)]
    spans = (train_both_answers(sample) if sample.chosen_spans else sample).loss_spans
    return [kind_of(sample), count_trained_tokens(sample), sum(sample.lengths[:1]), *chain(*spans)]


def _list_array(lists: list[Any]) -> pa.Array:
    """Return lists as a column of uint32 lists. The cast raises on a number out of range."""
    return pa.array(lists, pa.large_list(pa.int64())).cast(pa.large_list(pa.uint32()))
