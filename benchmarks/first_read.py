"""Seconds from files and an empty cache to the first batch."""

import csv
import json
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import numpy as np

from benchmarks import corpus
from benchmarks.measure import Result, medians
from lightning_sampling import SamplingDataModule

BATCH = 64
CASES = [
    ("csv", 1, 220_000, None),
    ("csv", 1, 1_100_000, 100),
    ("csv", 8, 220_000, None),
    ("jsonl", 1, 220_000, None),
    ("jsonl", 1, 900_000, 100),
]
"""The format, the files, the rows of them all, and the most characters in a text."""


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


def ours(paths: list[str]) -> float:
    start = time.perf_counter()
    next(iter(SamplingDataModule({"a": {"path": paths}}, BATCH).train_dataloader()))
    return time.perf_counter() - start


def peer(paths: list[str]) -> float:
    # Or it would report the load to a server, and wait for that.
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    builder = "csv" if paths[0].endswith(".csv") else "json"
    with tempfile.TemporaryDirectory() as cache:
        start = time.perf_counter()
        datasets.load_dataset(builder, data_files=paths, cache_dir=cache, split="train")[:BATCH]
        return time.perf_counter() - start


def results(folder: Path) -> Iterator[Result]:
    for suffix, files, rows, length in CASES:
        paths = [folder / f"first-{files}-{rows}-{number}.{suffix}" for number in range(files)]
        for seed, path in enumerate(paths):
            write(path, rows_of(rows // files, length, seed))
        names = list(map(str, paths))
        seconds = medians({"ours": partial(ours, names), "datasets": partial(peer, names)})
        size = sum(path.stat().st_size for path in paths) / 1e6
        kind = ("CSV" if suffix == "csv" else "JSON Lines") + f" in {files} files" * (files > 1)
        yield Result(
            f"First read, {size:.0f} MB of {kind}, {'short' if length else 'long'} texts",
            f"{seconds['ours']:.2f} s",
            f"datasets {seconds['datasets']:.2f} s",
            seconds["datasets"] / seconds["ours"],
        )
