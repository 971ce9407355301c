"""Work that is cut into parts, each of which writes an entry of the cache by itself.

So a job that is killed keeps the parts that it has finished, and any process can run any part.
"""

import time
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from lightning_sampling.errors import SamplingError
from lightning_sampling.storage.cache import filled, is_filled, progress
from lightning_sampling.storage.failures import (
    NO_PART,
    Failure,
    Failures,
    save_failures,
    saved_failures,
)
from lightning_sampling.storage.stored import batches_of, needs_merging

Advance = Callable[[int], object]
"""Told of rows as they are done."""
Finishing = Generator[None, None, None]


class Part(NamedTuple):
    folder: Path
    """Its entry, which is named for all that its result depends on."""
    job: Callable[[Path, Advance], object]
    """Fills a folder."""
    size: int | None = None
    """The rows that it is given. Those of a file are known once it is read."""
    file: int = NO_PART
    """The number of the file that it converts, which its failures name."""

    def run(self, where: str, advance: Advance) -> None:
        filled(where, self.folder, lambda draft: self.job(draft, advance))


@dataclass
class Work:
    """What some parts are for, and how many of them had to run."""

    where: str
    doing: str
    holds: Mapping[str, Any] = field(default_factory=dict)
    """By config path, what their jobs hold of the user's objects."""
    ran: int = 0
    found: int = 0
    seconds: float = 0.0


class Runner:
    """Runs the parts that the cache lacks, in this process."""

    width = 1
    """How many parts may run at once."""

    def __init__(self) -> None:
        self._work: list[Work] = []

    def work(self, where: str, doing: str, holds: Mapping[str, Any] | None = None) -> Work:
        self._work.append(Work(where, doing, holds or {}))
        return self._work[-1]

    def take_work(self) -> list[Work]:
        """All so far, without the objects that it held."""
        taken, self._work = self._work, []
        return [replace(work, holds={}) for work in taken]

    def run(
        self, work: Work, parts: Sequence[Part], then: Callable[[int], object] = lambda _: None
    ) -> None:
        """`then` gets each part's number in turn, once it is there. So of several parts that fail,
        the first is the one to raise, wherever they run."""
        began, are_missing = time.monotonic(), [not is_filled(work.where, p.folder) for p in parts]
        missing = [part for part, is_missing in zip(parts, are_missing, strict=True) if is_missing]
        work.found += len(parts) - len(missing)
        if not missing:
            for number in range(len(parts)):
                then(number)
            return
        sizes = [part.size or 0 for part in missing]
        total = sum(sizes) if all(sizes) else None
        with progress(f"{work.where}: {work.doing}", total) as bar:
            with closing(self._finishing(work, missing, bar.update)) as finishing:
                for number, is_missing in enumerate(are_missing):
                    bar.set_postfix_str(f"part {number + 1:,} of {len(parts):,}", refresh=False)
                    if is_missing:
                        next(finishing)
                        work.ran += 1
                    then(number)
        work.seconds += time.monotonic() - began

    def _finishing(self, work: Work, parts: list[Part], advance: Advance) -> Finishing:
        """Yields as each part in turn is finished."""
        for part in parts:
            part.run(work.where, advance)
            yield


@dataclass(frozen=True)
class Joining:
    """How the results of parts become one."""

    join: Callable[[Path, Sequence[Part]], object]
    """Fills a folder from the parts' own."""
    named: Callable[[Failure], Failure]
    """A failure as it is kept, with its file and its place among the rows of all, as it is shown.
    An entry serves rows of any number, in sources and files of any name."""
    max_bad_rows: int


def assembled(
    runner: Runner, work: Work, whole: Path, cut: Callable[[], list[Part]], joining: Joining
) -> tuple[Path, list[Failure]]:
    """The folder with the result of all parts, and the rows that failed. That is the entry `whole`,
    so that later starts need not even cut the work, or else the only part's."""
    if is_filled(work.where, whole):
        return whole, list(map(joining.named, _kept_failures(whole)))
    parts, kept, failures, begin = cut(), list[Failure](), Failures(joining.max_bad_rows), 0

    def count_failures(number: int) -> None:
        nonlocal begin
        part = parts[number]
        for failure in _kept_failures(part.folder):
            kept.append(Failure(part.file, begin + failure.row, failure.message))
            failures.add(joining.named(kept[-1]))
        if number + 1 < len(parts):
            begin += part.size or sum(map(len, batches_of(part.folder)))

    def join(folder: Path) -> None:
        joining.join(folder, parts)
        keep_failures(folder, kept)

    try:
        runner.run(work, parts, count_failures)
    except SamplingError as error:
        failures.add_from(error)
        raise
    if len(parts) == 1 and not needs_merging(parts[0].folder):
        return parts[0].folder, list(failures)
    began = time.monotonic()
    filled(work.where, whole, join)
    work.seconds += time.monotonic() - began
    return whole, list(failures)


def keep_failures(folder: Path, failures: Sequence[Failure]) -> None:
    """By their places in the part, and without what `Joining.named` adds."""
    save_failures(folder, failures, lambda _: "")


def _kept_failures(folder: Path) -> list[Failure]:
    return saved_failures(folder, lambda _: "")
