"""A resume first does what the checkpoint left to do, or stops where it cannot be exact."""

import pytest
import torch
import torchmetrics
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, OnExceptionCheckpoint
from test_hazards import Shorter, Unsized
from test_metrics import AllLogger
from test_resume import edit_checkpoint, mixture, origins
from test_setups import Keyed
from torch.utils.data import DataLoader

from lightning_sampling import SamplingDataModule, SamplingError

from support.data import Numbers, batches, numbered
from support.ranks import on_ranks
from support.training import Recorder, fit, trainer, weights

HOOKS = "on_train_batch_end", "on_validation_epoch_end", "on_validation_end", "on_train_epoch_end"


class Eventful(Recorder):
    """It notes its hooks, reweights in each, and has plateau schedulers on what it logs."""

    def __init__(self, reweights=True):
        super().__init__()
        self.events, self.reweights = [], reweights
        self.logged, self.by_hand = torchmetrics.MeanMetric(), torchmetrics.CatMetric()
        self.in_validation = torchmetrics.SumMetric()

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau
        watched = [("val", "epoch"), ("ids_epoch", "epoch"), ("ids_step", "step")]
        return [optimizer], [
            {"scheduler": plateau(optimizer, factor=0.8, patience=0)}
            | {"monitor": name, "interval": interval, "strict": name != "val"}
            for name, interval in watched
        ]

    def training_step(self, batch, batch_idx):
        ids = batch["id"].float()
        self.log("ids", ids.mean(), on_epoch=True, sync_dist=True)
        self.logged.update(ids), self.by_hand.update(ids)
        self.log("logged", self.logged, on_step=False, on_epoch=True)
        self.events.append(("batch", self.current_epoch, batch["id"].tolist()))
        return super().training_step(batch, batch_idx)

    def validation_step(self, batch):
        self.in_validation.update(len(batch["id"]))
        self.log("val", 1.0), self.log("rows", self.in_validation)

    def note(self, hook, weight, *more):
        self.events.append((hook, self.current_epoch, self.global_step, *more))
        if self.reweights:
            self.trainer.datamodule.reweight({"a": weight + self.global_step % 3, "b": 4})

    def on_train_batch_end(self, *_):
        self.note("batch end", 1)

    def on_validation_end(self):
        self.note("validation", 5, float(self.trainer.callback_metrics["rows"]))

    def on_train_epoch_end(self):
        self.note("epoch end", 9, sorted(self.by_hand.compute().tolist()))
        self.by_hand.reset()


class SaveInEachHook(Callback):
    def __init__(self):
        self.saved = []
        for hook in HOOKS:
            setattr(self, hook, self.save)

    def save(self, trainer, model, *_):
        trainer.save_checkpoint(path := f"{len(self.saved)}.ckpt")
        self.saved.append((path, len(model.events)))


def epoch_logs(model):
    return [entry for entry in model.trainer.logger.logged if entry[1] in ("ids_epoch", "logged")]


def check_resumes(module, options, every=1):
    def run(*callbacks, path=None):
        data = numbered({"a": 11, "b": 8}, {"a": {"val_split": 3}}, **{"batch_size": 4} | module)
        extra = {"callbacks": list(callbacks), "logger": AllLogger(), "num_sanity_val_steps": 0}
        return fit(data, Eventful(), path, **options, **extra)

    whole = run(saver := SaveInEachHook())
    assert whole.events == run().events
    for path, seen in saver.saved[::every]:
        resumed = run(path=path)
        assert resumed.events == whole.events[seen:], path
        assert weights(resumed) == weights(whole), path
        logs = [pytest.approx(entry) for entry in epoch_logs(resumed)]
        assert logs == epoch_logs(whole)[len(epoch_logs(whole)) - len(logs) :], path


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "options"),
    [
        ({}, {"max_epochs": 2}),
        ({"batching": "per_source"}, {"max_epochs": 2, "val_check_interval": 2}),
        ({}, {"max_steps": 8, "val_check_interval": 3, "check_val_every_n_epoch": None}),
        ({"batch_size": 8}, {"max_epochs": 4, "check_val_every_n_epoch": 2}),
    ],
    ids=str,
)
def test_a_resume_from_any_hook_has_the_rest_of_the_unbroken_run(module, options):
    check_resumes(module, options)


@pytest.mark.slow
def test_a_resume_from_any_hook_is_exact_on_two_ranks():
    on_ranks(2, check_resumes, {"batch_size": 2}, {"max_epochs": 2, "devices": 2}, 2)


@pytest.mark.mostly_slow
@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize(
    ("hook", "call"),
    [
        ("on_train_epoch_start", 2),
        ("on_train_batch_start", 10),
        ("on_before_backward", 10),
        ("on_validation_batch_start", 2),
        ("on_train_epoch_end", 2),
    ],
)
def test_a_resume_after_an_exception_ends_as_the_unbroken_run(hook, call, accumulation):
    def run(*callbacks, path=None):
        model, options = Eventful(), {"accumulate_grad_batches": accumulation, "max_epochs": 3}
        options |= {"callbacks": list(callbacks), "enable_checkpointing": bool(callbacks)}
        return fit(mixture(), model, path, num_sanity_val_steps=0, **options)

    failing, calls = Callback(), iter(range(1, 99))
    setattr(failing, hook, lambda *_: 1 / (next(calls) - call))
    with pytest.raises(ZeroDivisionError):
        run(failing, OnExceptionCheckpoint(".", "stop"))
    whole, resumed = run(), run(path="stop.ckpt")
    assert resumed.events == whole.events[-len(resumed.events) :]
    assert weights(resumed) == weights(whole)


def test_the_models_hook_runs_once_and_before_model_checkpoint_saves():
    def run(path=None, callbacks=()):
        options = {"callbacks": list(callbacks), "enable_checkpointing": bool(callbacks)}
        return fit(mixture(), Eventful(), path, max_steps=5, num_sanity_val_steps=0, **options)

    whole = run(callbacks=[ModelCheckpoint(".", "{step}", every_n_train_steps=2, save_top_k=-1)])
    assert whole.events == run().events
    assert run("step=2.ckpt").events == whole.events[4:]
    assert "on_train_batch_end" not in vars(whole) and "save_checkpoint" not in vars(whole.trainer)


def test_early_stopping_sees_each_validation_once_under_accumulation():
    def run(path=None):
        saver = ModelCheckpoint(".", "{step}", save_top_k=-1, save_on_train_epoch_end=False)
        callbacks = [EarlyStopping("val", patience=4), saver]
        options = {"accumulate_grad_batches": 3, "val_check_interval": 2, "max_epochs": 9}
        options |= {"callbacks": callbacks, "enable_checkpointing": True, "num_sanity_val_steps": 0}
        model = fit(mixture(), Eventful(reweights=False), path, **options)
        return [event for event in model.events if event[0] == "validation"]

    whole = run()
    assert len(whole) == 5 and run("step=1.ckpt") == whole[2:]


def test_an_epoch_that_max_steps_cut_short_is_reported_whole_on_another_layout():
    def run(batch_size, path=None, **options):
        model = Eventful(reweights=False)
        return fit(mixture(batch_size=batch_size), model, path, logger=AllLogger(), **options)

    whole, first = run(4, max_epochs=1), run(4, max_steps=2)
    first.trainer.save_checkpoint("stop.ckpt")
    resumed = run(7, "stop.ckpt", max_epochs=1)
    assert resumed.events[-1][3] == whole.events[-1][3]
    for name in ("ids_epoch", "logged"):
        expected = whole.trainer.callback_metrics[name]
        assert resumed.trainer.callback_metrics[name] == pytest.approx(expected)


def test_an_epoch_whose_rest_is_too_short_on_the_new_layout_still_ends():
    fit(mixture(), max_steps=5).trainer.save_checkpoint("stop.ckpt")
    data, model = mixture(drop_last=True), Recorder()
    model.on_train_epoch_end = lambda: model.evaluated.append("end")
    fit(data, model, "stop.ckpt", max_epochs=1, num_sanity_val_steps=0)
    assert not model.steps and len(model.evaluated) == 2 and model.evaluated[-1] == "end"


def test_a_checkpoint_without_our_state_is_refused_unless_on_mismatch_accepts_it():
    edit_checkpoint(lambda saved: saved.pop("SamplingDataModule"))
    with pytest.raises(SamplingError, match="no lightning_sampling state.* on_mismatch: continue"):
        fit(mixture(), ckpt_path="stop.ckpt", max_epochs=3)
    for choice in ("continue", "next_epoch"):
        with pytest.warns(match="no lightning_sampling state"):
            model = fit(mixture(on_mismatch=choice), ckpt_path="stop.ckpt", max_epochs=3)
        assert origins(model)[-6:] == batches(mixture(), epoch=2)
    assert origins(model)[:6] == batches(mixture(), epoch=1) and len(model.steps) == 12


class Plain(Recorder):
    def training_step(self, batch, batch_idx):
        self.steps.append(batch["id"].tolist())
        return self(batch)


def test_a_resume_with_a_bare_loader_is_refused():
    def run(path=None, steps=4, **module):
        running = trainer(max_steps=steps, limit_val_batches=0)
        running.fit(model := Plain(), mixture(**module).train_dataloader(), ckpt_path=path)
        return model

    run(steps=2).trainer.save_checkpoint("stop.ckpt")
    with pytest.raises(SamplingError, match="Pass the module as datamodule=, or set on_mismatch"):
        run("stop.ckpt")
    with pytest.warns(match="given a loader and not the module"):
        assert len(run("stop.ckpt", on_mismatch="continue").steps) == 2


@pytest.mark.parametrize("wrap", [Unsized, Shorter, lambda loader: (batch for batch in loader)])
def test_a_resume_from_or_under_a_wrapper_that_cannot_be_followed_is_refused(wrap):
    class Wrapping(SamplingDataModule):
        def train_dataloader(self):
            return wrap(super().train_dataloader())

    for saving, resuming in ((Wrapping, SamplingDataModule), (SamplingDataModule, Wrapping)):
        fit(saving({"a": Numbers(20)}), max_steps=1).trainer.save_checkpoint("stop.ckpt")
        with pytest.raises(SamplingError, match="cannot be followed.* on_mismatch: continue"):
            fit(resuming({"a": Numbers(20)}), ckpt_path="stop.ckpt", max_steps=2)
        data = resuming({"a": Numbers(20)}, on_mismatch="continue")
        assert len(fit(data, ckpt_path="stop.ckpt", max_steps=2).steps) == 1


class Resumable(DataLoader):
    def state_dict(self):
        return {"mine": 1}

    def load_state_dict(self, state):
        self.loaded = state


@pytest.mark.slow
def test_another_loader_keeps_its_own_state_and_ours_may_not_be_cycled():
    def run(length, path=None, **options):
        class Two(SamplingDataModule):
            def train_dataloader(self):
                return {"ours": super().train_dataloader(), "other": other}

        other = Resumable(range(length))
        model = fit(Two({"a": Numbers(6)}), Keyed(), path, **options)
        model.trainer.save_checkpoint("next.ckpt")
        return model.steps, getattr(other, "loaded", None)

    whole, _ = run(6, max_steps=5)
    run(6, max_steps=2)
    assert run(6, "next.ckpt", max_steps=5) == (whole[2:], {"mine": 1})
    run(9, max_steps=7)
    with pytest.raises(SamplingError, match="is cycled in mid-epoch"):
        run(9, "next.ckpt", max_steps=9)
    whole, _ = run(9, max_epochs=2)
    run(9, max_epochs=1)
    assert run(9, "next.ckpt", max_epochs=2)[0] == whole[9:]
