"""Timing and memory, each run in a fresh fork so that no contender warms another's caches."""

import multiprocessing
import os
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import islice
from typing import Any

import psutil


@dataclass(frozen=True)
class Result:
    """`ratio` is above 1 where we are better."""

    work: str
    ours: str
    peers: str
    ratio: float


def forked(function: Callable[[], Any]) -> Any:
    """Run with an empty cache of ours."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as cache:

        def run() -> None:
            os.environ["LIGHTNING_SAMPLING_CACHE"] = cache
            sender.send(function())

        process = context.Process(target=run)
        process.start()
        sender.close()
        try:
            return receiver.recv()
        finally:
            process.join()


def medians(contenders: dict[str, Callable[[], float]], repeats: int = 3) -> dict[str, float]:
    """The contenders take turns, so that a slow spell of the machine falls on all of them."""
    rounds = [{name: forked(run) for name, run in contenders.items()} for _ in range(repeats)]
    return {name: statistics.median(figures[name] for figures in rounds) for name in contenders}


def cost(function: Callable[[], Any]) -> tuple[float, float]:
    """Seconds, and the peak growth in MB of memory that is not a mapped file."""

    def held() -> int:
        memory = psutil.Process().memory_info()
        return int(memory.rss - memory.shared)

    def run() -> tuple[float, float]:
        readings, done = [held()], threading.Event()

        def watch() -> None:
            while not done.wait(0.02):
                readings.append(held())

        threading.Thread(target=watch, daemon=True).start()
        start = time.perf_counter()
        kept = function()
        seconds = time.perf_counter() - start
        done.set()
        readings.append(held())
        del kept
        return seconds, (max(readings) - readings[0]) / 1e6

    return forked(run)  # type: ignore[no-any-return]


def rate(batches: Iterable[Any], size: Callable[[Any], int], seconds: float = 2.0) -> float:
    """Items per second once under way, until the time or the batches run out."""
    iterator, count = iter(batches), 0
    list(islice(iterator, 20))
    start = time.perf_counter()
    for batch in iterator:
        count += size(batch)
        if time.perf_counter() - start > seconds:
            break
    return count / (time.perf_counter() - start)


def against_best(work: str, rates: dict[str, float], unit: str) -> Result:
    ours = rates.pop("ours")
    peers = ", ".join(f"{name} {short(value)}" for name, value in rates.items())
    return Result(work, f"{short(ours)} {unit}", peers, ours / max(rates.values()))


def short(number: float) -> str:
    size, unit = next(
        scale for scale in ((1e9, "G"), (1e6, "M"), (1e3, "k"), (1, "")) if number >= scale[0]
    )
    return f"{number / size:.3g}{unit}"
