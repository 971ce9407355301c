"""Many sources run under a low limit on open files."""

import resource
from pathlib import Path

import datasets
import numpy as np
import pytest

from lightning_sampling import SamplingDataModule
from lightning_sampling.cache import stored

from support.data import write_jsonl, write_shards

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def few_files():
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    # Fewer than the sources of any one kind.
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(200, before[0]), before[1]))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, before)


def source_of(kind, number):
    rows = [{"input_ids": [number, row, 1, 1]} for row in range(3)]
    if kind == "tokens":
        np.save(f"{number}.npy", np.array([row["input_ids"] for row in rows], np.uint16))
        return {"path": f"{number}.npy"}
    if kind == "saved":
        datasets.Dataset.from_list(rows).save_to_disk(f"{number}")
        return {"path": f"{number}"}
    path = write_jsonl(f"{number}.jsonl.gz", rows)
    if kind == "stream":
        return {"path": path, "streaming": True, "max_samples": 3, "shuffle_buffer": 1}
    return {"path": path, "filter": bool, "map": dict}


@pytest.mark.parametrize("kind", ["tokens", "saved", "stream", "prepared"])
def test_more_sources_than_open_files(kind):
    sources = {f"s{number}": source_of(kind, number) for number in range(220)}
    data = SamplingDataModule(sources, 64, lm={"max_length": 4, "packing": "best_fit"})
    rows = {tuple(row) for batch in data.train_dataloader() for row in batch.input_ids.tolist()}
    assert len(rows) == 3 * 220


def test_more_token_shards_than_open_files():
    for number in range(4 * 300):
        Path(f"d{number % 4}").mkdir(exist_ok=True)
        np.save(f"d{number % 4}/{number}.npy", np.full((2, 4), number, np.uint16))
    data = SamplingDataModule({f"s{number}": f"d{number}/" for number in range(4)}, 64)
    firsts = [row[0] for batch in data.train_dataloader() for row in batch["input_ids"].tolist()]
    assert sorted(firsts) == sorted([*range(1200)] * 2)


def test_more_parts_than_open_files(monkeypatch):
    monkeypatch.setattr(stored, "_LEAST_PART_BYTES", 0)
    write_shards("data", [1] * 220)
    source = {"path": "data", "map": dict, "num_proc": 2}
    lm = {"tokenizer": "bytes", "max_length": 64, "packing": "none"}
    data = SamplingDataModule({"s": source}, 64, lm=lm)
    assert sorted(row for _ in data.train_dataloader() for row in data.origin.rows) == [*range(220)]
