"""Holding out by a condition, and the column `__file__`."""

from datetime import date, datetime, timedelta, timezone

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from omegaconf import OmegaConf

from lightning_sampling import SamplingDataModule, SamplingError

from support.changing import fit, module, read, stop, two_epochs, write
from support.data import flat

FILES = {"a": range(10), "b": range(10, 20), "c": range(20, 30)}
DAYS = [date(2024, 1, 29) + timedelta(row % 6) for row in range(18)]


def held_out(values, condition, **options):
    rows = [{"id": number, "x": value} for number, value in enumerate(values)]
    data = module({"s": {"dataset": rows, "val_split": {"by": "x", **condition}, **options}})
    held = read(data.val_dataloader())
    assert sorted(read(data.train_dataloader()) + held) == list(range(len(rows)))
    return held


@pytest.mark.parametrize(
    ("values", "condition", "expected"),
    [
        ([9, 10, 100, 2], {"from": 9, "to": 100}, [0, 1]),
        (["9", "10", "100", "2"], {"from": 10}, [1, 2]),
        ([0.1, 0.3, 0.2], {"to": 0.2}, [0]),
        ([0, -1, 1], {"from": 0}, [0, 2]),
        (["b", "a", "c"], {"from": "b"}, [0, 2]),
        ([3, 7.0, "7", None, 8], {"values": [7, 8]}, [1, 2, 4]),
        ([True, False], {"values": [False]}, [1]),
        (["2024-02-29", "2024-03-01T08:00"], {"from": "2024-03"}, [1]),
        (["2024-03-01T00:30+02:00", "2024-03-01T00:30Z"], {"from": "2024-03-01T00:00Z"}, [1]),
        (["2024-02-29T23:30:00.5-05:00", "2024-03-01T00:30+02:00"], {"from": "2024-03-01"}, [1]),
    ],
)
def test_values_and_half_open_ranges(values, condition, expected):
    assert held_out(values, condition) == expected


@pytest.mark.parametrize(
    "bound", ["2024-02-02", date(2024, 2, 2), pd.Timestamp("2024-02-02")], ids=repr
)
@pytest.mark.parametrize(
    "column",
    [
        DAYS,
        list(map(str, DAYS)),
        [datetime(day.year, day.month, day.day, 23, 59) for day in DAYS],
        [datetime(day.year, day.month, day.day, tzinfo=timezone.utc) for day in DAYS],
    ],
    ids=["dates", "text", "times", "zoned"],
)
@pytest.mark.parametrize("on_demand", [False, True])
def test_a_table_that_is_sorted_by_store_is_split_by_time(column, bound, on_demand):
    pq.write_table(pa.table({"id": range(18), "day": column}), "sales.parquet", 4)
    source = {"path": "sales.parquet", "on_demand": on_demand}
    source |= {
        "val_split": {"by": "day", "from": "2024-02-01"},
        "test_split": {"by": "day", "from": bound},
    }
    data = module({"s": source})
    by_role = (read(getattr(data, f"{role}_dataloader")()) for role in ("train", "val", "test"))
    assert [{row % 6 for row in rows} for rows in by_role] == [{0, 1, 2}, {3}, {4, 5}]


def test_a_share_takes_none_of_the_rows_of_a_condition():
    source = write("jsonl", FILES) | {"val_split": {"by": "id", "to": 15}, "test_split": 0.2}
    data = module({"s": source})
    assert read(data.val_dataloader()) == list(range(15)) and len(read(data.test_dataloader())) == 6


def test_a_condition_sees_what_map_has_made_and_a_class_by_its_name():
    assert held_out([1, 2, 3], {"values": [4]}, map=lambda row: {"x": 2 * row["x"]}) == [1]


@pytest.mark.slow
def test_a_condition_comes_from_yaml_and_goes_into_a_checkpoint():
    write("jsonl", FILES)
    config = OmegaConf.create("s: {path: set, val_split: {by: id, from: 25}}")
    assert fit(SamplingDataModule(config, 4, collate_fn="builtins.list")).evaluated == [
        *range(25, 30)
    ]
    assert read(SamplingDataModule.load_from_checkpoint("a.ckpt").val_dataloader()) == [
        *range(25, 30)
    ]


@pytest.mark.parametrize(
    ("values", "condition", "options", "message"),
    [
        (["north", "south"], {"values": ["nort"]}, {}, "no row has 'nort' .*Did you mean north"),
        ([1, 2], {"from": 3}, {}, "no row meets {by: x, from: 3}"),
        ([1, 2], {"from": 1}, {}, "leaves no row to train on"),
        ([1, None, 3], {"from": 2}, {}, "is null or empty in 1 of 3 rows, first in row 1"),
        (["1", "a"], {"from": 1}, {}, "meets 'a', which is not a number"),
        (["01/02/2024"], {"from": "2024-01-01"}, {}, "'01/02/2024', which is not a date"),
        (["01/02/2024"], {"from": "01/01/2024"}, {}, "which is not a date"),
        (["2024-01-01"], {"from": "2024-01-01T00:00Z"}, {}, "has a time zone"),
        ([1], {}, {}, "is not a condition"),
        ([1], {"values": [1], "to": 2}, {}, "is not a condition"),
        ([1], {"values": 1}, {}, "val_split.values: 1 is not a list"),
        ([1], {"form": 1}, {}, "Did you mean from"),
        ([1], {"from": [1]}, {}, "is not a bound"),
        ([1], {"from": 1}, {"hold_out_by": "id", "test_split": 1}, "conflicts with a condition"),
        (
            [1],
            {"by": "__file__", "values": ["a"]},
            {},
            "which file each row comes from is not known",
        ),
    ],
)
def test_a_condition_that_is_not_clear_is_an_error(values, condition, options, message):
    with pytest.raises(SamplingError, match=message):
        held_out(values, condition, **options)


STREAMED = {"streaming": True, "max_samples": 30}
KINDS = [("jsonl", {}), ("jsonl", STREAMED), ("parquet", {"on_demand": True}), ("tokens", {})]
SUFFIXES = {"jsonl": "jsonl", "parquet": "parquet", "tokens": "npy"}


@pytest.mark.parametrize(("kind", "way"), KINDS)
def test_files_are_held_out_by_name(kind, way):
    conditions = {
        "val_split": {"by": "__file__", "values": [f"b.{SUFFIXES[kind]}"]},
        "test_split": {"by": "__file__", "from": "c"},
    }
    data = module({"s": write(kind, FILES) | way | conditions})
    assert two_epochs(data.train_dataloader()) == set(FILES["a"])
    assert (read(data.val_dataloader()), read(data.test_dataloader())) == (
        [*FILES["b"]],
        [*FILES["c"]],
    )


@pytest.mark.parametrize(("kind", "way"), KINDS)
def test_a_batch_has_the_file_only_through_fields(kind, way):
    source = write(kind, FILES) | way | {"val_split": 12, "transform": dict}
    assert "__file__" not in next(iter(module({"s": source}).train_dataloader()))[0]
    fields = {"id": "input_ids.0" if kind == "tokens" else "id", "file": "__file__"}
    data = SamplingDataModule(
        {"s": source | {"fields": fields, "transform": None}}, 4, num_workers=1
    )
    for batch in (*data.train_dataloader(), *data.val_dataloader()):
        assert batch["file"] == [f"{'abc'[row // 10]}.{SUFFIXES[kind]}" for row in batch["id"]]


def test_the_file_is_a_group_or_a_partition_after_filter_and_map():
    source = write("csv", FILES) | {
        "filter": lambda row: row["id"] % 10,
        "map": lambda row: {"text": ""},
    }
    held = stop({"s": source | {"val_split": 1, "hold_out_by": "__file__"}})[1]
    assert len(held) == 9 and len({row // 10 for row in held}) == 1
    counts = module({"s": source | {"partition_by": "__file__"}}).preview().counts
    assert counts == {"s/a.csv": 9, "s/b.csv": 9, "s/c.csv": 9}


@pytest.mark.parametrize(
    ("kind", "path", "expected"),
    [
        ("jsonl", ["x/a.jsonl", "y/a.jsonl"], ["x/a.jsonl", "y/a.jsonl"]),
        ("jsonl", "[xy]/*.jsonl", ["x/a.jsonl", "y/a.jsonl"]),
        ("jsonl", "x/a.jsonl", ["a.jsonl"]),
        ("pictures", "./x", ["a-0000.png"]),
    ],
)
def test_the_name_is_relative_to_the_path(kind, path, expected):
    write(kind, {"a": [1]}, "x"), write(kind, {"a": [2]}, "y")
    data = SamplingDataModule({"s": {"path": path, "fields": {"file": "__file__"}}}, shuffle=False)
    assert flat(batch["file"] for batch in data.train_dataloader()) == expected


def test_a_number_in_quotes_compares_as_a_number():
    rows = [{"id": number} for number in range(120)]
    data = module({"s": {"dataset": rows, "val_split": {"by": "id", "from": "80"}}})
    assert read(data.val_dataloader()) == list(range(80, 120))
