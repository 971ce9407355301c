"""The one interface of sized, packed and streamed sources. Nothing above it asks which it has.

    draws -> request      pure, in the main process
    request -> reading    in a worker
    request, receipt -> origins

A source serves one role. A name in the config has one for each of `train`, `val` and `test`.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from lightning_sampling.errors import SamplingError, harmless, listing
from lightning_sampling.plan.batchers import Batcher
from lightning_sampling.plan.integers import Ints, Keys, make_key
from lightning_sampling.plan.layout import Readers
from lightning_sampling.sources.classes import Renumbering
from lightning_sampling.sources.fields import Fields, pick
from lightning_sampling.sources.functions import Function
from lightning_sampling.sources.randomness import map_seeded
from lightning_sampling.sources.selection import row_error
from lightning_sampling.storage.rows import ArrowView

RowId = tuple[str | None, int]
"""A row's file, if it is a stream's, and its number."""


class Request(NamedTuple):
    """What one batch wants of one source."""

    addresses: Ints
    """Where the samples are, in the source's terms."""
    draws: Ints
    epoch: int = 0
    ticket: Any = None
    """What else it needs to find them: a packed source's deal, or a stream's lane."""


class Occasion(NamedTuple):
    """What a ticket may depend on."""

    batcher: Batcher
    source: int
    turn: int
    position: Any
    """The source's own, if `start` gave it one."""
    deals: Keys | None


class Reading(NamedTuple):
    values: list[Any]
    seeds: Iterable[tuple[int, ...]]
    """For each value, what sets its random numbers apart on any layout."""
    receipt: Any = None
    """What only the reader knows. It goes back with the batch."""


@dataclass(frozen=True)
class Finish:
    """What happens to a sample after it is read."""

    transform: Function | None
    fields: Fields | None
    collate_fn: Function | None
    renumberings: tuple[Renumbering, ...] = ()

    @property
    def changes_rows(self) -> bool:
        return bool(self.transform or self.renumberings)

    def __call__(self, row: Any) -> Any:
        if self.transform:
            # A function that edits its argument must not edit the user's own dataset.
            row = self.transform(dict(row) if type(row) is dict else row)
            if row is None:
                raise SamplingError("transform returned None. Return the row.")
        row = pick(row, self.fields)
        for renumbering in self.renumberings:
            row = renumbering(row)
        return row


class Source(ABC):
    size: int | None
    """Its samples, if that is known."""
    rows: int | None
    """The rows that those are made of."""
    is_stream = False
    """For the preview's wording alone."""
    is_direct = True
    """Whether `locate` changes nothing."""
    has_tickets = False
    is_seeded = False
    """Whether `seed` and `shuffle` decide what its samples are, and not only their order."""

    def __init__(self, name: str, finish: Finish) -> None:
        self.name, self.where, self.finish = name, f"sources.{name}", finish

    def start(self, saved: Any, readers: Readers) -> Any:
        """A rank's share of a saved position or a first one, for a source that keeps one."""
        return None

    def has_whole_passes(self, readers: Readers) -> bool:
        """Whether no row comes again before all have come."""
        return True

    def locate(self, numbers: Ints) -> Ints:
        return numbers

    def with_ticket(self, request: Request, occasion: Occasion) -> Request:
        return request

    @abstractmethod
    def reader(self) -> Callable[[Request], Reading]:
        """For one loader in one process, so it may keep files open."""

    @abstractmethod
    def origins(self, request: Request, receipt: Any) -> list[list[RowId]]:
        """For each sample, the rows that it holds."""

    def notice(self, receipt: Any, rank: int) -> None:  # noqa: B027
        """Tell the user what a receipt shows, as its batch is handed out."""

    @abstractmethod
    def first(self, count: int) -> Request:
        """Of its first samples."""

    @abstractmethod
    def example(self) -> list[tuple[Any, int]]:
        """One sample and its row's number, if it can show one at no cost."""

    @abstractmethod
    def signature(self, loaded_rows: int | None) -> dict[str, Any]:
        """What its order depends on, in plain values. Saved states hold these keys."""

    def subsets(self) -> tuple[tuple[int, int, int, bool], ...] | None:
        """Those by which `locate` leads to the rows as loaded, if that is all that it takes."""
        return None

    def digest(self) -> str:
        """Of content that ranks could disagree on, though their signatures agree."""
        return ""

    def tally(self, position: Any = None) -> Counter[str] | None:
        """What packing has made of its rows, if they are packed."""
        return None

    def opening_tally(self) -> Counter[str] | None:
        """The same for its start, where the whole is not known in advance."""
        return None

    @property
    def arrow(self) -> ArrowView | None:
        """Its samples by address, if they are rows of a table."""
        return None

    def by_option(self) -> dict[str, Any]:
        """What it holds of the user's objects, or the parts of it that hold them."""
        return {"transform": self.finish.transform, "collate_fn": self.finish.collate_fn}

    def finished(self, request: Request, reading: Reading, seed: int) -> list[Any]:
        """The values after `transform` and `fields`."""
        if not (self.finish.changes_rows or self.finish.fields):
            return reading.values

        def finish(index: int, value: Any) -> Any:
            try:
                return self.finish(value)
            except Exception as error:
                rows = named(self.origins(request, reading.receipt)[index])
                raise row_error(self.where, rows, "transform", error) from harmless(error)

        keys = (make_key(seed, "transform", self.name, *draw) for draw in reading.seeds)
        return map_seeded(finish, reading.values, keys if self.finish.transform else None)


def named(rows: list[RowId]) -> str:
    return listing(f"{row} of {file}" if file else row for file, row in rows)
