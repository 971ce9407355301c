"""How global batches are cut among ranks."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from lightning_sampling.plan.integers import Ints, ints


@dataclass(frozen=True)
class Layout:
    batch_size: int
    world_size: int = 1
    drop_last: bool = False
    workers: int = field(default=0, compare=False)
    """On each rank. They decide a stream's lanes, and no step."""

    def readers(self, rank: int) -> "Readers":
        return Readers(rank, self.world_size, max(self.workers, 1))

    @property
    def global_batch(self) -> int:
        return self.batch_size * self.world_size

    @property
    def smallest_batch(self) -> int:
        """A global batch with fewer samples than this is left out."""
        return self.global_batch if self.drop_last else self.world_size

    def steps(self, samples: int) -> int:
        whole, rest = divmod(samples, self.global_batch)
        return whole + (rest >= self.smallest_batch)

    def cut(self, begins: Ints, sizes: Ints, rank: int | None) -> tuple[Ints, Ints]:
        """A rank's share of each global batch: all its members, and how many each batch gave.

        Without a rank, the whole batches.
        """
        if rank is not None:
            each, extra = np.divmod(sizes, self.world_size)
            begins, sizes = begins + rank * each + np.minimum(rank, extra), each + (rank < extra)
        return spread(begins, sizes), sizes


def spread(begins: Ints, sizes: Ints) -> Ints:
    """The ranges [begin, begin + size), one after the other."""
    return ints(np.repeat(begins - (np.cumsum(sizes) - sizes), sizes) + np.arange(sizes.sum()))


class Readers(NamedTuple):
    """The processes that read a stream, and which rank's they are here."""

    rank: int
    ranks: int
    workers: int
    """On each rank. Without any, the rank's own process counts as one."""
