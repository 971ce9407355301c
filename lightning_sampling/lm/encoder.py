"""A source's rows as samples."""

import gc
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from lightning_sampling.errors import SamplingError, warn
from lightning_sampling.lm.chat.turns import Conversation
from lightning_sampling.lm.forms import Completion, Document, Forms
from lightning_sampling.lm.notes import Note
from lightning_sampling.lm.pairs import pair_of
from lightning_sampling.lm.sample import LanguageModelSample, Span, checked_spans
from lightning_sampling.lm.surrogates import half_character
from lightning_sampling.lm.tokenizer import Tokenizer
from lightning_sampling.sources.fields import Fields, pick
from lightning_sampling.sources.selection import row_error
from lightning_sampling.storage.failures import BadRow, attempt
from lightning_sampling.storage.fingerprint import fingerprint

ENCODING = 2
"""Raise this when a row would get other tokens, spans or notes. It is in the cache's keys."""

_Read = tuple[Sequence[Document], set[Note]]
_Noted = tuple[list[Any], list[set[Note]]]


class Bare(NamedTuple):
    """A row of one document, as the cache needs it. A sample's tensor would cost more than that."""

    ids: list[int]
    loss_spans: tuple[Span, ...]


@contextmanager
def _uncollected() -> Iterator[None]:
    """A batch's many small objects live long enough to set off full collections, each of which
    walks all of torch and transformers to free nothing."""
    if was_enabled := gc.isenabled():
        gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@dataclass(frozen=True)
class Encoder:
    where: str
    fields: Fields | None
    forms: Forms
    tokenizer: Tokenizer | None
    _warnings: list[str] = field(default_factory=list, init=False, compare=False)

    @property
    def identity(self) -> str:
        tokenizer = self.tokenizer and self.tokenizer.identity
        return fingerprint(ENCODING, self.fields, vars(self.forms), tokenizer)

    def __call__(
        self, rows: list[Any], places: Sequence[object], *, goes_on: bool = False
    ) -> tuple[list[Any], Counter[str]]:
        """One sample for each row, with no tokens for an empty one, and the rows with each note.

        `goes_on` makes a `BadRow` of a failure. Rows may then be such already.
        """
        samples, notes = self.with_notes(rows, places, goes_on=goes_on)
        tally = Counter(note.value for of_row in filter(None, notes) for note in of_row)
        if bad := goes_on and list(map(type, samples)).count(BadRow):
            tally["bad_documents"] = bad
        return list(map(_as_sample, samples)), tally

    def with_notes(self, rows: list[Any], places: Sequence[object], *, goes_on: bool) -> _Noted:
        """The same, with each row's own notes, and a `Bare` where that holds all of a sample."""
        if not goes_on:
            return self._all(rows, places)
        if BadRow not in map(type, rows):
            if not isinstance(together := attempt(self._all, rows, places), BadRow):
                return together
        samples, notes = list[Any](), list[set[Note]]()
        for row, place in zip(rows, places, strict=True):
            alone = attempt(lambda row, place: self._all([row], [place]), row, place)
            samples += [alone] if isinstance(alone, BadRow) else alone[0]
            notes += [set()] if isinstance(alone, BadRow) else alone[1]
        return samples, notes

    @_uncollected()
    def _all(self, rows: list[Any], places: Sequence[object]) -> _Noted:
        try:
            read = list(map(self._read, rows))
            encoded = self._encode(read)
        except Exception:
            for row, place in zip(rows, places, strict=True):
                self._try_alone(row, str(place))
            raise
        # Some tokenizers make tokens of half a character, and those are trained on.
        for (documents, _), place in zip(read, places, strict=True):
            if not self._warnings and (problem := half_character(documents)):
                self._warnings.append(f"{self.where}, row {place}: {problem}")
                warn(self._warnings[0])
        return encoded

    def _read(self, row: Any) -> _Read:
        return self.forms.read(pick(row, self.fields))

    def _try_alone(self, row: Any, place: str) -> None:
        documents: Sequence[Document] = ()
        try:
            documents, notes = self._read(row)
            self._encode([(documents, notes)])
        except Exception as error:
            problem = half_character(documents)
            reason = SamplingError(problem) if problem else error
            raise row_error(self.where, place, "encoding it", reason) from error

    def _encode(self, read: list[_Read]) -> _Noted:
        flat = [document for documents, _ in read for document in documents]
        texts = [document for document in flat if isinstance(document, Completion)]
        chats = [document for document in flat if isinstance(document, Conversation)]
        encoded_texts = iter(self._needed_tokenizer().encode_completions(texts) if texts else ())
        encoded_chats = iter(self._needed_tokenizer().encode_chats(chats) if chats else ())

        def encoded(document: Document, notes: set[Note]) -> Bare | LanguageModelSample:
            if isinstance(document, LanguageModelSample):
                return document
            is_text = isinstance(document, Completion)
            ids, spans, own_notes = next(encoded_texts if is_text else encoded_chats)
            notes |= own_notes
            return Bare(ids, checked_spans("loss_spans", spans, len(ids)))

        samples: list[Bare | LanguageModelSample] = []
        for documents, notes in read:
            if len(documents) == 2:
                samples.append(pair_of(*(_as_sample(encoded(one, notes)) for one in documents)))
            else:
                samples.append(encoded(documents[0], notes) if documents else Bare([], ()))
        return samples, [notes for _, notes in read]

    def _needed_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise SamplingError("is text, but lm.tokenizer is not set. Set it, or give input_ids.")
        return self.tokenizer


def _as_sample(encoded: Any) -> Any:
    if type(encoded) is Bare:
        return LanguageModelSample(np.array(encoded.ids, np.int64), loss_spans=encoded.loss_spans)
    return encoded
