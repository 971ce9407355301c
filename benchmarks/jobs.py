"""Whole jobs as users run them, from their files and an empty cache to the end of their epochs."""

import contextlib
import io
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import torch
from lightning.pytorch import LightningModule, Trainer
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM
from trl import SFTConfig, SFTTrainer

from benchmarks import corpus, tokenizing
from benchmarks.measure import Result, against_quickest, medians, seconds_of
from benchmarks.waiting import QUIET
from lightning_sampling import SamplingDataModule

PICTURES, CLASSES, CHATS, EPOCHS = 300, 10, 1200, 2
AUGMENT = transforms.Compose(
    [
        transforms.RandomResizedCrop(224),
        transforms.RandomHorizontalFlip(),
        transforms.ToTensor(),
        transforms.Normalize([0.5] * 3, [0.25] * 3),
    ]
)


class Classifier(LightningModule):
    """It does next to nothing, as a model on a GPU leaves the processor free."""

    def __init__(self) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(3, CLASSES)

    def training_step(self, batch: Any) -> torch.Tensor:
        images, labels = (batch["image"], batch["label"]) if isinstance(batch, dict) else batch
        return torch.nn.functional.cross_entropy(self.layer(images[:, :, 0, 0]), labels)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0)


def write_pictures(folder: Path, count: int) -> None:
    """Write pictures of the size of ImageNet's, with about as much detail."""
    generator = np.random.default_rng(0)
    for number in range(count):
        (own := folder / f"class{number % CLASSES}").mkdir(parents=True, exist_ok=True)
        coarse = Image.fromarray(generator.integers(0, 256, (75, 100, 3), np.uint8))
        coarse.resize((500, 375), Image.Resampling.BILINEAR).save(own / f"{number}.jpg", quality=90)


def augment(row: dict[str, Any]) -> dict[str, Any]:
    return row | {"image": AUGMENT(row["image"])}


def fit_pictures(folder: Path, is_ours: bool) -> None:
    data: Any
    if is_ours:
        source = {"path": str(folder), "train_transform": augment}
        data = SamplingDataModule({"a": source}, 32, num_workers=2)
    else:
        data = DataLoader(ImageFolder(folder, AUGMENT), 32, shuffle=True, num_workers=2)
    with contextlib.redirect_stdout(io.StringIO()):
        Trainer(max_epochs=EPOCHS, accelerator="cpu", **QUIET).fit(Classifier(), data)


def fine_tune(path: Path, is_ours: bool) -> float:
    """Return the CPU time of tokenizing, packing and giving out some chats. No model runs."""
    tokenizer, rows = AutoTokenizer.from_pretrained(tokenizing.MODEL), datasets.load_from_disk(path)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=1, **sizes))
    datasets.disable_caching()

    def ours() -> Any:
        lm = {"tokenizer": tokenizer, "max_length": 2048, "packing": "best_fit"}
        return SamplingDataModule(
            {"a": rows}, 8, lm=lm | {"overflow": "truncate"}
        ).train_dataloader()

    def theirs() -> Any:
        options = {"max_length": 2048, "packing": True, "per_device_train_batch_size": 8}
        with tempfile.TemporaryDirectory() as output:
            config = SFTConfig(output, use_cpu=True, bf16=False, report_to=[], **options)
            trainer = SFTTrainer(model, config, train_dataset=rows, processing_class=tokenizer)
            return trainer.get_train_dataloader()

    def run() -> None:
        loader = ours() if is_ours else theirs()
        for _ in range(EPOCHS):
            for _ in loader:
                pass

    return seconds_of(run)


def results(folder: Path, scale: int) -> Iterator[Result]:
    write_pictures(folder / "pictures", PICTURES * scale)
    runs = {
        name: partial(seconds_of, partial(fit_pictures, folder / "pictures", name == "ours"))
        for name in ("ours", "ImageFolder")
    }
    yield against_quickest("A whole `fit` on JPEG folders, 2 workers", medians(dict(runs)))

    chats = tokenizing.chats(*tokenizing.natural_texts(), 2, 2 * CHATS * scale)
    pairs = [{"prompt": row["messages"][:1], "completion": row["messages"][1:]} for row in chats]
    corpus.on_disk(pa.Table.from_pylist(pairs), folder / "chats")
    runs = {name: partial(fine_tune, folder / "chats", name == "ours") for name in ("ours", "TRL")}
    yield against_quickest("Packed fine-tuning data, from chats", medians(dict(runs)))
