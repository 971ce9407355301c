"""Time and memory at ten times the data, and what a worker holds of its own."""

import multiprocessing
import os
import shutil
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import psutil
from datasets import load_from_disk

from benchmarks import corpus
from benchmarks.measure import cost, in_fresh_process
from lightning_sampling import SamplingDataModule

PACKED = {"max_length": 2048, "packing": "best_fit"}


def first_batch(source: Any, **options: Any) -> Any:
    return next(iter(SamplingDataModule({"a": source}, 8, **options).train_dataloader()))


def whole_epoch(source: Any) -> None:
    for _ in SamplingDataModule({"a": source}, 64).train_dataloader():
        pass


def repeated(path: Path, header: str, body: str, megabytes: int) -> str:
    with path.open("w") as file:
        file.write(header)
        for _ in range(megabytes * 10**6 // len(body)):
            file.write(body)
    return str(path)


def worker_memory(source: Any, **options: Any) -> float:
    """The MB that one of two workers holds alone, mapped files aside."""
    data = SamplingDataModule({"a": source}, 8, num_workers=2, **options)
    batches = iter(data.train_dataloader())
    list(map(len, islice(batches, 200)))
    maps = psutil.Process(multiprocessing.active_children()[0].pid).memory_maps()
    return float(sum(mapping.private_dirty for mapping in maps if "/tmp" not in mapping.path) / 1e6)


def second(name: str, run: Callable[[], Any]) -> Any:
    """Mapped files are read once beforehand, so that the disk is not what is measured."""
    if not name.startswith("First read"):
        run()
    return run()


def table(folder: Path) -> Iterator[str]:
    texts = corpus.texts(2000, 0)
    lines = "".join(f'{{"text": "{text}", "label": {n}}}\n' for n, text in enumerate(texts))
    cells = "".join(f"{text},{n}\n" for n, text in enumerate(texts))

    def cases(scale: int) -> dict[str, Callable[[], Any]]:
        scaled = folder / f"scale{scale}"
        scaled.mkdir()
        jsonl = repeated(scaled / "rows.jsonl", "", lines, 100 * scale)
        csv = repeated(scaled / "rows.csv", "text,label\n", cells, 100 * scale)
        count = 200_000 * scale
        # This keeps the memory that it takes out of the process that starts the others.
        in_fresh_process(
            lambda: len(corpus.on_disk(corpus.labelled("tokens", count, 0), scaled / "tokens"))
        )
        in_fresh_process(lambda: len(corpus.on_disk(corpus.documents(count), scaled / "documents")))
        tokens, documents = (load_from_disk(scaled / name) for name in ("tokens", "documents"))
        os.sync()
        stream = {"path": jsonl, "streaming": True, "max_samples": 150_000 * scale}
        return {
            "First read of JSON Lines, 100 MB and 1 GB": partial(cost, partial(first_batch, jsonl)),
            "First read of CSV, 100 MB and 1 GB": partial(cost, partial(first_batch, csv)),
            "An epoch of Arrow rows, 0.2M and 2M": partial(cost, partial(whole_epoch, tokens)),
            "Streaming JSON Lines, 100 MB and 1 GB": partial(cost, partial(whole_epoch, stream)),
            "Best fit, 0.2M and 2M documents": partial(
                cost, partial(first_batch, documents, lm=PACKED)
            ),
            "A worker's own memory, Arrow rows": partial(
                in_fresh_process, partial(worker_memory, tokens)
            ),
            "A worker's own memory, best fit": partial(
                in_fresh_process, partial(worker_memory, documents, lm=PACKED)
            ),
        }

    measured = []
    for scale in (1, 10):
        measured.append({name: second(name, run) for name, run in cases(scale).items()})
        shutil.rmtree(folder / f"scale{scale}")
    yield "| work | 1x | 10x |\n|---|---:|---:|"
    for name in measured[0]:
        shown = (
            f"{v:.0f} MB" if isinstance(v, float) else f"{v[0]:.2f} s, {v[1]:.0f} MB"
            for v in (m[name] for m in measured)
        )
        yield f"| {name} | {' | '.join(shown)} |"
