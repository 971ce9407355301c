"""Real ranks, each a process, on the CPU."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from lightning.fabric import Fabric
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import FSDPStrategy

from lightning_sampling import SamplingDataModule, SamplingError

from support.data import Numbers, batches, drawn, flat, numbered, write_jsonl
from support.ranks import finish, free_port, fsdp2, in_process, on_ranks, run, start
from support.training import Evaluator, Recorder, check_every_resume, fit, trainer, weights

pytestmark = pytest.mark.slow


def mixture(**module):
    options = {"a": {"fraction": 0.5, "val_split": 7}, "b": {"val_split": 3}}
    return numbered({"a": 47, "b": 16}, options, **{"batch_size": 3} | module)


def expected(rank, ranks, epochs=2, **module):
    return flat(batches(mixture(**module), epoch, rank, ranks) for epoch in range(epochs))


def origins(model):
    return [step["origin"] for step in model.steps]


class CpuFSDP(FSDPStrategy):
    """The stock strategy refuses a CPU."""

    def _setup_model(self, model):
        from torch.distributed.fsdp import FullyShardedDataParallel

        cpu = torch.device("cpu")
        return FullyShardedDataParallel(model, device_id=cpu, **self.kwargs)


STRATEGIES = {
    "ddp": lambda ranks: "ddp",
    "fsdp2": fsdp2,
    "fsdp1": lambda ranks: CpuFSDP(state_dict_type="sharded"),
    "tensor": lambda ranks: fsdp2(ranks // 2, 2),
}


def train(strategy, ranks, module, options):
    options = {
        "max_epochs": 2,
        "devices": ranks,
        "strategy": STRATEGIES[strategy](ranks),
        **options,
    }

    class Measured(Recorder):
        def on_train_batch_end(self, *_):
            local = (
                weight.to_local() if hasattr(weight, "to_local") else weight
                for weight in self.parameters()
            )
            self.held = sum(weight.numel() for weight in local)

    model = fit(mixture(**module), Measured(), **options)
    if "max_steps" in options:
        model.trainer.save_checkpoint("stop.ckpt")
    return origins(model), getattr(model, "held", None)


@pytest.mark.parametrize(
    ("strategy", "workers"), [("ddp", 0), ("ddp", 2), ("fsdp2", 0), ("fsdp1", 0)]
)
def test_each_rank_trains_on_its_own_slice(strategy, workers):
    results = on_ranks(2, train, strategy, 2, {"num_workers": workers}, {})
    assert [steps for steps, _ in results] == [expected(0, 2), expected(1, 2)]
    held = [count for _, count in results]
    assert held == [22, 22] if strategy == "ddp" else max(held) < 22 <= sum(held)


def test_tensor_parallel_peers_get_the_same_rows():
    results = on_ranks(4, train, "tensor", 4, {}, {})
    assert [steps for steps, _ in results] == [expected(rank // 2, 2) for rank in range(4)]
    assert all(held < 11 for _, held in results)


SCRIPT = """
import json, os, sys
import torch.distributed as dist
from test_ranks import Recorder, fit, mixture, origins

class Saving(Recorder):
    def on_train_end(self):
        json.dump(origins(self), open(f"rank{self.global_rank}.json", "w"))

if __name__ == "__main__":
    fit(mixture(), Saving(), max_epochs=2, **json.loads(sys.argv[1]))
    # Lightning leaves a Gloo group open, and its threads can abort a process that exits at once.
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()
"""


def check_saved_ranks():
    for rank in (0, 1):
        saved = json.loads(Path(f"rank{rank}.json").read_text())
        assert saved == json.loads(json.dumps(expected(rank, 2)))


@pytest.mark.parametrize("options", [{}, {"strategy": "ddp_spawn"}], ids=["default", "spawn"])
def test_lightning_starts_the_ranks_itself(options):
    Path("script.py").write_text(SCRIPT)
    run("script.py", json.dumps({"devices": 2, **options}))
    check_saved_ranks()


def test_two_nodes_under_torchrun():
    Path("script.py").write_text(SCRIPT)
    shared = (
        "--nnodes=2",
        "--nproc-per-node=1",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    )
    options = json.dumps({"devices": 1, "num_nodes": 2, "strategy": "ddp"})
    nodes = [
        start("-m", "torch.distributed.run", *shared, f"--node-rank={node}", "script.py", options)
        for node in (0, 1)
    ]
    # If one node fails, the other waits for it. Both outputs are needed to see why.
    with ThreadPoolExecutor(2) as pool:
        errors = [each.exception() for each in [pool.submit(finish, node) for node in nodes]]
    assert not any(errors), "\n".join(map(str, errors))
    check_saved_ranks()


def resume_everywhere(strategy):
    def make():
        return mixture(batch_size=5)

    options = {
        "devices": 2,
        "accumulate_grad_batches": 2,
        "strategy": lambda: STRATEGIES[strategy](2),
    }
    return len(check_every_resume(make, lambda: Recorder(scheduled=True), **options))


@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
def test_a_resume_on_two_ranks_is_exact_at_every_step(strategy):
    assert on_ranks(2, resume_everywhere, strategy) == [8, 8]


def global_batches(results):
    return [flat(step) for step in zip(*(steps for steps, _ in results), strict=True)]


@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
@pytest.mark.parametrize(("before", "after"), [(2, 1), (1, 2), (2, 3)])
def test_a_resume_on_other_ranks_keeps_each_global_batch(strategy, before, after):
    first = on_ranks(before, train, strategy, before, {"batch_size": 6 // before}, {"max_steps": 8})
    module = {"batch_size": 6 // after, "num_workers": 1}
    rest = on_ranks(after, train, strategy, after, module, {"ckpt_path": "stop.ckpt"})
    assert global_batches(first) + global_batches(rest) == expected(0, 1, batch_size=6)


def test_a_resume_under_fsdp1_with_another_global_batch_loses_nothing():
    first = on_ranks(2, train, "fsdp1", 2, {}, {"max_steps": 2})
    rest = on_ranks(
        2, train, "fsdp1", 2, {"batch_size": 4}, {"ckpt_path": "stop.ckpt", "max_epochs": 1}
    )
    assert flat(global_batches(first) + global_batches(rest)) == flat(expected(0, 1, epochs=1))


def train_until_killed():
    class Doomed(Recorder):
        def on_train_batch_start(self, *_):
            if self.global_step == 15:
                os.kill(os.getpid(), signal.SIGKILL)

    saver = ModelCheckpoint(".", every_n_train_steps=2, save_last=True)
    fit(mixture(), Doomed(), max_epochs=2, callbacks=[saver], enable_checkpointing=True)


def test_a_killed_process_resumes_from_its_last_checkpoint():
    assert in_process(train_until_killed) == -signal.SIGKILL
    resumed, whole = (
        fit(mixture(), ckpt_path="last.ckpt", max_epochs=2),
        fit(mixture(), max_epochs=2),
    )
    assert resumed.steps == whole.steps[14:] and weights(resumed) == weights(whole)


def evaluate(strategy, ranks):
    results = []
    for loaders, size in (("combined", 2), ("per_source", 1), ("per_source", 3)):
        model, data = Evaluator("ab"), mixture(eval_loaders=loaders, eval_batch_size=size)
        runner = trainer(devices=ranks, strategy=STRATEGIES[strategy](ranks), inference_mode=False)
        runner.validate(model, datamodule=data, verbose=False)
        results.append(model.means)
    return results


@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
def test_seven_rows_and_three_on_four_ranks_give_the_one_process_metric(strategy):
    model = Evaluator("ab")
    trainer().validate(model, datamodule=mixture(), verbose=False)
    assert on_ranks(4, evaluate, strategy, 4) == [[model.means] * 3] * 4


def logged(row):
    with open("calls.log", "a") as log:
        log.write(f"{os.environ['RANK']}\n")
    return True


def prepare():
    data = SamplingDataModule({"a": {"path": "rows.jsonl", "filter": logged}}, 5)
    return len(fit(data, devices=2, max_epochs=1).steps)


def test_preparation_runs_once_for_a_node():
    write_jsonl("rows.jsonl", [{"id": n} for n in range(20)])
    assert on_ranks(2, prepare) == [2, 2]
    assert Path("calls.log").read_text().split() == ["0"] * 20


def fail_in_setup(case):
    rank = int(os.environ["RANK"])
    source = (
        Numbers(20 + rank) if case == "differ" else "missing.jsonl" if case == rank else Numbers(20)
    )
    with pytest.raises(SamplingError) as caught:
        fit(SamplingDataModule({"a": source}), devices=2, max_epochs=1)
    return str(caught.value)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (0, "missing.jsonl does not exist"),
        (1, "missing.jsonl does not exist"),
        ("differ", "rows was 20, now 21"),
    ],
)
def test_a_failure_on_one_rank_ends_all(case, message):
    assert all(message in error for error in on_ranks(2, fail_in_setup, case, timeout=60))


def with_fabric():
    fabric = Fabric(accelerator="cpu", devices=2)
    fabric.launch()
    data = mixture()
    loader = fabric.setup_dataloaders(data.train_dataloader())
    return drawn(data, loader) + drawn(data, loader)


def test_fabric_does_not_shard_again():
    assert on_ranks(2, with_fabric) == [expected(0, 2), expected(1, 2)]


def previewed(case):
    texts = [{"text": "abcdefghij"[: 1 + n % 10] * (1 + n % 3)} for n in range(45)]
    sources = {"a": {"dataset": texts, "weight": 2}, "b": {"dataset": texts[:20], "weight": 1}}
    stages = [{"from_sample": 40, "weights": {"b": 5}}]
    lm = {"tokenizer": "bytes", "max_length": 40, "packing": "best_fit"}
    options = {"plain": {}, "per_source": {"batching": "per_source", "schedule": stages}}
    return SamplingDataModule(sources, 2, epoch_size=30, lm=lm, num_workers=2, **options[case])


def train_previewed(case):
    model = fit(previewed(case), devices=2, max_epochs=3)
    return model.steps, model.trainer.logger.params


@pytest.mark.parametrize("case", ["plain", "per_source"])
def test_the_preview_and_origin_at_equal_what_two_ranks_consumed(case):
    (first, logged_counts), (second, _) = on_ranks(2, train_previewed, case)
    data = previewed(case)
    assert logged_counts == {"samples_per_epoch/a": 20, "samples_per_epoch/b": 10}
    for epoch in range(3):
        preview = data.preview(epoch, world_size=2)
        steps = [step for step in zip(first, second, strict=True) if step[0]["at"][0] == epoch]
        samples = sum(len(rank["values"]) for step in steps for rank in step)
        assert len(steps) == preview.steps
        assert samples == sum(preview.counts.values()) - preview.to_dict()["left_out_samples"]
        for batch_idx, (zero, one) in enumerate(steps):
            origin = data.origin_at(epoch, batch_idx, world_size=2)
            assert (
                list(zip(origin.sources, origin.rows, strict=True))
                == zero["origin"] + one["origin"]
            )


def with_an_early_loader():
    loader = mixture().train_dataloader()
    with pytest.raises(SamplingError) as caught:
        trainer(devices=2, max_epochs=1).fit(Recorder(), loader)
    return str(caught.value)


def test_a_loader_made_before_the_ranks_is_refused():
    assert all("before the ranks started" in error for error in on_ranks(2, with_an_early_loader))
