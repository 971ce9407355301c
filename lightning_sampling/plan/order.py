"""The order from one change on, or from the start of the run."""

from collections.abc import Mapping, Sequence
from fractions import Fraction
from functools import cached_property
from itertools import compress

import numpy as np

from lightning_sampling.plan.blocks import BlockOrder
from lightning_sampling.plan.grants import NO_GRANT, Grant, Grants, carried_on, grant_for
from lightning_sampling.plan.history import Change, Standing
from lightning_sampling.plan.integers import MAX_SIZE, Ints, ints, make_key
from lightning_sampling.plan.interleave import Interleave
from lightning_sampling.plan.schedule import Outset, Schedule
from lightning_sampling.plan.terms import Terms

_OWED_DECIMALS = 6


class Course:
    """What would come if there were no further change. Sources are numbered as in `names`."""

    def __init__(
        self,
        terms: Terms,
        change: Change | None,
        names: Sequence[str],
        in_blocks: Mapping[int, BlockOrder],
    ) -> None:
        self.in_blocks = in_blocks
        self.terms, self.change, self.names = terms, change, names
        self._standings = change.standings if change else {}
        if change is None:
            self.schedule = Schedule(terms)
        else:
            drawn = [self._standings[n].drawn if n in self._standings else 0 for n in terms.sources]
            self.schedule = Schedule(terms, change.outset, change.reweighted, drawn, change.owed)
        numbers = {name: number for number, name in enumerate(names)}
        self.numbers = ints([numbers[name] for name in terms.sources])
        """Of the terms' sources."""
        self._order: EpochOrder | None = None

    def order(self, epoch: int) -> "EpochOrder":
        if self._order is None or self._order.epoch != epoch:
            self._order = EpochOrder(self, epoch)
        return self._order

    def numbered(self, counts: Sequence[int] | Ints) -> Ints:
        """From the numbering of the terms."""
        result = np.zeros(len(self.names), np.int64)
        result[self.numbers] = counts
        return result

    def standings(self, epoch: int) -> dict[str, Standing]:
        """At the start of an epoch, or of this course."""
        schedule, is_first = self.schedule, epoch == self.schedule.outset.epoch
        result = {n: at if is_first else at.in_next_epoch() for n, at in self._standings.items()}
        columns = (
            self.terms.sources.items(),
            schedule.of_epoch(epoch).tolist(),
            schedule.before(epoch),
        )
        for (name, source), count, earlier in zip(*columns, strict=True):
            if name in result and (is_first or source.resample == "rotate"):
                _, grant, drawn = result[name]
                grant = grant._replace(offset=grant.offset + earlier) if earlier else grant
            else:
                grant, drawn = grant_for(self.terms, name, epoch, count, earlier), 0
            result[name] = Standing(source.identity, grant, drawn)
        return result

    def change_at(
        self,
        epoch: int,
        position: int,
        drawn: Ints,
        terms: Terms,
        reweighted: Mapping[str, float],
        *,
        ends_epoch: bool = False,
    ) -> Change:
        """To other terms or weights, once the epoch has drawn this much of each source."""
        standings, owed = dict(self.order(epoch).standings), self._owed(epoch, drawn)
        for name, count in zip(self.names, drawn.tolist(), strict=True):
            if name in standings:
                standings[name] = standings[name]._replace(drawn=count)
        if ends_epoch:
            epoch, position = epoch + 1, 0
            standings = {name: standing.in_next_epoch() for name, standing in standings.items()}

        length = self.schedule.length(epoch) if position else terms.epoch_size
        outset = Outset(epoch, position, self.schedule.first_sample(epoch), length)
        schedule = Schedule(terms, outset, reweighted)
        owed = {name: samples for name, samples in owed.items() if schedule.weights[0].get(name)}
        if position and terms != self.terms and "quota" not in (terms.batching, self.terms.batching):
            # A source may be several batches ahead of its share or behind it. To share the rest of
            # the epoch out afresh would make that lasting, though nobody asked for other counts.
            shares = schedule.shares_from((epoch, position))
            if shares == self.schedule.shares_from((epoch, position)):
                outset = outset._replace(kept_counts=self.order(epoch).left(drawn, len(shares)))
        schedule = Schedule(terms, outset, reweighted, owed=owed)
        in_laps = set() if position else _in_whole_laps(terms, schedule)
        for name, source in terms.sources.items():
            identity, grant, count = standings.pop(name, None) or (None, NO_GRANT, 0)
            if identity != source.identity:
                grant = grant_for(terms, name, epoch, 0, 0)._replace(offset=-count)
            elif source.resample == "rotate" and not grant.offset + count:
                # Its window might lie across the end of the lasting permutation.
                grant = grant._replace(size=0)
            taken = grant.offset + count
            ends_lap = taken >= grant.size and not (grant.start + taken) % (source.size or MAX_SIZE)
            # With no standing, a source has a grant in each epoch.
            if not (ends_lap and name in in_laps) and (position or source.resample == "rotate"):
                grant = carried_on(grant, terms, name, count)
                standings[name] = Standing(source.identity, grant, count)
        return Change(outset, 0, reweighted, standings, owed)

    def _owed(self, epoch: int, drawn: Ints) -> dict[str, float]:
        """Return what each source has had too little of, once an epoch has drawn this much.

        Each change rounds the rest of its epoch anew. If nothing were carried over, frequent
        changes would round a small source's samples away. The epochs that lie whole between two
        changes add nothing.
        """
        if self.change is None:
            return {}
        schedule, first = self.schedule, self.schedule.outset.epoch
        given = {
            first: schedule.of_epoch(first),
            epoch: (drawn - self.order(epoch).drawn)[self.numbers],
        }
        owed = [Fraction(repr(self.change.owed.get(name, 0))) for name in self.terms.sources]
        for number, counts in given.items():
            columns = owed, schedule.due(number, int(counts.sum())), counts.tolist()
            owed = [before + due - count for before, due, count in zip(*columns, strict=True)]
        rounded = (float(round(samples, _OWED_DECIMALS)) for samples in owed)
        return {
            name: samples
            for name, samples in zip(self.terms.sources, rounded, strict=True)
            if samples
        }


def _in_whole_laps(terms: Terms, schedule: Schedule) -> set[str]:
    """The sources of which every epoch takes whole laps."""
    sizes = ints([source.size or MAX_SIZE for source in terms.sources.values()])
    is_whole = np.all([schedule.of_epoch(era) % sizes == 0 for era in schedule.eras], axis=0)
    return set(compress(terms.sources, is_whole))


class EpochOrder:
    """A course's part of an epoch, from the position `start` on."""

    def __init__(self, course: Course, epoch: int) -> None:
        self.course, self.epoch, self.standings = course, epoch, course.standings(epoch)
        self.start = max(course.schedule.outset[:2], (epoch, 0))[1]
        self.segments = list(map(course.numbered, course.schedule.segments(epoch)))
        self._by_number = [self.standings.get(name) for name in course.names]
        self.drawn = ints([standing.drawn if standing else 0 for standing in self._by_number])
        """Before its start."""
        self.counts = ints(self.drawn + sum(self.segments))
        self.size = self.start + int((self.counts - self.drawn).sum())

    def left(self, drawn: Ints, stages: int) -> list[dict[str, int]]:
        """Return what each source still has to give in each of the epoch's last stages."""
        until_ends = self.drawn + np.cumsum(self.segments, axis=0)[-stages:] - drawn
        segments = np.diff(np.maximum(until_ends, 0), axis=0, prepend=0).tolist()
        return [
            {name: count for name, count in zip(self.course.names, counts, strict=True) if count}
            for counts in segments
        ]

    def interleave(self, counts: Ints, *label: int | str) -> Interleave:
        terms = self.course.terms
        varying = (terms.seed, self.epoch) if terms.shuffle else ()
        label = (*label, "from", self.start) if self.start else label
        return Interleave(counts, make_key(*varying, "interleave", *label), self.course.numbers)

    @cached_property
    def grants(self) -> Grants:
        sources = self.course.terms.sources
        grants: list[Grant] = [at.grant if at else NO_GRANT for at in self._by_number]
        sizes = [sources[name].size if name in sources else 1 for name in self.course.names]
        return Grants(grants, sizes, self.course.in_blocks)
