"""Shuffled rows per second from three sources, and from a plain dataset in memory."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import grain
import litdata
import numpy as np
import torch
from litdata.streaming.cache import Cache
from torch.utils.data import BatchSampler, ConcatDataset, DataLoader, RandomSampler, TensorDataset

from benchmarks import corpus
from benchmarks.measure import Result, against_best, medians, rate
from lightning_sampling import SamplingDataModule

BATCH, ROWS = 64, 200_000


def size(batch: Any) -> int:
    return len(batch["label"])


def as_tensors(batch: dict[str, Any]) -> dict[str, Any]:
    return {k: v if k == "text" else torch.from_numpy(np.asarray(v)) for k, v in batch.items()}


def by_batch(dataset: datasets.Dataset, workers: int) -> Any:
    """One Arrow read for each batch and no row-by-row collation: `datasets` at its quickest."""
    sampler = BatchSampler(RandomSampler(dataset), BATCH, drop_last=False)
    rows: Any = dataset.with_format("numpy")
    return DataLoader(rows, None, sampler=sampler, collate_fn=as_tensors, num_workers=workers)


def to_litdata(dataset: datasets.Dataset, folder: Path) -> str:
    if not folder.exists():
        folder.mkdir()
        cache = Cache(str(folder), chunk_bytes="64MB")
        for start in range(0, len(dataset), 1000):
            batch = dataset.with_format("numpy")[start : start + 1000]
            for index, label in enumerate(batch.pop("label").tolist()):
                row = {
                    k: str(v[index]) if k == "text" else v[index].astype(np.int32)
                    for k, v in batch.items()
                }
                cache[start + index] = {**row, "label": label}
        cache.done()
        cache.merge()
    return str(folder)


def contenders(kind: str, folder: Path, workers: int) -> dict[str, Callable[[], Any]]:
    parts = [
        corpus.on_disk(corpus.labelled(kind, ROWS, n), folder / f"{kind}{n}") for n in range(3)
    ]
    converted = [to_litdata(part, folder / f"lit-{kind}{n}") for n, part in enumerate(parts)]

    def ours() -> Any:
        sources = {f"s{n}": {"dataset": part, "fraction": 10} for n, part in enumerate(parts)}
        return SamplingDataModule(sources, BATCH, num_workers=workers).train_dataloader()

    def concat() -> Any:
        rows: Any = ConcatDataset([part.with_format("torch") for part in parts])
        return DataLoader(rows, BATCH, shuffle=True, num_workers=workers)

    def with_litdata() -> Any:
        mixed = [litdata.StreamingDataset(path, shuffle=True) for path in converted]
        return litdata.StreamingDataLoader(
            litdata.CombinedStreamingDataset(mixed), batch_size=BATCH, num_workers=workers
        )

    def with_grain() -> Any:
        mixed = [grain.MapDataset.source(part.with_format("numpy")).shuffle(0) for part in parts]
        options = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
        return grain.MapDataset.mix(mixed).batch(BATCH).map(as_tensors).to_iter_dataset(options)

    return {
        "ours": ours,
        "concatenate_datasets": lambda: by_batch(datasets.concatenate_datasets(parts), workers),
        "interleave_datasets": lambda: by_batch(datasets.interleave_datasets(parts), workers),
        "litdata": with_litdata,
        "ConcatDataset": concat,
        **({} if workers else {"Grain": with_grain}),
    }


def results(folder: Path) -> Iterator[Result]:
    def timed(make: Callable[[], Any], count: Callable[[Any], int] = size) -> float:
        return rate(make(), count)

    for kind, workers, target in (
        ("tokens", 0, 5),
        ("text", 0, None),
        ("tokens", 2, None),
        ("text", 2, None),
    ):
        runs = {
            name: partial(timed, make) for name, make in contenders(kind, folder, workers).items()
        }
        rows = "256 tokens" if kind == "tokens" else "text"
        work = f"Arrow rows of {rows}, {'2 workers' if workers else 'no workers'}"
        yield against_best(work, medians(dict(runs)), "rows/s", target)

    plain = TensorDataset(torch.randn(10**6, 32), torch.arange(10**6))
    loaders = {
        "ours": lambda: SamplingDataModule({"a": plain}, BATCH).train_dataloader(),
        "DataLoader": lambda: DataLoader(plain, BATCH, shuffle=True),
    }
    rates = medians(
        {n: partial(timed, make, lambda b: len(b[1])) for n, make in loaders.items()}, 5
    )
    yield against_best("A TensorDataset in memory", rates, "rows/s", 0.85)
