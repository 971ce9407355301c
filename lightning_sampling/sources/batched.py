"""`batched`: rows as a dict of columns for `filter` and `map`, and their results as rows again."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from lightning_sampling.errors import SamplingError, brief, cause, harmless
from lightning_sampling.sources.functions import Function
from lightning_sampling.sources.kept import copied
from lightning_sampling.sources.media import with_references
from lightning_sampling.sources.selection import row_error
from lightning_sampling.storage.failures import BadRow

Call = Callable[[list[Any]], list[Any]]


class _Misuse(Exception):
    """No row is at fault, so none is looked for or passed over."""


@dataclass(frozen=True)
class Batched:
    """Each method takes rows and their names, and gives for each a result or a `BadRow`."""

    where: str
    goes_on: bool
    """Whether a row that fails may be passed over."""

    def verdicts(self, keep: Function, rows: list[Any], names: Sequence[object]) -> list[Any]:
        return self._of_good_rows("filter", partial(_verdicts, keep), rows, names)

    def changed(
        self, change: Function, rows: list[Any], names: Sequence[object], may_refer: bool
    ) -> list[Any]:
        """Each changed row, and whether it refers to the one that was loaded."""

        def call(some: list[Any]) -> list[Any]:
            if may_refer:
                return with_references(some, partial(_changed, change))
            return [(row, False) for row in _changed(change, some)]

        return self._of_good_rows("map", call, rows, names)

    def _of_good_rows(
        self, option: str, call: Call, rows: list[Any], names: Sequence[object]
    ) -> list[Any]:
        good = [at for at, row in enumerate(rows) if not isinstance(row, BadRow)]
        for at in good:
            if not isinstance(rows[at], Mapping):
                raise SamplingError(
                    f"{self.where}.batched: needs rows with named columns, and row {names[at]} is "
                    f"a {type(rows[at]).__name__}. Have the dataset give dicts, or remove batched."
                )
        results = list(rows)
        if good:
            found = self._halving(option, call, [rows[at] for at in good], [names[a] for a in good])
            for at, result in zip(good, found, strict=True):
                results[at] = result
        return results

    def _halving(self, option: str, call: Call, rows: list[Any], names: list[object]) -> list[Any]:
        """All at once. If that fails, each half, down to the rows at fault."""
        # A call may have edited some cells before it fails, and the next would edit them again.
        spares = list(map(_spare, rows)) if self.goes_on and len(rows) > 1 else rows
        span = f"row {names[0]}" if len(rows) == 1 else f"rows {names[0]} to {names[-1]}"
        try:
            return call(rows)
        except _Misuse as misuse:
            raise SamplingError(f"{self.where}.{option}: for {span}, {misuse}") from None
        except Exception as error:
            failure = error
        named = row_error(self.where, str(names[0]), option, failure)
        if len(rows) == 1:
            named.__cause__ = harmless(failure)
            if self.goes_on and named.is_fault_of_row:
                return [BadRow(named)]
            raise named
        failed = f"{self.where}, {span}: {option} failed with {cause(failure)}"
        if not named.is_fault_of_row:
            raise SamplingError(failed) from harmless(failure)
        halves = slice(len(rows) // 2), slice(len(rows) // 2, None)
        results = [r for h in halves for r in self._halving(option, call, spares[h], names[h])]
        if BadRow not in map(type, results):
            raise SamplingError(
                f"{failed}\nIt takes these rows in smaller batches, so no one row is at fault. "
                "Make it take any rows together, or remove batched."
            ) from harmless(failure)
        return results


def _spare(row: Any) -> Any:
    try:
        return copied(dict(row))
    except Exception:
        # Such as a broken picture, which the function will fail on too.
        return row


def _columns(rows: list[Any]) -> dict[Any, list[Any]]:
    keys = dict.fromkeys(key for row in rows for key in row)
    return {key: [row.get(key) for row in rows] for key in keys}


def _verdicts(keep: Function, rows: list[Any]) -> list[bool]:
    given = _values(keep(_columns(rows)), len(rows), "it returned", "Return a boolean for each.")
    verdicts = [value.tolist() if hasattr(value, "tolist") else value for value in given]
    for verdict in verdicts:
        # Arrow's comparisons give a null for a null, and its filters leave that row out.
        if verdict not in (True, False, None):
            raise _Misuse(f"it returned {brief(verdict)} for a row. Return a boolean for each.")
    return list(map(bool, verdicts))


def _changed(change: Function, rows: list[Any]) -> list[Any]:
    own = set(columns := _columns(rows))
    result = change(columns)
    if not isinstance(result, Mapping):
        raise _Misuse(f"it returned {brief(result)}. With batched, return a dict of columns.")
    fix = (
        "Each row must give one row, which origin.rows numbers. Drop rows with filter, and split "
        "them beforehand."
    )
    merged = {
        key: _values(column, len(rows), f"its column {key!r} is", fix)
        for key, column in {**columns, **result}.items()
    }
    # A row does not gain a null only because another row of its batch has that key.
    return [
        {k: v[at] for k, v in merged.items() if k in row or k not in own or v[at] is not None}
        for at, row in enumerate(rows)
    ]


def _values(column: Any, count: int, what: str, fix: str) -> list[Any]:
    is_single = isinstance(column, str | bytes | Mapping | set) or getattr(column, "ndim", 1) == 0
    if is_single or not hasattr(column, "__len__"):
        raise _Misuse(
            f"{what} {brief(column)}. With batched, give a list with a value for each row."
        )
    if len(column) != count:
        raise _Misuse(f"{what} a list of {len(column):,} for a batch of {count:,}. {fix}")
    return column.to_pylist() if hasattr(column, "to_pylist") else list(column)
