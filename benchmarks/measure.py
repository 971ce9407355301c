"""CPU time and memory. Each turn has a fresh process, so that none warms another's caches."""

import gc
import logging
import multiprocessing
import os
import pickle
import statistics
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import islice
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle
import datasets
import psutil
import torch


@dataclass(frozen=True)
class Result:
    """`ratio` is above 1 where we are better."""

    work: str
    ours: str
    peers: str
    ratio: float


def cpu_seconds() -> float:
    """Return the CPU time of this process and its workers, whether those run or have ended."""
    seconds = time.process_time() + os.times().children_user + os.times().children_system
    for child in multiprocessing.active_children():
        times = psutil.Process(child.pid).cpu_times()
        seconds += times.user + times.system
    return seconds


def seconds_of(function: Callable[[], object]) -> float:
    """Return the CPU time that a call takes."""
    start = cpu_seconds()
    function()
    return cpu_seconds() - start


def quieten() -> None:
    """Give the process one thread, as a rank that shares its cores has, and silence it."""
    os.environ.update(TOKENIZERS_PARALLELISM="false", TQDM_DISABLE="1")
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    datasets.disable_progress_bars()
    # Or each load would be reported to a server.
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False


def _run_turn(pickled: bytes, cache: str, sender: Connection) -> None:
    os.environ["LIGHTNING_SAMPLING_CACHE"] = cache
    multiprocessing.set_start_method("fork", force=True)
    quieten()
    # The imported modules are shared with the server, and a collection would copy their pages.
    gc.freeze()
    sender.send(pickle.loads(pickled)())


def in_fresh_process(function: Callable[[], Any]) -> Any:
    """Run in a process that has an empty cache of ours, and has done nothing but its imports."""
    context = multiprocessing.get_context("forkserver")
    # The process runs the main module again, and finds all that it imports in the server.
    libraries = (name for name in sys.modules if "." not in name and not name.startswith("_"))
    context.set_forkserver_preload([*libraries, *(n for n in sys.modules if "benchmarks." in n)])
    receiver, sender = context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as cache:
        process = context.Process(
            target=_run_turn, args=(cloudpickle.dumps(function), cache, sender)
        )
        process.start()
        sender.close()
        try:
            return receiver.recv()
        finally:
            process.join()


def medians(contenders: dict[str, Callable[[], float]], repeats: int = 3) -> dict[str, float]:
    """The contenders take turns, so that a slow spell of the machine falls on all of them."""
    rounds = [
        {name: in_fresh_process(run) for name, run in contenders.items()} for _ in range(repeats)
    ]
    return {name: statistics.median(figures[name] for figures in rounds) for name in contenders}


def cost(
    function: Callable[[], Any], clock: Callable[[], float] = cpu_seconds
) -> tuple[float, float]:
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
        start = clock()
        kept = function()
        seconds = clock() - start
        done.set()
        readings.append(held())
        del kept
        return seconds, (max(readings) - readings[0]) / 1e6

    return in_fresh_process(run)  # type: ignore[no-any-return]


def rate(batches: Iterable[Any], size: Callable[[Any], int], seconds: float = 1.0) -> float:
    """Items per CPU second once under way, until the time or the batches run out."""
    iterator, count = iter(batches), 0
    list(islice(iterator, 20))
    start, end = cpu_seconds(), time.perf_counter() + seconds
    for batch in iterator:
        count += size(batch)
        if time.perf_counter() > end:
            break
    return count / (cpu_seconds() - start)


def against_best(work: str, rates: dict[str, float], unit: str) -> Result:
    ours = rates.pop("ours")
    peers = ", ".join(f"{name} {short(value)}" for name, value in rates.items())
    return Result(work, f"{short(ours)} {unit}", peers, ours / max(rates.values()))


def against_quickest(work: str, seconds: dict[str, float]) -> Result:
    ours = seconds.pop("ours")
    peers = ", ".join(f"{name} {value:.3g} s" for name, value in seconds.items())
    return Result(work, f"{ours:.3g} s", peers, min(seconds.values()) / ours)


def short(number: float) -> str:
    size, unit = next(
        scale for scale in ((1e9, "G"), (1e6, "M"), (1e3, "k"), (1, "")) if number >= scale[0]
    )
    return f"{number / size:.3g}{unit}"
