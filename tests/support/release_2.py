"""Runs of the second release, commit 5042834, whose order and states every later one must follow.

They use the public API alone. To record them, put that release's source first on the path:

    PYTHONPATH=RELEASE:tests python -P -m support.release_2 tests/fixtures/release_2
"""

import json
import os
import sys
import tempfile
from itertools import islice
from pathlib import Path

import numpy as np
import torch

from lightning_sampling import SamplingDataModule

from support.data import Numbers, write_jsonl, write_shards
from support.ranks import on_ranks
from support.training import Recorder, fit

EPOCHS = 3
ID = {"id": "id"}


def write_data():
    write_shards("shards", [3 + n * 5 % 7 for n in range(19)], start=2000)
    write_shards("blocks", [30, 23, 41], ".parquet", start=3000)
    rows = [
        {"id": n, "label": n * n % 3, "group": n // 3, "size": 1 + n * 7 % 9} for n in range(60)
    ]
    write_jsonl("table.jsonl", rows)
    (np.arange(900) % 251).astype(np.uint16).tofile("tokens.bin")


def table(**options):
    return {"path": "table.jsonl", **options}


def stream(**options):
    return {"path": "shards", "streaming": True, "shuffle_buffer": 6, "fields": ID, **options}


def fails_now_and_then(row):
    if row["id"] % 11 == 3:
        raise ValueError("a bad row")
    return row


WEIGHTED = {
    "sources": {
        "a": table(weight=3, val_split=5),
        "b": {"dataset": Numbers(17, 1000), "weight": 1},
    },
    "epoch_size": 36,
}
STREAMED = WEIGHTED | {"sources": WEIGHTED["sources"] | {"s": stream(weight=2)}}
OPTIONS = {
    "reweighting": WEIGHTED,
    "reweighting per source": WEIGHTED | {"batching": "per_source"},
    "frequent reweighting": WEIGHTED,
    "a reweighted stream": STREAMED | {"num_workers": 2},
    "skips and a stage at a step": WEIGHTED
    | {
        "skip": [{"at_step": 2, "steps": 2}, {"at_step": 8, "steps": 3}],
        "schedule": [{"from_step": 6, "weights": {"b": 5}}],
    },
    "bucketing": {"sources": {"a": table(val_split=7)}, "bucketing": {"by": "size", "window": 20}},
    "a budget": {
        "sources": {"a": table(fraction=0.7, val_split=7)},
        "bucketing": {"by": "size", "window": 20, "max_total": 18},
    },
    "quotas": {
        "sources": {
            "a": table(batch_size=2, max_samples=21),
            "b": {"dataset": Numbers(7, 1000), "batch_size": 1},
        },
        "batching": "quota",
    },
    "own batch sizes": {
        "sources": {
            "a": table(max_samples=25),
            "b": {"dataset": Numbers(9, 1000), "batch_size": 1},
        },
        "batching": "per_source",
    },
    "partitions": {
        "sources": {
            "a": table(partition_by="label", partition_weights="equal", max_samples=40, val_split=6)
        }
    },
    "hold-outs by group": {"sources": {"a": table(hold_out_by="group", val_split=0.3)}},
    "hold-outs by class": {"sources": {"a": table(stratify_by="label", val_split=0.2)}},
    "folds by group and class": {
        "sources": {"a": table(hold_out_by="group", stratify_by="label", folds=3, fold=1)}
    },
    "replacements": {
        "sources": {
            "a": table(exclude=[1, 7, 30], max_samples=25, fields=ID),
            "b": {"dataset": Numbers(20, 1000), "transform": fails_now_and_then, "max_bad_rows": 5},
        }
    },
    "Parquet on demand": {
        "sources": {
            "a": {"path": "blocks", "on_demand": True, "shuffle_blocks": 3, "fraction": 0.5}
            | {"val_split": 9}
        }
    },
    "tokens on demand": {
        "sources": {"a": {"path": "tokens.bin", "on_demand": True, "load": {"dtype": "uint16"}}},
        "lm": {"max_length": 24},
    },
}
# By the number of the step after which they are made, counted over the first stage of a run.
REWEIGHTS = {
    "reweighting": {2: {"b": 7}},
    "reweighting per source": {2: {"b": 7}},
    "frequent reweighting": {step: {"b": 2 + step} for step in range(4)},
    "a reweighted stream": {2: {"s": 7}},
}
# Each stage is (ranks, batch size, steps), and goes on from the state of the one before.
STAGES = [(2, 2, 4), (2, 2, 3), (1, 5, None)]
FITS = ["a reweighted stream", "a budget", "skips and a stage at a step", "replacements"]


def module(name, batch_size):
    return SamplingDataModule(batch_size=batch_size, seed=3, **OPTIONS[name])


def run_stage(names, number, states):
    """By name, each rank's batches and validation rows, and the state at which it stopped."""
    ranks, arguments = STAGES[number][0], (names, number, states)
    by_rank = [_stage(*arguments)] if ranks == 1 else on_ranks(ranks, _stage, *arguments)
    return json.loads(json.dumps({name: [found[name] for found in by_rank] for name in names}))


def _stage(names, number, states):
    if STAGES[number][0] > 1:
        torch.distributed.init_process_group("gloo")
    return {name: _plain_loop(name, number, states.get(name)) for name in names}


def _plain_loop(name, number, state):
    _, batch_size, steps = STAGES[number]
    data = module(name, batch_size)
    loader = data.train_dataloader()
    if state:
        loader.load_state_dict(state)

    def training():
        for epoch in range(loader.sampler.epoch, EPOCHS):
            loader.set_epoch(epoch)
            yield from loader

    batches = []
    for step, batch in enumerate(islice(training(), steps)):
        values = batch["id"] if "id" in batch else batch["labels"].sum(1)
        batches.append([data.origin.sources, data.origin.rows, values.tolist()])
        if weights := not state and REWEIGHTS.get(name, {}).get(step):
            data.reweight(weights)
    state = loader.state_dict()
    validation = [[data.origin.sources, data.origin.rows] for _ in data.val_dataloader()]
    return {"batches": batches, "state": state, "validation": validation}


class Reweighting(Recorder):
    def __init__(self, name):
        super().__init__()
        self.reweights = REWEIGHTS.get(name, {})

    def training_step(self, batch, batch_idx):
        if weights := self.reweights.get(self.global_step):
            self.trainer.datamodule.reweight(weights)
        return super().training_step({"id": batch["id"]}, batch_idx)


def checkpoint(folder, name):
    return Path(folder, f"{name.replace(' ', '_')}.ckpt")


def resume_fits(folder, ranks):
    """By name, each rank's steps from the checkpoint that two ranks saved in this folder."""
    by_rank = [_fits(folder, 1)] if ranks == 1 else on_ranks(ranks, _fits, folder, ranks)
    return json.loads(json.dumps({name: [found[name] for found in by_rank] for name in FITS}))


def _fits(folder, ranks, saves=False):
    steps, options = {}, {"devices": ranks, "strategy": "ddp" if ranks > 1 else "auto"}
    for name in FITS:
        data, model, path = module(name, 4 // ranks), Reweighting(name), checkpoint(folder, name)
        if saves:
            fit(data, model, max_steps=4, **options).trainer.save_checkpoint(path)
        else:
            steps[name] = fit(data, model, path, max_epochs=2, **options).steps
    return steps


def record(folder):
    recorded, states = {}, {}
    for number in range(len(STAGES)):
        found = run_stage(list(OPTIONS), number, states)
        states = {name: by_rank[0]["state"] for name, by_rank in found.items()}
        for name, by_rank in found.items():
            for other in by_rank[1:]:
                del other["state"]
            recorded[f"{name}/{number}"] = by_rank
    on_ranks(2, _fits, folder, 2, True)
    for ranks in (1, 2):
        for name, steps in resume_fits(folder, ranks).items():
            recorded[f"{name}/fit on {ranks}"] = steps
    lines = (
        f"{json.dumps(key)}: {json.dumps(recorded[key], separators=(',', ':'))}"
        for key in sorted(recorded)
    )
    (folder / "runs.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    from support import release_2

    target = Path(sys.argv[1]).absolute()
    target.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.environ["LIGHTNING_SAMPLING_CACHE"] = f"{scratch}/cache"
        write_data()
        release_2.record(target)
