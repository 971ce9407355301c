"""The callback that keeps the Trainer's counters and the sampler's position in step."""

from collections.abc import Callable, Iterator, Mapping
from datetime import timedelta
from typing import Any

from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer

from lightning_sampling.errors import listing, warn
from lightning_sampling.loading import lightning_internals as internals
from lightning_sampling.loading.plateau import monitored_values, step_plateaus
from lightning_sampling.loading.position import Position
from lightning_sampling.loading.run import Run
from lightning_sampling.loading.signature import differences
from lightning_sampling.loading.state import PATIENCE, StateCodec, find_state, of_all_ranks
from lightning_sampling.loading.training import TrainingSampler
from lightning_sampling.plan.steps import Cursor

_PATIENCE_AFTER_ERROR = timedelta(seconds=30)
"""An exception may have reached only this rank, and the others will then never come."""


class ExactResume(Callback):
    """Lives as long as its Trainer, so a second `fit` goes on and a new Trainer starts afresh.

    The position that counts is the one at the last optimizer step, because gradients that are
    still being accumulated are not in a checkpoint.
    """

    def __init__(
        self,
        data: LightningDataModule,
        codec: StateCodec,
        new_sampler: Callable[[], TrainingSampler],
    ) -> None:
        self.data, self._codec, self._new_sampler = data, codec, new_sampler
        self.loaded: Mapping[str, Any] | None = None
        self.latest_sampler: TrainingSampler | None = None
        self.position: Position | None = None
        self._counters: internals.Counters | None = None
        self._sampler: TrainingSampler | None = None
        self._run: Run | None = None
        self._global_step = 0
        self._is_ending_epoch = False
        self._plateau_values: Mapping[str, float] = {}
        self._first_batch: int | None = None

    def take_over(self, other: "ExactResume") -> None:
        """Go on from where another module with the same mixture stopped under this Trainer."""
        if other.position and not differences(other._codec.signature, self._codec.signature):
            self.position, self._counters = other.position, other._counters

    def saved_state(self, trainer: Trainer) -> dict[str, Any]:
        # Under manual optimization, a checkpoint may be saved inside the step that has just run.
        if self._sampler and trainer.global_step != self._global_step:
            self._commit(trainer, inside_step=True)
        position = self.position or Position(Cursor(trainer.current_epoch))
        position = of_all_ranks(
            position, _PATIENCE_AFTER_ERROR if trainer.interrupted else PATIENCE
        )
        state = self._codec.save(position, (self._sampler or self._new_sampler()).layout)
        counters = self._counters or internals.read_counters(trainer, inside_step=False)
        due = monitored_values(trainer) if self._is_ending_epoch else dict(self._plateau_values)
        return {**state, "trainer": counters._asdict(), "plateau": due}

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """Lightning asks only the module that it had last, which may be one that just evaluated."""
        if self.position and trainer.datamodule is not self.data:  # type: ignore[attr-defined]
            checkpoint[type(self.data).__qualname__] = self.saved_state(trainer)

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if trainer.datamodule is not self.data or trainer.state.fn != "fit":  # type: ignore[attr-defined]
            return
        state, self.loaded = self.loaded or find_state(checkpoint), None
        self.position = self._counters = self._sampler = self._first_batch = None
        self._plateau_values = {}
        if state is None:
            warn(
                "The checkpoint has no lightning_sampling state, so the data cannot resume "
                "exactly: the current epoch's order and every stream start from their beginning."
            )
            return
        self._load(state)
        loop = checkpoint.get("loops", {}).get("fit_loop")
        internals.rewrite_loop(loop, *self._settle(trainer), self._counters)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.datamodule is not self.data:  # type: ignore[attr-defined]
            self.position = self._counters = self._first_batch = None
            return
        state, self.loaded = self.loaded, None
        if state is not None:
            self._load(state)
        stopped_midway = self.position is not None and self.position.cursor.position > 0
        if state is not None or (stopped_midway and self._first_batch is None):
            internals.rewrite_live_loop(trainer, *self._settle(trainer), self._counters)
        self._reload_if_length_changes(trainer)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._sampler = None
        if trainer.datamodule is not self.data:  # type: ignore[attr-defined]
            return
        self._global_step = trainer.global_step
        self._follow(trainer)
        if self._sampler and trainer.lr_scheduler_configs:
            _warn_of_uneven_epochs(self._sampler)
        step_plateaus(trainer, self._plateau_values)
        self._plateau_values, self._is_ending_epoch = {}, False
        first_batch, self._first_batch = self._first_batch, None
        if first_batch is not None:
            internals.start_at_batch(trainer, first_batch)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._is_ending_epoch = False
        if self._sampler:
            self._follow(trainer)

    def on_train_batch_start(self, *_: Any, **__: Any) -> None:
        # Noted now, since other code may iterate over the same loader during the step.
        self._run = self._sampler.run if self._sampler else None

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if self._sampler and (trainer.global_step != self._global_step or trainer.is_last_batch):
            self._commit(trainer, inside_step=True)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._sampler:
            return
        self._is_ending_epoch = trainer.is_last_batch
        out_of_steps = 0 <= trainer.max_steps <= trainer.global_step
        if trainer.is_last_batch or not (trainer.should_stop or out_of_steps):
            self._commit(trainer, inside_step=False)
            self._reload_if_length_changes(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._sampler, self._is_ending_epoch = None, False

    def _commit(self, trainer: Trainer, *, inside_step: bool) -> None:
        assert self._sampler is not None
        is_current = self._run is not None and self._run.epoch == self._sampler.epoch
        self.position = self._run.position if self._run and is_current else self._sampler.position
        self._global_step = trainer.global_step
        if trainer.is_last_batch or not inside_step:
            self.position = self.position.at_epoch(self._sampler.epoch + 1)
        self._counters = internals.read_counters(trainer, inside_step=inside_step)

    def _load(self, state: Mapping[str, Any]) -> None:
        sampler = self._new_sampler()
        self.position = self._codec.load(state, sampler.num_replicas * sampler.workers)
        self._counters = internals.Counters(**state["trainer"]) if "trainer" in state else None
        self._plateau_values = state.get("plateau", {})

    def _settle(self, trainer: Trainer) -> tuple[int, bool]:
        """Find the position's batch under this layout. Gives its epoch, and if that is begun."""
        assert self.position is not None
        sampler, cursor = self._new_sampler(), self.position.cursor
        whole, limit = sampler.steps(Cursor(cursor.epoch)).count, trainer.limit_train_batches
        runs = min(whole, limit) if isinstance(limit, int) else int(whole * limit)
        self._first_batch = whole - sampler.steps(cursor).count
        if cursor.position and self._first_batch >= runs:
            self.position, self._first_batch = self.position.at_epoch(cursor.epoch + 1), 0
        cursor = self.position.cursor
        self._reload_if_length_changes(trainer)
        return cursor.epoch, cursor.position > 0

    def _follow(self, trainer: Trainer) -> None:
        """Give the position to the loader that the Trainer really uses, which may be a new one."""
        # A subclass may have wrapped the loader, and then the last one made is the best guess.
        sampler, epoch = next(_samplers_in_use(trainer), self.latest_sampler), trainer.current_epoch
        if self.position is None or self.position.cursor.epoch != epoch:
            self.position = (self.position or Position()).at_epoch(epoch)
        self._run = None
        if sampler is None:
            return
        if sampler is not self._sampler:
            sampler.resume(self.position)
            self.position, self._sampler = sampler.position, sampler
            if trainer.num_training_batches < len(sampler):
                sampler.step_limit = int(trainer.num_training_batches)
        sampler.hold_at(self.position)

    def _reload_if_length_changes(self, trainer: Trainer) -> None:
        """Under `batching: per_source`, a schedule can change the number of short batches."""
        for sampler in _samplers_in_use(trainer) if self.position else ():
            assert self.position is not None
            if sampler.steps(Cursor(self.position.cursor.epoch)).count != len(sampler):
                internals.reload_train_loader(trainer)


def _warn_of_uneven_epochs(sampler: TrainingSampler) -> None:
    steps = {era: sampler.steps(Cursor(era)).count for era in sampler.mixture.counts.eras()}
    if len(set(steps.values())) > 1:
        warn(
            "Under batching: per_source this schedule changes the steps in an epoch ("
            f"{listing(f'{count:,} from epoch {era}' for era, count in steps.items())}), but "
            "estimated_stepping_batches assumes the first epoch's. Size a learning-rate schedule "
            "from max_steps."
        )


def _samplers_in_use(trainer: Trainer) -> Iterator[TrainingSampler]:
    used = (getattr(loader, "sampler", None) for loader in internals.train_loaders(trainer))
    return (sampler for sampler in used if isinstance(sampler, TrainingSampler))
