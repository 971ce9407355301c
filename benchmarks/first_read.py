"""Seconds from files and an empty cache to the first batch."""

import csv
import json
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import numpy as np

from benchmarks import corpus
from benchmarks.measure import Result, against_quickest, medians, seconds_of
from lightning_sampling import SamplingDataModule

BATCH = 64
CASES = (
    ("csv", 22_000, None),
    ("csv", 110_000, 100),
    ("jsonl", 22_000, None),
    ("jsonl", 90_000, 100),
)
"""The format, the rows, and the most characters in a text. Each makes about 14 MB."""


def rows_of(count: int, length: int | None, seed: int) -> Iterator[dict[str, Any]]:
    """A third of the texts have a comma, quotes, a line break and a letter beyond ASCII."""
    scores = np.random.default_rng(seed).random(count).round(6).tolist()
    texts = [text[:length] for text in corpus.texts(min(count, 50_000), seed)]
    for number, score in enumerate(scores):
        text = texts[number % len(texts)] + ', "café"\n' * (number % 3 == 0)
        yield {"id": number, "score": score, "label": number % 10, "text": text}


def write(path: Path, rows: Iterator[dict[str, Any]]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        if path.suffix == ".csv":
            writer = csv.DictWriter(file, ["id", "score", "label", "text"], lineterminator="\n")
            writer.writeheader()
            writer.writerows(rows)
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows)


def ours(path: Path) -> None:
    next(iter(SamplingDataModule({"a": str(path)}, BATCH).train_dataloader()))


def peer(path: Path) -> None:
    builder = "csv" if path.suffix == ".csv" else "json"
    with tempfile.TemporaryDirectory() as cache:
        datasets.load_dataset(builder, data_files=str(path), cache_dir=cache, split="train")[:BATCH]


def results(folder: Path, scale: int) -> Iterator[Result]:
    for suffix, rows, length in CASES:
        write(path := folder / f"first-{rows}.{suffix}", rows_of(rows * scale, length, 0))
        runs = {"ours": partial(ours, path), "datasets": partial(peer, path)}
        seconds = medians({name: partial(seconds_of, run) for name, run in runs.items()})
        kind = "CSV" if suffix == "csv" else "JSON Lines"
        yield against_quickest(
            f"A first read of {kind}, {'short' if length else 'long'} texts", seconds
        )
