"""Data that is written, edited and written again between a save and a resume."""

import shutil
import warnings
from itertools import islice
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from lightning.pytorch import LightningModule, Trainer
from PIL import Image

from lightning_sampling import LanguageModelSample, SamplingDataModule

from support.data import flat, write_jsonl

FILE_KINDS = ["jsonl", "csv", "parquet", "saved", "pictures", "tokens"]
KINDS = [*FILE_KINDS, "list", "frame", "table"]


def picture(number):
    return Image.fromarray(np.array([[number // 256, number % 256]], np.uint8))


def row_of(number):
    return {"id": number, "group": number // 3, "text": f"row {number}"}


def write(kind, files, folder="set"):
    """Return a source with the rows of these ids, which are given by the names of their files."""
    shutil.rmtree(folder, ignore_errors=True)
    Path(folder).mkdir()
    rows = [row_of(number) for name in sorted(files) for number in files[name]]
    if kind in ("list", "frame", "table"):
        make = {"list": list, "frame": pd.DataFrame, "table": datasets.Dataset.from_list}[kind]
        return {"dataset": make(rows)}
    if kind == "saved":
        datasets.Dataset.from_list(rows).save_to_disk(folder)
        return {"path": folder}
    for name, numbers in files.items():
        own = list(map(row_of, numbers))
        if kind == "jsonl":
            write_jsonl(f"{folder}/{name}.jsonl", own)
        elif kind == "csv":
            pd.DataFrame(own).to_csv(f"{folder}/{name}.csv", index=False)
        elif kind == "parquet":
            pq.write_table(pa.Table.from_pylist(own), f"{folder}/{name}.parquet", 8)
        elif kind == "tokens":
            np.save(f"{folder}/{name}.npy", np.array([[n, 1] for n in numbers], np.uint16))
        else:
            for place, number in enumerate(numbers):
                picture(number).save(f"{folder}/{name}-{place:04}.png")
    return {"path": f"./{folder}"}


def id_of(row):
    if isinstance(row, LanguageModelSample):
        return int(row.tokens[0])
    if "image" in row:
        high, low = np.asarray(row["image"])[0].tolist()
        return high * 256 + low
    return int(row["input_ids"][0] if "input_ids" in row else row["id"])


def module(sources, **options):
    return SamplingDataModule(sources, 4, collate_fn=list, **options)


def read(loader, steps=None):
    return [id_of(row) for row in flat(islice(loader, steps))]


def stop(sources, steps=3, **options):
    """Return the ids that some steps train on, those of validation, and the state after them."""
    data = module(sources, **options)
    loader = data.train_dataloader()
    return read(loader, steps), read(data.val_dataloader()), loader.state_dict()


def resume(sources, state, on_mismatch="continue", **options):
    """Return a module and its training loader after loading a state."""
    data = module(sources, on_mismatch=on_mismatch, **options)
    loader = data.train_dataloader()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The mixture changed")
        loader.load_state_dict(state)
    return data, loader


def two_epochs(loader):
    return set(read(loader) + read(loader))


class Model(LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.trained, self.evaluated = [], []

    def training_step(self, batch):
        self.trained += map(id_of, batch)
        return self.weight * 0

    def validation_step(self, batch):
        self.evaluated += map(id_of, batch)

    test_step = predict_step = validation_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def trainer(**options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return Trainer(
        accelerator="cpu", enable_checkpointing=False, num_sanity_val_steps=0, **quiet, **options
    )


def fit(data, ckpt_path=None, weights_only=False, **options):
    """Train, save `a.ckpt`, and return the model."""
    running, model = trainer(**options or {"max_epochs": 1}), Model()
    running.fit(model, data, ckpt_path=ckpt_path)
    running.save_checkpoint("a.ckpt", weights_only)
    return model


def evaluate(data, stage="test", ckpt_path="a.ckpt"):
    model = Model()
    options = {} if stage == "predict" else {"verbose": False}
    getattr(trainer(), stage)(model, datamodule=data, ckpt_path=ckpt_path, **options)
    return sorted(model.evaluated)
