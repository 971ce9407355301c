"""`filter` and `map`: on one row, and once over a whole source with the result cached."""

import multiprocessing
import os
import pickle
import sys
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from lightning_sampling.config.source import SourceConfig
from lightning_sampling.errors import SamplingError, harmless
from lightning_sampling.plan.integers import Ints, ints, make_key
from lightning_sampling.sources import parcel
from lightning_sampling.sources.batched import Batched
from lightning_sampling.sources.functions import Function, resolve
from lightning_sampling.sources.media import ReferringRows, has_media, with_references
from lightning_sampling.sources.parcel import Parcel, Receiver, title
from lightning_sampling.sources.randomness import borrowed, generator_states
from lightning_sampling.sources.selection import Selection, row_error
from lightning_sampling.storage.cache import SavedInts, cached, progress
from lightning_sampling.storage.columns import dumps
from lightning_sampling.storage.failures import (
    BadRow,
    Failure,
    Failures,
    attempt,
    save_failures,
    saved_failures,
)
from lightning_sampling.storage.fingerprint import Examined, examine, fingerprint
from lightning_sampling.storage.rows import Rows
from lightning_sampling.storage.stored import StoredRows, write_rows

# Forking, where it is safe, lets lambdas and closures through without pickling.
_START_METHOD = "fork" if sys.platform == "linux" else None
_PROCESS = Receiver("a process of num_proc", "leave out num_proc")
BATCH_ROWS = 256
"""Seeds depend on it, and so do the rows of a batched function that looks at their neighbours."""
_ADDRESSES = "addresses.npy"
_RANDOM = "random"
"""All that an entry holds if its rows depend on the source's name, and so are kept under that."""


class Result(NamedTuple):
    kept: Ints
    changed: list[Any]
    is_random: bool
    has_references: bool
    failures: list[Failure]


@dataclass(frozen=True)
class Preprocessor:
    where: str
    filter: Function | None
    map: Function | None
    examined: Mapping[str, Examined]
    """By option. Taken before any call, since a function may change its own globals as it runs."""
    digest: str
    """The same in every run while the functions seem to be. Empty if there are none."""
    identity: str
    """The digest, unless they may have changed unseen: then no other run has it."""
    max_bad_rows: int
    num_proc: int = 1
    titles: Mapping[str, str] = field(default_factory=dict)
    """By config path, for what cannot be sent to its processes."""
    batched: Batched | None = None

    @classmethod
    def of(cls, source: SourceConfig, split_seed: int) -> "Preprocessor":
        keep = resolve(source.filter, f"{source.where}.filter")
        change = resolve(source.map, f"{source.where}.map")
        if keep is None and change is None:
            return cls(source.where, None, None, {}, "", "", source.max_bad_rows)
        # The modules that they import are imported now, and may draw or seed.
        with borrowed(0):
            examined = {"filter": examine(keep), "map": examine(change)}
        settings = (split_seed, "batched") if source.batched else (split_seed,)
        digest = fingerprint([each.digest for each in examined.values()], *settings)
        identity = fingerprint([each.identity() for each in examined.values()], *settings)
        num_proc = source.num_proc or 1
        titles = {option: title(option, value) for option, value in source.objects.items()}
        return cls(
            source.where,
            keep,
            change,
            examined,
            digest,
            identity,
            source.max_bad_rows,
            num_proc,
            titles,
            Batched(source.where, bool(source.max_bad_rows)) if source.batched else None,
        )

    def key(self, *rows: object) -> str:
        """For the cache, of what it makes of some rows."""
        for option, examined in self.examined.items():
            examined.warn_of_unseen(f"{self.where}.{option}")
        return fingerprint(self.identity, *rows)

    def keeps(self, row: Any, number: object) -> bool:
        try:
            return self.filter is None or bool(self.filter(row))
        except Exception as error:
            raise row_error(self.where, str(number), "filter", error) from harmless(error)

    def changed(self, row: Any, number: object) -> Any:
        """As in `datasets`, columns that `map` returns are added to the row's own."""
        if self.map is None:
            return row
        if self.batched:
            (alone,) = self.batched.changed(self.map, [row], [number], False)
            if isinstance(alone, BadRow):
                raise alone.error
            return alone[0]
        try:
            # A function that edits its argument must not edit the user's own dataset.
            row = dict(row) if type(row) is dict else row
            result = self.map(row)
            if result is None:
                raise SamplingError("map returned None. Return the row; to drop it, use filter.")
        except Exception as error:
            raise row_error(self.where, str(number), "map", error) from harmless(error)
        both_named = isinstance(row, Mapping) and isinstance(result, Mapping)
        return {**row, **result} if both_named else result

    def verdicts(self, rows: list[Any], names: Sequence[object]) -> list[Any]:
        """For each row, whether it is kept, or a `BadRow`."""
        if self.batched and self.filter:
            return self.batched.verdicts(self.filter, rows, names)
        return [attempt(self.keeps, *pair) for pair in zip(rows, names, strict=True)]

    def processed(
        self, rows: list[Any], names: Sequence[object], may_refer: bool = False
    ) -> Iterable[Any]:
        """For each row: a `BadRow`, None if it is left out, or what it becomes and whether that
        refers to the one that was loaded."""
        if not self.batched:
            pairs = zip(rows, names, strict=True)
            return (attempt(self._processed, row, name, may_refer) for row, name in pairs)
        return self.after_filter(self.verdicts(rows, names), rows, names, may_refer)

    def after_filter(
        self, verdicts: list[Any], rows: list[Any], names: Sequence[object], may_refer: bool = False
    ) -> list[Any]:
        """The rest of `processed`, under `batched`."""
        assert self.batched
        kept = [at for at, verdict in enumerate(verdicts) if verdict is True]
        rows, names = [rows[at] for at in kept], [names[at] for at in kept]
        changed = iter(
            self.batched.changed(self.map, rows, names, may_refer)
            if self.map
            else [(row, False) for row in rows]
        )
        return [next(changed) if verdict is True else verdict or None for verdict in verdicts]

    def apply(self, rows: Selection) -> tuple[Selection, list[Failure]]:
        if not self.identity or not len(rows):
            return rows, []

        key = self.key(rows.identity)
        own_key = fingerprint(key, self.where)

        def build_shared(draft: Path) -> None:
            def take_over(own: Path) -> None:
                for path in list(draft.iterdir()):
                    path.rename(own / path.name)

            if self._write(rows, draft):
                cached(self.where, "prepared", own_key, take_over)
                for path in list(draft.iterdir()):
                    path.unlink()
                (draft / _RANDOM).touch()

        folder = cached(self.where, "prepared", key, build_shared)
        if (folder / _RANDOM).exists():
            folder = cached(self.where, "prepared", own_key, lambda own: self._write(rows, own))
        kept, failures = (
            SavedInts(folder / "kept.npy"),
            saved_failures(folder, lambda _: self.where),
        )
        if self.map:
            changed: Rows = StoredRows(folder)
            if (folder / _ADDRESSES).exists():
                changed = ReferringRows(changed, rows.rows, SavedInts(folder / _ADDRESSES))
            return Selection(self.where, changed, len(kept.values), to_origin=kept), failures
        return Selection(self.where, rows.rows, len(kept.values), (kept,), rows.to_origin), failures

    def run(self, rows: Selection, addresses: Ints) -> Result:
        kept, changed, failures = [], [], Failures(self.max_bad_rows)
        # Seeded, so that nodes which each prepare a source agree even if a function is random.
        with borrowed(make_key("preprocess", self.where, int(addresses[0]))):
            before, numbers = generator_states(), rows.origin_rows(addresses).tolist()
            loaded = (rows.read_tolerantly if self.max_bad_rows else rows.read)(addresses)
            # A dataset that crops at random would give another picture when it is read again.
            may_refer = any(map(has_media, loaded[:8])) and generator_states() == before
            has_references = False
            results = self.processed(loaded, numbers, may_refer)
            for address, number, result in zip(addresses, numbers, results, strict=True):
                if isinstance(result, BadRow):
                    failures.notes(result, number)
                elif result:
                    kept.append(address)
                    changed += [result[0]] * bool(self.map)
                    has_references |= result[1]
            is_random = generator_states() != before
            return Result(ints(kept), changed, is_random, has_references, list(failures))

    def _processed(self, row: Any, number: object, may_refer: bool) -> tuple[Any, bool] | None:
        if not self.keeps(row, number):
            return None
        if self.map and may_refer:
            return with_references([row], lambda _: [self.changed(row, number)])[0]
        return self.changed(row, number), False

    def _write(self, rows: Selection, folder: Path) -> bool:
        """Returns whether random numbers were drawn."""
        kept, is_random, has_references = [], False, False
        failures = Failures(self.max_bad_rows)

        def batches() -> Iterator[list[Any]]:
            nonlocal is_random, has_references
            for result in self._results(rows):
                for failure in result.failures:
                    failures.add(failure)
                kept.append(result.kept)
                is_random |= result.is_random
                has_references |= result.has_references
                yield result.changed

        try:
            write_rows(folder, batches())
        except BrokenProcessPool as error:
            raise SamplingError(
                f"{self.where}.num_proc: a process died while it ran filter and map. It crashed, "
                "exited, or was killed for want of memory. Lower num_proc, or leave it out to see "
                "the failure in this process."
            ) from harmless(error)
        save_failures(folder, failures, lambda _: self.where)
        addresses = np.concatenate(kept)
        np.save(folder / "kept.npy", rows.origin_rows(addresses) if self.map else addresses)
        if has_references:
            np.save(folder / _ADDRESSES, addresses)
        return is_random

    def _results(self, rows: Selection) -> Iterator[Result]:
        with progress(f"{self.where}: filter and map", len(rows)) as bar:
            chunks = rows.chunks(BATCH_ROWS)
            serial = (self.run(rows, addresses) for addresses in chunks)
            for result in self._in_parallel(rows, chunks) if self.num_proc > 1 else serial:
                bar.update(min(BATCH_ROWS, len(rows) - bar.n))
                yield result

    def _in_parallel(self, rows: Selection, chunks: Iterator[Ints]) -> Iterator[Result]:
        context = multiprocessing.get_context(_START_METHOD)
        work: Any = self, rows
        if context.get_start_method() != "fork":
            parts = {"filter": self.filter, "map": self.map, "dataset": work}
            other = f"{self.where}: its data"
            titled = [(self.titles.get(f"{self.where}.{k}", other), v) for k, v in parts.items()]
            work = Parcel(titled, _PROCESS)
        with ProcessPoolExecutor(self.num_proc, context, _adopt, (work,)) as pool:
            running: deque[Future[bytes]] = deque()
            for addresses in chunks:
                running.append(pool.submit(_run_adopted, addresses))
                if len(running) > 2 * self.num_proc:
                    yield pickle.loads(running.popleft().result())
            yield from (pickle.loads(future.result()) for future in running)


_adopted: tuple[Preprocessor, Selection] | parcel.Failure


def _adopt(work: tuple[Preprocessor, Selection] | parcel.Failure) -> None:
    global _adopted
    _adopted = work
    torch.set_num_threads(1)
    # An orphan would wait for work for ever, holding the cache's lock that it inherited.
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    # Not `os.getppid`, which may be a fork server that lives as long as this process does.
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _run_adopted(addresses: Ints) -> bytes:
    """Pickled here, or each tensor would travel as a file descriptor of its own."""
    if isinstance(_adopted, parcel.Failure):
        raise _adopted.error
    preprocessor, rows = _adopted
    return dumps(preprocessor.run(rows, addresses))
