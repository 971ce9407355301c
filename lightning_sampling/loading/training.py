"""The training sampler: it follows `set_epoch`, and knows its position to the batch."""

import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from lightning_sampling.errors import SamplingError, listing, printable
from lightning_sampling.loading.feeds import Feed
from lightning_sampling.loading.lightning_internals import is_called_by_fabric
from lightning_sampling.loading.position import Position, StreamPosition
from lightning_sampling.loading.run import Run
from lightning_sampling.loading.samplers import StepSampler
from lightning_sampling.loading.state import StateCodec, of_all_ranks
from lightning_sampling.loading.tasks import Receipt, Task
from lightning_sampling.mixture import Mixture
from lightning_sampling.plan.layout import Layout
from lightning_sampling.plan.steps import Cursor, Steps
from lightning_sampling.sources.lanes import LaneState, count_lanes
from lightning_sampling.sources.stream import Stream

log = logging.getLogger(__name__)


class TrainingSampler(StepSampler):
    """`repeats_first_epoch` serves `overfit_batches`, which wants the same batches every time."""

    def __init__(
        self,
        mixture: Mixture,
        codec: StateCodec,
        feeds: Mapping[int, Feed],
        layout: Layout,
        rank: int,
        repeats_first_epoch: bool = False,
    ) -> None:
        super().__init__(feeds, layout, rank)
        self.mixture, self._codec = mixture, codec
        self.workers = max(mixture.config.num_workers, 1)
        self.streams = {s: f.samples for s, f in feeds.items() if isinstance(f.samples, Stream)}
        for stream in self.streams.values() if self.num_replicas * self.workers > 1 else ():
            _ = stream.opening
        self.step_limit: int | None = None
        """Where the Trainer ends an epoch early. Workers would otherwise read streams past it."""
        self.history = 0
        self._repeats_first_epoch = repeats_first_epoch
        self._ended: set[int] = set()
        self._is_epoch_chosen = self._is_held = False
        self.resume(Position())

    def set_epoch(self, epoch: int) -> None:
        if not is_called_by_fabric():
            self.epoch, self._is_epoch_chosen = int(epoch), True
        elif self.run and not self._is_epoch_chosen:
            # Fabric counts iterations from 0 and knows of no resume, so we keep our own count.
            self.epoch += 1

    def steps(self, cursor: Cursor) -> Steps:
        return self.mixture.steps(self.layout, cursor, 0 if self._repeats_first_epoch else None)

    def __len__(self) -> int:
        """Always the whole epoch's, since Lightning counts a resumed epoch's batches against it."""
        steps = self.steps(Cursor(self.epoch))
        if not steps.count:
            layout = self.layout
            need = f"world size {layout.world_size}" + " and drop_last" * layout.drop_last
            raise SamplingError(
                f"sources: an epoch of {listing(feed.name for feed in self.feeds.values())} has no "
                f"batch. With {need}, a batch needs {layout.smallest_batch} samples, and there are "
                f"{steps.order.size:,} in all. Use fewer ranks or a smaller batch_size, or raise "
                "epoch_size."
            )
        return steps.count

    def __iter__(self) -> Iterator[Task | None]:
        return self._next_run().tasks()

    @property
    def position(self) -> Position:
        """Just after the last batch that was handed out."""
        return self.run.position if self.run else self.start

    def resume(self, position: Position) -> None:
        streams = {}
        for source, stream in self.streams.items():
            name = self.feeds[source].name
            lanes = count_lanes(stream, self.num_replicas, self.workers)
            each = max(lanes // self.num_replicas, 1)
            own = range(self.rank * each, (self.rank + 1) * each) if lanes > 1 else range(1)
            fresh = StreamPosition(lanes, dict.fromkeys(own, (LaneState(), 0)))
            streams[name] = position.streams.get(name, fresh).for_lanes(stream, lanes, own)
        self.start, self.resumed_at = replace(position, streams=streams), position.cursor
        self.run: Run | None = None
        self.epoch, self.history = position.cursor.epoch, self.history + 1

    def state_dict(self) -> dict[str, Any]:
        position = self.position
        if position.cursor.epoch < self.epoch:
            position = position.at_epoch(self.epoch)
        return self._codec.save(of_all_ranks(position), self.layout)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.resume(self._codec.load(state, self.num_replicas * self.workers))

    def begin(self) -> Callable[[Task, Receipt], None]:
        if self._repeats_first_epoch and self.run:
            self.resume(Position(Cursor(self.epoch)))
        run, history = self._next_run(), self.history
        self.run, self._is_epoch_chosen = run, False

        def hand_out(task: Task, receipt: Receipt) -> None:
            run.advance(task, receipt)
            self.run = run if history == self.history else self.run
            for source, state in receipt.lanes.items():
                if state.tally:
                    self.mixture.note_warnings.give(self.feeds[source].where, state.tally)
                if state.current and state.current.lap and source not in self._ended:
                    self._ended.add(source)
                    if self.rank == 0:
                        where = self.feeds[source].where
                        log.warning(printable(f"{where}: the stream ended, and starts again."))

        return hand_out

    def hold_at(self, position: Position) -> None:
        """Start every iteration here, at a position of this sampler's own, until told otherwise."""
        self.start, self.run, self._is_held = position, None, True

    def _next_run(self) -> Run:
        run, position = (None, self.start) if self._is_held else (self.run, self.position)
        if run and run.epoch == self.epoch and run.done < max(run.count, 1):
            # An iteration that was given up, such as a look at one batch, uses nothing up.
            position = run.start
        elif run or self.epoch not in (position.cursor.epoch, _epoch_ended_at(position.cursor)):
            position = position.at_epoch(self.epoch)
        steps = self.steps(position.cursor)
        count = steps.count if position.cursor.epoch == self.epoch else 0
        if self.step_limit is not None:
            count = min(count, self.step_limit - (len(self) - steps.count))
        return Run(
            steps,
            position,
            self.feeds,
            self.mixture.deals(steps.order),
            epoch=self.epoch,
            count=count,
            rank=self.rank,
            workers=self.workers,
            history=self.history,
        )


def _epoch_ended_at(cursor: Cursor) -> int | None:
    """A loop that saved after an epoch's last batch comes back asking for that epoch's rest."""
    return None if cursor.position else cursor.epoch - 1
