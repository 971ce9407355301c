"""Choose the pieces of documents that make up each sequence, from their lengths alone.

A plan is a few integer arrays, made once and cached. Its `pieces` are the table that `overflow`
makes. A packing seed then rearranges the plan, so that documents get new neighbors in each pass
while the number of sequences stays the same. Seed 0 is the plan as it stands, and any other is
computed for just the sequences that are asked for.

>>> pieces = np.array([[0, 1, 2], [0, 0, 0], [3, 4, 1]])
>>> layout = Concat(Concat.plan(pieces, 4, None), 4, False).layout(np.array([0, 1]), 0)
>>> lengths = layout.ends - layout.begins
>>> layout.by_sequence(layout.pieces.tolist()), layout.by_sequence(lengths.tolist())
([[0, 1], [1, 2]], [[3, 1], [3, 1]])

Checkpoints depend on these arrangements, so the arithmetic must never change.
"""

from collections.abc import Mapping
from itertools import accumulate, chain, pairwise
from typing import NamedTuple, TypeVar

import numpy as np

from lightning_sampling.order.integers import Ints, hashed, ints
from lightning_sampling.order.layout import join_ranges
from lightning_sampling.order.permutation import full_permutation, permute

T = TypeVar("T")
PackingPlan = Mapping[str, Ints]
_Sequence = list[tuple[int, int]]
"""The number and the length of each piece in a sequence."""

_GROUP_SIZE = 256
"""`concat` shuffles pieces inside groups of this many, so that no group's start ever moves."""


class PackedLayout(NamedTuple):
    """The pieces of some sequences, end to end."""

    pieces: Ints
    """Each piece's column in the plan's table of pieces."""
    begins: Ints
    ends: Ints
    """The range of each piece's tokens that its sequence holds."""
    widths: Ints
    """The number of pieces in each sequence."""

    @classmethod
    def of_whole_pieces(cls, pieces: Ints, lengths: Ints, widths: Ints) -> "PackedLayout":
        return cls(pieces, np.zeros_like(pieces), lengths, widths)

    def by_sequence(self, values: list[T]) -> list[list[T]]:
        """Group a list with one value for each piece into one list for each sequence."""
        return [values[a:b] for a, b in pairwise(accumulate(self.widths.tolist(), initial=0))]


class Unpacked:
    """Each piece is a sequence of its own. The other packings have the same methods."""

    def __init__(self, plan: PackingPlan, max_length: int, keeps_tail: bool) -> None:
        self._lengths = plan["pieces"][2]

    @staticmethod
    def plan(pieces: Ints, max_length: int, key: int | None) -> PackingPlan:
        """Return the plan for some pieces. A packing shuffles them first if it is given a `key`."""
        return {"pieces": pieces}

    def count(self) -> int:
        """Return the number of sequences."""
        return len(self._lengths)

    def layout(self, numbers: Ints, seed: int) -> PackedLayout:
        """Return the pieces of the sequences with these numbers, under a packing seed."""
        return PackedLayout.of_whole_pieces(numbers, self._lengths[numbers], np.ones_like(numbers))


class Concat:
    """All pieces are laid end to end, and cut every `max_length` tokens.

    The plan's `starts` are the token offsets of the groups of pieces. The tokens that do not fill a
    last sequence are dropped, unless `keeps_tail` is set.
    """

    def __init__(self, plan: PackingPlan, max_length: int, keeps_tail: bool) -> None:
        self._lengths, self._group_starts = plan["pieces"][2], plan["starts"]
        self._max_length, self._keeps_tail = max_length, keeps_tail

    @staticmethod
    def plan(pieces: Ints, max_length: int, key: int | None) -> PackingPlan:
        pieces = _shuffle(pieces, key)
        totals = np.add.reduceat(pieces[2], np.arange(0, pieces.shape[1], _GROUP_SIZE))
        return {"pieces": pieces, "starts": np.cumsum(np.append(0, totals))}

    def count(self) -> int:
        full, tail = divmod(int(self._group_starts[-1]), self._max_length)
        return full + 1 if tail and self._keeps_tail else full

    def layout(self, numbers: Ints, seed: int) -> PackedLayout:
        total = int(self._group_starts[-1])
        bounds = np.minimum(np.array([numbers, numbers + 1]) * self._max_length, total)
        if self._keeps_tail and self._max_length > 2 and total > 1:
            # A last sequence of one token has nothing to predict, so it takes one from the one
            # before it.
            bounds -= bounds == total - 1
        first_groups = self._group_starts.searchsorted(bounds[0], "right") - 1
        group_counts = self._group_starts.searchsorted(bounds[1]) - first_groups

        # From here on, arrays have a line for each group that each sequence overlaps.
        groups = join_ranges(first_groups, group_counts)
        sequences = np.arange(len(numbers)).repeat(group_counts)
        pieces, lengths = self._shuffle_groups(groups, seed)
        piece_ends = lengths.cumsum(1)
        piece_starts = piece_ends - lengths
        low, high = (bounds.take(sequences, 1) - self._group_starts[groups])[:, :, None]
        overlaps = np.minimum(piece_ends, high) - np.maximum(piece_starts, low)

        used = np.flatnonzero(overlaps > 0)
        lines = used // _GROUP_SIZE
        begins = np.maximum(low.take(lines) - piece_starts.take(used), 0)
        widths = np.bincount(sequences[lines], minlength=len(numbers))
        return PackedLayout(pieces.take(used), begins, begins + overlaps.take(used), widths)

    def _shuffle_groups(self, groups: Ints, seed: int) -> tuple[Ints, Ints]:
        """Return each group's pieces in the seed's order, and their lengths.

        The last group is filled up with pieces of length 0.
        """
        firsts = groups[:, None] * _GROUP_SIZE
        pieces = firsts + np.arange(_GROUP_SIZE)
        if seed:
            pieces = firsts + hashed(seed, pieces).argsort()
        lengths = self._lengths.take(pieces, mode="clip")
        lengths[pieces >= len(self._lengths)] = 0
        return pieces, lengths


class BestFit:
    """Sequences are filled with whole pieces, as tightly as their lengths allow.

    The plan's `pieces` are sorted by length, and `classes[n]` is the first piece of at least `n`
    tokens. `slots` lists the pieces sequence by sequence, and `starts` has each sequence's first
    slot. Under a seed, pieces of equal length trade places, and sequences then pair up and divide
    their pieces afresh.
    """

    def __init__(self, plan: PackingPlan, max_length: int, keeps_tail: bool) -> None:
        self._lengths, self._max_length = plan["pieces"][2], max_length
        self._slots, self._starts = plan["slots"], plan["starts"]
        self._first_of_length = plan["classes"]

    @staticmethod
    def plan(pieces: Ints, max_length: int, key: int | None) -> PackingPlan:
        pieces = _shuffle(pieces, key)
        pieces = pieces[:, np.argsort(pieces[2], kind="stable")]
        patterns = find_patterns(pieces[2], max_length)
        slot_lengths = np.concatenate([np.tile(pattern, times) for pattern, times in patterns])
        widths = np.repeat([len(pattern) for pattern, _ in patterns], [n for _, n in patterns])
        slots = np.empty_like(slot_lengths)
        slots[np.argsort(slot_lengths, kind="stable")] = np.arange(len(slots))
        # Patterns come longest first. Sorting the sequences by their first document brings them as
        # near to the source's order as they can be.
        starts = np.cumsum(widths) - widths
        order = np.argsort(np.minimum.reduceat(pieces[0, slots], starts), kind="stable")
        return {
            "pieces": pieces,
            "slots": slots[join_ranges(starts[order], widths[order])],
            "starts": np.cumsum(np.append(0, widths[order])),
            "classes": np.searchsorted(pieces[2], np.arange(max_length + 2)),
        }

    def count(self) -> int:
        return len(self._starts) - 1

    def layout(self, numbers: Ints, seed: int) -> PackedLayout:
        if not seed:
            return self._fill_slots(numbers, seed)
        # Sequences pair up across a random point of a circle, which needs no inverse permutation.
        partners = (seed % self.count() - numbers) % self.count()
        layout = self._fill_slots(np.concatenate([numbers, partners]), seed)
        filled = layout.by_sequence(
            list(zip(layout.pieces.tolist(), layout.ends.tolist(), strict=True))
        )
        sequences = []
        pairs = zip(numbers.tolist(), partners.tolist(), strict=True)
        for index, (number, partner) in enumerate(pairs):
            own, partners_own = filled[index], filled[len(numbers) + index]
            if number < partner:
                own = _redivide(own + partners_own, self._max_length, seed + number)[0]
            elif partner < number:
                own = _redivide(partners_own + own, self._max_length, seed + partner)[1]
            sequences.append(own)
        pieces, lengths = ints(list(chain.from_iterable(sequences))).reshape(-1, 2).T
        return PackedLayout.of_whole_pieces(pieces, lengths, ints(list(map(len, sequences))))

    def _fill_slots(self, numbers: Ints, seed: int) -> PackedLayout:
        """Return the planned sequences, after pieces of equal length have traded places."""
        widths = self._starts[numbers + 1] - self._starts[numbers]
        pieces = self._slots[join_ranges(self._starts[numbers], widths)]
        lengths = self._lengths[pieces]
        if seed:
            first, end = self._first_of_length[lengths], self._first_of_length[lengths + 1]
            pieces = first + permute(pieces - first, end - first, hashed(seed, lengths))
        return PackedLayout.of_whole_pieces(pieces, lengths, widths)


PACKINGS: Mapping[str, type[Unpacked | Concat | BestFit]] = {
    "none": Unpacked,
    "concat": Concat,
    "best_fit": BestFit,
}


def find_patterns(lengths: Ints, max_length: int) -> list[tuple[list[int], int]]:
    """Return patterns of lengths that fit a sequence, and how many sequences have each pattern.

    >>> find_patterns(np.array([4, 3, 3, 2, 6, 2]), max_length=10)
    [([6, 4], 1), ([3, 3, 2, 2], 1)]

    A sequence starts with the longest piece left, and is closed exactly by one piece or two
    whenever the remaining lengths allow. Each pattern is used as often as it can be, so the work
    grows with the number of different lengths and not with the number of pieces.
    """
    counts = np.bincount(lengths, minlength=max_length + 1)
    patterns = []
    while len(left := np.flatnonzero(counts)):
        totals = np.cumsum(counts[left])
        median = int(left[np.searchsorted(totals, totals[-1] / 2)])
        pattern = _take_pattern(counts, int(left[-1]), max_length, median)
        used, times = np.unique(pattern, return_counts=True)
        repeats = int((counts[used] // times).min())
        counts[used] -= repeats * times
        patterns.append((pattern, repeats + 1))
    return patterns


def _take_pattern(counts: Ints, longest: int, max_length: int, median: int) -> list[int]:
    """Return the lengths of one sequence, and subtract them from `counts`."""
    pattern: list[int] = []
    chosen, gap = [longest], max_length
    while chosen:
        for length in chosen:
            counts[length] -= 1
        pattern += chosen
        gap -= sum(chosen)
        chosen = _choose_next(counts[: min(gap, longest) + 1], gap, median)
    return pattern


def _choose_next(counts: Ints, gap: int, median: int) -> list[int]:
    """Return the next lengths to put into a gap, or none. `counts[n]` pieces have the length n."""
    if gap < len(counts) and counts[gap]:
        return [gap]
    shortest = gap - len(counts) + 1
    if 0 < gap and shortest < len(counts):
        # Entry i is how often the lengths `shortest + i` and `gap - shortest - i` can go together.
        supply = np.minimum(counts[shortest:], counts[shortest:][::-1])
        if gap % 2 == 0:
            supply[gap // 2 - shortest] //= 2
        if supply[best := int(supply.argmax())]:
            return [shortest + best, gap - shortest - best]
    fitting = np.flatnonzero(counts)
    if not len(fitting):
        return []
    # Leave a gap that two ordinary pieces can close, not one that only a rare short piece would.
    leaving_room = fitting[fitting <= gap - 2 * median]
    if len(leaving_room):
        length = int(leaving_room[-1])
        return [length] * int(min(counts[length], (gap - 2 * median) // length))
    return [int(fitting[0] if 3 * fitting[0] <= gap else fitting[-1])]


def _redivide(pool: _Sequence, max_length: int, key: int) -> tuple[_Sequence, _Sequence]:
    """Divide the pieces of two sequences at random, so that both fit and neither is empty.

    This is a subset sum. A set of sums is an integer whose bit n is set if n is among them.
    """
    hashes = hashed(key % 2**64, np.arange(len(pool))).tolist()
    pool = [piece for _, piece in sorted(zip(hashes, pool, strict=True))]
    # `reachable[i]` holds the sums of all subsets of the first i pieces.
    reachable = [1]
    for _, length in pool:
        reachable.append(reachable[-1] | (reachable[-1] << length))
    total = sum(length for _, length in pool)
    least, most = max(total - max_length, 1), min(max_length, total - 1)
    # These are the sums that the first sequence may have. Each choice below keeps one reachable.
    goals = (1 << (most + 1)) - (1 << least)
    first: _Sequence = []
    second: _Sequence = []
    for index in reversed(range(len(pool))):
        length = pool[index][1]
        can_take, can_leave = (goals >> length) & reachable[index], goals & reachable[index]
        if can_take and (not can_leave or hashes[index] & 1):
            goals >>= length
            first.append(pool[index])
        else:
            second.append(pool[index])
    return first, second


def _shuffle(pieces: Ints, key: int | None) -> Ints:
    return pieces if key is None else pieces[:, full_permutation(pieces.shape[1], key)]
