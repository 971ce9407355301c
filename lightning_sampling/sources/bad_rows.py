"""The rows of a source that have been passed over in this run, under `max_bad_rows`."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from lightning_sampling.storage.cache import is_first_rank
from lightning_sampling.storage.failures import NO_PART, Failure, Failures, one_too_many

log = logging.getLogger(__name__)

RowKey = tuple[str, int, int]
"""A split, a part of it, and a row. No path is in it, so data may move."""
Draw = tuple[int, int]
"""An epoch, and a draw of it."""


@dataclass
class Ledger:
    """One source's, over all its splits. It only grows."""

    limit: int
    rows: set[RowKey] = field(default_factory=set)
    met: dict[RowKey, set[Draw]] = field(default_factory=dict)
    """Those that were met after setup, with the training draws at which they failed. A row is tried
    each time that it is drawn, and may fail only now and then."""
    reached: Draw = (-1, -1)
    """The furthest that has been handed out."""
    channel: str = ""
    """Where the ranks post theirs."""
    heard: int = 0
    """How many of those posts it holds."""

    def check(self, row: RowKey, message: str, *, logs: bool = True) -> None:
        """Before a row is passed over."""
        is_new = row not in self.rows
        if len(self.rows) + is_new > self.limit:
            raise one_too_many(message, self.limit)
        self.rows.add(row)
        if is_new and logs:
            log.warning(f"Bad row {len(self.rows):,} of {self.limit:,} is passed over. {message}")

    def add(self, row: RowKey, draws: Iterable[Draw]) -> None:
        self.rows.add(row)
        self.met.setdefault(row, set()).update(draws)


class BadRows(NamedTuple):
    """A ledger, as one split of its source sees it."""

    ledger: Ledger
    split: str

    @property
    def limit(self) -> int:
        return self.ledger.limit

    def new_failures(self) -> Failures:
        return Failures(self.limit)

    def key(self, failure: Failure) -> RowKey:
        return self.split, failure.part, failure.row

    def count_at_setup(self, failures: Iterable[Failure]) -> None:
        """Every rank finds these, at every start."""
        for failure in failures:
            self.ledger.check(self.key(failure), failure.message, logs=is_first_rank())

    def fails(self, row: int, draw: Draw) -> bool:
        """Whether a row failed at a draw, or at one that is still to come, has failed before."""
        draws = self.ledger.met.get((self.split, NO_PART, row))
        return bool(draws and (draw in draws or draw > self.ledger.reached))
