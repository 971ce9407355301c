"""Rows that fail, while some piece of work goes on without them."""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from lightning_sampling.errors import SamplingError

T = TypeVar("T")

NO_PART = -1
_FILE = "failures.json"


@dataclass(frozen=True)
class BadRow:
    """Takes the place of a row that has failed, so that the others keep their numbers."""

    error: SamplingError


class TooManyBadRows(SamplingError):
    pass


class Failure(NamedTuple):
    part: int
    """Of a stream, if the row is numbered within that."""
    row: int
    message: str
    draw: int | None = None
    """At which it failed, if a stand-in or padding is there because of it."""


class Failures:
    """Those of one piece of work, which ends as soon as they alone are too many."""

    def __init__(self, limit: int) -> None:
        self._limit, self._failures = limit, list[Failure]()
        self._rows: set[tuple[int, int]] = set()

    def __iter__(self) -> Iterator[Failure]:
        return iter(self._failures)

    def __enter__(self) -> "Failures":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """An error takes them along, since with those of other parts fewer may be too many."""
        if isinstance(error, SamplingError):
            vars(error)["failures"] = self._failures

    def add_from(self, error: SamplingError) -> None:
        """Those of the part that this error has ended."""
        for failure in vars(error).get("failures", ()) if self._failures else ():
            self.add(failure)

    def notes(self, value: object, row: int, part: int = NO_PART, draw: int | None = None) -> bool:
        """Whether a value is a `BadRow`, and so has been added."""
        if isinstance(value, BadRow):
            self.add(Failure(part, row, str(value.error), draw), value.error)
        return isinstance(value, BadRow)

    def add(self, failure: Failure, error: SamplingError | None = None) -> None:
        self._failures.append(failure)
        self._rows.add(failure[:2])
        if len(self._rows) > self._limit:
            if error and not self._limit:
                raise error
            raise one_too_many(failure.message, self._limit) from error and error.__cause__


def one_too_many(message: str, limit: int) -> SamplingError:
    passed = f"\nThat is more bad rows than the {limit:,} of max_bad_rows. Mend them, or raise it."
    return TooManyBadRows(message + passed * bool(limit))


def attempt(function: Callable[..., T], row: Any, *arguments: Any) -> T | BadRow:
    """A row that is bad already stays so. An error that is no fault of the row is raised."""
    try:
        return row if isinstance(row, BadRow) else function(row, *arguments)
    except SamplingError as error:
        if not error.is_fault_of_row:
            raise
        return BadRow(error)


def attempt_each(function: Callable[[slice], list[Any]], count: int) -> list[Any]:
    """`function` of a slice of some rows: of all at once, and if that fails, of each alone."""
    if not isinstance(together := attempt(function, slice(None)), BadRow):
        return together
    alone = (attempt(function, slice(at, at + 1)) for at in range(count))
    return [result if isinstance(result, BadRow) else result[0] for result in alone]


def save_failures(folder: Path, failures: Iterable[Failure], opening: Callable[[int], str]) -> None:
    """An entry serves sources and files of any name. So what a message opens with, which may
    depend on its part, is not kept."""
    if saved := [(f.part, f.row, f.message.removeprefix(opening(f.part))) for f in failures]:
        (folder / _FILE).write_text(json.dumps(saved))


def saved_failures(folder: Path, opening: Callable[[int], str]) -> list[Failure]:
    saved = json.loads((folder / _FILE).read_text()) if (folder / _FILE).exists() else []
    return [Failure(part, row, opening(part) + message) for part, row, message in saved]
