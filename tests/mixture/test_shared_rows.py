"""What one source holds out, no other trains on."""

import os
import random
import shutil

import datasets
import pytest
import torch
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from lightning_sampling import SamplingDataModule, SamplingError

from support.changing import module, read, resume, row_of, stop, two_epochs, write
from support.data import flat, write_jsonl

FILES = {"a": range(30), "b": range(30, 60)}
ALL = set(range(60))


def sides(sources, **options):
    data = module(sources, **options)
    return two_epochs(data.train_dataloader()), set(read(data.val_dataloader()))


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    ("kind", "way"),
    [
        *((kind, {}) for kind in ("jsonl", "saved", "pictures", "tokens", "list", "table")),
        ("parquet", {"on_demand": True}),
        ("parquet", {"streaming": True, "max_samples": 120}),
    ],
)
def test_two_views_keep_each_others_rows_out_of_training(kind, way):
    source = write(kind, FILES) | {"val_split": 6}
    trained, held = sides({"x": source | way, "y": source})
    assert held == {*stop({"x": source | way})[1], *stop({"y": source})[1]}
    assert trained == ALL - held


@pytest.mark.parametrize(
    "make", [shutil.copy, os.link, lambda a, b: os.symlink(os.path.abspath(a), b)]
)
@pytest.mark.parametrize("way", [{}, {"streaming": True, "max_samples": 120}])
def test_a_copy_or_a_link_of_one_file_is_that_file(make, way):
    source = write("jsonl", FILES) | way
    make("set/b.jsonl", "benchmark.jsonl")
    sources = {"x": source, "y": {"path": "benchmark.jsonl", "split": None}}
    assert sides(sources) == (set(FILES["a"]), set(FILES["b"]))
    assert "Rows that are held out elsewhere: 30" in str(module(sources).preview()).replace(
        "rows that", "Rows that"
    )
    with pytest.raises(
        SamplingError, match="sources.y: evaluates all the rows of .*benchmark.jsonl"
    ):
        module(sources | {"x": source | {"path": "set/b.jsonl"}}).preview()


def test_a_copy_as_the_validation_split_is_an_error():
    shutil.copy(write_jsonl("a.jsonl", map(row_of, range(9))), "copy.jsonl")
    source = {"path": {"train": "a.jsonl", "validation": "copy.jsonl"}, "val_split": "validation"}
    with pytest.raises(SamplingError, match="held-out rows would leak. Give each file to one"):
        module({"s": source}).preview()


def test_views_that_their_filters_keep_apart_lose_no_row(recwarn):
    source = write("jsonl", FILES)
    odd, even = {"filter": lambda row: row["id"] % 2}, {"filter": lambda row: not row["id"] % 2}
    trained, held = sides({"x": source | odd, "y": source | even | {"split": None}})
    assert (trained, held) == (set(range(1, 60, 2)), set(range(0, 60, 2))) and not recwarn


def test_equal_rows_of_a_table_may_be_on_both_sides():
    write_jsonl("a.jsonl", [{"id": 1}] * 9), write_jsonl("b.jsonl", [{"id": 1}] * 3)
    data = module(
        {"x": {"path": "a.jsonl", "val_split": 2}, "y": {"path": "b.jsonl", "split": None}}
    )
    assert data.preview().counts == {"x": 7, "y": 0}


def test_a_file_that_is_cut_into_other_rows_is_an_error():
    source = write("tokens", FILES) | {"val_split": 3}
    with pytest.raises(SamplingError, match="their rows cannot be compared"):
        module({"x": source, "y": source | {"load": {"row_length": 4}}}).preview()


def test_slices_of_a_hub_dataset_are_compared_in_the_whole_split(monkeypatch):
    datasets.Dataset.from_list(list(map(row_of, range(60)))).to_parquet("repo/train.parquet")
    load = datasets.load_dataset
    monkeypatch.setattr(datasets, "load_dataset", lambda _, **options: load("repo", **options))
    evaluated = {"path": "lab/x", "split": None, "val_split": "train[40:45]"}
    trained, held = sides(
        {"x": {"path": "lab/x", "split": "train[50:]+train[20:43]"}, "y": evaluated}
    )
    assert (trained, held) == ({*range(20, 40), *range(50, 60)}, set(range(40, 45)))


def test_an_object_may_be_scored_on_its_training_rows_if_duplicates_are_kept():
    source = write("list", FILES)
    sources = {"x": source, "y": source | {"split": None}}
    with pytest.raises(SamplingError, match="duplicates: keep"):
        module(sources).preview()
    assert sides(sources, duplicates="keep") == (ALL, ALL)


def test_rows_stay_out_of_training_when_the_source_that_held_them_out_has_gone():
    source = write("jsonl", FILES)
    _, held, state = stop({"x": source, "y": source | {"split": None, "val_split": "train[50:]"}})
    assert two_epochs(resume({"x": source}, state, "error")[1]) == ALL - set(held)
    changed = write("jsonl", {"a": range(59, -1, -1)})
    assert two_epochs(resume({"x": changed}, state)[1]) == ALL - set(held)


def scans(patients):
    return [{"id": patient, "label": patient % 2} for patient in patients for _ in range(3)]


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"val_split": 0.2, "stratify_by": "label"},) * 2,
        ({"val_split": 60, "test_split": 30},) * 2,
        ({"folds": 4, "fold": 1, "stratify_by": "label"},) * 2,
        ({"val_split": 0.1}, {"val_split": 0.3}),
        ({"val_split": 0.2}, {"test_split": 0.2, "stratify_by": "label"}),
        ({"val_split": 0.2}, {}),
        ({}, {"val_split": 30}),
    ],
)
def test_a_group_is_on_one_side_in_all_sources(first, second):
    sources = {
        "ct": {"dataset": scans(range(100)), "hold_out_by": "id", **first},
        "mri": {"dataset": scans(range(50, 250)), "hold_out_by": "id", **second},
    }
    data = module(sources)
    by_role = [read(getattr(data, f"{role}_dataloader")()) for role in ("train", "val", "test")]
    assert sorted(flat(map(set, by_role))) == list(range(250))
    if first == second:
        rows = data.preview().to_dict()["sources"]["mri"]["val_rows"]
        wanted = {0.2: 120, 60: 60, None: 150}[first.get("val_split")]
        assert abs(rows - wanted) <= 6 and sum(map(len, by_role)) == 900


def test_the_groups_of_a_benchmark_stay_out_of_training():
    sources = {
        "all": {"dataset": scans(range(40)), "hold_out_by": "id"},
        "benchmark": {"dataset": scans(range(35, 45)), "hold_out_by": "id", "split": None},
    }
    assert sides(sources) == (set(range(35)), set(range(35, 45)))


def test_a_source_that_joins_a_run_takes_no_group_that_was_trained_on():
    first = {"z": {"dataset": scans(range(60)), "hold_out_by": "id", "val_split": 30}}
    _, held, state = stop(first)
    added = {"dataset": scans(range(90)), "hold_out_by": "id", "val_split": 60, "test_split": 9}
    data, loader = resume(first | {"a": added}, state)
    evaluated = {*read(data.val_dataloader()), *read(data.test_dataloader())}
    assert evaluated & set(range(60)) == set(held) and not two_epochs(loader) & evaluated


def test_subsets_of_one_dataset_are_compared_by_their_indices():
    rows = list(map(row_of, range(60)))
    held = {"dataset": Subset(Subset(rows, range(40, 60)), [0, 3, 19]), "split": None}
    assert sides({"a": Subset(rows, range(45)), "b": held}) == (
        set(range(45)) - {40, 43},
        {40, 43, 59},
    )
    trained, held = sides({"a": {"dataset": rows, "val_split": 9}, "b": Subset(rows, range(50))})
    assert trained == ALL - held


@pytest.mark.parametrize("wrap", [lambda rows: rows, lambda rows: Subset(rows, range(60))])
def test_two_datasets_of_the_same_tensors_are_the_same_rows(wrap):
    numbers = torch.arange(60)
    held = {"dataset": TensorDataset(numbers), "val_split": 10}
    data = SamplingDataModule({"a": held, "b": wrap(TensorDataset(numbers))}, 200)
    ((trained,),), ((evaluated,),) = data.train_dataloader(), data.val_dataloader()
    assert len(evaluated) == 10 and set(trained.tolist()) == ALL - set(evaluated.tolist())


@pytest.mark.parametrize("seed", range(20))
def test_random_subsets_and_joins_of_datasets_leak_no_row(seed):
    rng = random.Random(seed)
    parts = [list(map(row_of, range(begin, begin + 20))) for begin in (0, 20, 40)]
    if seed % 4 == 0:
        parts[0] = datasets.concatenate_datasets(list(map(datasets.Dataset.from_list, parts[:2])))
        parts[0] = parts[0].select(range(5, 30)) if seed % 8 else parts[0]

    def nest(depth):
        if not depth:
            return rng.choice(parts[::2] if seed % 4 == 0 else parts)
        if rng.random() < 0.5:
            return ConcatDataset([nest(depth - 1), nest(rng.randrange(depth))])
        inner = nest(depth - 1)
        return Subset(inner, rng.choices(range(-len(inner), len(inner)), k=40))

    objects = {"a": nest(rng.randint(1, 3)), "b": nest(rng.randint(0, 3))}
    sources = {"a": {"dataset": objects["a"], "val_split": 4}}
    sources |= {"b": {"dataset": objects["b"]}} if seed % 3 else {}
    trained, held = sides(sources)
    everything = {objects[name][n]["id"] for name in sources for n in range(len(objects[name]))}
    assert held and trained == everything - held
