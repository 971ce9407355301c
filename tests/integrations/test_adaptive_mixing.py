"""Under a real Trainer, with a model that reports a known loss curve for each source."""

import json
import math
import os
from collections import Counter

import lightning.pytorch
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint, OnExceptionCheckpoint
from torch.utils.data import DataLoader

from lightning_sampling import AdaptiveMixing, Origin, SamplingDataModule, SamplingError
from lightning_sampling.state import ranks

from support.data import Numbers, flat, rows_of, write_shards
from support.ranks import fsdp2, on_ranks
from support.training import Recording, SaveEveryBatch, fit, trainer, weights

pytestmark = pytest.mark.filterwarnings("error:AdaptiveMixing")

NAMES = "fast", "noise", "slow"


def known_loss(name, row, step):
    scale = {"fast": 8, "slow": 2}.get(name.partition("_")[0], 0)
    return 1 + scale * ((step + 1) ** -0.5 + row % 7 / 1000)


class Learning(Recording):
    def __init__(self, loss=known_loss, **options):
        super().__init__()
        self.loss, self.shares = loss, []
        self.adaptive = AdaptiveMixing(**{"every_n_steps": 2, "warmup_steps": 1} | options)

    def configure_callbacks(self):
        return self.adaptive

    def report(self, loss):
        origin = self.trainer.datamodule.origin
        pairs = zip(origin.sources, origin.rows, strict=True)
        losses = torch.tensor([loss(*pair, self.global_step) for pair in pairs])
        self.adaptive.update(losses, origin, torch.tensor(origin.rows) % 3 + 1)

    def training_step(self, batch, batch_idx):
        self.shares.append(self.trainer.datamodule.weights)
        if self.loss:
            self.report(self.loss)
        return super().training_step(batch, batch_idx)

    def validation_step(self, batch, batch_idx):
        self.report(lambda *_: 1000.0)

    def outcome(self):
        return self.adaptive.state_dict(), self.trainer.datamodule.weights, weights(self)

    def drawn(self, since=0):
        return flat(step["origin"] for step in self.steps[since:])


class Learner(Learning, lightning.pytorch.LightningModule):
    pass


class OldLearner(Learning, pytorch_lightning.LightningModule):
    pass


def mixture(changes=None, names=NAMES, **options):
    sources = {
        name: {"dataset": Numbers(900, 1000 * number), "weight": 1} | (changes or {}).get(name, {})
        for number, name in enumerate(names)
    }
    return SamplingDataModule(sources, **{"batch_size": 6, "epoch_size": 102} | options)


def learn(data, ckpt_path=None, model=None, **options):
    return fit(data, model or Learner(), ckpt_path, **{"max_steps": 40} | options)


def is_ranked(shares):
    return shares["fast"] > shares["slow"] > shares["noise"] > 0


def check_draws_follow_shares(model, slack):
    counts = Counter(name for name, _ in model.drawn())
    for name in model.shares[0]:
        steps = zip(model.steps, model.shares, strict=True)
        due = sum(len(step["origin"]) * shares[name] for step, shares in steps)
        assert counts[name] == pytest.approx(due, abs=slack), name


def check_resumes(make_data, make_model=Learner, steps=(3, 12, 17), **options):
    every = ModelCheckpoint(".", "{step}", every_n_train_steps=1, save_top_k=-1)
    options = {"max_steps": 24} | options
    whole = learn(
        make_data(), None, make_model(), callbacks=[every], enable_checkpointing=True, **options
    )
    assert whole.shares[-1] != whole.shares[0]
    for step in steps:
        resumed = learn(make_data(), f"step={step}.ckpt", make_model(), **options)
        assert resumed.steps == [each for each in whole.steps if each["at"][2] >= step]
        assert resumed.outcome() == whole.outcome()
    return whole


@pytest.mark.slow
def test_weight_moves_to_the_falling_losses_under_either_trainer():
    model, old = learn(mixture()), OldLearner()
    trainer(pytorch_lightning.Trainer, max_steps=40, logger=False).fit(old, datamodule=mixture())
    assert old.steps == model.steps and old.outcome() == model.outcome()
    changes = [step for step in range(1, 40) if model.shares[step] != model.shares[step - 1]]
    assert changes == list(range(11, 40, 2))
    assert is_ranked(model.shares[-1]) and model.shares[-1]["noise"] < 0.1
    check_draws_follow_shares(model, slack=5)
    assert len(set(model.drawn())) == 240


@pytest.mark.slow
@pytest.mark.parametrize(
    ("data", "options"),
    [
        ({}, {}),
        ({"num_workers": 2}, {"accumulate_grad_batches": 3}),
        ({"batching": "per_source"}, {}),
        ({"schedule": [{"from_step": 15, "weights": {"noise": 2}}]}, {"limit_train_batches": 13}),
        ({"skip": [{"at_step": 14, "steps": 4}]}, {}),
    ],
    ids=["plain", "accumulation", "per_source", "schedule", "skip"],
)
def test_a_resume_equals_the_unbroken_run(data, options):
    check_resumes(lambda: mixture(**data), **options)


@pytest.mark.slow
def test_a_checkpoint_from_an_earlier_callback_or_inside_an_accumulation():
    saver, options = SaveEveryBatch(), {"max_steps": 16, "accumulate_grad_batches": 2}
    whole = learn(mixture(), callbacks=[saver], **options)
    for path, _ in saver.saved[19:24]:
        assert learn(mixture(), path, **options).outcome() == whole.outcome()


def test_a_resume_under_manual_optimization():
    class Manual(Learner):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.manual_backward(super().training_step(batch, batch_idx))
            self.optimizers().step(), self.optimizers().zero_grad()

    saver = SaveEveryBatch()
    whole = learn(mixture(), model=Manual(), callbacks=[saver], max_steps=20)
    resumed = learn(mixture(), "after-13.ckpt", Manual(), max_steps=20)
    assert resumed.outcome() == whole.outcome() and is_ranked(whole.shares[-1])


@pytest.mark.slow
def test_a_second_fit_goes_on_and_a_new_trainer_starts_afresh():
    whole, data = learn(mixture(), max_steps=24), mixture()
    model = learn(data, max_steps=14)
    model.trainer.fit_loop.epoch_loop.max_steps = 24
    model.trainer.fit(model, datamodule=data)
    assert model.outcome()[:2] == whole.outcome()[:2]
    assert learn(mixture(), model=model, max_steps=24).outcome()[:2] == whole.outcome()[:2]


def test_validation_is_left_out_and_an_earlier_checkpoint_does_not_take_the_state_back():
    def data():
        return mixture({"fast": {"val_split": 6}})

    model = learn(data(), val_check_interval=3, callbacks=[SaveEveryBatch()], max_steps=16)
    state = learn(data(), limit_val_batches=0, max_steps=16).adaptive.state_dict()
    model.trainer.validate(model, datamodule=data(), ckpt_path="after-4.ckpt", verbose=False)
    assert model.adaptive.state_dict() == state


@pytest.mark.slow
def test_the_state_is_plain_and_stops_growing():
    model = learn(mixture(), model=Learner(every_n_steps=1), max_steps=200)
    model.trainer.save_checkpoint("last.ckpt")
    state = torch.load("last.ckpt", weights_only=True)["callbacks"]["AdaptiveMixing"]
    assert json.loads(json.dumps(state)) == state == model.adaptive.state_dict()
    assert max(map(len, state["curves"].values())) == 128


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_losses_that_are_not_finite_are_left_out_with_a_warning(bad):
    def loss(name, row, step):
        is_bad = step < 3 or name == "slow" or not row % 5
        return bad if is_bad else known_loss(name, row, step)

    with pytest.warns(UserWarning, match="not finite, of .*slow"):
        shares = learn(mixture(), model=Learner(loss)).shares[-1]
    assert is_ranked(shares) and shares["slow"] == pytest.approx(1 / 3, abs=0.01)


@pytest.mark.slow
def test_fillers_and_entries_without_weight_are_left_out():
    class Padded(Learner):
        def report(self, loss):
            super().report(loss)
            origin = Origin(["fast", "noise"], [0, 0], [True, False])
            self.adaptive.update(torch.tensor([9.0, math.nan]), origin, torch.tensor([1, 0]))

    assert learn(mixture(), model=Padded()).outcome() == learn(mixture()).outcome()


@pytest.mark.slow
def test_the_stand_ins_of_excluded_rows_are_left_out():
    model = learn(mixture({"slow": {"exclude": list(range(1, 900))}}))
    assert (
        len(model.adaptive.state_dict()["curves"]["slow"])
        <= 1
        < len(rows_of(model.drawn(), "slow"))
    )


def test_a_source_of_weight_0_stays_off():
    model = learn(mixture({"fast_off": {"weight": 0}}, (*NAMES, "fast_off")))
    assert is_ranked(model.shares[-1]) and not rows_of(model.drawn(), "fast_off")


@pytest.mark.parametrize("by", ["schedule", "reweight"])
def test_a_weight_that_the_user_sets_holds_and_is_adapted_from(by):
    def steer(trainer, *_):
        if by == "reweight" and trainer.global_step == 21:
            trainer.datamodule.reweight(stage)

    stage = {"noise": 2, "slow": 0, "fast_late": 1}
    schedule = [{"from_step": 21, "weights": stage}] if by == "schedule" else None
    data = mixture({"fast_late": {"weight": 0}}, (*NAMES, "fast_late"), schedule=schedule)
    model = learn(data, callbacks=[LambdaCallback(on_train_batch_end=steer)], max_steps=50)
    then, last = model.shares[21], model.shares[-1]
    assert then["noise"] == pytest.approx(2 * then["fast_late"])
    assert last["noise"] < then["noise"] / 3 and last["fast_late"] > then["fast_late"]
    assert not rows_of(model.drawn(since=21), "slow")


def test_a_ceiling_holds_in_every_epoch():
    model = learn(mixture({"fast": {"max_samples": 40}}), max_steps=51)
    steps = [model.steps[begin : begin + 17] for begin in (0, 17, 34)]
    counts = [len(rows_of(flat(step["origin"] for step in epoch), "fast")) for epoch in steps]
    assert max(counts) <= 40 and model.shares[-1]["fast"] == 40 / 102
    assert model.shares[-1]["slow"] > 2 * model.shares[-1]["noise"]


def test_ceilings_that_settle_every_count_are_pointed_out():
    data = mixture(dict.fromkeys(NAMES, {"max_samples": 34, "weight": None}), epoch_size=None)
    with pytest.raises(SamplingError, match="no effect, because fraction and max_samples"):
        learn(data, max_steps=14)


@pytest.mark.mostly_slow
@pytest.mark.parametrize("temperature", [None, 2, 0.01])
def test_without_weights_the_run_starts_from_the_shares_of_the_sizes(temperature):
    sizes = zip(NAMES, (2000, 2000, 1999), strict=True)
    changes = {name: {"weight": None, "dataset": Numbers(size)} for name, size in sizes}
    shares = learn(mixture(changes, temperature=temperature)).shares
    assert shares[11] == pytest.approx(shares[0], abs=0.07) and is_ranked(shares[-1])


@pytest.mark.slow
def test_two_hundred_sources():
    names = [f"{kind}_{number}" for kind in ("fast", "noise") for number in range(100)]
    data = mixture(names=names, batch_size=100, epoch_size=50_000)
    model = learn(data, max_steps=60)
    fast, noise = ([model.shares[-1][name] for name in half] for half in (names[:100], names[100:]))
    assert min(fast) > 2 * max(noise) and min(noise) > 0.1 / 200
    check_draws_follow_shares(model, slack=15)


@pytest.mark.slow
def test_under_per_source_the_batches_follow_the_shares():
    model = learn(mixture(batching="per_source", epoch_size=600), max_steps=200)
    assert all(len({name for name, _ in step["origin"]}) == 1 for step in model.steps)
    assert is_ranked(model.shares[-1])
    check_draws_follow_shares(model, slack=60)


@pytest.mark.slow
def test_a_resume_with_a_new_a_changed_and_a_removed_source():
    before = learn(mixture(names=(*NAMES, "noise_old")), max_steps=24)
    before.trainer.save_checkpoint("stop.ckpt")
    changed = {"noise": {"dataset": Numbers(500)}}
    data = mixture(changed, (*NAMES, "fast_new"), on_mismatch="continue")
    with pytest.warns(UserWarning, match="The mixture changed"):
        model = learn(data, "stop.ckpt", max_steps=50)
    first, then = model.shares[0], before.outcome()[1]
    assert first["fast"] / first["slow"] == pytest.approx(then["fast"] / then["slow"])
    curves = model.adaptive.state_dict()["curves"]
    is_old = {name: curve[0][1] <= 24 * 6 for name, curve in curves.items()}
    assert is_old == {"fast": True, "slow": True, "noise": False, "fast_new": False}
    assert model.shares[-1]["fast_new"] > first["fast_new"] > model.shares[-1]["noise"]


def test_the_callback_can_be_added_at_a_resume():
    fit(mixture(), max_steps=20).trainer.save_checkpoint("stop.ckpt")
    assert is_ranked(learn(mixture(), "stop.ckpt", max_steps=50).shares[-1])


@pytest.mark.slow
def test_a_reweighted_stream_resumes_and_repeats_no_row():
    paths = write_shards("web", [200, 200])
    stream = {"dataset": None, "path": paths, "streaming": True, "fields": {"id": "id"}}
    model = check_resumes(lambda: mixture({"fast": stream}, num_workers=2))
    values = flat(step["values"] for step in model.steps)
    streamed = [value for value in values if value < 1000]
    assert is_ranked(model.shares[-1]) and len(set(streamed)) == len(streamed) > 24 * 2


@pytest.mark.parametrize(("packing", "weigh_by"), [("best_fit", "samples"), ("none", "tokens")])
def test_language_model_samples(packing, weigh_by):
    def data():
        texts = {
            name: {"dataset": [{"text": name[0] * (size + n % 3)} for n in range(400)]}
            for name, size in zip(NAMES, (12, 3, 6), strict=True)
        }
        lm = {"tokenizer": "bytes", "max_length": 16, "packing": packing}
        return mixture(texts, lm=lm, weigh_by=weigh_by)

    shares = check_resumes(data, steps=[12]).shares
    assert shares[11] == pytest.approx(dict.fromkeys(NAMES, 1 / 3), abs=0.07)
    assert is_ranked(shares[-1])


def test_what_the_callback_cannot_work_with_is_refused():
    with pytest.raises(SamplingError, match="AdaptiveMixing.every_n_steps: 0 is too small"):
        AdaptiveMixing(every_n_steps=0)
    with pytest.raises(SamplingError, match="not among a Trainer's callbacks"):
        AdaptiveMixing().update(torch.ones(1), Origin(["fast"], [0], [False]))
    with pytest.raises(SamplingError, match=r"no loss .* update\(losses, origin\) in training_s"):
        learn(mixture(), model=Learner(loss=None))
    with pytest.raises(SamplingError, match="has only sources.fast"):
        learn(mixture(names=["fast"]))
    with pytest.raises(SamplingError, match="AdaptiveMixing: .* overfit_batches"):
        learn(mixture(), overfit_batches=2)
    with pytest.raises(SamplingError, match="Pass a SamplingDataModule"):
        trainer(max_steps=1).fit(Learner(), DataLoader(Numbers(4)))


@pytest.mark.parametrize(
    ("losses", "source", "message"),
    [(torch.tensor(1.0), "fast", "reduction='none'"), (torch.ones(1), "web", "not train on web")],
)
def test_losses_that_do_not_fit_are_refused(losses, source, message):
    model = Learner()
    model.report = lambda _: model.adaptive.update(losses, Origin([source], [0], [False]))
    with pytest.raises(SamplingError, match=message):
        learn(mixture(), model=model)


@pytest.mark.parametrize(("loss", "fix"), [(known_loss, "Lower those"), (None, "Call its update")])
def test_a_run_that_ends_before_any_reweight_says_why(loss, fix):
    with pytest.warns(UserWarning, match=f"changed no weight in 5 steps.*{fix}"):
        learn(mixture(), model=Learner(loss, every_n_steps=100, warmup_steps=0), max_steps=5)


def on_two_ranks(ckpt_path=None, fails_at=None, sharded=False):
    def loss(name, row, step):
        if step == fails_at and not model.global_rank:
            raise ZeroDivisionError
        return known_loss(name, row, step)

    model, strategy = Learner(loss), fsdp2() if sharded else "ddp"
    options = {"devices": 2, "strategy": strategy, "accumulate_grad_batches": 2, "max_steps": 24}
    if fails_at:
        ranks._FAILURE_TIMEOUT = 1.0
        options |= {
            "callbacks": [OnExceptionCheckpoint(".", "failed")],
            "enable_checkpointing": True,
        }
    try:
        learn(mixture(batch_size=3), ckpt_path, model, **options)
    except (ZeroDivisionError, RuntimeError):
        if model.global_step != fails_at:
            raise
        os._exit(0)  # As a failed rank does, which releases the other from its collective.
    return model.shares, model.outcome()


@pytest.mark.slow
def test_two_ranks_agree_to_the_bit_also_after_one_has_saved_alone():
    (shares, outcome), other = on_ranks(2, on_two_ranks, timeout=90)
    assert (shares, outcome) == other and is_ranked(shares[-1])
    alone = learn(mixture(), accumulate_grad_batches=2, max_steps=24)
    assert outcome[1] == pytest.approx(alone.outcome()[1])

    assert on_ranks(2, on_two_ranks, None, 14, timeout=90) == [None, None]
    assert torch.load("failed.ckpt", weights_only=True)["global_step"] == 14
    for later, resumed in on_ranks(2, on_two_ranks, "failed.ckpt", timeout=90):
        assert resumed == outcome and later == shares[-len(later) :] != shares


@pytest.mark.slow
def test_two_sharded_ranks_agree():
    first, second = on_ranks(2, on_two_ranks, None, None, True, timeout=90)
    assert first == second and is_ranked(first[0][-1])


def test_sources_in_a_group_get_the_shares_that_they_would_outside_it():
    def loss(name, row, step):
        return known_loss(name.rpartition("/")[2], 0, step)

    def shares(data):
        weights = learn(data, model=Learner(loss)).trainer.datamodule.weights
        return {name.rpartition("/")[2]: share for name, share in weights.items()}

    fast, noise, slow = ({"dataset": Numbers(900, 1000 * n), "weight": 1} for n in range(3))
    sources = {"g": {"sources": {"fast": fast, "noise": noise}, "weight": 2}, "slow": slow}
    grouped = shares(SamplingDataModule(sources, batch_size=6, epoch_size=102))
    assert grouped["fast"] > 0.4 > grouped["noise"]
    assert grouped == pytest.approx(shares(mixture()), abs=0.01)
