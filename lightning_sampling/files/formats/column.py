"""The cells of one column in Arrow, which can be judged all at once, or one by one as text."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

MISSING = frozenset({"", "NA", "N/A", "n/a", "#N/A", "null", "NULL", "None", "NaN", "nan"})
_MISSING = pa.array(sorted(MISSING))


class Column(Sequence[str]):
    """No cell has a NUL."""

    def __init__(self, cells: pa.Array) -> None:
        self.cells = cells
        self._answers: dict[str, bool] = {}

    def __len__(self) -> int:
        return len(self.cells)

    def __getitem__(self, index: Any) -> Any:
        return self._texts[index]

    def __iter__(self) -> Iterator[str]:
        return iter(self._texts)

    @cached_property
    def values(self) -> pa.Array:
        """With nulls for the cells that are missing."""
        is_missing = pc.is_in(self.cells, _MISSING)
        return pc.if_else(is_missing, None, self.cells) if is_missing.true_count else self.cells

    @property
    def filled(self) -> int:
        return len(self) - int(self.values.null_count)

    def matches(self, pattern: str) -> bool:
        """Whether every cell does that is not missing."""
        if pattern not in self._answers:
            # One search of them all costs half of one for each. As bytes, `ſ` is no case of `s`.
            every = rf"^(?:(?:{pattern})(?:\x00|$))*$"
            self._answers[pattern] = pc.match_substring_regex(self._joined, every)[0].as_py()
        return self._answers[pattern]

    @cached_property
    def _joined(self) -> pa.Array:
        filled = self.values.drop_null()
        return pc.binary_join(pa.ListArray.from_arrays([0, len(filled)], filled), "\0").cast(
            "binary"
        )

    @cached_property
    def _texts(self) -> list[str]:
        return self.cells.to_pylist()  # type: ignore[no-any-return]
