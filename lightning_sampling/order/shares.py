"""Share a number of samples out by weight, exactly.

>>> apportion(10, [Fraction(1)] * 3, ceilings=[None, None, 1])
[5, 4, 1]
"""

import math
from collections.abc import Sequence
from decimal import MAX_EMAX, Context, Decimal
from fractions import Fraction


def exact_shares(
    total: int, weights: Sequence[Fraction], ceilings: Sequence[int | None]
) -> list[Fraction]:
    """Share `total` out by weight, unrounded. What a ceiling cuts off goes to the others."""
    limited = [
        (ceiling / weight, index)
        for index, (weight, ceiling) in enumerate(zip(weights, ceilings, strict=True))
        if weight and ceiling is not None
    ]
    left, weight = Fraction(total), sum(weights, Fraction(0))
    full: dict[int, Fraction] = {}
    for room, index in sorted(limited):
        if room * weight > left:
            break
        full[index] = room * weights[index]
        left, weight = left - full[index], weight - weights[index]
    rate = left / weight if weight else Fraction(0)
    return [full.get(index, rate * share) for index, share in enumerate(weights)]


def apportion(
    total: int,
    weights: Sequence[Fraction],
    ceilings: Sequence[int | None],
    owed: Sequence[Fraction] = (),
) -> list[int]:
    """Share `total` out in whole numbers, by largest remainder. A tie goes to the earlier source.

    `owed` is what each source has had too little of so far. It decides only which way a share is
    rounded, and the smaller a source is, the more its debt counts.

    >>> apportion(10, [Fraction(99), Fraction(1)], [None, None], owed=[-0.5, 0.5])
    [9, 1]
    """
    exact = exact_shares(total, weights, ceilings)
    counts, is_owed = [math.floor(share) for share in exact], any(owed)

    def claim(at: int) -> Fraction | float:
        """Return how strongly a source asks to be rounded up."""
        if not (rest := exact[at] - counts[at]):
            return -math.inf
        return (rest + owed[at] - Fraction(1, 2)) / exact[at] if is_owed else rest

    for index in sorted(range(len(exact)), key=lambda at: -claim(at))[: total - sum(counts)]:
        counts[index] += 1
    return counts


def apply_temperature(budget: int, temperature: Fraction) -> Fraction:
    """Return `budget ** (1 / temperature)`, in decimals, as float powers differ by platform."""
    working, rounded = Context(prec=40, Emax=MAX_EMAX), Context(prec=30, Emax=MAX_EMAX)
    exponent = working.divide(Decimal(temperature.denominator), Decimal(temperature.numerator))
    return Fraction(rounded.plus(working.power(Decimal(budget), exponent)))
