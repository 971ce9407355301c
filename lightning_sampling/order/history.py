"""The changes that a run has had: new weights, or a new mixture spec after a resume.

Together with the first spec, they decide the run's order. Each change records how far every source
had come, so training goes on from the last change alone. The earlier ones serve to look back.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from lightning_sampling.order.log import Log
from lightning_sampling.order.schedule import Point, ScheduleStart
from lightning_sampling.order.shuffles import ShuffleSpec
from lightning_sampling.order.spec import MixtureSpec


class SourceProgress(NamedTuple):
    """How far a source has come. A checkpoint holds the fields in this order."""

    identity: str
    shuffle: ShuffleSpec
    drawn: int
    """The number of its draws in the epoch under way."""

    def in_next_epoch(self) -> "SourceProgress":
        """Return the same progress for an epoch whose draws count from 0 again."""
        shuffle = self.shuffle._replace(offset=self.shuffle.offset + self.drawn)
        return SourceProgress(self.identity, shuffle, 0)


class Change(NamedTuple):
    """All that the order needs from one point on. A checkpoint holds the fields in this order.

    Attributes:
        start: Where in the run the change takes effect.
        spec_number: The index of its mixture spec in the history.
        reweighted: The weights, as shares of samples, that override those of the spec.
        progress: How far each source had come, including those that are gone and may come back.
        owed: The samples by which each source has fallen short of its share since the first change.
    """

    start: ScheduleStart
    spec_number: int
    reweighted: Mapping[str, float]
    progress: Mapping[str, SourceProgress]
    owed: Mapping[str, float] = {}

    @property
    def point(self) -> Point:
        return self.start.point

    @classmethod
    def from_plain(cls, plain: list[Any]) -> "Change":
        start, spec_number, reweighted, saved, *owed = plain
        progress = {
            name: SourceProgress(identity, ShuffleSpec(*shuffle), drawn)
            for name, (identity, shuffle, drawn) in saved.items()
        }
        return cls(ScheduleStart.from_plain(start), spec_number, reweighted, progress, *owed)


@dataclass(frozen=True, eq=False)
class History:
    """A run's mixture specs and changes.

    Attributes:
        specs: Every spec that the run has had, from the first on.
        made: The changes, in the order of their points.
        coming: The change at which a stage that was added on resume takes over. Any earlier change
            replaces it.
        batch_sizes: The sample of the run at which each stage with a `from_step` and a `batch_size`
            began, and that size. A size of 0 says that those stages have left the config.
    """

    specs: tuple[MixtureSpec, ...]
    made: Log[Change] = field(default_factory=lambda: Log(Change.from_plain))
    coming: Change | None = None
    batch_sizes: tuple[tuple[int, int], ...] = ()

    @cached_property
    def changes(self) -> Log[Change]:
        """The changes that were made, and then the one that is coming."""
        return self.made.with_entry(self.coming) if self.coming else self.made

    def count_until(self, point: Point) -> int:
        """Return how many changes lie at or before a point."""
        return self.changes.count_until(point, lambda change: change.point)

    def until(self, point: Point) -> "History":
        """Return the history without the changes that lie after a point."""
        return self.first(self.count_until(point))

    def first(self, count: int) -> "History":
        """Return the history as it was when it had `count` changes."""
        if count == len(self.changes) and not self.coming:
            return self
        made = self.changes.first(count)
        specs = self.specs[: made[-1].spec_number + 1 if made else 1]
        return replace(self, specs=specs, made=made, coming=None)

    def with_change(
        self, change: Change, spec: MixtureSpec, *, is_coming: bool = False
    ) -> "History":
        """Return the history with one more change, and without any that lie after it.

        Steps that are taken from an open bucketing window do not move the position, so steps may
        have run between two changes at one point. The earlier change is therefore kept, unless the
        two differ only in their weights, which no such step depends on.
        """
        past = self.until(change.point)
        specs = past.specs if past.specs[-1] == spec else (*past.specs, spec)
        change, made = change._replace(spec_number=len(specs) - 1), past.made
        if made and (made[-1].start, made[-1].spec_number) == (change.start, change.spec_number):
            made = made.first(len(made) - 1)
        if is_coming:
            return replace(self, specs=specs, made=made, coming=change)
        return replace(self, specs=specs, made=made.with_entry(change), coming=None)

    def cuts_windows_alike(self, earlier: int, later: int) -> bool:
        """Return whether a bucketing window gives the same batches after both numbers of changes.

        A window is cut by the spec's seed and batching, and by where the epoch ends. The weights
        have no part in that.
        """

        def what_matters(count: int) -> tuple[Any, ...]:
            if not count:
                return 0, None, None
            change = self.changes[count - 1]
            return change.spec_number, change.start.kept_steps, change.start.kept_counts

        return what_matters(earlier) == what_matters(later)

    def to_plain(self) -> dict[str, Any]:
        """Return the history as values that `json` can write."""
        plain = {"terms": [spec.plain for spec in self.specs], "changes": self.changes.to_plain()}
        return {**plain, "batch_sizes": self.batch_sizes} if self.batch_sizes else plain

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> "History":
        specs = tuple(map(MixtureSpec.from_plain, plain["terms"]))
        sizes = tuple(map(tuple, plain.get("batch_sizes", ())))
        return cls(specs, Log.from_plain(Change.from_plain, plain["changes"]), None, sizes)
