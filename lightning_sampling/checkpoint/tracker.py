"""The only mutable position.

    start       where the next iteration begins, unless one has been handed out since
    handed_out  the iteration that gave the last batch, however far ahead its workers are
    trained_on  the iteration that the training steps are taken from
    committed   the last optimizer step. Gradients that are still accumulating are in no checkpoint

A plain loop has only the first two. A Trainer holds the tracker: it moves `start` at each epoch and
commits, so that a look at its loader uses nothing up. To load a state is to make a new tracker.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar
from weakref import WeakSet

from lightning_sampling.checkpoint.position import Position, Progress, Stint
from lightning_sampling.checkpoint.steering import Steering
from lightning_sampling.checkpoint.timeline import Pace

T = TypeVar("T")

Amendment = Callable[[Position, int], Position]
"""It is also told the epoch that is running, which the position may just have left."""


class Living(WeakSet[T]):
    """Unlike its base it can be pickled, as a module must be to reach a spawned rank."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Living, (list(self),)


class Iteration:
    """One pass over a training loader. An amendment gives it a new stint."""

    def __init__(self, stint: Stint) -> None:
        self.progress = Progress(stint, 0, stint.start.streams)
        self.batches = 0
        """How many it has handed out."""
        self.has_ended = False


class Tracker:
    """`is_inherited` says that `start` is where another loader has come to. This one then begins
    with epoch 0 like any new loader, and has that one's history for the epochs it is asked for."""

    def __init__(
        self, start: Position, *, is_held: bool = False, is_inherited: bool = False
    ) -> None:
        self.start = start if is_held else start.paced(start.step)
        self.handed_out: Iteration | None = None
        self.trained_on: Iteration | None = None
        self._committed: Position | Progress | None = start if is_held else None
        self._paced = self.start.timeline
        """Its paces run up to the last commit."""
        self._last_commit = start.step, start.batch
        self._iterations = Living[Iteration]()
        self._is_inherited = is_inherited
        self.asked_epoch = 0 if is_inherited else None
        """What `set_epoch` has said since the last iteration began."""

    @property
    def is_held(self) -> bool:
        return self._committed is not None

    @property
    def epoch(self) -> int:
        if self.asked_epoch is not None:
            return self.asked_epoch
        return self.handed_out.progress.stint.epoch if self.handed_out else self.start.cursor.epoch

    @property
    def position(self) -> Position:
        """Just after the last batch that was handed out, or at the epoch asked for if later."""
        position = self._position_of(self.handed_out.progress if self.handed_out else self.start)
        return position.at_epoch(self.epoch) if position.cursor.epoch < self.epoch else position

    @property
    def committed(self) -> Position | None:
        """Worked out here and not at every step, since most steps are never saved."""
        return self._committed and self._position_of(self._committed)

    @property
    def latest(self) -> Position:
        """One with the present history and timeline, at no cost."""
        return self._next.stint.start if isinstance(self._next, Progress) else self._next

    @property
    def present(self) -> Position:
        """Where the next batch that is trained on comes from."""
        return self._position_of(self._next) if self.is_held else self.position

    @property
    def is_epoch_over(self) -> bool:
        """Whether an iteration has run to its end, and no epoch has been asked for since."""
        latest = self.handed_out.progress if self.handed_out and self.asked_epoch is None else None
        return latest is not None and latest.done >= latest.stint.steps

    def move_on(self, *, after_break: bool = False) -> None:
        """Have the next iteration follow the last one, unless an epoch has been asked for.

        A whole pass is followed by the next epoch. With `after_break`, a pass that was given up is
        followed by its rest, unless it was only a look at one batch.
        """
        if self.is_held or self.asked_epoch is not None or not self.handed_out:
            return
        if self.is_epoch_over:
            self.asked_epoch = self.epoch + 1
        elif after_break and self.handed_out.batches > 1:
            self.start, self.handed_out = self.position, None
            self._iterations.clear()

    def next_start(self) -> Position:
        latest = self.handed_out.progress if self.handed_out and not self.is_held else None
        if latest is None:
            cursor = self.start.cursor
            # A loop that saved after an epoch's last batch comes back asking for that epoch's rest.
            has_ended = not cursor.position and self.epoch == cursor.epoch - 1
            is_there = (has_ended and not self._is_inherited) or self.epoch == cursor.epoch
            return self.start if is_there else self.start.at_epoch(self.epoch)
        stint = latest.stint
        if stint.epoch == self.epoch and (
            latest.done < stint.steps or not stint.batch_idx + latest.done
        ):
            # An iteration that was given up, such as a look at one batch, uses nothing up.
            return stint.start
        return latest.position.at_epoch(self.epoch)

    def begin(self, stint: Stint) -> Iteration:
        self.handed_out, self.asked_epoch = Iteration(stint), None
        self._iterations.add(self.handed_out)
        return self.handed_out

    def amended(self, amendment: Amendment, steering: Steering) -> Callable[[], None]:
        """Work an amendment out, which may raise. The result makes it, for the next batch."""
        start, committed, epoch, moves = self.start, self._committed, self.epoch, {}
        if self._has_ended_epoch:
            committed = amendment(self.present, epoch)
        elif not (self.trained_on if self.is_held else self.handed_out):
            start = amendment(self.present, epoch)
            committed = committed and start
        for iteration in () if self._has_ended_epoch else self._iterations:
            stint, done, *_ = iteration.progress
            before = self._position_of(iteration.progress)
            if iteration is self.handed_out and before.cursor.epoch < epoch:
                # A later epoch has been asked for before the end of this one.
                moves[iteration] = steering.stint(amendment(self.position, epoch), epoch)
            elif iteration is self.handed_out or stint.epoch == epoch:
                if (after := amendment(before, stint.epoch)) is not before:
                    batch_idx = stint.batch_idx + done + after.turn - before.turn
                    moves[iteration] = steering.stint(after, stint.epoch, batch_idx)

        def make() -> None:
            self.start, self._committed = start, committed
            for iteration, stint in moves.items():
                is_committed = iteration.progress is committed
                iteration.progress = Progress(stint, 0, stint.start.streams)
                self._committed = iteration.progress if is_committed else self._committed
            self.asked_epoch = self.asked_epoch if self.epoch == epoch else epoch

        return make

    def hold_at(self, epoch: int, step: int, rate: tuple[int, int], limit: int | None) -> None:
        """Start every iteration at what is committed, or at the start of this epoch if that is in
        another."""
        position = self.committed or self.start
        position = position if position.cursor.epoch == epoch else position.at_epoch(epoch)
        self.start = self._committed = position = position.paced(step, rate, limit)
        self._paced, self._last_commit = position.timeline, (step, position.batch)
        self.handed_out = self.trained_on = self.asked_epoch = None
        self._iterations.clear()

    def return_to_end_of(self, epoch: int) -> None:
        """Go back to just after an epoch's last batch, so that a resume can end that epoch."""
        self._committed, self.start = self.start, self.start.at_epoch(epoch)

    def begin_step(self) -> None:
        self.trained_on = self.handed_out

    def commit(self, step: int, *, ends_epoch: bool) -> None:
        if self._has_ended_epoch:
            return
        trained = self.trained_on or self.handed_out
        reached = trained.progress if trained else self.start
        batch = trained.progress.stint.start.batch + trained.progress.done if trained else 0
        if batch > (last := self._last_commit)[1]:
            self._paced = self._paced.paced(Pace(*last, batch - last[1], step - last[0]))
            self._last_commit = step, batch
        self._committed = (
            self._position_of(reached).at_epoch(self.epoch + 1) if ends_epoch else reached
        )

    @property
    def _has_ended_epoch(self) -> bool:
        return isinstance(self._committed, Position) and self._committed is not self.start

    @property
    def _next(self) -> Position | Progress:
        if self._has_ended_epoch:
            return self._committed or self.start
        iteration = self.trained_on if self.is_held else self.handed_out
        return iteration.progress if iteration else self.start

    def _position_of(self, reached: Position | Progress) -> Position:
        position = reached.position if isinstance(reached, Progress) else reached
        if position.timeline.paces is self._paced.paces:
            return position
        return replace(position, timeline=replace(position.timeline, paces=self._paced.paces))
