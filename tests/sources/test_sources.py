"""Custom datasets, their functions and their columns."""

import multiprocessing
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pytest
import torch
from omegaconf import OmegaConf

from lightning_sampling import SamplingDataModule, SamplingError

from support.custom import Pictures
from support.data import Numbers, flat, ids, order, read_all, write_jsonl, write_shards

YAML = """
batch_size: 4
collate_fn: support.custom.labels_only
sources:
  dicts:
    dataset: {_target_: support.custom.Pictures, size: 12, form: dict}
    filter: {_target_: support.custom.is_multiple, of: 3}
    map: support.custom.add_name
    transform: {_target_: support.custom.Jitter, most: 0.5}
  tuples:
    dataset: {_target_: support.custom.Pictures, size: 3, form: tuple}
    fields: {label: 1}
  classes:
    dataset: {_target_: support.custom.Pictures, size: 2, form: dataclass}
    fields: {label: label}
  file: {path: rows.jsonl, fields: {label: answers.0.id}}
  stream: {path: rows.jsonl, streaming: true, max_samples: 1, fields: {label: answers.0.id}}
"""


def from_yaml(**options):
    write_jsonl("rows.jsonl", [{"answers": [{"id": 70}]}])
    return SamplingDataModule(**OmegaConf.create(YAML), **options)


def test_custom_datasets_and_functions_plug_in_from_yaml():
    labels = flat(from_yaml().train_dataloader())
    assert sorted(int(label) for label in labels if label % 1) == [0, 3, 6, 9]
    assert sorted(label for label in labels if not label % 1) == [0, 0, 1, 1, 2, 70, 70]


@pytest.mark.slow
def test_spawned_workers_give_the_same_batches():
    def others(**options):
        write_shards("set", [9, 4], ".parquet")
        sources = {"file": {"path": "set", "filter": lambda row: row["id"] % 2, "val_split": 2}}
        sources["hub"] = datasets.Dataset.from_dict({"id": [5, 6, 7], "text": list("abc")}).select(
            [2, 0]
        )
        lm = {"tokenizer": "bytes", "max_length": 32, "packing": "best_fit"}
        return [SamplingDataModule(sources, 3, **extra, **options) for extra in ({}, {"lm": lm})]

    def run(**options):
        loaders = [data.train_dataloader() for data in (from_yaml(**options), *others(**options))]
        for loader in loaders if options else ():
            loader.multiprocessing_context = multiprocessing.get_context("spawn")
        return [repr(list(loader)) for loader in loaders]

    assert run(num_workers=1) == run()


def test_a_datasets_own_getitems_is_used():
    class Batched(Numbers):
        def __getitems__(self, indices):
            return [{"id": -len(indices)} for _ in indices]

    assert ids(SamplingDataModule({"a": Batched(6)}, 4).train_dataloader()) == [-4] * 4 + [-2] * 2


def arrow_source(**columns):
    return datasets.Dataset(pa.table(columns))


def test_sources_with_different_schemas_mix():
    a = arrow_source(
        v=pa.array([[1, 2]], pa.list_(pa.int32())),
        y=pa.array([1], pa.int8()),
        only=[1],
        clash=["x"],
    )
    b = arrow_source(v=pa.array([[3, 2**40]], pa.large_list(pa.int64())), y=[2], clash=[[1.5]])
    data = SamplingDataModule({"a": a, "b": b}, 2)
    batch = next(iter(data.train_dataloader()))
    assert sorted(batch["v"].tolist()) == [[1, 2], [3, 2**40]] and set(batch) == {"v", "y", "clash"}
    assert "other sources lack: only" in str(data.preview())
    whole = next(iter(SamplingDataModule({"a": a, "b": b}, 2, collate_fn=list).train_dataloader()))
    assert any("only" in row for row in whole)


def test_missing_columns_fail_at_setup():
    with pytest.raises(SamplingError, match="sources.a, row 0: fields.text: .*'body'.*columns id"):
        SamplingDataModule({"a": {"dataset": Numbers(3), "fields": {"text": "body"}}}).setup("fit")
    with pytest.raises(SamplingError, match="no column in common .*a has id, b has image, label"):
        SamplingDataModule({"a": Numbers(3), "b": Pictures(3, "dict")}).setup("fit")


def breaks_at_7(row):
    return {"id": 1 / (row["id"] - 7)}


class Broken(Numbers):
    def __getitem__(self, index):
        return breaks_at_7(super().__getitem__(index))


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("option", ["filter", "map", "transform", None])
def test_an_error_in_a_row_names_the_source_and_the_row(option, workers):
    source = {"dataset": Numbers(20), option: breaks_at_7} if option else {"dataset": Broken(20)}
    with pytest.raises(
        SamplingError, match=f"sources.a, row 7: {option or 'reading it'} failed with ZeroD"
    ):
        order(SamplingDataModule({"a": source}, 4, num_workers=workers))


@pytest.mark.parametrize(
    "option", [{"filter": "support.custom.nothing"}, {"dataset": {"_target_": "no.Such"}}]
)
def test_an_import_path_that_does_not_resolve(option):
    with pytest.raises(SamplingError, match=f"sources.a.{next(iter(option))}.*cannot be imported"):
        SamplingDataModule({"a": {"dataset": Numbers(3), **option}}).setup("fit")


def count_call(name):
    with open(f"{name}.calls", "a") as file:
        file.write(".")


def calls(name):
    path = Path(f"{name}.calls")
    count = len(path.read_text()) if path.exists() else 0
    path.unlink(missing_ok=True)
    return count


def keep_even(row):
    count_call("filter")
    return row["id"] % 2 == 0


def add_tensor(row):
    count_call("map")
    return {"pair": (row["id"], torch.tensor([row["id"]]))}


@pytest.mark.slow
@pytest.mark.parametrize("num_proc", [None, 2])
@pytest.mark.parametrize("kind", ["custom", "arrow"])
def test_limit_comes_before_filter_and_map_and_the_result_is_cached(kind, num_proc):
    rows = Numbers(10**6) if kind == "custom" else arrow_source(id=np.arange(10**6))
    source = {
        "dataset": rows,
        "limit": 600,
        "filter": keep_even,
        "map": add_tensor,
        "num_proc": num_proc,
    }
    first = read_all(source)
    assert (calls("filter"), calls("map")) == (600, len(first)) and first[-1]["id"] > 900_000
    assert all(row["pair"] == (row["id"], row["id"]) and row["id"] % 2 == 0 for row in first)
    data = SamplingDataModule({"s": source}, 999, seed=3)
    assert ids(data.train_dataloader()) == data.origin.rows
    assert sorted(data.origin.rows) == [row["id"] for row in first]
    assert calls("filter") == calls("map") == 0
