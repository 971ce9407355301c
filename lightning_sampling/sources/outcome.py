"""What a part that ran elsewhere has to say, for the process that asked for it to say again."""

import pickle
import traceback
from collections.abc import Callable
from typing import NamedTuple

from lightning_sampling.errors import SamplingError, cause, held_warnings, warn
from lightning_sampling.redaction import scrubbed
from lightning_sampling.storage.parts import Advance


class Outcome(NamedTuple):
    rows: int
    warnings: list[str]
    error: bytes | None = None
    """Returned and not raised, so that what an executor raises is always its own failure."""
    trace: str = ""

    def report(self, advance: Advance) -> None:
        advance(self.rows)
        for message in self.warnings:
            warn(message)
        if self.error:
            raise pickle.loads(self.error) from Exception(f"\n{self.trace}")


def outcome_of(run: Callable[[Advance], object]) -> Outcome:
    rows, warnings = list[int](), list[str]()
    token = held_warnings.set(warnings)
    try:
        run(rows.append)
    except Exception as error:
        trace = scrubbed(traceback.format_exc())
        return Outcome(sum(rows), warnings, _pickled(error), trace)
    finally:
        held_warnings.reset(token)
    return Outcome(sum(rows), warnings)


def _pickled(error: Exception) -> bytes:
    # Dask has pickle follow these, to errors of classes that only a worker may know.
    error.__cause__ = error.__context__ = error.__traceback__ = None
    try:
        pickle.loads(pickled := pickle.dumps(error))
    except Exception:
        return pickle.dumps(SamplingError(cause(error)))
    return pickled
