"""A source on demand keeps the promises of any other with a length."""

import pickle
import shutil
from collections import Counter

import numpy as np
import pytest

from lightning_sampling import SamplingDataModule, SamplingError

from support.blocks import cached_blocks, on_demand, write_groups
from support.data import Numbers, batches, drawn, flat, ids, order, rows_of
from support.training import check_every_resume

pytestmark = pytest.mark.filterwarnings("ignore:.*too few row groups")


@pytest.fixture(autouse=True)
def corpus(isolated):
    """40 row groups of 8 rows."""
    write_groups()


def groups(rows):
    return {row // 8 for row in rows}


@pytest.mark.slow
def test_an_epoch_has_each_row_once_from_a_window_of_blocks_at_a_time():
    data = on_demand(shuffle_blocks=4)
    first, second = (rows_of(order(data, epoch), "s") for epoch in (0, 1))
    assert sorted(first) == sorted(second) == list(range(320))
    assert ids(on_demand(shuffle_blocks=4).train_dataloader()) == first != second
    windows = [first[begin : begin + 32] for begin in range(0, 320, 32)]
    assert all(len(groups(rows)) == 4 and len(groups(rows[:12])) > 2 for rows in windows)
    assert groups(first[:32]) != groups(second[:32])


@pytest.mark.mostly_slow
@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize("resample", ["rotate", "random", "never"])
def test_a_fraction_takes_few_blocks(resample, shuffle):
    data = on_demand(fraction=0.3, resample=resample, module={"shuffle": shuffle})
    epochs = [rows_of(order(data, epoch), "s") for epoch in range(4)]
    assert all(len(set(rows)) == 96 and len(groups(rows)) <= 13 for rows in epochs)
    assert (set(epochs[0]) == set(epochs[1])) == (resample == "never")
    assert shuffle or epochs[0] == sorted(epochs[0])
    if resample == "rotate":
        assert len(set(flat(epochs[:3]))) == 288 and len(set(flat(epochs))) == 320


@pytest.mark.parametrize("batching", ["mixed", "per_source"])
def test_the_order_is_the_same_on_any_layout_and_can_be_looked_up(batching):
    def make(batch_size):
        sources = {
            "a": {"path": "set", "on_demand": True, "fraction": 1.3, "shuffle_blocks": 5},
            "b": Numbers(64),
        }
        return SamplingDataModule(sources, batch_size, batching=batching)

    whole = batches(make(16))
    ranks = [batches(make(4), 0, rank, 4) for rank in range(4)]
    assert [sorted(flat(step)) for step in zip(*ranks, strict=True)] == list(map(sorted, whole))
    origin = make(16).origin_at(0, 9)
    assert list(zip(origin.sources, origin.rows, strict=True)) == whole[9]


@pytest.mark.mostly_slow
@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize("seed", range(4))
def test_no_reweight_repeats_a_row_before_all_have_come(seed, shuffle):
    sources = {"a": {"path": "set", "on_demand": True, "weight": 1}}
    sources["b"] = {"dataset": Numbers(99), "weight": 1}
    data = SamplingDataModule(sources, 10, epoch_size=300, seed=seed, shuffle=shuffle)
    loader, random, seen = data.train_dataloader(), np.random.default_rng(seed), []
    for epoch in range(5):
        loader.sampler.set_epoch(epoch)
        for step, _ in enumerate(loader):
            seen += rows_of(zip(data.origin.sources, data.origin.rows, strict=True), "a")
            if step == 3 or random.random() < 0.1:
                data.reweight({"a": int(random.integers(1, 5))})
    assert len(seen) > 640
    assert sorted(seen[:320]) == sorted(seen[320:640]) == list(range(320))


def test_limit_takes_whole_blocks_and_hold_outs_have_their_counts():
    data = on_demand(limit=203, val_split=0.1, test_split=10, max_val_samples=12)
    train, val, test = (
        ids(getattr(data, f"{role}_dataloader")()) for role in ("train", "val", "test")
    )
    assert [len(set(rows)) for rows in (train, val, test)] == [172, 12, 10]
    assert len({*train, *val, *test}) == 194 and val == sorted(val)
    assert len(groups(train + val + test)) <= 26
    folds = [ids(on_demand(folds=3, fold=fold).val_dataloader()) for fold in range(3)]
    assert sorted(flat(folds)) == list(range(320)) and len(groups(folds[1])) <= 32
    assert not set(folds[1]) & set(ids(on_demand(folds=3, fold=1).train_dataloader()))


@pytest.mark.parametrize("split_seed", range(3))
@pytest.mark.parametrize(
    ("options", "most_blocks"),
    [
        ({"val_split": 0.01}, 16),
        ({"val_split": 0.1}, 20),
        ({"val_split": 0.5, "max_val_samples": 20}, 16),
        ({"folds": 10, "fold": 3}, 20),
    ],
)
def test_a_hold_out_has_each_tenth_of_a_sorted_file_from_few_blocks(
    options, most_blocks, split_seed
):
    write_groups("sorted", files=2, groups=100, rows=50)
    data = on_demand("sorted", 100, {"split_seed": split_seed}, **options)
    held = ids(data.val_dataloader())
    assert {row // 1000 for row in held} == set(range(10))
    assert len(cached_blocks()) == len({row // 50 for row in held}) <= most_blocks


def test_slices_and_named_splits():
    data = on_demand(split="train[:21]+train[300:]", val_split="train[21:30]")
    assert sorted(ids(data.train_dataloader())) == [*range(21), *range(300, 320)]
    assert ids(data.val_dataloader()) == list(range(21, 30))
    write_groups("other", 1, 2, start=1000)
    paths = {"train": "set", "validation": "other"}
    assert ids(on_demand(paths, val_split="validation").val_dataloader()) == [*range(1000, 1016)]


def fails_on_five(row):
    assert row["id"] != 5
    return row


@pytest.mark.slow
def test_stand_ins_are_of_the_same_block_while_it_has_any():
    plain = ids(on_demand().train_dataloader())
    data = on_demand(exclude=[20, *range(40, 48)], max_bad_rows=1, map=fails_on_five)
    changed = {a: b for a, b in zip(plain, ids(data.train_dataloader()), strict=True) if a != b}
    assert sorted(changed) == [5, 20, *range(40, 48)] and not changed.keys() & changed.values()
    assert (changed[5] // 8, changed[20] // 8) == (0, 2)
    assert rows_of(order(data), "s") == [changed.get(row, row) for row in plain]


def test_a_random_map_gives_a_row_the_same_value_each_time():
    data = on_demand(map=lambda row: {"noise": np.random.rand()}, fraction=2)
    pairs = flat(
        zip(batch["id"].tolist(), batch["noise"].tolist(), strict=True)
        for batch in data.train_dataloader()
    )
    assert set(Counter(pairs).values()) == {2} and len({noise for _, noise in pairs}) == 320


@pytest.mark.slow
def test_every_resume_with_workers_a_stream_and_a_stage():
    def make():
        sources = {
            "a": {"path": "set", "on_demand": True, "weight": 3, "val_split": 4},
            "b": {"path": "set/0.parquet", "streaming": True, "weight": 1},
        }
        schedule = [{"from_step": 3, "weights": {"a": 1}}]
        return SamplingDataModule(sources, 20, epoch_size=40, schedule=schedule)

    check_every_resume(make, max_epochs=3)


@pytest.mark.slow
def test_a_checkpoint_follows_moved_files_and_refuses_other_blocks():
    data = on_demand(val_split=8)
    loader = data.train_dataloader()
    rest = drawn(data, loader)[5:]
    loader.set_epoch(0)
    for _ in zip(range(5), loader, strict=False):
        pass
    state = loader.state_dict()
    shutil.copytree("set", "moved")
    moved = pickle.loads(pickle.dumps(on_demand("moved", val_split=8)))
    moved.load_state_dict(state)
    assert drawn(moved, moved.train_dataloader()) == rest
    assert ids(moved.val_dataloader()) == ids(data.val_dataloader())
    write_groups("recut", groups=20, rows=4)
    for other, message in [
        (on_demand("recut", val_split=8), "has other blocks"),
        (on_demand(val_split=8, on_demand=False), "has other blocks .*on_demand changed"),
        (on_demand(val_split=8, shuffle_blocks=3), "shuffle_blocks was 16, now 3"),
    ]:
        with pytest.raises(SamplingError, match=message):
            other.load_state_dict(state)
            other.train_dataloader()


def test_the_preview_reports_the_shuffle_and_reads_no_block():
    sources = {name: {"path": "set", "on_demand": True, "fields": {"x": "id"}} for name in "ab"}
    notes = SamplingDataModule(sources).preview().to_dict()["notes"]
    assert notes[0] == (
        "sources.a: is read on demand from 40 row groups, 16 at a time (1.76 kB). Two "
        "neighbouring samples share one 6.6% of the time; in a full shuffle, 2.50%."
    )
    assert not cached_blocks()


@pytest.mark.parametrize(
    ("source", "fix"),
    [
        ({"path": "few"}, "Write smaller row groups."),
        ({"shuffle_blocks": 2}, "Raise shuffle_blocks."),
        ({"max_samples": 16}, "or draw more of it in an epoch."),
    ],
)
def test_a_poor_shuffle_is_warned_of(source, fix):
    write_groups("few", 1, 3, 50)
    with pytest.warns(UserWarning, match=f"too few row groups in a window.*{fix}"):
        on_demand(**source).preview()


@pytest.mark.parametrize(
    ("source", "module", "message"),
    [
        ({"filter": bool}, {}, "s.filter: .* needs a pass over all rows.*streaming: true"),
        ({"hold_out_by": "id", "val_split": 0.1, "map": dict}, {}, "s.hold_out_by: .* what map"),
        ({"num_proc": 2}, {}, "s.num_proc: .* Use num_workers"),
        ({"streaming": True}, {}, "conflicts with on_demand"),
        ({"path": None, "dataset": [1]}, {}, "has no blocks to fetch"),
        ({"load": {"format": "csv"}}, {}, "whose format is csv, has no index"),
        ({"map": dict}, {"bucketing": {"by": "id"}}, "bucketing: needs every whole row"),
        ({}, {"lm": {"max_length": 8, "packing": "concat"}}, "lm.packing: concat needs the length"),
        ({}, {"lm": {"max_length": 8, "overflow": "drop"}}, "would change their number"),
        ({"shuffle_blocks": 2}, {"shuffle": False}, "conflicts with shuffle: false"),
        ({"on_demand": False, "shuffle_blocks": 2}, {}, "only applies to on_demand"),
        ({"on_demand": False}, {"cache_limit": "1GB"}, "only limits sources with on_demand"),
        ({}, {"cache_limit": "much"}, "cache_limit: 'much' is not a size"),
        ({}, {"cache_limit": "1KiB"}, "cache_limit: 1.024 kB is less than one window.*s: 1.76 kB"),
    ],
)
def test_what_cannot_be_done_on_demand_is_refused(source, module, message):
    with pytest.raises(SamplingError, match=message):
        on_demand(module=module, **source).setup("fit")
