"""What a Trainer logs and predicts on real ranks, against NumPy on all the rows."""

import random
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torchmetrics
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.callbacks import BasePredictionWriter
from sklearn.metrics import roc_auc_score
from test_hazards import Unsized
from test_ranks import STRATEGIES
from test_setups import RanksLikeXla

from lightning_sampling import SamplingDataModule, SamplingError

from support.data import flat
from support.ranks import on_ranks
from support.training import ListLogger, Recorder, trainer

REDUCTIONS = "mean", "sum", "min", "max"


class Median(torchmetrics.Metric):
    """As detection metrics do, it keeps one entry for each row, and leaves them unreduced."""

    def __init__(self):
        super().__init__()
        self.add_state("values", [], dist_reduce_fx=None)

    def update(self, values):
        self.values += list(values)

    def compute(self):
        return torch.stack(self.values).quantile(0.5)


class Counting(Callback):
    def __init__(self):
        self.metrics = {"rows": torchmetrics.SumMetric()}

    def on_validation_batch_end(self, trainer, model, outputs, batch, *_):
        self.metrics["rows"].update(len(batch["x"]))

    def on_validation_epoch_end(self, trainer, model):
        model.log("rows of a callback", self.metrics["rows"].compute(), sync_dist=True)


class Scoring(Recorder):
    def __init__(self):
        super().__init__()
        self.mean, self.median = torchmetrics.MeanMetric(), Median()
        self.scores = torchmetrics.MetricCollection(
            {"top": torchmetrics.MaxMetric(), "total": torchmetrics.SumMetric()}
        )
        self.auroc = torchmetrics.AUROC("binary")
        self.helper = SimpleNamespace(running=torchmetrics.SumMetric())

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self(batch)  # Under FSDP, every rank must take part.
        x = batch["x"]
        for name in REDUCTIONS:
            value = getattr(x, name)()
            self.log(name, value, reduce_fx=name, sync_dist=True)
            self.log(f"{name} unsynced", value, reduce_fx=name)
            self.log(f"{name} by step", value, reduce_fx=name, sync_dist=True, on_step=True)
        # A name that only some ranks log, and in different orders.
        for row in batch["id"][:2].tolist() if batch_idx == 0 else ():
            self.log(f"row {row}", float(row), sync_dist=True)
        self.mean(x), self.median.update(x), self.scores.update(x)
        self.auroc.update(x.sigmoid(), batch["id"] % 2)
        self.helper.running.update(x), self.helper.running.compute()
        self.log("logged metric", self.mean)
        self.log_dict(self.scores)

    def on_validation_epoch_end(self):
        self.log_dict({"median": self.median.compute(), "auroc": self.auroc.compute()})
        self.log("running", self.helper.running.compute())

    def predict_step(self, batch):
        self(batch)
        return batch["id"]


class Writer(BasePredictionWriter):
    def __init__(self):
        super().__init__("batch_and_epoch")
        self.by_batch = []

    def write_on_batch_end(self, trainer, module, prediction, batch_indices, *_):
        self.by_batch += zip(batch_indices, prediction.tolist(), strict=True)

    def write_on_epoch_end(self, trainer, module, predictions, batch_indices):
        rows = flat(each.tolist() for each in predictions)
        self.by_epoch = list(zip(flat(flat(batch_indices)), rows, strict=True))


class Case:
    """Some rows to evaluate, of which a few may be bad, and a way to cut them into batches."""

    def __init__(self, seed):
        rng = random.Random(seed)
        size = rng.choice([1, 2, 3, 5, 5, 9, 13, 17])
        self.x = [rng.randint(-400, 400) / 128 for _ in range(size)]
        self.bad = set(rng.sample(range(2, size), rng.choice([0, 2]))) if size > 4 else set()
        self.good = [n for n in range(size) if n not in self.bad]
        self.cut = size - rng.choice([0, 1]) if size > 4 and size - 1 not in self.bad else size
        self.options = {"batch_size": rng.choice([1, 1, 2, 3, 8])}
        self.options |= rng.choice(
            [{}, {}, {"batching": "per_source"}, {"bucketing": {"by": "size", "max_total": 9}}]
        )

    def check(self, row):
        if row["id"] in self.bad:
            raise ValueError("a bad row")
        return row

    def module(self):
        rows = [{"x": np.float32(x), "id": n, "size": 1 + n % 4} for n, x in enumerate(self.x)]
        shared = {"split": None, "transform": self.check, "max_bad_rows": 2}
        parts = {"a": rows[: self.cut], "b": rows[self.cut :]}
        sources = {name: {"dataset": part, **shared} for name, part in parts.items() if part}
        return SamplingDataModule(sources, **self.options)

    def expected(self):
        x, labels = np.array(self.x)[self.good], np.array(self.good) % 2
        scores = {"logged metric": x.mean(), "top": x.max(), "total": x.sum(), "running": x.sum()}
        scores |= {"median": np.median(x), "rows of a callback": len(x)}
        for name in REDUCTIONS:
            names = name, f"{name} unsynced", f"{name} by step_epoch"
            scores |= dict.fromkeys(names, getattr(x, name)())
        return scores | ({"auroc": roc_auc_score(labels, x)} if len(x) > 1 else {})


def evaluate(seeds, ranks, strategy):
    found = []
    for case in map(Case, seeds):
        made = {**STRATEGIES, "ahead": lambda _: RanksLikeXla(process_group_backend="gloo")}

        def new(callback, made=made):
            chosen = made[strategy](ranks) if ranks > 1 else "auto"
            return trainer(devices=ranks, strategy=chosen, callbacks=[callback])

        (scores,) = new(Counting()).validate(Scoring(), case.module(), verbose=False)
        returned = new(writer := Writer()).predict(Scoring(), case.module())
        assert writer.by_batch == writer.by_epoch
        assert flat(each.tolist() for each in returned) == [row for _, row in writer.by_batch]
        found.append((scores, writer.by_batch))
    return found


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "strategy", "seeds"),
    [
        (1, "ddp", range(12)),
        (2, "ddp", range(12, 22)),
        (3, "ddp", range(22, 28)),
        (4, "ddp", range(28, 33)),
        (2, "fsdp2", range(4)),
        (2, "fsdp1", range(4, 7)),
        (2, "ahead", range(7, 10)),
        (4, "tensor", range(10, 12)),
    ],
    ids=str,
)
def test_evaluation_counts_each_good_row_once(ranks, strategy, seeds):
    arguments = seeds, ranks, strategy
    by_rank = on_ranks(ranks, evaluate, *arguments) if ranks > 1 else [evaluate(*arguments)]
    for case, results in zip(map(Case, seeds), zip(*by_rank, strict=True), strict=True):
        for scores, _ in results:
            expected = case.expected()
            assert {name: scores[name] for name in expected} == pytest.approx(expected, abs=1e-5)
            by_row = {name: value for name, value in scores.items() if name.startswith("row ")}
            assert by_row == {f"row {row:.0f}": row for row in by_row.values() if row in case.good}
            assert scores.keys() == results[0][0].keys()
        written = flat(pairs for _, pairs in results[:: 2 if strategy == "tensor" else 1])
        assert sorted(written) == [(row, row) for row in case.good]


class AllLogger(ListLogger):
    def log_metrics(self, metrics, step=None):
        self.logged += [(step, name, metrics[name]) for name in sorted(metrics)]


class Logging(LightningModule):
    """Its numbers depend on the rows alone."""

    def __init__(self):
        super().__init__()
        self.weight, self.rows = torch.nn.Parameter(torch.zeros(())), []

    def training_step(self, batch):
        self.rows.append(batch["id"].tolist())
        self.log("id", batch["id"].float().mean(), on_epoch=True, sync_dist=True)
        self.log("one", 1.0, on_step=False, on_epoch=True)
        return self.weight

    def validation_step(self, batch):
        self.log("val", batch["id"].float().mean(), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def rows_module(**options):
    rows = [{"id": n, "size": 1 + n * 7 % 9} for n in range(23)]
    sources = {"a": rows, "v": {"dataset": rows[:3], "split": None}}
    return SamplingDataModule(sources, **options)


def train_and_log():
    found = []
    for options in ({"batch_size": 5}, {"bucketing": {"by": "size", "max_total": 20}}):
        model, running = Logging(), trainer(max_epochs=1, devices=2, logger=AllLogger())
        running.fit(model, rows_module(**options))
        found.append((model.rows, running.logger.logged))
    return found


@pytest.mark.slow
def test_training_logs_weigh_each_rank_by_its_rows():
    for (first, logged), (second, _) in zip(*on_ranks(2, train_and_log), strict=True):
        steps = [a + b for a, b in zip(first, second, strict=True)]
        assert list(map(len, first)) != list(map(len, second))

        def values(key, logged=logged):
            return [value for _, name, value in logged if name == key]

        assert values("id_step") == pytest.approx(list(map(np.mean, steps)))
        assert values("id_epoch") == pytest.approx([np.mean(flat(steps))])
        assert values("one") == values("val") == [1]


def without_the_module():
    class Own(Logging):
        def val_dataloader(self):
            return make()

    def scores(**options):
        try:
            return trainer(devices=2).validate(Own(), verbose=False, **options)[0]["val"]
        except SamplingError as error:
            return str(error)

    class Wrapping(SamplingDataModule):
        def val_dataloader(self):
            return Unsized(super().val_dataloader())

    rows = {"v": {"dataset": [{"id": 0}, {"id": 0}, {"id": 9}], "split": None}}
    make = SamplingDataModule(rows).val_dataloader
    shared = scores()
    make = partial(SamplingDataModule(rows).val_dataloader, 0, 1)
    return shared, scores(), scores(datamodule=Wrapping(rows))


@pytest.mark.slow
def test_a_bare_loader_is_corrected_too_and_a_filler_that_cannot_be_followed_is_refused():
    for shared, whole, wrapped in on_ranks(2, without_the_module, timeout=60):
        assert shared == whole == 3 and "that row would count twice" in wrapped
