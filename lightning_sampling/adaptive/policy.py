"""Move weight to the sources whose loss falls fastest.

>>> weights, shares = {"noise": 1.0, "prose": 1.0}, {"noise": 0.5, "prose": 0.5}
>>> policy = Policy({}).after(weights, shares, falls={"noise": 0.0, "prose": 1e-4}, steps=100)
>>> {name: round(weight, 2) for name, weight in policy.weights.items()}
{'noise': 0.9, 'prose': 1.1}
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_FLOOR = 0.01
_FLOOR_OF_GIVEN = 0.1
"""So that the floors of many small sources neither raise them nor use up the mixture."""

_HASTE = 0.1
"""The part of the shares that follows the latest fit, and not the mean of all."""

_MEMORY = 0.9
"""Of the recent shares, for each optimizer step."""


class Account(NamedTuple):
    """Weights keep the user's scale, so that one which is set later means what it says."""

    given: float
    weight: float
    mean: float
    recent_share: float

    @classmethod
    def new(cls, weight: float, share: float) -> "Account":
        return cls(weight, weight, weight, share)


class Policy(NamedTuple):
    accounts: Mapping[str, Account]
    updates: int = 0

    @property
    def weights(self) -> dict[str, float]:
        return {name: account.weight for name, account in self.accounts.items()}

    def after(
        self,
        weights: Mapping[str, float],
        shares: Mapping[str, float],
        falls: Mapping[str, float],
        steps: int,
    ) -> "Policy":
        """`weights` and `shares` are those in force. `falls` lacks the sources with no law yet.

        A weight that is not the policy's own was given by the user, and its source starts from it.
        """
        names = [name for name in weights if weights[name]]
        kept = {
            name: account
            for name, account in self.accounts.items()
            if math.isclose(account.weight, weights.get(name, 0))
        }
        # After a change the mean is counted afresh, or late in a run it would hardly move again.
        updates = 1 + (self.updates if len(kept) == len(names) == len(self.accounts) else 0)
        accounts = [kept.get(n) or Account.new(weights[n], shares[n]) for n in names]
        given, _, mean, recent = np.array(accounts).T
        total, prior, mean = given.sum(), _normalized(given), _normalized(mean)
        recent += (1 - _MEMORY**steps) * ([shares[name] for name in names] - recent)

        has_law = np.array([name in falls for name in names])
        scores = prior * np.sqrt(recent) * [falls.get(name, 0) for name in names]
        wanted = prior
        if scores.any():
            wanted = np.where(has_law, _normalized(scores) * prior[has_law].sum(), prior)
        wanted = _normalized(np.maximum(wanted, np.minimum(_FLOOR, _FLOOR_OF_GIVEN * prior)))

        new = _HASTE * wanted + (1 - _HASTE) * mean
        mean += (wanted - mean) / (updates + 1)
        rows = np.stack([given, total * new, total * mean, recent], 1).tolist()
        return Policy(dict(zip(names, map(Account._make, rows), strict=True)), updates)


def _normalized(numbers: NDArray[np.float64]) -> NDArray[np.float64]:
    return numbers / float(numbers.sum())
