"""Tell whether a custom dataset augments its rows at random, by reading some of them twice."""

import pickle

from lightning_sampling.plan.integers import ints, make_key
from lightning_sampling.sources.generators import state_of
from lightning_sampling.sources.randomness import HeldGenerators, borrowed, generator_states
from lightning_sampling.storage.fingerprint import fingerprint
from lightning_sampling.storage.rows import Rows

_PROBES, _PROBES_IF_DRAWING = 16, 512
"""A dataset that is seen to draw random numbers is read more, since it may seldom act on them."""


def find_random_row(rows: Rows) -> int | None:
    """Return the number of a row that differs from one reading to the next, if one is found."""
    if rows.custom_dataset is None or not len(rows):
        return None
    reader = _Reader(rows)
    for probe in range(_PROBES_IF_DRAWING):
        if probe == _PROBES and not reader.has_drawn:
            break
        row = make_key("random rows", probe) % len(rows)
        first, second = reader.digest(row), reader.digest(row)
        # A dataset that fills a cache of its own may differ in its first reading alone.
        if first != second:
            later = (reader.digest(row) for _ in range(_PROBES_IF_DRAWING))
            if second and any(digest not in (second, None) for digest in later):
                return row
    return None


class _Reader:
    """Reads rows, each time with other seeds."""

    def __init__(self, rows: Rows) -> None:
        self._rows, self._held = rows, HeldGenerators(rows.custom_dataset)
        self._readings, self.has_drawn = 0, False

    def digest(self, row: int) -> str | None:
        self._readings += 1
        with borrowed(key := make_key("reading", self._readings)):
            return self._held.call(key, self._digest, row)

    def _digest(self, row: int) -> str | None:
        before = self._states()
        try:
            return fingerprint(self._rows.read(ints([row])))
        except Exception:
            # A broken row is reported, with its number, if and when it is really used.
            return None
        finally:
            self.has_drawn |= self._states() != before

    def _states(self) -> tuple[object, bytes]:
        return generator_states(), pickle.dumps(list(map(state_of, self._held.find())))
