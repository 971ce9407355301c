"""`repeat_each` gives each sample of the usual order several times in a row."""

import random

import pytest
import torch

from lightning_sampling import SamplingDataModule, SamplingError

from support.data import Numbers, batches, flat, write_jsonl
from support.ranks import on_ranks
from support.training import Recorder, check_every_resume, fit


def module(kind, repeats, **options):
    """A module whose batch sizes are `repeats` times those of one with no repeats."""
    rows = [{"id": number, "size": 1 + number % 5} for number in range(23)]
    a, b = {"path": write_jsonl("a.jsonl", rows), "val_split": 4}, {"dataset": rows[:9]}
    if kind == "table":
        b = None
    elif kind == "stream":
        a |= {"streaming": True, "max_samples": 12}
    elif kind == "excluded":
        a |= {"exclude": [1, 2, 3]}
    elif kind in ("quota", "per_source"):
        a["batch_size"], b["batch_size"], options["batching"] = repeats, 2 * repeats, kind
    elif kind == "buckets":
        options["bucketing"] = {"by": "size", "max_total": 8 * repeats}
    return SamplingDataModule({"a": a, "b": b}, 2 * repeats, repeat_each=repeats, **options)


KINDS = ["table", "stream", "excluded", "quota", "per_source", "buckets"]


@pytest.mark.parametrize("kind", KINDS)
def test_each_rank_gets_its_usual_samples_repeated(kind):
    for rank in (0, 1):
        usual, data = batches(module(kind, 1), 1, rank, 2), module(kind, 3)
        assert batches(data, 1, rank, 2) == [flat([pair] * 3 for pair in own) for own in usual]
    for batch in data.train_dataloader():
        assert batch["id"].tolist() == data.origin.rows
    assert data.preview().counts == module(kind, 1).preview().counts
    assert len(flat(batch["id"] for batch in data.val_dataloader())) == 4


def test_the_repeats_share_one_draw_of_a_transform_and_no_object():
    def collate(rows):
        return [row.pop("noise") for row in rows]

    source = {"dataset": Numbers(4), "transform": lambda row: {"noise": random.random()}}
    data = SamplingDataModule({"s": source}, 4, repeat_each=2, collate_fn=collate)
    first, second, third, fourth = next(iter(data.train_dataloader()))
    assert first == second != third == fourth


def test_a_lookup_names_the_repeats_that_a_step_had():
    loader = module("table", 3).train_dataloader()
    first = next(iter(loader))["id"].tolist()
    data = module("table", 2)
    (resumed := data.train_dataloader()).load_state_dict(loader.state_dict())
    second = next(iter(resumed))["id"].tolist()
    assert [data.origin_at(0, step).rows for step in (0, 1)] == [first, second]
    assert first[::3] + second[::2] == [row for _, row in flat(batches(module("table", 1))[:2])]
    assert data.preview().to_dict()["batch_size"] == resumed.batch_sampler.batch_size == 4


@pytest.mark.slow
def test_every_resume_of_a_stream_with_workers_is_exact():
    check_every_resume(lambda: module("stream", 2, num_workers=1), max_epochs=1)


def train_on_a_rank():
    class Logging(Recorder):
        def training_step(self, batch, batch_idx):
            self.log("mean", batch["id"].double().mean(), on_step=False, on_epoch=True)
            return super().training_step(batch, batch_idx)

    data = SamplingDataModule({"s": Numbers(7)}, 4, repeat_each=2)
    model = fit(data, Logging(), max_epochs=1, devices=2, strategy="ddp")
    return flat(step["values"] for step in model.steps), model.trainer.callback_metrics["mean"]


@pytest.mark.slow
def test_two_ranks_keep_each_group_whole_and_log_the_mean_over_all():
    (first, mean), (second, _) = on_ranks(2, train_on_a_rank)
    assert sorted(first[::2] + second[::2]) == sorted(first[1::2] + second[1::2]) == [*range(7)]
    assert first[::2] == first[1::2] and torch.isclose(mean.float(), torch.tensor(3.0))


def test_a_batch_size_must_hold_whole_groups():
    with pytest.raises(SamplingError, match="batch_size: 6 is no multiple of repeat_each 4.*Use 8"):
        SamplingDataModule({"s": Numbers(9)}, 6, repeat_each=4)
    source = {"dataset": Numbers(9), "batch_size": 3}
    with pytest.raises(SamplingError, match="sources.s.batch_size: 3 is no multiple"):
        SamplingDataModule({"s": source}, repeat_each=2, batching="quota")
    (data := SamplingDataModule({"s": Numbers(9)}, 4, repeat_each=2)).batch_size = 5
    with pytest.raises(SamplingError, match="batch_size: 5 is no multiple"):
        data.train_dataloader()
