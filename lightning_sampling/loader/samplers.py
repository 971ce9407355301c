"""The samplers, which give a loader one task for each step of its rank.

A `StepSampler` serves evaluation, where every iteration is the same. A `TrainingSampler` asks its
`RunState` where an iteration begins, and reports each batch that is yielded back to it.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, Protocol, cast

import numpy as np
from torch.utils.data import DistributedSampler

from lightning_sampling.config.options import check_whole_number
from lightning_sampling.config.schedule import require_placed_stages
from lightning_sampling.errors import SamplingError, join_names
from lightning_sampling.loader.tasks import ReaderStates, Task, make_tasks
from lightning_sampling.mixture.plans import Plan, TrainingPlan
from lightning_sampling.order.batchers import Cursor
from lightning_sampling.order.layout import Layout
from lightning_sampling.rank_store import is_distributed
from lightning_sampling.sources.timing import ReadTimes
from lightning_sampling.state.agreement import count_unconfirmed_batch, unconfirmed_votes
from lightning_sampling.state.format import LEFT_TO_TRAINER
from lightning_sampling.state.position import EpochSegment, Position, Progress
from lightning_sampling.state.run_state import Accumulator, LoopRun, RunState, TrainerRun
from lightning_sampling.state.steering import Steering
from lightning_sampling.streams.source import StreamedSource


class StepSampler(DistributedSampler[Any]):
    """Yields the tasks of an evaluation loader.

    It takes nothing from `DistributedSampler` but the type, which keeps Lightning from sharding
    the loader a second time.
    """

    epoch = 0
    has_streams = False
    last_task: Task | None = None
    """The task of the batch that was yielded last."""

    def __init__(self, plan: Plan, layout: Layout, rank: int) -> None:
        self.plan, self.layout = plan, layout
        self.num_replicas, self.rank = layout.world_size, rank
        self.shuffle, self.drop_last = False, layout.drop_last
        self._predates_ranks = layout.world_size == 1 and not is_distributed()

    def __len__(self) -> int:
        return self.plan.batcher(self.layout, Cursor()).count

    def __iter__(self) -> Iterator[Task]:
        batcher = self.plan.batcher(self.layout, Cursor())
        return make_tasks(batcher, self.plan.sources, Position(), self.rank, range(batcher.count))

    def begin_iteration(self) -> "TaskFeed":
        return TaskFeed(self)

    def check_ranks(self) -> None:
        """Refuse a loader that was made for one process, and is now used by several."""
        if self._predates_ranks and is_distributed():
            raise SamplingError(
                "This loader was made before the ranks started, so each would get all the rows. "
                "Pass the module as datamodule=, or make the loader after fabric.launch()."
            )

    def has_fillers(self) -> bool:
        """Return whether any rank is given a repeated row only so that it has a batch."""
        batcher = self.plan.batcher(self.layout, Cursor())
        return bool(batcher.step_samples(np.arange(batcher.count), None).fillers)


class EvaluationOwner(Protocol):
    def check_loader(self, sampler: "EvaluationSampler", state: Mapping[str, Any]) -> None:
        """Raise unless a sampler has the rows that a state's run held out."""


class EvaluationSampler(StepSampler):
    """A sampler that knows what it is for, so that a loaded state can give it other rows.

    Args:
        purpose: `val`, `test` or `predict`.
        source: The name of its only source, or None if it has all.
    """

    def __init__(
        self,
        plan: Plan,
        layout: Layout,
        rank: int,
        owner: EvaluationOwner,
        purpose: str,
        source: str | None,
    ) -> None:
        super().__init__(plan, layout, rank)
        self.owner, self.purpose, self.source = owner, purpose, source


class RunOwner(Protocol):
    """The part of a module that its training samplers use."""

    trainer_run: TrainerRun | None

    def check_counts(self, plan: TrainingPlan, layout: Layout) -> None: ...

    def resume_run(self, state: Mapping[str, Any], steering: Steering) -> LoopRun: ...

    def reopen(self, run: RunState | None) -> Mapping[str, Any]: ...


class TrainingSampler(StepSampler):
    """Yields the tasks of a training loader, from the position of its run."""

    plan: TrainingPlan
    _is_epoch_set_by_caller = False

    def __init__(self, run: RunState, owner: RunOwner) -> None:
        assert run.steering.rank is not None
        super().__init__(run.plan, run.layout, run.steering.rank)
        self.run, self._owner = run, owner
        self.has_streams = bool(run.start.streams)

    @property
    def epoch(self) -> int:
        return self.run.epoch

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self.run.requested_epoch = check_whole_number("epoch", epoch)
        self._is_epoch_set_by_caller = True

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        """Return the steps of the whole epoch, against which Lightning counts a resumed one."""
        run, layout, plan, epoch = self.run, self.layout, self.plan, self.epoch
        is_exhausted = run.yielded and run.yielded.is_exhausted and run.is_epoch_over
        if is_exhausted and not self._is_epoch_set_by_caller:
            epoch += 1  # The next iteration will move on by itself.
        count = run.steering.count_batches(run.segment_start, epoch)
        if not count:
            conditions = f"world size {layout.world_size}"
            if layout.drop_last:
                conditions += " and drop_last"
            size = plan.batch_size_at(layout, run.segment_start.cursor.in_epoch(epoch))
            if size != layout.batch_size:
                conditions += f", and the batch_size {size * layout.repeats:,} from schedule"
            smallest = replace(layout, batch_size=size).smallest_batch
            names = join_names(source.name for source in plan.sources.values())
            raise SamplingError(
                f"sources: an epoch of {names} has no batch. With {conditions}, a batch needs "
                f"{smallest} samples, and there are {plan.size:,} in all. Use fewer "
                "ranks or a smaller batch_size, or raise epoch_size."
            )
        return count

    def __iter__(self) -> Iterator[Task]:
        return _tasks_of(self.run.next_segment(), self.rank)

    def begin_iteration(self) -> "TaskFeed":
        if isinstance(self.run, LoopRun):
            self.reload_if_due()
            require_placed_stages(self.plan.mixture.config.step_stages)
        self._owner.check_counts(self.plan, self.layout)
        return TrainingTaskFeed(self)

    def state_dict(self) -> dict[str, Any]:
        return self.run.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state is LEFT_TO_TRAINER:
            return
        accumulator = self.run.accumulator if isinstance(self.run, LoopRun) else None
        self.run = self._owner.resume_run(state, self.run.steering)
        # The sources may have been opened again, for another seed or other data.
        self.plan, self.layout = self.run.plan, self.run.layout
        if accumulator:
            self.run.use_accumulator(accumulator)
            self.run.restart_accumulator()

    def reload_if_due(self) -> bool:
        """Open the sources again if that is due between two epochs. Return whether it was."""
        run = self.run
        if not run.codec.is_reload_due or run.committed.cursor.position:
            return False
        requested = run.requested_epoch
        self.load_state_dict(self._owner.reopen(run))
        self.run.requested_epoch = requested
        return True

    def use_accumulator(self, accumulator: Accumulator) -> None:
        """Have a loop's run count the optimizer steps of a framework that accumulates gradients."""
        if isinstance(self.run, LoopRun):
            self.run.use_accumulator(accumulator)
            if self.run.start.cursor.position and not self.run.yielded:
                self.run.restart_accumulator()

    def hand_to_trainer(self, start: Position) -> TrainerRun:
        """Replace the run by one that a trainer drives from `start`, and return the new run."""
        steering = self.run.steering
        run = TrainerRun(steering, self.run.codec, steering.localize(start))
        self.run = self._owner.trainer_run = run
        return run

    def take_from_trainer(self, run: TrainerRun) -> None:
        """Stop a trainer's run, so that the module answers for its latest loader again."""
        run.stop_training()
        if self._owner.trainer_run is run:
            self._owner.trainer_run = None


class TaskFeed:
    """Gives a loader the tasks of one iteration, and is told which batches the loader yields.

    This base class serves evaluation, whose tasks never change.
    """

    turn = 0
    """The run's number of the first task, which decides the worker that reads it."""

    def __init__(self, sampler: StepSampler) -> None:
        self._sampler, self.sources = sampler, sampler.plan.sources
        self.times = ReadTimes()

    def remaining_tasks(self) -> Iterator[Task]:
        """Return the tasks that are still to come, and set `turn` and `sources` to match."""
        return iter(self._sampler)

    def record_batch(self, task: Task, reader_states: ReaderStates) -> None:
        """Note that the batch of a task has been yielded."""

    def is_stale(self) -> bool:
        """Return whether the remaining tasks have changed. Call this after each batch."""
        return False

    def finish(self) -> None:
        """Note that the caller has asked for a batch after the last one."""


class TrainingTaskFeed(TaskFeed):
    """Feeds one iteration of a run, whose tasks change with each reweight, stage and skip."""

    def __init__(self, sampler: TrainingSampler) -> None:
        super().__init__(sampler)
        self._run, self._store = sampler.run, sampler.run.codec.shared_lanes
        self._iteration, self.times = self._run.begin_iteration(), self._run.times
        self._segment = self._iteration.progress.segment

    def remaining_tasks(self) -> Iterator[Task]:
        segment = self._segment = self._iteration.progress.segment
        # Only a stream ties a step to one worker.
        self.turn = segment.start.turn if segment.start.streams else 0
        self.sources = segment.sources
        return _tasks_of(segment, self._sampler.rank)

    def record_batch(self, task: Task, reader_states: ReaderStates) -> None:
        if unconfirmed_votes:
            count_unconfirmed_batch()
        segment, done, streams = self._iteration.progress
        if task.offsets:
            states = {}
            for number, reader_state in reader_states.items():
                if reader_state.lanes:
                    source = cast(StreamedSource, segment.sources[number])
                    states[source.name] = reader_state.lanes
                    for state in reader_state.lanes.values():
                        source.report_progress(state, self._sampler.rank)
            streams = dict(streams)
            for name, offsets in task.offsets.items():
                streams[name] = streams[name].after(offsets, states.get(name, {}))
            self._store.post(streams, at_once=done + 1 == segment.steps)
        self._run.record_batch(self._iteration, Progress(segment, done + 1, streams))

    def is_stale(self) -> bool:
        self._run.finish_batch(self._iteration)
        return self._iteration.progress.segment is not self._segment

    def finish(self) -> None:
        self._iteration.is_exhausted = True


class SampleNumbers:
    """Stands as a loader's `batch_sampler`, though no sample is read through it.

    Lightning asks it for the batch size, reaches `set_epoch` through it, and passes the numbers
    that it yields to a prediction writer.
    """

    def __init__(self, sampler: StepSampler, batch_size: int, drop_last: bool) -> None:
        self.sampler, self.batch_size, self.drop_last = sampler, batch_size, drop_last

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[list[int]]:
        """Yield each batch's sample numbers, which count through the sources in name order."""
        sizes = self.sampler.plan.batcher(self.sampler.layout, Cursor(self.sampler.epoch)).samples
        firsts = np.cumsum(sizes) - sizes
        return ((firsts[task.sources] + task.draws).tolist() for task in self.sampler)


def _tasks_of(segment: EpochSegment, rank: int) -> Iterator[Task]:
    return make_tasks(segment.batcher, segment.sources, segment.start, rank, range(segment.steps))
