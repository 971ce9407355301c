"""What 1,000 partitions of 10 million rows cost. Prints the table of docs/benchmarks.md.

python -m benchmarks.partitions
"""

import os
import tempfile
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from benchmarks.measure import rate, short
from lightning_sampling import SamplingDataModule

ROWS, VALUES, BATCH_SIZE = 10**7, 1000, 256


def measured(source: dict[str, object]) -> tuple[float, float]:
    """Seconds to the first batch, and then rows a second."""
    start = time.perf_counter()
    loader = SamplingDataModule({"table": source}, BATCH_SIZE).train_dataloader()
    next(iter(loader))
    return time.perf_counter() - start, rate(loader, lambda batch: len(batch["id"]))


def main() -> None:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["LIGHTNING_SAMPLING_CACHE"] = folder
        numbers = (VALUES * np.random.default_rng(0).random(ROWS) ** 2).astype(np.int64)
        sites = pa.array([f"site{number}" for number in range(VALUES)]).take(numbers)
        pq.write_table(pa.table({"id": np.arange(ROWS), "site": sites}), f"{folder}/rows.parquet")
        plain: dict[str, object] = {"path": f"{folder}/rows.parquet"}
        measured(plain)  # Converts the file.
        partitioned = plain | {"partition_by": "site", "partition_weights": "equal"}
        runs = {"No partitions": plain, "The first time": partitioned, "Later": partitioned}
        print("| | to the first batch | rows/s |\n|---|---:|---:|")
        for name, source in runs.items():
            seconds, rows = measured(source)
            print(f"| {name} | {seconds:.2f} s | {short(rows)} |")


if __name__ == "__main__":
    main()
