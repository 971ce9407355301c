"""Apply one source's options to the rows of its splits, and make `Source` objects of the result.

Rows go through these steps, each of which narrows a `Selection`:

    select_parsed -> `limit` -> preprocess -> the hold-outs -> make_sources
"""

import copy
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from lightning_sampling.cache.failures import BadRow, Failure
from lightning_sampling.cache.rows import Rows
from lightning_sampling.config.lm import LanguageModelConfig
from lightning_sampling.config.module import Config
from lightning_sampling.config.source import TRANSFORMS, SourceConfig
from lightning_sampling.errors import SamplingError, join_names
from lightning_sampling.files.formats.tokens import TokenFiles
from lightning_sampling.lm.encoder import Encoder
from lightning_sampling.lm.forms import FormReader
from lightning_sampling.lm.kept import KeptColumns
from lightning_sampling.lm.packed import WindowPacker, nothing_to_train, pack
from lightning_sampling.lm.row_warnings import RowWarningLog
from lightning_sampling.lm.tokenized import SplitTokenizer
from lightning_sampling.lm.tokenizer import Tokenizer
from lightning_sampling.mixture.exclusions import excluded_rows, excluded_stream_rows
from lightning_sampling.mixture.partitions import split_into_partitions
from lightning_sampling.order.integers import Ints, ints, make_key
from lightning_sampling.sources.bad_rows import BadRowLog, BadRows
from lightning_sampling.sources.batch_types import (
    find_number_columns_with_nulls,
    template_of_values,
)
from lightning_sampling.sources.executor import LazyExecutor
from lightning_sampling.sources.file_names import FileNames
from lightning_sampling.sources.functions import Function, resolve
from lightning_sampling.sources.key_column import KeyColumn
from lightning_sampling.sources.payload import label_option
from lightning_sampling.sources.pipeline import RowPipeline
from lightning_sampling.sources.postprocess import Postprocess
from lightning_sampling.sources.preprocessing import Passes, preprocess_cached
from lightning_sampling.sources.random_rows import find_random_row
from lightning_sampling.sources.randomness import fork_generators
from lightning_sampling.sources.runner import SourceRunner
from lightning_sampling.sources.selection import Selection
from lightning_sampling.sources.sized import SizedSource
from lightning_sampling.sources.source import Source
from lightning_sampling.sources.views import RowView
from lightning_sampling.streams.shards import Shard
from lightning_sampling.streams.source import StreamedSource
from lightning_sampling.streams.stream import Stream

_SMALLEST_PACKING_WINDOW = 256
"""A stream packs at least this many rows together. The order depends on it."""
_ROWS_TO_ESTIMATE = 20_000
"""A mean of this many lengths is within 2%, for lengths that spread about as far as their mean."""


class SourceBuilder:
    """Holds one source's functions and its log of bad rows while its splits are opened."""

    def __init__(
        self,
        source: SourceConfig,
        config: Config,
        tokenizer: Tokenizer | None,
        collate_fns: Mapping[str, Function | None],
        lazy_executor: LazyExecutor,
        log: BadRowLog,
        passes: Passes,
    ) -> None:
        self.source, self.config, self._tokenizer = source, config, tokenizer
        self.pipeline, self._passes = RowPipeline.of(source, config.split_seed), passes
        objects = source.objects | {"lm.tokenizer": config.lm and config.lm.tokenizer}
        titles = {option: label_option(option, value) for option, value in objects.items()}
        self.runner = SourceRunner(lazy_executor, source.num_proc, titles)
        self.seed_name = source.name
        """The name that seeds the choice of rows. A renamed source keeps that of its checkpoint."""
        self.keeps_release_rules = False
        """Whether the run began on an earlier release, whose choice of rows it must go on with."""
        self.lm = config.lm_of(source)
        """The options of `lm` as they hold for this source."""
        self._template: Any = None
        self.unused = Counter[str]()
        """How many rows are neither trained on nor evaluated, by reason."""
        self.problems: list[str] = []
        """Messages about rows that would never be trained on, with which no run may start."""
        self.bad_rows = BadRows(log, "")
        self._warn_of = RowWarningLog(source.where)
        options = dict.fromkeys(chain(*TRANSFORMS.values()))
        given = {key: resolve(getattr(source, key), f"{source.where}.{key}") for key in options}
        own = resolve(source.collate_fn, f"{source.where}.collate_fn")
        collate_fns = {**collate_fns, "collate_fn": own or collate_fns["collate_fn"]}
        # Under `lm` the fields are picked before tokenizing.
        fields = None if config.lm else source.fields
        self.postprocesses: dict[str, Postprocess] = {}
        for role, keys in TRANSFORMS.items():
            transforms = {key: function for key in keys if (function := given[key])}
            has_own = role != "train" and collate_fns["eval_collate_fn"]
            option = "eval_collate_fn" if has_own else "collate_fn"
            self.postprocesses[role] = Postprocess(transforms, fields, collate_fns[option], option)

    @property
    def collates_rows(self) -> bool:
        """Whether some role's rows reach the default collation, which needs one type a column."""
        has_plain_role = not all(each.has_functions for each in self.postprocesses.values())
        return has_plain_role and not self.config.lm

    @property
    def keeps_columns(self) -> bool:
        """Whether some columns reach a language model's batch, and so need one type each."""
        return bool(self.lm and (self.lm.keep or self.lm.keep_per_token))

    def settle_types(self, template: Any, null_columns: Sequence[str]) -> None:
        """Have the sources that are made from now on give their rows the types of a template."""
        if self.lm:
            self._template = template
            return
        self.postprocesses = {
            role: each.with_types(template, null_columns)
            for role, each in self.postprocesses.items()
        }

    def name_files(self, file_names: FileNames) -> None:
        """Have the sources that are made from now on give `fields` these names as `__file__`."""
        self.postprocesses = {
            role: replace(each, file_names=file_names) for role, each in self.postprocesses.items()
        }

    def template_after_map(self, mapped: Sequence[Any], uniform_rows: Sequence[Any]) -> Any:
        """Return the template of what `map` gives, going by some of its results.

        Those may all come from rows with 7 in a column that has 2.5 further on. So `uniform_rows`,
        which are as loaded but have a float throughout such a column, are mapped too.
        """
        examples = list(mapped)
        for row in uniform_rows:
            # The function was not written for this row, and need not take it.
            with fork_generators(0), suppress(SamplingError):
                examples.append(self.pipeline.map_alone(row))
        return template_of_values(examples)

    def find_null_results(
        self, results: Sequence[Any], rows: Sequence[Any], null_columns: Sequence[str]
    ) -> list[str]:
        """Return the columns of numbers that have nulls after `filter` and `map`.

        `results` are some first rows after both. The nulls may all come later, so each column that
        has any as loaded is made null in some loaded `rows`, to see if the functions let it be.
        """
        found = find_number_columns_with_nulls(results)
        for column in (column for column in null_columns if column not in found):
            probes = [row | {column: None} for row in rows]
            kept = []
            # The functions were not written for these rows, and need not take them.
            with fork_generators(0), suppress(SamplingError):
                kept = [each for each in self.pipeline.run(probes, [0] * len(probes)) if each]
            results = [*results, *(each.value for each in kept if not isinstance(each, BadRow))]
        return find_number_columns_with_nulls(results)

    def for_split(self, name: str) -> "SourceBuilder":
        """Return a builder that logs bad rows under a split's name, and shares all else."""
        builder = copy.copy(self)
        builder.bad_rows = self.bad_rows._replace(split=name)
        return builder

    def key(self, purpose: str) -> int:
        """Return the seed for one random choice of rows, which only `split_seed` changes."""
        return make_key(self.config.split_seed, purpose, self.seed_name)

    def choose(
        self, rows: Selection, size: int | None, purpose: str
    ) -> tuple[Selection, Selection]:
        """Return at most `size` random rows, and the others."""
        is_spread = purpose != "limit" and not self.keeps_release_rules
        return (rows.spread if is_spread else rows.split)(size, self.key(purpose))

    def cap(self, rows: Selection, size: int | None, option: str) -> Selection:
        """Return at most `size` random rows, and count the others under the option's name."""
        kept, others = self.choose(rows, size, option)
        self.unused[f"rows beyond {option}"] += len(others)
        return kept

    def preprocess(self, rows: Selection) -> Selection:
        """Return the rows after `filter` and `map`."""
        kept, failures = preprocess_cached(self.pipeline, rows, self.runner, self._passes)
        self.leave_out(failures)
        self.unused["rows filtered out"] += len(rows) - len(kept) - len(failures)
        return kept

    def select_parsed(self, rows: Rows, unparsed: Sequence[Failure]) -> Selection:
        """Check a split's rows, and return all but those that could not be parsed."""
        if isinstance(rows, TokenFiles) and not self.source.map:
            rows.check_ids(self._tokenizer.vocabulary if self._tokenizer else None)
        self._refuse_random(rows)
        self.leave_out(unparsed)
        return Selection.whole(self.source.where, rows).without(ints([f.row for f in unparsed]))

    def _refuse_random(self, rows: Rows) -> None:
        """Raise if a dataset's own random augmentation would be frozen in the cache."""
        given = {"map": self.source.map, "filter": self.source.filter, "lm": self.config.lm}
        options = [option for option, value in given.items() if value is not None]
        if options and (row := find_random_row(rows)) is not None:
            raise SamplingError(
                f"{self.source.where}.dataset: gives other values each time that row {row:,} is "
                f"read, and {' and '.join(options)} would cache the outcome of one reading for all "
                "epochs. Move the dataset's random augmentation to transform or train_transform, "
                "which run at each draw."
            )

    def leave_out(self, failures: Sequence[Failure]) -> None:
        """Count rows that failed at setup, or raise if they are too many."""
        self.bad_rows.count_at_setup(failures)
        self.unused["bad rows"] += len(failures)

    def read_exclusions(self, training: Selection, loaded_rows: int) -> Ints:
        """Return the rows that `exclude` names in a sized source."""
        rows = excluded_rows(self.source, loaded_rows)
        count = self.unused["rows excluded"] = len(training.among(rows))
        if 0 < count == len(training):
            raise SamplingError(
                f"{self.source.where}.exclude: names all {count:,} training rows, so none can "
                "replace them. Exclude fewer, or turn the source off with fraction: 0."
            )
        return rows

    def read_stream_exclusions(self, stream: Stream, shards: list[Shard]) -> Ints:
        """Return the rows that `exclude` names among all the shards of a stream's split."""
        if not self.source.exclude:
            return ints([])
        rows = excluded_stream_rows(self.source, [shard.name for shard in shards])
        self.unused["rows excluded"] = len(stream.training_rows_among(rows))
        return rows

    def encoder(self, is_table: bool) -> Encoder:
        """Return the encoder that makes language-model samples of this source's rows."""
        source, lm = self.source, self.lm
        assert lm is not None
        kept = KeptColumns(lm.keep, lm.keep_per_token, source.fields)
        if kept and self._template is not None:
            kept = kept.with_types(self._template)
        forms = FormReader(
            source.as_chat,
            is_table,
            lm.train_on,
            lm.prompts_only,
            kept.keys,
            lm.keeps_release_rules,
        )
        return Encoder(source.where, source.fields, forms, self._tokenizer, kept, lm.allow_dropped)

    def excluding(self, source: Source, rows: Ints) -> Source:
        """Return a training source or partition that excludes these rows."""
        if source.name != source.parent and isinstance(source, SizedSource):
            # The history keeps a list for each partition, so each gets only its own rows.
            rows = source.selection.among(rows)
            # Nothing could replace them, and excluding one row must not end a run.
            if len(rows) == len(source.selection):
                self.unused["rows excluded"] -= len(rows)
                self.unused["rows excluded, with their whole partition"] += len(rows)
                return self._make_plain_source(
                    source.name, replace(source.selection, size=0), "train"
                )
        return source.excluding(rows)

    def without_duplicates(self, source: SizedSource, rows: Ints) -> Source:
        """Return a training source or partition that also excludes these of its rows."""
        excluded = np.union1d(source.excluded, rows)
        if len(source.selection.among(excluded)) < len(source.selection):
            return source.excluding(excluded)
        return self._make_plain_source(source.name, replace(source.selection, size=0), "train")

    def make_sources(
        self, rows: Selection, role: str, is_table: bool, keys: KeyColumn | None = None
    ) -> list[Source]:
        """Return a source for each partition of one role's rows."""
        return self._make_together(rows, {role: rows}, is_table, keys)[role]

    def make_role_sources(
        self,
        all_rows: Selection,
        roles: Mapping[str, Selection],
        is_table: bool,
        keys: KeyColumn | None,
    ) -> dict[str, list[Source]]:
        """Return the sources of each role, whose rows are all among `all_rows`.

        If any are trained on and read at setup, all rows are tokenized together, so that the
        cached tokens serve any choice of held-out rows.
        """
        if self.source.is_off or self.source.on_demand:
            return {
                role: self.make_sources(rows, role, is_table, keys) for role, rows in roles.items()
            }
        return self._make_together(all_rows, roles, is_table, keys)

    def _make_together(
        self,
        all_rows: Selection,
        roles: Mapping[str, Selection],
        is_table: bool,
        keys: KeyColumn | None,
    ) -> dict[str, list[Source]]:
        """Return a source for each partition of each role, packed if there is an `lm`."""
        sources, tokenizing = {}, None
        if self.lm:
            has_spare_rows = sum(map(len, roles.values())) < len(all_rows)
            encoder = self.encoder(is_table)
            tokenizing = SplitTokenizer(
                encoder, self.bad_rows, self.runner, all_rows, has_spare_rows
            )
        for role, rows in roles.items():
            parts = split_into_partitions(self.source.name, rows, keys)
            if tokenizing and len(rows) and not (role == "train" and self.source.is_off):
                sources[role] = self._pack(parts, role, tokenizing, [*roles.values()])
            else:
                sources[role] = [self._make_plain_source(*part, role) for part in parts.items()]
        if tokenizing:
            tokenizing.close()
        return sources

    def seed_name_of(self, name: str) -> str:
        """Return the name that seeds the shuffles of the source, or of one of its partitions."""
        return self.seed_name + name.removeprefix(self.source.name)

    def packing_key(
        self, name: str, lm: LanguageModelConfig, seed: int, shuffles: bool
    ) -> int | None:
        """Return the key that shuffles a source's or a partition's documents before packing."""
        is_shuffled = shuffles and lm.packing != "none"
        return make_key(seed, "pack", self.seed_name_of(name)) if is_shuffled else None

    def _pack(
        self,
        parts: Mapping[str, Selection],
        role: str,
        tokenizing: SplitTokenizer,
        of_all_roles: Sequence[Selection],
    ) -> list[Source]:
        """Return a source of packed samples for each partition of one role's rows."""
        lm, trains = self.lm, role == "train"
        assert lm is not None
        views = {}
        for name, part in parts.items():
            key = self.packing_key(name, lm, self.config.seed, trains and self.config.shuffle)
            views[name] = pack(
                name, part, tokenizing, lm, key, keeps_tail=not trains, of_all_roles=of_all_roles
            )
        stats = sum((view.stats for view in views.values()), Counter[str]())
        if len(empty := [name for name, view in views.items() if not view.size]) < len(views):
            if empty and trains:
                self.problems.append(
                    f"{self.source.where}: {join_names(empty)} have too few tokens for a sample, "
                    "and are never trained on. Join them with map, or use another lm.packing."
                )
        elif trains:
            raise nothing_to_train(self.source.where, stats, lm)
        else:
            raise SamplingError(
                f"{self.source.where}.{role}_split: none of its rows has a token to evaluate. "
                "Check those rows and lm.max_length, or remove the option."
            )
        self._warn_of(stats)
        return [self._make_source(name, view, role) for name, view in views.items()]

    def _make_plain_source(self, name: str, rows: Selection, role: str) -> SizedSource:
        is_uniform = not self.postprocesses[role].has_functions
        return self._make_source(name, RowView(rows, is_uniform=is_uniform), role)

    def _make_source(self, name: str, view: RowView, role: str) -> SizedSource:
        return SizedSource(name, self.source.name, self.postprocesses[role], self.bad_rows, view)

    def find_window(self, lm: LanguageModelConfig) -> int:
        """Return how many rows of the training stream are shuffled and packed together."""
        if lm.packing == "none":
            return self._shuffle_buffer
        # A window's last sequence is not full, so even short documents must fill several.
        return max(self._shuffle_buffer, _SMALLEST_PACKING_WINDOW, lm.max_length // 2)

    def make_stream_source(
        self, stream: Stream, size: int | None, first_row: list[Any], is_table: bool
    ) -> Source:
        """Return the training source of a stream. `first_row` is empty unless setup read one."""
        source, lm = self.source, self.lm
        self._shuffle_buffer = stream.window
        if lm and lm.packing != "none":
            stream, size = replace(stream, window=self.find_window(lm)), None
        if lm:
            encoder = self.encoder(is_table)
            # A row of no known form fails now, and not in a worker. A bad one is counted there.
            keep_going = bool(source.max_bad_rows)
            examples, stats = encoder(first_row, [0] * len(first_row), keep_going=keep_going)
            self._warn_of(stats)
            packer = WindowPacker(encoder, replace(lm, tokenizer=None), self._warn_of)
            if not source.is_off:
                packer.check_overflow(examples)
            stream = replace(stream, packer=packer)
        rows_to_estimate = _ROWS_TO_ESTIMATE if self.config.needs_mean_lengths else 1
        return StreamedSource(
            source.name,
            self.postprocesses["train"],
            self.bad_rows,
            stream,
            size,
            first_row,
            rows_to_estimate,
        )
