"""Choose the rows that `val_split`, `test_split` and `folds` hold out in a fresh run.

Which rows are held out is part of the order, so none of these rules may change:

- A source with a length holds out random rows from all over it (`Selection.spread`). Under
  `hold_out_by` or `stratify_by` it goes by each row's group and class (`order/splits.py`).
- A source that is read on demand otherwise holds out evenly spaced runs of rows, so that few blocks
  have to be fetched (`order/blocks.py`).
- A stream holds out its first rows: validation first, and then test.

>>> hold_out_first_rows("sources.web", {"test": 2, "val": 3}, available=5)
{'val': range(0, 3), 'test': range(3, 5)}
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np

from lightning_sampling.cache.fingerprint import fingerprint
from lightning_sampling.config.conditions import Condition
from lightning_sampling.config.source import Amount, Fold, Rule, SourceConfig
from lightning_sampling.errors import SamplingError
from lightning_sampling.mixture.builder import SourceBuilder
from lightning_sampling.mixture.groups import HELD, UNDECIDED
from lightning_sampling.on_demand.selection import BlockSelection
from lightning_sampling.order import splits
from lightning_sampling.order.integers import Ints, ints, make_key
from lightning_sampling.sources.key_column import KeyColumn
from lightning_sampling.sources.selection import Selection


def describe_rule(source: SourceConfig, rule: Rule) -> str:
    """Return the options that choose a role's rows from a source with a length, as text."""
    if isinstance(rule, Condition):
        return str(replace(rule, values=rule.values and tuple(sorted(rule.values, key=str))))
    if isinstance(rule, Fold):
        text = f"fold {rule.number} of {rule.count}"
    else:
        text = str(float(rule) if isinstance(rule, Fraction) else rule)
    return text if source.stratify_by is None else f"{text} by {source.stratify_by}"


def hold_out_first_rows(where: str, sizes: Mapping[str, int], available: int) -> dict[str, range]:
    """Return which of a stream's first `available` rows are held out for each role."""
    held_out, begin = {}, 0
    for role in ("val", "test"):
        if role in sizes:
            if begin + sizes[role] > available:
                raise _too_few_rows(where, role, sizes[role], available - begin)
            held_out[role] = range(begin, begin + sizes[role])
            begin += sizes[role]
    return held_out


@dataclass(frozen=True)
class Splitter:
    """Takes held-out rows from a source with a length, for one role at a time."""

    builder: SourceBuilder
    all_rows: Selection
    """The rows of which a share is taken, whatever an earlier role took."""
    groups: KeyColumn | None
    classes: KeyColumn | None
    sides: Ints
    """For each group, what other sources have decided for this role (`groups.py`)."""

    def take(self, rows: Selection, role: str, amount: Amount) -> tuple[Selection, Selection]:
        """Return the rows that a role takes from some that are left, and the rest."""
        if isinstance(amount, Fold):
            return self._take_fold(rows, amount)
        return self._take_amount(rows, role, amount)

    def _take_amount(
        self, rows: Selection, role: str, amount: Fraction | int
    ) -> tuple[Selection, Selection]:
        """Return a share or a number of the rows, and the rest."""
        size = math.ceil(amount * len(self.all_rows)) if isinstance(amount, Fraction) else amount
        if size > len(rows):
            raise _too_few_rows(self.builder.source.where, role, size, len(rows))
        if not size or not (self.groups or self.classes):
            return self.builder.choose(rows, size, role)
        held, rest = self._split_by_mask(
            rows, (role, amount), lambda: self._mask_by_columns(rows, role, amount, size)
        )
        leaves_no_training_rows = not len(rest) and size < len(rows)
        if self.groups and (not len(held) or leaves_no_training_rows):
            raise SamplingError(
                f"{self.groups.where}: the {len(self.groups.hashes):,} groups in the column "
                f"{self.groups.column!r} leave {'training' if len(held) else role} no rows. Use "
                f"another {role}_split or split_seed, or a column with more values."
            )
        return held, rest

    def _take_fold(self, rows: Selection, fold: Fold) -> tuple[Selection, Selection]:
        """Return the rows of one fold, and the rest."""

        def mask() -> splits.Flags:
            folds = self._assign_folds(rows, fold.count)
            # All folds are checked, so that a sweep over them fails at its first job.
            if (filled := len(np.unique(folds))) < fold.count:
                raise self._too_many_folds(fold.count, f"the groups fill only {filled:,}")
            return self._follow_others(rows, folds == fold.number)

        if len(rows) < fold.count:
            raise self._too_many_folds(fold.count, f"there are only {len(rows):,} rows")
        if isinstance(rows, BlockSelection) and not (self.groups or self.classes):
            key = self.builder.key("folds")
            if not self.builder.keeps_release_rules:
                return rows.spread_fold(fold.number, fold.count, key)
            begin = len(rows) * fold.number // fold.count
            return rows.split_range(begin, len(rows) * (fold.number + 1) // fold.count, key)
        if self.groups:
            self._check_enough_groups(self.groups, rows, fold.count)
        return self._split_by_mask(rows, fold, mask)

    def _mask_by_columns(
        self, rows: Selection, role: str, amount: Fraction | int, size: int
    ) -> splits.Flags:
        """Return whether each row is held out, going by its group, its class or both."""
        groups, classes, key = self.groups, self.classes, self.builder.key(role)
        share = amount if isinstance(amount, Fraction) else Fraction(amount, len(self.all_rows))
        if groups and classes:
            share_of_rest = float(share * len(self.all_rows) / len(rows))
            shares = [1 - share_of_rest, share_of_rest]
            by_row = groups.numbers(rows), classes.numbers(rows)
            return splits.assign_groups(*by_row, shares, key, self.sides) > 0
        if classes:
            class_sizes = np.bincount(classes.numbers(self.all_rows)).tolist()
            return splits.hold_out_by_class(classes.numbers(rows), class_sizes, share, key)
        assert groups is not None
        group_of_row, key, from_top = (
            groups.numbers(rows),
            self._shared_key("groups"),
            role == "test",
        )
        if isinstance(amount, Fraction):
            is_held = splits.hold_out_by_hash(groups.hashes, share, key, from_top=from_top)
        else:
            group_sizes = np.bincount(group_of_row, minlength=len(groups.hashes))
            missing = size - int(group_sizes[self.sides == HELD].sum())
            is_held = splits.hold_out_first_by_hash(
                groups.hashes,
                group_sizes * (self.sides == UNDECIDED),
                missing,
                key,
                from_top=from_top,
            )
        return self._follow_others(rows, is_held[group_of_row])

    def _follow_others(self, rows: Selection, is_held: splits.Flags) -> splits.Flags:
        """Return which rows are held out, once the groups that others have decided follow them."""
        if self.groups is None:
            return is_held
        sides = self.sides[self.groups.numbers(rows)]
        return np.where(sides == UNDECIDED, is_held, sides == HELD)

    def _assign_folds(self, rows: Selection, count: int) -> Ints:
        """Return each row's fold."""
        groups, key = self.groups, self.builder.key("folds")
        classes = self.classes.numbers(rows) if self.classes else np.zeros(len(rows), np.int64)
        if not groups:
            return splits.folds_by_class(classes, count, key)
        if not self.classes and (folds := self._folds_by_hash(groups, rows, count)) is not None:
            return folds
        return splits.assign_groups(groups.numbers(rows), classes, [1 / count] * count, key)

    def _folds_by_hash(self, groups: KeyColumn, rows: Selection, count: int) -> Ints | None:
        """Return each row's fold by the hash of its group, or None if a fold would be empty."""
        fold_of_group = splits.folds_by_hash(groups.hashes, count, self._shared_key("folds"))
        folds = fold_of_group[groups.numbers(rows)]
        return folds if np.bincount(folds, minlength=count).all() else None

    def _check_enough_groups(self, groups: KeyColumn, rows: Selection, folds: int) -> None:
        if (count := np.count_nonzero(np.bincount(groups.numbers(rows)))) < folds:
            reason = f"the column {groups.column!r} has only {count:,} groups"
            raise self._too_many_folds(folds, reason)

    def _too_many_folds(self, folds: int, reason: str) -> SamplingError:
        return SamplingError(
            f"{self.builder.source.where}.folds: {folds:,} is too many, since {reason}. Use fewer."
        )

    def _shared_key(self, purpose: str) -> int:
        """Return a key without the source's name, so that all sources hold out the same groups."""
        return make_key(self.builder.config.split_seed, "hold_out_by", purpose)

    def _split_by_mask(
        self, rows: Selection, request: object, mask: Callable[[], splits.Flags]
    ) -> tuple[Selection, Selection]:
        """Return the rows that `mask` marks, and the rest. The result is cached by `request`."""
        columns = [keys and keys.folder.name for keys in (self.groups, self.classes)]
        seed = self.builder.key("sides")
        key = fingerprint(repr(request), seed, self.all_rows.identity, columns, self.sides)
        rest, held = rows.grouped(key, lambda: ints(mask()), 2)
        return held, rest


def _too_few_rows(where: str, role: str, size: int, available: int) -> SamplingError:
    return SamplingError(
        f"{where}.{role}_split: {size:,} rows cannot be held out of {available:,}. Hold out "
        "fewer, or raise limit."
    )
