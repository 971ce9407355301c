"""Row weights and batch rules beside their peers. Prints the figures of docs/benchmarks.md.

python -m benchmarks.sampling
"""

import time
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import torch
from pytorch_metric_learning.samplers import MPerClassSampler
from sentence_transformers.base.sampler import NoDuplicatesBatchSampler
from torch.utils.data import BatchSampler, WeightedRandomSampler

from benchmarks.measure import medians, short
from lightning_sampling import SamplingDataModule

PAIRS, PICTURES, CLASSES, WEIGHTED_ROWS, BATCH_SIZE = 100_000, 1_000_000, 100_000, 10**7, 64

Batches = Callable[[], Iterable[Any]]
"""Returns an epoch's batches, each as the numbers of its rows."""


def ours(table: pa.Table, source: dict[str, Any], **options: Any) -> Batches:
    """A whole loader, which also reads a column of numbers. The peers only choose the rows."""
    source = {"dataset": table.append_column("n", [np.arange(len(table))]), **source}

    def batches() -> Iterable[Any]:
        data = SamplingDataModule({"s": source}, BATCH_SIZE, **options)
        return (batch["n"].numpy() for batch in data.train_dataloader())

    return batches


def print_rows(contenders: dict[str, Batches], describe: Callable[[list[Any]], str]) -> None:
    def seconds(batches: Batches) -> float:
        start = time.perf_counter()
        sum(1 for _ in batches())
        return time.perf_counter() - start

    timed = medians({name: partial(seconds, each) for name, each in contenders.items()})
    for name, batches in contenders.items():
        epoch = list(batches())
        print(f"| {name} | {short(len(epoch) / timed[name])} | {describe(epoch)} |")


def distinct() -> None:
    """Queries have 1 to 200 answers, and a ninth of the answers come twice."""
    rng = np.random.default_rng(0)
    queries = np.arange(PAIRS).repeat(rng.zipf(2, PAIRS).clip(1, 200))[:PAIRS]
    answers = rng.permutation(PAIRS) % (PAIRS * 9 // 10)
    columns = {
        "anchor": [f"query {n}" for n in queries],
        "positive": [f"answer {n}" for n in answers],
    }
    dataset, fields = datasets.Dataset.from_dict(columns), {"fields": {"n": "n"}}
    print("| sampler | batches/s | rows left over | short batches |\n|---|---:|---:|---:|")
    peer = partial(NoDuplicatesBatchSampler, dataset, BATCH_SIZE, drop_last=False)

    def describe(epoch: list[Any]) -> str:
        short_batches = sum(len(batch) < BATCH_SIZE for batch in epoch)
        return f"{PAIRS - len(set(np.concatenate(epoch).tolist())):,} | {short_batches:,}"

    print_rows(
        {
            "Ours": ours(pa.table(columns), fields, distinct_by=list(columns)),
            "`NoDuplicatesBatchSampler`": peer,
            "The same, `precompute_hashes`": partial(peer, precompute_hashes=True),
        },
        describe,
    )


def by_class() -> None:
    """Every class has ten rows."""
    labels = np.random.default_rng(0).permutation(PICTURES) % CLASSES

    def peer() -> Iterable[Any]:
        return BatchSampler(MPerClassSampler(labels, 4, BATCH_SIZE, PICTURES), BATCH_SIZE, True)

    def describe(epoch: list[Any]) -> str:
        rows = np.concatenate(epoch)
        drawn = np.bincount(labels[rows], minlength=CLASSES) // 4
        return f"{PICTURES - len(np.unique(rows)):,} | {drawn.min()} to {drawn.max()}"

    print("\n| sampler | batches/s | rows not drawn | batches of a class |\n|---|---:|---:|---:|")
    rule = {"by": "label", "rows": 4}
    own = ours(pa.table({"label": labels}), {}, class_batches=rule)
    print_rows({"Ours": own, "`MPerClassSampler`": peer}, describe)


def weighted() -> None:
    """The weights are exponential. The first batch of an epoch waits for all of its planning."""
    weights = np.random.default_rng(0).exponential(size=WEIGHTED_ROWS)
    expected = weights * WEIGHTED_ROWS / weights.sum()
    source = {"dataset": pa.table({"n": np.arange(WEIGHTED_ROWS)}), "row_weights": weights}

    def make_loader() -> Any:
        return SamplingDataModule({"s": source | {"resample": "random"}}, 4096).train_dataloader()

    def make_peer() -> Any:
        return WeightedRandomSampler(weights.tolist(), WEIGHTED_ROWS)

    def seconds_to_plan(make: Callable[[], Any]) -> float:
        made, start = make(), time.perf_counter()
        next(iter(made))
        return time.perf_counter() - start

    contenders = {"Ours": make_loader, "`WeightedRandomSampler`": make_peer}
    timed = medians({name: partial(seconds_to_plan, make) for name, make in contenders.items()})
    print("\n| sampler | planning an epoch | variance of a row's count |\n|---|---:|---:|")
    epochs = np.concatenate([batch["n"] for batch in make_loader()]), np.fromiter(make_peer(), int)
    for name, rows in zip(contenders, epochs, strict=True):
        variance = np.square(np.bincount(rows, minlength=WEIGHTED_ROWS) - expected).mean()
        print(f"| {name} | {timed[name]:.2f} s | {variance:.2f} |")


def main() -> None:
    warnings.simplefilter("ignore")
    datasets.disable_progress_bars()
    torch.set_num_threads(1)
    distinct()
    by_class()
    weighted()


if __name__ == "__main__":
    main()
