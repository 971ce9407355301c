"""What a user feels: how long a real Trainer's step waits for its batch."""

import contextlib
import io
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.profilers import SimpleProfiler
from torch.utils.data import DataLoader

from benchmarks import corpus
from benchmarks.measure import Result, medians
from lightning_sampling import SamplingDataModule

BATCH, ROWS, STEPS, STEP_SECONDS = 64, 20_000, 150, 0.01
QUIET = dict.fromkeys(
    ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
)


class Model(LightningModule):
    """It leaves the processor free during a step, as a model on a GPU does."""

    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))

    def training_step(self, batch: Any) -> torch.Tensor:
        time.sleep(STEP_SECONDS)
        return (self.weight * batch["label"]).mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0)


def wait(make_data: Callable[[], Any]) -> float:
    """The mean, in ms, of Lightning's own timer around the next batch, once under way."""
    profiler = SimpleProfiler()
    profiler.summary = str  # type: ignore[method-assign]
    trainer = Trainer(max_steps=20 + STEPS, profiler=profiler, accelerator="cpu", **QUIET)
    with contextlib.redirect_stdout(io.StringIO()):
        trainer.fit(Model(), make_data())
    seconds = profiler.recorded_durations["[_TrainingEpochLoop].train_dataloader_next"]
    return 1000 * sum(seconds[20:]) / STEPS


def results(folder: Path, scale: int) -> Iterator[Result]:
    parts = [
        corpus.on_disk(corpus.labelled("tokens", ROWS * scale, n), folder / f"tokens{n}")
        for n in range(3)
    ]
    sources = {f"s{n}": part for n, part in enumerate(parts)}
    rows: Any = datasets.concatenate_datasets(parts).with_format("torch")
    for workers in (0, 2):
        ours, plain = medians({
            "ours": partial(wait, partial(SamplingDataModule, sources, BATCH, num_workers=workers)),
            "plain": partial(wait, partial(DataLoader, rows, BATCH, True, num_workers=workers)),
        }).values()  # fmt: skip
        work = f"A Trainer step's wait for data, {workers or 'no'} workers"
        yield Result(work, f"{ours:.2f} ms", f"DataLoader {plain:.2f} ms", plain / ours)
