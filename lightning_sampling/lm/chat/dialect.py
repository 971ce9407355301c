"""How a template wants its messages, found by letting it render small ones.

Where a template takes several spellings, a row keeps its own.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import product
from typing import Any, Literal

from lightning_sampling.errors import SamplingError, brief
from lightning_sampling.lm.chat.template import Message, Template
from lightning_sampling.lm.chat.turns import REASONING_KEYS, Call, Conversation, Turn, as_json

Kind = Literal["text", "reasoning", "call", "schema"]
Mark = Callable[[int | None, Kind, str], str]
"""Gets a turn's index (None for a tool's schema) and a passage of it. Gives the text to render."""

QUESTION, ANSWER = Turn("user", ("7001",)), Turn("assistant", ("7002",))
FOLLOW_UP, RESULT = Turn("user", ("7003",)), Turn("tool", ("7004",))
CALL = Turn("assistant", calls=(Call({"name": "f7005", "arguments": {"k7006": "7007"}}, {}),))
_SCHEMA = {
    "name": "f7005",
    "description": "7008",
    "parameters": {
        "type": "object",
        "properties": {"k7006": {"type": "string", "description": "7009"}},
        "required": ["k7006"],
    },
}
_NATIVE_ROLES = ("ipython", "environment", "function")
"""What some models call `tool`, under templates that print any role."""
_THINK, END_THINK = "<think>", "</think>"


def unmarked(turn: int | None, kind: Kind, text: str) -> str:
    return text


class Dialect:
    """`has_tools` is whether the conversations come with schemas, which some calls need."""

    def __init__(self, template: Template, has_tools: bool) -> None:
        self.template, self._has_tools = template, has_tools
        self._knows_role: dict[str, bool] = {}

    def messages(self, turns: Sequence[Turn], mark: Mark = unmarked) -> list[Message]:
        messages = [self._message(turn, index, mark) for index, turn in enumerate(turns)]
        has_calls = any(turn.calls for turn in turns)
        return _with_ids(messages) if has_calls and self._needs_ids else messages

    def tools(self, tools: Sequence[Mapping[str, Any]], mark: Mark = unmarked) -> list[Any]:
        spelled = []
        for tool in tools:
            function = tool.get("function", tool)
            if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
                spelled.append(tool)
                continue
            function = {**function, "name": mark(None, "schema", function["name"])}
            is_nested = "function" in tool
            if _choose(is_nested, self._schema_shapes):
                spelled.append(
                    {**(tool if is_nested else {"type": "function"}), "function": function}
                )
            else:
                spelled.append(function)
        return spelled

    def sample(self, *turns: Turn) -> str:
        """What the template makes of some turns, or no text if it refuses them."""
        return self._attempt(self.messages(turns))

    @property
    def has_calls(self) -> bool:
        return bool(self._call_spellings)

    @cached_property
    def thinks_beside_calls(self) -> bool:
        """Whether the text before a call is reasoning here: shown at first, and dropped later."""
        return "7010" in self.sample(QUESTION, replace(CALL, parts=("7010",)))

    def _message(self, turn: Turn, index: int, mark: Mark) -> Message:
        is_assistant = turn.role == "assistant"
        parts = turn.parts if len(turn.parts) > 1 and self._joins_parts(turn) else (turn.text,)
        reasoning = turn.reasoning
        if is_assistant and not reasoning and END_THINK in parts[0] and self._wants_thinking_apart:
            thought, _, answer = parts[0].partition(END_THINK)
            reasoning, parts = thought.replace(_THINK, "", 1).strip(), (answer.lstrip(), *parts[1:])
        reasoning = reasoning and mark(index, "reasoning", reasoning)

        content: Any
        if turn.result is not None and self._takes_data:
            content = turn.result
        elif len(parts) > 1 or self._needs_parts:
            content = _as_parts([_marked_text(part, index, mark, is_assistant) for part in parts])
        else:
            content = _marked_text(parts[0], index, mark, is_assistant)
        message = {"role": self._role(turn), "content": content, **turn.extras}
        if turn.calls:
            names = [mark(index, "call", call.name) for call in turn.calls]
            message["tool_calls"] = list(map(self._call, turn.calls, names))
        return message | dict.fromkeys(REASONING_KEYS, reasoning) if reasoning else message

    def _call(self, call: Call, name: str) -> Message:
        if self.has_calls:
            return _spell(call, name, *self._spelling(call))
        # The template may have a spelling of its own, which the row then has too.
        function = {**call.function, "name": name}
        return function if call.envelope is None else {**call.envelope, "function": function}

    def _spelling(self, call: Call) -> tuple[bool, bool]:
        """Whether the call is nested under `function`, and whether its arguments are text."""
        shapes = [is_nested for is_nested, _ in self._call_spellings]
        is_nested = _choose(call.envelope is not None, shapes)
        forms = [as_text for shape, as_text in self._call_spellings if shape == is_nested]
        as_text = _choose(isinstance(call.function.get(call.arguments_key), str), forms)
        if not as_text and not isinstance(call.arguments, Mapping):
            raise SamplingError(
                f"the arguments of the call to {call.name} are {brief(call.arguments)}, and the "
                "chat template needs a JSON object. Mend them in map, or use filter."
            )
        return is_nested, as_text

    @cached_property
    def _call_spellings(self) -> list[tuple[bool, bool]]:
        arguments = CALL.calls[0].arguments
        # What a template makes of the wrong one: Python's notation, or JSON inside JSON.
        garbled = repr(arguments), repr(as_json(arguments)), as_json(as_json(arguments))
        rendered = {}
        for spelling in product((True, False), (False, True)):
            text = self._attempt(_with_ids(self._round_trip(*spelling)[:2]))
            if "f7005" in text and "7007" in text and not any(wrong in text for wrong in garbled):
                rendered[spelling] = text
        # A template may also print text as it is, in the place of its own notation.
        return [
            (is_nested, as_text)
            for (is_nested, as_text), text in rendered.items()
            if text == rendered.get((is_nested, False), text)
        ]

    @cached_property
    def _needs_ids(self) -> bool:
        if not self.has_calls:
            return False
        messages = self._round_trip(*self._call_spellings[0])
        return not self._attempt(messages) and bool(self._attempt(_with_ids(messages)))

    @cached_property
    def _schema_shapes(self) -> list[bool]:
        """Whether a schema may be nested under `function`, or bare, or either."""
        shapes = {True: {"type": "function", "function": _SCHEMA}, False: _SCHEMA}
        messages = self.messages([QUESTION, ANSWER])
        return [
            is_nested
            for is_nested, tool in shapes.items()
            if _SCHEMA["name"] in self.template.attempt(messages, [tool])  # type: ignore[operator]
        ]

    @cached_property
    def _needs_parts(self) -> bool:
        return not self._shows(lambda text: text) and self._takes_parts

    def _joins_parts(self, turn: Turn) -> bool:
        return turn.role in ("user", "assistant") and self._takes_parts

    @cached_property
    def _takes_parts(self) -> bool:
        return self._shows(lambda text: _as_parts([text]))

    def _shows(self, content: Callable[[str], Any]) -> bool:
        turns = QUESTION, ANSWER
        text = self.template.attempt([{"role": t.role, "content": content(t.text)} for t in turns])
        return all(turn.text in text and f"{turn.text!r}}}" not in text for turn in turns) and (
            f"{as_json(ANSWER.text)}}}]" not in text
        )

    @cached_property
    def _takes_data(self) -> bool:
        """Whether a tool's result may be a mapping."""
        result = {"k7011": "7012"}
        opening = self.messages([QUESTION, CALL if self.has_calls else ANSWER, RESULT])
        text = self._attempt([*opening[:2], {**opening[2], "content": result}])
        return "7012" in text and repr(result) not in text

    @cached_property
    def _wants_thinking_apart(self) -> bool:
        """Whether thinking inside the text would follow an empty block of the template's own."""
        inline = self._plain(replace(ANSWER, parts=(f"{_THINK}7013{END_THINK}{ANSWER.text}",)))
        keyed = self._plain(ANSWER) | dict.fromkeys(REASONING_KEYS, "7013")
        inside, apart = (
            self._attempt([self._plain(QUESTION), answer]) for answer in (inline, keyed)
        )
        return "7013" in apart and inside.count(END_THINK) > apart.count(END_THINK) > 0

    def _role(self, turn: Turn) -> str:
        """The row's own name for a role, where the template knows that name."""
        name = turn.speaker
        if turn.role == "assistant" or name in ("", turn.role):
            return turn.role
        if name not in self._knows_role:
            question, answer, result = map(self._plain, (QUESTION, ANSWER, RESULT))
            spoken = result | {"role": name, "name": CALL.calls[0].name}
            samples = {"system": [spoken, question], "user": [spoken]}
            text = self.template.attempt(samples.get(turn.role, [question, answer, spoken]))
            is_named = name in _NATIVE_ROLES or re.search(f"['\"]{name}['\"]", self.template.source)
            self._knows_role[name] = bool(is_named) and RESULT.text in text
        return name if self._knows_role[name] else turn.role

    def _round_trip(self, is_nested: bool, as_text: bool) -> list[Message]:
        messages = list(map(self._plain, (QUESTION, CALL, RESULT)))
        messages[1]["tool_calls"] = [_spell(c, c.name, is_nested, as_text) for c in CALL.calls]
        return messages

    def _plain(self, turn: Turn) -> Message:
        content = _as_parts([turn.text]) if self._needs_parts else turn.text
        return {"role": turn.role, "content": content}

    def _attempt(self, messages: list[Message]) -> str:
        schemas = [{"type": "function", "function": _SCHEMA}] if self._has_tools else []
        return self.template.attempt(messages, self.tools(schemas))


def schema_texts(chat: Conversation) -> list[str]:
    """What any rendering of the tools would show: what they do, and their parameters' names."""
    texts = []
    for tool in chat.tools:
        function = tool["function"] if isinstance(tool.get("function"), Mapping) else tool
        parameters = function.get("parameters")
        names = parameters.get("properties") if isinstance(parameters, Mapping) else None
        texts += [function.get("description") or "", *(names or ())]
    return list(map(str, texts))


def _choose(given: bool, taken: Sequence[bool]) -> bool:
    return given if given in taken or not taken else taken[0]


def _as_parts(texts: list[str]) -> list[dict[str, str]]:
    return [{"type": "text", "text": text} for text in texts]


def _marked_text(text: str, index: int, mark: Mark, may_think: bool) -> str:
    """Many templates take thinking out of the text, so it is a passage of its own."""
    if not (may_think and END_THINK in text):
        return mark(index, "text", text)
    thinking, _, answer = text.rpartition(END_THINK)
    before, opening, thought = thinking.rpartition(_THINK)
    passages = mark(index, "reasoning", before), opening, mark(index, "reasoning", thought)
    return "".join(passages) + END_THINK + mark(index, "text", answer)


def _spell(call: Call, name: str, is_nested: bool, as_text: bool) -> Message:
    given = call.function.get(call.arguments_key)
    text = given if isinstance(given, str) and given else as_json(call.arguments)
    renamed = {call.arguments_key: "arguments"}
    function = {renamed.get(key, key): value for key, value in call.function.items()}
    function |= {"name": name, "arguments": text if as_text else call.arguments}
    if not is_nested:
        return function | {
            key: value for key, value in (call.envelope or {}).items() if key == "id"
        }
    envelope = call.envelope or {
        key: function.pop(key) for key in ("id", "type") if key in function
    }
    return {**envelope, "type": "function", "function": function}


def _with_ids(messages: list[Message]) -> list[Message]:
    """Number the calls, in the nine characters that the strictest templates ask for."""
    numbered, unanswered, count = [], [], 0
    for message in messages:
        if calls := message.get("tool_calls"):
            calls = [{"id": f"call{n:05}", **call} for n, call in enumerate(calls, count)]
            message, count = {**message, "tool_calls": calls}, count + len(calls)
            unanswered = [call["id"] for call in calls]
        elif message["role"] == "tool" and unanswered:
            message = {"tool_call_id": unanswered.pop(0), **message}
        numbered.append(message)
    return numbered
