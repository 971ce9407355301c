import itertools

import pytest
import torch

from lightning_sampling import Origin, SamplingDataModule, SamplingError, SourceMean

from support.data import Numbers, drawn, flat, ids, numbered, order, rows_of, write_jsonl
from support.training import Evaluator, fit, trainer

HELD = {"a": {"val_split": 7, "test_split": 0.2}, "b": {"val_split": 3}}


def held_out(**module):
    return numbered({"a": 40, "b": 20}, HELD, **{"batch_size": 4} | module)


def test_held_out_rows_are_never_trained_on_and_move_only_with_split_seed():
    data = held_out()
    val, test = (
        flat(drawn(data, loader)) for loader in (data.val_dataloader(), data.test_dataloader())
    )
    assert sorted(order(data, 3) + val + test) == sorted(order(numbered({"a": 40, "b": 20})))
    assert ids(held_out(seed=1, epoch_size=9).val_dataloader()) == ids(data.val_dataloader())
    assert set(ids(held_out(split_seed=1).val_dataloader())) != set(ids(data.val_dataloader()))


@pytest.mark.slow
@pytest.mark.parametrize("batching", ["mixed", "per_source"])
def test_every_row_is_evaluated_once_in_equal_steps(batching):
    for size, ranks, batch in itertools.product((1, 2, 7, 8, 9, 17), (1, 2, 4), (1, 2, 3)):
        sources = {n: {"dataset": Numbers(k), "split": None} for n, k in (("a", size), ("b", 3))}
        data = SamplingDataModule(sources, 64, eval_batch_size=batch, batching=batching)
        seen, fillers, lengths = [], 0, set()
        for rank in range(ranks):
            loader = data.val_dataloader(rank, ranks)
            steps = [(batch["id"].tolist(), data.origin) for batch in loader]
            lengths |= {len(loader), len(steps)}
            for values, origin in steps:
                assert 1 <= len(values) <= batch and values == origin.rows
                assert batching == "mixed" or len(set(origin.sources)) == 1
                fillers += sum(origin.is_filler)
                seen += [] if any(origin.is_filler) else zip(origin.sources, values, strict=True)
        assert len(lengths) == 1 and len(seen) == len(set(seen)) == size + 3
        groups = [size, 3] if batching == "per_source" else [size + 3]
        assert fillers == sum(max(-(-n // (batch * ranks)) * ranks - n, 0) for n in groups)


@pytest.mark.parametrize("eval_loaders", ["combined", "per_source"])
def test_validate_test_and_predict(eval_loaders):
    data, model = held_out(eval_loaders=eval_loaders), Evaluator("ab")
    reference = held_out()
    val, test = ids(reference.val_dataloader()), ids(reference.test_dataloader())
    trainer().validate(model, datamodule=data, verbose=False)
    assert model.means["overall"] == pytest.approx(sum(val) / 10)
    assert model.means["b"] == pytest.approx(sum(row for row in val if row >= 1000) / 3)
    trainer().test(model, datamodule=data, verbose=False)
    assert model.means == pytest.approx({"a": sum(test) / 8, "overall": sum(test) / 8})
    assert flat(trainer().predict(model, datamodule=data)) == test
    if eval_loaders == "per_source":
        assert list(data.val_dataloader()) == ["a", "b"]


def test_named_splits_caps_and_sources_that_are_only_evaluated():
    calls = []
    splits = {"train": Numbers(9), "dev": Numbers(500, 100), "final": Numbers(4, 900)}
    named = {"dataset": splits, "val_split": "dev", "test_split": "final", "max_val_samples": 6}
    sources = {
        "a": {**named, "filter": lambda row: calls.append(row["id"]) or True},
        "b": {"dataset": Numbers(30), "val_split": 0.5, "max_val_samples": 2},
        "c": {"dataset": Numbers(5), "split": None},
    }
    data = SamplingDataModule(sources, 4)
    val = flat(drawn(data, data.val_dataloader()))
    assert [len(set(rows_of(val, name))) for name in "abc"] == [6, 2, 5]
    assert max(rows_of(val, "a")) > 100 and len(calls) == 9 + 6 + 4
    assert ids(data.test_dataloader()) == [900, 901, 902, 903]
    assert data.preview().counts == {"a": 9, "b": 15, "c": 0}


def test_without_held_out_rows_training_runs_and_testing_says_why_not():
    model = fit(numbered({"a": 4}), Evaluator("a"), max_epochs=1)
    assert len(model.steps) == 4 and not model.evaluated
    with pytest.raises(SamplingError, match="Set test_split"):
        trainer().test(model, datamodule=numbered({"a": 4}))


def test_a_missing_split_and_too_many_rows_are_errors():
    with pytest.raises(
        SamplingError, match="sources.a.val_split: there is no split 'dev', only train"
    ):
        numbered({"a": 4}, {"a": {"val_split": "dev"}}).setup("fit")
    with pytest.raises(SamplingError, match="sources.a.val_split: 9 rows cannot be held out of 4"):
        numbered({"a": 4}, {"a": {"val_split": 9}}).setup("fit")


def test_source_mean_weights_and_checks():
    metric = SourceMean(["a", "b", "c"], prefix="val/")
    origin = Origin(["a", "b", "a", "b"], [0] * 4, [False, False, False, True])
    metric(torch.tensor([1.0, 2.0, 5.0, torch.nan]), origin, torch.tensor([3, 4, 1, 9]))
    assert metric.compute() == {"val/a": 2.0, "val/b": 2.0, "val/overall": 2.0}
    with pytest.raises(SamplingError, match="reduction='none'"):
        metric.update(torch.tensor(1.0), origin)
    with pytest.raises(SamplingError, match="not told of z"):
        metric.update(torch.ones(1), Origin(["z"], [0], [False]))


def test_source_mean_stays_exact_in_a_half_precision_model():
    data = SamplingDataModule({"a": {"dataset": [{"id": 3}] * 2000, "split": None}}, 8)

    class Half(Evaluator):
        def forward(self, batch):
            return None

    trainer(precision="bf16-true").validate(model := Half("a"), datamodule=data, verbose=False)
    assert model.means["a"] == 3


@pytest.mark.parametrize("own", [False, True])
def test_eval_collate_fn_replaces_collate_fn_outside_training(own):
    def mixed(rows):
        return "mixed"

    source = {"dataset": Numbers(20), "val_split": 3, "test_split": 2, "predict_split": "train"}
    options = {"batching": "per_source"} if own else {"collate_fn": mixed}
    source |= {"collate_fn": mixed} if own else {}
    data = SamplingDataModule({"a": source}, 32, eval_collate_fn="builtins.len", **options)
    assert list(data.train_dataloader()) == ["mixed"]
    loaders = data.val_dataloader(), data.test_dataloader(), data.predict_dataloader()
    assert flat(loaders) == [3, 2, 20]


@pytest.mark.filterwarnings("error:sources")
def test_a_predict_split_is_used_for_nothing_else():
    labelled = [{"id": n, "label": n % 2} for n in range(12)]
    write_jsonl("new.jsonl", [{"id": n} for n in range(100, 105)])
    sources = {
        "known": {"dataset": labelled, "val_split": 3, "test_split": 2},
        "new": {"path": "new.jsonl", "split": None, "predict_split": "train"},
    }
    data, alone = SamplingDataModule(sources, 4), SamplingDataModule({"known": sources["known"]}, 4)
    assert flat(trainer().predict(Evaluator("x"), data)) == list(range(100, 105))
    for name in ("train_dataloader", "val_dataloader", "test_dataloader"):
        assert ids(getattr(data, name)()) == ids(getattr(alone, name)())
    assert list(next(iter(data.val_dataloader()))) == ["id", "label"]


def test_a_predict_split_may_be_named_sliced_streamed_and_transformed():
    def predicted(**source):
        return ids(SamplingDataModule({"a": source}, 4).predict_dataloader())

    splits = {"train": Numbers(9), "unlabelled": Numbers(3, 50)}
    negated = {"eval_transform": lambda row: {"id": -row["id"]}}
    assert predicted(dataset=splits, predict_split="unlabelled", **negated) == [-50, -51, -52]
    assert predicted(dataset=splits, predict_split="train[:2]") == [0, 1]
    path = write_jsonl("a.jsonl", [{"id": n} for n in range(3)])
    assert predicted(path=path, streaming=True, split=None, predict_split="train") == [0, 1, 2]
    with pytest.raises(SamplingError, match="a.predict_split: there is no split 'new', only train"):
        predicted(dataset=splits, predict_split="new")
    with pytest.raises(SamplingError, match="predict_split: 0.1 is not the name of a split"):
        predicted(dataset=splits, predict_split=0.1)
