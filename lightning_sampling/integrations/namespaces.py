"""Base classes that both `lightning.pytorch` and `pytorch_lightning` take for their own.

The two are copies of one code base, and each checks types against its own classes. `lightning`
installs the other, but not always in its own version.
"""

from typing import TYPE_CHECKING, Any

import lightning.pytorch
import pytorch_lightning
from lightning.pytorch.callbacks import GradientAccumulationScheduler

ACCUMULATION_SCHEDULERS = (
    GradientAccumulationScheduler,
    pytorch_lightning.callbacks.GradientAccumulationScheduler,
)


class _NotOverridden:
    """A hook as the namespace of the module's Trainer has it. A Trainer takes any other code for an
    override, and would call that in place of the model's hook."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, module: Any, owner: type) -> Any:
        is_old = isinstance(getattr(module, "trainer", None), pytorch_lightning.Trainer)
        namespace = pytorch_lightning if is_old else lightning.pytorch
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
        on_before_batch_transfer = _NotOverridden()
        transfer_batch_to_device = _NotOverridden()
        on_after_batch_transfer = _NotOverridden()
