"""The only mutable position.

    start       where the next iteration begins, unless one has been handed out since
    handed_out  the last batch that the loader gave, however far ahead its workers are
    trained_on  the last batch of the iteration that the training steps are taken from
    committed   the last optimizer step. Gradients that are still accumulating are in no checkpoint

A plain loop has only the first two. A Trainer holds the tracker: it moves `start` at each epoch and
commits, so that a look at its loader uses nothing up. To load a state is to make a new tracker.
"""

from typing import Final

from lightning_sampling.checkpoint.position import Iteration, Position, Progress


class Tracker:
    def __init__(self, start: Position, *, is_held: bool = False) -> None:
        self.resumed_at: Final = start.cursor
        self.start = start
        self.handed_out: Progress | None = None
        self.trained_on: Progress | None = None
        self._committed: Position | Progress | None = start if is_held else None
        self.asked_epoch: int | None = None
        """What `set_epoch` has said since the last iteration began."""

    @property
    def epoch(self) -> int:
        if self.asked_epoch is not None:
            return self.asked_epoch
        return self.handed_out.iteration.epoch if self.handed_out else self.start.cursor.epoch

    @property
    def position(self) -> Position:
        """Just after the last batch that was handed out, or at the epoch asked for if later."""
        position = self._reached
        return position.at_epoch(self.epoch) if position.cursor.epoch < self.epoch else position

    @property
    def committed(self) -> Position | None:
        """Worked out here and not at every step, since most steps are never saved."""
        committed = self._committed
        return committed.position if isinstance(committed, Progress) else committed

    @property
    def is_epoch_over(self) -> bool:
        """Whether an iteration has run to its end, and no epoch has been asked for since."""
        latest = self.handed_out if self.asked_epoch is None else None
        return latest is not None and latest.done >= latest.iteration.steps

    def next_start(self) -> Position:
        latest = None if self._committed else self.handed_out
        if latest is None:
            cursor = self.start.cursor
            # A loop that saved after an epoch's last batch comes back asking for that epoch's rest.
            has_ended = not cursor.position and self.epoch == cursor.epoch - 1
            is_there = has_ended or self.epoch == cursor.epoch
            return self.start if is_there else self.start.at_epoch(self.epoch)
        if latest.iteration.epoch == self.epoch and latest.done < max(latest.iteration.steps, 1):
            # An iteration that was given up, such as a look at one batch, uses nothing up.
            return latest.iteration.start
        return self._reached.at_epoch(self.epoch)

    def begin(self, iteration: Iteration) -> Progress:
        self.handed_out, self.asked_epoch = Progress(iteration, 0, iteration.start.streams), None
        return self.handed_out

    def hand_out(self, progress: Progress) -> None:
        self.handed_out = progress
        # A step may fetch its batches itself. Another iteration during it is only a look.
        if self.trained_on and self.trained_on.iteration is progress.iteration:
            self.trained_on = progress

    def hold_at(self, epoch: int) -> None:
        """Start every iteration at what is committed, or at the start of this epoch if that is in
        another."""
        position = self.committed or self.start
        position = position if position.cursor.epoch == epoch else position.at_epoch(epoch)
        self.start = self._committed = position
        self.handed_out = self.trained_on = self.asked_epoch = None

    def begin_step(self) -> None:
        self.trained_on = self.handed_out

    def commit(self, *, ends_epoch: bool) -> None:
        trained = self.trained_on or self.handed_out
        if ends_epoch:
            self._committed = (trained.position if trained else self.start).at_epoch(self.epoch + 1)
        else:
            self._committed = trained or self.start

    @property
    def _reached(self) -> Position:
        return self.handed_out.position if self.handed_out else self.start
