"""Turn the counts that a config gives in tokens into samples, by the sources' mean lengths.

Say that samples have 100 tokens until a stage at `600 tokens`, and 50 from there on. That stage
then starts at sample 6, and an `epoch_size` of `1k tokens` is 6 + 8 samples. After a resume,
the samples that the run has had count with the lengths that they had then.
"""

from collections.abc import Callable
from dataclasses import replace
from fractions import Fraction

from lightning_sampling.config.module import Config
from lightning_sampling.config.schedule import StageConfig
from lightning_sampling.config.tokens import Tokens
from lightning_sampling.errors import SamplingError
from lightning_sampling.mixture.sample_lengths import PastSamples, SampleLengths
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
    past: PastSamples,
) -> tuple[Config, SampleLengths]:
    """Return a config in which every count is one of samples, and the run's lengths under it.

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
    if not config.counts_in_tokens and any(source.self_sharding for source in sources.values()):
        # Such a stream's lengths are unknown, and no stage needs them.
        return config, SampleLengths()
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
        lengths = _follow_stages(config, means, tokens, PastSamples())
        before, size = size, max(lengths.sample_at(tokens), 1)
        if size == before:
            break
    assert size is not None
    fresh = _follow_stages(config, means, size, PastSamples())
    late = [stage for stage in config.schedule if _in_samples(stage, fresh).start(size) >= size]
    for stage in (*config.step_stages, *(late if isinstance(tokens, Tokens) else ())):
        if stage.weights and config.counts_in_tokens:
            _require_equal_lengths(config, stage.where, tokens_in)
    lengths = _follow_stages(config, means, size, past)
    converted = replace(
        config,
        schedule=tuple(_in_samples(stage, lengths) for stage in config.schedule),
        size_stages=tuple(_in_samples(stage, lengths) for stage in config.size_stages),
        epoch_size=config.epoch_size and size,
    )
    return converted, lengths


def _in_samples(stage: StageConfig, lengths: SampleLengths) -> StageConfig:
    if not isinstance(stage.from_sample, Tokens):
        return stage
    return replace(stage, from_sample=lengths.sample_at(stage.from_sample))


def _require_equal_lengths(
    config: Config, where: str, tokens_in: Callable[[str], Fraction]
) -> None:
    """Raise if a stage that the conversion cannot take into account would change the tokens."""
    means = [tokens_in(name) for name, source in config.sources.items() if not source.is_off]
    if max(means) > min(means) * _MOST_LENGTH_RATIO:
        raise SamplingError(
            f"{config.counts_in_tokens[0]}: is in tokens, but the sources' samples have from "
            f"{round(min(means)):,} to {round(max(means)):,}, so {where} would change how many "
            "samples that is. Give it in samples, set lm.packing: concat, or start that stage at "
            "a from_sample within the first epoch."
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


def _mean_tokens(counts: Counts, samples: list[int], tokens_in: Callable[[str], Fraction]) -> float:
    pairs = zip(counts.names, samples, strict=True)
    return float(sum(n * tokens_in(name) for name, n in pairs if n) / counts.epoch_size)


def _follow_stages(
    config: Config, means: list[float], epoch_size: int, past: PastSamples
) -> SampleLengths:
    """Return the lengths of a run that goes on with each stage's mean, after its past samples."""
    lengths = past.lengths.then(past.number, means[0])
    later = config.schedule[len(config.schedule) - len(means) + 1 :]
    for stage, mean in zip(later, means[1:], strict=True):
        start = _in_samples(stage, lengths).start(epoch_size)
        lengths = lengths.then(max(start, past.number), mean)
    return lengths
