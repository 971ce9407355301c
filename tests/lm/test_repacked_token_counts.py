"""Counts in tokens hold through a resume under another `max_length` or packing.

REPACKING_SEEDS=100 runs that many random cases.
"""

import math
import os
import random
from itertools import accumulate, islice

import pytest
import torch
from lightning.pytorch import Callback

from lightning_sampling import SamplingDataModule, SamplingError

from support.data import as_saved, flat, write_jsonl
from support.ranks import on_ranks
from support.training import Recorder, fit

SEEDS = range(*map(int, os.environ.get("REPACKING_SEEDS", "3").split(":")))

pytestmark = pytest.mark.filterwarnings("ignore:The mixture changed")


def rows(first, length=8):
    """Rows of 9,600 tokens in all, none of which comes twice."""
    starts = range(first, first + 9600, length)
    return [{"input_ids": list(range(start, start + length))} for start in starts]


def module(max_length, batch_size=1, sources=None, packing="concat", **options):
    lm = {"max_length": max_length, "packing": packing, "pad_id": 0}
    options = {"on_mismatch": "continue"} | options
    return SamplingDataModule(sources or {"a": rows(1)}, batch_size, lm=lm, **options)


def go_on(data, state=None, steps=None):
    """Return the shapes of the next batches, up to the epoch's end, and the state after them."""
    loader = data.train_dataloader()
    if state:
        loader.load_state_dict(as_saved(state))
    shapes = [tuple(batch["input_ids"].shape) for batch in islice(loader, steps)]
    return shapes, loader.state_dict()


@pytest.mark.parametrize("max_length", [8, 32])
@pytest.mark.parametrize(
    ("own", "options"), [({}, {"epoch_size": "640 tokens"}), ({"max_samples": "640 tokens"}, {})]
)
def test_an_epoch_in_tokens_gets_the_tokens_that_it_lacks(own, options, max_length):
    options = options | {"sources": {"a": {"dataset": rows(1), **own}}}
    _, state = go_on(module(16, **options), steps=10)
    rest, end = go_on(module(max_length, **options), state)
    assert rest == [(1, max_length)] * (480 // max_length)
    whole = [(1, max_length)] * (640 // max_length)
    assert go_on(module(max_length, **options), end)[0] == whole
    assert go_on(module(max_length, on_mismatch="next_epoch", **options), state)[0] == whole


@pytest.mark.parametrize("batching", ["mixed", "per_source"])
@pytest.mark.parametrize("max_length", [8, 32])
def test_a_resized_epoch_can_be_looked_up_reweighted_and_moved_to_other_ranks(max_length, batching):
    sources = {"a": {"dataset": rows(1), "weight": 1}, "b": {"dataset": rows(10_001), "weight": 1}}
    options = {"sources": sources, "epoch_size": "1920 tokens", "batching": batching}
    data = module(max_length, **options)
    data.load_state_dict(go_on(module(16, **options), steps=8)[1])
    loader, rest = data.train_dataloader(), (1920 - 128) // max_length
    assert len(loader) == data.preview().to_dict()["steps"] == 8 + rest
    last = data.origin_at(0, 7 + rest)
    batches = iter(loader)
    assert len(list(islice(batches, 4))) == 4
    state = loader.state_dict()
    assert len(list(batches)) == rest - 4 and data.origin.rows == last.rows

    tokens = []
    for rank in range(2):
        data = module(max_length, on_mismatch="error", **options)
        data.load_state_dict(state)
        data.reweight({"a": 0})
        tokens += flat(batch["input_ids"][0].tolist() for batch in data.train_dataloader(rank, 2))
    assert len(tokens) == (rest - 4) * max_length and min(filter(None, tokens)) > 10_000


def test_an_epoch_in_samples_keeps_its_samples():
    options = {"sources": {"a": {"dataset": rows(1), "max_samples": "9k tokens"}}, "epoch_size": 40}
    _, state = go_on(module(16, **options), steps=10)
    assert go_on(module(32, **options), state)[0] == [(1, 32)] * 30


def test_the_tokens_that_waited_in_a_bucketing_window_still_come():
    options = {"epoch_size": "640 tokens", "bucketing": {"window": 30}}
    _, state = go_on(module(16, 2, packing="none", **options), steps=5)
    assert go_on(module(4, 2, packing="none", **options), state)[0] == [(2, 4)] * 70


def ramp(*starts):
    stages = [{"from_sample": start, "batch_size": size} for size, start in enumerate(starts, 2)]
    return {"schedule": stages or None, "epoch_size": 100}


def test_a_stage_starts_at_its_tokens_whatever_lengths_the_samples_had():
    _, state = go_on(module(16, **ramp("288 tokens")), steps=10)
    assert go_on(module(8, **ramp("288 tokens")), state, 17)[0] == [(1, 8)] * 16 + [(2, 8)]
    shapes, state = go_on(module(32, **ramp("288 tokens")), state, 5)
    assert shapes == [(1, 32)] * 4 + [(2, 32)]
    added = module(32, on_mismatch="error", **ramp("288 tokens", "480 tokens"))
    assert go_on(added, state, 3)[0] == [(2, 32), (2, 32), (3, 32)]


def test_the_rest_of_an_epoch_that_is_given_up_counts_with_its_old_length():
    _, state = go_on(module(16, **ramp("1664 tokens")), steps=10)
    longer = module(32, on_mismatch="next_epoch", **ramp("1664 tokens"))
    assert go_on(longer, state, 3)[0] == [(1, 32), (1, 32), (2, 32)]


def test_a_stage_in_tokens_is_refused_after_lengths_that_were_not_kept():
    _, first = go_on(module(16, **ramp()), steps=10)
    _, second = go_on(module(32, **ramp()), first, 2)
    _, third = go_on(module(32, epoch_size="3200 tokens"), second, 2)
    for state in (first, second, third):
        with pytest.raises(SamplingError, match=r"schedule.0.from_sample: 900 tokens cannot be"):
            go_on(module(32, **ramp("900 tokens")), state)
    assert go_on(module(32, **ramp(15)), third, 2)[0] == [(1, 32), (2, 32)]


class OnTokens(Recorder):
    def configure_optimizers(self):
        self.estimate, self.lengths = self.trainer.estimated_stepping_batches, []
        return super().configure_optimizers()

    def forward(self, batch):
        self.lengths.append(self.trainer.num_training_batches)
        return super().forward({"ids": batch["input_ids"]})


class SaveAt(Callback):
    def __init__(self, step, path):
        self.step, self.path = step, path

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == self.step:
            trainer.save_checkpoint(self.path)
            self.step = None


def planned(max_length, streaming=False, **options):
    """An epoch of 3,840 tokens, with a larger batch from 1,920, and new data at the end."""
    sources = {
        "a": {"path": "a.jsonl", "weight": 1, "streaming": streaming},
        "b": {"path": "b.jsonl", "weight": 0},
    }
    schedule = [
        {"from_sample": "1920 tokens", "batch_size": 2},
        {"from_step": "80%", "weights": {"a": 0, "b": 1}},
    ]
    options = {"epoch_size": "3840 tokens", "schedule": schedule} | options
    return module(max_length, 1, sources, **options)


def write_sources():
    write_jsonl("a.jsonl", rows(1))
    write_jsonl("b.jsonl", rows(10_001))


def tokens_of(steps):
    return [token for token in flat(flat(step["values"] for step in steps)) if token]


def train_on_a_rank(max_length, ckpt_path, streaming):
    options = {"max_epochs": 1, "devices": 2, "strategy": "ddp"}
    options["callbacks"] = [SaveAt(20 if ckpt_path else 10, f"{max_length}.ckpt")]
    model = fit(planned(max_length, streaming, num_workers=1), OnTokens(), ckpt_path, **options)
    return model.steps, model.estimate


@pytest.mark.parametrize("streaming", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_planned_run_on_two_ranks_keeps_its_plan_under_a_longer_context(streaming):
    write_sources()
    before = [steps[:10] for steps, _ in on_ranks(2, train_on_a_rank, 16, None, streaming)]
    after, estimates = zip(*on_ranks(2, train_on_a_rank, 32, "16.ckpt", streaming), strict=True)
    tokens = tokens_of(flat(before) + flat(after))
    assert len(tokens) == len(set(tokens)) == 3840
    # After 320 tokens, 25 steps of 64 make 1,920, and 15 of 128 the rest.
    assert estimates == (50, 50)
    assert [len(step["values"]) for step in after[0]] == [1] * 25 + [2] * 15
    assert [step["origin"][0][0] for step in after[0]] == ["a"] * 30 + ["b"] * 10


@pytest.mark.parametrize("max_length", [8, 32])
def test_the_preview_has_the_steps_of_a_resized_epoch_before_and_after_it(max_length):
    write_sources()
    fit(planned(16), OnTokens(), max_epochs=2, callbacks=[SaveAt(20, "a.ckpt")])
    model = fit(resumed := planned(max_length), OnTokens(), "a.ckpt", max_epochs=2)
    steps = 20 + sum(step["at"][0] == 0 for step in model.steps)
    (loaded := planned(max_length)).load_state_dict(torch.load("a.ckpt")["SamplingDataModule"])
    assert loaded.preview(max_epochs=2).steps == resumed.preview().steps == steps


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"packing": "none"}, {"packing": "concat"}),
        ({"packing": "concat"}, {"packing": "none"}),
        ({"packing": "none", "overflow": "truncate"}, {"packing": "none", "overflow": "split"}),
    ],
)
def test_the_plan_follows_a_sources_own_packing(before, after):
    def run(own, ckpt_path=None):
        sources = {"a": {"dataset": rows(1, 20), "lm": own}}
        schedule = [{"from_step": "80%", "batch_size": 2}]
        data = module(16, 1, sources, epoch_size="960 tokens", schedule=schedule)
        return fit(data, OnTokens(), ckpt_path, max_epochs=2, callbacks=[SaveAt(10, "a.ckpt")])

    run(before)
    model = run(after, "a.ckpt")
    assert model.estimate == model.trainer.global_step
    sizes = [len(step["values"]) for step in model.steps]
    assert 10 + sizes.index(2) == math.ceil(model.estimate * 0.8)


def count_a_repacked_run():
    fit(module(16, epoch_size="640 tokens"), OnTokens(), max_epochs=2, callbacks=[SaveAt(8, "a")])
    model = fit(module(32, epoch_size="640 tokens"), OnTokens(), "a", max_epochs=2)
    return model.estimate, model.trainer.global_step


def test_the_estimate_follows_a_repacking_in_a_process_that_has_had_no_other_module():
    assert on_ranks(1, count_a_repacked_run) == [(8 + 16 + 20, 8 + 16 + 20)]


def test_a_stage_at_a_share_that_has_begun_keeps_its_step():
    write_sources()
    stages = [{"from_step": f"{10 * size}%", "batch_size": size} for size in (2, 7)]
    first, second = (planned(length, schedule=stages) for length in (16, 32))
    before = fit(first, OnTokens(), max_epochs=1, callbacks=[SaveAt(25, "a.ckpt")])
    assert [len(step["values"]) for step in before.steps].index(2) < 25
    after = fit(second, OnTokens(), "a.ckpt", max_epochs=1, callbacks=[SaveAt(27, "b.ckpt")])
    sizes = [len(step["values"]) for step in after.steps]
    assert sizes[0] == 2 and 25 + sizes.index(7) == math.ceil(after.estimate * 0.7)
    again = planned(32, schedule=stages, on_mismatch="error")
    assert fit(again, OnTokens(), "b.ckpt", max_epochs=1).steps == after.steps[2:]


def test_a_new_trainer_counts_a_resumed_module_from_no_tokens():
    write_sources()
    fit(planned(16), OnTokens(), max_epochs=1, callbacks=[SaveAt(50, "a.ckpt")])
    fit(data := planned(32), OnTokens(), "a.ckpt", max_epochs=1)
    fresh = fit(planned(32), OnTokens(), max_epochs=1)
    assert fit(data, OnTokens(), max_epochs=1).steps == fresh.steps


@pytest.mark.parametrize("seed", SEEDS)
def test_random_repacked_runs_have_their_tokens_and_their_steps(seed):
    rng = random.Random(seed)
    write_sources()
    batching = ["mixed", "per_source", "quota"][seed % 3]
    sources = {name: {"path": f"{name}.jsonl"} for name in "ab"}
    options = {"epoch_size": "1920 tokens", "batching": batching}
    if batching == "quota":
        sources = {name: source | {"batch_size": 1} for name, source in sources.items()}
    else:
        sources = {name: source | {"weight": rng.randint(1, 3)} for name, source in sources.items()}
        sources["a"]["streaming"] = rng.random() < 0.4
    ramp_at = rng.choice([None, rng.randrange(100, 3000)]) if batching != "quota" else None
    options |= (
        {"schedule": [{"from_sample": f"{ramp_at} tokens", "batch_size": 3}]} if ramp_at else {}
    )
    limits = {"max_epochs": rng.randint(1, 2), "accumulate_grad_batches": rng.choice([1, 1, 2])}

    def run(max_length, ckpt_path, save_at=None, on_mismatch="continue"):
        size = 1 if batching == "quota" else 2
        data = module(max_length, size, sources, on_mismatch=on_mismatch, **options)
        save = SaveAt(save_at, f"{save_at}.ckpt")
        return fit(data, OnTokens(), ckpt_path, callbacks=[save], **limits)

    steps, step, path, lengths = [], 0, None, rng.sample([8, 16, 24, 32], 3)
    for max_length in lengths:
        step += rng.randint(1, 2)
        model = run(max_length, path, step)
        assert model.estimate == model.trainer.global_step
        assert model.lengths[-1] == model.steps[-1]["at"][1] + 1
        steps, path = steps + [each for each in model.steps if each["at"][2] < step], f"{step}.ckpt"
    rest = [each for each in model.steps if each["at"][2] >= step]
    assert run(lengths[-1], path, on_mismatch="error").steps == rest
    steps += rest
    for epoch in range(limits["max_epochs"]):
        own = [each for each in steps if each["at"][0] == epoch]
        assert [each["at"][1] for each in own] == list(range(len(own)))
        assert len(tokens_of(own)) == len(set(tokens_of(own)))
        # Each resume rounds by half a sample, and quotas fill their last batch.
        assert len(tokens_of(own)) == pytest.approx(1920, abs=64 if batching == "quota" else 32)
    if batching != "quota":
        assert len(tokens_of(steps)) == len(set(tokens_of(steps)))
    sizes = [len(each["values"]) for each in steps]
    if ramp_at and 3 in sizes:
        given = list(accumulate((len(tokens_of([each])) for each in steps), initial=0))
        assert given[sizes.index(3)] == pytest.approx(ramp_at + 32, abs=96)
    if not sources["a"].get("streaming"):
        for each in rest[::7]:
            origin = model.trainer.datamodule.origin_at(*each["at"][:2])
            assert list(zip(origin.sources, origin.rows, strict=True)) == each["origin"]
