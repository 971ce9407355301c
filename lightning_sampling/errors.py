"""The library's one exception, and helpers that word errors and warnings.

Every message is cleared of secrets and control characters before it is shown.
"""

import difflib
import traceback
import unicodedata
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from lightning_sampling.redaction import redact

_BIDI_CONTROLS = frozenset("\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069")
_LONGEST_SECRET = 4096

_collected_warnings: ContextVar[list[str] | None] = ContextVar("collected_warnings", default=None)


class SamplingError(ValueError):
    """A config, a source or a checkpoint cannot be used. The message says where, and a fix.

    Args:
        message: The text. Secrets and control characters are taken out of it.

    Examples:
        >>> from lightning_sampling import SamplingDataModule
        >>> try:
        ...     SamplingDataModule({"web": {"dataset": range(9), "max_samples": 0.5}})
        ... except SamplingError as error:
        ...     print(str(error).partition(":")[0])
        sources.web.max_samples
    """

    is_fault_of_row = False
    """Whether `max_bad_rows` may skip the row that the error names."""

    def __init__(self, message: str) -> None:
        super().__init__("\n".join(escape_controls(line) for line in redact(message).split("\n")))


def warn(message: str) -> None:
    """Give a warning, or record it if `collect_warnings` is active."""
    collected = _collected_warnings.get()
    if collected is None:
        warnings.warn(escape_controls(redact(message)), stacklevel=3)
    else:
        collected.append(redact(message))


@contextmanager
def collect_warnings() -> Iterator[list[str]]:
    """Record this thread's calls to `warn` in a list, for another process to show."""
    messages: list[str] = []
    token = _collected_warnings.set(messages)
    try:
        yield messages
    finally:
        _collected_warnings.reset(token)


def escape_controls(text: str) -> str:
    """Spell out control characters, so that users' text cannot steer a terminal."""
    return "".join(
        repr(char)[1:-1]
        if char in _BIDI_CONTROLS or unicodedata.category(char) in ("Cc", "Cs", "Zl", "Zp")
        else char
        for char in text
    )


def short_repr(value: object, width: int = 80) -> str:
    """Return a value's repr without secrets, cut to `width` characters."""
    # Secrets are removed first, since the cut could part one from the name that marks it.
    text = redact(repr(value)[: width + _LONGEST_SECRET])
    return text if len(text) <= width else text[: width - 3] + "..."


def join_names(names: Iterable[object], most: int = 12) -> str:
    """Join the first `most` names with commas, and count the others.

    >>> join_names("abcde", most=2)
    'a, b and 3 more'
    """
    items = [str(name) for name in names]
    rest = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(items[:most]) + rest if items else "none"


def suggest(word: object, known: Iterable[str]) -> str:
    """Return a sentence that offers a known word of nearly that spelling, or lists them all."""
    known = list(known)
    typed, by_lower_case = str(word).lower(), {name.lower(): name for name in known}
    close = difflib.get_close_matches(typed, by_lower_case, n=1, cutoff=0.75)
    close = close or [name for name in by_lower_case if len(typed) > 3 and name.startswith(typed)]
    if close:
        return f"Did you mean {by_lower_case[close[0]]}?"
    return f"Choose from: {join_names(known, 50)}."


def describe_cause(error: BaseException) -> str:
    """Return an error's class and message without secrets, to quote in another message."""
    return redact(f"{type(error).__name__}: {error}")


def safe_cause(error: BaseException) -> BaseException:
    """Return the error to raise from: this one, or a redacted traceback if it shows a secret."""
    link: traceback.TracebackException | None = traceback.TracebackException.from_exception(error)
    while link:
        message = "".join(link.format_exception_only())
        if redact(message) != message:
            return Exception("\n" + redact("".join(traceback.format_exception(error))))
        link = link.__cause__ or link.__context__
    return error
