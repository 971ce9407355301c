"""Trained tokens a second of `experiment=sft`, with and without bucketing, on the same rows.

python -m benchmarks.fine_tuning +data.sources.mine.path=chats.jsonl [OVERRIDE ...]
"""

import contextlib
import io
import sys
import time
from typing import Any

from hydra import compose, initialize_config_dir
from hydra.utils import instantiate
from lightning.pytorch import Callback

from lightning_sampling.command import CONF
from lightning_sampling.lm.sample import IGNORE_INDEX

UNPACKED = "experiment=sft", "data.lm.packing=none", "data.batch_size=8"
BATCHINGS = {
    "8 rows": [],
    "8 rows, bucketed": ["data.bucketing=true"],
    "`max_total: 768`": ["data.bucketing={max_total:768}"],
}


class Meter(Callback):
    trained = real = padded = 0

    def on_train_start(self, *_: Any) -> None:
        self.start = time.perf_counter()

    def on_train_batch_end(self, *arguments: Any, **_: Any) -> None:
        batch, self.seconds = arguments[3], time.perf_counter() - self.start
        self.trained += int((batch.labels != IGNORE_INDEX).sum())
        self.real += int((batch.origin_index >= 0).sum())
        self.padded += batch.input_ids.numel()


def main() -> None:
    print("| batches | padding | trained tokens/s |\n|---|---:|---:|")
    for name, overrides in BATCHINGS.items():
        with initialize_config_dir(str(CONF), version_base="1.3"):
            given = [*UNPACKED, *overrides, *sys.argv[1:]]
            config, meter = compose("config", given), Meter()
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = instantiate(config.trainer, default_root_dir=None, **quiet)
        trainer.callbacks.append(meter)
        with contextlib.redirect_stdout(io.StringIO()):
            trainer.fit(instantiate(config.model), datamodule=instantiate(config.data))
        padding, speed = 1 - meter.real / meter.padded, meter.trained / meter.seconds
        print(f"| {name} | {padding:.0%} | {speed:.0f} |", flush=True)


if __name__ == "__main__":
    main()
