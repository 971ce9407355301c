import hashlib
import random
import tracemalloc
from collections import Counter

import numpy as np
import pytest
import torch

from lightning_sampling import SamplingDataModule
from lightning_sampling.order.integers import hashed, ints, muldiv
from lightning_sampling.order.interleave import Interleave
from lightning_sampling.order.permutation import permute
from lightning_sampling.order.subset import Subset

from support.data import Numbers, batches, drawn, flat, ids, numbered, order, rows_of

SIZES = sorted({2**power + step for power in range(13) for step in (-1, 0, 1)} - {0})
WORD = 2**64 - 1


def slow_hash(key, value):
    state = (key + value * 0x9E3779B97F4A7C15) & WORD
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 & WORD
    state = (state ^ state >> 27) * 0x94D049BB133111EB & WORD
    return state ^ state >> 31


def slow_permute(index, size, key):
    if size <= 64:
        return sorted(range(size), key=lambda number: slow_hash(key, number)).index(index)
    width = 2 ** (size.bit_length() // 2)
    height = -(-size // width)
    while True:
        high, low = divmod(index, width)
        for number in range(0, 8, 2):
            high = (high + ((slow_hash(key, low + (number << 32)) >> 32) * height >> 32)) % height
            low = (low + slow_hash(key, high + (number + 1 << 32))) % width
        if (index := high * width + low) < size:
            return index


@pytest.mark.parametrize("size", [*SIZES, 10**12, 2**40 + 1])
def test_a_permutation_matches_plain_python_integers(size):
    rng = random.Random(size)
    key, indices = rng.getrandbits(64), [rng.randrange(size) for _ in range(30)]
    assert permute(ints(indices), size, key).tolist() == [
        slow_permute(i, size, key) for i in indices
    ]
    if size < 10**6:
        assert sorted(permute(np.arange(size), size, key)) == list(range(size))


@pytest.mark.parametrize("size", [3, 65, 129])
def test_neighbours_land_anywhere_equally_often(size):
    keys = hashed(1, np.arange(40_000))
    first, second = (permute(np.full(len(keys), index), size, keys) for index in (0, 1))
    for counts in (np.bincount(first), np.bincount((second - first) % size)[1:]):
        assert np.abs(counts - counts.mean()).max() < 5 * counts.mean() ** 0.5


def test_low_bits_do_not_survive_the_shuffle():
    indices = np.arange(2**14)
    assert 0.48 < ((permute(indices, 2**20, 5) ^ indices) & 1).mean() < 0.52


def test_muldiv_is_exact_where_the_product_overflows():
    rng = random.Random(0)
    divisors = [rng.randrange(1, 2 ** rng.randint(1, 55) + 1) for _ in range(3000)]
    cases = [(rng.randint(0, n), rng.randint(0, n), n) for n in divisors]
    quotients, remainders = muldiv(*ints(cases).T)
    assert list(zip(quotients, remainders, strict=True)) == [divmod(a * b, n) for a, b, n in cases]


def test_a_subset_and_its_rest_are_ascending_and_share_no_row():
    for total in range(1, 40):
        for size in range(total + 1):
            subset = Subset(total, size, key=total)
            chosen, rest = subset(np.arange(size)), subset.rest()(np.arange(total - size))
            assert (np.diff(chosen) > 0).all() and (np.diff(rest) > 0).all()
            assert sorted([*chosen, *rest]) == list(range(total))


@pytest.mark.parametrize("seed", range(25))
def test_an_interleave_counts_draws_in_order_and_stays_near_the_shares(seed):
    rng = random.Random(seed)
    counts = [rng.choice([0, *SIZES[:24]]) for _ in range(rng.choice([0, 1, 2, 4, 300]))] + [1]
    mix, positions = Interleave(counts, seed), np.arange(sum(counts))
    (sources, draws), lasts = mix.locate(positions), mix.last_positions()
    for source, count in enumerate(counts):
        assert draws[sources == source].tolist() == list(range(count))
        share = (positions + 1) * count / len(positions)
        assert np.abs(np.cumsum(sources == source) - share).max() < 16
        assert not count or lasts[source] == positions[sources == source][-1]
    for position in rng.choices(range(len(positions) + 1), k=5):
        assert (mix.before(position) == np.bincount(sources[:position], None, len(counts))).all()


def test_prefixes_of_a_huge_epoch_hold_their_shares():
    counts = [10**12, 3 * 10**11 + 7, 5, 10**6]
    mix, rng = Interleave(counts, 1), random.Random(1)
    for position in (rng.randrange(sum(counts)) for _ in range(200)):
        for before, count in zip(mix.before(position).tolist(), counts, strict=True):
            assert abs(before - position * count // sum(counts)) < 16


@pytest.mark.parametrize(
    ("counts", "ranks", "batch"),
    [([1, 1], 2, 1), ([2, 3], 5, 1), ([1, 127], 2, 64), ([1, 1, 1, 1], 4, 16), ([1, 1023], 64, 16)],
)
def test_no_rank_gets_a_biased_share(counts, ranks, batch):
    scale = 2**20 // sum(counts)
    sources, _ = Interleave([n * scale for n in counts], 0).locate(np.arange(sum(counts) * scale))
    per_rank = np.bincount(np.flatnonzero(sources == 0) // batch % ranks, minlength=ranks)
    chi_squared = ((per_rank - per_rank.mean()) ** 2).sum() / per_rank.mean()
    assert chi_squared < ranks + 4 * (2 * ranks) ** 0.5


@pytest.mark.mostly_slow
@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize("size", [1, 2, 3, 15, 16, 17, 64, 65, 129])
def test_rotate_draws_rows_equally_often_and_repeats_none_early(size, shuffle):
    for count in {1, size // 3 + 1, size, 2 * size + size // 2}:
        data = numbered({"a": size}, epoch_size=count, batch_size=512, shuffle=shuffle)
        seen = Counter(dict.fromkeys(range(size), 0))
        for epoch in range(7):
            rows = rows_of(order(data, epoch), "a")
            for begin in range(0, count, size):
                assert len(set(rows[begin : begin + size])) == min(size, count - begin)
            seen.update(rows)
            assert max(seen.values()) - min(seen.values()) <= 1 and len(seen) == size


def subsets(resample, **module):
    data = numbered(
        {"a": 400}, {"a": {"fraction": 0.25, "resample": resample}}, batch_size=100, **module
    )
    return [rows_of(order(data, epoch), "a") for epoch in range(8)]


def test_resample_modes():
    rotate, independent, never = map(subsets, ("rotate", "random", "never"))
    assert sorted(flat(rotate[:4])) == sorted(flat(rotate[4:])) == list(range(400))
    assert len(set(map(frozenset, rotate))) == len(set(map(frozenset, independent))) == 8
    assert 240 < len(set(flat(independent[:4]))) < 310
    assert len(set(map(frozenset, never))) == 1 and len(set(map(tuple, never))) == 8


def test_without_shuffle_each_source_keeps_its_own_order():
    assert flat(subsets("rotate", shuffle=False)[:4]) == list(range(400))
    assert subsets("never", shuffle=False) == [list(range(100))] * 8
    chosen = subsets("random", shuffle=False)
    assert all(rows == sorted(set(rows)) for rows in chosen) and chosen[0] != chosen[1]
    run = order(numbered({"a": 90, "b": 60}, {"a": {"val_split": 0.3}}, shuffle=False))
    assert rows_of(run, "a") == sorted(rows_of(run, "a")) and rows_of(run, "b") == list(range(60))
    assert {source for source, _ in run[:20]} == {"a", "b"}


def test_keys_come_from_names_and_not_from_places():
    half = dict.fromkeys("abc", {"fraction": 0.5})
    run = order(numbered({"a": 80, "b": 90}, half))
    assert run == order(numbered({"b": 90, "a": 80}, half))
    assert rows_of(run, "b") == rows_of(order(numbered({"a": 80, "c": 7, "b": 90}, half)), "b")
    assert order(numbered({"a": 80}, seed=1)) != order(numbered({"a": 80}, seed=0), epoch=1)


def test_global_random_state_is_neither_read_nor_changed():
    def run(seed):
        random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)
        result = order(numbered({"a": 30, "b": 9}, {"a": {"val_split": 3}}, num_workers=seed))
        return result, (random.random(), np.random.rand(), torch.rand(1).item())

    (first, _), (second, after) = run(0), run(1)
    random.seed(1), np.random.seed(1), torch.manual_seed(1)
    assert first == second and after == (random.random(), np.random.rand(), torch.rand(1).item())


@pytest.mark.parametrize("batching", ["mixed", "per_source"])
def test_a_global_batch_depends_only_on_its_size(batching):
    def steps(ranks):
        data = numbered({"a": 61, "b": 27, "c": 14}, batch_size=12 // ranks, batching=batching)
        by_rank = [batches(data, 2, rank, ranks) for rank in range(ranks)]
        assert all(
            max(map(len, step)) - min(map(len, step)) <= 1 for step in zip(*by_rank, strict=True)
        )
        return [flat(step) for step in zip(*by_rank, strict=True)]

    whole = steps(1)
    assert len(set(flat(whole))) == 102
    for ranks in (2, 3, 4, 12):
        assert steps(ranks) == [step for step in whole if len(step) >= ranks]


def test_drop_last_leaves_out_the_short_batch_and_says_so():
    data = numbered({"a": 23}, batch_size=5, drop_last=True)
    assert list(map(len, batches(data))) == [5] * 4
    assert "too short: 3." in str(data.preview())


@pytest.mark.slow
@pytest.mark.parametrize("persistent", [False, True])
def test_set_epoch_reaches_workers(persistent):
    data = numbered({"a": 20, "b": 9}, batch_size=4, num_workers=2, persistent_workers=persistent)
    loader = data.train_dataloader()
    for epoch in (0, 3, 1):
        iterator = iter(loader)
        loader.sampler.set_epoch(epoch)
        assert drawn(data, iterator) == batches(numbered({"a": 20, "b": 9}, batch_size=4), epoch)


def test_nothing_is_as_long_as_the_data():
    options = {"dataset": Numbers(10**12), "val_split": 0.01, "fraction": 0.7, "limit": 10**12 - 5}
    tracemalloc.start()
    data = SamplingDataModule({"a": options, "b": Numbers(10**12)}, batch_size=8)
    loader = data.train_dataloader(1023, 1024)
    loader.load_state_dict({**loader.state_dict(), "position": 15 * 10**11})
    batch, rows = next(iter(loader)), data.origin.rows
    held_out = next(iter(data.val_dataloader(5, 1024)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert batch["id"].tolist() == rows and len(held_out["id"]) == 8 and peak < 5 << 20


@pytest.mark.slow
def test_thousands_of_sources():
    data = SamplingDataModule({f"s{n}": Numbers(3, 3 * n) for n in range(2500)}, batch_size=500)
    assert sorted(ids(data.train_dataloader())) == list(range(7500))


GOLDEN = {
    "plain": ({}, {}, "8da2475609041b71"),
    "subsets": (
        {
            "a": {"fraction": 0.3, "val_split": 0.1},
            "b": {"fraction": 2.5, "resample": "never"},
            "c": {"max_samples": 9, "resample": "random", "limit": 50, "test_split": 4},
        },
        {"seed": 7, "split_seed": 3},
        "4e7932474fbfe575",
    ),
    "temperature": ({}, {"temperature": 3.3, "epoch_size": 500}, "257004f64ed0e786"),
    "unshuffled": ({"a": {"fraction": 0.4}}, {"shuffle": False}, "72f0aaa25d4def88"),
    "per_source": ({}, {"batching": "per_source"}, "f329a57196608491"),
    "schedule": (
        dict.fromkeys("abc", {"weight": 1}),
        {"epoch_size": 90, "schedule": [{"from_sample": 100, "weights": {"a": 5, "b": 0}}]},
        "dbd52bcc96a0233e",
    ),
}


def digest(value):
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


@pytest.mark.parametrize("name", GOLDEN)
def test_golden_orders(name):
    """Checkpoints hold positions in these orders. They must never change."""
    options, module, expected = GOLDEN[name]
    data = numbered({"a": 1000, "b": 10, "c": 129}, options, batch_size=16, **module)
    assert digest([order(data, epoch) for epoch in (0, 1, 5)]) == expected


def test_golden_order_of_huge_sources():
    data = SamplingDataModule({"a": Numbers(10**12), "b": Numbers(2**40 + 1)}, batch_size=4)
    assert digest(data.origin_at(3, 10**10, world_size=8).rows) == "ae0cd1c59152dfe0"
