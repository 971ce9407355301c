"""`fit` logs the share of its time that it waits for data, and says once what takes that time."""

import time

import pytest
import torch
from torch.utils.data import default_collate

from lightning_sampling import SamplingDataModule
from lightning_sampling.report import waiting

from support.training import ListLogger, Recorder, fit

pytestmark = pytest.mark.slow

PAUSE = 0.03


class Waits(ListLogger):
    def log_metrics(self, metrics, step=None):
        self.logged += [metrics["data/wait"]] if "data/wait" in metrics else []


class Model(Recorder):
    def training_step(self, batch):
        return super().training_step({"ids": batch}, 0)


class SlowRows(torch.utils.data.Dataset):
    def __len__(self):
        return 20

    def __getitem__(self, index):
        return slowly(index)


def slowly(value):
    time.sleep(PAUSE)
    return value


def run(sources, caplog, model=None, **options):
    logger = Waits()
    fit(SamplingDataModule(sources, 2, **options), model or Model(), max_epochs=2, logger=logger)
    return logger.logged, [text for text in caplog.messages if "waits for data" in text]


@pytest.fixture(autouse=True)
def advise_sooner(monkeypatch):
    monkeypatch.setattr(waiting, "_LEAST_WAITED_SECONDS", 0.1)
    monkeypatch.setattr(waiting.os, "cpu_count", lambda: 8)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("slow", "options", "named"),
    [
        (SlowRows(), {}, "read stage of sources.slow"),
        ({"dataset": range(20), "transform": slowly}, {}, "transform stage of sources.slow"),
        (range(20), {"collate_fn": lambda rows: slowly(default_collate(rows))}, "collate stage"),
    ],
)
def test_the_slow_stage_is_named_once(slow, options, named, workers, caplog):
    shares, advice = run({"quick": range(4), "slow": slow}, caplog, num_workers=workers, **options)
    assert len(shares) == 24 and all(0 <= share <= 1 for share in shares)
    assert sorted(shares)[12] > 0.5
    assert len(advice) == 1 and named in advice[0] and "Set num_workers: " in advice[0]


def test_neither_a_slow_model_nor_a_slow_validation_is_a_wait(caplog):
    class Slow(Model):
        def training_step(self, batch):
            return slowly(super().training_step(batch))

        def validation_step(self, batch):
            pass

    source = {"dataset": range(34), "val_split": 10, "eval_transform": slowly}
    shares, advice = run({"s": source}, caplog, Slow())
    assert sorted(shares)[12] < 0.2 and not advice
