"""Render messages with a chat template, so that the result is the same on any day."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from pathlib import Path
from typing import Any

from lightning_sampling.errors import SamplingError, describe_cause, short_repr

Message = dict[str, Any]

_DEFAULT_TODAY = "2025-01-01"
_DATE_CODES = "aAbBcdHIjmMpSUwWxXyYzZ"
_RESERVED_ARGS = (
    "messages", "conversation", "tools", "chat_template", "tokenize", "add_generation_prompt",
    "continue_final_message", "return_assistant_tokens_mask", "return_dict", "return_tensors",
)  # fmt: skip


@dataclass(frozen=True)
class Template:
    """The Jinja `source` of a chat template, with its tokenizer and its arguments."""

    tokenizer: Any
    source: str
    args: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, tokenizer: Any, source: str, args: Mapping[str, Any]) -> "Template":
        """Return a template whose `strftime_now` gives `args["today"]`, or else a fixed date."""
        if "strftime_now" in source:
            source = _make_date_macro(_read_today(args)) + source
        return cls(tokenizer, source, args)

    @property
    def makes_up_the_date(self) -> bool:
        """Whether the template prints a date that the user has not chosen."""
        return "strftime_now" in self.source and not self.args.keys() & {"today", "date_string"}

    @property
    def variables(self) -> set[str]:
        """The names that the template reads, and that its arguments may set."""
        from jinja2 import Environment, meta

        # Only transformers knows this tag, which reads nothing.
        source = re.sub(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}", "", self.source)
        syntax = Environment(extensions=["jinja2.ext.loopcontrols"]).parse(source)
        names = meta.find_undeclared_variables(syntax) - {*_RESERVED_ARGS, "raise_exception"}
        return names | ({"today"} if "strftime_now" in source else set())

    def render(
        self, messages: list[Message], tools: Sequence[Any] = (), *, generation_prompt: bool = False
    ) -> str:
        """Return the text of some messages, and raise if the template refuses them."""
        options = {
            **self.args,
            "tools": list(tools) or None,
            "add_generation_prompt": generation_prompt,
        }
        try:
            return str(
                self.tokenizer.apply_chat_template(
                    messages, chat_template=self.source, tokenize=False, **options
                )
            )
        except ImportError:
            raise
        except Exception as error:
            raise SamplingError(
                f"the chat template refuses this conversation ({describe_cause(error)}). Reshape "
                "such rows in map, leave them out with filter, or set another lm.chat_template."
            ) from error

    def check_syntax(self) -> None:
        """Raise if the source is not valid Jinja."""
        try:
            self.render([{"role": "user", "content": "?"}])
        except SamplingError as error:
            if hasattr(error.__cause__, "lineno"):
                raise SamplingError(
                    "lm.chat_template: is not valid Jinja "
                    f"({describe_cause(error.__cause__ or error)}). Mend the template."
                ) from error

    def try_render(
        self, messages: list[Message], tools: Sequence[Any] = (), *, generation_prompt: bool = False
    ) -> str:
        """Return the text of some messages, or an empty string if the template refuses them."""
        try:
            return self.render(messages, tools, generation_prompt=generation_prompt)
        except SamplingError:
            return ""


def read_template(value: str) -> str:
    """Return the source that `lm.chat_template` gives, as text or as the path of a file."""
    if re.search(r"\{[{%]", value):
        return value
    if value.endswith(".json"):
        raise SamplingError(
            f"lm.chat_template: {value} is JSON. Save its chat_template as a .jinja file."
        )
    try:
        return Path(value).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise SamplingError(
            f"lm.chat_template: {short_repr(value)} is neither a Jinja template nor a file that "
            f"can be read ({describe_cause(error)}). Give the template's text, or the path of a "
            "UTF-8 file."
        ) from error


def check_template_args(args: Any, where: str) -> None:
    """Raise unless `args` is a mapping that sets none of the variables that we pass ourselves."""
    if not (isinstance(args, Mapping) and all(isinstance(key, str) for key in args)):
        raise SamplingError(
            f"{where}: {short_repr(args)} is not a mapping. Write key: value pairs."
        )
    for key, value in args.items():
        if key in _RESERVED_ARGS:
            fix = "Give each row a tools column" if key == "tools" else "Remove it"
            raise SamplingError(
                f"{where}.{key}: {short_repr(value)} is not for the template's arguments to set. "
                f"{fix}."
            )


def _read_today(args: Mapping[str, Any]) -> date:
    try:
        return date.fromisoformat(str(args.get("today") or _DEFAULT_TODAY))
    except ValueError:
        raise SamplingError(
            f"lm.template_args.today: {short_repr(args['today'])} is no date. Write it as "
            "2025-12-31."
        ) from None


def _make_date_macro(today: date) -> str:
    """Return a Jinja macro that shadows transformers' `strftime_now`, and formats `today`.

    It has to be a macro, since a template can be passed only data.
    """
    codes = {f"%{code}": today.strftime(f"%{code}") for code in _DATE_CODES}
    codes |= {"%F": today.isoformat(), "%T": "00:00:00", "%e": f"{today.day:2}"}
    codes |= {"%-d": str(today.day), "%-m": str(today.month)}
    filters = "".join(f" | replace('{code}', {json.dumps(text)})" for code, text in codes.items())
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n"
