"""Base classes that both `lightning.pytorch` and `pytorch_lightning` take for their own.

The two are copies of one code base, and each checks types against its own classes. `lightning`
installs the other.
"""

from typing import TYPE_CHECKING

import lightning.pytorch
import pytorch_lightning
from lightning.pytorch.callbacks import GradientAccumulationScheduler

ACCUMULATION_SCHEDULERS = (
    GradientAccumulationScheduler,
    pytorch_lightning.callbacks.GradientAccumulationScheduler,
)

if TYPE_CHECKING:
    from lightning.pytorch import Callback as Callback
    from lightning.pytorch import LightningDataModule as LightningDataModule
else:

    class Callback(lightning.pytorch.Callback, pytorch_lightning.Callback):
        pass

    class LightningDataModule(
        lightning.pytorch.LightningDataModule, pytorch_lightning.LightningDataModule
    ):
        pass
