"""The ways in which people use Lightning: namespaces, wrappers, subclasses, seeds and the CLI."""

import os
import queue
import threading
from functools import partial
from pathlib import Path

import lightning.pytorch
import pytest
import pytorch_lightning
import torch
from lightning.pytorch import seed_everything
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, SingleDeviceStrategy
from lightning.pytorch.utilities import CombinedLoader
from omegaconf import OmegaConf
from torch.utils.data import DataLoader

from lightning_sampling import SamplingDataModule, SamplingError, StepMean

from support.data import ROOT, Numbers, flat, ids, order, write_jsonl, write_shards
from support.ranks import on_ranks
from support.training import (
    Evaluator,
    Recorder,
    Recording,
    check_every_resume,
    fit,
    trainer,
    weights,
)

ID = {"id": "id"}


def mixture(module=SamplingDataModule, **options):
    """It needs `shards`."""
    stream = {"path": "set", "streaming": True, "max_samples": 7, "shuffle_buffer": 3, "fields": ID}
    sources = {"a": {"dataset": Numbers(25, 1000), "fraction": 0.4, "val_split": 5}, "s": stream}
    return module(sources, **{"batch_size": 3} | options)


@pytest.fixture(autouse=True)
def shards():
    write_shards("set", [4] * 16)


def rows_follow_origin(steps):
    sized = (
        (value, pair) for s in steps for value, pair in zip(s["values"], s["origin"], strict=True)
    )
    return all(value == 1000 + row for value, (source, row) in sized if source == "a")


class OldRecorder(Recording, pytorch_lightning.LightningModule):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch | {"seen by the model": True}

    def training_step(self, batch, batch_idx):
        assert batch["seen by the model"]
        return super().training_step(batch, batch_idx)


@pytest.mark.slow
def test_the_other_namespace_resumes_exactly_with_our_callbacks():
    steps = check_every_resume(
        mixture, OldRecorder, trainer_class=pytorch_lightning.Trainer, accumulate_grad_batches=2
    )
    assert steps == fit(mixture(), max_epochs=2, accumulate_grad_batches=2).steps

    def trained(namespace, model):
        scheduler = namespace.callbacks.GradientAccumulationScheduler({0: 2})
        callbacks = [StepMean(lambda batch: len(batch["id"])), scheduler]
        running = trainer(namespace.Trainer, callbacks=callbacks, max_epochs=1)
        running.fit(model, mixture())
        running.validate(model, mixture(), verbose=False)
        return weights(model)

    assert trained(pytorch_lightning, OldRecorder()) == trained(lightning.pytorch, Recorder())


def test_the_models_hooks_run_where_the_namespaces_differ_in_version(monkeypatch):
    def of_another_version(self, batch, dataloader_idx):
        return batch

    hooks = pytorch_lightning.core.hooks.DataHooks
    monkeypatch.setattr(hooks, "on_after_batch_transfer", of_another_version)
    model = fit(mixture(), OldRecorder(), trainer_class=pytorch_lightning.Trainer, max_steps=1)
    assert len(model.steps) == 1

    class Doubling(SamplingDataModule):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return {"id": 2 * super().on_after_batch_transfer(batch, dataloader_idx)["id"]}

    doubled = fit(mixture(Doubling), max_steps=1).steps[0]["values"]
    assert doubled == [2 * value for value in model.steps[0]["values"]]


class ReadAhead:
    """As torch_xla's MpDeviceLoader: it has no sampler, and `iter` starts a thread."""

    def __init__(self, loader):
        self._loader = loader

    def __len__(self):
        return len(self._loader)

    def __iter__(self):
        batches = queue.Queue(8)

        def read():
            for batch in self._loader:
                batches.put(batch)
            batches.put(None)

        threading.Thread(target=read, daemon=True).start()
        return iter(batches.get, None)


class LikeXla:
    def process_dataloader(self, dataloader):
        wrapper = ReadAhead(dataloader)
        wrapper.dataset, wrapper.batch_sampler = dataloader.dataset, dataloader.batch_sampler
        return wrapper


class OneDeviceLikeXla(LikeXla, SingleDeviceStrategy):
    pass


class RanksLikeXla(LikeXla, DDPStrategy):
    pass


class Prefetching(SamplingDataModule):
    def train_dataloader(self):
        return ReadAhead(super().train_dataloader())


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"limit_train_batches": 3, "val_check_interval": 2}])
def test_a_strategy_that_reads_ahead(options):
    steps = check_every_resume(mixture, strategy=OneDeviceLikeXla, **options)
    plain, ahead = (
        fit(mixture(), max_epochs=2, strategy=s, **options) for s in ("auto", OneDeviceLikeXla())
    )
    assert steps == plain.steps and rows_follow_origin(steps)
    assert ahead.evaluated == plain.evaluated != []


@pytest.mark.slow
def test_a_subclass_that_reads_ahead():
    assert check_every_resume(partial(mixture, Prefetching)) == fit(mixture(), max_epochs=2).steps


def read_ahead_on_a_rank():
    make = partial(mixture, num_workers=1)
    strategy = partial(RanksLikeXla, process_group_backend="gloo")
    steps = check_every_resume(make, strategy=strategy, devices=2)
    return steps == fit(make(), max_epochs=2, strategy="ddp", devices=2).steps


@pytest.mark.slow
def test_reading_ahead_on_two_ranks_with_workers_and_lanes():
    assert on_ranks(2, read_ahead_on_a_rank) == [True, True]


class LikeDeepSpeed(SingleDeviceStrategy):
    """It asks for a loader early, with DeepSpeedStrategy's own code, and restores late."""

    restore_checkpoint_after_setup = True

    def setup(self, trainer):
        assert DeepSpeedStrategy._auto_select_batch_size(self) == 3
        super().setup(trainer)


@pytest.mark.slow
def test_a_strategy_that_looks_up_the_batch_size():
    assert check_every_resume(mixture, strategy=LikeDeepSpeed) == fit(mixture(), max_epochs=2).steps


class Forgetful(SamplingDataModule):
    def prepare_data(self):
        pass

    def setup(self, stage):
        self.mine = stage

    def state_dict(self):
        return {"mine": 1}

    def load_state_dict(self, state_dict):
        assert state_dict == {"mine": 1}


def forgetful_on_a_rank():
    return len(check_every_resume(partial(mixture, Forgetful), strategy=lambda: "ddp", devices=2))


@pytest.mark.slow
def test_a_subclass_that_does_not_call_super():
    assert check_every_resume(partial(mixture, Forgetful)) == fit(mixture(), max_epochs=2).steps


@pytest.mark.slow
def test_a_subclass_that_does_not_call_super_on_two_ranks():
    assert on_ranks(2, forgetful_on_a_rank) == [6, 6]


class Keyed(Recorder):
    def training_step(self, batch, batch_idx):
        return super().training_step(batch["ours"], batch_idx)


@pytest.mark.slow
@pytest.mark.parametrize("combine", [dict, partial(CombinedLoader, mode="min_size")])
def test_our_loader_in_a_collection(combine):
    def module(**others):
        class Combining(SamplingDataModule):
            def train_dataloader(self):
                return combine({"ours": super().train_dataloader(), **others})

        return mixture(Combining, num_workers=0)

    options = {"limit_val_batches": 0}
    steps = check_every_resume(module, Keyed, **options)
    assert fit(module(other=DataLoader(range(5))), Keyed(), max_epochs=2, **options).steps == steps


@pytest.mark.slow
def test_loader_options_can_be_set():
    data = mixture()
    data.num_workers, data.prefetch_factor, data.persistent_workers = 2, 3, False
    data.drop_last, data.pin_memory, data.batch_size = True, True, 4
    for loader in (data.val_dataloader(), data.train_dataloader()):
        assert (loader.num_workers, loader.prefetch_factor, loader.pin_memory) == (2, 3, True)
    assert len(loader) == data.preview().steps == 3 and not loader.persistent_workers
    data.pin_memory = False
    assert order(data) == order(mixture(num_workers=2, drop_last=True, batch_size=4))
    assert data.state_dict()["streams"]["s"]["lanes"] == 2
    data.num_workers = 0
    with pytest.raises(SamplingError, match="prefetch_factor: 3 needs workers"):
        data.train_dataloader()


def test_another_option_that_is_set_is_an_error():
    data = mixture(seed=3)
    data.seed, data.shuffle = 3, False
    with pytest.raises(SamplingError, match="data.shuffle is False, but only the constructor"):
        data.train_dataloader()


def test_a_seed_that_is_set_before_the_first_loader_takes_effect():
    data, given = (
        SamplingDataModule({"a": range(9)}, 9),
        SamplingDataModule({"a": range(9)}, 9, seed=5),
    )
    data.preview()
    data.seed = 5
    assert (
        next(iter(data.train_dataloader())).tolist()
        == next(iter(given.train_dataloader())).tolist()
    )
    with pytest.raises(SamplingError, match="data.seed: 6 comes too late"):
        data.seed = 6


def saved(data, **options):
    fit(data, max_steps=1, **options).trainer.save_checkpoint("a.ckpt")
    return "a.ckpt"


@pytest.mark.parametrize("form", [dict, OmegaConf.create])
def test_load_from_checkpoint_with_plain_options(form):
    first = {"path": Path("set"), "fraction": 0.25, "fields": ID, "filter": "builtins.bool"}
    second = {"dataset": {"_target_": "support.data.Numbers", "size": 9}, "val_split": 2}
    seed_everything(5, verbose=False)
    data = SamplingDataModule(form({"a": first, "key": second}), 2, seed="global")
    data.batch_size = 5
    path = saved(data)
    del os.environ["PL_GLOBAL_SEED"]
    assert torch.load(path, weights_only=True)[SamplingDataModule.CHECKPOINT_HYPER_PARAMS_KEY]
    loaded = SamplingDataModule.load_from_checkpoint(path)
    assert loaded.batch_size == 5 and order(loaded) == order(data)
    assert SamplingDataModule.load_from_checkpoint(path, batch_size=7).batch_size == 7


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    ("options", "lacking"),
    [
        ({"sources": {"a": Numbers(4)}}, "sources.a,"),
        ({"sources": {"a": [{"id": 1, "text": "Open5esame"}]}}, "sources.a,"),
        ({"sources": {"a": {"path": "set", "filter": lambda row: True}}}, "sources.a.filter,"),
        (
            {"sources": {"a": {"path": "set", "load": {"storage_options": {"key": "Open5esame"}}}}},
            "key,",
        ),
        ({"collate_fn": lambda rows: {"id": torch.ones(1)}}, "collate_fn,"),
    ],
)
def test_load_from_checkpoint_says_what_to_pass(options, lacking):
    path = saved(SamplingDataModule(**{"sources": {"a": "set"}} | options))
    assert b"Open5esame" not in Path(path).read_bytes()
    with pytest.raises(SamplingError, match=f"{lacking} since .* Pass {min(options)}=... to"):
        SamplingDataModule.load_from_checkpoint(path)
    assert SamplingDataModule.load_from_checkpoint(path, **options).source_names == ["a"]


def test_load_from_a_checkpoint_without_options():
    class Fixed(SamplingDataModule):
        def __init__(self, size=4, **options):
            super().__init__({"a": Numbers(size)}, **options)

    assert Fixed.load_from_checkpoint(saved(Fixed())).preview().counts == {"a": 4}
    with pytest.raises(SamplingError, match="holds no options of this module. Pass sources="):
        SamplingDataModule.load_from_checkpoint("a.ckpt")


class Predictor(Recorder):
    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        return batch["id"].tolist()


def test_predicting_a_bare_file_takes_one_error():
    path = write_jsonl("a.jsonl", [{"id": number} for number in range(5)])
    with pytest.raises(SamplingError, match="predict needs.* predict_split: train beside split"):
        trainer().predict(Predictor(), SamplingDataModule({"a": path}))
    sources = {"a": {"path": path, "split": None}, "b": {"dataset": Numbers(3, 5), "split": None}}
    data = SamplingDataModule(sources | {"c": {"dataset": Numbers(9), "val_split": 2}}, 2)
    assert flat(trainer().predict(Predictor(), data)) == list(range(8))
    with pytest.raises(SamplingError, match="give it test_split: train beside split: null"):
        trainer().test(Evaluator(["a"]), data)
    data = SamplingDataModule({"a": {"path": path, "split": None, "test_split": "train"}})
    assert ids(data.test_dataloader()) == list(range(5))


def predict_on_a_rank(namespace, strategy, size, options):
    namespace = {"old": pytorch_lightning, "new": lightning.pytorch}[namespace]
    base = OldRecorder if namespace is pytorch_lightning else Recorder
    written = {"batch": [], "epoch": []}

    class Writer(namespace.callbacks.BasePredictionWriter):
        def write_on_batch_end(self, trainer, module, prediction, batch_indices, *_):
            written["batch"] += zip(batch_indices, prediction, strict=True)

        def write_on_epoch_end(self, trainer, module, predictions, batch_indices):
            written["epoch"] += zip(flat(flat(batch_indices)), flat(predictions), strict=True)

    model = type("Model", (base,), {"predict_step": Predictor.predict_step})()
    sources = {"a": {"dataset": Numbers(size), "split": None}}
    sources["b"] = {"dataset": Numbers(1, size), "split": None}
    ranks = {"devices": 2} if strategy == "ddp" else {}
    running = trainer(
        namespace.Trainer, callbacks=[Writer("batch_and_epoch")], strategy=strategy, **ranks
    )
    running.predict(model, SamplingDataModule(sources, 2, **options))
    assert written["batch"] == written["epoch"]
    return written["batch"]


@pytest.mark.parametrize(
    ("namespace", "strategy", "options"),
    [("new", "auto", {}), ("old", "auto", {"num_workers": 1}), ("new", OneDeviceLikeXla(), {})],
)
def test_a_prediction_writer_gets_its_indices(namespace, strategy, options):
    assert predict_on_a_rank(namespace, strategy, 6, options) == [(n, n) for n in range(7)]


@pytest.mark.slow
def test_predictions_of_two_ranks_go_back_in_order_by_their_indices():
    written = flat(on_ranks(2, predict_on_a_rank, "new", "ddp", 7, {"batching": "per_source"}))
    assert sorted(written) == [(n, n) for n in range(8)]


@pytest.mark.parametrize("precision", ["bf16-true", "16-true"])
def test_step_mean_in_16_bits_gives_the_gradient_of_32(precision):
    class Mean(lightning.pytorch.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(()))

        def training_step(self, batch):
            return self.weight * batch["id"].to(self.weight).mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1)

    data = SamplingDataModule({"a": Numbers(7)}, 5, shuffle=False)
    callbacks = [StepMean(lambda batch: torch.tensor(len(batch["id"])))]
    options = {"max_steps": 1, "accumulate_grad_batches": 2, "precision": precision}
    assert weights(fit(data, Mean(), callbacks=callbacks, **options)) == pytest.approx([-3], 0.01)


def cli(*arguments, monkeypatch):
    monkeypatch.setattr("sys.argv", ["main.py"])
    data = {"sources": {"a": {"path": "set", "val_split": 4, "fields": ID}}, "batch_size": 5}
    quiet = {"accelerator": "cpu", "enable_progress_bar": False, "max_epochs": 1}
    OmegaConf.save({"data": data | {"seed": "global"}, "trainer": quiet}, "c.yaml")
    arguments = ["fit", "--config=c.yaml", *arguments]
    return LightningCLI(Recorder, SamplingDataModule, args=arguments, save_config_callback=None)


@pytest.mark.slow
def test_lightning_cli(monkeypatch):
    whole = cli("--seed_everything=3", monkeypatch=monkeypatch)
    assert len(whole.model.steps) == 12 and "seed 3" in str(whole.datamodule.preview())
    loaded = SamplingDataModule.load_from_checkpoint(
        whole.trainer.checkpoint_callback.best_model_path
    )
    assert order(loaded) == order(whole.datamodule)
    part = cli("--data.sources.a={path: set, fraction: 0.25}", monkeypatch=monkeypatch)
    assert part.datamodule.preview().counts == {"a": 16}


@pytest.mark.parametrize("subclass", [False, True])
def test_lightning_cli_merges_an_override_at_any_depth(subclass, monkeypatch):
    write_shards("other", [30], start=500)
    a = {"path": "set", "fraction": 0.5, "test_split": 10, "fields": {"x": "id", "y": "id"}}
    data = {"sources": {"a": a, "b": "set"}, "batching": "per_source"}
    if subclass:
        data = {"class_path": "lightning_sampling.SamplingDataModule", "init_args": data}
    OmegaConf.save({"data": data}, "c.yaml")
    monkeypatch.setattr("sys.argv", ["main.py"])
    overrides = ["a.path=other", "a.fields.y=text", "a.load.format=jsonl", "b.max_samples=3"]
    flag = "--data.init_args.sources" if subclass else "--data.sources"
    arguments = ["--config=c.yaml", *(f"{flag}.{override}" for override in overrides)]
    made = LightningCLI(
        Recorder, SamplingDataModule, args=arguments, run=False, subclass_mode_data=subclass
    )
    assert made.datamodule.preview().counts == {"a": 10, "b": 3}
    batch = next(iter(made.datamodule.test_dataloader()))
    assert batch["x"] >= 500 and batch["y"][0].startswith("row")
    saved = OmegaConf.create(made.parser.dump(made.config)).data
    assert saved.get("init_args", saved).sources.a.fraction == 0.5


def run_example(text):
    exec(text, {"__name__": "example"})


@pytest.mark.slow
def test_the_manuals_writer_on_three_ranks():
    page = (ROOT / "docs/evaluation.md").read_text()
    on_ranks(
        3, run_example, page.partition("## Predictions")[2].split("```python")[1].split("```")[0]
    )
    assert torch.load("predictions.pt") == [number**2 for number in range(7)]


def other_namespace_on_a_rank():
    options = {"trainer_class": pytorch_lightning.Trainer, "devices": 2}
    return len(check_every_resume(mixture, OldRecorder, lambda: "ddp", **options))


@pytest.mark.slow
def test_the_other_namespace_on_two_ranks():
    assert on_ranks(2, other_namespace_on_a_rank) == [6, 6]
