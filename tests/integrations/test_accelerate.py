"""Loops under the real Accelerate."""

from itertools import islice
from typing import NamedTuple

import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.state import AcceleratorState, GradientState
from accelerate.utils import GradientAccumulationPlugin, recursively_apply, send_to_device

from lightning_sampling import SamplingDataModule, SamplingError

from support.data import Numbers, flat, numbered, write_shards
from support.ranks import on_ranks
from support.training import fit

LM = {"tokenizer": "bytes", "max_length": 16, "packing": "best_fit"}


@pytest.fixture(autouse=True)
def fresh():
    write_shards("set", [4] * 16)
    AcceleratorState._reset_state(reset_partial_state=True), GradientState._reset_state()


def mixture(**options):
    stream = {"path": "set", "streaming": True, "max_samples": 9, "shuffle_buffer": 3}
    sources = {"a": {"dataset": Numbers(26, 1000), "fraction": 0.5}, "s": stream}
    return SamplingDataModule(sources, 2, **options)


class Run(NamedTuple):
    batches: list
    """The epoch, the optimizer step and the ids of each batch."""
    saved_steps: list
    """For each batch, the number of optimizer steps that the state saved after it holds."""
    weights: list


def loop(data, resume_from=None, accumulation=4, reweights=None, sync_with_dataloader=True):
    """Train as Accelerate's own examples do, where nothing calls `set_epoch`."""
    plugin = GradientAccumulationPlugin(accumulation, sync_with_dataloader=sync_with_dataloader)
    GradientState._reset_state()
    accelerator = Accelerator(cpu=True, gradient_accumulation_plugin=plugin)
    torch.manual_seed(0)
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)
    model, optimizer, loader = accelerator.prepare(model, optimizer, data.train_dataloader())
    batches, saved_steps, step = [], [], 0
    if resume_from:
        folder, step = resume_from
        accelerator.load_state(folder)
    for epoch in range(loader.sampler.epoch, 3):
        for batch in loader:
            batches.append((epoch, step, batch["id"].tolist()))
            with accelerator.accumulate(model):
                accelerator.backward(model(batch["id"].float().sin()[:, None]).square().mean())
                optimizer.step(), optimizer.zero_grad()
            step += accelerator.sync_gradients
            if accelerator.sync_gradients and step in (reweights or {}):
                data.reweight(reweights[step])
            if not resume_from:
                accelerator.save_state(f"after-{len(batches)}")
                saved_steps.append(step)
    accelerator.wait_for_everyone()
    return Run(batches, saved_steps, [weight.tolist() for weight in model.parameters()])


def check_resumes(make_data, count=None, **options):
    """Save after each batch, and check that a resume goes on from the last optimizer step."""
    whole = loop(make_data(), **options)
    for done, step in enumerate(whole.saved_steps[:count], start=1):
        resumed = loop(make_data(), (f"after-{done}", step), **options)
        assert resumed.batches == [batch for batch in whole.batches if batch[1] >= step], done
        assert resumed.weights == whole.weights, done
    return whole


def resume_on_a_rank():
    return check_resumes(lambda: mixture(num_workers=1), count=7)


def by_hand(data, rank, ranks, epochs, key="id"):
    loader = data.train_dataloader(rank, ranks)
    for epoch in range(epochs):
        loader.sampler.set_epoch(epoch)
        yield from ((epoch, batch[key].tolist()) for batch in loader)


@pytest.mark.slow
def test_a_loop_on_two_ranks_reseeds_shards_once_and_resumes_exactly():
    for rank, run in enumerate(on_ranks(2, resume_on_a_rank)):
        expected = list(by_hand(mixture(num_workers=1), rank, 2, 3))
        assert [(epoch, ids) for epoch, _, ids in run.batches] == expected
        # An epoch's last batch ends the accumulation, as with any prepared loader.
        assert run.saved_steps[:12] == [0, 0, 0, 1, 1, 2, 2, 2, 2, 3, 3, 4]


def weighted(**options):
    weights = {"a": {"weight": 1}, "b": {"weight": 1}}
    return numbered({"a": 40, "b": 30}, weights, **{"batch_size": 2, "epoch_size": 14} | options)


def rows_of_step(data, step):
    origin = data.origin_at_step(step)
    pairs = zip(origin.sources, origin.rows, strict=True)
    return [row + {"a": 0, "b": 1000}[name] for name, row in pairs]


STAGE = {"schedule": [{"from_step": 4, "weights": {"a": 0}}]}
SKIPS = {"skip": [{"at_step": 0, "steps": 1}, {"at_step": 3, "steps": 2}]}


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    ("options", "accumulation"),
    [(STAGE, 1), (STAGE, 3), (SKIPS, 2), (STAGE | SKIPS, 3), (STAGE | SKIPS, 9)],
    ids=str,
)
def test_stages_skips_and_lookups_count_optimizer_steps_as_lightning_does(options, accumulation):
    batches = loop(data := weighted(**options), accumulation=accumulation).batches
    steps = fit(weighted(**options), max_epochs=3, accumulate_grad_batches=accumulation).steps
    assert batches == [(step["at"][0], step["at"][2], step["values"]) for step in steps]
    for step in range(batches[-1][1] + 1):
        assert rows_of_step(data, step) == flat(ids for _, at, ids in batches if at == step)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make_data", "options"),
    [
        (lambda: weighted(**STAGE, **SKIPS), {"reweights": {2: {"b": 5}}}),
        (lambda: mixture(**SKIPS), {"count": 9}),
        (lambda: weighted(**STAGE), {"sync_with_dataloader": False}),
    ],
    ids=["steered", "stream", "steps that span epochs"],
)
def test_a_resume_goes_on_from_the_last_optimizer_step(make_data, options):
    check_resumes(make_data, accumulation=3, **options)


def test_steps_are_counted_through_a_look_and_a_break():
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=3)
    loader = accelerator.prepare((data := weighted(**STAGE)).train_dataloader())
    next(iter(loader))
    batches = []
    while len(batches) < 14:
        for batch in islice(loader, 2):
            with accelerator.accumulate():
                batches.append(batch["id"].tolist())
    unbroken = loop(weighted(**STAGE), accumulation=3).batches
    assert batches == [ids for *_, ids in unbroken[:14]]
    assert flat(rows_of_step(data, step) for step in range(6)) == flat(batches)


@pytest.mark.slow
def test_a_skip_passes_whole_steps_after_a_resume_with_another_batch_size():
    loop(weighted(epoch_size=60), accumulation=2)
    plain, skipping = (
        loop(weighted(epoch_size=60, batch_size=4, skip=skip), ("after-2", 1), accumulation=2)
        for skip in (None, [{"at_step": 3, "steps": 1}])
    )
    kept = [ids for _, step, ids in plain.batches if step != 3]
    assert [ids for *_, ids in skipping.batches] == kept


def test_a_loop_that_passes_over_a_batch_keeps_its_steps_after_a_resume():
    def train(folder=None):
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
        loader, steps = accelerator.prepare(weighted(shuffle=False).train_dataloader()), []
        if folder:
            accelerator.load_state(folder)
        for number, batch in enumerate(loader):
            if number == 1 and not folder:
                continue
            with accelerator.accumulate():
                steps.append((batch["id"].tolist(), accelerator.sync_gradients))
            if len(steps) == 2 and not folder:
                accelerator.save_state("saved")
        return steps

    assert train()[2:] == train("saved")


def test_a_loop_that_does_not_use_accumulate_saves_each_batch_and_cannot_count_steps():
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=3)
    loader = accelerator.prepare(weighted().train_dataloader())
    assert [loader.state_dict()["position"] for _ in islice(loader, 4)] == [2, 4, 6, 8]
    with pytest.raises(SamplingError, match=r"schedule.0: .* within `with accelerator.accum"):
        list(accelerator.prepare(weighted(**STAGE).train_dataloader()))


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
    with pytest.raises(SamplingError, match=r"skip\.0: .* sync_with_dataloader=False"):
        loop(weighted(**SKIPS), sync_with_dataloader=False)
    with pytest.raises(SamplingError, match="rebuilt .* resume with its load_state_dict"):
        next(iter(splitting.skip_first_batches(mixture().train_dataloader(), 1)))


def test_a_language_model_batch_can_be_moved_and_rebuilt():
    batch = next(iter(SamplingDataModule({"a": "set"}, 2, lm=LM).train_dataloader()))
    assert send_to_device(batch, "meta").cu_seqlens.is_meta
    assert batch.to(torch.zeros(1, dtype=torch.int32)).labels.dtype == torch.int32
    rebuilt = recursively_apply(torch.clone, batch)
    assert list(rebuilt) == list(batch) and rebuilt["labels"].equal(batch.labels)
