"""Conversations, and where the assistant speaks in the text that a chat template makes of one.

Many templates have no generation markers, so the turns are found by rendering instead.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any

from lightning_sampling.errors import SamplingError, brief
from lightning_sampling.lm.sample import Span

Turn = dict[str, Any]

_ROLES = {"human": "user", "observation": "tool", "function_response": "tool"}
_ROLES |= dict.fromkeys(("gpt", "chatgpt", "bot", "model", "function_call"), "assistant")
_STAND_IN = "\ue000stand-in\ue000"


@dataclass(frozen=True)
class Conversation:
    turns: list[Turn]
    trained_from: int = 0
    """The assistant's earlier turns are context only."""
    tools: list[Any] | None = None

    def trained_turns(self) -> list[int]:
        own = range(self.trained_from, len(self.turns))
        return [
            number
            for number in own
            if self.turns[number]["role"] == "assistant"
            and self.turns[number].get("weight") != 0
            and (self.turns[number]["content"] or self.turns[number].get("tool_calls"))
        ]


def to_turns(value: Any, role: str) -> list[Turn]:
    """Turns with role and content, or with from and value. A string is one turn of `role`."""
    if isinstance(value, str):
        return [{"role": role, "content": value}]
    turns = []
    for given in [value] if isinstance(value, Mapping) else value:
        turn = without_nulls(given) if isinstance(given, Mapping) else {}
        speaker = turn.pop("role", None) or turn.pop("from", None)
        has_content = isinstance(given, Mapping) and {"content", "value", "tool_calls"} & set(given)
        if not (isinstance(speaker, str) and has_content):
            raise SamplingError(
                f"{brief(given)} is not a turn. Give it role and content, or from and value."
            )
        content = turn.pop("content", None) or turn.pop("value", "")
        turns.append(
            {"role": _ROLES.get(speaker.lower(), speaker.lower()), "content": content, **turn}
        )
    return turns


def without_nulls(value: Any) -> Any:
    """Arrow gives every turn the keys of all turns, and templates test for a key's presence."""
    if isinstance(value, Mapping):
        return {key: without_nulls(own) for key, own in value.items() if own is not None}
    return [without_nulls(own) for own in value] if isinstance(value, list) else value


def assistant_text(chat: Conversation, tokenizer: Any) -> tuple[str, list[Span]]:
    """The rendered text, and the characters of each trained turn with its end token."""

    def render(turns: list[Turn], prompts: bool = False) -> str:
        return str(
            tokenizer.apply_chat_template(
                turns, tools=chat.tools, tokenize=False, add_generation_prompt=prompts
            )
        )

    text, spans = render(chat.turns), []
    for number in chat.trained_turns():
        before = render(chat.turns[:number], prompts=True) if number else None
        through = render(chat.turns[: number + 1]) if number + 1 < len(chat.turns) else text
        if "tool_calls" in (turn := chat.turns[number]) and turn["tool_calls"]:
            silent = {key: own for key, own in turn.items() if key != "tool_calls"}
            if render([*chat.turns[:number], silent]) == through:
                raise SamplingError(
                    f"the chat template leaves out the tool_calls of turn {number}. Use a template "
                    "with tools, or write the call into the turn's content."
                )
        if before and len(before) < len(through) and through.startswith(before):
            if text.startswith(through):
                spans.append((len(before), max(len(through.rstrip()), len(before) + 1)))
                continue
        # This template renders a turn differently once others follow it. Swap the turn's content,
        # and see what changes.
        swapped = [*chat.turns[:number], {**turn, "content": _STAND_IN}, *chat.turns[number + 1 :]]
        head, found, tail = render(swapped).partition(_STAND_IN)
        if not (found and text.endswith(tail)) or "tool_calls" in turn:
            raise SamplingError(
                f"the chat template hides where turn {number} lies. Give this source as input_ids "
                "with loss_spans, or use another template."
            )
        closing = re.match(rf"\s*(?:{_special_tokens(tokenizer)})", tail)
        end = len(text) - len(tail) + (closing.end() if closing else 0)
        spans.append((len(commonprefix([head, text])), end))
    return text, spans


def _special_tokens(tokenizer: Any) -> str:
    tokens = {*tokenizer.all_special_tokens, *tokenizer.get_added_vocab()}
    return "|".join(re.escape(own) for own in sorted(tokens, key=len, reverse=True) if own.strip())
