"""Give a table's columns their types. A column is text unless every cell says otherwise."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from lightning_sampling.config.load import DelimitedOptions
from lightning_sampling.errors import listing
from lightning_sampling.files.data_file import DataFile
from lightning_sampling.storage.failures import BadRow

_MISSING = frozenset({"", "NA", "N/A", "n/a", "#N/A", "null", "NULL", "None", "NaN", "nan"})
_DTYPES = {"str": "text", "string": "text", "int": "int", "int64": "int", "bool": "bool"}
_DTYPES |= {"float": "float", "float64": "float"}


class ColumnTypes:
    def __init__(self, file: DataFile, names: list[str], delimiter: str) -> None:
        self._file, self._names, load = file, names, file.options(DelimitedOptions)
        self._decimal, self._thousands = load.decimal, load.thousands
        self._delimiter = delimiter
        # No leading zeros and no more digits than fit: those are codes, and must stay as written.
        whole = r"-?(?:0|[1-9]\d{0,17})"
        number = r"-?(?:(?:0|[1-9]\d{0,17})(?:X\d+)?|X\d+)(?:[eE][-+]?\d{1,2})?|-?inf"
        patterns = {"int": whole, "bool": "(?i:true|false)"}
        for mark in self._decimal or ".,":
            patterns[mark] = number.replace("X", re.escape(mark))
        self._patterns = {kind: re.compile(pattern, re.ASCII) for kind, pattern in patterns.items()}
        self._possible = [list(patterns) for _ in names]
        self._examples: list[str | None] = [None] * len(names)
        self._may_be_thousands = [True] * len(names)
        self._given = self._given_types(load.dtype or {})
        self._kinds: list[str] = []
        self.marks = self._decimal or ("." if delimiter == "," else ".,")
        """The decimal marks that a number may have."""

    def observe(self, columns: Sequence[Sequence[str]]) -> None:
        for index, cells in enumerate(columns):
            if not self._possible[index] or not (values := set(map(self._bare, cells)) - _MISSING):
                continue
            self._possible[index] = [
                kind
                for kind in self._possible[index]
                if all(map(self._patterns[kind].fullmatch, values))
            ]
            marked = [value for value in values if "," in value or "." in value]
            self._examples[index] = min(marked, default=self._examples[index] or min(values))
            if not all(re.fullmatch(r"-?[1-9]\d{0,2}[.,]\d{3}", value) for value in marked):
                self._may_be_thousands[index] = False

    def are_text(self) -> list[bool]:
        return [not possible for possible in self._possible]

    def is_given(self, name: str) -> bool:
        return name in self._given

    def is_typed(self, index: int) -> bool:
        """Whether a column has cells so far, and none that can only be text."""
        return bool(self._possible[index] and self._examples[index])

    def fits(self, index: int, cell: str) -> bool:
        value = self._bare(cell)
        patterns = (self._patterns[kind] for kind in self._possible[index])
        return value in _MISSING or any(pattern.fullmatch(value) for pattern in patterns)

    def misfits(self, index: int, mark: str, cells: Sequence[str]) -> tuple[int, list[int]]:
        """How many observed cells are filled, and which of them are neither numbers nor codes."""
        values = list(map(self._bare, cells))
        filled = len(values) - sum(map(_MISSING.__contains__, values))
        if mark in self._possible[index]:
            return filled, []
        fits = self._patterns[mark].fullmatch
        odd = {value for value in set(values) - _MISSING if not (value.isdigit() or fits(value))}
        return filled, [at for at, value in enumerate(values) if value in odd]

    def convert(self, columns: Sequence[Sequence[str]], lines: list[int]) -> list[Any]:
        self._kinds = self._kinds or self._settle()
        typed = [self._convert(index, cells, lines) for index, cells in enumerate(columns)]
        rows: list[Any] = [
            dict(zip(self._names, row, strict=True)) for row in zip(*typed, strict=True)
        ]
        for values in typed if self._file.max_bad_rows else ():
            rows = [v if type(v) is BadRow else row for v, row in zip(values, rows, strict=True)]
        return rows

    def _bare(self, cell: str) -> str:
        return cell.strip().replace(self._thousands, "") if self._thousands else cell.strip()

    def _given_types(self, given: Any) -> dict[str, str]:
        given = given if isinstance(given, Mapping) else dict.fromkeys(self._names, given)
        kinds = {}
        for name, dtype in given.items():
            kind = _DTYPES.get(getattr(dtype, "__name__", str(dtype)))
            if name not in self._names or kind is None:
                raise self._file.error(
                    f"load.dtype has {name}: {dtype}. Give str, int, float or bool for any of "
                    f"the columns {listing(self._names)}."
                )
            kinds[name] = (self._decimal or ".") if kind == "float" else kind
        return kinds

    def _settle(self) -> list[str]:
        kinds = [
            self._given.get(name) or (possible[0] if possible and example else "text")
            for name, possible, example in zip(
                self._names, self._possible, self._examples, strict=True
            )
        ]
        if self._decimal:
            return kinds
        doubtful = [i for i, kind in enumerate(kinds) if kind in ".," and self._may_be_thousands[i]]
        certain = {kind for i, kind in enumerate(kinds) if kind in ".," and i not in doubtful}
        if self._delimiter == ",":
            # Here a quoted 1,5 is as likely a list as a number, so it stays as it was written.
            return ["text" if kind == "," else kind for kind in kinds]
        for index in doubtful:
            name, kind = self._names[index], kinds[index]
            is_usual = kind == "." and self._delimiter != ";" and "," not in certain
            if certain != {kind} and not is_usual and name not in self._given:
                raise self._file.error(
                    f"{self._examples[index]!r} in the column {name!r} could have a decimal mark "
                    f"or a thousands mark. Set load.decimal: '{kind}', or load.thousands: '{kind}'."
                )
        return kinds

    def _convert(self, index: int, cells: Sequence[str], lines: list[int]) -> Sequence[Any]:
        kind, name = self._kinds[index], self._names[index]
        if kind == "text":
            return cells
        parsers: dict[str, Callable[[str], Any]] = {
            "int": int,
            "bool": lambda value: ("false", "true").index(value.lower()) == 1,
        }
        parse = parsers.setdefault(kind, lambda value: float(value.replace(kind, ".")))
        # A stream's types come from its first rows, so later ones may not fit.
        fits = bool if name in self._given else self._patterns[kind].fullmatch
        values: list[Any] = []
        for value, line in zip(map(self._bare, cells), lines, strict=True):
            try:
                if value not in _MISSING and not fits(value):
                    raise ValueError(value)
                values.append(None if value in _MISSING else parse(value))
            except ValueError:
                problem = f"{value!r} does not fit the type of the column {name!r}."
                fix = f"Set load.dtype: {{{name}: str}}, or float."
                values.append(self._file.bad_row(self._file.error(f"{problem} {fix}", line)))
        return values
