"""Give each slot of the coming global batches its place in a stream, and take one rank's slots.

Every rank does this for whole global batches. So it knows how far all lanes have come, and can save
a checkpoint without the others.
"""

from collections.abc import Mapping

import numpy as np

from lightning_sampling.order.batchers import Batcher, QuotaBatcher, StepSamples
from lightning_sampling.order.integers import Ints
from lightning_sampling.order.layout import Layout, join_ranges
from lightning_sampling.sources.source import Source
from lightning_sampling.streams.position import StreamPosition

BLOCK_SAMPLES = 8192
"""The order is computed for this many samples at once. That spreads NumPy's overhead thin, and
still fits the processor's cache."""


class Slots:
    """Goes through the steps of a batcher in order, and counts the samples that each lane gives.

    Args:
        streams: The streams' positions before the batcher's first step.
        turn: The number of batches that the run has had before that step.

    Attributes:
        streams: The streams' positions after the steps so far.
    """

    def __init__(
        self,
        batcher: Batcher,
        sources: Mapping[int, Source],
        streams: Mapping[str, StreamPosition],
        turn: int,
    ) -> None:
        self._batcher, self._turn, self.streams = batcher, turn, dict(streams)
        self._names = {n: source.name for n, source in sources.items() if source.name in streams}

    def take(self, steps: Ints) -> tuple[StepSamples, dict[str, Ints]]:
        """Return the next global batches, and each stream's lane offsets after each of them.

        For a stream's sample, `rows` holds its lane and its offset there, as one number.
        """
        block, offsets = self._batcher.step_samples(steps, None), {}
        turn, real = self._turn + int(steps[0]), self._batcher.layout.readers(0)
        for number, name in self._names.items():
            is_drawn, stream = block.sources == number, self.streams[name]
            slots = is_drawn, block.sizes, turn, real
            if isinstance(self._batcher, QuotaBatcher):
                # A source's slots lie together in each real rank's batch, so only they are divided.
                # Otherwise the lanes of the other slots would never be read.
                quota = int(is_drawn.sum()) // len(steps)
                sizes = np.full(len(steps), quota)
                slots = is_drawn[is_drawn], sizes, turn, real._replace(step_sizes=(quota,))
            block.rows[is_drawn], offsets[name] = stream.address(*slots)
            self.streams[name] = stream.after(offsets[name][-1], {})
        # A stream fills a quota's last step with new rows, where a sized source repeats some.
        fillers = [at for at in block.fillers if block.sources[at] not in self._names]
        return block._replace(fillers=fillers), offsets

    def skip(self, steps: int) -> Mapping[str, StreamPosition]:
        """Return the streams' positions after the batcher's first steps."""
        size = max(BLOCK_SAMPLES // self._batcher.layout.global_batch, 1)
        for begin in range(0, steps if self._names else 0, size):
            self.take(np.arange(begin, min(begin + size, steps)))
        return self.streams


def take_rank(block: StepSamples, layout: Layout, rank: int) -> StepSamples:
    """Return one rank's part of some global batches.

    If `stream_layout` has fewer ranks than the real run, a short batch may have no sample for this
    rank. The rank then repeats a sample as a filler. It takes one of those that the same rank of
    `stream_layout` had, so that the mean over the ranks weighs the samples as it did there.
    """
    parts = layout.split(block.sizes)
    is_empty, sizes = parts[:, rank] == 0, np.maximum(parts[:, rank], 1)
    first = layout.first_rank_with(rank)
    before = parts[:, first:rank].sum(axis=1)
    before = np.where(is_empty, (rank - first) % np.maximum(before, 1), before)
    begins = block.sizes.cumsum() - block.sizes + parts[:, :first].sum(axis=1) + before
    slots = join_ranges(begins, sizes)
    fillers = np.flatnonzero(np.isin(slots, list(block.fillers)) | is_empty.repeat(sizes)).tolist()
    seeds = None if block.packing_seeds is None else block.packing_seeds[slots]
    columns = block.sources[slots], block.draws[slots], block.rows[slots]
    return StepSamples(*columns, sizes, fillers, seeds)
