"""Encode a source's rows as samples: apply `fields`, read each row's form, and tokenize it."""

import gc
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import filterfalse
from typing import Any, NamedTuple

import numpy as np

from lightning_sampling.cache.failures import BadRow, attempt_each
from lightning_sampling.cache.fingerprint import fingerprint
from lightning_sampling.errors import SamplingError, warn
from lightning_sampling.lm.chat.turns import Conversation
from lightning_sampling.lm.forms import Completion, Document, FormReader
from lightning_sampling.lm.kept import KeptColumns, find_gaps, gap_error
from lightning_sampling.lm.row_warnings import RowWarning, refuse_losses
from lightning_sampling.lm.sample import LanguageModelSample, Span, make_pair, normalize_spans
from lightning_sampling.lm.tokenizer import Encoded, Tokenizer
from lightning_sampling.sources.fields import Fields, pick
from lightning_sampling.sources.selection import row_error

ENCODING = 3
"""The version of the encoding, for cache keys and checkpoints.

Raise it when any row would get other tokens, spans or warnings.
"""

_ReadRow = tuple[Sequence[Document], set[RowWarning]]
_EncodedRows = tuple[list[Any], list[set[RowWarning]]]
"""The sample of each row, and the warnings of each row."""


class ListSample(NamedTuple):
    """A sample of one document, in plain lists. On its way to the cache, it needs no tensor."""

    ids: list[int]
    loss_spans: tuple[Span, ...]


@dataclass(frozen=True)
class Encoder:
    """Turns the rows of the source at the config path `where` into samples."""

    where: str
    fields: Fields | None
    forms: FormReader
    tokenizer: Tokenizer | None
    kept: KeptColumns
    allowed_losses: tuple[str, ...]
    """What `lm.allow_dropped` lets the chat template drop."""
    _surrogate_warnings: list[str] = field(default_factory=list, init=False, compare=False)

    @property
    def identity(self) -> str:
        """A key that changes when any row would be encoded differently."""
        tokenizer = self.tokenizer and self.tokenizer.identity
        options = vars(self.forms), vars(self.kept), self.allowed_losses
        return fingerprint(ENCODING, self.fields, options, tokenizer)

    @property
    def takes_ids_as_they_are(self) -> bool:
        """Whether plain token ids make their sample without passing through this encoder."""
        return not (self.kept or self.forms.prompts_only)

    def __call__(
        self, rows: list[Any], row_names: Sequence[object], *, keep_going: bool = False
    ) -> tuple[list[Any], Counter[str]]:
        """Return one sample for each row, and the counts of bad rows and of each warning.

        An empty row gives a sample with no tokens. Errors name a row by its entry in `row_names`.
        With `keep_going`, a row that fails gives a `BadRow`, and `rows` may hold some already.
        """
        samples, warnings = self.encode_with_warnings(rows, row_names, keep_going=keep_going)
        stats = Counter(warning.value for of_row in warnings for warning in of_row)
        if keep_going and (bad := list(map(type, samples)).count(BadRow)):
            stats["bad_documents"] = bad
        return list(map(_to_sample, samples)), stats

    def encode_with_warnings(
        self, rows: list[Any], row_names: Sequence[object], *, keep_going: bool
    ) -> _EncodedRows:
        """Encode rows as a call does, but return the warnings of each row.

        A row of one text or chat is returned in plain lists, and not as a `LanguageModelSample`.
        """
        if not keep_going:
            samples, warnings = self._encode_rows(rows, row_names)
            for _, error in self._find_nulls_among_numbers(samples, row_names):
                raise error
            return samples, warnings
        good = [index for index, row in enumerate(rows) if type(row) is not BadRow]

        def encode(some: slice) -> list[Any]:
            names = [row_names[index] for index in good[some]]
            encoded = self._encode_rows([rows[index] for index in good[some]], names)
            return list(zip(*encoded, strict=True))

        samples, warnings = list(rows), [set[RowWarning]() for _ in rows]
        for index, result in zip(good, attempt_each(encode, len(good)), strict=True):
            if isinstance(result, BadRow):
                samples[index] = result
            else:
                samples[index], warnings[index] = result
        for index, error in list(self._find_nulls_among_numbers(samples, row_names)):
            samples[index] = BadRow(error)
        return samples, warnings

    def _encode_rows(self, rows: list[Any], row_names: Sequence[object]) -> _EncodedRows:
        """Encode rows in one batch. On a failure, raise the error of the first to fail alone."""
        with _pause_garbage_collection():
            try:
                read = list(map(self._read, rows))
                samples, warnings = self._tokenize(read)
                if self.kept:
                    samples = list(map(self._attach_columns, samples, rows))
            except Exception:
                for row, row_name in zip(rows, row_names, strict=True):
                    self._check_alone(row, str(row_name))
                raise
            self._warn_of_surrogates(read, row_names)
        return samples, warnings

    def _attach_columns(self, encoded: Any, row: Any) -> Any:
        sample = _to_sample(encoded)
        return self.kept.attach(sample, row) if len(sample) else sample

    def _find_nulls_among_numbers(
        self, samples: list[Any], row_names: Sequence[object]
    ) -> Iterator[tuple[int, SamplingError]]:
        """Yield the index and the error of each row with a null in a kept column of numbers."""
        for name in self.kept.per_document:
            filled = [at for at, each in enumerate(samples) if getattr(each, "columns", None)]
            for gap in find_gaps([samples[at].columns[name][0] for at in filled]):
                row_name = str(row_names[filled[gap]])
                yield filled[gap], row_error(self.where, row_name, "encoding it", gap_error(name))

    def _read(self, row: Any) -> _ReadRow:
        return self.forms.read(pick(row, self.fields))

    def _check_alone(self, row: Any, row_name: str) -> None:
        """Raise an error that names the row if it cannot be encoded by itself."""
        documents: Sequence[Document] = ()
        try:
            documents, warnings = self._read(row)
            (sample,), _ = self._tokenize([(documents, warnings)])
            self._attach_columns(sample, row)
        except Exception as error:
            problem = _describe_lone_surrogate(documents)
            reason = SamplingError(problem) if problem else error
            raise row_error(self.where, row_name, "encoding it", reason) from error

    def _warn_of_surrogates(self, read: list[_ReadRow], row_names: Sequence[object]) -> None:
        """Warn once of half a character, since some tokenizers make tokens of it and go on."""
        for (documents, _), row_name in zip(read, row_names, strict=True):
            if not self._surrogate_warnings and (problem := _describe_lone_surrogate(documents)):
                self._surrogate_warnings.append(f"{self.where}, row {row_name}: {problem}")
                warn(self._surrogate_warnings[0])

    def _tokenize(self, read: list[_ReadRow]) -> _EncodedRows:
        """Tokenize all texts in one call and all chats in another, and return them by row."""
        flat = [document for documents, _ in read for document in documents]
        texts = [document for document in flat if isinstance(document, Completion)]
        chats = [document for document in flat if isinstance(document, Conversation)]
        encoded_texts, encoded_chats = (
            iter(self._encode_texts(texts)),
            iter(self._encode_chats(chats)),
        )

        def take_encoded(
            document: Document, warnings: set[RowWarning]
        ) -> ListSample | LanguageModelSample:
            if isinstance(document, LanguageModelSample):
                return document
            encoded = next(encoded_texts if isinstance(document, Completion) else encoded_chats)
            if encoded.warnings:
                refuse_losses(encoded.warnings, self.allowed_losses)
                warnings |= encoded.warnings
            return ListSample(
                encoded.ids, normalize_spans("loss_spans", encoded.spans, len(encoded.ids))
            )

        samples: list[ListSample | LanguageModelSample] = []
        for documents, warnings in read:
            parts = [take_encoded(document, warnings) for document in documents]
            if len(parts) == 2:
                samples.append(make_pair(*map(_to_sample, parts)))
            else:
                samples.append(parts[0] if parts else ListSample([], ()))
        return samples, [warnings for _, warnings in read]

    def _encode_texts(self, texts: list[Completion]) -> list[Encoded]:
        if not texts:
            return []
        if self.forms.prompts_only:
            return self._require_tokenizer().encode_prompts([text.prompt for text in texts])
        return self._require_tokenizer().encode_completions(texts)

    def _encode_chats(self, chats: list[Conversation]) -> list[Encoded]:
        if not chats:
            return []
        if self.forms.prompts_only:
            return self._require_tokenizer().encode_prompts([*chats])
        return self._require_tokenizer().encode_chats(chats)

    def _require_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise SamplingError("is text, but lm.tokenizer is not set. Set it, or give input_ids.")
        return self.tokenizer


def _to_sample(encoded: Any) -> Any:
    """Make a sample of a document in plain lists. A sample or a `BadRow` is returned as it is."""
    if type(encoded) is ListSample:
        return LanguageModelSample(np.array(encoded.ids, np.int64), loss_spans=encoded.loss_spans)
    return encoded


@contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """Turn the cyclic garbage collector off for a while.

    A batch's many small objects live long enough to set off full collections, each of which walks
    all of torch and transformers to free nothing.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _describe_lone_surrogate(documents: Iterable[Document]) -> str | None:
    r"""Return a message about the first half of a character in some documents, if there is one.

    Such a half is what is left of an emoji when text is cut in UTF-16.

    >>> _describe_lone_surrogate([Completion("", "cut here \ud83d")])[:46]
    "has '\\ud83d', half of a character, after 'cut "
    """
    for document in documents:
        for text in filterfalse(str.isascii, _document_strings(document)):
            try:
                text.encode()
            except UnicodeEncodeError as error:
                return (
                    f"has {text[error.start]!r}, half of a character, after "
                    f"{text[max(error.start - 30, 0) : error.start]!r}. Replace it in map with "
                    "text.encode(errors='replace').decode(), or leave the row out with filter."
                )
    return None


def _document_strings(document: Document) -> Iterable[str]:
    """Return every string of a document that could reach the tokenizer."""
    if not isinstance(document, Conversation):
        return document if isinstance(document, Completion) else ()
    strings: list[str] = []
    if document.tools or document.template_args:
        strings += _nested_strings([document.tools, document.template_args])
    for turn in document.turns:
        strings += turn.role, turn.reasoning, *turn.parts, *turn.call_parts
        if turn.calls or turn.extras:
            calls = [[call.name, call.arguments] for call in turn.calls]
            strings += _nested_strings([turn.extras, calls])
    return strings


def _nested_strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.items() if isinstance(value, Mapping) else value:
            yield from _nested_strings(item)
