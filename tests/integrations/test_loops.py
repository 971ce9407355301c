"""Plain loops, Accelerate's among them, and the calls that they make."""

import gc
import multiprocessing
import time
from itertools import chain, islice

import pytest
import torch
from accelerate import Accelerator

from lightning_sampling import SamplingDataModule, SamplingError

from support.data import Numbers, batches, drawn, flat, ids, numbered, write_shards


def quarter(**module):
    return numbered({"a": 100}, {"a": {"fraction": 0.25}}, **{"batch_size": 5} | module)


@pytest.mark.parametrize("module", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_a_whole_pass_is_followed_by_the_next_epoch(module):
    data = quarter(**module)
    loader = data.train_dataloader()
    assert [drawn(data, loader) for _ in range(4)] == [batches(quarter(), e) for e in range(4)]
    loader.set_epoch(1)
    assert [drawn(data, loader) for _ in range(2)] == [batches(quarter(), e) for e in (1, 2)]


def test_a_pass_that_takes_every_batch_is_whole_and_a_look_is_not():
    loader = quarter().train_dataloader()
    next(iter(loader))
    assert sorted(flat(ids(islice(loader, len(loader))) for _ in range(4))) == list(range(100))


def test_a_loop_that_sets_no_epoch_resumes_and_knows_each_length():
    def new():
        rows = [{"id": n, "size": 1 + n * 7 % 9} for n in range(60)]
        bucketing = {"by": "size", "window": 15, "max_total": 14}
        sources = {"a": {"dataset": rows, "fraction": 0.6}}
        return SamplingDataModule(sources, bucketing=bucketing).train_dataloader()

    loader, steps, lengths = new(), [], []
    for _ in range(4):
        lengths.append(len(loader))
        steps.append([(batch["id"].tolist(), loader.state_dict()) for batch in loader])
    assert lengths == list(map(len, steps)) and len(set(lengths)) > 1
    (resumed := new()).load_state_dict(steps[1][2][1])
    assert ids(resumed) + ids(resumed) == flat(rows for rows, _ in steps[1][3:] + steps[2])


@pytest.mark.parametrize("workers", [0, 2])
def test_a_prepared_loader_goes_on_after_a_break(workers):
    def new():
        stream = {"path": "set", "streaming": True, "max_samples": 12, "fields": {"id": "id"}}
        sources = {"a": {"dataset": Numbers(40, 1000), "fraction": 0.3}, "s": stream}
        return SamplingDataModule(sources, 2, num_workers=workers).train_dataloader()

    write_shards("set", [4] * 16)
    loader, plain = Accelerator(cpu=True).prepare(new()), new()
    next(iter(loader))
    assert flat(ids(islice(loader, 3)) for _ in range(8)) == ids(plain) + ids(plain)


@pytest.mark.parametrize("persistent", [False, True])
def test_the_workers_of_an_iteration_that_is_left_in_a_cycle_end_by_themselves(persistent):
    before = set(multiprocessing.active_children())
    cycle = [iter(quarter(num_workers=2, persistent_workers=persistent).train_dataloader())]
    next(cycle[0]), cycle.append(cycle)
    workers = set(multiprocessing.active_children()) - before
    del cycle
    started = time.monotonic()
    gc.collect()
    # PyTorch waits 5 seconds for a worker that has not heard from its loader.
    assert time.monotonic() - started < 9 and [worker.exitcode for worker in workers] == [0, 0]


@pytest.mark.parametrize(("epoch", "problem"), [(-1, "too small"), (1.5, "not a whole number")])
def test_an_epoch_that_does_not_exist_is_refused(epoch, problem):
    loader = quarter().train_dataloader()
    for set_epoch in (loader.set_epoch, loader.sampler.set_epoch):
        with pytest.raises(SamplingError, match=f"epoch: {epoch} is {problem}"):
            set_epoch(epoch)
    loader.set_epoch(torch.tensor(3))
    assert loader.sampler.epoch == 3


@pytest.mark.parametrize(
    "key", ["version", "epoch", "position", "streams", "history", "layout.world_size", "mixture.lm"]
)
def test_a_state_that_lacks_a_key_names_it(key):
    data = numbered({"a": 9, "b": 9})
    loader = data.train_dataloader()
    data.reweight({"a": 1, "b": 2})
    holder = state = loader.state_dict()
    *outer, last = key.split(".")
    for name in outer:
        holder = holder[name]
    del holder[last]
    for loading in (loader, data):
        with pytest.raises(SamplingError, match=f"lacks {key}. Pass all"):
            loading.load_state_dict(state)


def test_what_would_take_hours_to_count_is_refused():
    with pytest.raises(SamplingError, match="global_step: 1,000,000,000 lies about 200,000,000"):
        quarter().origin_at_step(10**9)
    with pytest.raises(SamplingError, match="epoch: 1,000,000,001 lies about"):
        quarter(skip=[{"at_step": 3, "steps": 1}]).origin_at(10**9, 0)
    assert len(quarter().origin_at(10**9, 0)) == 5
    bucketing = {"by": lambda row: 1 + row["id"], "max_total": 400}
    with pytest.raises(SamplingError, match="too many for bucketing.max_total"):
        numbered({"a": 50}, epoch_size=10**13, bucketing=bucketing).train_dataloader()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("batching", "weight", "every"),
    [("mixed", 5, 1), ("mixed", 15, 1), ("mixed", 5, 4), ("per_source", 25, 1)],
)
def test_frequent_reweights_give_a_tiny_source_its_share(batching, weight, every):
    def run(state=None):
        weights = {"a": {"weight": 600}, "b": {"weight": 400 - weight}, "tiny": {"weight": weight}}
        sizes = {"a": 500, "b": 500, "tiny": 50}
        data = numbered(sizes, weights, batch_size=10, epoch_size=200, batching=batching)
        loader = data.train_dataloader()
        if state:
            loader.load_state_dict(state)
        batches = chain.from_iterable(loader for _ in range(loader.sampler.epoch, 10))
        for step, _ in enumerate(batches, state["turn"] if state else 0):
            sources = data.origin.sources
            if step % every == 0:
                data.reweight({"a": 600 + step // every % 2 / 100})
            yield sources, step == 90 and loader.state_dict()

    whole = list(run())
    drawn = flat(sources for sources, _ in whole)
    due, unit = len(drawn) * weight / 1000, 1 if batching == "mixed" else 10
    # Where a source's rows fall among the others is random, so a debt takes some steps to pay.
    assert abs(drawn.count("tiny") - due) <= (1 if weight == 5 else 2) * unit
    assert list(run(whole[90][1])) == whole[91:]


def test_the_rows_that_fill_a_quotas_last_step_are_marked():
    sizes = {"a": {"batch_size": 2}, "b": {"batch_size": 1}}
    data, marked = numbered({"a": 10, "b": 5}, sizes, batching="quota"), []
    for rank in range(4):
        for batch in data.train_dataloader(rank, 4):
            marked += zip(batch["id"].tolist(), data.origin.is_filler, strict=True)
    once = sorted(row for row, is_filler in marked if not is_filler)
    assert once == [*range(10), *range(1000, 1005)] and len(marked) == 24
    assert data.origin_at(0, 1, world_size=4).is_filler == [False] * 3 + [True] * 9
