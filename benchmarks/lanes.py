"""What it costs that any one rank can save a stream of many lanes.

python -m benchmarks.lanes
"""

import json
import logging
import tempfile
import time
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

import torch.distributed as dist
import torch.multiprocessing

from lightning_sampling import SamplingDataModule
from lightning_sampling.state.shared_lanes import SharedLanes
from lightning_sampling.state.slots import Slots

LAYOUTS = (8, 32), (64, 32), (1024, 8), (256, 128)
STEP_SECONDS, STEPS, SAVES = 0.005, 300, 9


def write(folder: Path, files: int, rows: int) -> Path:
    folder.mkdir()
    text = "".join(json.dumps({"id": row, "text": "word " * 100}) + "\n" for row in range(rows))
    for number in range(files):
        (folder / f"{number}.jsonl").write_text(text)
    return folder


def module(folder: Path, batch_size: int) -> SamplingDataModule:
    source = {"path": str(folder), "streaming": True, "max_samples": 10**9}
    return SamplingDataModule({"a": source, "b": source}, batch_size)


def timed(owner: type, name: str, seconds: list[float], clock: Callable[[], float]) -> Any:
    """Notes how long each call of a method takes."""
    method = getattr(owner, name)

    def call(*arguments: Any, **options: Any) -> Any:
        began = clock()
        result = method(*arguments, **options)
        seconds.append(clock() - began)
        return result

    return patch.object(owner, name, call)


def counting(folder: Path) -> None:
    for ranks, batch_size in LAYOUTS:
        loader, seconds = module(folder, batch_size).train_dataloader(0, ranks), list[float]()
        with timed(Slots, "take", seconds, time.process_time):
            steps = sum(1 for _ in islice(loader, 512))
        print(
            f"Counting, {ranks} ranks of {batch_size}: {sum(seconds) / steps * 1e3:.2f} ms a step"
        )


def first_batch(folder: Path, state: dict[str, Any], rank: int) -> float:
    loader, began = module(folder, 32).train_dataloader(rank, 2), time.process_time()
    loader.load_state_dict(state)
    next(iter(loader))
    return time.process_time() - began


def on_rank(rank: int, folder: Path, store_port: int) -> None:
    dist.init_process_group(
        "gloo", store=dist.TCPStore("127.0.0.1", store_port), rank=rank, world_size=2
    )
    loader = module(folder, 32).train_dataloader()
    batches, posts, saves, states = iter(loader), list[float](), [], []
    with timed(SharedLanes, "post", posts, time.perf_counter):
        for number in range(SAVES):
            for _ in islice(batches, STEPS + 11 * number):
                time.sleep(STEP_SECONDS)
                dist.barrier()
            began = time.perf_counter()
            states.append(loader.state_dict())
            saves.append(time.perf_counter() - began)
    dist.destroy_process_group()
    if rank == 0:
        print(f"Posting, 2 ranks: {sum(posts) / len(posts) * 1e3:.3f} ms a step")
        print(f"A save: {median(saves) * 1e3:.1f} ms")
        for other, whose in enumerate(("the rank that saved", "the other rank")):
            seconds = [first_batch(folder, state, other) for state in states]
            figures = f"{median(seconds) * 1e3:.0f} ms, at most {max(seconds) * 1e3:.0f}"
            print(f"A resume's first batch on {whose}: {figures}")


def main() -> None:
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as root:
        counting(write(Path(root, "many"), 1024, 100))
        store = dist.TCPStore("127.0.0.1", 0, is_master=True)
        arguments = write(Path(root, "long"), 16, 10_000), store.port
        torch.multiprocessing.spawn(on_rank, arguments, 2)  # type: ignore[attr-defined,no-untyped-call]


if __name__ == "__main__":
    main()
