"""Make an opened mixture's loaders, and see to it that all ranks opened the same one."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

from lightning_sampling.config.module import Config
from lightning_sampling.errors import SamplingError, cause, listing
from lightning_sampling.loading.feeds import Feed, Feeds
from lightning_sampling.loading.loader import SamplingLoader
from lightning_sampling.loading.lookup import task_at
from lightning_sampling.loading.origin import LatestOrigin, Origin, origin_of
from lightning_sampling.loading.ranks import from_all_ranks, is_distributed
from lightning_sampling.loading.reader import BatchReader
from lightning_sampling.loading.samplers import EvaluationSampler
from lightning_sampling.loading.signature import differences
from lightning_sampling.loading.state import StateCodec
from lightning_sampling.loading.tasks import Receipt
from lightning_sampling.loading.training import TrainingSampler
from lightning_sampling.loading.varlen import Varlen
from lightning_sampling.mixture import Mixture
from lightning_sampling.plan.integers import make_key
from lightning_sampling.plan.layout import Layout
from lightning_sampling.plan.steps import Cursor
from lightning_sampling.sources.stream import Stream

_SETUP_PATIENCE = timedelta(days=1)
"""Another rank may be building its own dataset. One that dies is noticed at once."""


class Loaders:
    def __init__(self, config: Config, latest: LatestOrigin, varlen: Varlen) -> None:
        self.mixture = Mixture(config)
        self.feeds, self.codec = Feeds(self.mixture), StateCodec(self.mixture)
        self._config, self._latest, self._varlen = config, latest, varlen

    def check(self, trains: bool) -> None:
        """Raise now what would otherwise be raised by the first batch."""
        for part in ("train", "val") if trains else ("val", "test"):
            self.feeds.shared_columns(part)

    def training_sampler(self, layout: Layout, rank: int, overfits: bool) -> TrainingSampler:
        feeds = self.feeds.of("train")
        return TrainingSampler(self.mixture, self.codec, feeds, layout, rank, overfits)

    def training(self, sampler: TrainingSampler) -> SamplingLoader:
        len(sampler)  # Raises if the epoch has no batch.
        reader = BatchReader(self.feeds, "train", sampler.feeds, self.mixture.counts.epoch_size)
        return SamplingLoader(reader, sampler, self._config, self._latest, self._varlen)

    def evaluation(self, part: str, layout: Layout, rank: int) -> Any:
        def loader(feeds: dict[int, Feed]) -> SamplingLoader:
            per_source = self._config.batching == "per_source"
            # Interleaved, so that a sanity check or `limit_val_batches` sees every source.
            sampler = EvaluationSampler(
                feeds, layout, rank, per_source=per_source, interleaved=part == "val"
            )
            reader = BatchReader(self.feeds, part, feeds, sampler.size)
            return SamplingLoader(reader, sampler, self._config, self._latest, self._varlen)

        feeds = self.feeds.of(part)
        if not feeds:
            return []
        if self._config.eval_loaders == "per_source":
            return {feed.name: loader({source: feed}) for source, feed in feeds.items()}
        return loader(feeds)

    def origin_at(self, layout: Layout, cursor: Cursor, batch_idx: int) -> Origin:
        feeds = self.feeds.of("train")
        return origin_of(task_at(self.mixture, feeds, layout, cursor, batch_idx), Receipt(), feeds)


def on_all_ranks(open_loaders: Callable[[], Loaders], trains: bool, batch_size: int) -> None:
    """Ranks that disagree would repeat rows or run unequal steps, and one that fails alone would
    leave the others waiting. So either all go on with one mixture, or all raise."""

    def exchange(value: Any) -> list[Any]:
        return from_all_ranks(value, "Setting up the data", _SETUP_PATIENCE)

    if not is_distributed():
        open_loaders()
        return
    try:
        loaders = open_loaders()
        summary = {"batch_size": batch_size, **(loaders.codec.signature if trains else {})}
        for feed in loaders.feeds.of("train").values() if trains else ():
            if isinstance(feed.samples, Stream):
                summary[f"{feed.where}'s digest of first rows"] = feed.samples.opening
        for part in ("val", "test"):
            feeds = loaders.feeds.of(part).values()
            summary[f"{part} rows"] = {feed.name: len(feed.samples) for feed in feeds}  # type: ignore[arg-type]
    except Exception as error:
        exchange(cause(error))
        raise
    outcomes = exchange(make_key(repr(summary)))
    for rank, outcome in enumerate(outcomes):
        if isinstance(outcome, str):
            raise SamplingError(f"Rank {rank} could not set up the data. {outcome}")
    if odd := [rank for rank, outcome in enumerate(outcomes) if outcome != outcomes[0]]:
        summaries = exchange(summary)
        if changes := differences(summaries[0], summaries[odd[0]]):
            raise SamplingError(
                f"Ranks 0 and {odd[0]} have different data: {listing(changes)}. Give every rank "
                "the same config and files; a value such as ${now:} differs by rank."
            )
