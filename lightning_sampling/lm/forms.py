"""Recognise a row's form by its keys, and encode it as one sample."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lightning_sampling.errors import SamplingError, brief, listing
from lightning_sampling.lm.batch import IGNORED
from lightning_sampling.lm.chat import Conversation, to_turns, without_nulls
from lightning_sampling.lm.sample import LanguageModelSample, Span, checked_spans
from lightning_sampling.lm.tokenizer import Tokenizer
from lightning_sampling.sources.fields import Fields, as_mapping, pick
from lightning_sampling.sources.rows import row_error

MASKS = ("loss_mask", "completion_mask", "assistant_masks")
"""What other trainers call a mask of the trained tokens."""

# The first form whose keys all have a value wins.
_FORMS = (
    ("input_ids",),
    ("chosen", "rejected"),
    ("messages",),
    ("conversations",),
    ("prompt", "completion"),
    ("text",),
)


@dataclass(frozen=True)
class _Text:
    prompt: str
    answer: str


_Document = _Text | Conversation | LanguageModelSample


@dataclass(frozen=True)
class Encoder:
    where: str
    fields: Fields | None
    tokenizer: Tokenizer | None

    def __call__(self, rows: list[Any], places: Sequence[object]) -> list[LanguageModelSample]:
        """One sample for each row. That of an empty row has no tokens."""
        try:
            return self._encode(rows)
        except Exception:
            for row, place in zip(rows, places, strict=True):
                try:
                    self._encode([row])
                except Exception as error:
                    raise row_error(self.where, str(place), "encoding it", error) from error
            raise

    def _encode(self, rows: list[Any]) -> list[LanguageModelSample]:
        wanted = [_documents(pick(row, self.fields)) for row in rows]
        flat = [document for own in wanted for document in own]
        texts = iter(self._texts([own for own in flat if isinstance(own, _Text)]))
        chats = iter(self._chats([own for own in flat if isinstance(own, Conversation)]))

        def encoded(document: _Document) -> LanguageModelSample:
            if isinstance(document, LanguageModelSample):
                return document
            return next(texts if isinstance(document, _Text) else chats)

        return [_combine(list(map(encoded, own))) for own in wanted]

    def _texts(self, texts: list[_Text]) -> list[LanguageModelSample]:
        if not texts:
            return []
        tokenizer, samples = self._needed_tokenizer(), []
        # Apart, as in generation, so that no token straddles the prompt's end.
        prompts = tokenizer.encode([text.prompt for text in texts], opens=True)
        answers = tokenizer.encode([text.answer for text in texts], opens=False)
        for text, prompt, answer in zip(texts, prompts, answers, strict=True):
            if not text.prompt and answer[: len(prompt)] == prompt:
                prompt = []
            ids = prompt + answer + [tokenizer.eos_id] * (answer[-1:] != [tokenizer.eos_id])
            begin = len(prompt) if text.prompt else 0
            samples.append(LanguageModelSample(np.array(ids), loss_spans=[(begin, len(ids))]))
        return samples

    def _chats(self, chats: list[Conversation]) -> list[LanguageModelSample]:
        encoded = self._needed_tokenizer().encode_chats(chats) if chats else []
        return [LanguageModelSample(np.array(ids), loss_spans=spans) for ids, spans in encoded]

    def _needed_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise SamplingError("is text, but lm.tokenizer is not set. Set it, or give input_ids.")
        return self.tokenizer


def _combine(documents: list[LanguageModelSample]) -> LanguageModelSample:
    return pair_of(*documents) if len(documents) == 2 else LanguageModelSample.join(documents)


def pair_of(better: LanguageModelSample, worse: LanguageModelSample) -> LanguageModelSample:
    """Two documents, each with its own copy of the prompt, so that neither sees the other.

    Only the better answer is in the labels: a plain language-model loss must not learn the other.
    """
    joined = LanguageModelSample.join([better, worse])
    chosen, rejected = better.loss_spans, worse.loss_spans
    if not (chosen and rejected):
        return LanguageModelSample(joined.tokens, loss_spans=())
    if len(chosen) > 1 or len(rejected) > 1:
        raise SamplingError("an answer of this pair has several assistant turns. Give one each.")
    return LanguageModelSample(joined.tokens, joined.lengths, chosen, chosen, joined.loss_spans[1:])


def _documents(given: Any) -> list[_Document]:
    if isinstance(given, LanguageModelSample):
        if len(given.lengths) > 1 or given.padding_spans:
            raise SamplingError("is a sample that is joined or padded. Give single documents.")
        return [given]
    row = as_mapping(given)
    if row is None:
        is_ids = hasattr(given, "shape") or (isinstance(given, list) and _all(given, int))
        row = (
            {"input_ids": given} if is_ids else {"text": given} if _all([given], str | None) else {}
        )
    form = next((own for own in _FORMS if all(row.get(key) is not None for key in own)), None)
    if form is None and not any(all(key in row for key in own) for own in _FORMS):
        has = f"the columns {listing(row)}" if row else brief(given)
        raise SamplingError(
            f"has {has}, which is no known form. Use fields or map to give it text; input_ids; "
            "prompt and completion; messages; or prompt, chosen and rejected."
        )
    if form is None or any(_is_empty(row[key]) for key in form if key != "prompt"):
        return []
    if form == ("input_ids",):
        return [_from_ids(row)]
    if form == ("text",):
        if not isinstance(row["text"], str):
            raise SamplingError(f"text is {brief(row['text'])}, not a string. Convert it in map.")
        return [_Text("", row["text"])]
    if len(form) == 1:
        return [_conversation(row, _turn_list(row, form[0]), 0)]
    keys = ("prompt", "messages", "conversations")
    prompt = next((row[key] for key in keys if row.get(key) is not None), None)
    answers = [_answered(row, prompt, row[key]) for key in form if key != "prompt"]
    if len(set(map(type, answers))) > 1:
        raise SamplingError("one answer of this pair is text and one is turns. Make them alike.")
    return answers


def _all(values: list[Any], kind: Any) -> bool:
    return all(isinstance(value, kind) for value in values)


def _is_empty(value: Any) -> bool:
    # NaN is how a table that went through pandas spells a missing text.
    return (
        value != value if isinstance(value, float) else hasattr(value, "__len__") and not len(value)
    )


def _turn_list(row: Mapping[str, Any], key: str) -> list[dict[str, Any]]:
    if not isinstance(row[key], list | tuple):
        raise SamplingError(f"{key} is {brief(row[key])}, not a list of turns. Parse it in map.")
    return to_turns(row[key], "user")


def _answered(row: Mapping[str, Any], prompt: Any, answer: Any) -> _Document:
    if not _all([prompt, answer], str | list | tuple | Mapping | None):
        raise SamplingError(
            f"{brief((prompt, answer))} is not text or turns. Set load.dtype: str, or use map."
        )
    if isinstance(answer, str) and isinstance(prompt, str):
        return _Text(prompt, answer)
    turns = to_turns(answer, "assistant")
    if turns[0]["role"] in ("system", "user"):
        # The answer is written out as a whole conversation, prompt included.
        return _conversation(row, turns, len(turns) - 1)
    if prompt is None:
        raise SamplingError("has chosen and rejected, but no prompt. Name its column in fields.")
    context = to_turns(prompt, "user")
    return _conversation(row, context + turns, len(context))


def _conversation(row: Mapping[str, Any], turns: list[Any], trained_from: int) -> Conversation:
    system, tools = row.get("system"), row.get("tools")
    opening = to_turns(system, "system") if system and turns[0]["role"] != "system" else []
    tools = json.loads(tools) if isinstance(tools, str) and tools else tools
    return Conversation(opening + turns, trained_from + len(opening), without_nulls(tools) or None)


def _from_ids(row: Mapping[str, Any]) -> LanguageModelSample:
    ids = np.asarray(row["input_ids"])
    if ids.ndim != 1 or ids.dtype.kind not in "iu" or ids.min() < 0:
        raise SamplingError(
            f"input_ids is {brief(row['input_ids'])}. Give a flat list of token ids."
        )

    def per_token(key: str) -> Any:
        values = np.asarray(row[key])
        if values.shape != ids.shape:
            raise SamplingError(
                f"{key} has {values.size} values for {len(ids)} tokens. Give one each."
            )
        return values

    trained = np.ones(len(ids), bool)
    if row.get("loss_spans") is not None:
        trained[:] = False
        for begin, end in checked_spans("loss_spans", row["loss_spans"], len(ids)):
            trained[begin:end] = True
    for key in MASKS:
        if row.get(key) is not None:
            trained &= per_token(key) != 0
    if row.get("labels") is not None:
        labels = per_token("labels")
        if ((labels != ids) & (labels != IGNORED)).any():
            raise SamplingError("labels differ from input_ids. Give them unshifted, -100 to mask.")
        trained &= labels != IGNORED
    if row.get("attention_mask") is not None:
        is_real = per_token("attention_mask") != 0
        ids, trained = ids[is_real], trained[is_real]
    return LanguageModelSample(ids.astype(np.int64), loss_spans=_runs(trained))


def _runs(mask: Any) -> list[Span]:
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False)).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))
