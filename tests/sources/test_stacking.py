"""`fields` that stack columns, and columns of numbers that have nulls."""

import math
import random
from decimal import Decimal
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
import torch

from lightning_sampling import SamplingDataModule, SamplingError
from lightning_sampling.loader import reader as reading
from lightning_sampling.loader.collate import collate

from support.data import write_jsonl

ROWS = [
    {"age": 30, "height": 1.5, "ok": True, "label": 0, "zip": "01"},
    {"age": None, "height": 2.0, "ok": False, "label": 1, "zip": "x2"},
    {"age": 50, "height": None, "ok": True, "label": 0, "zip": "x3"},
]
TABLE = pa.Table.from_pylist(ROWS)
pytestmark = pytest.mark.filterwarnings("ignore:.*'zip' is read as text")
FIELDS = {"x": ["height", "age", "ok"], "y": "label"}
STACKED = torch.tensor([[1.5, 30, 1], [2, math.nan, 0], [math.nan, 50, 1]])


@pytest.fixture(autouse=True)
def files():
    write_jsonl("t.jsonl", ROWS)
    pq.write_table(TABLE, "t.parquet")
    pyarrow.csv.write_csv(TABLE.set_column(2, "ok", TABLE["ok"].cast("int8")), "t.csv")


SOURCES = {
    "rows": {"dataset": ROWS},
    "table": {"dataset": TABLE},
    "pandas": {"dataset": TABLE.to_pandas()},
    "hugging face": {"dataset": datasets.Dataset(TABLE)},
    "iterable": {"dataset": datasets.Dataset(TABLE).to_iterable_dataset(), "max_samples": 3},
    **{name: {"path": name} for name in ("t.jsonl", "t.csv", "t.parquet")},
    **{
        f"{name} streamed": {"path": name, "streaming": True, "max_samples": 3}
        for name in ("t.jsonl", "t.csv", "t.parquet")
    },
}
every_source = pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)


def batches(source, size=1, **module):
    return list(SamplingDataModule({"s": source}, size, shuffle=False, **module).train_dataloader())


@every_source
@pytest.mark.parametrize("size", [1, 3])
def test_stacked_columns_are_float32_with_nan(source, size):
    given = batches({**source, "fields": FIELDS}, size)
    assert {batch["x"].dtype for batch in given} == {torch.float32}
    torch.testing.assert_close(torch.cat([batch["x"] for batch in given]), STACKED, equal_nan=True)
    assert torch.cat([batch["y"] for batch in given]).tolist() == [0, 1, 0]
    assert torch.nn.Linear(3, 2)(given[0]["x"]).shape == (size, 2)


@every_source
def test_text_does_not_stack_even_if_it_reads_as_a_number(source):
    with pytest.raises(SamplingError, match=r"s, row 0.*: fields.x: the column 'zip' .* text '01'"):
        batches({**source, "fields": {"x": ["age", "zip"]}})


def test_text_after_a_null_is_an_error_too():
    with pytest.raises(SamplingError, match="row 1: fields.x: the column 'a' holds the text '7'"):
        batches({"dataset": pa.table({"a": [None, "7"]}), "fields": {"x": ["a"]}})


def test_vectors_positions_and_paths_stack():
    row = torch.ones(2, 1, dtype=torch.bfloat16), {"v": [2, None], "d": Decimal(3)}, np.int8(4)
    (batch,) = batches({"dataset": [row], "fields": {"x": [0, "1.v", "1.d", 2], "y": [2]}})
    assert repr(batch["x"].tolist()) == "[[1.0, 1.0, 2.0, nan, 3.0, 4.0]]"
    assert batch["y"].tolist() == [[4.0]]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"x": []}, "s.fields: .*to stack numbers"),
        ({"x": [["age"]]}, "s.fields: .*to stack numbers"),
        ({"x": ["age", "hieght"]}, "fields.x: there is no column 'hieght'"),
    ],
)
def test_errors(fields, message):
    with pytest.raises(SamplingError, match=message):
        batches({"path": "t.csv", "fields": fields})


@pytest.mark.slow
@pytest.mark.parametrize("room", [0, 1 << 20])
def test_columns_stack_exactly_as_rows_do(room, monkeypatch):
    monkeypatch.setattr(reading, "_MOST_COPIED_BYTES", room)
    rng, fast = random.Random(0), []
    cells = {
        "int": lambda: rng.randrange(2**24) << rng.randrange(38),
        "float": rng.random,
        "bool": lambda: rng.random() < 0.5,
        "vector": lambda: [rng.random(), rng.random()],
        "gaps": lambda: rng.choice([None, 1, 2, 3, 4, 5]),
    }
    for turn in range(10):
        fields = {"y": "bool", "x": rng.choices(list(cells), k=4), "z": ["int"], "i": "int"}
        sources = {}
        for name in "ab":
            table = pa.table({key: [cell() for _ in range(20)] for key, cell in cells.items()})
            pq.write_table(table, path := f"{name}{turn}.parquet", row_group_size=7)
            sources[name] = {"path": path, "fields": fields}
        loader = SamplingDataModule(sources, 4).train_dataloader()
        for task in loader.sampler:
            batch = loader.dataset.table_reader_for(None)(task.sources, task.addresses)
            fast.append(batch is not None)
            if batch:
                plain = collate(loader.dataset.rows(task)[0])
                torch.testing.assert_close(batch, plain, rtol=0, atol=0, equal_nan=True)
    assert all(fast) if room else any(fast) and not all(fast)


def test_stacked_class_numbers_that_disagree_need_classes():
    def source(*names):
        features = datasets.Features({"pet": datasets.ClassLabel(names=list(names))})
        rows = datasets.Dataset.from_dict({"pet": [0, 1]}, features)
        return {"dataset": rows, "fields": {"x": ["pet"]}}

    sources = {"a": source("cat", "dog"), "b": source("dog", "cow")}
    with pytest.raises(SamplingError, match="numbers in pet. List all names in classes"):
        SamplingDataModule(sources).preview()
    data = SamplingDataModule(sources, 4, classes=["cat", "dog", "cow"])
    assert sorted(next(iter(data.train_dataloader()))["x"].tolist()) == [[0], [1], [1], [2]]


def is_complete(row):
    return row["age"] is not None and row["height"] is not None


def filled(row):
    return {**row, "age": row["age"] or 0}


def note(source, **module):
    text = " ".join(str(SamplingDataModule({"s": source}, **module).preview()).split())
    return text.partition("floats with NaN in a batch: ")[2].partition(".")[0]


@pytest.mark.parametrize("name", ["t.jsonl", "t.csv", "t.parquet", "hugging face"])
def test_the_preview_names_numbers_with_nulls_while_they_reach_a_batch(name):
    source = SOURCES[name]
    assert [batch["age"].dtype for batch in batches(source)] == [torch.float64] * 3
    assert [batch["age"].isnan().item() for batch in batches(source)] == [False, True, False]
    assert note(source) == note({**source, "val_split": 2}) == "age, height"
    assert note({**source, "map": filled}) == "height"
    assert note({**source, "fields": {"x": ["height"], "y": "age"}}) == "y"
    assert not note({**source, "fields": FIELDS})
    assert not note({**source, "filter": is_complete})
    assert not note(source, collate_fn=list)


def test_the_preview_is_silent_where_nulls_do_no_harm():
    Path("texts.csv").write_text("text,score\na,1\nb,\n")
    assert note("texts.csv") == "score"
    assert not note("texts.csv", lm={"tokenizer": "bytes", "max_length": 8})
    assert not note(TABLE)
    assert not note(datasets.Dataset(TABLE).select([0, 0]))


@pytest.mark.parametrize("make", [list, datasets.Dataset.from_list])
def test_an_integer_that_float32_would_round_is_an_error(make):
    rows = [{"t": 1, "u": 2**30}, {"t": 1700000001, "u": 2}]
    source = {"dataset": make(rows), "fields": {"x": ["t", "u"]}}
    with pytest.raises(SamplingError, match="fields.x: stacks the integer 1700000001"):
        batches(source)
    assert batches(source | {"filter": lambda row: row["t"] == 1})[0]["x"].tolist() == [[1, 2**30]]
