"""The same file and options give the same rows, whether cached, streamed or read on demand."""

import csv
import json
import random
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from lightning_sampling import SamplingDataModule, SamplingError

from support.data import write_jsonl

WAYS = {"cached": {}, "streamed": {"streaming": True}, "on demand": {"on_demand": True}}
CELLS = {
    "whole": lambda rng, row: rng.randrange(-5, 1000),
    "real": lambda rng, row: rng.randrange(100) / 4 + 0.125,
    "whole, then real": lambda rng, row: 2.5 if row == 2 else rng.randrange(100),
    "text": lambda rng, row: rng.choice(["a", "NA", "naïve", "two words", 'a "quote"']),
    "flag": lambda rng, row: rng.random() < 0.5,
    "gaps": lambda rng, row: None if row % 7 == 3 else row,
    "tokens": lambda rng, row: [rng.randrange(50) for _ in range(3)],
}


def write_files(rng, form, count):
    """Write files whose ids count on, and return their folder. Any may lack a column."""
    Path("set").mkdir()
    names = [name for name in CELLS if rng.random() < 0.6 and (form, name) != ("csv", "tokens")]
    first = 0
    for number in range(count):
        own = [name for name in names if not number or rng.random() < 0.8]
        ids = range(first, first := first + rng.choice([5, 256, 300, 600]))
        rows = [{"id": row, **{name: CELLS[name](rng, row) for name in own}} for row in ids]
        write_file(rng, f"set/{number}.{form}", rows)
    return "set"


def write_file(rng, path, rows):
    if path.endswith("parquet"):
        size = rng.choice([7, 100, 256, 1000])
        pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=size)
    elif path.endswith("jsonl"):
        write_jsonl(path, rows)
    else:
        with open(path, "w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, list(rows[0]))
            writer.writeheader()
            writer.writerows(rows)


def describe(value):
    """Return a value with its types spelled out, since 7 == 7.0."""
    if isinstance(value, dict):
        return {key: describe(item) for key, item in value.items()}
    if isinstance(value, torch.Tensor):
        return f"{value.dtype} {value.tolist()}"
    return repr(value)


def note_row(row):
    return {"given to map": json.dumps(describe(row)), "clipped": max(0, 3.5 - row["id"] % 9)}


def note_batch(batch):
    ids = batch["id"]
    return {"given to map": [f"{json.dumps(describe(batch))[:200]} {ids[0]}+{len(ids)}"] * len(ids)}


def note_transform(row):
    return {**row, "given to transform": json.dumps(describe(row))}


def keep_row(row):
    return row["id"] % 3 != 1


def keep_batch(batch):
    return [(row + len(batch["id"])) % 3 != 1 for row in batch["id"]]


def draw_options(rng, may_batch):
    options, is_batched = {}, rng.random() < 0.6 and may_batch
    if rng.random() < 0.7:
        options |= {"map": note_batch if is_batched else note_row, "batched": is_batched}
    if rng.random() < 0.3:
        options |= {"filter": keep_batch if is_batched else keep_row, "batched": is_batched}
    if rng.random() < 0.4:
        options["transform"] = note_transform
    elif rng.random() < 0.3:
        options["fields"] = {"number": "id"}
    return options


@pytest.mark.mostly_slow
@pytest.mark.parametrize("seed", range(45))
def test_rows_types_and_batches_are_the_same_in_every_way(seed):
    rng = random.Random(seed)
    form = ["parquet", "jsonl", "csv"][seed % 3]
    path = write_files(rng, form, files := rng.choice([1, 1, 3]))
    # A stream cannot know how many rows its earlier files have, so its batches start at each file.
    options, batch_size = draw_options(rng, may_batch=files == 1), rng.choice([1, 2, 64])
    module = {"shuffle": False, "collate_fn": rng.choice([None, list])}

    def read(way):
        source = {"path": path, **options, **WAYS[way]}
        if way == "streamed":
            source["max_samples"] = len(cached_rows)
        data = SamplingDataModule({"s": source}, batch_size, **module)
        batches, rows = [], []
        for batch in data.train_dataloader():
            batches.append(list(map(describe, batch)) if module["collate_fn"] else describe(batch))
            rows += data.origin.rows
        return batches, rows if files == 1 else range(len(rows))

    cached, cached_rows = read("cached")
    assert read("streamed") == (cached, cached_rows)
    if form == "parquet" and "filter" not in options:
        assert read("on demand") == (cached, cached_rows)


@pytest.mark.mostly_slow
@pytest.mark.parametrize("way", WAYS)
def test_a_batched_map_gets_the_same_batches_when_rows_are_shuffled(way):
    pq.write_table(pa.table({"id": range(600)}), "rows.parquet", row_group_size=100)

    def note_first(batch):
        return {"first": [batch["id"][0]] * len(batch["id"])}

    source = {"path": "rows.parquet", "map": note_first, "batched": True, **WAYS[way]}
    batches = list(SamplingDataModule({"s": source}, 50, num_workers=2).train_dataloader())
    ids, firsts = (torch.cat([batch[key] for batch in batches]) for key in ("id", "first"))
    assert sorted(ids.tolist()) == list(range(600)) != ids.tolist()
    assert firsts.tolist() == (ids // 256 * 256).tolist()


@pytest.mark.parametrize(
    "change, dtype",
    [
        (lambda row: row, torch.float64),
        (lambda row: {"x": 2 * row["x"]}, torch.float64),
        (lambda row: {"x": int(row["x"])}, torch.int64),
    ],
)
@pytest.mark.parametrize("way", ["cached", "streamed"])
def test_a_column_has_one_type_after_map(way, change, dtype):
    write_jsonl("rows.jsonl", [{"x": 7}, {"x": 8}, {"x": 2.5}])
    source = {"path": "rows.jsonl", "map": change, "max_samples": 3, **WAYS[way]}
    data = SamplingDataModule({"s": source}, 1, shuffle=False)
    assert [batch["x"].dtype for batch in data.train_dataloader()] == [dtype] * 3


def halve_late_rows(row):
    return {"y": row["id"] / 2 if row["id"] >= 400 else 0}


@pytest.mark.parametrize("way", ["streamed", "on demand"])
@pytest.mark.parametrize("options", [{}, {"max_bad_rows": 1000}])
def test_a_float_that_map_gives_only_in_late_rows_is_an_error(way, options):
    pq.write_table(pa.table({"id": range(600)}), "rows.parquet", row_group_size=100)
    source = {"path": "rows.parquet", "map": halve_late_rows, **WAYS[way], **options}
    with pytest.raises(
        SamplingError, match=r"row 400\b.*column 'y' has 200.0.*Return float\(value\) from map"
    ):
        list(SamplingDataModule({"s": source}, 50, shuffle=False).train_dataloader())


@pytest.mark.parametrize("way", WAYS)
def test_an_integer_that_map_gives_only_in_late_rows_becomes_a_float(way):
    pq.write_table(pa.table({"id": range(600)}), "rows.parquet", row_group_size=100)
    source = {"path": "rows.parquet", "map": lambda row: {"y": max(0, 399.5 - row["id"])}}
    batches = SamplingDataModule({"s": source | WAYS[way]}, 50, shuffle=False).train_dataloader()
    assert [batch["y"].dtype for batch in batches] == [torch.float64] * 12


@pytest.mark.parametrize("way", WAYS)
def test_map_gets_a_files_own_integers_and_batches_get_floats(way):
    Path("set").mkdir()
    pq.write_table(pa.table({"x": [7] * 300}), "set/0.parquet")
    pq.write_table(pa.table({"x": [2.5] * 300}), "set/1.parquet")
    source = {"path": "set", "map": lambda row: {"text": str(row["x"])}, **WAYS[way]}
    first, second = SamplingDataModule({"s": source}, 300, shuffle=False).train_dataloader()
    assert (first["text"][0], second["text"][0]) == ("7", "2.5")
    assert first["x"].dtype == second["x"].dtype == torch.float64
