"""Held-out rows stay out of training, and stay as they are."""

import os
import pickle
from functools import partial
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch

from lightning_sampling import SamplingDataModule, SamplingError

from support.data import ids, read_all, write_jsonl


def numbers(count, start=0):
    return [{"id": number} for number in range(start, start + count)]


def save_tokens(rows):
    np.save("t.npy", np.asarray(rows, np.uint16))
    return {"path": "t.npy"}, "t.npy"


def save_dataset(rows):
    datasets.Dataset.from_dict({"input_ids": rows}).save_to_disk("saved")
    return {"path": "saved"}, "saved/data-00000-of-00001.arrow"


@pytest.mark.mostly_slow
@pytest.mark.parametrize("change", ["rewrite", "truncate"])
@pytest.mark.parametrize("save", [save_tokens, save_dataset])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"collate_fn": list},
        {"lm": {"max_length": 8, "packing": "concat"}},
        {"num_workers": 1, "prefetch_factor": 1},
    ],
    ids=["plain", "rows", "lm", "worker"],
)
def test_a_mapped_file_that_changes_in_mid_epoch_is_an_error(save, change, options):
    rows = np.arange(40_000).reshape(-1, 8).tolist()
    source, path = save(rows)
    os.utime(path, (0, 0))
    batches = iter(SamplingDataModule({"a": source}, 2, **options).train_dataloader())
    next(batches)
    if change == "rewrite":
        with open(path, "r+b") as file:
            file.seek(5000), file.write(b"\1")
    else:
        # A worker may be in the middle of a read, which no check can guard.
        os.truncate(path, os.path.getsize(path) - 1 if "num_workers" in options else 0)
    with pytest.raises(SamplingError, match=rf"sources.a: \S*{path} has changed since setup"):
        for _ in range(3):
            next(batches)


def test_a_replaced_arrow_file_matters_only_to_a_process_that_maps_it_anew():
    source, path = save_dataset([[1], [2]])
    loader = SamplingDataModule({"a": source}, 2, shuffle=False).train_dataloader()
    os.rename("saved", "old"), save_dataset([[3], [4], [5]])
    assert next(iter(loader))["input_ids"].tolist() == [[1], [2]]
    with pytest.raises(SamplingError, match="has changed since setup"):
        pickle.loads(pickle.dumps(loader.dataset)).read(next(iter(loader.sampler)))


def test_each_shard_of_a_shuffled_dataset_is_checked():
    datasets.Dataset.from_list(numbers(90)).save_to_disk("saved", num_shards=3)
    dataset = datasets.load_from_disk("saved").select(range(89, -1, -1), keep_in_memory=True)
    data = SamplingDataModule({"a": dataset}, 30, shuffle=False)
    first = next(batches := iter(data.train_dataloader()))
    os.truncate("saved/data-00000-of-00003.arrow", 0)
    assert ids([first, next(batches)]) == list(range(89, 29, -1))
    with pytest.raises(SamplingError, match="00000-of-00003.arrow has changed"):
        next(batches)
    with pytest.raises(SamplingError, match="00000-of-00003.arrow has changed"):
        list(data.train_dataloader())


@pytest.fixture
def repository(monkeypatch):
    for number, name in enumerate(["train", "validation", "test"]):
        datasets.Dataset.from_list(numbers(10, 10 * number)).to_parquet(f"repo/{name}.parquet")
    load = partial(lambda real, _, **options: real("repo", **options), datasets.load_dataset)
    monkeypatch.setattr(datasets, "load_dataset", load)


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    ("split", "val_split"),
    [
        ("train+validation", "validation"),
        ("train", "validation+train"),
        ("train+validation[:5]", "validation[4:]"),
        ("train+train", 0.1),
    ],
)
def test_joined_splits_must_not_hold_the_held_out_rows(split, val_split, repository):
    with pytest.raises(SamplingError, match="overlaps .* would leak"):
        read_all({"path": "lab/corpus", "split": split, "val_split": val_split})


def test_joined_splits_that_are_apart(repository):
    source = {"path": "lab/corpus", "split": "train+validation[:5]", "val_split": "validation[5:]"}
    data = SamplingDataModule({"a": source})
    assert ids(data.val_dataloader()) == list(range(15, 20))
    assert "Splits that are not used: test." in str(data.preview())


def test_a_streams_held_out_rows_are_not_changed_for_good():
    def edit(row):
        row["ids"].append(0), row["meta"]["x"].add_(1)
        return row

    class Rows:
        def __iter__(self):
            return ({"ids": [1], "meta": {"x": torch.zeros(())}} for _ in range(9))

    source = {"dataset": Rows(), "max_samples": 2, "val_split": 2, "transform": edit}
    source["fields"] = {"ids": "ids", "x": "meta.x"}
    loader = SamplingDataModule({"a": source}, 2, collate_fn=list).val_dataloader()
    assert list(loader) == list(loader) == [[{"ids": [1, 0], "x": 1}] * 2]
    source = {"dataset": Rows(), "max_samples": 2, "val_split": 2}
    popping = SamplingDataModule({"a": source}, collate_fn=lambda rows: rows[0].pop("ids"))
    assert list(popping.val_dataloader()) == list(popping.val_dataloader()) == [[1], [1]]


def named_folder():
    Path("d").mkdir(), write_jsonl("d/train.jsonl", numbers(200))
    Path("d/README.md").write_text(
        "---\nconfigs:\n- {config_name: en, data_files: '*.jsonl'}\n---\n"
    )
    return {"path": "d/", "load": {"name": "en"}}, "d/train.jsonl"


@pytest.mark.parametrize("make", [named_folder, lambda: save_dataset([[1]] * 200)])
def test_files_that_datasets_reads_are_checked_and_known(make):
    source, path = make()
    stream = source | {"streaming": True, "max_samples": 200, "shuffle_buffer": 1}
    with pytest.raises(SamplingError, match="sources.b: evaluates all the rows"):
        SamplingDataModule({"a": stream, "b": {"path": path, "split": None}}).preview()
    next(batches := iter(SamplingDataModule({"a": stream}).train_dataloader()))
    os.truncate(path, 0)
    with pytest.raises(SamplingError, match=f"{path} has changed since setup"):
        list(batches)


def test_a_saved_dataset_is_known_as_an_object_but_its_parts_are_apart():
    source, _ = save_dataset([[1]] * 9)
    rows = datasets.load_from_disk("saved")
    with pytest.raises(SamplingError, match="sources.b: evaluates all the rows"):
        SamplingDataModule({"a": source, "b": {"dataset": rows, "split": None}}).preview()
    halves = {"a": rows.select(range(4)), "b": {"dataset": rows.select(range(4, 9)), "split": None}}
    assert SamplingDataModule(halves).preview().counts == {"a": 4, "b": 0}


def test_an_array_that_the_user_has_mapped():
    _, path = save_tokens([[1, 2]] * 9)
    loader = SamplingDataModule({"a": {"dataset": np.load(path, mmap_mode="r")}}).train_dataloader()
    os.truncate(path, 0)
    with pytest.raises(SamplingError, match="t.npy has changed since setup"):
        list(loader)
