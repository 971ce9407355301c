"""Reading on demand from a slow server. Prints the tables of docs/benchmarks.md.

python -m benchmarks.on_demand
"""

import asyncio
import multiprocessing
import os
import socket
import tempfile
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from aiohttp import web

from benchmarks import measure
from benchmarks.corpus import labelled
from benchmarks.measure import in_fresh_process, medians, short
from lightning_sampling import SamplingDataModule

LATENCY = 0.05
LM = {"max_length": 2048, "packing": "concat"}
DOCUMENTS = {"dtype": "uint16", "eos_id": 0, "documents": True}
sent = multiprocessing.get_context("fork").Value("q")


@contextmanager
def served(folder: Path) -> Iterator[str]:
    """By a process of its own, which waits before each reply."""

    async def reply(request: web.Request) -> web.FileResponse:
        await asyncio.sleep(LATENCY)
        if request.http_range.stop:
            sent.value += request.http_range.stop - request.http_range.start
        return web.FileResponse(folder / request.match_info["name"])

    (application := web.Application()).router.add_get("/{name}", reply)
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        run = partial(web.run_app, application, sock=listener, print=None)
        (server := multiprocessing.get_context("fork").Process(target=run)).start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.kill()


# Most of a setup here is spent waiting for the server, which is no CPU time.
cost = partial(measure.cost, clock=time.perf_counter)


def module(root: object, names: list[str], **source: Any) -> SamplingDataModule:
    source |= {"path": [f"{root}/{name}" for name in names], "on_demand": True}
    if names[0].endswith(".bin"):
        # The documents of a sparse file are all alike, so each repeats a held-out one.
        sources = {"web": {**source, "load": DOCUMENTS}}
        return SamplingDataModule(sources, 8, lm=LM, duplicates="keep")
    return SamplingDataModule({"web": source}, 64)


def epoch(root: object, names: list[str], **source: Any) -> float:
    """Samples a second, with the wait for the first window."""
    data = module(root, names, **source)
    loader, start = data.train_dataloader(), time.perf_counter()
    for _ in loader:
        pass
    seconds = time.perf_counter() - start
    return data.preview().counts["web"] / seconds


def reading(folder: Path, url: str) -> None:
    texts, tokens = [f"{n}.parquet" for n in range(8)], [f"{n}.bin" for n in range(8)]
    for seed, (text, ids) in enumerate(zip(texts, tokens, strict=True)):
        pq.write_table(labelled("text", 50_000, seed), folder / text, row_group_size=2000)
        drawn = np.random.default_rng(seed).integers(0, 50_000, 20_000_000, np.uint16)
        np.where(drawn < 100, 0, drawn).tofile(folder / ids)
    print("| files | local | 50 ms away | ratio | an epoch fetches | `fraction: 0.1` fetches |")
    print("|---|---:|---:|---:|---:|---:|")
    for kind, names in [("Parquet, text", texts), ("Tokens, with documents", tokens)]:
        size, shares = sum((folder / name).stat().st_size for name in names), []
        rates = medians({str(root): partial(epoch, root, names) for root in (folder, url)})
        for fraction in (1, 0.1):
            sent.value = 0
            in_fresh_process(partial(epoch, url, names, fraction=fraction))
            shares.append(f"{sent.value / size:.1%}")
        local, remote = rates.values()
        cells = f"{short(local)} samples/s", f"{short(remote)} samples/s", f"{remote / local:.2f}"
        print(f"| {kind}, {size / 1e6:.0f} MB | {' | '.join([*cells, *shares])} |", flush=True)


def start(url: str, names: list[str], cache: Path, reads: bool) -> object:
    os.environ["LIGHTNING_SAMPLING_CACHE"] = str(cache)
    loader = module(url, names, val_split=1000).train_dataloader(rank=0, world_size=1024)
    return (loader, next(iter(loader))) if reads else loader


def starting(folder: Path, url: str) -> None:
    """Only the number and the size of the files matter, so they are sparse, or links to one."""
    with open(folder / "tokens", "wb") as file:
        file.truncate(10**10)
    pq.write_table(pa.table({"id": np.arange(10**5)}), folder / "groups", row_group_size=1000)
    print("| corpus | files | first setup | later setups | and the first batch | memory |")
    print("|---|---:|---:|---:|---:|---:|")
    for corpus, count, suffix, original in [
        ("1 trillion tokens", 200, "bin", "tokens"),
        ("10 trillion tokens", 2000, "bin", "tokens"),
        ("20,000 row groups", 200, "parquet", "groups"),
        ("200,000 row groups", 2000, "parquet", "groups"),
    ]:
        names = [f"{count}-{number}.{suffix}" for number in range(count)]
        for name in names:
            (folder / name).hardlink_to(folder / original)
        cache = folder / f"cache-{count}-{suffix}"
        costs = [cost(partial(start, url, names, cache, reads)) for reads in (False, False, True)]
        times = " | ".join(f"{seconds:.1f} s" for seconds, _ in costs)
        print(f"| {corpus} | {count:,} | {times} | {costs[-1][1]:.0f} MB |", flush=True)


def main() -> None:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as name, served(folder := Path(name)) as url:
        reading(folder, url)
        print()
        starting(folder, url)


if __name__ == "__main__":
    main()
