"""Read a batch of table rows as columns, from all of its sources at once.

No Python object is made for a row, which is several times quicker than reading rows. This module
only fetches values: `collate_column` makes the tensors, as it does for rows. A batch that the Arrow
reader cannot give as columns, or whose error would have to name a row, is read as rows.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from lightning_sampling.cache.arrow import ArrowReader
from lightning_sampling.cache.rows import ArrowView
from lightning_sampling.loader.collate import collate_column
from lightning_sampling.order.integers import Ints
from lightning_sampling.sources.fields import Fields, stack_columns
from lightning_sampling.sources.source import Source


class _Key(NamedTuple):
    """One key of a batch, and where its values come from."""

    name: str
    columns: range
    """The positions of its columns in the reader's tables."""
    is_stacked: bool
    dtype: Any
    """The name of its NumPy dtype, if the source's rows hold NumPy values and not Python's."""


class TableBatchReader:
    """Reads batches from sources whose samples are unchanged rows of Arrow tables.

    Args:
        views: The tables by source number, each with just the columns of `keys`, in order.
        view_of_source: The view that each source reads. The partitions of a source share one.
        keys: The keys of a batch.
        max_copied_bytes: How much memory may hold copies of columns, which are quicker to read.
    """

    def __init__(
        self,
        views: Mapping[int, ArrowView],
        view_of_source: Mapping[int, int],
        keys: Sequence[_Key],
        max_copied_bytes: int,
    ) -> None:
        self._keys = keys
        self._view_of_source = np.zeros(max(view_of_source) + 1, np.int64)
        self._view_of_source[list(view_of_source)] = list(view_of_source.values())
        self._indices = {n: view.indices for n, view in views.items() if view.indices is not None}
        self._files = {n: view.files for n, view in views.items() if view.files}
        for files in self._files.values():
            files.check(None)

        tables = [view.table for view in views.values()]
        self._first_rows = np.zeros(max(views) + 1, np.int64)
        self._first_rows[list(views)] = np.cumsum([0, *map(len, tables[:-1])])
        self._reader = ArrowReader(tables)
        stacked = {column for key in keys if key.is_stacked for column in key.columns}
        self._reader.load_numbers(max_copied_bytes, nulls_as_nan=stacked)

    @classmethod
    def of(
        cls, sources: Mapping[int, Source], columns: list[str] | None, max_copied_bytes: int
    ) -> "TableBatchReader | None":
        """Return a reader for some sources, or None if they must be read as rows.

        All must be tables that give the same keys, with no function that has to see their rows.
        `columns` are the keys that a batch keeps, by default all.
        """
        first_of_parent: dict[str, int] = {}
        for number, source in sources.items():
            first_of_parent.setdefault(source.parent, number)
        views, distinct_keys = {}, set()
        for number in sorted(first_of_parent.values()):
            view, postprocess = sources[number].arrow, sources[number].postprocess
            if view is None or postprocess.changes_rows or postprocess.collate_fn:
                return None
            keys, names = _find_keys(view, postprocess.fields, columns)
            if not keys:
                return None
            views[number] = replace(view, table=view.table.select(names))
            distinct_keys.add(keys)
        if len(distinct_keys) != 1:
            return None
        view_of_source = {n: first_of_parent[source.parent] for n, source in sources.items()}
        return cls(views, view_of_source, distinct_keys.pop(), max_copied_bytes)

    def __call__(self, sources: Ints, rows: Ints) -> dict[str, Any] | None:
        """Return the batch of these rows of these sources, or None if it must be read as rows."""
        columns = self._reader.columns(self._locate(sources, rows))
        if columns is None:
            return None
        batch = {}
        for name, positions, is_stacked, dtype in self._keys:
            values = columns[positions.start]
            if is_stacked:
                parts: list[Any] = columns[positions.start : positions.stop]
                if list in map(type, parts):
                    # Text does not stack, and the error for that names the row.
                    return None
                values = stack_columns(parts)
            batch[name] = collate_column(values, name, keep_dtype=is_stacked or dtype is not None)
        return batch

    def _locate(self, sources: Ints, rows: Ints) -> Ints:
        """Return the reader's number for each row, and raise if a row's file has changed."""
        views = self._view_of_source[sources]
        rows = rows.copy()
        for view in set(views.tolist()):
            if (indices := self._indices.get(view)) is not None:
                chosen = views == view
                rows[chosen] = indices[rows[chosen]]
            if files := self._files.get(view):
                files.check(rows[views == view] if files.has_blocks else None)
        return rows + self._first_rows[views]


def _find_keys(
    view: ArrowView, fields: Fields | None, kept: list[str] | None
) -> tuple[tuple[_Key, ...], list[str]]:
    """Return a batch's keys, and the names of the columns that they take, in order.

    Both are empty if the view lacks one of the columns.
    """
    fields = fields or {name: name for name in view.all_columns}
    keys: list[_Key] = []
    names: list[str] = []
    for key in kept or fields:
        if (field := fields.get(key)) is None:
            return (), []
        first = len(names)
        names += map(str, field) if isinstance(field, tuple) else [str(field)]
        dtype = None if isinstance(field, tuple) else view.dtypes.get(str(field))
        keys.append(_Key(key, range(first, len(names)), isinstance(field, tuple), dtype))
    if not set(names) <= set(view.table.column_names):
        return (), []
    return tuple(keys), names
