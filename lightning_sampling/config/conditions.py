"""A hold-out by a condition, such as `val_split: {by: date, from: 2024-06-01}`.

>>> print(read_condition(Options({"val_split": {"by": "year", "to": 2020}}, "", ["val_split"]),
...                      "val_split"))
{by: year, to: 2020}
"""

import numbers
from dataclasses import dataclass
from datetime import date
from typing import Any

from lightning_sampling.config.options import Options

FILE_COLUMN = "__file__"
"""The name of a row's file, relative to its source's path. It serves wherever a column is named."""


@dataclass(frozen=True)
class Condition:
    """The rows whose column has one of some values, or else lies in a half-open range."""

    by: str | int
    values: tuple[Any, ...] | None
    start: Any
    end: Any

    def __repr__(self) -> str:
        listed = None if self.values is None else f"[{', '.join(map(str, self.values))}]"
        given = {"by": self.by, "values": listed, "from": self.start, "to": self.end}
        return f"{{{', '.join(f'{k}: {v}' for k, v in given.items() if v is not None)}}}"


def read_column(options: Options, key: str) -> str | int:
    """Return the column that an option names."""
    value = options.get(key)
    if type(value) not in (str, int) or value == "":
        options.fail(key, "is not a column. Give one name, a dotted path or a tuple's position.")
    return value  # type: ignore[no-any-return]


def read_condition(options: Options, key: str) -> Condition:
    """Check the mapping that `val_split` or `test_split` holds."""
    given = Options(options.get(key), options.where(key), ("by", "values", "from", "to"))
    if "by" not in given or ("values" in given) == ("from" in given or "to" in given):
        options.fail(
            key,
            "is not a condition. Write it as {by: store, values: [3, 7]}, or as "
            "{by: date, from: 2024-06-01, to: 2024-07-01}, where either bound may be left out.",
        )
    for bound in ("from", "to"):
        if bound in given and not _is_single_value(given.get(bound)):
            given.fail(bound, "is not a bound. Give a number, a date or a text.")
    values = given.get("values")
    if values is not None:
        values = values.tolist() if hasattr(values, "tolist") else values
        if isinstance(values, set | frozenset):
            values = sorted(values, key=str)
        is_list = isinstance(values, list | tuple | range)
        if not (is_list and values and all(map(_is_single_value, values))):
            given.fail("values", "is not a list of values. Give at least one, as in [3, 7].")
        values = tuple(values)
    return Condition(read_column(given, "by"), values, given.get("from"), given.get("to"))


def _is_single_value(value: object) -> bool:
    # NumPy's dates and booleans are no `Number`, but have the shape of a scalar.
    return isinstance(value, str | numbers.Number | date) or getattr(value, "shape", None) == ()
