"""Language-model runs of the second release, commit 5042834, whose samples a fresh run corrects.

They use the public API alone. To record them, put that release's source first on the path:

    PYTHONPATH=RELEASE:tests python -P -m support.release_2_lm tests/fixtures/release_2/lm.json
"""

import json
import os
import sys
import tempfile
import zlib
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from lightning_sampling import SamplingDataModule

from support.chats import assistant, call, chat, result, template, tokenizer, user
from support.data import write_jsonl

TEXTS = [{"text": f"{n} " * (3 + 2 * n)} for n in range(12)]
ANSWERS = [{"prompt": f"{n}? ", "completion": "so " * (1 + n)} for n in range(12)]
PAIRS = [{"prompt": "?", "chosen": "a" * n + "b", "rejected": "a" * n + "c"} for n in range(24)]
TOOLS = [{"name": "f", "description": "d", "parameters": {"properties": {"x": {"default": None}}}}]
TRIPS = [
    chat(user(str(n)), call(), result({"x": n, "y": None}), assistant(), tools=TOOLS)
    for n in range(12)
]
STREAM = {"streaming": True, "max_samples": 12, "shuffle_buffer": 5}


def stream(rows):
    return {"path": write_jsonl("a.jsonl", rows), **STREAM}


def on_demand():
    pq.write_table(pa.Table.from_pylist(TEXTS), "a.parquet", 3)
    return {"path": "a.parquet", "on_demand": True}


def masked_tokens():
    np.arange(1, 601, dtype="<u2").tofile("0.ds")
    np.arange(50, 601, 50, dtype="<u8").tofile("0.ds.index")
    (np.arange(600) % 100 > 70).tofile("0.ds.loss")
    return {"path": "0.ds", "load": {"documents": True}, "on_demand": True}


def with_chats(**lm):
    return {"tokenizer": tokenizer(), "max_length": 400, **lm}


RUNS = {
    "long rows": lambda: ({"a": TEXTS, "b": ANSWERS, "c": TEXTS + ANSWERS}, {}),
    "long rows of a stream": lambda: ({"a": stream(ANSWERS + TEXTS)}, {"packing": "best_fit"}),
    "long rows on demand": lambda: ({"a": on_demand(), "b": TEXTS}, {}),
    "concat": lambda: ({"a": ANSWERS[:6] * 4, "b": TEXTS}, {"packing": "concat"}),
    "split pairs": lambda: ({"a": PAIRS, "b": TEXTS}, {"overflow": "split"}),
    "tied pairs": lambda: ({"a": PAIRS}, {"overflow": "truncate"}),
    "masked tokens": lambda: ({"a": masked_tokens()}, {"packing": "concat", "tokenizer": None}),
    "labels": lambda: ({"a": [row | {"label": False} for row in ANSWERS[:6] * 2]}, {}),
    "schemas": lambda: ({"a": TRIPS}, with_chats()),
    "schemas of a stream": lambda: ({"a": stream(TRIPS)}, with_chats(packing="best_fit")),
    "dropped schemas": lambda: ({"a": TRIPS}, with_chats(chat_template=template(head=""))),
}


def make(name, lm_changes=None, source_changes=None):
    sources, lm = RUNS[name]()
    if source_changes:
        sources["a"] |= source_changes
    lm = {"tokenizer": "bytes", "max_length": 24, **lm, **(lm_changes or {})}
    return SamplingDataModule(sources, 2, lm=lm)


def go_on(data, state, steps=None):
    """Return a checksum of each of the next batches after a state, and the state after those."""
    loader = data.train_dataloader()
    if state:
        loader.load_state_dict(state)
    listed = ([each.input_ids.tolist(), each.labels.tolist()] for each in islice(loader, steps))
    return [zlib.crc32(str(batch).encode()) for batch in listed], loader.state_dict()


def record(name):
    state = go_on(make(name), None, 1)[1]
    return {"state": state, "rest": go_on(make(name), state)[0]}


if __name__ == "__main__":
    target = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.environ["LIGHTNING_SAMPLING_CACHE"] = f"{scratch}/cache"
        recorded = {name: record(name) for name in RUNS}
        target.write_text(json.dumps(recorded, separators=(",", ":")) + "\n")
