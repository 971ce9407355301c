"""The smallest model to try a config on: it fits `y = slope * x`."""

import torch
from lightning.pytorch import LightningModule
from torch import Tensor


class Line(LightningModule):
    """Learns from batches with the columns `x` and `y`."""

    def __init__(self) -> None:
        super().__init__()
        self.slope = torch.nn.Parameter(torch.zeros(()))

    def training_step(self, batch: dict[str, Tensor]) -> Tensor:
        return (self.slope * batch["x"] - batch["y"]).square().mean()

    def validation_step(self, batch: dict[str, Tensor]) -> None:
        self.log("val_loss", self.training_step(batch), batch_size=len(batch["x"]), prog_bar=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.001)
