"""The callback that drives a `TrainerRun` from Lightning's hooks, and makes a resume exact.

While training, it starts each epoch of the run and commits each optimizer step. With each commit it
notes Lightning's own counters. On a resume, it rewrites the saved fit loop to stand at the
committed position, and then has Lightning do the work that the checkpoint interrupted, such as a
validation.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lightning_sampling.data import Data
from lightning_sampling.errors import SamplingError, warn
from lightning_sampling.integrations import lightning_internals as internals
from lightning_sampling.integrations.epoch_length import EpochLength
from lightning_sampling.integrations.lightning_internals import Counters, DueWork
from lightning_sampling.integrations.namespaces import Callback, LightningDataModule
from lightning_sampling.integrations.wrappers import loaders_in, training_samplers
from lightning_sampling.loader.samplers import TrainingSampler
from lightning_sampling.mixture.record import DataRecord
from lightning_sampling.rank_store import is_distributed
from lightning_sampling.state.format import FORMAT, find_state, is_state
from lightning_sampling.state.migrations import upgrade
from lightning_sampling.state.position import Position
from lightning_sampling.state.ranks import report_failure
from lightning_sampling.state.restore import accept_inexact, restore_position
from lightning_sampling.state.run_length import RunLength, count_steps, has_uneven_epochs
from lightning_sampling.state.run_state import StepRate, TrainerRun
from lightning_sampling.state.signature import digest_options, list_differences
from lightning_sampling.state.steering import Steering
from lightning_sampling.state.timeline import Pace
from lightning_sampling.streams.source import streams_among


class ExactResume(Callback):
    """Keeps a Trainer's counters and a module's run in step.

    The callback lives as long as its Trainer, so a second `fit` goes on where the first stopped,
    and a new Trainer starts afresh.

    Args:
        make_steering: Gives the steering for the module's present batch size and ranks.
        earlier: The callback of the module that this Trainer had before. If the mixture is the
            same, the run goes on from that one's.
    """

    def __init__(
        self,
        module: LightningDataModule,
        data: Data,
        make_steering: Callable[[], Steering],
        earlier: "ExactResume | None",
    ) -> None:
        self.module, self._data, self._make_steering = module, data, make_steering
        self.run: TrainerRun | None = None
        """The run, or None once the Trainer has gone on to fit other data."""
        self._length = EpochLength()
        self._counters: Counters | None = None
        """Lightning's counters, as they stood at the last commit."""
        self._validated_step: int | None = None
        self._validated_batch = 0
        """The number of batches that the run had had at the last validation."""
        self._is_starting_epoch = False
        """Whether an epoch has begun, and Lightning still has the last epoch's batch counters."""
        self._is_hidden = False
        """Whether a wrapper keeps us from following the loader, so that the position is unsure."""
        # These three carry a resume from the loading of its checkpoint to the start of training.
        self._loaded_state: Mapping[str, Any] | None = None
        self._due = DueWork()
        self._is_loop_rewritten = False

        before = earlier.run if earlier else None
        is_same = before and before.codec.options_digest == digest_options(data.config)
        data.count_tokens_after(before.state_dict() if before and is_same else data.pending.state)
        if earlier:
            # The model has been trained on the earlier module's rows.
            data.adopt_if_compatible(earlier._record)
        # These are read now, since a checkpoint that is saved on an exception must not read files.
        self._signature = _make_signature(data)
        self._record: DataRecord = data.mixture.record
        if earlier and not list_differences(earlier._signature, self._signature):
            self._counters = earlier._counters
            if earlier.run:
                self._start_run(earlier.run.committed)

    @staticmethod
    def find(trainer: Trainer | None, module: object = None) -> "ExactResume | None":
        """Return a Trainer's callback, if it has one. With `module`, it must be that module's."""
        for callback in internals.callbacks_of(trainer) if trainer else ():
            if isinstance(callback, ExactResume) and (module is None or callback.module is module):
                return callback
        return None

    @property
    def seed(self) -> int:
        return int(self._signature["seed"])

    @property
    def training_run(self) -> TrainerRun | None:
        """The run while it is being trained on, and after an exception that ended training."""
        return self.run if self.run and self.run.is_active else None

    @property
    def committed_batches(self) -> int:
        """The number of batches that the run had had at the last optimizer step."""
        return self._counters.batches if self._counters else 0

    def steering(self) -> Steering:
        """Return the steering of the loader in training, or else that of the next loader."""
        return self.training_run.steering if self.training_run else self._make_steering()

    def is_between_steps(self, trainer: Trainer) -> bool:
        """Return whether no batch has begun since the last optimizer step."""
        begun = internals.read_counters(trainer).batches
        return self._counters is not None and self._counters.batches == begun

    def is_in_epoch(self, trainer: Trainer) -> bool:
        """Return whether an epoch has had an optimizer step, and has not come to its end."""
        if self.run and self.run.committed.cursor.position:
            return True
        return self._find_due_work(trainer).epoch_end

    def prepare_fit(self) -> None:
        """Make the module answer for this Trainer's run, which is started if there is none."""
        self._data.trainer_run = self.run or self._start_run(Position())

    def request_reload(self, trainer: Trainer) -> None:
        """Act on a reload that has become due: now, or when Lightning asks for its next loader."""
        if not self.training_run:
            self.reload_if_due(trainer)
            self._replace_stale_loader(trainer)
        elif self.training_run.has_ended_epoch:
            internals.reload_train_loader(trainer)

    def reload_if_due(self, trainer: Trainer) -> None:
        """Open the sources again if that is due, and Lightning has not begun the next epoch."""
        run, data = self.run, self._data
        if run is None or run.committed.cursor.position:
            return
        is_between_epochs = run.is_active and run.epoch < trainer.current_epoch
        is_due = data.is_reload_due or (is_between_epochs and reloads_by_itself(trainer))
        if not is_due or (run.is_active and not is_between_epochs):
            return
        state = data.reopen(run)
        self._signature, self._record = _make_signature(data), data.mixture.record
        reloaded = self._start_run(restore_position(state, data.codec, self._make_steering()))
        if run.is_active:
            reloaded.start_training(partial(_find_step_rate, trainer))
            internals.reload_validation_loader(trainer)

    def update_epoch_length(self, trainer: Trainer) -> None:
        if self.run:
            self._length.update(trainer, self.run.committed.cursor)

    # Saving

    def make_state(self, trainer: Trainer) -> dict[str, Any]:
        """Return the run's state at the last optimizer step, with what Lightning needs to go on."""
        run = self.run
        assert run is not None
        # Under manual optimization, a checkpoint may be saved inside the step that has just run.
        if run.is_active and run.committed_step != trainer.global_step:
            self._commit(trainer, run, inside_step=True)
        position = self._data.pending.apply_weights(run.committed, run.steering)
        timeline = replace(position.timeline, rate=_find_step_rate(trainer, position))
        state = run.codec.save(replace(position, timeline=timeline), run.layout)
        counters = self._counters or internals.read_counters(trainer)
        state["trainer"] = counters._asdict()

        loaded, due = self._loaded_state or {}, self._find_due_work(trainer)
        awaits_reload = reloads_by_itself(trainer) and not position.cursor.position
        optional = {
            "due": due._asdict() if due else None,
            "monitored": loaded.get("monitored") or internals.read_monitored(trainer, due),
            "validated": self._validated_batch if self._validated_batch > counters.batches else 0,
            "hidden": self._is_hidden,
            "reload": run.codec.options_digest if awaits_reload else None,
            "cycled": _is_loader_cycled(trainer),
        }
        return state | {key: value for key, value in optional.items() if value}

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """Add the state to the checkpoint, unless Lightning has got it from the module.

        Lightning asks only the module that it had last, which may be one that just evaluated. A
        subclass's `state_dict` may leave ours out, and a shared module answers for its latest
        Trainer.
        """
        key = type(self.module).__qualname__
        was_asked = self._has_our_module(trainer) and self.module.trainer is trainer
        if self.run and not (was_asked and find_state(checkpoint)):
            is_free = key not in checkpoint or is_state(checkpoint[key])
            checkpoint[key if is_free else FORMAT] = self.make_state(trainer)

    def _find_due_work(self, trainer: Trainer) -> DueWork:
        if self._due or not (self.training_run and self.is_between_steps(trainer)):
            return self._due
        if self._is_starting_epoch:
            return DueWork()
        assert self._counters is not None
        is_validated = self._validated_batch == self._counters.batches
        return internals.find_due_work(trainer, self._counters, is_validated)

    # Resuming

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if not self._has_our_module(trainer) or trainer.state.fn != "fit":
            return
        state = self._data.pending.take_state() or find_state(checkpoint)
        self._reset()
        if state is None:
            self._resume_without_state(checkpoint)
            return
        self._data.adopt(state)
        state = upgrade(state, self._make_steering())
        position = self._load_state(trainer, state)
        epoch, is_begun = self._resume_at(trainer, position)
        self._loaded_state, self._due = state, DueWork(**state.get("due", {}))
        self._validated_batch = state.get("validated", 0)
        if epoch > position.cursor.epoch:
            # On this layout the epoch has no further batch, so its end is due.
            validates = self._due.validation or trainer.val_check_interval == 1.0
            self._due = self._due._replace(validation=validates, epoch_end=True)
        loop = internals.saved_fit_loop(checkpoint)
        internals.rewrite_saved_loop(loop, epoch, is_begun, self._counters)
        if self._due:
            do_due_work = partial(self._do_due_work, trainer)
            internals.call_after_train_start(trainer, self._due, do_due_work)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Go on from a state that was loaded by hand, or from where an earlier `fit` stopped."""
        if not self._has_our_module(trainer):
            self._reset()
            return
        state = self._data.pending.take_state()
        if state:
            position = self._load_state(trainer, state)
        else:
            position = self.run.committed if self.run else Position()
        if state or (position.cursor.position and not self._is_loop_rewritten):
            epoch, is_begun = self._resume_at(trainer, position)
            internals.rewrite_live_loop(trainer, epoch, is_begun, self._counters)
        else:
            self._start_run(self._data.pending.apply_weights(position, self._make_steering()))
            self.update_epoch_length(trainer)

    def _load_state(self, trainer: Trainer, state: Mapping[str, Any]) -> Position:
        """Take a state's seed, counters and hold-outs, and return its position."""
        data = self._data
        position = data.restore(state, self._make_steering)
        self._signature, self._record = _make_signature(data), data.mixture.record
        self._replace_stale_loader(trainer)
        self._counters = Counters(**state["trainer"]) if "trainer" in state else None
        return position

    def _replace_stale_loader(self, trainer: Trainer) -> None:
        """Have Lightning ask for a new loader, if its last has other sources or streams' lanes."""
        for sampler in training_samplers(trainer):
            readers, now = sampler.layout.readers(0), self._make_steering().layout.readers(0)
            is_same_layout = readers.stream_layout == now.stream_layout
            if sampler.plan.mixture is not self._data.mixture or not is_same_layout:
                internals.reload_train_loader(trainer)

    def _resume_at(self, trainer: Trainer, position: Position) -> tuple[int, bool]:
        """Start the run at a position. Return its epoch, and whether that epoch has begun."""
        steering = self._make_steering()
        position = self._data.pending.apply_weights(position, steering)
        plan, layout, cursor = steering.plan, steering.layout, position.cursor
        batches = RunLength.of(trainer).limit(plan.steps(layout, cursor))
        if cursor.position and plan.batch_idx(layout, cursor) >= batches:
            position = position.at_epoch(cursor.epoch + 1)
        self._start_run(position)
        self._is_loop_rewritten = True
        self.update_epoch_length(trainer)
        return position.cursor.epoch, position.cursor.position > 0

    def _resume_without_state(self, checkpoint: Mapping[str, Any]) -> None:
        """Keep Lightning's counters, and start the epoch's order and every stream again."""
        self._start_run(Position())
        if not checkpoint.get("global_step"):
            return
        on_mismatch = self._data.config.on_mismatch
        problem = "the checkpoint has no lightning_sampling state"
        accept_inexact(on_mismatch, problem, "Resume from one that was saved with this module")
        if on_mismatch == "next_epoch":
            loop = internals.saved_fit_loop(checkpoint)
            internals.rewrite_saved_loop(loop, internals.epochs_begun(loop), False, None)
            self._is_loop_rewritten = True

    def _do_due_work(self, trainer: Trainer) -> None:
        due, self._due = self._due, DueWork()
        if not (due and self.run):
            return
        before = self.run.committed.cursor
        if due.epoch_end or due.epoch_schedulers:
            self.run.return_to_end_of(before.epoch - 1)
        internals.do_due_work(trainer, due)
        if due.epoch_end and self.run.segment_start.cursor.history is not before.history:
            # A hook has reweighted, and Lightning has read the next epoch's length already.
            internals.reload_train_loader(trainer)

    def _check_loaders(self, trainer: Trainer) -> None:
        """Refuse a resume where the Trainer's batches are not those of our loader, one for one."""
        self._is_hidden = not training_samplers(trainer)
        if not any(loaders_in(loader) for loader in internals.train_loaders(trainer)):
            fix = "Hold it as an attribute of a wrapper with the same __len__."
            if self._data.latest_sampler and self._data.latest_sampler.has_streams:
                raise SamplingError(
                    f"train_dataloader hides our loader, so a stream could skip rows. {fix}"
                )
            warn(f"train_dataloader hides our loader, so a resume is refused. {fix}")
        if not self._loaded_state:
            return
        on_mismatch = self._data.config.on_mismatch
        if self._is_hidden or self._loaded_state.get("hidden"):
            problem = "train_dataloader wraps our loader in a way that cannot be followed"
            fix = "Train with the loader itself, or a wrapper that holds it and has its __len__"
            accept_inexact(on_mismatch, problem, fix)
        elif self._loaded_state.get("cycled"):
            problem = "our loader is shorter than another beside it, and is cycled in mid-epoch"
            accept_inexact(on_mismatch, problem, "Resume from the end of an epoch")

    # Training

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not (self.run and self._has_our_module(trainer)):
            return
        cursor, self._is_starting_epoch = self.run.committed.cursor, False
        if sampler := self._find_sampler(trainer):
            steering, self._data.pending.row_weights = sampler.run.steering, {}
            count_run = partial(_count_run, trainer, steering, self.run.committed)
            steering.place_stages(trainer.global_step, count_run)
            run = self._start_epoch(trainer, sampler)
            if weights := self._data.pending.take_weights():
                run.prepare_reweight(weights)()
            if run.steering.next_due(run.segment_start) is not None:
                internals.install_skipper(trainer, self)
        self._check_loaders(trainer)
        if state := self._loaded_state:
            internals.restore_monitored(trainer, state.get("monitored", {}))
            if "validated" in state:
                internals.skip_validation(trainer, until=state["validated"])
        if self._is_loop_rewritten:
            internals.start_at_batch(trainer, self.run.plan.batch_idx(self.run.layout, cursor))
        self._loaded_state, self._is_loop_rewritten = None, False

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._is_starting_epoch = True
        if self.training_run and (sampler := self._find_sampler(trainer)):
            self._start_epoch(trainer, sampler)

    def apply_due(self, trainer: Trainer) -> int:
        """Apply the coming optimizer step's stages and skips, and return the batches skipped."""
        assert self.run is not None
        before = self.run.segment_start
        skipped = self.run.apply_due(trainer.global_step)
        if self.run.segment_start.timeline is not before.timeline:
            self._length.update_running_epoch(trainer)
        return skipped

    def on_train_batch_start(self, *_: Any, **__: Any) -> None:
        self._is_starting_epoch = False
        if self.run:
            self.run.begin_step()

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        run = self.training_run
        if run and (trainer.global_step != run.committed_step or trainer.is_last_batch):
            self._commit(trainer, run, inside_step=True)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._validated_step = trainer.global_step
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._validated_batch = internals.read_counters(trainer).batches

    def is_validated(self, trainer: Trainer) -> bool:
        """Return whether validation has run since the last optimizer step."""
        return self._validated_step == trainer.global_step

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Lightning also calls this hook when it stops in the middle of an epoch.
        is_stopping = trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step
        if self.training_run and (trainer.is_last_batch or not is_stopping):
            self._commit(trainer, self.training_run, inside_step=False)
            self.update_epoch_length(trainer)
            if self._data.is_reload_due:
                internals.reload_train_loader(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.run:
            self.run.stop_training()
        internals.remove_skipper(trainer)
        # A state that was loaded in mid-run came too late for this `fit`, and is not for the next.
        self._data.pending.take_state()

    def on_exception(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        internals.remove_skipper(trainer)
        if is_distributed():
            internals.guard_barrier(trainer, report_failure())

    def _has_our_module(self, trainer: Trainer) -> bool:
        return internals.datamodule_of(trainer) is self.module

    def _find_sampler(self, trainer: Trainer) -> TrainingSampler | None:
        # If a subclass hides the loader in a wrapper, the latest one is the best guess.
        return next(iter(training_samplers(trainer)), self._data.latest_sampler)

    def _start_run(self, position: Position) -> TrainerRun:
        """Replace the run by one that stands at a position, and has no loader yet."""
        run = TrainerRun(self._make_steering(), self._data.codec, position)
        self.run = self._data.trainer_run = run
        return run

    def _reset(self) -> None:
        if self._data.trainer_run is self.run:
            self._data.trainer_run = None
        self.run = self._counters = self._loaded_state = None
        self._due, self._validated_batch, self._is_loop_rewritten = DueWork(), 0, False

    def _start_epoch(self, trainer: Trainer, sampler: TrainingSampler) -> TrainerRun:
        """Start the Trainer's epoch on the sampler that it really uses, which may be a new one."""
        assert self.run is not None
        if sampler.run is not self.run:
            self.run = sampler.hand_to_trainer(self.run.committed)
        run, epoch = self.run, trainer.current_epoch
        run.start_training(partial(_find_step_rate, trainer))
        limit = self._length.find_limit(trainer, run, run.committed.cursor.in_epoch(epoch))
        run.start_epoch(epoch, trainer.global_step, limit)
        self._length.update_running_epoch(trainer)
        return run

    def _commit(self, trainer: Trainer, run: TrainerRun, *, inside_step: bool) -> None:
        self._counters = internals.read_counters(trainer, inside_step=inside_step)
        run.commit(trainer.global_step, ends_epoch=trainer.is_last_batch or not inside_step)


def estimate_steps(trainer: Trainer) -> int | None:
    """Return the optimizer steps of a run, or None if Lightning's estimate holds."""
    resume = ExactResume.find(trainer)
    if not (resume and resume.module is internals.datamodule_of(trainer)):
        return None
    steering, position = resume.steering(), resume.run.committed if resume.run else Position()
    if not _must_count(trainer, steering, position):
        return None
    # A model asks before training starts, and the count depends on where the stages start.
    steering.place_stages(position.step, partial(_count_run, trainer, steering, position))
    return count_steps(RunLength.of(trainer), steering, position)


def _must_count(trainer: Trainer, steering: Steering, position: Position) -> bool:
    """Return whether Lightning's own estimate of a run's steps would be wrong."""
    if steering.plan.repeats_first_epoch or not RunLength.of(trainer).max_epochs:
        return False
    return position.timeline.is_repacked or has_uneven_epochs(steering.plan, steering.layout)


def _count_run(trainer: Trainer, steering: Steering, position: Position, where: str) -> int:
    """Return the optimizer steps of the run, with its stages where they are placed now."""
    if _must_count(trainer, steering, position):
        steps: float = count_steps(RunLength.of(trainer), steering, position)
    else:
        steps = trainer.estimated_stepping_batches
    # Under manual optimization, Lightning cannot tell how many steps an epoch makes.
    is_counted = trainer.lightning_module.automatic_optimization or steps == trainer.max_steps
    if not (is_counted and 0 <= steps < math.inf):
        raise SamplingError(
            f"{where}: is a share of the optimizer steps, and the Trainer cannot tell how many it "
            "will make. Set its max_steps, or give the step as a number."
        )
    return int(steps)


def reloads_by_itself(trainer: Trainer) -> bool:
    """Return whether a Trainer asks for a new training loader between epochs."""
    return getattr(trainer, "reload_dataloaders_every_n_epochs", 0) > 0


def _find_step_rate(trainer: Trainer, position: Position) -> StepRate:
    """Return how many batches make how many optimizer steps."""
    model = trainer.lightning_module
    if not model or model.automatic_optimization:
        return trainer.accumulate_grad_batches, 1
    # Under manual optimization, only the recent steps can tell.
    if not trainer.global_step:
        return 1, len(trainer.optimizers) or 1
    recent = (Pace(), *position.timeline.paces.latest[-3:])
    return max((pace.batches, pace.steps) for pace in recent if pace.steps)


def _is_loader_cycled(trainer: Trainer) -> bool:
    """Return whether the Trainer is within an epoch that is longer than our loader."""
    if len(internals.train_loaders(trainer)) < 2 or trainer.is_last_batch:
        return False
    shortest = min(map(len, training_samplers(trainer)), default=math.inf)
    return shortest < trainer.num_training_batches and internals.batches_in_epoch(trainer) > 0


def _make_signature(data: Data) -> dict[str, Any]:
    """Describe a mixture, with the first rows that each stream's filter leaves out."""
    streams = streams_among(data.plan.sources.values())
    left_out = {name: data.codec.probe(name).left_out for name in streams}
    revisions = {name: opened.revision for name, opened in data.mixture.opened.items()}
    return {**data.codec.signature, "left out": left_out, "revisions": revisions}
