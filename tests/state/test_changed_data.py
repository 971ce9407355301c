"""A checkpoint knows its data by content, and any difference obeys `on_mismatch`."""

import json
import os
import random
import shutil
import time
from pathlib import Path

import pytest
import torch
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from lightning_sampling import SamplingDataModule, SamplingError
from lightning_sampling.files import checksums, identity

from support.changing import FILE_KINDS, KINDS, module, read, resume, stop, write
from support.chats import tokenizer
from support.data import Numbers, write_jsonl
from support.hub import serve_hub

pytestmark = pytest.mark.filterwarnings("error:.*changed:UserWarning")

FILES = {"a": range(100, 120), "b": range(120, 140), "c": range(140, 160)}
WAYS = {
    "cached": {},
    "streamed": {"streaming": True, "max_samples": 40},
    "on demand": {"on_demand": True},
}
KINDS_AND_WAYS = [(kind, "cached") for kind in KINDS]
KINDS_AND_WAYS += [("jsonl", "streamed"), ("parquet", "on demand"), ("tokens", "on demand")]


def assert_goes_on(before, after, **options):
    seen, _, state = stop({"s": before}, **options)
    unbroken = read(module({"s": before}, **options).train_dataloader())
    assert seen + read(resume({"s": after()}, state, "error", **options)[1]) == unbroken


@pytest.mark.mostly_slow
@pytest.mark.parametrize(("kind", "way"), KINDS_AND_WAYS)
def test_moved_and_renamed_data_with_a_new_cache_is_no_change(kind, way):
    def moved():
        shutil.rmtree(".cache", ignore_errors=True), shutil.rmtree("set")
        return write(kind, {f"x{name}": ids for name, ids in FILES.items()}, "moved") | options

    options = WAYS[way] | {"val_split": 5}
    assert_goes_on(write(kind, FILES) | options, moved)


@pytest.mark.mostly_slow
@pytest.mark.parametrize(("kind", "way"), KINDS_AND_WAYS)
def test_two_rows_that_trade_places_are_a_change(kind, way):
    state = stop({"s": write(kind, FILES) | WAYS[way]})[2]
    source = write(kind, FILES | {"b": [120, 122, 121, *range(123, 140)]}) | WAYS[way]
    name = "data-00000" if kind == "saved" else "b" if kind in FILE_KINDS else "its rows have"
    with pytest.raises(SamplingError, match=f"sources.s: .*{name}.*on_mismatch: continue"):
        resume({"s": source}, state, "error")


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("is_huge", [False, True])
def test_a_rename_that_reorders_files_of_one_size_is_a_change(way, is_huge, monkeypatch):
    if is_huge:
        monkeypatch.setattr(identity, "_MOST_AT_FIRST_START", 0)
    source = write("parquet" if way == "on demand" else "jsonl", FILES) | WAYS[way]
    state = stop({"s": source})[2]
    first = min(Path("set").iterdir())
    first.rename(first.with_stem("z"))
    with pytest.raises(SamplingError, match="sources.s: the files have another order.*z\\."):
        resume({"s": source}, state, "error")


def test_a_changed_source_starts_afresh_and_then_resumes_exactly():
    state = stop({"s": write("jsonl", FILES)})[2]
    source = write("jsonl", {name: ids[::-1] for name, ids in FILES.items()})
    data = module({"s": source}, on_mismatch="continue")
    with pytest.warns(UserWarning, match="a.jsonl has changed.*start afresh: sources.s"):
        (loader := data.train_dataloader()).load_state_dict(state)
    batches = iter(loader)
    read(batches, 2)
    assert read(resume({"s": source}, loader.state_dict(), "error")[1]) == read(batches)


def test_the_state_does_not_grow_with_the_files(monkeypatch):
    monkeypatch.setattr(checksums, "_MOST_RECORDS", 4)
    files = {f"{number:02}": [100 + number] for number in range(40)}
    state = stop({"s": write("jsonl", files)})[2]
    assert len(json.loads(state["data"])["sources"]["s"]["splits"]["split"]["files"]) == 4
    with pytest.raises(
        SamplingError, match="one of the files from 10.jsonl to 19.jsonl has changed"
    ):
        resume({"s": write("jsonl", files | {"13": [999]})}, state, "error")


def test_other_options_for_the_same_files_are_a_change():
    source = write("parquet", FILES)
    state = stop({"s": source})[2]
    with pytest.raises(SamplingError, match="its files give other rows"):
        resume({"s": source | {"load": {"columns": ["id"]}}}, state, "error")


@pytest.mark.parametrize("way", WAYS)
def test_map_is_judged_by_its_results(way):
    def source(change):
        return write("parquet", FILES) | WAYS[way] | {"map": change}

    def first(row):
        return {"text": row["text"].upper(), "x": row["id"] / 3, "path": os.path.abspath("a/b.png")}

    def edited(row):
        return {"path": "/moved/b.png", "x": row["id"] * (1 / 3) + 1e-9, "text": f"ROW {row['id']}"}

    assert_goes_on(source(first), lambda: source(edited))
    state = stop({"s": source(first)})[2]
    others = (lambda row: first(row) | {"text": "a"}), (lambda row: first(row) | {"x": 0.5}), None
    for other in others:
        with pytest.raises(SamplingError, match="sources.s: map gives other rows"):
            resume({"s": source(other)}, state, "error")


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    "change",
    [lambda row: {"x": random.random()}, lambda row: {"at": time.time_ns()}],
    ids=["random", "clock"],
)
def test_a_map_that_varies_is_no_change(way, change):
    source = write("parquet", FILES) | WAYS[way] | {"map": change}
    assert_goes_on(source, lambda: source)


@pytest.mark.parametrize("way", WAYS)
def test_another_template_with_as_many_tokens_is_a_change(way):
    turns = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "yo"}]
    source = write("parquet", FILES) | WAYS[way] | {"map": lambda row: {"messages": turns}}

    def loader(tag, spaces=""):
        template = (
            "{% for m in messages %}"
            + tag
            + "{{ m.content "
            + spaces
            + "}}{{ eos_token }}{% endfor %}"
        )
        template += "{% if add_generation_prompt %}" + tag + "{% endif %}"
        lm = {
            "tokenizer": tokenizer(),
            "chat_template": template,
            "max_length": 64,
            "overflow": "error",
        }
        fields = {"fields": {"messages": "messages"}}
        return SamplingDataModule({"s": source | fields}, 4, lm=lm).train_dataloader()

    state = loader("A").state_dict()
    loader("A", spaces="  ").load_state_dict(state)
    with pytest.raises(SamplingError, match="sources.s: its rows have other tokens"):
        loader("B").load_state_dict(state)


class Listed:
    def __init__(self, names, folder="."):
        self.paths, self.reads = [f"{folder}/{name}" for name in names], 0

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        self.reads += 1
        return {"id": index}


def test_a_custom_dataset_is_known_by_its_lists_and_is_not_read():
    state = stop({"s": Listed("abcdefghijklmnop")})[2]
    resume({"s": (moved := Listed("abcdefghijklmnop", "/moved"))}, state, "error")
    assert not moved.reads
    with pytest.raises(SamplingError, match="its rows have changed, or have another order"):
        resume({"s": Listed("bacdefghijklmnop")}, state, "error")


def test_subsets_and_joins_of_tensors_are_known_by_their_rows():
    def loader(indices):
        joined = ConcatDataset([TensorDataset(torch.arange(9)), TensorDataset(torch.arange(9, 20))])
        return SamplingDataModule({"s": Subset(joined, indices)}).train_dataloader()

    state = loader([3, 12, 19]).state_dict()
    loader([3, 12, 19]).load_state_dict(state)
    with pytest.raises(SamplingError, match="its rows have changed"):
        loader([3, 13, 19]).load_state_dict(state)


def test_a_manifest_in_memory_may_move_with_its_pictures():
    def source(folder):
        Path(folder).mkdir()
        rows = [{"id": n, "path": os.path.abspath(f"{folder}/{n}.png")} for n in range(40)]
        return {"dataset": rows, "val_split": 5}

    assert_goes_on(source("here"), lambda: source("there"))


def test_a_remote_file_is_known_by_its_version_and_may_move(server):
    write_jsonl("a.jsonl", [{"id": number} for number in range(10, 50)])
    os.utime("a.jsonl", (0, 0))
    source = WAYS["streamed"] | {"path": f"{server.url}/a.jsonl"}
    state = stop({"s": source})[2]
    resume({"s": source | {"path": "a.jsonl"}}, state, "error")
    write_jsonl("a.jsonl", [{"id": number} for number in range(20, 60)])
    with pytest.raises(SamplingError, match="a.jsonl has changed"):
        resume({"s": source}, state, "error")


@pytest.mark.parametrize("way", ["cached", "streamed"])
def test_a_hub_source_stays_at_its_commit(way):
    def files(start):
        return {"a.jsonl": "".join(f'{{"id": {start + n}}}\n' for n in range(40)).encode()}

    with serve_hub() as hub:
        hub.push(files(100))
        source = {"path": "hf://datasets/lab/corpus/*.jsonl", "load": hub.load} | WAYS[way]
        assert_goes_on(source, lambda: hub.push(files(200)) or source)
        state = stop({"s": source})[2]
        hub.push(files(300))
        newest = source | {"path": f"hf://datasets/lab/corpus@{hub.branches['main']}/*.jsonl"}
        assert min(read(resume({"s": newest}, state)[1])) >= 300
        del hub.commits[f"{2:040x}"]
        with pytest.raises(SamplingError, match="a.jsonl has changed"):
            resume({"s": source}, state, "error")


@pytest.mark.parametrize("dataset", [range(10**12), Numbers(10**12)], ids=["range", "custom"])
@pytest.mark.parametrize("val_split", [0.01, 100])
def test_a_trillion_rows_resume_with_a_small_state(dataset, val_split):
    def loader(name):
        sources = {name: {"dataset": dataset, "val_split": val_split}}
        return SamplingDataModule(sources, 4, seed=None, collate_fn=list).train_dataloader()

    batches = iter(first := loader("s"))
    next(batches)
    state = first.state_dict()
    (second := loader("s")).load_state_dict(state)
    assert next(iter(second)) == next(batches) and len(state["data"]) < 4000
