"""The stages under `schedule`."""

from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction

from lightning_sampling.config.options import Options, names_of, option
from lightning_sampling.config.source import SourceConfig
from lightning_sampling.errors import SamplingError, brief, suggestion


@dataclass(frozen=True, kw_only=True)
class StageConfig:
    from_epoch: int | None = option(Options.whole)
    from_sample: int | None = option(Options.whole)
    weights: Mapping[str, Fraction] = option(Options.get)

    def start(self, epoch_size: int) -> int:
        return self.from_sample or (self.from_epoch or 0) * epoch_size


def read_schedule(options: Options, sources: Mapping[str, SourceConfig]) -> tuple[StageConfig, ...]:
    given = options.get("schedule", [])
    if not isinstance(given, list | tuple):
        options.fail("schedule", "is not a list. Write [{from_epoch: 2, weights: {web: 1}}].")
    stages: list[StageConfig] = []
    for number, value in enumerate(given):
        stage_options = Options(value, f"schedule.{number}", names_of(StageConfig))
        if ("from_epoch" in stage_options) == ("from_sample" in stage_options):
            raise SamplingError(
                f"schedule.{number}: {brief(value)} needs either from_epoch or from_sample."
            )
        named = stage_options.get("weights")
        if not (isinstance(named, Mapping) and named):
            stage_options.fail("weights", "does not map sources to weights. Write it as {web: 1}.")
        removed = {name for name, source in options.get("sources").items() if source is None}
        named = {name: weight for name, weight in named.items() if name not in removed}
        for name in named:
            if name not in sources or sources[name].split is None:
                trained = [key for key, source in sources.items() if source.split]
                stage_options.fail(
                    "weights", f"names {name}, no training source. {suggestion(name, trained)}"
                )
        weights = Options(named, stage_options.where("weights"), sources)
        numbers = {name: weights.number(name) for name in named if name in weights}
        stage = stage_options.read(StageConfig, weights=numbers)
        key = "from_epoch" if "from_epoch" in stage_options else "from_sample"
        if any(
            getattr(other, key) is not None and other.start(1) >= stage.start(1) for other in stages
        ):
            stage_options.fail(
                key, "is not after the stages before it. List them in the order they start."
            )
        stages.append(stage)
    return tuple(stages)
