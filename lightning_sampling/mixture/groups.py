"""Keep each value of `hold_out_by` on one side in all sources that name that column.

The first source that holds out rows for a role decides that role for all of its own groups. A later
source follows it in the groups that they share, and decides the others. A group is its hash.

>>> sides = GroupSides()
>>> sides.decide("val", groups=keys([1, 2, 3]), held=keys([2]))
>>> sides.find("val", keys([2, 3, 4])).tolist() == [HELD, NOT_HELD, UNDECIDED]
True
"""

from collections import defaultdict
from functools import partial

import numpy as np

from lightning_sampling.order.integers import Ints, Keys, keys
from lightning_sampling.order.splits import Flags

UNDECIDED, NOT_HELD, HELD = -1, 0, 1


class GroupSides:
    """What the sources have decided so far of one column's groups."""

    def __init__(self) -> None:
        self._decided = defaultdict[str, Keys](partial(keys, []))
        self._held = defaultdict[str, Keys](partial(keys, []))

    def decide(self, role: str, groups: Keys, held: Keys) -> None:
        """Note that a role holds out some groups, and passes over the rest of `groups`."""
        self._decided[role] = np.union1d(self._decided[role], groups)
        self._held[role] = np.union1d(self._held[role], held)

    def find(self, role: str, groups: Keys) -> Ints:
        """Return `HELD`, `NOT_HELD` or `UNDECIDED` for each group."""
        sides = np.where(np.isin(groups, self._decided[role]), NOT_HELD, UNDECIDED)
        return np.where(np.isin(groups, self._held[role]), HELD, sides)

    def find_held(self, groups: Keys, *, except_for: str | None = None) -> Flags:
        """Return whether each group is held out for any role but one."""
        held = (hashes for role, hashes in self._held.items() if role != except_for)
        return np.isin(groups, np.concatenate([keys([]), *held]))
