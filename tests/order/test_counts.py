import random
from fractions import Fraction

import pytest

from lightning_sampling import SamplingDataModule, SamplingError
from lightning_sampling.order.shares import apportion

from support.data import REFERENCE, batches, numbered, order, rows_of


def counts(sizes, options=None, epoch=0, **module):
    return numbered(sizes, options, **module).preview(epoch).counts


@pytest.mark.parametrize("case", REFERENCE["counts"]["cases"] + REFERENCE["exact_counts"]["cases"])
def test_a_source_gives_its_exact_budget(case):
    options = {key.replace("size", "max_samples"): value for key, value in case["options"].items()}
    data = numbered({"a": case["n"]}, {"a": options}, batch_size=64)
    assert len(set(order(data))) == case.get("count", case.get("exact"))


@pytest.mark.parametrize("case", REFERENCE["val_split"]["cases"])
def test_a_validation_share_is_rounded_up(case):
    data = numbered({"a": case["n"]}, {"a": {"val_split": case["val_split"]}})
    figures = data.preview().to_dict()["sources"]["a"]
    assert (figures["train_rows"], figures["val_rows"]) == (case["train"], case["val"])


@pytest.mark.parametrize(
    ("options", "count"),
    [
        ({"fraction": 1}, 2000),
        ({"fraction": 2.5}, 5000),
        ({"max_samples": -1}, 2000),
        ({"max_samples": 1e3}, 1000),
        ({"max_samples": "1e3"}, 1000),
        ({"max_samples": 9999}, 2000),
        ({"fraction": 3, "max_samples": 4500}, 4500),
    ],
)
def test_budgets(options, count):
    assert counts({"a": 2000}, {"a": options}) == {"a": count}


def slow_apportion(total, weights, ceilings):
    """Cap whatever is over its ceiling and share out again; then hand out the remainders."""
    capped = {}
    while True:
        free = sum(w for i, w in enumerate(weights) if i not in capped)
        rate = (total - sum(capped.values())) / free if free else 0
        exact = [capped.get(i, rate * w) for i, w in enumerate(weights)]
        over = {i: c for i, c in enumerate(ceilings) if c is not None and exact[i] > c}
        if not over:
            break
        capped |= over
    result = [int(quota) for quota in exact]
    while sum(result) < total:
        result[max(range(len(exact)), key=lambda i: (exact[i] - result[i], -i))] += 1
    return result


def test_shares_match_a_slow_reference():
    rng = random.Random(0)
    for _ in range(500):
        size = rng.randint(1, 7)
        weights = [Fraction(10) ** rng.choice([0, 0, 1, -12, 12]) * rng.randint(1, 9)] + [
            Fraction(rng.randint(0, 9), rng.choice([1, 7, 10**9])) for _ in range(size - 1)
        ]
        ceilings = [None] + [rng.choice([None, rng.randint(0, 40)]) for _ in range(size - 1)]
        total = rng.choice([1, 2, 97, 10**12 + 1])
        assert apportion(total, weights, ceilings) == slow_apportion(total, weights, ceilings)


def test_a_small_source_repeats_to_fill_its_share():
    options = {"a": {"weight": 1}, "b": {"weight": 1}}
    assert counts({"a": 10, "b": 90}, options) == {"a": 50, "b": 50}


def test_what_a_ceiling_cuts_off_goes_to_the_others():
    options = dict.fromkeys("abc", {"weight": 1, "fraction": 4})
    preview = numbered({"a": 10, "b": 500, "c": 490}, options).preview()
    assert preview.counts == {"a": 40, "b": 480, "c": 480}
    assert "a: its ceiling of 40 overrides its weight" in str(preview)


def test_temperature_flattens_the_budgets():
    assert counts({"a": 100, "b": 400}, temperature=2, epoch_size=300) == {"a": 100, "b": 200}
    assert counts({"a": 8, "b": 1000}, temperature=3, epoch_size=6) == {"a": 1, "b": 5}


def test_epoch_size_alone_scales_the_budgets():
    assert counts({"a": 10, "b": 30}, epoch_size=100) == {"a": 25, "b": 75}


@pytest.mark.parametrize("option", ["fraction", "max_samples", "weight"])
def test_zero_turns_a_source_off_quietly(option, recwarn):
    assert counts({"a": 5, "b": 0}, {"b": {option: 0}}) == {"a": 5, "b": 0}
    assert not recwarn.list


def test_a_request_that_rounds_to_nothing_is_an_error():
    for options in {"b": {"fraction": 0.1}}, {"a": {"weight": 1e9}, "b": {"weight": 1e-9}}:
        with pytest.raises(SamplingError, match="sources.b.*no rows"):
            counts({"a": 5, "b": 5}, options)


def test_weights_with_no_effect_stop_a_fresh_run_but_no_resume():
    options = {"a": {"weight": 9, "fraction": 1}, "b": {"weight": 1, "fraction": 1}}
    loader = numbered({"a": 10, "b": 10}, options).train_dataloader()
    with pytest.raises(SamplingError, match="weights of a, b have no effect"):
        next(iter(loader))
    loader.load_state_dict(loader.state_dict())
    assert len(list(loader)) == len(loader)


def test_impossible_epochs_name_their_sources():
    with pytest.raises(SamplingError, match=r"epoch_size: 50 .*\(a: 10, b: 5\)"):
        counts({"a": 10, "b": 10}, {"a": {"fraction": 1}, "b": {"max_samples": 5}}, epoch_size=50)
    with pytest.raises(SamplingError, match="sources.b: has no training rows"):
        SamplingDataModule({"a": range(3), "b": range(0)}).setup("fit")
    with pytest.raises(SamplingError, match="of a has no batch"):
        numbered({"a": 3}).train_dataloader(0, 4)
    with pytest.raises(SamplingError, match="of a has no batch"):
        numbered({"a": 3}, batch_size=4, drop_last=True).train_dataloader()


SWITCHING = {
    "options": {"a": {"weight": 1}, "b": {"weight": 0}},
    "epoch_size": 20,
    "schedule": [
        {"from_sample": 27, "weights": {"a": 0, "b": 1}},
        {"from_epoch": 3, "weights": {"a": 3}},
    ],
}


@pytest.mark.parametrize("batching", ["mixed", "per_source"])
def test_a_schedule_switches_at_the_exact_sample_and_restarts_no_source(batching):
    data = numbered({"a": 42, "b": 38}, batch_size=4, batching=batching, **SWITCHING)
    run = [pair for epoch in range(4) for pair in order(data, epoch)]
    assert [source for source, _ in run[:60]] == ["a"] * 27 + ["b"] * 33
    assert data.preview(1).counts == {"a": 7, "b": 13}
    assert sorted(rows_of(run, "a")) == list(range(42))
    assert sorted(rows_of(run, "b")) == list(range(38))
    assert data.preview().to_dict()["sources"]["a"]["epochs_to_see_all"] == 4


def test_a_ceiling_holds_over_an_epoch_that_a_stage_divides():
    options = {"a": {"weight": 5, "max_samples": 3}, "b": {"weight": 1}}
    for start in range(1, 10):
        stages = [{"from_sample": start, "weights": {"a": 6}}]
        assert counts({"a": 9, "b": 9}, options, epoch_size=10, schedule=stages)["a"] == 3


def test_per_source_batches_hold_one_source_on_all_ranks():
    data = numbered({"a": 50, "b": 21, "c": 7}, batch_size=2, batching="per_source")
    steps = list(zip(*(batches(data, 0, rank, 3) for rank in range(3)), strict=True))
    assert all(len({source for batch in step for source, _ in batch}) == 1 for step in steps)
    run = [pair for step in steps for batch in step for pair in batch]
    assert [len(set(rows_of(run, name))) for name in "abc"] == [48, 21, 6]
    assert data.preview(world_size=3).to_dict()["left_out_samples"] == 3


def test_the_default_epoch_is_no_longer_than_every_stage_can_fill():
    options = {"a": {"weight": 1, "fraction": 1}, "b": {"weight": 0}}
    stages = [{"from_epoch": 2, "weights": {"b": 1}}]
    assert counts({"a": 100, "b": 50}, options, schedule=stages) == {"a": 100, "b": 0}


def test_a_stage_may_name_a_source_that_null_removed():
    stages = [{"from_epoch": 1, "weights": {"a": 1, "b": 1}}]
    assert SamplingDataModule({"a": range(5), "b": None}, schedule=stages).preview(1).counts == {
        "a": 5
    }


@pytest.mark.parametrize("owed", [(), (Fraction(-1), Fraction(1))])
def test_what_no_weight_claims_goes_to_the_first(owed):
    """A change after an epoch's last sample may still have a step to fill. Saved runs have such."""
    assert apportion(1, [Fraction(0)] * 2, [None] * 2, owed) == [1, 0]
