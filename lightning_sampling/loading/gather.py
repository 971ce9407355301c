"""Collate Arrow rows straight from their buffers, for all sources of a batch at once.

Whatever this cannot do exactly as `collate` would, it declines, and the plain path runs.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from lightning_sampling.loading.keys import Key, batch_of, keys_of, stacked_among
from lightning_sampling.plan.integers import Ints
from lightning_sampling.sources.source import Source
from lightning_sampling.storage.arrow import ArrowReader
from lightning_sampling.storage.rows import ArrowView


class Gather:
    """`views` are by source, each with the batch's columns in the order of `keys`.

    Partitions share a view, and `viewed` says whose each source uses.
    `room` is the bytes that it may copy.
    """

    def __init__(
        self,
        views: Mapping[int, ArrowView],
        viewed: Mapping[int, int],
        keys: Sequence[Key],
        room: int,
    ) -> None:
        self._viewed = np.zeros(max(viewed) + 1, np.int64)
        self._viewed[list(viewed)] = list(viewed.values())
        self._files = {s: view.files for s, view in views.items() if view.files}
        for files in self._files.values():
            files.check(None)
        self._keys, self._reader = keys, ArrowReader([view.table for view in views.values()])
        self._reader.join_numbers(room, stacked_among(keys))
        self._indices = {s: view.indices for s, view in views.items() if view.indices is not None}
        self._first_rows = np.zeros(max(views) + 1, np.int64)
        self._first_rows[list(views)] = np.cumsum([0, *(len(v.table) for v in views.values())])[:-1]

    @classmethod
    def of(
        cls, sources: Mapping[int, Source], kept: list[str] | None, room: int
    ) -> "Gather | None":
        """None unless all the sources' samples are plain rows of tables with the same keys."""
        views, keys = {}, set()
        firsts = {source.whole: number for number, source in reversed(list(sources.items()))}
        for number in sorted(firsts.values()):
            source = sources[number]
            view, finish = source.arrow, source.finish
            if view is None or finish.changes_rows or finish.collate_fn:
                return None
            own_keys, columns = keys_of(view, finish.fields, kept)
            if not columns:
                return None
            views[number] = replace(view, table=view.table.select(columns))
            keys.add(own_keys)
        viewed = {number: firsts[source.whole] for number, source in sources.items()}
        return cls(views, viewed, keys.pop(), room) if len(keys) == 1 else None

    def __call__(self, sources: Ints, rows: Ints) -> dict[str, Any] | None:
        sources = self._viewed[sources]
        if self._indices:
            rows = rows.copy()
            for source in self._indices.keys() & set(sources.tolist()):
                rows[sources == source] = self._indices[source][rows[sources == source]]
        for source in self._files.keys() & set(sources.tolist()) if self._files else ():
            files = self._files[source]
            files.check(rows[sources == source] if files.has_blocks else None)
        columns = self._reader.columns(rows + self._first_rows[sources])
        return None if columns is None else batch_of(self._keys, columns)
