"""Which batches and optimizer steps a run made of its order.

The order says which sample comes when, but not on which layout it was cut into batches, nor how
many batches made an optimizer step. The timeline records that, so a past step can be found again:

    optimizer step -> batches            by the paces
    batch          -> cursor and layout  by the starts of the epoch segments

An epoch segment is a run of batches in one epoch and on one layout, with no change or skip among
them. A `batch` is a number in the whole run, which does not count the batches that were skipped.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any, NamedTuple

from lightning_sampling.order.batchers import Cursor, OpenWindow
from lightning_sampling.order.history import History
from lightning_sampling.order.layout import Layout, SizesKey
from lightning_sampling.order.log import Log


class SegmentStart(NamedTuple):
    """Where an epoch segment began. A checkpoint holds the fields in this order.

    Attributes:
        batch: The number of its first batch in the run.
        batch_idx: The number of that batch in its epoch.
        layout: Its layout, as `Layout.plain`.
        changes: How many of the history's changes were in force. Older checkpoints do not say.

    The other fields are those of its cursor.
    """

    batch: int
    batch_idx: int
    epoch: int
    position: int
    size_segments: tuple[tuple[SizesKey, int], ...]
    layout: tuple[Any, ...]
    window: OpenWindow | None = None
    changes: int | None = None

    @classmethod
    def from_plain(cls, plain: list[Any]) -> "SegmentStart":
        start = cls(*plain)
        return start._replace(
            size_segments=tuple((key, passed) for key, passed in start.size_segments),
            layout=Layout.from_plain(start.layout).plain,
            window=start.window and OpenWindow.from_plain(start.window),
        )

    def cursor(self, history: History | None) -> Cursor:
        """Return the cursor at which the segment began, given the run's history as it is now."""
        if history and self.changes is not None:
            now = history.count_until((self.epoch, self.position))
            if not history.cuts_windows_alike(self.changes, now):
                # A later change came while the same window was open, and so has the same point.
                history = history.first(self.changes)
        point = self.epoch, self.position
        return Cursor(*point, self.size_segments, history, self.window, self.batch_idx)

    def is_ambiguous(self, batch_idx: int, history: History | None, gaps: Iterable["Gap"]) -> bool:
        """Return whether a batch may have been cut otherwise than this segment would cut it.

        That is so only under bucketing in an older checkpoint. Those kept one change for each
        point, and began a segment only if that change brought another mixture spec.
        """
        if self.changes is not None or not history:
            return False
        if not (self.window or Layout.from_plain(self.layout).buckets):
            return False
        count = history.count_until((self.epoch, self.position))
        if (
            self.window
            and count
            and history.changes[count - 1].point == (self.epoch, self.position)
        ):
            return True  # The change may have come before the first batches, or after some.
        for gap in gaps:
            if gap.epoch == self.epoch and not gap.batches:
                if self.batch_idx < gap.batch_idx <= batch_idx:
                    return True  # One resume took samples from the window, and the next undid it.
        spec_number = history.changes[count - 1].spec_number if count else 0
        return any(
            history.changes[later].spec_number == spec_number
            and not history.cuts_windows_alike(count, later + 1)
            for later in range(count, history.count_until((self.epoch + 1, -1)))
        )

    def leads_to(self, later: "SegmentStart", history: History | None) -> bool:
        """Return whether this segment, if it ran on, would give the batches of a later one."""
        if self.changes is None or later.changes is None:
            return False
        if (self.epoch, self.layout) != (later.epoch, later.layout):
            return False
        if later.batch_idx - self.batch_idx != later.batch - self.batch:
            return False
        if not later.window:
            return not self.window and self.changes == later.changes
        if not (self.window or Layout.from_plain(self.layout).buckets):
            return False
        # Windows run on through a reweight. That saves listing the open one at every reweight.
        return history is None or history.cuts_windows_alike(self.changes, later.changes)


class Pace(NamedTuple):
    """From an optimizer `step` and a `batch` on, every `batches` batches made `steps` steps."""

    step: int = 0
    batch: int = 0
    batches: int = 1
    steps: int = 1

    def step_at(self, batch: int) -> int:
        """Return the number of optimizer steps that are complete before a batch."""
        return self.step + (batch - self.batch) // self.batches * self.steps

    def batches_of(self, step: int) -> range:
        """Return the batches that an optimizer step was made from."""
        first = self.batch + (step - self.step) // max(self.steps, 1) * self.batches
        return range(first, first + self.batches)


class Gap(NamedTuple):
    """Batches of an epoch that were passed over, and each source's samples in them."""

    epoch: int
    batch_idx: int
    batches: int
    samples: Mapping[str, int]


@dataclass(frozen=True)
class Timeline:
    """The record of a run's batches and steps. A checkpoint holds the fields by their names.

    Attributes:
        starts: The start of each epoch segment.
        paces: Each pace that the run has had.
        rate: The `batches` and `steps` of the pace to come.
        limit: The `batch_idx` at which the trainer ends an epoch early. Workers would otherwise
            read streams past it.
        stages: The `from_step` of each stage that has begun, and a digest of its weights.
        skips: The `at_step` and `steps` of each skip that was made.
        owed: The steps that remain to be skipped, because their epoch ended first.
        gaps: The batches that were passed over.
        skipped: The number of batches that skips have passed over.
        exclusions: A batch, a source, and the packed rows that it excluded from that batch on.
        remainders: Each source that was repacked in mid-pass, its identity from then on, and a text
            that says how far the pass had come (see `repacking.py`).
        is_repacked: Whether the run has had samples that were packed under other options.
        has_uncounted_tokens: Whether the run was repacked at a time when no count was in tokens, so
            that the lengths of its earlier samples are unknown.
        first_layout: The layout of a checkpoint of format 1, for the batches that `starts` lacks.
    """

    starts: Log[SegmentStart] = field(default_factory=lambda: Log(SegmentStart.from_plain))
    paces: Log[Pace] = field(default_factory=lambda: Log(Pace._make).with_entry(Pace()))
    rate: tuple[int, int] = 1, 1
    limit: int | None = None
    stages: tuple[tuple[int, str], ...] = ()
    skips: tuple[tuple[int, int], ...] = ()
    owed: int = 0
    gaps: tuple[Gap, ...] = ()
    skipped: int = 0
    exclusions: tuple[tuple[int, str, str], ...] = ()
    remainders: tuple[tuple[str, str, str], ...] = ()
    is_repacked: bool = False
    has_uncounted_tokens: bool = False
    first_layout: tuple[Any, ...] | None = None

    def in_epoch(self, epoch: int, batches: int) -> list[tuple[SegmentStart, int]]:
        """Return an epoch's segments and their lengths, once the run has had `batches` batches."""
        first, end = (self.starts.count_until(e, attrgetter("epoch")) for e in (epoch - 1, epoch))
        starts = [self.starts[index] for index in range(first, end)]
        last = self.starts[end].batch if end < len(self.starts) else batches
        ends = [*(start.batch for start in starts[1:]), last]
        return [(start, at - start.batch) for start, at in zip(starts, ends, strict=False)]

    def exclusions_at(self, batch: int) -> dict[str, str]:
        """Return the packed rows that each source excluded at a batch."""
        return {name: rows for since, name, rows in self.exclusions if since <= batch}

    def with_exclusions(self, batch: int, exclusions: Mapping[str, str]) -> "Timeline":
        """Record that from a batch on, each source excludes these packed rows and no others."""
        if not (exclusions or self.exclusions):
            return self
        before = self.exclusions_at(batch - 1)
        now = dict.fromkeys(before, "") | dict(exclusions)
        changed = ((batch, name, rows) for name, rows in now.items() if rows != before.get(name))
        kept = (entry for entry in self.exclusions if entry[0] < batch)
        return replace(self, exclusions=(*kept, *changed))

    def with_segment(
        self, batch: int, batch_idx: int, cursor: Cursor, layout: Layout
    ) -> "Timeline":
        """Record an epoch segment, unless it only continues the last one, as after a resume."""
        history = cursor.history
        changes = history.count_until(cursor.point) if history else 0
        start = SegmentStart(
            batch,
            batch_idx,
            *cursor.point,
            cursor.size_segments,
            layout.plain,
            cursor.window,
            changes,
        )
        count = self.starts.count_until(batch - 1, attrgetter("batch"))
        # A last segment with no batch may have followed a skip, so it is replaced and not dropped.
        if 0 < count == len(self.starts) and self.starts[-1].leads_to(start, history):
            return self
        return replace(self, starts=self.starts.first(count).with_entry(start))

    def with_pace(self, pace: Pace) -> "Timeline":
        """Record a pace, unless it only continues the last one."""
        last = self.paces[-1]
        is_same_rate = (pace.batches, pace.steps) == (last.batches, last.steps)
        if is_same_rate and last.batches_of(pace.step)[0] == pace.batch:
            return self
        if pace.step < last.step:
            # A trainer that was given the state by hand counts its steps from 0 again.
            kept = 0
        else:
            kept = self.paces.count_until(pace.batch - 1, attrgetter("batch"))
        return replace(self, paces=self.paces.first(kept).with_entry(pace))

    def before_rerun(self, epoch: int, batch: int) -> "Timeline":
        """Forget the segments, if an epoch that is to run from `batch` on has run before."""
        earlier = self.starts.count_until(epoch - 1, attrgetter("epoch"))
        if earlier == len(self.starts) or self.starts[earlier].batch >= batch:
            return self
        # A segment's batches reach up to the next start, so the earlier ones cannot stay either.
        gaps = tuple(gap for gap in self.gaps if gap.epoch < epoch)
        return replace(self, starts=self.starts.first(0), gaps=gaps)

    def to_plain(self) -> dict[str, Any]:
        """Return the timeline as values that `json` can write, without its empty fields."""
        plain = {key: value for key, value in vars(self).items() if value}
        return plain | {"starts": self.starts.to_plain(), "paces": self.paces.to_plain()}

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> "Timeline":
        read = {
            "starts": Log.from_plain(SegmentStart.from_plain, plain["starts"]),
            "paces": Log.from_plain(Pace._make, plain["paces"]),
            "rate": tuple(plain["rate"]),
            "stages": tuple(map(tuple, plain.get("stages", ()))),
            "skips": tuple(map(tuple, plain.get("skips", ()))),
            "exclusions": tuple(map(tuple, plain.get("exclusions", ()))),
            "remainders": tuple(map(tuple, plain.get("remainders", ()))),
            "first_layout": tuple(plain.get("first_layout", ())) or None,
            "gaps": tuple(map(Gap._make, plain.get("gaps", ()))),
        }
        return cls(**{**plain, **read})
