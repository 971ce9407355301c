"""The callback that keeps the Trainer's counters in step with the tracker."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lightning_sampling.checkpoint.held_out import never_trained_on
from lightning_sampling.checkpoint.position import Position
from lightning_sampling.checkpoint.ranks import is_distributed, report_failure
from lightning_sampling.checkpoint.resuming import accept_inexact, resumed
from lightning_sampling.checkpoint.signature import differences
from lightning_sampling.checkpoint.state import FORMAT, find_state, is_state
from lightning_sampling.checkpoint.timeline import Pace
from lightning_sampling.checkpoint.tracker import Tracker
from lightning_sampling.data import Data
from lightning_sampling.errors import listing, warn
from lightning_sampling.integrations import due
from lightning_sampling.integrations import lightning_internals as internals
from lightning_sampling.integrations.due import Due
from lightning_sampling.integrations.namespaces import Callback, LightningDataModule
from lightning_sampling.integrations.wrappers import loaders_in
from lightning_sampling.loading.samplers import TrainingSampler
from lightning_sampling.plan.batchers import Cursor
from lightning_sampling.streams.source import StreamedSource


class ExactResume(Callback):
    """Lives as long as its Trainer, so a second `fit` goes on and a new Trainer starts afresh.

    It takes over from `earlier`, another module's under this Trainer, if the mixture is the same.
    """

    def __init__(
        self,
        module: LightningDataModule,
        data: Data,
        new_sampler: Callable[[], TrainingSampler],
        earlier: "ExactResume | None",
    ) -> None:
        self.module, self._data, self._new_sampler = module, data, new_sampler
        self.tracker: Tracker | None = None
        self._counters: internals.Counters | None = None
        """Lightning's, as they stood at what is committed."""
        self._global_step: int | None = None
        """That of the last commit, while the tracker's loader is being trained on."""
        self._validated_step: int | None = None
        self._has_set_length = False
        self._is_loop_rewritten = False
        self._validated_batch = 0
        """The run's batches up to the last validation."""
        self._loaded: Mapping[str, Any] | None = None
        """The checkpoint's state, until training starts."""
        self._due = Due()
        """What the checkpoint left to do, until that is begun."""
        self._is_starting_epoch = False
        self._is_hidden = False
        """Whether a wrapper keeps us from following the loader, so that the position is unsure."""
        # Now, since a checkpoint that is saved on an exception must not wait for a file.
        self._held_out = never_trained_on(data.mixture, None)
        self._mixture = _signature(data)
        if earlier and not differences(earlier._mixture, self._mixture):
            self.tracker, self._counters = earlier.tracker, earlier._counters
            before = {"mixture": earlier._mixture, "held_out": earlier._held_out}
            self._held_out = never_trained_on(data.mixture, before)

    @property
    def seed(self) -> int:
        return int(self._mixture["seed"])

    @property
    def position(self) -> Position | None:
        return self.tracker.committed if self.tracker else None

    def present(self, trainer: Trainer) -> Position:
        """Where the next batch comes from."""
        self._keep_seed()
        if self.tracker and self._global_step is not None:
            return self._rated(trainer, self.tracker.present)
        return self._data.with_asked(self.position or Position(), self._new_sampler().layout)

    def in_training(self, trainer: Trainer) -> TrainingSampler | None:
        return self._in_use(trainer) if self._global_step is not None else None

    def saved_state(self, trainer: Trainer) -> dict[str, Any]:
        self._keep_seed()
        # Under manual optimization, a checkpoint may be saved inside the step that has just run.
        if self._global_step not in (None, trainer.global_step):
            self._commit(trainer, inside_step=True)
        position, sampler = (
            self.position or Position(Cursor(trainer.current_epoch)),
            self.sampler(trainer),
        )
        position = self._rated(trainer, self._with_asked(position, sampler))
        state = self._data.codec.save(position, sampler.layout)
        counters = self._counters or internals.read_counters(trainer, inside_step=False)
        state["held_out"] = copy.deepcopy(self._held_out)
        loaded, left = self._loaded or {}, self._left_to_do(trainer)
        optional = {
            "due": left._asdict() if left else None,
            "monitored": loaded.get("monitored") or due.read_monitored(trainer, left),
            "validated": self._validated_batch if self._validated_batch > counters.batches else 0,
            "hidden": self._is_hidden,
            "cycled": self._is_cycled(trainer),
        }
        return {**state, "trainer": counters._asdict(), **{k: v for k, v in optional.items() if v}}

    @property
    def committed_batches(self) -> int:
        """The number of the run's batches up to the last optimizer step."""
        return self._counters.batches if self._counters else 0

    def is_between_steps(self, trainer: Trainer) -> bool:
        """Return whether no batch has begun since the last optimizer step."""
        now = internals.read_counters(trainer, inside_step=False)
        return self._counters is not None and self._counters.batches == now.batches

    def is_in_epoch(self, trainer: Trainer) -> bool:
        """Return whether an epoch has had an optimizer step, and has not come to its end."""
        position = self.position
        return bool(position and position.cursor.position) or self._left_to_do(trainer).epoch_end

    def _left_to_do(self, trainer: Trainer) -> Due:
        if self._due or self._global_step is None or not self.is_between_steps(trainer):
            return self._due
        if self._is_starting_epoch:
            return Due()  # Lightning still has the last epoch's batch counters.
        assert self._counters is not None
        return due.find_due(
            trainer, self._counters, self._validated_batch == self._counters.batches
        )

    def sampler(self, trainer: Trainer) -> TrainingSampler:
        """The one that is being trained on, or else one like the next."""
        return self.in_training(trainer) or self._new_sampler()

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """Lightning asks only the module that it had last, which may be one that just evaluated.
        A subclass's `state_dict` may leave ours out, and a shared module answers for its latest
        Trainer."""
        key = type(self.module).__qualname__
        was_asked = self._is_ours(trainer) and self.module.trainer is trainer
        if self.tracker and not (was_asked and find_state(checkpoint)):
            is_free = key not in checkpoint or is_state(checkpoint[key])
            checkpoint[key if is_free else FORMAT] = self.saved_state(trainer)

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if not self._is_ours(trainer) or trainer.state.fn != "fit":
            return
        state = self._data.take_loaded() or find_state(checkpoint)
        self._forget()
        loop = checkpoint.get("loops", {}).get("fit_loop")
        if state is None:
            self._go_on_without_state(loop, checkpoint.get("global_step", 0))
            return
        position = self._load(trainer, state)
        epoch, is_begun = self._settle(trainer, position)
        self._loaded, self._due = state, Due.from_state(state)
        self._validated_batch = state.get("validated", 0)
        if epoch > position.cursor.epoch:
            # On this layout the epoch has no further batch, so its end is due.
            validates = self._due.validation or trainer.val_check_interval == 1.0
            self._due = self._due._replace(validation=validates, epoch_end=True)
        internals.rewrite_loop(loop, epoch, is_begun, self._counters)
        if self._due:
            due.after_train_start(trainer, self._due, partial(self._catch_up, trainer))

    def _go_on_without_state(self, loop: Any, global_step: int) -> None:
        """Lightning's counters stay, and the epoch's order and every stream start again."""
        if not global_step:
            return
        on_mismatch = self._data.config.on_mismatch
        problem = "the checkpoint has no lightning_sampling state"
        accept_inexact(on_mismatch, problem, "Resume from one that was saved with this module")
        if on_mismatch == "next_epoch":
            internals.rewrite_loop(loop, internals.epochs_begun(loop), False, None)
            self._is_loop_rewritten = True

    def _catch_up(self, trainer: Trainer) -> None:
        left, self._due, before = self._due, Due(), self.position
        if not (left and self.tracker and before):
            return
        if left.epoch_end or left.epoch_schedulers:
            self.tracker.return_to_end_of(before.cursor.epoch - 1)
        due.catch_up(trainer, left)
        # Lightning has read the next epoch's length already.
        if left.epoch_end and self.tracker.latest.cursor.history is not before.cursor.history:
            internals.reload_train_loader(trainer)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._is_ours(trainer):
            self._forget()
            return
        state, position = self._data.take_loaded(), self.position
        position = self._load(trainer, state) if state else position
        if position and (state or (position.cursor.position and not self._is_loop_rewritten)):
            internals.rewrite_live_loop(trainer, *self._settle(trainer, position), self._counters)
        else:
            if self._data.asked:
                start = self._with_asked(position or Position(), self._new_sampler())
                self.tracker = Tracker(start, is_held=True)
            self.follow_length(trainer)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._global_step, self._is_starting_epoch = None, False
        if not self._is_ours(trainer):
            return
        settled = self.position if self._is_loop_rewritten else None
        self._is_loop_rewritten = False
        if sampler := self._follow(trainer):
            self._global_step = trainer.global_step
            asked, self._data.asked = self._data.asked, {}
            if asked:
                sampler.reweighted(asked)()
            if sampler.steering.next_due(sampler.tracker.latest) is not None:
                internals.before_each_batch(trainer, self)
            if trainer.lr_scheduler_configs and not sampler.layout.buckets:
                _warn_of_uneven_epochs(sampler)
        self._check_loaders(trainer, self._loaded)
        if loaded := self._loaded:
            due.restore_monitored(trainer, loaded.get("monitored") or loaded.get("plateau", {}))
            if "validated" in loaded:
                due.skip_validation(trainer, until=loaded["validated"])
        self._loaded = None
        if settled:
            sampler = sampler or self._new_sampler()
            internals.start_at_batch(
                trainer, sampler.plan.batch_idx(sampler.layout, settled.cursor)
            )

    def _check_loaders(self, trainer: Trainer, loaded: Mapping[str, Any] | None) -> None:
        """Refuse a resume where the Trainer's batches are not those of our loader, one for one."""
        loaders, samplers = internals.train_loaders(trainer), list(_samplers_in_use(trainer))
        is_visible = any(True for loader in loaders for _ in loaders_in(loader))
        self._is_hidden = not samplers
        if self._is_hidden and not is_visible:
            warn(
                "train_dataloader hides our loader, so a resume is refused, and if it is read "
                "ahead, a stream skips rows. Hold it as an attribute of a wrapper with the same "
                "__len__."
            )
        if not loaded:
            return
        on_mismatch = self._data.config.on_mismatch
        if self._is_hidden or loaded.get("hidden"):
            problem = "train_dataloader wraps our loader in a way that cannot be followed"
            fix = "Train with the loader itself, or a wrapper that holds it and has its __len__"
            accept_inexact(on_mismatch, problem, fix)
        elif loaded.get("cycled"):
            problem = "our loader is shorter than another beside it, and is cycled in mid-epoch"
            accept_inexact(on_mismatch, problem, "Resume from the end of an epoch")

    def _is_cycled(self, trainer: Trainer) -> bool:
        """Return whether the Trainer is within an epoch that is longer than our loader."""
        if len(internals.train_loaders(trainer)) < 2 or trainer.is_last_batch:
            return False
        shortest = min(map(len, _samplers_in_use(trainer)), default=math.inf)
        return shortest < trainer.num_training_batches and internals.batches_in_epoch(trainer) > 0

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._is_starting_epoch = True
        if self._global_step is not None:
            self._follow(trainer)

    def on_train_batch_start(self, *_: Any, **__: Any) -> None:
        self._is_starting_epoch = False
        if self.tracker:
            self.tracker.begin_step()

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if self._global_step is not None:
            if trainer.global_step != self._global_step or trainer.is_last_batch:
                self._commit(trainer, inside_step=True)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._validated_step = trainer.global_step
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._validated_batch = internals.read_counters(trainer, inside_step=False).batches

    def is_validated(self, trainer: Trainer) -> bool:
        return self._validated_step == trainer.global_step

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._global_step is None:
            return
        out_of_steps = 0 <= trainer.max_steps <= trainer.global_step
        if trainer.is_last_batch or not (trainer.should_stop or out_of_steps):
            self._commit(trainer, inside_step=False)
            self.follow_length(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._global_step = None
        internals.before_each_batch(trainer, None)
        # A state that was loaded in mid-run came too late for this `fit`, and is not for the next.
        self._data.take_loaded()

    def on_exception(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        internals.before_each_batch(trainer, None)
        if is_distributed():
            internals.guard_barrier(trainer, report_failure())

    def _keep_seed(self) -> None:
        """Give the module this run's seed again, if another Trainer has since had it."""
        if self.tracker:
            self._data.set_seed(self.seed)

    def _is_ours(self, trainer: Trainer) -> bool:
        return trainer.datamodule is self.module  # type: ignore[attr-defined]

    def _forget(self) -> None:
        self.tracker = self._counters = self._global_step = None
        self._is_loop_rewritten, self._loaded = False, None
        self._due, self._validated_batch = Due(), 0

    def _commit(self, trainer: Trainer, *, inside_step: bool) -> None:
        assert self.tracker is not None
        self.tracker.commit(
            trainer.global_step, ends_epoch=trainer.is_last_batch or not inside_step
        )
        self._counters = internals.read_counters(trainer, inside_step=inside_step)
        # Last, so that a signal handler which saves in between commits again.
        self._global_step = trainer.global_step

    def _load(self, trainer: Trainer, state: Mapping[str, Any]) -> Position:
        self._data.adopt_seed(state)
        self._mixture = _signature(self._data)
        if any(each.plan.mixture is not self._data.mixture for each in _samplers_in_use(trainer)):
            internals.reload_train_loader(trainer)
        position = resumed(state, self._data.codec, self._new_sampler().steering)
        self._counters = internals.Counters(**state["trainer"]) if "trainer" in state else None
        self._held_out = never_trained_on(self._data.mixture, state)
        return position

    def _settle(self, trainer: Trainer, position: Position) -> tuple[int, bool]:
        """Hold a position for the coming `fit`. Gives its epoch, and whether that is begun."""
        sampler = self._new_sampler()
        cursor = (position := self._with_asked(position, sampler)).cursor
        whole = sampler.plan.steps(sampler.layout, cursor)
        runs = internals.limited(trainer, whole)
        if cursor.position and sampler.plan.batch_idx(sampler.layout, cursor) >= runs:
            position = position.at_epoch(cursor.epoch + 1)
        self.tracker, self._is_loop_rewritten = Tracker(position, is_held=True), True
        self.follow_length(trainer)
        return position.cursor.epoch, position.cursor.position > 0

    def _in_use(self, trainer: Trainer) -> TrainingSampler | None:
        # A subclass may have wrapped the loader, and then the last one made is the best guess.
        return next(_samplers_in_use(trainer), self._data.sampler)

    def _follow(self, trainer: Trainer) -> TrainingSampler | None:
        """Share the tracker with the loader that the Trainer really uses. That may be new."""
        sampler = self._in_use(trainer)
        self.tracker = self.tracker or Tracker(Position())
        if sampler and sampler.tracker is not self.tracker:
            start = sampler.steering.localized(self.tracker.committed or self.tracker.start)
            self.tracker = sampler.tracker = Tracker(start, is_held=True)
        position = self.tracker.committed or self.tracker.start
        cursor = position.cursor.in_epoch(trainer.current_epoch)
        whole = sampler.plan.steps(sampler.layout, cursor) if sampler else 0
        runs, limit = trainer.num_training_batches, trainer.limit_train_batches
        if sampler and self._sets_length(trainer, sampler, cursor):
            runs = internals.limited(trainer, whole)
            # A change may lengthen the epoch.
            most = limit if isinstance(limit, int) else runs if limit < 1 else None
        else:
            most = int(runs) if runs < whole else None
        rate = self._rated(trainer, position).timeline.rate
        self.tracker.hold_at(cursor.epoch, trainer.global_step, rate, most)
        self._set_length(trainer)
        return sampler

    def pass_over(self, trainer: Trainer) -> int:
        """The stages and skips of the coming optimizer step. Gives the batches skipped."""
        sampler, step = self._in_use(trainer), trainer.global_step
        assert sampler is not None
        tracker, steering = sampler.tracker, sampler.steering
        if (due := steering.next_due(tracker.latest)) is None or due > step:
            return 0
        before = tracker.latest.timeline.skipped
        tracker.amended(lambda at, _: steering.with_due(self._rated(trainer, at), step), steering)()
        self._set_length(trainer)
        return tracker.latest.timeline.skipped - before

    def _rated(self, trainer: Trainer, position: Position) -> Position:
        """Only its recent steps tell how a model steps that does so itself."""
        rate, paces = (trainer.accumulate_grad_batches, 1), position.timeline.paces
        if trainer.lightning_module and not trainer.lightning_module.automatic_optimization:
            rate = max(pace[2:] for pace in (Pace(), *paces.latest[-3:]) if pace.steps)
            rate = rate if trainer.global_step else (1, len(trainer.optimizers) or 1)
        return replace(position, timeline=replace(position.timeline, rate=rate))

    def _with_asked(self, position: Position, sampler: TrainingSampler) -> Position:
        if not (asked := self._data.asked):
            return position
        return sampler.steering.reweighted(position, asked, "weights", False)

    def follow_length(self, trainer: Trainer) -> None:
        """A change can alter an epoch's size, or under `per_source` its short batches."""
        self._set_length(trainer)
        for sampler in _samplers_in_use(trainer):
            cursor = self.position.cursor if self.position else Cursor(sampler.epoch)
            if not self._sets_length(trainer, sampler, cursor):
                if sampler.plan.steps(sampler.layout, cursor) != len(sampler):
                    internals.reload_train_loader(trainer)

    def _set_length(self, trainer: Trainer) -> None:
        """Buckets differ in number from epoch to epoch, and they or quotas after a change."""
        for sampler in _samplers_in_use(trainer) if self.tracker else ():
            position = sampler.tracker.latest
            is_running = sampler.tracker.is_held and position.cursor.epoch == trainer.current_epoch
            if is_running and self._sets_length(trainer, sampler, position.cursor):
                whole = sampler.plan.steps(sampler.layout, position.cursor)
                internals.set_epoch_length(trainer, min(whole, position.timeline.limit or whole))

    def _sets_length(self, trainer: Trainer, sampler: TrainingSampler, cursor: Cursor) -> bool:
        """Once it has, it must go on to. Beside other loaders, ours does not say the length."""
        self._has_set_length |= (
            sampler.plan.batcher(sampler.layout, cursor).steps_before is not None
        )
        return self._has_set_length and len(internals.train_loaders(trainer)) == 1


def _signature(data: Data) -> dict[str, Any]:
    """Describe a mixture, with the first rows that each stream's filter leaves out."""
    streams = (s.name for s in data.plan.sources.values() if isinstance(s, StreamedSource))
    left_out = {name: data.codec.probe(name).left_out for name in streams}
    return {**data.codec.signature, "left out": left_out}


def _warn_of_uneven_epochs(sampler: TrainingSampler) -> None:
    plan = sampler.plan
    eras = plan.course(Cursor()).schedule.eras
    steps = {era: plan.steps(sampler.layout, Cursor(era)) for era in eras}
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
