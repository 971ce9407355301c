"""Functions that tell what was prepared, and by which process."""

import os
import random
import signal
from pathlib import Path

from lightning_sampling import SamplingDataModule
from lightning_sampling.integrations.datamodule import core_of

BYTES = {"tokenizer": "bytes", "max_length": 64}


class Logged:
    """A map that logs each row to a file. At the row `fatal` it kills its process, once."""

    def __init__(self, fatal=None):
        self.log, self.fatal = os.path.abspath("log"), fatal

    def __call__(self, row):
        if row["id"] == self.fatal and not os.path.exists(f"{self.log}.killed"):
            Path(f"{self.log}.killed").write_text(str(os.getpid()))
            os.kill(os.getpid(), signal.SIGKILL)
        with open(self.log, "a") as log:
            log.write(f"{row['id']} {os.getpid()}\n")
        return {"twice": 2 * row["id"]}


def logged():
    """Return the ids of the rows and of the processes that were logged since the last call."""
    lines = Path("log").read_text().splitlines() if Path("log").exists() else []
    Path("log").unlink(missing_ok=True)
    pairs = [tuple(map(int, line.split())) for line in lines]
    return sorted(row for row, _ in pairs), {pid for _, pid in pairs}


def is_not_seventh(row):
    return row["id"] % 7 != 0


def noisy(row):
    return {"text": f"{row['text']}{random.random():.6f}"}


def module(source, **options):
    return SamplingDataModule({"s": source}, 512, **options)


def parts_run(data):
    """Prepare the data, and return the number of shards built in each step that built any."""
    data.prepare_data()
    return {work.name: work.ran for work in core_of(data).mixture.work if work.ran}


def outcome(data):
    """Return the training and validation samples with their origins, and the module's state."""
    mixture = core_of(data).mixture
    loaders = [data.train_dataloader(), *[data.val_dataloader()] * bool(mixture.sources("val"))]
    batches = [
        (repr(batch) if type(batch) is list else batch.input_ids.tolist(), data.origin.rows)
        for loader in loaders
        for batch in loader
    ]
    # The record of the data names its files, and the tests compare other files with the same rows.
    return batches, data.state_dict() | {"data": None}
