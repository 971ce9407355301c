"""Custom datasets, preprocessing and its cache, and collation."""

import importlib
import multiprocessing
import os
import random
import signal
import sys
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pytest
import torch
from omegaconf import OmegaConf
from PIL import Image
from torch.utils.data import default_collate

from lightning_sampling import SamplingDataModule, SamplingError
from lightning_sampling.loading.collate import collate

from support.custom import Labelled, Pictures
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
    assert sorted(int(own) for own in labels if own % 1) == [0, 3, 6, 9]
    assert sorted(own for own in labels if not own % 1) == [0, 0, 1, 1, 2, 70, 70]


def test_spawned_workers_give_the_same_batches():
    def others(**options):
        write_shards("set", [9, 4], ".parquet")
        sources = {"file": {"path": "set", "filter": lambda row: row["id"] % 2, "val_split": 2}}
        sources["hub"] = datasets.Dataset.from_dict({"id": [5, 6, 7], "text": list("abc")}).select(
            [2, 0]
        )
        lm = {"tokenizer": "bytes", "max_length": 32, "packing": "best_fit"}
        return [SamplingDataModule(sources, 3, **own, **options) for own in ({}, {"lm": lm})]

    def run(**options):
        loaders = [data.train_dataloader() for data in (from_yaml(**options), *others(**options))]
        for loader in loaders if options else ():
            loader.multiprocessing_context = multiprocessing.get_context("spawn")
        return [repr(list(loader)) for loader in loaders]

    assert run(num_workers=1) == run()


@pytest.mark.parametrize("form", ["dict", "tuple", "tensor"])
def test_the_default_collate_gives_what_pytorchs_would(form):
    rows = Pictures(5, form)
    batch = next(iter(SamplingDataModule({"a": rows}, 5, shuffle=False).train_dataloader()))
    torch.testing.assert_close(batch, default_collate([rows[index] for index in range(5)]))


def test_collate_details():
    rows = [
        {"x": 0.5, "ok": True, "v": [1, 2], "f": [0.5], "s": "a", "n": {"k": 1}, "l": ["t"]}
    ] * 2
    batch = collate(rows)
    assert [batch[key].dtype for key in ("x", "ok", "v", "f")] == [
        torch.float64,
        torch.bool,
        torch.int64,
        torch.float32,
    ]
    assert batch["v"].tolist() == [[1, 2]] * 2 and batch["n"]["k"].tolist() == [1, 1]
    assert (batch["s"], batch["l"]) == (["a", "a"], [["t"], ["t"]])
    assert collate([{"x": 1}, {"x": None}, {"x": "a"}]) == {"x": [1, None, "a"]}
    assert collate([Labelled(torch.ones(2), 1)] * 3).image.shape == (3, 2)
    with pytest.raises(SamplingError, match=r"sources.a: .*'v' has the shapes \(1,\) and \(2,\)"):
        list(SamplingDataModule({"a": [{"v": [1]}, {"v": [1, 2]}]}, 2).train_dataloader())


def test_a_datasets_own_getitems_is_used():
    class Batched(Numbers):
        def __getitems__(self, indices):
            return [{"id": -len(indices)} for _ in indices]

    assert ids(SamplingDataModule({"a": Batched(6)}, 4).train_dataloader()) == [-4] * 4 + [-2] * 2


def test_an_image_folder_mixes_with_a_tensor_dataset():
    for label, shade in (("cat", 100), ("dog", 200)):
        Path("pets", label).mkdir(parents=True)
        Image.new("RGB", (4, 4), (shade,) * 3).save(f"pets/{label}/0.png")
    sources = {
        "pets": "pets",
        "mine": {"dataset": Pictures(2, "tuple"), "fields": {"image": 0, "label": 1}},
    }
    batch = next(iter(SamplingDataModule(sources, 4, num_workers=1).train_dataloader()))
    assert batch["image"].shape == (4, 3, 4, 4)
    shades = batch["image"][:, 0, 0, 0].tolist()
    assert sorted(zip(shades, batch["label"].tolist(), strict=True)) == [
        (0, 0),
        (1, 1),
        (100, 0),
        (200, 1),
    ]
    datasets.load_dataset("pets", split="train").to_parquet("pets.parquet")
    assert read_all("pets.parquet")[1]["image"].getpixel((0, 0)) == (200, 200, 200)


def test_per_source_batches_may_differ_in_shape_and_collate():
    sources = {
        "a": Pictures(4, "tensor"),
        "b": {"dataset": Pictures(4, "dict"), "collate_fn": "support.custom.labels_only"},
    }
    kinds = [
        type(own)
        for own in SamplingDataModule(sources, 2, batching="per_source").train_dataloader()
    ]
    assert sorted(kinds, key=str) == [list, list, torch.Tensor, torch.Tensor]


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


def test_the_cache_follows_the_data_and_the_function(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def kept(rows, helper="x < 2", least=0):
        Path("lab.py").write_text(
            f"LEAST = {least}\ndef helper(x): return {helper}\n"
            "def keep(row): return row['id'] >= LEAST and helper(row['id'])"
        )
        importlib.invalidate_caches(), sys.modules.pop("lab", None)
        return [
            row["id"]
            for row in read_all({"dataset": [{"id": n} for n in rows], "filter": "lab.keep"})
        ]

    assert kept([0, 1, 2, 3, 4]) == [0, 1]
    assert kept([0, 1, 2, 1, 4]) == [0, 1, 1]
    assert kept([0, 1, 2, 3, 4], helper="x < 3") == [0, 1, 2]
    assert kept([0, 1, 2, 3, 4], least=1) == [1]
    closures = [{"dataset": Numbers(9), "filter": lambda row, n=n: row["id"] < n} for n in (2, 3)]
    assert [len(read_all(source)) for source in closures] == [2, 3]


def dies_once(row):
    if row["id"] == 700 and not Path("died").exists():
        Path("died").touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return {"twice": 2 * row["id"]}


def test_a_killed_process_leaves_nothing_half_written():
    source = {"dataset": Numbers(1000), "map": dies_once}
    process = multiprocessing.get_context("fork").Process(target=read_all, args=(source,))
    process.start(), process.join(60)
    assert process.exitcode == -signal.SIGKILL
    assert [row["twice"] for row in read_all(source)] == list(range(0, 2000, 2))
    assert not list(Path(".cache").rglob("*.draft"))


def random_column(rng, kind, size, oddity):
    number = rng.choice([pa.int8(), pa.int32(), pa.int64(), pa.uint16()])
    number = rng.choice([pa.float32(), pa.float64()]) if "float" in kind else number

    def value(plain):
        return None if oddity == "nulls" and rng.random() < 0.05 else plain

    def numbers(count):
        return [value(rng.randrange(100) / (3 if "float" in kind else 1)) for _ in range(count)]

    if kind == "text":
        texts = [value("añ€"[: rng.randrange(4)] * rng.randrange(3)) for _ in range(size)]
        return pa.array(texts, rng.choice([pa.string(), pa.large_string()]))
    if "list" not in kind:
        return pa.array(numbers(size), pa.float64()).cast(number, safe=False)
    is_ragged = oddity == "ragged" and "fixed" not in kind
    lists = [value(numbers(3 + (is_ragged and rng.random() < 0.1))) for _ in range(size)]
    own = pa.list_(number, 3) if "fixed" in kind else rng.choice([pa.list_, pa.large_list])(number)
    return pa.array(lists, pa.list_(pa.float64())).cast(own, safe=False)


def random_source(rng, kinds, oddity, name):
    whole = pa.table({kind: random_column(rng, kind, 60, oddity) for kind in kinds})
    cuts = sorted(rng.choices(range(5, 60), k=rng.randrange(2, 9)))
    rows = datasets.Dataset(
        pa.concat_tables([whole[a:b] for a, b in zip([3, *cuts], cuts, strict=False)])
    )
    if rng.random() < 0.3:
        rows.save_to_disk(name)
        rows = datasets.load_from_disk(name)
    if rng.random() < 0.5:
        rows = rows.select(rng.choices(range(len(rows)), k=20))
    changes = {
        "format": lambda: rows.with_format(rng.choice(["numpy", "torch"])),
        "transform": lambda: rows.with_transform(lambda batch: {"n": [1] * len(batch[kinds[0]])}),
        "columns": lambda: rows.with_format(None, kinds[:1]),
    }
    return {"dataset": changes.get(oddity, lambda: rows)(), "val_split": rng.choice([0, 1])}


def outcome(function, *arguments):
    try:
        batch = function(*arguments)
    except SamplingError:
        return "error"
    return {
        key: (own.dtype, own.tolist()) if torch.is_tensor(own) else repr(own)
        for key, own in batch.items()
    }


@pytest.mark.parametrize("oddity", [None, "nulls", "ragged", "format", "transform", "columns"])
def test_the_fast_path_gives_exactly_what_the_plain_path_does(oddity):
    fast = total = 0
    for seed in range(15):
        rng = random.Random(seed)
        kinds = rng.sample(
            ["int", "float", "text", "int list", "float list", "fixed list"], rng.randint(2, 4)
        )
        sources = {name: random_source(rng, kinds, oddity, f"{name}{seed}") for name in "abc"}
        loader = SamplingDataModule(sources, rng.choice([1, 5])).train_dataloader()
        reader = loader.dataset
        for task in loader.sampler:
            plain = outcome(collate, reader.rows(task)[0])
            assert outcome(lambda task=task, reader=reader: reader.read(task)[0]) == plain
            gather = reader.gather_for(None)
            fast, total = fast + bool(gather and gather(task.sources, task.addresses)), total + 1
    assert fast == total if oddity is None else fast < total
    assert bool(fast) == (oddity in (None, "nulls", "ragged"))


def test_the_cache_follows_an_import_inside_a_function_and_a_datasets_files(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    class Files:
        def __init__(self):
            self.files = sorted(Path().glob("*.txt"))

        def __len__(self):
            return len(self.files)

        def __getitem__(self, index):
            return {"text": self.files[index].read_text()}

    def cleaned(row):
        from helpers import clean

        return {"text": clean(row["text"])}

    def second(method, text):
        Path("helpers.py").write_text(f"clean = str.{method}")
        importlib.invalidate_caches(), sys.modules.pop("helpers", None)
        if not Path("1.txt").exists() or Path("1.txt").read_text() != text:
            Path("1.txt").write_text(text)
        return read_all({"dataset": Files(), "map": cleaned})[1]["text"]

    for number in (0, 2, 3, 4, 5):
        Path(f"{number}.txt").write_text("x")
    assert [second("upper", "Ab"), second("lower", "Ab"), second("lower", "Abc")] == [
        "AB",
        "ab",
        "abc",
    ]


def test_mapped_views_of_a_tensor_are_cached_without_their_storage():
    rows = torch.utils.data.TensorDataset(torch.rand(1500, 100))
    mapped = read_all({"dataset": rows, "map": lambda row: {"x": row[0]}, "num_proc": 2})
    assert torch.equal(torch.stack([row["x"] for row in mapped]), rows.tensors[0])
    assert sum(path.stat().st_size for path in Path(".cache").rglob("*")) < 2_000_000
