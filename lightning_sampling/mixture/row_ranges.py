"""Say which file, or which dataset, each of a split's rows comes from.

A split is a list of ranges. With them a row's number leads to its `__file__`, and to the same row
in any other split that reads that file.

>>> ranges = [RowRange("/data/a.csv", "a.csv", size=3), RowRange("/data/b.csv", "b.csv", size=5)]
>>> [(each.name, each.begin, each.size) for each in cut_ranges(ranges, 2, 4)]
[('a.csv', 2, 1), ('b.csv', 0, 1)]
"""

from __future__ import annotations

import os
from collections.abc import Hashable, Sequence
from functools import cache
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow.compute as pc
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from lightning_sampling.cache.rows import plain_columns
from lightning_sampling.config.datasets import is_instance_of
from lightning_sampling.files.data_file import DataFile
from lightning_sampling.files.local_listing import identify_file
from lightning_sampling.order.integers import Ints, ints
from lightning_sampling.sources.datasets import HuggingFaceRows, fully_used_files

if TYPE_CHECKING:
    import datasets

_MOST_LISTED_INDICES = 1 << 27


class Picks(NamedTuple):
    """Some rows of a `Subset`, and the number that each has in one place."""

    place: Hashable
    rows: Ints
    numbers: Ints


class RowRange(NamedTuple):
    """The consecutive rows of a split that come from one file or dataset."""

    place: Hashable
    """Identifies the file or dataset, and is the same under all its names."""
    name: str | None
    """The rows' `__file__`, or None if they are not known to come from one file."""
    size: int | None
    """The number of rows, which a stream does not know."""
    files: tuple[DataFile, ...] = ()
    """The user's files that decide these rows."""
    begin: int | None = None
    """The first row's number in its place, or None if the range has all rows of that place."""
    picks: tuple[Picks, ...] = ()
    """The rows of a `Subset`, by the place that they are picked from. `begin` counts in that."""

    def by_place(self) -> list[RowRange]:
        """Return the range once for each place that it has rows of."""
        return [self._replace(place=each.place, picks=(each,)) for each in self.picks] or [self]

    def to_place(self, rows: Ints) -> Ints:
        """Return the numbers in the place of some rows, for a range that `by_place` gave."""
        rows = rows + (self.begin or 0)
        return self.picks[0].numbers[np.isin(self.picks[0].rows, rows)] if self.picks else rows

    def from_place(self, numbers: Ints) -> Ints:
        """Return the rows that have some numbers in the place, for a range that `by_place` gave."""
        if self.picks:
            numbers = self.picks[0].rows[np.isin(self.picks[0].numbers, numbers)]
        rows = numbers - (self.begin or 0)
        return rows[(rows >= 0) & (rows < (self.size or 0))]


def ranges_of_files(files: Sequence[DataFile], sizes: Sequence[int] | None) -> list[RowRange]:
    """Return a range for each file. `sizes` are their numbers of rows, if those are known."""
    real_folder = cache(os.path.realpath)
    return [
        RowRange(
            file.address if file.url else identify_file(file.path, real_folder)[0],
            file.relative_name,
            None if sizes is None else sizes[number],
            (file,),
        )
        for number, file in enumerate(files)
    ]


def ranges_of_dataset(
    where: str, place: Hashable, folder: str, paths: Sequence[str], sizes: Sequence[int | None]
) -> list[RowRange]:
    """Return the ranges of a dataset that another library reads.

    Args:
        place: Identifies the dataset.
        folder: The source's path, or nothing if the files are not the user's own.
        paths: The local files that the dataset reads, if they are known.
        sizes: The number of rows in each of its tables, or None for each of its shards.
    """
    files = [_local_file(where, folder, path) for path in paths]
    if len(files) == len(sizes):
        own = zip(ranges_of_files(files, None), sizes, strict=True)
        ranges = [each._replace(size=size) for each, size in own]
        return ranges if folder else [each._replace(name=None, files=()) for each in ranges]
    if None not in sizes:
        sizes = [sum(filter(None, sizes))]
    ranges = [
        RowRange((place, number, len(sizes)), None, size) for number, size in enumerate(sizes)
    ]
    return [ranges[0]._replace(files=tuple(files) if folder else ()), *ranges[1:]]


def ranges_of_folder(
    where: str, place: Hashable, folder: str, paths: Sequence[str], dataset: Any
) -> list[RowRange]:
    """Return the ranges of the dataset of a local folder with these files.

    In a folder of pictures or sounds, each row is a file.
    """
    media = _list_media_paths(dataset)
    if not media:
        return ranges_of_dataset(where, place, folder, paths, [len(dataset)])
    ranges = ranges_of_dataset(where, place, folder, media, [1] * len(media))
    tables = (path for path in paths if os.path.basename(path).startswith("metadata."))
    metadata = [_local_file(where, folder, path) for path in tables]
    return [ranges[0]._replace(files=(*ranges[0].files, *metadata)), *ranges[1:]]


def ranges_of_object(where: str, dataset: Any) -> list[RowRange]:
    """Return the ranges of a dataset, with the places of those that it picks from or joins."""
    if type(dataset) is ConcatDataset:
        return [each for part in dataset.datasets for each in ranges_of_object(where, part)]
    if type(dataset) is Subset and 0 < len(dataset) <= _MOST_LISTED_INDICES:
        inner = ranges_of_object(where, dataset.dataset)
        indices, starts = ints(dataset.indices), np.cumsum([0, *(each.size or 0 for each in inner)])
        indices = np.where(indices < 0, indices + starts[-1], indices)
        order = indices.argsort(kind="stable")
        edges = pairwise(indices[order].searchsorted(starts))
        picks = (
            _pick(part, order[begin:end], indices[order[begin:end]] - start)
            for each, start, (begin, end) in zip(inner, starts, edges, strict=False)
            for part in each.by_place()
        )
        return [RowRange((id(dataset), 0, 1), None, len(dataset), picks=tuple(picks))]
    if is_instance_of(dataset, "datasets.Dataset"):
        files = list(filter(os.path.isfile, fully_used_files(dataset)))
        sizes = HuggingFaceRows(where, dataset).rows_per_file
        # A selection has other rows than its tables, and is known by its own fingerprint.
        sizes = sizes if sum(sizes) == len(dataset) else [len(dataset)]
        return ranges_of_dataset(where, dataset._fingerprint, "", files, sizes)
    return [RowRange((identify_object(dataset), 0, 1), None, len(dataset))]


def identify_object(dataset: Any) -> Hashable:
    """Return a place that is equal for objects which hold the same columns, or else their `id`."""
    if type(dataset) is TensorDataset:
        return tuple(map(id, dataset.tensors))
    # The config holds a copy of a dict, but its columns are the user's own objects.
    return tuple(map(id, dataset.values())) if type(dataset) is dict else id(dataset)


def _pick(part: RowRange, rows: Ints, indices: Ints) -> Picks:
    """Return the rows of a `Subset` that lie in one place. `indices` count in the part's range."""
    if not part.picks:
        return Picks(part.place, rows, indices)
    numbers = np.full(part.size or 0, -1)
    numbers[part.picks[0].rows] = part.picks[0].numbers
    is_inside = numbers[indices] >= 0
    return Picks(part.place, rows[is_inside], numbers[indices][is_inside])


def may_repeat_rows(ranges: Sequence[RowRange]) -> bool:
    """Return whether two rows of some ranges may be one row of a place."""
    parts = [part for each in ranges for part in each.by_place()]
    picked = (part.picks[0].numbers for part in parts if part.picks)
    has_repeats = any(len(np.unique(numbers)) < len(numbers) for numbers in picked)
    return has_repeats or len({part.place for part in parts}) < len(parts)


def cut_ranges(ranges: Sequence[RowRange], begin: int, end: int) -> list[RowRange]:
    """Return the ranges of some consecutive rows of a split with a length."""
    cut, first = [], 0
    for each in ranges:
        size = each.size or 0
        low, high = max(begin - first, 0), min(end - first, size)
        if low < high:
            cut.append(each._replace(size=high - low, begin=(each.begin or 0) + low))
        first += size
    return cut


def _list_media_paths(dataset: datasets.Dataset) -> list[str]:
    """Return each row's picture or sound file, or none unless every row has a local one."""
    plain = plain_columns(dataset.features)
    table = dataset.data.table
    for name in (name for name in dataset.features if name not in plain):
        if "path" in getattr(table.schema.field(name).type, "names", ()):
            paths = pc.struct_field(table[name], "path").to_pylist()
            return paths if all(path and os.path.isfile(path) for path in paths) else []
    return []


def _local_file(where: str, folder: str, path: str) -> DataFile:
    name = os.path.relpath(path, os.path.expanduser(folder) or None).replace(os.sep, "/")
    return DataFile.local(where, {}, path, name)
