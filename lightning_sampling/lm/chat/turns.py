"""One form for conversations, whichever trainer or API wrote them.

>>> turn, = to_turns({"from": "gpt", "value": [{"type": "text", "text": "Hi"}], "train": False})
>>> turn.role, turn.parts, turn.is_trained
('assistant', ('Hi',), False)
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, count
from typing import Any

from lightning_sampling.errors import SamplingError, brief

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")

_CALL_ROLES = ("function_call", "tool_call")
_NAMES = {
    "system": ("developer",),
    "user": ("human", "prompter"),
    "assistant": ("gpt", "chatgpt", "bot", "chatbot", "model", "ai", "bing", "bard", *_CALL_ROLES),
    "tool": (
        "observation", "function", "function_response", "tool_response", "tool_result", "ipython",
        "environment",
    ),
}  # fmt: skip
_ROLES = {name: role for role, names in _NAMES.items() for name in names}
_TRAIN_MARKS = ("weight", "loss_weight", "train", "training", "loss", "step_loss_mask")
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_MEDIA_KEYS = ("url", "path", "source", "data")
_TEXT_PARTS = ("text", "input_text", "output_text")


@dataclass(frozen=True)
class Call:
    function: Mapping[str, Any]
    """`name`, the arguments as a mapping or as JSON text, and whatever else the row has."""
    envelope: Mapping[str, Any] | None = None
    """What the row has around `function`, unless it gave the call bare."""

    @property
    def name(self) -> str:
        return str(self.function["name"])

    @property
    def arguments_key(self) -> str:
        """Under a name that we do not know, they are the only mapping that a call has."""
        mappings = (key for key, value in self.function.items() if isinstance(value, Mapping))
        return next(
            chain(filter(self.function.__contains__, _ARGUMENT_KEYS), mappings), "arguments"
        )

    @property
    def arguments(self) -> Any:
        """Text that is no JSON, such as code, stays text."""
        given = self.function.get(self.arguments_key)
        return {} if given in (None, "") else decoded(given)


@dataclass(frozen=True)
class Turn:
    role: str
    parts: tuple[str, ...] = ()
    """Its text."""
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    result: Any = None
    """What a tool returned, where that is a mapping or a list. `parts` has it as JSON."""
    is_trained: bool = True
    speaker: str = field(default="", compare=False)
    """The role as the row names it."""
    extras: Mapping[str, Any] = field(default_factory=dict, compare=False)
    """Keys that only a template may understand."""
    given: Mapping[str, Any] | None = field(default=None, compare=False)
    """As the row has it, unless that is a string."""
    number: int | None = field(default=None, compare=False)
    """Its place in the conversation as given. A row's `system` has none."""

    @property
    def name(self) -> str:
        return "the row's system" if self.number is None else f"turn {self.number}"

    @property
    def text(self) -> str:
        return "".join(self.parts)

    @property
    def is_answer(self) -> bool:
        return self.role == "assistant" and bool(self.text or self.calls or self.reasoning)

    @property
    def is_written_call(self) -> bool:
        """ShareGPT writes a call as JSON in the text of a turn with a role of its own."""
        return self.speaker in _CALL_ROLES and not self.calls


@dataclass(frozen=True)
class Conversation:
    turns: Sequence[Turn]
    tools: Sequence[Mapping[str, Any]] = ()
    template_args: Mapping[str, Any] = field(default_factory=dict)


def to_turns(value: Any, role: str = "user") -> list[Turn]:
    """Turns with role and content, or with from and value. A string is one turn of `role`."""
    if isinstance(value, str):
        return [Turn(role, (value,), speaker=role)]
    return list(map(_turn, [value] if isinstance(value, Mapping) else value, count()))


def to_tools(value: Any) -> list[Mapping[str, Any]]:
    tools = _mappings(value)
    if tools is None:
        raise SamplingError(f"tools is {brief(value)}. Give a list of JSON schemas, or null.")
    return [without_nulls(tool) for tool in tools]


def with_real_calls(turns: Sequence[Turn]) -> list[Turn]:
    """Calls that are written as text become calls, and the results after them get their names."""
    result: list[Turn] = []
    unanswered: list[Call] = []
    for turn in turns:
        written = _mappings(turn.text) if turn.is_written_call else None
        if written and all(map(_has_name, written)):
            calls = tuple(Call(_call(call).function, {}) for call in written)
            last = result[-1] if result else None
            if last and last.role == "assistant" and last.is_trained == turn.is_trained:
                # Parallel calls are written as a turn each, after the text that leads up to them.
                turn = replace(result.pop(), reasoning=last.reasoning + turn.reasoning)
            else:
                turn = replace(turn, parts=())
            turn = replace(turn, calls=turn.calls + calls, speaker="assistant")
            unanswered = list(turn.calls)
        elif turn.role == "tool" and unanswered:
            turn = replace(turn, extras={"name": unanswered.pop(0).name, **turn.extras})
        result.append(turn)
    return result


def without_null_arguments(turn: Turn) -> Turn:
    calls = (replace(call, function=without_nulls(call.function)) for call in turn.calls)
    return replace(turn, calls=tuple(calls))


def without_nulls(value: Any) -> Any:
    """Arrow gives every mapping the keys of all, and templates test for a key's presence."""
    if isinstance(value, Mapping):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def _turn(given: Any, number: int) -> Turn:
    keys = _filled(given) if isinstance(given, Mapping) else {}
    speaker = keys.pop("role", None) or keys.pop("from", None)
    if not isinstance(speaker, str) or given.keys().isdisjoint(
        ("content", "value", "tool_calls", "function_call")
    ):
        raise SamplingError(
            f"{brief(given)} is not a turn. Give it role and content, or from and value."
        )
    speaker = speaker.lower()
    role = _ROLES.get(speaker, speaker)
    content = keys.pop("content", "")
    content = keys.pop("value", "") if content == "" else content
    if type(content) is str and not keys:
        return Turn(role, (content,), speaker=speaker, given=given, number=number)
    is_data = (role == "tool" or speaker in _CALL_ROLES) and _is_data(content)
    if is_data:
        content = without_nulls(content) if role == "tool" else content
    parts, thoughts = ([as_json(content)], []) if is_data else _parts(content)
    reasoning = next(filter(None, [keys.pop(key, "") for key in REASONING_KEYS]), "")
    if not isinstance(reasoning, str):
        raise SamplingError(f"the reasoning {brief(reasoning)} is not text. Convert it in map.")
    calls = _calls(keys.pop("tool_calls", None) or keys.pop("function_call", None))
    return Turn(
        role=role,
        parts=tuple(parts),
        reasoning=reasoning or "".join(thoughts),
        calls=calls,
        result=content if is_data and role == "tool" else None,
        is_trained=not (keys.get("masked") or any(keys.get(key) == 0 for key in _TRAIN_MARKS)),
        speaker=speaker,
        extras=without_nulls(keys),
        given=given,
        number=number,
    )


def _is_data(content: Any) -> bool:
    """A tool's result may be any JSON, so it is parts only where it is just as APIs write those."""
    if not isinstance(content, list | tuple):
        return isinstance(content, Mapping)
    return not content or not all(isinstance(item, Mapping) and _is_part(item) for item in content)


def _is_part(item: Mapping[str, Any]) -> bool:
    kind, keys = str(item.get("type")), _filled(item).keys() - {"type", "cache_control"}
    if kind in _TEXT_PARTS:
        return keys == {"text"}
    return any(medium in kind for medium in ("image", "audio", "video")) and (
        keys <= {kind, "image_url", *_MEDIA_KEYS}
    )


def _parts(content: Any) -> tuple[list[str], list[str]]:
    """The text and the reasoning."""
    texts, thoughts = list[str](), list[str]()
    for part in content if isinstance(content, list | tuple) else [content]:
        if isinstance(part, str | int | float):
            # NaN is how a table that went through pandas spells a missing text.
            texts.append(str(part) if part == part else "")
            continue
        keys = _filled(part) if isinstance(part, Mapping) else {}
        kind = keys.get("type", "text")
        text = next((keys[key] for key in ("text", kind, "content", "value") if key in keys), None)
        if kind not in (*_TEXT_PARTS, *REASONING_KEYS) or not isinstance(text, str):
            raise SamplingError(
                f"the content part {brief(part)} is not text, and lm trains on text alone. Remove "
                "such parts in map or such rows with filter, or use a collate_fn without lm."
            )
        (texts if kind in _TEXT_PARTS else thoughts).append(text)
    return texts, thoughts


def _calls(value: Any) -> tuple[Call, ...]:
    given = _mappings(value)
    if given is None or not all(map(_has_name, given)):
        raise SamplingError(
            f"tool_calls is {brief(value)}. Give a list of calls, each with a name and arguments."
        )
    return tuple(map(_call, given))


def _has_name(call: Mapping[str, Any]) -> bool:
    function = call.get("function") or call
    name = function.get("name") if isinstance(function, Mapping) else None
    return isinstance(name, str) and bool(name.strip())


def _call(given: Mapping[str, Any]) -> Call:
    keys = _filled(given)
    return Call(_filled(keys["function"]), keys) if "function" in keys else Call(keys)


def _mappings(value: Any) -> list[Mapping[str, Any]] | None:
    """None or one or several, any of which may be JSON text. None if it is anything else."""
    value = decoded(value) or []
    items = list(map(decoded, value if isinstance(value, list | tuple) else [value]))
    return items if all(isinstance(item, Mapping) for item in items) else None


def _filled(mapping: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in mapping.items() if value is not None}


def decoded(value: Any) -> Any:
    """What JSON text stands for, and anything else as it is."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError:
        return value


def as_json(value: Any) -> str:
    """As a template's `tojson` writes it."""
    return json.dumps(value, ensure_ascii=False)
