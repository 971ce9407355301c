"""Choose the rows that a source with a length holds out: at random, or by group and class."""

import math
from collections.abc import Callable, Mapping
from fractions import Fraction

import numpy as np

from lightning_sampling.config.source import Amount, Fold
from lightning_sampling.errors import SamplingError, warn
from lightning_sampling.mixture.recipe import Recipe
from lightning_sampling.on_demand.selection import BlockSelection
from lightning_sampling.plan import sides
from lightning_sampling.plan.integers import Ints, ints, make_key
from lightning_sampling.sources.keys import KeyColumn
from lightning_sampling.sources.selection import Selection
from lightning_sampling.storage.fingerprint import fingerprint


class Holder:
    """Shares are of `whole`, whatever has been held out before."""

    def __init__(self, recipe: Recipe, whole: Selection, keys: Mapping[str, KeyColumn]) -> None:
        self._recipe, self._whole = recipe, whole
        self._groups, self._classes = keys.get("hold_out_by"), keys.get("stratify_by")

    def split(self, rows: Selection, role: str, amount: Amount) -> tuple[Selection, Selection]:
        """Those that are held out, and the others."""
        if isinstance(amount, Fold):
            return self._fold(rows, amount)
        size = math.ceil(amount * len(self._whole)) if isinstance(amount, Fraction) else amount
        if size > len(rows):
            raise self._recipe.too_few(role, size, len(rows))
        if not size or not (self._groups or self._classes):
            return rows.split(size, self._recipe.key(role))
        held, rest = self._sides(rows, (role, amount), lambda: self._held(rows, role, amount, size))
        if self._groups and not (len(held) and (len(rest) or size == len(rows))):
            raise SamplingError(
                f"{self._groups.where}: the {len(self._groups.hashes):,} groups in the column "
                f"{self._groups.column!r} leave {'training' if len(held) else role} no rows. Use "
                f"another {role}_split or split_seed, or a column with more values."
            )
        return held, rest

    def _held(self, rows: Selection, role: str, amount: Fraction | int, size: int) -> sides.Flags:
        groups, classes, key = self._groups, self._classes, self._recipe.key(role)
        share = amount if isinstance(amount, Fraction) else Fraction(amount, len(self._whole))
        if groups and classes:
            part = float(share * len(self._whole) / len(rows))
            dealt = sides.balanced(
                groups.numbers(rows), classes.numbers(rows), [1 - part, part], key
            )
            return dealt > 0
        if classes:
            sizes = np.bincount(classes.numbers(self._whole)).tolist()
            return sides.held_by_class(classes.numbers(rows), sizes, share, key)
        assert groups is not None
        numbers, key, from_top = groups.numbers(rows), self._key_of_all("groups"), role == "test"
        if isinstance(amount, Fraction):
            return sides.held_by_hash(groups.hashes, share, key, from_top=from_top)[numbers]
        counts = np.bincount(numbers, minlength=len(groups.hashes))
        return sides.first_by_hash(groups.hashes, counts, size, key, from_top=from_top)[numbers]

    def _fold(self, rows: Selection, fold: Fold) -> tuple[Selection, Selection]:
        def in_fold() -> sides.Flags:
            folds = self._folds(rows, fold.count)
            # For every fold, so that a sweep fails at its first job.
            if (filled := len(np.unique(folds))) < fold.count:
                raise self._too_many(fold.count, f"the groups fill only {filled:,}")
            return np.asarray(folds == fold.number)

        if len(rows) < fold.count:
            raise self._too_many(fold.count, f"there are only {len(rows):,} rows")
        if isinstance(rows, BlockSelection):
            begin, end = (len(rows) * (fold.number + side) // fold.count for side in (0, 1))
            return rows.stretch(begin, end, self._recipe.key("folds"))
        if self._groups and not self._classes and not self._hash_fills(rows, fold.count):
            warn(
                f"{self._groups.where}: a hash of {self._groups.column!r} would leave one of "
                f"{fold.count} folds empty, so its groups are dealt evenly. Their folds then "
                "depend on this source's rows: give other sources no rows of these groups."
            )
        return self._sides(rows, fold, in_fold)

    def _folds(self, rows: Selection, count: int) -> Ints:
        groups, key = self._groups, self._recipe.key("folds")
        classes = self._classes.numbers(rows) if self._classes else np.zeros(len(rows), np.int64)
        if not groups:
            return sides.folds_by_class(classes, count, key)
        if not self._classes and self._hash_fills(rows, count):
            return self._by_hash(rows, count)
        self._check_groups(rows, count)
        return sides.balanced(groups.numbers(rows), classes, [1 / count] * count, key)

    def _by_hash(self, rows: Selection, count: int) -> Ints:
        assert self._groups is not None
        folds = sides.folds_by_hash(self._groups.hashes, count, self._key_of_all("folds"))
        return folds[self._groups.numbers(rows)]

    def _hash_fills(self, rows: Selection, count: int) -> bool:
        self._check_groups(rows, count)
        return bool(np.bincount(self._by_hash(rows, count), minlength=count).all())

    def _check_groups(self, rows: Selection, folds: int) -> None:
        assert self._groups is not None
        if (count := np.count_nonzero(np.bincount(self._groups.numbers(rows)))) < folds:
            column = self._groups.column
            raise self._too_many(folds, f"the column {column!r} has only {count:,} groups")

    def _too_many(self, folds: int, reason: str) -> SamplingError:
        return SamplingError(
            f"{self._recipe.source.where}.folds: {folds:,} is too many, since {reason}. Use fewer."
        )

    def _key_of_all(self, purpose: str) -> int:
        """Without the source's name, so that a group is on one side in all sources."""
        return make_key(self._recipe.config.split_seed, "hold_out_by", purpose)

    def _sides(
        self, rows: Selection, purpose: object, is_held: Callable[[], sides.Flags]
    ) -> tuple[Selection, Selection]:
        folders = [keys and keys.folder.name for keys in (self._groups, self._classes)]
        key = fingerprint(repr(purpose), self._recipe.key("sides"), self._whole.identity, folders)
        rest, held = rows.grouped(key, lambda: ints(is_held()), 2)
        return held, rest
