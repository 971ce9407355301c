"""`filter` and `map` over a whole source, in parts, with the result cached.

The result is that of one pass in batches of `BATCH_ROWS`, each seeded by where it begins. Most
functions can tell neither, and their parts end with each file. The parts of a batched function keep
to those batches, and so do those of one that turns out to draw random numbers.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from lightning_sampling.errors import SamplingError, warn
from lightning_sampling.plan.integers import Ints, ints, make_key
from lightning_sampling.sources.cutting import (
    Cutter,
    Span,
    batches_in,
    keep_row_failures,
    named_row,
)
from lightning_sampling.sources.media import ReferringRows, has_media
from lightning_sampling.sources.preprocess import BATCH_ROWS, Preprocessor
from lightning_sampling.sources.randomness import IN_TURN, borrowed, generator_states
from lightning_sampling.sources.selection import Selection
from lightning_sampling.storage.cache import SavedInts, cached, entry, filled, is_filled
from lightning_sampling.storage.failures import BadRow, Failure, Failures
from lightning_sampling.storage.fingerprint import fingerprint
from lightning_sampling.storage.parts import Advance, Joining, Part, Runner, Work, assembled
from lightning_sampling.storage.rows import Rows
from lightning_sampling.storage.stored import StoredRows, join_rows, write_part

_KEPT = "kept.npy"
"""Places among the rows that were given."""
_REFERS = "refers"
_RANDOM = "random"
"""All that an entry holds if its rows depend on the source's name, and so are kept under that."""


class _Draws(Exception):
    """A function draws random numbers, so the work must be cut and named for that."""

    def __init__(self, is_kept: bool = False) -> None:
        super().__init__(is_kept)
        self.is_kept = is_kept
        """Whether what the part has just made is one of those new parts."""


def prepared(
    functions: Preprocessor, rows: Selection, runner: Runner
) -> tuple[Selection, list[Failure]]:
    if not functions.identity or not len(rows):
        return rows, []
    where = functions.where
    holds = {"filter": functions.filter, "map": functions.map, "dataset": rows}
    work = runner.work(where, "filter and map", {f"{where}.{k}": v for k, v in holds.items()})
    folder, failures = _assembled(functions, rows, runner, work)
    addresses = numbers = SavedInts(folder / _KEPT)
    size = len(addresses.values)
    if rows.to_address or rows.to_origin:
        addresses, numbers = _located(rows, addresses)
    if not functions.map:
        return Selection(where, rows.rows, size, (addresses,), rows.to_origin), failures
    changed: Rows = StoredRows(folder)
    if (folder / _REFERS).exists():
        changed = ReferringRows(changed, rows.rows, addresses)
    return Selection(where, changed, size, to_origin=numbers), failures


def _assembled(
    functions: Preprocessor, rows: Selection, runner: Runner, work: Work
) -> tuple[Path, list[Failure]]:
    where, key = functions.where, functions.key(rows.identity)
    joining = Joining(partial(_join, functions), partial(named_row, rows), functions.max_bad_rows)
    whole, taken_over, given_twice = entry(where, "prepared", key), 0, False
    try:
        cut = partial(_cut, functions, rows, runner.width, is_random=False)
        folder, failures = assembled(runner, work, whole, cut, joining)
    except _Draws as draws:
        folder = filled(where, whole, lambda draft: (draft / _RANDOM).touch())
        taken_over, given_twice = int(draws.is_kept), bool(work.ran) or not draws.is_kept
        work.ran = work.found = 0
    if (folder / _RANDOM).exists():
        cut = partial(_cut, functions, rows, runner.width, is_random=True)
        whole = entry(where, "prepared", fingerprint(key, where))
        folder, failures = assembled(runner, work, whole, cut, joining)
        work.ran, work.found = work.ran + taken_over, max(work.found - taken_over, 0)
    _check_state(functions, key, work, given_twice)
    return folder, failures


def _check_state(functions: Preprocessor, key: str, work: Work, given_twice: bool) -> None:
    """Warn of a function that remembers rows, if its parts come from more than one pass."""
    where, is_one_pass = functions.where, not (work.found or given_twice)
    if not (work.ran or work.found):
        return
    # A mark outlives the run, since to leave a file out takes the others' parts and calls nothing.
    stateful, one_pass = entry(where, "stateful", functions.identity), entry(where, "pass", key)
    if work.ran and functions.has_changed():
        for mark in (stateful, one_pass) if is_one_pass else (stateful,):
            filled(where, mark, lambda _: None)
    if is_filled(where, stateful) and not (is_one_pass or is_filled(where, one_pass)):
        warn(
            f"{where}: its filter or map changes its own state as it runs, and was not given each "
            "row once and in turn, since the cache had some parts. If a row's result depends on "
            "earlier rows, as in dropping duplicates, change its cache_version to run it again."
        )


def _cut(functions: Preprocessor, rows: Selection, width: int, is_random: bool) -> list[Part]:
    where, cutter = functions.where, Cutter(rows, width)

    def shared(begin: int, end: int) -> Path:
        return entry(where, "prepared", fingerprint(functions.identity, cutter.names(begin, end)))

    def seeded(begin: int, end: int) -> Path:
        seeds = where, rows.locate(np.arange(begin, end, BATCH_ROWS)).tolist()
        key = fingerprint(functions.identity, cutter.names(begin, end), seeds)
        return entry(where, "prepared", key)

    def job(begin: int, end: int) -> Any:
        if is_random:
            return partial(_write_seeded, functions, rows, (begin, end))
        last = cutter.rounded(end, BATCH_ROWS)
        own = None if begin % BATCH_ROWS else seeded(begin, last)
        return partial(_write_shared, functions, rows, (begin, end), last, own)

    multiple = BATCH_ROWS if is_random or functions.batched else 1
    parts = cutter.cut(seeded if is_random else shared, multiple)
    return [Part(folder, job(begin, end), end - begin) for (begin, end), folder in parts.items()]


def _write_seeded(
    functions: Preprocessor, rows: Selection, span: Span, folder: Path, advance: Advance
) -> None:
    _Pass(functions, rows, span, span[1], is_seeded=True).write(folder, advance)


def _write_shared(
    functions: Preprocessor,
    rows: Selection,
    span: Span,
    last: int,
    own: Path | None,
    folder: Path,
    advance: Advance,
) -> None:
    """A part that begins with a batch has the right seeds. If it draws, it goes on to `last`, where
    its last batch ends, and becomes the entry `own`: no row's work is lost."""

    def take_over(draft: Path) -> None:
        for path in list(folder.iterdir()):
            path.rename(draft / path.name)

    if own and is_filled(functions.where, own):
        raise _Draws
    run = _Pass(functions, rows, span, last if own else span[1], is_seeded=bool(own))
    run.write(folder, advance)
    if own and run.draws:
        filled(functions.where, own, take_over)
        raise _Draws(is_kept=True)


@dataclass
class _Pass:
    """Over the rows of one part."""

    functions: Preprocessor
    rows: Selection
    span: Span
    last: int
    """Where it ends instead, if it draws."""
    is_seeded: bool
    """Whether its batches are those of the whole source."""
    draws: bool = False
    refers: bool = False
    kept: list[int] = field(default_factory=list)

    def write(self, folder: Path, advance: Advance) -> None:
        with Failures(self.functions.max_bad_rows) as failures:
            batches = self._batches(failures, advance)
            if self.functions.map:
                write_part(folder, batches)
            else:
                list(batches)
        keep_row_failures(folder, self.rows, self.span[0], failures)
        np.save(folder / _KEPT, ints(self.kept) - self.span[0])
        if self.refers:
            (folder / _REFERS).touch()

    def _batches(self, failures: Failures, advance: Advance) -> Iterator[list[Any]]:
        for begin, addresses in batches_in(self.rows, (self.span[0], self.last), BATCH_ROWS):
            # Seeded, so that nodes which each prepare a source agree even if a function is random.
            with IN_TURN, borrowed(make_key("preprocess", self.functions.where, int(addresses[0]))):
                before = generator_states()
                try:
                    changed = self._changed(begin, addresses, failures, before)
                except SamplingError:
                    # With the right seeds, it may not fail.
                    self._note_draws(before)
                    raise
                self._note_draws(before)
            advance(min(len(addresses), self.span[1] - begin))
            yield changed

    def _changed(
        self, begin: int, addresses: Ints, failures: Failures, before: object
    ) -> list[Any]:
        functions, rows, changed = self.functions, self.rows, []
        numbers, end = rows.origin_rows(addresses).tolist(), self.span[1]
        loaded = (rows.read_tolerantly if functions.max_bad_rows else rows.read)(addresses)
        # A dataset that crops at random would give another picture when it is read again.
        may_refer = any(map(has_media, loaded[:8])) and generator_states() == before
        for place, result in enumerate(functions.processed(loaded, numbers, may_refer), begin):
            if isinstance(result, BadRow):
                failures.notes(result, numbers[place - begin])
            elif result:
                self.kept.append(place)
                changed += [result[0]] * bool(functions.map)
                self.refers |= result[1]
            if place + 1 == end and not self._note_draws(before):
                break
        return changed

    def _note_draws(self, before: object) -> bool:
        self.draws = self.draws or generator_states() != before
        if self.draws and not self.is_seeded:
            raise _Draws
        return self.draws


def _join(functions: Preprocessor, folder: Path, parts: Sequence[Part]) -> None:
    begins = accumulate((part.size or 0 for part in parts), initial=0)
    kept = [np.load(part.folder / _KEPT) + at for part, at in zip(parts, begins, strict=False)]
    np.save(folder / _KEPT, np.concatenate(kept))
    if functions.map:
        join_rows(folder, [part.folder for part in parts])
    if any((part.folder / _REFERS).exists() for part in parts):
        (folder / _REFERS).touch()


def _located(rows: Selection, places: SavedInts) -> tuple[SavedInts, SavedInts]:
    """The addresses and the numbers of some rows, so that a batch finds each in one step."""
    names = "addresses.npy", "numbers.npy" if rows.to_origin else "addresses.npy"

    def build(folder: Path) -> None:
        np.save(folder / names[0], addresses := rows.addresses()[places.values])
        if rows.to_origin:
            np.save(folder / names[1], rows.origin_rows(addresses))

    folder = cached(rows.where, "kept", fingerprint(rows.identity, places), build)
    return SavedInts(folder / names[0]), SavedInts(folder / names[1])
