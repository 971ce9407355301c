"""Held-out rows stay out of training, and stay as they are."""

import os
import pickle
import warnings
from functools import partial
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
from lightning.pytorch import LightningModule, Trainer

from lightning_sampling import SamplingDataModule, SamplingError

from support.data import Numbers, ids, read_all, write_jsonl


def numbers(count, start=0):
    return [{"id": number} for number in range(start, start + count)]


def leaks(action):
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        action()
    return [
        str(each.message)
        for each in said
        if "trained on" in str(each.message) or "held out" in str(each.message)
    ]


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
    assert leaks(data.preview) == [] and ids(data.val_dataloader()) == list(range(15, 20))
    assert "Splits that are not used: test." in str(data.preview())


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    ("first", "second", "is_leak"),
    [
        ({"path": "a.jsonl"}, {"path": "link.jsonl", "split": None}, True),
        (
            {"path": "a.jsonl"},
            {"path": "./a*l", "streaming": True, "max_samples": 1, "val_split": 1},
            True,
        ),
        ({"path": "a.jsonl"}, {"path": "a.jsonl", "fraction": 2}, False),
        ({"path": "a.jsonl", "fraction": 0}, {"path": "a.jsonl", "val_split": 1}, False),
        ({"path": "lab/x", "split": "train+test"}, {"path": "lab/x", "test_split": "test"}, True),
        ({"path": "lab/x"}, {"path": "lab/x", "split": None, "test_split": "test"}, False),
        ({"dataset": (rows := numbers(3))}, {"dataset": rows, "val_split": 1}, True),
        ({"dataset": numbers(3)}, {"dataset": {"train": rows, "v": rows}, "val_split": "v"}, True),
        ({"dataset": numbers(3)}, {"dataset": numbers(3), "val_split": 1}, False),
    ],
)
def test_rows_that_one_source_trains_on_and_another_evaluates(first, second, is_leak, repository):
    write_jsonl("a.jsonl", numbers(9)), os.symlink("a.jsonl", "link.jsonl")
    data = SamplingDataModule({"a": first, "b": second})
    said = leaks(data.preview)
    assert [message.partition(" of ")[0] for message in said] == [
        "sources.b: evaluates rows"
    ] * is_leak
    assert data.preview().to_dict()["notes"] == said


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


class Model(LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def training_step(self, batch):
        return self.weight * 0

    def validation_step(self, batch):
        pass

    test_step = validation_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def trainer(**options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return Trainer(accelerator="cpu", enable_checkpointing=False, **quiet, **options)


def train(sources, ckpt_path=None, steps=1, weights_only=False, **options):
    running = trainer(max_steps=steps)
    running.fit(Model(), SamplingDataModule(sources, 8, **options), ckpt_path=ckpt_path)
    running.save_checkpoint("a.ckpt", weights_only)


def doubts(sources, stage="test", ckpt_path="a.ckpt", **options):
    data = SamplingDataModule(sources, 8, **options)
    run = getattr(trainer(), stage)
    return leaks(lambda: run(Model(), datamodule=data, ckpt_path=ckpt_path, verbose=False))


HOLD_OUTS = {"val_split": 10, "test_split": 10}


@pytest.mark.slow
@pytest.mark.parametrize("has_digests", [True, False])
def test_evaluating_a_checkpoint_on_other_rows_than_it_held_out(has_digests):
    source = {"path": write_jsonl("a.jsonl", numbers(100)), **HOLD_OUTS}
    train({"a": source})
    if not has_digests:
        checkpoint = torch.load("a.ckpt")
        del checkpoint["SamplingDataModule"]["held_out"]
        torch.save(checkpoint, "a.ckpt")
    same = {**source, "path": write_jsonl("moved.jsonl", numbers(100)), "max_test_samples": 3}
    same |= {"fraction": 0.5, "map": lambda row: {"new": 1}}
    assert doubts({"a": same, "b": {"dataset": numbers(3), "split": None}}, seed=5) == []
    assert doubts({"a": source}, "validate") == doubts({"b": source}, ckpt_path=None) == []
    (said,) = doubts({"b": source})
    assert said.startswith("sources.b.test_split: the rows held out for a.ckpt are not those")
    assert doubts({"a": {**source, "path": write_jsonl("more.jsonl", numbers(101))}})
    assert doubts({"a": source}, split_seed=1)
    assert doubts({"a": {**source, "val_split": 20}}, "validate")
    if has_digests:
        assert doubts({"a": {**source, "val_split": 20}}) == []
        assert doubts({"a": {**source, "path": write_jsonl("back.jsonl", numbers(100)[::-1])}})


def test_a_streams_and_a_custom_datasets_hold_outs_are_known_again():
    stream = {"path": write_jsonl("a.jsonl", numbers(50)), "streaming": True, "max_samples": 9}
    train({"a": stream | HOLD_OUTS, "c": {"dataset": Numbers(50), **HOLD_OUTS}})
    write_jsonl("a.jsonl", numbers(60))
    assert doubts({"renamed": stream | HOLD_OUTS, "c": {"dataset": Numbers(50), **HOLD_OUTS}}) == []
    write_jsonl("a.jsonl", numbers(60, -1))
    (said,) = doubts({"a": stream | HOLD_OUTS, "c": {"dataset": Numbers(51), **HOLD_OUTS}})
    assert said.startswith("sources.a.test_split, sources.c.test_split:")


def test_a_hold_out_that_moved_in_mid_run_stays_in_doubt():
    def sources(**sizes):
        return {name: {"dataset": numbers(size), **HOLD_OUTS} for name, size in sizes.items()}

    train(sources(a=50, b=60))
    for steps in (2, 3):
        train(sources(a=50, b=61, c=70), "a.ckpt", steps, on_mismatch="next_epoch")
        (said,) = doubts(sources(a=50, b=61, c=70))
        assert said.startswith("sources.b.test_split:")


def test_a_checkpoint_of_weights_alone_and_one_without_our_state():
    train(sources := {"a": {"dataset": numbers(50), **HOLD_OUTS}}, weights_only=True)
    assert doubts(sources) == [] and doubts(sources, split_seed=1)
    torch.save({k: v for k, v in torch.load("a.ckpt").items() if "Sampling" not in k}, "a.ckpt")
    (said,) = doubts(sources)
    assert "cannot be checked" in said


def test_a_source_that_was_dropped_and_comes_back_is_in_doubt():
    first, other = {"dataset": numbers(50)}, {"dataset": numbers(9)}
    train({"a": first, "b": other})
    train({"b": other}, "a.ckpt", 2, on_mismatch="next_epoch")
    train(sources := {"a": first | HOLD_OUTS, "b": other}, "a.ckpt", 3, on_mismatch="next_epoch")
    assert doubts(sources)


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
    assert leaks(SamplingDataModule({"a": stream, "b": {"path": path, "split": None}}).preview)
    next(batches := iter(SamplingDataModule({"a": stream}).train_dataloader()))
    os.truncate(path, 0)
    with pytest.raises(SamplingError, match=f"{path} has changed since setup"):
        list(batches)


def test_a_saved_dataset_is_known_as_an_object_but_its_parts_are_apart():
    source, _ = save_dataset([[1]] * 9)
    rows = datasets.load_from_disk("saved")
    assert leaks(SamplingDataModule({"a": source, "b": {"dataset": rows, "split": None}}).preview)
    halves = {"a": rows.select(range(4)), "b": {"dataset": rows.select(range(4, 9)), "split": None}}
    assert leaks(SamplingDataModule(halves).preview) == []


def test_an_array_that_the_user_has_mapped():
    _, path = save_tokens([[1, 2]] * 9)
    loader = SamplingDataModule({"a": {"dataset": np.load(path, mmap_mode="r")}}).train_dataloader()
    os.truncate(path, 0)
    with pytest.raises(SamplingError, match="t.npy has changed since setup"):
        list(loader)
