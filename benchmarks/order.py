"""The order by itself: time to the first batch, and positions per second."""

from collections.abc import Iterator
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

    return sorted(cost(run) for _ in range(5))[2]


def results() -> Iterator[Result]:
    rows: Any = range(10**8)

    def stock() -> Any:
        batches = iter(DataLoader(rows, BATCH, sampler=DistributedSampler(rows, 8, 0)))
        return next(batches), batches

    def with_grain() -> Any:
        return grain.MapDataset.range(10**8).shuffle(0)[::8].batch(BATCH)[0]

    seconds, memory = cost(stock)
    peer = f"DistributedSampler {seconds:.1f} s, {memory:,.0f} MB"
    grains = sorted(cost(with_grain)[0] for _ in range(5))[2]
    for work, (ours_seconds, ours_memory) in (
        ("First batch, 10^8 rows, 8 ranks", first_batch({"a": rows})),
        ("First batch, 10^12 rows", first_batch({"a": range(10**12)})),
        ("First batch, 10^12 rows, resumed at 90%", first_batch({"a": range(10**12)}, 0.9)),
        (
            "First batch, 2,500 sources",
            first_batch({f"s{n}": range(40_000) for n in range(2500)}),
        ),
    ):
        peers = f"{peer}; Grain {1000 * grains:.1f} ms" if "10^8" in work else "as above"
        yield Result(
            work,
            f"{1000 * ours_seconds:.1f} ms, {ours_memory:.0f} MB",
            peers,
            seconds / ours_seconds,
        )

    sizes = 10**8, 3 * 10**8, 6 * 10**8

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
