"""Runs whose every batch and state must stay as in the release.

To record a release, put its source first on the path:

    PYTHONPATH=RELEASE:tests python -P -m support.release tests/fixtures/release_1.json
"""

import json
import os
import random
import sys
import tempfile
from itertools import islice
from pathlib import Path

import numpy as np
import torch

from lightning_sampling import SamplingDataModule

from support.data import Numbers, write_shards
from support.ranks import on_ranks

EPOCHS = 2


def noisy(row):
    noise = random.randrange(10) + 10 * np.random.randint(10) + 100 * int(torch.randint(10, ()))
    return {"id": 1000 * row["id"] + noise}


def is_kept(row):
    return row["id"] % 7 != 0


class Shuffling:
    def __iter__(self):
        return ({"id": 5000 + n} for n in random.sample(range(90), 90))


def stream(**options):
    return {"path": "shards", "streaming": True, "shuffle_buffer": 6, **options}


def texts(packing):
    sized = [{"text": "abcdefg"[n % 7] * (1 + n * n % 23)} for n in range(40)]
    sources = {"sized": {"dataset": sized, "val_split": 4}, "stream": stream(max_samples=16)}
    lm = {"tokenizer": "bytes", "max_length": 32, "packing": packing}
    return {"sources": sources, "lm": lm}


LANES = {
    "sources": {
        "sized": {"dataset": Numbers(12, 9000), "transform": noisy, "val_split": 3},
        "stream": stream(max_samples=50, transform=noisy, filter=is_kept, val_split=2),
    }
}
STAGES = {
    "sources": {
        "a": {"dataset": Numbers(31), "weight": 2},
        "b": {"dataset": Numbers(17, 1000), "weight": 1, "resample": "random"},
        "stream": stream(weight=1, fields={"id": "id"}),
    },
    "epoch_size": 53,
    "schedule": [{"from_sample": 29, "weights": {"b": 4}}, {"from_epoch": 1, "weights": {"a": 1}}],
}
IN_ORDER = STAGES | {
    "sources": STAGES["sources"] | {"stream": stream(weight=1, shuffle_buffer=None)},
    "shuffle": False,
    "batching": "per_source",
}
MAPS = {
    "sources": {
        "sized": {"dataset": Numbers(300), "map": noisy, "max_samples": 14},
        "stream": stream(max_samples=14, map=noisy),
        "iterable": {"dataset": Shuffling(), "max_samples": 14, "shuffle_buffer": 4},
    }
}

# Each stint is (ranks, batch size, workers, steps), and goes on from the state of the one before.
RUNS = {
    "lanes of workers": (LANES, [(1, 4, 2, 5), (1, 4, 2, 4), (1, 3, 3, 4), (1, 5, 0, None)]),
    "lanes of two ranks": (LANES, [(2, 2, 2, 5), (2, 2, 2, 3), (1, 4, 0, 2), (2, 3, 1, None)]),
    "lanes dealt anew": (LANES, [(1, 4, 2, 5), (1, 3, 3, 2), (1, 3, 3, None)]),
    "legs": (STAGES | {"batching": "per_source"}, [(1, 4, 0, 3), (1, 3, 0, 4), (1, 5, 0, None)]),
    "a shared lane": (IN_ORDER, [(2, 3, 0, 4), (1, 4, 0, None)]),
    "a schedule": (STAGES, [(1, 6, 0, 4), (1, 5, 0, None)]),
    "random maps": (MAPS, [(1, 6, 0, 3), (1, 6, 0, None)]),
    "concat": (texts("concat"), [(1, 2, 2, 5), (1, 3, 0, None)]),
    "best_fit": (texts("best_fit"), [(1, 2, 2, 5), (1, 3, 0, None)]),
}


def write_data():
    write_shards("shards", [3 + n * 5 % 7 for n in range(19)])


def stint(name, number, state):
    """For each rank, its batches, its validation batches, and the state at which it stopped."""
    ranks = RUNS[name][1][number][0]
    arguments = name, number, state
    return [_on_rank(*arguments)] if ranks == 1 else on_ranks(ranks, _on_rank, *arguments)


def _on_rank(name, number, state):
    options, stints = RUNS[name]
    ranks, batch_size, workers, steps = stints[number]
    if ranks > 1:
        torch.distributed.init_process_group("gloo")
    data = SamplingDataModule(batch_size=batch_size, num_workers=workers, seed=3, **options)
    loader = data.train_dataloader()
    if state:
        loader.load_state_dict(state)

    def seen(batches):
        for batch in batches:
            values = batch["id"] if "id" in batch else batch["labels"].sum(1)
            yield [data.origin.rows, values.tolist()]

    def training():
        for epoch in range(loader.sampler.epoch, EPOCHS):
            loader.sampler.set_epoch(epoch)
            yield from seen(loader)

    batches = list(islice(training(), steps))
    state = loader.state_dict()
    return {"batches": batches, "state": state, "validation": list(seen(data.val_dataloader()))}


def record(path):
    recorded = {}
    for name, (_, stints) in RUNS.items():
        state = None
        for number in range(len(stints)):
            recorded[f"{name}/{number}"] = by_rank = stint(name, number, state)
            state = by_rank[0]["state"]
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in recorded.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    from support import release

    target = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["LIGHTNING_SAMPLING_CACHE"] = f"{folder}/cache"
        write_data()
        release.record(target)
