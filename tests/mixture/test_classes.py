"""Classes with one name have one number."""

from pathlib import Path

import datasets
import pytest
import torch
from PIL import Image

from lightning_sampling import SamplingDataModule, SamplingError

from support.data import flat

SHADES = {"ant": 10, "cat": 20, "dog": 30, "elk": 40}


def pictures(folder, *names):
    for name in names:
        Path(folder, name).mkdir(parents=True)
        Image.new("L", (2, 2), SHADES[name]).save(f"{folder}/{name}/0.png")
    return f"./{folder}"


def table(*names, column="label"):
    features = {"name": datasets.Value("string"), column: datasets.ClassLabel(names=list(names))}
    rows = {"name": names, column: range(len(names))}
    return datasets.Dataset.from_dict(rows, datasets.Features(features))


def pairs(loader, key="label"):
    return sorted(flat(zip(batch["name"], batch[key].tolist(), strict=True) for batch in loader))


def preview(data):
    return " ".join(str(data.preview()).split())


@pytest.mark.parametrize("as_splits", [False, True])
def test_two_image_folders(as_splits):
    first, second = pictures("one", "cat", "dog"), pictures("two", "ant", "dog", "elk")
    sources = {"a": {"path": second, "split": None}, "b": first}
    if as_splits:
        sources = {"b": {"path": {"train": first, "dev": second}, "val_split": "dev"}}
    data = SamplingDataModule(sources)
    assert (names := data.class_names()) == ["cat", "dog", "ant", "elk"]
    batches = [*data.train_dataloader(), *data.val_dataloader()]
    assert [SHADES[names[b["label"]]] for b in batches] == [b["image"].max() for b in batches]
    assert len(batches) == 5 and "share one numbering of 4 classes by name" in preview(data)


def as_parquet(rows, **options):
    rows.to_parquet("b.parquet")
    return {"path": "b.parquet", **options}


@pytest.mark.parametrize(
    "given",
    [
        lambda rows: {"dataset": rows},
        lambda rows: {"dataset": rows.with_format("torch")},
        lambda rows: {
            "dataset": rows.with_format("numpy"),
            "transform": lambda row: row | {"name": str(row["name"])},
        },
        lambda rows: {"dataset": rows.to_iterable_dataset(), "max_samples": 2},
        lambda rows: {"dataset": rows, "filter": bool, "map": lambda row: {"more": 1}},
        lambda rows: {
            "dataset": rows.rename_column("label", "y"),
            "fields": {"name": "name", "label": "y"},
        },
        as_parquet,
        lambda rows: as_parquet(rows, streaming=True),
    ],
)
def test_every_kind_of_source_is_renumbered(given):
    data = SamplingDataModule({"a": table("cat", "dog"), "b": given(table("dog", "elk"))}, 3)
    assert pairs(data.train_dataloader()) == [("cat", 0), ("dog", 1), ("dog", 1), ("elk", 2)]


def test_lists_of_labels_and_rows_without_one_in_workers():
    def tagged(names, tags):
        features = datasets.Features({"tags": datasets.List(datasets.ClassLabel(names=names))})
        return datasets.Dataset.from_dict({"tags": [tags]}, features)

    sources = {"a": tagged(["O", "PER"], [0, 1, -1]), "b": tagged(["LOC", "PER", "O"], [2, 0, -1])}
    data = SamplingDataModule(sources, 2, num_workers=1)
    assert sorted(next(iter(data.train_dataloader()))["tags"].tolist()) == [[0, 1, -1], [0, 2, -1]]


class Folder(list):
    """As torchvision's `ImageFolder` shows itself."""

    def __init__(self, *names):
        super().__init__((torch.tensor(SHADES[name]), number) for number, name in enumerate(names))
        self.class_to_idx = {name: number for number, name in enumerate(names)}


def test_torchvisions_convention():
    part = torch.utils.data.Subset(Folder("ant", "cat", "elk"), [0, 1])
    data = SamplingDataModule({"a": Folder("cat", "dog"), "b": part}, 4)
    shades, labels = next(iter(data.train_dataloader()))
    assert [SHADES[data.class_names()[label]] for label in labels] == shades.tolist()


def test_disjoint_classes_are_left_and_the_preview_says_so():
    data = SamplingDataModule({"a": table("ant", "cat"), "b": table("dog", "elk")})
    assert pairs(data.train_dataloader()) == [("ant", 0), ("cat", 1), ("dog", 0), ("elk", 1)]
    assert "a, b have no class name in common and keep their own numbers" in preview(data)
    assert data.class_names("b") == data.class_names("b", "label") == ["dog", "elk"]
    with pytest.raises(SamplingError, match="several lists of classes.*label of a, label of b"):
        data.class_names()
    with pytest.raises(SamplingError, match="fit no classes"):
        data.class_names("a", "name")


def test_a_third_source_may_join_two():
    sources = {"a": table("ant", "cat"), "b": table("dog", "elk"), "c": table("elk", "ant")}
    data = SamplingDataModule(sources)
    assert set(pairs(data.train_dataloader())) == {(n, k) for k, n in enumerate(SHADES)}
    assert "Under" not in preview(SamplingDataModule({"a": table("ant"), "b": table("ant")}))


def align(row):
    return {**row, "label": 1 - row["label"]}


@pytest.mark.parametrize(
    "options",
    [
        {"map": align},
        {"transform": align},
        {"map": align, "filter": lambda row: row["label"]},
        {"map": lambda row: {"label": int(row["name"] == "dog")}},
    ],
)
def test_labels_that_a_function_has_set_are_left_with_a_warning(options):
    second = {"dataset": table("dog", "cat"), **options}
    data = SamplingDataModule({"a": table("cat", "dog"), "b": second})
    with pytest.warns(match="b numbers its classes unlike others, and is left so"):
        assert set(pairs(data.train_dataloader())) == {("cat", 0), ("dog", 1)}


def test_labels_that_the_datasets_own_transform_has_set_are_left():
    second = table("dog", "cat").with_transform(
        lambda b: b | {"label": [1 - n for n in b["label"]]}
    )
    data = SamplingDataModule({"a": table("cat", "dog"), "b": second})
    assert set(pairs(data.train_dataloader())) == {("cat", 0), ("dog", 1)}


@pytest.mark.parametrize("function", ["map", "transform"])
def test_a_label_is_followed_to_the_key_that_a_function_gives_it(function):
    def move(row):
        return {"name": row["name"], "y": torch.tensor(row["tag"]), "zero": 0}

    second = {"dataset": table("dog", "cat", column="tag"), function: move}
    data = SamplingDataModule({"a": table("cat", "dog", column="y"), "b": second})
    assert set(pairs(data.train_dataloader(), "y")) == {("cat", 0), ("dog", 1)}


def test_files_of_one_split_must_agree():
    datasets.Dataset.from_dict({"name": ["ant"]}).to_parquet("d/-.parquet")
    table("cat", "dog").to_parquet("d/0.parquet"), table("dog", "cat").to_parquet("d/1.parquet")
    with pytest.raises(SamplingError, match="1.parquet: numbers its classes unlike .*0.parquet"):
        SamplingDataModule({"a": "d/"}).preview()
