"""The mixture spec: all that the order takes from a config and its sources.

A history keeps every spec that a run has had, so its past can be worked out without the configs.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any, NamedTuple

from lightning_sampling.order.ceilings import Ceilings


class SourceSpec(NamedTuple):
    """What the order knows of one source. A checkpoint holds the fields in this order.

    Attributes:
        size: The number of its training samples, or None for a stream of unknown length.
        resample: The option of that name.
        ceiling: The most samples that it may give in an epoch. A partition has its parent's.
        identity: A digest that stays the same for as long as a sample's number means that sample.
        subsets: The fields of each `Subset` that leads from a sample's number to its row, or None
            if it takes more than subsets. They let a lookup name rows once the source is gone.
        parent: The source of which this one is a partition.
    """

    size: int | None
    resample: str
    ceiling: int | None
    identity: str
    subsets: tuple[tuple[int, int, int, bool], ...] | None = None
    parent: str | None = None

    @classmethod
    def from_plain(cls, plain: Iterable[Any]) -> "SourceSpec":
        source = cls(*plain)
        if source.subsets is None:
            return source
        subsets: Any = tuple(map(tuple, source.subsets))
        return source._replace(subsets=subsets)


class StageSpec(NamedTuple):
    """One stage of the schedule, which starts either at an epoch or at a sample of the run."""

    from_epoch: int | None
    from_sample: int | None
    weights: Mapping[str, Fraction]
    """The weights, as shares of samples. An unnamed source keeps its weight, which begins at 0."""


@dataclass(frozen=True)
class MixtureSpec:
    """A mixture spec. A checkpoint holds the fields by their names.

    Attributes:
        batching: `mixed`, `per_source`, `per_source in buckets` or `quota`.
        sources: The sources that can be trained on, in the order of their names.
    """

    seed: int
    shuffle: bool
    batching: str
    epoch_size: int
    sources: Mapping[str, SourceSpec]
    stages: tuple[StageSpec, ...]

    @property
    def per_source(self) -> bool:
        """Whether each batch holds a single source."""
        return self.batching.startswith("per_source")

    def parents(self, names: Iterable[str]) -> list[str]:
        """Return the parent of each name that is a partition's, and any other name as it is."""
        return [(name in self.sources and self.sources[name].parent) or name for name in names]

    @cached_property
    def ceilings(self) -> Ceilings:
        limits = [source.ceiling for source in self.sources.values()]
        return Ceilings(self.parents(self.sources), limits)

    @cached_property
    def plain(self) -> dict[str, Any]:
        """The spec as values that `json` can write."""
        stages = [
            [epoch, sample, {name: _write_fraction(weight) for name, weight in weights.items()}]
            for epoch, sample, weights in self.stages
        ]
        scalars = {key: getattr(self, key) for key in ("seed", "shuffle", "batching", "epoch_size")}
        return {**scalars, "sources": dict(self.sources), "stages": stages}

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> "MixtureSpec":
        sources = {name: SourceSpec.from_plain(each) for name, each in plain["sources"].items()}
        stages = []
        for epoch, sample, texts in plain["stages"]:
            weights = {name: _read_fraction(text) for name, text in texts.items()}
            stages.append(StageSpec(epoch, sample, weights))
        return cls(**{**plain, "sources": sources, "stages": tuple(stages)})


def _write_fraction(number: Fraction) -> str:
    # Python limits the digits of a decimal number, and a low temperature makes weights with many.
    return f"{number.numerator:x}/{number.denominator:x}"


def _read_fraction(text: str) -> Fraction:
    numerator, denominator = text.split("/")
    return Fraction(int(numerator, 16), int(denominator, 16))
