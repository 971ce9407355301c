import random
from collections import Counter
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pytest
import torch
from PIL import Image

from lightning_sampling import SamplingDataModule, SamplingError
from lightning_sampling.cache.fingerprint import fingerprint, fingerprint_user_code
from lightning_sampling.config.source import read_source
from lightning_sampling.sources.pipeline import RowPipeline

from support.data import Numbers, flat, ids, read_all, write_jsonl, write_shards
from support.training import check_every_resume


def is_odd(batch):
    return [number % 2 == 1 for number in batch["id"]]


def doubled(batch):
    return {"twice": [2 * number for number in batch["id"]]}


def of_kind(kind, size=600):
    rows = [{"id": number} for number in range(size)]
    if kind in ("file", "stream"):
        stream = {"streaming": True, "limit": size} if kind == "stream" else {}
        return {"path": write_jsonl("a.jsonl", rows), **stream}
    if kind == "hub":
        Path("repo").mkdir(exist_ok=True)
        write_jsonl("repo/train.jsonl", rows)
        return {"path": "repo", "load": {"name": "default"}}
    return {"dataset": Numbers(size) if kind == "custom" else datasets.Dataset.from_list(rows)}


@pytest.mark.parametrize("kind", ["file", "hub", "custom", "table", "stream"])
def test_rows_are_those_of_datasets(kind):
    table = of_kind("table")["dataset"].filter(is_odd, batched=True).map(doubled, batched=True)
    more = {"max_samples": 300} if kind == "stream" else {"num_proc": 2 if kind == "file" else 1}
    source = {**of_kind(kind), "filter": is_odd, "map": doubled, "batched": True, **more}
    assert read_all(source) == table.to_list()
    data = SamplingDataModule({"s": source}, 50)
    assert all(batch["id"].tolist() == list(data.origin.rows) for batch in data.train_dataloader())


@pytest.mark.parametrize("kind", [np.array, torch.tensor, pa.array, tuple])
def test_arrays_are_columns(kind):
    functions = {
        "filter": lambda batch: kind(is_odd(batch)),
        "map": lambda batch: {"twice": kind(doubled(batch)["twice"])},
    }
    data = SamplingDataModule({"s": {**of_kind("custom", 6), **functions, "batched": True}}, 3)
    assert sorted(next(iter(data.train_dataloader()))["twice"].tolist()) == [2, 6, 10]


def test_a_map_may_edit_its_batch_and_not_the_dataset():
    def renamed(batch):
        batch["b"] = batch.pop("a")
        return batch

    rows = [{"a": 1}, {"a": 2, "c": 3}]
    source = {"dataset": rows, "map": renamed, "batched": True}
    assert read_all(source) == [{"b": 1, "c": None}, {"b": 2, "c": 3}] and rows[0] == {"a": 1}


def test_the_cache_tells_batched_from_unbatched(capsys):
    def repeated(given):
        print("called")
        return {"out": given["id"] if isinstance(given["id"], list) else -1}

    source = {**of_kind("file", 300), "map": repeated}
    assert read_all(source)[1]["out"] == -1
    capsys.readouterr()
    assert [read_all(source | {"batched": True})[1]["out"] for _ in "12"] == [1, 1]
    assert capsys.readouterr().out == "called\n" * 2
    released = fingerprint(
        [fingerprint_user_code(None).digest, fingerprint_user_code(doubled).digest], 7
    )
    assert RowPipeline.of(read_source("s", source | {"map": doubled}), 7).digest == released


@pytest.mark.mostly_slow
@pytest.mark.parametrize("option", ["filter", "map"])
@pytest.mark.parametrize("kind", ["file", "custom", "stream"])
def test_the_row_at_fault_is_found(kind, option):
    def failing(batch):
        inverses = [1 / (number % 300 - 7) for number in batch["id"]]
        return {"inverse": inverses} if option == "map" else [True] * len(inverses)

    more = {"max_samples": 598} if kind == "stream" else {"num_proc": 2 if kind == "file" else 1}
    source = {**of_kind(kind), option: failing, "batched": True, **more}
    with pytest.raises(SamplingError, match=rf"sources.s, row 7\b.*{option} failed with ZeroDiv"):
        read_all(source)
    with pytest.raises(SamplingError, match="row 307(.|\n)*more bad rows than the 1"):
        read_all(source | {"max_bad_rows": 1})
    rows = read_all(source | {"max_bad_rows": 2})
    good = [n for n in range(600) if n not in (7, 307)]
    if (kind, option) == ("stream", "map"):
        # As without batched, other rows stand in for them.
        assert [row["id"] for n, row in enumerate(rows) if n in good] == good[:-2]
        assert {rows[7]["id"], rows[307]["id"]} <= set(good)
    else:
        assert [row["id"] for row in rows] == good


def test_a_failed_call_leaves_no_edits():
    def ended(batch):
        for tokens in batch["tokens"]:
            tokens.append(10 // tokens[0])
        return batch

    path = write_jsonl("a.jsonl", [{"tokens": [n]} for n in (1, 2, 5, 0, 10)])
    rows = read_all({"path": path, "map": ended, "batched": True, "max_bad_rows": 1})
    assert [row["tokens"] for row in rows] == [[1, 10], [2, 5], [5, 2], [10, 1]]


@pytest.mark.parametrize("kind", ["custom", "stream"])
@pytest.mark.parametrize(
    ("option", "function", "message"),
    [
        ("map", lambda b: {"id": b["id"] * 2}, "s.map: for rows 0.* 8 for a batch of 4. Each row"),
        ("map", lambda b: {"id": b["id"][:1]}, "'id' is a list of 1 for a batch of 4"),
        ("map", lambda b: {"new": "four"}, "its column 'new' is 'four'"),
        ("map", lambda b: None, "returned None. With batched, return a dict of columns"),
        ("map", lambda b: {"n": [1 / (4 - len(b["id"]))] * len(b["id"])}, "no one row is at fault"),
        ("map", lambda b: __import__("absent"), "rows 0.* to 3.*ModuleNotFound"),
        ("filter", lambda b: True, "s.filter: .*it returned True"),
        ("filter", lambda b: [True], "a list of 1 for a batch of 4"),
        ("filter", lambda b: [[False]] * 4, r"returned \[False\] for a row"),
    ],
)
def test_misuse_is_no_bad_row(kind, option, function, message):
    with pytest.raises(SamplingError, match=message):
        read_all({**of_kind(kind, 4), option: function, "batched": True, "max_bad_rows": 9})


def test_rows_need_named_columns():
    source = {"dataset": [(1, 2)] * 3, "map": doubled, "batched": True, "max_bad_rows": 9}
    with pytest.raises(SamplingError, match="s.batched: needs rows with named.* row 0 is a tuple"):
        read_all(source)


@pytest.mark.parametrize("max_bad_rows", [0, 1])
def test_pictures_that_are_left_alone_stay_out_of_the_cache(max_bad_rows):
    noise = np.random.default_rng(0).integers(0, 255, (20, 64, 64, 3), np.uint8)
    table = datasets.Dataset.from_dict(
        {"id": range(20), "image": list(map(Image.fromarray, noise))}
    )

    def change(batch):
        assert not (max_bad_rows and 19 in batch["id"])
        for number, image in zip(batch["id"], batch["image"], strict=True):
            if number == 3:
                image.putpixel((0, 0), (1, 2, 3))
        return batch | doubled(batch)

    source = {"dataset": table, "filter": is_odd, "map": change, "max_bad_rows": max_bad_rows}
    rows = read_all(source | {"batched": True})
    noise[3, 0, 0] = 1, 2, 3
    assert np.array_equal([row["image"] for row in rows], noise[1 : 20 - max_bad_rows : 2])
    assert sum(path.stat().st_size for path in Path(".cache").rglob("*.arrow")) < 2 * noise[0].size


def by_neighbours(batch):
    return [(number + len(batch["id"]) + batch["id"][0]) % 3 > 0 for number in batch["id"]]


def with_noise(batch):
    return {"id": [n + (sum(batch["id"]) % 7 + random.random()) / 8 for n in batch["id"]]}


def streamed(source=None, **module):
    functions = {"filter": by_neighbours, "map": with_noise, "batched": True}
    source = {"path": "set", "streaming": True, "shuffle_buffer": 70, **functions, **(source or {})}
    return SamplingDataModule({"s": source}, **module)


@pytest.mark.slow
def test_a_streams_batches_do_not_depend_on_the_layout_or_a_hold_out():
    write_shards("set", [600, 3, 300])

    def steps(ranks, workers, **source):
        module = {"batch_size": 60 // ranks, "num_workers": workers}
        module["stream_layout"] = {"ranks": 2, "workers": 1}
        loaders = (
            streamed({"max_samples": 540, **source}, **module).train_dataloader(rank, ranks)
            for rank in range(ranks)
        )
        by_rank = ([batch["id"].tolist() for batch in loader] for loader in loaders)
        return [flat(step) for step in zip(*by_rank, strict=True)]

    assert steps(1, 0) == steps(2, 2) == steps(3, 0)
    in_order = streamed({"max_samples": 700, "shuffle_buffer": None}, batch_size=50, shuffle=False)
    whole = sorted(set(ids(in_order.train_dataloader())))
    data = streamed({"max_samples": len(whole) - 300, "val_split": 300}, batch_size=50)
    assert ids(data.val_dataloader()) == whole[:300]
    assert sorted(ids(data.train_dataloader())) == whole[300:]


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
def test_a_stream_resumes_inside_a_batch(suffix):
    write_shards("set", [600, 3, 300], suffix)
    steps = check_every_resume(lambda: streamed({"max_samples": 300}, batch_size=100))
    assert set(Counter(map(int, flat(step["values"] for step in steps))).values()) == {1}


def test_a_stream_of_many_lanes_resumes_on_another_layout():
    write_shards("set", [300] * 8)
    whole = set(ids(streamed({"max_samples": 2000}, batch_size=100).train_dataloader()))
    first = []
    for rank in (0, 1):
        data = streamed({"max_samples": 400}, batch_size=50)
        first += ids(data.train_dataloader(rank, 2))
    resumed = streamed({"max_samples": 400}, batch_size=100)
    resumed.load_state_dict(data.state_dict())
    loader = resumed.train_dataloader()
    rest = flat(ids(loader) for epoch in (1, 2) if not loader.sampler.set_epoch(epoch))
    assert len(set(first + rest)) == 1200 and set(first + rest) <= whole


def test_a_stream_shows_no_row_beyond_its_limit():
    def counted(batch):
        assert max(batch["id"]) < 15
        return {"size": [len(batch["id"])] * len(batch["id"])}

    source = {"path": write_shards("set", [10, 10]), "streaming": True, "limit": 15}
    rows = read_all(source | {"val_split": 12, "map": counted, "batched": True})
    assert [(row["id"], row["size"]) for row in rows] == [(12, 5), (13, 5), (14, 5)]


@pytest.mark.parametrize("packing", ["none", "best_fit"])
def test_a_stream_is_packed_and_held_out_around_bad_rows(packing):
    def tokenized(batch):
        assert {1, 9}.isdisjoint(batch["id"])
        return {"input_ids": [[number] * 2 for number in batch["id"]]}

    source = {**of_kind("stream", 20), "map": tokenized, "batched": True, "max_bad_rows": 2}
    source |= {"val_split": 2, "max_samples": 17 if packing == "none" else 16}
    data = SamplingDataModule({"s": source}, 1, lm={"max_length": 2, "packing": packing})
    trained, held = (
        {batch["input_ids"][0, 0].item() for batch in loader}
        for loader in (data.train_dataloader(), data.val_dataloader())
    )
    assert held == {0, 2} and trained == set(range(3, 20)) - {9}


def test_a_streams_filter_may_not_remember():
    seen = set()

    def is_new(batch):
        return [not (number in seen or seen.add(number)) for number in batch["id"]]

    with pytest.raises(SamplingError, match="s.filter: keeps other rows when it is given the same"):
        read_all({**of_kind("stream"), "filter": is_new, "batched": True})


def test_classes_are_followed_through_a_batched_map():
    def source(*names):
        features = datasets.Features({"label": datasets.ClassLabel(names=list(names))})
        table = datasets.Dataset.from_dict({"label": range(len(names))}, features)
        moved = {"map": lambda batch: {"y": list(batch["label"])}, "fields": {"y": "y"}}
        return {"dataset": table, "batched": True, **moved}

    data = SamplingDataModule({"a": source("cow", "dog"), "b": source("cat", "dog")}, 4)
    assert sorted(next(iter(data.train_dataloader()))["y"].tolist()) == [0, 1, 2, 2]
    assert data.class_names() == ["cat", "cow", "dog"]
