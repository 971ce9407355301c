"""The log of the rows that a source has passed over in this run, under `max_bad_rows`."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from lightning_sampling.cache.failures import Failure, Failures, one_too_many
from lightning_sampling.cache.progress import is_first_rank

logger = logging.getLogger(__name__)

RowKey = tuple[str, int, int]
"""A split, a shard of that split, and a row. The key holds no path, so the data may move."""
Draw = tuple[int, int]
"""An epoch, and a draw within that epoch."""


@dataclass
class BadRowLog:
    """The bad rows of one source, over all of its splits. The log only grows."""

    limit: int
    rows: set[RowKey] = field(default_factory=set)
    failed_draws: dict[RowKey, set[Draw]] = field(default_factory=dict)
    """The rows that failed after setup, each with the training draws at which it failed. A row is
    tried each time that it is drawn, since it may fail only now and then."""
    last_draw: Draw = (-1, -1)
    """The latest draw that has been handed out."""
    channel: str = ""
    """The key of the rank store under which the ranks post their bad rows."""
    heard: int = 0
    """How many of those posts the log holds."""

    def count(self, row: RowKey, message: str, *, is_logged: bool = True) -> None:
        """Count a row that is about to be passed over, or raise if it is one too many."""
        is_new = row not in self.rows
        if len(self.rows) + is_new > self.limit:
            raise one_too_many(message, self.limit)
        self.rows.add(row)
        if is_new and is_logged:
            logger.warning(
                f"Bad row {len(self.rows):,} of {self.limit:,} is passed over. {message}"
            )

    def add(self, row: RowKey, draws: Iterable[Draw]) -> None:
        """Record the draws at which a row failed, without checking the limit."""
        self.rows.add(row)
        self.failed_draws.setdefault(row, set()).update(draws)


class BadRows(NamedTuple):
    """A source's log of bad rows, as seen from one of its splits."""

    log: BadRowLog
    split: str

    @property
    def limit(self) -> int:
        return self.log.limit

    def new_failures(self) -> Failures:
        """Return an empty list of failures for one piece of work, under the source's limit."""
        return Failures(self.limit)

    def key(self, failure: Failure) -> RowKey:
        return self.split, failure.shard, failure.row

    def count_at_setup(self, failures: Iterable[Failure]) -> None:
        """Count the rows that failed at setup. Every rank finds them, so only the first logs."""
        for failure in failures:
            self.log.count(self.key(failure), failure.message, is_logged=is_first_rank())

    def fails_at(self, row_id: tuple[int, int], draw: Draw) -> bool:
        """Return whether a row failed at a past draw, or is expected to at a future one.

        A row that has ever failed is expected to fail again.
        """
        draws = self.log.failed_draws.get((self.split, *row_id))
        return bool(draws and (draw in draws or draw > self.log.last_draw))
