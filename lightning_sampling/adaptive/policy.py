"""Move weight to the sources whose loss falls fastest.

>>> weights, shares = {"noise": 1.0, "prose": 1.0}, {"noise": 0.5, "prose": 0.5}
>>> policy = Policy({}).update(weights, shares, falls={"noise": 0.0, "prose": 1e-4}, steps=100)
>>> {name: round(weight, 2) for name, weight in policy.weights.items()}
{'noise': 0.9, 'prose': 1.1}
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_FLOOR = 0.01
"""The least share that a source's target has, before the targets are normalized again."""
_FLOOR_OF_PRIOR = 0.1
"""A small source's floor is this fraction of the share that the user gave it. Otherwise the floors
of many small sources would raise them, and use up the mixture."""

_TARGET_WEIGHT = 0.1
"""The fraction of each share that follows the latest target. The rest follows the mean target."""

_RECENT_SHARE_DECAY = 0.9
"""The decay of the moving average of the shares, for each optimizer step."""


class SourceWeights(NamedTuple):
    """What the policy remembers about one source.

    Weights keep the user's scale, so that a weight which the user sets later means what it says.
    """

    given: float
    """The weight that the user gave."""
    weight: float
    """The weight that the policy chose at its last update."""
    mean: float
    """The mean of the target weights so far."""
    recent_share: float
    """A moving average of the share that the source really had."""

    @classmethod
    def start(cls, weight: float, share: float) -> "SourceWeights":
        return cls(weight, weight, weight, share)


class Policy(NamedTuple):
    """The state of the policy, by source name. An update returns a new one."""

    accounts: Mapping[str, SourceWeights]
    updates: int = 0

    @property
    def weights(self) -> dict[str, float]:
        return {name: account.weight for name, account in self.accounts.items()}

    def update(
        self,
        weights: Mapping[str, float],
        shares: Mapping[str, float],
        falls: Mapping[str, float],
        steps: int,
    ) -> "Policy":
        """Return the policy after one update.

        Args:
            weights: The weights in force. One that the policy did not choose was set by the user,
                and its source starts again from there.
            shares: The shares that those weights give, after any ceilings.
            falls: How fast each source's loss falls. A source with no fit yet is left out.
            steps: The number of optimizer steps since the last update.
        """
        names = [name for name in weights if weights[name]]
        kept = {
            name: account
            for name, account in self.accounts.items()
            if math.isclose(account.weight, weights.get(name, 0))
        }
        # After a change the mean is counted afresh, or late in a run it would hardly move again.
        is_unchanged = len(kept) == len(names) == len(self.accounts)
        updates = self.updates + 1 if is_unchanged else 1
        accounts = [
            kept.get(name) or SourceWeights.start(weights[name], shares[name]) for name in names
        ]
        given, _, mean, recent = np.array(accounts).T
        total, prior, mean = given.sum(), _normalize(given), _normalize(mean)
        recent += (1 - _RECENT_SHARE_DECAY**steps) * ([shares[name] for name in names] - recent)

        # The sources with a fit divide their prior shares by score. The others keep theirs.
        has_fit = np.array([name in falls for name in names])
        scores = prior * np.sqrt(recent) * [falls.get(name, 0) for name in names]
        target = prior
        if scores.any():
            target = np.where(has_fit, _normalize(scores) * prior[has_fit].sum(), prior)
        target = _normalize(np.maximum(target, np.minimum(_FLOOR, _FLOOR_OF_PRIOR * prior)))

        new_shares = _TARGET_WEIGHT * target + (1 - _TARGET_WEIGHT) * mean
        mean += (target - mean) / (updates + 1)
        rows = np.stack([given, total * new_shares, total * mean, recent], 1).tolist()
        return Policy(dict(zip(names, map(SourceWeights._make, rows), strict=True)), updates)


def _normalize(numbers: NDArray[np.float64]) -> NDArray[np.float64]:
    return numbers / float(numbers.sum())
