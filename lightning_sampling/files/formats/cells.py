"""Give a table's columns their types. A column is text unless every cell says otherwise."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from lightning_sampling.config.load import DelimitedOptions
from lightning_sampling.errors import listing
from lightning_sampling.files.data_file import DataFile
from lightning_sampling.files.formats.column import MISSING, Column
from lightning_sampling.storage.failures import BadRow
from lightning_sampling.storage.stored import Batch

_DTYPES = {"str": "text", "string": "text", "int": "int", "int64": "int", "bool": "bool"}
_DTYPES |= {"float": "float", "float64": "float"}
_LIKE_THOUSANDS = r"-?[1-9]\d{0,2}[.,]\d{3}"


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
        self.marks = self._decimal or ("." if delimiter == "," else ".,")
        """The decimal marks that a number may have."""

    def observe(self, columns: Sequence[Sequence[str]]) -> None:
        for index, cells in enumerate(columns):
            if not self._possible[index] or self._observe_at_once(index, cells):
                continue
            if not (values := set(map(self._bare, cells)) - MISSING):
                continue
            self._possible[index] = [
                kind
                for kind in self._possible[index]
                if all(map(self._patterns[kind].fullmatch, values))
            ]
            marked = [value for value in values if "," in value or "." in value]
            self._examples[index] = min(marked, default=self._examples[index] or min(values))
            if not all(re.fullmatch(_LIKE_THOUSANDS, value) for value in marked):
                self._may_be_thousands[index] = False

    def texts(self) -> dict[str, bool]:
        return {name: not kinds for name, kinds in zip(self._names, self._possible, strict=True)}

    def is_given(self, name: str) -> bool:
        return name in self._given

    def is_typed(self, index: int) -> bool:
        """Whether a column has cells so far, and none that can only be text."""
        return bool(self._possible[index] and self._examples[index])

    def fits(self, index: int, cell: str) -> bool:
        value = self._bare(cell)
        patterns = (self._patterns[kind] for kind in self._possible[index])
        return value in MISSING or any(pattern.fullmatch(value) for pattern in patterns)

    def misfits(self, index: int, mark: str, cells: Sequence[str]) -> tuple[int, list[int]]:
        """How many observed cells are filled, and which of them are neither numbers nor codes."""
        fits = self._patterns[mark]
        if column := self._plain(cells):
            # The first has been answered for a column of numbers.
            kinds = self._possible[index][:1] if mark in self._possible[index] else []
            tried = [*(self._patterns[kind].pattern for kind in kinds), rf"\d+|{fits.pattern}"]
            if any(map(column.matches, tried)):
                return column.filled, []
        values = list(map(self._bare, cells))
        filled = len(values) - sum(map(MISSING.__contains__, values))
        if mark in self._possible[index]:
            return filled, []
        odd = {v for v in set(values) - MISSING if not (v.isdigit() or fits.fullmatch(v))}
        return filled, [at for at, value in enumerate(values) if value in odd]

    def kinds(self) -> list[str]:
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

    def convert(self, columns: Sequence[Sequence[str]], lines: list[int]) -> Batch:
        """To the kinds that the cells observed so far give."""
        kinds = self.kinds()
        arrays = [self._convert_at_once(kinds[i], cells) for i, cells in enumerate(columns)]
        if arrays and all(array is not None for array in arrays):
            return pa.record_batch(dict(zip(self._names, arrays, strict=True)))
        typed = [
            self._convert(index, kinds[index], cells, lines) if array is None else array.to_pylist()
            for index, (cells, array) in enumerate(zip(columns, arrays, strict=True))
        ]
        rows: list[Any] = [
            dict(zip(self._names, row, strict=True)) for row in zip(*typed, strict=True)
        ]
        for values in typed if self._file.max_bad_rows else ():
            rows = [v if type(v) is BadRow else row for v, row in zip(values, rows, strict=True)]
        return rows

    def _plain(self, cells: Sequence[str]) -> Column | None:
        """Unless options change what is a number. A cell with spaces matches no pattern."""
        is_plain = not self._thousands and self._decimal in (None, ".", ",")
        return cells if is_plain and isinstance(cells, Column) else None

    def _observe_at_once(self, index: int, cells: Sequence[str]) -> bool:
        if not (column := self._plain(cells)):
            return False
        if not column.filled:
            return True
        possible = self._possible[index]
        if "int" in possible and column.matches(self._patterns["int"].pattern):
            possible = [kind for kind in possible if kind != "bool"]
        elif not (possible := [k for k in possible if column.matches(self._patterns[k].pattern)]):
            return False
        self._possible[index] = possible
        self._examples[index] = self._examples[index] or pc.min(column.values).as_py()
        if self._may_be_thousands[index] and possible[0] in ".,":
            marked = column.values.filter(pc.match_substring(column.values, possible[0]))
            self._examples[index] = pc.min(marked).as_py() or self._examples[index]
            self._may_be_thousands[index] = Column(marked).matches(_LIKE_THOUSANDS)
        return True

    def _convert_at_once(self, kind: str, cells: Sequence[str]) -> pa.Array | None:
        if kind == "text" and isinstance(cells, Column):
            return cells.cells
        if not ((column := self._plain(cells)) and column.matches(self._patterns[kind].pattern)):
            return None
        if kind in ("int", "bool"):
            return column.values.cast(pa.int64() if kind == "int" else pa.bool_())
        values = column.values if kind == "." else pc.replace_substring(column.values, kind, ".")
        return values.cast(pa.float64())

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

    def _convert(
        self, index: int, kind: str, cells: Sequence[str], lines: list[int]
    ) -> Sequence[Any]:
        name = self._names[index]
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
                if value not in MISSING and not fits(value):
                    raise ValueError(value)
                values.append(None if value in MISSING else parse(value))
            except ValueError:
                problem = f"{value!r} does not fit the type of the column {name!r}."
                fix = f"Set load.dtype: {{{name}: str}}, or float."
                values.append(self._file.bad_row(self._file.error(f"{problem} {fix}", line)))
        return values
