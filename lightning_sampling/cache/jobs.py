"""Costly work over rows that is built in shards, and then joined into one cache entry.

Converting files, `filter` and `map`, and tokenizing are the three subclasses of `ShardedJob`. Each
says how its input is split and how one shard is written. Counting bad rows over all shards and
joining the shards are the same for all three.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import ClassVar, Generic, TypeVar

from lightning_sampling.cache.entries import build_entry, is_built
from lightning_sampling.cache.failures import Failure, Failures, save_failures, saved_failures
from lightning_sampling.cache.shards import Advance, CacheShard, PreparationStep, ShardRunner
from lightning_sampling.cache.stored import join_rows, needs_merging, read_batches
from lightning_sampling.errors import SamplingError

Input = TypeVar("Input")
"""What one shard reads, such as a file or a range of rows."""


class ShardedJob(ABC, Generic[Input]):
    """A job that writes rows in shards. It is pickled with its shards, for other processes."""

    flags: ClassVar[tuple[str, ...]] = ()
    """The names of empty files that the joined entry gets if any shard has written them."""
    stop_flag: ClassVar[str | None] = None
    """The name of an empty file by which a shard ends the job. The entry then holds only that."""

    def __init__(self, where: str, max_bad_rows: int) -> None:
        self.where, self.max_bad_rows = where, max_bad_rows

    @abstractmethod
    def split(self, runner: ShardRunner) -> list[CacheShard]:
        """Return the shards in order. Each one calls `build_shard` with its input."""

    @abstractmethod
    def write(self, given: Input, folder: Path, failures: Failures, advance: Advance) -> None:
        """Write the result for one shard's input into `folder`, adding bad rows to `failures`."""

    @abstractmethod
    def make_relative(self, given: Input, failures: list[Failure]) -> list[Failure]:
        """Number bad rows from the shard's start, and take names out of their messages.

        An entry serves its rows at any position, in sources and files of any name.
        """

    @abstractmethod
    def make_absolute(self, failure: Failure) -> Failure:
        """Return a bad row as the user sees it, given its position in the input of all shards."""

    def join(self, folder: Path, shards: Sequence[CacheShard]) -> None:
        """Make `folder` give the rows of all shards."""
        join_rows(folder, [shard.folder for shard in shards])

    def build_shard(self, given: Input, folder: Path, advance: Advance) -> None:
        """Write one shard's result and its bad rows into `folder`."""
        with Failures(self.max_bad_rows) as failures:
            self.write(given, folder, failures, advance)
        if bad_rows := list(failures):
            _save_bad_rows(folder, self.make_relative(given, bad_rows))

    def run(
        self, runner: ShardRunner, step: PreparationStep, joined: Path
    ) -> tuple[Path, list[Failure]]:
        """Return the folder with the job's whole result, and the bad rows.

        The folder is the entry `joined`, which spares later runs even the splitting. A job with a
        single shard may return that shard's folder instead.
        """
        if is_built(self.where, joined):
            return joined, list(map(self.make_absolute, _load_bad_rows(joined)))

        shards = self.split(runner)
        bad_rows = self._build_shards(runner, step, shards)
        if bad_rows is None:
            flag = str(self.stop_flag)
            return build_entry(self.where, joined, lambda draft: (draft / flag).touch()), []
        reported = list(map(self.make_absolute, bad_rows))
        if len(shards) == 1 and not needs_merging(shards[0].folder):
            return shards[0].folder, reported

        def write_joined(draft: Path) -> None:
            self.join(draft, shards)
            _save_bad_rows(draft, bad_rows)
            for flag in self.flags:
                if any((shard.folder / flag).exists() for shard in shards):
                    (draft / flag).touch()

        began = time.monotonic()
        build_entry(self.where, joined, write_joined)
        step.seconds += time.monotonic() - began
        return joined, reported

    def _build_shards(
        self, runner: ShardRunner, step: PreparationStep, shards: list[CacheShard]
    ) -> list[Failure] | None:
        """Build the shards and return their bad rows, or None if one has set `stop_flag`.

        Bad rows are counted in order, so the error names the same row on any executor.
        """
        bad_rows: list[Failure] = []
        counted, offset = Failures(self.max_bad_rows), 0
        try:
            with closing(runner.cached_map(step, shards)) as folders:
                for shard, folder in zip(shards, folders, strict=True):
                    if self.stop_flag and (folder / self.stop_flag).exists():
                        return None
                    for failure in _load_bad_rows(folder):
                        bad_rows.append(Failure(shard.file, offset + failure.row, failure.message))
                        counted.add(self.make_absolute(bad_rows[-1]))
                    if shard is not shards[-1]:
                        offset += shard.size or sum(map(len, read_batches(folder)))
        except SamplingError as error:
            # With those of earlier shards, an earlier row of the failed shard may be one too many.
            counted.add_from(error)
            raise
        return bad_rows


def _save_bad_rows(folder: Path, failures: Sequence[Failure]) -> None:
    save_failures(folder, failures, lambda _: "")


def _load_bad_rows(folder: Path) -> list[Failure]:
    return saved_failures(folder, lambda _: "")
