"""The options under `bucketing`, and what that and `batching: quota` go with."""

from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from lightning_sampling.config.lm import LanguageModelConfig
from lightning_sampling.config.options import Options, names_of, option
from lightning_sampling.config.source import SourceConfig
from lightning_sampling.errors import SamplingError, brief

_OTHER_TRAINERS = dict.fromkeys(("max_tokens", "max_duration", "max_frames"), "Use max_total.")


def _by(options: Options, key: str) -> Any:
    return options.get(key) if type(options.get(key)) is int else options.function(key)


def _max_total(options: Options, key: str) -> Fraction | None:
    if not (number := options.number(key)):
        options.fail(key, "leaves no room for a row. Give more, or null for a fixed batch_size.")
    return number


@dataclass(frozen=True, kw_only=True)
class BucketingConfig:
    by: Any = option(_by)
    max_total: Fraction | None = option(_max_total)
    window: int | None = option(Options.whole, least=1)


def read_bucketing(module: Options, key: str) -> BucketingConfig | None:
    if isinstance(given := module.get(key), bool):
        return BucketingConfig(by=None, max_total=None, window=None) if given else None
    return Options(given, key, names_of(BucketingConfig), _OTHER_TRAINERS).read(BucketingConfig)


def check_batches(
    options: Options,
    sources: Mapping[str, SourceConfig],
    bucketing: BucketingConfig | None,
    lm: LanguageModelConfig | None,
) -> None:
    batching = options.get("batching", "mixed")
    if bucketing:
        if batching == "quota":
            options.fail("bucketing", "cannot sort batches whose rows are set by quota. Keep one.")
        if lm and lm.packing != "none":
            options.fail(
                "bucketing", "has nothing to sort, since packed sequences are equally long. Remove it."
            )
        if bucketing.by is None and not lm:
            options.fail("bucketing", "needs lengths. Set bucketing.by to a column or a function.")
        if bucketing.max_total and options.get("drop_last"):
            options.fail("drop_last", "has no short batch to drop under max_total. Remove it.")
        if bucketing.max_total:
            options.refuse(
                ["eval_batch_size"],
                "conflicts with bucketing.max_total, which sets the sizes. Keep one.",
            )
    if batching == "quota":
        options.refuse(
            filter(options.get, ("temperature", "schedule")),
            "conflicts with batching: quota, where each source's batch_size sets its share.",
        )
    for source in sources.values():
        if problem := _problem(source, batching, bucketing):
            key, reason = problem
            value = getattr(source, key)
            shown = brief(float(value) if isinstance(value, Fraction) else value)
            raise SamplingError(f"{source.where}.{key}: {shown} {reason}")


def _problem(
    source: SourceConfig, batching: str, bucketing: BucketingConfig | None
) -> tuple[str, str] | None:
    if source.batch_size and batching == "mixed":
        return "batch_size", "needs batching: quota or per_source. Set one, or remove it."
    if source.batch_size and bucketing and bucketing.max_total:
        return "batch_size", "conflicts with bucketing.max_total, which sets the sizes. Keep one."
    if batching != "quota" or source.is_off:
        return None
    if source.weight is not None:
        return "weight", (
            "conflicts with batching: quota, where batch_size sets its share. Remove it; "
            "fraction: 0 turns a source off."
        )
    if source.partition_by is not None:
        return "partition_by", (
            "shares a count by weight, and batching: quota has no weights. Make a source of each "
            "value with filter."
        )
    if source.batch_size is None:
        return "batch_size", "is no quota. Under batching: quota, give every source its rows."
    return None
