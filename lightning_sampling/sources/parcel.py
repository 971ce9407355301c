"""Send users' functions and datasets to a process that is not forked, or say which cannot go.

Such a process is sent a pickle, which names a function or class by its import path. So a lambda
fails to leave, and what a notebook defines leaves but fails to arrive.
"""

import inspect
import io
import pickle
from dataclasses import dataclass
from functools import partial
from multiprocessing.reduction import ForkingPickler
from typing import Any, NoReturn

from lightning_sampling import redaction
from lightning_sampling.config.options import is_target
from lightning_sampling.errors import SamplingError, cause, harmless

Titled = list[tuple[str, Any]]
"""Values, each after its `title`."""

_IMPORTABLE = (
    "Define functions and classes at the top level of a module: not as a lambda, in a function, "
    'in a notebook or under `if __name__ == "__main__"`. Bind arguments with functools.partial'
)


def title(option: str, given: Any) -> str:
    """An option and its value's name. A repr may be huge, or hold a secret."""
    while is_target(given) or isinstance(given, partial):
        given = given.func if isinstance(given, partial) else given["_target_"]
    if inspect.isfunction(given) or inspect.ismethod(given) or inspect.isclass(given):
        given = getattr(given, "__qualname__", given)
    return f"{option}: {given if isinstance(given, str) else f'the {type(given).__qualname__}'}"


@dataclass(frozen=True)
class Receiver:
    name: str
    way_round: str
    """How to do without it."""

    def dump(self, values: Titled, pickler: pickle.Pickler) -> None:
        for title, value in values:
            try:
                pickler.dump(value)
            except Exception as error:
                raise self.refusal(title, error) from harmless(error)

    def refusal(self, title: str, error: Exception) -> SamplingError:
        if isinstance(error, pickle.PicklingError | AttributeError | ImportError):
            fix = _IMPORTABLE
        elif isinstance(error, OSError):
            fix = "Keep the files that it reads in place"
        else:
            fix = "Open files, connections and locks at first use, and drop them in __getstate__"
        return SamplingError(
            f"{title} cannot be sent to {self.name} that is not forked ({cause(error)}). {fix}, "
            f"or {self.way_round}."
        )


@dataclass(frozen=True)
class Failure:
    """Raising on arrival would only end the process, and the sender would not learn why."""

    error: SamplingError

    def __getitem__(self, index: object) -> NoReturn:
        """A `DataLoader` passes on what its dataset raises."""
        raise self.error


@dataclass(frozen=True)
class Parcel:
    """Arrives as the last of its values, or as a `Failure`.

    The values before the last are parts of it. They go first so that a failure has a title, and
    share one memo with it so that nothing is sent twice.
    """

    values: Titled
    receiver: Receiver

    def __reduce__(self) -> tuple[Any, ...]:
        pickler = ForkingPickler(buffer := io.BytesIO())
        # A part may lead back to the whole, which must not start another parcel.
        pickler.dispatch_table.pop(type(self.values[-1][1]), None)
        self.receiver.dump(self.values, pickler)
        titles = [title for title, _ in self.values]
        return _arrive, (buffer.getvalue(), titles, self.receiver, Secrets())


def _arrive(pickled: bytes, titles: list[str], receiver: Receiver, secrets: None) -> Any:
    unpickler = pickle.Unpickler(io.BytesIO(pickled))
    for title in titles:
        try:
            value = unpickler.load()
        except Exception as error:
            return Failure(receiver.refusal(title, error))
    return value


class Secrets:
    """Has the receiver hide what this process hides in errors. It arrives as None."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _note, (redaction._noted,)


def _note(secrets: set[str]) -> None:
    redaction._noted.update(secrets)
