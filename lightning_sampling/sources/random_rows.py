"""Tell whether a custom dataset augments its rows at random, by reading some of them twice."""

import pickle

from lightning_sampling.cache.fingerprint import fingerprint
from lightning_sampling.cache.rows import Rows
from lightning_sampling.order.integers import ints, make_key
from lightning_sampling.sources.generators import get_generator_state
from lightning_sampling.sources.randomness import HeldGenerators, fork_generators, generator_states

_PROBES = 16
_PROBES_IF_RANDOM = 512
"""A dataset that is seen to draw random numbers gets more probes, as it may seldom act on them."""


def find_random_row(rows: Rows) -> int | None:
    """Return the number of a row that differs from one reading to the next, if one is found."""
    if rows.custom_dataset is None or not len(rows):
        return None
    reader = _SeededReader(rows)
    for probe in range(_PROBES_IF_RANDOM):
        if probe == _PROBES and not reader.has_used_generator:
            break
        row = make_key("random rows", probe) % len(rows)
        first, second = reader.digest(row), reader.digest(row)
        # A dataset that fills a cache of its own may differ in its first reading alone.
        if first != second:
            later = (reader.digest(row) for _ in range(_PROBES_IF_RANDOM))
            if second and any(digest not in (second, None) for digest in later):
                return row
    return None


class _SeededReader:
    """Reads a custom dataset with new seeds each time, and notes any use of a generator."""

    def __init__(self, rows: Rows) -> None:
        self._rows, self._generators = rows, HeldGenerators(rows.custom_dataset)
        self._readings, self.has_used_generator = 0, False

    def digest(self, row: int) -> str | None:
        """Return a hash of one reading of a row, or None if reading it fails."""
        self._readings += 1
        with fork_generators(key := make_key("reading", self._readings)):
            return self._generators.call(key, self._digest, row)

    def _digest(self, row: int) -> str | None:
        before = self._generator_states()
        try:
            return fingerprint(self._rows.read(ints([row])))
        except Exception:
            # A broken row is reported, with its number, if and when it is really used.
            return None
        finally:
            self.has_used_generator |= self._generator_states() != before

    def _generator_states(self) -> tuple[object, bytes]:
        return generator_states(), pickle.dumps(
            list(map(get_generator_state, self._generators.find()))
        )
