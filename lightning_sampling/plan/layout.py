"""How global batches are cut among ranks."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from lightning_sampling.plan.integers import Ints, ints

SizesKey = int | str
"""Names the sources' global batches: the one that all have, or else a text that lists them."""


class Buckets(NamedTuple):
    max_total: float | None
    window: int
    digests: tuple[tuple[str, str], ...] = ()
    """Of each source's lengths."""


@dataclass(frozen=True)
class Layout:
    batch_size: int
    world_size: int = 1
    drop_last: bool = False
    workers: int = field(default=0, compare=False)
    """On each rank. They decide a stream's lanes, and no step."""
    own_sizes: tuple[tuple[str, int], ...] = ()
    """The `batch_size` of the sources that have their own, under `per_source`."""
    buckets: Buckets | None = None

    @property
    def plain(self) -> tuple[Any, ...]:
        extras = (self.own_sizes, self.buckets) if self.own_sizes or self.buckets else ()
        return self.batch_size, self.world_size, self.drop_last, *extras

    @classmethod
    def from_plain(cls, plain: Sequence[Any]) -> "Layout":
        size, ranks, drop_last, *extras = plain
        own_sizes, buckets = extras or ([], None)
        if buckets:
            buckets = Buckets(buckets[0], buckets[1], tuple(map(tuple, buckets[2])))
        return cls(size, ranks, drop_last, 0, tuple(map(tuple, own_sizes)), buckets)

    @property
    def sizes_key(self) -> SizesKey:
        own = {name: size * self.world_size for name, size in self.own_sizes}
        return json.dumps([self.global_batch, own]) if own else self.global_batch

    def smallest_of(self, global_batches: Ints) -> Ints:
        """`smallest_batch` for each."""
        return global_batches if self.drop_last else np.full_like(global_batches, self.world_size)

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


def global_batches(key: SizesKey, wholes: Sequence[str]) -> Ints:
    usual, own = json.loads(key) if isinstance(key, str) else (key, dict[str, int]())
    return ints([own.get(whole, usual) for whole in wholes])


def by_rank(sizes: Ints, ranks: int) -> Ints:
    """As `Layout.cut` shares each batch out, for all ranks at once."""
    each, extra = np.divmod(sizes[:, None], ranks)
    return ints(each + (np.arange(ranks) < extra)).ravel()


def spread(begins: Ints, sizes: Ints) -> Ints:
    """The ranges [begin, begin + size), one after the other."""
    shifts = (begins - sizes.cumsum() + sizes).repeat(sizes)
    return ints(shifts + np.arange(len(shifts)))


class Readers(NamedTuple):
    """The processes that read a stream, and which rank's they are here."""

    rank: int
    ranks: int
    workers: int
    """On each rank. Without any, the rank's own process counts as one."""
