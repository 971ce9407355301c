"""Read a batch of tensors as columns, from all of its sources at once, as tables are read."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lightning_sampling.order.integers import Ints
from lightning_sampling.sources.sized import SizedSource
from lightning_sampling.sources.source import Source
from lightning_sampling.sources.tensors import GATHER_ERRORS, gather_from


@dataclass(frozen=True)
class TensorBatchReader:
    """Reads batches from sources whose samples are unchanged rows of tensors."""

    datasets: Mapping[int, Any]
    """The datasets by source number."""
    keys: tuple[tuple[str, int], ...] | None
    """Each key of a batch, with the position of its column. Without them, a batch is a list."""

    @classmethod
    def of(
        cls, sources: Mapping[int, Source], columns: list[str] | None
    ) -> "TensorBatchReader | None":
        """Return a reader for some sources, or None if they must be read as rows.

        All must have like columns under the same keys, and no function that has to see their rows.
        `columns` are the keys that a batch keeps, by default all.
        """
        datasets, kinds = {}, set()
        for number, source in sources.items():
            view = source.selection.rows.tensors if isinstance(source, SizedSource) else None
            if view is None or source.postprocess.changes_rows or source.postprocess.collate_fn:
                return None
            names: list[Any] = view.names or list(range(len(view.columns)))
            fields = source.postprocess.fields or {name: name for name in view.names or ()}
            wanted = {key: fields.get(key) for key in columns or fields}
            # A column under two keys would be one tensor, which an edit to either would change.
            if len(set(wanted.values()).intersection(names)) < len(wanted):
                return None
            datasets[number] = view.dataset
            kinds.add((view.columns, tuple((key, names.index(c)) for key, c in wanted.items())))
        return cls(datasets, kinds.pop()[1] or None) if len(kinds) == 1 else None

    def __call__(self, sources: Ints, rows: Ints) -> Any:
        """Return the batch of these rows of these sources, or None if it must be read as rows."""
        try:
            tensors = gather_from(self.datasets, sources, rows)
        except GATHER_ERRORS:
            return None
        return tensors if self.keys is None else {key: tensors[at] for key, at in self.keys}
