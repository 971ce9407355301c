"""Open all sources of a config: a `Source` for each role that each has rows for.

What one source holds out decides what another may train on, so all go through each step together:

1. Open the splits, and match them with a checkpoint's record if there is one.
2. Apply `limit`, `filter` and `map`.
3. Hold out rows, and take them from the training rows of all other splits.
4. Make the sources, which tokenizes and packs.
5. Find the duplicates of held-out rows, and measure the samples for bucketing.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain

from lightning_sampling.config.conditions import Condition
from lightning_sampling.config.lm import LanguageModelConfig
from lightning_sampling.config.module import Config
from lightning_sampling.config.reading import check_reading
from lightning_sampling.config.source import Rule, SourceConfig
from lightning_sampling.errors import SamplingError
from lightning_sampling.lm.encoder import Encoder
from lightning_sampling.mixture.builder import SourceBuilder
from lightning_sampling.mixture.duplicates import drop_duplicates
from lightning_sampling.mixture.evaluated_split import EvaluatedSplit
from lightning_sampling.mixture.groups import GroupSides
from lightning_sampling.mixture.measuring import measure_lengths
from lightning_sampling.mixture.moved_rows import withhold_moved_rows
from lightning_sampling.mixture.nulls import check_stacked_integers, null_notes
from lightning_sampling.mixture.on_demand import give_block_cache, settle_mapped_types
from lightning_sampling.mixture.recall import SourceRecall, recall_sources
from lightning_sampling.mixture.record import EVALUATED_ROLES, DataRecord
from lightning_sampling.mixture.recording import find_revision
from lightning_sampling.mixture.shared_rows import withhold_shared_rows
from lightning_sampling.mixture.split import SizedSplit, Split, StreamedSplit
from lightning_sampling.mixture.split_content import SplitContent
from lightning_sampling.mixture.splits import Splits
from lightning_sampling.mixture.trained_rows import refuse_trained_rows
from lightning_sampling.mixture.training_split import TrainingSplit
from lightning_sampling.mixture.training_stream import TrainingStream
from lightning_sampling.mixture.used_split import UsedSplit
from lightning_sampling.sources.bad_rows import BadRowLog
from lightning_sampling.sources.lengths import LengthMeasurer
from lightning_sampling.sources.sized import SizedSource
from lightning_sampling.sources.source import Source
from lightning_sampling.streams.source import StreamedSource


@dataclass(frozen=True)
class OpenSource:
    """A source of the config, or one of its partitions, after setup.

    The partitions of one source differ only in `sources`.
    """

    config: SourceConfig
    sources: Mapping[str, Source]
    """The source of each role."""
    loaded_rows: int | None
    """The number of rows in the training split as loaded."""
    revision: int
    """How often the training split has changed during the run."""
    unused: Mapping[str, int]
    """How many rows are neither trained on nor evaluated, by reason."""
    notes: list[str]
    lm: LanguageModelConfig | None
    """The options of `lm` as they hold for this source."""
    encoder: Encoder | None
    """The encoder of the training rows, under `lm`."""
    bad_row_log: BadRowLog

    @property
    def training_samples(self) -> int | None:
        """The size on which the counts are based. It is None for a stream of unknown length."""
        if (source := self.sources.get("train")) is None:
            return 0
        return source.row_order.size if source.row_order else source.size

    @property
    def exact_samples(self) -> int | None:
        """The samples in one pass, if known. A stream's length counts rows before its filter."""
        is_stream = isinstance(self.sources.get("train"), StreamedSource)
        return None if is_stream and self.config.filter else self.training_samples


def open_sources(
    builders: Sequence[SourceBuilder], config: Config, saved: DataRecord
) -> tuple[dict[str, OpenSource], dict[str, list[UsedSplit]]]:
    """Return the sources and partitions by name, and the splits that each source uses."""
    openings = {builder.source.name: _Opening(builder) for builder in builders}
    contents = {name: opening.contents for name, opening in openings.items()}
    recalls = recall_sources(saved, config.sources, contents)
    is_training_intact = all(
        recall.matches["split"].has_only_grown for recall in recalls.values() if recall.was_trained
    )
    uses_by_source = {
        name: opening.use_splits(recalls[name], saved, is_training_intact)
        for name, opening in openings.items()
    }
    uses = list(chain.from_iterable(uses_by_source.values()))

    _hold_out(uses)
    withhold_moved_rows(saved, uses)
    refuse_trained_rows(saved, uses)
    withhold_shared_rows(uses)

    for use in uses:
        use.make_sources()
        check_stacked_integers(use)
    give_block_cache(uses, config.cache_limit)
    for use in uses:
        settle_mapped_types(use)
    drop_duplicates(uses)

    by_name: dict[str, OpenSource] = {}
    for name, opening in openings.items():
        for partition, opened in opening.finish(uses_by_source[name]).items():
            is_taken = partition in config.sources or partition in config.groups
            if partition in by_name or (partition != name and is_taken):
                raise SamplingError(
                    f"{opened.config.where}.partition_by: makes a source {partition}, and there is "
                    "one of that name. Rename it."
                )
            by_name[partition] = opened
    return by_name, uses_by_source


def _hold_out(uses: Sequence[UsedSplit]) -> None:
    """Have each training split with a length choose its held-out rows."""
    sides = defaultdict[str, GroupSides](GroupSides)
    divided = [
        (use, sides[str(use.source.hold_out_by)]) for use in uses if isinstance(use, TrainingSplit)
    ]
    for use, own_sides in divided:
        use.keep_recalled_rows(own_sides)
    for named in (use for use in uses if isinstance(use, EvaluatedSplit)):
        named.claim_groups(sides[str(named.source.hold_out_by)])
    # A share must not take any of the rows that a condition asks for.
    for use, own_sides in divided:
        for option in use.source.conditions:
            use.take_rows(option.removesuffix("_split"), own_sides)
    # Test rows go first, so that they stay the same when the validation share is changed.
    for role in EVALUATED_ROLES:
        for use, own_sides in divided:
            use.take_rows(role, own_sides)
    for use, own_sides in divided:
        use.finish(own_sides)


class _Opening:
    """One source of the config while it is opened. The constructor opens its splits."""

    def __init__(self, builder: SourceBuilder) -> None:
        source, self._builder = builder.source, builder
        splits = self._splits = Splits(source, builder.config, builder.runner)
        wanted = {role: held for role in EVALUATED_ROLES if (held := splits.hold_out(role))}
        if source.predict_split is not None:
            wanted["predict"] = source.predict_split
        if source.split is None and not wanted:
            wanted = {"val": splits.default_split("validation")}
        rules = {role: held for role, held in wanted.items() if not isinstance(held, str)}
        by_order = sorted(rules, key=lambda role: not isinstance(rules[role], Condition))
        self._rules: dict[str, Rule] = {role: rules[role] for role in by_order}
        self._names: dict[str, str] = {}
        self.contents: dict[str, SplitContent] = {}
        """The open splits, by the option that names each."""

        if source.split is not None or rules:
            self._open_training_split(source.split or splits.default_split("train"))
        for role, held in wanted.items():
            if isinstance(held, str):
                self._add_evaluated_split(role, held, splits.open(held, f"{role}_split"))

    def use_splits(
        self, recall: SourceRecall, saved: DataRecord, is_training_intact: bool
    ) -> list[UsedSplit]:
        """Apply the source's options to its splits. Any training split is the first."""
        builder, contents = self._builder, self.contents
        if recall.saved:
            builder.seed_name = recall.saved.seed_name
            builder.keeps_release_rules = recall.saved.keeps_release_rules and not recall.change
        else:
            # Such a checkpoint names only the sources that it has trained on.
            builder.keeps_release_rules = saved.is_from_release and builder.source.is_off
        if builder.lm and builder.keeps_release_rules:
            builder.lm = saved.restore_release_rules(builder.lm)
        evaluated = [
            EvaluatedSplit(
                builder,
                option.removesuffix("_split"),
                name,
                contents[option],
                recall,
                is_training_intact,
            )
            for option, name in self._names.items()
            if option != "split"
        ]
        if "split" not in contents:
            return [*evaluated]
        name, content = self._names["split"], contents["split"]
        if not isinstance(split := content.split, SizedSplit):
            return [TrainingStream(builder, name, content, recall, self._rules), *evaluated]
        # Where a slice keeps a checkpoint's rows, the other rows that it now spans are trained on.
        spans = [
            span
            for use in evaluated
            if use.recalled and isinstance(use.split, SizedSplit) and use.split.rows is split.rows
            for span in use.split.spans or ()
        ]
        return [TrainingSplit(builder, name, content, recall, self._rules, spans), *evaluated]

    def finish(self, uses: list[UsedSplit]) -> dict[str, OpenSource]:
        """Return the source, or else its partitions, by name."""
        builder, source, first = self._builder, self._builder.source, uses[0]
        has_training_split = first.option == "split"
        is_table = has_training_split and first.split.is_table
        opened = OpenSource(
            config=source,
            sources={},
            loaded_rows=first.loaded_rows if has_training_split else None,
            revision=find_revision(first),
            unused=dict(+builder.unused),
            notes=self._splits.notes() + null_notes(uses),
            lm=builder.lm,
            encoder=builder.encoder(is_table) if builder.lm else None,
            bad_row_log=builder.bad_rows.log,
        )
        by_name = defaultdict[str, dict[str, Source]](dict)
        bucketing, measurer = builder.config.bucketing, None
        if bucketing and bucketing.by is not None:
            measurer = LengthMeasurer(bucketing.by, source.fields)
        for role, made in chain.from_iterable(use.sources.items() for use in uses):
            largest = max(made, key=lambda partition: partition.size or 0, default=None)
            for partition in made:
                # The sequences of one packed partition have no address in another.
                if partition is not largest and not builder.config.lm:
                    assert isinstance(partition, SizedSource) and isinstance(largest, SizedSource)
                    partition.fallback = largest
                by_name[partition.name][role] = partition
                if bucketing and not (role == "train" and source.is_off):
                    assert isinstance(partition, SizedSource)
                    measure_lengths(partition, role, measurer, builder.config)
        partitions = {name: replace(opened, sources=by_role) for name, by_role in by_name.items()}
        return partitions or {source.name: opened}

    def _open_training_split(self, name: str) -> None:
        source, split = self._builder.source, self._splits.open(name, "split")
        by_role: Mapping[str, Split] = {"train": split}
        if isinstance(split, StreamedSplit) and source.conditions:
            # A stream's files can be divided without reading them, as if they were named splits.
            check_reading(source, self._builder.config, is_stream=True)
            by_role = self._splits.divide_by_file(split)
        self._names["split"] = name
        self.contents["split"] = SplitContent(source.where, by_role["train"])
        for role in (role for role in EVALUATED_ROLES if role in by_role):
            self._add_evaluated_split(role, str(self._rules.pop(role)), by_role[role])

    def _add_evaluated_split(self, role: str, name: str, split: Split) -> None:
        source = self._builder.source
        split = self._splits.open_for_evaluation(split, source.evaluation_cap(role))
        self._names[f"{role}_split"] = name
        self.contents[f"{role}_split"] = SplitContent(source.where, split)
