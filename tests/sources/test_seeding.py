"""A transform draws the same numbers whether or not its unused generators are left unseeded."""

import random
from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch

from lightning_sampling import SamplingDataModule
from lightning_sampling.order.integers import make_key
from lightning_sampling.sources.randomness import fork_generators, generator_states

from support.data import write_jsonl


def draw_in_a_fork():
    with torch.random.fork_rng(devices=[]):
        return torch.rand(()).item()


DRAWS = {
    # No name in the transform's code shows these four.
    "python": random.random,
    "numpy": np.random.rand,
    "a normal of numpy": np.random.randn,
    "torch": partial(torch.rand, ()),
    "the seed of torch": lambda: torch.initial_seed() % 2**50 / 2**50,
    "a fork of torch": draw_in_a_fork,
}


def values(source, **options):
    data = SamplingDataModule({"s": source}, 4, shuffle=False, **options)
    return [value for batch in data.train_dataloader() for value in batch["x"].ravel().tolist()]


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("rows", [range(40), [22], [22, 23, 39]], ids=str)
@pytest.mark.parametrize("kind", DRAWS)
def test_each_row_draws_from_its_own_key(kind, rows, workers):
    draw = DRAWS[kind]

    def transform(row):
        return {"x": float(draw()) if row in rows else 0.0}

    def expected(row):
        with fork_generators(make_key(0, "transform", "s", 0, row)):
            return transform(row)["x"]

    np.random.seed(0), np.random.randn()  # This leaves the second of a pair of normals waiting.
    before = random.getstate(), np.random.get_state(), torch.get_rng_state()
    given = values({"dataset": range(40), "transform": transform}, num_workers=workers)
    after = random.getstate(), np.random.get_state(), torch.get_rng_state()
    np.testing.assert_equal(after[:2], before[:2])
    assert torch.equal(after[2], before[2])
    assert given == [expected(row) for row in range(40)]


@pytest.mark.parametrize(
    "options", [{}, {"streaming": True, "max_samples": 40}, {"max_bad_rows": 1}]
)
def test_a_batch_that_runs_again_is_not_edited_twice(options):
    draw = DRAWS["python"]

    def add_one(row):
        row["x"][0] += 1 + (0 * draw() if row["x"][0] == 22 else 0)
        return row

    path = write_jsonl("a.jsonl", [{"x": [n]} for n in range(40)])
    assert values({"path": path, "transform": add_one, **options}) == list(range(1, 41))


def test_a_transform_whose_code_shows_a_rare_draw_edits_the_datasets_rows_once():
    def add_one(row):
        row["x"] += 1 + (0 * random.random() * torch.rand(()).item() if row["x"] == 22 else 0)
        return row

    rows = [{"x": np.array([n], float)} for n in range(40)]
    assert values({"dataset": rows, "transform": add_one})[1:] == list(range(2, 41))


def test_a_transform_that_always_draws_runs_once_on_each_row():
    calls, draws = Counter(), [DRAWS["python"], DRAWS["numpy"]]

    def transform(row):
        calls[row] += 1
        return {"x": sum(draw() for draw in draws)}

    values({"dataset": range(40), "transform": transform})
    assert [calls[row] for row in range(1, 40)] == [1] * 39


def test_a_generator_that_is_not_used_is_seeded_only_for_the_first_batch():
    seen, get_bits = set(), np.random.get_bit_generator

    def transform(row):
        seen.add(get_bits().state["state"]["key"].tobytes())
        return {"x": torch.rand(())}

    values({"dataset": range(40), "transform": transform})
    assert len(seen) <= 6


def test_the_states_change_with_every_draw_of_numpy():
    np.random.seed(0)
    states = []
    for draw in (np.random.rand, np.random.randn, np.random.randn, np.random.rand):
        draw()
        states += [generator_states(), generator_states()]
    assert len(set(states)) == 4
