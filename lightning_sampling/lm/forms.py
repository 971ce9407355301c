"""Recognise a row's form by its keys, and read it as one document, or as two for a pair."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from os.path import commonprefix
from typing import Any, NamedTuple

import numpy as np

from lightning_sampling.errors import SamplingError, brief, listing
from lightning_sampling.lm.chat.template import check_args
from lightning_sampling.lm.chat.turns import (
    Conversation,
    Turn,
    decoded,
    to_tools,
    to_turns,
    without_null_arguments,
    without_nulls,
)
from lightning_sampling.lm.notes import Note
from lightning_sampling.lm.sample import LanguageModelSample
from lightning_sampling.lm.token_ids import from_ids
from lightning_sampling.sources.fields import as_mapping

# The first form whose one or two keys have a value wins.
_FORMS = (
    ("input_ids",),
    ("chosen", "rejected"),
    ("messages",),
    ("conversations",),
    ("prompt", "completion"),
    ("text",),
    ("instruction", "output"),
)
_PROMPT_KEYS = ("prompt", "messages", "conversations")
_MAY_BE_EMPTY = ("prompt", "instruction")

Row = Mapping[str, Any]


class Completion(NamedTuple):
    """Plain text, of which the prompt is not trained on."""

    prompt: str
    answer: str


Document = Completion | Conversation | LanguageModelSample


@dataclass(frozen=True)
class Forms:
    as_chat: bool
    is_table: bool
    """Whether the rows come from Arrow, which fills in a null for each key that a mapping lacks."""

    def read(self, given: Any) -> tuple[Sequence[Document], set[Note]]:
        """No document for an empty row."""
        if isinstance(given, LanguageModelSample):
            if len(given.lengths) > 1 or given.padding_spans:
                raise SamplingError("is a sample that is joined or padded. Give single documents.")
            return [given], set()
        row = _as_row(given)
        form = _form_of(row, given)
        notes: set[Note] = set()
        if form is None or any(_is_empty(row[key]) for key in form if key not in _MAY_BE_EMPTY):
            return [], notes
        if isinstance(row.get("label"), (bool, np.bool_)) and not row["label"]:
            notes.add(Note.FALSE_LABEL)
        if self.as_chat and form in (("input_ids",), ("text",)):
            notes.add(Note.NOT_A_CHAT)
        if form == ("input_ids",):
            return [from_ids(row)], notes
        documents = self._documents(row, form, notes)
        if _has_unused_system(row, documents[0]):
            notes.add(Note.UNUSED_SYSTEM)
        return documents, notes

    def _documents(
        self, row: Row, form: tuple[str, ...], notes: set[Note]
    ) -> Sequence[Completion | Conversation]:
        if form == ("text",):
            return [Completion("", _text(row, "text"))]
        if form == ("instruction", "output"):
            chats = [_instruction(row) + to_turns(_text(row, "output"), "assistant")]
        elif len(form) == 1:
            if not isinstance(row[form[0]], list | tuple):
                raise SamplingError(
                    f"{form[0]} is {brief(row[form[0]])}, not a list of turns. Parse it in map."
                )
            chats = [to_turns(row[form[0]])]
        else:
            prompt = next((row[key] for key in _PROMPT_KEYS if row.get(key) is not None), None)
            answers = [row[key] for key in form if key != "prompt"]
            if not _all([prompt, *answers], str | list | tuple | Mapping | None):
                raise SamplingError(
                    f"{brief((prompt, *answers))} is not text or turns. Set load.dtype: str, or "
                    "use map."
                )
            is_alpaca = prompt is None and row.get("instruction") is not None
            if _all([prompt, *answers], str | None) and not (self.as_chat or is_alpaca):
                return _completions(
                    _shared_start(row, answers) if prompt is None else prompt, answers
                )
            if isinstance(prompt, str) and isinstance(answers[0], str) != _all(answers[-1:], str):
                raise SamplingError(
                    "one answer of this pair is text and one is turns. Make them alike."
                )
            context = (
                _instruction(row) if is_alpaca else None if prompt is None else to_turns(prompt)
            )
            chats = _answered(context, answers)
        return [self._conversation(row, turns, notes) for turns in chats]

    def _conversation(self, row: Row, turns: list[Turn], notes: set[Note]) -> Conversation:
        turns = [t if t.number == at else replace(t, number=at) for at, t in enumerate(turns)]
        if any(turn.calls for turn in turns) and (self.is_table or _was_table(row)):
            given, turns = turns, list(map(without_null_arguments, turns))
            notes |= {Note.DROPPED_NULLS} if turns != given else set()
        if _has(row, "system") and turns[0].role != "system":
            turns = _system(row) + turns
        args = without_nulls(decoded(row.get("chat_template_kwargs")) or {})
        check_args(args, "chat_template_kwargs")
        # `functions` is OpenAI's older name.
        given_tools = row["tools"] if _has(row, "tools") else row.get("functions")
        tools = to_tools(given_tools) if _has(row, "tools") or isinstance(given_tools, list) else ()
        return Conversation(turns, tools, args)


def _as_row(given: Any) -> Row:
    if (row := as_mapping(given)) is not None:
        return row
    if hasattr(given, "shape") or (isinstance(given, list) and _all(given, int)):
        return {"input_ids": given}
    return {"text": given} if isinstance(given, str | None) else {}


def _form_of(row: Row, given: Any) -> tuple[str, ...] | None:
    """None where the row has a form's keys, but not their values."""
    for form in _FORMS:
        if row.get(form[0]) is not None and row.get(form[-1]) is not None:
            return form
    if not any(all(key in row for key in keys) for keys in _FORMS):
        has = f"the columns {listing(row)}" if row else brief(given)
        raise SamplingError(
            f"has {has}, which is no known form. Use fields or map to give it text; input_ids; "
            "prompt and completion; messages; instruction and output; or prompt, chosen and "
            "rejected."
        )
    return None


def _shared_start(row: Row, answers: list[str]) -> str:
    """The prompt of a pair that has none of its own."""
    shared = commonprefix([answer[:-1] for answer in answers])
    # Back to the start of the word in which they part, with the space that leads up to it.
    unfinished = re.match(r"\w*[^\S\n]*", shared[::-1])
    assert unfinished is not None
    prompt = shared[: len(shared) - unfinished.end()] or shared * (not shared.isascii())
    # Answers often begin alike, and another column's sentence is then the likelier prompt.
    others = (row[key] for key in row.keys() - {"chosen", "rejected", "system"})
    sentences = (
        text for text in others if isinstance(text, str) and re.search(r"\S\s|[?？]", text)
    )
    if not prompt or any(text.strip() not in prompt for text in sentences):
        raise _no_prompt()
    return prompt


def _completions(prompt: str, answers: list[str]) -> list[Completion]:
    if len(answers) > 1 and all(a.startswith(prompt) and a != prompt for a in answers):
        answers = [answer[len(prompt) :] for answer in answers]
    return [Completion(prompt, answer) for answer in answers]


def _answered(context: list[Turn] | None, answers: list[Any]) -> list[list[Turn]]:
    """One chat for each answer. A pair's are trained on from the turn at which they part."""
    chats, firsts = [], []
    for answer in answers:
        turns = to_turns(answer, "assistant")
        if turns[0].role in ("system", "user"):
            # The answer is written out as a whole conversation, prompt included.
            chats.append(turns)
            firsts.append(len(turns) - 1 if len(answers) == 1 else 0)
        elif context is None:
            raise _no_prompt()
        else:
            chats.append(context + turns)
            firsts.append(len(context))
    if len(chats) > 1:
        shared = takewhile(lambda both: both[0] == both[1], zip(*chats, strict=False))
        parting = min(len(list(shared)), *(len(turns) - 1 for turns in chats))
        firsts = [max(first, parting) for first in firsts]
    return [
        [replace(turn, is_trained=False) for turn in turns[:first]] + turns[first:]
        for turns, first in zip(chats, firsts, strict=True)
    ]


def _no_prompt() -> SamplingError:
    return SamplingError(
        "has chosen and rejected, but no prompt. Name its column in fields, or split it off in "
        "map. Two texts may also both begin with it, without as_chat and if fields leaves out "
        "the other texts."
    )


def _instruction(row: Row) -> list[Turn]:
    """An Alpaca row up to its answer."""
    turns = []
    for exchange in row["history"] if _has(row, "history") else ():
        if not (isinstance(exchange, list | tuple) and len(exchange) == 2 and _all(exchange, str)):
            raise SamplingError(
                f"history is {brief(row['history'])}. Give a list of [question, answer] pairs."
            )
        turns += to_turns(exchange[0]) + to_turns(exchange[1], "assistant")
    texts = [_text(row, key) for key in ("instruction", "input") if _has(row, key)]
    return turns + to_turns("\n\n".join(texts))


def _system(row: Row) -> list[Turn]:
    return [replace(turn, number=None) for turn in to_turns(row["system"], "system")]


def _has_unused_system(row: Row, document: Completion | Conversation) -> bool:
    if not _has(row, "system"):
        return False
    if isinstance(document, Completion):
        return str(row["system"]).strip() not in document.prompt + document.answer
    return isinstance(row["system"], str) and row["system"].strip() not in document.turns[0].text


def _was_table(row: Row) -> bool:
    """A table that was saved as JSON keeps its nulls, and they show on the user's turns."""
    lists = (value for value in row.values() if isinstance(value, list))
    turns = (turn for value in lists for turn in value if isinstance(turn, Mapping))
    return any("tool_calls" in turn and turn.get("role") == "user" for turn in turns)


def _text(row: Row, key: str) -> str:
    if not isinstance(row[key], str):
        raise SamplingError(f"{key} is {brief(row[key])}, not a string. Convert it in map.")
    return str(row[key])


def _all(values: Sequence[Any], kind: Any) -> bool:
    return all(isinstance(value, kind) for value in values)


def _has(row: Row, key: str) -> bool:
    return row.get(key) is not None and not _is_empty(row[key])


def _is_empty(value: Any) -> bool:
    # NaN is how a table that went through pandas spells a missing text.
    return (
        value != value if isinstance(value, float) else hasattr(value, "__len__") and not len(value)
    )
