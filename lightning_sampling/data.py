"""The core: a config in; loaders, previews, origins and state out. It knows no Lightning."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from fractions import Fraction
from functools import cached_property, partial
from itertools import islice
from typing import Any

from lightning_sampling.checkpoint.agreement import agreed
from lightning_sampling.checkpoint.position import Position
from lightning_sampling.checkpoint.ranks import join_store
from lightning_sampling.checkpoint.resuming import resumed
from lightning_sampling.checkpoint.state import StateCodec, check_format
from lightning_sampling.checkpoint.steering import Steering, begun
from lightning_sampling.checkpoint.tracker import Living
from lightning_sampling.config.module import Config
from lightning_sampling.config.options import Options
from lightning_sampling.config.schedule import read_weights
from lightning_sampling.errors import SamplingError, warn
from lightning_sampling.loading.loader import SamplingLoader
from lightning_sampling.loading.lookup import Found, Lookup
from lightning_sampling.loading.origin import LatestOrigin, Origin, joined, origin_of
from lightning_sampling.loading.reader import BatchReader
from lightning_sampling.loading.samplers import StepSampler, TrainingSampler
from lightning_sampling.mixture.changes import check_step_stages, in_samples, shares_at
from lightning_sampling.mixture.columns import Columns
from lightning_sampling.mixture.mixture import MOST_WARNINGS, Mixture
from lightning_sampling.mixture.plans import EvaluationPlan, TrainingPlan
from lightning_sampling.plan.integers import make_key
from lightning_sampling.plan.layout import Buckets, Layout
from lightning_sampling.report.excerpts import step_rows
from lightning_sampling.report.preview import Preview, make_preview
from lightning_sampling.report.samples import ShownSamples, show_samples
from lightning_sampling.sources.bad_rows import Ledger
from lightning_sampling.sources.source import Source

_WINDOW, _WINDOW_PER_RANK, _WINDOW_STEPS = 10_000, 2_000, 100
"""A window of some hundred batches leaves about 1% padding. It needs many steps to shuffle."""
_MOST_COUNTED = 10**10
"""Counting the steps of this many samples takes about an hour."""

NewLoader = Callable[[BatchReader, StepSampler, LatestOrigin], SamplingLoader]


class Data:
    """Reads nothing until it is asked for something.

    Args:
        is_counting: Whether the `set_epoch` that is running only counts iterations.
        is_seed_unset: Whether a state that is loaded decides the seed.
    """

    def __init__(
        self, config: Config, is_counting: Callable[[], bool], is_seed_unset: bool
    ) -> None:
        self.config, self._is_counting, self._is_seed_unset = config, is_counting, is_seed_unset
        self._ledgers: Mapping[str, Ledger] = {}
        self.late_seed: Callable[[], int] | None = None
        """Gives the seed, if none has been set by the time that the sources are opened."""
        self._latest = LatestOrigin()
        self.sampler: TrainingSampler | None = None
        """Of the latest training loader."""
        self.loaded: Mapping[str, Any] | None = None
        """A state that waits for the next training loader or `fit`."""
        self.recalled: Mapping[str, Any] | None = None
        """One that is only for looking back."""
        self.asked: Mapping[str, Fraction] = {}
        """Weights that wait for the next `fit`."""
        self._samplers = Living[TrainingSampler]()
        self._opened: tuple[Mapping[str, Any], Position] | None = None

    def __copy__(self) -> "Data":
        other = object.__new__(Data)
        vars(other).update(vars(self), _samplers=Living())
        return other

    @cached_property
    def mixture(self) -> Mixture:
        if self.late_seed:
            self.config = replace(self.config, seed=self.late_seed())
        return Mixture(self.config, self._ledgers)

    def set_seed(self, seed: int) -> None:
        """Change the seed. Open sources are opened again, as packing and streams depend on it."""
        self.late_seed = None
        if seed == self.config.seed:
            return
        if "mixture" in vars(self):
            self._ledgers = self.mixture.ledgers
        self.config, self._opened = replace(self.config, seed=seed), None
        for derived in ("mixture", "codec", "plan", "_columns"):
            vars(self).pop(derived, None)

    def adopt_seed(self, state: Mapping[str, Any]) -> None:
        """Go on under a state's seed, unless the config gives one."""
        check_format(state)
        if self._is_seed_unset:
            self.set_seed(state["mixture"]["seed"])

    @property
    def has_run(self) -> bool:
        """Whether the next loader goes on from a state or from changes, and so keeps their seed."""
        history = self.sampler and self.sampler.tracker.latest.cursor.history
        is_inherited = self.sampler and not self.sampler.tracker.is_held
        return bool(self.loaded or (is_inherited and history and history.changes))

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
        for role in ("train", "val") if trains else ("val", "test", "predict"):
            self._columns.shared(role)
        for stage in self.config.step_stages if trains else ():
            where = f"{stage.where}.weights"
            weights = in_samples(self.mixture, stage.weights, where)
            self._columns.check_joining(filter(weights.get, weights), where)
        if trains:
            check_step_stages(self.plan)

    def summary(self, trains: bool) -> dict[str, Any]:
        """What all ranks must agree on."""
        summary = dict(self.codec.signature if trains else {})
        for source in self.plan.sources.values() if trains else ():
            summary[f"{source.where}'s digest of first rows"] = source.digest()
        if trains:
            for name, rows in self.mixture.exclusions.items():
                summary[f"sources.{name}'s digest of excluded rows"] = f"{make_key(rows):x}"
            stages = [begun(stage) for stage in self.config.step_stages]
            skips = [(skip.at_step, skip.steps) for skip in self.config.skip]
            if self.config.bucketing:
                summary["digests of lengths"] = self.mixture.digests_of_lengths
            summary |= {"stages from a step": stages, "skip": skips, "weights": dict(self.asked)}
        for role in ("val", "test", "predict"):
            summary[f"{role} rows"] = {
                source.name: source.size for source in self.mixture.sources(role).values()
            }
        return summary

    def layout(self, given: Layout, *, trains: bool = True, has_own_sizes: bool = True) -> Layout:
        """With all that the config says of batches."""
        config, ranks = self.config, given.world_size
        if config.quotas and (trains or (has_own_sizes and given.batch_size == 1)):
            return replace(given, batch_size=sum(config.quotas.values()))
        if config.batching == "per_source" and has_own_sizes:
            own = tuple((s.name, s.batch_size) for s in config.sources.values() if s.batch_size)
            given = replace(given, own_sizes=own)
        if not (bucketing := config.bucketing):
            return given
        largest = max([given.batch_size, *dict(given.own_sizes).values()])
        each_rank = _WINDOW_PER_RANK if bucketing.max_total else _WINDOW_STEPS * largest
        window = bucketing.window or max(_WINDOW, each_rank * ranks)
        most = float(bucketing.max_total) if bucketing.max_total else None
        digests = self.mixture.digests_of_lengths if trains else ()
        return replace(given, buckets=Buckets(most, window, digests))

    def new_sampler(self, layout: Layout, rank: int, overfits: bool = False) -> TrainingSampler:
        plan = TrainingPlan(self.mixture, repeats_first_epoch=True) if overfits else self.plan
        sampler = TrainingSampler(plan, layout, rank, self.codec, self._is_counting, self._plan_for)
        for where in self.config.at_steps:
            sampler.steering.refuse_overfitting(where)
        return sampler

    def _plan_for(self, state: Mapping[str, Any]) -> tuple[TrainingPlan, StateCodec]:
        self.adopt_seed(state)
        return self.plan, self.codec

    def place(self, sampler: TrainingSampler, state: Mapping[str, Any] | None) -> None:
        """Start a plain loop's sampler from a state, or else with the run's changes so far."""
        latest = self.sampler.tracker if self.sampler else None
        if state:
            sampler.load_state_dict(state)
        elif latest and not latest.is_held:
            if (history := latest.latest.cursor.history) and history.changes:
                sampler.inherit(latest.position)
            return
        if self.asked:
            sampler.reweighted(self.asked)()

    def training_loader(self, sampler: TrainingSampler, new: NewLoader) -> SamplingLoader:
        join_store()
        self.sampler, self.recalled = sampler, None
        self._samplers.add(sampler)
        buckets, size = sampler.layout.buckets, sampler.plan.size
        if buckets and buckets.max_total and size > _MOST_COUNTED:
            raise SamplingError(
                f"epoch_size: {size:,} samples are too many for bucketing.max_total, which goes "
                f"through an epoch to count its steps. Set epoch_size to {_MOST_COUNTED:,} or "
                "less, and train for more epochs."
            )
        # Counting a large epoch's buckets takes seconds, and a resume may yet make it needless.
        if not buckets or size <= buckets.window:
            len(sampler)  # Raises if the epoch has no batch.
        starved = sampler.plan.starved(sampler.layout)
        for message in islice(starved.values(), 0 if sampler.rank else MOST_WARNINGS):
            warn(message)
        return self._loader(sampler, new)

    def evaluation_loaders(self, purpose: str, layout: Layout, rank: int, new: NewLoader) -> Any:
        """For `val`, `test` or `predict`: a loader, a dict of them by source, or `[]`."""
        role, configs = purpose, self.config.sources
        if purpose == "predict" and all(each.predict_split is None for each in configs.values()):
            role = "test"
        sources = self.mixture.sources(role)
        if (purpose, role) == ("predict", "test") and not sources:
            role = "val"
            held = self.mixture.sources(role).items()
            sources = {n: source for n, source in held if configs[source.whole].split is None}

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

    def present(self, layout: Layout) -> Position:
        """Where the next batch comes from, as far as no Lightning Trainer holds that."""
        if training := self._in_training:
            return training.tracker.present
        if self.sampler and not self.sampler.tracker.is_held and not self.recalled:
            return self.sampler.tracker.present
        if not (state := self.recalled or self.loaded):
            # Another Trainer, such as one that validates, may have replaced the one that trained.
            trained = self.sampler and self.sampler.tracker.committed
            return self.with_asked(trained or Position(), layout)
        # Kept, since opening a state warns and may take a while.
        if self._opened is None or self._opened[0] is not state:
            saved = self.layout(replace(layout, **state["layout"]))
            self._opened = state, resumed(state, self.codec, Steering(self.plan, saved))
        return self.with_asked(self._opened[1], layout)

    @property
    def _in_training(self) -> TrainingSampler | None:
        return next((sampler for sampler in self._samplers if sampler.is_in_training), None)

    def with_asked(self, position: Position, layout: Layout) -> Position:
        if not self.asked:
            return position
        return Steering(self.plan, layout).reweighted(position, self.asked, "weights", False)

    def reweight(
        self, given: Any, layout: Layout, present: Position, held: TrainingSampler | None
    ) -> None:
        """`held` is the sampler of a Trainer that is training. Without one, it is for every loader
        that this module has made, and for the next `fit`."""
        held = held or self._in_training

        def work() -> tuple[list[Callable[[], None]], str]:
            weights = read_weights(
                Options({"weights": given}, "", ["weights"]), "weights", self.config.sources, set()
            )
            numbers = in_samples(self.mixture, weights, "weights")
            self._columns.check_joining(filter(numbers.get, numbers), "weights")
            samplers = [held] if held else [s for s in self._samplers if not s.tracker.is_held]
            changes = [sampler.reweighted(weights) for sampler in samplers]
            if not samplers:
                Steering(self.plan, layout).reweighted(present, weights, "weights", False)
            if not held:
                changes.append(partial(setattr, self, "asked", {**self.asked, **weights}))
            shown = {name: float(weights[name]) for name in sorted(weights)}
            return changes, f"{shown} at epoch {present.cursor.epoch}, batch {present.batch:,}"

        for change in agreed(work, 2 * present.timeline.rate[0] + 1):
            change()

    def weights(self, position: Position) -> dict[str, float]:
        return shares_at(self.plan, position.cursor)

    def lookup(self, position: Position) -> Lookup:
        """A loader's own plan may repeat the first epoch."""
        return Lookup(self.sampler.plan if self.sampler else self.plan, position)

    def origin_of(self, position: Position, batches: list[Found]) -> Origin:
        lookup = self.lookup(position)
        origins = [origin_of(task, {}, sources) for task, sources in map(lookup.task, batches)]
        return joined(origins)

    def rows_of(self, position: Position, batch: Found) -> list[dict[str, Any]]:
        return step_rows(self.lookup(position), batch, self.mixture)

    def preview(
        self, layout: Layout, epoch: int, position: Position, most_changes: int = 500
    ) -> Preview:
        return make_preview(self.plan, self._columns, layout, epoch, position, most_changes)

    def show(self, source: str, count: int) -> ShownSamples:
        return show_samples(self.mixture, source, count)

    def state_dict(self, layout: Layout) -> dict[str, Any]:
        if sampler := self._in_training or self.sampler:
            return sampler.state_dict()
        if not self.asked:
            return dict(self.loaded or {})
        sampler = self.new_sampler(layout, 0)
        self.place(sampler, self.loaded)
        return sampler.state_dict()

    def take_loaded(self) -> Mapping[str, Any] | None:
        state, self.loaded = self.loaded, None
        return state

    def _loader(self, sampler: StepSampler, new: NewLoader) -> SamplingLoader:
        reader = BatchReader(self.mixture, sampler.plan, self._columns.shared(sampler.plan.role))
        return new(reader, sampler, self._latest)
