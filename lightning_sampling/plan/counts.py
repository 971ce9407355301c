"""How many samples each source gives in each epoch."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from itertools import pairwise
from operator import attrgetter

from lightning_sampling.config.module import Config
from lightning_sampling.config.source import SourceConfig
from lightning_sampling.errors import SamplingError, listing
from lightning_sampling.plan.integers import MAX_SIZE, Ints, ints
from lightning_sampling.plan.shares import apportion, quotas, tempered


@dataclass(frozen=True)
class Stage:
    """A stretch of the run with one set of weights."""

    start: int
    quotas: list[Fraction]
    counts: Ints
    """Of a whole epoch in this stage."""


class Counts:
    """`sizes` holds each source's training rows, or None for a stream of unknown length.

    `worth` gives how much of what the weights are shares of is in a mean sample of a source.
    """

    def __init__(
        self,
        config: Config,
        sizes: Mapping[str, int | None],
        worth: Callable[[str], Fraction] = lambda name: Fraction(1),
    ) -> None:
        self._config = config
        self._sources = [config.sources[name] for name in sorted(sizes)]
        self.names = [source.name for source in self._sources]
        self.sizes = [sizes[name] for name in self.names]
        self._ceilings = list(map(_ceiling, self._sources, self.sizes))
        self._budgets = list(map(_budget, self._sources, self.sizes))
        self.warnings: list[str] = []
        self.notes: list[str] = []
        self._partial_epochs: dict[int, list[Ints]] = {}

        weights = self._weights(worth)
        drawn = [any(by_stage) for by_stage in zip(*(stage for _, stage in weights), strict=True)]
        self._check_sizes(drawn)
        self.epoch_size = config.epoch_size or self._default_epoch_size(
            drawn, [w for _, w in weights]
        )
        if not 0 < self.epoch_size <= MAX_SIZE:
            raise SamplingError(
                f"sources: an epoch of {listing(self.names)} has {self.epoch_size:,} samples; it "
                "needs between 1 and 2**55. Change a fraction, max_samples or weight."
            )
        starts = [0] + [stage.start(self.epoch_size) for stage in config.schedule]
        for number, (earlier, later) in enumerate(pairwise(starts[1:]), start=1):
            if later <= earlier:
                raise SamplingError(
                    f"schedule.{number}: starts at sample {later:,}, not after the stage before "
                    f"it ({earlier:,}). List the stages in the order in which they start."
                )
        self.stages = [
            self._stage(where, start, of_stage)
            for (where, of_stage), start in zip(weights, starts[-len(weights) :], strict=True)
        ]
        firsts = {stage.start // self.epoch_size for stage in self.stages}
        self._eras = sorted(firsts | {epoch + 1 for epoch in firsts})
        self._before_eras = [[0] * len(self.names)]

    def segments(self, epoch: int) -> list[Ints]:
        """The counts of each stage's part of an epoch, in order."""
        begin, end = epoch * self.epoch_size, (epoch + 1) * self.epoch_size
        start = attrgetter("start")
        current = bisect_right(self.stages, begin, key=start) - 1
        stages = self.stages[current : bisect_left(self.stages, end, key=start)]
        if len(stages) == 1:
            return [stages[0].counts]
        if epoch not in self._partial_epochs:
            bounds = [begin, *(stage.start for stage in stages[1:]), end]
            room, segments = self._ceilings, []
            for stage, (first, last) in zip(stages, pairwise(bounds), strict=True):
                segment = apportion(last - first, stage.quotas, room)
                room = [None if r is None else r - n for r, n in zip(room, segment, strict=True)]
                segments.append(ints(segment))
            self._partial_epochs[epoch] = segments
        return self._partial_epochs[epoch]

    def of_epoch(self, epoch: int) -> Ints:
        return ints(sum(self.segments(epoch)))

    def eras(self) -> list[int]:
        """The epochs at which the counts may change."""
        return self._eras

    def before(self, epoch: int) -> list[int]:
        """Each source's samples in all earlier epochs."""
        era = bisect_right(self._eras, epoch) - 1
        for earlier in range(len(self._before_eras) - 1, era):
            self._before_eras.append(self._before_in(earlier, self._eras[earlier + 1]))
        return self._before_in(era, epoch)

    def _before_in(self, era: int, epoch: int) -> list[int]:
        first = self._eras[era]
        columns = self._before_eras[era], self.of_epoch(first).tolist()
        return [total + (epoch - first) * count for total, count in zip(*columns, strict=True)]

    def _weights(self, worth: Callable[[str], Fraction]) -> list[tuple[str, list[Fraction]]]:
        """Each stage's config path and weights, in samples. A source that is off has none."""
        config, stages = self._config, []
        current = {source.name: source.weight for source in self._sources}
        if not config.schedule or config.schedule[0].start(1):
            stages.append(("sources", current))
        for number, stage in enumerate(config.schedule):
            current = {**current, **stage.weights}
            stages.append((f"schedule.{number}", current))
        return [
            (
                where,
                [self._weight(index, given[name], worth) for index, name in enumerate(self.names)],
            )
            for where, given in stages
        ]

    def _weight(
        self, index: int, given: Fraction | None, worth: Callable[[str], Fraction]
    ) -> Fraction:
        source, temperature = self._sources[index], self._config.temperature
        if source.is_off:
            return Fraction(0)
        if given is not None:
            return given and given / worth(source.name)
        budget = self._known_budget(index)
        if not budget:
            self._check_rows(index)
            self._warn_no_rows(index)
        if not (temperature and budget):
            return Fraction(budget)
        each = worth(source.name)
        return tempered(math.ceil(budget * each), temperature) / each

    def _known_budget(self, index: int) -> int:
        budget = self._budgets[index]
        if budget is None:
            raise SamplingError(
                f"sources.{self.names[index]}: a stream of unknown length needs a number of "
                "samples per epoch. Set max_samples or num_rows, or a weight and epoch_size."
            )
        return budget

    def _check_sizes(self, drawn: list[bool]) -> None:
        for index in range(len(self.names)):
            if drawn[index]:
                self._check_rows(index)

    def _check_rows(self, index: int) -> None:
        if self.sizes[index] == 0:
            raise SamplingError(
                f"sources.{self.names[index]}: has no training rows. Check its data, filter, "
                "val_split and test_split, or turn it off with max_samples: 0."
            )

    def _warn_no_rows(self, index: int) -> None:
        source = self._sources[index]
        option = "fraction" if self._ceilings[index] == 0 else "weight"
        fix = "fraction" if option == "fraction" else "weight or epoch_size"
        self.warnings.append(
            f"sources.{source.name}: its share rounds down to no rows in an epoch, so it is not "
            f"trained on. Raise {fix}, or set {option}: 0 to turn it off."
        )

    def _default_epoch_size(self, drawn: list[bool], stages: list[list[Fraction]]) -> int:
        budgets = [self._known_budget(i) if drawn[i] else 0 for i in range(len(drawn))]
        if not self._config.shares_epoch:
            return sum(budgets)
        total = sum(min(b, size or b) for b, size in zip(budgets, self.sizes, strict=True))
        # A stage that draws only on sources with ceilings may not be able to fill that much.
        fillable = [int(sum(quotas(total, weights, self._ceilings))) for weights in stages]
        if 0 < (least := min(fillable)) < total:
            self.notes.append(
                f"An epoch has {least:,} samples: one stage's ceilings allow no more."
            )
        return least or total

    def _stage(self, where: str, start: int, weights: list[Fraction]) -> Stage:
        active = [index for index, weight in enumerate(weights) if weight]
        exact = quotas(self.epoch_size, weights, self._ceilings)
        if sum(exact) < self.epoch_size:
            allowed = listing(f"{self.names[i]}: {self._ceilings[i]:,}" for i in active)
            raise SamplingError(
                f"epoch_size: {self.epoch_size:,} samples cannot be filled from {where}, where "
                f"the sources with a weight allow {int(sum(exact)):,} ({allowed}). Lower "
                "epoch_size, or raise a weight, fraction or max_samples."
            )
        counts = apportion(self.epoch_size, exact, self._ceilings)
        for index in active:
            if not counts[index]:
                self._warn_no_rows(index)
        plain = quotas(self.epoch_size, weights, [None] * len(weights))
        capped = [index for index in active if exact[index] < plain[index]]
        self.notes += [
            f"{self.names[i]}: its ceiling of {counts[i]:,} overrides its weight, which asks for "
            f"{round(plain[i]):,}" + ("." if where == "sources" else f" in {where}.")
            for i in capped
        ]
        if capped and all(counts[i] in (self._ceilings[i], self.sizes[i]) for i in active):
            free = [i for i in active if counts[i] != self._ceilings[i]]
            if len(free) <= 1 and not (free and self._config.epoch_size):
                self.warnings.append(
                    f"{where}: the weights of {listing(self.names[i] for i in active)} have no "
                    "effect, because fraction and max_samples settle every count. Set a smaller "
                    "epoch_size, or raise those ceilings."
                )
        return Stage(start, exact, ints(counts))


def _ceiling(source: SourceConfig, size: int | None) -> int | None:
    limits = [] if source.max_samples is None else [source.max_samples]
    if source.fraction is not None:
        if size is None and source.fraction:
            raise SamplingError(
                f"sources.{source.name}.fraction: {float(source.fraction)} of a stream of unknown "
                "length is no number of rows. Set num_rows, or use max_samples."
            )
        limits.append(math.floor((size or 0) * source.fraction))
    return min(limits, default=None)


def _budget(source: SourceConfig, size: int | None) -> int | None:
    ceiling = _ceiling(source, size)
    if size is None or source.fraction is not None:
        return ceiling
    return size if ceiling is None else min(size, ceiling)
