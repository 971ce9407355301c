"""Which pieces of which documents make up each row, planned from their lengths alone.

A plan is made once. Other deals of it, which give documents new neighbours and keep the number of
rows, are computed for just the rows that are asked for.
"""

from collections.abc import Mapping
from itertools import accumulate, chain, pairwise
from typing import NamedTuple, TypeVar

import numpy as np

from lightning_sampling.lm.best_fit import fill_rows
from lightning_sampling.plan.integers import Ints, hashed, ints
from lightning_sampling.plan.layout import spread
from lightning_sampling.plan.permutation import permute, shuffled

T = TypeVar("T")
PackingPlan = Mapping[str, Ints]
_Row = list[tuple[int, int]]
"""Pieces and their lengths."""

_GROUP = 256
"""`concat` deals pieces anew inside groups of this many, whose total length cannot change."""


class Filling(NamedTuple):
    """The pieces of some rows, end to end, each with the range of its tokens that its row holds."""

    pieces: Ints
    begins: Ints
    ends: Ints
    widths: Ints
    """How many pieces each row has."""

    @classmethod
    def of_whole(cls, pieces: Ints, lengths: Ints, widths: Ints) -> "Filling":
        return cls(pieces, np.zeros_like(pieces), lengths, widths)

    def by_row(self, values: list[T]) -> list[list[T]]:
        """Of a value for each piece."""
        return [values[a:b] for a, b in pairwise(accumulate(self.widths.tolist(), initial=0))]


class Unpacked:
    def __init__(self, plan: PackingPlan, size: int, keeps_tail: bool) -> None:
        self._lengths = plan["pieces"][2]

    @staticmethod
    def plan(pieces: Ints, size: int, key: int | None) -> PackingPlan:
        return {"pieces": pieces}

    def count(self) -> int:
        return len(self._lengths)

    def rows(self, numbers: Ints, deal: int) -> Filling:
        return Filling.of_whole(numbers, self._lengths[numbers], np.ones_like(numbers))


class Concat:
    def __init__(self, plan: PackingPlan, size: int, keeps_tail: bool) -> None:
        self._lengths, self._starts, self._size = plan["pieces"][2], plan["starts"], size
        self._keeps_tail = keeps_tail

    @staticmethod
    def plan(pieces: Ints, size: int, key: int | None) -> PackingPlan:
        pieces = _in_random_order(pieces, key)
        totals = np.add.reduceat(pieces[2], np.arange(0, pieces.shape[1], _GROUP))
        return {"pieces": pieces, "starts": np.cumsum(np.append(0, totals))}

    def count(self) -> int:
        return (int(self._starts[-1]) + self._keeps_tail * (self._size - 1)) // self._size

    def rows(self, numbers: Ints, deal: int) -> Filling:
        total = int(self._starts[-1])
        begins, ends = edges = np.minimum(np.array([numbers, numbers + 1]) * self._size, total)
        if self._keeps_tail and self._size > 2 and total > 1:
            # A last row of one token has nothing to predict, so it takes one from the row before.
            edges -= edges == total - 1
        firsts = self._starts.searchsorted(begins, "right") - 1
        counts = self._starts.searchsorted(ends) - firsts
        # From here on there is a line for each group that a row reaches into.
        groups, owners = spread(firsts, counts), np.arange(len(numbers)).repeat(counts)
        members, lengths = self._dealt(groups, deal)
        reached = lengths.cumsum(1)
        low, high = (edges.take(owners, 1) - self._starts[groups])[:, :, None]
        # Of each piece, what the row holds.
        held = np.minimum(reached, high) - np.maximum(starts := reached - lengths, low)
        places = np.flatnonzero(held > 0)
        lines = places // _GROUP
        begins = np.maximum(low.take(lines) - starts.take(places), 0)
        widths = np.bincount(owners[lines], minlength=len(numbers))
        return Filling(members.take(places), begins, begins + held.take(places), widths)

    def _dealt(self, groups: Ints, deal: int) -> tuple[Ints, Ints]:
        """Each group's pieces and their lengths. The last is filled up with pieces of no length."""
        firsts = groups[:, None] * _GROUP
        members = firsts + np.arange(_GROUP)
        if deal:
            members = firsts + hashed(deal, members).argsort()
        lengths = self._lengths.take(members, mode="clip")
        lengths[members >= len(self._lengths)] = 0
        return members, lengths


class BestFit:
    """Pieces are sorted by length, and `slots` lists them row by row."""

    def __init__(self, plan: PackingPlan, size: int, keeps_tail: bool) -> None:
        self._lengths, self._size = plan["pieces"][2], size
        self._slots, self._starts, self._classes = plan["slots"], plan["starts"], plan["classes"]

    @staticmethod
    def plan(pieces: Ints, size: int, key: int | None) -> PackingPlan:
        pieces = _in_random_order(pieces, key)
        pieces = pieces[:, np.argsort(pieces[2], kind="stable")]
        patterns = fill_rows(pieces[2], size)
        wanted = np.concatenate([np.tile(pattern, times) for pattern, times in patterns])
        widths = np.repeat([len(pattern) for pattern, _ in patterns], [n for _, n in patterns])
        slots = np.empty_like(wanted)
        slots[np.argsort(wanted, kind="stable")] = np.arange(len(wanted))
        # Patterns come longest first; rows go by their first document, as near its order as can be.
        starts = np.cumsum(widths) - widths
        order = np.argsort(np.minimum.reduceat(pieces[0, slots], starts), kind="stable")
        return {
            "pieces": pieces,
            "slots": slots[spread(starts[order], widths[order])],
            "starts": np.cumsum(np.append(0, widths[order])),
            "classes": np.searchsorted(pieces[2], np.arange(size + 2)),
        }

    def count(self) -> int:
        return len(self._starts) - 1

    def rows(self, numbers: Ints, deal: int) -> Filling:
        if not deal:
            return self._planned(numbers, deal)
        # Rows pair up across a random point of a circle, which needs no inverse permutation.
        partners = (deal % self.count() - numbers) % self.count()
        both = self._planned(np.concatenate([numbers, partners]), deal)
        planned = both.by_row(list(zip(both.pieces.tolist(), both.ends.tolist(), strict=True)))
        rows = []
        for index, (number, other) in enumerate(
            zip(numbers.tolist(), partners.tolist(), strict=True)
        ):
            mine, theirs = planned[index], planned[len(numbers) + index]
            if number < other:
                mine = _divide(mine + theirs, self._size, deal + number)[0]
            elif other < number:
                mine = _divide(theirs + mine, self._size, deal + other)[1]
            rows.append(mine)
        pieces, lengths = ints(list(chain.from_iterable(rows))).reshape(-1, 2).T
        return Filling.of_whole(pieces, lengths, ints(list(map(len, rows))))

    def _planned(self, numbers: Ints, deal: int) -> Filling:
        widths = self._starts[numbers + 1] - self._starts[numbers]
        pieces = self._slots[spread(self._starts[numbers], widths)]
        lengths = self._lengths[pieces]
        if deal:
            # Pieces of one length can take each other's places.
            first, end = self._classes[lengths], self._classes[lengths + 1]
            pieces = first + permute(pieces - first, end - first, hashed(deal, lengths))
        return Filling.of_whole(pieces, lengths, widths)


def _divide(pool: _Row, size: int, key: int) -> tuple[_Row, _Row]:
    """Two rows' pieces, divided afresh so that both still fit. Bit n of a sum: n is reachable."""
    words = hashed(key % 2**64, np.arange(len(pool))).tolist()
    pool = [piece for _, piece in sorted(zip(words, pool, strict=True))]
    sums = [1]
    for _, length in pool:
        sums.append(sums[-1] | sums[-1] << length)
    total = sum(length for _, length in pool)
    # The sums that the first row may have; each choice below keeps one of them reachable.
    goals = (1 << min(size, total - 1) + 1) - (1 << max(total - size, 1))
    halves: tuple[_Row, _Row] = [], []
    for index in reversed(range(len(pool))):
        length = pool[index][1]
        can_take, can_leave = goals >> length & sums[index], goals & sums[index]
        takes = bool(can_take) and (not can_leave or words[index] & 1 == 1)
        goals >>= length * takes
        halves[not takes].append(pool[index])
    return halves


def _in_random_order(pieces: Ints, key: int | None) -> Ints:
    return pieces if key is None else pieces[:, shuffled(pieces.shape[1], key)]


PACKINGS: Mapping[str, type[Unpacked | Concat | BestFit]] = {
    "none": Unpacked,
    "concat": Concat,
    "best_fit": BestFit,
}
