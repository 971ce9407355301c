"""`distinct_by` and `class_batches`. Their random mixtures are in test_mixtures.py."""

import os
import random
from collections import Counter
from itertools import chain, islice

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lightning_sampling import SamplingDataModule, SamplingError

from support.data import Numbers, batches, drawn, flat, order, write_jsonl
from support.ranks import on_ranks
from support.training import Recorder, check_every_resume, fit


def global_batches(data, epoch=0, ranks=1):
    by_rank = [batches(data, epoch, rank, ranks) for rank in range(ranks)]
    return [flat(step) for step in zip(*by_rank, strict=True)]


# distinct_by

PAIRS = [{"id": n, "q": f"text {n // 4}", "a": f"text {n // 2 + 20}"} for n in range(120)]


def texts_in(batch):
    return flat({PAIRS[row]["q"], PAIRS[row]["a"]} for _, row in batch)


def pairs(source=None, **module):
    module = {"batch_size": 8, "distinct_by": ["q", "a"]} | module
    return SamplingDataModule({"s": {"dataset": PAIRS} | (source or {})}, **module)


@pytest.mark.parametrize("ranks", [1, 2, 4])
@pytest.mark.parametrize("shuffle", [True, False])
def test_no_value_comes_twice_in_or_across_columns_and_no_row_is_lost(ranks, shuffle):
    steps = global_batches(pairs(batch_size=8 // ranks, shuffle=shuffle), ranks=ranks)
    assert all(len(texts) == len(set(texts)) for texts in map(texts_in, steps))
    assert sorted(row for _, row in flat(steps)) == list(range(120))
    assert len(steps) <= 16


def test_an_oversampled_source_has_no_row_twice_in_a_batch():
    sources = {"few": {"dataset": Numbers(12), "fraction": 200}, "many": Numbers(6000)}
    plain, data = (SamplingDataModule(sources, 32, distinct_by=by) for by in (None, "row"))
    assert any(len(set(batch)) < len(batch) for batch in batches(plain))
    given = batches(data)
    assert [len(set(batch)) for batch in given] == [32] * 262 + [16]
    assert Counter(flat(given)) == Counter(order(plain))


def test_batches_without_a_conflict_stay_as_they_are():
    plain, data = (
        SamplingDataModule({"s": Numbers(3000)}, 7, distinct_by=by) for by in (None, "id")
    )
    assert batches(data) == batches(plain)


def test_sources_share_values_under_their_own_column_names():
    sources = {
        "x": {
            "path": write_jsonl("x.jsonl", [{"query": n} for n in range(20)]),
            "fields": {"q": "query"},
        },
        "y": {"path": write_jsonl("y.jsonl", [{"q": n} for n in range(20)])},
    }
    loader = SamplingDataModule(sources, 10, distinct_by="q").train_dataloader()
    assert [len(batch["q"].unique()) for batch in loader] == [10] * 4


def test_a_source_in_batches_of_its_own_may_lack_a_column():
    sources = {"pairs": PAIRS, "single": [{"q": n // 2} for n in range(16)]}
    data = SamplingDataModule(sources, 8, batching="per_source", distinct_by=["q", "a"])
    assert all(
        len(set(map(str, batch["q"]))) == len(batch["q"]) for batch in data.train_dataloader()
    )
    with pytest.raises(SamplingError, match=r"distinct_by on sources.single.*'a'"):
        SamplingDataModule(sources, 8, distinct_by=["q", "a"], collate_fn=list).setup("fit")


def test_an_excluded_row_is_passed_over():
    steps = batches(pairs({"exclude": list(range(0, 120, 3))}))
    assert all(len(texts) == len(set(texts)) for texts in map(texts_in, steps))
    assert sorted(row for _, row in flat(steps)) == [n for n in range(120) if n % 3]


def test_under_bucketing_batches_are_distinct_and_within_their_budget():
    rows = [row | {"n": 1 + row["id"] * 7 % 10} for row in PAIRS]
    data = pairs({"dataset": rows}, batch_size=1, bucketing={"by": "n", "max_total": 30})
    steps = batches(data)
    assert all(len(texts) == len(set(texts)) for texts in map(texts_in, steps))
    assert all(len(step) * max(rows[row]["n"] for _, row in step) <= 30 for step in steps)
    assert sorted(row for _, row in flat(steps)) == list(range(120))


def test_a_reweight_that_cannot_be_met_is_refused():
    sources = {
        "few": {"dataset": Numbers(4), "weight": 1},
        "many": {"dataset": Numbers(400), "weight": 9},
    }
    data = SamplingDataModule(sources, 16, distinct_by="row")
    with pytest.raises(SamplingError, match=r"distinct_by: a value of sources.few, row \d, comes"):
        data.reweight({"few": 9})
    assert data.weights["few"] == pytest.approx(0.1)


def test_the_rule_may_be_turned_on_in_mid_epoch():
    plain = pairs(distinct_by=None)
    loader = plain.train_dataloader()
    before = drawn(plain, islice(loader, 5))
    (data := pairs()).load_state_dict(loader.state_dict())
    after = drawn(data, data.train_dataloader())
    assert all(len(texts) == len(set(texts)) for texts in map(texts_in, after))
    assert sorted(flat(before + after)) == sorted(order(plain))
    assert data.origin_at_step(2).rows == [row for _, row in before[2]]


@pytest.mark.parametrize(
    ("source", "module", "message"),
    [
        ({}, {"batch_size": 40}, r"row \d+, comes 6 times in an epoch of 3 steps.*at most 20"),
        ({}, {"distinct_by": ["q", "b"]}, "distinct_by on sources.s.*'b'"),
        ({}, {"distinct_by": []}, "names no columns"),
        ({"dataset": [{"q": "x", "a": ["y", "z"]}]}, {}, "compares whole values"),
        ({"dataset": [{"q": "x", "a": "y"}, {"q": None, "a": "z"}]}, {}, "null or empty.*row 1"),
        ({"max_bad_rows": 3}, {}, "conflicts with distinct_by"),
        ({"batch_size": 2}, {"batching": "quota"}, "set by quota"),
        ({}, {"lm": {"max_length": 8, "packing": "concat"}}, "Set lm.packing: none"),
        ({"dataset": None, "path": "a.jsonl", "streaming": True}, {}, "is a stream"),
    ],
)
def test_a_rule_that_cannot_be_met_is_an_error_at_setup(source, module, message):
    with pytest.raises(SamplingError, match=message):
        pairs(source, **module).setup("fit")


# class_batches

SIZES = [40, 9, 8, 5, 4, 4, 2, 1, 7, 16]
PEOPLE = [{"label": label} for label, size in enumerate(SIZES) for _ in range(size)]
PEOPLE = [{"id": n} | row for n, row in enumerate(PEOPLE)]


def people(source=None, **module):
    module = {"batch_size": 12, "class_batches": {"by": "label", "rows": 4}} | module
    return SamplingDataModule({"s": {"dataset": PEOPLE} | (source or {})}, **module)


def labels_in(batch):
    return Counter(PEOPLE[row]["label"] for _, row in batch)


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_every_rank_has_whole_and_different_classes(ranks):
    data = people({"fraction": 10})
    for batch in flat(batches(data, 1, rank, ranks) for rank in range(ranks)):
        assert list(labels_in(batch).values()) == [4, 4, 4]
        for label in labels_in(batch):
            rows = {row for _, row in batch if PEOPLE[row]["label"] == label}
            assert len(rows) == min(SIZES[label], 4)


def test_classes_are_drawn_evenly_and_use_their_rows_up_over_the_epochs():
    data = people({"max_samples": 80}, batch_size=40)
    given = flat(order(data, epoch) for epoch in range(5))
    assert labels_in(given) == dict.fromkeys(range(10), 40)
    for label in range(10):
        rows = [row for _, row in given if PEOPLE[row]["label"] == label]
        assert all(len(set(rows[:n])) == min(n, SIZES[label]) for n in range(41))


def test_a_class_meets_other_rows_of_its_own_in_each_pass():
    data = people({"fraction": 10})
    runs = {
        frozenset(row for _, row in batch if PEOPLE[row]["label"] == 2) for batch in batches(data)
    }
    assert len(runs) > 10


def test_with_enough_classes_the_steps_are_the_same_on_any_ranks():
    one, two = (people({"fraction": 5}, batch_size=size) for size in (24, 12))
    assert global_batches(two, ranks=2) == batches(one)


def test_a_class_that_two_sources_have_is_one_class():
    sources = {"a": PEOPLE, "b": [row | {"label": row["label"] % 5} for row in PEOPLE]}
    data = SamplingDataModule(sources, 8, class_batches={"by": "label", "rows": 2})
    for batch in data.train_dataloader():
        assert batch["label"].unique(return_counts=True)[1].tolist() == [2] * 4


def test_a_replacement_is_of_the_same_class():
    def read(row):
        if row["id"] in (3, 45):
            raise ValueError("broken")
        return row

    lone = sum(SIZES[:7])
    data = people(
        {"exclude": [*range(10, 40), lone], "transform": read, "max_bad_rows": 2, "fraction": 4}
    )
    given = batches(data)
    assert all(list(labels_in(batch).values()) == [4, 4, 4] for batch in given)
    assert {row for _, row in flat(given)}.isdisjoint([3, 45, lone, *range(10, 40)])


@pytest.mark.parametrize(
    ("source", "module", "message"),
    [
        ({}, {"batch_size": 44}, "needs 11 different classes, but there are too few.* is 1 in 10"),
        ({}, {"batch_size": 10}, "batch_size: 10 is no multiple of 4.*Use 12"),
        ({}, {"class_batches": {"by": "label"}}, "needs both by and rows"),
        ({}, {"class_batches": {"by": "name", "rows": 2}}, "class_batches on sources.s.*'name'"),
        ({}, {"distinct_by": "row"}, "conflicts with class_batches"),
        ({"row_weights": "id"}, {}, "conflicts with class_batches"),
        (
            {},
            {"schedule": [{"from_step": 9, "batch_size": 48}]},
            "needs 12 .*batch_size in schedule",
        ),
    ],
)
def test_classes_that_cannot_be_met_are_an_error_at_setup(source, module, message):
    with pytest.raises(SamplingError, match=message):
        people(source, **module).setup("fit")


@pytest.mark.parametrize(
    "rule", [{"distinct_by": "id"}, {"class_batches": {"by": "id", "rows": 2}}]
)
def test_new_weights_hold_from_the_next_batch(rule):
    sources = {
        "a": {"dataset": Numbers(900), "weight": 1},
        "b": {"dataset": Numbers(900), "weight": 0},
    }
    schedule = [{"from_step": 40, "weights": {"a": 0, "b": 1}}]
    data = SamplingDataModule(sources, 8, epoch_size=400, schedule=schedule, **rule)
    steps = drawn(data, data.train_dataloader())
    assert [{name for name, _ in step} for step in steps] == [{"a"}] * 40 + [{"b"}] * 10
    assert [data.origin_at_step(n).rows for n in range(50)] == [
        [row for _, row in s] for s in steps
    ]


@pytest.mark.parametrize("seed", range(*map(int, os.environ.get("BATCH_SEEDS", "4").split(":"))))
def test_random_reweights_resume_and_are_looked_up_under_a_rule(seed):
    rng = random.Random(seed)
    rows = [{"id": n, "q": rng.randrange(40), "a": rng.randrange(80)} for n in range(90)]
    sources = {name: {"dataset": rows, "weight": 1} for name in "xy"}
    rule = {"class_batches": {"by": "q", "rows": 2}} if seed % 2 else {"distinct_by": ["q", "a"]}
    options = rule | {"epoch_size": 120, "batching": rng.choice(["mixed", "per_source"])}
    reweights = {step: {"x": rng.randrange(4)} for step in rng.sample(range(50), 12)}

    def play(stops):
        steps, state = [], {}
        for stop in [*stops, 55]:
            (data := SamplingDataModule(sources, 4, **options)).load_state_dict(state)
            loader = data.train_dataloader()
            for _ in islice(chain(loader, loader, loader), stop - len(steps)):
                steps.append(data.origin)
                data.reweight(reweights.get(len(steps), {"y": 1}))
            state = loader.state_dict()
        assert [data.origin_at_step(step) for step in range(55)] == steps
        return steps

    assert play(sorted(rng.sample(range(1, 55), 6))) == play([])


# Under a Trainer


def small(rule, batch_size, **module):
    if rule == "distinct_by":
        return pairs({"max_samples": 42}, batch_size=batch_size, **module)
    return people({"max_samples": 44}, batch_size=batch_size, **module)


@pytest.mark.parametrize("rule", ["distinct_by", "class_batches"])
def test_a_trainer_resumes_at_every_step_and_knows_its_steps(rule):
    steps = check_every_resume(lambda: small(rule, 8), lambda: Recorder(scheduled=True))
    trainer = fit(small(rule, 8), Recorder(scheduled=True), max_epochs=2).trainer
    assert trainer.lr_scheduler_configs[0].scheduler.total_iters == len(steps)


def train_on_a_rank(rule):
    model = fit(small(rule, 4, num_workers=1), max_steps=3, devices=2, strategy="ddp")
    model.trainer.save_checkpoint("a.ckpt")
    return model.steps


@pytest.mark.parametrize("rule", ["distinct_by", "class_batches"])
def test_two_ranks_with_workers_go_on_as_one(rule):
    whole = fit(small(rule, 8), max_epochs=2).steps
    ranks = on_ranks(2, train_on_a_rank, rule)
    rest = fit(small(rule, 8), None, "a.ckpt", max_epochs=2).steps
    steps = [flat(step["values"] for step in both) for both in zip(*ranks, strict=True)]
    assert steps + [step["values"] for step in rest] == [step["values"] for step in whole]


def test_the_error_for_language_model_rows_on_demand_gives_only_the_fix_that_works():
    pq.write_table(pa.table({"input_ids": [[n, n] for n in range(9)]}), "rows.parquet")
    lm = {"max_length": 8, "packing": "none", "overflow": "truncate", "pad_id": 0}
    source = {"path": "rows.parquet", "on_demand": True}
    with pytest.raises(SamplingError, match=r"distinct_by: cannot .* Remove its on_demand\.$"):
        SamplingDataModule({"s": source}, 2, lm=lm, distinct_by="row").train_dataloader()
