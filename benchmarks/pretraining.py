"""Tokens per second from token files, beside Megatron's dataset and a bare NumPy gather."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
from megatron.core.datasets.indexed_dataset import IndexedDataset, IndexedDatasetBuilder
from megatron.core.datasets.utils import Split
from torch.utils.data import DataLoader

from benchmarks import corpus
from benchmarks.measure import Result, against_best, medians, rate, short
from lightning_sampling import SamplingDataModule

LENGTH, BATCH, EOS, PASSES = 2048, 8, 50_000, 50


def written(prefix: Path, count: int) -> None:
    builder = IndexedDatasetBuilder(f"{prefix}.bin", np.uint16)
    for ids in corpus.documents(count)["input_ids"].to_numpy():
        builder.add_document(np.append(ids[:-1], EOS), [len(ids)])
    builder.finalize(f"{prefix}.idx")


def ours(prefix: Path, documents: bool) -> float:
    source = {"path": f"{prefix}.bin", "load": {"documents": documents}, "fraction": PASSES}
    lm = {"max_length": LENGTH, "packing": "concat"}
    batches = SamplingDataModule({"a": source}, BATCH, lm=lm).train_dataloader()
    return rate(batches, lambda batch: batch["input_ids"].numel())


def megatron(prefix: Path, resets: bool) -> float:
    config = GPTDatasetConfig(
        random_seed=0,
        sequence_length=LENGTH,
        tokenizer=SimpleNamespace(vocab_size=EOS + 1, eod=EOS, unique_identifiers="ids"),
        reset_position_ids=resets,
        reset_attention_mask=False,
        eod_mask_loss=resets,
        create_attention_mask=False,
    )
    file = IndexedDataset(str(prefix))
    documents = np.arange(len(file), dtype=np.int32)
    rows: Any = GPTDataset(file, str(prefix), documents, None, Split.train, config)
    return rate(DataLoader(rows, BATCH), lambda batch: batch["tokens"].numel())


def gather(prefix: Path) -> float:
    """One int64 array a batch: no labels, positions, order to resume, or tensors."""
    ids = np.asarray(np.memmap(f"{prefix}.bin", np.uint16, "r"))
    rows = ids[: len(ids) // LENGTH * LENGTH].reshape(-1, LENGTH)
    order = np.random.default_rng(0).integers(len(rows), size=(10**6, BATCH))
    return rate((rows[numbers].astype(np.int64) for numbers in order), np.size)


def results(folder: Path, scale: int) -> Iterator[Result]:
    written(prefix := folder / "megatron", 20_000 * scale)
    rates = medians({
        "ours": partial(ours, prefix, documents=True),
        "resets": partial(megatron, prefix, resets=True),
        "none": partial(megatron, prefix, resets=False),
    })  # fmt: skip
    peers = (
        f"Megatron's GPTDataset {short(rates['resets'])}, "
        f"and {short(rates['none'])} without position resets"
    )
    shown, ratio = f"{short(rates['ours'])} tokens/s", rates["ours"] / rates["resets"]
    yield Result("Packed documents of a token file", shown, peers, ratio)

    runs = {"ours": partial(ours, prefix, False), "a bare NumPy gather": partial(gather, prefix)}
    yield against_best("Rows of a token file", medians(dict(runs)), "tokens/s")
