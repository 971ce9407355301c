"""The position of a training run, which nothing else may move.

Each training loader has one `RunState`, which knows three things:

    yielded    the last batch that the loader yielded, however far ahead its workers are
    committed  the last optimizer step. A checkpoint holds this position, because gradients that
               are still being accumulated are in no checkpoint
    pending    a loaded state and new weights, which wait in the module until a run takes them up

For example, with three batches to an optimizer step, a checkpoint that is saved after batch 5
resumes with batch 4:

    batch      1  2  3  4  5  6
                     ^     ^
             committed     yielded

A `LoopRun` serves a loop that the user writes, and a `TrainerRun` serves a trainer that runs the
epochs itself. Loading a state makes a new run, so an iterator that is still open cannot move it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any, Protocol, TypeVar
from weakref import WeakSet

from lightning_sampling.mixture.row_weights import RowWeights
from lightning_sampling.sources.timing import ReadTimes
from lightning_sampling.state.format import StateCodec
from lightning_sampling.state.position import EpochSegment, Position, Progress
from lightning_sampling.state.steering import Steering
from lightning_sampling.state.timeline import Pace, Timeline

T = TypeVar("T")

StepRate = tuple[int, int]
"""A number of batches, and the number of optimizer steps that those batches make."""

PositionUpdate = Callable[[Position, int], Position]
"""A function of a position and the running epoch, which the position may just have left."""


class PicklableWeakSet(WeakSet[T]):
    """A weak set that can be pickled, as a module must be to reach a spawned rank."""

    def __reduce__(self) -> tuple[Any, ...]:
        return PicklableWeakSet, (list(self),)


@dataclass
class Pending:
    """What a module has been asked to do before the run that it applies to has begun."""

    state: Mapping[str, Any] | None = None
    """A loaded state, from which the next training loader or `fit` resumes."""
    lookup_state: Mapping[str, Any] | None = None
    """A loaded state that answers questions about the past, and from which nothing resumes."""
    weights: Mapping[str, Fraction] = field(default_factory=dict)
    """Weights from `reweight`, with which the next `fit` starts."""
    row_weights: Mapping[str, RowWeights] = field(default_factory=dict)
    """Weights from `reweight_rows`, which are to hold even if the next run is a resume."""

    def take_state(self) -> Mapping[str, Any] | None:
        state, self.state = self.state, None
        return state

    def take_weights(self) -> Mapping[str, Fraction]:
        weights, self.weights = self.weights, {}
        return weights

    def apply_weights(self, position: Position, steering: Steering) -> Position:
        """Return the position as it will be once a run has taken up the pending weights."""
        if not self.weights:
            return position
        return steering.reweight(position, self.weights, "weights", False)


class Iteration:
    """The progress of one iterator over a loader. A reweight or a skip starts a new segment."""

    def __init__(self, segment: EpochSegment) -> None:
        self.progress = Progress(segment, 0, segment.start.streams)
        self.yielded_batches = 0
        self.uncommitted_batches = 0
        """In a `LoopRun`, the batches that were yielded since the last optimizer step."""
        self.is_exhausted = False
        """Whether the caller has asked for a batch after the last one."""

    @property
    def batch(self) -> int:
        """The number of batches that the whole run has had, without skipped ones."""
        return self.progress.segment.start.batch + self.progress.done


class RunState(ABC):
    """Holds the position of one run on one rank, and applies reweights and skips to it."""

    def __init__(self, steering: Steering, codec: StateCodec, start: Position) -> None:
        self.steering, self.codec = steering, codec
        self.plan, self.layout = steering.plan, steering.layout
        self.start = start
        """The position at which an iteration begins if it does not follow an earlier one."""
        self.yielded: Iteration | None = None
        """The iteration that yielded the last batch."""
        self.requested_epoch: int | None = None
        """The epoch that `set_epoch` has asked for since the last iteration began."""
        # A `Progress` is turned into a position only on demand, since most steps are never saved.
        self._committed: Position | Progress = start
        self._step_log = start.timeline
        """The timeline whose paces record the optimizer steps up to the last commit."""
        self.times = ReadTimes()
        self._iterations = PicklableWeakSet[Iteration]()

    @property
    def epoch(self) -> int:
        if self.requested_epoch is not None:
            return self.requested_epoch
        return self.yielded.progress.segment.epoch if self.yielded else self.start.cursor.epoch

    @property
    def yielded_position(self) -> Position:
        """The position after the last yielded batch, or the start of a later requested epoch."""
        position = self._position_of(self.yielded.progress if self.yielded else self.start)
        return position.at_epoch(self.epoch) if position.cursor.epoch < self.epoch else position

    @property
    @abstractmethod
    def committed(self) -> Position:
        """The position after the last optimizer step."""

    @property
    @abstractmethod
    def present(self) -> Position:
        """The position of the next batch that will be trained on."""

    @property
    def segment_start(self) -> Position:
        """A position with the present history and timeline, which costs less than `present`."""
        iteration = self._training_iteration
        return iteration.progress.segment.start if iteration else self.start

    @property
    @abstractmethod
    def is_active(self) -> bool:
        """Whether more batches may be trained on, so that a reweight applies to this run."""

    @property
    def is_epoch_over(self) -> bool:
        """Whether an epoch's last batch was yielded, and no epoch has been requested since."""
        if self.yielded is None or self.requested_epoch is not None:
            return False
        return self.yielded.progress.done >= self.yielded.progress.segment.steps

    def state_dict(self) -> dict[str, Any]:
        return self.codec.save(self.committed, self.layout)

    def next_start(self) -> Position:
        """Return where the next iteration begins, before any stage or skip that is due there."""
        start = self._find_next_start()
        if start.cursor.position:
            return start
        if self.plan.repeats_first_epoch:
            # The streams and the workers' turns start again, while the timeline counts on.
            timeline = replace(start.timeline, skipped=-start.batch)
            start = self.steering.localize(Position(start.cursor, timeline=timeline))
        if start.cursor.point < self.yielded_position.cursor.point:
            start = self.steering.rewind(start)
        return start

    def next_segment(self) -> EpochSegment:
        """Return the epoch segment with which the next iteration begins."""
        return self.steering.segment(self.next_start(), self.epoch)

    def begin_iteration(self) -> Iteration:
        self.yielded, self.requested_epoch = Iteration(self.next_segment()), None
        self._iterations.add(self.yielded)
        return self.yielded

    def record_batch(self, iteration: Iteration, progress: Progress) -> None:
        """Note that an iteration has yielded a batch, and now stands at `progress`."""
        iteration.progress, self.yielded = progress, iteration
        iteration.yielded_batches += 1
        iteration.uncommitted_batches += 1

    @abstractmethod
    def finish_batch(self, iteration: Iteration) -> None:
        """Note that the caller is done with an iteration's last batch, and wants the next."""

    def prepare_reweight(self, weights: Mapping[str, Fraction]) -> Callable[[], None]:
        """Check new weights, and return a function that applies them from the next batch on."""

        def update(position: Position, epoch: int) -> Position:
            keeps_steps = self._must_keep_length(position, epoch)
            return self.steering.reweight(position, weights, "weights", keeps_steps)

        return self._prepare_update(update)

    @property
    @abstractmethod
    def _training_iteration(self) -> Iteration | None:
        """The iteration whose batches are being trained on."""

    @abstractmethod
    def _find_next_start(self) -> Position:
        """Return where the next iteration begins, before an epoch that runs again is reset."""

    @abstractmethod
    def _must_keep_length(self, position: Position, epoch: int) -> bool:
        """Return whether a reweight at a position must leave the epoch's number of steps alone."""

    def _start_in_epoch(self) -> Position:
        """Return `start` if it belongs to the requested epoch, or else that epoch's start."""
        cursor = self.start.cursor
        # A loop that saved after an epoch's last batch comes back asking for that epoch's rest.
        is_at_its_end = not cursor.position and self.epoch == cursor.epoch - 1
        if is_at_its_end or self.epoch == cursor.epoch:
            return self.start
        return self.start.at_epoch(self.epoch)

    def _prepare_update(self, update: PositionUpdate) -> Callable[[], None]:
        """Work out an update for every open iteration, and return a function that applies it.

        Only the first half can raise, so an update that fails leaves the run as it was.
        """
        epoch = self.epoch
        start = None if self._training_iteration else update(self.present, epoch)
        segments = {}
        for iteration in self._iterations:
            segment, done, *_ = iteration.progress
            before = self._position_of(iteration.progress)
            if iteration is self.yielded and before.cursor.epoch < epoch:
                # A later epoch was requested before the end of this one.
                after = update(self.yielded_position, epoch)
                segments[iteration] = self.steering.segment(after, epoch)
            elif iteration is self.yielded or segment.epoch == epoch:
                after = update(before, segment.epoch)
                if after is not before:
                    batch_idx = segment.batch_idx + done + after.turn - before.turn
                    segments[iteration] = self.steering.segment(after, segment.epoch, batch_idx)

        def apply() -> None:
            if start:
                self.start = self._committed = start
            for iteration, segment in segments.items():
                is_committed = iteration.progress is self._committed
                iteration.progress = Progress(segment, 0, segment.start.streams)
                if is_committed:
                    self._committed = iteration.progress
            if self.epoch != epoch:
                self.requested_epoch = epoch

        return apply

    def _position_of(self, reached: Position | Progress) -> Position:
        """Return a full position, whose timeline has all the optimizer steps so far."""
        position = reached.position if isinstance(reached, Progress) else reached
        paces = self._current_step_log().paces
        if position.timeline.paces is paces:
            return position
        return replace(position, timeline=replace(position.timeline, paces=paces))

    def _current_step_log(self) -> Timeline:
        return self._step_log


class Accumulator(Protocol):
    """A framework that accumulates gradients within the user's loop, as Accelerate does."""

    @property
    def batches_per_step(self) -> int: ...

    def has_stepped(self) -> bool:
        """Return whether the last batch that was trained on ended an optimizer step."""

    def restart(self, batch_idx: int | None) -> None:
        """Go back to the last optimizer step, or count as if an epoch had had so many batches."""


class LoopRun(RunState):
    """The run of a loop that the user writes, with plain PyTorch, Fabric or Accelerate.

    An iteration follows the one before it, unless `set_epoch` asks for another epoch. Each batch
    is an optimizer step and is committed at once, unless an `Accumulator` says otherwise.
    """

    def __init__(
        self, steering: Steering, codec: StateCodec, start: Position, rate: StepRate = (1, 1)
    ) -> None:
        """`rate` is that of a trainer which reads the loader's length before it takes over."""
        super().__init__(steering, codec, steering.localize(start).with_step_rate(start.step, rate))
        self.accumulator: Accumulator | None = None
        self._is_inherited = False
        self._earlier_timeline = start.timeline

    def __getstate__(self) -> dict[str, Any]:
        # A module may be sent to workers, which must not get the framework and its models.
        return vars(self) | {"accumulator": None}

    @classmethod
    def inherit(cls, steering: Steering, codec: StateCodec, other: Position) -> "LoopRun":
        """Return a run that has the history of another loader, which stands at `other`.

        Like any new loader, it begins with epoch 0 and with its streams at their start.
        """
        other = other.at_epoch(other.cursor.epoch + (other.cursor.position > 0))
        run = cls(steering, codec, replace(other, streams={}))
        run.requested_epoch, run._is_inherited = 0, True
        return run

    @property
    def committed(self) -> Position:
        if self.yielded and self.yielded.uncommitted_batches and not self._has_stepped():
            return self._position_of(self._committed)
        return self.yielded_position

    @property
    def present(self) -> Position:
        return self.yielded_position

    @property
    def is_active(self) -> bool:
        return True

    def use_accumulator(self, accumulator: Accumulator) -> None:
        """Count optimizer steps as the accumulator does, from here on."""
        self.accumulator = accumulator
        if not self.yielded:
            self.start = self._committed = self._with_step_rate(self.start)
            self._step_log = self.start.timeline

    def restart_accumulator(self) -> None:
        """Have the accumulator go on from the position that the run has resumed at."""
        assert self.accumulator is not None
        starts, rate = self._earlier_timeline.starts, self._earlier_timeline.rate
        if starts and starts[-1].layout == self.layout.plain and rate == self._step_rate:
            self.accumulator.restart(None)
        else:
            # Skips and lookups take steps to be aligned with the epoch's start. So with another
            # batch size or accumulation the first step may be short, as it is under Lightning.
            self.accumulator.restart(self.plan.batch_idx(self.layout, self.start.cursor))

    def begin_iteration(self) -> Iteration:
        previous = self.yielded
        if previous:
            self._commit_if_stepped(previous)
            self._move_past(previous)
        iteration = super().begin_iteration()
        self._step_log = iteration.progress.segment.start.timeline
        if previous and previous.batch == iteration.batch:
            iteration.uncommitted_batches = previous.uncommitted_batches
        if not iteration.uncommitted_batches:
            self._committed = iteration.progress
        return iteration

    def finish_batch(self, iteration: Iteration) -> None:
        """Commit the batch if it ended an optimizer step, and apply the next step's stages."""
        if not self._commit_if_stepped(iteration):
            return
        segment, done, *_ = iteration.progress
        due = self.steering.next_due(segment.start)
        if due is None or done >= segment.steps:
            return
        if due <= self._step_log.paces[-1].step_at(iteration.batch):
            self._prepare_update(lambda at, _: self.steering.apply_due(at, at.step))()

    def next_segment(self) -> EpochSegment:
        steering, epoch, start = self.steering, self.epoch, self.next_start()
        due = steering.next_due(start) if start.cursor.epoch == epoch else None
        if due is not None and not self.yielded and self.start.cursor.epoch < epoch:
            # A loop that resumes by its epoch alone has had the steps of the earlier epochs.
            start = steering.simulate(self.start, epoch)
            due = steering.next_due(start)
        start = self._with_step_rate(start)
        if due is not None and due <= start.step:
            start = steering.apply_due(start, start.step)
        return steering.segment(start, epoch)

    @property
    def _training_iteration(self) -> Iteration | None:
        return self.yielded

    def _must_keep_length(self, position: Position, epoch: int) -> bool:
        return False

    def _move_past(self, previous: Iteration) -> None:
        """Have the next iteration follow the previous one, unless an epoch has been requested."""
        if self.requested_epoch is not None:
            return
        if self.is_epoch_over:
            self.requested_epoch = self.epoch + 1
        elif self.accumulator and previous.yielded_batches > 1:
            # Under Accelerate, a loop that was left by `break` goes on with the epoch's rest.
            self.start, self.yielded = self.yielded_position, None
            self._iterations.clear()

    def _find_next_start(self) -> Position:
        if self.yielded is None:
            if self._is_inherited and self.epoch != self.start.cursor.epoch:
                return self.start.at_epoch(self.epoch)
            return self._start_in_epoch()
        segment, done, *_ = self.yielded.progress
        is_unfinished = done < segment.steps or segment.batch_idx + done == 0
        if segment.epoch == self.epoch and is_unfinished:
            # An iteration that was given up, such as a look at one batch, uses nothing up.
            return segment.start
        return self._position_of(self.yielded.progress).at_epoch(self.epoch)

    @property
    def _step_rate(self) -> StepRate:
        return (self.accumulator.batches_per_step if self.accumulator else 1), 1

    def _with_step_rate(self, position: Position) -> Position:
        pace, rate = position.timeline.paces[-1], self._step_rate
        if (pace.batches, pace.steps) == position.timeline.rate == rate:
            return position
        return position.with_step_rate(position.step, rate)

    def _has_stepped(self) -> bool:
        return self.accumulator is None or self.accumulator.has_stepped()

    def _commit_if_stepped(self, iteration: Iteration) -> bool:
        """Commit an iteration's last batch if it ended an optimizer step, and say if it did."""
        if not (iteration.uncommitted_batches and self._has_stepped()):
            return False
        self._step_log = self._log_step(iteration)
        self._committed, iteration.uncommitted_batches = iteration.progress, 0
        return True

    def _log_step(self, iteration: Iteration) -> Timeline:
        """Return the step log with one more step, made of an iteration's uncommitted batches."""
        size, pace = iteration.uncommitted_batches, self._step_log.paces[-1]
        if size == pace.batches:
            return self._step_log  # The last pace covers any number of steps of its own size.
        first = iteration.batch - size
        step = pace.step_at(first)
        log = self._step_log.with_pace(Pace(step, first, size, 1))
        return log.with_pace(Pace(step + 1, iteration.batch, *self._step_rate))

    def _current_step_log(self) -> Timeline:
        # The loop may save between its optimizer step and its request for the next batch.
        if self.yielded and self.yielded.uncommitted_batches and self._has_stepped():
            return self._log_step(self.yielded)
        return self._step_log


class TrainerRun(RunState):
    """The run of a Lightning or Hugging Face trainer, which reports its epochs and its steps.

    Every iteration begins where `start_epoch` has put it, so a look at the loader uses nothing up.
    """

    def __init__(self, steering: Steering, codec: StateCodec, start: Position) -> None:
        super().__init__(steering, codec, start)
        self.committed_step = start.step
        """The trainer's step at the last commit."""
        self._logged_until = start.step, start.batch
        self._trained_on: Iteration | None = None
        self._find_step_rate: Callable[[Position], StepRate] | None = None

    def __getstate__(self) -> dict[str, Any]:
        # A module may be sent to workers, which must not get the trainer and its model.
        return vars(self) | {"_find_step_rate": None}

    @property
    def committed(self) -> Position:
        return self._position_of(self._committed)

    @property
    def present(self) -> Position:
        if self.has_ended_epoch:
            return self._with_step_rate(self.committed)
        reached = self._trained_on.progress if self._trained_on else self.start
        return self._with_step_rate(self._position_of(reached))

    @property
    def segment_start(self) -> Position:
        return self.committed if self.has_ended_epoch else super().segment_start

    @property
    def is_active(self) -> bool:
        return self._find_step_rate is not None

    def start_training(self, find_step_rate: Callable[[Position], StepRate]) -> None:
        """Note that the trainer's loop has begun. The function gives its rate of steps so far."""
        self._find_step_rate = find_step_rate

    def stop_training(self) -> None:
        self._find_step_rate = None

    def start_epoch(self, epoch: int, step: int, limit: int | None = None) -> None:
        """Have iterations begin at the committed position, or at this epoch's start if elsewhere.

        `step` is the trainer's step, and `limit` the number of batches at which it ends the epoch.
        """
        position = self._with_step_rate(self.committed)
        if position.cursor.epoch != epoch:
            position = position.at_epoch(epoch)
        position = position.with_step_rate(step, position.timeline.rate, limit)
        self.start = self._committed = position
        self._step_log, self._logged_until = position.timeline, (step, position.batch)
        self.yielded = self._trained_on = self.requested_epoch = None
        self._iterations.clear()
        self.committed_step = step

    def return_to_end_of(self, epoch: int) -> None:
        """Go back to just after an epoch's last batch, so that a resume can end that epoch."""
        self._committed, self.start = self.start, self.start.at_epoch(epoch)

    def apply_due(self, step: int) -> int:
        """Apply the stages and skips up to an optimizer step, and return the batches skipped."""
        before = self.segment_start
        due = self.steering.next_due(before)
        if due is None or due > step:
            return 0
        self._prepare_update(
            lambda at, _: self.steering.apply_due(self._with_step_rate(at), step)
        )()
        return self.segment_start.timeline.skipped - before.timeline.skipped

    def begin_step(self) -> None:
        """Note that the trainer trains on the last yielded batch, which is thus no mere look."""
        self._trained_on = self.yielded

    def finish_batch(self, iteration: Iteration) -> None:
        """Do nothing, since the trainer may fetch ahead, and calls `commit` at its own steps."""

    def commit(self, step: int, *, ends_epoch: bool) -> None:
        """Commit the batches that were trained on, after which the trainer stands at `step`."""
        if not self.has_ended_epoch:
            trained = self._trained_on or self.yielded
            last_step, last_batch = self._logged_until
            if trained and trained.batch > last_batch:
                pace = Pace(last_step, last_batch, trained.batch - last_batch, step - last_step)
                self._step_log = self._step_log.with_pace(pace)
                self._logged_until = step, trained.batch
            reached = trained.progress if trained else self.start
            if ends_epoch:
                reached = self._position_of(reached).at_epoch(self.epoch + 1)
            self._committed = reached
        # This comes last, so that a signal handler which saves in between commits again.
        self.committed_step = step

    @property
    def has_ended_epoch(self) -> bool:
        """Whether an epoch's end is committed, and the next epoch has not been started."""
        return isinstance(self._committed, Position) and self._committed is not self.start

    @property
    def _training_iteration(self) -> Iteration | None:
        return self._trained_on

    def _find_next_start(self) -> Position:
        return self._start_in_epoch()

    def _must_keep_length(self, position: Position, epoch: int) -> bool:
        # The trainer has already read the length of the epoch that is running.
        return position.cursor.epoch == epoch

    def _prepare_update(self, update: PositionUpdate) -> Callable[[], None]:
        if not self.has_ended_epoch:
            return super()._prepare_update(update)
        position = update(self.committed, self.epoch)

        def apply() -> None:
            self._committed = position

        return apply

    def _with_step_rate(self, position: Position) -> Position:
        if self._find_step_rate is None:
            return position
        rate = self._find_step_rate(position)
        return replace(position, timeline=replace(position.timeline, rate=rate))
