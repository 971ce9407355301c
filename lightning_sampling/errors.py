"""The library's one exception, and how it words things."""

import difflib
import traceback
import unicodedata
import warnings
from collections.abc import Iterable
from contextvars import ContextVar

from lightning_sampling.redaction import scrubbed

_BIDI_CONTROLS = frozenset("\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069")
_LONGEST_SECRET = 4096

held_warnings: ContextVar[list[str] | None] = ContextVar("held_warnings", default=None)
"""Set where work is done for another process, which is the one to show them."""


class SamplingError(ValueError):
    """A config, a source or a checkpoint cannot be used. The message says where, and a fix."""

    is_fault_of_row = False
    """Whether `max_bad_rows` may pass over the row that it names."""

    def __init__(self, message: str) -> None:
        super().__init__("\n".join(printable(line) for line in scrubbed(message).split("\n")))


def warn(message: str) -> None:
    if (held := held_warnings.get()) is None:
        warnings.warn(printable(scrubbed(message)), stacklevel=3)
    else:
        held.append(scrubbed(message))


def printable(text: str) -> str:
    """Spell out control characters, so that users' text cannot steer a terminal."""
    return "".join(
        repr(char)[1:-1]
        if char in _BIDI_CONTROLS or unicodedata.category(char) in ("Cc", "Cs", "Zl", "Zp")
        else char
        for char in text
    )


def brief(value: object, width: int = 80) -> str:
    # Scrubbed before the cut, which could part a secret from what marks it as one.
    text = scrubbed(repr(value)[: width + _LONGEST_SECRET])
    return text if len(text) <= width else text[: width - 3] + "..."


def listing(names: Iterable[object], most: int = 12) -> str:
    items = [str(name) for name in names]
    rest = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(items[:most]) + rest if items else "none"


def suggestion(word: object, known: Iterable[str]) -> str:
    known = list(known)
    close = difflib.get_close_matches(str(word), known, n=1)
    return f"Did you mean {close[0]}?" if close else f"Choose from: {listing(known, 30)}."


def cause(error: BaseException) -> str:
    return scrubbed(f"{type(error).__name__}: {error}")


def harmless(error: BaseException) -> BaseException:
    """What to raise from: the error, or its scrubbed traceback if that would show a secret."""
    link: traceback.TracebackException | None = traceback.TracebackException.from_exception(error)
    while link:
        message = "".join(link.format_exception_only())
        if scrubbed(message) != message:
            return Exception("\n" + scrubbed("".join(traceback.format_exception(error))))
        link = link.__cause__ or link.__context__
    return error
