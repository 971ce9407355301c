"""Steering under a real Trainer. tests/test_steering.py checks the order itself."""

import os
from collections import Counter
from functools import cache, partial
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint

from lightning_sampling import SamplingDataModule, SamplingError
from lightning_sampling.state import agreement

from support.data import Numbers, flat, numbered, rows_of, write_shards
from support.ranks import on_ranks
from support.training import ListLogger, Recorder, SaveEveryBatch, check_every_resume, fit, trainer

ONLY_A, ONLY_B = {"a": 1, "b": 0}, {"a": 0, "b": 1}
RESUMED = "ignore:You're resuming from a checkpoint"
pytestmark = pytest.mark.filterwarnings(RESUMED, "ignore:The mixture changed")


def two(a=None, b=None, **options):
    sources = {"a": {"weight": 1, **(a or {})}, "b": {"weight": 1, **(b or {})}}
    return numbered({"a": 50, "b": 30}, sources, **{"batch_size": 4, "epoch_size": 24} | options)


def with_stream(b=None, c=None, **options):
    if not os.path.exists("shards"):
        write_shards("shards", [9, 14, 11, 8], start=1000)
    stream = {"path": "shards", "streaming": True, "shuffle_buffer": 5, "fields": {"id": "id"}}
    sources = {
        "a": {"dataset": Numbers(50), "weight": 1},
        "b": stream | (b or {"weight": 1}),
        "c": c,
    }
    return SamplingDataModule(sources, **{"batch_size": 4, "epoch_size": 24} | options)


class Steers(Recorder):
    """`calls` has weights by epoch and `batch_idx`."""

    def __init__(self, calls):
        super().__init__()
        self.calls = calls

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        if weights := self.calls.get((self.current_epoch, batch_idx)):
            self.trainer.datamodule.reweight(weights)
        return loss


def rows(steps):
    return [step["origin"] for step in steps]


def names(steps):
    return Counter(name for name, _ in flat(rows(steps)))


def pairs(origin):
    return list(zip(origin.sources, origin.rows, strict=True))


def by_global_step(steps):
    held = {}
    for step in steps:
        held.setdefault(step["at"][2], []).extend(step["origin"])
    return held


def assert_known(data, steps):
    assert {n: pairs(data.origin_at_step(n)) for n in by_global_step(steps)} == by_global_step(
        steps
    )
    assert [pairs(data.origin_at(*step["at"][:2])) for step in steps] == rows(steps)


def recalled(data, path):
    data.load_state_dict(torch.load(path, weights_only=True)["SamplingDataModule"])
    return data


@cache
def unsteered_steps():
    return fit(two({"val_split": 4}), max_epochs=2).steps


@pytest.mark.mostly_slow
@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("hook", "call", "batches_before"),
    [
        ("setup", 1, 0),
        ("on_fit_start", 1, 0),
        ("on_sanity_check_end", 1, 0),
        ("on_train_start", 1, 0),
        ("on_train_epoch_start", 1, 0),
        ("on_train_epoch_start", 2, 6),
        ("on_train_batch_start", 3, 3),
        ("on_before_optimizer_step", 6, 6),
        ("on_train_batch_end", 8, 8),
        ("on_validation_epoch_end", 2, 3),
        ("on_validation_end", 3, 6),
        ("on_train_epoch_end", 1, 6),
    ],
)
def test_a_reweight_starts_with_the_next_batch_from_any_hook(hook, call, batches_before, workers):
    data, calls = two({"val_split": 4}, num_workers=workers), iter(range(1, 99))
    steer = LambdaCallback(**{hook: lambda *_, **__: next(calls) == call and data.reweight(ONLY_B)})
    steps = fit(data, callbacks=[steer], max_epochs=2, val_check_interval=3).steps
    assert rows(steps[:batches_before]) == rows(unsteered_steps()[:batches_before])
    assert names(steps[batches_before:]) == {"b": 4 * (12 - batches_before)}
    assert len(set(rows_of(flat(rows(steps)), "b")[:30])) == min(names(steps)["b"], 30)
    assert data.weights == ONLY_B
    assert_known(data, steps)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "options"),
    [
        (two, {}),
        (two, {"accumulate_grad_batches": 4}),
        (two, {"limit_train_batches": 5}),
        (partial(two, batching="per_source"), {}),
        (with_stream, {}),
        (partial(with_stream, num_workers=2), {}),
    ],
)
def test_every_resume_of_a_run_with_every_kind_of_change(make, options):
    calls = {(0, 1): {"a": 1, "b": 3}, (0, 5): ONLY_A, (1, 2): {"b": 2}}
    schedule, skip = [{"from_step": 2, "weights": {"a": 5}}], [{"at_step": 3, "steps": 2}]
    make = partial(make, schedule=schedule, skip=skip)
    steps = check_every_resume(make, partial(Steers, calls), max_epochs=3, **options)
    if make.func is two:
        assert_known(recalled(make(batch_size=7), f"after-{len(steps)}.ckpt"), steps)


@cache
def unskipped_steps(make, accumulation):
    return fit(make(), max_steps=16, accumulate_grad_batches=accumulation).steps


@pytest.mark.mostly_slow
@pytest.mark.parametrize("accumulation", [1, 2, 4])
@pytest.mark.parametrize(("at", "count"), [(0, 1), (1, 1), (2, 1), (3, 2), (1, 7), (5, 1), (6, 6)])
@pytest.mark.parametrize("make", [two, with_stream])
def test_a_skip_gives_step_n_what_a_later_step_would_have_held(make, at, count, accumulation):
    options = {"accumulate_grad_batches": accumulation}
    whole = [step for step in unskipped_steps(make, accumulation) if step["at"][2] < 9 + count]
    data = make(skip=[{"at_step": at, "steps": count}])
    foreseen = make is two and accumulation == 1 and pairs(data.origin_at_step(at))
    steps = fit(data, max_steps=9, **options).steps
    kept = [step for step in whole if not at <= step["at"][2] < at + count]
    assert rows(steps) == rows(kept)
    assert [step["at"][:2] for step in steps] == [step["at"][:2] for step in kept]
    assert list(by_global_step(steps)) == list(range(9))
    assert foreseen in (False, by_global_step(steps)[at])
    if make is two:
        assert_known(data, steps)


@pytest.mark.slow
def test_a_skip_is_added_on_resume_and_made_once():
    whole = check_every_resume(two)
    skip = [{"at_step": 4, "steps": 3}]
    saver = ModelCheckpoint(".", "skipped", every_n_train_steps=6)
    options = {"enable_checkpointing": True, "callbacks": [saver]}
    steps = fit(two(skip=skip), ckpt_path="after-2.ckpt", max_steps=6, **options).steps
    assert rows(steps) == rows(whole[2:4] + whole[7:9])
    for later in (skip, None):
        steps = fit(two(skip=later), ckpt_path="skipped.ckpt", max_epochs=2).steps
        assert rows(steps) == rows(whole[9:])
    with pytest.raises(SamplingError, match=r"skip\.0: at_step 4 .* at step 5 and made none"):
        fit(two(skip=skip), ckpt_path="after-5.ckpt", max_epochs=2)
    with pytest.raises(SamplingError, match="made one of 3 steps"):
        fit(two(skip=[{"at_step": 4, "steps": 2}]), ckpt_path="skipped.ckpt", max_epochs=2)


@pytest.mark.parametrize("start", [{"from_step": 8}, {"from_sample": 32}])
def test_a_stage_that_is_added_after_the_checkpoint_moves_nothing_before_it(start):
    whole = fit(two(), callbacks=[SaveEveryBatch()], max_epochs=2).steps
    data = two(schedule=[start | {"weights": ONLY_B}])
    steps = fit(data, ckpt_path="after-3.ckpt", max_epochs=3).steps
    assert rows(steps[:5]) == rows(whole[3:8])
    assert names(steps[5:]) == {"b": 40}
    assert len(set(rows_of(flat(rows(whole[:3] + steps)), "b")[:30])) == 30
    assert_known(data, whole[:3] + steps)
    with pytest.raises(SamplingError, match="on_mismatch: continue"):
        fit(two(schedule=[start | {"weights": ONLY_B}]), ckpt_path="after-10.ckpt", max_epochs=3)


@pytest.mark.mostly_slow
@pytest.mark.parametrize("make", [two, with_stream])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_source_is_turned_on_off_and_on_again(make, workers):
    data = make(b={"weight": 0}, num_workers=workers, persistent_workers=bool(workers))
    calls = {(0, 1): ONLY_B, (0, 4): ONLY_A, (1, 1): ONLY_B}
    steps = fit(data, Steers(calls), max_epochs=2).steps
    assert ["".join(names([step])) for step in steps] == list("aabbbaaabbbb")
    assert len(set(flat(step["values"] for step in steps))) == 48


def test_a_stream_that_leaves_the_config_and_comes_back_goes_on():
    given, path = [], None
    without = partial(numbered, {"a": 50}, batch_size=4, epoch_size=24)
    for number, make in enumerate([with_stream, without, with_stream]):
        model = fit(make(on_mismatch="continue"), ckpt_path=path, max_steps=8 * (number + 1))
        model.trainer.save_checkpoint(path := f"{number}.ckpt")
        given += flat(step["values"] for step in model.steps)
    streamed = [value for value in given if value >= 1000]
    assert len(set(streamed)) == len(streamed) == 32
    assert len({value for value in given if value < 1000}) == 50


@pytest.mark.slow
def test_a_model_that_steps_two_optimizers_itself():
    class Manual(Steers):
        def __init__(self):
            super().__init__({(0, 2): {"a": 3}})
            self.automatic_optimization = False

        def configure_optimizers(self):
            return [torch.optim.SGD(layer.parameters(), 0.05) for layer in self.net]

        def training_step(self, batch, batch_idx):
            self.manual_backward(super().training_step(batch, batch_idx))
            for optimizer in self.optimizers():
                optimizer.step()
                optimizer.zero_grad()

    whole = fit(two(), Manual(), max_epochs=2).steps
    make = partial(two, skip=[{"at_step": 8, "steps": 4}])
    steps = check_every_resume(make, Manual)
    assert rows(steps) == rows(whole[:4] + whole[6:])
    at_once = fit(two(skip=[{"at_step": 0, "steps": 4}]), Manual(), max_steps=2).steps
    assert rows(at_once) == rows(whole[2:3])
    data = recalled(make(), "after-10.ckpt")
    assert [pairs(data.origin_at_step(n)) for n in range(20)] == [
        origin for origin in rows(steps) for _ in range(2)
    ]


def test_the_past_is_known_after_a_change_of_batch_size_and_accumulation():
    first = fit(two(), max_steps=4, accumulate_grad_batches=2)
    first.trainer.save_checkpoint("first.ckpt")
    second = fit(two(batch_size=2), ckpt_path="first.ckpt", max_epochs=3)
    second.trainer.save_checkpoint("second.ckpt")
    assert_known(recalled(two(batch_size=5), "second.ckpt"), first.steps + second.steps)
    epochs = Counter(step["at"][0] for step in first.steps + second.steps)
    previews = [second.trainer.datamodule.preview(epoch) for epoch in range(3)]
    assert [preview.steps for preview in previews] == list(epochs.values()) == [6, 10, 12]


def test_a_wrapper_that_reads_ahead_does_not_delay_a_change():
    class Ahead:
        def __init__(self, loader):
            self.loader = loader

        def __len__(self):
            return len(self.loader)

        def __iter__(self):
            held = []
            for batch in self.loader:
                held.append(batch)
                if len(held) > 2:
                    yield held.pop(0)
            yield from held

    class Prefetching(SamplingDataModule):
        def train_dataloader(self):
            return Ahead(super().train_dataloader())

    datasets = {"a": Numbers(50), "b": Numbers(30, 1000)}
    sources = {name: {"dataset": rows, "weight": 1} for name, rows in datasets.items()}
    options = {"batch_size": 4, "epoch_size": 24, "skip": [{"at_step": 7, "steps": 1}]}
    calls = {(0, 1): ONLY_B, (0, 4): ONLY_A}
    steps = fit(Prefetching(sources, **options), Steers(calls), max_epochs=2).steps
    assert steps == fit(two(**options), Steers(calls), max_epochs=2).steps


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({"c": 1}, r"weights.*'?c'?"),
        ({"a": -1}, r"weights\.a: -1"),
        ({"a": float("nan")}, r"weights\.a: nan"),
        ({"a": 0, "b": 0}, "no source a weight|all 0"),
        ({"a": 0}, r"cannot fill an epoch of 24 .*b: 20"),
        ([1, 2], "weights"),
    ],
)
def test_bad_weights_leave_the_run_as_it_was(weights, message):
    class Tries(Recorder):
        def on_train_batch_end(self, *_):
            with pytest.raises(SamplingError, match=message):
                self.trainer.datamodule.reweight(weights)

    make = partial(two, b={"max_samples": 20})
    tried, plain = fit(make(), Tries(), max_epochs=2), fit(make(), max_epochs=2)
    assert tried.steps == plain.steps
    assert tried.trainer.datamodule.state_dict() == plain.trainer.datamodule.state_dict()


@pytest.mark.slow
def test_the_logger_and_the_preview_have_the_real_shares():
    class Shares(ListLogger):
        def log_metrics(self, metrics, step=None):
            self.logged += [(step, metrics["share/b"])] if "share/b" in metrics else []

    data = two(schedule=[{"from_step": 9, "weights": ONLY_A}])
    model = fit(data, Steers({(0, 2): {"b": 3}}), logger=Shares(), max_epochs=2)
    assert model.trainer.logger.logged == list(enumerate([0.5] * 2 + [0.75] * 7 + [0] * 3))
    for epoch in range(2):
        assert data.preview(epoch).counts == names(model.steps[6 * epoch :][:6])
    assert data.preview().plot().axes


def test_steering_is_refused_under_overfit_batches():
    with pytest.raises(SamplingError, match="weights: cannot be used under overfit_batches"):
        fit(two(), Steers({(0, 0): ONLY_A}), overfit_batches=2, max_epochs=1)


def test_another_trainer_that_validates_leaves_the_history():
    data = two({"val_split": 4})
    model = fit(data, Steers({(0, 2): ONLY_B}), max_steps=9)
    trainer().validate(model, datamodule=data, verbose=False)
    assert data.weights == ONLY_B
    assert_known(data, model.steps)


def test_a_skip_that_an_epoch_left_unfinished_is_finished_without_the_config():
    whole, saver = fit(two(), max_epochs=2).steps, ModelCheckpoint(".", "ended")
    options = {"enable_checkpointing": True, "callbacks": [saver], "max_epochs": 1}
    fit(two(skip=[{"at_step": 4, "steps": 5}]), **options)
    assert rows(fit(two(), ckpt_path="ended.ckpt", max_epochs=2).steps) == rows(whole[9:])


class Improves(Recorder):
    def training_step(self, batch, batch_idx):
        self.log("train", -float(self.global_step), on_step=False, on_epoch=True, batch_size=1)
        return super().training_step(batch, batch_idx)

    def validation_step(self, batch, batch_idx):
        self.log("val", -float(self.global_step), batch_size=1)
        self.evaluated.append(self.global_step)


@pytest.mark.parametrize(
    ("steps", "interval", "validated"), [(20, 1.0, [4, 10]), (2, 2, [2, 4, 6, 8, 10])]
)
def test_a_skip_does_not_try_the_patience_of_early_stopping(steps, interval, validated):
    data = two({"val_split": 4}, skip=[{"at_step": 4, "steps": steps}])
    options = {"val_check_interval": interval, "num_sanity_val_steps": 0, "max_steps": 10}
    model = fit(data, Improves(), callbacks=[EarlyStopping("val", patience=1)], **options)
    assert (model.evaluated, len(model.steps)) == (validated, 10)


def test_a_resume_that_skips_the_rest_of_its_epoch_needs_no_training_metric():
    whole = fit(two(), Improves(), max_steps=12).steps
    fit(two(), Improves(), max_steps=4).trainer.save_checkpoint("4.ckpt")
    data, stopper = two(skip=[{"at_step": 4, "steps": 3}]), EarlyStopping("train")
    assert rows(fit(data, Improves(), "4.ckpt", callbacks=[stopper], max_steps=9).steps) == rows(
        whole[7:]
    )


def test_a_first_release_state_whose_steps_are_unknown_keeps_its_batch_size():
    first = fit(two(), limit_train_batches=4, max_steps=10)
    state = first.trainer.datamodule.state_dict()
    del state["history"]
    state["version"] = 1
    data = two(batch_size=3)
    data.load_state_dict(state)
    assert [pairs(data.origin_at(*step["at"][:2])) for step in first.steps] == rows(first.steps)
    list(data.train_dataloader())
    assert [pairs(data.origin_at(*s["at"][:2])) for s in first.steps[:8]] == rows(first.steps[:8])


def _killed(folder):
    os.chdir(folder)

    class Dies(Steers):
        def on_train_batch_end(self, *_):
            if self.global_step == 9:
                torch.save(self.steps, f"steps-{self.global_rank}.pt")
                self.trainer.strategy.barrier()
                os._exit(0)

    saver = ModelCheckpoint(".", "{step}", every_n_train_steps=7)
    options = {"devices": 2, "strategy": "ddp", "enable_checkpointing": True, "max_epochs": 9}
    data = with_stream(batch_size=2, num_workers=2)
    fit(data, Dies({(0, 2): {"a": 3}, (1, 0): {"b": 9}}), callbacks=[saver], **options)


@pytest.mark.slow
def test_two_ranks_with_workers_reweight_are_killed_and_one_goes_on_with_a_new_source():
    with_stream()
    assert on_ranks(2, _killed, os.getcwd()) == [None, None]
    ranks = [torch.load(f"steps-{rank}.pt")[:7] for rank in range(2)]
    before = flat(a["values"] + b["values"] for a, b in zip(*ranks, strict=True))

    data = with_stream(c={"dataset": Numbers(40, 2000), "weight": 8}, on_mismatch="continue")
    with pytest.warns(UserWarning, match="start afresh: sources.c"):
        steps = fit(data, ckpt_path="step=7.ckpt", max_epochs=4).steps
    assert steps[0]["at"] == (1, 1, 7)
    assert names(steps[:5]) == {"a": 3, "b": 9, "c": 8}
    given = before + flat(step["values"] for step in steps)
    for first, size in ((0, 50), (1000, 42), (2000, 40)):
        own = [value for value in given if first <= value < first + 1000][:size]
        assert len(set(own)) == len(own) > 20


def _disagrees(calls):
    agreement._VOTE_TIMEOUT = 1.0
    model = Steers(calls[int(os.environ["RANK"])])
    try:
        trainer(devices=2, strategy="ddp", max_epochs=3).fit(model, datamodule=two(batch_size=1))
    except (SamplingError, RuntimeError) as error:
        Path(f"said-{os.environ['RANK']}").write_text(str(error))
    os._exit(0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({(0, 1): ONLY_B}, "the ranks disagree"),
        ({(0, 2): ONLY_A}, "the ranks disagree"),
        ({}, "was called on rank 0 but not on all"),
    ],
)
def test_ranks_that_disagree_get_an_error(other, message):
    on_ranks(2, _disagrees, [{(0, 1): ONLY_A}, other], timeout=100)
    assert message in Path("said-0").read_text() + Path("said-1").read_text()
