"""Any one rank saves a stream of many lanes, whatever the others are doing."""

import json
import logging
import os
import signal
import threading
import time
from contextlib import suppress
from itertools import islice
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from lightning.fabric import Fabric
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import OnExceptionCheckpoint

from lightning_sampling import SamplingDataModule, SamplingError
from lightning_sampling.state import ranks as rank_exchange
from lightning_sampling.state import shared_lanes
from lightning_sampling.streams.lanes import LaneState

from support.data import Numbers, flat, write_jsonl, write_shards
from support.ranks import fsdp2, on_ranks
from support.training import Recorder, check_every_resume, fit

SIZES = [5 + n * 7 % 11 for n in range(32)]


def module(source=None, **options):
    stream = {"path": "set", "streaming": True, "max_samples": 61, "shuffle_buffer": 3}
    stream |= {"fields": {"id": "id"}, **(source or {})}
    return SamplingDataModule({"s": stream, "t": Numbers(22, 1000)}, **{"batch_size": 3} | options)


def steps_of(loader, epochs=3):
    for epoch in range(loader.sampler.epoch, epochs):
        loader.sampler.set_epoch(epoch)
        yield from (batch["id"].tolist() for batch in loader)


def simulated(rank, ranks=2, state=None, steps=None, source=None, **options):
    loader = module(source, **options).train_dataloader(rank, ranks)
    if state:
        loader.load_state_dict(state)
    return list(islice(steps_of(loader), steps)), loader.state_dict()


def check_resume(state, done, **options):
    for rank in (0, 1):
        assert simulated(rank, 2, state, **options)[0] == simulated(rank, **options)[0][done:]


def lanes(state, name="s"):
    return [list(lane) for lane in state["streams"][name]["known"]]


def behind(state):
    """The samples that a resume has to read past, beyond the windows that it would read anyway."""
    return sum(max(at - LaneState.from_plain(plain).end, 0) for _, at, plain in lanes(state))


@pytest.mark.parametrize("batching", ["mixed", "per_source"])
def test_every_rank_knows_the_serials_of_all_lanes(batching):
    write_shards("set", SIZES)
    results = [simulated(rank, 3, steps=17, batching=batching) for rank in range(3)]
    given = [sum(row < 1000 for row in flat(steps)) for steps, _ in results]
    assert [[at for _, at, _ in lanes(state)] for _, state in results] == [given] * 3


def test_a_state_with_one_ranks_lanes_loads_on_that_rank_alone():
    write_shards("set", SIZES)
    state = simulated(1, steps=5)[1]
    state["streams"]["s"] = {"lanes": 2, "known": lanes(state)[1:]}
    assert simulated(1, 2, state)[0] == simulated(1)[0][5:]
    for place in ((0, 2), (0, 1)):
        with pytest.raises(SamplingError, match="holds only one rank's place"):
            simulated(*place, state)


def test_a_history_is_short_and_has_a_state_near_any_recent_serial():
    history = shared_lanes._RecentStates()
    for serial in range(1000):
        history.add(LaneState(serial))
        text = history.to_text()
        for lag in (0, 1, 5, 60) if serial > 250 else ():
            assert (
                serial - shared_lanes._find_state_before(serial + 1 - lag, text).offset
                <= 4 * lag + 1
            )
    assert len(text.splitlines()) == 8


def test_a_history_never_outgrows_what_the_store_takes(monkeypatch):
    monkeypatch.setattr(shared_lanes, "_MAX_BYTES", 300)
    history = shared_lanes._RecentStates()
    for serial in range(100):
        history.add(LaneState(serial))
    assert history.to_text().startswith("99 ") and len(history.to_text()) < 300


def start_rank():
    shared_lanes._POST_INTERVAL = 0
    dist.init_process_group("gloo")
    return dist.get_rank()


def settle():
    """A post is not answered, so a later request shows that the store has taken it."""
    dist.distributed_c10d._get_default_store().check(["any"])
    dist.barrier()


def at_different_steps(done, options):
    rank, loader = start_rank(), module(**options).train_dataloader()
    list(islice(steps_of(loader), done[rank]))
    settle()
    state = loader.state_dict() if rank == done.index(min(done)) else None
    dist.barrier()
    return state


@pytest.mark.slow
@pytest.mark.parametrize(
    ("done", "options", "most"), [([20, 20], {"num_workers": 2}, 0), ([25, 22], {}, 20)], ids=str
)
def test_one_rank_saves_its_own_step_with_recent_states_of_the_other(done, options, most):
    write_shards("set", SIZES)
    (state,) = filter(None, on_ranks(2, at_different_steps, done, options, timeout=60))
    assert behind(state) <= most < behind(simulated(0, steps=min(done), **options)[1])
    check_resume(json.loads(json.dumps(state)), min(done), **options)


def without_the_store(fate):
    """Rank 0 is the store's host."""
    shared_lanes._READ_TIMEOUT = 0.3
    rank, loader = start_rank(), module().train_dataloader()
    steps, host = steps_of(loader), [os.getpid()]
    list(islice(steps, 5))
    dist.broadcast_object_list(host)
    settle()
    if rank == 0:
        while not Path("saved").exists():
            if fate == "ended" and Path("ready").exists():
                dist.destroy_process_group()
                return None
            time.sleep(0.02)
        return None
    loader.state_dict()
    Path("ready").touch()
    if fate == "frozen":
        os.kill(host[0], signal.SIGSTOP)
    time.sleep(0.5)
    messages = []
    shared_lanes.log.addFilter(lambda record: messages.append(record.getMessage()))
    try:
        list(islice(steps, 15))
        state, threads = loader.state_dict(), threading.active_count()
    finally:
        if fate == "frozen":
            os.kill(host[0], signal.SIGCONT)
        else:
            dist.destroy_process_group()
        Path("saved").touch()
    return state, messages, threads


@pytest.mark.slow
@pytest.mark.parametrize("fate", ["ended", "frozen"])
def test_steps_and_a_save_go_on_without_the_store(fate):
    write_shards("set", SIZES)
    state, messages, threads = on_ranks(2, without_the_store, fate, timeout=60)[1]
    assert len(messages) == 1 and "still exact" in messages[0] and threads <= 3
    assert 0 < behind(state) < behind(simulated(1, steps=20)[1])
    check_resume(state, 20)


class Alone(Callback):
    """Rank 0 saves in the middle of an optimizer step, while rank 1 waits for its gradients."""

    def __init__(self, how):
        self.how = how

    def on_before_backward(self, trainer, model, loss):
        if trainer.is_global_zero and len(model.steps) == 18:
            if self.how == "exception":
                raise KeyError("only here")
            signal.signal(signal.SIGUSR1, lambda *_: trainer.save_checkpoint("on_exception.ckpt"))
            signal.raise_signal(signal.SIGUSR1)


def until_saved(how):
    def end():
        """`save_checkpoint` itself ends in a barrier, after it has written the file."""
        while not Path("on_exception.ckpt").exists():
            time.sleep(0.05)
        os._exit(0)

    threading.Thread(target=end, daemon=True).start()
    options = {"callbacks": [Alone(how), OnExceptionCheckpoint(".")], "enable_checkpointing": True}
    with suppress(RuntimeError):  # The other rank has ended first.
        fit(module(), devices=2, max_epochs=3, accumulate_grad_batches=2, **options)
    end()


@pytest.mark.slow
@pytest.mark.parametrize("how", ["exception", "signal"])
def test_a_trainer_saves_the_last_optimizer_step_while_the_other_rank_is_in_a_collective(how):
    write_shards("set", SIZES)
    on_ranks(2, until_saved, how, timeout=60)
    check_resume(torch.load("on_exception.ckpt", weights_only=True)["SamplingDataModule"], 16)


def resume_everywhere(options):
    def make():
        return module({"max_samples": 20}, batch_size=5)

    return len(check_every_resume(make, devices=2, strategy=lambda: "ddp", **options))


@pytest.mark.slow
def test_a_resume_on_two_ranks_is_exact_at_every_step():
    write_shards("set", SIZES)
    options = {"accumulate_grad_batches": 2, "reload_dataloaders_every_n_epochs": 1}
    assert on_ranks(2, resume_everywhere, options, timeout=120) == [10, 10]


def with_tensor_parallel_peers():
    shared_lanes._POST_INTERVAL = 0
    model = fit(module(), devices=4, strategy=fsdp2(2, 2), max_steps=9)
    settle()
    return model.trainer.datamodule.state_dict()


@pytest.mark.slow
def test_tensor_parallel_peers_post_one_lane():
    write_shards("set", SIZES)
    states = on_ranks(4, with_tensor_parallel_peers, timeout=120)
    assert [behind(state) for state in states] == [0] * 4
    check_resume(states[3], 9)


class Shard:
    def __init__(self, size, rank):
        self.size, self.rank = size, rank

    def __iter__(self):
        return ({"id": row} for row in range(self.rank, self.size, 2))


def sharding(size, rank):
    return {"path": None, "streaming": None, "dataset": Shard(size, rank), "self_sharding": True}


def side_by_side():
    shared_lanes._POST_INTERVAL, fabric = 0, Fabric(accelerator="cpu", devices=2)
    fabric.launch()
    modules = [module(sharding(size, fabric.global_rank)) for size in (20, 34)]
    loaders = [fabric.setup_dataloaders(data.train_dataloader()) for data in modules]
    list(islice(zip(*loaders, strict=True), 11))
    next(iter(modules[0].train_dataloader()))  # A look must not displace what was posted.
    settle()
    return [loader.state_dict() for loader in loaders]


@pytest.mark.slow
def test_two_modules_with_one_signature_keep_their_own_lanes():
    for size, state in zip((20, 34), on_ranks(2, side_by_side, timeout=60)[0], strict=True):
        assert lanes(state)[1] == lanes(simulated(1, steps=11, source=sharding(size, 1))[1])[1]


def through_a_distributed_checkpoint():
    dist.init_process_group("gloo")
    loader, resumed = module().train_dataloader(), module().train_dataloader()
    list(islice(loader, 9))
    dcp.save({"loader": loader}, checkpoint_id="saved")
    dcp.load({"loader": resumed}, checkpoint_id="saved")
    return list(steps_of(resumed))


@pytest.mark.slow
def test_a_distributed_checkpoint_does_not_mix_the_ranks_states():
    write_shards("set", SIZES)
    results = on_ranks(2, through_a_distributed_checkpoint, timeout=60)
    assert results == [simulated(rank)[0][9:] for rank in (0, 1)]


def announced():
    class Settled(Recorder):
        def training_step(self, batch, batch_idx):
            settle()
            return super().training_step({"ids": batch.input_ids}, batch_idx)

    messages = []
    logger = logging.getLogger("lightning_sampling.integrations.announce")
    logger.addFilter(lambda record: messages.append(record.getMessage()))
    source = {"path": "set", "streaming": True, "max_samples": 40, "shuffle_buffer": 5}
    lm = {"tokenizer": "bytes", "max_length": 8, "packing": "none", "overflow": "truncate"}
    fit(SamplingDataModule({"s": source}, 2, lm=lm), Settled(), devices=2, max_epochs=1)
    return messages


@pytest.mark.slow
def test_the_end_of_an_epoch_reports_the_losses_of_all_ranks():
    Path("set").mkdir()
    for number in range(8):
        write_jsonl(f"set/{number}.jsonl", [{"text": "longer than eight"}] * 10)
    first, second = on_ranks(2, announced, timeout=60)
    assert len(first) == 1 and "truncated: 40;" in first[0] and not second


def fail_and_leave(failing):
    rank_exchange._FAILURE_TIMEOUT = 30 if len(failing) > 1 else 1

    class Fail(Callback):
        def on_train_batch_start(self, trainer, model, batch, batch_idx):
            if batch_idx == 3 and trainer.global_rank in failing:
                raise KeyError("boom")

    class Slow(OnExceptionCheckpoint):
        def on_exception(self, trainer, *_):
            time.sleep(trainer.is_global_zero / 2)
            super().on_exception(trainer)
            Path(f"left-{trainer.global_rank}-{Path('a.ckpt').exists()}").touch()

    # The other rank's collective ends with this process, and that is its exception.
    with suppress(KeyError, RuntimeError):
        callbacks = [Fail(), Slow(".", "a")]
        fit(module(), callbacks=callbacks, devices=2, strategy="ddp", enable_checkpointing=True)
    os._exit(0)


@pytest.mark.slow
@pytest.mark.parametrize("failing", [[0], [1], [0, 1]], ids=str)
def test_a_rank_that_saves_on_an_exception_waits_only_for_ranks_that_failed_too(failing):
    write_shards("set", SIZES)
    on_ranks(2, fail_and_leave, failing, timeout=60)
    assert all(Path(f"left-{rank}-{0 in failing}").exists() for rank in failing)
    if 0 in failing:
        check_resume(torch.load("a.ckpt")["SamplingDataModule"], 3)
