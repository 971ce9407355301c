"""DataFrames, Arrow tables and dicts of arrays as sources."""

import datetime
import math
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from hydra.utils import instantiate

from lightning_sampling import SamplingDataModule, SamplingError
from lightning_sampling.loader.collate import collate
from lightning_sampling.sources.tables import TableRows

from support.chats import assistant, user
from support.data import ids, read_all
from support.training import check_every_resume

COLUMNS = {"id": list(range(10)), "x": [n / 2 for n in range(10)], "word": list("abcdefghij")}
KINDS = {
    "pandas": lambda columns: pd.DataFrame(columns).set_axis(range(len(columns["id"]), 0, -1)),
    "polars": pl.DataFrame,
    "table": pa.table,
    "chunks": lambda columns: pa.concat_tables([pa.table(columns)[:3], pa.table(columns)[3:]]),
    "batch": pa.record_batch,
    "arrays": lambda columns: {name: np.array(cells) for name, cells in columns.items()},
    "series": lambda columns: dict(KINDS["pandas"](columns).items()),
}
every_kind = pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)


def whole(source, **module):
    data = SamplingDataModule({"s": source}, 512, shuffle=False, **module)
    (batch,) = data.train_dataloader()
    return batch


def listed(batch):
    """With each dtype, and with NaN equal to itself."""
    return {k: repr((v.dtype, v.tolist()) if torch.is_tensor(v) else v) for k, v in batch.items()}


def same(value):
    return value


def is_odd(row):
    return row["id"] % 2


def doubled(row):
    return {"x": 2 * row["x"]}


@pytest.mark.mostly_slow
@every_kind
def test_a_table_is_read_by_position_wherever_it_is_given(make):
    rows, table = pa.table(COLUMNS).to_pylist(), make(COLUMNS)
    for source in (
        table,
        {"dataset": table},
        {"dataset": {"train": table, "other": table}},
        {"dataset": {"_target_": same, "value": table}},
        {"dataset": {"_target_": same, "value": {"train": table}}},
        {"dataset": {"train": {"_target_": same, "value": table}}},
    ):
        assert read_all(source) == rows
        assert listed(whole(source)) == listed(collate(rows))
    config = {"_target_": SamplingDataModule, "sources": {"s": table}, "batch_size": 4}
    loader = instantiate(config).train_dataloader()
    assert sorted(ids(loader)) == COLUMNS["id"] and loader.dataset.table_reader_for(None)


@every_kind
def test_a_table_is_filtered_mapped_and_held_out(make):
    source = {"dataset": make(COLUMNS), "filter": is_odd, "map": doubled, "val_split": 2}
    data = SamplingDataModule({"s": source}, 8)
    (trained,), (held,) = data.train_dataloader(), data.val_dataloader()
    assert sorted(trained["id"].tolist() + held["id"].tolist()) == [1, 3, 5, 7, 9]
    assert trained["x"].tolist() == trained["id"].tolist()


@every_kind
def test_the_identity_changes_with_any_cell_and_with_nothing_else(make):
    identities = [TableRows("s", make(COLUMNS)).identity]
    assert TableRows("s", make(COLUMNS)).identity == identities[0]
    for name, cells in COLUMNS.items():
        for at in range(10):
            changed = {**COLUMNS, name: [*cells[:at], cells[at - 1], *cells[at + 1 :]]}
            identities.append(TableRows("s", make(changed)).identity)
    assert len(set(identities)) == 31


@pytest.mark.parametrize("make", [np.asarray, torch.tensor, np.ndarray.tolist])
def test_an_edited_array_is_not_served_from_the_cache(make):
    x = np.zeros((300, 2, 2), np.float32)
    for value in (1, 2):
        x[77, 1, 1] = value
        batch = whole({"dataset": {"x": make(x)}, "map": dict})
        assert batch["x"].sum() == value


@pytest.mark.slow
def test_arrays_keep_their_shapes_and_dtypes_on_both_paths():
    rng = np.random.default_rng(0)
    dtypes = "uint8", "int32", "int64", "float16", "float32", "float64", "bool", ">f4"
    gathered = 0
    for dtype in dtypes:
        for shape in ((6,), (6, 3), (6, 1), (6, 2, 2)):
            array = (rng.random(shape) * 9 - 1).clip(0).astype(dtype)
            expected = torch.from_numpy(array.astype(array.dtype.newbyteorder("=")))
            for column in (array, np.asfortranarray(array), expected):
                source = {"dataset": {"x": column, "id": np.arange(6)}}
                loader = SamplingDataModule({"s": source}, 6, shuffle=False).train_dataloader()
                gathered += bool(loader.dataset.table_reader_for(None))
                for batch in (*loader, whole({**source, "transform": dict})):
                    torch.testing.assert_close(batch["x"], expected, rtol=0, atol=0)
    assert gathered > 3 * len(dtypes)


def test_a_transform_cannot_edit_the_users_arrays():
    def edit(row):
        row["a"] += 1
        row["t"] += 1
        return row

    table = {"a": np.zeros((3, 2)), "t": torch.zeros(3, 2, requires_grad=True)}
    assert whole({"dataset": table, "transform": edit})["t"].sum() == 6
    assert not table["a"].any() and not table["t"].any()


@pytest.mark.parametrize(
    "column",
    [
        pd.Series([1.0, None, 0.0]),
        pd.Series([1, None, 0], dtype="Float32"),
        pd.Series([1, None, 0], dtype="Int8"),
        pd.Series([True, None, False], dtype="boolean"),
        pd.Series([1, pd.NA, 0], dtype=object),
        pd.Series([1, None, 0], dtype="int64[pyarrow]"),
        pd.Series([1, None, 0], dtype="category"),
        pd.Series([1, None, 0], dtype="Sparse[float]"),
        pl.Series([1, None, 0]),
        pl.Series([1, None, 0], dtype=pl.Float32),
        pa.array([1.0, None, 0.0]).cast(pa.float16()),
        np.ma.array([1, 5, 0], mask=[0, 1, 0]),
        [1.0, None, 0],
    ],
    ids=lambda column: f"{type(column).__name__} {getattr(column, 'dtype', '')}",
)
def test_missing_numbers_are_nan_in_tensors_of_one_dtype(column):
    frames = {pd.Series: pd.DataFrame, pl.Series: pl.DataFrame}
    table = frames.get(type(column), dict)({"v": column})
    for options in ({}, {"transform": dict}, {"map": dict}):
        data = SamplingDataModule({"s": {"dataset": table, **options}}, 1, shuffle=False)
        batches = [batch["v"] for batch in data.train_dataloader()]
        assert {batch.dtype for batch in batches} == {torch.float64}
        assert repr(torch.cat(batches).tolist()) == "[1.0, nan, 0.0]"


def test_nulls_in_vectors_are_nan_and_large_ids_are_not_rounded():
    batch = whole(pl.DataFrame({"v": [[1.0, None], [2.0, 3.0]], "id": [2**60 + 1, None]}))
    assert repr(batch["v"].tolist()) == "[[1.0, nan], [2.0, 3.0]]"
    assert batch["id"] == [2**60 + 1, None]


def test_the_cells_of_a_pandas_frame():
    day, thing = datetime.datetime(2020, 1, 2), object()
    columns = {
        "kind": pd.Categorical(["b", None], categories=["a", "b"]),
        "text": ["t", None],
        "old text": pd.Series(["t", math.nan], dtype=object),
        "when": pd.to_datetime([day, None]),
        "month": pd.PeriodIndex(["2020-01", None], freq="M"),
        "bin": pd.cut([1, 9], [0, 5]),
        "mixed": ["7", 7],
        "turns": [[{"a": 1}, {"b": 2.5}], None],
        "thing": [thing, math.nan],
        0: [1, 2],
    }
    first, second = read_all(pd.DataFrame(columns))
    assert first == {
        "kind": "b",
        "text": "t",
        "old text": "t",
        "when": day,
        "month": pd.Period("2020-01", "M"),
        "bin": pd.Interval(0, 5),
        "mixed": "7",
        "turns": [{"a": 1}, {"b": 2.5}],
        "thing": thing,
        "0": 1,
    }
    assert second == dict.fromkeys(first) | {"mixed": 7, "0": 2}


def test_the_cells_of_a_polars_frame():
    day, thing = datetime.date(2020, 1, 2), object()
    frame = pl.DataFrame(
        [
            pl.Series("kind", ["b", None], pl.Categorical),
            pl.Series("enum", ["b", None], pl.Enum(["a", "b"])),
            pl.Series("when", [day, None]),
            pl.Series("thing", [thing, None], pl.Object),
            pl.Series("huge", [2**100, None], pl.Int128),
            pl.Series("pair", [[1, 2], None], pl.Array(pl.Int8, 2)),
        ]
    )
    first, second = read_all(frame)
    assert list(first.values()) == ["b", "b", day, thing, 2**100, [1, 2]]
    assert second == dict.fromkeys(frame.columns)
    views = frame[["kind"]].with_columns(text=pl.lit("t"))
    views = views.to_arrow(compat_level=pl.CompatLevel.newest())
    assert read_all(views) == [{"kind": "b", "text": "t"}, {"kind": None, "text": "t"}]


def test_column_names_become_text():
    numbered = pd.DataFrame(np.arange(6).reshape(2, 3))
    assert whole({"dataset": numbered, "fields": {"x": [2, 0]}})["x"].tolist() == [[2, 0], [5, 3]]
    nested = numbered.set_axis(pd.MultiIndex.from_tuples([("a", "x"), ("a", 1), ("b", "")]), axis=1)
    assert list(whole(nested)) == ["a.x", "a.1", "b"]


def test_a_series_gives_bare_values_by_position():
    series = pd.Series([3, 1, 2], index=[2, 0, 7], dtype="float32")
    torch.testing.assert_close(whole(series), torch.tensor([3.0, 1, 2]))
    for texts in (pd.Series(["a", "b"], index=[1, 0]), pl.Series(["a", "b"]), pa.array(["a", "b"])):
        assert whole(texts) == ["a", "b"]


@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame, pa.table, dict])
@pytest.mark.parametrize(
    "columns",
    [
        {"text": ["one", None, "three"]},
        {"input_ids": [[1, 2], [3], [4, 5, 6]]},
        {"prompt": ["a", "b"], "completion": ["c", "d"]},
    ],
)
def test_a_table_is_tokenized_as_its_rows_would_be(make, columns):
    lm = {"tokenizer": "bytes", "max_length": 32}
    batch = whole({"dataset": make(columns)}, lm=lm)
    assert torch.equal(batch["labels"], whole(pa.table(columns).to_pylist(), lm=lm)["labels"])


def test_chats_come_back_from_parquet_through_pandas():
    chats = [{"messages": [user("hi"), assistant("ho")]}]
    pd.DataFrame(chats).to_parquet("chats.parquet")
    assert read_all(pd.read_parquet("chats.parquet")) == chats


A, B = np.arange(4), np.arange(4, 8)


@pytest.mark.parametrize(
    ("splits", "options", "trained", "evaluated"),
    [
        ({"train": A, "validation": B}, {}, A, None),
        ({"train": A, "validation": B}, {"val_split": "validation"}, A, B),
        ({"old": A, "new": B}, {"split": "old", "val_split": "new"}, A, B),
        ({2023: A, 2024: B}, {"split": 2023, "val_split": 2024}, A, B),
        ({"old": A, "2_024": B}, {"split": None, "val_split": 2024}, None, B),
        ({"old": A, "validation": B}, {"split": None}, None, B),
        ({"any": B}, {"split": None}, None, B),
    ],
)
def test_a_mapping_that_names_a_split_holds_splits(splits, options, trained, evaluated):
    data = SamplingDataModule({"s": {"dataset": splits, **options}}, 4, shuffle=False)
    for expected, loader in ((trained, data.train_dataloader), (evaluated, data.val_dataloader)):
        if expected is not None:
            assert [batch.tolist() for batch in loader()] == [expected.tolist()]


def test_columns_may_have_the_names_of_options_and_splits():
    names = ["data", "weight", "path", "split", "size", "name", "val", "dataset_id"]
    assert list(whole(dict.fromkeys(names, A))) == names
    assert list(whole({"dataset": {"train": {"train": A, "dataset": B}}})) == ["train", "dataset"]
    assert whole({"dataset": A, "exclude": np.array([], int)}).tolist() == A.tolist()
    np.savez("both.npz", x=A, y=B)
    assert whole(np.load("both.npz"))["y"].tolist() == B.tolist()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"datset": A}, r"s.datset: .* unknown option. Did you mean dataset\?"),
        ({"data": A}, r"s.data: .* unknown option. Did you mean dataset\?"),
        ({"datasets": A, "exclude": B}, r"unknown option. Did you mean dataset\?"),
        ({"pth": ["a.csv"]}, r"s.pth: .* unknown option. Did you mean path\?"),
        ({"dataset": A, "exclud": B}, r"Did you mean exclude\?$"),
        ({"x": A, "y": B, "val_split": 1}, "s.x: .*put the columns under dataset"),
        ({"x": [1], "y": [2]}, "s.x: .*put the columns under dataset"),
        ({"dataset": {"validation": A, "test": B}}, "no split 'train', only validation, test"),
        ({"dataset": {"a": [{"x": 1}], "b": [{"x": 2}]}}, "no split 'train', only a, b"),
        ({"x": A, "y": B[:3], "z": A}, r"s.dataset: .*length \(y has 3, x has 4\).* in split"),
        ({"dataset": {"train": {"x": A, "y": [1]}}}, r"s.dataset.train: .*differ in length"),
        ({"dataset": {"x": pd.DataFrame({"a": A}), "y": B}}, r"s.dataset.x: .*to_numpy\(\)"),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), "several columns are named 'a'"),
        (pd.DataFrame([[1, 2]], columns=[0, "0"]), "several columns are named '0'"),
        (pd.DataFrame(index=[1, 2]), "s.dataset: the table has no columns"),
        (pl.LazyFrame({"a": [1]}), r"s.dataset: a LazyFrame .*collect\(\)"),
        ({"dataset": pa.table({"a": A}), "streaming": True}, "s.streaming: True needs a path"),
    ],
)
def test_errors(source, message):
    with pytest.raises(SamplingError, match=message):
        whole(source)


@every_kind
def test_an_empty_table_says_so(make):
    with pytest.raises(SamplingError, match="sources.s: has no training rows"):
        whole(make({name: [] for name in COLUMNS}))


def test_one_dict_on_both_sides_is_an_error():
    table = {"x": A, "y": B}
    sources = {"a": table, "b": {"dataset": table, "split": None}}
    with pytest.raises(SamplingError, match="held-out rows would leak"):
        SamplingDataModule(sources).preview()


def test_a_memory_map_that_changes_is_an_error():
    np.save("x.npy", np.arange(8))
    loader = SamplingDataModule({"s": {"id": np.load("x.npy", "r")}}, 4).train_dataloader()
    assert sorted(ids(loader)) == list(range(8))
    with Path("x.npy").open("ab") as file:
        file.write(b"more")
    with pytest.raises(SamplingError, match="x.npy"):
        list(loader)


def test_a_pair_of_columns_is_an_error():
    x, y = np.zeros((5, 3)), np.arange(5)
    for pair in (
        (x, y),
        [x, y],
        (x, y.tolist()),
        {"dataset": {"_target_": "sklearn.datasets.load_iris", "return_X_y": True}},
    ):
        with pytest.raises(SamplingError, match='s.dataset: .* 2 rows.* write {"x": X, "y": y}'):
            read_all(pair)
    with pytest.raises(SamplingError, match=r"X.to_numpy\(\)"):
        read_all((pd.DataFrame(x), pd.Series(y)))
    for rows in ([y, y], (y, y[:2]), ({"a": 1}, {"a": 2})):
        assert len(read_all(rows)) == 2


@pytest.mark.slow
def test_workers_that_are_not_forked_give_the_same_batches():
    sources = {name: make(COLUMNS) for name, make in KINDS.items()}
    sources["tensors"] = {"id": torch.arange(10), "x": torch.ones(10), "word": np.array(["w"] * 10)}
    expected = list(map(listed, SamplingDataModule(sources, 8).train_dataloader()))
    data = SamplingDataModule(sources, 8, num_workers=1)
    loader = data.train_dataloader()
    loader.multiprocessing_context = "spawn"
    assert list(map(listed, loader)) == expected
    assert list(map(listed, pickle.loads(pickle.dumps(data)).train_dataloader())) == expected


@pytest.mark.slow
def test_training_on_tables_resumes_exactly():
    sources = {"a": pd.DataFrame({"id": range(5)}), "b": {"id": np.arange(1000, 1004)}}
    assert len(check_every_resume(lambda: SamplingDataModule(sources, 3))) == 6
