"""The order by itself: time to the first batch, and positions per second."""

import statistics
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import grain
from torch.utils.data import DataLoader, DistributedSampler

from benchmarks.measure import Result, against_best, cost, medians, rate, short
from lightning_sampling import SamplingDataModule

BATCH = 64


def first_batch(sources: dict[str, Any], done: float = 0.0) -> tuple[float, float]:
    def run() -> Any:
        data = SamplingDataModule(sources, BATCH)
        loader = data.train_dataloader(0, 8)
        if done:
            state = loader.state_dict()
            loader.load_state_dict(
                {**state, "position": int(done * state["mixture"]["epoch_size"])}
            )
        return next(iter(loader)), loader

    return sorted(cost(run) for _ in range(3))[1]


def import_seconds() -> tuple[float, float]:
    """Return the CPU time of importing Lightning, and then that of importing this package."""
    steps = "import lightning.pytorch", "import lightning_sampling"
    code = "; ".join(["import time", *(f"{step}; print(time.process_time())" for step in steps)])
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout
    first, second = map(float, printed.split())
    return first, second - first


def results(folder: Path, scale: int) -> Iterator[Result]:
    rows: Any = range(10**7 * scale)

    def stock() -> Any:
        batches = iter(DataLoader(rows, BATCH, sampler=DistributedSampler(rows, 8, 0)))
        return next(batches), batches

    seconds, memory = cost(stock)
    peer = f"DistributedSampler {seconds:.1f} s, {memory:,.0f} MB"
    many = {f"s{n}": range(40_000) for n in range(250 * scale)}
    for work, (own, own_memory) in (
        ("First batch on 8 ranks", first_batch({"a": rows})),
        ("The same, resumed at 90%", first_batch({"a": rows}, 0.9)),
        ("The same, from sources of 40,000 rows", first_batch(many)),
    ):
        yield Result(work, f"{own:.2g} s, {own_memory:.0f} MB", peer, seconds / own)

    lightning, own = map(statistics.median, zip(*(import_seconds() for _ in range(3)), strict=True))
    peer = f"Lightning's own {lightning:.2g} s"
    yield Result("Import, after Lightning's", f"{own:.2g} s", peer, lightning / own)

    sizes = [tenths * 10**7 * scale for tenths in (1, 3, 6)]

    def ours(ranks: int) -> float:
        data = SamplingDataModule({f"s{n}": range(size) for n, size in enumerate(sizes)}, BATCH)
        return rate(data.train_dataloader(0, ranks).sampler, lambda task: len(task.addresses))

    def theirs(by_index: bool) -> float:
        parts = [grain.MapDataset.range(size).shuffle(0) for size in sizes]
        mixed = grain.MapDataset.mix(parts, list(map(float, sizes)))[::8]
        return rate(map(mixed.__getitem__, range(10**7)) if by_index else mixed, lambda _: 1)

    runs = {"Grain by index": lambda: theirs(True), "Grain's iterator": lambda: theirs(False)}
    rates = medians({"ours": lambda: ours(8), **runs, "wide": lambda: ours(1024)})
    wide, narrow = rates.pop("wide"), rates["ours"]
    yield against_best("Order alone, 3 sources, 8 ranks", rates, "positions/s")
    shown, peers = f"{short(wide)} positions/s", f"ourselves on 8 ranks {short(narrow)}"
    yield Result("Order alone, 1,024 ranks", shown, peers, wide / narrow)
