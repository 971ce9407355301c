"""Refuse to evaluate a checkpoint on rows that it may have trained on.

A role is `val` or `test`, and a record is what a checkpoint remembers of one split. The record's
owner is the split of the present config that was matched with it, if there is one.

Only the evaluated rows that the checkpoint did not hold out are in doubt. A record lists just 32 of
its training rows. So the rows in doubt are looked for among those, and among the owner's training
rows as they are now.
"""

import math
from collections.abc import Sequence
from fractions import Fraction
from numbers import Number

import numpy as np

from lightning_sampling.files.checksums import FileIndex
from lightning_sampling.mixture.matching import MOST_SEARCHED_ROWS
from lightning_sampling.mixture.record import DataRecord, SourceRecord, SplitRecord
from lightning_sampling.mixture.used_split import UsedSplit
from lightning_sampling.order.integers import Keys, keys
from lightning_sampling.sources.fields import as_mapping
from lightning_sampling.sources.selection import Selection, evenly_spaced

_MOST_COMPARED_ROWS = 1 << 26
_LEAST_SAMPLED_ROWS = 4096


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
            if (rows := use.find_rows_in_doubt(role)) is None:
                continue
            for name, source in trained.items():
                record = source.splits["split"]
                owner = owners.get(record)
                if owner is None and _may_have_trained_groups(use, role, source):
                    reason = f"its sources.{name} may have had some of these groups"
                    use.recall.refuse_trained(role, reason)
                elif owner is not use and _may_be_trained(use, rows, record, owner):
                    use.recall.refuse_trained(role, f"some are rows of its sources.{name}")


def _may_have_trained_groups(use: UsedSplit, role: str, gone: SourceRecord) -> bool:
    """Return whether a source that has left the config may have trained on a role's groups."""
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
    use: UsedSplit, rows: Selection, record: SplitRecord, owner: UsedSplit | None
) -> bool:
    """Return whether some rows may be training rows of a record. `owner` is that split today."""
    # A picture's file is one row, so an equal file is a copy and says nothing of the others.
    is_same_file = _share_a_file(use, record) and not (owner and use.content.has_media)
    if not (is_same_file or (owner and _share_a_place(use, owner))):
        return use.builder.config.duplicates != "keep" and _has_copies(use, rows, record, owner)
    if owner and owner.match and not owner.match.change:
        if not owner.has_saved_training_rows():
            return True
        if owner.is_trained:
            return False  # `shared_rows.py` compares the very rows.
    if not _can_compare(use, record) or len(rows) > _MOST_COMPARED_ROWS:
        return True
    digests = _digest_new_rows(use, rows, record)
    is_part = use.source.filter or use.split.spans or use.source.conditions
    if (is_same_file and not is_part) or (owner and use.split.spans):
        return bool(len(digests))
    return _are_sampled(digests, record) or _count_copies(digests, record, owner)[0] > 0


def _has_copies(
    use: UsedSplit, rows: Selection, record: SplitRecord, owner: UsedSplit | None
) -> bool:
    """Return whether the rows of other data equal some that a record's run was trained on."""
    if not _can_compare(use, record) or record.digest_rule.kind == "opaque":
        return False
    may_repeat = not (use.builder.config.lm or use.content.has_media)
    is_own_source = owner is not None and owner.source.name == use.source.name
    if may_repeat and not is_own_source and _holds_bare_numbers(use, rows):
        return False
    if len(rows) > _MOST_COMPARED_ROWS:
        return True
    digests = _digest_new_rows(use, rows, record)
    if _are_sampled(digests, record) and not (may_repeat and _has_repeats(digests)):
        return True
    copies, by_chance = _count_copies(digests, record, owner)
    # A table that repeats no row explains no copy. Any other gets five standard deviations.
    return copies > (by_chance + 5 * math.sqrt(by_chance) if may_repeat else 0)


def _can_compare(use: UsedSplit, record: SplitRecord) -> bool:
    return "train" in record.roles and use.content.adapt(record.digest_rule) is not None


def _digest_new_rows(use: UsedSplit, rows: Selection, record: SplitRecord) -> Keys:
    """Return the digests of some rows, except for those that a record's split held out."""
    rule = use.content.adapt(record.digest_rule)
    assert rule is not None
    digests = use.content.digest(rows.numbers(), rule)
    return keys(digests[~np.isin(digests, record.held_out_digests)])


def _are_sampled(digests: Keys, record: SplitRecord) -> bool:
    """Return whether one of the training rows that a record lists has one of some digests."""
    return bool(np.isin(record.roles["train"].digests, digests).any())


def _has_repeats(digests: Keys) -> bool:
    return len(np.unique(digests)) < len(digests)


def _holds_bare_numbers(use: UsedSplit, rows: Selection) -> bool:
    """Return whether a row is a single number, which unrelated sources may well have in common."""
    if use.content.digest_rule.kind == "place":
        return False  # Rows on demand are compared by where they lie, and are not read at setup.
    (row,) = use.content.read(rows.numbers_at(np.arange(1)))
    cells = list(row if isinstance(row, list | tuple) else (as_mapping(row) or {0: row}).values())
    return len(cells) == 1 and (isinstance(cells[0], Number) or getattr(cells[0], "ndim", 1) == 0)


def _count_copies(digests: Keys, record: SplitRecord, owner: UsedSplit | None) -> tuple[int, float]:
    """Return how many of some digests belong to training rows, and how many are to be expected.

    Some are expected if the table repeats its own rows: a new row then equals a training row about
    as often as one training row equals another.
    """
    if not (owner and len(digests) and "train" in owner.rows):
        return 0, 0
    content, size = owner.content, owner.split.size
    rule = content.adapt(record.digest_rule)
    if rule is None or size is None or size > MOST_SEARCHED_ROWS:
        return 0, 0
    own = content.digest(evenly_spaced(size, max(len(digests), _LEAST_SAMPLED_ROWS)), rule)
    numbers, found = content.search(np.append(digests, own), rule, size)
    trained = found[np.isin(numbers, owner.rows["train"].among(numbers))]
    values, counts = np.unique(found, return_counts=True)
    repeated_share = float(np.isin(own, values[counts > 1]).mean())
    return int(np.isin(digests, trained).sum()), repeated_share * len(digests)


def _share_a_file(use: UsedSplit, record: SplitRecord) -> bool:
    return any(map(FileIndex(record.files).find, use.content.file_runs))


def _share_a_place(use: UsedSplit, other: UsedSplit) -> bool:
    places = {each.place for each in other.content.placed_ranges}
    return any(each.place in places for each in use.content.placed_ranges)
