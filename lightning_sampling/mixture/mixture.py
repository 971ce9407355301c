"""Open all sources of a config, and work out how many samples each gives."""

import copy
import json
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from fractions import Fraction
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np

from lightning_sampling.cache.shards import PreparationStep
from lightning_sampling.config.module import Config
from lightning_sampling.config.schedule import StageConfig
from lightning_sampling.errors import SamplingError, warn
from lightning_sampling.lm.tokenizer import open_tokenizer
from lightning_sampling.mixture.builder import SourceBuilder
from lightning_sampling.mixture.numbering import ClassNumbering
from lightning_sampling.mixture.on_demand import OnDemandBuilder, settle_mapped_types
from lightning_sampling.mixture.opening import OpenSource, open_source, warn_of_leaks
from lightning_sampling.mixture.partitions import partition_shares
from lightning_sampling.on_demand.view import BlockView
from lightning_sampling.on_demand.windows import describe_windows, share_block_cache
from lightning_sampling.order.counts import Counts
from lightning_sampling.order.integers import make_key
from lightning_sampling.order.log import pack_ascending
from lightning_sampling.order.schedule import Schedule
from lightning_sampling.order.spec import MixtureSpec
from lightning_sampling.sources.bad_rows import BadRowLog
from lightning_sampling.sources.executor import LazyExecutor
from lightning_sampling.sources.functions import resolve
from lightning_sampling.sources.sized import SizedSource
from lightning_sampling.sources.source import Source

MOST_WARNINGS = 12
"""At most this many warnings are shown, since each stage or partition may have one. The preview
holds them all."""


class Mixture:
    """The open sources, numbered in the order of their names. Partitions replace their parent."""

    def __init__(self, config: Config, bad_row_logs: Mapping[str, BadRowLog] = {}) -> None:
        """`bad_row_logs` hold the bad rows that were met while the sources were open before."""
        self.config = config
        keys = "collate_fn", "eval_collate_fn"
        collate_fns = {key: resolve(getattr(config, key), key) for key in keys}
        self.tokenizer = open_tokenizer(config.lm) if config.lm else None
        by_name, uses = dict[str, OpenSource](), []
        self.work: list[PreparationStep] = []
        """The steps of preparation that ran, or were found in the cache."""
        with closing(LazyExecutor(config.executor)) as lazy_executor:
            for source in config.sources.values():
                kind = OnDemandBuilder if source.on_demand else SourceBuilder
                log = bad_row_logs.get(source.name) or BadRowLog(source.max_bad_rows)
                builder = kind(source, config, self.tokenizer, collate_fns, lazy_executor, log)
                made, used = open_source(builder)
                for name in made:
                    if name in by_name or (name != source.name and name in config.sources):
                        raise SamplingError(
                            f"{source.where}.partition_by: makes a source {name}, and there is one "
                            "of that name. Rename it."
                        )
                by_name |= made
                uses += used
                self.work += builder.runner.take_steps()
        self.names = sorted(by_name)
        self.opened = {name: by_name[name] for name in self.names}
        self.bad_row_logs = {opened.config.name: opened.bad_row_log for opened in by_name.values()}
        """The logs by source. Loading a state adds those of sources that the config has lost."""
        trained = [name for name, opened in by_name.items() if not opened.config.is_off]
        block_views = {
            name: list(filter(None, map(_block_view_of, opened.sources.values())))
            for name, opened in by_name.items()
            if opened.config.on_demand
        }
        share_block_cache(block_views, trained, config.cache_limit)
        for use in uses:
            settle_mapped_types(use)
        self.notes, self._splits_to_number = warn_of_leaks(uses), [] if config.lm else uses
        # A split by itself has nothing to agree with, and asking it may take a request.
        if len(self._splits_to_number) > 1:
            self.notes += self.numbering.notes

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
        uses, self._splits_to_number = self._splits_to_number, []
        return ClassNumbering(uses)

    @cached_property
    def counts(self) -> Counts:
        """The samples of each source in each stage. Only training needs them."""
        counts = self._count()
        for message in list(dict.fromkeys(counts.warnings))[:MOST_WARNINGS]:
            warn(message)
        return counts

    @cached_property
    def trainable(self) -> dict[int, Source]:
        """The training sources that a weight can draw on, by number."""
        return {
            number: opened.sources["train"]
            for number, opened in enumerate(self.opened.values())
            if not opened.config.is_off and opened.training_samples != 0
        }

    @cached_property
    def exclusions(self) -> dict[str, str]:
        """The excluded rows of each source that has any, packed as a timeline keeps them."""
        excluding = (source for source in self.trainable.values() if len(source.excluded))
        return {source.name: pack_ascending(source.excluded) for source in excluding}

    @cached_property
    def digests_of_lengths(self) -> tuple[tuple[str, str], ...]:
        """A digest of the training samples' lengths for each source of the config."""
        digests: dict[str, list[str]] = {}
        for source in self.trainable.values():
            digests.setdefault(source.parent, []).append(
                source.lengths.digest if source.lengths else ""
            )
        return tuple(
            (name, f"{make_key(*of_partitions):x}") for name, of_partitions in digests.items()
        )

    @cached_property
    def spec(self) -> MixtureSpec:
        """All that the order takes from the config and its sources."""
        return self.counts.make_spec(self._identities)

    @cached_property
    def _identities(self) -> dict[str, tuple[str, Any]]:
        return {
            source.name: (
                identify_source(source, self.signature(source), self.settings),
                source.subsets,
            )
            for source in self.trainable.values()
        }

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
        lm = config.lm and {key: getattr(config.lm, key) for key in keys}
        return {"seed": config.seed, "shuffle": config.shuffle, "lm": lm}

    def signature(self, source: Source) -> dict[str, Any]:
        """Return the plain values on which a source's order depends."""
        return source.signature(self.opened[source.name].loaded_rows)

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
        if not (stats and stats["rows"]):
            return None
        totals = {"tokens": stats["kept_tokens"], "trained_tokens": stats["trained_tokens"]}
        return {unit: Fraction(total, stats["rows"]) for unit, total in totals.items()}

    def _count(self) -> Counts:
        """Work out the samples of each source in each stage, with any notes and warnings."""
        sizes = {name: opened.training_samples for name, opened in self.opened.items()}
        partitions = {
            parent: partition_shares(
                self.config.sources[parent], {n: sizes[n] or 0 for n in of}, self.sample_size
            )
            for parent, of in self.partitions.items()
        }
        counts = Counts(self.config, sizes, self.sample_size, partitions)
        for number, source in self.trainable.items():
            if view := _block_view_of(source):
                most = max(int(stage.counts[number]) for stage in counts.stages)
                note, warnings = describe_windows(source.where, view, most, self.config.shuffle)
                counts.notes.append(note)
                counts.warnings += warnings
        return counts

    def sample_size(self, name: str) -> Fraction:
        """Return the size of a source's mean sample, in the unit of `weigh_by`."""
        if self.config.weigh_by == "samples":
            return Fraction(1)
        if self.opened[name].config.self_sharding:
            raise SamplingError(
                f"weigh_by: {self.config.weigh_by!r} needs the length of sources.{name}'s samples, "
                "and under self_sharding no reader sees all of them. Weigh by samples."
            )
        means = self.tokens_per_sample(name)
        # A source with no rows gets its own error from the counts.
        return (means and means[self.config.weigh_by]) or Fraction(1)


def _block_view_of(source: Source) -> BlockView | None:
    """Return a source's view if the source is read on demand."""
    view = source.view if isinstance(source, SizedSource) else None
    return view if isinstance(view, BlockView) else None


def identify_source(
    source: Source, signature: Mapping[str, Any], settings: Mapping[str, Any]
) -> str:
    """Return a digest that changes when a source's samples do. `settings` are a mixture's."""
    seeding = (settings["seed"], settings["shuffle"]) if source.is_seeded else ()
    return f"{make_key(json.dumps([signature, settings['lm'], *seeding], sort_keys=True)):x}"
