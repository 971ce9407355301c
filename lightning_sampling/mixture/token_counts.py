"""Turn the counts that a config gives in tokens into samples, by the sources' mean lengths.

Say that samples have 100 tokens until a stage at `600 tokens`, and 50 from there on. That stage
then starts at sample 6, and an `epoch_size` of `1k tokens` is 6 + 8 samples.
"""

from collections.abc import Callable
from dataclasses import replace
from fractions import Fraction

from lightning_sampling.config.module import Config
from lightning_sampling.config.schedule import StageConfig
from lightning_sampling.config.tokens import Tokens
from lightning_sampling.errors import SamplingError
from lightning_sampling.order.counts import Counts

_MOST_ROUNDS = 16
"""The shares depend on the epoch's size through ceilings and rounding, so the size is found in
rounds. If it goes back and forth between near values, the last one is taken."""
_MOST_LENGTH_RATIO = Fraction(21, 20)
"""Sources whose mean samples differ by no more than this count as equally long."""


def convert_token_counts(
    config: Config,
    count: Callable[[Config], Counts],
    tokens_in: Callable[[str], Fraction],
) -> Config:
    """Return a config in which every count is one of samples.

    Args:
        count: Works out the counts of a config that has none in tokens.
        tokens_in: Returns the mean tokens in a sample of a source or of a partition.
    """
    sources = {
        name: replace(source, max_samples=_to_samples(source.max_samples, tokens_in(name)))
        if isinstance(source.max_samples, Tokens) and source.max_samples
        else source
        for name, source in config.sources.items()
    }
    config = replace(config, sources=sources)
    if not config.counts_in_tokens:
        return config
    assert config.lm is not None
    size, tokens = config.epoch_size, config.epoch_size
    if isinstance(tokens, Tokens):
        size = _to_samples(tokens, Fraction(config.lm.max_length))
    for _ in range(_MOST_ROUNDS):
        counts = count(_with_provisional_starts(config, size))
        means = [_mean_tokens(counts, stage.counts.tolist(), tokens_in) for stage in counts.stages]
        if not isinstance(tokens, Tokens):
            size = counts.epoch_size
            break
        # With the tokens in place of the size, a stage at `from_epoch` starts too late to count.
        before, size = size, max(_sample_at(tokens, _list_starts(config, means, tokens), means), 1)
        if size == before:
            break
    assert size is not None
    starts = _list_starts(config, means, size)
    schedule = tuple(_start_in_samples(stage, starts, means) for stage in config.schedule)
    size_stages = tuple(_start_in_samples(stage, starts, means) for stage in config.size_stages)
    late = [stage for stage in schedule if stage.start(size) >= size and isinstance(tokens, Tokens)]
    for stage in (*config.step_stages, *late):
        if stage.weights:
            _require_equal_lengths(config, stage.where, tokens_in)
    epoch_size = config.epoch_size and size
    return replace(config, schedule=schedule, size_stages=size_stages, epoch_size=epoch_size)


def _start_in_samples(stage: StageConfig, starts: list[int], means: list[Fraction]) -> StageConfig:
    if not isinstance(stage.from_sample, Tokens):
        return stage
    return replace(stage, from_sample=_sample_at(stage.from_sample, starts, means))


def _require_equal_lengths(
    config: Config, where: str, tokens_in: Callable[[str], Fraction]
) -> None:
    """Raise if a stage that the conversion cannot take into account would change the tokens."""
    means = [tokens_in(name) for name, source in config.sources.items() if not source.is_off]
    if max(means) > min(means) * _MOST_LENGTH_RATIO:
        raise SamplingError(
            f"{config.counts_in_tokens[0]}: is in tokens, but the sources' samples have from "
            f"{round(min(means)):,} to {round(max(means)):,}, so {where} would change how many "
            "samples that is. Give it in samples, pack the sources, or start that stage at a "
            "from_sample within the first epoch."
        )


def _to_samples(tokens: int, mean: Fraction) -> int:
    return max(round(tokens / mean), 1)


def _with_provisional_starts(config: Config, epoch_size: int | None) -> Config:
    """Return a config with valid starts, for working out the stages' shares, which ignore them."""
    first = 0 if config.schedule and not config.schedule[0].start(1) else 1
    schedule = tuple(
        replace(stage, from_epoch=None, from_sample=sample)
        for sample, stage in enumerate(config.schedule, first)
    )
    return replace(config, schedule=schedule, epoch_size=epoch_size)


def _mean_tokens(
    counts: Counts, samples: list[int], tokens_in: Callable[[str], Fraction]
) -> Fraction:
    pairs = zip(counts.names, samples, strict=True)
    return sum((n * tokens_in(name) for name, n in pairs if n), Fraction()) / counts.epoch_size


def _list_starts(config: Config, means: list[Fraction], epoch_size: int) -> list[int]:
    """Return the sample at which each stage starts, given the mean tokens of its samples."""
    starts = [0]
    for stage in config.schedule[len(config.schedule) - len(means) + 1 :]:
        if isinstance(stage.from_sample, Tokens):
            starts.append(_sample_at(stage.from_sample, starts, means))
        else:
            starts.append(stage.start(epoch_size))
    return starts


def _sample_at(tokens: int, starts: list[int], means: list[Fraction]) -> int:
    """Return after how many samples a run with these stages has had so many tokens."""
    left = Fraction(tokens)
    for stage, (start, mean) in enumerate(zip(starts, means, strict=False)):
        if stage + 1 == len(starts) or left <= (starts[stage + 1] - start) * mean:
            return start + round(left / mean)
        left -= (starts[stage + 1] - start) * mean
    raise AssertionError("the last stage has no end")
