"""Set-ups that would lose, repeat or misname rows unannounced."""

import time

import pytest
from lightning import Fabric, seed_everything
from test_setups import Prefetching, ReadAhead

from lightning_sampling import SamplingDataModule, SamplingError

from support.data import Numbers, ids
from support.ranks import on_ranks
from support.training import Recorder, fit


@pytest.fixture(autouse=True)
def unseeded(monkeypatch):
    for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):
        monkeypatch.setenv(name, "0"), monkeypatch.delenv(name)


def seeded(apart):
    fabric = Fabric(accelerator="cpu", devices=2, strategy="ddp")
    fabric.launch(), seed_everything(1 + apart * fabric.global_rank)
    try:
        return ids(SamplingDataModule({"a": Numbers(20)}, 2, seed="global").train_dataloader())
    except SamplingError as error:
        return str(error)


@pytest.mark.slow
def test_ranks_seeded_apart():
    assert sorted(sum(on_ranks(2, seeded, 0), [])) == list(range(20))
    assert "on another" in str(on_ranks(2, seeded, 1))


def test_a_sweep_that_seeds_after_making_the_module():
    seed_everything(1)  # The job before.
    data = SamplingDataModule({"a": Numbers(20)}, seed="global")
    seed_everything(2)
    with pytest.warns(match="took 1"):
        data.train_dataloader()


def test_a_hidden_loader():
    class Hiding(SamplingDataModule):
        def train_dataloader(self):
            loader = super().train_dataloader()
            return (batch for batch in loader)

    with pytest.warns(match="hides our loader"):
        fit(Hiding({"a": Numbers(9)}), max_steps=1)


def test_batch_size_before_super():
    class Early(SamplingDataModule):
        def __init__(self):
            self.batch_size = 4
            super().__init__({"a": Numbers(20)})

    with pytest.warns(match="batch_size was 4"):
        Early()


def test_sources_set_in_setup():
    class Late(SamplingDataModule):
        def setup(self, stage):
            self.sources = {"b": Numbers(3)}

    with pytest.warns(match="data.sources is"):
        fit(Late({"a": Numbers(20)}), max_steps=1)


class Unsized:
    def __init__(self, *loaders):
        self.first, self.last = loaders[0], loaders[-1]

    def __iter__(self):
        return iter(self.first)


class Shorter(Unsized):
    def __len__(self):
        return 2


@pytest.mark.parametrize(("wrapper", "loaders"), [(Unsized, 1), (Shorter, 1), (Unsized, 2)])
def test_a_wrapper_that_cannot_be_followed_gets_a_warning(wrapper, loaders):
    class Wrapping(SamplingDataModule):
        def train_dataloader(self):
            new = super().train_dataloader
            return wrapper(*(new() for _ in range(loaders)))

    with pytest.warns(match=f"{wrapper.__name__} cannot be followed .* repeat or skip rows"):
        fit(Wrapping({"a": Numbers(20)}), max_steps=1)


def slowly(row):
    time.sleep(0.005)
    return row


class Prefetched(Prefetching):
    def val_dataloader(self):
        return {"a": ReadAhead(super().val_dataloader())}


@pytest.mark.parametrize("module", [Prefetching, Prefetched])
def test_a_prefetching_subclass_with_slow_rows(module):
    class Slow(Recorder):
        def on_train_batch_start(self, *_):
            time.sleep(0.02)

    sources = {"a": {"dataset": Numbers(40), "transform": slowly, "val_split": 6}}
    ahead, plain = (fit(m(sources, 2), Slow(), max_epochs=1) for m in (module, SamplingDataModule))
    assert ahead.steps == plain.steps and ahead.evaluated == plain.evaluated
