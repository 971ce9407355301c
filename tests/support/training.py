"""A real Trainer, a model that records what it is fed, and the every-step resume check."""

from functools import cache
from pathlib import Path

import lightning.pytorch
import pytorch_lightning
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.loggers import Logger

from lightning_sampling import SourceMean
from lightning_sampling.integrations.namespaces import Callback

# Each new Trainer would search all installed packages for callbacks, a fifth of a short `fit`.
for namespace in (lightning.pytorch, pytorch_lightning):
    connector = namespace.trainer.connectors.callback_connector
    connector._load_external_callbacks = cache(connector._load_external_callbacks)


class Recording:
    """Its weights depend on every sample and on their order."""

    def __init__(self, scheduled=False):
        super().__init__()
        torch.manual_seed(0)
        self.net = torch.nn.Sequential(torch.nn.Linear(2, 4), torch.nn.Linear(4, 2))
        self.scheduled = scheduled
        self.steps, self.evaluated = [], []

    def configure_model(self):
        if self.device_mesh is None:
            return
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor import parallel

        if self.device_mesh["tensor_parallel"].size() > 1:
            plan = {"0": parallel.ColwiseParallel(), "1": parallel.RowwiseParallel()}
            parallel.parallelize_module(self.net, self.device_mesh["tensor_parallel"], plan)
        for layer in self.net:
            fully_shard(layer, mesh=self.device_mesh["data_parallel"])

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.05, momentum=0.5)
        if not self.scheduled:
            return optimizer
        steps = self.trainer.estimated_stepping_batches
        scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, steps)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def forward(self, batch):
        values = next(iter(batch.values())).double().reshape(-1).float()
        return (self.net(torch.stack([values.sin(), values.cos()], 1)) - 1).square().mean()

    def training_step(self, batch, batch_idx):
        origin = self.trainer.datamodule.origin
        self.steps.append(
            {
                "at": (self.current_epoch, batch_idx, self.global_step),
                "origin": list(zip(origin.sources, origin.rows, strict=True)),
                "values": next(iter(batch.values())).tolist(),
            }
        )
        self.log("step_seen", float(self.global_step))
        return self(batch)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self(batch)
        self.evaluated.append(self.trainer.datamodule.origin)


class Recorder(Recording, LightningModule):
    pass


class Evaluator(Recorder):
    def __init__(self, names):
        super().__init__()
        self.mean = SourceMean(names)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        super().validation_step(batch, batch_idx)
        self.mean.update(batch["id"].float(), self.trainer.datamodule.origin)

    def on_validation_epoch_end(self):
        self.means = {name: mean.item() for name, mean in self.mean.compute().items()}
        self.mean.reset()

    test_step, on_test_epoch_end = validation_step, on_validation_epoch_end

    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        fillers = self.trainer.datamodule.origin.is_filler
        return [row for row, skip in zip(batch["id"].tolist(), fillers, strict=True) if not skip]


class ListLogger(Logger):
    name, version = "list", 0

    def __init__(self):
        super().__init__()
        self.logged, self.params = [], {}

    def log_metrics(self, metrics, step=None):
        self.logged += [(step, metrics["step_seen"])] if "step_seen" in metrics else []

    def log_hyperparams(self, params):
        self.params.update(params)


def trainer(trainer_class=Trainer, **options):
    quiet = {
        "accelerator": "cpu",
        "logger": ListLogger(),
        "log_every_n_steps": 1,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return trainer_class(**quiet | options)


def fit(data, model=None, ckpt_path=None, **options):
    model = model or Recorder()
    trainer(**options).fit(model, datamodule=data, ckpt_path=ckpt_path)
    return model


def weights(model):
    tensors = [tensor.detach() for tensor in model.parameters()]
    whole = [
        tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor for tensor in tensors
    ]
    return torch.cat([tensor.reshape(-1) for tensor in whole]).tolist()


class SaveEveryBatch(Callback):
    def __init__(self):
        self.saved = []

    def on_train_batch_end(self, trainer, model, *_):
        path = f"after-{len(model.steps)}.ckpt"
        trainer.save_checkpoint(path)
        self.saved.append((path, trainer.global_step))


def check_every_resume(make_data, make_model=Recorder, strategy=lambda: "auto", **options):
    """Checkpoint after every batch of one run, and check that each resume finishes as it did."""
    options = {"max_epochs": 2, **options}
    saver = SaveEveryBatch()
    whole = fit(make_data(), make_model(), callbacks=[saver], strategy=strategy(), **options)
    logged, final = whole.trainer.logger.logged, weights(whole)
    assert len(saver.saved) == len(whole.steps) > 1
    for path, global_step in saver.saved:
        if not global_step and Path(path).is_dir():
            continue  # PyTorch cannot load a sharded optimizer that has never stepped.
        resumed = fit(make_data(), make_model(), path, strategy=strategy(), **options)
        # Batches whose gradients were still being accumulated are run again.
        expected = [step for step in whole.steps if step["at"][2] >= global_step]
        assert resumed.steps == expected, path
        assert resumed.trainer.logger.logged == [
            entry for entry in logged if entry[1] >= global_step
        ]
        assert weights(resumed) == final, path
    return whole.steps
