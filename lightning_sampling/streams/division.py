"""How a stream is divided among the readers of its `stream_layout`, whatever the real ones are.

A reader is one worker of one rank. Each slot of a global batch belongs to the reader that would
have had it on that layout, and takes the next sample of that reader's lane. A real reader opens the
lanes of its own slots, so any layout gives the same samples.

    files -> groups -> lanes -> readers

The files are dealt to groups. With enough files, each reader has a group and a lane to itself. With
fewer, several readers have one group. If their rows are costly, each still has its own lane, which
takes its share of the rows of every file in the group. Otherwise they read one lane together.

Here two ranks take two slots each of three batches, and their two workers alternate by batch:

>>> division = Division(ranks=2, workers=2, lanes=4, groups=1)
>>> division.find_lanes(sizes=ints([4, 4, 3]), turn=0, is_aligned=True).tolist()
[0, 0, 2, 2, 1, 1, 3, 3, 0, 0, 2]
"""

import math
from itertools import count
from typing import NamedTuple

import numpy as np

from lightning_sampling.order.integers import Ints, ints
from lightning_sampling.order.layout import Readers, sizes_by_rank


class Share(NamedTuple):
    """A lane's number within its group, and the number of lanes in that group."""

    index_in_group: int = 0
    lanes: int = 1

    def find_part(self, turn: int) -> int:
        """Return which part of a file the lane reads. In `lanes` turns, it reads each part once.

        A file may have fewer rows than there are lanes. Long strides, in the golden ratio, bring a
        lane to a part with a row soon, and keep all lanes from coming to the same row first.
        """
        strides = count(round(0.618 * self.lanes))
        stride = next(stride for stride in strides if math.gcd(stride, self.lanes) == 1)
        return (self.index_in_group + turn * stride) % self.lanes


class Division(NamedTuple):
    """The readers, lanes and groups of one stream. A checkpoint holds the fields in this order."""

    ranks: int = 1
    workers: int = 1
    lanes: int = 1
    groups: int = 1

    @property
    def readers(self) -> int:
        return self.ranks * self.workers

    @property
    def readers_by_group(self) -> list[int]:
        """The number of readers of each group, which its files must be in proportion to."""
        groups = np.arange(self.readers) * self.groups // self.readers
        return list(np.bincount(groups).tolist())

    def find_group(self, lane: int) -> tuple[int, Share]:
        """Return a lane's group, and its share of that group's rows."""
        group = lane * self.groups // self.lanes
        first, end = (-(-number * self.lanes // self.groups) for number in (group, group + 1))
        return group, Share(lane - first, end - first)

    def find_lanes(self, sizes: Ints, turn: int, is_aligned: bool) -> Ints:
        """Return the lane of each slot of some global batches.

        Args:
            sizes: The number of slots in each batch.
            turn: The number of batches that the run has had before them.
            is_aligned: Whether whole batches divide evenly among the ranks. If not, the ranks take
                turns at the slots that are left over, so that all lanes advance equally.
        """
        ranks = np.tile(np.arange(self.ranks), len(sizes)).repeat(sizes_by_rank(sizes, self.ranks))
        rounds, workers = np.divmod((turn + np.arange(len(sizes))).repeat(sizes), self.workers)
        if not is_aligned:
            ranks = (ranks + rounds) % self.ranks
        return ints((ranks * self.workers + workers) * self.lanes // self.readers)

    def is_aligned(self, real: Readers) -> bool:
        """Return whether every whole global batch divides evenly among the ranks."""
        return not any(size % self.ranks for size in real.step_sizes)

    def list_lanes_of(self, real: Readers) -> range:
        """Return the lanes of a real rank's slots, in a batch that divides evenly."""
        first = real.rank * self.ranks // real.ranks * self.workers
        end = -(-(real.rank + 1) * self.ranks // real.ranks) * self.workers
        return range(first * self.lanes // self.readers, (end - 1) * self.lanes // self.readers + 1)

    def count_open_lanes(self, real: Readers) -> int:
        """Return about how many lanes the workers of one real rank hold open together."""
        copies = self.count_copies(real) * self.readers / real.ranks
        return math.ceil(min(copies, self.lanes * real.workers))

    def count_copies(self, real: Readers) -> float:
        """Return how many real readers, on average, do the work of each reader of the layout."""
        workers = real.workers // math.gcd(real.workers, self.workers)
        if not self.is_aligned(real):
            return real.ranks * workers
        return workers * (self.ranks + real.ranks - math.gcd(self.ranks, real.ranks)) / self.ranks
