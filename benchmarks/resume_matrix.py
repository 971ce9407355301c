"""How many of 128 ordinary stop-and-resume scenarios end exactly as an unbroken run does.

    python -m benchmarks.resume_matrix

A scenario is exact if the steps before the checkpoint and those after the resume together have the
unbroken run's samples, epochs, `batch_idx`, validations and ends of epochs, and the final weights
are the same. Where there is validation, a plateau scheduler follows it.
"""

import contextlib
import io
import itertools
import logging
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from torch.utils.data import DataLoader, DistributedSampler

from lightning_sampling import SamplingDataModule

ROWS, BATCH, STEPS, EPOCHS = 24, 4, 6, 3
KINDS = (
    "epoch end",
    "every_n_train_steps, mid-epoch",
    "every_n_train_steps, last batch",
    "last.ckpt after max_steps",
    "save_checkpoint after max_steps",
    "after mid-epoch validation",
    "after validation on the last batch",
    "on an exception",
)


@dataclass(frozen=True)
class Scenario:
    kind: str
    workers: int
    validates: bool
    by_steps: bool
    scheduled: bool


SCENARIOS = [
    Scenario(*choices) for choices in itertools.product(KINDS, (0, 2), *[(False, True)] * 3)
]


class Model(LightningModule):
    def __init__(self, scenario: Scenario, fails_at: int | None = None) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.scenario, self.fails_at = scenario, fails_at
        self.events: list[tuple[Any, ...]] = []

    def training_step(self, batch: torch.Tensor, batch_idx: int) -> torch.Tensor:
        if self.global_step == self.fails_at:
            raise InterruptedError
        self.events.append((self.current_epoch, batch_idx, batch.tolist()))
        return (self.weight - batch.float().sin()).square().mean()

    def validation_step(self, batch: torch.Tensor) -> None:
        self.log("stalled", 1.0)

    def on_validation_epoch_end(self) -> None:
        self.events.append(("validation", self.global_step))

    def on_train_epoch_end(self) -> None:
        # Lightning also calls this where `max_steps` cuts an epoch short.
        if self.global_step % STEPS == 0:
            self.events.append(("epoch end", self.global_step))

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["events"] = list(self.events)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.events = list(checkpoint["events"])

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.SGD(self.parameters(), 0.1, momentum=0.5)
        schedulers: list[dict[str, Any]] = []
        if self.scenario.validates:
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
            schedulers.append({"scheduler": plateau, "monitor": "stalled"})
        if self.scenario.scheduled:
            # Reading this makes Lightning build the loader early. A run that stops at `max_steps`
            # must have the same schedule as the others, so the figure itself is not used.
            assert self.trainer.estimated_stepping_batches
            linear = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, STEPS * EPOCHS)
            schedulers.append({"scheduler": linear, "interval": "step"})
        return [optimizer], schedulers


class Stock(LightningDataModule):
    def __init__(self, workers: int, loader: Any = DataLoader) -> None:
        super().__init__()
        self.workers, self.loader = workers, loader

    def train_dataloader(self) -> Any:
        rows: Any = range(ROWS)
        sampler: Any = DistributedSampler(rows, num_replicas=1, rank=0)
        return self.loader(rows, BATCH, sampler=sampler, num_workers=self.workers)

    def val_dataloader(self) -> Any:
        return DataLoader(torch.arange(BATCH), BATCH)


def ours(workers: int) -> LightningDataModule:
    source = {"dataset": range(ROWS + BATCH), "val_split": BATCH}
    return SamplingDataModule({"rows": source}, BATCH, num_workers=workers)


def torchdata(workers: int) -> LightningDataModule:
    from torchdata.stateful_dataloader import StatefulDataLoader

    return Stock(workers, StatefulDataLoader)


def is_exact(scenario: Scenario, make_data: Callable[[int], LightningDataModule]) -> bool:
    kind = scenario.kind
    options: dict[str, Any] = {
        "accelerator": "cpu",
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "num_sanity_val_steps": 0,
        "limit_val_batches": 1.0 if scenario.validates or "validation" in kind else 0,
        "val_check_interval": 2 if kind == "after mid-epoch validation" else 1.0,
        **({"max_steps": STEPS * EPOCHS} if scenario.by_steps else {"max_epochs": EPOCHS}),
    }

    def fit(model: Model, path: str | None = None, **extra: Any) -> Trainer:
        trainer = Trainer(**options | extra)
        with contextlib.suppress(InterruptedError), contextlib.redirect_stdout(io.StringIO()):
            trainer.fit(model, datamodule=make_data(scenario.workers), ckpt_path=path)
        return trainer

    at_epoch_end = kind == "epoch end" or "last batch" in kind
    stop = 2 * STEPS if at_epoch_end else STEPS + 2
    whole, resumed = Model(scenario), Model(scenario)
    first = Model(scenario, stop if kind == "on an exception" else None)
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/step={stop}.ckpt"
        saving: dict[str, Any] = {"dirpath": folder, "filename": "{step}", "save_top_k": -1}
        if kind == "on an exception":
            fit(
                first,
                callbacks=[OnExceptionCheckpoint(folder, f"step={stop}")],
                enable_checkpointing=True,
            )
        elif kind == "save_checkpoint after max_steps":
            fit(first, max_steps=stop).save_checkpoint(path)
        else:
            saving["every_n_train_steps"] = 2 if kind.startswith("every_n") else None
            saving["save_on_train_epoch_end"] = "validation" not in kind
            stopping = {}
            if kind == "last.ckpt after max_steps":
                path, saving["save_last"], stopping = (
                    f"{folder}/last.ckpt",
                    True,
                    {"max_steps": stop},
                )
            fit(first, callbacks=[ModelCheckpoint(**saving)], enable_checkpointing=True, **stopping)
        fit(whole)
        try:
            fit(resumed, path)
        except MisconfigurationException:
            return False  # The scheduler's metric is missing, since its validation was skipped.
    return resumed.events == whole.events and bool(resumed.weight == whole.weight)


def main() -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    contenders = {
        "DistributedSampler": Stock,
        "StatefulDataLoader": torchdata,
        "lightning_sampling": ours,
    }
    print(f"| checkpoint | {' | '.join(contenders)} |\n|---|---:|---:|---:|")
    totals = [0] * len(contenders)
    for kind in KINDS:
        of_kind = [scenario for scenario in SCENARIOS if scenario.kind == kind]
        exact = [
            sum(is_exact(scenario, make) for scenario in of_kind) for make in contenders.values()
        ]
        totals = [total + count for total, count in zip(totals, exact, strict=True)]
        print(f"| {kind} | {' | '.join(map(str, exact))} |", flush=True)
    print(f"| **of {len(SCENARIOS)}** | {' | '.join(f'**{total}**' for total in totals)} |")


if __name__ == "__main__":
    main()
