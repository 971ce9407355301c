"""Warns when `validate` or `test` scores a checkpoint on rows that it may have been trained on."""

from collections.abc import Mapping
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lightning_sampling.data import Data
from lightning_sampling.errors import join_names, warn
from lightning_sampling.integrations.lightning_internals import datamodule_of
from lightning_sampling.integrations.namespaces import Callback, LightningDataModule
from lightning_sampling.mixture.held_out import find_possible_leaks
from lightning_sampling.state.format import find_state


class HeldOutCheck(Callback):
    """Compares the module's held-out rows with those that the evaluated checkpoint held out."""

    def __init__(self, module: LightningDataModule, data: Data) -> None:
        self._module, self._data = module, data
        self.state: Mapping[str, Any] | None = None
        """The checkpoint's state. The module sets it too, as callbacks get no weights-only one."""

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self.state = find_state(checkpoint)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "validate":
            self._check(trainer, "val")

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._check(trainer, "test")

    def _check(self, trainer: Trainer, role: str) -> None:
        """Warn if the rows that a role holds out may be some that the checkpoint trained on."""
        is_ours = datamodule_of(trainer) is self._module
        if not (is_ours and trainer.ckpt_path and trainer.is_global_zero):
            return
        if names := find_possible_leaks(self._data.mixture, role, self.state):
            problem = (
                "are not those that it held out, so it may have been trained on them. Restore the "
                "source's name, its rows, split_seed, limit, filter and hold-outs"
                if self.state
                else "cannot be checked, since it has no lightning_sampling state. Keep the "
                "source's name, its rows and its options as they were in training"
            )
            warn(
                f"{join_names(f'sources.{name}.{role}_split' for name in names)}: the rows held "
                f"out for {trainer.ckpt_path} {problem}, or evaluate a named split."
            )
