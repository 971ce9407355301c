"""Map costly work over shards, each of which is a cache entry of its own.

`ShardRunner.cached_map` skips the shards that the cache has, and gives the others to a
`concurrent.futures.Executor`. A job that is killed keeps the shards that it has finished, and any
process that shares the cache can build any shard.

    shards = [Part(entry(where, "hash", key), partial(write_hash, file)) for key, file in files]
    for folder in runner.cached_map(runner.add_step(where, "hashing"), shards):
        print((folder / "hash").read_text())
"""

import os
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from lightning_sampling.cache.entries import build_entry, explain_os_errors, is_built
from lightning_sampling.cache.failures import NO_SHARD
from lightning_sampling.cache.folders import cache_root
from lightning_sampling.cache.outcome import Outcome
from lightning_sampling.cache.progress import progress_bar
from lightning_sampling.errors import SamplingError

T = TypeVar("T")

Advance = Callable[[int], object]
"""A callback that moves a progress bar on by a number of rows."""
Task = Callable[[int], Outcome]
"""The function that an executor calls to build the shard at an index."""


class CacheShard(NamedTuple):
    """A shard: one cache entry, and the function that writes it."""

    folder: Path
    """The entry, whose name is a hash of all that its contents depend on."""
    write: Callable[[Path, Advance], object]
    """The function that writes the contents into an empty folder."""
    size: int | None = None
    """The number of input rows, or None for a file that has not been read yet."""
    file: int = NO_SHARD
    """The index of the file that the shard converts, for the messages about its bad rows."""

    def build(self, where: str, advance: Advance) -> None:
        """Write the entry, unless the cache has it."""
        build_entry(where, self.folder, lambda draft: self.write(draft, advance))


@dataclass
class PreparationStep:
    """One step of preparing a source, such as tokenizing, and what that step took."""

    where: str
    """The source's config path."""
    name: str
    """The step's name in progress bars and errors."""
    user_objects: Mapping[str, Any] = field(default_factory=dict)
    """The user's objects that the shards hold, by config path, so that an error can name one."""
    ran: int = 0
    """The number of shards that were built."""
    found: int = 0
    """The number of shards that the cache had."""
    seconds: float = 0.0


class _InProcessExecutor(Executor):
    """An executor that runs each task in the calling thread, when its result is asked for."""

    def map(self, fn: Callable[..., T], *iterables: Iterable[Any], **_: Any) -> Iterator[T]:
        yield from map(fn, *iterables)


class ShardRunner:
    """Builds shards, and records the steps. A subclass may choose another executor."""

    width = 1
    """The number of shards that may be built at once."""
    is_remote = False
    """Whether the user has asked for the shards to be built by an executor."""

    def __init__(self) -> None:
        self._steps: list[PreparationStep] = []

    def add_step(
        self, where: str, doing: str, user_objects: Mapping[str, Any] | None = None
    ) -> PreparationStep:
        """Record a new step, and return it."""
        self._steps.append(PreparationStep(where, doing, user_objects or {}))
        return self._steps[-1]

    def take_steps(self) -> list[PreparationStep]:
        """Return the steps so far, without the user's objects, and forget them."""
        steps, self._steps = self._steps, []
        return [replace(step, user_objects={}) for step in steps]

    def run(self, step: PreparationStep, shards: Sequence[CacheShard]) -> list[Path]:
        """Build the shards that the cache lacks, and return the folders of all."""
        return list(self.cached_map(step, shards))

    def cached_map(
        self, step: PreparationStep, shards: Sequence[CacheShard]
    ) -> Generator[Path, None, None]:
        """Yield the folder of each shard in order, building those that the cache lacks.

        If several shards fail, the error is that of the first, whatever the executor. Closing the
        generator cancels the shards that have not started.
        """
        began = time.monotonic()
        are_cached = [is_built(step.where, shard.folder) for shard in shards]
        missing = [shard for shard, cached in zip(shards, are_cached, strict=True) if not cached]
        step.found += len(shards) - len(missing)
        if not missing:
            yield from (shard.folder for shard in shards)
            return

        sizes = [shard.size or 0 for shard in missing]
        total_rows = sum(sizes) if all(sizes) else None
        with ExitStack() as stack:
            bar = stack.enter_context(progress_bar(f"{step.where}: {step.name}", total_rows))
            executor, task = stack.enter_context(self._open_executor(step, missing, bar.update))
            outcomes: Any = executor.map(task, range(len(missing)))
            stack.enter_context(closing(outcomes))
            for index, shard in enumerate(shards):
                bar.set_postfix_str(f"shard {index + 1:,} of {len(shards):,}", refresh=False)
                if not are_cached[index]:
                    next(outcomes).replay(bar.update)
                    _check_visible(step.where, shard.folder)
                    step.ran += 1
                    step.seconds += time.monotonic() - began
                    began = time.monotonic()
                yield shard.folder

    @contextmanager
    def _open_executor(
        self, step: PreparationStep, shards: list[CacheShard], advance: Advance
    ) -> Iterator[tuple[Executor, Task]]:
        """Provide an executor, and the task with which it builds one of `shards`."""

        def build(index: int) -> Outcome:
            # In this process, progress, warnings and errors reach the user directly.
            shards[index].build(step.where, advance)
            return Outcome()

        yield _InProcessExecutor(), build


def unshared_cache_error(worker: str, cache: Path) -> SamplingError:
    """Return the error for a worker of the `executor` that sees another cache than this one."""
    return SamplingError(
        f"executor: {worker} does not share the cache {cache}, so its shards would be lost. Set "
        "the environment variable LIGHTNING_SAMPLING_CACHE to a folder that all workers have at "
        "the same path, or leave out executor."
    )


def _check_visible(where: str, folder: Path) -> None:
    """Raise if this process cannot see an entry that an executor reports as built."""
    with explain_os_errors(where, folder.parent):
        # Listing the parent makes a network disk forget that the entry was absent.
        if not (folder.exists() or folder.name in os.listdir(folder.parent)):
            raise unshared_cache_error("a worker", cache_root())
