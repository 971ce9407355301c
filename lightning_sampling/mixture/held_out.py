"""Choose the rows that a source holds out for validation and testing, and recognise them again.

Which rows are held out is part of the order, so none of these rules may change:

- A source with a length holds out random rows from all over it (`Selection.split`). Under
  `hold_out_by` or `stratify_by` it goes by each row's group and class (`order/splits.py`).
- A source that is read on demand otherwise holds out whole blocks, so that few have to be fetched
  (`BlockSelection.split_range`). The last block is trimmed to the count.
- A stream holds out its first rows: validation first, and then test.

>>> hold_out_first_rows("sources.web", {"test": 2, "val": 3}, available=5)
{'val': range(0, 3), 'test': range(3, 5)}

A state that a Trainer saves has an entry `held_out`. Its `digests` are those of the hold-outs that
the run has never trained on, and `earlier` names the sources that it had before its last resume.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from lightning_sampling.cache.fingerprint import fingerprint
from lightning_sampling.config.source import Amount, Fold
from lightning_sampling.errors import SamplingError, warn
from lightning_sampling.mixture.builder import SourceBuilder
from lightning_sampling.on_demand.selection import BlockSelection
from lightning_sampling.order import splits
from lightning_sampling.order.integers import Ints, ints, make_key
from lightning_sampling.sources.key_column import KeyColumn
from lightning_sampling.sources.randomness import fork_generators
from lightning_sampling.sources.selection import Selection

if TYPE_CHECKING:
    from lightning_sampling.mixture.mixture import Mixture
    from lightning_sampling.mixture.opening import OpenSource

_DIGESTED_ROW_NUMBERS = 1 << 16
_DIGESTED_ROWS = 64


def hold_out_rows(
    builder: SourceBuilder,
    rows: Selection,
    amounts: Mapping[str, Amount],
    keys: Mapping[str, KeyColumn],
) -> tuple[dict[str, Selection], Selection]:
    """Return the rows that a source with a length holds out for each role, and the rest.

    The roles take their rows in the order of `amounts`. A share is always one of all `rows`,
    whatever an earlier role took. `keys` has the columns of `hold_out_by` and `stratify_by`.
    """
    splitter = _Splitter(builder, rows, keys.get("hold_out_by"), keys.get("stratify_by"))
    held_out = {}
    for role, amount in amounts.items():
        if isinstance(amount, Fold):
            held_out[role], rows = splitter.take_fold(rows, amount)
        else:
            held_out[role], rows = splitter.take_amount(rows, role, amount)
    return held_out, rows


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
class HeldOut:
    """The rows that one role has held out of a training split."""

    rows: Selection
    """All of them: the rows beyond `max_val_samples` or `max_test_samples` are not trained on."""
    read: Callable[[Ints], list[Any]] | None
    """Reads rows by address for the digest. A custom dataset has none, since its workers may have
    to be the first to read it."""

    @cached_property
    def digest(self) -> str:
        """A hash of the rows' numbers and of some rows' content, with no name, path or code."""
        rows = self.rows
        numbers = rows.numbers_at(evenly_spaced(len(rows), _DIGESTED_ROW_NUMBERS))
        digest = hashlib.sha256(np.append(numbers, len(rows)).astype("<i8").tobytes())
        if self.read:
            for address in rows.locate(evenly_spaced(len(rows), _DIGESTED_ROWS)):
                # A broken row is reported, with its number, if and when it is really used.
                with fork_generators(0), suppress(Exception):
                    digest.update(b"\0".join(_stable_bytes(self.read(address[None]))))
        return digest.hexdigest()[:32]


def record_hold_outs(mixture: Mixture, resumed: Mapping[str, Any] | None) -> dict[str, list[str]]:
    """Return the `held_out` entry for a run, given the state that it has resumed from, if any."""
    earlier = set[str]()
    if resumed:
        earlier = {*resumed["mixture"]["sources"], *resumed.get("held_out", {}).get("earlier", ())}
    parents = _by_parent_name(mixture)
    # A partition may come and go with its rows, so only parents are compared.
    earlier_parents = {_find_parent_name(name, parents) for name in earlier}
    # If a source has gone, a new name may belong to the same rows, which were trained on.
    may_be_renamed = not earlier_parents <= parents.keys()
    digests = []
    for name, opened in parents.items():
        is_new = name not in earlier_parents and not may_be_renamed
        for role, held_out in opened.held_out.items():
            if is_new or (resumed and _was_held_out(opened, role, resumed)):
                digests.append(held_out.digest)
    return {"digests": digests, "earlier": sorted(earlier)}


def find_possible_leaks(mixture: Mixture, role: str, state: Mapping[str, Any] | None) -> list[str]:
    """List the sources whose held-out rows for a role may have been trained on in a state's run."""
    return [
        name
        for name, opened in _by_parent_name(mixture).items()
        if role in opened.held_out and (state is None or not _was_held_out(opened, role, state))
    ]


def _by_parent_name(mixture: Mixture) -> dict[str, OpenSource]:
    """Return one entry for each source of the config. Its partitions share their hold-outs."""
    return {opened.config.name: opened for opened in mixture.opened.values()}


def _find_parent_name(name: str, parents: Mapping[str, OpenSource]) -> str:
    """Return the source that a saved name belongs to, even if that is no longer partitioned."""
    if name in parents:
        return name
    return next((parent for parent in parents if name.startswith(f"{parent}/")), name)


def _was_held_out(opened: OpenSource, role: str, state: Mapping[str, Any]) -> bool:
    """Return whether a state's run held out the rows that a source now has for a role."""
    if "held_out" in state:
        return opened.held_out[role].digest in state["held_out"]["digests"]
    # A loader's own state has no digests. The same training rows then imply the same hold-outs.
    source, saved = opened.sources.get("train"), state["mixture"]["sources"].get(opened.config.name)
    now = source.signature(opened.loaded_rows) if source and saved else {}
    keys = now.keys() & {"rows", "training rows", "selection", "stream"}
    return bool(keys) and all(now[key] == saved.get(key) for key in keys)


def evenly_spaced(total: int, most: int) -> Ints:
    """Return up to `most` evenly spaced numbers below `total`.

    >>> evenly_spaced(10, 4).tolist()
    [0, 2, 5, 7]
    """
    count = min(total, most)
    return np.array([index * total // count for index in range(count)], np.int64)


def _stable_bytes(value: Any) -> Iterator[bytes]:
    """Yield a value's content. Unlike a pickle, it is the same under any version of Python."""
    if isinstance(value, Mapping):
        value = [value[key] for key in sorted(value, key=str)]
    if isinstance(value, list | tuple):
        for item in value:
            yield from _stable_bytes(item)
    elif isinstance(value, str | bytes | int | float):
        yield ascii(value).encode()
    elif hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
        array = np.asarray(value)
        if array.dtype == object:
            yield from _stable_bytes(array.tolist())
        else:
            yield array.tobytes()


@dataclass(frozen=True)
class _Splitter:
    """Takes held-out rows from a source with a length, for one role at a time."""

    builder: SourceBuilder
    all_rows: Selection
    groups: KeyColumn | None
    classes: KeyColumn | None

    def take_amount(
        self, rows: Selection, role: str, amount: Fraction | int
    ) -> tuple[Selection, Selection]:
        """Return a share or a number of the rows, and the rest."""
        size = math.ceil(amount * len(self.all_rows)) if isinstance(amount, Fraction) else amount
        if size > len(rows):
            raise _too_few_rows(self.builder.source.where, role, size, len(rows))
        if not size or not (self.groups or self.classes):
            return rows.split(size, self.builder.key(role))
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

    def take_fold(self, rows: Selection, fold: Fold) -> tuple[Selection, Selection]:
        """Return the rows of one fold, and the rest."""

        def mask() -> splits.Flags:
            folds = self._assign_folds(rows, fold.count)
            # All folds are checked, so that a sweep over them fails at its first job.
            if (filled := len(np.unique(folds))) < fold.count:
                raise self._too_many_folds(fold.count, f"the groups fill only {filled:,}")
            return np.asarray(folds == fold.number)

        if len(rows) < fold.count:
            raise self._too_many_folds(fold.count, f"there are only {len(rows):,} rows")
        if isinstance(rows, BlockSelection) and not (self.groups or self.classes):
            begin = len(rows) * fold.number // fold.count
            end = len(rows) * (fold.number + 1) // fold.count
            return rows.split_range(begin, end, self.builder.key("folds"))
        if self.groups:
            self._check_enough_groups(self.groups, rows, fold.count)
            if not self.classes and self._folds_by_hash(self.groups, rows, fold.count) is None:
                warn(
                    f"{self.groups.where}: a hash of {self.groups.column!r} would leave one of "
                    f"{fold.count} folds empty, so its groups are dealt evenly. Their folds then "
                    "depend on this source's rows: give other sources no rows of these groups."
                )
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
            return (
                splits.assign_groups(groups.numbers(rows), classes.numbers(rows), shares, key) > 0
            )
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
            is_held = splits.hold_out_first_by_hash(
                groups.hashes, group_sizes, size, key, from_top=from_top
            )
        return is_held[group_of_row]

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
        key = fingerprint(repr(request), self.builder.key("sides"), self.all_rows.identity, columns)
        rest, held = rows.grouped(key, lambda: ints(mask()), 2)
        return held, rest


def _too_few_rows(where: str, role: str, size: int, available: int) -> SamplingError:
    return SamplingError(
        f"{where}.{role}_split: {size:,} rows cannot be held out of {available:,}. Hold out "
        "fewer, or raise limit."
    )
