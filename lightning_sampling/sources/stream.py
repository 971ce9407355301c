"""A stream as training sees it, and the first rows that `limit` and the hold-outs take from it."""

import heapq
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any, Protocol

from lightning_sampling.errors import SamplingError, listing
from lightning_sampling.files.formats.chunks import Bookmark
from lightning_sampling.plan.integers import below, ints, make_key
from lightning_sampling.plan.permutation import shuffled
from lightning_sampling.sources.parts import IterablePart, Part, PartReader
from lightning_sampling.sources.preprocess import Preprocessor
from lightning_sampling.sources.randomness import borrowed
from lightning_sampling.sources.splits import Streamed
from lightning_sampling.storage.cache import progress, remembered
from lightning_sampling.storage.fingerprint import fingerprint

MOST_IN_VAIN = 1_000_000
"""An endless stream cannot be told from a long one, so a search through it stops here."""


Item = tuple[Any, int, int]
"""A row, its part, and its number there. A plain tuple, since one is made for every row."""


class Packer(Protocol):
    def __call__(
        self, values: list[Any], places: list[str], key: int | None
    ) -> tuple[list[tuple[Any, list[int]]], Mapping[str, int]]:
        """Samples, each with the indices of the values in it, and counts of what was lost."""


@dataclass(frozen=True)
class Stream:
    where: str
    parts: list[Part]
    preprocessor: Preprocessor
    seed: int | None
    """None reads the parts and their rows in order."""
    window: int
    self_sharding: bool
    first_row: int = 0
    """Of the first part."""
    last_row: int | None = None
    """Where the last part ends early."""
    is_trusted: bool = False
    """It was opened from a path, and so is known to repeat itself."""
    packer: Packer | None = None

    def deal(self, lap: int, lane: int, lanes: int) -> list[int]:
        """A lane's parts in one pass, in the order that it reads them."""
        if self.self_sharding:
            return [lane]
        if self.seed is None:
            return list(range(len(self.parts)))
        order = shuffled(len(self.parts), make_key(self.seed, lap)).tolist()
        return self.share(order, lanes, lap)[lane]

    def share(self, parts: list[int], lanes: int, lap: int) -> list[list[int]]:
        """Even shares by bytes, since a lane that runs out early goes on to the next pass.

        Large parts are placed first, with enough noise in that for each pass to have a new deal.
        """
        noise = below(1 << 16, make_key(self.seed or 0, "share", lap), ints(parts)) + (1 << 16)
        sizes = {part: self.parts[part].size or 1 for part in parts}
        ranked = sorted(zip(parts, noise.tolist(), strict=True), key=lambda p: -sizes[p[0]] * p[1])
        loads, lane_of = [(0, lane) for lane in range(lanes)], {}
        for part, _ in ranked:
            load, lane_of[part] = loads[0]
            heapq.heapreplace(loads, (load + sizes[part], lane_of[part]))
        shares: list[list[int]] = [[] for _ in range(lanes)]
        for part in parts:
            shares[lane_of[part]].append(part)
        return shares

    def start_of(self, part: int) -> int:
        return self.first_row if part == 0 else 0

    def reader(self, part: int, lap: int, row: int, bookmark: Bookmark) -> PartReader:
        if self.self_sharding:
            whole = self.parts[0]
            assert isinstance(whole, IterablePart)
            own = replace(whole, seed=make_key(whole.seed, lap, part))
            return PartReader(own, lap, row, bookmark, None)
        end = self.last_row if part == len(self.parts) - 1 else None
        return PartReader(self.parts[part], lap, row, bookmark, end)

    def place(self, item: Item) -> str:
        return f"{item[2]} of {self.name_of(item[1])}"

    def name_of(self, part: int) -> str:
        return f"reader {part}" if self.self_sharding else self.parts[part].name

    @cached_property
    def opening(self) -> str:
        """A digest of a user's iterable's first rows, which must be the same every time."""
        part = self.parts[0]
        if not isinstance(part, IterablePart) or self.self_sharding or self.is_trusted:
            return ""
        first, second = (
            fingerprint(PartReader(part, 0, 0, Bookmark(), None).take(64)) for _ in "12"
        )
        if first != second:
            raise SamplingError(
                f"{self.where}.dataset: gives other rows each time that it is read, so readers "
                "would repeat rows and held-out ones would leak. Leave shuffling to shuffle_buffer "
                "and augmentation to transform, or set self_sharding: true."
            )
        return first

    def emptied(self) -> SamplingError:
        if self.self_sharding:
            return SamplingError(
                f"{self.where}: the stream gives nothing to one of its readers. Under "
                "self_sharding each rank and worker needs rows: use fewer, or check the filter."
            )
        return _emptied(self.where, self.parts)


@dataclass(frozen=True)
class Head:
    """A stream's first rows after `filter` and `map`."""

    values: list[Any]
    numbers: list[int]
    """Their row numbers in the stream as loaded."""
    ends: list[tuple[int, int]]
    """The part and row that follow each."""


def read_head(streamed: Streamed, preprocessor: Preprocessor, size: int, limit: int | None) -> Head:
    def read() -> Head:
        head, misses = Head([], [], []), 0
        rows = enumerate(islice(_in_order(streamed.parts, preprocessor.where), limit))
        for number, (value, part, row) in rows if size else ():
            misses = 0 if preprocessor.keeps(value, number) else misses + 1
            if misses >= MOST_IN_VAIN:
                raise _emptied(preprocessor.where, streamed.parts)
            if not misses:
                head.values.append(preprocessor.changed(value, number))
                head.numbers.append(number)
                head.ends.append((part, row + 1))
                if len(head.values) == size:
                    break
        return head

    with borrowed(0):
        if streamed.identity is None or not size:
            return read()
        key = fingerprint(streamed.identity, preprocessor.identity, size, limit)
        return remembered("head", key, read)


def find_end(streamed: Streamed, where: str, limit: int) -> tuple[int, int, int]:
    """The part and row at which the first `limit` rows end, and how many there really are."""

    def find() -> tuple[int, int, int]:
        found = 0, 0, 0
        for number, (_, part, row) in enumerate(
            islice(_in_order(streamed.parts, where), limit), start=1
        ):
            found = part, row + 1, number
        return found

    if streamed.identity is None:
        return find()
    return remembered("limit", fingerprint(streamed.identity, limit), find)


def _in_order(parts: list[Part], where: str) -> Iterator[Item]:
    with progress(f"{where}: reading the stream's start") as bar:
        for index, part in enumerate(parts):
            reader = PartReader(part, 0, 0, Bookmark(), None)
            while values := reader.take(64):
                bar.update(len(values))
                first = reader.row - len(values)
                yield from ((value, index, first + at) for at, value in enumerate(values))


def _emptied(where: str, parts: list[Part]) -> SamplingError:
    return SamplingError(
        f"{where}: the stream ({listing((part.name for part in parts), 3)}) gives nothing to train "
        f"on, in a whole pass or in {MOST_IN_VAIN:,} rows on end. It is empty, or its filter, "
        "limit or hold-out leaves no rows: check those."
    )
