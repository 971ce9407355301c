"""Keeps Lightning informed of how long each epoch is.

Lightning reads a loader's length once, and takes every epoch to be as long as the first. Ours
differ under bucketing, and a reweight or a new batch size can alter the epoch that is running.
"""

from lightning.pytorch import Trainer

from lightning_sampling.integrations import lightning_internals as internals
from lightning_sampling.integrations.wrappers import training_samplers
from lightning_sampling.order.batchers import Cursor
from lightning_sampling.order.integers import MAX_SIZE
from lightning_sampling.state.run_length import RunLength
from lightning_sampling.state.run_state import RunState, TrainerRun


class EpochLength:
    """Sets the length of a Trainer's epochs, where the length that it has read does not hold."""

    def __init__(self) -> None:
        self._has_varied = False

    def find_limit(self, trainer: Trainer, run: RunState, cursor: Cursor) -> int | None:
        """Return the number of batches at which the Trainer ends an epoch early, if it does."""
        whole, limit = run.plan.steps(run.layout, cursor), trainer.limit_train_batches
        if not self._must_set(trainer, run, cursor):
            batches = trainer.num_training_batches
            return int(batches) if batches < whole else None
        if isinstance(limit, int):
            return limit  # It may not bind now, but a reweight can lengthen the epoch.
        return RunLength.of(trainer).limit(whole) if limit < 1 else None

    def update_running_epoch(self, trainer: Trainer) -> None:
        """Tell the Trainer the present length of the epoch that is running."""
        for sampler in training_samplers(trainer):
            run, position = sampler.run, sampler.run.segment_start
            is_running = position.cursor.epoch == trainer.current_epoch
            if isinstance(run, TrainerRun) and is_running:
                if self._must_set(trainer, run, position.cursor):
                    whole = run.plan.steps(run.layout, position.cursor)
                    limit, epoch = position.timeline.limit or MAX_SIZE, position.cursor.epoch
                    expected = min(run.steering.count_batches(position, epoch), limit)
                    internals.set_epoch_length(trainer, min(whole, limit), expected)

    def update(self, trainer: Trainer, cursor: Cursor) -> None:
        """Update the running epoch, and reload the loader if a cursor's epoch is of another length.

        A change can alter an epoch's size, or under `batching: per_source` its short batches.
        """
        self.update_running_epoch(trainer)
        for sampler in training_samplers(trainer):
            if not self._must_set(trainer, sampler.run, cursor):
                if sampler.plan.steps(sampler.layout, cursor) != len(sampler):
                    internals.reload_train_loader(trainer)

    def _must_set(self, trainer: Trainer, run: RunState, cursor: Cursor) -> bool:
        """Return whether we must set Lightning's epoch length.

        Once it has been set for one epoch, it must be set for all later ones. Beside other loaders,
        ours does not decide the length.
        """
        if run.plan.batcher(run.layout, cursor).steps_before is not None:
            self._has_varied = True
        return self._has_varied and len(internals.train_loaders(trainer)) == 1
