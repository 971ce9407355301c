"""Deal rows to the sides of a hold-out, or to folds, by their classes and groups.

>>> classes = np.array([0] * 8 + [1] * 4)
>>> np.bincount(classes[held_by_class(classes, [8, 4], Fraction(1, 4), key=1)]).tolist()
[2, 1]

Classes and groups are numbered from 0. Checkpoints depend on every result here.
"""

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from lightning_sampling.plan.integers import Ints, Keys, below, hashed, ints
from lightning_sampling.plan.permutation import shuffled

Flags = NDArray[np.bool_]


def held_by_class(classes: Ints, sizes: Sequence[int], share: Fraction, key: int) -> Flags:
    """The share of each class's size within one row, and of them all rounded up.

    `sizes` also count the rows that an earlier hold-out took.
    """
    present = np.bincount(classes, minlength=len(sizes))
    counts, rests = zip(
        *(divmod(n * share.numerator, share.denominator) for n in sizes), strict=True
    )
    wanted = np.minimum(counts, present)
    by_rest = sorted(shuffled(len(sizes), key).tolist(), key=lambda number: -rests[number])
    with_room = [number for number in by_rest if wanted[number] < present[number]]
    wanted[with_room[: math.ceil(share * sum(sizes)) - int(wanted.sum())]] += 1
    ranks = _places(classes, key) - (present.cumsum() - present)[classes]
    return np.asarray(ranks < wanted[classes])


def folds_by_class(classes: Ints, count: int, key: int) -> Ints:
    """Each class, and the whole, is within one row of even."""
    return _places(classes, key) % count


def _places(classes: Ints, key: int) -> Ints:
    """Of each row, when they are sorted by class and shuffled within it."""
    order = shuffled(len(classes), key)
    order = order[classes[order].argsort(kind="stable")]
    places = np.empty_like(order)
    places[order] = np.arange(len(order))
    return places


def held_by_hash(hashes: Keys, share: Fraction, key: int, *, from_top: bool) -> Flags:
    """Each group for itself. Two shares that take opposite ends do not depend on each other."""
    return _drawn(hashes, key, from_top) < np.uint64(math.floor(share * 2**64))


def first_by_hash(hashes: Keys, sizes: Ints, count: int, key: int, *, from_top: bool) -> Flags:
    """The groups that `held_by_hash` would take first, until they have `count` rows."""
    order, is_held = _drawn(hashes, key, from_top).argsort(), np.zeros(len(hashes), bool)
    is_held[order] = sizes[order].cumsum() - sizes[order] < count
    return is_held


def folds_by_hash(hashes: Keys, count: int, key: int) -> Ints:
    return below(count, key, hashes.view(np.int64))


def _drawn(hashes: Keys, key: int, from_top: bool) -> Keys:
    return ~hashed(key, hashes) if from_top else hashed(key, hashes)


def balanced(groups: Ints, classes: Ints, shares: Sequence[float], key: int) -> Ints:
    """Each row's side, which is its group's.

    A group goes to the side that is furthest behind its share of the rows dealt so far, in that
    group's classes. So all sides get groups of all sizes, and the small ones, which come last, even
    things out. Errors count relative to a class's size, so that a rare class is not given up.
    """
    kinds = int(classes.max()) + 1
    pairs, counts = np.unique(groups * kinds + classes, return_counts=True)
    sizes = np.bincount(groups)
    bounds = (pairs // kinds).searchsorted(np.arange(len(sizes) + 1)).tolist()
    cells = list(zip((pairs % kinds).tolist(), counts.tolist(), strict=True))
    # All rows are one more class, which settles what the others leave open.
    totals = [*np.bincount(classes).tolist(), len(classes)]
    behind = [[0.0] * len(shares) for _ in totals]
    # Without the jitter, groups of distinct sizes would fall the same way under every seed.
    jittered = sizes * (1024 + below(1024, key, np.arange(len(sizes))))
    sides, sizes_of = [0] * len(sizes), sizes.tolist()
    for group in np.argsort(-jittered, kind="stable")[: np.count_nonzero(sizes)].tolist():
        held = [*cells[bounds[group] : bounds[group + 1]], (kinds, sizes_of[group])]
        scores = [0.0] * len(shares)
        for kind, count in held:
            owed, weight = behind[kind], count / totals[kind] ** 2
            for side, share in enumerate(shares):
                owed[side] += share * count
                scores[side] += weight * owed[side]
        side = sides[group] = scores.index(max(scores))
        for kind, count in held:
            behind[kind][side] -= count
    return ints(sides)[groups]
