"""Spell turns as the messages that a chat template wants.

Templates differ in how they take calls, schemas, content parts, reasoning and roles. Each of these
is found out by rendering a small probe conversation. Where a template takes several spellings, a
row keeps its own.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import product
from typing import Any, Literal

from lightning_sampling.errors import SamplingError, short_repr
from lightning_sampling.lm.chat.template import Message, Template
from lightning_sampling.lm.chat.turns import REASONING_KEYS, Call, Conversation, Turn, to_json

SegmentKind = Literal["text", "reasoning", "call", "schema"]
Mark = Callable[[int | None, SegmentKind, str], str]
"""Is called for each segment of a conversation, and returns the text to render in its place.

A segment is one text, reasoning, call name or schema name. The arguments are the index of its turn
(None for a schema), its kind and its text.
"""

# These are the turns of the probes. No template writes such numbers of its own accord.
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
"""Names that some models have for the role `tool`. Their templates print any role as given."""
_THINK, END_THINK = "<think>", "</think>"


def _no_mark(turn: int | None, kind: SegmentKind, text: str) -> str:
    return text


class MessageFormat:
    """The spellings that one template takes.

    `has_tools` is whether conversations come with schemas, which some templates need for a call.
    """

    def __init__(self, template: Template, has_tools: bool) -> None:
        self.template, self._has_tools = template, has_tools
        self._knows_role: dict[str, bool] = {}

    def messages(self, turns: Sequence[Turn], mark: Mark = _no_mark) -> list[Message]:
        """Return turns as messages for the template, with each segment passed through `mark`."""
        messages = [self._message(turn, index, mark) for index, turn in enumerate(turns)]
        has_calls = any(turn.calls for turn in turns)
        return _add_call_ids(messages) if has_calls and self._needs_ids else messages

    def tools(self, tools: Sequence[Mapping[str, Any]], mark: Mark = _no_mark) -> list[Any]:
        """Return tool schemas in the template's shape, with each name passed through `mark`."""
        spelled = []
        for tool in tools:
            function = tool.get("function", tool)
            if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
                spelled.append(tool)
                continue
            function = {**function, "name": mark(None, "schema", function["name"])}
            is_nested = "function" in tool
            if _choose_form(is_nested, self._schema_shapes):
                spelled.append(
                    {**(tool if is_nested else {"type": "function"}), "function": function}
                )
            else:
                spelled.append(function)
        return spelled

    def probe(self, *turns: Turn) -> str:
        """Return the text of some turns, or an empty string if the template refuses them."""
        return self._try_render(self.messages(turns))

    @property
    def renders_calls(self) -> bool:
        """Whether the template renders tool calls in any spelling that we know."""
        return bool(self._call_spellings)

    @cached_property
    def reasons_beside_calls(self) -> bool:
        """Whether the text before a call is reasoning: shown at first, and dropped later."""
        return "7010" in self.probe(QUESTION, replace(CALL, parts=("7010",)))

    def _message(self, turn: Turn, index: int, mark: Mark) -> Message:
        """Return a turn as a message in the form that the template takes, with its texts marked."""
        is_assistant = turn.role == "assistant"
        parts = turn.parts if len(turn.parts) > 1 and self._keeps_parts(turn) else (turn.text,)
        reasoning = turn.reasoning
        if is_assistant and not reasoning and END_THINK in parts[0] and self._needs_reasoning_key:
            thought, _, answer = parts[0].partition(END_THINK)
            reasoning, parts = thought.replace(_THINK, "", 1).strip(), (answer.lstrip(), *parts[1:])
        reasoning = reasoning and mark(index, "reasoning", reasoning)

        content: Any
        if turn.result is not None and self._takes_json_results:
            content = turn.result
        elif len(parts) > 1 or self._needs_parts:
            content = _to_parts([_mark_text(part, index, mark, is_assistant) for part in parts])
        else:
            content = _mark_text(parts[0], index, mark, is_assistant)
        message = {"role": self._choose_role(turn), "content": content, **turn.extras}
        if turn.calls:
            names = [mark(index, "call", call.name) for call in turn.calls]
            message["tool_calls"] = list(map(self._spell_call, turn.calls, names))
        if reasoning:
            message |= dict.fromkeys(REASONING_KEYS, reasoning)
        return message

    def _spell_call(self, call: Call, name: str) -> Message:
        if self.renders_calls:
            return _respell(call, name, *self._choose_spelling(call))
        # The template may have a spelling that we do not know, so the row's own is passed on.
        function = {**call.function, "name": name}
        return function if call.envelope is None else {**call.envelope, "function": function}

    def _choose_spelling(self, call: Call) -> tuple[bool, bool]:
        """Return whether to nest a call under `function`, and whether its arguments are text."""
        shapes = [is_nested for is_nested, _ in self._call_spellings]
        is_nested = _choose_form(call.envelope is not None, shapes)
        forms = [as_text for shape, as_text in self._call_spellings if shape == is_nested]
        as_text = _choose_form(isinstance(call.function.get(call.arguments_key), str), forms)
        if not as_text and not isinstance(call.arguments, Mapping):
            raise SamplingError(
                f"the arguments of the call to {call.name} are {short_repr(call.arguments)}, and "
                "the chat template needs a JSON object. Mend them in map, or use filter."
            )
        return is_nested, as_text

    @cached_property
    def _call_spellings(self) -> list[tuple[bool, bool]]:
        """The spellings of a call that render correctly, each as `(is_nested, as_text)`."""
        arguments = CALL.calls[0].arguments
        # Given the wrong spelling, a template prints Python's notation, or JSON inside JSON.
        garbled = repr(arguments), repr(to_json(arguments)), to_json(to_json(arguments))
        rendered = {}
        for spelling in product((True, False), (False, True)):
            text = self._try_render(_add_call_ids(self._call_probe(*spelling)[:2]))
            if "f7005" in text and "7007" in text and not any(wrong in text for wrong in garbled):
                rendered[spelling] = text
        # Text counts only if it renders as a mapping does. A template may just print it unparsed.
        return [
            (is_nested, as_text)
            for (is_nested, as_text), text in rendered.items()
            if text == rendered.get((is_nested, False), text)
        ]

    @cached_property
    def _needs_ids(self) -> bool:
        """Whether the template refuses calls and results that have no ids."""
        if not self.renders_calls:
            return False
        messages = self._call_probe(*self._call_spellings[0])
        return not self._try_render(messages) and bool(self._try_render(_add_call_ids(messages)))

    @cached_property
    def _schema_shapes(self) -> list[bool]:
        """The shapes of a schema that render: True for nested under `function`, False for bare."""
        shapes = {True: {"type": "function", "function": _SCHEMA}, False: _SCHEMA}
        messages = self.messages([QUESTION, ANSWER])
        return [
            is_nested
            for is_nested, tool in shapes.items()
            if _SCHEMA["name"] in self.template.try_render(messages, [tool])  # type: ignore[operator]
        ]

    @cached_property
    def _needs_parts(self) -> bool:
        """Whether content must be a list of parts, and cannot be a string."""
        return not self._shows_content(lambda text: text) and self._takes_parts

    def _keeps_parts(self, turn: Turn) -> bool:
        return turn.role in ("user", "assistant") and self._takes_parts

    @cached_property
    def _takes_parts(self) -> bool:
        """Whether content may be a list of parts."""
        return self._shows_content(lambda text: _to_parts([text]))

    def _shows_content(self, content: Callable[[str], Any]) -> bool:
        """Return whether texts are rendered cleanly when `content` makes their content."""
        turns = QUESTION, ANSWER
        text = self.template.try_render(
            [{"role": t.role, "content": content(t.text)} for t in turns]
        )
        # A template that expects a string prints a list of parts as Python or as JSON.
        printed_parts = [*(f"{turn.text!r}}}" for turn in turns), f"{to_json(ANSWER.text)}}}]"]
        is_garbled = any(ending in text for ending in printed_parts)
        return all(turn.text in text for turn in turns) and not is_garbled

    @cached_property
    def _takes_json_results(self) -> bool:
        """Whether a tool's result may be a mapping."""
        result = {"k7011": "7012"}
        opening = self.messages([QUESTION, CALL if self.renders_calls else ANSWER, RESULT])
        text = self._try_render([*opening[:2], {**opening[2], "content": result}])
        return "7012" in text and repr(result) not in text

    @cached_property
    def _needs_reasoning_key(self) -> bool:
        """Whether inline thinking would follow an empty `<think>` block of the template's own."""
        inline = self._plain_message(
            replace(ANSWER, parts=(f"{_THINK}7013{END_THINK}{ANSWER.text}",))
        )
        keyed = self._plain_message(ANSWER) | dict.fromkeys(REASONING_KEYS, "7013")
        inside, apart = (
            self._try_render([self._plain_message(QUESTION), answer]) for answer in (inline, keyed)
        )
        return "7013" in apart and inside.count(END_THINK) > apart.count(END_THINK) > 0

    def _choose_role(self, turn: Turn) -> str:
        """Return the row's own name for a role if the template knows it, and else the usual one."""
        name = turn.speaker
        if turn.role == "assistant" or name in ("", turn.role):
            return turn.role
        if name not in self._knows_role:
            question, answer, result = map(self._plain_message, (QUESTION, ANSWER, RESULT))
            spoken = result | {"role": name, "name": CALL.calls[0].name}
            probes = {"system": [spoken, question], "user": [spoken]}
            text = self.template.try_render(probes.get(turn.role, [question, answer, spoken]))
            is_named = name in _NATIVE_ROLES or re.search(f"['\"]{name}['\"]", self.template.source)
            self._knows_role[name] = bool(is_named) and RESULT.text in text
        return name if self._knows_role[name] else turn.role

    def _call_probe(self, is_nested: bool, as_text: bool) -> list[Message]:
        """Return the messages of a question, a call in this spelling, and its result."""
        messages = list(map(self._plain_message, (QUESTION, CALL, RESULT)))
        messages[1]["tool_calls"] = [_respell(c, c.name, is_nested, as_text) for c in CALL.calls]
        return messages

    def _plain_message(self, turn: Turn) -> Message:
        content = _to_parts([turn.text]) if self._needs_parts else turn.text
        return {"role": turn.role, "content": content}

    def _try_render(self, messages: list[Message]) -> str:
        schemas = [{"type": "function", "function": _SCHEMA}] if self._has_tools else []
        return self.template.try_render(messages, self.tools(schemas))


def schema_texts(chat: Conversation) -> list[str]:
    """Return what any rendering of the tools would show: descriptions and parameter names."""
    texts = []
    for tool in chat.tools:
        function = tool["function"] if isinstance(tool.get("function"), Mapping) else tool
        parameters = function.get("parameters")
        names = parameters.get("properties") if isinstance(parameters, Mapping) else None
        texts += [function.get("description") or "", *(names or ())]
    return list(map(str, texts))


def _choose_form(given: bool, accepted: Sequence[bool]) -> bool:
    """Return the row's form of a call or schema, unless the template accepts only the other."""
    return given if given in accepted or not accepted else accepted[0]


def _to_parts(texts: list[str]) -> list[dict[str, str]]:
    return [{"type": "text", "text": text} for text in texts]


def _mark_text(text: str, index: int, mark: Mark, may_think: bool) -> str:
    """Mark a text. Many templates remove inline thinking, so that is a segment of its own."""
    if not (may_think and END_THINK in text):
        return mark(index, "text", text)
    thinking, _, answer = text.rpartition(END_THINK)
    before, opening, thought = thinking.rpartition(_THINK)
    segments = mark(index, "reasoning", before), opening, mark(index, "reasoning", thought)
    return "".join(segments) + END_THINK + mark(index, "text", answer)


def _respell(call: Call, name: str, is_nested: bool, as_text: bool) -> Message:
    """Return a call under `name`, nested or bare, with its arguments as text or as a mapping."""
    given = call.function.get(call.arguments_key)
    text = given if isinstance(given, str) and given else to_json(call.arguments)
    renamed = {call.arguments_key: "arguments"}
    function = {renamed.get(key, key): value for key, value in call.function.items()}
    function |= {"name": name, "arguments": text if as_text else call.arguments}
    if not is_nested:
        if call.envelope and "id" in call.envelope:
            function["id"] = call.envelope["id"]
        return function
    envelope = call.envelope or {
        key: function.pop(key) for key in ("id", "type") if key in function
    }
    return {**envelope, "type": "function", "function": function}


def _add_call_ids(messages: list[Message]) -> list[Message]:
    """Give calls and results the ids that they lack, of nine characters as some templates need."""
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
