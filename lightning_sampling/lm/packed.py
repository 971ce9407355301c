"""Turn a source's documents into sequences of tokens.

A sized source is packed once, by a plan that is cached, and `PackedView` reads its sequences. A
stream is packed one shuffle buffer at a time by `WindowPacker`. Both use the same plans.
"""

import json
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, groupby
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_sampling.cache.entries import CachedArray, cached, cached_value
from lightning_sampling.cache.failures import BadRow
from lightning_sampling.cache.fingerprint import fingerprint
from lightning_sampling.config.lm import LanguageModelConfig
from lightning_sampling.errors import SamplingError
from lightning_sampling.lm.batch import has_label, replace_with_padding
from lightning_sampling.lm.documents import (
    Documents,
    DocumentsWithColumns,
    DocumentView,
    FileDocuments,
    ListedDocuments,
    blank_bad_rows,
    masked_sample,
    name_document,
    open_documents,
)
from lightning_sampling.lm.encoder import Encoder
from lightning_sampling.lm.kept import KeptColumns
from lightning_sampling.lm.long_rows import (
    find_bound_to_fit,
    too_long_error,
    unstated_overflow_error,
)
from lightning_sampling.lm.packing import PackingPlan
from lightning_sampling.lm.remainders import Ranges, all_tokens, keep_ungiven, keep_within
from lightning_sampling.lm.row_warnings import RowWarningLog
from lightning_sampling.lm.sample import (
    LanguageModelSample,
    Pieces,
    join_pieces,
)
from lightning_sampling.lm.sequences import Sequences, add_sequence_stats, make_plan
from lightning_sampling.lm.tokenized import SplitTokenizer
from lightning_sampling.lm.tokenizer import choose_pad_id
from lightning_sampling.order.integers import Ints, ints, make_key
from lightning_sampling.order.permutation import full_permutation
from lightning_sampling.sources.bad_rows import BadRows
from lightning_sampling.sources.digests import digest_tokens
from lightning_sampling.sources.duplicates import HeldOutDigests
from lightning_sampling.sources.lengths import LengthMeasurer, Lengths
from lightning_sampling.sources.selection import Selection
from lightning_sampling.sources.source import Entries, ReadContext, Request, RowIds
from lightning_sampling.sources.views import RowView

_WEIGHT_STEPS = 1 << 20
"""Weights are rounded to this many steps, so that all ranks get the same sums of them."""


def stats_of_equal_rows(rows: int, length: int) -> Counter[str]:
    """Return the stats of rows that are each one unmasked document and one sequence."""
    tokens = rows * length
    return Counter(
        documents=rows, rows=rows, tokens=tokens, kept_tokens=tokens, trained_tokens=tokens - rows
    )


class PackedView(RowView):
    """A selection of documents, seen as the sequences of a cached packing plan.

    A sample's address is the number of its sequence. A request's arguments hold each draw's packing
    seed, which varies from pass to pass which documents share a sequence.
    """

    stats: Counter[str]
    arrow = subsets = None

    def __init__(
        self,
        selection: Selection,
        documents: Documents,
        kept: KeptColumns,
        lm: LanguageModelConfig,
        folder: Path,
        is_reshuffled: bool,
        keeps_tail: bool,
    ) -> None:
        super().__init__(selection)
        self._documents, self._kept, self._keeps_tail = documents, kept, keeps_tail
        self._folders, self._first_addresses = [folder], [0]
        """The plan and any remainders, and the address at which each begins, and then the end."""
        self._opened: dict[Path, Sequences] = {}
        # The tokenizer's work is done, and a worker need not be sent it.
        self._lm = replace(lm, tokenizer=None)
        self.stats = Counter(json.loads((folder / "stats.json").read_text()))
        self.size = self._sequences.packing.count() if self.stats["kept_tokens"] else 0
        self.needs_arguments, self.is_seeded = is_reshuffled, lm.packing != "none"
        add_sequence_stats(self.stats, self.size, lm)
        self._first_addresses.append(self.size)

    @property
    def _sequences(self) -> Sequences:
        return self._open(self._folders[0])

    def _open(self, folder: Path) -> Sequences:
        if folder not in self._opened:
            plan = {path.stem: CachedArray(path).values for path in folder.glob("*.npy")}
            documents, keeps_tail = self._documents, self._keeps_tail or folder != self._folders[0]
            if self._kept:
                documents = DocumentsWithColumns(documents, self.selection, self._kept)
            self._opened[folder] = Sequences(documents, self._lm, plan, self.stats, keeps_tail)
        return self._opened[folder]

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the plans, which each process maps from the cache."""
        return {**vars(self), "_opened": {}}

    def add_remainder(self, key: str, find_left: Callable[[Documents], Ranges]) -> Ints:
        """Return the numbers of samples that hold the tokens which an earlier packing has left.

        Packed ones get a plan of their own, and numbers beyond `size`. `key` names the tokens.
        """
        where, documents, lm = self.selection.where, self._documents, self._lm
        key = fingerprint(self._folders[0].name, key)
        if lm.packing == "none":

            def find_samples() -> Ints:
                left, measures = find_left(documents), documents.measure()
                return keep_within(self._sequences.pieces, left, measures, lm.packing)[1]

            return ints(cached_value(where, "remainder", key, find_samples))

        def build(folder: Path) -> None:
            _save_plan(folder, *make_plan(documents, lm, None, left=find_left(documents)))

        folder = cached(where, "packed", key, build)
        if folder not in self._folders:
            count = self._open(folder).packing.count() if any(folder.glob("*.npy")) else 0
            self._folders.append(folder)
            self._first_addresses.append(self._first_addresses[-1] + count)
        number = self._folders.index(folder)
        return np.arange(*self._first_addresses[number : number + 2])

    def _split_request(self, request: Request) -> Iterator[tuple[slice, Sequences, Ints, int]]:
        """Yield each run of samples of one plan and packing seed, with their numbers in that plan.

        A batch may span two passes. A remainder is given once, and so needs no seed.
        """
        begin, seeds = 0, request.arguments
        plans = (bisect_right(self._first_addresses, at) - 1 for at in request.addresses.tolist())
        pairs = zip(plans, request.draws.tolist(), strict=True)
        for (plan, seed), run in groupby((n, seeds[d] if seeds and not n else 0) for n, d in pairs):
            some = slice(begin, begin := begin + len(list(run)))
            numbers = request.addresses[some] - self._first_addresses[plan]
            yield some, self._open(self._folders[plan]), numbers, seed

    def locate(self, numbers: Ints) -> Ints:
        return numbers

    def add_arguments(self, request: Request, context: ReadContext) -> Request:
        assert context.packing_seeds is not None
        seeds = zip(request.draws.tolist(), context.packing_seeds.tolist(), strict=True)
        return request._replace(arguments=dict(seeds))

    def row_ids(self, request: Request) -> RowIds:
        by_sample = [
            documents
            for _, sequences, numbers, seed in self._split_request(request)
            for documents in sequences.documents_in(numbers, seed)
        ]
        rows = self.selection.numbers_at(ints(list(chain.from_iterable(by_sample))))
        return RowIds.unsharded(rows.tolist(), list(map(len, by_sample)))

    def load(self, request: Request, padded: Sequence[Entries], for_collate: bool) -> list[Any]:
        samples = [
            pieces
            for some, sequences, numbers, seed in self._split_request(request)
            for pieces in sequences.read(numbers, seed, padded[some])
        ]
        return samples if for_collate else list(map(join_pieces, samples))

    def has_label(self, sample: Any) -> bool:
        return has_label(sample)

    def read_documents(self, indices: Ints) -> list[Any]:
        return list(self._documents.read(indices))

    def first_rows(self) -> Ints:
        return ints(super().first_rows()[self._sequences.pieces[0]])

    def weigh_stats(self, weights: NDArray[np.float32]) -> Counter[str]:
        (documents, _, tokens), measures = self._sequences.pieces, self._documents.measure()
        # Each piece of a long document is taken to have its share of the trained tokens.
        trained = measures.trained[documents] * tokens / measures.lengths[documents]
        counts = ints(np.ceil(weights / weights.max() * _WEIGHT_STEPS))
        return Counter(
            rows=int(counts.sum()),
            kept_tokens=int(counts @ tokens),
            trained_tokens=int(counts @ ints(trained.round())),
        )

    def measure(self, measurer: LengthMeasurer | None, bad_rows: BadRows) -> Lengths:
        """Return the samples' lengths. Bucketing needs `packing: none`, so each is one piece."""
        where, (documents, _, tokens) = self.selection.where, self._sequences.pieces
        identity = fingerprint(self.selection.identity, self._folders[0].name)
        if measurer is None:
            return token_lengths(where, identity, lambda: tokens, self._lm)
        of_rows = super().measure(measurer, bad_rows)
        return Lengths(where, fingerprint(of_rows.key, identity), lambda: of_rows.values[documents])

    def signature(self, loaded_rows: int | None) -> dict[str, Any]:
        return super().signature(loaded_rows) | _signature_of(self.stats)


class TokenRowView(RowView):
    """Rows of token files that are sequences as they stand. They need no plan, however many."""

    stats: Counter[str]
    arrow = None

    def __init__(
        self, selection: Selection, ids: FileDocuments, lm: LanguageModelConfig, labels: int
    ) -> None:
        super().__init__(selection)
        self._ids, self._lm = ids, replace(lm, tokenizer=None)
        self.stats = stats_of_equal_rows(self.size, ids.length)
        self.stats["trained_tokens"] = labels

    def load(self, request: Request, padded: Sequence[Entries], for_collate: bool) -> list[Any]:
        samples: list[Pieces] = [
            [ids if mask is None else masked_sample(ids, mask, [len(ids)])]
            for ids, mask in self._ids.tokens_at(request.addresses)
        ]
        return samples if for_collate else list(map(join_pieces, samples))

    def add_remainder(self, key: str, find_left: Callable[[Documents], Ranges]) -> Ints:
        """Return the rows that hold any of the tokens which an earlier packing has left."""

        def find_rows() -> Ints:
            rows = np.arange(self.size)
            pieces = ints([rows, 0 * rows, np.full(self.size, self._ids.length)])
            return keep_within(pieces, find_left(self._ids), self._ids.measure(), "none")[1]

        key = fingerprint(self.selection.identity, key)
        return ints(cached_value(self.selection.where, "remainder", key, find_rows))

    def read_documents(self, indices: Ints) -> list[Any]:
        return list(self._ids.read(indices))

    def digest_rows(self, addresses: Ints, are_decoded: bool) -> list[list[int]]:
        return [digest_tokens(DocumentView(ids)) for ids, _ in self._ids.tokens_at(addresses)]

    def measure(self, measurer: LengthMeasurer | None, bad_rows: BadRows) -> Lengths:
        if measurer is not None:
            return super().measure(measurer, bad_rows)
        shape = self.size, self._ids.length
        return token_lengths(
            self.selection.where, fingerprint(*shape), lambda: np.full(*shape), self._lm
        )

    def signature(self, loaded_rows: int | None) -> dict[str, Any]:
        return super().signature(loaded_rows) | _signature_of(self.stats)


def token_lengths(
    where: str, identity: str, count_tokens: Callable[[], Ints], lm: LanguageModelConfig
) -> Lengths:
    """Return the lengths that samples with these numbers of tokens have once they are padded."""
    multiple = lm.pad_to_multiple_of
    key = fingerprint(identity, multiple)
    return Lengths(where, key, lambda: np.ceil(count_tokens() / multiple) * multiple)


def _signature_of(stats: Mapping[str, int]) -> dict[str, int]:
    return {"tokens": stats["tokens"], "packed rows": stats["rows"]}


def _save_plan(folder: Path, plan: PackingPlan | None, stats: Counter[str]) -> None:
    (folder / "stats.json").write_text(json.dumps(stats))
    for name, array in (plan or {}).items():
        np.save(folder / f"{name}.npy", np.ascontiguousarray(array))


def pack(
    name: str,
    rows: Selection,
    tokenizing: SplitTokenizer,
    lm: LanguageModelConfig,
    key: int | None,
    *,
    keeps_tail: bool,
    of_all_roles: Sequence[Selection],
) -> PackedView | TokenRowView:
    """Tokenize and pack some rows. With a `key` their documents are shuffled first.

    The error for a row that is too long counts over `of_all_roles`, which `rows` are a part of.
    """
    encoder = tokenizing.encoder
    documents, identity = open_documents(rows, encoder, tokenizing)
    if isinstance(documents, FileDocuments) and 1 < documents.length <= lm.max_length:
        if lm.packing == "none" or documents.length == lm.max_length:
            # A row that its mask leaves no label needs a plan, which leaves it out.
            if (labels := documents.count_labels_of_full_rows(identity)) is not None:
                return TokenRowView(rows, documents, lm, labels)

    def make_error() -> SamplingError:
        parts = [
            (open_documents(each, encoder, tokenizing)[0], partial(name_document, each))
            for each in of_all_roles
            if len(each)
        ]
        return too_long_error(parts, lm)

    def build(folder: Path) -> None:
        _save_plan(folder, *make_plan(documents, lm, key, make_error))

    rules = lm.packing, lm.overflow, lm.cuts_masked_rows, lm.truncates_the_rest
    settings = fingerprint(identity, lm.max_length, rules, key)
    folder = cached(f"sources.{name}", "packed", settings, build)
    lm = replace(lm, pad_id=choose_pad_id(lm, encoder.tokenizer))
    return PackedView(rows, documents, encoder.kept, lm, folder, key is not None, keeps_tail)


def nothing_to_train(
    where: str, stats: Mapping[str, int], lm: LanguageModelConfig
) -> SamplingError:
    """Return the error for a source that gives no sequence, with what became of its rows."""
    reasons = {
        "bad_documents": "are bad",
        "empty_documents": "are empty",
        "untrainable_documents": "have no trained token (within lm.max_length)",
        "long_prompt_documents": "of these lose their answer to a long prompt",
        "tied_pairs": "are pairs whose answers are the same once truncated",
        "dropped_documents": "are too long, and lm.overflow drops them",
    }
    found = [f"{stats[key]:,} {reason}" for key, reason in reasons.items() if stats[key]]
    if stats["tail_tokens"]:
        found.append(
            f"the rest have {stats['tail_tokens']:,} tokens, too few for one row of concat"
        )
    return SamplingError(
        f"{where}: has nothing to train on. Of its {stats['documents']:,} rows, from row 0 on, "
        f"{'; '.join(found)}. Check its columns and masks, and lm.max_length ({lm.max_length:,})."
    )


@dataclass(frozen=True)
class WindowPacker:
    """Packs a stream one window at a time. A short last sequence is kept, so no tail is lost."""

    encoder: Encoder
    lm: LanguageModelConfig
    warn_of: RowWarningLog
    held_out: HeldOutDigests | None = None

    def __call__(
        self,
        values: list[Any],
        places: list[str],
        key: int | None,
        pass_over: Callable[[int, BadRow], object] | None,
        packed_before: Sequence[tuple[str, int, int]] = (),
    ) -> tuple[list[tuple[Any, list[int]]], Mapping[str, int], list[int]]:
        """Return a window's samples with their rows' indices, its stats, and its duplicates.

        Args:
            values: The window's rows.
            places: What an error calls each row.
            key: The seed that shuffles the samples, or None to keep their order.
            pass_over: Is told the index of each bad row. Without it, a bad row is an error.
            packed_before: For each earlier packing of the window, its options and the range of
                its samples that were not given. Only their tokens are packed.
        """
        encoded, notes = self.encoder(values, places, keep_going=pass_over is not None)
        for index, sample in enumerate(encoded):
            if pass_over and isinstance(sample, BadRow):
                pass_over(index, sample)
        documents = ListedDocuments(blank_bad_rows(encoded), notes)
        named = [(documents, lambda at: f"{self.encoder.where}, row {places[at]}")]

        def arrange(lm: LanguageModelConfig, left: Ranges | None) -> tuple[Any, Ints, Counter[str]]:
            plan, stats = make_plan(documents, lm, None, lambda: too_long_error(named, lm), left)
            if plan is None:
                return None, ints([]), stats
            sequences = Sequences(documents, lm, plan, stats, keeps_tail=True)
            add_sequence_stats(stats, count := sequences.packing.count(), lm)
            if key is None:
                return sequences, np.arange(count), stats
            return sequences, full_permutation(count, make_key(key, "rows")), stats

        left = None
        for settings, begin, end in packed_before:
            sequences, order, _ = arrange(self.with_settings(settings).lm, left)
            everything = all_tokens(documents.measure())
            # Rows that the old options dropped go to the lane that has the window's last samples.
            given = sequences.ranges_in(order[:begin], 0) if end == len(order) else everything
            ungiven = sequences.ranges_in(order[begin:end], 0)
            left = keep_ungiven(everything if left is None else left, given, ungiven)
        sequences, order, stats = arrange(self.lm, left)
        if sequences is None:
            return [], stats, []
        samples = map(join_pieces, sequences.read(order, 0))
        duplicates = []
        if self.held_out:
            duplicates = np.flatnonzero(self.held_out.find(map(digest_tokens, encoded))).tolist()
        return list(zip(samples, sequences.documents_in(order, 0), strict=True)), stats, duplicates

    def with_settings(self, settings: str) -> "WindowPacker":
        """Return a packer under other options of `lm`, which are given as JSON."""
        return replace(self, lm=replace(self.lm, **json.loads(settings)))

    def check_overflow(self, examples: list[Any]) -> None:
        """Raise if `lm.overflow` is unset, and rows like these encoded ones are never split."""
        measures = ListedDocuments(blank_bad_rows(examples), {}).measure()
        if self.lm.overflow is None and find_bound_to_fit(measures, self.lm).any():
            raise unstated_overflow_error(self.encoder.where, can_drop=True)

    def with_padding(self, sample: LanguageModelSample, entries: Entries) -> Any:
        return replace_with_padding(sample, entries, choose_pad_id(self.lm, self.encoder.tokenizer))

    def has_label(self, sample: LanguageModelSample) -> bool:
        return has_label(sample)
