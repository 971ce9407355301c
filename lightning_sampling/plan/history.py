"""The changes that a run has had. With the config's terms, they decide its order.

A change notes where each source stood, so no earlier one is needed to go on from it.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from lightning_sampling.plan.grants import Grant
from lightning_sampling.plan.log import Log
from lightning_sampling.plan.schedule import Outset, Point
from lightning_sampling.plan.terms import Terms


class Standing(NamedTuple):
    identity: str
    grant: Grant
    drawn: int
    """In the epoch of the change."""

    def in_next_epoch(self) -> "Standing":
        return Standing(
            self.identity, self.grant._replace(offset=self.grant.offset + self.drawn), 0
        )


class Change(NamedTuple):
    outset: Outset
    terms: int
    """Their number in the history."""
    reweighted: Mapping[str, float]
    """The weights, in samples, that override those of the terms."""
    standings: Mapping[str, Standing]
    """Also of the sources that are gone, in case they come back."""
    owed: Mapping[str, float] = {}
    """The samples by which each source has fallen short of its share since the first change."""

    @property
    def point(self) -> Point:
        return self.outset[:2]


def _change(plain: list[Any]) -> Change:
    outset, terms, reweighted, saved, *owed = plain
    standings = {
        name: Standing(identity, Grant(*grant), drawn)
        for name, (identity, grant, drawn) in saved.items()
    }
    return Change(Outset.from_plain(outset), terms, reweighted, standings, *owed)


@dataclass(frozen=True, eq=False)
class History:
    terms: tuple[Terms, ...]
    """The run began under the first."""
    made: Log[Change] = field(default_factory=lambda: Log(_change))
    coming: Change | None = None
    """Where a stage that was added on resume takes over. Any earlier change replaces it."""

    @cached_property
    def changes(self) -> Log[Change]:
        return self.made.plus(self.coming) if self.coming else self.made

    def count_until(self, point: Point) -> int:
        return self.changes.count_until(point, lambda change: change.point)

    def until(self, point: Point) -> "History":
        """Return the history without the changes that lie after a point."""
        return self.first(self.count_until(point))

    def first(self, count: int) -> "History":
        """Return the history as it was when it had `count` changes."""
        if count == len(self.changes) and not self.coming:
            return self
        made = self.changes.cut(count)
        return History(self.terms[: made[-1].terms + 1 if made else 1], made)

    def plus(self, change: Change, terms: Terms, *, is_coming: bool = False) -> "History":
        """Return the history with one more change, and without any that lie after it.

        Steps that are taken from an open bucketing window do not move the position, so steps may
        have run between two changes at one point. The earlier change is therefore kept, unless the
        two differ only in their weights, which no such step depends on.
        """
        past = self.until(change.point)
        known = past.terms if past.terms[-1] == terms else (*past.terms, terms)
        change, made = change._replace(terms=len(known) - 1), past.made
        if made and (made[-1].outset, made[-1].terms) == (change.outset, change.terms):
            made = made.cut(len(made) - 1)
        return History(known, made, change) if is_coming else History(known, made.plus(change))

    def cuts_windows_alike(self, earlier: int, later: int) -> bool:
        """Return whether a bucketing window gives the same batches after both numbers of changes.

        A window is cut by the spec's seed and batching, and by where the epoch ends. The weights
        have no part in that.
        """

        def what_matters(count: int) -> tuple[Any, ...]:
            if not count:
                return 0, None, None
            change = self.changes[count - 1]
            return change.terms, change.outset.kept_steps, change.outset.kept_counts

        return what_matters(earlier) == what_matters(later)

    def to_plain(self) -> dict[str, Any]:
        return {"terms": [terms.plain for terms in self.terms], "changes": self.changes.to_plain()}

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> "History":
        terms = tuple(map(Terms.from_plain, plain["terms"]))
        return cls(terms, Log.from_plain(_change, plain["changes"]))
