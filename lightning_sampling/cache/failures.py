"""Carry on past rows that fail, and keep count of them.

>>> def invert(some: slice) -> list[float]:
...     if 0 in (numbers := [1, 0, 4][some]):
...         error = SamplingError("cannot invert 0")
...         error.is_fault_of_row = True
...         raise error
...     return [1 / number for number in numbers]
>>> attempt_each(invert, 3)
[1.0, BadRow(error=SamplingError('cannot invert 0')), 0.25]
"""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from lightning_sampling.errors import SamplingError

T = TypeVar("T")

NO_SHARD = -1
"""The shard of a row that is numbered within its whole source."""
_FILE = "failures.json"


@dataclass(frozen=True)
class BadRow:
    """A value that takes the place of a row that has failed, so the others keep their numbers."""

    error: SamplingError


class TooManyBadRows(SamplingError):
    """A source has more bad rows than its `max_bad_rows`."""


class Failure(NamedTuple):
    """The record of one row's failure."""

    shard: int
    """The shard within which the row is numbered."""
    row: int
    message: str
    draw: int | None = None
    """The draw at which the row failed, if a replacement or padding took its place there."""


class Failures:
    """The failures of one piece of work, which stops as soon as they alone are too many."""

    def __init__(self, limit: int) -> None:
        self._limit, self._failures = limit, list[Failure]()
        self._rows: set[tuple[int, int]] = set()

    def __iter__(self) -> Iterator[Failure]:
        return iter(self._failures)

    def __enter__(self) -> "Failures":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        # The error takes the failures along. Added to those of earlier shards, an earlier row than
        # the error's may be the one too many.
        if isinstance(error, SamplingError):
            vars(error)["failures"] = self._failures

    def add_from(self, error: SamplingError) -> None:
        """Add the failures of the shard that this error has ended."""
        if self._failures:
            for failure in vars(error).get("failures", ()):
                self.add(failure)

    def add_if_bad(
        self, value: object, row: int, shard: int = NO_SHARD, draw: int | None = None
    ) -> bool:
        """Add a value's failure if it is a `BadRow`, and return whether it is."""
        if isinstance(value, BadRow):
            self.add(Failure(shard, row, str(value.error), draw), value.error)
        return isinstance(value, BadRow)

    def add(self, failure: Failure, error: SamplingError | None = None) -> None:
        """Add a failure, or raise if it is one too many. With no limit, raise its own error."""
        self._failures.append(failure)
        self._rows.add(failure[:2])
        if len(self._rows) > self._limit:
            if error and not self._limit:
                raise error
            raise one_too_many(failure.message, self._limit) from error and error.__cause__


def one_too_many(message: str, limit: int) -> SamplingError:
    """Return the error for the bad row that passes the limit."""
    if limit:
        message += (
            f"\nThat is more bad rows than the {limit:,} of max_bad_rows. Mend them, or raise it."
        )
    return TooManyBadRows(message)


def attempt(function: Callable[..., T], row: Any, *arguments: Any) -> T | BadRow:
    """Return `function(row, *arguments)`, or a `BadRow` if that fails by the row's fault.

    A row that is bad already is returned as it is. Any other error is raised.
    """
    try:
        return row if isinstance(row, BadRow) else function(row, *arguments)
    except SamplingError as error:
        if not error.is_fault_of_row:
            raise
        return BadRow(error)


def attempt_each(function: Callable[[slice], list[Any]], count: int) -> list[Any]:
    """Return a result or a `BadRow` for each of `count` rows.

    `function` takes a slice of the rows. It is given all at once, and if that fails, each half in
    turn, down to the single rows that are at fault.
    """

    def attempt_range(begin: int, end: int) -> list[Any]:
        results = attempt(function, slice(begin, end))
        if not isinstance(results, BadRow):
            return results
        if end - begin == 1:
            return [results]
        middle = (begin + end) // 2
        return attempt_range(begin, middle) + attempt_range(middle, end)

    return attempt_range(0, count) if count else []


def save_failures(folder: Path, failures: Iterable[Failure], opening: Callable[[int], str]) -> None:
    """Write failures into a cache entry.

    An entry serves sources and files of any name, so the opening words of each message are left
    out. `opening` gives them for a shard.
    """
    if saved := [(f.shard, f.row, f.message.removeprefix(opening(f.shard))) for f in failures]:
        (folder / _FILE).write_text(json.dumps(saved))


def saved_failures(folder: Path, opening: Callable[[int], str]) -> list[Failure]:
    """Return the failures that `save_failures` wrote, with the opening words put back."""
    saved = json.loads((folder / _FILE).read_text()) if (folder / _FILE).exists() else []
    return [Failure(shard, row, opening(shard) + message) for shard, row, message in saved]
