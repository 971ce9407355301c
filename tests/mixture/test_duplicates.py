"""A duplicate of a held-out document or picture is not trained on."""

import io
import os
import tarfile
from itertools import islice
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch.distributed as dist

from lightning_sampling import SamplingDataModule, SamplingError

from support.changing import id_of, module, picture, read, two_epochs
from support.data import flat
from support.ranks import on_ranks

HELD, DUPLICATES = [1, 2, 3], [4, 17, 18]
WAYS = {
    "cached": {},
    "streamed": {"streaming": True, "max_samples": 40, "shuffle_buffer": 8},
    "on demand": {"on_demand": True},
}


def write_texts():
    texts = [f"text {number:02}" for number in range(40)]
    for row, held in zip(DUPLICATES, HELD, strict=True):
        texts[row] = f"held {held:02}"
    pq.write_table(pa.table({"text": texts}), "web.parquet", 8)
    pq.write_table(pa.table({"question": [f"held {n:02}" for n in HELD]}), "benchmark.parquet")


def texts(way, packing="none", **options):
    sources = {
        "web": {"path": "web.parquet", **WAYS[way]},
        "benchmark": {"path": "benchmark.parquet", "split": None, "fields": {"text": "question"}},
    }
    lm = {"tokenizer": "bytes", "max_length": 20, "packing": packing}
    return SamplingDataModule(sources, 4, lm=lm | {"overflow": "error"}, **options)


def steps(data, loader, count=None):
    return [
        (batch.input_ids.tolist(), data.origin.rows, data.origin.is_filler)
        for batch in islice(loader, count)
    ]


def decoded(batches):
    return bytes(token for ids, *_ in batches for token in flat(ids) if token < 128)


@pytest.mark.mostly_slow
@pytest.mark.parametrize("num_workers", [0, 2])
@pytest.mark.parametrize(
    ("way", "packing"),
    [
        *((way, "none") for way in WAYS),
        *((way, packing) for way in ("cached", "streamed") for packing in ("concat", "best_fit")),
    ],
)
def test_a_document_with_held_out_tokens_is_treated_as_by_exclude(way, packing, num_workers):
    write_texts()
    data = texts(way, packing, num_workers=num_workers)
    given = steps(data, data.train_dataloader())
    assert b"held" not in decoded(given) and b"text" in decoded(given)
    assert "uplicates of held-out rows: 3" in " ".join(str(data.preview()).split())

    kept = texts(way, packing, duplicates="keep")
    assert b"held" in decoded(steps(kept, kept.train_dataloader()))
    source = {"path": "web.parquet", **WAYS[way], "exclude": DUPLICATES}
    excluding = SamplingDataModule({"web": source}, 4, lm=data._given["lm"])
    excluding.num_workers = num_workers
    assert given == steps(excluding, excluding.train_dataloader())


@pytest.mark.parametrize("way", WAYS)
def test_a_resume_and_a_lookup_know_the_duplicates(way):
    write_texts()
    data, resumed = texts(way), texts(way)
    unbroken = steps(data, data.train_dataloader())
    first = steps(data, loader := data.train_dataloader(), 3)
    (second := resumed.train_dataloader()).load_state_dict(loader.state_dict())
    assert first + steps(resumed, second) == unbroken
    if way != "streamed":
        assert [resumed.origin_at(0, step).rows for step in range(10)] == [s[1] for s in unbroken]


def test_a_lookup_is_refused_once_other_rows_are_held_out_from_a_source_on_demand():
    write_texts()
    list(loader := texts("on demand").train_dataloader())
    pq.write_table(pa.table({"question": ["text 00"]}), "benchmark.parquet")
    (data := texts("on demand")).load_state_dict(loader.state_dict())
    with pytest.raises(SamplingError, match="replaced the duplicates of other held-out rows"):
        data.origin_at(0, 0)


def train_on_a_rank(folder):
    os.chdir(folder)
    dist.init_process_group("gloo")
    return {
        way: decoded(steps(data := texts(way, num_workers=1), data.train_dataloader()))
        for way in WAYS
    }


@pytest.mark.slow
def test_no_rank_trains_on_a_duplicate():
    write_texts()
    for given in flat(by_way.values() for by_way in on_ranks(2, train_on_a_rank, os.getcwd())):
        assert b"held" not in given and given.count(b"text") == 20


@pytest.mark.parametrize("way", WAYS)
def test_a_source_drops_the_duplicates_of_its_own_hold_out(way):
    pq.write_table(pa.table({"text": [f"text {row % 20}" for row in range(40)]}), "a.parquet", 8)
    source = {"path": "a.parquet", "val_split": 5, **WAYS[way]}
    data = SamplingDataModule(
        {"s": source}, lm={"tokenizer": "bytes", "max_length": 16, "overflow": "error"}
    )
    trained, held = (
        {tuple(batch.input_ids[0].tolist()) for batch in loader}
        for loader in (data.train_dataloader(), data.val_dataloader())
    )
    assert not trained & held and len(trained | held) == 20


@pytest.mark.parametrize("way", ["cached", "on demand"])
def test_rows_of_token_files_are_compared(way):
    np.save("a.npy", np.array([[row % 20, 7, 8, 9] for row in range(40)], np.uint16))
    source = {"path": "a.npy", "val_split": 5, **WAYS[way]}
    data = SamplingDataModule({"s": source}, lm={"max_length": 4})
    trained, held = (
        {int(batch.input_ids[0, 0]) for batch in loader}
        for loader in (data.train_dataloader(), data.val_dataloader())
    )
    assert not trained & held and len(trained | held) == 20


def test_a_source_with_nothing_but_duplicates_can_only_be_evaluated():
    source = {"dataset": [{"text": "same"}] * 9, "val_split": 2}
    data = SamplingDataModule({"s": source}, lm={"tokenizer": "bytes", "max_length": 8})
    assert len(data.val_dataloader()) == 2
    with pytest.raises(SamplingError, match="all of its 7 training rows are duplicates.*keep"):
        data.train_dataloader()


def encode(number):
    picture(number).save(file := io.BytesIO(), "png")
    return file.getvalue()


def as_folder(name, numbers):
    Path(name).mkdir()
    for place, number in enumerate(numbers):
        Path(name, f"{place:02}.png").write_bytes(encode(number))
    return {"path": f"./{name}"}


def as_parquet(name, numbers):
    images = [{"bytes": encode(number), "path": None} for number in numbers]
    features = datasets.Features({"image": datasets.Image(), "mask": datasets.Image()})
    columns = {"image": images, "mask": [{"bytes": encode(999), "path": None}] * len(images)}
    datasets.Dataset.from_dict(columns, features).to_parquet(f"{name}.parquet")
    return {"path": f"{name}.parquet"}


def as_tar(name, numbers):
    with tarfile.open(f"{name}.tar", "w") as tar:
        for place, number in enumerate(numbers):
            member = tarfile.TarInfo(f"{place}.png")
            member.size = len(content := encode(number))
            tar.addfile(member, io.BytesIO(content))
    return {"path": f"{name}.tar", "fields": {"image": "png"}}


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    ("held_as", "held_way"), [(as_folder, {}), (as_tar, {"streaming": True, "max_val_samples": 9})]
)
@pytest.mark.parametrize(
    ("trained_as", "way"),
    [
        (as_folder, "cached"),
        (as_tar, "cached"),
        (as_tar, "streamed"),
        *((as_parquet, way) for way in WAYS),
    ],
)
def test_a_picture_with_held_out_bytes_is_replaced(trained_as, way, held_as, held_way):
    sources = {
        "all": trained_as("all", range(20)) | WAYS[way],
        "benchmark": held_as("benchmark", [3, 50, 7]) | held_way | {"split": None},
    }
    data = module(sources)
    assert two_epochs(data.train_dataloader()) == set(range(20)) - {3, 7}
    assert "uplicates of held-out rows: 2" in " ".join(str(data.preview()).split())
    assert two_epochs(module(sources, duplicates="keep").train_dataloader()) == set(range(20))


def test_a_mask_that_rows_share_makes_no_duplicate_and_map_hides_none():
    source = as_parquet("all", [*range(10), *range(10)]) | {"val_split": 3}
    data = module(
        {
            "s": source
            | {"map": lambda row: {"id": id_of(row), "image": None}, "fields": {"id": "id"}}
        }
    )
    held = set(read(data.val_dataloader()))
    assert two_epochs(data.train_dataloader()) == set(range(10)) - held
