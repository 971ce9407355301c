"""What a worker needs of each source, and which columns their batches can share."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from lightning_sampling.errors import SamplingError, listing
from lightning_sampling.mixture import Mixture
from lightning_sampling.plan.integers import ints
from lightning_sampling.sources.fields import Fields, as_mapping, pick
from lightning_sampling.sources.functions import Function
from lightning_sampling.sources.randomness import borrowed
from lightning_sampling.sources.rows import Samples, row_error
from lightning_sampling.sources.stream import Stream


@dataclass(frozen=True)
class Feed:
    name: str
    samples: Samples | Stream
    transform: Function | None
    fields: Fields | None
    collate_fn: Function | None

    @property
    def where(self) -> str:
        return f"sources.{self.name}"

    def finish(self, row: Any) -> Any:
        if self.transform:
            # A function that edits its argument must not edit the user's own dataset.
            row = self.transform(dict(row) if type(row) is dict else row)
            if row is None:
                raise SamplingError("transform returned None. Return the row.")
        return pick(row, self.fields)


class Feeds:
    """The feeds of `train`, `val` and `test`, each by source number."""

    def __init__(self, mixture: Mixture) -> None:
        self.mixture = mixture
        self._examples: dict[tuple[str, int], list[Any]] = {}
        self._shared: dict[str, list[str] | None] = {}

    def of(self, part: str) -> dict[int, Feed]:
        mixture, feeds = self.mixture, {}
        for index, samples in mixture.samples(part).items():
            source = mixture.sources[index]
            # Under `lm` the fields were picked before tokenizing.
            fields = None if mixture.config.lm else source.config.fields
            collate_fn = source.collate_fn or mixture.collate_fn
            feeds[index] = Feed(source.config.name, samples, source.transform, fields, collate_fn)
        return feeds

    def shared_columns(self, part: str) -> list[str] | None:
        """The columns to keep in this part's batches, or None for all. Checks `fields` too."""
        if part not in self._shared:
            with borrowed(0):
                self._shared[part] = self._find_shared(part)
        return self._shared[part]

    def _find_shared(self, part: str) -> list[str] | None:
        feeds, config = self.of(part), self.mixture.config
        for index, feed in feeds.items():
            if feed.fields:
                self._example(part, index, feed)
        if config.lm or config.collate_fn or config.batching == "per_source":
            return None
        # Where it can, evaluation keeps to the columns that the model was trained on.
        trains = part != "train" and any(not source.is_off for source in config.sources.values())
        trained = self._columns("train") if trains and len(config.sources) > 1 else {}
        own = self._columns(part) if len(feeds) > 1 or trained else {}
        if shared := _shared([*own.values(), *trained.values()]):
            return shared
        if len(own) < 2 or (part != "train" and config.eval_loaders == "per_source"):
            return None
        if (shared := _shared(own.values())) or not any(own.values()):
            return shared or None
        has = (
            f"{name} has {listing(names) if names else 'unnamed values'}"
            for name, names in own.items()
        )
        raise SamplingError(
            f"sources: a batch mixes sources with no column in common ({listing(has, 6)}). Give "
            "them the same keys with fields, use a collate_fn, or set batching: per_source."
        )

    def unshared_columns(self) -> dict[str, list[str]]:
        shared = self.shared_columns("train")
        if shared is None:
            return {}
        others = {
            name: [str(column) for column in own if column not in shared]
            for name, own in self._columns("train").items()
        }
        return {name: own for name, own in others.items() if own}

    def _columns(self, part: str) -> Mapping[str, list[str]]:
        return {
            feed.name: list(as_mapping(row) or ())
            for index, feed in self.of(part).items()
            for row in self._example(part, index, feed)
        }

    def _example(self, part: str, index: int, feed: Feed) -> list[Any]:
        """One finished row, if the source can show one before training."""
        if (part, index) not in self._examples:
            if isinstance(feed.samples, Stream):
                rows, number = self.mixture.sources[index].first_row, 0
            else:
                address = feed.samples.locate(ints([0]))
                rows, number = feed.samples.read(address), feed.samples.origins(address)[0][0]
            try:
                self._examples[part, index] = list(map(feed.finish, rows))
            except Exception as error:
                raise row_error(feed.where, number, "transform", error) from error
        return self._examples[part, index]


def _shared(columns: Iterable[list[str]]) -> list[str]:
    first, *others = [*columns] or [[]]
    common = set(first).intersection(*others)
    return [name for name in first if name in common]
