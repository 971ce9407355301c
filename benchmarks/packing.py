"""Best-fit packing beside TRL's."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow.compute as pc
from torch.utils.data import DataLoader
from trl import pack_dataset
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

from benchmarks import corpus
from benchmarks.measure import Result, against_best, in_fresh_process, medians, rate, seconds_of
from lightning_sampling import SamplingDataModule

LENGTH, BATCH = 2048, 8


def results(folder: Path, scale: int) -> Iterator[Result]:
    rows = corpus.on_disk(corpus.documents(20_000 * scale), folder / "documents")
    tokens = pc.sum(pc.list_value_length(rows.data.table["input_ids"])).as_py()

    def ours() -> Any:
        lm = {"max_length": LENGTH, "packing": "best_fit"}
        return SamplingDataModule({"a": rows}, BATCH, lm=lm).train_dataloader()

    def theirs(**options: Any) -> Any:
        packed = pack_dataset(rows, LENGTH, "bfd", {"keep_in_memory": True, **options})
        collate = DataCollatorForLanguageModeling(pad_token_id=0, padding_free=True)
        return DataLoader(packed, BATCH, shuffle=True, collate_fn=collate)

    def to_first_batch(make: Callable[[], Any]) -> Callable[[], float]:
        return partial(seconds_of, lambda: next(iter(make())))

    makers = {"ours": ours, "TRL": theirs, "TRL in one batch": lambda: theirs(batch_size=None)}
    seconds = medians({name: to_first_batch(make) for name, make in makers.items()})

    def fill(make: Callable[[], Any]) -> float:
        return float(tokens / LENGTH / in_fresh_process(lambda: len(make().dataset)))

    shown = {name: f"{seconds[name]:.2f} s, {fill(make):.3%} full" for name, make in makers.items()}
    ours_shown, ratio = (
        shown.pop("ours"),
        min(seconds["TRL"], seconds["TRL in one batch"]) / seconds["ours"],
    )
    peers = "; ".join(f"{name} {text}" for name, text in shown.items())
    yield Result("Best-fit packing, to the first batch", ours_shown, peers, ratio)

    def count(batch: Any) -> int:
        return int(batch["input_ids"].numel())

    rates = medians({"ours": lambda: rate(ours(), count), "TRL": lambda: rate(theirs(), count)})
    yield against_best("Packed tokens", rates, "tokens/s")
