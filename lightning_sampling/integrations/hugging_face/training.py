"""Runs a Hugging Face `Trainer` by our epochs, and keeps our state in its checkpoints.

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

from lightning_sampling.errors import SamplingError, describe_cause
from lightning_sampling.integrations.hugging_face.evaluation import evaluation_loop
from lightning_sampling.integrations.patching import replace_attribute
from lightning_sampling.loader.loader import SamplingLoader
from lightning_sampling.loader.origin import LatestOrigin
from lightning_sampling.loader.samplers import TrainingSampler
from lightning_sampling.state.position import Position
from lightning_sampling.state.restore import accept_inexact
from lightning_sampling.state.run_state import TrainerRun
from lightning_sampling.state.steering import Steering

STATE_FILE = "lightning_sampling.json"

_REPLACED = "_init_training_state", "_prepare_for_training", "_run_epoch", "_save_checkpoint"
_CALLED = "_get_output_dir", "_maybe_log_save_evaluate", "get_batch_samples"


def can_follow(trainer: Any) -> bool:
    """Return whether a trainer has all the private methods that we replace or call."""
    return all(hasattr(trainer, name) for name in _REPLACED + _CALLED)


def unfollowed_error(where: str) -> SamplingError:
    return SamplingError(
        f"{where}: the Trainer of transformers {transformers.__version__} is not laid out as "
        "expected, so its steps cannot be followed. Use transformers 5.27."
    )


def check_unfollowed(trainer: Any, loader: SamplingLoader) -> None:
    """Refuse what a trainer whose steps we do not follow would get wrong."""
    sampler, config = loader.step_sampler, loader.config
    assert isinstance(sampler, TrainingSampler)
    for where in config.at_steps:
        raise unfollowed_error(where)
    if len(sampler) != sampler.plan.steps(sampler.layout, Position().cursor):
        raise unfollowed_error("Epochs of unequal length")
    if trainer.state.global_step and not sampler.run.yielded:
        problem = f"the Trainer of transformers {transformers.__version__} saves no state of ours"
        accept_inexact(config.on_mismatch, problem, "Use transformers 5.27")


def follow(trainer: Any, loader: SamplingLoader) -> None:
    """Take part in the call of `train` that has just asked for this loader."""
    for earlier in list(trainer.callback_handler.callbacks):
        if isinstance(earlier, _Training):
            earlier.leave()
    _Training(trainer, loader)


class _Training(TrainerCallback):  # type: ignore[misc]
    """Drives a `TrainerRun` through one call of `train`.

    Each method that replaces one of the trainer's is given the original as its first argument.
    """

    _run: TrainerRun
    """It is made in `_prepare`, once the trainer has said which checkpoint it resumes from."""

    def __init__(self, trainer: Any, loader: SamplingLoader) -> None:
        assert isinstance(loader.step_sampler, TrainingSampler)
        self._trainer, self._loader, self._sampler = trainer, loader, loader.step_sampler
        self._rate = trainer.args.gradient_accumulation_steps, 1
        self._check_arguments()
        self._origins = deque[LatestOrigin]()
        """The origins of the batches that have been fetched and not yet trained on."""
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
            self._replacements.enter_context(replace_attribute(trainer, name, wrapper))
        evaluate = partial(evaluation_loop, trainer)
        self._replacements.enter_context(replace_attribute(trainer, "evaluation_loop", evaluate))
        # This callback goes first, so that others see our epoch, and reweight after our commit.
        trainer.callback_handler.callbacks.insert(0, self)
        self._replacements.callback(trainer.callback_handler.callbacks.remove, self)

    def leave(self) -> None:
        """Give the trainer its own methods back, and stop the run."""
        self._replacements.close()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        assert self._run.yielded is not None
        segment, done, *_rest = self._run.yielded.progress
        is_last = self._is_epoch_end_due = done >= segment.steps
        self._run.commit(state.global_step, ends_epoch=is_last)
        epoch_length = segment.batch_idx + segment.steps
        state.epoch = segment.epoch + (segment.batch_idx + done) / epoch_length
        control.should_epoch_stop |= is_last
        self._allow_whole_epochs(state.epoch)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._is_epoch_end_due = False
        if not control.should_training_stop:
            self._run.commit(state.global_step, ends_epoch=True)

    def _allow_whole_epochs(self, epoch: float) -> None:
        """Keep `max_steps` ahead of the step for as long as `num_train_epochs` is not reached.

        A reweight may add steps to the epochs after `max_steps` was worked out from them.
        """
        args, state = self._trainer.args, self._trainer.state
        if args.max_steps < 0 and args.num_train_epochs % 1 == 0 and epoch < args.num_train_epochs:
            state.max_steps = max(state.max_steps, state.global_step + 1)

    def _check_arguments(self) -> None:
        trainer, args = self._trainer, self._trainer.args
        step_size_of_rank = trainer._train_batch_size * args.gradient_accumulation_steps
        ranks = trainer.get_total_train_batch_size(args) // step_size_of_rank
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
        with self._leave_on_error():
            init(*args, **options)
        return 0, 0

    def _prepare(self, prepare: Any, max_steps: int, loader: Any, folder: str | None) -> Any:
        """Start the run, afresh or from the checkpoint in `folder`, and work out `max_steps`."""
        trainer, sampler, state = self._trainer, self._sampler, self._trainer.state
        with self._leave_on_error():
            if loader is not self._loader:
                raise SamplingError(
                    "get_train_dataloader: wraps our loader, so its steps cannot be followed. "
                    "Return the loader itself, or call data.attach(trainer)."
                )
            start = self._load(Path(folder)) if folder else self._fresh_start()
            layouts = {each.layout for each in start.timeline.starts.latest}
            accumulation = max(pace.batches for pace in start.timeline.paces.latest)
            is_same_pace = layouts == {sampler.layout.plain} and accumulation == self._rate[0]
            is_same_pace &= not start.timeline.is_repacked
            self._start_run(start)
            self._run.start_epoch(start.cursor.epoch, state.global_step)
            # Counting from the run's start, where possible, gives the unbroken run's schedule.
            first = Position().with_step_rate(0, self._rate) if is_same_pace else self._run.start
            self._run.steering.place_stages(state.global_step, lambda _: self._count_steps(first))
            if trainer.args.max_steps < 0:
                state.max_steps = max_steps = self._count_steps(first)
                state.compute_steps(trainer.args, max_steps)
                self._allow_whole_epochs(start.cursor.epoch)
            return prepare(max_steps, loader, folder)

    def _start_run(self, start: Position) -> None:
        self._run = self._sampler.hand_to_trainer(start)
        self._replacements.callback(self._sampler.take_from_trainer, self._run)
        self._run.start_training(lambda position: self._rate)

    @contextmanager
    def _leave_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.leave()
            raise

    def _fresh_start(self) -> Position:
        """Return where a call of `train` without a checkpoint starts."""
        run = self._sampler.run
        if isinstance(run, TrainerRun):
            return run.steering.localize(Position())  # The loader has served an earlier call.
        return run.next_start()

    def _load(self, folder: Path) -> Position:
        """Return the position that a checkpoint's folder holds."""
        file, sampler, step = folder / STATE_FILE, self._sampler, self._trainer.state.global_step
        if not file.exists():
            on_mismatch = self._loader.config.on_mismatch
            problem = f"{folder} has no {STATE_FILE}"
            accept_inexact(on_mismatch, problem, "Resume from one that was saved with this module")
            start = self._fresh_start().with_step_rate(0, self._rate)
            position = sampler.run.steering.simulate(start, None, step)
            is_cut = on_mismatch == "next_epoch" and position.cursor.position
            return position.at_epoch(position.cursor.epoch + 1) if is_cut else position
        try:
            state = json.loads(file.read_text("utf-8"))
        except ValueError as error:
            raise SamplingError(
                f"{file}: cannot be read ({describe_cause(error)}). Resume from another checkpoint."
            ) from None
        sampler.load_state_dict(state)
        self._is_epoch_end_due = state.get("due", {}).get("epoch_end", False)
        return sampler.run.start

    def _count_steps(self, position: Position) -> int:
        """Return the optimizer step at which `max_steps` or `num_train_epochs` is reached."""
        if self._trainer.args.max_steps >= 0:
            return int(self._trainer.args.max_steps)
        steering = Steering(self._sampler.plan, self._sampler.layout)
        epochs: float = self._trainer.args.num_train_epochs
        position = steering.localize(position)
        while (epoch := position.cursor.epoch) < epochs:
            before, position = position.step, steering.simulate(position, epoch + 1)
            if epochs < epoch + 1:
                return before + math.ceil((epochs - epoch) * (position.step - before))
        return position.step

    def _run_epochs(self, run_epoch: Any, **options: Any) -> None:
        """Run all the epochs within the trainer's first call of `_run_epoch`."""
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
        if self._sampler.reload_if_due():
            self._start_run(self._sampler.run.start)
        trainer, run, state = self._trainer, self._run, self._trainer.state
        while not trainer.control.should_training_stop and state.global_step < state.max_steps:
            epoch = run.present.cursor.epoch
            if epoch >= epochs:
                break
            run.start_epoch(epoch, state.global_step)
            run.apply_due(state.global_step)
            cursor = run.present.cursor
            if cursor.epoch == epoch:
                if self._sampler.plan.batcher(self._sampler.layout, cursor).count:
                    return epoch
                len(self._sampler)  # Raises if a whole epoch has no batch.
                run.commit(state.global_step, ends_epoch=True)
        return None

    def _end_saved_epoch(self, options: dict[str, Any]) -> None:
        """Log, evaluate and save as the end of the checkpoint's epoch would have."""
        trainer, epoch = self._trainer, self._run.present.cursor.epoch - 1
        self._run.return_to_end_of(epoch)
        trainer.control = trainer.callback_handler.on_epoch_end(
            trainer.args, trainer.state, trainer.control
        )
        given = options["model"], options["trial"], epoch, options["ignore_keys_for_eval"]
        trainer._maybe_log_save_evaluate(trainer._tr_loss, None, *given, options["start_time"])

    def _fetch(self, fetch: Any, batches: Iterator[Any], *args: Any, **options: Any) -> Any:
        """Fetch all of an optimizer step's batches, after its stages and skips."""

        def note_origins() -> Iterator[Any]:
            for batch in batches:
                self._origins.append(copy(self._loader.latest_origin))
                yield batch

        self._run.apply_due(self._trainer.state.global_step)
        self._origins.clear()
        fetched = fetch(note_origins(), *args, **options)
        self._run.begin_step()
        self._trainer.control.should_epoch_stop |= not self._origins
        return fetched

    def _train_on_batch(self, train: Any, *args: Any, **options: Any) -> Any:
        """Train on a batch, with `data.origin` set back to that batch's."""
        self._loader.latest_origin.go_back_to(self._origins.popleft())
        return train(*args, **options)

    def _save(self, save: Any, model: Any, trial: Any) -> None:
        """Write our state before the trainer's checkpoint, so that none is ever without it."""
        trainer = self._trainer
        if trainer.args.should_save:
            state = self._run.state_dict() | {"due": {"epoch_end": self._is_epoch_end_due}}
            folder = Path(trainer._get_output_dir(trial), f"checkpoint-{trainer.state.global_step}")
            folder.mkdir(parents=True, exist_ok=True)
            (folder / STATE_FILE).write_text(json.dumps(state), "utf-8")
        save(model, trial)
