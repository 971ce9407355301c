"""Find the rows that meet a condition in `val_split` or `test_split`.

The bounds say how values compare: as numbers, as dates and times, or else as text.

>>> june = Condition("day", None, "2024-06-01", "2024-07-01")
>>> match_texts("val_split", june, ["2024-05-31", "2024-06-30 23:59", "2024-07-01"])
[False, True, False]
"""

import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from decimal import Decimal, InvalidOperation
from functools import cached_property
from typing import Any

from lightning_sampling.config.conditions import Condition
from lightning_sampling.errors import SamplingError, short_repr, suggest
from lightning_sampling.sources.key_column import key_text

UNMATCHED = ""
_IN_RANGE = "in range"
_ISO_DATE = re.compile(r"(\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d(?::\d\d)?)?)(\.\d+)?(Z|[-+]\d\d:?\d\d)?")
_OTHER_DATE = re.compile(r"\d{1,4}([-/.])\w{1,3}\1\d{1,4}\b")


@dataclass(frozen=True)
class Matcher:
    """Returns `UNMATCHED` for a value's text that fails a condition, and else some other text."""

    where: str = field(repr=False)
    condition: Condition
    bound_types: tuple[str, str] = field(init=False)
    """The `repr` is a cache key, so it must tell the bound 7 from the text "7"."""

    def __post_init__(self) -> None:
        types = type(self.condition.start).__name__, type(self.condition.end).__name__
        object.__setattr__(self, "bound_types", types)

    def __call__(self, text: str | None) -> str | None:
        if self.condition.values is not None:
            return text if text in self._values else UNMATCHED
        if text is None:
            return None
        value, (start, end) = self._parse(text), self._bounds
        is_inside = not (start is not None and self._is_before(value, start))
        return (
            _IN_RANGE if is_inside and (end is None or self._is_before(value, end)) else UNMATCHED
        )

    def check(
        self, matched: Collection[str | None], list_values: Callable[[], Sequence[str]]
    ) -> None:
        """Raise unless each listed value, or the range, has a row.

        `matched` has our results for all rows, and `list_values` returns some of their values.
        """
        for value in self._values:
            if value not in matched:
                raise SamplingError(
                    f"{self.where}.values: no row has {value!r} in the column "
                    f"{self.condition.by!r}. {suggest(value, list_values())}"
                )
        if not set(matched) - {UNMATCHED}:
            raise SamplingError(
                f"{self.where}: no row meets {self.condition}. Check the bounds: from is included, "
                "and to is not."
            )

    @cached_property
    def _values(self) -> dict[str | None, None]:
        return dict.fromkeys(map(key_text, self.condition.values or ()))

    @cached_property
    def _parser(self) -> Callable[[str], Any]:
        bound = self.condition.start if self.condition.start is not None else self.condition.end
        text = str(key_text(bound))
        if _ISO_DATE.fullmatch(text) or _OTHER_DATE.match(text):
            return _parse_date
        return str if isinstance(bound, str) else _parse_number

    @cached_property
    def _bounds(self) -> list[Any]:
        given = self.condition.start, self.condition.end
        return [None if bound is None else self._parse(str(key_text(bound))) for bound in given]

    def _parse(self, text: str) -> Any:
        try:
            return self._parser(text)
        except (ValueError, InvalidOperation):
            kind = "a date such as 2024-06-01" if self._parser is _parse_date else "a number"
            raise SamplingError(
                f"{self.where}: {self.condition} meets {short_repr(text)}, which is not {kind}. "
                "Write the bounds and the column alike, if need be with map."
            ) from None

    def _is_before(self, value: Any, bound: Any) -> bool:
        if isinstance(value, datetime) and not bound.tzinfo:
            # A bound without a time zone means the time on the row's own clock.
            value = value.replace(tzinfo=None)
        elif isinstance(value, datetime) and not value.tzinfo:
            raise SamplingError(
                f"{self.where}: {self.condition} has a time zone, and the value {value} has none. "
                "Leave it out of the bounds."
            )
        if isinstance(value, str):
            # A bound that is a number in quotes must not put 100 before 80.
            with suppress(ValueError, InvalidOperation):
                return _parse_number(value) < _parse_number(bound)
        return bool(value < bound)


def match_texts(where: str, condition: Condition, texts: Sequence[str]) -> list[bool]:
    """Return whether each text meets a condition, or raise if none does."""
    matcher = Matcher(where, condition)
    matched = list(map(matcher, texts))
    matcher.check(matched, lambda: texts)
    return [each != UNMATCHED for each in matched]


def no_training_rows_error(where: str, condition: Condition) -> SamplingError:
    return SamplingError(
        f"{where}: {condition} leaves no row to train on. Narrow it, or set split: null to only "
        "evaluate the source."
    )


def _parse_number(text: str) -> Decimal:
    if (number := Decimal(text)).is_nan():
        raise ValueError(text)
    return number


def _parse_date(text: str) -> datetime:
    """Parse a date or a time in ISO's form. Any other form could put the day or the month first."""
    if not (match := _ISO_DATE.fullmatch(text)):
        raise ValueError(text)
    moment, fraction, zone = match.groups("")
    # Python 3.10 takes only six decimals, and only a zone with a colon.
    zone = "+00:00" if zone == "Z" else zone and f"{zone[:3]}:{zone[-2:]}"
    return datetime.fromisoformat(moment + (fraction and f"{fraction:0<7.7}") + zone)
