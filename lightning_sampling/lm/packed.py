"""A source of documents as a source of rows of tokens."""

import json
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate, chain, groupby, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from lightning_sampling.config.lm import LanguageModelConfig
from lightning_sampling.errors import SamplingError
from lightning_sampling.lm.documents import (
    Documents,
    ListedDocuments,
    TokenFileIds,
    emptied,
    name_of,
    open_documents,
)
from lightning_sampling.lm.encoder import Encoder
from lightning_sampling.lm.in_place import InSample
from lightning_sampling.lm.notes import NoteWarnings
from lightning_sampling.lm.overflow import SHORTENED, cut, shorten
from lightning_sampling.lm.packing import PACKINGS, BestFit, Concat, PackingPlan, Unpacked
from lightning_sampling.lm.padding import has_label, pad_id_of, padding, with_padding
from lightning_sampling.lm.pieces import Piece, Pieces, joined
from lightning_sampling.lm.sample import LanguageModelSample
from lightning_sampling.lm.tokenized import Tokenizing
from lightning_sampling.plan.integers import Ints, ints, make_key
from lightning_sampling.plan.permutation import shuffled
from lightning_sampling.sources.sized import Barred, Flags, SizedSource
from lightning_sampling.sources.source import Entries, Occasion, Request, RowId
from lightning_sampling.storage.cache import SavedInts, cached
from lightning_sampling.storage.failures import BadRow, attempt
from lightning_sampling.storage.fingerprint import fingerprint


class _Arrangement:
    """Documents, and a plan for them."""

    def __init__(
        self,
        documents: Documents,
        lm: LanguageModelConfig,
        plan: PackingPlan,
        tally: Mapping[str, int],
        keeps_tail: bool,
    ) -> None:
        self._documents, self._lm, self.pieces = documents, lm, plan["pieces"]
        self.packing: Unpacked | Concat | BestFit = _packing(lm, tally)(
            plan, lm.max_length, keeps_tail
        )

    def documents_in(self, numbers: Ints, deal: int) -> list[list[int]]:
        filling = self.packing.rows(numbers, deal)
        return filling.by_row(self.pieces[0, filling.pieces].tolist())

    def read(self, numbers: Ints, deal: int, padded: Sequence[Entries] = ()) -> list[Pieces]:
        """`padded` is by row, if any has such pieces. Their documents are not opened."""
        filling = self.packing.rows(numbers, deal)
        documents, firsts = self.pieces[:2].take(filling.pieces, 1)
        ranges = np.array([documents, firsts + filling.begins, firsts + filling.ends])
        made: dict[int, Piece] = {}
        for start, entries in zip(accumulate(filling.widths, initial=0), padded, strict=False):
            for place in (int(start + entry) for entry in entries):
                length = int(filling.ends[place] - filling.begins[place])
                made[place] = padding(length, self._lm.pad_id or 0)
        for place in set((firsts == SHORTENED).nonzero()[0].tolist()) - made.keys():
            (document,) = self._documents.read(documents[[place]])
            begin, end = int(filling.begins[place]), int(filling.ends[place])
            made[place] = InSample(shorten(document, self._lm)).crop(begin, end)
        if made:
            ranges = np.delete(ranges, list(made), 1)
        pieces = self._documents.pieces(*ranges) if ranges.size else []
        for place in sorted(made):
            pieces.insert(place, made[place])
        return filling.by_row(pieces)


def _packing(lm: LanguageModelConfig, tally: Mapping[str, int]) -> Any:
    """`concat` would cut through pairs, so a source that has any is packed whole."""
    return PACKINGS["best_fit" if lm.packing == "concat" and tally["pairs"] else lm.packing]


def _plan(
    documents: Documents, lm: LanguageModelConfig, key: int | None, name_of: Callable[[int], str]
) -> tuple[PackingPlan | None, Counter[str]]:
    pieces, tally = cut(documents, lm, name_of)
    tally["kept_tokens"] = int(pieces[2].sum())
    return _packing(lm, tally).plan(pieces, lm.max_length, key) if pieces.size else None, tally


def _count_rows(tally: Counter[str], rows: int, lm: LanguageModelConfig) -> None:
    kept = tally["kept_tokens"]
    tally["rows"], tally["tail_tokens"] = rows, max(kept - rows * lm.max_length, 0)
    tally["kept_tokens"] -= tally["tail_tokens"]
    if _packing(lm, tally) is Concat and kept:
        # Where rows are cut differs by deal, so the labels that the cuts cost are an expectation.
        unlabelled = tally["tail_tokens"] + max(rows - 1, 0)
        tally["trained_tokens"] -= round(tally["trained_tokens"] * unlabelled / kept)


class TokenSource(SizedSource):
    """A source whose rows are documents, and whose samples are rows of tokens."""

    _tally: Counter[str]

    @property
    @abstractmethod
    def identity(self) -> str:
        """Changes when its samples do."""

    @abstractmethod
    def tokens(self) -> Ints:
        """Of each sample, if they are not packed."""

    def signature(self, loaded_rows: int | None) -> dict[str, Any]:
        counted = {"tokens": self._tally["tokens"], "packed rows": self._tally["rows"]}
        return super().signature(loaded_rows) | counted

    def tally(self, position: Any = None) -> Counter[str]:
        return self._tally

    @property
    def arrow(self) -> None:
        return None

    def _read(self, request: Request) -> list[Any]:
        return list(map(joined, self._read_for_batch(request)))


class PackedSource(TokenSource):
    """Its ticket has each draw's deal, one of the arrangements that its rows have."""

    def __init__(
        self,
        unpacked: SizedSource,
        documents: Documents,
        lm: LanguageModelConfig,
        folder: Path,
        is_dealt: bool,
        keeps_tail: bool,
    ) -> None:
        super().__init__(unpacked.name, unpacked.finish, unpacked.bad_rows, unpacked.selection)
        self._documents, self._folder = documents, folder
        # The tokenizer's work is done, and a worker need not be sent it.
        self._lm, self._keeps_tail = replace(lm, tokenizer=None), keeps_tail
        self._tally = Counter(json.loads((folder / "tally.json").read_text()))
        self.size = self._arrangement.packing.count() if self._tally["kept_tokens"] else 0
        self.is_direct, self.has_tickets, self.is_seeded = True, is_dealt, lm.packing != "none"
        _count_rows(self._tally, self.size, lm)

    @cached_property
    def _arrangement(self) -> _Arrangement:
        plan = {path.stem: SavedInts(path).values for path in self._folder.glob("*.npy")}
        return _Arrangement(self._documents, self._lm, plan, self._tally, self._keeps_tail)

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_arrangement"}

    def locate(self, numbers: Ints) -> Ints:
        return numbers

    @property
    def identity(self) -> str:
        return fingerprint(self.selection.identity, self._folder.name)

    def documents(self) -> Ints:
        return ints(self._arrangement.pieces[0])

    def tokens(self) -> Ints:
        return ints(self._arrangement.pieces[2])

    def subsets(self) -> None:
        return None

    def with_ticket(self, request: Request, occasion: Occasion) -> Request:
        assert occasion.deals is not None
        deals = zip(request.draws.tolist(), occasion.deals.tolist(), strict=True)
        return request._replace(ticket=dict(deals))

    def origins(self, request: Request, receipt: Any) -> list[list[RowId]]:
        held = [
            documents
            for some, deal in _by_deal(request)
            for documents in self._arrangement.documents_in(some.addresses, deal)
        ]
        for index, entries in enumerate(request.padded_by_sample()):
            held[index] = [number for at, number in enumerate(held[index]) if at not in entries]
        addresses = self.selection.locate(ints(list(chain.from_iterable(held))))
        numbers = iter(self.selection.origin_rows(addresses).tolist())
        return [[(None, next(numbers)) for _ in documents] for documents in held]

    def _read_for_batch(self, request: Request) -> list[Pieces]:
        return [
            pieces
            for some, deal in _by_deal(request)
            for pieces in self._arrangement.read(some.addresses, deal, some.padded_by_sample())
        ]

    def _are_lost(self, request: Request, barred: Barred) -> Flags:
        """A batch of such samples would have no label, and a mean loss of NaN."""
        lost = np.zeros(len(request.draws), bool)
        for index, entries in enumerate(self._barred_entries(request, barred)):
            if entries:
                padded = {int(request.draws[index]): entries}
                rest = attempt(self._read, request.only([index])._replace(padded=padded))
                lost[index] = not (isinstance(rest, BadRow) or has_label(rest[0]))
        return lost

    def _padded(self, request: Request, barred: Barred) -> Mapping[int, Entries]:
        by_draw = zip(request.draws.tolist(), self._barred_entries(request, barred), strict=True)
        return {draw: entries for draw, entries in by_draw if entries}

    def _barred_entries(self, request: Request, barred: Barred) -> list[Entries]:
        held = self.origins(request, None)
        rows = ints([row for _, row in chain.from_iterable(held)])
        flags = iter(barred(rows, request.draws.repeat(list(map(len, held)))).tolist())
        return [frozenset(entry for entry in range(len(some)) if next(flags)) for some in held]


def _by_deal(request: Request) -> Iterator[tuple[Request, int]]:
    """A batch may reach from one lap into the next."""
    deals = [request.ticket[draw] if request.ticket else 0 for draw in request.draws.tolist()]
    if len(set(deals)) == 1:
        yield request, deals[0]
        return
    for begin, end in pairwise([0, *accumulate(len(list(run)) for _, run in groupby(deals))]):
        yield request.only(slice(begin, end)), deals[begin]


class TokenFileSource(TokenSource):
    """Rows of a token file that are samples as they stand. They need no plan, however many."""

    def __init__(self, unpacked: SizedSource, ids: TokenFileIds) -> None:
        super().__init__(unpacked.name, unpacked.finish, unpacked.bad_rows, unpacked.selection)
        rows, tokens = self.size, self.size * ids.length
        self._tally = Counter(documents=rows, rows=rows, tokens=tokens, kept_tokens=tokens)
        self._tally["trained_tokens"] = tokens - rows
        self._ids, self._length = ids, ids.length

    @property
    def identity(self) -> str:
        return fingerprint(self.size, self._length)

    def tokens(self) -> Ints:
        return np.full(self.size, self._length)

    def _read_for_batch(self, request: Request) -> list[Pieces]:
        return [[ids] for ids in self._ids.at(request.addresses)]


def pack(
    source: SizedSource,
    tokenizing: Tokenizing,
    lm: LanguageModelConfig,
    seed: int | None,
    *,
    keeps_tail: bool,
) -> PackedSource | TokenFileSource:
    """`seed` shuffles the documents before they are packed, and deals them anew."""
    rows, encoder = source.selection, tokenizing.encoder
    documents, identity = open_documents(rows, encoder, tokenizing)
    if isinstance(documents, TokenFileIds) and 1 < documents.length <= lm.max_length:
        if lm.packing == "none" or documents.length == lm.max_length:
            return TokenFileSource(source, documents)

    def build(folder: Path) -> None:
        plan, tally = _plan(documents, lm, key, partial(name_of, rows))
        (folder / "tally.json").write_text(json.dumps(tally))
        for name, array in (plan or {}).items():
            np.save(folder / f"{name}.npy", np.ascontiguousarray(array))

    seed = None if lm.packing == "none" else seed
    key = None if seed is None else make_key(seed, "pack", source.name)
    settings = fingerprint(identity, lm.max_length, lm.packing, lm.overflow, key)
    folder = cached(source.where, "packed", settings, build)
    lm = replace(lm, pad_id=pad_id_of(lm, encoder.tokenizer))
    return PackedSource(source, documents, lm, folder, seed is not None, keeps_tail)


def nothing_to_train(
    where: str, tally: Mapping[str, int], lm: LanguageModelConfig
) -> SamplingError:
    reasons = {
        "bad_documents": "are bad",
        "empty_documents": "are empty",
        "untrainable_documents": "have no trained token (within lm.max_length)",
        "long_prompt_documents": "of these lose their answer to a long prompt",
        "dropped_documents": "are too long, and lm.overflow drops them",
    }
    found = [f"{tally[key]:,} {reason}" for key, reason in reasons.items() if tally[key]]
    if tally["tail_tokens"]:
        found.append(
            f"the rest have {tally['tail_tokens']:,} tokens, too few for one row of concat"
        )
    return SamplingError(
        f"{where}: has nothing to train on. Of its {tally['documents']:,} rows, from row 0 on, "
        f"{'; '.join(found)}. Check its columns and masks, and lm.max_length ({lm.max_length:,})."
    )


@dataclass(frozen=True)
class WindowPacker:
    """Packs a stream one window at a time. A short last row is kept, so no tail is lost."""

    encoder: Encoder
    lm: LanguageModelConfig
    notice: NoteWarnings

    def __call__(
        self,
        values: list[Any],
        places: list[str],
        key: int | None,
        pass_over: Callable[[int, BadRow], object] | None,
    ) -> tuple[list[tuple[Any, list[int]]], Mapping[str, int]]:
        encoded, notes = self.encoder(values, places, goes_on=pass_over is not None)
        for index, sample in enumerate(encoded):
            if pass_over and isinstance(sample, BadRow):
                pass_over(index, sample)
        documents = ListedDocuments(emptied(encoded), notes)
        where = self.encoder.where
        plan, tally = _plan(documents, self.lm, None, lambda at: f"{where}, row {places[at]}")
        if plan is None:
            return [], tally
        rows = _Arrangement(documents, self.lm, plan, tally, keeps_tail=True)
        count = rows.packing.count()
        _count_rows(tally, count, self.lm)
        order = np.arange(count) if key is None else shuffled(count, make_key(key, "rows"))
        samples = map(joined, rows.read(order, 0))
        return list(zip(samples, rows.documents_in(order, 0), strict=True)), tally

    def with_padding(self, sample: LanguageModelSample, entries: Entries) -> Any:
        return with_padding(sample, entries, pad_id_of(self.lm, self.encoder.tokenizer))

    def has_label(self, sample: LanguageModelSample) -> bool:
        return has_label(sample)
