"""Train a language model, and log its loss by source. The demo's models build on this."""

from collections.abc import Iterable
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule
from torch import Tensor, nn
from tqdm.auto import tqdm

from lightning_sampling.errors import escape_controls
from lightning_sampling.integrations.adaptive_mixing import AdaptiveMixing
from lightning_sampling.integrations.step_mean import StepMean
from lightning_sampling.lm.batch import LanguageModelBatch
from lightning_sampling.report.metric import SourceMean


class LanguageModelTask(LightningModule):
    """The training loop of a language model. A subclass's `forward` returns a batch's logits."""

    def __init__(self, lr: float) -> None:
        super().__init__()
        self.lr = lr
        self.means = nn.ModuleDict()

    def list_fsdp_units(self) -> Iterable[nn.Module]:
        """List the modules that FSDP shards as one unit each, inner modules first."""
        raise NotImplementedError

    def losses(self, batch: LanguageModelBatch) -> tuple[Tensor, Tensor]:
        """Return a loss and a weight for each entry of the batch's origin."""
        return batch.document_losses(self(batch))

    def setup(self, stage: str) -> None:
        for name in ("train_loss", "val_loss"):
            self.means[name] = SourceMean(self._data.source_names, prefix=f"{name}/")

    def configure_callbacks(self) -> Callback:
        return StepMean()

    def configure_model(self) -> None:
        if self.device_mesh is not None:
            from torch.distributed.fsdp import FSDPModule, fully_shard

            for module in self.list_fsdp_units():
                if not isinstance(module, FSDPModule):
                    fully_shard(module, mesh=self.device_mesh["data_parallel"])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(
            [weight for weight in self.parameters() if weight.requires_grad], self.lr
        )

    def training_step(self, batch: LanguageModelBatch) -> Tensor:
        loss, weight = self._run_batch(batch, "train_loss")
        self.log("loss", loss, prog_bar=True, sync_dist=True, batch_size=int(weight))
        return loss

    def validation_step(
        self, batch: LanguageModelBatch, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._run_batch(batch, "val_loss")

    def on_train_epoch_end(self) -> None:
        self._report("train_loss")

    def on_validation_epoch_end(self) -> None:
        self._report("val_loss")

    @property
    def _data(self) -> Any:
        return self.trainer.datamodule  # type: ignore[attr-defined]

    def _run_batch(self, batch: LanguageModelBatch, name: str) -> tuple[Tensor, Tensor]:
        """Record a batch's losses under a metric's name. Return their mean and total weight."""
        losses, weights = self.losses(batch)
        self._get_metric(name).update(losses, self._data.origin, weights)
        for callback in self.trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(callback, AdaptiveMixing):
                callback.update(losses, self._data.origin, weights)
        return (losses * weights).sum() / weights.sum().clamp(min=1), weights.sum()

    def _get_metric(self, name: str) -> SourceMean:
        metric = self.means[name]
        assert isinstance(metric, SourceMean)
        return metric

    def _report(self, name: str) -> None:
        """Log and print a metric's means for the epoch that has ended, and reset the metric."""
        metric = self._get_metric(name)
        means = metric.compute()
        metric.reset()
        if not self.trainer.sanity_checking:
            # The means are over all ranks already; syncing only tells Lightning so.
            self.log_dict(means, sync_dist=True)
            shown = "  ".join(f"{key.partition('/')[2]} {mean:.3f}" for key, mean in means.items())
            if self.trainer.is_global_zero:
                tqdm.write(escape_controls(f"epoch {self.current_epoch}  {name:<10}  {shown}"))
