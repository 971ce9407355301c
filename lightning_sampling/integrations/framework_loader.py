"""The loader that users get, which notices the framework that it has been given to.

A framework that is given the module calls its hooks. One that is given only a loader does not
introduce itself, and yet each of these must be answered:

    Fabric          calls `set_epoch` with its own count of iterations, which knows of no resume
    Accelerate      would shard the loader again, and has to save its state
    Hugging Face    resumes by reading past batches, and takes all epochs to be equally long
    Lightning       needs its metrics and epoch lengths corrected, and cannot resume exactly

Each makes only the calls that a user's own loop makes, and passes no reference to itself. So the
only ways to find it are to patch its classes for the whole process, or to look at who is calling.
`_find_caller` does the latter, and is the only code in the package that reads the stack.
"""

import sys
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from traceback import walk_stack
from typing import Any

from lightning_sampling.errors import SamplingError, join_names
from lightning_sampling.integrations import lightning_internals as internals
from lightning_sampling.integrations.accelerate import AccelerateAdapter
from lightning_sampling.integrations.exact_metrics import ExactMetrics
from lightning_sampling.integrations.resume import ExactResume
from lightning_sampling.integrations.wrappers import loaders_in, training_samplers
from lightning_sampling.loader.loader import SamplingLoader
from lightning_sampling.loader.samplers import EvaluationSampler, TrainingSampler
from lightning_sampling.state.format import find_state
from lightning_sampling.state.restore import accept_inexact
from lightning_sampling.state.run_length import RunLength
from lightning_sampling.state.run_state import LoopRun

_MAX_FRAMES = 14


def _find_caller(matches: Callable[[Any, str], bool]) -> Mapping[str, Any]:
    """Return the local variables of the nearest running method that matches, or none at all.

    `matches` is given each method's `self` and its name.
    """
    for frame, _ in islice(walk_stack(sys._getframe(1)), _MAX_FRAMES):
        code = frame.f_code
        if code.co_varnames[:1] == ("self",) and matches(frame.f_locals.get("self"), code.co_name):
            return frame.f_locals
    return {}


class FrameworkSampler(TrainingSampler):
    """A training sampler that tells Fabric's calls of `set_epoch` from the user's."""

    def set_epoch(self, epoch: int) -> None:
        if not _find_caller(lambda caller, _: internals.is_fabric_loader(caller)):
            super().set_epoch(epoch)
        elif self.run.yielded and self.run.requested_epoch is None:
            # Fabric counts from 0 even after a resume, so we keep our own count.
            self.run.requested_epoch = self.epoch + 1


class FrameworkLoader(SamplingLoader):
    """A loader that works under Accelerate, the Hugging Face Trainer and a bare Lightning `fit`."""

    _accelerate: AccelerateAdapter | None = None
    # Accelerate reads these two of the loader that is running.
    end_of_dataloader = False
    remainder = 0

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch as the sampler does, but refuse to resume a stream by its epoch alone."""
        sampler = self.step_sampler
        if not isinstance(sampler, TrainingSampler):
            return
        start = sampler.run.start
        if start.streams and not sampler.run.yielded and epoch > start.cursor.epoch:
            raise SamplingError(
                f"{join_names(f'sources.{name}' for name in start.streams)}: the first epoch asked "
                f"for is {epoch}, but nothing says how far the stream had come, so its rows would "
                "repeat. Call the loader's load_state_dict first."
            )
        sampler.epoch = epoch
        if isinstance(sampler.run, LoopRun) and (trainer := _find_hugging_face_trainer()):
            from lightning_sampling.integrations.hugging_face import training

            training.check_unfollowed(trainer, self)

    def __len__(self) -> int:
        # This call is the first sign that a Hugging Face Trainer has been given the loader.
        if isinstance(self.step_sampler, TrainingSampler):
            if trainer := _find_hugging_face_trainer("set_initial_training_values"):
                from lightning_sampling.integrations.hugging_face import training

                if training.can_follow(trainer):
                    training.follow(trainer, self)
        return super().__len__()

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        if trainer := self._find_lightning_trainer():
            self._correct_lightning(trainer)
            self._check_checkpoint(trainer)
        return self._yield_batches()

    def _yield_batches(self) -> Iterator[Any]:
        # This waits for the first batch, since a Trainer may call `iter` before it has resumed.
        self._refuse_lightning_resume()
        batches = super().__iter__()
        yield from self._accelerate.serve(self, batches) if self._accelerate else batches

    @property
    def _is_accelerate_prepared(self) -> bool:
        """True, which keeps `prepare` from rebuilding the loader and sharding it again.

        Being asked this is the only sign that the loader gets of `prepare`.
        """
        if self._accelerate is None:
            if caller := _find_caller(lambda _, method: method == "prepare_data_loader"):
                accelerator, moves_batches = caller["self"], caller.get("device_placement")
                self._accelerate = AccelerateAdapter(accelerator, self, moves_batches)
        return True

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, value: bool) -> None:
        pass

    def _find_lightning_trainer(self) -> Any:
        """Return the Trainer whose loop is iterating this loader as its own, if there is one."""

        def is_our_loop(caller: Any, method: str) -> bool:
            return any(self in loaders_in(loader) for loader in internals.loaders_of(caller))

        caller = _find_caller(is_our_loop)
        return caller["self"].trainer if caller else None

    def _correct_lightning(self, trainer: Any) -> None:
        """Correct a Trainer's metrics, and tell it the epoch's length if that varies."""
        metrics, callbacks = ExactMetrics.of(trainer), internals.callbacks_of(trainer)
        if metrics not in callbacks:
            internals.set_callbacks(trainer, [*callbacks, metrics])
        run = self._loop_run
        may_vary = run and (run.layout.buckets or run.layout.stage_sizes)
        if may_vary and internals.is_starting_epoch(trainer, self):
            internals.set_epoch_length(trainer, RunLength.of(trainer).limit(len(self)))

    def _check_checkpoint(self, trainer: Any) -> None:
        """Refuse to evaluate a checkpoint on other rows than it held out, if no module chose them.

        Lightning has let go of the checkpoint by now, so it is opened again, without its tensors.
        """
        sampler, module = self.step_sampler, internals.datamodule_of(trainer)
        if not isinstance(sampler, EvaluationSampler) or getattr(
            module, "_has_loaded_state", False
        ):
            return
        if trainer.state.fn in ("validate", "test") and trainer.ckpt_path:
            if state := find_state(internals.peek_at_checkpoint(trainer)):
                sampler.owner.check_loader(sampler, state)

    def _refuse_lightning_resume(self) -> None:
        """Refuse a resume without the module, since a loader cannot correct Trainer's counters."""
        run = self._loop_run
        trainer = self._find_lightning_trainer() if run and not run.yielded else None
        if not (trainer and trainer.ckpt_path and trainer.global_step):
            return
        # The module's own callback has a better message for a wrapper that starts its loader early.
        if self.step_sampler in training_samplers(trainer) or not ExactResume.find(trainer):
            problem = "fit was given a loader and not the module"
            accept_inexact(self.config.on_mismatch, problem, "Pass the module as datamodule=")

    @property
    def _loop_run(self) -> LoopRun | None:
        """The run of a training loader that no trainer drives."""
        run = self.step_sampler.run if isinstance(self.step_sampler, TrainingSampler) else None
        return run if isinstance(run, LoopRun) else None


def _find_hugging_face_trainer(method: str | None = None) -> Any:
    """Return the trainer that is calling us, from any of its methods or from the one named."""
    trainer_class = getattr(sys.modules.get("transformers.trainer"), "Trainer", None)
    if trainer_class is None:
        return None

    def matches(caller: Any, name: str) -> bool:
        return isinstance(caller, trainer_class) and method in (None, name)

    return _find_caller(matches).get("self")
