"""Work out which columns a batch keeps when it mixes sources.

The default collation keeps the columns that all sources have. They are learned from one example row
of each source, so that a mistake shows at setup and not in a worker.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from lightning_sampling.errors import SamplingError, join_names
from lightning_sampling.mixture.mixture import Mixture
from lightning_sampling.sources.fields import as_mapping
from lightning_sampling.sources.randomness import fork_generators
from lightning_sampling.sources.reading import example_of
from lightning_sampling.sources.source import Source


class BatchColumns:
    """The columns of a mixture's batches. A source's example row is read at most once."""

    def __init__(self, mixture: Mixture) -> None:
        self._mixture = mixture
        self._examples: dict[tuple[str, str], list[Any]] = {}
        self._shared: dict[str, list[str] | None] = {}

    def shared(self, role: str) -> list[str] | None:
        """Return the columns to keep in a role's batches, or None to keep all.

        This also raises if a source's `fields` names a column that its rows do not have.
        """
        if role not in self._shared:
            with fork_generators(0):
                self._shared[role] = self._find_shared(role)
        return self._shared[role]

    def unshared(self) -> dict[str, list[str]]:
        """Return the columns that training batches leave out, by the source that has them."""
        shared = self.shared("train")
        if shared is None:
            return {}
        others = {
            name: [str(column) for column in columns if column not in shared]
            for name, columns in self._columns_by_source("train").items()
        }
        return {name: columns for name, columns in others.items() if columns}

    def check_added_sources(self, names: Iterable[str], where: str) -> None:
        """Raise if new weights turn on a source whose columns do not fit the training batches."""
        mixture = self._mixture
        drawn = {source.name for source in mixture.sources("train").values()}
        for name in names:
            if name not in drawn:
                with fork_generators(0):
                    self._check_fits(mixture.opened[name].sources["train"], f"{where}.{name}")

    def _check_fits(self, source: Source, where: str) -> None:
        """Raise if a source that is turned on lacks a column that the batches have."""
        rows = self._example("train", source)
        if not self._needs_common_columns("train"):
            return
        shared = self.shared("train")
        # If no column is dropped, the batches have exactly those of any source that is drawn.
        kept = shared or next(iter(self._columns_by_source("train").values()), None)
        if kept is None:
            return
        for row in rows:
            columns = list(as_mapping(row) or ())
            fits = set(kept) <= set(columns) if shared else set(kept) == set(columns)
            if not fits:
                raise SamplingError(
                    f"{where}: turns on a source with the columns {join_names(columns)}, and the "
                    f"batches have {join_names(kept)}. Give it those with fields."
                )

    def _find_shared(self, role: str) -> list[str] | None:
        """Return the columns that all sources in a role's batches have, or None to keep all."""
        config = self._mixture.config
        sources = {source.parent: source for source in self._mixture.sources(role).values()}
        for source in sources.values():
            if source.postprocess.fields:
                self._example(role, source)
        if not self._needs_common_columns(role):
            return None
        # Where it can, evaluation keeps to the columns that the model was trained on.
        trained: Mapping[str, list[str]] = {}
        has_training = any(not source.is_off for source in config.sources.values())
        if role != "train" and has_training and len(config.sources) > 1:
            trained = self._columns_by_source("train")
        present = self._columns_by_source(role) if len(sources) > 1 or trained else {}
        _refuse_other_spellings({**trained, **present})
        if "label" in _intersect(list(present.values())):
            self._check_label_types(role)
        if shared := _intersect([*present.values(), *trained.values()]):
            return shared
        if len(present) < 2 or (role != "train" and config.eval_loaders == "per_source"):
            return None
        if shared := _intersect(list(present.values())):
            return shared
        if not any(present.values()):
            return None  # No source has named columns, so there are none to drop.
        described = (
            f"{name} has {join_names(columns) if columns else 'unnamed values'}"
            for name, columns in present.items()
        )
        raise SamplingError(
            "sources: a batch mixes sources with no column in common "
            f"({join_names(described, 6)}). Give them the same keys with fields, use a collate_fn, "
            "or set batching: per_source."
        )

    def _check_label_types(self, role: str) -> None:
        """Raise if a batch would have labels as text beside labels as numbers."""
        by_type = {
            type((as_mapping(row) or {}).get("label")): source
            for source in self._mixture.sources(role).values()
            for row in self._example(role, source)
        }
        if str in by_type and int in by_type:
            raise SamplingError(
                f"sources.{by_type[str].parent}: has text under label, and "
                f"sources.{by_type[int].parent} has numbers. List the names in the order of those "
                "numbers in classes, which turns the text into them."
            )

    def _needs_common_columns(self, role: str) -> bool:
        """Return whether a role's batches mix sources and go through the default collation."""
        config = self._mixture.config
        return not (config.lm or config.has_collate_fn(role) or config.batching == "per_source")

    def _columns_by_source(self, role: str) -> Mapping[str, list[str]]:
        return {
            source.parent: list(as_mapping(row) or ())
            for source in self._mixture.sources(role).values()
            for row in self._example(role, source)
        }

    def _example(self, role: str, source: Source) -> list[Any]:
        """Return one row after `transform` and `fields`, or none if the source cannot show one."""
        if (role, source.parent) not in self._examples:
            self._examples[role, source.parent] = example_of(source)
        return self._examples[role, source.parent]


def _refuse_other_spellings(columns_by_source: Mapping[str, list[str]]) -> None:
    """Raise if a column that every source has would be dropped only for the case of its name."""
    spellings = [{str(c).lower(): c for c in columns} for columns in columns_by_source.values()]
    shared = {str(column).lower() for column in _intersect(list(columns_by_source.values()))}
    for column in (c for c in _intersect(list(map(list, spellings))) if c not in shared):
        names = zip(columns_by_source, spellings, strict=True)
        raise SamplingError(
            "sources: spell one column in several ways, so no batch would have it "
            f"({join_names((f'{name} has {own[column]}' for name, own in names), 6)}). Give it one "
            "key with fields."
        )


def _intersect(column_lists: list[list[str]]) -> list[str]:
    """Return the columns that are in every list, in the order of the first."""
    if not column_lists:
        return []
    common = set(column_lists[0]).intersection(*column_lists[1:])
    return [name for name in column_lists[0] if name in common]
