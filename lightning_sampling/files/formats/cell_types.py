"""Infer the types of a CSV file's columns, and convert its cells to them.

A column is text unless every cell that is not missing has one other kind:

    1, NA, 3      -> "int"
    true, FALSE   -> "bool"
    1, 2.5        -> "."    A float's kind is its decimal mark.
    1, 007        -> "text"
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any, NamedTuple

from lightning_sampling.cache.failures import BadRow
from lightning_sampling.config.load import DelimitedOptions
from lightning_sampling.errors import join_names
from lightning_sampling.files.data_file import DataFile

Columns = Sequence[Sequence[str]]

TYPED = "typed"
"""The kind of a column that has numbers or booleans in some file of a source."""

_MISSING = frozenset(
    ["", *r"NA N/A n/a #N/A <NA> null NULL \N None NaN nan ? #DIV/0! #NUM! #VALUE!".split()]
)
_DTYPES = {
    "str": "text", "string": "text", "int": "int", "int64": "int", "bool": "bool",
    "float": "float", "float64": "float",
}  # fmt: skip
_INTEGER = r"(?:0|[1-9]\d{0,17})"
"""Digits with a leading zero, or more than fit in int64, are a code and must stay as written."""
_LIMIT = str(2**63)
_LONG_INTEGER = "|".join(
    rf"{_LIMIT[:at]}[{0 if at else 1}-{int(digit) - 1}]\d{{{18 - at}}}"
    for at, digit in enumerate(_LIMIT)
    if digit != "0"
)
"""The numbers of 19 digits that are below 2**63."""
_LIKE_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}[.,]\d{3}")
_SURE_THOUSANDS = re.compile(
    r"-?[1-9]\d{0,2}(?:(,)\d{3})+\.\d+|-?[1-9]\d{0,2}(?:(\.)\d{3})+,\d+"
    "|-?[1-9]\\d{0,2}(?:([\xa0\u202f])\\d{3})+(?:[.,]\\d+)?"
)
"""A number whose thousands mark can be nothing else."""


@dataclass
class _Evidence:
    """What the cells of one column have shown so far."""

    kinds: list[str]
    """The kinds that every cell fits, the narrowest first."""
    example: str | None = None
    """A cell that is not missing. It has a decimal mark if any cell has."""
    may_be_thousands: bool = True
    """Whether every mark so far could also be a thousands mark, as in `1,234`."""
    values: set[str] = field(default_factory=set)
    """Up to two of the values."""
    count: int = 0
    """The number of cells that have a value. It is exact while they all have the same."""


class ColumnSummary(NamedTuple):
    """What one file says of a column, to the other files of its source."""

    is_text: bool
    is_typed: bool
    """Whether it has values, all are numbers or all are booleans, and `load.dtype` has no say."""
    only_value: str | None
    """The value of all cells that have one, if there are several and all are the same."""


class ColumnTypes:
    """The kinds that each column of one file can still have, given the cells observed so far."""

    def __init__(self, file: DataFile, names: list[str], delimiter: str) -> None:
        options = file.options(DelimitedOptions)
        self._file, self._delimiter = file, delimiter
        self._decimal, self._thousands = options.decimal, options.thousands
        self._missing = _MISSING.union(options.na_values or ())
        patterns = {"int": f"-?(?:{_INTEGER}|{_LONG_INTEGER})|-{_LIMIT}", "bool": "(?i:true|false)"}
        for mark in self._decimal or ".,":
            fraction = re.escape(mark) + r"\d+"
            exponent = r"(?:[eE][-+]?\d{1,2})?"
            patterns[mark] = f"-?(?:{_INTEGER}(?:{fraction})?|{fraction}){exponent}|-?inf"
        self._patterns = {kind: re.compile(pattern, re.ASCII) for kind, pattern in patterns.items()}
        self._names, self._has_observed = names, False
        self._grouped: re.Pattern[str] | None = None
        self._columns = [_Evidence(list(patterns)) for _ in names]
        self.declared = self._read_dtype_option(options.dtype or {})
        """The kinds that `load.dtype` sets, by column name."""
        self.decimal_marks = self._decimal or ("." if delimiter == "," else ".,")

    def observe(self, columns: Columns) -> None:
        """Rule out the kinds that these cells do not fit."""
        if not self._has_observed and not (self._thousands or self._decimal):
            self._find_thousands_mark(columns)
        self._has_observed = True
        for column, cells in zip(self._columns, columns, strict=True):
            is_settled = not column.kinds and len(column.values) > 1
            if is_settled or not (values := set(self._strip(cells)) - self._missing):
                continue
            if len(values) == 1:
                column.count += self._strip(cells).count(*values)
            column.values.update(islice(values - column.values, 2 - len(column.values)))
            column.kinds = [
                kind for kind in column.kinds if all(map(self._patterns[kind].fullmatch, values))
            ]
            marked = [value for value in values if "," in value or "." in value]
            column.example = min(marked, default=column.example or min(values))
            if not all(map(_LIKE_THOUSANDS.fullmatch, marked)):
                column.may_be_thousands = False

    def summarize(self) -> dict[str, ColumnSummary]:
        """Return what the cells so far say of each column."""
        return {
            name: ColumnSummary(
                is_text=not column.kinds,
                is_typed=self.is_typed(index) and name not in self.declared,
                only_value=min(column.values) if len(column.values) == 1 < column.count else None,
            )
            for index, (name, column) in enumerate(zip(self._names, self._columns, strict=True))
        }

    def is_typed(self, index: int) -> bool:
        """Return whether a column has values so far, and all are numbers or all are booleans."""
        return bool(self._columns[index].kinds and self._columns[index].example)

    def fits(self, index: int, cell: str) -> bool:
        """Return whether a column could take one more cell without becoming text."""
        (value,) = self._strip([cell])
        patterns = (self._patterns[kind] for kind in self._columns[index].kinds)
        return value in self._missing or any(pattern.fullmatch(value) for pattern in patterns)

    def find_non_numbers(
        self, index: int, mark: str, cells: Sequence[str]
    ) -> tuple[int, list[int]]:
        """Return how many observed cells have a value, and where those are that are no numbers.

        `mark` is the decimal mark to assume.
        """
        values = self._strip(cells)
        filled = len(values) - sum(map(self._missing.__contains__, values))
        if mark in self._columns[index].kinds:
            return filled, []
        is_number, is_integer = (self._patterns[kind].fullmatch for kind in (mark, "int"))
        cells_with_values = set(values) - self._missing
        others = {v for v in cells_with_values if not (is_number(v) or is_integer(v))}
        return filled, [position for position, value in enumerate(values) if value in others]

    def resolve(self, known: Mapping[str, str]) -> dict[str, str]:
        """Return the kind of each column, or raise if a decimal mark is ambiguous.

        `load.dtype` decides first, then the kinds that are `known` from other rows or files, and
        then the observed cells. A known kind of `TYPED` decides only for a column without values.
        """
        columns = dict(zip(self._names, self._columns, strict=True))
        fixed = {
            name: "int" if kind == TYPED else kind
            for name, kind in known.items()
            if kind != TYPED or (name in columns and not columns[name].values)
        } | self.declared
        kinds = {
            name: fixed.get(name) or (column.kinds[0] if self.is_typed(index) else "text")
            for index, (name, column) in enumerate(columns.items())
        }
        if self._decimal:
            return kinds
        if self._delimiter == ",":
            # Here a quoted 1,5 is as likely a list as a number, so it stays as it was written.
            return {name: "text" if kind == "," else kind for name, kind in kinds.items()}
        marks = {name: kind for name, kind in kinds.items() if kind in (".", ",")}
        certain = {mark for name, mark in marks.items() if not columns[name].may_be_thousands}
        for name, mark in marks.items():
            is_usual = mark == "." and self._delimiter != ";" and "," not in certain
            is_settled = name in fixed or certain == {mark} or is_usual
            if columns[name].may_be_thousands and not is_settled:
                raise self._file.error(
                    f"{columns[name].example!r} in the column {name!r} could have a decimal mark "
                    f"or a thousands mark. Set load.decimal: '{mark}', or load.thousands: '{mark}'."
                )
        return kinds

    def convert(self, kinds: Mapping[str, str], columns: Columns, lines: list[int]) -> list[Any]:
        """Return the cells as typed rows. A row with a cell that does not fit is a bad row."""
        if not lines:
            return []
        typed = [
            self._convert_column(name, kinds[name], cells, lines)
            for name, cells in zip(self._names, columns, strict=True)
        ]
        rows: list[Any] = [
            dict(zip(self._names, values, strict=True)) for values in zip(*typed, strict=True)
        ]
        if self._file.max_bad_rows:
            for values in typed:
                for index, value in enumerate(values):
                    if type(value) is BadRow:
                        rows[index] = value
        return rows

    def _convert_column(
        self, name: str, kind: str, cells: Sequence[str], lines: list[int]
    ) -> Sequence[Any]:
        """Return a column's cells as values of its type, with None for those that are missing."""
        if kind == "text":
            return cells
        parse = _make_parser(kind)
        # An inferred kind may come from a stream's first rows, and a later `007` must not become 7.
        fits = bool if name in self.declared else self._patterns[kind].fullmatch
        values: list[Any] = []
        for value, line in zip(self._strip(cells), lines, strict=True):
            try:
                if value in self._missing:
                    values.append(None)
                elif fits(value):
                    values.append(parse(value))
                else:
                    raise ValueError(value)
            except ValueError:
                problem = (
                    f"{value!r} does not fit the type of the column {name!r}. Set load.dtype: "
                    f"{{{name}: str}}, or float."
                )
                values.append(self._file.bad_row(self._file.error(problem, line)))
        return values

    def _find_thousands_mark(self, columns: Columns) -> None:
        """Take the file's thousands mark from its first rows, if one of them leaves no doubt."""
        found = filter(None, map(_SURE_THOUSANDS.fullmatch, chain.from_iterable(columns)))
        if len(marks := {mark for match in found for mark in match.groups() if mark}) == 1:
            self._thousands = marks.pop()
            group = re.escape(self._thousands) + r"\d{3}"
            self._grouped = re.compile(rf"-?[1-9]\d{{0,2}}({group})+([.,]\d+)?")

    def _strip(self, cells: Sequence[str]) -> list[str]:
        """Return the cells without surrounding spaces and thousands marks."""
        if (grouped := self._grouped) and (mark := self._thousands):
            values = map(str.strip, cells)
            return [each.replace(mark, "") if grouped.fullmatch(each) else each for each in values]
        if self._thousands:
            return [cell.strip().replace(self._thousands, "") for cell in cells]
        return list(map(str.strip, cells))

    def _read_dtype_option(self, option: Any) -> dict[str, str]:
        dtypes = option if isinstance(option, Mapping) else dict.fromkeys(self._names, option)
        kinds = {}
        for name, dtype in dtypes.items():
            kind = _DTYPES.get(getattr(dtype, "__name__", str(dtype)))
            if name not in self._names or kind is None:
                raise self._file.error(
                    f"load.dtype has {name}: {dtype}. Give str, int, float or bool for any of "
                    f"the columns {join_names(self._names)}."
                )
            kinds[name] = (self._decimal or ".") if kind == "float" else kind
        return kinds


def _make_parser(kind: str) -> Callable[[str], Any]:
    """Return a function that parses one cell of this kind, or raises ValueError."""
    if kind == "int":
        return int
    if kind == "bool":
        return lambda value: bool(("false", "true").index(value.lower()))
    return lambda value: float(value.replace(kind, "."))
