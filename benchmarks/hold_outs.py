"""What a checkpoint pays to remember its held-out rows. Prints a table of docs/benchmarks.md.

python -m benchmarks.hold_outs
"""

import json
import os
import tempfile
import time
import warnings
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from lightning_sampling import SamplingDataModule

CASES = (10**6, 0.01), (10**6, 0.1), (10**7, 0.01), (10**7, 0.1)


def write(path: str, ids: np.ndarray) -> None:
    texts = pa.array(ids).cast(pa.string())
    pq.write_table(pa.table({"id": ids, "value": ids / 7, "text": texts}), path)


def start(share: float, state: dict[str, Any] | None = None) -> tuple[float, dict[str, Any]]:
    """Return the seconds to the first batch, and the state after it."""
    began = time.perf_counter()
    sources = {"table": {"path": "rows.parquet", "val_split": share}}
    data = SamplingDataModule(sources, 256, on_mismatch="continue")
    loader = data.train_dataloader()
    if state:
        loader.load_state_dict(state)
    next(iter(loader))
    return time.perf_counter() - began, loader.state_dict()


def main() -> None:
    warnings.filterwarnings("ignore", "The mixture changed")
    print("| rows | held out | state | first start | resume | after an append | after a shuffle |")
    print("|---:" * 7 + "|")
    for rows, share in CASES:
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            os.environ["LIGHTNING_SAMPLING_CACHE"] = f"{folder}/cache"
            write("rows.parquet", np.arange(rows))
            first, state = start(share)
            seconds = [first, start(share, state)[0]]
            for ids in np.arange(rows + 1000), np.random.default_rng(0).permutation(rows):
                write("rows.parquet", ids)
                seconds.append(start(share, state)[0])
            size = f"{len(json.dumps(state)) / 1e6:.2f} MB"
            times = " | ".join(f"{each:.2f} s" for each in seconds)
            print(f"| {rows:,} | {round(rows * share):,} | {size} | {times} |", flush=True)


if __name__ == "__main__":
    main()
