"""Run a Hugging Face `Trainer` by our epochs, and keep our state in its checkpoints.

The trainer takes every epoch to be as long as the first, and resumes by reading past the batches
that it has had. So for one call of `train`, its loop over the epochs is replaced. That leans on
private methods, which `can_follow` looks for.
"""

import json
import math
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from copy import copy
from functools import partial
from pathlib import Path
from typing import Any

import transformers
from transformers import TrainerCallback

from lightning_sampling.checkpoint.position import Position
from lightning_sampling.checkpoint.resuming import accept_inexact
from lightning_sampling.checkpoint.steering import Steering
from lightning_sampling.checkpoint.tracker import Tracker
from lightning_sampling.errors import SamplingError, cause
from lightning_sampling.integrations.hugging_face.evaluation import evaluation_loop
from lightning_sampling.integrations.patching import replaced
from lightning_sampling.loading.loader import SamplingLoader
from lightning_sampling.loading.origin import LatestOrigin
from lightning_sampling.loading.samplers import TrainingSampler

STATE_FILE = "lightning_sampling.json"

_REPLACED = "_init_training_state", "_prepare_for_training", "_run_epoch", "_save_checkpoint"
_CALLED = "_get_output_dir", "_maybe_log_save_evaluate", "get_batch_samples"


def can_follow(trainer: Any) -> bool:
    return all(hasattr(trainer, name) for name in _REPLACED + _CALLED)


def unfollowed_error(where: str) -> SamplingError:
    return SamplingError(
        f"{where}: the Trainer of transformers {transformers.__version__} is not laid out as "
        "expected, so its steps cannot be followed. Use transformers 5.27."
    )


def check_unfollowed(trainer: Any, loader: SamplingLoader) -> None:
    """Refuse what a trainer whose steps we do not follow would get wrong."""
    sampler, config = loader.steps, loader.config
    assert isinstance(sampler, TrainingSampler)
    for where in config.at_steps:
        raise unfollowed_error(where)
    if len(sampler) != sampler.plan.steps(sampler.layout, Position().cursor):
        raise unfollowed_error("Epochs of unequal length")
    if trainer.state.global_step and not sampler.tracker.handed_out:
        problem = f"the Trainer of transformers {transformers.__version__} saves no state of ours"
        accept_inexact(config.on_mismatch, problem, "Use transformers 5.27")


def follow(trainer: Any, loader: SamplingLoader) -> None:
    """Take part in the call of `train` that has just asked for this loader."""
    for earlier in list(trainer.callback_handler.callbacks):
        if isinstance(earlier, _Training):
            earlier.leave()
    _Training(trainer, loader)


class _Training(TrainerCallback):  # type: ignore[misc]
    def __init__(self, trainer: Any, loader: SamplingLoader) -> None:
        assert isinstance(loader.steps, TrainingSampler)
        self._trainer, self._loader, self._sampler = trainer, loader, loader.steps
        self._rate = trainer.args.gradient_accumulation_steps, 1
        self._check_arguments()
        self._origins = deque[LatestOrigin]()
        """Of the batches that are fetched and not yet trained on."""
        self._is_epoch_end_due = False
        self._replacements = ExitStack()
        methods: dict[str, Callable[..., Any]] = {
            "_init_training_state": self._init_state,
            "_prepare_for_training": self._prepare,
            "_run_epoch": self._run_epochs,
            "_save_checkpoint": self._save,
            "get_batch_samples": self._fetch,
            "training_step": self._train_on_batch,
        }
        for name, method in methods.items():
            wrapper = partial(method, getattr(trainer, name))
            self._replacements.enter_context(replaced(trainer, name, wrapper))
        evaluate = partial(evaluation_loop, trainer)
        self._replacements.enter_context(replaced(trainer, "evaluation_loop", evaluate))
        # First, so that the other callbacks see our epoch, and may reweight after our commit.
        trainer.callback_handler.callbacks.insert(0, self)
        self._replacements.callback(trainer.callback_handler.callbacks.remove, self)
        self._replacements.enter_context(replaced(self._sampler, "is_in_training", True))

    def leave(self) -> None:
        self._replacements.close()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        tracker = self._sampler.tracker
        assert tracker.handed_out is not None
        stint, done, *_rest = tracker.handed_out.progress
        is_last = self._is_epoch_end_due = done >= stint.steps
        tracker.commit(state.global_step, ends_epoch=is_last)
        state.epoch = stint.epoch + (stint.batch_idx + done) / (stint.batch_idx + stint.steps)
        control.should_epoch_stop |= is_last
        self._allow_whole_epochs(state.epoch)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._is_epoch_end_due = False
        if not control.should_training_stop:
            self._sampler.tracker.commit(state.global_step, ends_epoch=True)

    def _allow_whole_epochs(self, epoch: float) -> None:
        """Keep `max_steps` ahead of the step for as long as `num_train_epochs` is not reached.

        A reweight may add steps to the epochs after `max_steps` was worked out from them.
        """
        args, state = self._trainer.args, self._trainer.state
        if args.max_steps < 0 and args.num_train_epochs % 1 == 0 and epoch < args.num_train_epochs:
            state.max_steps = max(state.max_steps, state.global_step + 1)

    def _check_arguments(self) -> None:
        trainer, args = self._trainer, self._trainer.args
        ranks = (
            trainer.get_total_train_batch_size(args) // trainer._train_batch_size // self._rate[0]
        )
        if self._sampler.num_replicas != ranks:
            raise SamplingError(
                f"This loader was made for {self._sampler.num_replicas} data-parallel ranks, and "
                f"the Trainer has {ranks}. Return data.train_dataloader(rank, world_size) from "
                "its get_train_dataloader."
            )
        if args.auto_find_batch_size:
            raise SamplingError(
                "auto_find_batch_size: True cannot change the module's batch_size. Turn it off."
            )

    def _init_state(self, init: Any, *args: Any, **options: Any) -> tuple[int, int]:
        """Report that no epoch is done, so that the trainer calls `_run_epochs`, which runs all."""
        with self._leaving_on_error():
            init(*args, **options)
        return 0, 0

    def _prepare(self, prepare: Any, max_steps: int, loader: Any, folder: str | None) -> Any:
        trainer, sampler, state = self._trainer, self._sampler, self._trainer.state
        with self._leaving_on_error():
            if loader is not self._loader:
                raise SamplingError(
                    "get_train_dataloader: wraps our loader, so its steps cannot be followed. "
                    "Return the loader itself, or call data.attach(trainer)."
                )
            start = self._load(Path(folder)) if folder else self._fresh_start()
            layouts = {each.layout for each in start.timeline.starts.latest}
            accumulation = max(pace.batches for pace in start.timeline.paces.latest)
            is_same_pace = layouts == {sampler.layout.plain} and accumulation == self._rate[0]
            start = start.paced(state.global_step, self._rate)
            sampler.tracker = Tracker(start, is_held=True)
            if trainer.args.max_steps < 0:
                # From the run's start if it can be, so that the schedule is the unbroken run's.
                first = Position().paced(0, self._rate) if is_same_pace else start
                state.max_steps = max_steps = self._count_steps(first)
                state.compute_steps(trainer.args, max_steps)
                self._allow_whole_epochs(start.cursor.epoch)
            return prepare(max_steps, loader, folder)

    @contextmanager
    def _leaving_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.leave()
            raise

    def _fresh_start(self) -> Position:
        sampler = self._sampler
        if sampler.tracker.is_held:
            return sampler.steering.localized(Position())  # It has served an earlier `train`.
        return sampler.next_start()

    def _load(self, folder: Path) -> Position:
        file, sampler, step = folder / STATE_FILE, self._sampler, self._trainer.state.global_step
        if not file.exists():
            on_mismatch = self._loader.config.on_mismatch
            problem = f"{folder} has no {STATE_FILE}"
            accept_inexact(on_mismatch, problem, "Resume from one that was saved with this module")
            start = self._fresh_start().paced(0, self._rate)
            position = sampler.steering.foreseen(start, None, step)
            is_cut = on_mismatch == "next_epoch" and position.cursor.position
            return position.at_epoch(position.cursor.epoch + 1) if is_cut else position
        try:
            state = json.loads(file.read_text("utf-8"))
        except ValueError as error:
            raise SamplingError(
                f"{file}: cannot be read ({cause(error)}). Resume from another checkpoint."
            ) from None
        sampler.load_state_dict(state)
        self._is_epoch_end_due = state.get("due", {}).get("epoch_end", False)
        return sampler.tracker.start

    def _count_steps(self, position: Position) -> int:
        """Return the optimizer step at which `num_train_epochs` is reached."""
        steering = Steering(self._sampler.plan, self._sampler.layout)
        epochs: float = self._trainer.args.num_train_epochs
        position = steering.localized(position)
        while (epoch := position.cursor.epoch) < epochs:
            before, position = position.step, steering.foreseen(position, epoch + 1)
            if epochs < epoch + 1:
                return before + math.ceil((epochs - epoch) * (position.step - before))
        return position.step

    def _run_epochs(self, run_epoch: Any, **options: Any) -> None:
        trainer, args = self._trainer, self._trainer.args
        epochs = math.inf if args.max_steps > 0 else args.num_train_epochs
        # An epoch is ended by `on_step_end`, wherever that turns out to be.
        options |= {"steps_in_epoch": sys.maxsize, "num_update_steps_per_epoch": sys.maxsize}
        is_first = True
        with self._replacements:
            if self._is_epoch_end_due:
                self._end_saved_epoch(options)
            while (epoch := self._next_epoch(epochs)) is not None:
                if not is_first:
                    handler = trainer.callback_handler
                    trainer.control = handler.on_epoch_begin(args, trainer.state, trainer.control)
                # The trainer loads its random state in the epoch that it has resumed in.
                run_epoch(**options | {"epoch": epoch, "epochs_trained": epoch if is_first else -1})
                is_first = False
        trainer.control.should_training_stop = True

    def _next_epoch(self, epochs: float) -> int | None:
        """Make any skips that are due, and return the next batch's epoch, or None at the end."""
        trainer, tracker, state = self._trainer, self._sampler.tracker, self._trainer.state
        while not trainer.control.should_training_stop and state.global_step < state.max_steps:
            epoch = tracker.present.cursor.epoch
            if epoch >= epochs:
                break
            tracker.hold_at(epoch, state.global_step, self._rate, None)
            self._sampler.make_due(state.global_step)
            cursor = tracker.present.cursor
            if cursor.epoch == epoch:
                if self._sampler.plan.batcher(self._sampler.layout, cursor).count:
                    return epoch
                len(self._sampler)  # Raises if a whole epoch has no batch.
                tracker.commit(state.global_step, ends_epoch=True)
        return None

    def _end_saved_epoch(self, options: dict[str, Any]) -> None:
        """Log, evaluate and save as the end of the checkpoint's epoch would have."""
        trainer, tracker = self._trainer, self._sampler.tracker
        tracker.return_to_end_of(epoch := tracker.present.cursor.epoch - 1)
        trainer.control = trainer.callback_handler.on_epoch_end(
            trainer.args, trainer.state, trainer.control
        )
        given = options["model"], options["trial"], epoch, options["ignore_keys_for_eval"]
        trainer._maybe_log_save_evaluate(trainer._tr_loss, None, *given, options["start_time"])

    def _fetch(self, fetch: Any, batches: Iterator[Any], *args: Any, **options: Any) -> Any:
        """Fetch all of an optimizer step's batches, after its stages and skips."""

        def noting_origins() -> Iterator[Any]:
            for batch in batches:
                self._origins.append(copy(self._loader.latest))
                yield batch

        self._sampler.make_due(self._trainer.state.global_step)
        self._origins.clear()
        fetched = fetch(noting_origins(), *args, **options)
        self._sampler.tracker.begin_step()
        self._trainer.control.should_epoch_stop |= not self._origins
        return fetched

    def _train_on_batch(self, train: Any, *args: Any, **options: Any) -> Any:
        self._loader.latest.go_back_to(self._origins.popleft())
        return train(*args, **options)

    def _save(self, save: Any, model: Any, trial: Any) -> None:
        """Write our state before the trainer's checkpoint, so that none is ever without it."""
        trainer = self._trainer
        if trainer.args.should_save:
            state = self._sampler.state_dict() | {"due": {"epoch_end": self._is_epoch_end_due}}
            folder = Path(trainer._get_output_dir(trial), f"checkpoint-{trainer.state.global_step}")
            folder.mkdir(parents=True, exist_ok=True)
            (folder / STATE_FILE).write_text(json.dumps(state), "utf-8")
        save(model, trial)
