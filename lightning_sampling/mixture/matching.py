"""Compare one split with its saved record, and find in it the rows that the record holds.

While a split is as it was, a row is known by its number. Once it has changed, a row is known by its
digest, wherever it now lies. Of several rows with one digest, as many are taken as were held out.

>>> wanted, digests = np.array([7, 7, 9]), np.array([7, 7, 7])
>>> assign_rows(wanted, numbers=np.array([2, 5, 8]), digests=digests).tolist()
[2, 5, -1]
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from lightning_sampling.files.checksums import FileIndex, describe_changed_files
from lightning_sampling.mixture.record import EVALUATED_ROLES, DigestRule, RowsRecord, SplitRecord
from lightning_sampling.mixture.split_content import SplitContent
from lightning_sampling.order.integers import Ints, Keys

MOST_SEARCHED_ROWS = 1 << 32
_LEAST_FOUND = 0.1
"""If a smaller share of the recorded rows is found, the rows are taken to have been rewritten."""
_NOT_FOUND = -1


class FoundRows(NamedTuple):
    """Where the rows that a role held out are now."""

    numbers: Ints
    """Their numbers, in ascending order."""
    evaluated: Ints
    """Those of them that were evaluated, if a cap left some out."""
    lost: Keys
    """The digests of those that are no longer there."""


class SplitMatch:
    """A split beside the record that a checkpoint has of it."""

    def __init__(self, saved: SplitRecord, content: SplitContent) -> None:
        self.saved, self._content = saved, content

    @cached_property
    def change(self) -> str | None:
        """How the split has changed, or None if each row still has its number."""
        saved, content = self.saved, self._content
        if saved.files and content.files:
            if change := describe_changed_files(saved.files, content.file_runs):
                return change
        if None not in (saved.size, content.split.size) and saved.size != content.split.size:
            return f"it has {content.split.size:,} rows where it had {saved.size:,}"
        if self._has_same_bytes or not self._has_digests:
            return None
        rule = content.adapt(saved.digest_rule)
        if rule is None:
            # The files, if both have any, are all that can be compared.
            return None if saved.files and content.files else "it has another kind of rows"
        checksums = {saved.checksum, content.checksum(rule)} - {""}
        if len(checksums) > 1 or not all(map(self._keeps_places, saved.roles.values())):
            return "its rows have changed, or have another order"
        return None

    @property
    def is_same_data(self) -> bool:
        """Whether a split under another name is known to have the very data of the record."""
        if not (self.shares_a_file or self._has_digests):
            return False
        return (
            self.change is None
            and self.saved.digest_rule.dataset == self._content.digest_rule.dataset
        )

    @property
    def is_read_otherwise(self) -> bool:
        """Whether unchanged files now give other rows, as under other options in `load`."""
        sample = self.saved.roles.get("train")
        can_compare = sample and len(sample.digests) and self._content.adapt(self.saved.digest_rule)
        return bool(sample and can_compare and not self._keeps_places(sample))

    @cached_property
    def has_only_grown(self) -> bool:
        """Whether no row seems to have left: all files are there, or the rows kept their places."""
        if self.change is None:
            return True
        index = FileIndex(self._content.file_runs)
        if self.saved.files and all(map(index.find, self.saved.files)):
            return True
        return self.is_appended_to

    @property
    def is_appended_to(self) -> bool:
        """Whether the rows that there were have kept their numbers."""
        before, now = self.saved.size, self._content.split.size
        has_room = before is not None and now is not None and before <= now
        return has_room and all(map(self._keeps_places, self.saved.roles.values()))

    @property
    def has_shrunk(self) -> bool:
        return (self._content.split.size or 0) < (self.saved.size or 0)

    @property
    def shares_a_file(self) -> bool:
        return any(map(FileIndex(self.saved.files).find, self._content.file_runs))

    @property
    def has_renamed_files(self) -> bool:
        index, saved = FileIndex(self.saved.files), self.saved.files
        return any(
            file.name not in {saved[number].name for number in numbers}
            for file in self._content.file_runs
            if (numbers := index.find(file))
        )

    @property
    def may_have_same_rows(self) -> bool:
        """Whether a split under another name has, or could have, some of the recorded rows."""
        if self.saved.digest_rule.kind == "opaque":
            return self.saved.digest_rule.dataset == self._content.digest_rule.dataset
        return self.shares_a_file or self._found is not None

    @property
    def obstacle(self) -> str:
        """Why the recorded rows cannot be found, as the end of a sentence."""
        kind = self.saved.digest_rule.kind
        if not all(rows.is_complete for rows in self._held_out.values()):
            return "they are too many for a checkpoint to list"
        if kind != self._content.digest_rule.kind:
            return "it is read in another way than it was"
        return {
            "opaque": "the rows of a custom dataset cannot be recognised",
            "start": "a stream holds out its first rows, and those are others now",
            "place": "on demand a row is known only by its file",
        }.get(kind, "hardly any of its rows are as they were")

    def find(self, role: str) -> FoundRows | None:
        """Return where a role's rows are now, or None if that cannot be known."""
        saved = self.saved.roles[role]
        if not saved.is_complete:
            return None
        if self.change is None:
            return FoundRows(saved.numbers, saved.evaluated, saved.lost)
        if self._found is None:
            return None
        numbers = self._found[role]
        evaluated = numbers[saved.numbers.searchsorted(saved.evaluated)]
        lost = np.concatenate([saved.digests, saved.lost])[numbers == _NOT_FOUND]
        return FoundRows(_sort_found(numbers), _sort_found(evaluated), lost)

    @property
    def _held_out(self) -> dict[str, RowsRecord]:
        return {
            role: self.saved.roles[role] for role in EVALUATED_ROLES if role in self.saved.roles
        }

    @property
    def _has_digests(self) -> bool:
        saved = self.saved
        return bool(saved.checksum) or any(len(rows.digests) for rows in saved.roles.values())

    @property
    def _has_same_bytes(self) -> bool:
        """Whether every byte of the files has been compared."""
        files = [*self.saved.files, *self._content.file_runs]
        return bool(self.saved.files and self._content.files) and all(file.whole for file in files)

    def _keeps_places(self, rows: RowsRecord) -> bool:
        """Return whether all rows that a role lists are still at their numbers."""
        if not len(rows.digests):
            return True
        content = self._content
        rule = content.adapt(self.saved.digest_rule)
        if rule is None or not content.are_rows(rows.numbers).all():
            return False
        return np.array_equal(content.digest(rows.numbers, rule), rows.digests)

    @cached_property
    def _found(self) -> dict[str, Ints] | None:
        """Where each role's rows are now, or None if that cannot be known.

        A role's array has an entry for each of its `digests` and then for each of its `lost`.
        """
        saved, content = self.saved, self._content
        rule = content.adapt(saved.digest_rule)
        roles = {role: rows for role, rows in self._held_out.items() if rows.is_complete}
        # The sample of training rows comes last, so that it takes no held-out row's place.
        roles |= {role: rows for role, rows in saved.roles.items() if role == "train"}
        if rule is None or rule.kind == "opaque" or not roles:
            return None
        by_role = [self._find_in_place(rows, rule) for rows in roles.values()]
        numbers = np.concatenate(by_role)
        if (is_missing := numbers == _NOT_FOUND).any():
            end = content.split.size
            if end is None:
                end = max(int(rows.numbers.max(initial=-1)) for rows in roles.values()) + 1
            if end > MOST_SEARCHED_ROWS:
                return None
            digests = np.concatenate([np.append(r.digests, r.lost) for r in roles.values()])
            numbers[is_missing] = find_rows(content, rule, digests[is_missing], end, numbers)
        edges = np.cumsum([*map(len, by_role)])[:-1]
        found = dict(zip(roles, np.split(numbers, edges), strict=True))

        are_found = np.concatenate([found[role][: rows.size] >= 0 for role, rows in roles.items()])
        share_left = min((content.split.size or 1) / (saved.size or 1), 1)
        if not are_found.any() or are_found.mean() < _LEAST_FOUND * share_left:
            return None
        return None if rule.kind == "place" and self._may_be_rewritten(found) else found

    def _find_in_place(self, rows: RowsRecord, rule: DigestRule) -> Ints:
        """Return the numbers of the recorded rows that have not moved, with -1 for all others."""
        numbers = np.full(rows.size + len(rows.lost), _NOT_FOUND)
        at = np.flatnonzero(self._content.are_rows(rows.numbers))
        at = at[self._content.digest(rows.numbers[at], rule) == rows.digests[at]]
        numbers[at] = rows.numbers[at]
        return numbers

    def _may_be_rewritten(self, found: dict[str, Ints]) -> bool:
        """Return whether held-out rows that are known only by their files may lie in new ones."""
        before = {(file.name, file.size): file for file in self.saved.files}
        index = FileIndex(self.saved.files)
        unknown = [file for file in self._content.file_runs if not index.find(file)]
        # A file whose rows were reordered may have the footer that it had.
        if any(file.differs(before.get((file.name, file.size), file)) for file in unknown):
            return True
        held = (found[role][: rows.size] for role, rows in self._held_out.items() if role in found)
        return bool(unknown) and any((numbers == _NOT_FOUND).any() for numbers in held)


def find_rows(content: SplitContent, rule: DigestRule, wanted: Keys, end: int, taken: Ints) -> Ints:
    """Return a row before `end` for each wanted digest, or -1. None is among those taken."""
    numbers, digests = content.search(wanted, rule, end)
    is_free = ~np.isin(numbers, taken)
    return assign_rows(wanted, numbers[is_free], digests[is_free])


def assign_rows(wanted: Keys, numbers: Ints, digests: Keys) -> Ints:
    """Return a row of its own for each wanted digest, from those given, or -1 if none is left."""
    by_digest, order = digests.argsort(kind="stable"), wanted.argsort(kind="stable")
    digests, ascending = digests[by_digest], wanted[order]
    ranks = np.arange(len(wanted)) - ascending.searchsorted(ascending)
    places = digests.searchsorted(ascending) + ranks
    is_found = places < digests.searchsorted(ascending, "right")
    assigned = np.full(len(wanted), _NOT_FOUND)
    assigned[order[is_found]] = numbers[by_digest][places[is_found]]
    return assigned


def _sort_found(numbers: Ints) -> Ints:
    return np.sort(numbers[numbers != _NOT_FOUND])
