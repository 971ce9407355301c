"""Streamed rows per second beside `datasets`, with the same shuffle buffer."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import torch
from torch.utils.data import DataLoader

from benchmarks import corpus
from benchmarks.measure import Result, against_best, medians, rate
from lightning_sampling import SamplingDataModule

BATCH, BUFFER, FILES, ROWS = 64, 1000, 16, 2_500


def ours(paths: list[str], workers: int) -> Any:
    source = {
        "path": paths,
        "streaming": True,
        "shuffle_buffer": BUFFER,
        "max_samples": 10**7,
    }
    return SamplingDataModule({"a": source}, BATCH, num_workers=workers).train_dataloader()


def theirs(paths: list[str], workers: int, batched: bool) -> Any:
    builder = "parquet" if paths[0].endswith("parquet") else "json"
    rows = datasets.load_dataset(builder, data_files=paths, split="train", streaming=True)
    rows = rows.shuffle(seed=0, buffer_size=BUFFER)
    if batched:
        return DataLoader(rows.batch(BATCH), None, num_workers=workers)
    return DataLoader(rows, BATCH, num_workers=workers)


def timed(make: Any, *arguments: Any) -> float:
    # `.batch()` gives lists. They become tensors here, which costs it less than in its workers.
    return rate(make(*arguments), lambda batch: len(torch.as_tensor(batch["label"])))


def results(folder: Path, scale: int) -> Iterator[Result]:
    for suffix, name in (("jsonl", "JSON Lines"), ("parquet", "Parquet")):
        paths = corpus.shards(folder / suffix, suffix, FILES, ROWS * scale)
        for workers in (0, 2):
            runs = {
                "ours": partial(timed, ours, paths, workers),
                "datasets": partial(timed, theirs, paths, workers, False),
                "with `.batch()`": partial(timed, theirs, paths, workers, True),
            }
            work = f"Streamed {name}, {'2 workers' if workers else 'no workers'}"
            yield against_best(work, medians(dict(runs)), "rows/s")
