"""Everything that reads or changes Lightning's private attributes.

Lightning has no public way to start an epoch at a given batch, to change an epoch's length, or to
correct what `self.log` has collected. This module does those things, and no other module touches a
private attribute of Lightning's. `check_layout` looks for each attribute that is used here before a
run starts, so a version that has moved one stops with a clear error. `make test-oldest` runs the
tests on the oldest version that we support.
"""

import importlib
import os
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Protocol, TypedDict

import lightning
import torch
from lightning.pytorch import Callback, Trainer
from torch import Tensor

from lightning_sampling.errors import SamplingError, join_names
from lightning_sampling.integrations.namespaces import ACCUMULATION_SCHEDULERS, namespace_of
from lightning_sampling.integrations.patching import replace_attribute
from lightning_sampling.state.format import LEFT_TO_TRAINER, is_state

# The layout that we rely on

EXPECTED_ATTRIBUTES = {
    "trainer": "_logger_connector _results callbacks datamodule",
    "logger connector": "_callback_metrics epoch_end_reached on_epoch_end",
    "fit loop": (
        "_can_stop_early _combined_loader _data_fetcher _data_source _restarting epoch_progress "
        "max_batches on_advance_end on_run_end on_run_start reset run setup_data"
    ),
    "epoch loop": (
        "_batches_that_stepped _results _should_accumulate _should_check_val_epoch "
        "_should_check_val_fx advance batch_progress on_advance_end reset reset_restart_stage "
        "restarting update_lr_schedulers"
    ),
    "evaluation loop": (
        "_combined_loader _data_source _evaluation_step _results _store_dataloader_outputs"
    ),
    "prediction loop": (
        "_combined_loader _data_source _predict_step _predictions _results epoch_batch_indices "
        "on_run_end"
    ),
    "data source": "dataloader",
    "combined loader": "_mode flattened limits",
    "fetcher": "_combined_loader done fetched length",
    "results": "batch_size log metrics valid_items",
    "result": "_forward_cache cumulated_batch_size is_tensor meta reset value",
    "result's options": (
        "add_dataloader_idx fx is_mean_reduction logger metric_attribute name on_epoch on_step "
        "prog_bar reduce_fx sync"
    ),
    "result's sync": "fn group rank_zero_only should",
}

_checked_trainer_classes: set[type] = set()


def check_layout(trainer: Trainer) -> None:
    """Raise unless Lightning has every attribute that this module uses."""
    if type(trainer) in _checked_trainer_classes:
        return
    try:
        missing = [
            f"{name} of the {title}"
            for title, example in _make_examples(trainer).items()
            for name in EXPECTED_ATTRIBUTES[title].split()
            if name not in dir(example)
        ]
    except (AttributeError, ImportError, TypeError) as error:
        raise _layout_error(f"The Trainer ({error})") from error
    if missing:
        raise _layout_error(f"The Trainer, which lacks {join_names(missing)},")
    _checked_trainer_classes.add(type(trainer))


def _make_examples(trainer: Trainer) -> dict[str, Any]:
    """Return one object of each kind. Those that exist only during a run are made afresh."""
    package = namespace_of(trainer).__name__
    results = type(training_results(trainer))(training=True)
    results.log("training_step", "example", torch.zeros(()), batch_size=1)
    (result,) = results.values()
    return {
        "trainer": trainer,
        "logger connector": trainer._logger_connector,
        "fit loop": trainer.fit_loop,
        "epoch loop": trainer.fit_loop.epoch_loop,
        "evaluation loop": trainer.validate_loop,
        "prediction loop": trainer.predict_loop,
        "data source": trainer.fit_loop._data_source,
        "combined loader": importlib.import_module(f"{package}.utilities").CombinedLoader([[]]),
        "fetcher": importlib.import_module(f"{package}.loops.fetchers")._PrefetchDataFetcher(),
        "results": results,
        "result": result,
        "result's options": result.meta,
        "result's sync": result.meta.sync,
    }


def _layout_error(subject: str, more_advice: str = "") -> SamplingError:
    return SamplingError(
        f"{subject} is not laid out as expected under Lightning {lightning.__version__}, so a "
        "resume or a metric could be wrong. Use a version that lightning_sampling supports"
        f"{more_advice}."
    )


# The Trainer's callbacks, module and loaders


def callbacks_of(trainer: Trainer) -> list[Callback]:
    return getattr(trainer, "callbacks", [])


def set_callbacks(trainer: Trainer, callbacks: list[Callback]) -> None:
    trainer.callbacks = callbacks  # type: ignore[attr-defined]


def datamodule_of(trainer: Trainer) -> Any:
    return trainer.datamodule  # type: ignore[attr-defined]


def train_loaders(trainer: Trainer) -> list[Any]:
    """Return the training loaders, or none if Lightning is about to ask for them again."""
    return loaders_of(trainer.fit_loop)


def running_train_loaders(trainer: Trainer) -> list[Any]:
    """Return the loaders of the running epoch, even if Lightning is about to ask for new ones."""
    fetcher = trainer.fit_loop._data_fetcher
    return list(fetcher.combined_loader.flattened) if fetcher else []


def loaders_of(loop: Any) -> list[Any]:
    """Return the loaders that one of Lightning's loops goes through. Any other object has none."""
    kind = type(loop).__name__
    if kind == "_TrainingEpochLoop":
        return train_loaders(loop.trainer)
    if kind not in ("_FitLoop", "_EvaluationLoop", "_PredictionLoop"):
        return []
    return [] if loop._combined_loader is None else list(loop._combined_loader.flattened)


def is_fabric_loader(value: object) -> bool:
    """Return whether a value is the wrapper that `fabric.setup_dataloaders` returns."""
    # Each of Lightning's namespaces has its own class of this name.
    return type(value).__name__ == "_FabricDataLoader"


def evaluation_loops(trainer: Trainer) -> list[Any]:
    """Return the loops that validate within `fit`, and that validate, test and predict."""
    loops: list[Any] = [trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop]
    return [*loops, trainer.test_loop, trainer.predict_loop]


def transform_hook_loaders(trainer: Trainer, transform: Callable[[Any], Any]) -> None:
    """Pass what each loader hook returns through a function, before Lightning looks at it."""
    for loop in (trainer.fit_loop, *evaluation_loops(trainer)):
        source: Any = loop._data_source
        source.dataloader = partial(_call_loader_hook, source, transform)


def _call_loader_hook(source: Any, transform: Callable[[Any], Any]) -> Any:
    return transform(type(source).dataloader(source))


def reload_train_loader(trainer: Trainer) -> None:
    """Have Lightning ask for the training loader again, and so read its length again."""
    trainer.fit_loop._combined_loader = None


def reload_validation_loader(trainer: Trainer) -> None:
    """Have Lightning ask for the validation loaders again, before it next validates in `fit`."""
    trainer.fit_loop.epoch_loop.val_loop._combined_loader = None


# The length of an epoch and of a run


def set_epoch_length(trainer: Trainer, batches: int, expected: int | None = None) -> None:
    """Change the running epoch's length in each place where Lightning has cached it.

    Args:
        expected: The length after the stages that are to come in this epoch. It only spaces the
            validations. An epoch that ended by it would lose rows if a stage came later than that.
    """
    loop: Any = trainer.fit_loop
    loop.max_batches = batches
    # The list is changed in place, since the combined loader's iterators hold it too.
    loop._combined_loader.limits[:] = [batches]
    fetcher = loop._data_fetcher
    fetcher.length, fetcher.done = batches, fetcher.fetched >= batches
    if isinstance(trainer.val_check_interval, float) and trainer.val_check_batch:
        interval = trainer.val_check_interval
        spaced = expected if expected and interval < 1 else batches
        trainer.val_check_batch = max(int(spaced * interval), 1)


def is_starting_epoch(trainer: Trainer, loader: object) -> bool:
    """Return whether an epoch is about to run on this loader alone, whose length has been read."""
    fetcher = trainer.fit_loop._data_fetcher
    return train_loaders(trainer) == [loader] and bool(fetcher and fetcher.length)


def override_step_estimate(trainer: Trainer, estimate: Callable[[Trainer], int | None]) -> None:
    """Have `estimated_stepping_batches` give what `estimate` returns, unless that is None.

    Lightning has no hook for the estimate, and a property cannot be replaced on one object. So it
    is wrapped on the class, once, and other Trainers get Lightning's own answer through it.
    """
    trainer_class = namespace_of(trainer).Trainer
    original = trainer_class.estimated_stepping_batches
    if original.fget.__module__ == __name__:
        return

    def estimated_stepping_batches(trainer: Trainer) -> Any:
        # Lightning's own property also loads the loader, which a model may rely on.
        usual = original.fget(trainer)
        ours = estimate(trainer)
        return usual if ours is None else ours

    wrapped = property(estimated_stepping_batches, doc=original.__doc__)
    trainer_class.estimated_stepping_batches = wrapped


# The fit loop's counters

_EPOCHS = "epoch_progress"
_BATCHES = "epoch_loop.batch_progress"
_EPOCH_LOOP = "epoch_loop.state_dict"
_PROGRESS_KEYS = {"ready", "started", "processed", "completed"}


class Counters(NamedTuple):
    """Lightning's running totals, as they stand between two optimizer steps."""

    batches: int
    logger_step: int


def read_counters(trainer: Trainer, *, inside_step: bool = False) -> Counters:
    """Return the counters. With `inside_step`, the step whose hooks are running is counted too."""
    loop = trainer.fit_loop.epoch_loop
    # Lightning counts a step for the logger only after that step's hooks and validation.
    return Counters(loop.batch_progress.total.ready, loop._batches_that_stepped + inside_step)


def batches_in_epoch(trainer: Trainer) -> int:
    """Return how many batches the running epoch has begun."""
    return trainer.fit_loop.epoch_loop.batch_progress.current.ready


def saved_fit_loop(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """Return the state of the fit loop in a checkpoint, after checking its layout."""
    loop: dict[str, Any] = checkpoint.get("loops", {}).get("fit_loop")
    _check_saved_loop(loop)
    return loop


def _check_saved_loop(loop: dict[str, Any]) -> None:
    try:
        spans = [loop[key][span] for key in (_EPOCHS, _BATCHES) for span in ("total", "current")]
        is_known = (
            all(set(span) == _PROGRESS_KEYS for span in spans)
            and "is_last_batch" in loop[_BATCHES]
            and "_batches_that_stepped" in loop[_EPOCH_LOOP]
        )
    except (KeyError, TypeError):
        is_known = False
    if not is_known:
        raise _layout_error("The fit loop's state", ", and a checkpoint that a Trainer wrote")


def epochs_begun(loop: dict[str, Any]) -> int:
    """Return how many epochs a saved fit loop has begun."""
    return int(loop[_EPOCHS]["total"]["ready"])


def rewrite_saved_loop(
    loop: dict[str, Any], epoch: int, is_begun: bool, counters: Counters | None
) -> None:
    """Make a saved fit loop stand between two batches of an epoch, or just before that epoch.

    Left alone, Lightning takes a stop at `max_steps` for a finished epoch, and its counters differ
    with the hook that saved them. Without `counters`, the saved totals stay.
    """
    batches, epoch_loop = loop[_BATCHES], loop[_EPOCH_LOOP]
    if counters is None:
        counters = Counters(batches["total"]["processed"], epoch_loop["_batches_that_stepped"])
    begun = epoch + is_begun
    for span in ("total", "current"):
        loop[_EPOCHS][span].update(ready=begun, started=begun, processed=epoch, completed=epoch)
    batches["total"].update(dict.fromkeys(_PROGRESS_KEYS, counters.batches))
    batches["current"].update(dict.fromkeys(_PROGRESS_KEYS, 0))
    batches["is_last_batch"] = False
    epoch_loop["_batches_that_stepped"] = counters.logger_step
    # Our position comes through the module, and not the loader. Other loaders keep their states.
    saved_loaders = loop.get("state_dict", {}).pop("combined_loader", ())
    if not all(map(is_state, saved_loaders)):
        loop["state_dict"]["combined_loader"] = [
            LEFT_TO_TRAINER if is_state(each) else each for each in saved_loaders
        ]


def rewrite_live_loop(
    trainer: Trainer, epoch: int, is_begun: bool, counters: Counters | None
) -> None:
    """Do to the Trainer's own fit loop what `rewrite_saved_loop` does to a checkpoint's."""
    loop = trainer.fit_loop.state_dict()
    _check_saved_loop(loop)
    rewrite_saved_loop(loop, epoch, is_begun, counters)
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
        for callback in callbacks_of(trainer):
            if isinstance(callback, ACCUMULATION_SCHEDULERS):
                callback.on_train_epoch_start(trainer)

    loop.reset = reset_once  # type: ignore[method-assign]


# Skipping batches


class Skipper(Protocol):
    """Decides before each training batch whether some batches are skipped."""

    def apply_due(self, trainer: Trainer) -> int:
        """Apply the coming optimizer step's stages and skips, and return the batches skipped."""

    def is_validated(self, trainer: Trainer) -> bool:
        """Return whether validation has run since the last optimizer step."""

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Any) -> None: ...


def install_skipper(trainer: Trainer, skipper: Skipper) -> None:
    """Ask a skipper before each training batch is fetched, which is earlier than any hook."""
    loop: Any = trainer.fit_loop.epoch_loop
    last_trained_epoch = None

    def advance(fetcher: Any) -> None:
        nonlocal last_trained_epoch
        if skipped := skipper.apply_due(trainer):
            loop.batch_progress.current.increment_by(skipped)
            fetcher.fetched += skipped
        if not skipped or batches_in_epoch(trainer) < trainer.num_training_batches:
            last_trained_epoch = trainer.current_epoch
            type(loop).advance(loop, fetcher)
            return
        # The skip has reached the end of the epoch.
        fetcher.done = loop.batch_progress.is_last_batch = True
        loop.update_lr_schedulers("epoch", update_plateau_schedulers=False)
        if last_trained_epoch != trainer.current_epoch:
            _end_epoch_without_hooks(trainer, skipper)
            raise StopIteration
        if skipper.is_validated(trainer):
            # Early stopping would count a second validation of the same weights against them.
            raise StopIteration
        # Lightning now does what follows an epoch's last batch, and counts a step for that.
        if not loop._should_accumulate():
            loop._batches_that_stepped -= 1

    loop.advance = advance


def remove_skipper(trainer: Trainer) -> None:
    loop: Any = trainer.fit_loop.epoch_loop
    vars(loop).pop("advance", None)


def _end_epoch_without_hooks(trainer: Trainer, skipper: Skipper) -> None:
    """End an epoch that had no batch, since hooks and monitors expect its training metrics."""
    fit_loop, logging = trainer.fit_loop, trainer._logger_connector

    def end_once() -> None:
        del fit_loop.on_advance_end
        logging.epoch_end_reached()
        fit_loop.epoch_progress.increment_processed()
        skipper.on_train_epoch_end(trainer, trainer.lightning_module)
        logging.on_epoch_end()
        fit_loop.epoch_progress.increment_completed()

    fit_loop.on_advance_end = end_once  # type: ignore[method-assign]


# Work that a checkpoint interrupted


class DueWork(NamedTuple):
    """What Lightning still had to do when a checkpoint was saved, and a resume does first.

    After a batch come, in this order: any validation, the plateau schedulers that step by batch,
    the hooks of the epoch's end, and the plateau schedulers that step by epoch. A checkpoint may be
    saved before any of them. The tuple is true if any of them is still to do.
    """

    batches: int = 0
    """The number of batches that the epoch has had."""
    validation: bool = False
    step_schedulers: bool = False
    epoch_end: bool = False
    epoch_schedulers: bool = False

    def __bool__(self) -> bool:
        return self.validation or self.step_schedulers or self.epoch_end or self.epoch_schedulers


def find_due_work(trainer: Trainer, counters: Counters, is_validated: bool) -> DueWork:
    """Return what is left to do for the last optimizer step, before the next batch has begun."""
    fit_loop: Any = trainer.fit_loop
    loop, epochs = fit_loop.epoch_loop, fit_loop.epoch_progress.total
    plateaus = {each.interval for each in trainer.lr_scheduler_configs if each.reduce_on_plateau}
    is_running = epochs.ready > epochs.processed
    is_step_open = is_running and loop._batches_that_stepped < counters.logger_step
    is_ending = trainer.is_last_batch and epochs.ready > epochs.completed
    may_validate = is_step_open and not is_validated
    return DueWork(
        batches=batches_in_epoch(trainer),
        validation=may_validate and loop._should_check_val_fx(fit_loop._data_fetcher),
        step_schedulers=is_step_open and "step" in plateaus,
        # An exception may have cut the hooks of the epoch's end short.
        epoch_end=is_ending and (is_running or trainer.interrupted),
        epoch_schedulers=is_ending and "epoch" in plateaus,
    )


def call_after_train_start(trainer: Trainer, due: DueWork, function: Callable[[], None]) -> None:
    """Call a function in the coming `fit`, between its `on_train_start` hooks and its batches."""
    fit_loop, replacement = trainer.fit_loop, ExitStack()

    def on_run_start() -> None:
        replacement.close()
        fit_loop.on_run_start()
        function()

    def run() -> None:
        del fit_loop.run
        with replacement:
            replacement.enter_context(replace_attribute(fit_loop, "on_run_start", on_run_start))
            fit_loop.setup_data()
            if (due.validation or due.epoch_end) and trainer.limit_train_batches and fit_loop.done:
                # The checkpoint is of the run's last batch, and Lightning would return at once.
                fit_loop.reset()
                fit_loop.on_run_start()
                fit_loop.on_run_end()
            else:
                fit_loop.run()

    fit_loop.run = run  # type: ignore[method-assign]


def do_due_work(trainer: Trainer, due: DueWork) -> None:
    """Put the loops back to just after the checkpoint's batch, and let them go on from there."""
    fit_loop: Any = trainer.fit_loop
    loop, logger_step = fit_loop.epoch_loop, fit_loop.epoch_loop._batches_that_stepped
    fit_loop._restarting = loop.restarting = False
    loop.batch_progress.current.increment_by(due.batches)
    loop.batch_progress.is_last_batch = due.epoch_end or due.epoch_schedulers
    if loop.batch_progress.is_last_batch:
        # The loop was loaded as standing before the next epoch.
        for epochs in (fit_loop.epoch_progress.total, fit_loop.epoch_progress.current):
            epochs.processed -= 1
            epochs.completed -= 1

    if due.validation or due.step_schedulers:
        validates = due.validation and loop._should_check_val_epoch()
        loop._batches_that_stepped -= 1
        with replace_attribute(loop, "_should_check_val_fx", lambda fetcher: validates):
            loop.on_advance_end(fit_loop._data_fetcher)
        loop._batches_that_stepped = logger_step

    is_stopped = trainer.should_stop and fit_loop._can_stop_early
    is_stopped |= 0 <= trainer.max_steps <= trainer.global_step
    epochs = fit_loop.epoch_progress.total
    if due.epoch_end or (due.validation and is_stopped and epochs.ready > epochs.processed):
        fit_loop.on_advance_end()
    elif due.epoch_schedulers:
        loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)
        fit_loop.epoch_progress.increment_processed()
        fit_loop.epoch_progress.increment_completed()


def skip_validation(trainer: Trainer, until: int) -> None:
    """Skip the validations that a resume would repeat as it accumulates a step's gradients again.

    `until` is the number of the batch, counted over the run, that the last validation followed.
    """
    loop, step = trainer.fit_loop.epoch_loop, trainer.global_step

    def should_validate(fetcher: Any) -> bool:
        if trainer.global_step == step and loop.batch_progress.total.ready <= until:
            return False
        del loop._should_check_val_fx
        return loop._should_check_val_fx(fetcher)

    loop._should_check_val_fx = should_validate  # type: ignore[method-assign, assignment]


def read_monitored(trainer: Trainer, due: DueWork) -> dict[str, float]:
    """Return the numbers that schedulers and callbacks may monitor."""
    of_step = training_results(trainer).metrics(on_step=True)["callback"]
    metrics: dict[str, Any] = {**trainer._logger_connector._callback_metrics, **of_step}
    if due.epoch_schedulers and not (due.epoch_end or trainer.interrupted):
        # Reading this reduces the epoch's values, so it needs all ranks and a finished epoch.
        metrics |= trainer.callback_metrics
    return {
        name: float(value.detach())
        for name, value in metrics.items()
        if isinstance(value, Tensor) and value.numel() == 1
    }


def restore_monitored(trainer: Trainer, values: Mapping[str, float]) -> None:
    device = trainer.strategy.root_device
    tensors = {name: torch.tensor(value, device=device) for name, value in values.items()}
    trainer._logger_connector._callback_metrics.update(tensors)


def guard_barrier(trainer: Trainer, will_all_come: Callable[[], bool]) -> None:
    """Keep `save_checkpoint` after an exception from waiting for ranks that had no exception.

    Those ranks are in a collective of the model's, and go on waiting until this process ends.
    """
    barrier = trainer.strategy.barrier

    def guarded(*args: Any, **kwargs: Any) -> None:
        if not trainer.interrupted or will_all_come():
            barrier(*args, **kwargs)

    trainer.strategy.barrier = guarded  # type: ignore[method-assign]


# Evaluation and prediction steps


class Watcher(Protocol):
    """Follows the steps of a loop that validates, tests or predicts."""

    def step(
        self, loaders: list[Any], batch_idx: int, is_fetched: bool
    ) -> AbstractContextManager[bool]:
        """Surround a step and its hooks, and say whether its batch is a filler."""

    def end_loader(self) -> None:
        """Act after a loader's last step, before Lightning works out what was logged."""


def watch_evaluation(loop: Any, watcher: Watcher) -> None:
    """Have a loop call a watcher around each step and after each loader, where it has no hook."""
    if loop is loop.trainer.predict_loop:
        step, end = "_predict_step", "on_run_end"
    else:
        step, end = "_evaluation_step", "_store_dataloader_outputs"
    setattr(loop, step, partial(_run_watched_step, loop, watcher, step))
    setattr(loop, end, partial(_end_watched_loader, loop, watcher, end))


def _run_watched_step(
    loop: Any, watcher: Watcher, name: str, batch: Any, batch_idx: int, number: int, fetcher: Any
) -> None:
    loaders = loaders_of(loop)
    if loop._combined_loader._mode == "sequential":
        loaders = [loaders[number]]
    with watcher.step(loaders, batch_idx, fetcher is None) as is_filler:
        drops = is_filler and name == "_predict_step"
        with _drop_prediction(loop, number) if drops else nullcontext():
            getattr(type(loop), name)(loop, batch, batch_idx, number, fetcher)


def _end_watched_loader(loop: Any, watcher: Watcher, name: str) -> Any:
    watcher.end_loader()
    return getattr(type(loop), name)(loop)


@contextmanager
def _drop_prediction(loop: Any, number: int) -> Iterator[None]:
    """Hand a step's prediction to no hook, and take it out of what `predict` has collected."""
    collected = loop._predictions[number], loop.epoch_batch_indices[number]
    lengths = list(map(len, collected))
    with ExitStack() as hooks:
        for owner in (loop.trainer.lightning_module, *callbacks_of(loop.trainer)):
            hooks.enter_context(replace_attribute(owner, "on_predict_batch_end", None))
        yield
    for entries, length in zip(collected, lengths, strict=True):
        del entries[length:]


# What `self.log` has collected

_LOG_OPTIONS = "prog_bar", "logger", "on_step", "add_dataloader_idx"
_ALL_RANKS = "all ranks"
"""The name of the made-up hook under which the totals of all ranks are logged."""


class Total(TypedDict):
    """What the steps of an epoch have logged under one name. Checkpoints hold these."""

    name: str
    options: dict[str, Any]
    metric: str | None
    """The model's attribute, if a torchmetrics object was logged. The numbers are then unused."""
    reduction: str
    value: Any
    weight: Any
    """The value and the weight stay tensors at first, since reading one waits for its device."""
    is_double: bool


Totals = dict[str, Total]
"""Totals by the key under which Lightning keeps each logged value."""


def training_results(trainer: Trainer) -> Any:
    """Return the collection that `self.log` fills during training."""
    return trainer.fit_loop.epoch_loop._results


def results_of(loop: Any) -> Any:
    """Return the collection that `self.log` fills in a loop. The prediction loop has None."""
    return loop._results


def set_logged_batch_size(trainer: Trainer, size: int) -> None:
    """Set the batch size for this batch's `self.log` calls that give none."""
    if trainer._results is not None:
        trainer._results.batch_size = size


class LoggedResults:
    """Gives access to one loop's collection of logged values.

    Args:
        log: Is called in place of the collection's own `log`.
        reduce: Reduces a value over the ranks, in place of the strategy's function.
    """

    def __init__(
        self, results: Any, log: Callable[..., None], reduce: Callable[..., Tensor]
    ) -> None:
        self._results, self._reduce = results, reduce
        results.log = log
        for result in results.values():
            result.meta.sync = replace(result.meta.sync, fn=reduce)

    @property
    def batch_size(self) -> int | None:
        """The batch size that Lightning has found for the running step, if it has one yet."""
        return self._results.batch_size  # type: ignore[no-any-return]

    def log(self, hook: str, name: str, value: Any, options: Mapping[str, Any]) -> None:
        """Log a value as Lightning would, but with our reduction over the ranks."""
        options = {**options, "sync_dist_fn": self._reduce}
        type(self._results).log(self._results, hook, name, value, **options)

    def hide_step_values(self) -> None:
        """Give the logger no value for the running step, unless the ranks have synced it."""
        for result in self._results.values():
            if not (result.is_tensor and result.meta.sync.should):
                result._forward_cache = None

    def totals(self) -> Totals:
        """Return what this rank's steps have logged for the epoch."""
        return {key: _total_of(result) for key, result in self._epoch_results().items()}

    def replace_totals(self, totals: Totals, values: Mapping[str, Any]) -> None:
        """Have Lightning report `values`, by the keys of `totals`, in place of this rank's own."""
        results, own = self._results, self._epoch_results()
        for result in own.values():
            if result.is_tensor:
                result.reset()
        for key in [key for key in results if key.startswith(_ALL_RANKS)]:
            del results[key]
        for key, value in values.items():
            if key in own and not own[key].is_tensor:
                continue  # A torchmetrics object that this rank has logged syncs itself.
            # The value is synced by a function that does nothing, so that Lightning does not warn.
            options = totals[key]["options"] | {"reduce_fx": "sum", "sync_dist": True}
            type(results).log(results, f"{_ALL_RANKS} {key}", totals[key]["name"], value, **options)

    def _epoch_results(self) -> dict[str, Any]:
        """Return the results that steps add up over an epoch, and that concern all ranks."""
        return {
            key: result
            for key, result in self._results.valid_items()
            if result.meta.on_epoch and _is_step_hook(result.meta.fx)
            if not result.meta.sync.rank_zero_only and result.meta.sync.group is None
        }


def _is_step_hook(hook: str) -> bool:
    """Return whether a hook runs for each batch, and not at the start or end of a loop."""
    is_at_edge = hook.partition(".")[0].endswith(("_start", "_end")) and "_batch_" not in hook
    return not (is_at_edge or hook.startswith(_ALL_RANKS))


def _total_of(result: Any) -> Total:
    meta, is_tensor = result.meta, result.is_tensor
    is_mean = is_tensor and meta.is_mean_reduction
    return {
        "name": meta.name,
        "options": {option: getattr(meta, option) for option in _LOG_OPTIONS},
        "metric": None if is_tensor else meta.metric_attribute,
        "reduction": meta.reduce_fx.__name__,
        "value": result.value.detach() if is_tensor else 0.0,
        "weight": result.cumulated_batch_size if is_mean else float(is_tensor),
        "is_double": is_tensor and result.value.dtype == torch.float64,
    }


def peek_at_checkpoint(trainer: Trainer) -> Mapping[str, Any]:
    """Return the checkpoint that a Trainer has loaded, without its weights where it can."""
    path = str(trainer.ckpt_path)
    # FSDP and tensor parallelism keep all but the weights in one file of a folder.
    local = os.path.join(path, "meta.pt") if os.path.isdir(path) else path
    if zipfile.is_zipfile(local):
        # The Trainer has just unpickled the same file.
        return dict(torch.load(local, "cpu", weights_only=False, mmap=True))
    return {} if os.path.isdir(path) else trainer.strategy.checkpoint_io.load_checkpoint(path)
