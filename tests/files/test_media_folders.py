"""A folder of pictures gives each picture once, with its class or its metadata, or an error."""

from collections import Counter
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
from PIL import Image

from lightning_sampling import SamplingDataModule, SamplingError

from support.changing import Model, trainer
from support.data import flat, read_all, write_jsonl
from support.ranks import on_ranks


def folder(*names, mode="L"):
    """Write pictures whose pixels are their places in `names`, and any other files empty."""
    for number, path in enumerate(Path("d", name) for name in names):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new(mode, (2, 2), number).save(path) if path.suffix == ".png" else path.touch()
    return "./d"


def labelled(path, **options):
    data = SamplingDataModule({"s": {"path": path, **options}}, 99, shuffle=False, collate_fn=list)
    rows = flat(data.train_dataloader())
    return [data.class_names()[row["label"]] if "label" in row else None for row in rows]


@pytest.mark.parametrize(
    ("names", "classes"),
    [
        (["bus/0.png", "car/0.png", "train/0.png"], ["bus", "car", "train"]),
        (
            ["bullet_train/0.png", "cat/0.png", "test_tube/0.png"],
            ["bullet_train", "cat", "test_tube"],
        ),
        (["train/bus/0.png", "train/train/0.png", "val/bus/0.png"], ["bus", "train"]),
        (["cat/a.png", "cat/toy_train_1.png", "dog/b.png"], ["cat", "cat", "dog"]),
        (["train/cat/0.png", "train/dog/0.png", "test/0.png"], ["cat", "dog"]),
        (["cat/0.png", "dog/0.png", "dog/more/0.png"], ["cat", "dog", "dog"]),
        (["cat/images/0.png", "dog/images/0.png", "classes.txt", "LICENSE"], ["cat", "dog"]),
        (["cat/train/0.png", "cat/test/0.png", "dog/train/0.png"], ["cat", "dog"]),
        (["seg_train/cat/0.png", "seg_train/dog/0.png", "seg_test/cat/0.png"], ["cat", "dog"]),
        (["_background_/0.png", "cat/0.png"], ["_background_", "cat"]),
        (["dog/0.png"], ["dog"]),
        (["images/0.png", "images/1.png"], [None, None]),
        (["train/0.png", "test/0.png"], [None]),
        (["train_0.png", "train_1.png", "test_0.png"], [None, None]),
    ],
)
def test_the_classes_of_the_training_rows(names, classes):
    assert labelled(folder(*names)) == classes


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["train/cat/0.png", "val/cat/0.png", "more/cat/0.png"], "may be a split or a class"),
        (["seg_train/sea/0.png", "seg_test/sea/0.png", "seg_pred/0.png"], "may be a split"),
        (["trainA/0.png", "trainB/0.png", "testA/0.png", "testB/0.png"], "may be a split"),
        (["images/0.png", "masks/0.png"], "look like pictures and their masks"),
        (["cat/v1/0.png", "dog/v2/0.png"], "could be cat or v1.*class_folder"),
        (["photos/0.png", "test/0.png"], "test may be a split or a class"),
        (["cat/0.png", "dog/0.png", "cover.png"], "also cover.png in none.*drop_labels"),
        (["0.png", "1.png", "labels.csv"], "would not read labels.csv.*metadata.csv"),
        (["a/0.png", "b/1.png", "a/0.txt"], "would not read a/0.txt"),
    ],
)
def test_what_is_in_doubt_is_an_error_and_a_glob_reads_the_pictures(names, message):
    with pytest.raises(SamplingError, match=message):
        read_all(folder(*names))
    rows = read_all({"path": "d/**/*.png", "load": {"drop_labels": True}})
    assert len(rows) == sum(name.endswith(".png") for name in names)


def test_class_folder_picks_the_level():
    path = folder("cat/v1/0.png", "dog/v2/0.png")
    assert labelled(path, load={"class_folder": "first"}) == ["cat", "dog"]
    assert labelled(path, load={"class_folder": "last"}) == ["v1", "v2"]


@pytest.mark.parametrize("has_metadata", [False, True])
def test_rows_and_shards_are_those_of_datasets(has_metadata):
    names = ["b/10.png", "b/9.png", "a-z/1.png", "a/2.png", "B/3.png"]
    path = folder(*names)
    if has_metadata:
        write_jsonl(
            "d/metadata.jsonl", [{"n": n, "file_name": name} for n, name in enumerate(names)]
        )
    for streaming in (False, True):
        theirs = datasets.load_dataset(path, split="train", streaming=streaming)
        as_object = {"dataset": theirs, "max_samples": 5}
        ours = {"path": path, "streaming": streaming, "max_samples": 5}
        first, second = (
            [
                {key: value.tolist() for key, value in batch.items()}
                for batch in SamplingDataModule({"s": source}, 5).train_dataloader()
            ]
            for source in (as_object, ours)
        )
        assert first == second


def test_metadata_has_the_values_that_it_has_as_a_source():
    path = folder("a.png", "toy_train_1.png")
    text = "file_name,caption,code\na.png,NA,001\ntoy_train_1.png,None,002\n"
    Path("d/metadata.csv").write_text(text)
    assert [(row["caption"], row["code"]) for row in read_all(path)] == [
        ("NA", "001"),
        ("None", "002"),
    ]
    for line, message in ("", "no row for b.png"), ("../x.png,a,b\n", "no file in its folder"):
        folder("b.png"), Path("d/metadata.csv").write_text(text + line)
        with pytest.raises(SamplingError, match=message):
            read_all(path)


def test_one_table_may_describe_several_splits_and_several_pictures():
    path = folder("train/0.png", "train/m.png", "val/0.png", "val/m.png")
    rows = [{"file_name": f"{s}/0.png", "mask_file_name": f"{s}/m.png"} for s in ("val", "train")]
    write_jsonl("d/metadata.jsonl", rows)
    data = SamplingDataModule({"s": {"path": path, "val_split": "val"}})
    batches = *data.train_dataloader(), *data.val_dataloader()
    assert [(b["image"].max().item(), b["mask"].max().item()) for b in batches] == [(0, 1), (2, 3)]


def test_an_edited_picture_is_mapped_again():
    source = {"path": folder("a.png"), "map": lambda row: {"top": row["image"].getpixel((0, 0))}}
    assert read_all(source)[0]["top"] == 0
    Image.new("L", (3, 3), 9).save("d/a.png")
    assert read_all(source)[0]["top"] == 9


def test_a_folder_of_several_modes_is_rgb_in_every_batch():
    folder("0.png"), folder("1.png", mode="RGBA")
    loader = SamplingDataModule({"s": "./d"}).train_dataloader()
    assert [batch["image"].shape for batch in loader] == [(1, 3, 2, 2)] * 2


def test_pictures_show_their_colours_and_masks_keep_their_numbers():
    palette = Image.new("P", (1, 1), 3)
    palette.putpalette([0] * 9 + [200, 10, 10])
    red = Image.new("RGB", (1, 1), (200, 10, 10))

    def batch(rows):
        return next(iter(SamplingDataModule({"s": rows}, len(rows)).train_dataloader()))

    for pictures in [palette], [red.convert("CMYK")], [red, palette, red.convert("RGBA")]:
        assert batch([{"image": p} for p in pictures])["image"].unique(
            dim=0
        ).flatten().tolist() == [200, 10, 10]
    assert batch([{"image": Image.new("1", (1, 1), 1)}])["image"].item() == 255
    named = batch([{"mask": palette, "jpg": red, "png": palette}])
    assert named["mask"].item() == named["png"].item() == batch([(red, palette)])[1].item() == 3
    depth = Image.fromarray(np.array([[70000]], np.int32))
    assert batch([{"image": depth}])["image"].equal(torch.tensor([[[[70000]]]], dtype=torch.int32))


@pytest.mark.parametrize(
    ("load", "message"),
    [
        ({"class_folder": "last"}, "class_folder: is last, but no folder is taken for a class"),
        ({"drop_metadata": True, "na_values": ["-"]}, "load.*na_values"),
    ],
)
def test_an_option_that_would_do_nothing_is_an_error(load, message):
    path = folder("cat/0.png", "dog/0.png")
    Path("d/metadata.csv").write_text("file_name,age\ncat/0.png,1\ndog/0.png,2\n")
    with pytest.raises(SamplingError, match=message):
        labelled(path, load=load)


def test_a_name_that_merely_ends_in_sum_is_no_checksum():
    assert labelled(folder("cat/0.png", "SHA256SUMS", "md5sum.asc")) == ["cat"]
    with pytest.raises(SamplingError, match="would not read xsum.xlsx"):
        labelled(folder("cat/0.png", "xsum.xlsx"))


def fit_on_a_folder_and_a_table():
    class Seen(Model):
        def training_step(self, batch):
            self.trained += [(row["label"], row.get("age")) for row in batch]
            return self.weight * 0

    sources = {
        "pictures": {"path": "./d", "load": {"class_folder": "last"}},
        "table": {"path": "a.csv", "load": {"na_values": ["-"]}},
    }
    data = SamplingDataModule(sources, 1, collate_fn=list, num_workers=1)
    trainer(max_epochs=1, devices=2, strategy="ddp").fit(model := Seen(), data)
    return [(data.class_names()[label], age) for label, age in model.trained]


@pytest.mark.slow
def test_two_ranks_with_workers_agree_on_classes_and_nulls():
    folder("2023/cat/0.png", "2023/dog/0.png", "2024/cat/0.png", "2024/elk/0.png")
    Path("a.csv").write_text("label,age\ndog,3\nelk,-\n")
    rows = flat(on_ranks(2, fit_on_a_folder_and_a_table))
    assert Counter(rows) == {("cat", None): 2, ("dog", None): 1, ("dog", 3): 1, ("elk", None): 2}
