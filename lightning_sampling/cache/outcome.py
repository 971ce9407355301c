"""Carry the progress, warnings and error of a shard back from the process that built it."""

import pickle
import traceback
from collections.abc import Callable, Sequence
from typing import NamedTuple

from lightning_sampling.errors import SamplingError, collect_warnings, describe_cause, warn
from lightning_sampling.redaction import redact


class Outcome(NamedTuple):
    """What happened while a worker built one shard."""

    rows: int = 0
    warnings: Sequence[str] = ()
    pickled_error: bytes | None = None
    """An error is returned and not raised, so whatever an executor raises is its own failure."""
    trace: str = ""

    def replay(self, advance: Callable[[int], object]) -> None:
        """Report the rows, give the warnings and raise the error in this process."""
        advance(self.rows)
        for message in self.warnings:
            warn(message)
        if self.pickled_error:
            raise pickle.loads(self.pickled_error) from Exception(f"\n{self.trace}")


def record_outcome(build: Callable[[Callable[[int], object]], object]) -> Outcome:
    """Call `build` with a progress callback, and return what happened. No error is raised."""
    row_counts: list[int] = []
    with collect_warnings() as warnings:
        try:
            build(row_counts.append)
        except Exception as error:
            trace = redact(traceback.format_exc())
            return Outcome(sum(row_counts), warnings, _pickle_error(error), trace)
    return Outcome(sum(row_counts), warnings)


def _pickle_error(error: Exception) -> bytes:
    """Pickle an error, or only its message if the error itself would not load again."""
    # Dask makes pickle follow these links, to errors whose classes only a worker may have.
    error.__cause__ = error.__context__ = error.__traceback__ = None
    try:
        pickled = pickle.dumps(error)
        pickle.loads(pickled)
    except Exception:
        return pickle.dumps(SamplingError(describe_cause(error)))
    return pickled
