"""One iteration over a training loader: its tasks, and how far they have been handed out."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from lightning_sampling.loading.feeds import Feed
from lightning_sampling.loading.position import Position
from lightning_sampling.loading.samplers import locate, split, step_blocks
from lightning_sampling.loading.tasks import Receipt, Task, Ticket
from lightning_sampling.plan.integers import Ints, ints
from lightning_sampling.plan.steps import Steps


class Run:
    """Its tasks depend on `start` alone, so they can be worked out more than once."""

    def __init__(
        self,
        steps: Steps,
        start: Position,
        feeds: Mapping[int, Feed],
        deals: Mapping[int, int],
        *,
        epoch: int,
        count: int,
        rank: int,
        workers: int,
        history: int,
    ) -> None:
        self.epoch, self.start, self.count, self.done = epoch, start, count, 0
        self._steps, self._feeds, self._deals = steps, feeds, deals
        self._rank, self._workers, self._history = rank, workers, history
        self._streams = {
            source: start.streams[feed.name]
            for source, feed in feeds.items()
            if feed.name in start.streams
        }
        self._latest = {source: dict(own.known) for source, own in self._streams.items()}
        self._first_draws = steps.drawn(0) if self._streams else ints([])

    def tasks(self) -> Iterator[Task | None]:
        steps, turn = self._steps, self.start.turn
        # The loader starts with worker 0. Blanks keep each lane with the worker that has it open.
        yield from [None] * (turn % self._workers if self._streams and self.count else 0)
        serials = {
            s: {k: at for k, (_, at) in own.known.items()} for s, own in self._streams.items()
        }
        for numbers in step_blocks(self.count, steps.layout):
            block = steps.block(numbers, self._rank)
            rows = block.draws.copy()
            if len(self._streams) < len(self._feeds):
                rows = steps.order.rows(block.sources, block.draws)
            for sources, addresses, draws in split(block, locate(block.sources, rows, self._feeds)):
                present = set(sources.tolist()) if self._streams or self._deals else set()
                tickets = {}
                for source in present & self._streams.keys():
                    own, chosen = self._streams[source], sources == source
                    lane = list(own.known)[turn % len(own.known)]
                    tickets[source] = Ticket(lane, own.lanes, own.known[lane][0], self._history)
                    if self._is_shared_by_ranks(source):
                        addresses[chosen] = self._serials(source, draws[chosen])
                    else:
                        first = serials[source][lane]
                        serials[source][lane] += int(np.count_nonzero(chosen))
                        addresses[chosen] = np.arange(first, serials[source][lane])
                deals = {source: self._deals[source] for source in present & self._deals.keys()}
                yield Task(sources, addresses, draws, steps.order.epoch, deals, tickets)
                turn += 1

    def advance(self, task: Task, receipt: Receipt) -> None:
        self.done += 1
        for source, state in receipt.lanes.items():
            serial = int(task.addresses[task.sources == source][-1]) + 1
            self._latest[source][task.tickets[source].lane] = state, serial

    @property
    def position(self) -> Position:
        if not self.done:
            return self.start
        shared = list(filter(self._is_shared_by_ranks, self._streams))
        drawn = self._steps.drawn(self.done) if shared else ints([])
        streams = {}
        for source, own in self._streams.items():
            known = dict(self._latest[source])
            if source in shared:
                known[0] = known[0][0], int(self._serials(source, drawn[[source]])[0])
            streams[self._feeds[source].name] = replace(own, known=known)
        return Position(self._steps.cursor_after(self.done), self.start.turn + self.done, streams)

    def _is_shared_by_ranks(self, source: int) -> bool:
        return self._streams[source].lanes < self._steps.layout.world_size

    def _serials(self, source: int, draws: Ints) -> Ints:
        """In a lane that all ranks read, the plan itself says which sample is whose."""
        first = self._steps.without_gaps(source, self._first_draws[[source]])
        return self._streams[source].known[0][1] + self._steps.without_gaps(source, draws) - first
