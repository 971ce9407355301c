"""Which row a source's k-th draw of an epoch is.

An epoch goes through a source in laps. A whole lap is a fresh permutation of all rows. The last,
partial lap is a shuffled window on a lasting permutation, and `resample` only decides where that
window lies: `rotate` moves it on, `never` leaves it, and `random` changes the permutation under it.
"""

import math

import numpy as np

from lightning_sampling.config.module import Config
from lightning_sampling.plan.counts import Counts
from lightning_sampling.plan.integers import MAX_SIZE, Ints, Keys, hashed, ints, make_key
from lightning_sampling.plan.interleave import Interleave
from lightning_sampling.plan.permutation import permute
from lightning_sampling.plan.subset import Subset


class EpochOrder:
    """Sources are numbered as in `Counts.names`."""

    def __init__(self, config: Config, counts: Counts, epoch: int) -> None:
        self.epoch = epoch
        self.size = counts.epoch_size
        self.segments = counts.segments(epoch)
        self.counts = counts.of_epoch(epoch)
        self._config = config
        self._sizes = ints([size or MAX_SIZE for size in counts.sizes])
        self._lap_keys = _keys([make_key(config.seed, "lap", name, epoch) for name in counts.names])
        self._is_random = np.array([config.sources[n].resample == "random" for n in counts.names])

        starts, keys = [], []
        columns = counts.names, self._sizes.tolist(), self.counts.tolist(), counts.before(epoch)
        for name, size, count, earlier in zip(*columns, strict=True):
            resample = config.sources[name].resample
            cycle = epoch if resample == "random" else 0
            if resample == "rotate" and count and len(counts.stages) == 1:
                # Once the window is back at the start it would revisit the same subsets.
                cycle = earlier // math.lcm(size, count)
            starts.append(earlier % size if resample == "rotate" else 0)
            keys.append(make_key(config.seed, "subset", name, cycle))
        self._window_starts, self._window_keys = ints(starts), _keys(keys)

    def interleave(self, counts: Ints, *label: int | str) -> Interleave:
        varying = (self._config.seed, self.epoch) if self._config.shuffle else ()
        return Interleave(counts, make_key(*varying, "interleave", *label))

    def rows(self, sources: Ints, draws: Ints) -> Ints:
        """Numbers among each source's training rows."""
        sizes = self._sizes[sources]
        laps, indices = np.divmod(draws, sizes)
        lap_sizes = np.minimum(sizes, self.counts[sources] - laps * sizes)
        partial = lap_sizes < sizes
        if not self._config.shuffle:
            rows = (self._window_starts[sources] + indices) % sizes
            for source in np.unique(sources[partial & self._is_random[sources]]).tolist():
                size, chosen = int(self._sizes[source]), partial & (sources == source)
                subset = Subset(
                    size, int(self.counts[source]) % size, int(self._window_keys[source])
                )
                rows[chosen] = subset(indices[chosen])
            return rows
        rows = permute(indices, lap_sizes, hashed(self._lap_keys[sources], laps))
        sources, sizes = sources[partial], sizes[partial]
        windowed = (self._window_starts[sources] + rows[partial]) % sizes
        rows[partial] = permute(windowed, sizes, self._window_keys[sources])
        return rows


def _keys(values: list[int]) -> Keys:
    return np.array(values, dtype=np.uint64)
