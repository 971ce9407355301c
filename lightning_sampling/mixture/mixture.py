"""Open all sources of a config, and work out how many samples each gives."""

import copy
import json
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from fractions import Fraction
from functools import cached_property
from itertools import chain, compress
from typing import Any

import numpy as np

from lightning_sampling.config.datasets import measure_lengths
from lightning_sampling.config.lm import LanguageModelConfig
from lightning_sampling.config.module import Config, check_row_weights
from lightning_sampling.config.schedule import StageConfig, place_stages
from lightning_sampling.errors import SamplingError, warn
from lightning_sampling.lm.tokenizer import open_tokenizer
from lightning_sampling.mixture.batch_rule import BatchRule
from lightning_sampling.mixture.builder import SourceBuilder
from lightning_sampling.mixture.given_weights import GivenWeights
from lightning_sampling.mixture.numbering import ClassNumbering
from lightning_sampling.mixture.on_demand import OnDemandBuilder, block_view_of
from lightning_sampling.mixture.opening import open_sources
from lightning_sampling.mixture.partitions import partition_shares
from lightning_sampling.mixture.record import DataRecord
from lightning_sampling.mixture.recording import make_record
from lightning_sampling.mixture.row_weights import RowWeights, read_configured_weights
from lightning_sampling.mixture.sample_lengths import PastSamples, SampleLengths
from lightning_sampling.mixture.token_counts import convert_token_counts
from lightning_sampling.mixture.used_split import UsedSplit
from lightning_sampling.on_demand.windows import describe_windows
from lightning_sampling.order.counts import Counts
from lightning_sampling.order.integers import Ints, make_key
from lightning_sampling.order.log import pack_ascending
from lightning_sampling.order.schedule import Schedule
from lightning_sampling.order.shuffles import RowOrder
from lightning_sampling.order.spec import MixtureSpec
from lightning_sampling.sources.bad_rows import BadRowLog
from lightning_sampling.sources.executor import LazyExecutor
from lightning_sampling.sources.functions import resolve
from lightning_sampling.sources.preprocessing import Passes
from lightning_sampling.sources.sized import SizedSource
from lightning_sampling.sources.source import Source
from lightning_sampling.streams.source import streams_among


class Mixture:
    """The open sources, numbered in the order of their names. Partitions replace their parent."""

    def __init__(
        self,
        config: Config,
        bad_row_logs: Mapping[str, BadRowLog],
        saved: DataRecord,
        given_weights: GivenWeights,
        past: PastSamples,
    ) -> None:
        """Open the sources.

        Args:
            bad_row_logs: The bad rows that were met while the sources were open before.
            saved: What a checkpoint remembers of the data, which is nothing in a fresh run.
            past: That checkpoint's samples, after which counts in tokens go on.
        """
        self.config, self.saved, self.given_weights = config, saved, given_weights
        self.given_config = config
        """The config as it was written, before its tokens and shares of steps were converted."""
        self.total_steps: int | None = None
        """The optimizer steps of the run, once a stage at a share of them has been placed."""
        self.kept_steps: Mapping[str, int] = {}
        """The steps of the stages at a share that began before the run was repacked, by share."""
        self.remainders: dict[int, Ints] = {}
        """The samples with which repacked sources finish a pass, by key. A resume adds these."""
        keys = "collate_fn", "eval_collate_fn"
        collate_fns = {key: resolve(getattr(config, key), key) for key in keys}
        self.tokenizer = open_tokenizer(config.lm) if config.lm else None
        with closing(LazyExecutor(config.executor)) as lazy_executor:
            builders, passes, heads = [], Passes(), dict[str, str]()
            for name, source in config.sources.items():
                commits = saved.sources[name].commits if name in saved.sources else {}
                source = replace(source, commits=commits, heads=heads)
                kind = OnDemandBuilder if source.on_demand else SourceBuilder
                log = bad_row_logs.get(name) or BadRowLog(source.max_bad_rows)
                builders.append(
                    kind(source, config, self.tokenizer, collate_fns, lazy_executor, log, passes)
                )
            by_name, self.uses = open_sources(builders, config, saved)
        self._object_lengths = {n: measure_lengths(s.dataset) for n, s in config.sources.items()}
        self.work = [step for builder in builders for step in builder.runner.take_steps()]
        """The steps of preparation that ran, or were found in the cache."""
        self.names = sorted(by_name)
        self.opened = {name: by_name[name] for name in self.names}
        for opened in by_name.values():
            for own in opened.sources.values():
                own.groups = opened.config.groups
                own.object_lengths = self._object_lengths[opened.config.name]
        self.bad_row_logs = {opened.config.name: opened.bad_row_log for opened in by_name.values()}
        """The logs by source. Loading a state adds those of sources that the config has lost."""
        self._configured_weights: dict[str, RowWeights | None] = {}
        for uses in self.uses.values():
            if uses[0].is_trained:
                self._weigh_rows(uses[0])
        self.batch_rule = BatchRule(config, self.uses, self.names) if config.batch_rule else None
        self.recalls = {name: uses[0].recall for name, uses in self.uses.items()}
        # A split by itself has nothing to agree with, and asking it may take a request.
        must_agree = sum(map(len, self.uses.values())) > 1 or config.classes or saved.classes
        self.notes = self.numbering.notes if must_agree else []
        self.config, self.sample_lengths = self.convert_token_counts(past)

    def convert_token_counts(self, past: PastSamples) -> tuple[Config, SampleLengths]:
        """Return the config with counts in samples, and the run's lengths if it counts tokens."""
        if not self.given_config.counts_in_tokens:
            return self.given_config, SampleLengths()
        return convert_token_counts(self.given_config, self._make_counts, self._mean_tokens, past)

    def _weigh_rows(self, use: UsedSplit) -> None:
        """Give the sources of a training split the order of its row weights, if it has any."""
        configured = self._configured_weights[use.source.name] = read_configured_weights(use)
        weights, self.given_weights = self.given_weights.choose(use, configured)
        if weights is None:
            return
        check_row_weights(f"{use.source.where}'s row weights", use.source, self.config)
        for source in use.sources["train"]:
            assert isinstance(source, SizedSource)
            if source.size:
                source.row_order = weights.order_for(source)

    def find_row_order(self, source: Source, digest: str | None) -> RowOrder | None:
        """Return the order that a source has or had under a digest, if that is still known."""
        if digest is None or not isinstance(source, SizedSource):
            return None
        if source.row_order and source.row_order.digest == digest:
            return source.row_order
        weights = self._configured_weights.get(source.parent)
        if digest in self.given_weights.packed:
            weights = self.given_weights.unpack(digest)
        return weights.order_for(source) if weights and weights.digest == digest else None

    @property
    def has_resized_objects(self) -> bool:
        """Whether a dataset object has another length than when it was opened."""
        pairs = self._object_lengths.items()
        return any(measure_lengths(self.config.sources[n].dataset) != then for n, then in pairs)

    @cached_property
    def partitions(self) -> dict[str, list[str]]:
        """The names of the partitions of each source that has any."""
        found: dict[str, list[str]] = {}
        for name, opened in self.opened.items():
            if name != opened.config.name:
                found.setdefault(opened.config.name, []).append(name)
        return found

    @cached_property
    def numbering(self) -> ClassNumbering:
        """The numbering of the classes that splits and sources share."""
        uses = [] if self.config.lm else list(chain.from_iterable(self.uses.values()))
        return ClassNumbering(uses, self.config.classes or {}, self.saved)

    @cached_property
    def record(self) -> DataRecord:
        """What a checkpoint is to remember of the data. Making it reads rows."""
        return make_record(self.uses, self.numbering.by_key, self.saved)

    @cached_property
    def counts(self) -> Counts:
        """The samples of each source in each stage. Only training needs them."""
        return self._count()

    @cached_property
    def trainable(self) -> dict[int, Source]:
        """The training sources that a weight can draw on, by number."""
        return {
            number: opened.sources["train"]
            for number, opened in enumerate(self.opened.values())
            if not opened.config.is_off and opened.training_samples != 0
        }

    @cached_property
    def has_divided_streams(self) -> bool:
        """Whether `stream_layout` applies to any source."""
        streams = streams_among(self.trainable.values()).values()
        return any(not source.stream.self_sharding for source in streams)

    @cached_property
    def exclusions(self) -> dict[str, str]:
        """The excluded rows of each source that has any, packed as a timeline keeps them.

        A source that finds duplicates as it draws has another entry, under `duplicates_entry`, with
        a digest of what it compares its rows with.
        """
        exclusions = {}
        for source in self.trainable.values():
            if len(source.excluded):
                exclusions[source.name] = pack_ascending(source.excluded)
            if source.held_out:
                exclusions[duplicates_entry(source)] = source.held_out.checksum
        return exclusions

    @cached_property
    def digests_of_lengths(self) -> tuple[tuple[str, str], ...]:
        """For each source of the config, a digest of what its samples are put in batches by."""
        digests: dict[str, list[str]] = {}
        for number, source in self.trainable.items():
            own = digests.setdefault(source.parent, [])
            own.append(source.lengths.digest if source.lengths else "")
            if self.batch_rule:
                own.append(self.batch_rule.digest_of(number))
        return tuple(
            (name, f"{make_key(*of_partitions):x}") for name, of_partitions in digests.items()
        )

    @cached_property
    def spec(self) -> MixtureSpec:
        """All that the order takes from the config and its sources."""
        return self.counts.make_spec(self._identities)

    @cached_property
    def renamed(self) -> dict[str, str]:
        """The name in the checkpoint of each source or partition that has another one now."""
        renamed = {}
        for source in self.trainable.values():
            before = self.recalls[source.parent].saved_name
            if before and before != source.parent:
                renamed[source.name] = before + source.name.removeprefix(source.parent)
        return renamed

    @cached_property
    def _identities(self) -> dict[str, dict[str, Any]]:
        identities = {}
        for source in self.trainable.values():
            seed_name = self.uses[source.parent][0].builder.seed_name_of(source.name)
            identities[source.name] = {
                "identity": identify_source(
                    self.signature(source), self.settings, source.is_seeded
                ),
                "subsets": None if source.row_order else source.subsets,
                "seed_name": None if seed_name == source.name else seed_name,
                "row_order": source.row_order.digest if source.row_order else None,
            }
        return identities

    @cached_property
    def _drawn(self) -> set[str]:
        """The names of the sources that some stage of the config draws on."""
        schedule = Schedule(self.spec)
        is_drawn = np.any([schedule.epoch_counts(era) for era in schedule.boundary_epochs], axis=0)
        return set(compress(self.spec.sources, is_drawn))

    @property
    def settings(self) -> dict[str, Any]:
        """The module's options that may decide what a source's samples are."""
        config, keys = self.config, ("max_length", "packing", "overflow")
        options = config.lm and self.saved.restore_release_rules(config.lm)
        lm = options and {key: getattr(options, key) for key in keys}
        return {"seed": config.seed, "shuffle": config.shuffle, "lm": lm}

    def signature(self, source: Source) -> dict[str, Any]:
        """Return the plain values on which a source's order depends."""
        opened = self.opened[source.name]
        signature = source.signature(opened.loaded_rows)
        if own_lm := opened.lm and self._describe_own_lm(opened.lm):
            signature = signature | {"lm": own_lm}
        # Data may change and keep its sizes, and a sample's number then means another sample.
        return signature | {"revision": opened.revision} if opened.revision else signature

    def _describe_own_lm(self, lm: LanguageModelConfig) -> dict[str, Any]:
        """Return those options of a source that decide its samples, and that `settings` lacks."""
        usual = {"train_on": "all", "prompts_only": False, "cuts_masked_rows": False}
        usual |= self.settings["lm"]
        return {key: getattr(lm, key) for key in usual if getattr(lm, key) != usual[key]}

    def place_stages(self, total_steps: int | None) -> None:
        """Give each stage at a share of the optimizer steps its step. None undoes that."""
        stages = place_stages(self.config.step_stages, total_steps, self.kept_steps)
        self.config, self.total_steps = replace(self.config, step_stages=stages), total_steps

    def with_schedule(self, schedule: tuple[StageConfig, ...]) -> "Mixture":
        """Return a mixture of the same open sources under another schedule."""
        other = copy.copy(self)
        for derived in ("counts", "spec", "_drawn"):
            vars(other).pop(derived, None)
        other.config = replace(self.config, schedule=schedule)
        other.counts = other._count()
        return other

    def sources(self, role: str) -> dict[int, Source]:
        """Return the sources that give samples to a role, by number."""
        numbered = enumerate(opened.sources.get(role) for opened in self.opened.values())
        if role != "train":
            return {number: source for number, source in numbered if source and source.size}
        return {
            number: source for number, source in numbered if source and source.name in self._drawn
        }

    def tokens_per_sample(self, name: str) -> dict[str, Fraction] | None:
        """Return the mean `tokens` and `trained_tokens` of a training sample, if they are known."""
        source = self.opened[name].sources.get("train")
        stats = (source.estimate_stats() or source.stats) if source else None
        if isinstance(source, SizedSource):
            stats = source.weighted_stats or stats
        if not (stats and stats["rows"]):
            return None
        totals = {"tokens": stats["kept_tokens"], "trained_tokens": stats["trained_tokens"]}
        return {unit: Fraction(total, stats["rows"]) for unit, total in totals.items()}

    def _count(self) -> Counts:
        """Work out the samples of each source in each stage, with any notes and problems."""
        for message in filter(None, (uses[0].training_error for uses in self.uses.values())):
            raise SamplingError(message)
        counts = self._make_counts(self.config)
        for number, source in self.trainable.items():
            if view := block_view_of(source):
                most = max(int(stage.counts[number]) for stage in counts.stages)
                note, warnings = describe_windows(source.where, view, most, self.config.shuffle)
                counts.notes += [note, *warnings]
                for message in warnings:
                    warn(message)
        for uses in self.uses.values():
            counts.problems += uses[0].builder.problems
        return counts

    def _make_counts(self, config: Config) -> Counts:
        sizes = {name: opened.training_samples for name, opened in self.opened.items()}
        partitions = {
            parent: partition_shares(
                config.sources[parent], {n: sizes[n] or 0 for n in of}, self.sample_size
            )
            for parent, of in self.partitions.items()
        }
        return Counts(config, sizes, self.sample_size, partitions)

    def _mean_tokens(self, name: str) -> Fraction:
        """Return the mean tokens in a drawn sample of a source or of a partition."""
        if partitions := self.partitions.get(name):
            sizes = {each: self.opened[each].training_samples or 0 for each in partitions}
            shares = partition_shares(self.config.sources[name], sizes, self.sample_size)
            samples = {n: share / self.sample_size(n) for n, share in shares.items() if share}
            tokens = sum(share * self._mean_tokens(n) for n, share in samples.items())
            return Fraction(tokens) / (sum(samples.values()) or 1) or Fraction(1)
        if self.opened[name].config.self_sharding:
            raise SamplingError(
                f"{self.given_config.counts_in_tokens[0]}: is in tokens, and under self_sharding "
                f"no reader sees how long all samples of sources.{name} are. Give it in samples."
            )
        # A source with no rows gets its own error from the counts.
        return (self.tokens_per_sample(name) or {}).get("tokens") or Fraction(1)

    def sample_size(self, name: str) -> Fraction:
        """Return the size of a source's mean sample, in the unit of `weigh_by`.

        A group gives 1, since the order keeps its weight in that unit.
        """
        if self.config.weigh_by == "samples" or name in self.config.groups:
            return Fraction(1)
        if self.opened[name].config.self_sharding:
            raise SamplingError(
                f"weigh_by: {self.config.weigh_by!r} needs the length of sources.{name}'s samples, "
                "and under self_sharding no reader sees all of them. Weigh by samples."
            )
        means = self.tokens_per_sample(name)
        # A source with no rows gets its own error from the counts.
        return (means and means[self.config.weigh_by]) or Fraction(1)


def duplicates_entry(source: Source) -> str:
    """Return the key in `Mixture.exclusions` for the duplicates that a source finds as it draws."""
    return f"{source.name} (duplicates)"


def identify_source(
    signature: Mapping[str, Any], settings: Mapping[str, Any], is_seeded: bool
) -> str:
    """Return a digest that changes when a source's samples do. `settings` are a mixture's."""
    seeding = (settings["seed"], settings["shuffle"]) if is_seeded else ()
    return f"{make_key(json.dumps([signature, settings['lm'], *seeding], sort_keys=True)):x}"
