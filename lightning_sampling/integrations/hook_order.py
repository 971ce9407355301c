"""Run the model's hook before a callback saves a checkpoint in the same hook.

Lightning calls the callbacks first, and a resume does not call the hook again. A `reweight` in the
model's own `on_train_batch_end` would therefore be missing from that step's checkpoint.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lightning_sampling.integrations.namespaces import Callback
from lightning_sampling.integrations.patching import replaced


class BeforeCallbacks(Callback):
    """Wraps `save_checkpoint` while the callbacks run, so that it calls the model's hook first."""

    def __init__(self) -> None:
        self._saving = ExitStack()
        self._has_run: str | None = None
        """The name of the hook that was called early."""

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any) -> None:
        self._begin(trainer, "on_train_batch_end", args)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._begin(trainer, "on_validation_end", ())

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._begin(trainer, "on_train_epoch_end", ())

    def on_exception(self, *_: Any, **__: Any) -> None:
        self._saving.close()
        self._has_run = None

    def end(self, model: LightningModule) -> None:
        """Unwrap `save_checkpoint`. If it has called the model's hook, skip Lightning's call."""
        self._saving.close()
        if self._has_run:
            once = ExitStack()
            once.enter_context(replaced(model, self._has_run, lambda *_: once.close()))
        self._has_run = None

    def _begin(self, trainer: Trainer, hook: str, args: tuple[Any, ...]) -> None:
        if trainer.state.fn != "fit":
            return
        save = partial(self._save, trainer.lightning_module, hook, args, trainer.save_checkpoint)
        self._saving.enter_context(replaced(trainer, "save_checkpoint", save))

    def _save(
        self,
        model: LightningModule,
        hook: str,
        args: tuple[Any, ...],
        save: Callable[..., None],
        /,
        *save_args: Any,
        **options: Any,
    ) -> None:
        self._saving.close()
        self._has_run = hook
        getattr(model, hook)(*args)
        save(*save_args, **options)


class AfterCallbacks(Callback):
    """Comes after the user's callbacks, and tells `BeforeCallbacks` that they have run."""

    def __init__(self, before: BeforeCallbacks) -> None:
        self._before = before

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        self._before.end(pl_module)

    on_validation_end = on_train_epoch_end = on_train_batch_end
