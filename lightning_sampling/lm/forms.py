"""Recognize a row's form by its keys, and read it as one document, or as two for a pair.

>>> reader = FormReader(as_chat=False, is_table=False)
>>> reader.read({"prompt": "2+2=", "chosen": "4", "rejected": "5"})[0]
[Completion(prompt='2+2=', answer='4'), Completion(prompt='2+2=', answer='5')]
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from os.path import commonprefix
from typing import Any, NamedTuple

import numpy as np

from lightning_sampling.errors import SamplingError, join_names, short_repr
from lightning_sampling.lm.chat.template import check_template_args
from lightning_sampling.lm.chat.turns import (
    Conversation,
    Turn,
    drop_null_arguments,
    drop_null_results,
    parse_json,
    to_tools,
    to_turns,
    without_nulls,
    wrap_schema,
)
from lightning_sampling.lm.row_warnings import RowWarning
from lightning_sampling.lm.sample import (
    IGNORE_INDEX,
    LanguageModelSample,
    mask_to_spans,
    normalize_spans,
)
from lightning_sampling.lm.unused import (
    check_label,
    check_media,
    check_tools,
    check_weights,
    unused_system_error,
)
from lightning_sampling.sources.fields import as_mapping

MASK_COLUMNS = ("loss_mask", "completion_mask", "assistant_masks")
"""The names that trainers give to a mask of the trained tokens."""

# A row has the first form for whose keys it has values.
_FORMS = (
    ("input_ids",),
    ("chosen", "rejected"),
    ("messages",),
    ("conversations",),
    ("prompt", "completion"),
    ("text",),
    ("instruction", "output"),
)
_PROMPT_FORMS = tuple(
    (key,) for key in ("input_ids", "messages", "conversations", "prompt", "instruction", "text")
)
_PROMPT_KEYS = ("prompt", "messages", "conversations")
_MAY_BE_EMPTY = ("prompt", "instruction")

Row = Mapping[str, Any]


class Completion(NamedTuple):
    """A plain text in two parts, of which only the answer is trained on."""

    prompt: str
    answer: str


Document = Completion | Conversation | LanguageModelSample


@dataclass(frozen=True)
class FormReader:
    """Reads the rows of one source, in any of the known forms. Its fields are in cache keys."""

    as_chat: bool
    """Whether a prompt and an answer that are strings go through the chat template."""
    is_table: bool
    """Whether the rows come from Arrow, which fills in a null for each key that a mapping lacks."""
    train_on: str = "all"
    prompts_only: bool = False
    """Whether a row gives only its prompt: as a chat, or as a `Completion` with no answer."""
    kept: tuple[str, ...] = ()
    """The columns that reach the batch, and so are not lost if the tokens leave them out."""
    keeps_release_rules: bool = False
    """Whether schemas stay bare, and lose their nulls as results do, as in an earlier release."""

    def read(self, given: Any) -> tuple[Sequence[Document], set[RowWarning]]:
        """Return a row's documents, of which an empty row has none, and its warnings."""
        if isinstance(given, LanguageModelSample):
            if len(given.lengths) > 1 or given.padding_spans:
                raise SamplingError("is a sample that is joined or padded. Give single documents.")
            return [_as_prompt(given) if self.prompts_only else given], set()
        row, forms = _as_row(given), _PROMPT_FORMS if self.prompts_only else _FORMS
        form = _find_form(row, given, forms)
        warnings: set[RowWarning] = set()
        may_be_empty = () if self.prompts_only else _MAY_BE_EMPTY
        if form is None or any(_is_empty(row[key]) for key in form if key not in may_be_empty):
            return [], warnings
        check_media(row, self.kept)
        if self.as_chat and form in (("input_ids",), ("text",)):
            warnings.add(RowWarning.NOT_A_CHAT)
        if form == ("input_ids",):
            sample = _read_token_ids(row)
            if self.prompts_only:
                return [_as_prompt(sample)], warnings
            check_label(row, self.kept, has_answer=not _is_unmasked(sample))
            return [sample], warnings
        if self.prompts_only:
            documents = self._read_prompt(row, form[0], warnings)
        else:
            check_label(row, self.kept, has_answer=form != ("text",))
            documents = self._read_text(row, form, warnings)
        if "system" not in self.kept and _has_unused_system(row, documents[0]):
            raise unused_system_error(is_chat=isinstance(documents[0], Conversation))
        if isinstance(documents[0], Completion) and "tools" in row:
            check_tools(row, "".join(documents[0]), self.kept)
        return documents, warnings

    def _read_prompt(
        self, row: Row, key: str, warnings: set[RowWarning]
    ) -> Sequence[Completion | Conversation]:
        """Return the prompt of a row whose form has this key, and add to `warnings`."""
        if key == "text" or (key == "prompt" and isinstance(row[key], str) and not self.as_chat):
            return [Completion(_get_text(row, key), "")]
        if key == "instruction":
            turns = _alpaca_prompt(row)
        elif key == "prompt" and isinstance(row[key], str | Mapping):
            turns = to_turns(row[key])
        else:
            turns = _get_turns(row, key)
        if key == "prompt" and turns[-1].role == "assistant":
            raise SamplingError(
                "prompt ends with a turn of the assistant, which could be an answer or the start "
                "of one. Remove it in map, or call the column messages to have it left out."
            )
        while turns and turns[-1].role == "assistant":
            turns.pop()
        if not turns:
            raise SamplingError(
                f"{key} has only answers, and so no prompt. Leave it out with filter."
            )
        turns = [replace(turn, is_trained=False) for turn in turns]
        return [self._make_conversation(row, turns, warnings)]

    def _read_text(
        self, row: Row, form: tuple[str, ...], warnings: set[RowWarning]
    ) -> Sequence[Completion | Conversation]:
        """Return the documents of a row that is not tokenized yet, and add to `warnings`."""
        if form == ("text",):
            return [Completion("", _get_text(row, "text"))]
        if form == ("instruction", "output"):
            turns = _alpaca_prompt(row) + to_turns(_get_text(row, "output"), "assistant")
        elif len(form) == 1:
            turns = _get_turns(row, form[0])
            is_unanswered = turns[-1].role != "assistant" and _has_value(row, "completion")
            if is_unanswered and not self.keeps_release_rules:
                (turns,) = _append_answers(turns, [row["completion"]])
        else:
            return self._read_answers(row, form, warnings)
        return [self._make_conversation(row, turns, warnings)]

    def _read_answers(
        self, row: Row, form: tuple[str, ...], warnings: set[RowWarning]
    ) -> Sequence[Completion | Conversation]:
        """Return one document for a row's completion, or one for each answer of its pair."""
        prompt = next((row[key] for key in _PROMPT_KEYS if row.get(key) is not None), None)
        answers = [row[key] for key in form if key != "prompt"]
        if not _all_are([prompt, *answers], str | list | tuple | Mapping | None):
            raise SamplingError(
                f"{short_repr((prompt, *answers))} is not text or turns. Set load.dtype: str, or "
                "use map."
            )
        is_alpaca = prompt is None and row.get("instruction") is not None
        if _all_are([prompt, *answers], str | None) and not (self.as_chat or is_alpaca):
            return _make_completions(
                _find_shared_prompt(row, answers) if prompt is None else prompt, answers
            )
        if isinstance(prompt, str) and isinstance(answers[0], str) != isinstance(answers[-1], str):
            raise SamplingError(
                "one answer of this pair is text and one is turns. Make them alike."
            )
        context: list[Turn] | None
        if is_alpaca:
            context = _alpaca_prompt(row)
        else:
            context = None if prompt is None else to_turns(prompt)
        return [
            self._make_conversation(row, turns, warnings)
            for turns in _append_answers(context, answers)
        ]

    def _make_conversation(
        self, row: Row, turns: list[Turn], warnings: set[RowWarning]
    ) -> Conversation:
        """Combine turns with their row's system text, tools and template arguments."""
        turns = [
            turn if turn.number == number else replace(turn, number=number)
            for number, turn in enumerate(turns)
        ]
        if self.train_on == "last":
            turns = _train_only_last_answer(turns)
        check_weights(row, turns, self.kept)
        # `functions` is OpenAI's older name.
        given_tools = row["tools"] if _has_value(row, "tools") else row.get("functions")
        has_tools = _has_value(row, "tools") or isinstance(given_tools, list)
        has_data = has_tools or any(turn.calls or turn.result is not None for turn in turns)
        has_filled_nulls = has_data and (self.is_table or _was_saved_from_table(row))
        if has_filled_nulls:
            given, turns = turns, list(map(drop_null_arguments, turns))
            if turns != given:
                warnings.add(RowWarning.DROPPED_NULLS)
        drops_nulls = has_filled_nulls or self.keeps_release_rules
        if drops_nulls:
            turns = list(map(drop_null_results, turns))
        if _has_value(row, "system") and turns[0].role != "system":
            turns = _system_turns(row) + turns
        args = without_nulls(parse_json(row.get("chat_template_kwargs")) or {})
        check_template_args(args, "chat_template_kwargs")
        if not has_tools:
            return Conversation(turns, (), args)
        is_release = self.keeps_release_rules
        tools = to_tools(given_tools, drops_nulls=drops_nulls, drops_nulls_in_text=is_release)
        return Conversation(turns, tools if is_release else list(map(wrap_schema, tools)), args)


def _train_only_last_answer(turns: list[Turn]) -> list[Turn]:
    """Turn off all answers but the last, which may be several turns of the assistant in a row."""
    begin = max((index for index, turn in enumerate(turns) if turn.is_answer), default=0)
    while begin and turns[begin - 1].role == "assistant":
        begin -= 1
    return [replace(turn, is_trained=False) for turn in turns[:begin]] + turns[begin:]


def _is_unmasked(sample: LanguageModelSample) -> bool:
    """Return whether all of a document is trained on. Its first token never is."""
    return sample.loss_spans in (((0, len(sample)),), ((1, len(sample)),))


def _as_prompt(sample: LanguageModelSample) -> LanguageModelSample:
    """Return token ids as a prompt, unless a mask shows that they hold an answer."""
    if sample.loss_spans and not _is_unmasked(sample):
        raise SamplingError(
            "has a mask that marks an answer, which lm.prompts_only would put in the prompt. Cut "
            "the ids in map, and leave the mask out with fields."
        )
    return replace(sample, loss_spans=())


def _as_row(given: Any) -> Row:
    """Return a row's columns. A bare array or list of integers is ids, and a string is text."""
    if (row := as_mapping(given)) is not None:
        return row
    if hasattr(given, "shape") or (isinstance(given, list) and _all_are(given, int)):
        return {"input_ids": given}
    return {"text": given} if isinstance(given, str | None) else {}


def _find_form(row: Row, given: Any, forms: Sequence[tuple[str, ...]]) -> tuple[str, ...] | None:
    """Return the keys of a row's form, or None if it has a form's keys but not their values."""
    for form in forms:
        if row.get(form[0]) is not None and row.get(form[-1]) is not None:
            return form
    if not any(all(key in row for key in keys) for keys in forms):
        has = f"the columns {join_names(row)}" if row else short_repr(given)
        known = (
            "a prompt, messages, an instruction, text or input_ids"
            if forms is _PROMPT_FORMS
            else "text; input_ids; prompt and completion; messages; instruction and output; or "
            "prompt, chosen and rejected"
        )
        raise SamplingError(
            f"has {has}, which is no known form. Use fields or map to give it {known}."
        )
    return None


def _read_token_ids(row: Row) -> LanguageModelSample:
    """Read a row that is tokenized already. A token is trained on if every mask allows it."""
    ids = np.asarray(row["input_ids"])
    if ids.ndim != 1 or ids.dtype.kind not in "iu" or ids.min() < 0:
        raise SamplingError(
            f"input_ids is {short_repr(row['input_ids'])}. Give a flat list of token ids."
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
        for begin, end in normalize_spans("loss_spans", row["loss_spans"], len(ids)):
            trained[begin:end] = True
    for key in MASK_COLUMNS:
        if row.get(key) is not None:
            trained &= per_token(key) != 0
    if row.get("labels") is not None:
        labels = per_token("labels")
        if ((labels != ids) & (labels != IGNORE_INDEX)).any():
            raise SamplingError("labels differ from input_ids. Give them unshifted, -100 to mask.")
        trained &= labels != IGNORE_INDEX
    if row.get("attention_mask") is not None:
        is_real = per_token("attention_mask") != 0
        ids, trained = ids[is_real], trained[is_real]
    return LanguageModelSample(ids.astype(np.int64), loss_spans=mask_to_spans(trained))


def _find_shared_prompt(row: Row, answers: list[str]) -> str:
    """Return the prompt of a pair that has no prompt column: the start that both texts share."""
    shared = commonprefix([answer[:-1] for answer in answers])
    # The prompt ends before the word in which the texts part, and before the space ahead of it.
    unfinished = re.match(r"\w*[^\S\n]*", shared[::-1])
    assert unfinished is not None
    prompt = shared[: len(shared) - unfinished.end()]
    if not prompt and not shared.isascii():
        # Some scripts put no spaces between their words.
        prompt = shared
    # Answers often begin alike, and another column's sentence is then the likelier prompt.
    others = (row[key] for key in row.keys() - {"chosen", "rejected", "system"})
    sentences = (
        text for text in others if isinstance(text, str) and re.search(r"\S\s|[?？]", text)
    )
    if not prompt or any(text.strip() not in prompt for text in sentences):
        raise _no_prompt_error()
    return prompt


def _make_completions(prompt: str, answers: list[str]) -> list[Completion]:
    """Return a document for each answer. A prompt that both of a pair repeat is used once."""
    if len(answers) > 1 and all(a.startswith(prompt) and a != prompt for a in answers):
        answers = [answer[len(prompt) :] for answer in answers]
    return [Completion(prompt, answer) for answer in answers]


def _append_answers(context: list[Turn] | None, answers: list[Any]) -> list[list[Turn]]:
    """Return one chat for each answer. A pair's are trained from the turn at which they differ."""
    chats, first_trained = [], []
    for answer in answers:
        turns = to_turns(answer, "assistant")
        if turns[0].role in ("system", "user"):
            # The answer is written out as a whole conversation, prompt included.
            chats.append(turns)
            first_trained.append(len(turns) - 1 if len(answers) == 1 else 0)
        elif context is None:
            raise _no_prompt_error()
        else:
            chats.append(context + turns)
            first_trained.append(len(context))
    if len(chats) > 1:
        shared = takewhile(lambda both: both[0] == both[1], zip(*chats, strict=False))
        parting = min(len(list(shared)), *(len(turns) - 1 for turns in chats))
        first_trained = [max(first, parting) for first in first_trained]
    return [
        [replace(turn, is_trained=False) for turn in turns[:first]] + turns[first:]
        for turns, first in zip(chats, first_trained, strict=True)
    ]


def _no_prompt_error() -> SamplingError:
    return SamplingError(
        "has chosen and rejected, but no prompt. Name its column in fields, or split it off in "
        "map. Two texts may also both begin with it, without as_chat and if fields leaves out "
        "the other texts."
    )


def _alpaca_prompt(row: Row) -> list[Turn]:
    """Return the turns of an Alpaca row that come before its answer."""
    turns = []
    for exchange in row["history"] if _has_value(row, "history") else ():
        if not (
            isinstance(exchange, list | tuple) and len(exchange) == 2 and _all_are(exchange, str)
        ):
            raise SamplingError(
                f"history is {short_repr(row['history'])}. Give a list of [question, answer] pairs."
            )
        turns += to_turns(exchange[0]) + to_turns(exchange[1], "assistant")
    texts = [_get_text(row, key) for key in ("instruction", "input") if _has_value(row, key)]
    return turns + to_turns("\n\n".join(texts))


def _system_turns(row: Row) -> list[Turn]:
    return [replace(turn, number=None) for turn in to_turns(row["system"], "system")]


def _has_unused_system(row: Row, document: Completion | Conversation) -> bool:
    """Return whether a row has a `system` text that is not in its document."""
    if not _has_value(row, "system"):
        return False
    if isinstance(document, Completion):
        return str(row["system"]).strip() not in document.prompt + document.answer
    return isinstance(row["system"], str) and row["system"].strip() not in document.turns[0].text


def _was_saved_from_table(row: Row) -> bool:
    """Return whether a row is from a table saved as JSON, whose user turns have null calls."""
    lists = (value for value in row.values() if isinstance(value, list))
    turns = (turn for value in lists for turn in value if isinstance(turn, Mapping))
    return any("tool_calls" in turn and turn.get("role") == "user" for turn in turns)


def _get_turns(row: Row, key: str) -> list[Turn]:
    if not isinstance(row[key], list | tuple):
        raise SamplingError(
            f"{key} is {short_repr(row[key])}, not a list of turns. Parse it in map."
        )
    return to_turns(row[key])


def _get_text(row: Row, key: str) -> str:
    if not isinstance(row[key], str):
        raise SamplingError(f"{key} is {short_repr(row[key])}, not a string. Convert it in map.")
    return str(row[key])


def _all_are(values: Sequence[Any], kind: Any) -> bool:
    return all(isinstance(value, kind) for value in values)


def _has_value(row: Row, key: str) -> bool:
    return row.get(key) is not None and not _is_empty(row[key])


def _is_empty(value: Any) -> bool:
    # NaN is how a table that went through pandas spells a missing text.
    if isinstance(value, float):
        return value != value
    return hasattr(value, "__len__") and not len(value)
