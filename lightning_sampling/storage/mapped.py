"""Users' files that are memory-mapped, or that another library reads for us.

A change to one would show in the rows, or end in SIGBUS.
"""

import os
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lightning_sampling.errors import SamplingError
from lightning_sampling.plan.integers import Ints

_FEW_FILES = 16


def mapped(path: Path, dtype: Any, count: int = -1, offset: int = 0) -> NDArray[Any]:
    # Unlike NumPy's, Arrow's maps need no file descriptor once they are made.
    with pa.memory_map(str(path)) as file:
        return np.frombuffer(file.read_buffer(), dtype, count, offset)


class MappedFiles:
    """`blocks` are runs of rows: how many each has, and the files that hold them.

    With `is_mapped_for_good` the maps exist already, and outlive a file that is deleted or that
    another takes the name of.
    """

    def __init__(
        self, where: str, blocks: Sequence[tuple[int, Sequence[str]]], is_mapped_for_good: bool
    ) -> None:
        self._where, self._is_mapped_for_good = where, is_mapped_for_good
        self._ends = np.cumsum([rows for rows, _ in blocks])
        self._states = [{path: _state(path) for path in paths} for _, paths in blocks]
        self._next_sweep = 0.0
        self.has_blocks = len(blocks) > 1

    def __getstate__(self) -> dict[str, Any]:
        """Another process maps them anew."""
        return {**vars(self), "_is_mapped_for_good": False, "_next_sweep": 0.0}

    def sweep(self) -> None:
        """For a reader whose place is not known: all files, in at most a tenth of its time."""
        if (begin := time.monotonic()) >= self._next_sweep:
            self.check(None)
            if sum(map(len, self._states)) > _FEW_FILES:
                self._next_sweep = begin + 10 * (time.monotonic() - begin)

    def check(self, rows: Ints | None) -> None:
        """Call this before each read. It looks at the files that hold these rows, or at all."""
        blocks: Iterable[int] = range(len(self._states))
        if rows is not None and self.has_blocks:
            blocks = set(self._ends.searchsorted(rows, "right").tolist())
        for block in blocks:
            for path, before in self._states[block].items():
                now = _state(path)
                if now[1:] != before[1:] and (now[0] == before[0] or not self._is_mapped_for_good):
                    raise SamplingError(
                        f"{self._where}: {path} has changed since setup, so its rows are not those "
                        "that were counted and held out. Restore it, or start a new run. Write "
                        "new data under a new name."
                    )


def _state(path: str) -> tuple[int, ...]:
    try:
        stat = os.stat(path)
    except FileNotFoundError:
        return (-1,)
    return stat.st_ino, stat.st_size, stat.st_mtime_ns
