"""Which columns the sources in a batch can share."""

from collections.abc import Iterable, Mapping
from itertools import product
from typing import Any

from lightning_sampling.errors import SamplingError, listing
from lightning_sampling.mixture.mixture import Mixture
from lightning_sampling.sources.fields import as_mapping
from lightning_sampling.sources.randomness import borrowed
from lightning_sampling.sources.source import Source


class Columns:
    def __init__(self, mixture: Mixture) -> None:
        self._mixture = mixture
        self._examples: dict[tuple[str, str], list[Any]] = {}
        self._shared: dict[str, list[str] | None] = {}

    def shared(self, role: str) -> list[str] | None:
        """The columns to keep in this role's batches, or None for all. Checks `fields` too."""
        if role not in self._shared:
            with borrowed(0):
                self._shared[role] = self._find_shared(role)
        return self._shared[role]

    def _find_shared(self, role: str) -> list[str] | None:
        config = self._mixture.config
        sources = {source.whole: source for source in self._mixture.sources(role).values()}
        for source in sources.values():
            if source.finish.fields:
                self._example(role, source)
        if config.lm or config.has_collate_fn(role) or config.batching == "per_source":
            return None
        # Where it can, evaluation keeps to the columns that the model was trained on.
        trains = role != "train" and any(not source.is_off for source in config.sources.values())
        trained = self._columns("train") if trains and len(config.sources) > 1 else {}
        present = self._columns(role) if len(sources) > 1 or trained else {}
        if shared := _shared([*present.values(), *trained.values()]):
            return shared
        if len(present) < 2 or (role != "train" and config.eval_loaders == "per_source"):
            return None
        if (shared := _shared(present.values())) or not any(present.values()):
            return shared or None
        has = (
            f"{name} has {listing(names) if names else 'unnamed values'}"
            for name, names in present.items()
        )
        raise SamplingError(
            f"sources: a batch mixes sources with no column in common ({listing(has, 6)}). Give "
            "them the same keys with fields, use a collate_fn, or set batching: per_source."
        )

    def check_joining(self, names: Iterable[str], where: str) -> None:
        """Sources that the config does not draw on must fit the batches that it makes."""
        mixture, config = self._mixture, self._mixture.config
        drawn = {source.name for source in mixture.sources("train").values()}
        for name in (name for name in names if name not in drawn):
            with borrowed(0):
                rows = self._example("train", mixture.opened[name].sources["train"])
                if config.lm or config.collate_fn or config.batching == "per_source":
                    continue
                shared, first = self.shared("train"), list(self._columns("train").values())[:1]
            for row, kept in product(rows, [shared] if shared else first):
                has = list(as_mapping(row) or ())
                if not (set(kept) <= set(has) if shared else set(kept) == set(has)):
                    raise SamplingError(
                        f"{where}.{name}: turns on a source with the columns {listing(has)}, and "
                        f"the batches have {listing(kept)}. Give it those with fields."
                    )

    def unshared(self) -> dict[str, list[str]]:
        shared = self.shared("train")
        if shared is None:
            return {}
        others = {
            name: [str(column) for column in columns if column not in shared]
            for name, columns in self._columns("train").items()
        }
        return {name: columns for name, columns in others.items() if columns}

    def _columns(self, role: str) -> Mapping[str, list[str]]:
        return {
            source.whole: list(as_mapping(row) or ())
            for source in self._mixture.sources(role).values()
            for row in self._example(role, source)
        }

    def _example(self, role: str, source: Source) -> list[Any]:
        """One finished row, if the source can show one before training."""
        if (role, source.whole) not in self._examples:
            self._examples[role, source.whole] = source.example()
        return self._examples[role, source.whole]


def _shared(columns: Iterable[list[str]]) -> list[str]:
    first, *others = [*columns] or [[]]
    common = set(first).intersection(*others)
    return [name for name in first if name in common]
