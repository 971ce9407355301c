"""The core of a module, which turns a config into loaders, previews, origins and states.

It does not import Lightning. It moves no position itself: each run has a `RunState`, and the core
only knows which run the module answers for, and what is pending for the next one.
"""

import copy
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import Any

from lightning_sampling.config.batch_rules import check_class_rows
from lightning_sampling.config.groups import SourceTree
from lightning_sampling.config.module import Config
from lightning_sampling.config.options import Options
from lightning_sampling.config.schedule import read_weights
from lightning_sampling.errors import SamplingError, join_names, warn
from lightning_sampling.loader.loader import SamplingLoader
from lightning_sampling.loader.lookup import FoundBatch, Lookup
from lightning_sampling.loader.origin import LatestOrigin, Origin, join_origins, origin_of
from lightning_sampling.loader.reader import BatchReader
from lightning_sampling.loader.samplers import EvaluationSampler, StepSampler, TrainingSampler
from lightning_sampling.mixture.changes import (
    check_batch_rule,
    check_step_stages,
    shares_at,
    to_sample_weights,
)
from lightning_sampling.mixture.columns import BatchColumns
from lightning_sampling.mixture.given_weights import GivenWeights, check_given_weights
from lightning_sampling.mixture.mixture import Mixture
from lightning_sampling.mixture.numbering import find_moved_classes
from lightning_sampling.mixture.plans import EvaluationPlan, TrainingPlan
from lightning_sampling.mixture.record import DataRecord
from lightning_sampling.mixture.row_weights import RowWeights
from lightning_sampling.mixture.sample_lengths import PastSamples
from lightning_sampling.order.batchers import Cursor
from lightning_sampling.order.integers import make_key
from lightning_sampling.order.layout import Buckets, Layout, StageSize
from lightning_sampling.report.excerpts import list_step_rows
from lightning_sampling.report.preview import Preview, make_preview
from lightning_sampling.report.samples import ShownSamples, show_samples
from lightning_sampling.sources.bad_rows import BadRowLog
from lightning_sampling.sources.sized import SizedSource
from lightning_sampling.sources.source import Source
from lightning_sampling.state.agreement import agree_on_change, confirm_votes_of
from lightning_sampling.state.data_changes import find_refusals, is_open_for, read_record
from lightning_sampling.state.format import VERSION, StateCodec, check_format
from lightning_sampling.state.migrations import read_stream_layout
from lightning_sampling.state.position import Position
from lightning_sampling.state.ranks import agree_on, gather, join_store
from lightning_sampling.state.restore import restore_position
from lightning_sampling.state.run_length import RunLength, count_steps
from lightning_sampling.state.run_state import (
    LoopRun,
    Pending,
    PicklableWeakSet,
    RunState,
    TrainerRun,
)
from lightning_sampling.state.steering import Steering, describe_stage
from lightning_sampling.state.token_counts import read_past_samples
from lightning_sampling.streams.source import streams_among

# A bucketing window of a few hundred batches leaves about 1% padding, and has enough steps to
# shuffle.
_MIN_WINDOW = 10_000
_WINDOW_SAMPLES_PER_RANK = 2_000
_WINDOW_STEPS = 100
# A rule alone gives the same batches from any window, so these only spread NumPy's overhead thin.
_MIN_RULE_WINDOW = 1024
_RULE_WINDOW_STEPS = 4

_MAX_COUNTED_SAMPLES = 10**10
"""Counting the steps of an epoch with this many samples takes about an hour."""

LoaderFactory = Callable[[BatchReader, StepSampler, LatestOrigin], SamplingLoader]


class Data:
    """Opens a config's sources when they are first needed, and makes runs and loaders over them.

    Args:
        is_seed_unset: Whether the seed is taken from a state that is loaded.
    """

    def __init__(self, config: Config, is_seed_unset: bool) -> None:
        self.config, self._is_seed_unset = config, is_seed_unset
        self.find_default_seed: Callable[[], int] | None = None
        """Gives the seed, if none has been set by the time that the sources are opened."""
        self.pending = Pending()
        self.trainer_run: TrainerRun | None = None
        """The run of the trainer that has the module, which outranks that of any loader."""
        self.latest_sampler: TrainingSampler | None = None
        self._samplers = PicklableWeakSet[TrainingSampler]()
        self._evaluation_samplers = PicklableWeakSet[EvaluationSampler]()
        self._record = DataRecord()
        """What a loaded state remembers of the data, under which the sources are opened."""
        self._given_weights = GivenWeights()
        """The row weights from `reweight_rows`, under which they are opened too."""
        self._past = PastSamples()
        """The samples of a loaded state's run, after which counts in tokens go on."""
        self._stream_layout = config.stream_layout
        """The option, or else that of a loaded state. With None it is the real layout."""
        self._loaded: Mapping[str, Any] | None = None
        """That state."""
        self._latest_origin = LatestOrigin()
        self._bad_row_logs: Mapping[str, BadRowLog] = {}
        self._decoded: tuple[Mapping[str, Any], Position] | None = None
        """A pending state and its position, kept since decoding warns and may take a while."""

    def __copy__(self) -> "Data":
        other = object.__new__(Data)
        vars(other).update(vars(self))
        other.pending, other.trainer_run = replace(self.pending), None
        other._samplers, other._evaluation_samplers = PicklableWeakSet(), PicklableWeakSet()
        return other

    # The sources, and what they take from a state

    @cached_property
    def mixture(self) -> Mixture:
        if self.find_default_seed:
            self.config = replace(self.config, seed=self.find_default_seed())
        return Mixture(
            self.config, self._bad_row_logs, self._record, self._given_weights, self._past
        )

    @cached_property
    def codec(self) -> StateCodec:
        return StateCodec(self.mixture)

    @cached_property
    def plan(self) -> TrainingPlan:
        return TrainingPlan(self.mixture)

    @cached_property
    def _columns(self) -> BatchColumns:
        return BatchColumns(self.mixture)

    def prepare(self) -> Mixture:
        """Open the sources, which downloads them and fills the cache."""
        return self.mixture

    def set_seed(self, seed: int) -> None:
        """Change the seed. Open sources are opened again, as packing and streams depend on it."""
        self.find_default_seed = None
        if seed != self.config.seed:
            self.config = replace(self.config, seed=seed)
            self._close()

    def fix_seed(self, seed: int) -> None:
        """Use a seed as if the config had given it."""
        if seed != self.config.seed and self.run:
            raise SamplingError(
                f"data.seed: {seed} comes too late, since a training loader has the seed "
                f"{self.config.seed}. Set it before that is made."
            )
        self._is_seed_unset = False
        self.set_seed(seed)

    def adopt(self, state: Mapping[str, Any]) -> None:
        """Check a state's format, and take from it what the config leaves open.

        That is the seed and the `stream_layout` unless the config gives them, the held-out rows and
        the classes' numbers.
        """
        check_format(state)
        self._stream_layout = self.config.stream_layout or read_stream_layout(state)
        if self._is_seed_unset:
            self.set_seed(state["mixture"]["seed"])
        self._adopt_record(state)
        self.count_tokens_after(state)

    def count_tokens_after(self, state: Mapping[str, Any] | None) -> None:
        """Have counts in tokens go on after a state's samples, or start at 0 without one."""
        self._past = read_past_samples(state, self.config) if state else PastSamples()
        if "mixture" in vars(self):
            _, lengths = self.mixture.convert_token_counts(self._past)
            if lengths != self.mixture.sample_lengths:
                self._close()

    def for_checkpoint(self, state: Mapping[str, Any]) -> "Data":
        """Return a core that evaluates a state's held-out rows, and leave this one as it is."""
        check_format(state)
        other = copy.copy(self)
        other._adopt_record(state)
        return other

    def adopt_if_compatible(self, record: DataRecord) -> None:
        """Keep the held-out rows of another module's run, unless the options ask for others."""
        other = copy.copy(self)
        other._adopt_record(state := self._state_of(record))
        recalls = other.mixture.recalls.values()
        if not any(recall.refusals or recall.overridden for recall in recalls):
            self._adopt_record(state)

    def _state_of(self, record: DataRecord) -> dict[str, Any]:
        """Return as much of a state as the sources are opened under."""
        given = self.mixture.given_weights if "mixture" in vars(self) else self._given_weights
        return {"version": VERSION, "data": record.text, **given.to_state()}

    def _adopt_record(self, state: Mapping[str, Any]) -> None:
        if state is self._loaded:
            return
        self._loaded, self._record = state, read_record(state, self.config.sources)
        given = self._given_weights = GivenWeights.from_state(state)
        if "mixture" in vars(self):
            if given != self.mixture.given_weights or not is_open_for(self.mixture, self._record):
                self._close()
        for sampler in self._evaluation_samplers:
            sampler.plan = self._make_evaluation_plan(sampler.purpose, sampler.source)

    @property
    def awaits_resume(self) -> bool:
        """Whether a state has been loaded, and no run goes on from it yet."""
        return bool(self.pending.state) and not isinstance(self.run, LoopRun)

    @property
    def is_reload_due(self) -> bool:
        return "codec" in vars(self) and self.codec.is_reload_due

    def reopen(self, run: RunState | None) -> Mapping[str, Any]:
        """Open the sources again with the hold-outs that they had. Every rank must call this.

        Returns:
            The state from which a run goes on under the new data. It is empty without a run.
        """
        if "mixture" not in vars(self):
            return {}
        confirm_votes_of("reweight_rows")
        # One rank may still be writing a file, or posting where its streams have come.
        gather(None)
        state = run.state_dict() | {"reload": self.codec.options_digest} if run else {}
        record = state or self._state_of(self.mixture.record)
        self._close()
        self.count_tokens_after(state)

        def open_and_summarize() -> dict[str, Any]:
            self._adopt_record(record)
            self.check(trains=True)
            return self.summary(trains=True)

        agree_on(open_and_summarize)
        return state

    def _close(self) -> None:
        """Have the sources opened again when they are next needed."""
        if "mixture" in vars(self):
            self._bad_row_logs = self.mixture.bad_row_logs
        self._decoded = None
        for derived in ("mixture", "codec", "plan", "_columns"):
            vars(self).pop(derived, None)

    @property
    def must_keep_seed(self) -> bool:
        """Whether the next loader goes on from a state or a history, which fixes the seed."""
        return bool(self.pending.state or self._has_loop_with_history())

    def check(self, trains: bool, layout: Layout | None = None) -> None:
        """Raise now the errors that the first batch or a later stage would raise."""
        for role in ("train", "val") if trains else ("val", "test", "predict"):
            self._columns.shared(role)
        if trains:
            for stage in self.config.step_stages:
                self._check_weights(stage.weights, f"{stage.where}.weights")
            check_step_stages(self.plan)
            self._check_stream_layout()
        if layout:
            check_batch_rule(self.plan, layout, Cursor())

    def check_counts(self, plan: TrainingPlan, layout: Layout) -> None:
        """Raise if a source would never be drawn, or if the weights would have no effect.

        A run that has a state goes on as it began, since it must resume at its exact sample.
        """
        self._check_stream_layout()
        if self._loaded is None:
            untrained = plan.describe_untrained_sources(layout).values()
            for message in chain(plan.mixture.counts.problems, untrained):
                raise SamplingError(message)

    def _check_stream_layout(self) -> None:
        if self.config.stream_layout and not self.mixture.has_divided_streams:
            raise SamplingError(
                "stream_layout: has no stream to divide. Remove it: other sources give the same "
                "steps on any layout, and a stream under self_sharding divides itself."
            )

    def summary(self, trains: bool) -> dict[str, Any]:
        """Return everything about the data that all ranks must agree on."""
        summary = {}
        if trains:
            summary = dict(self.codec.signature)
            for source in streams_among(self.plan.sources.values()).values():
                summary[f"{source.where}'s digest of first rows"] = source.check_repeatable()
            for name, rows in self.mixture.exclusions.items():
                summary[f"sources.{name}'s digest of excluded rows"] = f"{make_key(rows):x}"
            if self.config.has_windows:
                summary["digests of lengths and values"] = self.mixture.digests_of_lengths
            summary["stages from a step"] = [
                describe_stage(stage) for stage in self.config.step_stages
            ]
            summary["stages' batch sizes"] = [
                (stage.start(1), stage.batch_size) for stage in self.config.stages_with_batch_size
            ]
            summary["skip"] = [(skip.at_step, skip.steps) for skip in self.config.skip]
            summary["stream_layout"] = self._stream_layout
            summary["repeat_each"] = self.config.repeat_each
            summary["weights"] = dict(self.pending.weights)
        for role in ("val", "test", "predict"):
            sources = self.mixture.sources(role).values()
            summary[f"{role} rows"] = {source.name: source.size for source in sources}
        return summary

    def layout(self, given: Layout, *, trains: bool = True, has_own_sizes: bool = True) -> Layout:
        """Return a layout with the config's quotas, per-source batch sizes and buckets added.

        `has_own_sizes` is false where `eval_batch_size` replaces the sources' own batch sizes and
        `bucketing.max_total`.
        """
        config = self.config
        if trains and config.repeat_each > 1:
            size = 1
            if config.uses_batch_size:
                size = config.count_different_samples("batch_size", given.batch_size)
            given = replace(given, batch_size=size, repeats=config.repeat_each)
        return self._add_batching(given, trains, has_own_sizes)

    def _add_batching(self, given: Layout, trains: bool, has_own_sizes: bool) -> Layout:
        """Do the work of `layout`, for one whose `batch_size` no longer counts any repeats."""
        config, bucketing, repeats = self.config, self.config.bucketing, given.repeats
        if trains:
            given = replace(given, stream_layout=self._stream_layout)
        if config.quotas and (trains or (has_own_sizes and given.batch_size == 1)):
            size = sum(config.quotas.values())
            return replace(given, batch_size=size if trains else size * config.repeat_each)
        if config.batching == "per_source" and has_own_sizes:
            sizes = {name: source.batch_size for name, source in config.sources.items()}
            own = tuple((name, max(size // repeats, 1)) for name, size in sizes.items() if size)
            given = replace(given, own_sizes=own)
        if trains and config.stages_with_batch_size:
            stage_sizes = (
                StageSize(stage.from_epoch, stage.from_sample, (stage.batch_size or 0) // repeats)
                for stage in self.mixture.config.stages_with_batch_size
            )
            given = replace(given, stage_sizes=tuple(stage_sizes))
        if trains:
            given = replace(given, stream_ranks=self._find_stream_ranks(given))
        largest_batch = max([*given.batch_sizes, *dict(given.own_sizes).values()])
        if trains and config.batch_rule:
            if config.class_batches and config.uses_batch_size:
                check_class_rows("batch_size", given.rows_per_batch, config)
            assert self.mixture.batch_rule is not None
            window = max(_MIN_RULE_WINDOW, _RULE_WINDOW_STEPS * largest_batch * given.world_size)
            buckets = Buckets(None, window, self.mixture.digests_of_lengths)
            given = replace(given, buckets=buckets, rule=self.mixture.batch_rule.rule)
        if not bucketing:
            return given
        per_rank = _WINDOW_STEPS * largest_batch
        max_total = None
        if bucketing.max_total and has_own_sizes:
            per_rank, max_total = _WINDOW_SAMPLES_PER_RANK, float(bucketing.max_total / repeats)
            given = replace(
                given, max_rows=bucketing.max_rows and max(bucketing.max_rows // repeats, 1)
            )
        window = bucketing.window or max(_MIN_WINDOW, per_rank * given.world_size)
        digests = self.mixture.digests_of_lengths if trains else ()
        return replace(given, buckets=Buckets(max_total, window, digests))

    def _find_stream_ranks(self, layout: Layout) -> int | None:
        """Return the ranks that decide which short batches run, if they are not the real ones.

        They are those of `stream_layout`, or as many of them as whole batches divide among.
        """
        ranks, _ = layout.stream_layout or (layout.world_size, 1)
        if (ranks := math.gcd(ranks, *layout.step_sizes)) == layout.world_size:
            return None
        # A stream that shards itself has rows only for the real ranks.
        is_tied = any(source.self_sharding for source in self.config.sources.values())
        return None if is_tied or self.config.has_windows else ranks

    # Runs

    @property
    def run(self) -> RunState | None:
        """The run that the module answers for: its trainer's, or else its latest loader's."""
        return self.trainer_run or (self.latest_sampler.run if self.latest_sampler else None)

    def make_steering(self, layout: Layout, rank: int, overfits: bool = False) -> Steering:
        """Return the steering for a rank's run. Under `overfits`, each epoch repeats the first."""
        plan = TrainingPlan(self.mixture, repeats_first_epoch=True) if overfits else self.plan
        steering = Steering(plan, layout, rank, self.codec.probe)
        for where in (*self.config.at_steps, *(stage.where for stage in self.config.size_stages)):
            steering.refuse_overfitting(where)
        return steering

    def start_loop_run(self, steering: Steering, state: Mapping[str, Any] | None) -> LoopRun:
        """Return the run of a new loader, which resumes from a state or has the history so far."""
        earlier = self.latest_sampler.run if self.latest_sampler else None
        if state:
            run = self.resume_run(state, steering)
        elif earlier and self._has_loop_with_history():
            # That history holds the pending weights already.
            return LoopRun.inherit(steering, self.codec, earlier.yielded_position)
        else:
            run = LoopRun(steering, self.codec, Position())
            if isinstance(earlier, LoopRun):
                return run
        if self.pending.weights:
            run.prepare_reweight(self.pending.weights)()
        return run

    def resume_run(self, state: Mapping[str, Any], steering: Steering) -> LoopRun:
        """Return a run that goes on from a state, under that state's seed if ours is unset."""

        def make_steering() -> Steering:
            layout = self._add_batching(steering.layout, trains=True, has_own_sizes=True)
            if steering.plan.mixture is self.mixture:
                return replace(steering, layout=layout)
            return replace(steering, plan=self.plan, layout=layout, probe=self.codec.probe)

        position = self.restore(state, make_steering)
        return LoopRun(make_steering(), self.codec, position)

    def restore(self, state: Mapping[str, Any], make_steering: Callable[[], Steering]) -> Position:
        """Open the sources for a state, and return the position from which its run goes on.

        A waiting call of `reweight_rows` then takes effect, unless that run has made it already.
        """
        self.adopt(state)
        steering, calls = make_steering(), self.pending.row_weights
        position, self.pending.row_weights = restore_position(state, self.codec, steering), {}
        given = self.mixture.given_weights
        if not (calls := {name: each for name, each in calls.items() if not given.has(each)}):
            return position
        for name, weights in calls.items():
            self._keep_row_weights(name, weights)
        self.codec.is_reload_due = True
        if position.cursor.position:
            return position
        return self.restore(self.codec.save(position, steering.layout), make_steering)

    def present(self, layout: Layout) -> Position:
        """Return the position of the next batch that the module would train on."""
        run, state = self.run, self.pending.lookup_state or self.pending.state
        if run and run.is_active:
            return run.present
        if run:
            position = run.committed
        else:
            position = self._decode(state, layout) if state else Position()
        return self.pending.apply_weights(position, Steering(self.plan, layout))

    def reweight(self, given: Any, layout: Layout) -> None:
        """Apply new weights from the next batch on, once all ranks have agreed on them.

        While a trainer is training, they apply to its run alone. At any other time they apply to
        the runs of all the module's loops, and stay pending for the next `fit`.
        """
        present = self.present(layout)
        is_training = bool(self.trainer_run and self.trainer_run.is_active)
        runs: list[RunState] = [s.run for s in self._samplers if isinstance(s.run, LoopRun)]
        if self.trainer_run and is_training:
            runs = [self.trainer_run]

        def prepare() -> tuple[tuple[Mapping[str, Any], list[Callable[[], None]]], str]:
            options = Options({"weights": given}, "", ["weights"])
            tree = SourceTree(self.config.sources, self.config.groups, set())
            weights = read_weights(options, "weights", tree)
            self._check_weights(weights, "weights")
            updates = [run.prepare_reweight(weights) for run in runs]
            if not runs:
                # Weights that the next `fit` would refuse must be refused now.
                Steering(self.plan, layout).reweight(present, weights, "weights", False)
            shown = {name: float(weights[name]) for name in sorted(weights)}
            description = f"{shown} at epoch {present.cursor.epoch}, batch {present.batch:,}"
            return (weights, updates), description

        weights, updates = agree_on_change("reweight", prepare, _count_agreeing_batches(present))
        for apply in updates:
            apply()
        if not is_training:
            self.pending.weights = {**self.pending.weights, **weights}

    def reweight_rows(self, name: str, given: Any, layout: Layout) -> None:
        """Keep new row weights for the next opening of the sources, once all ranks have agreed."""
        mixture = self.mixture

        def prepare() -> tuple[RowWeights, str]:
            weights = check_given_weights(mixture.uses, name, given)
            return weights, f"weights for {name} with the digest {weights.digest}"

        batches = _count_agreeing_batches(self.present(layout))
        weights = agree_on_change("reweight_rows", prepare, batches)
        self._keep_row_weights(name, weights)
        if self.awaits_resume or not (self.run and self.run.is_active and self.run.yielded):
            self.pending.row_weights = {**self.pending.row_weights, name: weights}

    def _keep_row_weights(self, name: str, weights: RowWeights) -> None:
        self._given_weights = self.mixture.given_weights.with_coming(name, weights)
        self.mixture.given_weights = self._given_weights

    def state_dict(self, layout: Layout) -> dict[str, Any]:
        """Return the state of the module's run, or else the state that the next run would have."""
        if self.run:
            return self.run.state_dict()
        if not self.pending.weights:
            return dict(self.pending.state or {})
        return self.start_loop_run(self.make_steering(layout, 0), self.pending.state).state_dict()

    def load_state_dict(self, state: Mapping[str, Any], *, is_for_trainer: bool) -> None:
        """Keep a state for the next run. Unless a trainer loads it, move the latest loader too."""
        self.adopt(state)
        if is_for_trainer:
            self.pending = replace(self.pending, state=state, lookup_state=None)
            return
        self.pending, self.trainer_run = Pending(state), None
        if self.latest_sampler:
            self.latest_sampler.load_state_dict(state)

    def _has_loop_with_history(self) -> bool:
        """Return whether the latest loader belongs to a loop, whose order has been changed."""
        run = self.latest_sampler.run if self.latest_sampler else None
        history = run.segment_start.cursor.history if isinstance(run, LoopRun) else None
        return bool(history and history.changes)

    def _decode(self, state: Mapping[str, Any], layout: Layout) -> Position:
        if self._decoded is None or self._decoded[0] is not state:
            saved_layout = replace(layout, **{"repeats": 1, **state["layout"]})
            saved_layout = self._add_batching(saved_layout, trains=True, has_own_sizes=True)
            self._decoded = (
                state,
                restore_position(state, self.codec, Steering(self.plan, saved_layout)),
            )
        return self._decoded[1]

    def _check_weights(self, weights: Mapping[str, Any], where: str) -> None:
        """Raise if the sources that these weights turn on cannot share a batch with the others."""
        by_name = to_sample_weights(self.mixture, weights, where)
        spec = self.mixture.spec
        raised = [
            name
            for name in spec.sources
            if any(map(by_name.get, (name, *spec.groups.path_to(name))))
        ]
        self._columns.check_added_sources(raised, where)

    # Loaders

    def training_loader(self, sampler: TrainingSampler, factory: LoaderFactory) -> SamplingLoader:
        """Return a loader for a sampler, which becomes the module's latest."""
        join_store()
        self.latest_sampler, self.pending.lookup_state = sampler, None
        self._samplers.add(sampler)
        buckets, size = sampler.layout.buckets, sampler.plan.size
        if sampler.layout.has_varying_steps and size > _MAX_COUNTED_SAMPLES:
            option = self.config.batch_rule or "bucketing.max_total"
            raise SamplingError(
                f"epoch_size: {size:,} samples are too many for {option}, which goes "
                f"through an epoch to count its steps. Set epoch_size to {_MAX_COUNTED_SAMPLES:,} "
                "or less, and train for more epochs."
            )
        check_batch_rule(sampler.plan, sampler.layout, sampler.run.start.cursor)
        # Counting a large epoch's buckets takes seconds, and a resume may yet make it needless.
        if not buckets or size <= buckets.window:
            len(sampler)  # Raises if the epoch has no batch.
        return self._make_loader(sampler, factory)

    def evaluation_loaders(
        self, purpose: str, layout: Layout, rank: int, factory: LoaderFactory
    ) -> Any:
        """Return a loader for `val`, `test` or `predict`, a dict of loaders by source, or `[]`."""
        role, sources = self._find_evaluation_sources(purpose)
        if purpose != "predict":
            self._check_held_out(role)

        def make_loader(source: str | None) -> SamplingLoader:
            plan = self._make_evaluation_plan(purpose, source)
            sampler = EvaluationSampler(plan, layout, rank, self, purpose, source)
            self._evaluation_samplers.add(sampler)
            return self._make_loader(sampler, factory)

        if not sources:
            return []
        if self.config.eval_loaders == "per_source":
            return {each.name: make_loader(each.name) for each in sources.values()}
        return make_loader(None)

    def check_loader(self, sampler: EvaluationSampler, state: Mapping[str, Any]) -> None:
        """Raise unless a sampler has the rows that a state's run held out, with its classes."""
        other, role = self.for_checkpoint(state), sampler.plan.role
        other._check_held_out(role)
        if other.mixture is self.mixture:
            return
        own, theirs = (_describe_evaluation(each.mixture, role) for each in (self, other))
        if own != theirs:
            raise SamplingError(
                f"The checkpoint held out other {role} rows than this loader has, or numbered its "
                "classes otherwise. Pass the module as datamodule=, which uses the checkpoint's."
            )

    def _check_held_out(self, role: str) -> None:
        """Raise if the run of a loaded state may have trained on a role's rows."""
        if self._loaded is None:
            return
        refusals = find_refusals(self._loaded, self.mixture)
        if message := refusals.get(role) or refusals.get("classes"):
            raise SamplingError(message)
        mixture = self.mixture
        for use in chain.from_iterable(mixture.uses.values()):
            if count := len(use.recalled[role].lost) if role in use.recalled else 0:
                warn(
                    f"{use.source.where}: {count:,} {role} rows of the checkpoint have been "
                    f"removed or edited, and {len(use.rows[role]):,} are evaluated."
                )
        if self.run:
            return  # A resume reports the other changes as a mismatch.
        moved = find_moved_classes(mixture.saved.classes, mixture.record.classes)
        if moved and self.config.on_mismatch == "error":
            raise SamplingError(
                f"classes: gives {join_names(moved, 5)} other numbers than the checkpoint did. "
                "Remove it to use the checkpoint's, or set on_mismatch: continue to use these."
            )
        for recall in mixture.recalls.values():
            if role in recall.overridden:
                warn(f"{recall.overridden[role]}. The rows that the checkpoint held out are used.")

    def _make_evaluation_plan(self, purpose: str, source: str | None) -> EvaluationPlan:
        """Return the plan for `val`, `test` or `predict`, over one source or all."""
        role, sources = self._find_evaluation_sources(purpose)
        sources = {n: each for n, each in sources.items() if source in (None, each.name)}
        # Validation is interleaved, so that a sanity check or a limit sees every source.
        return EvaluationPlan(role, sources, self.config.batching == "per_source", purpose == "val")

    def _find_evaluation_sources(self, purpose: str) -> tuple[str, Mapping[int, Source]]:
        """Return the role whose rows serve a purpose, and the sources of those rows."""
        configs = self.config.sources
        if purpose != "predict" or any(each.predict_split is not None for each in configs.values()):
            return purpose, self.mixture.sources(purpose)
        if test_sources := self.mixture.sources("test"):
            return "test", test_sources
        val_sources = self.mixture.sources("val").items()
        return "val", {n: each for n, each in val_sources if configs[each.parent].split is None}

    def _make_loader(self, sampler: StepSampler, factory: LoaderFactory) -> SamplingLoader:
        reader = BatchReader(self.mixture, sampler.plan, self._columns.shared(sampler.plan.role))
        return factory(reader, sampler, self._latest_origin)

    # Reports

    @property
    def origin(self) -> Origin:
        return self._latest_origin.get()

    def weights(self, position: Position) -> dict[str, float]:
        """Return each training source's share of the batches that follow a position."""
        return shares_at(self.plan, position.cursor)

    def lookup(self, position: Position) -> Lookup:
        # Under `overfit_batches`, a run has a plan of its own.
        return Lookup(self.run.plan if self.run else self.plan, position)

    def origin_of(self, position: Position, batches: list[FoundBatch]) -> Origin:
        """Return the joined origin of some global batches of the run that stands at a position."""
        lookup = self.lookup(position)
        return join_origins(
            [origin_of(task, {}, sources) for task, sources in map(lookup.task, batches)]
        )

    def rows_of(self, position: Position, batch: FoundBatch) -> list[dict[str, Any]]:
        """Return the rows of a global batch with excerpts, as the preview command shows them."""
        return list_step_rows(self.lookup(position), batch, self.mixture)

    def preview(
        self,
        layout: Layout,
        epoch: int,
        position: Position,
        length: RunLength,
        max_changes: int = 500,
    ) -> Preview:
        self.check_counts(self.plan, layout)
        check_batch_rule(self.plan, layout, position.cursor)
        steering, total_steps = Steering(self.plan, layout), self.mixture.total_steps
        is_running = bool(self.trainer_run and self.trainer_run.is_active)
        try:
            if length.has_end and not is_running:
                steering.place_stages(
                    position.step, lambda where: count_steps(length, steering, position)
                )
            return make_preview(steering, self._columns, epoch, position, length, max_changes)
        finally:
            # Only a run itself fixes the steps that its stages are shares of.
            self.mixture.place_stages(total_steps)

    def show(self, source: str, count: int) -> ShownSamples:
        return show_samples(self.mixture, source, count)


def _count_agreeing_batches(position: Position) -> int:
    """Return within how many batches all ranks have been through a collective of the model's."""
    return 2 * position.timeline.rate[0] + 1


def _describe_evaluation(mixture: Mixture, role: str) -> list[Any]:
    """Return values that differ if two mixtures of one config evaluate other rows or labels."""
    return [
        (
            source.name,
            source.selection.numbers().tobytes(),
            source.postprocess.renumberings,
            source.postprocess.early_renumberings,
        )
        for source in mixture.sources(role).values()
        if isinstance(source, SizedSource)
    ]
