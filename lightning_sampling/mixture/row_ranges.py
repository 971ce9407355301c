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
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np
import pyarrow.compute as pc
from torch.utils.data import Subset

from lightning_sampling.cache.rows import plain_columns
from lightning_sampling.config.datasets import is_instance_of
from lightning_sampling.files.data_file import DataFile
from lightning_sampling.files.local_listing import identify_file
from lightning_sampling.order.integers import Ints

if TYPE_CHECKING:
    import datasets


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
    numbers: Ints | None = None
    """Each row's number in its place, if the rows are a `Subset` of it."""

    def to_place(self, rows: Ints) -> Ints:
        """Return the numbers in the place of some of the range's rows."""
        rows = rows + (self.begin or 0)
        return rows if self.numbers is None else self.numbers[rows]

    def from_place(self, numbers: Ints) -> Ints:
        """Return the range's rows that have some numbers in the place."""
        if self.numbers is not None:
            numbers = np.flatnonzero(np.isin(self.numbers, numbers))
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


def ranges_of_subset(subset: Subset[Any]) -> list[RowRange]:
    """Return the range of a `Subset`, whose place is the dataset that it picks rows from."""
    dataset, numbers = subset, np.arange(len(subset))
    while type(dataset) is Subset:
        numbers = np.asarray(dataset.indices, np.int64)[numbers]
        dataset = cast(Any, dataset.dataset)
    is_table = is_instance_of(dataset, "datasets.Dataset")
    place = vars(dataset)["_fingerprint"] if is_table else id(dataset)
    return [RowRange((place, 0, 1), None, len(subset), numbers=numbers)]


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
