"""Map files into memory, and watch users' files that are mapped or that another library reads.

A change to such a file would show in the rows, or end the process with SIGBUS.
"""

import os
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lightning_sampling.cache.versions import FileVersion, changed_file_problem
from lightning_sampling.errors import SamplingError
from lightning_sampling.order.integers import Ints

_FEW_FILES = 16

_Stat = tuple[int | None, int | None, int | None]
"""A file's inode, size and modification time. For a missing file, each is None."""


def map_array(path: Path, dtype: Any, count: int = -1, offset: int = 0) -> NDArray[Any]:
    """Return `count` values of a file from the byte `offset` on, as a memory-mapped array."""
    # Unlike NumPy's, Arrow's maps need no file descriptor once they are made.
    with pa.memory_map(str(path)) as file:
        return np.frombuffer(file.read_buffer(), dtype, count, offset)


class FileWatcher:
    """Raises if one of a source's files has changed since this object was made.

    `blocks` are consecutive runs of rows, each given as its length and the files that hold it.
    `is_mapped_for_good` says that the maps exist already, and so outlive a file that is deleted or
    replaced under its name.
    """

    def __init__(
        self, where: str, blocks: Sequence[tuple[int, Sequence[str]]], is_mapped_for_good: bool
    ) -> None:
        self._where, self._is_mapped_for_good = where, is_mapped_for_good
        self._block_ends = np.cumsum([rows for rows, _ in blocks])
        self._versions = [{path: _look_up(path) for path in paths} for _, paths in blocks]
        self._next_sweep = 0.0
        self.has_blocks = len(blocks) > 1

    def __getstate__(self) -> dict[str, Any]:
        # Another process maps the files anew.
        return {**vars(self), "_is_mapped_for_good": False, "_next_sweep": 0.0}

    def sweep(self) -> None:
        """Check all files, for a reader that does not tell which of them it is reading.

        With many files, some calls are skipped so that checking takes a tenth of the time at most.
        """
        if (begin := time.monotonic()) >= self._next_sweep:
            self.check(None)
            if sum(map(len, self._versions)) > _FEW_FILES:
                self._next_sweep = begin + 10 * (time.monotonic() - begin)

    def check(self, rows: Ints | None) -> None:
        """Check the files that hold these rows, or all files. Call this before each read."""
        blocks: Iterable[int] = range(len(self._versions))
        if rows is not None and self.has_blocks:
            blocks = set(self._block_ends.searchsorted(rows, "right").tolist())
        for block in blocks:
            for path, then in self._versions[block].items():
                if (now := _look_up(path)) != then:
                    self._refuse_change(path, then, now)

    def _refuse_change(self, path: str, then: _Stat, now: _Stat) -> None:
        if self._is_mapped_for_good and now[0] != then[0]:
            return
        before, after = (FileVersion(size, str(time)) for _, size, time in (then, now))
        if change := before.describe_change(after):
            change = "it is gone" if now[0] is None else change
            raise SamplingError(f"{self._where}: {path} {changed_file_problem(change)}")


def _look_up(path: str) -> _Stat:
    try:
        stat = os.stat(path)
    except FileNotFoundError:
        return None, None, None
    return stat.st_ino, stat.st_size, stat.st_mtime_ns
