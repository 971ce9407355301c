"""Set-ups that would lose, repeat or misname rows unannounced."""

import time

import pytest
from test_setups import Prefetching, ReadAhead

from lightning_sampling import SamplingDataModule, SamplingError

from support.data import Numbers, write_jsonl
from support.training import Recorder, fit


def test_a_hidden_loader_gets_a_warning():
    class Hiding(SamplingDataModule):
        def train_dataloader(self):
            loader = super().train_dataloader()
            return (batch for batch in loader)

    with pytest.warns(match="hides our loader"):
        fit(Hiding({"a": Numbers(9)}), max_steps=1)


def test_a_batch_size_that_is_set_before_the_constructor_is_an_error():
    class Early(SamplingDataModule):
        def __init__(self):
            self.batch_size = 4
            super().__init__({"a": Numbers(20)})

    with pytest.raises(SamplingError, match="batch_size was 4"):
        Early()


def test_sources_that_are_set_in_setup_are_an_error():
    class Late(SamplingDataModule):
        def setup(self, stage):
            self.sources = {"b": Numbers(3)}

    with pytest.raises(SamplingError, match="data.sources is"):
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

    with pytest.warns(match=f"{wrapper.__name__} cannot be followed .* resume is refused"):
        fit(Wrapping({"a": Numbers(20)}), max_steps=1)
    stream = {"path": write_jsonl("a.jsonl", [{"id": 1}]), "streaming": True, "max_samples": 8}
    with pytest.raises(SamplingError, match="a stream could repeat or skip rows"):
        fit(Wrapping({"a": stream}), max_steps=1)


def slowly(row):
    time.sleep(0.005)
    return row


class Prefetched(Prefetching):
    def val_dataloader(self):
        return {"a": ReadAhead(super().val_dataloader())}


@pytest.mark.slow
@pytest.mark.parametrize("module", [Prefetching, Prefetched])
def test_a_prefetching_subclass_with_slow_rows(module):
    class Slow(Recorder):
        def on_train_batch_start(self, *_):
            time.sleep(0.02)

    sources = {"a": {"dataset": Numbers(40), "transform": slowly, "val_split": 6}}
    ahead = fit(module(sources, 2), Slow(), max_epochs=1)
    plain = fit(SamplingDataModule(sources, 2), max_epochs=1)
    assert ahead.steps == plain.steps and ahead.evaluated == plain.evaluated
