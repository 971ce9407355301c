"""The default collate gives one batch, whether a source hands over rows or columns."""

import random
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pytest
import torch
from PIL import Image
from torch.utils.data import default_collate

from lightning_sampling import PadCollate, SamplingDataModule, SamplingError
from lightning_sampling.loader.collate import collate

from support.custom import Labelled, Pictures
from support.data import read_all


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


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (1, torch.int64),
        (0.5, torch.float64),
        ([True], torch.bool),
        ([[0.5]], torch.float32),
        (np.ones(2, np.uint8), torch.uint8),
    ],
    ids=repr,
)
def test_padding_gives_the_dtype_and_shape_of_the_default_collate(value, dtype):
    for collate_fn in (None, PadCollate()):
        data = SamplingDataModule({"a": [{"x": value}] * 2}, 2, collate_fn=collate_fn)
        (batch,) = data.train_dataloader()
        assert (batch["x"].dtype, batch["x"].shape) == (dtype, (2, *np.shape(value)))


@pytest.mark.parametrize("value", [[np.float64(1)], [np.ones(2)]], ids=repr)
def test_padding_makes_any_list_of_floats_float32(value):
    assert PadCollate()([{"x": value}])["x"].dtype == torch.float32


def test_an_image_folder_mixes_with_a_tensor_dataset():
    for label, shade in (("cat", 100), ("dog", 200)):
        Path("pets", label).mkdir(parents=True)
        Image.new("RGB", (4, 4), (shade,) * 3).save(f"pets/{label}/0.png")
    sources = {
        "pets": "pets",
        "mine": {"dataset": Pictures(2, "tuple"), "fields": {"image": 0, "label": 1}},
    }
    data = SamplingDataModule(sources, 4, num_workers=1, classes=["cat", "dog"])
    batch = next(iter(data.train_dataloader()))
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
        type(batch)
        for batch in SamplingDataModule(sources, 2, batching="per_source").train_dataloader()
    ]
    assert sorted(kinds, key=str) == [list, list, torch.Tensor, torch.Tensor]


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
    list_type = (
        pa.list_(number, 3) if "fixed" in kind else rng.choice([pa.list_, pa.large_list])(number)
    )
    return pa.array(lists, pa.list_(pa.float64())).cast(list_type, safe=False)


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
        key: (column.dtype, column.tolist()) if torch.is_tensor(column) else repr(column)
        for key, column in batch.items()
    }


@pytest.mark.slow
@pytest.mark.parametrize("oddity", [None, "nulls", "ragged", "format", "transform", "columns"])
def test_columns_give_exactly_the_batch_that_rows_do(oddity):
    fast = total = 0
    for seed in range(15):
        rng = random.Random(seed)
        kinds = rng.sample(
            ["int", "float", "text", "int list", "float list", "fixed list"], rng.randint(2, 4)
        )
        names = "abc" if seed % 3 else "a"
        sources = {name: random_source(rng, kinds, oddity, f"{name}{seed}") for name in names}
        loader = SamplingDataModule(sources, rng.choice([1, 5])).train_dataloader()
        reader = loader.dataset
        for task in loader.sampler:
            plain = outcome(
                lambda rows, r=reader: r._fill_nulls(collate(rows)), reader.rows(task)[0]
            )
            read = outcome(lambda task=task, reader=reader: reader.read(task)[0])
            assert repr(read) == repr(plain)  # NaN equals nothing.
            gather = reader.table_reader_for(None)
            fast, total = fast + bool(gather and gather(task.sources, task.addresses)), total + 1
    assert fast == total if oddity is None else fast < total
    assert bool(fast) == (oddity in (None, "nulls", "ragged"))


@pytest.mark.parametrize("num_workers", [0, 1])
def test_a_collate_fn_cannot_end_the_epoch(num_workers):
    data = SamplingDataModule(
        {"a": range(4)}, num_workers=num_workers, collate_fn=lambda _: next(iter([]))
    )
    with pytest.raises(SamplingError, match="sources.a: collate_fn raised StopIteration"):
        list(data.train_dataloader())
