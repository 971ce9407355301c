"""Record a source's training loss over the run, and fit a power law to see how fast it falls.

>>> curve = []
>>> for n in range(100, 1000, 100):
...     curve = extend_curve(curve, Span(n - 50, n + 50, loss=2 + 30 * n**-0.5, weight=1))
>>> [round(number, 6) for number in fit(curve)]
[2.0, 30.0, 0.5]
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

MIN_SPANS = 5
"""The number of spans that a fit needs. With three parameters it would match almost any fewer."""

_MAX_SPANS = 128
_EXPONENTS = np.arange(5, 80) / 100
_FLAT_TOLERANCE = 1e-6
"""Losses this close, relative to their size, count as flat. The policy only compares how fast
losses fall, so otherwise rounding errors in flat losses would decide the shares."""


class Span(NamedTuple):
    """A source's mean loss over an interval of the run, measured in samples of all sources."""

    begin: int
    end: int
    loss: float
    weight: float
    """The total weight, such as the number of tokens, that the loss is the mean over."""


class PowerLaw(NamedTuple):
    """A loss curve whose value after n samples is `limit + scale * n**-exponent`."""

    limit: float
    scale: float
    exponent: float

    def fall(self, samples: int) -> float:
        """Return by how much the next sample lowers the loss, or 0 if the loss is rising."""
        return max(self.exponent * self.scale * float(samples ** (-self.exponent - 1)), 0.0)


def extend_curve(curve: Sequence[Span], span: Span) -> list[Span]:
    """Return a curve with one more span at its end.

    A curve that grows too long merges the two neighbours that are closest on a log scale, since a
    power law bends least there.
    """
    spans = [*curve, span]
    if len(spans) > _MAX_SPANS:
        at = max(range(len(curve)), key=lambda index: spans[index].begin / spans[index + 1].end)
        first, second = spans[at : at + 2]
        weight = first.weight + second.weight
        loss = (first.loss * first.weight + second.loss * second.weight) / weight
        spans[at : at + 2] = [Span(first.begin, second.end, loss, weight)]
    return spans


def fit(curve: Sequence[Span]) -> PowerLaw:
    """Return the power law with the least weighted squared error on a curve.

    For a fixed exponent that is a linear regression, so each exponent of a grid is tried.
    """
    begins, ends, losses, weights = np.array(curve, np.float64).T
    if np.ptp(losses) <= _FLAT_TOLERANCE * abs(losses[0]):
        return PowerLaw(float(losses[0]), 0.0, float(_EXPONENTS[0]))
    weights = weights / weights.sum()
    powers = ((begins + ends) / 2) ** -_EXPONENTS[:, None]
    mean_powers, mean_loss = (powers * weights).sum(1), (losses * weights).sum()
    powers -= mean_powers[:, None]
    covariances = (powers * (losses - mean_loss) * weights).sum(1)
    scales = covariances / (powers**2 * weights).sum(1)
    best = (scales * covariances).argmax()  # This is the variance that each exponent explains.
    limit = mean_loss - scales[best] * mean_powers[best]
    return PowerLaw(float(limit), float(scales[best]), float(_EXPONENTS[best]))
