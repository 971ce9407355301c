"""Shuffled rows per second from three sources on disk."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import grain
import litdata
import numpy as np
import streaming as mosaic
import torch
from litdata.streaming.cache import Cache
from torch.utils.data import BatchSampler, DataLoader, RandomSampler

from benchmarks import corpus
from benchmarks.measure import Result, against_best, medians, rate
from lightning_sampling import SamplingDataModule

BATCH, ROWS = 64, 20_000


def size(batch: Any) -> int:
    return len(batch["label"])


def as_tensors(batch: dict[str, Any]) -> dict[str, Any]:
    return {k: v if k == "text" else torch.from_numpy(np.asarray(v)) for k, v in batch.items()}


def by_batch(dataset: datasets.Dataset, workers: int) -> Any:
    """One Arrow read for each batch and no row-by-row collation: `datasets` at its quickest."""
    sampler = BatchSampler(RandomSampler(dataset), BATCH, drop_last=False)
    rows: Any = dataset.with_format("numpy")
    return DataLoader(rows, None, sampler=sampler, collate_fn=as_tensors, num_workers=workers)


def each_row(dataset: datasets.Dataset) -> Iterator[dict[str, Any]]:
    for batch in dataset.with_format("numpy").iter(1000):
        labels, ((key, values),) = batch.pop("label").tolist(), batch.items()
        for value, label in zip(values, labels, strict=True):
            yield {key: str(value) if key == "text" else value.astype(np.int32), "label": label}


def to_litdata(dataset: datasets.Dataset, folder: Path) -> str:
    if not folder.exists():
        folder.mkdir()
        cache = Cache(str(folder), chunk_bytes="64MB")
        for index, row in enumerate(each_row(dataset)):
            cache[index] = row
        cache.done()
        cache.merge()
    return str(folder)


def to_mosaic(dataset: datasets.Dataset, folder: Path) -> str:
    if not folder.exists():
        types = {"text": "str", "tokens": "ndarray:int32:256", "label": "int"}
        columns = {name: types[name] for name in dataset.column_names}
        with mosaic.MDSWriter(out=str(folder), columns=columns) as writer:
            for row in each_row(dataset):
                writer.write(row)
    return str(folder)


def contenders(kind: str, folder: Path, workers: int, rows: int) -> dict[str, Callable[[], Any]]:
    parts = [
        corpus.on_disk(corpus.labelled(kind, rows, n), folder / f"{kind}{n}") for n in range(3)
    ]
    converted = [to_litdata(part, folder / f"lit-{kind}{n}") for n, part in enumerate(parts)]

    shards = [to_mosaic(part, folder / f"mds-{kind}{n}") for n, part in enumerate(parts)]

    def ours() -> Any:
        sources = {f"s{n}": {"dataset": part, "fraction": 10} for n, part in enumerate(parts)}
        return SamplingDataModule(sources, BATCH, num_workers=workers).train_dataloader()

    def with_litdata() -> Any:
        mixed = [litdata.StreamingDataset(path, shuffle=True) for path in converted]
        return litdata.StreamingDataLoader(
            litdata.CombinedStreamingDataset(mixed), batch_size=BATCH, num_workers=workers
        )

    def with_mosaic() -> Any:
        # A fork runs no exit handlers, so the last one's shared memory is still there.
        mosaic.base.util.clean_stale_shared_memory()
        streams = [mosaic.Stream(local=path) for path in shards]
        rows = mosaic.StreamingDataset(streams=streams, shuffle=True, batch_size=BATCH)
        return mosaic.StreamingDataLoader(rows, BATCH, num_workers=workers)

    def with_grain() -> Any:
        mixed = [grain.MapDataset.source(part.with_format("numpy")).shuffle(0) for part in parts]
        options = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
        return grain.MapDataset.mix(mixed).batch(BATCH).map(as_tensors).to_iter_dataset(options)

    return {
        "ours": ours,
        "datasets": lambda: by_batch(datasets.concatenate_datasets(parts), workers),
        "litdata": with_litdata,
        "Mosaic": with_mosaic,
        **({} if workers else {"Grain": with_grain}),
    }


def results(folder: Path, scale: int) -> Iterator[Result]:
    def timed(make: Callable[[], Any], count: Callable[[Any], int] = size) -> float:
        return rate(make(), count)

    for workers, kind in (0, "tokens"), (0, "text"), (2, "tokens"):
        runs = {
            name: partial(timed, make)
            for name, make in contenders(kind, folder, workers, ROWS * scale).items()
        }
        rows = "256 tokens" if kind == "tokens" else "text"
        work = f"Arrow rows of {rows}, {'2 workers' if workers else 'no workers'}"
        yield against_best(work, medians(dict(runs)), "rows/s")
