"""Apply `filter` and `map` to a whole source, in shards, and cache the result.

The result is always that of one pass in batches of `BATCH_ROWS`, each seeded by the source's name
and by where the batch begins. Most functions depend on neither, so the first attempt cuts shards
at the files' ends, and any source may reuse them. A shard in which the functions draw a random
number ends that attempt. The work is then split at whole batches, and keyed by its seeds.

A function that changes its own state as it runs, as one that drops duplicates does, must see all
rows in turn. Once that has been seen of it, its shards are no longer used (see `Passes`).
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from lightning_sampling.cache.entries import (
    CachedArray,
    build_entry,
    cached,
    cached_value,
    entry_path,
    is_built,
    scratch_folder,
)
from lightning_sampling.cache.failures import BadRow, Failure, Failures
from lightning_sampling.cache.fingerprint import fingerprint
from lightning_sampling.cache.rows import Rows
from lightning_sampling.cache.shards import Advance, CacheShard, PreparationStep, ShardRunner
from lightning_sampling.cache.stored import StoredRows, write_shard
from lightning_sampling.errors import SamplingError
from lightning_sampling.order.integers import Ints, ints, make_key
from lightning_sampling.sources.media import ReferringRows, has_media
from lightning_sampling.sources.pipeline import BATCH_ROWS, Mapped, RowPipeline
from lightning_sampling.sources.randomness import watch_draws
from lightning_sampling.sources.row_job import RowJob, Span
from lightning_sampling.sources.selection import Selection

_KEPT = "kept.npy"
"""The positions, among an entry's input rows, of those that were kept."""
_HAS_REFERENCES = "refers"
"""A flag for stored rows that refer to pictures or sounds in the source."""
_IS_RANDOM = "random"
"""The only file of a shared entry whose rows depend on the seeds, and so are in a seeded entry."""
_ROWS_CHECKED_FOR_MEDIA = 8


def preprocess_cached(
    functions: RowPipeline, rows: Selection, runner: ShardRunner, passes: "Passes"
) -> tuple[Selection, list[Failure]]:
    """Return the rows that `filter` keeps, as `map` changes them, and the bad rows."""
    if not functions.identity or not len(rows):
        return rows, []
    where = functions.where
    folder, failures = passes.run(functions, rows, runner)
    addresses = numbers = CachedArray(folder / _KEPT)
    size = len(addresses.values)
    if rows.to_address or rows.to_origin:
        addresses, numbers = _locate_kept(rows, addresses)
    if not functions.map:
        return Selection(where, rows.rows, size, (addresses,), rows.to_origin), failures
    mapped: Rows = StoredRows(folder)
    if (folder / _HAS_REFERENCES).exists():
        mapped = ReferringRows(mapped, rows.rows, addresses)
    return Selection(where, mapped, size, to_origin=numbers), failures


@dataclass
class Passes:
    """Runs `filter` and `map` for each split while a module's sources are opened.

    A function with state gets one pass over all rows of a split. Several splits may share that
    state, so each pass is keyed by all passes before it.
    """

    keys: list[str] = field(default_factory=list)
    """The key of each pass so far."""
    skipped: list["_OnePassJob"] = field(default_factory=list)
    """The passes that the cache had, so that their functions have not seen the rows."""

    def run(
        self, functions: RowPipeline, rows: Selection, runner: ShardRunner
    ) -> tuple[Path, list[Failure]]:
        """Return the folder with what the functions make of some rows, and the bad rows."""
        where = functions.where
        user_objects = {
            f"{where}.filter": functions.filter,
            f"{where}.map": functions.map,
            f"{where}.dataset": rows,
        }
        step = runner.add_step(where, "filter and map", user_objects)
        key = functions.key(rows.identity)
        pass_key = fingerprint(key, where, self.keys)
        if functions.has_used_filter and not is_built(where, entry_path(where, "pass", pass_key)):
            raise SamplingError(
                f"{where}.filter: still remembers the rows that it was given earlier in this "
                "process, so it could drop those. Give it a fresh state, or start a new process."
            )
        if self.keys and not _has_state(functions) and self._shares_state(functions):
            _mark_state(functions)
        if not _has_state(functions):
            with suppress(_StateInWorkerError):
                folder, failures, is_one_pass = _run_shards(functions, rows, runner, step, key)
                if not _has_state(functions):
                    return folder, failures
                if not is_one_pass or self.skipped:
                    raise SamplingError(
                        f"{where}: its filter or map has turned out to change its own state, after "
                        "it was given only some rows. Start again, and it is given all in turn."
                    )
                cached_value(where, "pass", pass_key, lambda: (folder.name, failures))
        if runner.is_remote and not is_built(where, entry_path(where, "pass", pass_key)):
            raise SamplingError(
                f"{where}: its filter or map changes its own state as it runs, so it must see all "
                "rows in turn, and an executor cannot do that. Leave out executor. If that state "
                "is only a cache, keep it in a functools.cache, or drop it in __getstate__."
            )
        self.keys.append(pass_key)
        return self._run_one_pass(_OnePassJob(functions, rows, pass_key), step)

    def _shares_state(self, functions: RowPipeline) -> bool:
        """Return whether the passes so far change something that these functions read."""

        def find_out() -> bool:
            self._replay_skipped()
            return functions.has_changed()

        key = fingerprint(functions.identity, self.keys)
        return cached_value(functions.where, "shares-state", key, find_out)

    def _replay_skipped(self) -> None:
        while self.skipped:
            self.skipped.pop(0).replay()

    def _run_one_pass(
        self, job: "_OnePassJob", step: PreparationStep
    ) -> tuple[Path, list[Failure]]:
        """Return a pass's result from the cache, or run it in this process after earlier ones."""
        has_run = bool(step.ran) and job.functions.has_changed()

        def run() -> tuple[str, list[Failure]]:
            nonlocal has_run
            self._replay_skipped()
            has_run, (folder, failures) = True, job.run(ShardRunner(), step, job.joined)
            return folder.name, failures

        name, failures = cached_value(job.where, "pass", job.key, run)
        if not is_built(job.where, job.joined.with_name(name)):
            name, failures = run()
        if has_run:
            job.functions.note_used_filter()
        else:
            self.skipped.append(job)
        return job.joined.with_name(name), [Failure(*failure) for failure in failures]


class _StateInWorkerError(SamplingError):
    """A function has changed its state in another process, whose shard is then worthless."""


def _state_mark(functions: RowPipeline) -> Path:
    """Return the entry whose presence says that some functions change their own state."""
    return entry_path(functions.where, "stateful", functions.identity)


def _mark_state(functions: RowPipeline) -> None:
    build_entry(functions.where, _state_mark(functions), lambda _: None)


def _has_state(functions: RowPipeline) -> bool:
    return is_built(functions.where, _state_mark(functions))


def _run_shards(
    functions: RowPipeline, rows: Selection, runner: ShardRunner, step: PreparationStep, key: str
) -> tuple[Path, list[Failure], bool]:
    """Run the shared job, and then the seeded one if the functions turn out to be random.

    Returns:
        The folder, the bad rows, and whether the functions were given each row once and in turn.
    """
    where, is_in_turn = functions.where, runner.width == 1
    folder, failures = _SharedJob(functions, rows, is_in_turn).run(
        runner, step, entry_path(where, "prepared", key)
    )
    has_repeated_rows = False
    if (folder / _IS_RANDOM).exists():
        # If the very first shard drew, its result is now the seeded job's first shard.
        has_moved_first = (step.ran, step.found) == (1, 0)
        has_repeated_rows = step.ran > 0 and not has_moved_first
        step.found = 0
        joined = entry_path(where, "prepared", fingerprint(key, where))
        folder, failures = _SeededJob(functions, rows, is_in_turn).run(runner, step, joined)
        if has_moved_first and step.found:
            step.found -= 1
    return folder, failures, bool(step.ran) and not (step.found or has_repeated_rows)


class _PreprocessJob(RowJob):
    """Writes the positions of the rows that `filter` keeps, and what `map` makes of those rows."""

    flags = (_HAS_REFERENCES,)

    def __init__(
        self, functions: RowPipeline, rows: Selection, alignment: int, is_in_turn: bool
    ) -> None:
        """`is_in_turn` says that this process builds the shards, one after another."""
        super().__init__(rows, functions.max_bad_rows, alignment)
        self.functions, self._is_in_turn = functions, is_in_turn

    def seeded_entry(self, span: Span) -> Path:
        """Return the path of the entry for a range of whole batches, keyed by their seeds."""
        seeds = self.functions.where, self.rows.locate(np.arange(*span, BATCH_ROWS)).tolist()
        key = fingerprint(self.functions.identity, self.identify(span), seeds)
        return entry_path(self.where, "prepared", key)

    def write(self, given: Span, folder: Path, failures: Failures, advance: Advance) -> None:
        begin, kept = given[0], list[int]()
        # A worker's copy of a function may have another fingerprint than the original has.
        before = None if self._is_in_turn else self.functions.examine()

        def mapped_batches() -> Iterator[list[Any]]:
            for results in self._process(given, folder, failures, advance):
                kept.extend(position - begin for position in results)
                if any(has_references for _, has_references in results.values()):
                    (folder / _HAS_REFERENCES).touch()
                yield [row for row, _ in results.values()]

        if self.functions.map:
            write_shard(folder, mapped_batches())
        else:
            for _ in mapped_batches():
                pass
        np.save(folder / _KEPT, ints(kept))
        if not _has_state(self.functions) and self.functions.has_changed(before):
            _mark_state(self.functions)
        if not self._is_in_turn and _has_state(self.functions):
            raise _StateInWorkerError(self.where)

    def _process(
        self, span: Span, folder: Path, failures: Failures, advance: Advance
    ) -> Iterator[dict[int, Mapped]]:
        """Yield each batch's kept rows by position, as `map` has changed them.

        A shard that starts at a whole batch has the right seeds. If it draws, it goes on to the
        end of its last batch, so that its result can serve as a seeded shard. Any other shard
        stops at the first batch that draws.
        """
        begin, end = span
        has_right_seeds = begin % BATCH_ROWS == 0
        last = self.round_up(end, BATCH_ROWS) if has_right_seeds else end
        is_random = False
        for first, addresses in self.batches((begin, last), BATCH_ROWS):
            results = {}
            # Seeded, so that nodes which each prepare a source agree even if a function is random.
            seed = make_key("preprocess", self.functions.where, int(addresses[0]))
            with watch_draws(seed) as has_drawn:
                try:
                    loaded = self.read(addresses)
                    # A dataset that crops at random would give another picture when read again.
                    has_pictures = any(map(has_media, loaded[:_ROWS_CHECKED_FOR_MEDIA]))
                    may_refer = has_pictures and not has_drawn()
                    numbers = self.rows.origin_rows(addresses).tolist()
                    processed = self.functions.run(loaded, numbers, may_refer)
                    with self.functions.opened_files.recording():
                        for position, result in enumerate(processed, first):
                            if isinstance(result, BadRow):
                                failures.add_if_bad(result, numbers[position - first])
                            elif result:
                                results[position] = result
                            if position + 1 == end and not (is_random or has_drawn()):
                                break
                finally:
                    is_random = is_random or has_drawn()
                    if is_random and self.stop_flag:
                        (folder / self.stop_flag).touch()
            advance(min(len(addresses), end - first))
            if is_random and not has_right_seeds:
                return
            yield results

    def join(self, folder: Path, shards: Sequence[CacheShard]) -> None:
        offsets = accumulate((shard.size or 0 for shard in shards[:-1]), initial=0)
        kept = [
            np.load(shard.folder / _KEPT) + offset
            for shard, offset in zip(shards, offsets, strict=True)
        ]
        np.save(folder / _KEPT, np.concatenate(kept))
        if self.functions.map:
            super().join(folder, shards)


class _SeededJob(_PreprocessJob):
    """The job for random functions. Its shards are whole batches, and belong to one source."""

    def __init__(self, functions: RowPipeline, rows: Selection, is_in_turn: bool) -> None:
        super().__init__(functions, rows, BATCH_ROWS, is_in_turn)

    def shard_entry(self, span: Span) -> Path:
        return self.seeded_entry(span)


class _OnePassJob(_PreprocessJob):
    """The job for functions with state, whose one shard has all rows."""

    def __init__(self, functions: RowPipeline, rows: Selection, key: str) -> None:
        super().__init__(functions, rows, BATCH_ROWS, is_in_turn=True)
        self.key, self.joined = key, entry_path(self.where, "prepared", fingerprint(key, "joined"))

    def shard_entry(self, span: Span) -> Path:
        return entry_path(self.where, "prepared", self.key)

    def split(self, runner: ShardRunner) -> list[CacheShard]:
        span = 0, len(self.rows)
        return [CacheShard(self.shard_entry(span), partial(self.build_shard, span), span[1])]

    def replay(self) -> None:
        """Give the functions all rows again, only so that they reach the state that they had."""
        with TemporaryDirectory(dir=scratch_folder(self.where)) as folder:
            self.build_shard((0, len(self.rows)), Path(folder), lambda _: None)
        self.functions.note_used_filter()


class _SharedJob(_PreprocessJob):
    """The job whose shards serve any source. It stops when a function draws a random number."""

    stop_flag = _IS_RANDOM

    def __init__(self, functions: RowPipeline, rows: Selection, is_in_turn: bool) -> None:
        super().__init__(functions, rows, BATCH_ROWS if functions.batched else 1, is_in_turn)

    def shard_entry(self, span: Span) -> Path:
        key = fingerprint(self.functions.identity, self.identify(span))
        return entry_path(self.where, "prepared", key)

    def build_shard(self, given: Span, folder: Path, advance: Advance) -> None:
        """Write a shard, or only the flag `_IS_RANDOM` if the functions draw in it."""
        begin, end = given
        flag, has_right_seeds = folder / _IS_RANDOM, begin % BATCH_ROWS == 0
        try:
            super().build_shard(given, folder, advance)
        except SamplingError as error:
            # A row that fails under the wrong seeds may pass under the right ones.
            if has_right_seeds or not flag.exists() or isinstance(error, _StateInWorkerError):
                raise
        if not flag.exists():
            return
        files = [path for path in folder.iterdir() if path != flag]

        def move_files(draft: Path) -> None:
            for path in files:
                path.rename(draft / path.name)

        # Running these rows again would change the result of a function that remembers them.
        if has_right_seeds:
            whole_batches = begin, self.round_up(end, BATCH_ROWS)
            build_entry(self.where, self.seeded_entry(whole_batches), move_files)
        for path in files:
            path.unlink(missing_ok=True)


def _locate_kept(rows: Selection, positions: CachedArray) -> tuple[CachedArray, CachedArray]:
    """Cache the addresses and the row numbers at some positions, so that a lookup is one step."""
    addresses_file = "addresses.npy"
    numbers_file = "numbers.npy" if rows.to_origin else addresses_file

    def build(folder: Path) -> None:
        addresses: Ints = rows.addresses()[positions.values]
        np.save(folder / addresses_file, addresses)
        if rows.to_origin:
            np.save(folder / numbers_file, rows.origin_rows(addresses))

    folder = cached(rows.where, "kept", fingerprint(rows.identity, positions), build)
    return CachedArray(folder / addresses_file), CachedArray(folder / numbers_file)
