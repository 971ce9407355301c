import random
import warnings
from functools import partial
from itertools import islice
from pathlib import Path

import datasets
import numpy as np
import pytest

from lightning_sampling import SamplingDataModule, SamplingError

from support.blocks import write_groups
from support.data import Numbers, flat, ids, read_all, write_jsonl, write_shards
from support.training import check_every_resume

KINDS = ["file", "folder", "saved", "custom", "target"]
BY_TIME = {"split": "train[:80%]", "val_split": "train[80%:]"}


def numbers(size, start=0):
    return [{"id": number} for number in range(start, start + size)]


def of_kind(kind):
    """37 rows of train, and then 10 of validation."""
    splits = {"train": numbers(37), "validation": numbers(10, 37)}
    if kind == "custom":
        return {"dataset": {"train": Numbers(37), "validation": Numbers(10, 37)}}
    if kind == "target":
        target = {"_target_": "support.data.Numbers"}
        built = {"train": target | {"size": 37}, "validation": target | {"size": 10, "start": 37}}
        return {"dataset": built}
    if kind == "saved":
        tables = {name: datasets.Dataset.from_list(rows) for name, rows in splits.items()}
        datasets.DatasetDict(tables).save_to_disk("saved")
        return {"path": "saved"}
    Path("set").mkdir(exist_ok=True)
    paths = {name: write_jsonl(f"set/{name}.jsonl", rows) for name, rows in splits.items()}
    return {"path": {"file": paths, "folder": "set", "hub": "lab/corpus"}[kind]}


@pytest.fixture
def repository(monkeypatch):
    load = partial(lambda real, _, **options: real("set", **options), datasets.load_dataset)
    monkeypatch.setattr(datasets, "load_dataset", load)


def read_ids(source):
    return [row["id"] for row in read_all(source)]


def leaks(sources):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        SamplingDataModule(sources).preview()
    return sum("may leak" in str(warning.message) for warning in caught)


def test_boundaries_are_those_of_datasets():
    source, draw = of_kind("folder"), random.Random(0)
    specs = ["train[:50%]", "train[-5:]", "train[30:99]", "train[:3]+train[-10%:]+validation[2:]"]
    specs += [f"train[{draw.randrange(45)}%:{-draw.randrange(1, 45)}%]" for _ in range(6)]
    for spec in specs:
        expected = datasets.load_dataset("set", split=spec)["id"]
        assert read_ids(source | {"split": spec}) == list(expected), spec


@pytest.mark.parametrize("kind", KINDS)
def test_rows_keep_the_numbers_of_the_whole_split(kind):
    roles = {"split": "train[20:]+validation[:4]+train[:5]", "val_split": "train[5:15]"}
    source = of_kind(kind) | roles | {"test_split": "validation[4:]", "exclude": [21, 38]}
    data = SamplingDataModule({"s": source}, 4)
    trained = [(b["id"].tolist(), list(data.origin.rows)) for b in data.train_dataloader()]
    assert all(values == rows for values, rows in trained)
    assert set(flat(rows for _, rows in trained)) == {*range(5), *range(20, 41)} - {21, 38}
    assert sorted(flat(data.origin.rows for _ in data.val_dataloader())) == list(range(5, 15))
    assert ids(data.test_dataloader()) == list(range(41, 47))
    assert "Rows of train that are in no slice: 5." in str(data.preview())


def test_a_slice_comes_before_limit_filter_map_and_a_share():
    functions = {"filter": lambda row: row["id"] % 2, "map": lambda row: {"n": -row["id"]}}
    for spec, wanted in {"train[:20]": range(1, 20, 2), "train[17:]": range(17, 37, 2)}.items():
        source = of_kind("file") | functions | {"split": spec, "val_split": 0.2}
        data = SamplingDataModule({"s": source})
        held = ids(data.val_dataloader())
        assert len(held) == 2 and sorted(held + ids(data.train_dataloader())) == list(wanted)
    limited = read_ids(of_kind("file") | {"split": "train[30:]", "limit": 5})
    assert len(limited) == 5 and min(limited) >= 30


@pytest.mark.parametrize("kind", ["folder", "saved", "custom", "target", "hub"])
@pytest.mark.parametrize(
    "roles",
    [
        {"val_split": "train[80%:]"},
        {"split": "train[:30]", "val_split": "train[29:]"},
        {"split": "train[:9]", "val_split": "train[9:20]", "test_split": "train[19:]"},
        {**BY_TIME, "test_split": "train[80%:]"},
        {"val_split": "validation", "test_split": "validation[:1]"},
        {"split": "train+validation", "val_split": "validation"},
        {"split": "train[:9]+train[8:]", "val_split": 2},
        {"split": None, "val_split": 2, "test_split": "train[:5]"},
    ],
)
def test_an_overlap_is_an_error(kind, roles, repository):
    with pytest.raises(SamplingError, match="overlaps .*would leak"):
        read_all(of_kind(kind) | roles)


@pytest.mark.parametrize(
    ("split", "message"),
    [
        ("train[:0.8]", r"split: 'train\[:0.8\]' is no slice of 37 rows. Write it as"),
        ("train[:120%]", "is no slice"),
        ("train[10:50%]", "mixes rows and percentages"),
        ("train[10%:20]", "mixes rows and percentages"),
        ("trian[:5]", "there is no split 'trian', only train, validation"),
        ("train+train[:5]", "overlaps itself, so rows would be repeated"),
        ("train[20:10]", "sources.s"),
    ],
)
def test_a_bad_slice_is_named(split, message):
    with pytest.raises(SamplingError, match=message):
        read_all(of_kind("folder") | {"split": split})


def test_any_name_of_a_split_can_be_sliced():
    paths = write_shards("set", [4, 4])
    assert read_ids({"path": {"year-1": paths}, "split": "year-1[3:6]"}) == [3, 4, 5]
    assert read_ids({"path": {"a+b": paths[0]}, "split": "a+b"}) == [0, 1, 2, 3]
    (
        Path("d").mkdir(),
        write_jsonl("d/train.jsonl", numbers(3)),
        write_jsonl("d/dev.jsonl", numbers(4)),
    )
    assert read_ids({"path": "d", "split": "dev[2:]"}) == [2, 3]
    with pytest.raises(SamplingError, match="overlaps"):
        read_all({"path": "d", "split": "dev[2:]", "val_split": "validation[:3]"})


def test_splits_that_differ_are_not_joined():
    def labelled(*names):
        features = datasets.Features({"id": datasets.ClassLabel(names=list(names))})
        return datasets.Dataset.from_dict({"id": [0, 1]}, features)

    paths = {"a": write_jsonl("a.jsonl", numbers(2)), "b": write_jsonl("b.jsonl", [{"id": "x"}])}
    paths["c"] = write_jsonl("c.jsonl", [{"id": 1, "more": 2}])
    for source, difference in [
        ({"path": paths, "split": "a+b"}, "the type of id"),
        ({"path": paths, "split": "a+c"}, "having more"),
        ({"dataset": {"a": labelled("x", "y"), "b": labelled("y", "x")}, "split": "a+b"}, "how"),
    ]:
        with pytest.raises(
            SamplingError, match=f"cannot join a and ., which differ in {difference}"
        ):
            read_all(source)


def test_a_stream_cannot_be_sliced(repository):
    iterable = datasets.Dataset.from_list(numbers(9)).to_iterable_dataset()
    streams = [of_kind(kind) | {"streaming": True} for kind in ("folder", "saved", "hub")]
    for source in (*streams, {"dataset": iterable}):
        with pytest.raises(SamplingError, match="s.split: .* which a stream has not"):
            read_all(source | BY_TIME | {"max_samples": 3})


WAYS = {"cached": {}, "streamed": {"streaming": True}, "on demand": {"on_demand": True}}


@pytest.fixture
def two_splits():
    write_groups("a", files=2, groups=20, rows=2)
    write_groups("b", files=1, groups=20, rows=1, start=80)
    return {"path": {"a": "a", "b": "b"}}


@pytest.mark.parametrize("way", WAYS)
def test_splits_are_joined_in_every_way_of_reading(way, two_splits):
    source = two_splits | WAYS[way]
    assert read_ids(source | {"split": "b+a"}) == [*range(80, 100), *range(80)]
    data = SamplingDataModule({"s": source | {"split": "a+b", "val_split": 10}}, 16)
    assert sorted(ids(data.train_dataloader()) + ids(data.val_dataloader())) == list(range(100))
    evaluated = SamplingDataModule({"s": source | {"split": None, "test_split": "a+b"}}, 16)
    assert ids(evaluated.test_dataloader()) == list(range(100))
    for roles in ({"split": "a+b", "val_split": "b"}, {"split": "a+a"}):
        with pytest.raises(SamplingError, match="overlaps"):
            read_all(source | roles)


def test_slices_on_demand_have_the_numbers_of_cached_ones(two_splits):
    source = two_splits | {"split": "b[5:]+a[:7]+a[50:]", "val_split": "a[7:9]+b[:5]"}

    def numbered(way):
        data = SamplingDataModule({"s": source | WAYS[way]}, 16, shuffle=False)
        loaders = data.train_dataloader(), data.val_dataloader()
        return [(b["id"].tolist(), list(data.origin.rows)) for loader in loaders for b in loader]

    assert numbered("on demand") == numbered("cached")


def test_splits_with_other_columns_are_not_joined_on_demand(two_splits):
    write_groups("b", files=1, width=1)
    with pytest.raises(SamplingError, match="cannot join a and b, which differ in having blob"):
        read_all(two_splits | {"split": "a+b", "on_demand": True})


@pytest.mark.parametrize("way", ["streamed", "on demand"])
def test_joined_splits_resume(way, two_splits):
    def make():
        return SamplingDataModule({"s": two_splits | WAYS[way] | {"split": "a+b"}}, 10)

    expected, loader = ids(make().train_dataloader()), make().train_dataloader()
    seen, resumed = ids(islice(loader, 7)), make().train_dataloader()
    resumed.load_state_dict(loader.state_dict())
    assert seen + ids(resumed) == expected


def test_iterables_are_joined():
    first, second = (datasets.Dataset.from_list(numbers(4, start)) for start in (0, 4))
    splits = {"a": first.to_iterable_dataset(2), "b": second.to_iterable_dataset()}
    source = {"dataset": splits, "split": "a+b", "max_samples": 8}
    data = SamplingDataModule({"s": source}, 8, shuffle=False)
    assert ids(data.train_dataloader()) == list(range(8))
    assert data.origin.files[::2] == ["a, shard 0", "a, shard 1", "b, shard 0", "b, shard 0"]
    with pytest.raises(SamplingError, match="'a\\+b' needs the whole stream"):
        read_all(source | {"self_sharding": True})
    with pytest.raises(SamplingError, match="differ in having a length"):
        read_all(source | {"dataset": splits | {"b": second}})


def test_a_hub_name_numbers_its_slices_from_zero(repository):
    data = SamplingDataModule(
        {"s": of_kind("hub") | {"split": "train[30:]+train[:2]"}}, shuffle=False
    )
    assert ids(data.train_dataloader()) == [*range(30, 37), 0, 1]
    assert flat(data.origin.rows for _ in data.train_dataloader()) == list(range(9))


@pytest.mark.skipif(datasets.__version__.startswith("4."), reason="datasets 4.0 cannot")
def test_a_hub_stream_joins_whole_splits(repository):
    source = of_kind("hub") | {"split": "train+validation", "streaming": True, "max_samples": 47}
    assert read_ids(source) == list(range(47))
    with pytest.raises(SamplingError, match="overlaps"):
        read_all(source | {"val_split": "validation"})


@pytest.mark.parametrize("kind", KINDS)
def test_another_sources_slice_stays_out_of_training(kind):
    source = of_kind(kind)
    trained = source | {"split": "train[:20]"}
    for begin in (20, 17):
        evaluated = source | {"split": None, "val_split": f"train[{begin}:]"}
        data = SamplingDataModule({"a": trained, "b": evaluated})
        assert sorted(ids(data.train_dataloader())) == list(range(begin))
        assert ids(data.val_dataloader()) == list(range(begin, 37))


def test_slices_of_other_sets_of_files_are_compared_row_by_row():
    paths = write_shards("set", [10, 10])
    evaluated = {"path": paths[1], "split": None, "val_split": "train[:5]"}
    data = SamplingDataModule({"a": {"path": paths, "split": "train[8:]"}, "b": evaluated})
    assert sorted(ids(data.train_dataloader())) == [8, 9, *range(15, 20)]


def test_unparsed_lines_keep_their_place_and_stay_out():
    lines = ["?" if n in (0, 7, 8, 9) else f'{{"id": {n}}}' for n in range(12)]
    Path("a.jsonl").write_text("\n".join(lines)), Path("b.jsonl").write_text("\n".join(lines[6:]))
    source = {"path": {"train": "a.jsonl", "more": "b.jsonl"}, "max_bad_rows": 7}
    roles = {"split": "train[:8]+more", "val_split": "train[8:]"}
    data = SamplingDataModule({"s": source | roles}, shuffle=False)
    assert ids(data.train_dataloader()) == [1, 2, 3, 4, 5, 6, 6, 10, 11]
    assert flat(data.origin.rows for _ in data.train_dataloader()) == [*range(1, 7), 12, 16, 17]
    assert ids(data.val_dataloader()) == [10, 11]


@pytest.mark.filterwarnings("ignore:.*too few blocks")
@pytest.mark.parametrize("way", ["cached", "on demand"])
@pytest.mark.parametrize("lm", [None, {"max_length": 4}])
def test_token_files_are_sliced_by_row(lm, way):
    np.save("a.npy", np.arange(40).reshape(10, 4))
    np.save("b.npy", np.arange(40, 48).reshape(2, 4))
    roles = {"split": "train[2:5]+more", "val_split": "train[8:]", **WAYS[way]}
    data = SamplingDataModule({"s": {"path": {"train": "a.npy", "more": "b.npy"}} | roles}, lm=lm)
    trained, held = (
        sorted(flat(batch["input_ids"].flatten().tolist() for batch in loader))
        for loader in (data.train_dataloader(), data.val_dataloader())
    )
    assert trained == [*range(8, 20), *range(40, 48)] and held == list(range(32, 40))


@pytest.mark.slow
def test_a_resume_with_workers():
    source = of_kind("folder") | {"split": "train[25:]+validation", "val_split": "train[:25]"}
    steps = check_every_resume(lambda: SamplingDataModule({"s": source}, 11, num_workers=1))
    assert sorted(flat(step["values"] for step in steps)) == sorted([*range(25, 47)] * 2)
