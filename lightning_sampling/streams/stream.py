"""A stream's parts, and which of them each lane reads in each pass."""

import heapq
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from lightning_sampling.errors import SamplingError, listing
from lightning_sampling.files.formats.chunks import Bookmark
from lightning_sampling.plan.integers import below, ints, make_key
from lightning_sampling.plan.permutation import shuffled
from lightning_sampling.sources.preprocess import Preprocessor
from lightning_sampling.sources.source import Entries
from lightning_sampling.storage.failures import BadRow, Failures, attempt
from lightning_sampling.storage.fingerprint import fingerprint
from lightning_sampling.streams.batched import Gap, open_part
from lightning_sampling.streams.parts import IterablePart, Part, PartReader

MOST_IN_VAIN = 1_000_000
"""An endless stream cannot be told from a long one, so a search through it stops here."""


Item = tuple[Any, int, int]
"""A row, its part, and its number there. A plain tuple, since one may be made for every row."""


class Packer(Protocol):
    def __call__(
        self,
        values: list[Any],
        places: list[str],
        key: int | None,
        pass_over: Callable[[int, BadRow], object] | None,
    ) -> tuple[list[tuple[Any, list[int]]], Mapping[str, int]]:
        """Samples, each with the indices of the values in it, and counts of what was lost.

        `pass_over` is told of each value that is bad, by its index. Without it that is an error.
        """

    def with_padding(self, sample: Any, entries: Entries) -> Any: ...

    def has_label(self, sample: Any) -> bool: ...

    @property
    def notice(self) -> Callable[[Mapping[str, int]], None]:
        """Warns of what such counts show."""


@dataclass(frozen=True)
class Stream:
    where: str
    parts: list[Part]
    preprocessor: Preprocessor
    seed: int | None
    """None reads the parts and their rows in order."""
    window: int
    self_sharding: bool
    first_part: int = 0
    """How many parts of the split were held out whole."""
    first_row: int = 0
    """Of the first part."""
    last_row: int | None = None
    """Where the last part ends early."""
    is_trusted: bool = False
    """It was opened from a path, and so is known to repeat itself."""
    packer: Packer | None = None
    kept_by_probe: set[tuple[int, int]] = field(default_factory=set)
    """By part and row. The first pass keeps them too, or a filter that leaves out what it has seen
    before would lose them."""

    def parts_of(self, lap: int, lane: int, lanes: int) -> list[int]:
        """A lane's parts in one pass, in the order that it reads them."""
        if self.self_sharding:
            return [lane]
        if self.seed is None:
            return list(range(len(self.parts)))
        order = shuffled(len(self.parts), make_key(self.seed, lap)).tolist()
        return self.share(order, lanes, lap)[lane]

    def share(self, parts: list[int], lanes: int, lap: int) -> list[list[int]]:
        """Even shares by bytes, since a lane that runs out early goes on to the next pass.

        Large parts are placed first, with enough noise in that for each pass to have other shares.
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
        number = self.first_part + part
        if self.self_sharding:
            whole = self.parts[0]
            assert isinstance(whole, IterablePart)
            seeded = replace(whole, seed=make_key(whole.seed, lap, part))
            return open_part(seeded, lap, row, bookmark, None, self.preprocessor, number)
        end = self.last_row if part == len(self.parts) - 1 else None
        return open_part(self.parts[part], lap, row, bookmark, end, self.preprocessor, number)

    def keeps(self, item: Item, failures: Failures) -> bool | None:
        """What the filter says of a row. None for one that is bad, and so has been noted."""
        if self.preprocessor.batched:
            return None if self.notes(failures, *item) else item[0] is not Gap.FILTERED
        verdict = attempt(self.preprocessor.keeps, item[0], self.name_of_row(item))
        return None if self.notes(failures, verdict, *item[1:]) else bool(verdict)

    def notes(self, failures: Failures, value: object, part: int, row: int) -> bool:
        return failures.notes(value, row, self.first_part + part)

    def name_of_row(self, item: Item) -> str:
        return f"{item[2]} of {self.name_of(item[1])}"

    def name_of(self, part: int) -> str:
        return f"reader {part}" if self.self_sharding else self.parts[part].name

    def digest(self) -> str:
        """Of a user's iterable's first rows. Raises unless they are the same every time."""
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
        return emptied(self.where, self.parts)


def emptied(where: str, parts: list[Part]) -> SamplingError:
    return SamplingError(
        f"{where}: the stream ({listing((part.name for part in parts), 3)}) gives nothing to train "
        f"on, in a whole pass or in {MOST_IN_VAIN:,} rows on end. It is empty or has a header but "
        "no rows, or its filter, limit or hold-out leaves no rows: check those."
    )
