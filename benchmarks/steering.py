"""What a long history costs. Prints the table of docs/benchmarks.md.

python -m benchmarks.steering
"""

import io
import random
import time
from functools import partial
from itertools import islice
from typing import Any

import torch

from benchmarks.measure import medians, rate
from lightning_sampling import SamplingDataModule

SOURCES, CHANGES, BATCH_SIZE = 20, 10_000, 64


def module() -> SamplingDataModule:
    sources = {f"source{n}": {"dataset": range(10**8 + n), "weight": 1} for n in range(SOURCES)}
    return SamplingDataModule(sources, BATCH_SIZE)


def steered(changes: int) -> tuple[bytes, float]:
    """The saved state after 10,000 steps, and the seconds that one of those took."""
    data, rng, file = module(), random.Random(0), io.BytesIO()
    batches, start = data.train_dataloader(), time.perf_counter()
    for step, _ in enumerate(islice(batches, CHANGES)):
        if step < changes:
            data.reweight({name: rng.random() for name in data.source_names})
    seconds = (time.perf_counter() - start) / CHANGES
    torch.save(data.state_dict(), file)
    return file.getvalue(), seconds


def resumed(saved: bytes) -> Any:
    loader = module().train_dataloader()
    loader.load_state_dict(torch.load(io.BytesIO(saved), weights_only=True))
    return loader


def step_seconds(saved: bytes) -> float:
    return 1 / rate(resumed(saved), lambda _: 1)


def resume_seconds(saved: bytes) -> float:
    start = time.perf_counter()
    next(iter(resumed(saved)))
    return time.perf_counter() - start


def main() -> None:
    torch.set_num_threads(1)
    runs = {"none": steered(0), "many": steered(CHANGES)}
    figures = {
        work: medians({name: partial(measure, runs[name][0]) for name in runs}, repeats=7)
        for work, measure in (("A step", step_seconds), ("A resume", resume_seconds))
    }
    print(f"| | no change | after {CHANGES:,} | ratio |\n|---|---:|---:|---:|")
    for work, seconds in figures.items():
        none, many = seconds.values()
        print(f"| {work} | {1e3 * none:.3g} ms | {1e3 * many:.3g} ms | {many / none:.2f}x |")
    print(f"| The state | {' | '.join(f'{len(s) / 1e6:.3f} MB' for s, _ in runs.values())} | |")
    print(f"\nA step with a reweight of its own takes {1e3 * runs['many'][1]:.2g} ms.")


if __name__ == "__main__":
    main()
