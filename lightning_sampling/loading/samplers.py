"""Samplers that yield one task for each step of a rank."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import DistributedSampler

from lightning_sampling.checkpoint.position import Iteration, Position, Progress
from lightning_sampling.checkpoint.ranks import is_distributed
from lightning_sampling.checkpoint.state import StateCodec
from lightning_sampling.checkpoint.tracker import Tracker
from lightning_sampling.errors import SamplingError, listing
from lightning_sampling.loading.tasks import Receipts, Task, tasks
from lightning_sampling.mixture.plans import Plan, TrainingPlan
from lightning_sampling.plan.batchers import Cursor
from lightning_sampling.plan.layout import Layout

_MOST_UNCOUNTED = 1 << 15
"""Samples of all ranks. They are counted in blocks, and whoever saves counts the rest."""


class SampleNumbers:
    """The loader's `batch_sampler`. We read nothing through it, but Lightning asks it for the batch
    size, reaches `set_epoch` through it, and gives a prediction writer its numbers."""

    def __init__(self, sampler: "StepSampler", batch_size: int, drop_last: bool) -> None:
        self.sampler, self.batch_size, self.drop_last = sampler, batch_size, drop_last

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[list[int]]:
        """Samples are numbered through the sources, by name."""
        sizes = self.sampler.plan.batcher(self.sampler.layout, Cursor(self.sampler.epoch)).samples
        firsts = np.cumsum(sizes) - sizes
        return ((firsts[task.sources] + task.draws).tolist() for task in self.sampler)


class Begun(NamedTuple):
    """What a loader needs for one iteration."""

    tasks: Iterator[Task]
    turn: int = 0
    hand_out: Callable[[Task, Receipts], None] | None = None


class StepSampler(DistributedSampler[Any]):
    """A `DistributedSampler` by name only: that is what keeps Lightning from sharding it again.

    As it stands it serves evaluation, whose every iteration is the same.
    """

    epoch, has_streams = 0, False

    def __init__(self, plan: Plan, layout: Layout, rank: int) -> None:
        self.plan, self.layout = plan, layout
        self.num_replicas, self.rank = layout.world_size, rank
        self.shuffle, self.drop_last = False, layout.drop_last
        self._predates_ranks = layout.world_size == 1 and not is_distributed()

    def check_ranks(self) -> None:
        if self._predates_ranks and is_distributed():
            raise SamplingError(
                "This loader was made before the ranks started, so each would get all the rows. "
                "Pass the module as datamodule=, or make the loader after fabric.launch()."
            )

    def __len__(self) -> int:
        return self.plan.batcher(self.layout, Cursor()).count

    def __iter__(self) -> Iterator[Task]:
        return tasks(self.plan, Position(), self.layout, self.rank, range(len(self)))

    def begin(self) -> Begun:
        return Begun(iter(self))


class TrainingSampler(StepSampler):
    """Follows `set_epoch`, and reports each batch to its tracker.

    `is_counting` tells, inside `set_epoch`, whether the caller merely counts its iterations.
    """

    plan: TrainingPlan

    def __init__(
        self,
        plan: TrainingPlan,
        layout: Layout,
        rank: int,
        codec: StateCodec,
        is_counting: Callable[[], bool],
    ) -> None:
        super().__init__(plan, layout, rank)
        self._codec, self._is_counting = codec, is_counting
        self.readers = layout.readers(rank)
        self.tracker = Tracker(self.localized(Position()))
        _ = codec.probes  # Now, since a save may come in a signal handler or after an error.
        self.has_streams = bool(self.tracker.start.streams)
        self.step_limit: int | None = None
        """Where the Trainer ends an epoch early. Workers would otherwise read streams past it."""

    @property
    def epoch(self) -> int:
        return self.tracker.epoch

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self.tracker.asked_epoch = int(epoch)

    def set_epoch(self, epoch: int) -> None:
        if not self._is_counting():
            self.epoch = epoch
        elif self.tracker.handed_out and self.tracker.asked_epoch is None:
            # Such a count starts from 0 and knows of no resume, so we keep our own.
            self.epoch += 1

    def __len__(self) -> int:
        """Always the whole epoch's, since Lightning counts a resumed epoch's batches against it."""
        layout, plan = self.layout, self.plan
        if not (count := plan.steps(layout, self.epoch)):
            need = f"world size {layout.world_size}" + " and drop_last" * layout.drop_last
            names = listing(source.name for source in plan.sources.values())
            raise SamplingError(
                f"sources: an epoch of {names} has no batch. With {need}, a batch needs "
                f"{layout.smallest_batch} samples, and there are {plan.size:,} in all. Use fewer "
                "ranks or a smaller batch_size, or raise epoch_size."
            )
        return count

    def __iter__(self) -> Iterator[Task]:
        return self._tasks(self.next_iteration())

    def begin(self) -> Begun:
        tracker, iteration = self.tracker, self.next_iteration()
        progress = tracker.begin(iteration)
        has_others = any(stream.others for stream in progress.streams.values())

        def hand_out(task: Task, receipts: Receipts) -> None:
            nonlocal progress
            streams = progress.streams
            for number, receipt in receipts.items():
                source, request = (
                    self.plan.sources[number],
                    task.request(number, task.sources == number),
                )
                streams = {**streams, source.name: streams[source.name].after(request, receipt)}
                source.notice(receipt, self.rank)
            progress = Progress(iteration, progress.done + 1, streams, progress.counted)
            if has_others:
                if (progress.done - progress.counted) * self.layout.global_batch >= _MOST_UNCOUNTED:
                    progress = progress.caught_up()
                self._codec.board.post(streams, at_once=progress.done == iteration.steps)
            tracker.hand_out(progress)

        return Begun(self._tasks(iteration), iteration.start.turn * self.has_streams, hand_out)

    def localized(self, position: Position) -> Position:
        """With each stream's lanes for this layout, of which it reads this rank's."""
        sources = self.plan.sources.values()
        starts = {
            source.name: source.start(position.streams.get(source.name), self.readers)
            for source in sources
        }
        return replace(position, streams={name: at for name, at in starts.items() if at})

    def state_dict(self) -> dict[str, Any]:
        return self._codec.save(self.tracker.position, self.layout)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.tracker = Tracker(self.localized(self._codec.load(state, self.readers)))

    def next_iteration(self) -> Iteration:
        start, epoch = self.tracker.next_start(), self.epoch
        if self.plan.repeats_first_epoch and not start.cursor.position:
            start = self.localized(Position(start.cursor))
        batcher = self.plan.batcher(self.layout, start.cursor)
        steps = batcher.count if start.cursor.epoch == epoch else 0
        if self.step_limit is not None:
            steps = min(steps, self.step_limit - (len(self) - batcher.count))
        return Iteration(self.plan.sources, batcher, start, epoch, steps)

    def _tasks(self, iteration: Iteration) -> Iterator[Task]:
        return tasks(self.plan, iteration.start, self.layout, self.rank, range(iteration.steps))
