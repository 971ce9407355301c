"""Bucketing beside Lhotse's and transformers' samplers. Prints a table of docs/benchmarks.md.

python -m benchmarks.bucketing
"""

import time
import warnings
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from lhotse import CutSet, MonoCut
from lhotse.dataset import DynamicBucketingSampler
from torch.utils.data import BatchSampler
from transformers.trainer_pt_utils import LengthGroupedSampler

from benchmarks.measure import cost, medians, short
from lightning_sampling import SamplingDataModule

ROWS, MAX_TOTAL, BATCH_SIZE, PLANNED_ROWS = 200_000, 16_384, 32, 10**7


def log_normal(count: int) -> Any:
    return np.random.default_rng(0).lognormal(np.log(245), 1, count).clip(1, 4096).astype(int)


class Ours:
    """A whole loader, which also reads the rows. The peers only choose them."""

    def __init__(self, lengths: Any, max_total: int | None) -> None:
        self._table, self._bucketing = pa.table({"n": lengths}), {"by": "n", "max_total": max_total}

    def new(self, state: Any = None) -> Any:
        data = SamplingDataModule({"s": self._table}, BATCH_SIZE, bucketing=self._bucketing)
        data.load_state_dict(state or {})
        return data.train_dataloader()

    def lengths(self, loader: Any) -> Iterator[Any]:
        return (batch["n"].numpy() for batch in loader)

    def state(self, loader: Any, steps: int) -> Any:
        return loader.state_dict()


class Lhotse:
    def __init__(self, lengths: Any, buckets: int) -> None:
        cuts = (MonoCut(str(n), 0, float(length), 0) for n, length in enumerate(lengths.tolist()))
        self._cuts, self._buckets = CutSet.from_cuts(cuts), buckets

    def new(self, state: Any = None) -> Any:
        sampler = DynamicBucketingSampler(
            self._cuts, max_duration=MAX_TOTAL, num_buckets=self._buckets, shuffle=True
        )
        if state:
            sampler.load_state_dict(state)
        return sampler

    def lengths(self, sampler: Any) -> Iterator[Any]:
        return (np.array([cut.duration for cut in cuts]) for cuts in sampler)

    def state(self, sampler: Any, steps: int) -> Any:
        return sampler.state_dict()


class Grouped:
    """It has no state, so its Trainer resumes by passing over batches."""

    def __init__(self, lengths: Any) -> None:
        self._lengths, self._listed = lengths, lengths.tolist()

    def new(self, state: int = 0) -> Iterable[list[int]]:
        generator = torch.Generator().manual_seed(0)
        sampler = LengthGroupedSampler(BATCH_SIZE, lengths=self._listed, generator=generator)
        return islice(BatchSampler(sampler, BATCH_SIZE, False), state, None)

    def lengths(self, sampler: Any) -> Iterator[Any]:
        return (self._lengths[batch] for batch in sampler)

    def state(self, sampler: Any, steps: int) -> int:
        return steps


def row(name: str, contender: Any) -> str:
    batches = list(contender.lengths(contender.new()))
    padding = 1 - sum(b.sum() for b in batches) / sum(len(b) * b.max() for b in batches)
    sampler, steps = contender.new(), len(batches) * 9 // 10
    running = contender.lengths(sampler)
    list(islice(running, steps))
    state = contender.state(sampler, steps)

    def seconds(count: int | None, *given: Any) -> float:
        contender.new()  # Fills our cache.
        start = time.perf_counter()
        list(islice(contender.lengths(contender.new(*given)), count))
        return time.perf_counter() - start

    timed = medians({"epoch": partial(seconds, None), "resume": partial(seconds, 1, state)})
    speed = short(len(batches) / timed["epoch"])
    return f"| {name} | {padding:.1%} | {speed} | {timed['resume']:.2f} s |"


def main() -> None:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    many = Ours(log_normal(PLANNED_ROWS), MAX_TOTAL)
    seconds, megabytes = cost(lambda: len(many.new()))
    lengths = log_normal(ROWS)
    print("| sampler | padding | batches/s | resume at 90% |\n|---|---:|---:|---:|")
    print(row("Ours, `max_total`", Ours(lengths, MAX_TOTAL)))
    for buckets in (10, 30):
        print(row(f"`DynamicBucketingSampler`, {buckets} buckets", Lhotse(lengths, buckets)))
    print(row(f"Ours, {BATCH_SIZE} rows", Ours(lengths, None)))
    print(row(f"`LengthGroupedSampler`, {BATCH_SIZE} rows", Grouped(lengths)))
    print(f"\nMeasuring and planning {PLANNED_ROWS:,} samples: {seconds:.1f} s, {megabytes:.0f} MB")


if __name__ == "__main__":
    main()
