"""A `map` that leaves pictures alone does not store them decoded."""

from pathlib import Path

import datasets
import pytest
from PIL import Image

from lightning_sampling import SamplingDataModule

from support.data import read_all

PIXELS = 200 * 200 * 3


def picture(number):
    return Image.new("RGB", (200, 200), (number, 0, 0))


def cache_bytes():
    return sum(path.stat().st_size for path in Path(".cache").rglob("prepared-*/*"))


def table():
    return datasets.Dataset.from_dict({"image": list(map(picture, range(9))), "label": range(9)})


def parquet():
    table().to_parquet("a.parquet")
    return {"path": "a.parquet"}


@pytest.mark.parametrize("source", [lambda: {"dataset": table(), "num_proc": 2}, parquet])
def test_a_map_of_the_label_stores_no_pixels(source):
    def relabel(row):
        return {"label": row["label"] + 100, "renamed": row["image"]}

    source = source() | {"map": relabel, "filter": lambda row: row["label"] % 3, "limit": 8}
    batches = list(SamplingDataModule({"a": source}, 2, num_workers=1).train_dataloader())
    for batch in batches:
        for key in ("image", "renamed"):
            assert (batch[key][:, 0, 0, 0] + 100).tolist() == batch["label"].tolist()
    assert len(batches) == 3 and cache_bytes() < PIXELS / 10


def test_tuple_rows_and_lists_of_pictures():
    rows = [([picture(number)] * 2, number) for number in range(4)]
    assert read_all({"dataset": rows, "map": lambda row: (-row[1], row[0])}) == [
        (-number, pictures) for pictures, number in rows
    ]
    assert cache_bytes() < PIXELS / 10


def test_a_picture_that_is_edited_in_place_is_stored():
    def shrink_some(row):
        if row["label"] % 2:
            row["image"].thumbnail((5, 5))
        return row

    rows = read_all({"dataset": table(), "map": shrink_some})
    assert [row["image"].width for row in rows] == [200, 5] * 4 + [200]


def test_a_palette_is_an_edit_and_two_keys_are_two_pictures():
    def recolour(row):
        row["indexed"].putpalette([9, 9, 9])
        return {"copy": row["image"]}

    rows = datasets.Dataset.from_dict({"image": [picture(1)], "indexed": [picture(1).convert("P")]})
    (row,) = read_all({"dataset": rows, "map": recolour})
    assert row["indexed"].getpalette()[:3] == [9, 9, 9]
    assert row["copy"] is not row["image"] and row["copy"].tobytes() == row["image"].tobytes()
