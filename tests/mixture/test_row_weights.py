"""`row_weights` and `reweight_rows`."""

import json
import math
import random
from collections import Counter
from fractions import Fraction
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from lightning_sampling import SamplingDataModule, SamplingError
from lightning_sampling.state import agreement

from support.data import Numbers, batches, drawn, flat, order, rows_of, write_jsonl
from support.ranks import on_ranks
from support.training import Recorder, check_every_resume, fit, trainer

WEIGHTS = [0, 1, 2, 3, 0, 6, 0.5, 1.5, 1, 1]
ROWS = [{"id": n, "w": float(weight)} for n, weight in enumerate(WEIGHTS)]


def weighted(weights=WEIGHTS, source=None, **module):
    source = {"dataset": Numbers(len(weights)), "row_weights": weights} | (source or {})
    return SamplingDataModule({"s": source}, **module)


def counts(data, epoch=0):
    return Counter(rows_of(order(data, epoch), "s"))


def assert_rounded(given, weights):
    total = sum(map(Fraction, weights))
    for row, weight in enumerate(weights):
        expected = Fraction(weight) * given.total() / total
        assert math.floor(expected) <= given[row] <= math.ceil(expected)


@pytest.mark.parametrize("seed", range(6))
def test_each_row_is_drawn_its_expected_number_of_times_rounded(seed):
    rng = random.Random(seed)
    weights = [rng.choice([0, 0, 1, 1, 2, 7, 40]) for _ in range(rng.randint(5, 200))] + [1]
    source = {"fraction": rng.choice([0.4, 1, 3.3]), "resample": rng.choice(["rotate", "random"])}
    data = weighted(weights, source, batch_size=64, seed=seed, shuffle=seed % 3 > 0)
    for epoch in range(3):
        given = counts(data, epoch)
        assert given.total() == math.floor(
            Fraction(str(source["fraction"])) * sum(map(bool, weights))
        )
        assert_rounded(given, weights)


def test_the_rounding_evens_out_unless_the_subset_is_fixed():
    data = weighted([1] * 50 + [9] * 50, {"max_samples": 20}, batch_size=20)
    given = sum((counts(data, epoch) for epoch in range(100)), Counter())
    assert all(abs(given[row] - (4 if row < 50 else 36)) <= 2 for row in range(100))
    never = weighted([1] * 100, {"max_samples": 20, "resample": "never"}, batch_size=20)
    assert counts(never, 0) == counts(never, 1) and order(never, 0) != order(never, 1)


@pytest.mark.parametrize("epochs", [2, 4, 10])
@pytest.mark.parametrize("seed", range(3))
def test_equal_weights_rotate_through_all_rows(epochs, seed):
    data = weighted([0, 1] * 100, {"max_samples": 100 // epochs}, batch_size=50, seed=seed)
    given = sum((counts(data, epoch) for epoch in range(epochs)), Counter())
    assert given == dict.fromkeys(range(1, 200, 2), 1)


def test_rows_that_alternate_in_the_file_are_not_drawn_in_turns():
    given = counts(weighted([1] * 1000, {"fraction": 0.5}, batch_size=500))
    assert 200 < sum(row % 2 for row in given) < 300


def test_equal_weights_repeat_no_row_before_all_have_come():
    rows = rows_of(order(weighted([0, 1] * 10, {"fraction": 3}, batch_size=30)), "s")
    assert [sorted(rows[at : at + 10]) for at in (0, 10, 20)] == [list(range(1, 20, 2))] * 3


def save_npy():
    np.save("w.npy", np.array(WEIGHTS))
    return {"dataset": ROWS, "row_weights": "w.npy"}


def save_text():
    Path("w.txt").write_text("\r\n".join(map(str, WEIGHTS)) + "\r\n\r\n", "utf-8-sig")
    return {"dataset": ROWS, "row_weights": Path("w.txt")}


@pytest.mark.parametrize(
    "make",
    [
        lambda: {"dataset": ROWS, "row_weights": "w"},
        lambda: {"dataset": pd.DataFrame(ROWS), "row_weights": "w"},
        lambda: {"path": write_jsonl("a.jsonl", ROWS), "row_weights": "w"},
        lambda: {"dataset": ROWS, "row_weights": "v", "map": lambda row: {"v": 4 * row["w"]}},
        lambda: {"dataset": list(enumerate(WEIGHTS)), "row_weights": 1},
        lambda: {
            "dataset": ROWS,
            "row_weights": torch.tensor(WEIGHTS, requires_grad=True).bfloat16(),
        },
        lambda: {"dataset": ROWS, "row_weights": pd.Series(WEIGHTS) * 2.0**600},
        save_npy,
        save_text,
    ],
)
def test_all_ways_to_give_the_weights_give_one_order(make):
    assert order(SamplingDataModule({"s": make()}, 4)) == order(weighted(batch_size=4))


@pytest.mark.parametrize("bad", [-1, math.nan, math.inf, None])
@pytest.mark.parametrize("kind", ["list", "column", "file column", "text"])
def test_a_bad_weight_is_an_error_that_names_its_row(bad, kind):
    weights = [1, 1, 1, bad, 1]
    rows, source = [{"w": weight} for weight in weights], {"row_weights": "w", "max_bad_rows": 9}
    if kind == "file column":
        pq.write_table(pa.Table.from_pylist(rows), "a.parquet")
    Path("w.txt").write_text("\n".join("" if each is None else str(each) for each in weights))
    source |= {"path": "a.parquet"} if kind == "file column" else {"dataset": rows}
    source["row_weights"] = {"list": weights, "text": "w.txt"}.get(kind, "w")
    with pytest.raises(SamplingError, match=r"sources.s.row_weights.*, row 3: .* is no weight"):
        SamplingDataModule({"s": source}).setup("fit")


@pytest.mark.parametrize(
    ("source", "module", "message"),
    [
        ({"row_weights": [1, 2]}, {}, "has 2 weights, and sources.s has 10 rows"),
        ({"row_weights": [0] * 10}, {}, "is 0 for all 10 training rows"),
        ({"row_weights": [[1]] * 10}, {}, "not one number for each row"),
        ({"row_weights": "w.csv"}, {}, r"Give a \.npy"),
        ({"row_weights": "none.npy"}, {}, "is no local file"),
        ({"row_weights": "weight"}, {}, "row_weights.*weight"),
        ({"dataset": iter(range(3))}, {}, "stream|iterator"),
        ({}, {"lm": {"max_length": 8, "packing": "concat"}}, "Set lm.packing: none"),
    ],
)
def test_weights_that_cannot_be_used(source, module, message):
    with pytest.raises(SamplingError, match=message):
        weighted(WEIGHTS, source, **module).setup("fit")


def test_weights_go_by_the_rows_as_loaded_and_leave_evaluation_alone():
    weights = [n % 3 for n in range(60)]
    source = {"filter": lambda row: row["id"] >= 10, "val_split": 20, "fraction": 3}
    data = weighted(weights, source, batch_size=60)
    held = set(next(iter(data.val_dataloader()))["id"].tolist())
    assert len(held) == 20 and any(row % 3 == 0 for row in held)
    assert_rounded(counts(data), [0 if n < 10 or n in held else n % 3 for n in range(60)])
    assert "Samples of weight 0" in str(data.preview())


def test_a_row_of_weight_zero_is_never_read_even_as_a_replacement():
    def needs_label(row):
        if row["id"] not in (3, 4, 40):
            raise ValueError("no label")
        return row

    source = {"transform": needs_label, "exclude": [4], "max_bad_rows": 1, "fraction": 5}
    data = weighted([n in (3, 4, 5, 40) for n in range(50)], source, batch_size=4)
    assert set(counts(data)) == {3, 40}


def test_weights_count_within_each_partition():
    rows = [{"id": n, "part": "ab"[n % 2]} for n in range(8)]
    source = {"dataset": rows, "partition_by": "part", "partition_weights": "equal"}
    data = weighted([1, 0, 3, 100, 0, 0, 0, 100], source, epoch_size=16, batch_size=16)
    assert Counter(row for _, row in order(data)) == {0: 2, 2: 6, 3: 4, 7: 4}


def test_on_demand_draws_the_same_rows_block_by_block():
    pq.write_table(pa.table({"id": range(400), "w": [1, 3] * 200}), "a.parquet", row_group_size=10)
    source = {"path": "a.parquet", "row_weights": "w"}
    cached = SamplingDataModule({"s": source}, 50)
    data = SamplingDataModule({"s": source | {"on_demand": True, "shuffle_blocks": 2}}, 20)
    assert counts(data, 1) == counts(cached, 1)
    assert max(len({row // 10 for _, row in batch}) for batch in batches(data)) <= 6


def test_tokens_are_counted_as_the_weights_draw_them():
    rows = [{"text": "a" * 9}] * 10 + [{"text": "b" * 29}] * 10
    lm = {"tokenizer": "bytes", "max_length": 32, "packing": "none"}
    data = weighted([1] * 10 + [3] * 10, {"dataset": rows}, lm=lm, epoch_size="1000 tokens")
    assert sum(batch["input_ids"].numel() for batch in data.train_dataloader()) == 1000


# reweight_rows


def pool(labelled):
    return [row < labelled for row in range(12)]


def test_new_weights_hold_from_the_next_epoch_and_the_past_stays():
    data = weighted(pool(4), batch_size=2)
    loader, steps = data.train_dataloader(), []
    for labelled in (4, 8, 12):
        length, given = len(loader), []
        for _ in loader:
            given.append(data.origin.rows)
            data.reweight_rows("s", pool(min(labelled + 4, 12)))
        assert sorted(flat(given)) == list(range(labelled))
        steps += given
    fresh = weighted(pool(4), batch_size=2)
    fresh.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    for module in (data, fresh):
        assert [module.origin_at_step(step).rows for step in range(len(steps))] == steps
    assert length == 6


def test_other_sources_go_on_where_they_were():
    sources = {"s": Numbers(12), "other": {"dataset": Numbers(30), "max_samples": 10}}
    data = SamplingDataModule(sources, 5)
    loader, given = data.train_dataloader(), []
    for labelled in (3, 6, 9):
        data.reweight_rows("s", pool(labelled))
        assert data.preview(loader.sampler.epoch + bool(given)).counts["s"] == labelled
        given += flat(drawn(data, loader))
    assert sorted(rows_of(given, "other")) == list(range(30))
    assert Counter(rows_of(given, "s")) == {row: 3 - row // 3 for row in range(9)}


class Labelling(Recorder):
    def __init__(self, hook="end"):
        super().__init__()
        self.hook = hook

    def on_train_batch_start(self, batch, batch_idx):
        if self.hook == "batch" and batch_idx == 1:
            self.label()

    def on_train_epoch_end(self):
        if self.hook == "end":
            self.label()

    def label(self):
        self.trainer.datamodule.reweight_rows("s", pool(8 + 4 * self.current_epoch))


@pytest.mark.parametrize("hook", ["end", "batch"])
def test_a_trainer_follows_the_weights_and_resumes_at_every_step(hook):
    steps = check_every_resume(lambda: weighted(pool(4), batch_size=2), lambda: Labelling(hook))
    for epoch, labelled in enumerate((4, 8)):
        given = flat(step["values"] for step in steps if step["at"][0] == epoch)
        assert sorted(given) == list(range(labelled))


def test_each_fit_of_an_active_learning_loop_has_its_round():
    data, same = weighted(pool(2), batch_size=2), trainer(max_epochs=1)
    for number, labelled in enumerate((4, 6, 8, 10)):
        data.reweight_rows("s", pool(labelled))
        model, running = Recorder(), same if number < 2 else trainer(max_steps=labelled // 2 + 1)
        same.fit_loop.max_epochs = number + 1
        running.fit(model, data)
        given = flat(step["values"] for step in model.steps[: labelled // 2])
        assert sorted(given) == list(range(labelled))


@pytest.mark.parametrize(("steps", "rest"), [(2, []), (1, [2])])
def test_a_call_before_a_resume_holds_unless_the_run_has_made_it(steps, rest):
    def epoch_sizes(labelled, **options):
        data = weighted(pool(2), batch_size=2)
        data.reweight_rows("s", pool(labelled))
        model = fit(data, **options)
        model.trainer.save_checkpoint("a.ckpt")
        return [*Counter(flat([s["at"][0]] * len(s["values"]) for s in model.steps)).values()]

    epoch_sizes(4, max_steps=steps)
    assert epoch_sizes(8, ckpt_path="a.ckpt", max_epochs=2) == [*rest, 8]
    assert epoch_sizes(4, ckpt_path="a.ckpt", max_epochs=3) == [8]


def call_on_one_rank():
    agreement._VOTE_TIMEOUT = 0.5
    torch.distributed.init_process_group("gloo")
    (data := weighted(pool(4))).train_dataloader()
    if torch.distributed.get_rank() == 0:
        with pytest.raises(
            SamplingError, match="reweight_rows: was called on rank 0 but not on all"
        ):
            data.reweight_rows("s", pool(8))


def test_a_call_on_one_rank_is_an_error_and_no_hang():
    on_ranks(2, call_on_one_rank, timeout=30)


def label_on_a_rank(steps):
    data = weighted(pool(4), num_workers=1, persistent_workers=True)
    model = fit(data, Labelling(), max_steps=steps, devices=2, strategy="ddp")
    model.trainer.save_checkpoint("a.ckpt")
    return model.steps


def test_two_ranks_with_workers_go_on_as_one():
    whole = fit(weighted(pool(4), batch_size=2), Labelling(), max_epochs=3).steps
    ranks = on_ranks(2, label_on_a_rank, 6)
    rest = fit(weighted(pool(4), batch_size=2), Labelling(), "a.ckpt", max_epochs=3).steps
    steps = [flat(step["values"] for step in both) for both in zip(*ranks, strict=True)]
    assert steps + [step["values"] for step in rest] == [step["values"] for step in whole]


def disagree_on_a_rank():
    torch.distributed.init_process_group("gloo")
    with pytest.raises(SamplingError, match="reweight_rows: the ranks disagree"):
        weighted(pool(4)).reweight_rows("s", pool(4 + torch.distributed.get_rank()))


def test_ranks_must_give_the_same_weights():
    on_ranks(2, disagree_on_a_rank)


def test_an_edited_option_is_a_mismatch_and_replaces_the_call():
    data = weighted(pool(4))
    loader = data.train_dataloader()
    data.reweight_rows("s", pool(8))
    list(loader)
    list(islice(loader, 3))
    with pytest.raises(SamplingError, match="its rows have other weights"):
        weighted(pool(2)).train_dataloader().load_state_dict(loader.state_dict())
    edited = weighted(pool(2), on_mismatch="continue")
    resumed = edited.train_dataloader()
    with pytest.warns(UserWarning, match="start afresh: sources.s"):
        resumed.load_state_dict(loader.state_dict())
    assert set(rows_of(flat(drawn(edited, resumed)), "s")) == {0, 1}
    assert edited.origin_at_step(2) == data.origin_at_step(2)


def test_the_past_is_not_named_without_its_weights():
    loader = weighted(pool(4)).train_dataloader()
    list(loader)
    edited = weighted(pool(2), on_mismatch="continue")
    edited.load_state_dict(loader.state_dict())
    with pytest.warns(UserWarning), pytest.raises(SamplingError, match="has changed or gone"):
        edited.origin_at_step(0)


@pytest.mark.parametrize(
    ("source", "weights", "message"),
    [
        ("t", pool(3), "'t' is no training source"),
        ("s", [1] * 11, "has 11 weights"),
        ("s", pool(0), "is 0 for all"),
        ("s", np.array([1] * 11 + [math.nan]), "row 11: nan is no weight"),
    ],
)
def test_a_call_that_raises_changes_nothing(source, weights, message):
    data = weighted(pool(4))
    with pytest.raises(SamplingError, match=message):
        data.reweight_rows(source, weights)
    assert set(counts(data)) == set(range(4))
