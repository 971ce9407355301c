"""Each source's count in each stage's part of an epoch, from some point of a run on."""

from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from fractions import Fraction
from itertools import pairwise
from typing import Any, NamedTuple

from lightning_sampling.plan.ceilings import Ceilings
from lightning_sampling.plan.integers import Ints, ints
from lightning_sampling.plan.layout import SizesKey, global_batches
from lightning_sampling.plan.shares import apportion
from lightning_sampling.plan.terms import StageTerms, Terms

Point = tuple[int, int]
"""An epoch, and a position in it."""


class Outset(NamedTuple):
    """Where a schedule begins. The epoch under way may have begun under other terms."""

    epoch: int
    position: int
    first_sample: int
    """Of that epoch, counted over the run."""
    length: int
    kept_steps: tuple[int, SizesKey] | None = None
    """The steps that the rest of the epoch must have, and their global batches. It is then shared
    out in whole batches, since short ones would change their number."""
    kept_counts: Sequence[Mapping[str, int]] | None = None
    """The samples that each source still has to give in each stage of the epoch under way, after a
    change that left the shares alone."""

    @classmethod
    def from_plain(cls, plain: Sequence[Any]) -> "Outset":
        outset = cls(*plain)
        return outset._replace(kept_steps=outset.kept_steps and tuple(plain[4]))


class Schedule:
    """Sources are numbered as in `terms.sources`.

    `reweighted` overrides the stages that have begun. `drawn` counts against the epoch's ceilings.
    `owed` is what each source had too little of at the outset, and rounds that epoch's counts.
    """

    def __init__(
        self,
        terms: Terms,
        outset: Outset | None = None,
        reweighted: Mapping[str, float] = {},
        drawn: Sequence[int] | None = None,
        owed: Mapping[str, float] = {},
    ) -> None:
        self.outset = outset = outset or Outset(0, 0, 0, terms.epoch_size)
        self.size, self._reweighted = terms.epoch_size, reweighted
        self.ceilings = terms.ceilings
        self._names, self._wholes = list(terms.sources), terms.wholes(terms.sources)
        self._drawn = drawn or [0] * len(terms.sources)
        self._owed = [Fraction(repr(owed.get(name, 0))) for name in terms.sources] if owed else []

        point, weights = outset[:2], dict.fromkeys(terms.sources, Fraction(0))
        self._later = [stage for stage in terms.stages if self.start_of(stage) > point]
        self._later.sort(key=self.start_of)
        for stage in terms.stages:
            weights |= stage.weights if self.start_of(stage) <= point else {}
        weights |= {name: Fraction(repr(w)) for name, w in reweighted.items() if name in weights}
        self.starts: list[Point] = [point, *map(self.start_of, self._later)]
        self.weights = [weights]
        """Of each stage."""
        for stage in self._later:
            self.weights.append({**self.weights[-1], **stage.weights})

        firsts = {epoch for epoch, _ in self.starts}
        self.eras = sorted(firsts | {epoch + 1 for epoch in firsts})
        """The epochs at which the counts may change."""
        self._before_eras = [[0] * len(terms.sources)]
        self._segments: dict[int, list[Ints]] = {}

    def start_of(self, stage: StageTerms) -> Point:
        if stage.from_sample is None:
            return stage.from_epoch or 0, 0
        epoch, _, first_sample, length, *_ = self.outset
        if stage.from_sample < first_sample + length:
            return epoch, stage.from_sample - first_sample
        later, position = divmod(stage.from_sample - first_sample - length, self.size)
        return epoch + 1 + later, position

    def length(self, epoch: int) -> int:
        return self.outset.length if epoch == self.outset.epoch else self.size

    def first_sample(self, epoch: int) -> int:
        later = epoch - self.outset.epoch
        return self.outset.first_sample + (later and self.outset.length + (later - 1) * self.size)

    def stage_at(self, point: Point) -> int:
        return bisect_right(self.starts, point) - 1

    def reweighted_at(self, point: Point) -> dict[str, float]:
        """Those that no stage has named since."""
        named = {name for stage in self._later[: self.stage_at(point)] for name in stage.weights}
        return {name: weight for name, weight in self._reweighted.items() if name not in named}

    def quotas(self, stage: int) -> list[Fraction]:
        """Of a whole epoch."""
        return self.ceilings.quotas(self.size, list(self.weights[stage].values()))

    def shares_from(self, point: Point) -> list[tuple[Point, dict[str, Fraction]]]:
        """Return the start and the sources' shares of each stage in the rest of a point's epoch."""
        shares = []
        for stage in self._stages_from(point):
            quotas = zip(self._names, self.quotas(stage), strict=True)
            by_name = {name: quota / self.size for name, quota in quotas if quota}
            shares.append((max(self.starts[stage], point), by_name))
        return shares

    def _stages_from(self, point: Point) -> range:
        """Return the stages that the rest of a point's epoch touches."""
        epoch, position = point
        beyond = epoch, max(self.length(epoch), position + 1)
        return range(self.stage_at(point), bisect_left(self.starts, beyond))

    def counts(self, stage: int) -> list[int]:
        """Of a whole epoch."""
        return self.ceilings.apportion(self.size, list(self.weights[stage].values()))

    def segments(self, epoch: int) -> list[Ints]:
        """The counts of each stage's part of an epoch, in order."""
        era = self.eras[bisect_right(self.eras, epoch) - 1]
        if era not in self._segments:
            self._segments[era] = self._shared_out(era)
        return self._segments[era]

    def of_epoch(self, epoch: int) -> Ints:
        return ints(sum(self.segments(epoch)))

    def before(self, epoch: int) -> list[int]:
        """Each source's samples from the outset up to an epoch."""
        era = bisect_right(self.eras, epoch) - 1
        for earlier in range(len(self._before_eras) - 1, era):
            self._before_eras.append(self._before_in(earlier, self.eras[earlier + 1]))
        return self._before_in(era, epoch)

    def due(self, epoch: int, samples: int) -> list[Fraction]:
        """Return each source's exact share of the first samples that it has in an epoch."""
        due, first = (
            [Fraction()] * len(self._wholes),
            self.stage_at(max((epoch, 0), self.outset[:2])),
        )
        for stage, segment in enumerate(self.segments(epoch), first):
            part = Fraction(length := min(int(segment.sum()), samples), self.size)
            due = [
                earlier + part * quota
                for earlier, quota in zip(due, self.quotas(stage), strict=True)
            ]
            samples -= length
        return due

    def _before_in(self, era: int, epoch: int) -> list[int]:
        first = self.eras[era]
        columns = self._before_eras[era], self.of_epoch(first).tolist()
        return [total + (epoch - first) * count for total, count in zip(*columns, strict=True)]

    def _shared_out(self, epoch: int) -> list[Ints]:
        begin = max((epoch, 0), self.outset[:2])
        stages = self._stages_from(begin)
        # A change may come when the epoch's last window has drawn all that there is.
        end = max(self.length(epoch), begin[1])
        bounds = [begin[1], *(self.starts[stage][1] for stage in stages[1:]), end]
        lengths = [last - first for first, last in pairwise(bounds)]
        room, owed = self.ceilings, []
        if epoch == self.outset.epoch:
            owed = self._owed
            # Ceilings are for an epoch of the terms' own size, and might not fill another.
            room = room.less(self._drawn) if self.outset.length == self.size else room.lifted()
            if self.outset.kept_steps:
                return self._in_whole_batches(stages, lengths, room, *self.outset.kept_steps)
            if kept := self.outset.kept_counts:
                return [ints([counts.get(name, 0) for name in self._names]) for counts in kept]
        segments = []
        for stage, length in zip(stages, lengths, strict=True):
            segments.append(_apportion(length, self.quotas(stage), room, owed))
            room, owed = room.less(segments[-1]), []
        return list(map(ints, segments))

    def _in_whole_batches(
        self, stages: range, lengths: list[int], room: Ceilings, steps: int, key: SizesKey
    ) -> list[Ints]:
        sizes = global_batches(key, self._wholes).tolist()
        room, segments = room.in_batches(sizes), []
        owed = [samples / size for samples, size in zip(self._owed, sizes, strict=False)]
        by_stage = apportion(steps, list(map(Fraction, lengths)), [None] * len(lengths))
        for stage, batches in zip(stages, by_stage, strict=True):
            wanted = [quota / size for quota, size in zip(self.quotas(stage), sizes, strict=True)]
            segments.append(_apportion(batches, wanted, room, owed))
            room, owed = room.less(segments[-1]), []
        return [ints(segment) * sizes for segment in segments]


def _apportion(
    total: int, weights: Sequence[Fraction], room: Ceilings, owed: Sequence[Fraction]
) -> list[int]:
    return (room if room.can_fill(total, weights) else room.lifted()).apportion(
        total, weights, owed
    )
