"""Open one source of the config: a `Source` for each role that it has rows for."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import chain

from lightning_sampling.config.source import SourceConfig
from lightning_sampling.errors import join_names, warn
from lightning_sampling.lm.encoder import Encoder
from lightning_sampling.mixture.builder import SourceBuilder
from lightning_sampling.mixture.held_out import HeldOut
from lightning_sampling.mixture.measuring import measure_lengths
from lightning_sampling.mixture.nulls import null_notes
from lightning_sampling.mixture.overlap import ExtentIndex
from lightning_sampling.mixture.roles import RoleSources, Split, UsedSplit
from lightning_sampling.mixture.splits import Splits
from lightning_sampling.sources.bad_rows import BadRowLog
from lightning_sampling.sources.lengths import LengthMeasurer
from lightning_sampling.sources.sized import SizedSource
from lightning_sampling.sources.source import Source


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
    held_out: Mapping[str, HeldOut]
    """The rows that each role has held out of the training split."""
    unused: Mapping[str, int]
    """How many rows are neither trained on nor evaluated, by reason."""
    notes: list[str]
    encoder: Encoder
    """The encoder of the training rows, under `lm`."""
    bad_row_log: BadRowLog

    @property
    def training_samples(self) -> int | None:
        """The size on which the counts are based. It is None for a stream of unknown length."""
        return self.sources["train"].size if "train" in self.sources else 0


def open_source(builder: SourceBuilder) -> tuple[dict[str, OpenSource], list[UsedSplit]]:
    """Open a source. Return it or its partitions by name, and the splits that it uses."""
    source, splits = builder.source, Splits(builder.source, builder.config, builder.runner)
    # Test rows go first, so that they stay the same when the validation share is changed.
    wanted = {role: held for role in ("test", "val") if (held := splits.hold_out(role))}
    if source.predict_split is not None:
        wanted["predict"] = source.predict_split
    if source.split is None and not wanted:
        wanted = {"val": splits.default_split("validation")}
    amounts = {role: held for role, held in wanted.items() if not isinstance(held, str)}
    divided, is_table, uses = RoleSources({}, None, {}), False, []
    if source.split is not None or amounts:
        split = splits.open(name := source.split or splits.default_split("train"), "split")
        divided, is_table = (
            split.divide_among_roles(builder.for_split(name), amounts),
            split.is_table,
        )
        if source.split is None:
            del divided.sources["train"]
        uses.append(UsedSplit(builder, name, split, divided.sources))
    for role, held in wanted.items():
        if isinstance(held, str):
            split = splits.open(held, f"{role}_split")
            evaluated = _open_for_evaluation(split, builder.for_split(held), role)
            uses.append(UsedSplit(builder, held, split, {role: evaluated}))
    opened = OpenSource(
        config=source,
        sources={},
        loaded_rows=divided.loaded_rows,
        held_out=divided.held_out,
        unused=dict(+builder.unused),
        notes=splits.notes() + null_notes(uses),
        encoder=builder.encoder(is_table),
        bad_row_log=builder.bad_rows.log,
    )
    by_name = defaultdict[str, dict[str, Source]](dict)
    bucketing = builder.config.bucketing
    measurer = (
        LengthMeasurer(bucketing.by, source.fields)
        if bucketing and bucketing.by is not None
        else None
    )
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
    return partitions or {source.name: opened}, uses


def warn_of_leaks(uses: list[UsedSplit]) -> list[str]:
    """Warn of rows that one split trains on and another evaluates, and return the warnings.

    Filters may keep the two apart, so this is no error.
    """
    trained, leaks = ExtentIndex[UsedSplit](), []
    for use in uses:
        if "train" in use.sources and not use.builder.source.is_off:
            trained.add(use, use.split.extents)
    for use in (use for use in uses if use.sources.keys() & {"val", "test"}):
        shared = [pair for pair in trained.find_overlaps(use.split.extents) if pair[0] is not use]
        if shared:
            others = join_names(dict.fromkeys(other for other, _ in shared), 3)
            names = join_names(dict.fromkeys(extent.name for _, extent in shared), 3)
            leaks.append(
                f"{use.builder.source.where}: evaluates rows of {names}, which is trained on in "
                f"{others}, so held-out rows may leak. Give each file to one of them, unless their "
                "filters keep them apart."
            )
            warn(leaks[-1])
    return leaks


def _open_for_evaluation(split: Split, builder: SourceBuilder, role: str) -> list[Source]:
    """Return the sources of a split whose rows all serve one role of evaluation."""
    source = builder.source
    caps = source.hold_out(role)[1], source.limit if source.split is None else None
    cap = min((cap for cap in caps if cap is not None), default=None)
    rows, keys = split.read_key_columns(
        builder, split.select_for_evaluation(builder, role, cap), ["partition_by"]
    )
    if not len(rows) and cap != 0:
        warn(f"{source.where}.{role}_split: has no rows to evaluate. Check it and the filter.")
    return builder.make_sources(rows, role, split.is_table, keys.get("partition_by"))
