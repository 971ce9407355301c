"""The options under `bucketing`, and the checks of all options that shape a batch."""

from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from lightning_sampling.config.options import Options, option, option_names
from lightning_sampling.config.source import SourceConfig
from lightning_sampling.errors import SamplingError, short_repr

_HINTS = dict.fromkeys(("max_tokens", "max_duration", "max_frames"), "Use max_total.")
"""What to tell a user who writes the name that another library has for an option."""


def _read_by(options: Options, key: str) -> Any:
    """Read a column's name or index, a function, or a function's import path."""
    return options.get(key) if type(options.get(key)) is int else options.function(key)


def _read_max_total(options: Options, key: str) -> Fraction | None:
    if not (number := options.number(key)):
        options.fail(key, "leaves no room for a row. Give more, or null for a fixed batch_size.")
    return number


@dataclass(frozen=True, kw_only=True)
class BucketingConfig:
    """How batches of similar lengths are made.

    Attributes:
        by: The column or function that gives a row's length. Under `lm` it may be None, for tokens.
        max_total: The most that rows times the longest length may be in one rank's batch.
        max_rows: The most rows in one rank's batch, under `max_total`.
        window: The number of samples, over all ranks, that are sorted together.
    """

    by: Any = option(_read_by)
    max_total: Fraction | None = option(_read_max_total)
    max_rows: int | None = option(Options.whole, least=1)
    window: int | None = option(Options.whole, least=1)


def read_bucketing(module: Options, key: str) -> BucketingConfig | None:
    """Read `bucketing`, which is a mapping of options, or true for the defaults."""
    if isinstance(given := module.get(key), bool):
        return (
            BucketingConfig(by=None, max_total=None, max_rows=None, window=None) if given else None
        )
    options = Options(given, key, option_names(BucketingConfig), _HINTS)
    if "max_total" not in options:
        options.refuse(["max_rows"], "only caps the batches of max_total. Use batch_size.")
    return options.read(BucketingConfig)


def check_batches(
    options: Options,
    sources: Mapping[str, SourceConfig],
    bucketing: BucketingConfig | None,
    has_lm: bool,
    is_packed: bool,
) -> None:
    """Raise if `batching`, `bucketing` or a source's `batch_size` conflicts with another option."""
    batching = options.get("batching", "mixed")
    if bucketing:
        if batching == "quota":
            options.fail("bucketing", "cannot sort batches whose rows are set by quota. Keep one.")
        if is_packed:
            options.fail(
                "bucketing",
                "has nothing to sort, since packed sequences are equally long. Remove it.",
            )
        if bucketing.by is None and not has_lm:
            options.fail("bucketing", "needs lengths. Set bucketing.by to a column or a function.")
        if bucketing.max_total and options.get("drop_last"):
            options.fail("drop_last", "has no short batch to drop under max_total. Remove it.")
    if batching == "quota":
        options.refuse(
            filter(options.get, ("temperature", "schedule")),
            "conflicts with batching: quota, where each source's batch_size sets its share.",
        )
    for source in sources.values():
        if problem := _find_conflict(source, batching, bucketing):
            key, reason = problem
            value = getattr(source, key)
            shown = short_repr(float(value) if isinstance(value, Fraction) else value)
            raise SamplingError(f"{source.where}.{key}: {shown} {reason}")


def _find_conflict(
    source: SourceConfig, batching: str, bucketing: BucketingConfig | None
) -> tuple[str, str] | None:
    """Return the option of a source that does not go with the batching, and why, if one does."""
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
