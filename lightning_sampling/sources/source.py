"""The one interface of sized, packed and streamed sources. Nothing above it asks which it has.

    draws -> request      pure, in the main process
    request -> request    pure: `settled` puts stand-ins in place of excluded and bad rows
    request -> reading    in a worker
    request, receipt -> origins

A source serves one role. A name in the config has one for each of `train`, `val` and `test`.
"""

import copy
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from lightning_sampling.errors import SamplingError, harmless, listing
from lightning_sampling.plan.batchers import Batcher
from lightning_sampling.plan.blocks import BlockOrder
from lightning_sampling.plan.integers import Ints, Keys, ints, make_key
from lightning_sampling.plan.layout import Readers
from lightning_sampling.sources.bad_rows import BadRows
from lightning_sampling.sources.classes import Renumbering
from lightning_sampling.sources.fields import Fields, pick
from lightning_sampling.sources.functions import Function
from lightning_sampling.sources.lengths import Lengths
from lightning_sampling.sources.randomness import HeldGenerators, map_seeded
from lightning_sampling.sources.selection import row_error
from lightning_sampling.storage.failures import BadRow, Failure, attempt
from lightning_sampling.storage.rows import ArrowView

T = TypeVar("T")

_MOST_EXAMPLES = 1000

Entries = frozenset[int]
"""Some of a packed sample's documents, by their places in its origin."""

RowId = tuple[str | None, int]
"""A row's file, if it is a stream's, and its number."""


class Request(NamedTuple):
    """What one batch wants of one source."""

    addresses: Ints
    """Where the samples are, in the source's terms."""
    draws: Ints
    epoch: int = 0
    ticket: Any = None
    """What else it needs to find them: a deal, a stream's lane, or the blocks that come next."""
    stand_ins: frozenset[int] = frozenset()
    """The draws whose addresses are not those that were drawn."""
    padded: Mapping[int, Entries] = {}
    """By draw, the documents that become padding."""

    def only(self, chosen: Any) -> "Request":
        return self._replace(addresses=self.addresses[chosen], draws=self.draws[chosen])

    def padded_by_sample(self) -> list[Entries]:
        """Empty if there is no such padding."""
        return [self.padded.get(d, frozenset()) for d in self.draws.tolist()] if self.padded else []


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


class Served(NamedTuple):
    values: list[Any]
    """Ready to be collated."""
    receipt: Any
    failures: Sequence[Failure] = ()


@dataclass(frozen=True)
class Finish:
    """What happens to a sample after it is read."""

    transforms: Mapping[str, Function]
    """By option, in order."""
    fields: Fields | None
    collate_fn: Function | None
    collate_option: str = "collate_fn"
    """The option that gave `collate_fn`."""
    renumberings: tuple[Renumbering, ...] = ()

    @cached_property
    def generators(self) -> HeldGenerators:
        """Those that the transforms hold."""
        return HeldGenerators(*self.transforms.values())

    @cached_property
    def collate_generators(self) -> HeldGenerators:
        return HeldGenerators(self.collate_fn)

    @property
    def changes_rows(self) -> bool:
        return bool(self.transforms or self.renumberings)

    def __call__(self, row: Any) -> Any:
        for option, transform in self.transforms.items():
            # A function that edits its argument must not edit the user's own dataset.
            row = transform(dict(row) if type(row) is dict else row)
            if row is None:
                raise SamplingError(f"{option} returned None. Return the row.")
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
    is_direct = True
    """Whether `locate` changes nothing."""
    has_tickets = False
    is_seeded = False
    """Whether `seed` and `shuffle` decide what its samples are, and not only their order."""
    excluded: Ints = ints([])
    """Row numbers, in ascending order."""
    lengths: Lengths | None = None
    """Under `bucketing`."""
    order: BlockOrder | None = None
    """Under `on_demand`."""

    def __init__(self, name: str, finish: Finish, bad_rows: BadRows) -> None:
        self.name, self.where, self.finish = name, f"sources.{name}", finish
        self.bad_rows = bad_rows
        self.whole = name
        """Its name in the config, which for a partition is not its own."""

    def excluding(self, rows: Ints) -> "Source":
        """With these in place of its excluded rows. It shares all else, its ledger too."""
        source = copy.copy(self)
        source.excluded = rows
        return source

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

    def settled(self, request: Request, failures: Iterable[Failure] | None) -> Request:
        """What is read for a request, given the rows that failed in it. None asks the ledger."""
        return request

    def stand_ins(self, request: Request, receipt: Any) -> Collection[int]:
        """Of a settled request's draws."""
        return request.stand_ins

    def server(self, seed: int) -> Callable[[Request], Served]:
        """A reader that also settles each request, and finishes its values."""
        if self.bad_rows.limit:
            return self._tolerant_server(seed)
        read = self.reader()

        def serve(request: Request) -> Served:
            reading = read(request := self.settled(request, ()))
            return Served(self.finished(request, reading, seed), reading.receipt)

        return serve

    @abstractmethod
    def _tolerant_server(self, seed: int) -> Callable[[Request], Served]:
        """One that passes over bad rows."""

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

    def example(self) -> list[Any]:
        """One finished sample, if it can show one before training. Bad rows are counted only if
        and when they are drawn."""
        limit = self.bad_rows.limit
        for value, row in self._first_values(min(limit + 1, _MOST_EXAMPLES)):
            result = attempt(self._finished, value, lambda row=row: str(row))
            if not isinstance(result, BadRow):
                return [result]
            if not limit:
                raise result.error
        return []

    @abstractmethod
    def _first_values(self, count: int) -> Iterator[tuple[Any, int]]:
        """Each with its row's number, and read only when it is asked for."""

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
        return {**self.finish.transforms, self.finish.collate_option: self.finish.collate_fn}

    def finished(
        self, request: Request, reading: Reading, seed: int, *, goes_on: bool = False
    ) -> list[Any]:
        """The values after `transform` and `fields`. `goes_on` makes a `BadRow` of a failure."""
        if not (self.finish.changes_rows or self.finish.fields):
            return reading.values

        def finish(index: int, value: Any) -> Any:
            def place() -> str:
                return named(self.origins(request, reading.receipt)[index])

            return (
                attempt(self._finished, value, place) if goes_on else self._finished(value, place)
            )

        keys = (make_key(seed, "transform", self.name, *draw) for draw in reading.seeds)
        return map_seeded(
            finish, reading.values, keys if self.finish.transforms else None, self.finish.generators
        )

    def _finished(self, value: Any, place: Callable[[], str]) -> Any:
        try:
            return self.finish(value)
        except Exception as error:
            doing = " or ".join(self.finish.transforms or ["fields"])
            raise row_error(self.where, place(), doing, error) from harmless(error)

    def _without_stand_in(self, failures: Iterable[Failure]) -> SamplingError:
        last = [f"\n{failure.message}" for failure in failures][-1:]
        return SamplingError(
            f"{self.where}: has no row left to stand in for those that are excluded or bad. Mend "
            f"them, or exclude fewer.{''.join(last)}"
        )


def culprits(
    rows: Sequence[T], padded: Entries, bad: BadRow, with_padding: Callable[[Entries], Any]
) -> dict[T, BadRow]:
    """Of a sample that has failed, the rows that fail alone too, or else all that it holds."""
    held = dict.fromkeys((row for entry, row in enumerate(rows) if entry not in padded), bad)
    alone = {
        row: with_padding(frozenset(entry for entry, other in enumerate(rows) if other != row))
        for row in (held if len(held) > 1 else ())
    }
    return {row: value for row, value in alone.items() if isinstance(value, BadRow)} or held


def named(rows: list[RowId]) -> str:
    return listing(f"{row} of {file}" if file else row for file, row in rows)
