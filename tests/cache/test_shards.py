"""Preparing in shards: what runs again, and that the way the work was split never shows."""

import multiprocessing
import os
import random
import shutil
import signal
import sqlite3
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lightning_sampling import SamplingDataModule, SamplingError
from lightning_sampling.cache import stored
from lightning_sampling.files import convert
from lightning_sampling.order.integers import make_key
from lightning_sampling.sources import row_job

from support.chats import tokenizer
from support.data import Numbers, flat, read_all, write_jsonl, write_shards
from support.shards import BYTES, Logged, is_not_seventh, logged, module, noisy, outcome, parts_run


@pytest.fixture
def small_shards(monkeypatch):
    monkeypatch.setattr(row_job, "_MIN_SERIAL_SHARD_SIZE", 0)


@pytest.fixture(params=["copied", "in place"])
def joining(request, monkeypatch):
    if request.param == "copied":
        monkeypatch.setattr(stored, "_MOST_PARTS", 0)


def each_way(source, **options):
    """Yield a module for this process, `num_proc` and an executor, each with an empty cache."""
    with ThreadPoolExecutor(2) as threads:
        for own, shared in ({}, {}), ({"num_proc": 2}, {}), ({}, {"executor": threads}):
            shutil.rmtree(".cache", ignore_errors=True)
            yield module(source | own, **options, **shared)


def noisy_at_last(row):
    return noisy(row) if row["id"] > 650 else row


def with_neighbours(batch):
    return {"text": [f"{batch['id'][0]} to {batch['id'][-1]}"] * len(batch["id"])}


def ragged(row):
    late = {"late": [{"a": 1}]} if row["id"] > 600 else {}
    return {"value": row["id"] if row["id"] < 290 else 0.5, "nested": {row["id"] // 400: 1}} | late


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    ("source", "options"),
    [
        ({"map": noisy, "filter": is_not_seventh, "limit": 600}, {"collate_fn": list}),
        ({"map": noisy_at_last}, {"collate_fn": list}),
        ({"map": with_neighbours, "batched": True}, {"collate_fn": list}),
        ({"map": ragged}, {"collate_fn": list}),
        ({"filter": is_not_seventh, "val_split": 0.1}, {"lm": BYTES}),
    ],
    ids=["random", "random at last", "batched", "types", "tokens"],
)
def test_the_result_is_that_of_one_file_in_one_shard(source, options, joining):
    write_shards("one", [700]), write_shards("many", [290, 1, 409])
    expected = outcome(module({"path": "one", **source}, **options))
    for data in each_way({"path": "many", **source}, **options):
        assert outcome(data) == expected


def test_a_random_map_is_seeded_for_each_batch_of_the_whole_source(small_shards):
    write_shards("data", [100, 500])
    rows = read_all({"path": "data", "map": lambda row: {"noise": random.random()}})
    for begin in 0, 256, 512:
        generator = random.Random(make_key("preprocess", "sources.s", begin))
        assert all(row["noise"] == generator.random() for row in rows[begin : begin + 256])


def test_a_random_function_that_remembers_rows_is_given_each_row_once():
    write_shards("data", [300, 400])
    seen = set()

    def is_new(row):
        return not (row["id"] in seen or seen.add(row["id"]))

    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        rows = read_all({"path": "data", "filter": is_new, "map": noisy})
    assert [row["id"] for row in rows] == list(range(700))


@pytest.mark.slow
def test_a_row_that_fails_only_under_the_wrong_seeds_is_no_error():
    write_shards("data", [100, 100])
    right = random.Random(make_key("preprocess", "sources.s", 0)).random()

    def checked(row):
        assert row["id"] != 100 or random.random() == right
        return row

    for data in each_way({"path": "data", "map": checked}):
        assert data.preview().counts == {"s": 200}


def test_files_share_their_columns_and_types():
    Path("data").mkdir()
    Path("data/a.csv").write_text("code,n\n007,1\n")
    assert read_all({"path": "data", "map": dict}) == [{"code": "007", "n": 1}]
    Path("data/b.csv").write_text("code,n,more\n12,x,2\n")
    rows = [{"code": "007", "n": "1", "more": None}, {"code": "12", "n": "x", "more": 2}]
    assert read_all({"path": "data", "map": dict}) == rows


def test_a_table_is_converted_again_only_if_another_makes_its_column_text():
    Path("data").mkdir()
    for name, cell in {"a": "x", "b": "y"}.items():
        Path(f"data/{name}.csv").write_text(f"id;n\n1;{cell}\n")
    assert parts_run(module("data")) == {"reading tables": 2}
    # Alone, the second could not be read.
    for name, cell in {"c": "7", "d": "1,234"}.items():
        Path(f"data/{name}.csv").write_text(f"id;n\n1;{cell}\n")
    assert parts_run(module("data")) == {"reading tables": 2, "converting": 2}
    assert [row["n"] for row in read_all("data")] == ["x", "y", "7", "1,234"]


@pytest.mark.parametrize("name", ["data/0000.jsonl", "data/last.jsonl"])
def test_adding_a_file_prepares_that_file_alone(name, joining):
    write_shards("data", [30, 40])
    source = {"path": "data", "filter": is_not_seventh, "map": Logged(), "val_split": 5}
    steps = "converting", "filter and map", "tokenizing"
    assert parts_run(module(source, lm=BYTES)) == dict.fromkeys(steps, 2)
    logged(), write_jsonl(name, [{"id": 99, "text": "new"}, {"id": 100, "text": "newer"}])
    assert parts_run(grown := module(source, lm=BYTES)) == dict.fromkeys(steps, 1)
    assert logged()[0] == [99, 100]
    result = outcome(grown)
    shutil.rmtree(".cache")
    assert result == outcome(module(source, lm=BYTES))


def test_changing_a_hold_out_tokenizes_nothing():
    write_shards("data", [30, 40])
    assert parts_run(module({"path": "data"}, lm=BYTES))["tokenizing"] == 2
    for held in {"val_split": 9}, {"val_split": 0.5, "test_split": 3, "max_val_samples": 4}:
        assert parts_run(module({"path": "data", **held}, lm=BYTES, split_seed=3)) == {}


def test_a_bad_row_that_no_role_has_is_no_error():
    rows = [{"text": f"good {number}"} for number in range(20)]
    source = {"val_split": 10, "max_val_samples": 1}
    lm = BYTES | {"packing": "none"}
    used = {
        row for _, some in outcome(module({"dataset": rows, **source}, lm=lm))[0] for row in some
    }
    rows[min(set(range(20)) - used)] = {"text": 5}
    assert len(module({"dataset": rows, **source}, lm=lm).preview().counts) == 1


def test_limit_comes_first_and_shards_are_found_whatever_ran_them():
    source = {"dataset": Numbers(10**9), "limit": 600, "map": Logged()}
    assert parts_run(module(source | {"num_proc": 2})) == {"filter and map": 3}
    ids, processes = logged()
    assert len(set(ids)) == len(ids) == 600 and os.getpid() not in processes
    shutil.rmtree(next(Path(".cache/v2").glob("prepared-*/parts.json")).parent)
    assert [row["id"] for row in read_all(source)] == ids and logged()[0] == []


def test_num_proc_tokenizes_a_large_file_in_shards():
    write_shards("data", [700])
    lm = BYTES | {"tokenizer": tokenizer()}
    data = module({"path": "data", "num_proc": 2}, lm=lm)
    assert parts_run(data) == {"converting": 1, "tokenizing": 3}
    result = outcome(data)
    shutil.rmtree(".cache")
    assert result == outcome(module({"path": "data"}, lm=lm))


def test_a_large_parquet_file_is_converted_in_shards(monkeypatch, caplog, joining):
    monkeypatch.setattr(convert, "_SHARD_BYTES", 1000)
    Path("data/lang=en").mkdir(parents=True)
    table = pa.table({"id": range(600)})
    with pq.ParquetWriter("data/lang=en/a.parquet", table.schema) as writer:
        for begin, end in (0, 0), (0, 10), (10, 250), (250, 250), (250, 590), (590, 600):
            writer.write_table(table[begin:end])
    Path("data/lang=en/b.jsonl").write_text('{"id": 600}\n{\n')
    source = {"path": "data/*/*", "max_bad_rows": 1}
    assert parts_run(module(source)) == {"converting": 4}
    assert read_all(source) == [{"id": n, "lang": "en"} for n in range(601)]
    assert "b.jsonl, line 2" in caplog.text


def test_a_killed_job_keeps_its_finished_shards(small_shards):
    write_shards("data", [1000])
    source = {"path": "data", "map": Logged(fatal=600)}
    job = multiprocessing.Process(target=module(source).prepare_data)
    job.start(), job.join(60)
    assert job.exitcode == -signal.SIGKILL and logged()[0] == list(range(600))
    assert [row["twice"] for row in read_all(source)] == list(range(0, 2000, 2))
    assert logged()[0] == list(range(512, 1000))
    assert not list(Path(".cache").rglob("*.draft"))


def test_a_damaged_shard_is_the_only_one_to_run_again():
    write_shards("data", [30, 40])
    rows = read_all(source := {"path": "data", "map": Logged()})
    min(Path(".cache/v2").glob("prepared-*/rows.arrow"), key=os.path.getsize).write_bytes(b"")
    logged()
    with pytest.warns(UserWarning, match="is damaged"):
        assert read_all(source) == rows
    assert logged()[0] == list(range(30))


def fails_at_times(row):
    return {"inverse": 1 / (row["id"] % 250 - 200)}


@pytest.mark.mostly_slow
@pytest.mark.parametrize(("limit", "row"), [(0, 200), (1, 450), (2, 700)])
def test_bad_rows_are_counted_over_all_shards_in_turn(limit, row):
    write_shards("data", [300, 500])
    source = {"path": "data", "map": fails_at_times, "max_bad_rows": limit}
    for data in each_way(source):
        with pytest.raises(SamplingError, match=f"^sources.s, row {row}: map failed with Zero"):
            data.prepare_data()


def distinct(path, seen=None, **options):
    seen = set() if seen is None else seen
    keep = lambda row: not (row["id"] in seen or seen.add(row["id"]))  # noqa: E731
    return {"path": path, "filter": keep, **options}


@pytest.mark.parametrize("num_proc", [None, 2])
def test_a_function_that_remembers_rows_sees_them_all_in_turn(num_proc):
    paths = [write_jsonl(f"{name}.jsonl", [{"id": 1}, {"id": ord(name)}]) for name in "abc"]
    for own in paths[:2], paths[:2], paths[1:], paths:
        expected = [1, *(ord(path[0]) for path in map(str, own))]
        assert [row["id"] for row in read_all(distinct(own, num_proc=num_proc))] == expected


def test_a_function_that_remembers_rows_is_refused_under_an_executor():
    paths = [write_jsonl(f"{name}.jsonl", [{"id": 1}]) for name in "ab"]
    with ThreadPoolExecutor(1) as executor, pytest.raises(SamplingError, match="its own state"):
        read_all(distinct(paths), executor=executor)


def test_sources_that_share_such_a_function_get_the_rows_of_a_fresh_build():
    def read(later):
        seen = set()
        write_jsonl("a.jsonl", [{"id": 1}]), write_jsonl("b.jsonl", [{"id": 1}, {"id": later}])
        sources = {name: distinct(f"{name}.jsonl", seen) for name in "ab"}
        return sorted(
            flat(b["id"].tolist() for b in SamplingDataModule(sources).train_dataloader())
        )

    assert [read(2), read(2), read(3)] == [[1, 2], [1, 2], [1, 3]]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*cache_version")
def test_no_shard_is_kept_of_a_function_that_cannot_be_seen_into(joining):
    write_shards("data", [3, 4])
    base, lm = sqlite3.connect(":memory:"), BYTES | {"packing": "none"}
    source = {"path": "data", "map": lambda _: {"text": str(base.total_changes)}, "num_proc": 2}
    for changes in "0", "1":
        batch = next(iter(module(source, lm=lm).train_dataloader()))
        assert batch.input_ids[:, 0].tolist() == [ord(changes)] * 7
        base.executescript("create table if not exists t (a); insert into t values (1)")


def test_a_copied_cache_has_all_that_a_run_needs(monkeypatch, joining):
    write_shards("data", [30, 40])
    source = {"path": "data", "filter": is_not_seventh, "map": noisy, "val_split": 5}
    expected = outcome(module(source, lm=BYTES))
    Path(".cache").rename("moved")
    monkeypatch.setenv("LIGHTNING_SAMPLING_CACHE", "moved")
    assert parts_run(data := module(source, lm=BYTES)) == {}
    assert outcome(data) == expected
