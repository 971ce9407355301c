"""Loops under the real Accelerate."""

import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.state import AcceleratorState, GradientState
from accelerate.utils import recursively_apply, send_to_device

from lightning_sampling import SamplingDataModule, SamplingError

from support.data import Numbers, write_shards
from support.ranks import on_ranks

LM = {"tokenizer": "bytes", "max_length": 16, "packing": "best_fit"}


@pytest.fixture(autouse=True)
def fresh():
    write_shards("set", [4] * 16)
    AcceleratorState._reset_state(reset_partial_state=True), GradientState._reset_state()


def mixture(**options):
    stream = {"path": "set", "streaming": True, "max_samples": 9, "shuffle_buffer": 3}
    sources = {"a": {"dataset": Numbers(26, 1000), "fraction": 0.5}, "s": stream}
    return SamplingDataModule(sources, 2, **options)


def loop(resume_from=None):
    """As Accelerate's own examples are: nothing calls `set_epoch`."""
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=4)
    torch.manual_seed(0)
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)
    loader = mixture(num_workers=1).train_dataloader()
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    if resume_from:
        accelerator.load_state(resume_from)
    steps, saved = [], []
    for epoch in range(loader.sampler.epoch, 3):
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(batch["id"].float().sin()[:, None]).square().mean())
                optimizer.step(), optimizer.zero_grad()
            steps.append((epoch, batch["id"].tolist()))
            if accelerator.sync_gradients and not resume_from:
                accelerator.save_state(f"after-{len(steps)}")
                saved.append(len(steps))
    accelerator.wait_for_everyone()
    return steps, saved, [weight.tolist() for weight in model.parameters()]


def loop_and_resumes():
    steps, saved, final = loop()
    for done in saved[:4]:
        assert loop(f"after-{done}") == (steps[done:], [], final), done
    return steps, saved


def by_hand(data, rank, ranks, epochs, key="id"):
    loader = data.train_dataloader(rank, ranks)
    for epoch in range(epochs):
        loader.sampler.set_epoch(epoch)
        yield from ((epoch, batch[key].tolist()) for batch in loader)


@pytest.mark.slow
def test_a_loop_on_two_ranks_reseeds_shards_once_and_resumes_exactly():
    for rank, (steps, saved) in enumerate(on_ranks(2, loop_and_resumes)):
        assert steps == list(by_hand(mixture(num_workers=1), rank, 2, 3))
        # An epoch's last batch ends the accumulation, as with any prepared loader.
        assert saved == [4, 6, 10, 12, 16, 18]


def test_a_prepared_loader_places_its_batches_and_follows_set_epoch(monkeypatch):
    accelerator = Accelerator(cpu=True)
    loader = accelerator.prepare(accelerator.prepare(mixture().train_dataloader()))
    assert len(accelerator._custom_objects) == 1
    for epoch in (0, 1):
        loader.set_epoch(epoch)
        expected = [batch for at, batch in by_hand(mixture(), 0, 1, 2) if at == epoch]
        assert [batch["id"].tolist() for batch in loader] == expected
    monkeypatch.setattr(accelerator.state, "device", torch.device("meta"), raising=False)
    assert next(iter(loader))["id"].is_meta


def test_what_accelerate_cannot_do_is_refused():
    with pytest.raises(SamplingError, match="made for 2 data-parallel ranks, and Accelerate has 1"):
        Accelerator(cpu=True).prepare(mixture().train_dataloader(0, 2))
    splitting = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(split_batches=True))
    with pytest.raises(SamplingError, match="split_batches does not apply"):
        splitting.prepare(mixture().train_dataloader())
    with pytest.raises(SamplingError, match="rebuilt .* resume with its load_state_dict"):
        next(iter(splitting.skip_first_batches(mixture().train_dataloader(), 1)))


def test_a_language_model_batch_can_be_moved_and_rebuilt():
    batch = next(iter(SamplingDataModule({"a": "set"}, 2, lm=LM).train_dataloader()))
    assert send_to_device(batch, "meta").cu_seqlens.is_meta
    assert batch.to(torch.zeros(1, dtype=torch.int32)).labels.dtype == torch.int32
    rebuilt = recursively_apply(torch.clone, batch)
    assert list(rebuilt) == list(batch) and rebuilt["labels"].equal(batch.labels)
