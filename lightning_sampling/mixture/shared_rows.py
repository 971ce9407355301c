"""Keep the rows that one split evaluates out of the training of any other split that has them.

Two splits share a row if it is the same row of the same file or dataset. A file is the same under
any name or link, and so is a copy of it. The rows are compared after `limit` and `filter`, so two
views of one file that share none are left as they are.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence

import numpy as np

from lightning_sampling.errors import SamplingError, join_names
from lightning_sampling.files.checksums import FileIndex, FileRecord
from lightning_sampling.files.paths import MEDIA_SUFFIXES
from lightning_sampling.mixture.overlap import ExtentIndex
from lightning_sampling.mixture.row_ranges import RowRange, may_repeat_rows
from lightning_sampling.mixture.training_split import TrainingSplit
from lightning_sampling.mixture.training_stream import TrainingStream
from lightning_sampling.mixture.used_split import UsedSplit
from lightning_sampling.order.integers import MAX_SIZE, Ints, ints
from lightning_sampling.sources.replacements import exclusion_keys

Training = TrainingSplit | TrainingStream
Pairs = list[tuple[int, int]]
"""The numbers of the ranges in which an evaluated split and a training split read one place."""

_MOST_COMPARED_ROWS = 1 << 27


def withhold_shared_rows(uses: Sequence[UsedSplit]) -> None:
    """Take the rows that any split holds out from the training rows of all others."""
    trained = [use for use in uses if isinstance(use, Training) and use.is_trained]
    evaluated = [use for use in uses if any(map(len, use.held_out.values()))]
    # An object that is joined to itself, to oversample it, shares rows with itself.
    objects = (use for use in evaluated if use.source.path is None and use.split.size)
    repeating = {use for use in objects if may_repeat_rows(use.content.ranges)}
    if not (trained and evaluated) or (len({*trained, *evaluated}) < 2 and not repeating):
        return
    places = _find_places([*dict.fromkeys([*trained, *evaluated])])
    readers, extents = defaultdict(list), ExtentIndex[Training]()
    for training in trained:
        extents.add(training, training.split.extents)
        for number, place in enumerate(places[training]):
            readers[place].append((training, number))

    covered = defaultdict[Training, set[int]](set)
    for use in evaluated:
        pairs = defaultdict[Training, Pairs](list)
        for own, place in enumerate(places[use]):
            for training, theirs in readers.get(place, ()):
                pairs[training].append((own, theirs))
        for training, _ in extents.find_overlaps(use.split.extents):
            pairs.setdefault(training, [])
        for training, shared in pairs.items():
            if (training is not use or use in repeating) and not _is_kept_on_purpose(use, training):
                covered[training].update(_withhold(use, training, shared))
                if len(covered[training]) == len(places[training]):
                    raise _no_rows_left_error(use, training)


def _is_kept_on_purpose(use: UsedSplit, training: Training) -> bool:
    """Return whether `duplicates: keep` lets an object be evaluated on what it trains on."""
    are_objects = use.source.path is None and training.source.path is None
    return are_objects and use.builder.config.duplicates == "keep"


def _withhold(use: UsedSplit, training: Training, pairs: Pairs) -> set[int]:
    """Take one split's held-out rows from another's training rows.

    Return the ranges of a training stream that have no row left.
    """
    own, theirs = use.content.placed_ranges, training.content.placed_ranges
    is_too_large = sum(map(len, use.held_out.values())) > _MOST_COMPARED_ROWS
    has_numbers = _has_own_ranges(use) and _has_own_ranges(training)
    is_numbered_alike = all(_may_be_numbered_alike(own[a], theirs[b]) for a, b in pairs)
    if is_too_large or not (pairs and has_numbers and is_numbered_alike):
        raise SamplingError(
            f"{use.source.where}: evaluates rows of {_name_data(use, pairs)}, which {training} "
            "trains on, and the two are read so differently that their rows cannot be compared. "
            "Read it in one way, or give each file to one of them."
        )
    covered, their_firsts = set(), _find_edges(training)[0]
    for role, held in use.held_out.items():
        shared = [ints([])]
        for (number, other), rows in _locate(use, held.numbers(), pairs):
            if isinstance(training, TrainingStream):
                shared.append(
                    training.stream.training_rows_among(exclusion_keys(ints(other), rows))
                )
                if len(rows) == own[number].size and own[number].begin is None:
                    covered.add(other)
            else:
                shared.append(theirs[other].from_place(rows) + their_firsts[other])
        _withhold_rows(use, role, training, np.unique(np.concatenate(shared)), pairs)
    return covered


def _withhold_rows(use: UsedSplit, role: str, training: Training, rows: Ints, pairs: Pairs) -> None:
    if isinstance(training, TrainingSplit):
        rows = training.rows["train"].among(rows)
        if 0 < len(rows) == len(training.rows["train"]):
            raise _no_rows_left_error(use, training)
    if not len(rows := np.setdiff1d(rows, training.withheld)):
        return
    if training.builder.keeps_release_rules:
        # Such a run has trained on the rows, and goes on doing so to keep its order.
        if use.builder.config.duplicates != "keep":
            use.recall.refusals.setdefault(
                role,
                f"{use.source.where}.{role}_split: evaluates {len(rows):,} rows of "
                f"{_name_data(use, pairs)} that {training} has trained on, since the run began on "
                "an earlier release. Start a new run, which leaves them out of training, or set "
                "duplicates: keep to go on scoring them.",
            )
        return
    if training.recall.was_trained and not training.recall.change and use.find_rows_in_doubt(role):
        use.recall.refuse_trained(role, f"{len(rows):,} of them are training rows of {training}")
    training.withhold(rows)


def _locate(use: UsedSplit, numbers: Ints, pairs: Pairs) -> Iterator[tuple[tuple[int, int], Ints]]:
    """Yield each pair of ranges that has some of these rows, with their numbers in the file."""
    firsts, ends = _find_edges(use)
    lows, highs = numbers.searchsorted(firsts), numbers.searchsorted(ends)
    for own, theirs in pairs:
        if lows[own] < highs[own]:
            rows = numbers[lows[own] : highs[own]] - firsts[own]
            yield (own, theirs), use.content.placed_ranges[own].to_place(rows)


def _find_edges(use: UsedSplit) -> tuple[Ints, Ints]:
    """Return the row at which each of a split's `placed_ranges` begins, and the row after it."""
    places = [len(each.picks) or 1 for each in use.content.ranges]
    return use.first_rows.repeat(places), np.append(use.first_rows[1:], MAX_SIZE).repeat(places)


def _has_own_ranges(use: UsedSplit) -> bool:
    """Return whether a stream has one range for each shard. Joining may change its shards."""
    return use.split.size is not None or len(use.content.ranges) == len(use.first_rows)


def _may_be_numbered_alike(one: RowRange, other: RowRange) -> bool:
    """Return False if two ranges each have all of one file, and yet differ in their sizes."""
    whole = (each for each in (one, other) if each.begin is None and not each.picks)
    return len({each.size for each in whole} - {None}) < 2


def _find_places(uses: Sequence[UsedSplit]) -> dict[UsedSplit, list[Hashable]]:
    """Return the place of each range of each split. A file's copies get the place of the first."""
    places = {use: [each.place for each in use.content.placed_ranges] for use in uses}
    # Equal pictures are duplicates, which `duplicates` decides on.
    files = [
        (use, number, each.files[0].size)
        for use in uses
        for number, each in enumerate(use.content.ranges)
        if each.name is not None and each.files[0].suffix not in MEDIA_SUFFIXES
    ]
    users = Counter(size for _, size in {(use, size) for use, _, size in files})
    candidates = [(use, number) for use, number, size in files if users[size] > 1]
    records: list[FileRecord] = [use.content.files[number] for use, number in candidates]
    index = FileIndex(records)
    for (use, number), record in zip(candidates, records, strict=True):
        for first in index.find(record)[:1]:
            owner, own_number = candidates[first]
            places[use][number] = places[owner][own_number]
    return places


def _name_data(use: UsedSplit, pairs: Pairs) -> str:
    ranges = (use.content.placed_ranges[own] for own, _ in pairs)
    names = [file.name for each in ranges for file in each.files]
    return join_names(dict.fromkeys(names or (extent.name for extent in use.split.extents)), 3)


def _no_rows_left_error(use: UsedSplit, training: Training) -> SamplingError:
    fix = "Give each file to one of them, or hold out a share with val_split."
    if use.source.path is None and training.source.path is None:
        fix = "Hold out a share with val_split, or set duplicates: keep to score trained rows."
    return SamplingError(
        f"{use.source.where}: evaluates all the rows of {_name_data(use, [])} that {training} "
        f"trains on, so held-out rows would leak. {fix}"
    )
