"""Which batches and optimizer steps a run made of its order.

Both logs count the run's batches, without those that were skipped.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any, NamedTuple

from lightning_sampling.plan.batchers import Cursor, OpenWindow
from lightning_sampling.plan.history import History
from lightning_sampling.plan.layout import Layout, SizesKey
from lightning_sampling.plan.log import Log


class Start(NamedTuple):
    """Of a stint."""

    batch: int
    batch_idx: int
    epoch: int
    position: int
    legs: tuple[tuple[SizesKey, int], ...]
    layout: tuple[Any, ...]
    """As `Layout.plain`."""
    window: OpenWindow | None = None
    changes: int | None = None
    """How many of the history's changes were in force. Older checkpoints do not say."""

    def is_ambiguous(self, history: History | None) -> bool:
        """Return whether a change may have come before or after the segment's first batches."""
        if self.changes is not None or not (self.window and history):
            return False
        count = history.count_until((self.epoch, self.position))
        return bool(count) and history.changes[count - 1].point == (self.epoch, self.position)

    def cursor(self, history: History | None) -> Cursor:
        """Return the cursor that the segment began at, given the run's history as it is now."""
        if history and self.changes is not None:
            now = history.count_until((self.epoch, self.position))
            if not history.cuts_windows_alike(self.changes, now):
                # A later change came while the same window was open, and so has the same point.
                history = history.first(self.changes)
        return Cursor(self.epoch, self.position, self.legs, history, self.window)


class Pace(NamedTuple):
    """From this optimizer step and batch on, each `batches` made `steps`."""

    step: int = 0
    batch: int = 0
    batches: int = 1
    steps: int = 1

    def step_at(self, batch: int) -> int:
        return self.step + (batch - self.batch) // self.batches * self.steps

    def batches_of(self, step: int) -> range:
        first = self.batch + (step - self.step) // max(self.steps, 1) * self.batches
        return range(first, first + self.batches)


class Gap(NamedTuple):
    """Batches of an epoch that were passed over."""

    epoch: int
    batch_idx: int
    batches: int
    samples: Mapping[str, int]


def _start(plain: list[Any]) -> Start:
    start = Start(*plain)
    return start._replace(
        legs=tuple(map(tuple, start.legs)),
        layout=Layout.from_plain(start.layout).plain,
        window=start.window and OpenWindow.from_plain(start.window),
    )


def _goes_on(last: Start, start: Start, history: History | None) -> bool:
    """Return whether the batches that follow `start` are those that `last` leads to anyway."""
    if last.changes is None or start.changes is None:
        return False
    if (last.epoch, last.layout) != (start.epoch, start.layout):
        return False
    if start.batch_idx - last.batch_idx != start.batch - last.batch:
        return False
    if not start.window:
        return not last.window and last.changes == start.changes
    if not (last.window or Layout.from_plain(last.layout).buckets):
        return False
    # Windows run on through a reweight, and a new start would have to list the open one.
    return history is None or history.cuts_windows_alike(last.changes, start.changes)


@dataclass(frozen=True)
class Timeline:
    starts: Log[Start] = field(default_factory=lambda: Log(_start))
    paces: Log[Pace] = field(default_factory=lambda: Log(Pace._make).plus(Pace()))
    rate: tuple[int, int] = 1, 1
    """The `batches` and `steps` of the pace to come."""
    limit: int | None = None
    """Where the Trainer ends an epoch early. Workers would otherwise read streams past it."""
    stages: tuple[tuple[int, str], ...] = ()
    """The `from_step` of those that have begun, and a digest of their weights."""
    skips: tuple[tuple[int, int], ...] = ()
    """The `at_step` and `steps` of those that were made."""
    owed: int = 0
    """The steps of a skip that its epoch did not have."""
    gaps: tuple[Gap, ...] = ()
    skipped: int = 0
    """Batches."""
    exclusions: tuple[tuple[int, str, str], ...] = ()
    """A batch, a source, and the rows that it excluded from then on."""

    first_layout: tuple[Any, ...] | None = None
    """For the batches of a first release's run that the logs do not have."""

    def in_epoch(self, epoch: int, batches: int) -> list[tuple[Start, int]]:
        """Its stints, each with its number of batches, once the run has had that many."""
        first, end = (self.starts.count_until(e, attrgetter("epoch")) for e in (epoch - 1, epoch))
        starts = [self.starts[index] for index in range(first, end)]
        last = self.starts[end].batch if end < len(self.starts) else batches
        ends = [*(start.batch for start in starts[1:]), last]
        return [(start, at - start.batch) for start, at in zip(starts, ends, strict=False)]

    def exclusions_at(self, batch: int) -> dict[str, str]:
        return {name: rows for since, name, rows in self.exclusions if since <= batch}

    def excluding(self, batch: int, exclusions: Mapping[str, str]) -> "Timeline":
        if not (exclusions or self.exclusions):
            return self
        before = self.exclusions_at(batch - 1)
        now = dict.fromkeys(before, "") | dict(exclusions)
        changed = ((batch, name, rows) for name, rows in now.items() if rows != before.get(name))
        kept = (entry for entry in self.exclusions if entry[0] < batch)
        return replace(self, exclusions=(*kept, *changed))

    def started(self, batch: int, batch_idx: int, cursor: Cursor, layout: Layout) -> "Timeline":
        """A stint that only goes on with the last one, as after a resume, is not noted."""
        history, place = cursor.history, (*cursor.point, cursor.legs, layout.plain, cursor.window)
        start = Start(batch, batch_idx, *place, history.count_until(cursor.point) if history else 0)
        starts = self.starts.cut(self.starts.count_until(batch - 1, attrgetter("batch")))
        # A start that had no batch may still have followed a skip, so it is only ever replaced.
        if starts and starts is self.starts and _goes_on(starts[-1], start, history):
            return self
        return replace(self, starts=starts.plus(start))

    def paced(self, pace: Pace) -> "Timeline":
        last = self.paces[-1]
        if pace[2:] == last[2:] and last.batches_of(pace.step)[0] == pace.batch:
            return self
        # A Trainer that was given the state by hand counts its steps from 0 again.
        kept = self.paces.count_until(pace.batch - 1, attrgetter("batch")) * (
            pace.step >= last.step
        )
        return replace(self, paces=self.paces.cut(kept).plus(pace))

    def rewound(self, epoch: int, batch: int) -> "Timeline":
        """Without what is known of an epoch that is to run again, or of later ones."""
        kept = self.starts.count_until(epoch - 1, attrgetter("epoch"))
        if kept == len(self.starts) or self.starts[kept].batch >= batch:
            return self
        # A start's batches reach up to the next start, so the earlier ones cannot stay either.
        gaps = tuple(gap for gap in self.gaps if gap.epoch < epoch)
        return replace(self, starts=self.starts.cut(0), gaps=gaps)

    def to_plain(self) -> dict[str, Any]:
        plain = {key: value for key, value in vars(self).items() if value}
        return plain | {"starts": self.starts.to_plain(), "paces": self.paces.to_plain()}

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> "Timeline":
        read = {
            "starts": Log.from_plain(_start, plain["starts"]),
            "paces": Log.from_plain(Pace._make, plain["paces"]),
            "rate": tuple(plain["rate"]),
            "stages": tuple(map(tuple, plain.get("stages", ()))),
            "skips": tuple(map(tuple, plain.get("skips", ()))),
            "exclusions": tuple(map(tuple, plain.get("exclusions", ()))),
            "first_layout": tuple(plain.get("first_layout", ())) or None,
            "gaps": tuple(map(Gap._make, plain.get("gaps", ()))),
        }
        return cls(**{**plain, **read})
