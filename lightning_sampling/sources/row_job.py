"""Split a job over a selection's rows into shards, whose keys survive changes to other files.

A shard's key names its rows by the stored shard that they come from and their offsets within that,
and not by their numbers in the source. No shard crosses the end of a file, unless it must start at
a whole batch. So adding a file leaves the other files' shards as they are.
"""

from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, cached_property, partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from lightning_sampling.cache.failures import NO_SHARD, Failure
from lightning_sampling.cache.jobs import ShardedJob
from lightning_sampling.cache.shards import CacheShard, ShardRunner
from lightning_sampling.order.integers import Ints, ints
from lightning_sampling.sources.selection import Selection

_SHARD_SIZES = tuple(256 << doublings for doublings in range(9))
"""The numbers of rows that a full shard may have."""
_MIN_SERIAL_SHARD_SIZE = 8192
"""In one process, smaller shards gain nothing but less lost work after a kill."""
_MIN_SHARDS, _SHARDS_PER_WORKER = 16, 4

Span = tuple[int, int]
"""A half-open range of positions in a selection."""


class RowJob(ShardedJob[Span]):
    """A sharded job in which each shard reads a range of a selection's rows.

    Args:
        alignment: Every shard starts at a multiple of this number of rows.
    """

    def __init__(self, rows: Selection, max_bad_rows: int, alignment: int) -> None:
        super().__init__(rows.where, max_bad_rows)
        self.rows, self._alignment = rows, alignment

    @abstractmethod
    def shard_entry(self, span: Span) -> Path:
        """Return the path of the entry for a range of rows. Its key includes `identify(span)`."""

    def split(self, runner: ShardRunner) -> list[CacheShard]:
        entry_of, usual_size = cache(self.shard_entry), self._choose_shard_size(runner.width)
        spans: list[Span] = []
        for stored in pairwise(self._input_edges()):
            size = self._find_earlier_size(stored, usual_size, entry_of)
            spans += self._split_range(stored, size)
        return [
            CacheShard(entry_of(span), partial(self.build_shard, span), span[1] - span[0])
            for span in spans
        ]

    def identify(self, span: Span) -> list[object]:
        """Return values that identify a range of rows, wherever in a source those rows lie."""
        if self._stored_shards is None:
            return [self._rows_identity, *span]
        keys, starts = self._stored_shards
        addresses = self.rows.locate(np.arange(*span))
        first, last = starts.searchsorted(addresses[[0, -1]], "right") - 1
        identity: list[object] = []
        for index in range(first, last + 1):
            low, high = addresses.searchsorted(starts[index : index + 2])
            offsets = addresses[low:high] - starts[index]
            identity += keys[index], xxhash.xxh3_128_hexdigest(offsets.data)
        return identity

    def batches(self, span: Span, size: int) -> Iterator[tuple[int, Ints]]:
        """Yield the position of each batch's first row, and the addresses of the batch's rows."""
        for begin in range(*span, size):
            yield begin, self.rows.locate(np.arange(begin, min(begin + size, span[1])))

    def read(self, addresses: Ints) -> list[Any]:
        """Read rows. Where bad rows are allowed, a row that fails becomes a `BadRow`."""
        if self.max_bad_rows:
            return self.rows.read_tolerantly(addresses)
        return self.rows.read(addresses)

    def round_up(self, position: int, multiple: int) -> int:
        """Round a position up to a multiple, but not past the end of the rows."""
        return min(-(-position // multiple) * multiple, len(self.rows))

    def make_relative(self, given: Span, failures: list[Failure]) -> list[Failure]:
        offsets = self.rows.count_before(ints([failure.row for failure in failures])) - given[0]
        return [
            Failure(0, offset, failure.message.removeprefix(self._message_prefix(failure.row)))
            for offset, failure in zip(offsets.tolist(), failures, strict=True)
        ]

    def make_absolute(self, failure: Failure) -> Failure:
        (number,) = self.rows.numbers_at(ints([failure.row])).tolist()
        return Failure(NO_SHARD, number, self._message_prefix(number) + failure.message)

    def _message_prefix(self, number: int) -> str:
        return f"{self.where}, row {number}: "

    @cached_property
    def _rows_identity(self) -> str:
        return self.rows.identity

    @cached_property
    def _stored_shards(self) -> tuple[list[str], Ints] | None:
        """Return the keys of the shards that hold the input, and the addresses of their edges."""
        stored = self.rows.rows.stored_shards
        if stored is None:
            return None
        # A function may remember what it has seen, so a copy of a file has shards of its own.
        copies, keys = Counter[str](), []
        for key, _ in stored:
            keys.append(f"{key} {copies[key]}")
            copies[key] += 1
        return keys, np.cumsum([0, *(size for _, size in stored)])

    def _input_edges(self) -> list[int]:
        """Return the positions in the selection at which the input's own shards begin and end."""
        if self._stored_shards is None:
            return [0, len(self.rows)]
        _, edges = self._stored_shards
        if self.rows.to_address:
            edges = replace(self.rows, to_origin=None).count_before(edges)
        return list(edges.tolist())

    def _choose_shard_size(self, workers: int) -> int:
        wanted = len(self.rows) // max(_MIN_SHARDS, _SHARDS_PER_WORKER * workers)
        if workers == 1:
            wanted = max(wanted, _MIN_SERIAL_SHARD_SIZE)
        return max((size for size in _SHARD_SIZES if size <= wanted), default=_SHARD_SIZES[0])

    def _find_earlier_size(self, span: Span, usual: int, entry_of: Callable[[Span], Path]) -> int:
        """Return the shard size at which the cache has the start of these rows, or else `usual`.

        Rows that were split before are split the same way, whatever the executor is now.
        """
        for size in usual, *reversed(_SHARD_SIZES):
            first = next(self._split_range(span, size), None)
            if first and entry_of(first).exists():
                return size
        return usual

    def _split_range(self, span: Span, size: int) -> Iterator[Span]:
        """Yield aligned ranges of `size` rows that cover `span`. The last may be shorter."""
        for start in range(*span, size):
            begin = self.round_up(start, self._alignment)
            end = self.round_up(min(start + size, span[1]), self._alignment)
            if begin < end:
                yield begin, end
