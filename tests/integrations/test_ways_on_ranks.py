"""Options that streams and on-demand sources share with cached ones, on two ranks with workers."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lightning_sampling import SamplingDataModule

from support.data import flat, write_shards
from support.ranks import on_ranks
from support.training import Recorder, SaveEveryBatch, fit

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*too few")]

EXCLUDED = [(f"shards/{number:03}.jsonl", 1) for number in range(16)]


def rows():
    stream = {"path": "shards", "streaming": True, "shuffle_buffer": 4, "exclude": EXCLUDED}
    table = {"path": "table.parquet", "on_demand": True, "partition_by": "label"}
    table |= {"hold_out_by": "user", "val_split": 0.25}
    sources = {"s": stream | {"max_samples": 48}, "t": table | {"max_samples": 48}}
    return SamplingDataModule(sources, 8, num_workers=2)


def add_length(row):
    """Give each token its whole document's length, which a piece of one cannot tell."""
    return {"input_ids": row["input_ids"] + 1000 * len(row["input_ids"])}


def documents():
    load = {"documents": True, "dtype": "uint16", "eos_id": 0}
    source = {"path": "tokens.bin", "load": load, "on_demand": True, "map": add_length}
    lm = {"max_length": 16, "packing": "concat"}
    return SamplingDataModule({"s": source | {"max_samples": 48}}, 4, num_workers=2, lm=lm)


def train_and_resume():
    """Return each run's steps, and those of a resume from its third."""
    results = {}
    for make in (rows, documents):
        options = {"strategy": "ddp", "devices": 2, "max_epochs": 1, "num_sanity_val_steps": 0}
        whole = fit(make(), Recorder(), callbacks=[SaveEveryBatch()], **options)
        resumed = fit(make(), Recorder(), "after-3.ckpt", **options)
        assert resumed.steps == whole.steps[3:] != []
        evaluated = flat(origin.rows for origin in whole.evaluated)
        results[make.__name__] = whole.steps, evaluated
    return results


def test_each_gives_the_right_rows_and_resumes_exactly():
    write_shards("shards", [3] * 16, start=1000)
    ids = np.arange(120)
    table = pa.table({"id": ids, "user": ids % 23, "label": ids % 2})
    pq.write_table(table, "table.parquet", row_group_size=10)
    # Each token is its document's length, or the 0 that ends the document.
    sizes = np.random.default_rng(0).integers(2, 40, 400).tolist()
    np.array(flat([*[size] * (size - 1), 0] for size in sizes), "<u2").tofile("tokens.bin")
    by_rank = on_ranks(2, train_and_resume)

    steps = flat(result["rows"][0] for result in by_rank)
    given = flat(zip(step["origin"], step["values"], strict=True) for step in steps)
    streamed = [value for (name, _), value in given if name == "s"]
    assert len(streamed) == 48 and all((value - 1000) % 3 != 1 for value in streamed)
    trained = {row: name for (name, row), _ in given if name != "s"}
    assert len(trained) == 48 and all(name == f"t/{row % 2}" for row, name in trained.items())
    held_users = {row % 23 for result in by_rank for row in result["rows"][1]}
    assert held_users and held_users.isdisjoint(row % 23 for row in trained)

    steps = flat(result["documents"][0] for result in by_rank)
    assert len({row for step in steps for _, row in step["origin"]}) == 48
    lengths, tokens = np.divmod([step["values"] for step in steps], 1000)
    assert ((tokens == lengths) | (tokens == 0)).all()
