"""Look at the columns of numbers that go straight from a source's table into a batch."""

from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from lightning_sampling.cache.columns import is_number
from lightning_sampling.errors import SamplingError, join_names
from lightning_sampling.mixture.used_split import UsedSplit
from lightning_sampling.sources.fields import LARGEST_EXACT_FLOAT32, rounded_integer_problem
from lightning_sampling.sources.sized import SizedSource
from lightning_sampling.sources.source import Source

_CHUNK_ROWS = 1 << 14


def null_notes(uses: list[UsedSplit]) -> list[str]:
    """Return the preview's note on a source's numeric columns with nulls, if it has any."""
    sources = [source for use in uses for own in use.sources.values() for source in own]
    if uses[0].builder.config.lm or not (keys := find_keys_with_nulls(sources)):
        return []
    return [f"Numbers with nulls, which are floats with NaN in a batch: {join_names(keys)}."]


def find_keys_with_nulls(sources: Iterable[Source]) -> list[str]:
    """Return the batch keys under which some source has numbers and also nulls."""
    keys = (
        key
        for source in sources
        for key, is_stacked, column in _list_number_columns(source)
        if column.null_count and not is_stacked and _is_any_used(source, column.is_null())
    )
    return list(dict.fromkeys(keys))


def check_stacked_integers(use: UsedSplit) -> None:
    """Raise at setup if `fields` stacks an integer that float32 would round."""
    for source in (source for own in use.sources.values() for source in own):
        for key, is_stacked, column in _list_number_columns(source):
            if not (is_stacked and pa.types.is_integer(column.type)):
                continue
            extremes = pc.min_max(column).as_py().values()
            if max(abs(value or 0) for value in extremes) > LARGEST_EXACT_FLOAT32:
                rounded = column.cast("float32", safe=False).cast(column.type, safe=False)
                is_rounded = pc.not_equal(column, rounded).fill_null(False)
                if _is_any_used(source, is_rounded):
                    problem = rounded_integer_problem(key, column.filter(is_rounded)[0].as_py())
                    raise SamplingError(f"{source.where}.{problem}")


def _list_number_columns(source: Source) -> Iterator[tuple[str, bool, pa.ChunkedArray]]:
    """Yield each column of numbers with its batch key, and whether `fields` stacks it."""
    view, postprocess = source.arrow, source.postprocess
    # What the user's own functions make of a value is not known.
    if view is None or postprocess.has_functions:
        return
    fields: Any = postprocess.fields or {name: name for name in view.table.column_names}
    for key, picked in fields.items():
        for name in map(str, picked if isinstance(picked, tuple) else [picked]):
            if name in view.table.column_names and is_number(view.table[name].type):
                yield key, isinstance(picked, tuple), view.table[name]


def _is_any_used(source: Source, flags: pa.ChunkedArray) -> bool:
    """Return whether a source has one of its table's flagged rows. A filter may drop them all."""
    assert isinstance(source, SizedSource) and source.arrow is not None
    indices, values = source.arrow.indices, flags.to_numpy()
    values = values if indices is None else values[indices]
    return any(values[addresses].any() for addresses in source.selection.chunks(_CHUNK_ROWS))
