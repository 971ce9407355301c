"""A Hugging Face `Dataset` as rows."""

from functools import cached_property
from typing import Any

import datasets
import numpy as np

from lightning_sampling.sources.datasets import DatasetRows
from lightning_sampling.storage.fingerprint import fingerprint
from lightning_sampling.storage.rows import ArrowView, undecoded


class HuggingFaceRows(DatasetRows):
    def __init__(self, dataset: datasets.Dataset) -> None:
        gives_tables = dataset.format["type"] in ("arrow", "pandas", "polars")
        super().__init__(dataset.with_format(None) if gives_tables else dataset)

    @cached_property
    def identity(self) -> str:
        return fingerprint(self._dataset)

    @cached_property
    def arrow(self) -> ArrowView | None:
        dataset = self._dataset
        shown = dataset.format["columns"] or []
        is_plain = dataset.format["type"] is None and set(shown) == set(dataset.column_names)
        if type(dataset) is not datasets.Dataset or not is_plain:
            return None
        table = dataset.data.table.select(undecoded(dataset.features))
        if dataset._indices is None:
            return ArrowView(table, dataset.column_names)
        indices = dataset._indices.column(0).to_numpy().view(np.int64)
        return ArrowView(table, dataset.column_names, indices)

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "arrow"}
