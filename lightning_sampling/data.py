"""The core: a config in; loaders, previews, origins and state out. It knows no Lightning."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from lightning_sampling.checkpoint.position import Position
from lightning_sampling.checkpoint.state import StateCodec
from lightning_sampling.config.module import Config
from lightning_sampling.errors import warn
from lightning_sampling.loading.loader import SamplingLoader
from lightning_sampling.loading.origin import LatestOrigin, Origin, origin_of
from lightning_sampling.loading.reader import BatchReader
from lightning_sampling.loading.samplers import StepSampler, TrainingSampler
from lightning_sampling.loading.tasks import task_at
from lightning_sampling.mixture.columns import Columns
from lightning_sampling.mixture.mixture import Mixture
from lightning_sampling.mixture.plans import EvaluationPlan, TrainingPlan
from lightning_sampling.plan.batchers import Cursor
from lightning_sampling.plan.layout import Layout
from lightning_sampling.report.excerpts import step_rows
from lightning_sampling.report.preview import Preview, make_preview
from lightning_sampling.report.samples import ShownSamples, show_samples
from lightning_sampling.sources.source import Source

NewLoader = Callable[[BatchReader, StepSampler, LatestOrigin], SamplingLoader]


class Data:
    """Reads nothing until it is asked for something.

    Args:
        is_counting: Whether the `set_epoch` that is running only counts iterations.
    """

    def __init__(self, config: Config, is_counting: Callable[[], bool]) -> None:
        self.config, self._is_counting = config, is_counting
        self.late_seed: Callable[[], int] | None = None
        """Gives the seed, if that was not known when the config was read."""
        self._latest = LatestOrigin()
        self.sampler: TrainingSampler | None = None
        """Of the latest training loader."""
        self.loaded: Mapping[str, Any] | None = None
        """A state that waits for the next training loader or `fit`."""

    @cached_property
    def mixture(self) -> Mixture:
        if self.late_seed:
            self.config = replace(self.config, seed=self.late_seed())
        return Mixture(self.config)

    @cached_property
    def codec(self) -> StateCodec:
        return StateCodec(self.mixture)

    @cached_property
    def plan(self) -> TrainingPlan:
        return TrainingPlan(self.mixture)

    @cached_property
    def _columns(self) -> Columns:
        return Columns(self.mixture)

    def prepare(self) -> Mixture:
        """Download, and fill the cache."""
        return self.mixture

    def check(self, trains: bool) -> None:
        """Raise now what would otherwise be raised by the first batch."""
        for role in ("train", "val") if trains else ("val", "test"):
            self._columns.shared(role)

    def summary(self, trains: bool) -> dict[str, Any]:
        """What all ranks must agree on."""
        summary = dict(self.codec.signature if trains else {})
        for source in self.plan.sources.values() if trains else ():
            summary[f"{source.where}'s digest of first or excluded rows"] = source.digest()
        for role in ("val", "test"):
            summary[f"{role} rows"] = {
                source.name: source.size for source in self.mixture.sources(role).values()
            }
        return summary

    def new_sampler(self, layout: Layout, rank: int, overfits: bool = False) -> TrainingSampler:
        plan = TrainingPlan(self.mixture, repeats_first_epoch=True) if overfits else self.plan
        return TrainingSampler(plan, layout, rank, self.codec, self._is_counting)

    def training_loader(self, sampler: TrainingSampler, new: NewLoader) -> SamplingLoader:
        self.sampler = sampler
        len(sampler)  # Raises if the epoch has no batch.
        for message in sampler.plan.starved(sampler.layout).values() if not sampler.rank else ():
            warn(message)
        return self._loader(sampler, new)

    def evaluation_loaders(self, purpose: str, layout: Layout, rank: int, new: NewLoader) -> Any:
        """For `val`, `test` or `predict`: a loader, a dict of them by source, or `[]`."""
        role = "val" if purpose == "val" else "test"
        sources = self.mixture.sources(role)
        if purpose == "predict" and not sources:
            role, configs = "val", self.config.sources
            held = self.mixture.sources(role).items()
            sources = {n: source for n, source in held if configs[source.name].split is None}

        def loader(sources: Mapping[int, Source]) -> SamplingLoader:
            # Interleaved, so that a sanity check or `limit_val_batches` sees every source.
            per_source, interleaved = self.config.batching == "per_source", purpose == "val"
            plan = EvaluationPlan(role, sources, per_source, interleaved)
            return self._loader(StepSampler(plan, layout, rank), new)

        if not sources:
            return []
        if self.config.eval_loaders == "per_source":
            return {source.name: loader({number: source}) for number, source in sources.items()}
        return loader(sources)

    @property
    def origin(self) -> Origin:
        return self._latest.get()

    def origin_at(self, layout: Layout, epoch: int, batch_idx: int) -> Origin:
        cursor = Cursor(epoch)
        if self.sampler and self.sampler.layout == layout:
            # After a resume with another global batch, steps are cut from where it went on.
            resumed = self.sampler.tracker.resumed_at
            cursor = resumed if resumed.epoch == epoch else cursor
        return origin_of(task_at(self.plan, layout, cursor, batch_idx), {}, self.plan.sources)

    def rows_at(self, layout: Layout, cursor: Cursor, batch_idx: int) -> list[dict[str, Any]]:
        return step_rows(self.plan, layout, cursor, batch_idx)

    def preview(self, layout: Layout, epoch: int, *, so_far: bool = True) -> Preview:
        """`so_far` counts what the latest training loader has left out of its streams."""
        position = self.sampler.tracker.position if self.sampler and so_far else Position()
        return make_preview(self.plan, self._columns, layout, epoch, position)

    def show(self, source: str, count: int) -> ShownSamples:
        return show_samples(self.mixture, source, count)

    def resumed_at(self, state: Mapping[str, Any], layout: Layout) -> tuple[Cursor, int]:
        """The cursor and the `batch_idx` with which a run would go on from a state."""
        cursor = self.codec.load(state, layout.readers(0)).cursor
        return cursor, self.plan.batch_idx(layout, cursor)

    def state_dict(self) -> dict[str, Any]:
        return self.sampler.state_dict() if self.sampler else dict(self.loaded or {})

    def take_loaded(self) -> Mapping[str, Any] | None:
        state, self.loaded = self.loaded, None
        return state

    def _loader(self, sampler: StepSampler, new: NewLoader) -> SamplingLoader:
        reader = BatchReader(self.mixture, sampler.plan, self._columns.shared(sampler.plan.role))
        return new(reader, sampler, self._latest)
