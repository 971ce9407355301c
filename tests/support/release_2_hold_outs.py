"""Runs of the second release, commit 5042834, whose rows or classes a fresh run now corrects.

They use the public API alone. To record them, put that release's source first on the path:

    PYTHONPATH=RELEASE:tests python -P -m support.release_2_hold_outs \\
        tests/fixtures/release_2/hold_outs.json
"""

import json
import os
import sys
import tempfile
from itertools import islice
from pathlib import Path

import datasets
import torch

from lightning_sampling import SamplingDataModule

from support.changing import fit, module, write

FILES = {"a": range(30), "b": range(30, 60)}


def labelled(*names):
    features = datasets.Features({"label": datasets.ClassLabel(names=list(names))})
    return datasets.Dataset.from_dict({"label": [*range(len(names))] * 6}, features)


def two_views(**options):
    source = write("jsonl", FILES) | {"val_split": 12, "fields": {"label": "id"}}
    return SamplingDataModule({"x": source, "y": source}, 4, **options)


def groups(**options):
    sources = {
        name: {
            "dataset": [{"label": row // 2} for row in rows],
            "val_split": 12,
            "hold_out_by": "label",
        }
        for name, rows in (("x", range(40)), ("y", range(20, 120)))
    }
    return SamplingDataModule(sources, 4, **options)


def duplicates(**options):
    source = {"dataset": [{"input_ids": [1, row % 10]} for row in range(40)], "val_split": 3}
    return SamplingDataModule({"x": source}, 4, lm={"max_length": 2}, **options)


def classes(*more, **options):
    tables = labelled("elk", "dog", *more), labelled("cat", "dog"), labelled("pear", "fig")
    return SamplingDataModule(dict(zip("xyz", tables, strict=True)), 4, **options)


RUNS = {make.__name__: make for make in (two_views, groups, duplicates, classes)}
HOLD_OUTS = {
    "share": {"val_split": 0.2},
    "hash": {"val_split": 0.3, "hold_out_by": "group"},
    "slices": {"split": "train[:80%]", "val_split": "train[80%:]"},
    "stream": {"val_split": 5, "streaming": True, "max_samples": 40},
}


def go_on(data, state, steps=None):
    """Return the next steps after a state, the validation batches, and the state after those."""

    def values(loader):
        return [
            (batch["label"] if "label" in batch else batch.input_ids).tolist() for batch in loader
        ]

    data.load_state_dict(state)
    return [
        values(islice(data.train_dataloader(), steps)),
        values(data.val_dataloader()),
        data.state_dict(),
    ]


def record():
    recorded = {}
    for name, make in RUNS.items():
        state = go_on(make(), {}, 2)[2]
        rest, validation, _ = go_on(make(), state)
        recorded[name] = {"state": state, "rest": rest, "validation": validation}
    for name, options in HOLD_OUTS.items():
        model = fit(module({"s": write("jsonl", FILES) | options}))
        state = torch.load("a.ckpt", weights_only=False)["SamplingDataModule"]
        recorded[name] = {"state": state, "validation": sorted(model.evaluated)}
    return recorded


if __name__ == "__main__":
    target = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.environ["LIGHTNING_SAMPLING_CACHE"] = f"{scratch}/cache"
        target.write_text(json.dumps(record(), separators=(",", ":")) + "\n")
