"""Read and steer Lightning's loops, through their private layout. `make test-oldest` checks it."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple, Protocol

import lightning
from lightning.pytorch import Trainer

from lightning_sampling.checkpoint.state import LEFT_TO_TRAINER, is_state
from lightning_sampling.errors import SamplingError
from lightning_sampling.integrations.namespaces import ACCUMULATION_SCHEDULERS
from lightning_sampling.integrations.patching import replaced

_EPOCHS, _BATCHES, _LOOP = "epoch_progress", "epoch_loop.batch_progress", "epoch_loop.state_dict"
_STAGES = {"ready", "started", "processed", "completed"}


class Counters(NamedTuple):
    """Lightning's running totals, as they stand between two optimizer steps."""

    batches: int
    logger_step: int


def read_counters(trainer: Trainer, *, inside_step: bool) -> Counters:
    """Lightning counts a step for the logger only after that step's hooks and validation."""
    loop = trainer.fit_loop.epoch_loop
    return Counters(loop.batch_progress.total.ready, loop._batches_that_stepped + inside_step)


def rewrite_loop(
    loop: dict[str, Any], epoch: int, is_begun: bool, counters: Counters | None
) -> None:
    """Make a saved fit loop stand between two batches of an epoch, or just before that epoch.

    Left alone, Lightning takes a stop at `max_steps` for a finished epoch, and its counters differ
    with the hook that saved them.
    """
    try:
        trackers = [loop[key][span] for key in (_EPOCHS, _BATCHES) for span in ("total", "current")]
        is_known = (
            all(set(tracker) == _STAGES for tracker in trackers)
            and "is_last_batch" in loop[_BATCHES]
        )
        saved = Counters(trackers[2]["processed"], loop[_LOOP]["_batches_that_stepped"])
    except (KeyError, TypeError):
        is_known = False
    if not is_known:
        raise SamplingError(
            f"The fit loop's state is not laid out as expected under Lightning "
            f"{lightning.__version__}, so a resume could not be exact. Use a version that "
            "lightning_sampling supports, and a checkpoint that a Trainer wrote."
        )
    counters = counters or saved
    for tracker in trackers[:2]:
        begun = epoch + is_begun
        tracker.update(ready=begun, started=begun, processed=epoch, completed=epoch)
    trackers[2].update(dict.fromkeys(_STAGES, counters.batches))
    trackers[3].update(dict.fromkeys(_STAGES, 0))
    loop[_BATCHES]["is_last_batch"] = False
    loop[_LOOP]["_batches_that_stepped"] = counters.logger_step
    # Our loader's own state is not rounded down to an optimizer step. Other loaders keep theirs.
    saved_loaders = loop.get("state_dict", {}).pop("combined_loader", ())
    if not all(map(is_state, saved_loaders)):
        loop["state_dict"]["combined_loader"] = [
            LEFT_TO_TRAINER if is_state(each) else each for each in saved_loaders
        ]


def epochs_begun(loop: dict[str, Any]) -> int:
    """Return how many epochs a saved fit loop has begun."""
    return int(loop[_EPOCHS]["total"]["ready"])


def batches_in_epoch(trainer: Trainer) -> int:
    return trainer.fit_loop.epoch_loop.batch_progress.current.ready


def rewrite_live_loop(
    trainer: Trainer, epoch: int, is_begun: bool, counters: Counters | None
) -> None:
    loop = trainer.fit_loop.state_dict()
    rewrite_loop(loop, epoch, is_begun, counters)
    trainer.fit_loop.load_state_dict(loop)


def start_at_batch(trainer: Trainer, batch_idx: int) -> None:
    """Have the coming epoch start as any other does, only at this batch.

    Lightning's own restart would guess at validations to skip, miscount the logger's step and
    leave out a plateau scheduler's step. No hook lies between its reset and the first batch.
    """
    fit_loop, loop = trainer.fit_loop, trainer.fit_loop.epoch_loop

    def reset_once() -> None:
        del loop.reset
        fit_loop._restarting = loop.restarting = False
        loop.reset_restart_stage()
        loop.reset()
        loop.batch_progress.current.increment_by(batch_idx)
        # A resumed epoch's start hooks do not run again, but this callback saves no state.
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(callback, ACCUMULATION_SCHEDULERS):
                callback.on_train_epoch_start(trainer)  # type: ignore[arg-type]

    loop.reset = reset_once  # type: ignore[method-assign]


class Skipper(Protocol):
    def pass_over(self, trainer: Trainer) -> int:
        """Gives the batches that it skipped."""

    def is_validated(self, trainer: Trainer) -> bool:
        """Whether validation has run since the last optimizer step."""

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Any) -> None: ...


def before_each_batch(trainer: Trainer, skipper: Skipper | None) -> None:
    """No hook comes before a batch is fetched."""
    loop: Any = trainer.fit_loop.epoch_loop
    trained_in = None

    def advance(fetcher: Any) -> None:
        nonlocal trained_in
        assert skipper is not None
        if skipped := skipper.pass_over(trainer):
            loop.batch_progress.current.increment_by(skipped)
            fetcher.fetched += skipped
        if not skipped or loop.batch_progress.current.ready < trainer.num_training_batches:
            trained_in = trainer.current_epoch
            type(loop).advance(loop, fetcher)
            return
        fetcher.done = loop.batch_progress.is_last_batch = True
        loop.update_lr_schedulers("epoch", update_plateau_schedulers=False)
        if is_idle := trained_in != trainer.current_epoch:
            _end_epoch_unseen(trainer, skipper)
        # Early stopping would count a second validation of the same weights against them.
        if is_idle or skipper.is_validated(trainer):
            raise StopIteration
        # Lightning now does what follows an epoch's last batch, and counts a step for that.
        loop._batches_that_stepped -= not loop._should_accumulate()

    vars(loop).pop("advance", None)
    if skipper:
        vars(loop)["advance"] = advance


def _end_epoch_unseen(trainer: Trainer, skipper: Skipper) -> None:
    """Hooks and monitors at the end of an epoch expect its training metrics, and this has none."""
    fit_loop, logging = trainer.fit_loop, trainer._logger_connector

    def end_once() -> None:
        del fit_loop.on_advance_end
        logging.epoch_end_reached()
        fit_loop.epoch_progress.increment_processed()
        skipper.on_train_epoch_end(trainer, trainer.lightning_module)
        logging.on_epoch_end()
        fit_loop.epoch_progress.increment_completed()

    fit_loop.on_advance_end = end_once  # type: ignore[method-assign]


def set_batch_size(trainer: Trainer, size: int) -> None:
    """For this batch's `self.log` calls that give none."""
    if trainer._results is not None:
        trainer._results.batch_size = size


def train_loaders(trainer: Trainer) -> list[Any]:
    combined = trainer.fit_loop._combined_loader
    return list(combined.flattened) if combined is not None else []


def running_train_loaders(trainer: Trainer) -> list[Any]:
    """List the loaders of the running epoch, also once they are to be asked for again."""
    fetcher = trainer.fit_loop._data_fetcher
    return list(fetcher.combined_loader.flattened) if fetcher else []


def loader_sources(trainer: Trainer) -> list[Any]:
    """Each has a `dataloader()`, which calls the hook."""
    return [loop._data_source for loop in (trainer.fit_loop, *evaluation_loops(trainer))]


def reload_train_loader(trainer: Trainer) -> None:
    """Lightning keeps a loader's length until it asks for the loader again."""
    trainer.fit_loop._combined_loader = None


def limited(trainer: Trainer, batches: int) -> int:
    limit = trainer.limit_train_batches
    return min(batches, limit) if isinstance(limit, int) else int(batches * limit)


def set_epoch_length(trainer: Trainer, batches: int) -> None:
    """Lightning reads it when it asks for the loader, and keeps it in several places."""
    loop: Any = trainer.fit_loop
    combined, fetcher = loop._combined_loader, loop._data_fetcher
    # In place, since its iterators hold the same list.
    loop.max_batches, combined.limits[:] = batches, [batches]
    fetcher.length, fetcher.done = batches, fetcher.fetched >= batches
    if isinstance(interval := trainer.val_check_interval, float) and trainer.val_check_batch:
        trainer.val_check_batch = max(int(batches * interval), 1)


def is_starting_epoch(trainer: Trainer, loader: object) -> bool:
    """Return whether an epoch is about to run on this loader alone, whose length has been read."""
    fetcher = trainer.fit_loop._data_fetcher
    return train_loaders(trainer) == [loader] and bool(fetcher and fetcher.length)


def loaders_of(loop: Any) -> list[Any]:
    """List the loaders that one of Lightning's loops goes through. Any other object has none."""
    if type(loop).__name__ == "_TrainingEpochLoop":
        return train_loaders(loop.trainer)
    is_loop = type(loop).__name__ in ("_FitLoop", "_EvaluationLoop", "_PredictionLoop")
    return (
        list(loop._combined_loader.flattened)
        if is_loop and loop._combined_loader is not None
        else []
    )


def train_results(trainer: Trainer) -> Any:
    return trainer.fit_loop.epoch_loop._results


def results_of(loop: Any) -> Any:
    """Return the collection that `self.log` fills. The loop that predicts has none."""
    return loop._results


def evaluation_loops(trainer: Trainer) -> list[Any]:
    loops: list[Any] = [trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop]
    return [*loops, trainer.test_loop, trainer.predict_loop]


class Watcher(Protocol):
    def step(
        self, loaders: list[Any], batch_idx: int, is_fetched: bool
    ) -> AbstractContextManager[bool]:
        """Surround a step and its hooks, and say whether its batch is a filler."""

    def end_loader(self) -> None:
        """Act after a loader's last step, before Lightning works out what was logged."""


def watch_evaluation(loop: Any, watcher: Watcher) -> None:
    """No hook comes after the model's own at the end of a step, or before a loader's results."""
    predicts = loop is loop.trainer.predict_loop
    step = "_predict_step" if predicts else "_evaluation_step"
    end = "on_run_end" if predicts else "_store_dataloader_outputs"
    if not (hasattr(loop, step) and hasattr(loop, end)):
        raise SamplingError(
            f"Evaluation is not laid out as expected under Lightning {lightning.__version__}, so "
            "its numbers could be wrong. Use a version that lightning_sampling supports."
        )
    setattr(loop, step, partial(_watched_step, loop, watcher, step))
    setattr(loop, end, partial(_watched_end, loop, watcher, end))


def _watched_step(
    loop: Any, watcher: Watcher, name: str, batch: Any, batch_idx: int, number: int, fetcher: Any
) -> None:
    loaders = loaders_of(loop)
    loaders = [loaders[number]] if loop._combined_loader._mode == "sequential" else loaders
    with watcher.step(loaders, batch_idx, fetcher is None) as is_filler:
        drops = is_filler and name == "_predict_step"
        with _prediction_dropped(loop, number) if drops else nullcontext():
            getattr(type(loop), name)(loop, batch, batch_idx, number, fetcher)


def _watched_end(loop: Any, watcher: Watcher, name: str) -> Any:
    watcher.end_loader()
    return getattr(type(loop), name)(loop)


@contextmanager
def _prediction_dropped(loop: Any, number: int) -> Iterator[None]:
    """Hand a step's prediction to no hook, and take it out of what `predict` has collected."""
    collected = loop._predictions[number], loop.epoch_batch_indices[number]
    lengths = list(map(len, collected))
    with ExitStack() as hooks:
        for owner in (loop.trainer.lightning_module, *loop.trainer.callbacks):
            hooks.enter_context(replaced(owner, "on_predict_batch_end", None))
        yield
    for entries, length in zip(collected, lengths, strict=True):
        del entries[length:]


def guard_barrier(trainer: Trainer, will_all_come: Callable[[], bool]) -> None:
    """While the Trainer handles an exception, `save_checkpoint` must not wait for ranks that have
    none. They are in a collective of the model's, and go on waiting until this process ends."""
    barrier = trainer.strategy.barrier

    def guarded(*args: Any, **kwargs: Any) -> None:
        if not trainer.interrupted or will_all_come():
            barrier(*args, **kwargs)

    trainer.strategy.barrier = guarded  # type: ignore[method-assign]
