"""How many samples each source gives in each stage of an epoch, from some point of a run on.

With epochs of 100 samples, equal weights for a and b, and a stage that turns b off at sample 140,
epoch 0 has the counts [50, 50]. Epoch 1 has [20, 20] and then [60, 0], and all later ones [100, 0].
"""

from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from fractions import Fraction
from itertools import pairwise
from typing import Any, NamedTuple

from lightning_sampling.order.ceilings import Ceilings
from lightning_sampling.order.integers import Ints, ints
from lightning_sampling.order.layout import SizesKey, global_batches
from lightning_sampling.order.shares import apportion
from lightning_sampling.order.spec import MixtureSpec, StageSpec

Point = tuple[int, int]
"""An epoch, and a position in it."""


class ScheduleStart(NamedTuple):
    """Where a schedule takes over, in an epoch that may have begun under another mixture spec.

    A checkpoint holds the fields in this order.

    Attributes:
        first_sample: How many samples the run had before this epoch.
        length: The number of samples in this epoch.
        kept_steps: The steps that the rest of the epoch must have, and their global batch sizes.
            That rest is then shared out in whole batches, as short ones would add steps.
        kept_counts: The samples that each source still has to give in each stage of this epoch,
            after a change that left the shares alone. `kept_steps` goes before it.
    """

    epoch: int
    position: int
    first_sample: int
    length: int
    kept_steps: tuple[int, SizesKey] | None = None
    kept_counts: Sequence[Mapping[str, int]] | None = None

    @property
    def point(self) -> Point:
        return self.epoch, self.position

    @classmethod
    def from_plain(cls, plain: Sequence[Any]) -> "ScheduleStart":
        start = cls(*plain)
        return start._replace(kept_steps=start.kept_steps and tuple(plain[4]))


class Schedule:
    """The weights and counts of all stages. Sources are numbered as in `spec.sources`.

    Args:
        start: Where the schedule takes over. By default that is the start of the run.
        reweighted: Weights that override those of the stages that have begun by then.
        drawn: What each source has given in that epoch, which counts against its ceiling.
        owed: What each source has had too little of, which decides how that epoch is rounded.

    Attributes:
        starts: The point at which each stage starts. Stage 0 is the one in force at `start`.
        weights: The weights of all sources and groups in each stage.
        eras: The epochs whose counts may differ from those of the epoch before.
    """

    def __init__(
        self,
        spec: MixtureSpec,
        start: ScheduleStart | None = None,
        reweighted: Mapping[str, float] = {},
        drawn: Sequence[int] | None = None,
        owed: Mapping[str, float] = {},
    ) -> None:
        self.start = start = start or ScheduleStart(0, 0, 0, spec.epoch_size)
        self.epoch_size, self._reweighted = spec.epoch_size, reweighted
        self.ceilings, self.groups = spec.ceilings, spec.groups
        self._names, self._parents = list(spec.sources), spec.parents(spec.sources)
        self._drawn = drawn or [0] * len(self._names)
        self._owed = [Fraction(repr(owed.get(name, 0))) for name in self._names] if owed else []

        weights, self._later = dict.fromkeys(spec.weighted_names, Fraction(0)), []
        for stage in spec.stages:
            if self.start_of(stage) <= start.point:
                weights |= stage.weights
            else:
                self._later.append(stage)
        self._later.sort(key=self.start_of)
        weights |= {name: Fraction(repr(w)) for name, w in reweighted.items() if name in weights}
        self.starts: list[Point] = [start.point, *map(self.start_of, self._later)]
        self.weights = [weights]
        for stage in self._later:
            self.weights.append({**self.weights[-1], **stage.weights})

        firsts = {epoch for epoch, _ in self.starts}
        self.boundary_epochs = sorted(firsts | {epoch + 1 for epoch in firsts})
        self._totals_before = [[0] * len(self._names)]
        self._counts_by_stage: dict[int, list[Ints]] = {}
        self._exact_counts: dict[int, list[Fraction]] = {}

    def start_of(self, stage: StageSpec) -> Point:
        """Return the point at which a stage starts. A past one may have a negative position."""
        if stage.from_sample is None:
            return stage.from_epoch or 0, 0
        start = self.start
        position = stage.from_sample - start.first_sample
        if position < start.length:
            return start.epoch, position
        later, position = divmod(position - start.length, self.epoch_size)
        return start.epoch + 1 + later, position

    def length(self, epoch: int) -> int:
        """Return the number of samples in an epoch."""
        return self.start.length if epoch == self.start.epoch else self.epoch_size

    def first_sample(self, epoch: int) -> int:
        """Return how many samples the run has before an epoch."""
        start = self.start
        if epoch == start.epoch:
            return start.first_sample
        return start.first_sample + start.length + (epoch - start.epoch - 1) * self.epoch_size

    def stage_at(self, point: Point) -> int:
        """Return the number of the stage that is in force at a point."""
        return bisect_right(self.starts, point) - 1

    def reweighted_at(self, point: Point) -> dict[str, float]:
        """Return the overriding weights that no stage up to a point has replaced."""
        named = {name for stage in self._later[: self.stage_at(point)] for name in stage.weights}
        return {name: weight for name, weight in self._reweighted.items() if name not in named}

    def source_weights(self, stage: int) -> dict[str, Fraction]:
        """Return each source's weight in a stage among all sources, whatever groups they are in."""
        return self.groups.spread(self.weights[stage])

    def exact_counts(self, stage: int) -> list[Fraction]:
        """Return each source's unrounded count in a whole epoch under a stage's weights."""
        if stage not in self._exact_counts:
            counts = self.groups.exact_counts(self.epoch_size, self.weights[stage], self.ceilings)
            self._exact_counts[stage] = counts
        return self._exact_counts[stage]

    def counts(self, stage: int) -> list[int]:
        """Return each source's count in a whole epoch under a stage's weights."""
        return self.ceilings.apportion(self.epoch_size, self.exact_counts(stage))

    def shares_from(self, point: Point) -> list[tuple[Point, dict[str, Fraction]]]:
        """Return the start and the sources' shares of each stage in the rest of a point's epoch."""
        shares = []
        for stage in self._stages_from(point):
            counts = zip(self._names, self.exact_counts(stage), strict=True)
            by_name = {name: count / self.epoch_size for name, count in counts if count}
            shares.append((max(self.starts[stage], point), by_name))
        return shares

    def counts_by_stage(self, epoch: int) -> list[Ints]:
        """Return the sources' counts in each stage's part of an epoch, in order."""
        alike = self.boundary_epochs[bisect_right(self.boundary_epochs, epoch) - 1]
        if alike not in self._counts_by_stage:
            self._counts_by_stage[alike] = self._share_out(alike)
        return self._counts_by_stage[alike]

    def epoch_counts(self, epoch: int) -> Ints:
        """Return each source's count in the part of an epoch that the schedule covers."""
        return ints(sum(self.counts_by_stage(epoch)))

    def counts_before(self, epoch: int) -> list[int]:
        """Return how many samples each source gives from the schedule's start up to an epoch."""
        index = bisect_right(self.boundary_epochs, epoch) - 1
        for earlier in range(len(self._totals_before) - 1, index):
            self._totals_before.append(self._add_epochs(earlier, self.boundary_epochs[earlier + 1]))
        return self._add_epochs(index, epoch)

    def exact_counts_in(self, epoch: int, samples: int) -> list[Fraction]:
        """Return each source's unrounded share of the schedule's first samples in an epoch."""
        totals = [Fraction()] * len(self._names)
        first = self.stage_at(max((epoch, 0), self.start.point))
        for stage, counts in enumerate(self.counts_by_stage(epoch), first):
            length = min(int(counts.sum()), samples)
            part = Fraction(length, self.epoch_size)
            pairs = zip(totals, self.exact_counts(stage), strict=True)
            totals = [total + part * count for total, count in pairs]
            samples -= length
        return totals

    def _add_epochs(self, index: int, end: int) -> list[int]:
        """Return the totals before epoch `end`, given that all from `eras[index]` on are alike."""
        first = self.boundary_epochs[index]
        pairs = zip(self._totals_before[index], self.epoch_counts(first).tolist(), strict=True)
        return [total + (end - first) * count for total, count in pairs]

    def _stages_from(self, point: Point) -> range:
        """Return the stages that the rest of a point's epoch touches."""
        epoch, position = point
        beyond = epoch, max(self.length(epoch), position + 1)
        return range(self.stage_at(point), bisect_left(self.starts, beyond))

    def _share_out(self, epoch: int) -> list[Ints]:
        """Work out the sources' counts in each stage's part of an epoch."""
        start = self.start
        _, begin = max((epoch, 0), start.point)
        stages = self._stages_from((epoch, begin))
        # A change may come when the epoch's last bucketing window has drawn all that there is.
        end = max(self.length(epoch), begin)
        bounds = [begin, *(self.starts[stage][1] for stage in stages[1:]), end]
        lengths = [last - first for first, last in pairwise(bounds)]
        room, owed = self.ceilings, []
        if epoch == start.epoch:
            owed = self._owed
            # Ceilings are for an epoch of the spec's own size, and might not fill another.
            is_own_size = start.length == self.epoch_size
            room = room.minus(self._drawn) if is_own_size else room.without_limits()
            if start.kept_steps:
                return self._share_out_batches(stages, lengths, room, *start.kept_steps)
            if kept := start.kept_counts:
                return [ints([counts.get(name, 0) for name in self._names]) for counts in kept]
        by_stage = []
        for stage, length in zip(stages, lengths, strict=True):
            by_stage.append(_apportion(length, self.exact_counts(stage), room, owed))
            room, owed = room.minus(by_stage[-1]), []
        return list(map(ints, by_stage))

    def _share_out_batches(
        self, stages: range, lengths: list[int], room: Ceilings, steps: int, key: SizesKey
    ) -> list[Ints]:
        """Work out counts by stage that make exactly `steps` whole batches."""
        sizes = global_batches(key, self._parents).tolist()
        room, by_stage = room.in_batches(sizes), []
        owed = [samples / size for samples, size in zip(self._owed, sizes, strict=False)]
        steps_by_stage = apportion(steps, list(map(Fraction, lengths)), [None] * len(lengths))
        for stage, batches in zip(stages, steps_by_stage, strict=True):
            wanted = [n / size for n, size in zip(self.exact_counts(stage), sizes, strict=True)]
            by_stage.append(_apportion(batches, wanted, room, owed))
            room, owed = room.minus(by_stage[-1]), []
        return [ints(batches) * sizes for batches in by_stage]


def _apportion(
    total: int, weights: Sequence[Fraction], room: Ceilings, owed: Sequence[Fraction]
) -> list[int]:
    """Share `total` out under the ceilings, or without them if they leave too little room."""
    if not room.can_fill(total, weights):
        room = room.without_limits()
    return room.apportion(total, weights, owed)
