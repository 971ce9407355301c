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

    def cursor(self, history: History | None) -> Cursor:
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
    *numbers, legs, layout, window = plain
    legs, layout = tuple(map(tuple, legs)), Layout.from_plain(layout).plain
    return Start._make([*numbers, legs, layout, window and OpenWindow.from_plain(window)])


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
        starts = self.starts.cut(self.starts.count_until(batch - 1, attrgetter("batch")))
        if starts and (last := starts[-1]).epoch == cursor.epoch and last.layout == layout.plain:
            history, points = cursor.history, ((last.epoch, last.position), cursor.point)
            counts = set(map(history.count_until, points)) if history else set()
            if history and cursor.window:
                # Windows run on through a reweight, and a start would have to list the open one.
                counts = {count and history.changes[count - 1].terms for count in counts}
            is_changed = len(counts) > 1
            if batch_idx - last.batch_idx == batch - last.batch and not is_changed:
                return replace(self, starts=starts)
        start = Start(batch, batch_idx, *cursor.point, cursor.legs, layout.plain, cursor.window)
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
