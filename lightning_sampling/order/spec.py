"""The mixture spec: all that the order takes from a config and its sources.

A history keeps every spec that a run has had, so its past can be worked out without the configs.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property
from typing import Any, NamedTuple

from lightning_sampling.order.ceilings import Ceilings
from lightning_sampling.order.groups import Groups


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
        seed_name: The name that it had when the run began, if that was another. It seeds shuffles.
        row_order: The digest of its `RowOrder`, if it has row weights or is drawn by class. Its
            `size` is then that order's.
    """

    size: int | None
    resample: str
    ceiling: int | None
    identity: str
    subsets: tuple[tuple[int, int, int, bool], ...] | None = None
    parent: str | None = None
    seed_name: str | None = None
    row_order: str | None = None

    @property
    def order_identity(self) -> str:
        """A digest that stays the same for as long as the source's progress means the same."""
        return f"{self.identity} {self.row_order}" if self.row_order else self.identity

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
    """The weights, as `Groups` has them. An unnamed source keeps its weight, which begins at 0."""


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
    groups: Groups = field(default_factory=Groups)

    @property
    def per_source(self) -> bool:
        """Whether each batch holds a single source."""
        return self.batching.startswith("per_source")

    def parents(self, names: Iterable[str]) -> list[str]:
        """Return the parent of each name that is a partition's, and any other name as it is."""
        return [(name in self.sources and self.sources[name].parent) or name for name in names]

    @cached_property
    def ceilings(self) -> Ceilings:
        parents = dict(zip(self.sources, self.parents(self.sources), strict=True))
        limits = {parents[name]: source.ceiling for name, source in self.sources.items()}
        return self.groups.make_tree(parents, limits)

    @cached_property
    def weighted_names(self) -> list[str]:
        """The names that have a weight: those of the sources, and then those of the groups."""
        return [*self.sources, *self.groups.ceilings]

    @cached_property
    def plain(self) -> dict[str, Any]:
        """The spec as values that `json` can write."""
        stages = [
            [epoch, sample, {name: _write_fraction(weight) for name, weight in weights.items()}]
            for epoch, sample, weights in self.stages
        ]
        scalars = {key: getattr(self, key) for key in ("seed", "shuffle", "batching", "epoch_size")}
        plain = {**scalars, "sources": dict(self.sources), "stages": stages}
        if self.groups.ceilings:
            sizes = {name: _write_fraction(n) for name, n in self.groups.sample_sizes.items()}
            plain["groups"] = vars(self.groups) | {"sample_sizes": sizes}
        return plain

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> "MixtureSpec":
        sources = {name: SourceSpec.from_plain(each) for name, each in plain["sources"].items()}
        stages = []
        for epoch, sample, texts in plain["stages"]:
            weights = {name: _read_fraction(text) for name, text in texts.items()}
            stages.append(StageSpec(epoch, sample, weights))
        saved = plain.get("groups", {})
        sizes = {name: _read_fraction(text) for name, text in saved.get("sample_sizes", {}).items()}
        groups = Groups(**{**saved, "sample_sizes": sizes})
        return cls(**{**plain, "sources": sources, "stages": tuple(stages), "groups": groups})


def _write_fraction(number: Fraction) -> str:
    # Python limits the digits of a decimal number, and a low temperature makes weights with many.
    return f"{number.numerator:x}/{number.denominator:x}"


def _read_fraction(text: str) -> Fraction:
    numerator, denominator = text.split("/")
    return Fraction(int(numerator, 16), int(denominator, 16))
