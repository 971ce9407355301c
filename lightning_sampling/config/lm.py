"""Declare and check the options under `lm`, of the module and of a source."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from lightning_sampling.config.options import Options, choice, is_target, option, option_names
from lightning_sampling.errors import SamplingError

_PACKINGS = ("none", "concat", "best_fit")
_TRAINED_ANSWERS = ("all", "last")
_DROPPED_PARTS = ("reasoning", "tools")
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


def _read_names(options: Options, key: str) -> tuple[str, ...]:
    value = options.get(key)
    names = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(name, str) and name for name in names):
        options.fail(key, "is not a list of names. Write it as [first, second].")
    return tuple(dict.fromkeys(names))


def _read_dropped_parts(options: Options, key: str) -> tuple[str, ...]:
    if not set(names := _read_names(options, key)) <= set(_DROPPED_PARTS):
        options.fail(key, "is not a choice. Use reasoning, tools, or a list of both.")
    return names


@dataclass(frozen=True, kw_only=True)
class SourceLanguageModelConfig:
    """The options under a source's `lm`. None stands for the module's."""

    packing: str | None = option(Options.choice, choices=_PACKINGS)
    overflow: str | None = option(Options.choice, choices=_OVERFLOW_RULES)
    train_on: str | None = option(Options.choice, choices=_TRAINED_ANSWERS)


@dataclass(frozen=True, kw_only=True)
class LanguageModelConfig:
    """The checked options under `lm`, which docs/options.md describes."""

    tokenizer: Any = option(_read_tokenizer)
    max_length: int = option(Options.whole, least=2)
    packing: str = choice(*_PACKINGS)
    overflow: str | None = option(Options.choice, choices=_OVERFLOW_RULES)
    train_on: str = choice(*_TRAINED_ANSWERS)
    prompts_only: bool = option(Options.flag, False)
    keep: tuple[str, ...] = option(_read_names, ())
    keep_per_token: tuple[str, ...] = option(_read_names, ())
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
    allow_leaks: bool = option(Options.flag, False)
    allow_dropped: tuple[str, ...] = option(_read_dropped_parts, ())
    cuts_masked_rows: bool = False
    """Whether a source's own `packing: concat` allows a cut between a prompt and its answer."""
    keeps_release_rules: bool = False
    """Whether the run began on an earlier release, whose samples it must go on with."""
    truncates_the_rest: bool = False
    """Whether such a run truncates the long rows that its `overflow` does not split."""

    @property
    def truncates(self) -> bool:
        """Whether a row that is too long, and is not split, is truncated."""
        return self.truncates_the_rest or str(self.overflow).startswith("truncate")

    def with_own(self, own: SourceLanguageModelConfig | None) -> "LanguageModelConfig":
        """Return these options as they hold for a source that has some of its own."""
        if own is None:
            return self
        given = {key: value for key, value in vars(own).items() if value is not None}
        return replace(self, **given, cuts_masked_rows=own.packing == "concat")


def read_lm(module: Options, key: str) -> LanguageModelConfig:
    """Read the `lm` options under `key` of the module, and check that they go together."""
    options = Options(module.get(key), key, option_names(LanguageModelConfig), _HINTS)
    if "max_length" not in options:
        options.fail("max_length", "is not a length. Set the tokens per row, such as 2048.")
    lm = options.read(LanguageModelConfig)
    if lm.tokenizer in (None, "bytes"):
        given = filter(options.get, _CHAT_OPTIONS)
        options.refuse(given, "needs a transformers tokenizer. Set lm.tokenizer to one.")
    if both := set(lm.keep) & set(lm.keep_per_token):
        options.fail("keep", f"and keep_per_token both name {min(both)}. Keep one of them.")
    if not lm.prompts_only:
        return lm
    if options.get("pad_side") == "right":
        options.fail("pad_side", "would put padding between a prompt and its answer. Remove it.")
    options.refuse(["stop_token"], "has no answer to end under prompts_only. Remove it.")
    check_prompt_options(key, lm)
    return replace(lm, pad_side="left")


def read_source_lm(source: Options, key: str) -> SourceLanguageModelConfig:
    """Read the `lm` options under `key` of a source."""
    hints = dict.fromkeys(option_names(LanguageModelConfig), "Set it in the module's lm.")
    known = option_names(SourceLanguageModelConfig)
    return Options(source.get(key), source.where(key), known, hints).read(SourceLanguageModelConfig)


def check_prompt_options(where: str, lm: LanguageModelConfig) -> None:
    """Raise for an option that conflicts with `prompts_only`. `where` is the path of the `lm`."""
    conflicts = {"packing": _PACKINGS[1:], "overflow": ("split",), "train_on": ("last",)}
    for key, values in conflicts.items():
        if lm.prompts_only and (value := getattr(lm, key)) in values:
            raise SamplingError(
                f"{where}.{key}: {value!r} conflicts with lm.prompts_only, where each sample is "
                "one prompt and nothing is trained on. Remove it."
            )
