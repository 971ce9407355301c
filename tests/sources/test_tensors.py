"""Datasets of tensors are read a column at a time, and give the batches that their rows would."""

import random

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Subset, TensorDataset, default_collate

from lightning_sampling import SamplingDataModule, SamplingError


def tensors(rng, dtype, width):
    numbers = torch.tensor([rng.randrange(100) for _ in range(30)])
    return TensorDataset(numbers.repeat(width, 1).T.to(dtype), numbers)


def random_dataset(rng, depth, dtype, width):
    if not depth:
        return tensors(rng, dtype, width)
    parts = [random_dataset(rng, rng.randrange(depth), dtype, width) for _ in range(3)]
    if rng.random() < 0.5:
        return ConcatDataset(parts)
    indices = [rng.randrange(-len(parts[0]), len(parts[0])) for _ in range(25)]
    return Subset(parts[0], rng.choice([list, np.array, torch.tensor])(indices))


@pytest.mark.parametrize("seed", range(24))
def test_random_datasets_give_the_batches_of_their_rows(seed):
    rng = random.Random(seed)
    dtype = rng.choice([torch.float32, torch.bfloat16, torch.uint8, torch.uint16, torch.bool])
    width = rng.choice([1, 3, 3, 20_000])
    datasets = {name: random_dataset(rng, rng.randrange(3), dtype, width) for name in "abc"}
    datasets = dict(rng.sample(sorted(datasets.items()), rng.randint(1, 3)))
    options = rng.choice([{}, {"fields": {"y": 1, "x": 0}}, {"transform": tuple}, {"exclude": [2]}])
    sources = {name: {"dataset": dataset, **options} for name, dataset in datasets.items()}
    data = SamplingDataModule(sources, 7, num_workers=2 * (seed == 5))
    for batch in data.train_dataloader():
        places = zip(data.origin.sources, data.origin.rows, strict=True)
        x, y = default_collate([datasets[name][row] for name, row in places])
        torch.testing.assert_close(batch, {"y": y, "x": x} if "fields" in options else [x, y])
        assert type(batch) in (dict, list)


def first_batch(sources, **options):
    return next(iter(SamplingDataModule(sources, 8, shuffle=False, **options).train_dataloader()))


def test_no_row_is_indexed_by_itself(monkeypatch):
    dataset = Subset(ConcatDataset([TensorDataset(torch.arange(9))] * 2), range(5, 15))
    loader = SamplingDataModule({"a": dataset}, 8, shuffle=False).train_dataloader()
    monkeypatch.setattr(TensorDataset, "__getitem__", None)
    assert next(iter(loader))[0].tolist() == [5, 6, 7, 8, 0, 1, 2, 3]


def test_a_subclass_reads_its_rows_in_its_own_way():
    class Doubled(TensorDataset):
        def __getitem__(self, index):
            return (2 * self.tensors[0][index],)

    dataset = Subset(Doubled(torch.arange(3)), [2, 1])
    assert first_batch({"a": dataset})[0].tolist() == [4, 2]


def test_other_dtypes_and_other_kinds_of_dataset_mix():
    sources = {"a": TensorDataset(torch.tensor([1])), "b": TensorDataset(torch.tensor([2.5]))}
    assert sorted(first_batch(sources)[0].tolist()) == [1, 2.5]
    sources["b"] = [(torch.tensor(3),)]
    assert sorted(first_batch(sources)[0].tolist()) == [1, 3]


def test_dicts_of_tensors_keep_the_columns_that_they_share():
    a = {"x": torch.zeros(2, 3, 2), "y": torch.arange(2)}
    batch = first_batch({"a": a, "b": {"x": torch.ones(1, 3, 2)}})
    assert list(batch) == ["x"] and sorted(batch["x"].sum((1, 2)).tolist()) == [0, 0, 6]


def test_a_batch_is_a_copy_and_follows_the_datasets_present_tensors():
    dataset = TensorDataset(torch.arange(4))
    source = {"dataset": dataset, "fields": {"x": 0, "again": 0}}
    loader = SamplingDataModule({"a": source}, 4, shuffle=False).train_dataloader()
    (batch,) = loader
    batch["x"] += 10
    assert batch["again"].tolist() == dataset.tensors[0].tolist() == [0, 1, 2, 3]
    dataset.tensors = (torch.arange(4, 8),)
    assert [batch["x"].tolist() for batch in loader] == [[4, 5, 6, 7]]


def test_a_wrong_index_names_its_row():
    with pytest.raises(SamplingError, match=r"sources.a, row 1: .*IndexError"):
        first_batch({"a": Subset(TensorDataset(torch.arange(3)), [0, 7, 1])})


def test_numpy_rows_keep_their_dtype_and_name_unequal_shapes():
    rows = [{"x": np.arange(6, dtype=np.int16).reshape(2, 3).T + n} for n in range(3)]
    torch.testing.assert_close(first_batch({"a": rows}), default_collate(rows))
    with pytest.raises(SamplingError, match=r"'x' has the shapes"):
        first_batch({"a": [*rows, {"x": np.zeros(2, np.int16)}]})
