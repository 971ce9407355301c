"""What weights are shares of, and what a step's gradient is the mean of."""

import random
from collections import Counter

import pytest
import torch
from lightning.pytorch import Callback, LightningModule

from lightning_sampling import SamplingDataModule, SamplingError, StepMean
from lightning_sampling.demo.pretrained import DirectPreference, FineTuning

from support.data import write_jsonl
from support.models import small_model
from support.ranks import fsdp2, on_ranks
from support.training import Recorder, check_every_resume, fit


def sources(streaming=False):
    rng = random.Random(0)
    rows = {
        "short": [{"text": "a" * rng.randint(3, 12)} for _ in range(900)],
        "long": [{"text": "b" * rng.randint(30, 90)} for _ in range(200)],
        "masked": [{"prompt": "p" * rng.randint(9, 30), "completion": "c" * 8} for _ in range(300)],
    }
    return {
        name: {
            "path": write_jsonl(f"{name}.jsonl", texts),
            "weight": weight,
            "streaming": streaming,
            "lm": {"overflow": "truncate"} if name == "masked" else None,
        }
        for (name, texts), weight in zip(rows.items(), (1, 1, 2), strict=True)
    }


def shares(data, epoch=0):
    counts = {"tokens": Counter(), "trained_tokens": Counter()}
    loader = data.train_dataloader()
    loader.sampler.set_epoch(epoch)
    for batch in loader:
        for unit, chosen in zip(counts, (batch.origin_index >= 0, batch.labels >= 0), strict=True):
            counts[unit].update(data.origin.sources[n] for n in batch.origin_index[chosen].tolist())
    return {
        unit: {k: n / by_source.total() for k, n in by_source.items()}
        for unit, by_source in counts.items()
    }


@pytest.mark.slow
@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("packing", ["none", "concat", "best_fit"])
@pytest.mark.parametrize("unit", ["tokens", "trained_tokens"])
def test_weights_are_shares_of_tokens_and_the_preview_has_both_shares(unit, packing, streaming):
    lm = {"tokenizer": "bytes", "max_length": 64, "packing": packing}
    data = SamplingDataModule(sources(streaming), 200, epoch_size=3000, weigh_by=unit, lm=lm)
    found, figures = shares(data), data.preview().to_dict()["sources"]
    assert found[unit] == pytest.approx({"short": 0.25, "long": 0.25, "masked": 0.5}, rel=0.02)
    for counted, key in (("tokens", "token_share"), ("trained_tokens", "trained_token_share")):
        assert {name: source[key] for name, source in figures.items()} == pytest.approx(
            found[counted], rel=0.02
        )


def test_by_default_weights_share_samples_and_the_preview_says_what_that_means():
    rows = {"long": [{"text": "b" * 59}] * 10, "short": [{"text": "a" * 9}] * 60}
    lm = {"tokenizer": "bytes", "max_length": 100, "packing": "best_fit"}
    weighted = {name: {"dataset": texts, "weight": 1} for name, texts in rows.items()}
    data = SamplingDataModule(weighted, epoch_size=12, lm=lm)
    assert "long 50.0% 37.5% 39.6%" in " ".join(str(data.preview()).split())

    options = {"epoch_size": 16, "weigh_by": "tokens", "lm": lm}
    schedule = [{"from_epoch": 1, "weights": {"short": 5}}]
    staged = SamplingDataModule(weighted, schedule=schedule, **options)
    assert [staged.preview(epoch).counts["long"] for epoch in (0, 1)] == [10, 4]
    # Both have 600 tokens, so any temperature gives them equal shares of those.
    assert SamplingDataModule(rows, temperature=3, **options).preview().counts["long"] == 10


class Endless:
    def __iter__(self):
        return iter([{"text": "a"}] * 9)


@pytest.mark.parametrize(
    ("source", "lm", "message"),
    [
        ({"dataset": ["a"], "weight": 1}, None, "needs lm"),
        ({"dataset": ["a"]}, {}, "has no weights to apply to"),
        ({"dataset": Endless(), "weight": 1, "self_sharding": True}, {}, "needs the length"),
    ],
)
def test_weigh_by_is_refused_where_it_cannot_work(source, lm, message):
    lm = None if lm is None else {"tokenizer": "bytes", "max_length": 8}
    with pytest.raises(SamplingError, match=f"weigh_by: 'tokens' {message}"):
        SamplingDataModule({"s": source}, epoch_size=4, weigh_by="tokens", lm=lm).preview()


ANSWERS = [{"prompt": "Q" * (9 - n), "completion": "abcd"[n % 4] * (1 + n * n)} for n in range(8)]
PAIRS = [{"prompt": "Q", "chosen": "a" * (1 + 3 * n), "rejected": "b" * (9 - n)} for n in range(8)]


class Gradients(Callback):
    def __init__(self):
        self.steps = []

    def on_before_optimizer_step(self, trainer, model, optimizer):
        found = [weight.grad for weight in model.parameters() if weight.grad is not None]
        whole = [
            gradient.full_tensor() if hasattr(gradient, "full_tensor") else gradient
            for gradient in found
        ]
        self.steps.append(torch.cat([gradient.flatten() for gradient in whole]).tolist())


class Mine(LightningModule):
    def __init__(self):
        super().__init__()
        self.model = small_model("llama")

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.0)

    def training_step(self, batch):
        return self.model(**batch).loss


def gradients(task, batch_size, accumulated, strategy="auto", **options):
    """Of two steps, each over all eight rows."""
    model = {"sft": lambda: FineTuning("small", 0.0), "mine": Mine}.get(
        task, lambda: DirectPreference("small", 0.0, 0.1)
    )()
    lm = {"tokenizer": "bytes", "max_length": 64, "packing": "best_fit" if task == "dpo" else None}
    data = SamplingDataModule({"s": PAIRS if task == "dpo" else ANSWERS}, batch_size, lm=lm)
    seen = Gradients()
    options |= {"strategy": fsdp2() if strategy == "fsdp" else strategy, "max_epochs": 2}
    callbacks = [seen, StepMean()] if task == "mine" else [seen]
    fit(data, model, callbacks=callbacks, accumulate_grad_batches=accumulated, **options)
    return seen.steps


def on_two_ranks():
    return [gradients("sft", 2, 2, strategy, devices=2) for strategy in ("ddp", "fsdp")]


def assert_same(found, expected):
    found, expected = torch.tensor(found), torch.tensor(expected)
    assert found.shape == expected.shape and (found - expected).norm() < 1e-4 * expected.norm()


@pytest.fixture
def mean_gradient():
    model = small_model("llama")
    model.save_pretrained("small")
    data = SamplingDataModule({"s": ANSWERS}, 8, lm={"tokenizer": "bytes", "max_length": 64})
    model(**next(iter(data.train_dataloader()))).loss.backward()
    return [torch.cat([weight.grad.flatten() for weight in model.parameters()]).tolist()] * 2


@pytest.mark.slow
@pytest.mark.parametrize("task", ["sft", "mine"])
@pytest.mark.parametrize(("batch_size", "accumulated"), [(8, 1), (1, 8), (3, 3), (4, 5)])
def test_the_gradient_is_that_of_the_steps_mean(mean_gradient, task, batch_size, accumulated):
    assert_same(gradients(task, batch_size, accumulated), mean_gradient)


@pytest.mark.slow
def test_the_gradient_is_the_same_on_two_ranks(mean_gradient):
    for found in on_ranks(2, on_two_ranks)[1]:
        assert_same(found, mean_gradient)


@pytest.mark.slow
def test_pairs_count_alike_however_they_are_packed(mean_gradient):
    assert_same(gradients("dpo", 1, 8), gradients("dpo", 8, 1))


@pytest.mark.slow
def test_a_resume_is_exact_with_it():
    class Counted(Recorder):
        def configure_callbacks(self):
            return StepMean()

    def make():
        return SamplingDataModule({"s": ANSWERS}, 2, lm={"tokenizer": "bytes", "max_length": 64})

    check_every_resume(make, Counted, accumulate_grad_batches=3)


def test_step_mean_refuses_what_it_cannot_scale():
    with pytest.raises(SamplingError, match="StepMean: a Tensor batch has no labels.*count="):
        fit(SamplingDataModule({"s": range(4)}), callbacks=[StepMean()], max_steps=1)
    manual = Recorder()
    manual.automatic_optimization = False
    with pytest.raises(SamplingError, match="under manual optimization"):
        fit(SamplingDataModule({"s": range(4)}), manual, callbacks=[StepMean()], max_steps=1)
