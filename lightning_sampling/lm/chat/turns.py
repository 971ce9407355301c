"""Read conversations into one form, whichever trainer or API wrote them.

>>> turn, = to_turns({"from": "gpt", "value": [{"type": "text", "text": "Hi"}], "train": False})
>>> turn.role, turn.parts, turn.is_trained
('assistant', ('Hi',), False)
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, count
from typing import Any

from lightning_sampling.errors import SamplingError, short_repr

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")

_CALL_ROLES = ("function_call", "tool_call")
_ROLE_ALIASES = {
    "system": ("developer",),
    "user": ("human", "prompter"),
    "assistant": ("gpt", "chatgpt", "bot", "chatbot", "model", "ai", "bing", "bard", *_CALL_ROLES),
    "tool": (
        "observation", "function", "function_response", "tool_response", "tool_result", "ipython",
        "environment",
    ),
}  # fmt: skip
_ROLES = {name: role for role, names in _ROLE_ALIASES.items() for name in names}
TRAIN_KEYS = ("weight", "loss_weight", "train", "training", "loss", "step_loss_mask")
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_MEDIA_KEYS = ("url", "path", "source", "data")
_CALL_PARTS = (*_CALL_ROLES, "tool_use")
_TEXT_PARTS = ("text", "input_text", "output_text")


@dataclass(frozen=True)
class Call:
    """A call to a tool, in the spelling that its row gave."""

    function: Mapping[str, Any]
    """The `name`, the arguments as a mapping or as JSON text, and any other keys of the row."""
    envelope: Mapping[str, Any] | None = None
    """The mapping that held `function`, with keys such as `id`, or None for a bare call."""

    @property
    def name(self) -> str:
        return str(self.function["name"])

    @property
    def arguments_key(self) -> str:
        """The key of the arguments: a known name, or else the first key that holds a mapping."""
        mappings = (key for key, value in self.function.items() if isinstance(value, Mapping))
        known = (key for key in _ARGUMENT_KEYS if key in self.function)
        return next(chain(known, mappings), "arguments")

    @property
    def arguments(self) -> Any:
        """The parsed arguments. Text that is not JSON, such as code, stays text."""
        given = self.function.get(self.arguments_key)
        return {} if given in (None, "") else parse_json(given)


@dataclass(frozen=True)
class Turn:
    """One message of a conversation. Known aliases of a `role` are replaced by the usual name."""

    role: str
    parts: tuple[str, ...] = ()
    """The turn's text, in the content parts that the row gave."""
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    call_parts: tuple[str, ...] = ()
    """The calls that the row gave as content parts, each as JSON text."""
    result: Any = None
    """What a tool returned, where that is a mapping or a list. `parts` has it as JSON."""
    is_trained: bool = True
    speaker: str = field(default="", compare=False)
    """The role as the row names it."""
    extras: Mapping[str, Any] = field(default_factory=dict, compare=False)
    """Keys that only a template may understand."""
    given: Mapping[str, Any] | None = field(default=None, compare=False)
    """The turn as the row has it, or None if that was a string."""
    number: int | None = field(default=None, compare=False)
    """The turn's position in the row's conversation, or None for the row's `system` column."""

    @property
    def name(self) -> str:
        """The words by which an error refers to this turn."""
        return "the row's system" if self.number is None else f"turn {self.number}"

    @property
    def text(self) -> str:
        return "".join(self.parts)

    @property
    def is_answer(self) -> bool:
        """Whether this is a turn of the assistant that is not empty."""
        return self.role == "assistant" and bool(
            self.text or self.calls or self.call_parts or self.reasoning
        )

    @property
    def is_written_call(self) -> bool:
        """Whether this is a call in ShareGPT's form: JSON text, under a role of its own."""
        return self.speaker in _CALL_ROLES and not self.calls


@dataclass(frozen=True)
class Conversation:
    """Some turns, with the tools' schemas and the row's own arguments for the template."""

    turns: Sequence[Turn]
    tools: Sequence[Mapping[str, Any]] = ()
    template_args: Mapping[str, Any] = field(default_factory=dict)


def to_turns(value: Any, role: str = "user") -> list[Turn]:
    """Read turns with role and content, or from and value. A string is one turn of `role`."""
    if isinstance(value, str):
        return [Turn(role, (value,), speaker=role)]
    given = chain.from_iterable(
        map(_split_off_results, [value] if isinstance(value, Mapping) else value)
    )
    return list(map(_read_turn, given, count()))


def to_tools(
    value: Any, *, drops_nulls: bool, drops_nulls_in_text: bool
) -> list[Mapping[str, Any]]:
    """Read a row's tool schemas, which may be JSON text, with or without their nulls."""
    tools = _to_mappings(value)
    if tools is None:
        raise SamplingError(f"tools is {short_repr(value)}. Give a list of JSON schemas, or null.")
    items = value if isinstance(value, list | tuple) else [value]
    is_text = any(isinstance(item, str) for item in items)
    return without_nulls(tools) if (drops_nulls_in_text if is_text else drops_nulls) else tools


def wrap_schema(tool: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return a function's schema in the standard form, which servers give a template.

    >>> wrap_schema({"name": "tide"})
    {'type': 'function', 'function': {'name': 'tide'}}
    """
    if "function" in tool:
        return tool if "type" in tool else {"type": "function", **tool}
    if not isinstance(tool.get("name"), str) or tool.get("type", "function") != "function":
        return tool
    return {"type": "function", "function": {k: v for k, v in tool.items() if k != "type"}}


def write_call_parts(turn: Turn) -> Turn:
    """Return a turn whose calls in content parts are lines of its text."""
    if not turn.call_parts:
        return turn
    text = "\n".join(filter(None, (turn.text, *turn.call_parts)))
    return replace(turn, parts=(text,), call_parts=())


def parse_written_calls(turns: Sequence[Turn]) -> list[Turn]:
    """Turn calls that are written as text into real calls, and name the results that follow."""
    result: list[Turn] = []
    unanswered: list[Call] = []
    for turn in turns:
        written = _to_mappings(turn.text) if turn.is_written_call else None
        if written and all(map(_has_name, written)):
            calls = tuple(Call(_read_call(call).function, {}) for call in written)
            last = result[-1] if result else None
            if last and last.role == "assistant" and last.is_trained == turn.is_trained:
                # Parallel calls are written as a turn each, after the text that leads up to them.
                turn = replace(result.pop(), reasoning=last.reasoning + turn.reasoning)
            else:
                turn = replace(turn, parts=())
            turn = replace(turn, calls=turn.calls + calls, speaker="assistant")
            unanswered = list(turn.calls)
        elif turn.call_parts:
            given = (call for part in turn.call_parts for call in _read_calls(part))
            calls = tuple(Call(call.function, call.envelope or {}) for call in given)
            turn, unanswered = replace(turn, calls=turn.calls + calls, call_parts=()), list(calls)
        elif turn.role == "tool" and unanswered:
            turn = replace(turn, extras={"name": unanswered.pop(0).name, **turn.extras})
        result.append(turn)
    return result


def drop_null_arguments(turn: Turn) -> Turn:
    """Return a turn whose calls have no keys with null values."""
    calls = (replace(call, function=without_nulls(call.function)) for call in turn.calls)
    return replace(turn, calls=tuple(calls))


def drop_null_results(turn: Turn) -> Turn:
    """Return a turn whose tool's result has no keys with null values."""
    if turn.result is None:
        return turn
    result = without_nulls(turn.result)
    return replace(turn, result=result, parts=(to_json(result),))


def without_nulls(value: Any) -> Any:
    """Return nested data without the keys whose values are null.

    Arrow gives every mapping the keys of all, and templates test for the presence of a key.
    """
    if isinstance(value, Mapping):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def _split_off_results(given: Any) -> list[Any]:
    """Return a turn for each `tool_result` part of a turn, and then one for what is left."""
    content = given.get("content") if isinstance(given, Mapping) else None
    if not isinstance(content, list) or given.get("role") != "user":
        return [given]
    results, others = [], []
    for part in content:
        if isinstance(part, Mapping) and part.get("type") == "tool_result":
            keys = {"content": part.get("content") or "", "tool_call_id": part.get("tool_use_id")}
            results.append({"role": "tool", **keys})
        else:
            others.append(part)
    if not results:
        return [given]
    return [*results, {**given, "content": others}] if others else results


def _read_turn(given: Any, number: int) -> Turn:
    """Return one turn of a conversation, whichever trainer or API wrote it."""
    keys = _non_null(given) if isinstance(given, Mapping) else {}
    speaker = keys.pop("role", None) or keys.pop("from", None)
    if not isinstance(speaker, str) or given.keys().isdisjoint(
        ("content", "value", "tool_calls", "function_call")
    ):
        raise SamplingError(
            f"{short_repr(given)} is not a turn. Give it role and content, or from and value."
        )
    speaker = speaker.lower()
    role = _ROLES.get(speaker, speaker)
    content = keys.pop("content", "")
    content = keys.pop("value", "") if content == "" else content
    if type(content) is str and not keys:
        # Most turns are only text, and none of the work below would change them.
        return Turn(role, (content,), speaker=speaker, given=given, number=number)
    is_data = (role == "tool" or speaker in _CALL_ROLES) and _is_json_data(content)
    call_parts: list[str] = []
    if role == "assistant" and not is_data and isinstance(content, list | tuple):
        call_parts = [_read_call_part(part) for part in content if _is_call_part(part)]
        content = [part for part in content if not _is_call_part(part)]
    parts, thoughts = ([to_json(content)], []) if is_data else _read_parts(content)
    reasoning = next(filter(None, [keys.pop(key, "") for key in REASONING_KEYS]), "")
    if not isinstance(reasoning, str):
        raise SamplingError(
            f"the reasoning {short_repr(reasoning)} is not text. Convert it in map."
        )
    calls = _read_calls(keys.pop("tool_calls", None) or keys.pop("function_call", None))
    return Turn(
        role=role,
        parts=tuple(parts),
        reasoning=reasoning or "".join(thoughts),
        calls=calls,
        call_parts=tuple(call_parts),
        result=content if is_data and role == "tool" else None,
        is_trained=not (keys.get("masked") or any(keys.get(key) == 0 for key in TRAIN_KEYS)),
        speaker=speaker,
        extras=without_nulls(keys),
        given=given,
        number=number,
    )


def _is_json_data(content: Any) -> bool:
    """Return whether a turn's content is JSON data, and not text or content parts.

    A tool's result may be any JSON, so it counts as parts only if it is just as APIs write those.
    """
    if not isinstance(content, list | tuple):
        return isinstance(content, Mapping)
    return not content or not all(
        isinstance(item, Mapping) and _is_content_part(item) for item in content
    )


def _is_content_part(item: Mapping[str, Any]) -> bool:
    kind, keys = str(item.get("type")), _non_null(item).keys() - {"type", "cache_control"}
    if kind in _TEXT_PARTS:
        return keys == {"text"}
    return any(medium in kind for medium in ("image", "audio", "video")) and (
        keys <= {kind, "image_url", *_MEDIA_KEYS}
    )


def _is_call_part(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in _CALL_PARTS


def _read_call_part(part: Mapping[str, Any]) -> str:
    """Return the call in a content part as JSON text. The part holds it, or is that call."""
    keys = _non_null(part)
    kind = keys.pop("type")
    call = next((keys[key] for key in ("value", kind, "text", "content") if key in keys), keys)
    if not _read_calls(call):
        raise SamplingError(f"the content part {short_repr(part)} holds no call. Remove it in map.")
    return call if isinstance(call, str) else to_json(call)


def _read_parts(content: Any) -> tuple[list[str], list[str]]:
    """Return the parts of a turn's content that are text, and those that are reasoning."""
    texts, thoughts = list[str](), list[str]()
    for part in content if isinstance(content, list | tuple) else [content]:
        if isinstance(part, str | int | float):
            # NaN is how a table that went through pandas spells a missing text.
            texts.append(str(part) if part == part else "")
            continue
        keys = _non_null(part) if isinstance(part, Mapping) else {}
        kind = keys.get("type", "text")
        text = next((keys[key] for key in ("text", kind, "content", "value") if key in keys), None)
        if kind not in (*_TEXT_PARTS, *REASONING_KEYS) or not isinstance(text, str):
            raise SamplingError(
                f"the content part {short_repr(part)} is not text, and lm trains on text alone. "
                "Remove such parts in map or such rows with filter, or use a collate_fn without lm."
            )
        (texts if kind in _TEXT_PARTS else thoughts).append(text)
    return texts, thoughts


def _read_calls(value: Any) -> tuple[Call, ...]:
    given = _to_mappings(value)
    if given is None or not all(map(_has_name, given)):
        raise SamplingError(
            f"tool_calls is {short_repr(value)}. Give a list of calls, each with a name and "
            "arguments."
        )
    return tuple(map(_read_call, given))


def _has_name(call: Mapping[str, Any]) -> bool:
    function = call.get("function") or call
    name = function.get("name") if isinstance(function, Mapping) else None
    return isinstance(name, str) and bool(name.strip())


def _read_call(given: Mapping[str, Any]) -> Call:
    keys = _non_null(given)
    return Call(_non_null(keys["function"]), keys) if "function" in keys else Call(keys)


def _to_mappings(value: Any) -> list[Mapping[str, Any]] | None:
    """Read zero, one or several mappings, which may be JSON text. Return None for anything else."""
    value = parse_json(value) or []
    items = list(map(parse_json, value if isinstance(value, list | tuple) else [value]))
    return items if all(isinstance(item, Mapping) for item in items) else None


def _non_null(mapping: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in mapping.items() if value is not None}


def parse_json(value: Any) -> Any:
    """Return the value of JSON text, and anything else unchanged."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError:
        return value


def to_json(value: Any) -> str:
    """Return a value as JSON, the way a template's `tojson` writes it."""
    return json.dumps(value, ensure_ascii=False)
