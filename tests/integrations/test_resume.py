import copy
import json
import random
import shutil
from collections import Counter

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback, seed_everything
from lightning.pytorch.callbacks import GradientAccumulationScheduler, ModelCheckpoint
from lightning.pytorch.tuner import Tuner

from benchmarks import resume_matrix
from lightning_sampling import SamplingDataModule, SamplingError

from support.data import (
    ROOT,
    Numbers,
    batches,
    drawn,
    flat,
    numbered,
    rows_of,
    write_jsonl,
    write_shards,
)
from support.training import Recorder, check_every_resume, fit, trainer, weights

SCHEDULE = {
    "epoch_size": 18,
    "schedule": [{"from_sample": 23, "weights": {"a": 1, "b": 4}}],
}


def mixture(**module):
    options = {"a": {"val_split": 3}, "b": {}}
    return numbered({"a": 16, "b": 9}, options, **{"batch_size": 4} | module)


def stop_after(steps, data=None, **options):
    model = fit(data or mixture(), max_steps=steps, **options)
    model.trainer.save_checkpoint("stop.ckpt")
    return model


def origins(model):
    return [step["origin"] for step in model.steps]


@pytest.mark.slow
@pytest.mark.parametrize("scenario", resume_matrix.SCENARIOS[::5], ids=str)
def test_every_kind_of_checkpoint_resumes_exactly(scenario):
    assert resume_matrix.is_exact(scenario, resume_matrix.ours)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "options"),
    [
        ({}, {}),
        ({"num_workers": 2, "persistent_workers": True}, {"limit_val_batches": 0}),
        ({}, {"accumulate_grad_batches": 4, "val_check_interval": 3}),
        ({}, {"limit_train_batches": 3, "accumulate_grad_batches": 2, "max_epochs": 3}),
        ({}, {"limit_train_batches": 0.7, "val_check_interval": 0.5}),
        (
            {},
            {
                "max_epochs": None,
                "max_steps": 9,
                "check_val_every_n_epoch": None,
                "val_check_interval": 4,
            },
        ),
        ({"drop_last": True}, {"reload_dataloaders_every_n_epochs": 1}),
        (SCHEDULE, {"max_epochs": 3}),
        ({"batching": "per_source"}, {}),
        ({"batching": "per_source", **SCHEDULE}, {"max_epochs": 3}),
    ],
    ids=str,
)
def test_a_resume_is_exact_at_every_step(module, options):
    steps = check_every_resume(
        lambda: mixture(**module), lambda: Recorder(scheduled=True), **options
    )
    if not {"limit_train_batches", "max_steps"} & set(options):
        epochs = range(options.get("max_epochs", 2))
        assert [step["origin"] for step in steps] == flat(
            batches(mixture(**module), e) for e in epochs
        )


def test_a_resume_follows_an_accumulation_schedule():
    def run(**options):
        return fit(mixture(), callbacks=[GradientAccumulationScheduler({0: 3})], **options)

    run(max_steps=1).trainer.save_checkpoint("stop.ckpt")
    assert weights(run(max_epochs=2, ckpt_path="stop.ckpt")) == weights(run(max_epochs=2))


@pytest.mark.slow
def test_epoch_schedulers_step_as_in_an_unbroken_run():
    class Decaying(Recorder):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]

    check_every_resume(mixture, Decaying)


@pytest.mark.slow
def test_manual_optimization_resumes_from_its_last_step():
    class Manual(Recorder):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.manual_backward(super().training_step(batch, batch_idx))
            if batch_idx % 2:
                self.optimizers().step()
                self.optimizers().zero_grad()

    check_every_resume(mixture, Manual)


def test_chained_resumes_with_changing_batch_sizes_lose_nothing():
    for batching in ("mixed", "per_source"):
        seen, path = [], None
        for steps, size in ((1, 4), (3, 3), (4, 3), (5, 5), (99, 2)):
            data = mixture(batch_size=size, batching=batching)
            model = fit(data, ckpt_path=path, max_steps=steps, max_epochs=1)
            model.trainer.save_checkpoint(path := "stop.ckpt")
            seen += flat(origins(model))
        assert sorted(seen) == sorted(flat(batches(mixture())))


def test_a_second_fit_goes_on_with_the_rest_of_the_epoch():
    data, model, runner = mixture(), Recorder(), trainer(max_steps=4, max_epochs=2)
    runner.fit(model, datamodule=data)
    runner.fit_loop.epoch_loop.max_steps = 8
    runner.fit(model, datamodule=data)
    runner.fit_loop.epoch_loop.max_steps = -1
    runner.fit(model, datamodule=data)
    whole = fit(mixture(), max_epochs=2)
    assert model.steps == whole.steps and runner.logger.logged == whole.trainer.logger.logged


def test_a_new_trainer_starts_afresh_even_after_validating_a_checkpoint():
    data = mixture()
    first = stop_after(3, data)
    runner = trainer(max_steps=3)
    runner.validate(Recorder(), datamodule=data, ckpt_path="stop.ckpt", verbose=False)
    runner.fit(model := Recorder(), datamodule=data)
    assert model.steps == first.steps


def test_a_peek_at_the_loader_does_not_disturb_the_position():
    class Peeking(Recorder):
        def on_train_batch_start(self, *_):
            next(iter(self.trainer.datamodule.train_dataloader()))

        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            self.steps[-1]["origin"] = None
            return loss

    check_every_resume(mixture, Peeking, max_epochs=1)


def test_no_consumed_row_is_read_again():
    class Watched(Numbers):
        reads = Counter()

        def __getitem__(self, index):
            self.reads[index] += 1
            return super().__getitem__(index)

    stop_after(3, SamplingDataModule({"a": Watched(40)}, 4))
    fit(SamplingDataModule({"a": Watched(40)}, 4), ckpt_path="stop.ckpt", max_epochs=1)
    assert Watched.reads == Counter(range(40))


def noisy(row):
    return {"id": row["id"] + random.random() + np.random.rand() + torch.rand(1).item()}


@pytest.mark.slow
def test_a_transform_draws_the_same_numbers_on_any_layout_and_after_a_resume():
    def make(**module):
        return SamplingDataModule(
            {"a": {"dataset": Numbers(6), "fraction": 2, "transform": noisy}}, **module
        )

    steps = check_every_resume(lambda: make(batch_size=4))
    values = flat(step["values"] for step in steps)
    assert len(set(values)) == 24
    halves = [make(batch_size=2, num_workers=2).train_dataloader(rank, 2) for rank in (0, 1)]
    assert (
        flat(a["id"].tolist() + b["id"].tolist() for a, b in zip(*halves, strict=True))
        == values[:12]
    )


def test_a_transform_leaves_the_generators_alone():
    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    before = states()
    list(SamplingDataModule({"a": {"dataset": Numbers(6), "transform": noisy}}).train_dataloader())
    assert states() == before


def test_the_state_is_small_and_plain():
    stop_after(2)
    state = torch.load("stop.ckpt", weights_only=True)["SamplingDataModule"]
    assert (state["version"], state["epoch"], state["position"]) == (3, 0, 8)
    assert json.loads(json.dumps(state)) == state
    assert len(state.pop("data")) < 600 and len(json.dumps(state)) < 1500


def version_1_mixture(seed=5):
    """Part of the fixture's format: it may not change either."""
    write_shards("shards", [9, 4, 13, 6, 11])
    sources = {
        "sized": {"dataset": [{"text": "ab" * (n % 9 + 1)} for n in range(40)], "val_split": 4},
        "stream": {
            "path": "shards",
            "streaming": True,
            "max_samples": 12,
            "fields": {"text": "text"},
        },
    }
    lm = {"tokenizer": "bytes", "max_length": 32, "packing": "best_fit"}
    return SamplingDataModule(sources, batch_size=3, seed=seed, lm=lm)


@pytest.mark.parametrize("seed", [5, None])
def test_a_version_1_checkpoint_still_opens(seed):
    """Written by `stop_after(3, version_1_mixture())`; the steps are an unbroken run's rest."""
    expected = json.loads((ROOT / "tests/fixtures/version_1.json").read_text())
    seed_everything(42, verbose=False)
    model = fit(
        version_1_mixture(seed), ckpt_path=ROOT / "tests/fixtures/version_1.ckpt", max_epochs=2
    )
    assert json.loads(json.dumps(model.steps)) == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: mixture(seed=1), "seed was 0, now 1"),
        (lambda: mixture(split_seed=1), "split_seed was 0, now 1.*sources.a: other rows"),
        (
            lambda: numbered({"a": 17, "b": 9}, {"a": {"val_split": 3}}),
            "sources.a.rows was 16, now 17",
        ),
        (
            lambda: numbered({"a": 16}, {"a": {"val_split": 3}}),
            "sources.b: is no longer trained on",
        ),
        (
            lambda: numbered({"a": 16, "b": 9}, {"a": {"val_split": 3}, "b": {"fraction": 0.5}}),
            "sources.b.fraction was None, now 0.5",
        ),
    ],
)
def test_a_changed_mixture_is_refused_before_training(change, message):
    stop_after(2)
    with pytest.raises(SamplingError, match=f"{message}.*on_mismatch: next_epoch"):
        fit(change(), model := Recorder(), "stop.ckpt", max_epochs=2)
    assert not model.steps


@pytest.mark.parametrize("steps", [2, 6])
def test_next_epoch_goes_on_under_the_new_mixture(steps):
    before = stop_after(steps)
    with pytest.warns(match="seed was 0, now 1.*epoch 1"):
        model = fit(mixture(seed=1, on_mismatch="next_epoch"), ckpt_path="stop.ckpt", max_epochs=2)
    rows = rows_of(flat(origins(before) + origins(model)), "a")
    assert len(set(rows[:13])) == 13 and len(set(rows[13:])) == len(rows) - 13
    assert steps < 6 or origins(model) == batches(mixture(seed=1), epoch=1)
    assert model.steps[0]["at"] == (1, 0, steps)


def test_moved_files_and_a_renamed_class_are_no_change():
    class Renamed(SamplingDataModule):
        pass

    write_jsonl("old.jsonl", [{"id": n} for n in range(10)])
    before = stop_after(2, SamplingDataModule({"a": "old.jsonl"}, 2))
    shutil.move("old.jsonl", "new.jsonl")
    after = fit(Renamed({"a": "new.jsonl"}, 2), ckpt_path="stop.ckpt", max_epochs=1)
    assert origins(before) + origins(after) == batches(Renamed({"a": "new.jsonl"}, 2))


def edit_checkpoint(edit):
    stop_after(2)
    checkpoint = torch.load("stop.ckpt")
    edit(checkpoint)
    torch.save(checkpoint, "stop.ckpt")


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda saved: saved["SamplingDataModule"].update(version=4), "version 4.*Upgrade"),
        (
            lambda saved: saved["loops"]["fit_loop"].pop("epoch_progress"),
            "not laid out as expected",
        ),
    ],
)
def test_an_unknown_format_is_an_error(edit, message):
    edit_checkpoint(edit)
    with pytest.raises(SamplingError, match=message):
        fit(mixture(), ckpt_path="stop.ckpt", max_epochs=2)


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
def test_a_plain_loop_resumes_at_every_step(workers):
    def loop(first_epoch, state=None):
        data = mixture(num_workers=workers)
        data.setup("fit")
        loader = data.train_dataloader()
        if state:
            loader.load_state_dict(state)
        for epoch in range(first_epoch, 2):
            loader.sampler.set_epoch(epoch)
            for batch in loader:
                yield epoch, batch["id"].tolist(), copy.deepcopy(loader.state_dict())

    whole = list(loop(0))
    for done, (epoch, _, state) in enumerate(whole, start=1):
        assert list(loop(epoch, state)) == whole[done:]


def test_fabric_reseeds_and_resumes():
    from lightning.fabric import Fabric

    def loader_of(data):
        return Fabric(accelerator="cpu").setup_dataloaders(data.train_dataloader())

    data, again = mixture(), mixture()
    loader = loader_of(data)
    assert [drawn(data, loader) for _ in range(2)] == [batches(mixture(), e) for e in (0, 1)]
    next(iter(loader))
    resumed = loader_of(again)
    resumed.load_state_dict(loader.state_dict())
    assert drawn(again, resumed) == batches(mixture(), 2)[1:]
    assert drawn(again, resumed) == batches(mixture(), 3)
    resumed.sampler.set_epoch(7)
    assert drawn(again, resumed) == batches(mixture(), 7)


@pytest.mark.slow
def test_the_tuner_leaves_training_at_its_start():
    data, model, runner = mixture(), Recorder(), trainer(max_epochs=2)
    model.lr = 0.1
    Tuner(runner).lr_find(model, datamodule=data, num_training=8, update_attr=False)
    size = Tuner(runner).scale_batch_size(model, datamodule=data, max_trials=3)
    model.steps.clear()
    runner.fit(model, datamodule=data)
    assert size == data.batch_size > 4
    assert model.steps[0]["at"] == (0, 0, 0)
    assert origins(model) == flat(batches(mixture(batch_size=size), e) for e in (0, 1))


def test_fast_dev_run_and_overfit_batches_take_the_first_batches():
    assert origins(fit(mixture(), fast_dev_run=2)) == batches(mixture())[:2]
    assert origins(fit(mixture(), overfit_batches=2, max_epochs=3)) == batches(mixture())[:2] * 3


def test_an_early_stop_resumes_where_it_stopped():
    class Stop(Callback):
        def on_train_batch_end(self, trainer, *_):
            trainer.should_stop = trainer.global_step == 8

    first = fit(mixture(), callbacks=[Stop()], max_epochs=2)
    first.trainer.save_checkpoint("stop.ckpt")
    rest = fit(mixture(), ckpt_path="stop.ckpt", max_epochs=2)
    assert first.steps + rest.steps == fit(mixture(), max_epochs=2).steps


@pytest.mark.slow
def test_a_look_at_the_trainers_own_loader_uses_nothing_up():
    class Looking(Recorder):
        def look(self, *_):
            next(iter(self.trainer.train_dataloader))

        on_train_start = on_train_epoch_start = on_train_epoch_end = on_before_backward = look

    def make():
        stream = {"path": "set", "streaming": True, "max_samples": 7, "fields": {"id": "id"}}
        return SamplingDataModule({"a": Numbers(9, 1000), "s": stream}, 4)

    write_shards("set", [20])
    assert check_every_resume(make, Looking) == fit(make(), max_epochs=2).steps


def test_taking_the_persistent_workers_of_a_loader_in_use_is_an_error():
    loader = mixture(num_workers=1, persistent_workers=True).train_dataloader()
    with pytest.raises(SamplingError, match="iterated again while in use"):
        for _ in loader:
            next(iter(loader))


def test_the_position_outlives_another_module_on_the_same_trainer():
    whole, model = fit(mixture(), max_epochs=2), stop_after(8)
    runner = model.trainer
    runner.validate(model, datamodule=mixture(), verbose=False)
    runner.save_checkpoint("stop.ckpt")
    assert fit(mixture(), ckpt_path="stop.ckpt", max_epochs=2).steps == whole.steps[8:]
    runner.fit_loop.epoch_loop.max_steps = 12
    runner.fit(model, datamodule=mixture())
    assert model.steps == whole.steps


def test_the_modules_own_state_moves_its_loaders():
    used, fresh = mixture(), mixture()
    state = stop_after(2).trainer.datamodule.state_dict()
    fit(used, max_epochs=2)
    loader = fresh.train_dataloader()
    used.load_state_dict(state), fresh.load_state_dict(state)
    next(iter(loader))
    assert drawn(used, used.train_dataloader()) == drawn(fresh, loader) == batches(mixture())[2:]
    assert used.state_dict()["epoch"] == fresh.state_dict()["epoch"] == 1


@pytest.mark.slow
def test_load_from_checkpoint_does_not_resume():
    stop_after(2, SamplingDataModule({"a": Numbers(8)}))
    data = SamplingDataModule.load_from_checkpoint("stop.ckpt", sources={"a": Numbers(8)})
    assert len(fit(data, max_epochs=1).steps) == 8


@pytest.mark.parametrize("batching", ["mixed", "per_source"])
def test_origin_at_follows_a_resume_with_another_batch_size(batching):
    stop_after(1, mixture(batch_size=3, batching=batching))
    for step in fit(data := mixture(batching=batching), ckpt_path="stop.ckpt", max_epochs=1).steps:
        assert data.origin_at(0, step["at"][1]).rows == [row for _, row in step["origin"]]


def test_estimated_stepping_batches_counts_uneven_epochs():
    model = Recorder(scheduled=True)
    fit(mixture(batching="per_source", **SCHEDULE), model, max_epochs=3)
    assert model.trainer.estimated_stepping_batches == model.trainer.global_step


@pytest.mark.slow
def test_a_plateau_scheduler_makes_the_step_that_followed_the_checkpoint():
    class Stalling(Recorder):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
            return [optimizer], [{"scheduler": scheduler, "monitor": "step_seen"}]

    saver = ModelCheckpoint(".", "{epoch}", save_top_k=-1)
    whole = fit(mixture(), Stalling(), max_epochs=4, callbacks=[saver], enable_checkpointing=True)
    fit(mixture(), Stalling(), max_epochs=2).trainer.save_checkpoint("after.ckpt")
    assert whole.trainer.optimizers[0].param_groups[0]["lr"] < 1e-4
    for path in ("epoch=0.ckpt", "epoch=1.ckpt", "after.ckpt"):
        assert weights(fit(mixture(), Stalling(), path, max_epochs=4)) == weights(whole)


def streamed(module=SamplingDataModule):
    write_shards("set", [40])
    stream = {"path": "set", "streaming": True, "max_samples": 6, "fields": {"id": "id"}}
    return module({"s": stream}, 2)


def test_setup_may_be_called_again_during_a_fit():
    class Eager(SamplingDataModule):
        def train_dataloader(self):
            self.setup("fit")
            return super().train_dataloader()

    steps = check_every_resume(lambda: streamed(Eager), reload_dataloaders_every_n_epochs=1)
    assert steps == fit(streamed(), max_epochs=2).steps


def test_overfit_batches_repeats_a_streams_first_batches():
    first, *later = origins(fit(streamed(), overfit_batches=1, max_epochs=3))
    assert later == [first, first]


def test_each_trainer_keeps_its_position_in_a_shared_module():
    data = mixture()
    first = fit(data, max_steps=1)
    fit(data, max_steps=4)
    first.trainer.validate(first, datamodule=data, verbose=False)
    assert data.state_dict()["position"] == 4


def test_a_step_may_fetch_its_own_batch_and_then_look_at_the_loader():
    class Fetching(Recorder):
        def training_step(self, dataloader_iter):
            batch, *_ = next(dataloader_iter)
            if self.global_step:
                next(iter(self.trainer.train_dataloader))
            return self(batch)

    fit(data := mixture(), Fetching(), max_steps=2, limit_val_batches=0)
    assert data.state_dict()["position"] == 8


def test_a_copy_of_the_module_has_its_own_position():
    data = mixture()
    other = copy.copy(data)
    next(iter(data.train_dataloader()))
    other.train_dataloader()
    assert (data.state_dict()["position"], other.state_dict()["position"]) == (4, 0)
