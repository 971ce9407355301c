"""Runs the model's hook before a callback saves a checkpoint in the same hook.

Lightning calls the callbacks first, and a resume does not call the hook again. A `reweight` in the
model's own `on_train_batch_end` would therefore be missing from that step's checkpoint.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lightning_sampling.integrations.namespaces import Callback
from lightning_sampling.integrations.patching import replace_attribute


class BeforeCallbacks(Callback):
    """Wraps `save_checkpoint` while the callbacks run, so that it calls the model's hook first."""

    def __init__(self) -> None:
        self._replacement = ExitStack()
        self._called_hook: str | None = None
        """The name of the model's hook, if a save has called it early."""

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any) -> None:
        self._wrap_save(trainer, "on_train_batch_end", args)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._wrap_save(trainer, "on_validation_end", ())

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._wrap_save(trainer, "on_train_epoch_end", ())

    def on_exception(self, *_: Any, **__: Any) -> None:
        self._replacement.close()
        self._called_hook = None

    def unwrap_save(self, model: LightningModule) -> None:
        """Unwrap `save_checkpoint`. If it has called the model's hook, skip Lightning's call."""
        self._replacement.close()
        if self._called_hook:
            once = ExitStack()
            once.enter_context(replace_attribute(model, self._called_hook, lambda *_: once.close()))
        self._called_hook = None

    def _wrap_save(self, trainer: Trainer, hook: str, args: tuple[Any, ...]) -> None:
        if trainer.state.fn != "fit":
            return
        save = partial(
            self._call_hook_and_save, trainer.lightning_module, hook, args, trainer.save_checkpoint
        )
        self._replacement.enter_context(replace_attribute(trainer, "save_checkpoint", save))

    def _call_hook_and_save(
        self,
        model: LightningModule,
        hook: str,
        args: tuple[Any, ...],
        save: Callable[..., None],
        /,
        *save_args: Any,
        **options: Any,
    ) -> None:
        self._replacement.close()
        self._called_hook = hook
        getattr(model, hook)(*args)
        save(*save_args, **options)


class AfterCallbacks(Callback):
    """Comes after the user's callbacks, and tells `BeforeCallbacks` that they have run."""

    def __init__(self, before: BeforeCallbacks) -> None:
        self._before = before

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        self._before.unwrap_save(pl_module)

    on_validation_end = on_train_epoch_end = on_train_batch_end
