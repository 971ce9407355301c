"""Samplers that yield one task for each step of a rank."""

from collections.abc import Callable, Iterator, Mapping
from itertools import pairwise
from typing import Any

import numpy as np
from torch.utils.data import DistributedSampler

from lightning_sampling.errors import SamplingError
from lightning_sampling.loading.feeds import Feed
from lightning_sampling.loading.ranks import is_distributed
from lightning_sampling.loading.tasks import Receipt, Task
from lightning_sampling.plan.evaluation import EvaluationSteps
from lightning_sampling.plan.integers import Ints
from lightning_sampling.plan.layout import Layout
from lightning_sampling.plan.steps import Block
from lightning_sampling.sources.rows import Selection
from lightning_sampling.sources.stream import Stream

_BLOCK_SAMPLES = 8192
"""Enough to spread NumPy's overhead thin, and few enough to stay in the processor's cache."""


class StepSampler(DistributedSampler[Any]):
    """A `DistributedSampler` by name only: that is what keeps Lightning from sharding it again."""

    def __init__(self, feeds: Mapping[int, Feed], layout: Layout, rank: int) -> None:
        self.feeds, self.layout = feeds, layout
        self.num_replicas, self.rank, self.epoch = layout.world_size, rank, 0
        self.shuffle, self.drop_last = False, layout.drop_last
        self._predates_ranks = layout.world_size == 1 and not is_distributed()

    def check_ranks(self) -> None:
        if self._predates_ranks and is_distributed():
            raise SamplingError(
                "This loader was made before the ranks started, so each would get all the rows. "
                "Pass the module as datamodule=, or make the loader after fabric.launch()."
            )

    def begin(self) -> Callable[[Task, Receipt], None]:
        """Start an iteration. The loader calls the result for each batch that it hands out."""
        return lambda task, receipt: None


class EvaluationSampler(StepSampler):
    def __init__(
        self, feeds: Mapping[int, Feed], layout: Layout, rank: int, **arrangement: bool
    ) -> None:
        super().__init__(feeds, layout, rank)
        sizes = np.zeros(max(feeds) + 1, np.int64)
        for source, feed in feeds.items():
            assert not isinstance(feed.samples, Stream)
            sizes[source] = len(feed.samples)
        self.size = int(sizes.sum())
        self._steps = EvaluationSteps(sizes, layout, **arrangement)

    def __len__(self) -> int:
        return self._steps.count

    def __iter__(self) -> Iterator[Task]:
        for steps in step_blocks(self._steps.count, self.layout):
            block, fillers = self._steps.block(steps, self.rank)
            batches = split(block, locate(block.sources, block.draws, self.feeds))
            for batch, is_filler in zip(batches, fillers, strict=True):
                yield Task(*batch, is_filler=is_filler)


def step_blocks(count: int, layout: Layout) -> Iterator[Ints]:
    """Step numbers in growing blocks, so that the first batch does not wait for many others."""
    begin, size = 0, 1
    while begin < count:
        yield np.arange(begin, min(begin + size, count))
        begin, size = begin + size, min(16 * size, max(_BLOCK_SAMPLES // layout.batch_size, 1))


def locate(sources: Ints, rows: Ints, feeds: Mapping[int, Feed]) -> Ints:
    """From numbers among each source's samples to addresses."""
    addresses = rows
    for source in np.flatnonzero(np.bincount(sources)).tolist():
        samples = feeds[source].samples
        is_direct = isinstance(samples, Selection) and not samples.to_address
        if not (is_direct or isinstance(samples, Stream)):
            addresses = rows.copy() if addresses is rows else addresses
            chosen = sources == source
            addresses[chosen] = samples.locate(rows[chosen])
    return addresses


def split(block: Block, addresses: Ints) -> Iterator[tuple[Ints, Ints, Ints]]:
    for begin, end in pairwise([0, *np.cumsum(block.sizes).tolist()]):
        yield block.sources[begin:end], addresses[begin:end], block.draws[begin:end]
