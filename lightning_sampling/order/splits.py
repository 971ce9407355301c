"""Assign rows to a hold-out or to folds, by their classes and groups.

>>> classes = np.array([0] * 8 + [1] * 4)
>>> np.bincount(classes[hold_out_by_class(classes, [8, 4], Fraction(1, 4), key=1)]).tolist()
[2, 1]

Classes and groups are numbered from 0. Checkpoints depend on every result here.
"""

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from lightning_sampling.order.integers import Ints, Keys, below, hashed, ints
from lightning_sampling.order.permutation import full_permutation

Flags = NDArray[np.bool_]


def hold_out_by_class(classes: Ints, sizes: Sequence[int], share: Fraction, key: int) -> Flags:
    """Return which rows a stratified hold-out takes.

    Each class gives its share to within one row, and the total is the share of all rows, rounded
    up. `sizes` are those of the classes, including the rows that an earlier hold-out took.
    """
    present = np.bincount(classes, minlength=len(sizes))
    counts, remainders = zip(
        *(divmod(n * share.numerator, share.denominator) for n in sizes), strict=True
    )
    wanted = np.minimum(counts, present)
    by_remainder = sorted(
        full_permutation(len(sizes), key).tolist(), key=lambda number: -remainders[number]
    )
    with_room = [number for number in by_remainder if wanted[number] < present[number]]
    wanted[with_room[: math.ceil(share * sum(sizes)) - int(wanted.sum())]] += 1
    ranks = _shuffled_places(classes, key) - (present.cumsum() - present)[classes]
    return np.asarray(ranks < wanted[classes])


def folds_by_class(classes: Ints, count: int, key: int) -> Ints:
    """Return each row's fold. Every class, and all rows, are spread evenly to within one row."""
    return _shuffled_places(classes, key) % count


def _shuffled_places(classes: Ints, key: int) -> Ints:
    """Return each row's place once the rows are sorted by class and shuffled within it."""
    order = full_permutation(len(classes), key)
    order = order[classes[order].argsort(kind="stable")]
    places = np.empty_like(order)
    places[order] = np.arange(len(order))
    return places


def hold_out_by_hash(hashes: Keys, share: Fraction, key: int, *, from_top: bool) -> Flags:
    """Return which groups are held out, where each group's own hash alone decides.

    Two hold-outs that take opposite ends of the range of hashes do not depend on each other.
    """
    return _random_values(hashes, key, from_top) < np.uint64(math.floor(share * 2**64))


def hold_out_first_by_hash(
    hashes: Keys, sizes: Ints, count: int, key: int, *, from_top: bool
) -> Flags:
    """Return which groups `hold_out_by_hash` would take first, until they have `count` rows."""
    order, is_held = _random_values(hashes, key, from_top).argsort(), np.zeros(len(hashes), bool)
    is_held[order] = sizes[order].cumsum() - sizes[order] < count
    return is_held


def folds_by_hash(hashes: Keys, count: int, key: int) -> Ints:
    """Return each group's fold, which its own hash alone decides."""
    return below(count, key, hashes.view(np.int64))


def _random_values(hashes: Keys, key: int, from_top: bool) -> Keys:
    return ~hashed(key, hashes) if from_top else hashed(key, hashes)


def assign_groups(
    groups: Ints, classes: Ints, shares: Sequence[float], key: int, fixed: Ints | None = None
) -> Ints:
    """Return each row's split, as an index into `shares`, such that no group is divided.

    A group goes to the split that is furthest behind its share of the rows assigned so far, in that
    group's classes. So all splits get groups of all sizes, and the small ones, which come last,
    even things out. Errors count relative to a class's size, so that a rare class is not given up.

    `fixed` has the split of each group that must go to one, and -1 for the others.
    """
    class_count = int(classes.max()) + 1
    pairs, counts = np.unique(groups * class_count + classes, return_counts=True)
    sizes = np.bincount(groups)
    bounds = (pairs // class_count).searchsorted(np.arange(len(sizes) + 1)).tolist()
    cells = list(zip((pairs % class_count).tolist(), counts.tolist(), strict=True))
    # All rows are one more class, which settles what the others leave open.
    totals = [*np.bincount(classes).tolist(), len(classes)]
    behind = [[0.0] * len(shares) for _ in totals]
    # Without the jitter, groups of distinct sizes would fall the same way under every seed.
    jittered = sizes * (1024 + below(1024, key, np.arange(len(sizes))))
    splits, sizes_of = [0] * len(sizes), sizes.tolist()
    order = np.argsort(-jittered, kind="stable")[: np.count_nonzero(sizes)]
    fixed = np.full(len(sizes), -1) if fixed is None else fixed
    for group in order[np.argsort(fixed[order] < 0, kind="stable")].tolist():
        held = [*cells[bounds[group] : bounds[group + 1]], (class_count, sizes_of[group])]
        scores = [0.0] * len(shares)
        for class_number, count in held:
            owed, weight = behind[class_number], count / totals[class_number] ** 2
            for split, share in enumerate(shares):
                owed[split] += share * count
                scores[split] += weight * owed[split]
        split = splits[group] = scores.index(max(scores)) if fixed[group] < 0 else fixed[group]
        for class_number, count in held:
            behind[class_number][split] -= count
    return ints(splits)[groups]
