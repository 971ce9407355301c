"""Follow a checkpoint's rows into other splits than those that it had them in.

A held-out row that has left its split is kept out of any training split that now has it. A role is
refused if it now evaluates a file that the checkpoint trained on.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from lightning_sampling.files.checksums import FileIndex
from lightning_sampling.mixture.evaluated_split import EvaluatedSplit
from lightning_sampling.mixture.matching import MOST_SEARCHED_ROWS, find_rows
from lightning_sampling.mixture.record import EVALUATED_ROLES, DataRecord, DigestRule, SplitRecord
from lightning_sampling.mixture.training_split import TrainingSplit
from lightning_sampling.mixture.training_stream import TrainingStream
from lightning_sampling.mixture.used_split import UsedSplit
from lightning_sampling.order.integers import Keys, ints, keys


def withhold_moved_rows(saved: DataRecord, uses: Sequence[UsedSplit]) -> None:
    """Keep out of training what the checkpoint kept out, and held-out rows that have moved in."""
    changed = []
    for use in uses:
        if isinstance(use, TrainingSplit | TrainingStream) and use.is_trained:
            if use.match and not use.match.change:
                # Both number those rows alike, unless one is a stream and the other is not.
                if (use.match.saved.size is None) == (use.split.size is None):
                    use.withhold(use.match.saved.withheld)
            elif isinstance(use, TrainingSplit) and not use.builder.keeps_release_rules:
                changed.append(use)
    if not (changed and saved.sources):
        return
    lost = list(_list_lost_rows(saved, uses))
    for use in (use for use in changed if use.split.size <= MOST_SEARCHED_ROWS):
        by_rule = defaultdict(list)
        for owner, rule, digests in lost:
            if owner is not use and len(digests) and (adapted := use.content.adapt(rule)):
                by_rule[adapted].append(digests)
        for rule, parts in by_rule.items():
            numbers = find_rows(use.content, rule, np.concatenate(parts), use.split.size, ints([]))
            use.withhold(np.unique(numbers[numbers >= 0]))


def refuse_trained_files(saved: DataRecord, uses: Sequence[UsedSplit]) -> None:
    """Refuse each new evaluation of a file that the checkpoint trained on."""
    # Where a training split is still there as it was, its very rows have been compared.
    compared = {
        use.match.saved for use in uses if use.is_trained and use.match and not use.match.change
    }
    trained = {
        name: source.splits["split"]
        for name, source in saved.sources.items()
        if source.is_trained and "split" in source.splits and source.splits["split"] not in compared
    }
    for use in uses:
        for role in use.held_out:
            is_new = use.is_new if isinstance(use, EvaluatedSplit) else use.match is None
            for name, split in trained.items() if is_new else ():
                if _has_trained_rows(use, role, split):
                    use.recall.refuse_trained(role, f"they are in a file of its sources.{name}")


def _list_lost_rows(
    saved: DataRecord, uses: Sequence[UsedSplit]
) -> Iterator[tuple[UsedSplit | None, DigestRule, Keys]]:
    """Yield each split, its digest rule, and the digests of the held-out rows that it has lost."""
    for use in uses:
        for role in use.held_out:
            if use.match and role in use.match.saved.roles:
                found, rows = use.match.find(role), use.match.saved.roles[role]
                digests = found.lost if found else np.append(rows.digests, rows.lost)
                yield use, use.match.saved.digest_rule, digests
    present = {use.recall.saved_name for use in uses}
    for source in (source for name, source in saved.sources.items() if name not in present):
        for split in source.splits.values():
            yield None, split.digest_rule, _held_out_digests(split)


def _held_out_digests(split: SplitRecord) -> Keys:
    held = [split.roles[role] for role in EVALUATED_ROLES if role in split.roles]
    return np.concatenate([keys([]), *(np.append(rows.digests, rows.lost) for rows in held)])


def _has_trained_rows(use: UsedSplit, role: str, trained: SplitRecord) -> bool:
    """Return whether a role's rows are, as far as can be told, some that a record trained on."""
    if not any(map(FileIndex(trained.files).find, use.content.file_runs)):
        return False
    is_whole = not (use.source.filter or use.split.spans or use.source.conditions)
    rule, sample = use.content.adapt(trained.digest_rule), trained.roles.get("train")
    if rule is None or sample is None or len(use.held_out[role]) > MOST_SEARCHED_ROWS:
        return True
    digests = use.content.digest(use.held_out[role].numbers(), rule)
    digests = digests[~np.isin(digests, _held_out_digests(trained))]
    # A part of the file may be one that a filter or a slice kept from training.
    return bool(len(digests)) and (is_whole or bool(np.isin(sample.digests, digests).any()))
