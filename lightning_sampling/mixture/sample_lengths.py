"""How many tokens a run's samples have on average, from each sample of the run on.

>>> lengths = SampleLengths().then(0, 100).then(6, 50)
>>> lengths.tokens_before(8), lengths.sample_at(1000)
(Fraction(700, 1), 14)
"""

from collections.abc import Iterator
from fractions import Fraction
from itertools import pairwise
from typing import NamedTuple

from lightning_sampling.order.integers import MAX_SIZE


class SampleLengths(NamedTuple):
    """The mean lengths of a run. A checkpoint holds `means`."""

    means: tuple[tuple[int, float], ...] = ()
    """Each sample at which the mean changes, and the mean from there on."""

    def then(self, start: int, mean: float) -> "SampleLengths":
        """Return these lengths up to a sample, and another mean from there on."""
        kept = tuple(entry for entry in self.means if entry[0] < start)
        return SampleLengths(kept if kept and kept[-1][1] == mean else (*kept, (start, mean)))

    def tokens_before(self, sample: int) -> Fraction:
        """Return the tokens in the run's first samples."""
        parts = (max(min(sample, end) - start, 0) * mean for start, end, mean in self._ranges())
        return sum(parts, Fraction())

    def sample_at(self, tokens: int | Fraction) -> int:
        """Return after how many samples the run has had so many tokens.

        It is rounded by the mean up to there, so that no later mean can move it.
        """
        left = Fraction(tokens)
        for start, end, mean in self._ranges():
            if mean and (sample := start + round(left / mean)) <= end:
                return sample
            left -= (end - start) * mean
        return MAX_SIZE

    def _ranges(self) -> Iterator[tuple[int, int, Fraction]]:
        for (start, mean), (end, _) in pairwise([*self.means, (MAX_SIZE, 0)]):
            yield start, end, Fraction(mean)


class PastSamples(NamedTuple):
    """The samples that a checkpoint's run has had, whose lengths no later config changes."""

    number: int = 0
    lengths: SampleLengths = SampleLengths()
