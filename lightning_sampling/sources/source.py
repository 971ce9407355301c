"""The interface that sized sources and streams share.

A batch passes through a source in three steps:

1. On the rank, `locate` and `add_arguments` turn the order's draws into a `Request`. They read
   nothing.
2. In a worker, the function that `reader` returns turns the request into `Samples`.
3. `sources.reading` replaces excluded, duplicate and bad rows, loads the samples, and transforms
   them. That step is the same for every source.

A `Source` serves one role, so a source of the config has one each for training, validation, test
and prediction.
"""

import copy
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from lightning_sampling.cache.failures import NO_SHARD, Failure
from lightning_sampling.cache.rows import ArrowView
from lightning_sampling.errors import join_names
from lightning_sampling.order.batchers import Batcher
from lightning_sampling.order.blocks import BlockOrder
from lightning_sampling.order.integers import Ints, Keys, ints
from lightning_sampling.order.layout import Readers
from lightning_sampling.order.shuffles import RowOrder
from lightning_sampling.sources.bad_rows import BadRows
from lightning_sampling.sources.duplicates import HeldOutDigests
from lightning_sampling.sources.lengths import Lengths
from lightning_sampling.sources.postprocess import Postprocess

S = TypeVar("S", bound="Source")

Flags = NDArray[np.bool_]

RowId = tuple[int, int]
"""A row's shard and its number within that shard. A sized source's shard is `NO_SHARD`."""

Entries = frozenset[int]
"""Some of the documents in a packed sample, counted from the sample's start."""


class Request(NamedTuple):
    """The samples that one batch needs from one source."""

    addresses: Ints
    """Where each sample is: a row of a table, a packed sequence, or a place in a lane."""
    draws: Ints
    """How many samples the source gave in this epoch before each of these."""
    epoch: int = 0
    arguments: Any = None
    """What the source's `add_arguments` added, such as a packing seed or a stream's lane."""

    def only(self, chosen: Any) -> "Request":
        """Return the request for the samples that a NumPy index chooses."""
        return Request(self.addresses[chosen], self.draws[chosen], self.epoch, self.arguments)


class ReadContext(NamedTuple):
    """The place in the run at which a request is made."""

    batcher: Batcher
    source: int
    """The source's number in the batcher."""
    position: Any
    """A stream's position. It is None for a sized source."""
    packing_seeds: Keys | None


class RowIds(NamedTuple):
    """The rows that some samples hold. The lists are flat, since they travel with each batch."""

    shards: list[int]
    rows: list[int]
    counts: list[int]
    """How many rows each sample holds."""

    @classmethod
    def of(cls, by_sample: list[list[RowId]]) -> "RowIds":
        flat = list(chain.from_iterable(by_sample))
        return cls([shard for shard, _ in flat], [row for _, row in flat], [*map(len, by_sample)])

    @classmethod
    def unsharded(cls, rows: list[int], counts: list[int]) -> "RowIds":
        return cls([NO_SHARD] * len(rows), rows, counts)

    def by_sample(self) -> list[list[RowId]]:
        pairs = zip(self.shards, self.rows, strict=True)
        return [list(islice(pairs, count)) for count in self.counts]


class ReaderState(NamedTuple):
    """What only the worker that read a batch knows. It returns with the batch."""

    lanes: Any
    """The states of a stream's lanes after the batch, by number. It is None for a sized source."""
    row_ids: RowIds
    replaced: frozenset[int]
    """The draws that hold a replacement."""


@dataclass(slots=True, kw_only=True)
class Samples(ABC):
    """The samples of a request. Their rows are known, but their values are not yet loaded."""

    request: Request
    replaced: frozenset[int] = frozenset()
    """The draws that hold another sample than the one that was drawn."""
    padded: Mapping[int, Entries] = field(default_factory=dict)
    """The documents that become padding, by draw."""
    lanes: Any = None
    """The states of a stream's lanes after these samples, by number."""
    failures: Sequence[Failure] = ()
    """The bad rows that a stream left out on its way to these samples."""

    @abstractmethod
    def row_ids(self) -> RowIds:
        """Return the rows of each sample, including those that become padding."""

    @abstractmethod
    def load(self) -> Sequence[Any]:
        """Return the value of each sample, as `transform` receives it."""

    @abstractmethod
    def find_duplicates(self, held_out: HeldOutDigests) -> Flags:
        """Return whether each row in `row_ids` is a duplicate of a held-out row."""

    @abstractmethod
    def seeds(self) -> Iterator[tuple[int, ...]]:
        """Yield the numbers that seed each sample's transform. They are the same on any layout."""

    @abstractmethod
    def only(self, chosen: slice | list[int]) -> "Samples":
        """Return the samples at some indices."""

    @abstractmethod
    def with_replacements(self, lost: Flags, accepts: "Accepts") -> "Samples | None":
        """Put the first candidate that is accepted in the place of each lost sample.

        Return None if the source has no acceptable candidate.
        """

    @abstractmethod
    def has_label(self) -> bool:
        """Return whether a single packed sample has a token to train on beside its padding."""

    def find_unlabelled(self) -> Flags:
        """Return which samples have no token to train on, if their source `replaces_unlabelled`."""
        raise NotImplementedError("a stream leaves such samples out as it packs")

    def padded_by_sample(self) -> list[Entries]:
        """Return the padded documents of each sample, or an empty list if there are none."""
        if not self.padded:
            return []
        return [self.padded.get(draw, frozenset()) for draw in self.request.draws.tolist()]

    def given_row_ids(self) -> RowIds:
        """Return the rows of each sample, without those that become padding."""
        if not self.padded:
            return self.row_ids()
        samples = zip(self.row_ids().by_sample(), self.padded_by_sample(), strict=True)
        return RowIds.of(
            [[row for at, row in enumerate(rows) if at not in padded] for rows, padded in samples]
        )


Accepts = Callable[[Samples], Flags]
"""A function that says which of some candidates may serve as replacements."""


class Source(ABC):
    """One role's samples from one source or partition. It is sized, or it is a stream."""

    size: int | None
    """The number of samples. It is None for a stream of unknown length."""
    rows: int | None
    """The number of rows from which the samples are made."""
    is_seeded: bool
    """Whether `seed` and `shuffle` decide what the samples are, and not only their order."""
    needs_arguments: bool
    """Whether a request must pass through `add_arguments`."""
    stats: Counter[str] | None = None
    """What tokenizing and packing made of the rows. A stream keeps its own in its position."""
    excluded: Ints = ints([])
    """The excluded rows in ascending order, numbered as `replacements.exclusion_keys` does."""
    held_out: HeldOutDigests | None = None
    """What rows are compared with as they are drawn, if setup has not read them all."""
    replaces_unlabelled: bool = False
    """Whether a drawn sample may have no token to train on, and is then replaced."""
    lengths: Lengths | None = None
    """The length of each sample, under `bucketing`."""
    order: BlockOrder | None = None
    """The order by blocks, under `on_demand`."""
    row_order: RowOrder | None = None
    """The order by weights or by classes, under `row_weights` or `class_batches`."""
    arrow: ArrowView | None = None
    """The samples by address, if they are the rows of an Arrow table."""
    subsets: tuple[tuple[int, int, int, bool], ...] | None = None
    """The random subsets that lead to the rows as loaded, if nothing else lies in between."""
    known_columns: list[str] | None = None
    """The samples' columns, if they are known and reading a sample would cost a download."""
    groups: tuple[str, ...] = ()
    """The groups that the source is in."""
    object_lengths: tuple[int, ...] = ()
    """The lengths that the user's dataset objects had when the source was opened."""
    custom_dataset: Any = None
    """The user's map-style dataset, if reading a row runs its code."""

    def __init__(
        self,
        name: str,
        parent: str,
        postprocess: Postprocess,
        bad_rows: BadRows,
        user_objects: Mapping[str, Any],
    ) -> None:
        self.name, self.where = name, f"sources.{name}"
        self.parent = parent
        """The source's name in the config. It differs from `name` for a partition."""
        self.postprocess, self.bad_rows = postprocess, bad_rows
        self.user_objects = {**postprocess.user_objects, **user_objects}
        """The user's objects by option, so that an error can name one that cannot be pickled."""

    @abstractmethod
    def locate(self, numbers: Ints) -> Ints:
        """Return the addresses of the samples with these numbers."""

    @abstractmethod
    def add_arguments(self, request: Request, context: ReadContext) -> Request:
        """Return the request with all that a worker needs to answer it."""

    @abstractmethod
    def reader(self, *, for_collate: bool = False) -> Callable[[Request], Samples]:
        """Return a function that answers one loader's requests, and may keep files open.

        With `for_collate` only the default collate will see the values, so they may be in any form
        that it takes. A request without arguments is for the source's first samples.
        """

    @abstractmethod
    def peek(self, count: int) -> Iterator[tuple[Any, int]]:
        """Yield up to `count` early values with their row numbers, reading as little as it can."""

    @abstractmethod
    def signature(self, loaded_rows: int | None) -> dict[str, Any]:
        """Return the plain values on which the order depends. Checkpoints hold these keys."""

    def first_numbers(self, count: int) -> Ints:
        """Return the numbers of the first samples that can be drawn, up to `count` of them."""
        if self.row_order:
            return self.row_order.drawable[:count]
        return np.arange(count if self.size is None else min(count, self.size))

    def start(self, saved: Any, readers: Readers) -> Any:
        """Return a rank's share of a stream's position. A sized source has none."""
        return None

    def estimate_stats(self) -> Counter[str] | None:
        """Return the stats of a few samples, where those of all are not known in advance."""
        return None

    def file_of(self, shard: int) -> str | None:
        """Return the name of a stream's shard."""
        return None

    def name_rows(self, row_ids: list[RowId]) -> str:
        """Name some rows for a message, as in "3 of a.jsonl and 7 of b.jsonl"."""
        files = ((self.file_of(shard), row) for shard, row in row_ids)
        return join_names(f"{row} of {file}" if file else row for file, row in files)

    @property
    def has_barred_rows(self) -> bool:
        """Whether some rows are excluded, or may turn out to be barred once they are read."""
        return bool(len(self.excluded)) or self.bars_by_content

    @property
    def bars_by_content(self) -> bool:
        """Whether a drawn row may turn out to be a duplicate, or to have no label."""
        return bool(self.held_out or self.replaces_unlabelled)

    def excluding(self: S, rows: Ints) -> S:
        """Return a copy that excludes these rows instead. It shares the log of bad rows."""
        source = copy.copy(self)
        source.excluded = rows
        return source
