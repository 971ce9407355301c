"""Where the seed comes from when the config gives none."""

import json
import os

import pytest
import torch
from hydra import compose, initialize_config_dir
from hydra.utils import instantiate
from lightning import Fabric, seed_everything
from test_setups import LikeDeepSpeed

from lightning_sampling import SamplingDataModule, SamplingError

from support.data import ROOT, Numbers, flat, ids, write_shards
from support.ranks import on_ranks
from support.training import Recorder, fit


@pytest.fixture(autouse=True)
def shards():
    write_shards("set", [4] * 16)


def noisy(row):
    return {"id": row["id"] * 1000 + int(torch.randint(1000, ()))}


def mixture(**module):
    stream = {"path": "set", "streaming": True, "max_samples": 8, "fields": {"id": "id"}}
    sources = {"a": {"dataset": Numbers(15), "transform": noisy, "val_split": 3}, "s": stream}
    return SamplingDataModule(sources, **{"batch_size": 2} | module)


def packed(**module):
    sources = {"a": {"path": "set", "max_samples": 20}}
    lm = {"tokenizer": "bytes", "max_length": 32, "packing": "best_fit"}
    return SamplingDataModule(sources, 4, lm=lm, **module)


def values(model):
    return flat(step["values"] for step in model.steps)


@pytest.mark.parametrize("option", [None, "global"])
def test_a_sweep_over_seed_everything_has_other_batches_and_the_same_hold_outs(option):
    shared, looped, seen = mixture(seed=option), mixture(seed=option), []
    for seed in (7, 8):
        made_before = mixture(seed=option)
        seed_everything(seed, verbose=False)
        seen.append(ids(mixture(seed=seed).train_dataloader()))
        assert ids(mixture(seed=option).train_dataloader()) == seen[-1]
        assert str(made_before.preview()).splitlines()[0].endswith(f"seed {seed}")
        assert ids(looped.train_dataloader()) == values(fit(shared, max_epochs=1)) == seen[-1]
        assert ids(shared.val_dataloader()) == ids(mixture(seed=0).val_dataloader())
    assert seen[0] != seen[1]


def test_without_seed_everything_the_seed_is_0_and_a_number_always_wins():
    expected = ids(mixture(seed=0).train_dataloader())
    early = mixture()
    assert ids(early.train_dataloader()) == expected
    with pytest.raises(SamplingError, match="seed_everything, which has not been called"):
        mixture(seed="global").preview()
    seed_everything(5, verbose=False)
    assert ids(mixture(seed=0).train_dataloader()) == expected
    assert values(fit(early, max_epochs=1)) == ids(mixture(seed=5).train_dataloader())


@pytest.mark.mostly_slow
@pytest.mark.parametrize("make", [mixture, packed])
@pytest.mark.parametrize("strategy", [lambda: "auto", LikeDeepSpeed])
def test_a_resume_takes_the_checkpoints_seed(make, strategy):
    def run(path=None, **options):
        return fit(make(batch_size=3) if make is mixture else make(), Recorder(), path, **options)

    seed_everything(3, verbose=False)
    whole = run(max_epochs=2)
    run(max_steps=3).trainer.save_checkpoint("a.ckpt")
    seed_everything(4, verbose=False)
    resumed = run("a.ckpt", max_epochs=2, strategy=strategy() if make is mixture else "auto")
    assert resumed.steps == whole.steps[3:]
    resumed.trainer.save_checkpoint("b.ckpt")
    assert torch.load("b.ckpt")["datamodule_hyper_parameters"]["seed"] == 3
    with pytest.raises(SamplingError, match="seed was 3, now 4"):
        fit(make(seed=4), ckpt_path="a.ckpt", max_epochs=2)


def test_a_run_keeps_its_seed_when_the_module_is_used_under_another():
    seed_everything(3, verbose=False)
    first = fit(data := mixture(), max_steps=2)
    seed_everything(4, verbose=False)
    data.train_dataloader()
    assert data.state_dict()["mixture"]["seed"] == 3
    assert fit(data, max_steps=2).steps != first.steps
    first.trainer.save_checkpoint("a.ckpt")
    whole = fit(mixture(seed=3), max_epochs=1)
    assert first.steps + fit(mixture(), ckpt_path="a.ckpt", max_epochs=1).steps == whole.steps


@pytest.mark.parametrize("workers", [0, 2])
def test_a_loader_takes_its_states_seed(workers):
    loader = mixture(seed=3, num_workers=workers).train_dataloader()
    next(batches := iter(loader))
    state = json.loads(json.dumps(loader.state_dict()))
    rest, second = ids(batches), ids(loader)
    seed_everything(4, verbose=False)
    data = mixture(num_workers=workers)
    next(iter(resumed := data.train_dataloader()))
    resumed.load_state_dict(state)
    assert (ids(resumed), ids(resumed)) == (rest, second)
    assert str(data.preview()).splitlines()[0].endswith("seed 3")


def seeded_apart():
    rank = int(os.environ["RANK"])
    data = mixture()
    seed_everything(42 + rank, verbose=False)
    fitted = values(fit(data, max_epochs=1, devices=2, strategy="ddp"))
    Fabric(accelerator="cpu", devices=2, strategy="ddp").launch()
    plain = ids((data := mixture()).train_dataloader())
    if rank:
        data.train_dataloader()  # One rank may look at a loader alone.
    return fitted, plain, ids(mixture(seed=42).train_dataloader())


@pytest.mark.slow
def test_the_first_ranks_seed_counts():
    for fitted, plain, expected in on_ranks(2, seeded_apart, timeout=60):
        assert fitted == plain == expected


def test_the_shipped_config_follows_seed_everything():
    with initialize_config_dir(str(ROOT / "conf"), version_base="1.3"):
        config = compose("config", ["data=sampling", "+data.sources.a.path=set"])
    seed_everything(9, verbose=False)
    assert str(instantiate(config.data).preview()).splitlines()[0].endswith("seed 9")
