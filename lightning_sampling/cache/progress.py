"""Show the progress of work that takes a while: as a bar in a terminal, and as lines in a log."""

import os
import sys
from typing import Any

import tqdm
import tqdm.auto

from lightning_sampling.errors import escape_controls

_FIRST_LINE_SECONDS, _LINE_SECONDS = 10, 60


class _Lines(tqdm.tqdm):  # type: ignore[misc]
    """Writes each update as a line of its own, with no control characters."""

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        if msg != "":
            print(self, file=self.fp, flush=True)
            self.mininterval = _LINE_SECONDS
        return False


def is_first_rank() -> bool:
    """Return whether the environment makes this rank 0. No process group need exist yet."""
    ranks = filter(None, map(os.environ.get, ("RANK", "LOCAL_RANK", "SLURM_PROCID")))
    return next(ranks, "0") == "0"


def progress_bar(label: str, total: int | None = None, step: int = 0) -> "tqdm.tqdm[Any]":
    """Return a display of the rows that are done, `step` at a time, on the first rank."""
    if total and total <= step:
        return tqdm.tqdm(disable=True)
    is_disabled = os.environ.get("TQDM_DISABLE", "").lower() not in ("", "0", "false")
    options = {"desc": escape_controls(label), "total": total, "unit": " rows"}
    options["disable"] = is_disabled or not is_first_rank()
    if "ipykernel" in sys.modules or (sys.stderr and sys.stderr.isatty()):
        return tqdm.auto.tqdm(delay=1, **options)
    line = "{desc}: {n:,}" + (" of {total:,}" if total else "") + " rows in {elapsed}"
    return _Lines(
        delay=_FIRST_LINE_SECONDS, bar_format=line, leave=False, maxinterval=float("inf"), **options
    )
