"""Declare and check the options under `lm`."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lightning_sampling.config.options import Options, choice, is_target, option, option_names

_OVERFLOW_RULES = ("split", "truncate", "truncate_left", "truncate_middle", "drop", "error")
_CHAT_OPTIONS = ("chat_template", "template_args", "stop_token")
_HINTS = {
    "max_seq_len": "Use max_length.",
    "truncation": "Use overflow.",
    "chat_template_kwargs": "Use template_args.",
    "as_chat": "Set it on a source.",
}
"""What to tell a user who sets an option that belongs to another trainer, or to a source."""


def _read_tokenizer(options: Options, key: str) -> Any:
    value = options.get(key)
    if isinstance(value, str | os.PathLike):
        return None if value == "none" else os.fspath(value)
    if not (callable(value) or is_target(value)):
        options.fail(key, "is no tokenizer. Give a name, a folder, an object or bytes.")
    return value


def _read_text_or_path(options: Options, key: str) -> str | None:
    value = options.get(key)
    return str(os.fspath(value)) if isinstance(value, os.PathLike) else options.text(key)


def _read_auto_or_flag(options: Options, key: str) -> bool | None:
    if not (options.get(key) == "auto" or isinstance(options.get(key), bool)):
        options.fail(key, "is not a choice. Use auto, true or false.")
    return None if options.get(key) == "auto" else options.flag(key)


@dataclass(frozen=True, kw_only=True)
class LanguageModelConfig:
    """The checked options under `lm`, which docs/options.md describes."""

    tokenizer: Any = option(_read_tokenizer)
    max_length: int = option(Options.whole, least=2)
    packing: str = choice("none", "concat", "best_fit")
    overflow: str | None = option(Options.choice, choices=_OVERFLOW_RULES)
    pad_id: int | None = option(Options.whole)
    pad_side: str = choice("right", "left")
    pad_to_multiple_of: int = option(Options.whole, 1, least=1)
    chat_template: str | None = option(_read_text_or_path)
    template_args: Mapping[str, Any] = option(
        Options.mapping, {}, example="{enable_thinking: false}"
    )
    stop_token: str | None = option(Options.text)
    varlen: bool | None = option(_read_auto_or_flag)
    """None stands for `auto`."""


def read_lm(module: Options, key: str) -> LanguageModelConfig:
    """Read the `lm` options under `key` of the module, and check that they go together."""
    options = Options(module.get(key), key, option_names(LanguageModelConfig), _HINTS)
    if "max_length" not in options:
        options.fail("max_length", "is not a length. Set the tokens per row, such as 2048.")
    lm = options.read(LanguageModelConfig)
    if lm.tokenizer in (None, "bytes"):
        given = filter(options.get, _CHAT_OPTIONS)
        options.refuse(given, "needs a transformers tokenizer. Set lm.tokenizer to one.")
    return lm
