"""Turn the order into tasks, each of which tells a worker how to make one batch."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from lightning_sampling.order.batchers import Batcher, StepSamples
from lightning_sampling.order.integers import Ints
from lightning_sampling.sources.source import ReadContext, ReaderState, Request, Source
from lightning_sampling.state.position import Position
from lightning_sampling.state.slots import BLOCK_SAMPLES, Slots, take_rank

ReaderStates = Mapping[int, ReaderState]
"""What the sources of a batch reported of their reads, by source."""


class Task(NamedTuple):
    """One rank's batch of one step."""

    sources: Ints
    addresses: Ints
    draws: Ints
    epoch: int
    arguments: Mapping[int, Any]
    """The read arguments of the sources that have any, by source."""
    fillers: tuple[int, ...]
    """The indices of the samples that are only there so that every rank has a batch."""
    repeats: int = 1
    """How often each of the samples comes in a row, under `repeat_each`."""
    offsets: Mapping[str, Ints] = {}
    """The offsets of each stream's lanes after the step. They stay on the rank."""

    @property
    def size(self) -> int:
        """The number of samples in the batch, with their repeats."""
        return len(self.sources) * self.repeats

    def requests(self) -> Iterator[tuple[int, Sequence[int], Request]]:
        """Yield each source's number, the indices that it fills in the batch, and its request."""
        numbers = dict.fromkeys(self.sources.tolist())
        for source in numbers:
            if len(numbers) == 1:
                yield source, range(len(self.sources)), self.request(source, slice(None))
            else:
                (filled,) = (self.sources == source).nonzero()
                yield source, filled.tolist(), self.request(source, filled)

    def request(self, source: int, chosen: Any) -> Request:
        """Return one source's request for the samples that a NumPy index chooses."""
        arguments = self.arguments.get(source)
        return Request(self.addresses[chosen], self.draws[chosen], self.epoch, arguments)

    def keep_samples(self, kept: list[int]) -> "Task":
        """Return the task of some of its samples, or if there are none, of one as a filler."""
        chosen = kept or [0]
        arrays = self.sources[chosen], self.addresses[chosen], self.draws[chosen]
        return Task(*arrays, self.epoch, self.arguments, self.fillers if kept else (0,))

    def __reduce__(self) -> tuple[Any, ...]:
        # One string of bytes pickles several times faster than three arrays.
        return _unpack, (b"".join(array.tobytes() for array in self[:3]), *self[3:-1])


def _unpack(packed: bytes, *rest: Any) -> Task:
    sources, addresses, draws = np.frombuffer(packed, np.int64).reshape(3, -1)
    return Task(sources, addresses, draws, *rest)


def make_tasks(
    batcher: Batcher,
    sources: Mapping[int, Source],
    position: Position,
    rank: int | None,
    steps: range,
) -> Iterator[Task]:
    """Yield a rank's tasks for some steps after a position. No rank means whole global batches."""
    layout, streams = batcher.layout, position.streams
    slots = (
        Slots(batcher, sources, streams, position.turn) if streams or layout.stream_ranks else None
    )
    with_arguments = {number for number, source in sources.items() if source.needs_arguments}
    for numbers in _blocks(steps, layout.global_batch if slots else layout.batch_size):
        block, offsets = slots.take(numbers) if slots else (batcher.step_samples(numbers, rank), {})
        if slots and rank is not None:
            block = take_rank(block, layout, rank)
        addresses = _locate(block, sources)
        for step, (begin, end) in enumerate(pairwise([0, *np.cumsum(block.sizes).tolist()])):
            arguments: dict[int, Any] = {}
            batch = block.sources[begin:end], addresses[begin:end], block.draws[begin:end]
            fillers = tuple([at - begin for at in block.fillers if begin <= at < end])
            after = {name: rows[step] for name, rows in offsets.items()}
            task = Task(*batch, batcher.epoch, arguments, fillers, layout.repeats, after)
            for number in sorted(with_arguments and with_arguments & set(task.sources.tolist())):
                source, chosen, seeds = sources[number], task.sources == number, block.packing_seeds
                seeds = None if seeds is None else seeds[begin:end][chosen]
                context = ReadContext(batcher, number, streams.get(source.name), seeds)
                request = source.add_arguments(task.request(number, chosen), context)
                arguments[number] = request.arguments
            yield task


def _blocks(steps: range, batch_size: int) -> Iterator[Ints]:
    """Yield step numbers in growing blocks, so that the first batch waits for no others."""
    begin, size = steps.start, 1
    while begin < steps.stop:
        yield np.arange(begin, min(begin + size, steps.stop))
        begin, size = begin + size, min(16 * size, max(BLOCK_SAMPLES // batch_size, 1))


def _locate(block: StepSamples, sources: Mapping[int, Source]) -> Ints:
    """Return the address of each sample in a block of the order."""
    addresses, counts = block.rows.copy(), np.bincount(block.sources)
    # NumPy sorts small integers in linear time.
    by_source = block.sources.astype(np.min_scalar_type(len(counts))).argsort(kind="stable")
    edges = np.cumsum(counts).tolist()
    for number in np.flatnonzero(counts).tolist():
        chosen = by_source[edges[number] - counts[number] : edges[number]]
        addresses[chosen] = sources[number].locate(block.rows[chosen])
    return addresses
