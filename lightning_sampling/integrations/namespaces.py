"""Base classes that both `lightning.pytorch` and `pytorch_lightning` accept as their own.

The two packages are copies of one code base, and each checks types against its own classes.
Installing `lightning` installs the other too, but not always in the same version.
"""

from typing import TYPE_CHECKING, Any

import lightning.pytorch
import pytorch_lightning
from lightning.pytorch.callbacks import GradientAccumulationScheduler

ACCUMULATION_SCHEDULERS = (
    GradientAccumulationScheduler,
    pytorch_lightning.callbacks.GradientAccumulationScheduler,
)


def namespace_of(trainer: object) -> Any:
    """Return the package that a Trainer comes from, or `lightning.pytorch` if there is none."""
    is_old = isinstance(trainer, pytorch_lightning.Trainer)
    return pytorch_lightning if is_old else lightning.pytorch


class _DefaultHook:
    """Resolves to the default hook of the package that the module's Trainer comes from.

    A Trainer takes any other code for an override, and would call it in place of the model's hook.
    """

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, module: Any, owner: type) -> Any:
        namespace = namespace_of(getattr(module, "trainer", None))
        return getattr(namespace.LightningDataModule, self._name).__get__(module, owner)


if TYPE_CHECKING:
    from lightning.pytorch import Callback as Callback
    from lightning.pytorch import LightningDataModule as LightningDataModule
else:

    class Callback(lightning.pytorch.Callback, pytorch_lightning.Callback):
        pass

    class LightningDataModule(
        lightning.pytorch.LightningDataModule, pytorch_lightning.LightningDataModule
    ):
        on_before_batch_transfer = _DefaultHook()
        transfer_batch_to_device = _DefaultHook()
        on_after_batch_transfer = _DefaultHook()
