"""Make the record of a mixture's open splits, for its checkpoints."""

from collections.abc import Mapping, Sequence

import numpy as np

from lightning_sampling.files.remote_listing import list_commits
from lightning_sampling.mixture.evaluated_split import EvaluatedSplit
from lightning_sampling.mixture.record import (
    MOST_LISTED_ROWS,
    DataRecord,
    DigestRule,
    RowsRecord,
    SourceRecord,
    SplitRecord,
)
from lightning_sampling.mixture.results import record_results
from lightning_sampling.mixture.used_split import UsedSplit
from lightning_sampling.order.integers import Ints, ints, keys
from lightning_sampling.sources.selection import evenly_spaced

_SAMPLED_ROWS = 32


def make_record(
    uses_by_source: Mapping[str, Sequence[UsedSplit]],
    classes: Mapping[str, list[list[str]]],
    saved: DataRecord,
) -> DataRecord:
    """Return the record of some sources. It keeps those of `saved` that the config has lost."""
    recalled = {uses[0].recall.saved_name for uses in uses_by_source.values()}
    gone = {name: source for name, source in saved.sources.items() if name not in recalled}
    present = {name: _record_source(uses) for name, uses in uses_by_source.items()}
    return DataRecord(gone | present, classes, release_lm=saved.release_lm)


def find_revision(use: UsedSplit) -> int:
    """Return how often the training split of a split's source has changed during the run."""
    recall = use.recall
    return recall.saved.revision + bool(recall.change) if recall.saved else 0


def _record_source(uses: Sequence[UsedSplit]) -> SourceRecord:
    first = uses[0]
    source, saved = first.source, first.recall.saved
    splits = {use.option: _record_split(use) for use in uses if use.option != "predict_split"}
    if saved and saved.is_trained and "split" in saved.splits:
        # A source that is only evaluated for now has still been trained on.
        splits.setdefault("split", saved.splits["split"])
    return SourceRecord(
        seed_name=first.builder.seed_name,
        is_trained=first.is_trained or bool(saved and saved.is_trained),
        splits=splits,
        split_seed=first.builder.config.split_seed,
        hold_out_by=None if source.hold_out_by is None else str(source.hold_out_by),
        revision=find_revision(first),
        keeps_release_rules=first.builder.keeps_release_rules,
        commits=list_commits(file for use in uses for file in use.split.files or ()),
        results=record_results(first) if first.is_trained else {},
    )


def _record_split(use: UsedSplit) -> SplitRecord:
    content, sample = use.content, _sample_training_rows(use)
    if use.split.size is None and not (len(sample) or use.held_out):
        rule = DigestRule("start")
    else:
        rule = content.digest_rule
    if use.match and any(len(found.lost) for found in use.recalled.values()):
        # The digests of lost rows cannot be made again under another rule.
        rule = content.adapt(use.match.saved.digest_rule) or rule
    roles = {role: _record_held_out(use, role, rule) for role in use.held_out}
    if use.option == "split" and rule.kind != "opaque":
        roles["train"] = RowsRecord(len(sample), sample, content.digest(sample, rule))
    is_constant = "train" in use.rows and (
        not use.recall.was_trained or use.has_saved_training_rows()
    )
    return SplitRecord(
        size=use.split.size,
        digest_rule=rule,
        roles=roles,
        files=content.file_runs,
        checksum=content.checksum(rule),
        withheld=use.withheld,
        training_size=len(use.rows["train"]) if is_constant else None,
    )


def _sample_training_rows(use: UsedSplit) -> Ints:
    """Return the numbers of a few training rows, by which the split can be recognised."""
    if (rows := use.rows.get("train")) is not None:
        # The last row shows any row that has been taken out before it.
        indices = len(rows) - 1 - evenly_spaced(len(rows), _SAMPLED_ROWS)[::-1]
        return rows.numbers_at(indices)
    source = use.source
    if use.option != "split" or use.content.files or source.self_sharding:
        return ints([])
    # Reading may use up a user's iterable, so one is read here only if setup reads it anyway.
    is_read = use.split.is_table or use.held_out or source.map or source.filter
    if not (is_read and use.is_trained):
        return ints([])
    numbers, rule = np.arange(_SAMPLED_ROWS), DigestRule("start")
    first, second = (use.content.digest(numbers, rule) for _ in range(2))
    return numbers if np.array_equal(first, second) else ints([])


def _record_held_out(use: UsedSplit, role: str, rule: DigestRule) -> RowsRecord:
    held, found, evaluated = use.held_out[role], use.recalled.get(role), use.rows[role]
    groups = use.held_groups.get(role, keys([]))
    if len(held) > MOST_LISTED_ROWS:
        sample = held.numbers_at(evenly_spaced(len(held), _SAMPLED_ROWS))
        return RowsRecord(len(held), sample, keys([]), use.rules[role], groups=groups)
    # A row that `filter` leaves out for now stays held out.
    numbers = np.union1d(held.numbers(), found.numbers) if found else held.numbers()
    return RowsRecord(
        size=len(numbers),
        numbers=numbers,
        digests=keys([]) if rule.kind == "opaque" else use.content.digest(numbers, rule),
        rule=use.rules[role],
        lost=found.lost if found else keys([]),
        groups=groups,
        cap=use.source.hold_out(role)[1],
        evaluated=evaluated.numbers() if len(evaluated) < len(held) else ints([]),
        is_recalled=isinstance(use, EvaluatedSplit) and found is not None,
    )
