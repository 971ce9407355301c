"""Corpora for `on_demand`."""

import os
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from lightning_sampling import SamplingDataModule


def write_groups(folder="set", files=4, groups=10, rows=8, width=0, start=0):
    """Rows whose `id` is their number, with `width` random bytes each."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    for number in range(files):
        first, random = start + number * groups * rows, np.random.default_rng(number)
        columns = {"id": np.arange(first, first + groups * rows)}
        if width:
            columns["blob"] = [random.bytes(width) for _ in range(groups * rows)]
        pq.write_table(
            pa.table(columns), f"{folder}/{number}.parquet", rows, write_statistics=False
        )
    return sum(path.stat().st_size for path in Path(folder).iterdir())


def on_demand(path="set", batch_size=8, module=None, **source):
    return SamplingDataModule(
        {"s": {"path": path, "on_demand": True, **source}}, batch_size, **(module or {})
    )


def cached_blocks():
    return list(Path(os.environ["LIGHTNING_SAMPLING_CACHE"]).glob("blocks-*/*.arrow"))
