"""Call a `filter` or `map` that takes a dict of columns, as `batched: true` asks.

>>> map_batch(lambda batch: {"y": [x + 1 for x in batch["x"]]}, [{"x": 1}, {"x": 5}])
[{'x': 1, 'y': 2}, {'x': 5, 'y': 6}]
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from lightning_sampling.cache.failures import BadRow, attempt_each
from lightning_sampling.errors import SamplingError, describe_cause, safe_cause, short_repr
from lightning_sampling.sources.faults import is_fault_of_row
from lightning_sampling.sources.functions import Function
from lightning_sampling.sources.in_memory import copy_row
from lightning_sampling.sources.selection import row_error


class _WrongResult(Exception):
    """The function returned something of the wrong form, which is no row's fault."""


def call_batched(
    where: str,
    option: str,
    call: Callable[[list[Any]], list[Any]],
    rows: Sequence[Any],
    names: Sequence[object],
    keep_going: bool,
) -> list[Any]:
    """Return `call`'s result for each row. Rows that are bad already are not given to it.

    If the call fails, the rows at fault are sought in ever smaller batches. With `keep_going` each
    becomes a `BadRow`, and otherwise the error of the first one is raised.
    """
    good = [index for index, row in enumerate(rows) if not isinstance(row, BadRow)]
    for index in good:
        if not isinstance(rows[index], Mapping):
            raise SamplingError(
                f"{where}.batched: needs rows with named columns, and row {names[index]} is a "
                f"{type(rows[index]).__name__}. Have the dataset give dicts, or remove batched."
            )
    failed_batches: list[tuple[list[int], str, Exception]] = []

    def call_some(some: slice) -> list[Any]:
        chosen = good[some]
        first, last = names[chosen[0]], names[chosen[-1]]
        span = f"row {first}" if len(chosen) == 1 else f"rows {first} to {last}"
        try:
            # A call may edit some cells before it fails, and the next would edit them again.
            return call([copy_row(dict(rows[i])) if keep_going else rows[i] for i in chosen])
        except _WrongResult as problem:
            raise SamplingError(f"{where}.{option}: for {span}, {problem}") from None
        except Exception as error:
            if len(chosen) == 1:
                named = row_error(where, str(first), option, error)
                named.is_fault_of_row &= keep_going
            else:
                named = SamplingError(
                    f"{where}, {span}: {option} failed with {describe_cause(error)}"
                )
                named.is_fault_of_row = is_fault_of_row(error)
                failed_batches.append((chosen, str(named), error))
            raise named from safe_cause(error)

    results = list(rows)
    for index, result in zip(good, attempt_each(call_some, len(good)), strict=True):
        results[index] = result
    for chosen, message, error in reversed(failed_batches):
        if not any(isinstance(results[index], BadRow) for index in chosen):
            raise SamplingError(
                f"{message}\nIt takes these rows in smaller batches, so no one row is at fault. "
                "Make it take any rows together, or remove batched."
            ) from safe_cause(error)
    return results


def filter_batch(keep: Function, rows: list[Any]) -> list[bool]:
    """Return whether a batched filter keeps each row."""
    given = _as_list(
        keep(_to_columns(rows)), len(rows), "it returned", "Return a boolean for each."
    )
    verdicts = [value.tolist() if hasattr(value, "tolist") else value for value in given]
    for verdict in verdicts:
        # Arrow's comparisons give a null for a null, and its filters leave that row out.
        if verdict not in (True, False, None):
            raise _WrongResult(
                f"it returned {short_repr(verdict)} for a row. Return a boolean for each."
            )
    return list(map(bool, verdicts))


def map_batch(change: Function, rows: list[Any]) -> list[Any]:
    """Return each row with the columns that a batched map gives it."""
    columns = _to_columns(rows)
    loaded_keys = set(columns)
    result = change(columns)
    if not isinstance(result, Mapping):
        raise _WrongResult(
            f"it returned {short_repr(result)}. With batched, return a dict of columns."
        )
    fix = (
        "Each row must give one row, which origin.rows numbers. Drop rows with filter, and split "
        "them beforehand."
    )
    merged = {
        key: _as_list(column, len(rows), f"its column {key!r} is", fix)
        for key, column in {**columns, **result}.items()
    }
    # A row does not gain a null only because another row of its batch has that key.
    return [
        {
            key: values[index]
            for key, values in merged.items()
            if key in row or key not in loaded_keys or values[index] is not None
        }
        for index, row in enumerate(rows)
    ]


def _to_columns(rows: list[Any]) -> dict[Any, list[Any]]:
    keys = dict.fromkeys(key for row in rows for key in row)
    return {key: [row.get(key) for row in rows] for key in keys}


def _as_list(column: Any, count: int, what: str, fix: str) -> list[Any]:
    """Return a column that the function gave as a list, or raise unless it has `count` values."""
    is_single = isinstance(column, str | bytes | Mapping | set) or getattr(column, "ndim", 1) == 0
    if is_single or not hasattr(column, "__len__"):
        raise _WrongResult(
            f"{what} {short_repr(column)}. With batched, give a list with a value for each row."
        )
    if len(column) != count:
        raise _WrongResult(f"{what} a list of {len(column):,} for a batch of {count:,}. {fix}")
    return column.to_pylist() if hasattr(column, "to_pylist") else list(column)
