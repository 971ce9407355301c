"""Random functions and datasets that hold generators of their own."""

import random
from functools import partial

import datasets
import numpy as np
import pytest
import torch

from lightning_sampling import SamplingDataModule, SamplingError

from support.data import Numbers, flat, write_shards

SHARED = np.random.default_rng(0)


class Noise:
    """As in albumentations 2, whose pipelines hold one generator of NumPy's and one of Python's."""

    def __init__(self):
        self.numpy, self.python = np.random.default_rng(), random.Random()

    def __call__(self, row):
        return self.numpy.random() + self.python.random()


class Pipeline:
    __slots__ = ["steps"]

    def __init__(self):
        self.steps = [{"noise": Noise()}]

    def __call__(self, row):
        return self.steps[0]["noise"](row)


class OfTheClass:
    rng = random.Random(1)

    def apply(self, row):
        return self.rng.gauss(0, 1)


def draw_shared():
    return SHARED.random()


def through_a_helper(row):
    return draw_shared()


def closure():
    rng = np.random.RandomState(0)
    return lambda row: rng.normal()


def with_generator(row, generator):
    return float(torch.rand((), generator=generator, dtype=torch.float64))


HOLDERS = {
    "attributes": Noise,
    "slots and containers": Pipeline,
    "a class attribute": lambda: OfTheClass().apply,
    "a global": lambda: through_a_helper,
    "a closure": closure,
    "a partial": lambda: partial(with_generator, generator=torch.Generator()),
}


def values(source, epochs=3, rank=0, ranks=1, **module):
    module = {"batch_size": 4, "collate_fn": list} | module
    loader = SamplingDataModule({"a": source}, **module).train_dataloader(rank, ranks)
    return flat(flat(loader) for _ in range(epochs))


@pytest.mark.mostly_slow
@pytest.mark.parametrize("name", HOLDERS)
def test_a_transforms_own_generators_are_seeded_for_each_draw(name):
    def drawn(**options):
        return values({"dataset": range(16), "train_transform": HOLDERS[name]()}, **options)

    expected = drawn()
    assert len(set(expected)) == 48 and drawn(num_workers=2) == expected
    assert drawn(batch_size=1, rank=1, ranks=2) == expected[1::2]
    assert not set(drawn(seed=1)) & set(expected)


def test_a_generator_that_other_code_uses_too_is_put_back():
    before = SHARED.bit_generator.state
    values({"dataset": range(4), "transform": through_a_helper})
    assert SHARED.bit_generator.state == before


def test_a_generator_that_is_made_at_the_first_call_is_seeded_from_the_second():
    class Lazy:
        rng = None

        def __call__(self, row):
            self.rng = self.rng or np.random.default_rng()
            return self.rng.random()

    first, second = (values({"dataset": range(8), "transform": Lazy()}) for _ in "12")
    assert first[1:] == second[1:] and len(set(first)) == 24


class Augmenting(Numbers):
    def __init__(self, size, augment):
        super().__init__(size)
        self.augment = augment

    def __getitem__(self, index):
        return {"text": f"row {self.augment(index)}"}


@pytest.mark.slow
def test_a_dataset_a_collate_fn_and_a_streams_map_may_hold_generators_too():
    noise = Noise()
    texts = [row["text"] for row in values({"dataset": Augmenting(16, noise)}, num_workers=2)]
    assert len(set(texts)) == 48
    batches = values(range(16), num_workers=2, collate_fn=lambda rows: [noise(rows)])
    assert len(set(batches)) == 12
    write_shards("set", [1] * 16)
    stream = {"path": "set", "streaming": True, "map": noise, "max_samples": 16}
    assert len(set(values(stream, epochs=1, num_workers=2))) == 16


AUGMENTATIONS = {
    "global": lambda index: random.random(),
    "seldom": lambda index: index + (torch.rand(()) < 0.02),
    "held": Noise(),
    "fresh": lambda index: np.random.default_rng().random(),
}
CACHING = {
    "map": ({"map": dict}, {}),
    "filter": ({"filter": bool}, {}),
    "lm": ({}, {"lm": {"tokenizer": "bytes", "max_length": 64}}),
}


@pytest.mark.parametrize("option", CACHING)
@pytest.mark.parametrize("name", AUGMENTATIONS)
def test_caching_a_datasets_own_augmentation_is_refused(name, option):
    source, module = CACHING[option]
    data = SamplingDataModule(
        {"a": {"dataset": Augmenting(9, AUGMENTATIONS[name]), **source}}, **module
    )
    with pytest.raises(SamplingError, match=f"a.dataset: .* {option} would cache .* to transform"):
        data.setup("fit")


def test_so_is_caching_that_of_a_hugging_face_dataset():
    rows = datasets.Dataset.from_dict({"id": [1, 2]})
    rows = rows.with_transform(lambda batch: {"id": [random.random() for _ in batch["id"]]})
    with pytest.raises(SamplingError, match="map would cache"):
        values({"dataset": rows, "map": dict})


def test_a_dataset_whose_draws_do_not_change_its_rows_may_be_cached():
    def by_index(index):
        random.seed(index)
        return random.random()

    rows = values({"dataset": Augmenting(3, by_index), "map": dict}, 1, shuffle=False)
    assert rows == [{"text": f"row {by_index(index)}"} for index in range(3)]
