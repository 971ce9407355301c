"""Measure beside the peers, and print the tables of docs/benchmarks.md.

python -m benchmarks.speed [GROUP ...] [--chart docs/benchmarks.png]
"""

import argparse
import logging
import tempfile
import warnings
from pathlib import Path

import datasets
import torch
from matplotlib.figure import Figure

from benchmarks import (
    first_read,
    order,
    packing,
    pretraining,
    rows,
    scaling,
    streams,
    tokenizing,
    waiting,
)
from benchmarks.measure import Result

GROUPS = {
    "first_read": first_read.results,
    "tokenizing": tokenizing.results,
    "order": lambda folder: order.results(),
    "rows": rows.results,
    "packing": packing.results,
    "pretraining": pretraining.results,
    "streams": streams.results,
    "waiting": waiting.results,
}


def times(ratio: float) -> str:
    return f"{ratio:,.0f}x" if ratio >= 100 else f"{ratio:.2g}x" if ratio < 10 else f"{ratio:.0f}x"


def chart(results: list[Result], path: str) -> None:
    figure = Figure(figsize=(9, 1 + 0.3 * len(results)), layout="constrained")
    axes = figure.subplots()
    names = [result.work for result in results]
    axes.barh(names, [result.ratio - 1 for result in results], left=1, color="#30475e")
    for place, result in enumerate(results):
        axes.text(1.15 * max(result.ratio, 1), place, times(result.ratio), va="center")
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.set(xscale="log", xlabel="times as fast as the peer", ylim=(len(results) - 0.4, -0.6))
    ratios = [1, *(result.ratio for result in results)]
    axes.set_xlim(min(ratios) / 2, 4 * max(ratios))
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", default=[*GROUPS, "scaling"])
    parser.add_argument("--chart")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    datasets.disable_progress_bars()
    # Every contender gets one thread, as a rank that shares its cores with workers does.
    torch.set_num_threads(1)

    results = []
    with tempfile.TemporaryDirectory() as folder:
        # First, while this process holds no freed memory for a fork to reuse.
        if "scaling" in arguments.groups:
            print(*scaling.table(Path(folder)), "", sep="\n")
        print("| work | ours | peers | ratio |\n|---|---|---|---:|")
        for group in arguments.groups:
            for result in GROUPS[group](Path(folder)) if group != "scaling" else ():
                cells = result.work, result.ours, result.peers, times(result.ratio)
                print(f"| {' | '.join(cells)} |", flush=True)
                results.append(result)
    if arguments.chart:
        chart(results, arguments.chart)


if __name__ == "__main__":
    main()
