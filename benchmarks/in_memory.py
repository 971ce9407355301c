"""Rows per second from datasets in memory, beside a `DataLoader` on the same datasets."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, count
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, DataLoader, Dataset, TensorDataset, random_split

from benchmarks.measure import Result, against_best, medians, rate
from lightning_sampling import SamplingDataModule

BATCH, ROWS, WIDTH = 64, 100_000, 32

Case = tuple[dict[str, Any], Any]
"""Our sources, and the `DataLoader`'s dataset."""


@dataclass
class Transformed(Dataset[Any]):
    rows: Any
    transform: Callable[[Any], Any]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Any:
        return self.transform(self.rows[index])


@dataclass
class ReadInBatches(Dataset[Any]):
    values: np.ndarray

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, index: int) -> Any:
        return {"x": self.values[index], "y": index}

    def __getitems__(self, indices: list[int]) -> list[Any]:
        return [{"x": x, "y": y} for x, y in zip(self.values[indices], indices, strict=True)]


def tensors(rows: int) -> TensorDataset:
    return TensorDataset(torch.randn(rows, WIDTH), torch.arange(rows))


def alone(dataset: Any) -> Case:
    return {"a": dataset}, dataset


def mixed(rows: int) -> Case:
    parts = [tensors(rows) for _ in range(3)]
    return dict(zip("abc", parts, strict=True)), ConcatDataset(parts)


def transformed(transform: Callable[[Any], Any], rows: int) -> Case:
    listed = [{"x": float(number), "y": number} for number in range(rows)]
    return {"a": {"dataset": listed, "transform": transform}}, Transformed(listed, transform)


def vectors(rows: int) -> np.ndarray:
    return np.random.default_rng(0).random((rows, WIDTH), np.float32)


CASES: dict[str, Callable[[int], Case]] = {
    "A `TensorDataset`": lambda rows: alone(tensors(rows)),
    "Three of them, mixed": mixed,
    "A `Subset` of a `ConcatDataset` of two": lambda rows: alone(
        random_split(ConcatDataset([tensors(rows), tensors(rows)]), [0.9, 0.1])[0]
    ),
    "Dicts of NumPy rows": lambda rows: alone([{"x": x, "y": 0} for x in vectors(rows)]),
    "A dataset with `__getitems__`": lambda rows: alone(ReadInBatches(vectors(rows))),
    "A `transform` that doubles a number": partial(
        transformed, lambda row: row | {"x": 2 * row["x"]}
    ),
    "A `transform` that adds torch's noise": partial(
        transformed, lambda row: row | {"x": row["x"] + torch.randn(WIDTH)}
    ),
}


def timed(work: str, rows: int, is_ours: bool) -> float:
    sources, dataset = CASES[work](rows)
    if is_ours:
        loader = SamplingDataModule(sources, BATCH, drop_last=True).train_dataloader()
    else:
        loader = DataLoader(dataset, BATCH, shuffle=True, drop_last=True)
    return rate(chain.from_iterable(loader for _ in count()), lambda _: BATCH)


def results(folder: Path, scale: int) -> Iterator[Result]:
    for work in CASES:
        run = partial(timed, work, ROWS * scale)
        rates = medians({"ours": partial(run, True), "DataLoader": partial(run, False)})
        yield against_best(work, rates, "rows/s")
