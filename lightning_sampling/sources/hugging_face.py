"""A Hugging Face `Dataset` as rows."""

from functools import cached_property
from typing import Any

import datasets
import numpy as np

from lightning_sampling.plan.integers import Ints
from lightning_sampling.sources.datasets import DatasetRows
from lightning_sampling.sources.randomness import borrowed
from lightning_sampling.storage.fingerprint import examine
from lightning_sampling.storage.mapped import MappedFiles
from lightning_sampling.storage.rows import ArrowView, undecoded


class HuggingFaceRows(DatasetRows):
    def __init__(self, where: str, dataset: datasets.Dataset) -> None:
        gives_tables = dataset.format["type"] in ("arrow", "pandas", "polars")
        is_custom = dataset.format["type"] == "custom"
        super().__init__(where, dataset.with_format(None) if gives_tables else dataset, is_custom)
        rows = getattr(dataset.data, "blocks", [[dataset.data]])
        blocks = [(len(row[0]), [t.path for t in row if hasattr(t, "path")]) for row in rows]
        is_mapped = any(paths for _, paths in blocks)
        self._files = MappedFiles(where, blocks, is_mapped_for_good=True) if is_mapped else None

    def check(self, indices: Ints | None) -> None:
        if self._files and indices is not None and self._indices is not None:
            indices = self._indices[indices]
        super().check(indices)

    @cached_property
    def identity(self) -> str:
        # Its format may hold a function of the user's.
        with borrowed(0):
            examined = examine(self._dataset)
        examined.warn_of_unseen(self._where)
        return examined.identity()

    @cached_property
    def arrow(self) -> ArrowView | None:
        dataset = self._dataset
        shown = dataset.format["columns"] or []
        is_plain = dataset.format["type"] is None and set(shown) == set(dataset.column_names)
        if type(dataset) is not datasets.Dataset or not is_plain:
            return None
        table = dataset.data.table.select(undecoded(dataset.features))
        return ArrowView(table, dataset.column_names, self._indices, self._files)

    @cached_property
    def _indices(self) -> Ints | None:
        indices = self._dataset._indices
        return None if indices is None else indices.column(0).to_numpy().view(np.int64)

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key not in ("arrow", "_indices")}


def whole_files(dataset: datasets.Dataset) -> list[str]:
    """Its Arrow files, unless it has only some of their rows."""
    tables = (t for row in getattr(dataset.data, "blocks", [[dataset.data]]) for t in row)
    steps = (step for table in tables for step, *_ in getattr(table, "replays", ()))
    is_part = dataset._indices is not None or "slice" in steps
    return [] if is_part else [file["filename"] for file in dataset.cache_files]
