"""Know an open split by its content: the checksums of its files, and the digests of its rows.

Nothing is read until it is asked for, and what takes long is cached.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from lightning_sampling.cache.encoded import is_media_file
from lightning_sampling.cache.entries import CacheError, cached_value
from lightning_sampling.cache.fingerprint import fingerprint
from lightning_sampling.cache.progress import progress_bar
from lightning_sampling.files.checksums import FileRecord, join_into_runs, record_files
from lightning_sampling.mixture.record import DigestRule
from lightning_sampling.mixture.row_ranges import RowRange
from lightning_sampling.mixture.split import SizedSplit, Split
from lightning_sampling.on_demand.rows import BlockRows
from lightning_sampling.order.integers import Ints, Keys, ints, keys
from lightning_sampling.sources.digests import RowDigester, digest_media
from lightning_sampling.sources.fields import as_mapping
from lightning_sampling.sources.selection import Selection, evenly_spaced
from lightning_sampling.streams.head import read_loaded_rows

T = TypeVar("T")

_INSPECTED_ROWS, _CHECKSUM_ROWS = 32, 1024
_CHUNK_ROWS, _CHUNK_PLACES = 512, 1 << 22
_MOST_UNCACHED_ROWS = 1024
_PATHS = str, os.PathLike
_NAMES_OF_PLACES = {"__key__", "__url__", "column_0", "Unnamed: 0", "__index_level_0__"}
"""WebDataset's names of files and pandas' row numbers, which change when a row merely moves."""


class SplitContent:
    """The content of one split of the source at the config path `where`."""

    def __init__(self, where: str, split: Split) -> None:
        self.where, self.split = where, split
        rows = split.rows if isinstance(split, SizedSplit) else None
        self._blocks = rows if isinstance(rows, BlockRows) else None

    @cached_property
    def ranges(self) -> list[RowRange]:
        return self.split.list_ranges()

    @cached_property
    def placed_ranges(self) -> list[RowRange]:
        """Each range once for each of its places, of which only a `Subset` may have several."""
        return [part for each in self.ranges for part in each.by_place()]

    @cached_property
    def files(self) -> list[FileRecord]:
        """A record of each file in `ranges`."""
        named = [(file.relative_name, file) for each in self.ranges for file in each.files]
        return record_files(named, is_read_whole=self.split.is_read_whole)

    @cached_property
    def file_runs(self) -> list[FileRecord]:
        """The files as a checkpoint holds them."""
        return join_into_runs(self.files)

    @cached_property
    def digest_rule(self) -> DigestRule:
        """The rule that suits the rows as they are now."""
        if self._blocks:
            return DigestRule("place")
        return DigestRule(*self.cached("inspected", self._inspect, len(self._inspected_numbers))[0])

    @cached_property
    def has_media(self) -> bool:
        """Whether the rows as loaded hold pictures, sounds or films."""
        if self._blocks:
            return self._blocks.has_media
        return self.cached("inspected", self._inspect, len(self._inspected_numbers))[1]

    def adapt(self, saved: DigestRule) -> DigestRule | None:
        """Return the rule that gives these rows a saved rule's digests, if there can be one."""
        own = self.digest_rule
        if own.kind != saved.kind:
            return None
        # Rows that are added or removed may move the common folder of the paths up or down.
        is_in_place = own.root.startswith(saved.root) or saved.root.startswith(own.root)
        return saved if is_in_place else saved._replace(root=own.root)

    def checksum(self, rule: DigestRule) -> str:
        """Return a checksum of evenly spaced rows, unless files stand for the rows."""
        if self.files or self.split.size is None:
            return ""
        rows = self.read(evenly_spaced(self.split.size, _CHECKSUM_ROWS))
        return f"{RowDigester(rule.columns, rule.root).digest_together(rows):x}"

    def digest(self, numbers: Ints, rule: DigestRule) -> Keys:
        """Return the digest of each of some rows."""
        if self._blocks:
            return self._blocks.digest_places(numbers)
        if not len(numbers):
            return keys([])

        def compute() -> Keys:
            return np.concatenate([digests for _, digests in self._digest_chunks(numbers, rule)])

        return self.cached("digests", compute, len(numbers), numbers, tuple(rule))

    def search(self, wanted: Keys, rule: DigestRule, end: int) -> tuple[Ints, Keys]:
        """Return the numbers and digests of the rows before `end` that have one of some digests."""
        wanted = np.unique(wanted)

        def compute() -> tuple[Ints, Keys]:
            all_numbers, all_digests = [ints([])], [keys([])]
            for numbers, digests in self._digest_chunks(range(end), rule):
                is_wanted = wanted.take(wanted.searchsorted(digests), mode="clip") == digests
                all_numbers.append(numbers[is_wanted])
                all_digests.append(digests[is_wanted])
            return np.concatenate(all_numbers), np.concatenate(all_digests)

        numbers, digests = self.cached("found", compute, end, wanted, tuple(rule), end)
        is_parsed = self.are_rows(numbers)
        return numbers[is_parsed], digests[is_parsed]

    def are_rows(self, numbers: Ints) -> Any:
        """Return whether each number is that of a row. A copy holds the place of a bad line."""
        if not isinstance(self.split, SizedSplit):
            return numbers >= 0
        is_inside = (numbers >= 0) & (numbers < self.split.size)
        return is_inside & ~np.isin(numbers, [failure.row for failure in self.split.unparsed])

    def cached(self, kind: str, compute: Callable[[], T], count: int, *inputs: object) -> T:
        """Return a value that takes `count` rows to compute, from the cache if that pays."""
        is_costly = count > _MOST_UNCACHED_ROWS or self.split.size is None
        if is_costly and (identity := self.split.stored_identity):
            # A cache that cannot be written must not stop a run that has all else that it needs.
            with suppress(CacheError):
                return cached_value(self.where, kind, fingerprint(identity, *inputs), compute)
        return compute()

    def read(self, numbers: Ints) -> list[Any]:
        """Return some rows as they are stored, with a `BadRow` for each that cannot be read."""
        if isinstance(self.split, SizedSplit):
            return Selection.whole(self.where, self.split.rows).read_stored(numbers)
        return read_loaded_rows(self.split.shards, numbers.tolist())

    def _digest_chunks(
        self, numbers: Ints | range, rule: DigestRule
    ) -> Iterator[tuple[Ints, Keys]]:
        """Yield some rows' numbers and digests, a chunk at a time."""
        digest, step = RowDigester(rule.columns, rule.root), _CHUNK_ROWS
        if self._blocks or self.split.size is None:
            # A stream is read from its start for each chunk.
            step = _CHUNK_PLACES
        with progress_bar(f"{self.where}: recognising rows", len(numbers), step) as bar:
            for begin in range(0, len(numbers), step):
                some = numbers[begin : begin + step]
                chunk = np.arange(some.start, some.stop) if isinstance(some, range) else some
                if self._blocks:
                    yield chunk, self._blocks.digest_places(chunk)
                else:
                    yield chunk, np.fromiter(map(digest, self.read(chunk)), np.uint64, len(chunk))
                bar.update(len(chunk))

    @property
    def _inspected_numbers(self) -> Ints:
        size = self.split.size
        return np.arange(1) if size is None else evenly_spaced(size, _INSPECTED_ROWS)

    def _inspect(self) -> tuple[DigestRule, bool]:
        """Return the digest rule that a few rows call for, and whether they hold media."""
        rows = self.read(self._inspected_numbers)
        has_media = any(map(digest_media, rows))
        if not isinstance(self.split, SizedSplit):
            return DigestRule("start"), has_media
        digest = RowDigester()
        for row in rows:
            digest(row)
        named = [columns for row in rows if (columns := as_mapping(row)) and not is_media_file(row)]
        names = {str(name) for columns in named for name in columns}
        names = names - _NAMES_OF_PLACES or names
        # A new class may give the others other numbers.
        names = names - {str(column[0]) for column in self.split.classes()} or names
        rule = DigestRule("content", tuple(sorted(names)) or None, _find_root(rows))
        if digest.has_met_objects:
            dataset = type(self.split.rows.custom_dataset).__name__
            return rule._replace(kind="opaque", dataset=dataset), has_media
        return rule, has_media


def _find_root(rows: list[Any]) -> str:
    """Return the folder that the absolute paths in some rows have in common, if they have any."""
    by_row = (
        row if isinstance(row, list | tuple) else (as_mapping(row) or {0: row}).values()
        for row in rows
    )
    cells = (cell for row in by_row for cell in row if isinstance(cell, _PATHS))
    folders = [os.path.dirname(cell) for cell in cells if os.path.isabs(cell)]
    folders = list(filter(os.path.isdir, set(folders)))
    return os.path.join(os.path.commonpath(folders), "") if folders else ""
