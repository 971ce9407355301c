"""Cached rows are the rows that were read, at about their size."""

import json
import random
from datetime import date
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from lightning_sampling import SamplingDataModule, SamplingError
from lightning_sampling.cache.stored import StoredRows, write_rows
from lightning_sampling.order.integers import ints

from support.data import read_all, write_jsonl


def cache_bytes():
    return sum(path.stat().st_size for path in Path(".cache").rglob("*"))


def value_maker(rng, depth=0):
    """Of values that mostly have one shape, as in a real column."""
    kind = rng.choice(["number", "text", "any"] + ["list", "mapping", "mapping"] * (depth < 3))
    if kind == "list":
        item = value_maker(rng, depth + 1)
        return lambda: [item() for _ in range(rng.randrange(4))]
    if kind == "mapping":
        makers = {key: value_maker(rng, depth + 1) for key in "abc"}
        return lambda: {key: makers[key]() for key in rng.sample("abc", rng.choice([1, 2, 3, 3]))}
    values = {
        "number": [7, 2.5, 0, 2.0, None],
        "text": rng.choice([["x", None], [None]]),
        "any": [1, True, "1", 2**60],
    }
    return lambda: rng.choice(values[kind])


@pytest.mark.mostly_slow
@pytest.mark.parametrize("seed", range(10))
def test_random_rows_come_back_exactly_however_they_are_chunked(seed, tmp_path):
    rng = random.Random(seed)
    for case in range(30):
        makers, size = {key: value_maker(rng) for key in "xy"}, rng.choice([1, 2, 12])
        rows = [{key: make() for key, make in makers.items()} for _ in range(12)]
        for again in "12":
            (folder := tmp_path / f"{case}-{again}").mkdir()
            write_rows(folder, (rows[at : at + size] for at in range(0, 12, size)))
            before, rows = rows, StoredRows(folder).read(ints(range(12)))
            assert json.dumps(rows) == json.dumps(before)


@pytest.mark.parametrize("function", ["map", "transform"])
def test_a_function_sees_the_files_values(function):
    path = write_jsonl("a.jsonl", [{"a": 7, "m": {"x": 1}}, {"a": 2.5, "m": {"x": 0.5, "y": 1}}])
    rows = read_all({"path": path, function: lambda row: {"text": f"{row['a']} {row['m']}"}})
    assert [row["text"] for row in rows] == ["7 {'x': 1}", "2.5 {'x': 0.5, 'y': 1}"]
    assert len(read_all({"path": path, "filter": lambda row: type(row["a"]) is int})) == 1
    picked = read_all({"path": path, "map": dict, "fields": {"y": "m.y"}})
    assert picked == [{"y": None}, {"y": 1}]


@pytest.mark.parametrize("options", [{}, {"map": dict}])
@pytest.mark.parametrize("other", [1, None], ids=["from buffers", "by row"])
def test_without_a_function_a_column_has_one_dtype_in_every_batch(options, other):
    path = write_jsonl("a.jsonl", [{"a": 7, "b": other}, {"a": 2.5, "b": other}])
    batches = list(SamplingDataModule({"s": {"path": path, **options}}).train_dataloader())
    assert [(list(b), b["a"].dtype) for b in batches] == [(["a", "b"], torch.float64)] * 2


def test_tables_of_different_types_keep_their_values():
    Path("d").mkdir()
    pq.write_table(pa.table({"a": [7]}), "d/0.parquet")
    pq.write_table(pa.table({"a": [2.5]}), "d/1.parquet")
    assert json.dumps(read_all("d")) == '[{"a": 7}, {"a": 2.5}]'


@pytest.mark.parametrize("size", [100, 4000])
@pytest.mark.parametrize("is_nested", [False, True])
def test_rows_with_keys_of_their_own_stay_small(is_nested, size, tmp_path):
    rows = [{"id": number, f"k{number}": 1} for number in range(4000)]
    rows = [{"meta": row} for row in rows] if is_nested else rows
    write_rows(tmp_path, (rows[at : at + size] for at in range(0, 4000, size)))
    assert (tmp_path / "rows.arrow").stat().st_size < 6 * len(json.dumps(rows))
    (last,) = StoredRows(tmp_path).read(ints([3999]))
    assert last == rows[-1] and (is_nested or last["k0"] is None)


@pytest.mark.parametrize("depth", [25, 31, 70, 99])
@pytest.mark.parametrize("wrap", [lambda value: {"a": value}, lambda value: [value]])
def test_deep_rows(depth, wrap):
    value = 1
    for _ in range(depth):
        value = wrap(value)
    assert read_all(write_jsonl("a.jsonl", [{"a": value}])) == [{"a": value}]


@pytest.mark.parametrize("streaming", [False, True])
def test_a_value_that_python_cannot_hold_names_its_column(streaming):
    days = pa.array([0, (date.max - date(1970, 1, 1)).days + 9], pa.date32())
    pq.write_table(pa.table({"id": [0, 1], "day": days}), "a.parquet")
    with pytest.raises(SamplingError, match=r"sources.s, row 1\b.*column 'day'.*load.columns"):
        read_all({"path": "a.parquet", "streaming": streaming})


def test_one_wide_row_does_not_widen_the_others():
    rows = [{"id": 0} | {f"k{n}": 1 for n in range(3000)}] + [{"id": n} for n in range(3000)]
    path = write_jsonl("a.jsonl", rows)
    assert (
        read_all(path) == read_all({"path": path, "streaming": True, "max_samples": 3001}) == rows
    )
    assert cache_bytes() < 10 * Path(path).stat().st_size
