"""The only place that builds tasks: what a worker is asked for, step by step."""

from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from lightning_sampling.checkpoint.position import Position
from lightning_sampling.plan.batchers import Batcher, Block
from lightning_sampling.plan.integers import Ints
from lightning_sampling.plan.layout import Layout
from lightning_sampling.sources.source import Occasion, Request, Source

_BLOCK_SAMPLES = 8192
"""Enough to spread NumPy's overhead thin, and few enough to stay in the processor's cache."""

Receipts = Mapping[int, Any]
"""By source, for those whose reading has one."""


class Task(NamedTuple):
    """One rank's batch of one step."""

    sources: Ints
    addresses: Ints
    draws: Ints
    epoch: int
    tickets: Mapping[int, Any]
    fillers: tuple[int, ...]
    """The indices of the samples that are only there so that every rank has a batch."""

    def requests(self) -> Iterator[tuple[int, list[int], Request]]:
        """For each source, its number, the indices that it fills in the batch, and its request."""
        numbers = self.sources.tolist()
        indices: dict[int, list[int]] = {source: [] for source in dict.fromkeys(numbers)}
        for index, source in enumerate(numbers):
            indices[source].append(index)
        for source, filled in indices.items():
            yield source, filled, self.request(source, filled if len(indices) > 1 else slice(None))

    def request(self, source: int, chosen: Any) -> Request:
        ticket = self.tickets.get(source)
        return Request(self.addresses[chosen], self.draws[chosen], self.epoch, ticket)

    def evaluated(self, kept: list[int]) -> "Task":
        """Return the task of some of its samples, or if there are none, of one as a filler."""
        chosen = kept or [0]
        arrays = self.sources[chosen], self.addresses[chosen], self.draws[chosen]
        return Task(*arrays, self.epoch, self.tickets, self.fillers if kept else (0,))

    def __reduce__(self) -> tuple[Any, ...]:
        """One string of bytes pickles several times faster than three arrays."""
        return _unpack, (b"".join(array.tobytes() for array in self[:3]), *self[3:])


def _unpack(packed: bytes, *rest: Any) -> Task:
    sources, addresses, draws = np.frombuffer(packed, np.int64).reshape(3, -1)
    return Task(sources, addresses, draws, *rest)


def tasks(
    batcher: Batcher,
    sources: Mapping[int, Source],
    position: Position,
    rank: int | None,
    steps: range,
) -> Iterator[Task]:
    """Steps count from the position. Without a rank, whole global batches."""
    streams = dict(position.streams)
    ticketed = {number for number, source in sources.items() if source.has_tickets}
    for numbers in _blocks(steps, batcher.layout):
        block = batcher.block(numbers, rank)
        addresses, turn = _located(block, sources), position.turn + int(numbers[0])
        for step, (begin, end) in enumerate(pairwise([0, *np.cumsum(block.sizes).tolist()])):
            tickets: dict[int, Any] = {}
            batch = block.sources[begin:end], addresses[begin:end], block.draws[begin:end]
            fillers = tuple(at - begin for at in block.fillers if begin <= at < end)
            task = Task(*batch, batcher.epoch, tickets, fillers)
            for number in sorted(ticketed.intersection(task.sources.tolist())) if ticketed else ():
                source, chosen = sources[number], task.sources == number
                deals = None if block.deals is None else block.deals[begin:end][chosen]
                occasion = Occasion(batcher, number, turn + step, streams.get(source.name), deals)
                request = source.with_ticket(task.request(number, chosen), occasion)
                task.addresses[chosen], tickets[number] = request.addresses, request.ticket
                if occasion.position:
                    streams[source.name] = occasion.position.after(request, None)
            yield task


def _blocks(steps: range, layout: Layout) -> Iterator[Ints]:
    """Step numbers in growing blocks, so that the first batch does not wait for many others."""
    begin, size = steps.start, 1
    while begin < steps.stop:
        yield np.arange(begin, min(begin + size, steps.stop))
        begin, size = begin + size, min(16 * size, max(_BLOCK_SAMPLES // layout.batch_size, 1))


def _located(block: Block, sources: Mapping[int, Source]) -> Ints:
    addresses = block.rows.copy()
    for number in np.flatnonzero(np.bincount(block.sources)).tolist():
        if not sources[number].is_direct:
            chosen = block.sources == number
            addresses[chosen] = sources[number].locate(block.rows[chosen])
    return addresses
