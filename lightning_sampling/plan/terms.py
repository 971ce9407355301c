"""All that the order takes from a config and its sources, so that a history can keep it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any, NamedTuple

from lightning_sampling.plan.ceilings import Ceilings


class SourceTerms(NamedTuple):
    size: int | None
    resample: str
    ceiling: int | None
    identity: str
    """The same for as long as a number among its samples means the same sample."""
    subsets: tuple[tuple[int, int, int, bool], ...] | None = None
    """That lead from such a number to its row, if nothing else is needed for that."""
    whole: str | None = None
    """The source of which it is a partition. The ceiling is that one's."""


class StageTerms(NamedTuple):
    """It has one of the two starts."""

    from_epoch: int | None
    from_sample: int | None
    weights: Mapping[str, Fraction]
    """In samples. A source that is not named keeps its weight, and begins with none."""


@dataclass(frozen=True)
class Terms:
    seed: int
    shuffle: bool
    batching: str
    """As `Config.order_kind`."""
    epoch_size: int
    sources: Mapping[str, SourceTerms]
    """Those that can be trained on, by name, in order."""
    stages: tuple[StageTerms, ...]

    @property
    def per_source(self) -> bool:
        return self.batching.startswith("per_source")

    def wholes(self, names: Iterable[str]) -> list[str]:
        return [(name in self.sources and self.sources[name].whole) or name for name in names]

    @cached_property
    def ceilings(self) -> Ceilings:
        limits = [source.ceiling for source in self.sources.values()]
        return Ceilings(self.wholes(self.sources), limits)

    @cached_property
    def plain(self) -> dict[str, Any]:
        stages = [
            [
                *stage[:2],
                {name: f"{w.numerator:x}/{w.denominator:x}" for name, w in stage[2].items()},
            ]
            for stage in self.stages
        ]
        scalars = {key: getattr(self, key) for key in ("seed", "shuffle", "batching", "epoch_size")}
        return {**scalars, "sources": dict(self.sources), "stages": stages}

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> "Terms":
        sources = {
            name: SourceTerms(
                size,
                resample,
                ceiling,
                identity,
                None if subsets is None else tuple(map(tuple, subsets)),
                whole,
            )
            for name, (size, resample, ceiling, identity, subsets, whole) in plain[
                "sources"
            ].items()
        }
        stages = tuple(
            StageTerms(epoch, sample, {name: _fraction(text) for name, text in weights.items()})
            for epoch, sample, weights in plain["stages"]
        )
        return cls(**{**plain, "sources": sources, "stages": stages})


def _fraction(text: str) -> Fraction:
    """In hexadecimal, since Python limits the decimal digits and a low temperature has many."""
    numerator, denominator = text.split("/")
    return Fraction(int(numerator, 16), int(denominator, 16))
