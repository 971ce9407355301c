"""Seeded data for the benchmarks."""

import json
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq


def token_lists(lengths: np.ndarray, seed: int) -> pa.Array:
    tokens = np.random.default_rng(seed).integers(0, 50_000, lengths.sum(), dtype=np.int32)
    return pa.ListArray.from_arrays(np.append(0, np.cumsum(lengths)).astype(np.int32), tokens)


def texts(count: int, seed: int) -> list[str]:
    """About 600 bytes each."""
    rng = np.random.default_rng(seed)
    words = " ".join(f"w{word:x}" for word in rng.integers(0, 50_000, 500_000))
    begins, lengths = rng.integers(0, len(words) - 1200, count), rng.integers(50, 1150, count)
    return [words[begin : begin + length] for begin, length in zip(begins, lengths, strict=True)]


def labelled(kind: str, count: int, seed: int) -> pa.Table:
    column = token_lists(np.full(count, 256), seed) if kind == "tokens" else texts(count, seed)
    return pa.table({kind: column, "label": np.arange(count)})


def documents(count: int) -> pa.Table:
    lengths = np.random.default_rng(0).lognormal(np.log(300), 1.0, count).astype(int).clip(2, 2048)
    return pa.table({"input_ids": token_lists(lengths, 0)})


def on_disk(table: pa.Table, folder: Path) -> datasets.Dataset:
    """Memory-mapped in the chunks that `datasets` writes."""
    if not folder.exists():
        chunked = pa.Table.from_batches(table.to_batches(1000))
        datasets.Dataset(chunked, fingerprint=folder.name).save_to_disk(folder)
    return datasets.load_from_disk(folder)


def shards(folder: Path, suffix: str, files: int, rows: int) -> list[str]:
    folder.mkdir(exist_ok=True)
    paths = [folder / f"{number:03}.{suffix}" for number in range(files)]
    for number, path in enumerate(paths):
        table = labelled("text", rows, number)
        if suffix == "parquet":
            pq.write_table(table, path, row_group_size=2000)
        else:
            path.write_text("".join(json.dumps(row) + "\n" for row in table.to_pylist()))
    return list(map(str, paths))
