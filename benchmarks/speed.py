"""Measure beside the peers at two sizes, and print the first tables of docs/benchmarks.md.

python -m benchmarks.speed [GROUP ...]
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks import (
    first_read,
    in_memory,
    jobs,
    order,
    packing,
    pretraining,
    rows,
    scaling,
    streams,
    tokenizing,
    waiting,
)
from benchmarks.measure import Result, quieten

GROUPS = {
    "in_memory": in_memory.results,
    "jobs": jobs.results,
    "rows": rows.results,
    "streams": streams.results,
    "tokenizing": tokenizing.results,
    "packing": packing.results,
    "pretraining": pretraining.results,
    "order": order.results,
    "first_read": first_read.results,
    "waiting": waiting.results,
}


def times(ratio: float) -> str:
    return f"{ratio:,.0f}x" if ratio >= 100 else f"{ratio:.2g}x" if ratio < 10 else f"{ratio:.0f}x"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", default=[*GROUPS, "scaling"])
    arguments = parser.parse_args()
    quieten()

    def measure(group: str, scale: int) -> list[Result]:
        with tempfile.TemporaryDirectory() as folder:
            return list(GROUPS[group](Path(folder), scale))

    print("| work | ours | peers | ratio | at 10x |\n|---|---|---|---:|---:|")
    for group in (group for group in arguments.groups if group != "scaling"):
        for usual, large in zip(measure(group, 1), measure(group, 10), strict=True):
            cells = usual.work, usual.ours, usual.peers, times(usual.ratio), times(large.ratio)
            print(f"| {' | '.join(cells)} |", flush=True)
    if "scaling" in arguments.groups:
        with tempfile.TemporaryDirectory() as folder:
            print("", *scaling.table(Path(folder)), sep="\n")


if __name__ == "__main__":
    main()
