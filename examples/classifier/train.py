"""Train the classifier: `python train.py [overrides]`."""

import hydra
import torch
from hydra.utils import instantiate
from lightning.pytorch import LightningModule, seed_everything
from omegaconf import DictConfig
from torch import Tensor, nn
from torchmetrics import Accuracy


class Classifier(LightningModule):
    def __init__(self, classes: int, lr: float) -> None:
        super().__init__()
        self.lr = lr
        self.net = nn.Sequential(
            nn.Conv2d(1, 16, 3),
            nn.BatchNorm2d(16),
            nn.ReLU(),
            nn.Conv2d(16, 32, 3),
            nn.ReLU(),
            nn.AdaptiveMaxPool2d(1),
            nn.Flatten(),
            nn.Linear(32, classes),
        )
        self.accuracy = Accuracy("multiclass", num_classes=classes)

    def training_step(self, batch: dict[str, Tensor]) -> Tensor:
        return nn.functional.cross_entropy(self.net(batch["image"]), batch["label"])

    def validation_step(self, batch: dict[str, Tensor]) -> None:
        self.accuracy.update(self.net(batch["image"]), batch["label"])
        self.log("val_accuracy", self.accuracy, prog_bar=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), self.lr)


@hydra.main(config_path="conf", config_name="train", version_base="1.3")
def main(cfg: DictConfig) -> None:
    seed_everything(cfg.seed)
    data, trainer = instantiate(cfg.data), instantiate(cfg.trainer)
    model = Classifier(len(cfg.data.classes), cfg.lr)
    trainer.fit(model, datamodule=data, ckpt_path=cfg.ckpt_path)
    print(f"Validation accuracy: {trainer.callback_metrics['val_accuracy']:.2f}")


if __name__ == "__main__":
    main()
