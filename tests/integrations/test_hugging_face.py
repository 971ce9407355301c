"""The real Hugging Face Trainer, through `attach` and through a subclass."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
import transformers.trainer  # Imported now, its objects are among those that conftest.py freezes.
from accelerate.state import AcceleratorState, GradientState

from lightning_sampling import SamplingDataModule, SamplingError
from lightning_sampling.integrations.hugging_face import training

from support.data import Numbers, flat, write_jsonl, write_shards
from support.ranks import on_ranks
from support.training import fit


@pytest.fixture(autouse=True)
def fresh():
    write_shards("set", [4] * 16)
    AcceleratorState._reset_state(reset_partial_state=True), GradientState._reset_state()


class Net(torch.nn.Module):
    """Its loss in evaluation is the mean of a batch's ids."""

    def __init__(self, data):
        super().__init__()
        self.weight, self.origin = torch.nn.Parameter(torch.zeros(())), lambda: data.origin
        self.events = []

    def forward(self, id, return_loss=True):
        if not self.training:
            return {"loss": id.float().mean(), "logits": id[:, None]}
        assert [row % 1000 for row in id.tolist()] == self.origin().rows or any(self.origin().files)
        self.events.append(id.tolist())
        return {"loss": (self.weight - id.float().sin()).square().mean()}


class Noting(transformers.TrainerCallback):
    def __init__(self, data, reweights):
        self.data, self.reweights, self.saved = data, reweights, []

    def on_step_end(self, args, state, control, **_):
        if self.reweights and state.global_step % 3 == 0:
            self.data.reweight({"a": state.global_step, "b": 4})

    def on_evaluate(self, args, state, control, model, metrics, **_):
        model.events.append((state.epoch, state.global_step, round(metrics["eval_loss"], 3)))

    def on_save(self, args, state, control, model, **_):
        self.saved.append((f"out/checkpoint-{state.global_step}", len(model.events)))


def mixture(streaming=False, **module):
    b = {"path": "set", "streaming": True, "fields": {"id": "id"}} if streaming else {}
    b = b or {"dataset": Numbers(13, 2000)}
    sources = {
        "a": {"dataset": Numbers(25, 1000), "val_split": 5, "weight": 1},
        "b": b | {"weight": 1},
    }
    return SamplingDataModule(sources, **{"batch_size": 2, "epoch_size": 19} | module)


def new_trainer(data, model=None, subclass=False, **options):
    class MixtureTrainer(transformers.Trainer):
        def get_train_dataloader(self):
            return data.train_dataloader()

    given = {"callbacks": options.pop("callbacks", None)}
    options = {"num_train_epochs": 2, "save_strategy": "no", "learning_rate": 0.1} | options
    arguments = transformers.TrainingArguments(
        "out", use_cpu=True, report_to=[], disable_tqdm=True, **options
    )
    if subclass:
        return MixtureTrainer(model or Net(data), arguments, **given)
    evaluates = {"eval_dataset": data.val_dataloader()} if "eval_strategy" in options else {}
    trainer = transformers.Trainer(model or Net(data), arguments, **given, **evaluates)
    data.attach(trainer)
    return trainer


def train(data, path=None, reweights=False, **options):
    trainer = new_trainer(data, callbacks=[noting := Noting(data, reweights)], **options)
    trainer.train(path)
    trainer.accelerator.wait_for_everyone()
    return trainer.model, noting.saved


def check_resumes(module, options, every=1):
    whole, saved = train(mixture(**module), save_strategy="steps", save_steps=1, **options)
    assert len(saved) > 3
    for path, seen in saved[::every]:
        resumed, _ = train(mixture(**module), path, **options)
        assert resumed.events == whole.events[seen:], path
        assert resumed.weight == whole.weight, path
    return whole.events


STEERED = {
    "schedule": [{"from_step": 2, "weights": {"b": 9}}],
    "skip": [{"at_step": 1, "steps": 1}, {"at_step": 3, "steps": 5}],
}
BUCKETS = {"bucketing": {"by": lambda row: 1 + row["id"] % 7, "max_total": 12, "window": 8}}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "options"),
    [
        ({}, {"eval_strategy": "epoch", "gradient_accumulation_steps": 3}),
        (
            {"streaming": True, "num_workers": 1, "persistent_workers": False},
            {"max_steps": 5, "gradient_accumulation_steps": 4},
        ),
        (STEERED, {"gradient_accumulation_steps": 2, "num_train_epochs": 3}),
        (BUCKETS, {"reweights": True, "gradient_accumulation_steps": 2, "num_train_epochs": 3}),
        ({}, {"subclass": True, "gradient_accumulation_steps": 3}),
    ],
    ids=["evaluation", "stream", "steered", "buckets", "subclass"],
)
def test_a_resume_is_exact_at_every_step(module, options):
    events = check_resumes(module, options)
    if "reweights" not in options:
        limit = {"max_steps": 5} if "max_steps" in options else {}
        limit |= {"accumulate_grad_batches": options["gradient_accumulation_steps"]}
        lightning = fit(mixture(**module), max_epochs=options.get("num_train_epochs", 2), **limit)
        batches = [event for event in events if isinstance(event, list)]
        assert batches == [step["values"] for step in lightning.steps]


def test_each_epoch_has_its_own_length_and_the_schedule_ends_with_the_last():
    trainer = new_trainer(data := mixture(**BUCKETS), num_train_epochs=4)
    trainer.train()
    loader = mixture(**BUCKETS).train_dataloader()
    epochs = [[batch["id"].tolist() for batch in loader] for _ in range(4)]
    assert trainer.model.events == flat(epochs) and len(set(map(len, epochs))) > 1
    assert trainer.state.epoch == 4 and trainer.lr_scheduler.get_last_lr()[0] == 0
    assert data.origin_at_step(0).rows == [n % 1000 for n in epochs[0][0]]
    assert len(train(mixture(), num_train_epochs=1.5)[0].events) == 15


def test_a_look_at_the_trainers_loader_changes_nothing():
    class Looking(transformers.TrainerCallback):
        def on_step_begin(self, *_, **__):
            trainer.get_train_dataloader()

    trainer = new_trainer(data := mixture(**STEERED), callbacks=[Looking()])
    next(iter(trainer.get_train_dataloader()))
    data.reweight({"a": 3})
    trainer.train()
    (unseen := mixture(**STEERED)).reweight({"a": 3})
    assert trainer.model.events == train(unseen)[0].events


def test_data_seed_is_the_seed_of_a_module_that_has_none():
    expected = train(mixture(seed=7), max_steps=3)[0].events
    assert train(mixture(), max_steps=3, data_seed=7)[0].events == expected
    assert train(mixture(seed=7), max_steps=3, data_seed=8)[0].events == expected


def test_another_batch_size_loses_no_row():
    first, _ = train(mixture(), save_strategy="steps", save_steps=4, num_train_epochs=1)
    rest, _ = train(mixture(batch_size=5), "out/checkpoint-4", num_train_epochs=1)
    assert flat(first.events[:4] + rest.events) == flat(first.events)


@pytest.mark.parametrize("subclass", [False, True])
def test_a_changed_mixture_or_a_missing_state_is_refused(subclass):
    whole, _ = train(mixture(), save_strategy="epoch", subclass=subclass)
    with pytest.raises(SamplingError, match="split_seed was 0, now 1"):
        train(mixture(split_seed=1), "out/checkpoint-10", subclass=subclass)
    assert json.loads(Path("out/checkpoint-10/lightning_sampling.json").read_text())["epoch"] == 1
    Path("out/checkpoint-10/lightning_sampling.json").unlink()
    with pytest.raises(SamplingError, match="has no lightning_sampling.json.* on_mismatch"):
        train(mixture(), "out/checkpoint-10", subclass=subclass)
    resumed, _ = train(mixture(on_mismatch="continue"), "out/checkpoint-10", subclass=subclass)
    assert resumed.events == whole.events[10:]


def test_a_trainer_that_cannot_be_followed_refuses_what_it_would_get_wrong(monkeypatch):
    whole, _ = train(mixture(), save_strategy="epoch")
    monkeypatch.setattr(training, "_CALLED", ("of another version",))
    assert train(mixture(), subclass=True)[0].events == whole.events
    with pytest.raises(SamplingError, match="attach: .* is not laid out as expected"):
        train(mixture())
    with pytest.raises(SamplingError, match=r"schedule.* its steps cannot be followed"):
        train(mixture(**STEERED), subclass=True)
    with pytest.raises(SamplingError, match="Epochs of unequal length"):
        train(mixture(**BUCKETS), subclass=True, num_train_epochs=4)
    with pytest.raises(SamplingError, match="saves no state of ours"):
        train(mixture(), "out/checkpoint-10", subclass=True)


def evaluate_rows():
    found = []
    for size, batch_size in ((1, 1), (3, 1), (5, 4), (7, 2)):
        sources = {"v": {"dataset": Numbers(size, 10), "split": None}}
        data = SamplingDataModule(sources, batch_size, eval_loaders="per_source")
        trainer = new_trainer(data)
        predicted = trainer.predict(data.predict_dataloader()["v"]).predictions[:, 0].tolist()
        assert predicted == list(range(10, 10 + size))
        found.append(trainer.evaluate()["eval_v_loss"])
    assert found == pytest.approx([10, 11, 12, 13])


def language_model_loss(batch_size):
    lm = {"tokenizer": "bytes", "max_length": 48}
    data = SamplingDataModule(
        {"a": {"path": "set", "val_split": 7, "limit": 19}}, batch_size, lm=lm
    )
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=258, num_hidden_layers=1, **sizes)
    trainer = new_trainer(data, transformers.LlamaForCausalLM(config), max_steps=2)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < before
    return before


def on_a_rank():
    evaluate_rows()
    options = {"eval_strategy": "epoch", "gradient_accumulation_steps": 2}
    return check_resumes({"streaming": True}, options, 2), language_model_loss(1)


@pytest.mark.slow
def test_two_ranks_resume_and_evaluate_as_one():
    evaluate_rows()
    (first, loss), (second, _) = on_ranks(2, on_a_rank)
    assert loss == pytest.approx(language_model_loss(7), 1e-6)
    held_out = flat(batch["id"].tolist() for batch in mixture(True).val_dataloader())
    evaluations = [event for event in first if isinstance(event, tuple)]
    assert evaluations == [(epoch, 3 * epoch, round(np.mean(held_out), 3)) for epoch in (1, 2)]
    for rank, events in enumerate((first, second)):
        loader = mixture(True).train_dataloader(rank, 2)
        expected = [batch["id"].tolist() for _ in range(2) for batch in loader]
        assert [event for event in events if isinstance(event, list)] == expected


@pytest.mark.slow
def test_a_stage_at_a_share_of_the_steps_starts_there_and_resumes():
    def annealed(start):
        return {"schedule": [{"from_step": start, "weights": {"a": 0}}]}

    events = check_resumes(annealed("50%"), {"gradient_accumulation_steps": 2}, every=3)
    assert events == train(mixture(**annealed(5)), gradient_accumulation_steps=2)[0].events
    assert min(flat(events[10:])) >= 2000 > min(flat(events[8:10]))


def test_a_run_in_tokens_keeps_its_tokens_and_its_last_stage_under_a_longer_context():
    class OnTokens(Net):
        def forward(self, input_ids, **_):
            self.events.append((self.origin().sources[0], input_ids.numel()))
            return {"loss": self.weight.square()}

    def run(max_length, path=None):
        rows = [{"input_ids": list(range(1, 9))}] * 100
        data = SamplingDataModule(
            {"a": {"dataset": rows, "weight": 1}, "b": {"dataset": list(rows), "weight": 0}},
            2,
            lm={"max_length": max_length, "packing": "concat", "pad_id": 0, "allow_leaks": True},
            epoch_size="512 tokens",
            schedule=[{"from_step": "80%", "weights": {"a": 0, "b": 1}}],
            on_mismatch="continue",
        )
        options = {"num_train_epochs": 1, "save_strategy": "steps", "save_steps": 4}
        trainer = new_trainer(data, OnTokens(data), **options)
        trainer.train(path)
        return trainer.model.events, trainer.state.max_steps

    assert run(16)[1] == 16
    with pytest.warns(UserWarning, match="packed anew"):
        assert run(32, "out/checkpoint-4") == ([("a", 64)] * 4 + [("b", 64)] * 2, 10)
    assert run(32, "out/checkpoint-8") == ([("b", 64)] * 2, 10)


@pytest.mark.parametrize("hook", ["on_step_end", "on_epoch_end"])
def test_a_reload_brings_the_new_rows_with_the_next_epoch(hook):
    def write(version):
        rows = [{"id": 1000 * version + n} for n in range(4 + 2 * version)]
        return write_jsonl("mined.jsonl", rows)

    def mine(self, args, state, control, **_):
        write(math.ceil(state.epoch))
        data.reload()

    data = SamplingDataModule({"mined": {"path": write(0)}}, 2)
    callback = type("Mining", (transformers.TrainerCallback,), {hook: mine})
    trainer = new_trainer(data, callbacks=[callback()], num_train_epochs=3)
    trainer.train()
    trained = flat(trainer.model.events)
    assert [n // 1000 for n in trained] == [0] * 4 + [1] * 6 + [2] * 8
    assert len(set(trained)) == 18
