"""The same files give the same values and types, whether they are cached or streamed."""

import json
import random
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from lightning_sampling import SamplingDataModule, SamplingError
from lightning_sampling.files import stream_types
from lightning_sampling.files.formats import delimited, text

from support.data import read_all, write_jsonl

pytestmark = pytest.mark.filterwarnings("ignore:.*is read as text")


def write(name, rows):
    if name.endswith(".parquet"):
        pq.write_table(pa.Table.from_pylist(rows), name)
    elif name.endswith(".csv"):
        lines = [rows[0], *(row.values() for row in rows)]
        Path(name).write_text("".join(",".join(map(str, line)) + "\n" for line in lines))
    elif name.endswith(".json"):
        Path(name).write_text(json.dumps(rows))
    else:
        write_jsonl(name, rows)
    return name


def describe(value):
    """Return text that tells 7 from 7.0, a tensor's dtype, and one order of keys from another."""
    if isinstance(value, dict):
        return repr({key: describe(item) for key, item in value.items()})
    return repr((value.dtype, value.tolist()) if isinstance(value, torch.Tensor) else value)


def read_both_ways(source, count, batch_size=1, **module):
    """Return the batches of a cached source, having checked that a stream gives the same."""
    results = []
    for streaming in (False, True):
        sources = {"s": {**source, "streaming": streaming, "max_samples": count}}
        data = SamplingDataModule(sources, batch_size, shuffle=False, **module)
        results.append(list(data.train_dataloader()))
    cached, streamed = results
    assert list(map(describe, streamed)) == list(map(describe, cached))
    return cached


@pytest.mark.mostly_slow
@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv", "parquet"])
@pytest.mark.parametrize("files", [[[7, 8, 2.5]], [[7, 8], [2.5]], [[2.5], [7], [8]]], ids=str)
def test_one_float_makes_a_float_column(files, suffix):
    paths = [write(f"{n}.{suffix}", [{"x": x} for x in xs]) for n, xs in enumerate(files)]
    for options in ({}, {"fields": {"x": "x"}}, {"filter": bool}, {"max_bad_rows": 1}):
        batches = read_both_ways({"path": paths, **options}, 3)
        assert [batch["x"].dtype for batch in batches] == [torch.float64] * 3


def test_functions_see_the_values_as_they_were_written():
    path = write("a.jsonl", [{"x": 7, "m": {"a": 1}}, {"x": 2.5, "m": {"a": 2, "b": 3}}])

    def show(row):
        return {"text": f"{row['x']} {row['m']} {row['m']['b']}"}

    for option in ("map", "transform"):
        first, _ = read_both_ways({"path": path, option: show, "fields": {"text": "text"}}, 2)
        assert first["text"] == ["7 {'a': 1} None"]
    assert repr(read_both_ways({"path": path}, 2, collate_fn=list)[0][0]["x"]) == "7"
    (batch,) = read_both_ways({"path": path, "filter": lambda row: type(row["x"]) is int}, 1)
    assert batch["x"].dtype == torch.float64 and batch["m"]["b"] == [None]


@pytest.mark.parametrize("held_out", [{"val_split": 2}, {"val_split": "val", "max_val_samples": 2}])
def test_evaluation_has_the_types_of_the_whole_split(held_out):
    rows = [{"x": 7}, {"x": 8}, {"x": 2.5}]
    path = {"train": write("a.jsonl", rows), "val": write("b.jsonl", rows)}
    data = SamplingDataModule(
        {"s": {"path": path, "streaming": True, "max_samples": 1, **held_out}}
    )
    assert [batch["x"].dtype for batch in data.val_dataloader()] == [torch.float64] * 2


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_a_column_of_one_file_is_a_column_of_all(suffix):
    paths = [write(f"a.{suffix}", [{"x": 1}]), write(f"b.{suffix}", [{"y": "b", "x": 2}])]
    first, second = read_both_ways({"path": paths}, 2)
    assert list(first) == list(second) == ["x", "y"] and first["y"] == [None]


def test_a_csv_column_that_is_text_in_one_file_is_text_in_all():
    paths = [write("a.csv", [{"zip": 12345}, {"zip": "NA"}]), write("b.csv", [{"zip": "00123"}])]
    (batch,) = read_both_ways({"path": paths}, 3, 3)
    assert batch["zip"] == ["12345", "NA", "00123"]


@pytest.mark.mostly_slow
@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv"])
def test_generated_files(suffix, monkeypatch):
    monkeypatch.setattr(text, "CHUNK_BYTES", 60)
    monkeypatch.setattr(delimited, "_CHUNK_ROWS", 2)
    columns = [[7, 7, 7, 2.5], [1, 1, 1, "007"], [True, False], [3, 3, None]]
    if suffix != "csv":
        columns += [["a", 5], [[1, 2], [1, 2], [0.5, 1]], [{"a": 1}, {"a": 1}, {"b": 2, "a": 0.5}]]
    for rng in map(random.Random, range(15)):
        values, paths, count = dict(zip("xyz", rng.sample(columns, 3), strict=True)), [], 0
        for number in range(rng.randint(1, 3)):
            keys, size = ["x", *rng.sample("yz", rng.randint(0, 2))], rng.randint(1, 6)
            rows = [{key: rng.choice(values[key]) for key in keys} for _ in range(size)]
            paths.append(write(f"{number}.{suffix}", rows))
            count += size
        for module in ({}, {"collate_fn": list}):
            read_both_ways({"path": paths}, count, 2, **module)


@pytest.mark.slow
def test_a_large_source_is_sampled_once_from_a_few_files(server):
    paths = [write(f"{n:03}.jsonl", [{"x": 2.5 if n == 199 else n}]) for n in range(200)]
    source = {"path": [f"{server.url}/{path}" for path in paths], "streaming": True}

    def make_loader():
        sources = {"s": {**source, "max_samples": 2, "shuffle_buffer": 0}}
        return SamplingDataModule(sources, shuffle=False).train_dataloader()

    make_loader()
    assert len(server.requests) == 8
    loader = make_loader()
    assert len(server.requests) == 8
    assert [batch["x"].dtype for batch in loader] == [torch.float64] * 2


@pytest.fixture
def write_beyond_the_sample(monkeypatch):
    """Write three files, of which the middle one is not sampled."""
    monkeypatch.setattr(stream_types, "_SMALL_SOURCE_BYTES", 0)
    monkeypatch.setattr(stream_types, "_SAMPLED_FILES", 2)
    monkeypatch.setattr(delimited, "_CHUNK_ROWS", 2)

    def write_files(suffix, usual, late):
        for number, values in enumerate([[usual], late, [usual]]):
            write(f"{number}.{suffix}", [{"id": 0, "x": value} for value in values])
        return {"path": f"*.{suffix}", "streaming": True, "max_samples": len(late) + 2}

    return write_files


def batches_of(source, **others):
    return list(SamplingDataModule({"s": source, **others}, shuffle=False).train_dataloader())


def test_a_csv_cell_beyond_the_sample_that_does_not_fit_is_an_error(write_beyond_the_sample):
    with pytest.raises(SamplingError, match=r"1.csv, line 4: '2.5' does not fit.*load.dtype"):
        read_all(write_beyond_the_sample("csv", 1, [2, 3, 2.5]))


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
@pytest.mark.parametrize("shape", [lambda x: x, lambda x: [x, x], lambda x: {"inner": x}])
def test_a_number_beyond_the_sample_gets_its_columns_type_or_is_an_error(
    write_beyond_the_sample, suffix, shape
):
    source = write_beyond_the_sample(suffix, shape(0.5), [shape(2)] * 40)
    assert all("torch.float" in describe(batch["x"]) for batch in batches_of(source))
    source = write_beyond_the_sample(suffix, shape(1), [shape(2.5)] * 40)
    with pytest.raises(SamplingError, match=rf"row 0 of .*1.{suffix}: the column 'x.*has 2.5"):
        batches_of(source)


def test_a_late_float_stops_nothing_unless_a_batch_has_its_column(write_beyond_the_sample):
    source = write_beyond_the_sample("jsonl", 1, [2, 2.5])
    assert [row["x"] for row in read_all(source)] == [1, 2, 2.5, 1]
    assert len(batches_of(source | {"fields": {"id": "id"}})) == 4
    assert len(batches_of(source, other={"dataset": [{"id": 1}]})) == 5
    for fix in ({"map": lambda row: {"x": float(row["x"])}}, {"fields": {"x": ["x"]}}):
        values = [batch["x"] for batch in batches_of(source | fix)]
        assert torch.cat(values).flatten().tolist() == [1, 2, 2.5, 1]
        assert len({value.dtype for value in values}) == 1


def test_a_stream_needs_no_cache_that_it_can_write_to(monkeypatch):
    Path("taken").touch()
    monkeypatch.setenv("LIGHTNING_SAMPLING_CACHE", "taken")
    source = {"path": write("a.jsonl", [{"x": 7}, {"x": 2.5}]), "streaming": True, "max_samples": 2}
    batches = SamplingDataModule({"s": source}).train_dataloader()
    assert [batch["x"].dtype for batch in batches] == [torch.float64] * 2


@pytest.mark.parametrize("usual, shape", [(None, lambda x: x), ([], lambda x: [x])])
def test_a_column_without_a_sampled_value_has_one_type_too(write_beyond_the_sample, usual, shape):
    source = write_beyond_the_sample("jsonl", usual, [shape(2.5), shape(2)])
    assert all("torch.float" in describe(batch["x"]) for batch in batches_of(source)[1:3])
    with pytest.raises(SamplingError, match="row 1 of .*the column 'x' has 2.5"):
        batches_of(write_beyond_the_sample("jsonl", usual, [shape(2), shape(2.5)]))
