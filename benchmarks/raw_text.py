"""Tokenize and pack raw text as it streams, beside Zephon and the tokenizer alone.

python -m benchmarks.raw_text
"""

import json
import logging
import os
import pickle
import sysconfig
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Any

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
from transformers import AutoTokenizer
from zephon import Pipeline
from zephon.io import Dataset
from zephon.work import StaticMixtureWorkSource

from benchmarks.measure import in_fresh_process, short
from lightning_sampling import SamplingDataModule

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHARACTERS, ROW_CHARACTERS, FILES = 100_000_000, 2000, 8
LENGTH, BATCH_SIZE, TIMED_BATCHES, TURNS = 2048, 8, 200, 3
Opened = tuple[Iterator[Any], Callable[[], Any]]
"""The batches, and a function that returns the state after those taken so far."""
Opener = Callable[..., Opened]


def read_texts() -> Iterator[str]:
    """Yield pieces of the Python source of the installed packages."""
    for path in sorted(Path(sysconfig.get_path("purelib")).rglob("*.py")):
        text = path.read_text(errors="replace")
        for begin in range(0, len(text) - ROW_CHARACTERS, ROW_CHARACTERS):
            yield text[begin : begin + ROW_CHARACTERS]


def write(folder: Path, texts: list[str]) -> Path:
    folder.mkdir()
    for number in range(FILES):
        rows, path = [{"text": text} for text in texts[number::FILES]], folder / str(number)
        if folder.name == "Parquet":
            pq.write_table(pa.Table.from_pylist(rows), f"{path}.parquet", 500)
        else:
            path.with_suffix(".jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


def ours(folder: Path, tokenizer: Any, ranks: int, state: Any = None) -> Opened:
    source = {"path": str(folder), "streaming": True, "max_samples": 10**9}
    lm = {"tokenizer": tokenizer, "max_length": LENGTH, "packing": "concat"}
    loader = SamplingDataModule({"text": source}, BATCH_SIZE, lm=lm).train_dataloader(0, ranks)
    if state:
        loader.load_state_dict(state)
    return iter(loader), loader.state_dict


def zephon(folder: Path, tokenizer: Any, ranks: int, state: Any = None) -> Opened:
    datasets = [Dataset.from_path("text", str(folder))]
    work = StaticMixtureWorkSource(datasets, {"text": 1.0}, exhausted_policy="repeat")
    pipeline = (
        Pipeline(work)
        .tokenize(tokenizer, field="text", special_tokens="eos", add_attention_mask=False)
        .pack_flat(LENGTH, algorithm="wrap")
        .batch(BATCH_SIZE)
        # One process does all the work, as ours does without workers.
        .options(
            runner="inline", world_size=ranks, aggregate_dir=tempfile.mkdtemp(dir=folder.parent)
        )
    )
    if state:
        pipeline.restore(state)
    return (batch.to_training() for batch in pipeline), pipeline.checkpoint


def alone(texts: list[str], tokenizer: Any) -> float:
    began, tokens = time.process_time(), 0
    for begin in range(5):
        encode = tokenizer.backend_tokenizer.encode_batch_fast
        tokens += sum(len(encoding.ids) for encoding in encode(texts[begin:50_000:50]))
    return tokens / (time.process_time() - began)


def measure(open_loader: Opener, steps: int) -> tuple[float, float, float]:
    """Return the first batch's CPU seconds, the later tokens for each CPU second, and MB."""
    began, held = time.process_time(), psutil.Process().memory_info().rss
    batches, _ = open_loader()
    next(batches)
    first = time.process_time()
    tokens = sum(batch["input_ids"].numel() for batch in islice(batches, steps))
    grown = psutil.Process().memory_info().rss - held
    return first - began, tokens / (time.process_time() - first), grown / 1e6


def save(open_loader: Opener, steps: int) -> Any:
    batches, get_state = open_loader()
    for _ in islice(batches, steps):
        pass
    return get_state()


def in_turns(openers: list[Opener], steps: int) -> list[list[float]]:
    turns = [
        [in_fresh_process(partial(measure, each, steps)) for each in openers] for _ in range(TURNS)
    ]
    return [list(map(median, zip(*own, strict=True))) for own in zip(*turns, strict=True)]


def main() -> None:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    texts = list(islice(read_texts(), CHARACTERS // ROW_CHARACTERS))
    assert len(texts) * ROW_CHARACTERS == CHARACTERS
    tokens = sum(map(len, tokenizer(texts[::100])["input_ids"])) * 100
    rate = median(in_fresh_process(partial(alone, texts, tokenizer)) for _ in range(TURNS))
    print(f"{short(tokens)} tokens. The tokenizer alone: {short(rate)} for each CPU second")
    with tempfile.TemporaryDirectory() as root:
        for name in ("JSON Lines", "Parquet"):
            folder = write(Path(root, name), texts)
            for ranks in (1, 4, 64):
                openers: list[Opener] = [
                    partial(f, folder, tokenizer, ranks) for f in (ours, zephon)
                ]
                own, peer = in_turns(openers, TIMED_BATCHES)
                print(
                    f"| {name} | {ranks} | {short(own[1])}, {short(peer[1])} "
                    f"| {own[1] / peer[1]:.2f}x | {own[1] / rate:.2f}x "
                    f"| {own[0]:.2f} s, {peer[0]:.2f} s | {own[2]:.0f}, {peer[2]:.0f} |",
                    flush=True,
                )
            for contender in (ours, zephon):
                opener = partial(contender, folder, tokenizer, 1)
                state = in_fresh_process(
                    partial(save, opener, int(0.85 * tokens / LENGTH / BATCH_SIZE))
                )
                ((seconds, *_),) = in_turns([partial(opener, state)], 1)
                size = len(pickle.dumps(state)) / 1e3
                print(f"{name}, {contender.__name__}, at 85%: {seconds:.2f} s, {size:.1f} kB")


if __name__ == "__main__":
    main()
