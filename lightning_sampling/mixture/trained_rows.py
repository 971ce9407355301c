"""Refuse to evaluate a checkpoint on rows that it may have trained on.

Only the evaluated rows that the checkpoint did not hold out are in doubt. A checkpoint does not
list its training rows, so those in doubt are looked for in the training splits as they are now, and
among the few training rows that the checkpoint has as a sample.
"""

from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from lightning_sampling.files.checksums import FileIndex
from lightning_sampling.mixture.record import DataRecord, DigestRule, SourceRecord, SplitRecord
from lightning_sampling.mixture.used_split import UsedSplit
from lightning_sampling.order.integers import Ints, Keys
from lightning_sampling.sources.selection import evenly_spaced

_MOST_SEARCHED_ROWS = 1 << 24
_SAMPLED_ROWS = 256
_LEAST_COPIED_SHARE = 0.1


def refuse_trained_rows(saved: DataRecord, uses: Sequence[UsedSplit]) -> None:
    """Refuse each role that has rows which one of the checkpoint's sources may have trained on."""
    trained = {
        name: source
        for name, source in saved.sources.items()
        if source.is_trained and "split" in source.splits
    }
    owners = {use.match.saved: use for use in uses if use.option == "split" and use.match}
    for use in uses if trained else ():
        for role in use.held_out:
            rows = use.find_rows_in_doubt(role)
            for name, source in trained.items() if len(rows) else ():
                record = source.splits["split"]
                owner = owners.get(record)
                if owner is None and _may_have_trained_groups(use, role, source):
                    reason = f"its sources.{name} may have had some of these groups"
                    use.recall.refuse_trained(role, reason)
                elif owner is not use and _may_be_trained(use, rows, record, owner):
                    use.recall.refuse_trained(role, f"some are rows of its sources.{name}")


def _may_have_trained_groups(use: UsedSplit, role: str, gone: SourceRecord) -> bool:
    """Return whether a role holds out groups that a source which has been removed did not."""
    source, held = use.source, gone.splits["split"].roles.get(role)
    if role not in use.held_groups or gone.hold_out_by != str(source.hold_out_by):
        return False
    if held is None:
        return True
    # Under one share and seed, a group's hash alone decides its side.
    goes_by_hash = isinstance(source.hold_out(role)[0], Fraction) and source.stratify_by is None
    is_same_rule = (held.rule, gone.split_seed) == (use.rules[role], use.builder.config.split_seed)
    return not (
        (goes_by_hash and is_same_rule) or np.isin(use.held_groups[role], held.groups).all()
    )


def _may_be_trained(
    use: UsedSplit, rows: Ints, record: SplitRecord, owner: UsedSplit | None
) -> bool:
    """Return whether some rows may be training rows of a record. `owner` is that split today."""
    has_same_file = any(map(FileIndex(record.files).find, use.content.file_runs))
    if owner and use.content.has_media:
        # A picture's file is one row, so an equal file is a copy and says nothing of the others.
        has_same_file = False
    is_same_data = has_same_file or (owner is not None and _share_a_place(use, owner))
    if is_same_data and owner and owner.match and not owner.match.change:
        if not owner.has_saved_training_rows():
            return True
        if owner.is_trained:
            return False  # `shared_rows.py` compares the very rows.
    if use.builder.config.duplicates == "keep" and not is_same_data:
        return False
    rule, sample = use.content.adapt(record.digest_rule), record.roles.get("train")
    if rule is None or sample is None:
        return is_same_data
    digests = use.content.digest(rows, rule)
    digests = digests[~np.isin(digests, record.held_out_digests)]
    if not len(digests):
        return False
    is_part = use.source.filter or use.split.spans or use.source.conditions
    if (has_same_file and not is_part) or (is_same_data and owner and use.split.spans):
        return True
    may_repeat = not (is_same_data or use.builder.config.lm or use.content.has_media)
    is_own_source = owner is not None and owner.source.name == use.source.name
    if may_repeat and not is_own_source and len(rule.columns or ()) < 2:
        return False  # Unrelated sources may well have the same bare numbers.
    if np.isin(sample.digests, digests).any():
        if not may_repeat or len(np.unique(digests)) == len(digests):
            return True
    return owner is not None and _are_in_training(digests, owner, record.digest_rule, may_repeat)


def _are_in_training(digests: Keys, owner: UsedSplit, saved: DigestRule, may_repeat: bool) -> bool:
    """Return whether a split's training rows have some digests, and not merely by chance.

    The rows of a table may repeat by right. With `may_repeat`, they count as copies only if many
    more are found than the table's own repeats explain.
    """
    content, rows, size = owner.content, owner.rows.get("train"), owner.split.size
    rule = content.adapt(saved)
    if rule is None or rows is None or size is None or size > _MOST_SEARCHED_ROWS:
        return False
    own = content.digest(evenly_spaced(size, _SAMPLED_ROWS), rule)
    numbers, found = content.search(np.append(digests, own), rule, size)
    share = np.isin(digests, found[np.isin(numbers, rows.among(numbers))]).mean()
    if not (share and may_repeat):
        return bool(share)
    values, counts = np.unique(found, return_counts=True)
    return bool(share >= _LEAST_COPIED_SHARE + 2 * np.isin(own, values[counts > 1]).mean())


def _share_a_place(use: UsedSplit, other: UsedSplit) -> bool:
    places = {each.place for each in other.content.ranges}
    return any(each.place in places for each in use.content.ranges)
