"""The samples that wait in a window still come when a resume gives that window up.

STEERING_SEEDS=60 runs ten times that many random cases.
"""

import os
import random
from collections import Counter
from itertools import chain, count, islice

import numpy as np
import pytest

from lightning_sampling import SamplingDataModule

from support.data import as_saved, flat

SEEDS = range(10 * int(os.environ.get("STEERING_SEEDS", "2").split(":")[-1]))
WINDOWS = [{"bucketing": {"by": "length", "window": 8}}, {"distinct_by": "length"}]

pytestmark = pytest.mark.filterwarnings("ignore:The mixture changed")


def rows(first):
    return [{"id": first + number, "length": first + 1 + number % 11} for number in range(20)]


def go_on(data, state=None):
    """Return a loader that goes on from a state, and its batches' ids for ever."""
    loader = data.train_dataloader()
    if state:
        loader.load_state_dict(as_saved(state))
    return loader, (batch["id"].tolist() for batch in chain.from_iterable(loader for _ in count()))


@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize(
    ("name", "own", "change"),
    [
        ("a", {}, {"seed": 1, "on_mismatch": "next_epoch"}),
        ("renamed", {}, {"on_mismatch": "next_epoch"}),
        ("a", {"batch_size": 2}, {"batching": "quota", "on_mismatch": "continue"}),
    ],
)
def test_the_rows_that_were_not_given_come_before_any_again(window, name, own, change):
    loader, batches = go_on(SamplingDataModule({"a": rows(0)}, 2, **window))
    given, options = flat(islice(batches, 3)), {} if own else {"batch_size": 2}
    data = SamplingDataModule({name: {"dataset": rows(0), **own}}, **options, **change)
    assert sorted(given + flat(islice(go_on(data, loader.state_dict())[1], 7))) == list(range(20))


@pytest.mark.parametrize("seed", SEEDS)
def test_random_resumes_in_windows_leave_all_rows_given_equally_often(seed):
    rng, given, state = random.Random(seed), Counter(), None
    sources = {name: {"dataset": rows(first)} for name, first in (("a", 0), ("b", 100))}
    options = {"batch_size": 2, "epoch_size": rng.choice([12, 30, 40, 70])}
    options["shuffle"] = rng.random() < 0.8

    def make(seed, on_mismatch, window):
        return SamplingDataModule(sources, seed=seed, on_mismatch=on_mismatch, **options, **window)

    for number in range(rng.randint(1, 4)):
        settings = number, rng.choice(["continue", "next_epoch", "next_epoch"]), WINDOWS[0]
        loader, batches = go_on(data := make(*settings), state)
        given.update(flat(islice(batches, rng.randint(1, rng.choice([2, 9, 40])))))
        if rng.random() < 0.4:
            data.reweight({"a": 1, "b": rng.randint(1, 3)})
            given.update(flat(islice(batches, rng.randint(0, 3))))
        state = loader.state_dict()
        again = go_on(make(number, "error", WINDOWS[0]), state)[1]
        assert list(islice(again, 30)) == list(islice(batches, 30))
    given.update(
        flat(islice(go_on(make(9, "next_epoch", {}), state)[1], 10 * options["epoch_size"]))
    )
    for first in (0, 100):
        counts = [given[first + number] for number in range(20)]
        assert max(counts) - min(counts) <= 1


def test_rows_of_token_files_keep_their_turn_under_another_max_length():
    np.save("tokens.npy", np.arange(1, 41, dtype=np.uint16).repeat(4))

    def first_ids(max_length, bucketing, state, steps):
        source = {"path": "tokens.npy", "load": {"row_length": 4}}
        lm = {"max_length": max_length, "packing": "none", "pad_id": 0}
        options = {"lm": lm, "bucketing": bucketing, "on_mismatch": "continue"}
        loader = SamplingDataModule({"s": source}, 2, **options).train_dataloader()
        if state:
            loader.load_state_dict(state)
        batches = islice(chain.from_iterable(loader for _ in count()), steps)
        return flat(batch["input_ids"][:, 0].tolist() for batch in batches), loader.state_dict()

    given, state = first_ids(8, {"window": 20}, None, 3)
    assert sorted(given + first_ids(16, None, state, 17)[0]) == list(range(1, 41))
