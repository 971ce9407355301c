"""Classes with one name have one number."""

from itertools import permutations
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
    assert sorted(next(iter(data.train_dataloader()))["tags"].tolist()) == [[2, 0, -1], [2, 1, -1]]
    assert data.class_names() == ["LOC", "PER", "O"]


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


def test_the_numbers_do_not_depend_on_the_sources_names():
    tables = table("elk", "dog"), table("cat", "ant"), table("dog")
    for names in permutations("abc"):
        data = SamplingDataModule(dict(zip(names, tables, strict=True)))
        assert set(pairs(data.train_dataloader())) == {(n, k) for k, n in enumerate(SHADES)}


def test_class_names_asks_which_key_is_meant():
    data = SamplingDataModule(
        {"a": table("cat", "ant"), "b": table("dog", "elk", column="kind")}, batching="per_source"
    )
    assert data.class_names("a") == data.class_names(column="label") == ["cat", "ant"]
    with pytest.raises(SamplingError, match="several lists of classes.*label of a, kind of b"):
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
def test_labels_that_a_function_has_set_need_classes(options):
    sources = {"a": table("cat", "dog"), "b": {"dataset": table("dog", "cat"), **options}}
    with pytest.raises(SamplingError, match="sources.b: .* in classes"):
        SamplingDataModule(sources).preview()
    data = SamplingDataModule(sources, classes=["cat", "dog"])
    assert set(pairs(data.train_dataloader())) == {("cat", 0), ("dog", 1)}


def test_labels_that_the_datasets_own_transform_has_set_need_classes():
    second = table("dog", "cat").with_transform(
        lambda b: b | {"label": [1 - n for n in b["label"]]}
    )
    sources = {"a": table("cat", "dog"), "b": second}
    with pytest.raises(SamplingError, match="sources.b: has numbers .* in classes"):
        SamplingDataModule(sources).preview()
    data = SamplingDataModule(sources, classes=["cat", "dog"])
    assert set(pairs(data.train_dataloader())) == {("cat", 0), ("dog", 1)}


def one_hot(row):
    return {"name": row["name"], "label": torch.eye(3)[row["label"]]}


def test_a_transform_that_makes_vectors_of_labels_gets_the_numbers_of_classes():
    def module(function, **options):
        farm, home = (
            {"dataset": table(*own), function: one_hot} for own in (["elk", "dog"], ["dog", "cat"])
        )
        return SamplingDataModule({"farm": farm, "home": home}, 4, **options)

    with pytest.raises(SamplingError, match="List all names in classes"):
        module("transform").preview()
    names = ["dog", "elk", "cat"]
    (batch,) = module("transform", classes=names).train_dataloader()
    assert [names[number] for number in batch["label"].argmax(1)] == batch["name"]
    with pytest.raises(SamplingError, match="Do that in transform"):
        module("map", classes=names).preview()


def test_a_function_that_drops_the_labels_needs_no_option():
    unlabelled = {"transform": lambda row: {"size": len(row["name"])}}
    sources = {"a": {"dataset": table("cat", "dog")}, "b": {"dataset": table("elk", "ant")}}
    data = SamplingDataModule({name: each | unlabelled for name, each in sources.items()}, 4)
    assert next(iter(data.train_dataloader()))["size"].tolist() == [3] * 4


def csv(name, *labels):
    Path(name).write_text("name,label\n" + "".join(f"{n},{label}\n" for n, label in labels))
    return name


def test_text_labels_join_numbered_ones():
    sources = {"a": table("cat", "dog"), "b": csv("b.csv", ("elk", "elk"), ("ant", "ant"))}
    data = SamplingDataModule(sources, 4)
    assert pairs(data.train_dataloader()) == [(name, at) for at, name in enumerate(SHADES)]
    assert data.class_names("b") == list(SHADES)


def test_text_labels_alone_stay_text():
    (batch,) = SamplingDataModule({"b": csv("b.csv", ("elk", "elk"))}).train_dataloader()
    assert batch["label"] == ["elk"]


@pytest.mark.parametrize("classes", [["elk", "dog", "cat"], {"label": ["elk", "dog", "cat"]}])
@pytest.mark.parametrize(
    "other",
    [
        lambda: {"path": csv("b.csv", ("elk", 0), ("dog", 1))},
        lambda: {"path": csv("b.csv", ("elk", "elk"), ("dog", "dog")), "transform": dict},
        lambda: {
            "path": csv("b.csv", ("elk", "elk"), ("dog", "dog")),
            "streaming": True,
            "max_samples": 2,
        },
    ],
    ids=["numbers", "text before a transform", "streamed text"],
)
def test_labels_whose_classes_are_not_known_need_classes(other, classes):
    sources = {"a": table("cat", "dog"), "b": other()}
    with pytest.raises(SamplingError, match="sources.b: .* in classes"):
        SamplingDataModule(sources).preview()
    data = SamplingDataModule(sources, 4, classes=classes, num_workers=1)
    assert pairs(data.train_dataloader()) == [("cat", 2), ("dog", 1), ("dog", 1), ("elk", 0)]
    assert data.class_names() == ["elk", "dog", "cat"]


def test_text_beside_numbers_needs_classes():
    sources = {"a": csv("a.csv", ("cat", "cat")), "b": csv("b.csv", ("dog", 1))}
    with pytest.raises(SamplingError, match="sources.a: has text under label.* classes"):
        SamplingDataModule(sources, 2).train_dataloader()
    data = SamplingDataModule(sources, 2, classes=["cat", "dog"])
    assert pairs(data.train_dataloader()) == [("cat", 0), ("dog", 1)]


def test_classes_that_are_named_by_numbers():
    data = SamplingDataModule({"a": table("1", "10", "2"), "b": csv("b.csv", ("x", 10), ("y", 2))})
    assert pairs(data.train_dataloader())[-2:] == [("x", 1), ("y", 2)]


def test_a_bare_list_finds_the_column_with_its_names():
    rows = [{"name": 1, "species": "dog"}, {"name": 2, "species": None}]
    data = SamplingDataModule(
        {"a": rows}, 2, shuffle=False, classes=["cat", "dog"], collate_fn=list
    )
    assert [row["species"] for row in next(iter(data.train_dataloader()))] == [1, None]


@pytest.mark.parametrize(
    ("source", "classes", "message"),
    [
        (lambda: table("cat", "elk"), ["cat", "dog"], "classes: lacks elk, which a has"),
        (lambda: csv("a.csv", ("x", "elk")), ["cat"], "classes: lacks elk"),
        (
            lambda: {"path": csv("a.csv", ("x", "elk")), "streaming": True, "max_samples": 1},
            ["cat"],
            "row 0.* has the label 'elk' in label, which is none of the classes",
        ),
        (lambda: table("cat"), {"kind": ["cat"]}, "no source has labels under kind"),
        (lambda: range(3), ["cat"], "not clear which key has labels"),
        (lambda: table("cat"), ["cat", "cat"], "names cat twice"),
        (lambda: table("cat"), [True, False], "holds True, which is no name"),
        (lambda: table("cat"), "cat", "is not a list of names"),
    ],
)
def test_classes_that_do_not_fit_are_an_error(source, classes, message):
    with pytest.raises(SamplingError, match=message):
        list(SamplingDataModule({"a": source()}, classes=classes).train_dataloader())


def test_a_new_class_folder_follows_those_of_the_checkpoint():
    loader = SamplingDataModule({"a": pictures("pets", "cat", "elk")}).train_dataloader()
    next(iter(loader))
    state = loader.state_dict()
    for new, expected in ("ant", ["cat", "elk", "ant"]), ("dog", ["cat", "elk", "ant", "dog"]):
        data = SamplingDataModule({"a": pictures("pets", new)}, on_mismatch="next_epoch")
        loader = data.train_dataloader()
        with pytest.warns(UserWarning, match=f"{new}/0.png is new"):
            loader.load_state_dict(state)
        assert data.class_names() == expected
        assert all(SHADES[expected[batch["label"]]] == batch["image"].max() for batch in loader)
        state = loader.state_dict()


def test_a_renamed_class_folder_needs_classes():
    state = (
        SamplingDataModule({"a": pictures("pets", "cat", "dog")}).train_dataloader().state_dict()
    )
    Path("pets/dog").rename("pets/dogs")
    with pytest.raises(SamplingError, match="also the classes dogs.*checkpoint's: cat, dog"):
        SamplingDataModule({"a": "./pets"}).train_dataloader().load_state_dict(state)


def test_evaluation_refuses_classes_that_contradict_the_checkpoint():
    sources = {"a": table("cat", "dog"), "b": {"dataset": table("dog"), "split": None}}
    state = SamplingDataModule(sources).train_dataloader().state_dict()
    data = SamplingDataModule(sources, classes=["dog", "cat"])
    data.load_state_dict(state)
    with pytest.raises(SamplingError, match="gives cat, dog other numbers than the checkpoint"):
        data.val_dataloader()


def test_a_number_beyond_classes_is_an_error():
    data = SamplingDataModule({"a": [{"label": n} for n in (1, 2, 3)]}, classes=["a", "b", "c"])
    with pytest.raises(SamplingError, match="has the label 3"):
        list(data.train_dataloader())


def test_other_numbers_in_classes_are_a_mismatch():
    def loader(**options):
        return SamplingDataModule({"a": table("cat", "dog")}, **options).train_dataloader()

    state = loader().state_dict()
    loader(classes=["cat", "dog", "elk"]).load_state_dict(state)
    with pytest.raises(SamplingError, match="classes of label were cat, dog, now dog, cat"):
        loader(classes=["dog", "cat"]).load_state_dict(state)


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
