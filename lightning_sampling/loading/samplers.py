"""Samplers that yield one task for each step of a rank."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np
from torch.utils.data import DistributedSampler

from lightning_sampling.checkpoint.agreement import count_batch, unconfirmed
from lightning_sampling.checkpoint.board import Board
from lightning_sampling.checkpoint.position import Position, Progress, Stint
from lightning_sampling.checkpoint.ranks import is_distributed
from lightning_sampling.checkpoint.resuming import resumed
from lightning_sampling.checkpoint.state import LEFT_TO_TRAINER, StateCodec
from lightning_sampling.checkpoint.steering import Steering
from lightning_sampling.checkpoint.tracker import Tracker
from lightning_sampling.config.options import whole_number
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


class Steps:
    """What a loader needs for one iteration. As it stands it serves evaluation."""

    turn = 0

    def __init__(self, sampler: "StepSampler") -> None:
        self._sampler, self.sources = sampler, sampler.plan.sources

    def tasks(self) -> Iterator[Task]:
        """Those that remain. `turn` and `sources` are then theirs."""
        return iter(self._sampler)

    def hand_out(self, task: Task, receipts: Receipts) -> None:
        pass

    def end(self) -> None:
        """The caller has asked for a batch after the last."""

    def is_amended(self) -> bool:
        """Whether the tasks are no longer those to come."""
        return False


class TrainingSteps(Steps):
    _sampler: "TrainingSampler"

    def __init__(self, sampler: "TrainingSampler", board: Board) -> None:
        super().__init__(sampler)
        self._stint, self._tracker, self._board = sampler.next_stint(), sampler.tracker, board
        self._iteration = self._tracker.begin(self._stint)
        self._due: tuple[Stint | None, int | None] = None, None

    def tasks(self) -> Iterator[Task]:
        stint = self._stint = self._iteration.progress.stint
        self.turn, self.sources = stint.start.turn * bool(stint.start.streams), stint.sources
        return _tasks(stint, self._sampler.rank)

    def hand_out(self, task: Task, receipts: Receipts) -> None:
        if unconfirmed:
            count_batch()
        stint, done, streams, counted = self._iteration.progress
        for number, receipt in receipts.items():
            source, request = stint.sources[number], task.request(number, task.sources == number)
            streams = {**streams, source.name: streams[source.name].after(request, receipt)}
            source.notice(receipt, self._sampler.rank)
        progress = Progress(stint, done + 1, streams, counted)
        if streams and any(stream.others for stream in streams.values()):
            if (progress.done - counted) * stint.batcher.layout.global_batch >= _MOST_UNCOUNTED:
                progress = progress.caught_up()
            self._board.post(streams, at_once=progress.done == stint.steps)
        self._iteration.progress, self._tracker.handed_out = progress, self._iteration
        self._iteration.batches += 1

    def end(self) -> None:
        self._iteration.has_ended = True

    def is_amended(self) -> bool:
        stint, done, *_ = self._iteration.progress
        steering = self._sampler.steering
        if self._due[0] is not stint:
            # A Trainer says when an optimizer step is due. Without one, each batch is a step.
            due = None if self._tracker.is_held else steering.next_due(stint.start)
            self._due = stint, due and due - stint.start.step
        if (due := self._due[1]) is not None and due <= done < stint.steps:
            self._tracker.amended(lambda at, _: steering.with_due(at, at.step), steering)()
        return self._iteration.progress.stint is not self._stint


class StepSampler(DistributedSampler[Any]):
    """A `DistributedSampler` by name only: that is what keeps Lightning from sharding it again.

    As it stands it serves evaluation, whose every iteration is the same.
    """

    epoch, has_streams = 0, False
    last: Task | None = None
    """The batch that was handed out last."""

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
        batcher = self.plan.batcher(self.layout, Cursor())
        return tasks(batcher, self.plan.sources, Position(), self.rank, range(batcher.count))

    def begin(self) -> Steps:
        return Steps(self)

    def has_fillers(self) -> bool:
        """Return whether any rank is given a filler."""
        batcher = self.plan.batcher(self.layout, Cursor())
        return bool(batcher.block(np.arange(batcher.count), None).fillers)


class TrainingSampler(StepSampler):
    """Follows `set_epoch`, and reports each batch to its tracker.

    `is_counting` tells, inside `set_epoch`, whether the caller merely counts its iterations.
    `plan_for` gives the plan and the codec that go on from a state, whose seed may be another.
    """

    plan: TrainingPlan
    goes_on_after_break = False
    """Whether a pass that was given up is followed by its rest, and not begun again."""
    is_in_training = False
    """Whether a Hugging Face Trainer is training on it."""
    _is_epoch_set = False
    """Whether the user sets the epochs. If not, the length after a whole pass is the next one's."""

    def __init__(
        self,
        plan: TrainingPlan,
        layout: Layout,
        rank: int,
        codec: StateCodec,
        is_counting: Callable[[], bool],
        plan_for: Callable[[Mapping[str, Any]], tuple[TrainingPlan, StateCodec]],
    ) -> None:
        super().__init__(plan, layout, rank)
        self._codec, self._is_counting, self._plan_for = codec, is_counting, plan_for
        self.steering = Steering(plan, layout, rank, codec.probe)
        self.tracker = Tracker(self.steering.localized(Position()))
        self.has_streams = bool(self.tracker.start.streams)

    @property
    def epoch(self) -> int:
        return self.tracker.epoch

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self.tracker.asked_epoch = whole_number("epoch", epoch)
        self._is_epoch_set = True

    def set_epoch(self, epoch: int) -> None:
        if not self._is_counting():
            self.epoch = epoch
        elif self.tracker.handed_out and self.tracker.asked_epoch is None:
            # Such a count starts from 0 and knows of no resume, so we keep our own.
            self.tracker.asked_epoch = self.epoch + 1

    def __len__(self) -> int:
        """Always the whole epoch's, since Lightning counts a resumed epoch's batches against it."""
        layout, plan, tracker = self.layout, self.plan, self.tracker
        has_ended = tracker.handed_out and tracker.handed_out.has_ended and tracker.is_epoch_over
        cursor = tracker.latest.cursor.in_epoch(
            self.epoch + bool(has_ended and not self._is_epoch_set)
        )
        if not (count := plan.steps(layout, cursor)):
            need = f"world size {layout.world_size}" + " and drop_last" * layout.drop_last
            names = listing(source.name for source in plan.sources.values())
            raise SamplingError(
                f"sources: an epoch of {names} has no batch. With {need}, a batch needs "
                f"{layout.smallest_batch} samples, and there are {plan.size:,} in all. Use fewer "
                "ranks or a smaller batch_size, or raise epoch_size."
            )
        return count

    def __iter__(self) -> Iterator[Task]:
        return _tasks(self.next_stint(), self.rank)

    def begin(self) -> Steps:
        self.tracker.move_on(after_break=self.goes_on_after_break)
        return TrainingSteps(self, self._codec.board)

    def state_dict(self) -> dict[str, Any]:
        committed = self.tracker.committed if self.is_in_training else None
        return self._codec.save(committed or self.tracker.position, self.layout)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state is LEFT_TO_TRAINER:
            return
        plan, codec = self._plan_for(state)
        if codec is not self._codec:
            self.plan, self._codec = plan, codec
            self.steering = Steering(plan, self.layout, self.rank, codec.probe)
        self.tracker = Tracker(self.steering.localized(resumed(state, self._codec, self.steering)))

    def inherit(self, other: Position) -> None:
        """The history of another loader's position. Streams start again, as for any new loader."""
        other = other.at_epoch(other.cursor.epoch + (other.cursor.position > 0))
        self.tracker = Tracker(
            self.steering.localized(replace(other, streams={})), is_inherited=True
        )

    def reweighted(self, weights: Mapping[str, Fraction]) -> Callable[[], None]:
        """Raises, or gives what makes the change."""

        def amendment(position: Position, epoch: int) -> Position:
            keeps_steps = self.tracker.is_held and position.cursor.epoch == epoch
            return self.steering.reweighted(position, weights, "weights", keeps_steps)

        return self.tracker.amended(amendment, self.steering)

    def make_due(self, step: int) -> None:
        """Make the stages and skips that wait for an optimizer step, up to this one."""
        steering = self.steering
        if (due := steering.next_due(self.tracker.latest)) is not None and due <= step:
            self.tracker.amended(lambda at, _: steering.with_due(at, step), steering)()

    def next_start(self) -> Position:
        """Return where the next iteration begins, before any stage or skip that is due there."""
        tracker, steering = self.tracker, self.steering
        start = tracker.next_start()
        if self.plan.repeats_first_epoch and not start.cursor.position:
            # The streams and the workers' turns start again, while the timeline counts on.
            timeline = replace(start.timeline, skipped=-start.batch)
            start = steering.localized(Position(start.cursor, timeline=timeline))
        if start.cursor.point < tracker.position.cursor.point and not start.cursor.position:
            start = steering.rewound(start)
        return start

    def next_stint(self) -> Stint:
        tracker, steering, epoch, start = self.tracker, self.steering, self.epoch, self.next_start()
        if not tracker.is_held and start.cursor.epoch == epoch:
            if not tracker.handed_out and steering.next_due(start) is not None:
                # A loop that resumes by its epoch alone has had the steps of those before.
                start = (
                    steering.foreseen(tracker.start, epoch)
                    if tracker.start.cursor.epoch < epoch
                    else start
                )
            if (due := steering.next_due(start)) is not None and due <= start.step:
                start = steering.with_due(start, start.step)
        return steering.stint(start, epoch)


def _tasks(stint: Stint, rank: int) -> Iterator[Task]:
    return tasks(stint.batcher, stint.sources, stint.start, rank, range(stint.steps))
