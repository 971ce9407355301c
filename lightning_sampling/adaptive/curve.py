"""A source's training loss over the run, and how fast it is falling.

>>> curve = []
>>> for n in range(100, 1000, 100):
...     curve = extended(curve, Span(n - 50, n + 50, loss=2 + 30 * n**-0.5, weight=1))
>>> [round(number, 6) for number in fit(curve)]
[2.0, 30.0, 0.5]
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

FEWEST_SPANS = 5
"""A law has three parameters, and would pass through fewer whatever they were."""

_MOST_SPANS = 128
_EXPONENTS = np.arange(5, 80) / 100
_ROUNDING = 1e-6
"""Falls are only compared, so without this the rounding of flat losses would decide the shares."""


class Span(NamedTuple):
    """A mean loss between two counts of the samples of all sources."""

    begin: int
    end: int
    loss: float
    weight: float


class Law(NamedTuple):
    """After n samples the loss is `limit + scale * n**-exponent`."""

    limit: float
    scale: float
    exponent: float

    def fall(self, samples: int) -> float:
        """For one more sample. A loss that rises has none."""
        return max(self.exponent * self.scale * float(samples ** (-self.exponent - 1)), 0.0)


def extended(curve: Sequence[Span], span: Span) -> list[Span]:
    """A long curve joins the two spans that are closest on a log scale, where a law bends least."""
    spans = [*curve, span]
    if len(spans) > _MOST_SPANS:
        at = max(range(len(curve)), key=lambda index: spans[index].begin / spans[index + 1].end)
        first, second = spans[at : at + 2]
        weight = first.weight + second.weight
        loss = (first.loss * first.weight + second.loss * second.weight) / weight
        spans[at : at + 2] = [Span(first.begin, second.end, loss, weight)]
    return spans


def fit(curve: Sequence[Span]) -> Law:
    """By weighted least squares, which is linear for each exponent of a grid."""
    begins, ends, losses, weights = np.array(curve, np.float64).T
    if np.ptp(losses) <= _ROUNDING * abs(losses[0]):
        return Law(float(losses[0]), 0.0, float(_EXPONENTS[0]))
    weights = weights / weights.sum()
    powers = ((begins + ends) / 2) ** -_EXPONENTS[:, None]
    mean_powers, mean_loss = (powers * weights).sum(1), (losses * weights).sum()
    powers -= mean_powers[:, None]
    covariances = (powers * (losses - mean_loss) * weights).sum(1)
    scales = covariances / (powers**2 * weights).sum(1)
    best = (scales * covariances).argmax()
    limit = mean_loss - scales[best] * mean_powers[best]
    return Law(float(limit), float(scales[best]), float(_EXPONENTS[best]))
