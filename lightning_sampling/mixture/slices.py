"""Slice and join splits, as in `train[:80%]+validation`.

The bounds are those that `datasets` gives. Rows keep the numbers that they have in their split, and
joined splits count on in the order in which they are first named.

>>> parse_slices("train[:80%]+validation", "split", {"train": 50, "validation": 7})
[Slice(split='train', begin=0, end=40), Slice(split='validation', begin=0, end=7)]
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, combinations
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from lightning_sampling.cache.fingerprint import fingerprint
from lightning_sampling.cache.rows import Rows
from lightning_sampling.errors import SamplingError, join_names
from lightning_sampling.mixture.overlap import Extent
from lightning_sampling.mixture.row_ranges import RowRange, cut_ranges
from lightning_sampling.mixture.split import SizedSplit, Split, StreamedSplit
from lightning_sampling.order.integers import Ints
from lightning_sampling.streams.shards import IterableShard

if TYPE_CHECKING:
    import datasets

_HOW_TO_WRITE = (
    "Write it as train[:80%], train[100:200] or train[:-10]+validation, in whole numbers."
)
_TYPE_VARIANTS = re.compile(r"large_|_view|\b(item|element): |(?<=int)\d+")
"""What differs in the names of Arrow types whose values are the same in Python."""


class Slice(NamedTuple):
    """A range of the rows of one split."""

    split: str
    begin: int
    end: int


def split_names(spec: str) -> list[str]:
    """Return the split that each term names, such as `train` and `test` in `train[:5]+test`."""
    return [term.strip().partition("[")[0] for term in spec.split("+")]


def parse_slices(spec: str, where: str, sizes: Mapping[str, int]) -> list[Slice]:
    """Return the rows that each term stands for, given the size of each split."""
    import datasets

    slices = []
    for term in spec.split("+"):
        name, bracket, bounds = term.strip().partition("[")
        try:
            # `datasets` gets only the bounds, since it allows fewer names than a mapping does.
            instruction = datasets.ReadInstruction.from_spec(f"split{bracket}{bounds}")
            (span,) = instruction.to_absolute({"split": sizes[name]})
        except ValueError as error:
            raise SamplingError(
                f"{where}: {spec!r} is no slice of {sizes[name]:,} rows. {_HOW_TO_WRITE}"
            ) from error
        slices.append(Slice(name, span.from_, max(span.to, span.from_)))
    return slices


def check_units(spec: str, where: str) -> None:
    """Raise for a slice such as `[10:50%]`, whose 10 `datasets` would take for a percentage."""
    if re.search(r"\[-?0*[1-9][\d_]*:[^\]]*%|%:-?0*[1-9][\d_]*\]", spec):
        raise SamplingError(
            f"{where}: {spec!r} mixes rows and percentages in one slice. {_HOW_TO_WRITE}"
        )


def extents_of_slices(slices: Sequence[Slice], splits: Mapping[str, SizedSplit]) -> list[Extent]:
    """Return the extents of the sliced splits, each narrowed to its slice's range."""
    extents = []
    for name, begin, end in slices:
        by_place = {extent.place: extent for extent in splits[name].extents}
        sliced_split = hash((len(splits[name].rows), *by_place))
        for extent in by_place.values():
            extents.append(extent._replace(begin=begin, end=end, sliced_split=sliced_split))
    return extents


def take_slices(
    joined: SizedSplit, slices: Sequence[Slice], splits: Mapping[str, SizedSplit]
) -> SizedSplit:
    """Return the slices as one split. `joined` has the rows of `splits`, one after another."""
    offsets = dict(zip(splits, _offsets(list(splits.values())), strict=True))
    spans = sorted((offsets[name] + begin, offsets[name] + end) for name, begin, end in slices)
    unparsed = [f for f in joined.unparsed if any(begin <= f.row < end for begin, end in spans)]
    extents = extents_of_slices(slices, splits)
    return replace(joined, spans=spans, unparsed=unparsed, extents=extents)


def slice_tables(
    tables: Mapping[str, datasets.Dataset], slices: Sequence[Slice]
) -> datasets.Dataset:
    """Return the slices of some Hugging Face datasets as one, in the order written."""
    import datasets

    parts = [tables[name].select(range(begin, end)) for name, begin, end in slices if begin < end]
    return datasets.concatenate_datasets(parts or [tables[slices[0].split].select([])])


def is_numbered_from_zero(slices: Sequence[Slice], splits: Mapping[str, SizedSplit]) -> bool:
    """Return whether the slices' rows, in the order written, have the numbers 0, 1, 2 and so on."""
    offsets = dict(zip(splits, _offsets(list(splits.values())), strict=True))
    count = 0
    for name, begin, end in slices:
        if offsets[name] + begin != count:
            return False
        count += end - begin
    return True


def count_unsliced_rows(slices: Sequence[Slice], size: int) -> int:
    """Return how many of a split's `size` rows are in none of these slices."""
    covered = reached = 0
    for _, begin, end in sorted(slices):
        covered += max(end - max(begin, reached), 0)
        reached = max(reached, end)
    return size - covered


def check_joinable(splits: Mapping[str, Split], where: str) -> None:
    """Raise if the splits are known to differ in their columns, their types or their classes."""
    for (name, split), (other_name, other) in combinations(splits.items(), 2):
        if difference := _describe_difference(split, other):
            raise SamplingError(
                f"{where}: cannot join {name} and {other_name}, which differ in {difference}. Make "
                "each a source of its own."
            )


def join_sized(splits: Sequence[SizedSplit]) -> SizedSplit:
    """Return a split with the rows of these, one after another."""
    unparsed = [
        failure._replace(row=offset + failure.row)
        for split, offset in zip(splits, _offsets(splits), strict=True)
        for failure in split.unparsed
    ]
    return SizedSplit(
        _JoinedRows([split.rows for split in splits]),
        leftover_tokens=sum(split.leftover_tokens for split in splits),
        unparsed=unparsed,
        is_table=any(split.is_table for split in splits),
        classes=splits[0].classes,
        is_custom=any(split.is_custom for split in splits),
        is_read_whole=all(split.is_read_whole for split in splits),
        list_ranges=partial(join_ranges, splits),
    )


def join_streams(splits: Sequence[tuple[str, StreamedSplit]]) -> StreamedSplit:
    """Return a stream with the shards of these named splits, one after another."""
    streams = [split for _, split in splits]

    def count_rows() -> int | None:
        counts = [stream.count_rows() for stream in streams]
        return None if None in counts else sum(filter(None, counts))

    # Each iterable numbers its shards from 0, and `origin.files` must tell them apart.
    shards = [
        replace(shard, name=f"{name}, {shard.name}") if isinstance(shard, IterableShard) else shard
        for name, split in splits
        for shard in split.shards
    ]
    has_files = all(stream.files for stream in streams)
    return StreamedSplit(
        shards,
        count_rows,
        is_table=any(stream.is_table for stream in streams),
        files=[file for stream in streams for file in stream.files or ()] if has_files else None,
        extents=[extent for stream in streams for extent in stream.extents],
        classes=streams[0].classes,
        list_ranges=partial(join_ranges, streams),
    )


def join_ranges(splits: Sequence[Split]) -> list[RowRange]:
    """Return the ranges of some splits, one after another."""
    return [each for split in splits for each in split.list_ranges()]


def slice_ranges(slices: Sequence[Slice], splits: Mapping[str, SizedSplit]) -> list[RowRange]:
    """Return the ranges of some slices, in the order written."""
    cuts = (cut_ranges(splits[name].list_ranges(), begin, end) for name, begin, end in slices)
    return [each for cut in cuts for each in cut]


def _offsets(splits: Sequence[SizedSplit]) -> list[int]:
    """Return the number that each split's first row gets when they are joined."""
    return list(accumulate((len(split.rows) for split in splits[:-1]), initial=0))


def _describe_difference(one: Split, other: Split) -> str | None:
    """Return what two splits are known to differ in, or None if they can be joined."""
    if type(one) is not type(other):
        return "having a length"
    if one.classes() != other.classes():
        return "how they number their classes"
    if not (isinstance(one, SizedSplit) and isinstance(other, SizedSplit)):
        return None
    view, other_view = one.rows.arrow, other.rows.arrow
    columns = view.all_columns if view else one.columns
    other_columns = other_view.all_columns if other_view else other.columns
    if columns is None or other_columns is None:
        return None
    if unshared := set(columns) ^ set(other_columns):
        return f"having {join_names(sorted(unshared))}"
    if view is None or other_view is None:
        return None
    types, other_types = (
        {field.name: _TYPE_VARIANTS.sub("", str(field.type)) for field in each.table.schema}
        for each in (view, other_view)
    )
    for name, kind in types.items():
        other_kind = other_types.get(name, kind)
        if kind != other_kind and "null" not in kind + other_kind:
            return f"the type of {name} ({kind}, {other_kind})"
    return None


class _JoinedRows(Rows):
    """The rows of several splits, one after another."""

    def __init__(self, members: Sequence[Rows]) -> None:
        self._members = members
        self._offsets = np.cumsum([0, *map(len, members)])

    def __len__(self) -> int:
        return int(self._offsets[-1])

    @property
    def identity(self) -> str:
        return fingerprint("joined", [rows.identity for rows in self._members])

    @property
    def stored_identity(self) -> str | None:
        identities = [rows.stored_identity for rows in self._members]
        return None if None in identities else fingerprint("joined", identities)

    def check_files(self, indices: Ints | None) -> None:
        if indices is None:
            for rows in self._members:
                rows.check_files(None)
        else:
            for rows, _, local in self._group_by_member(indices):
                rows.check_files(local)

    def read(self, indices: Ints) -> list[Any]:
        return self._gather(indices, lambda rows, local: rows.read(local))

    def read_uniform(self, indices: Ints) -> list[Any]:
        return self._gather(indices, lambda rows, local: rows.read_uniform(local))

    def read_stored(self, indices: Ints) -> list[Any]:
        return self._gather(indices, lambda rows, local: rows.read_stored(local))

    def _gather(self, indices: Ints, read: Callable[[Rows, Ints], list[Any]]) -> list[Any]:
        found: dict[int, Any] = {}
        for rows, positions, local in self._group_by_member(indices):
            found.update(zip(positions.tolist(), read(rows, local), strict=True))
        return [found[position] for position in range(len(indices))]

    def _group_by_member(self, indices: Ints) -> Iterator[tuple[Rows, Ints, Ints]]:
        """Yield each member that has some of the rows, their positions in `indices`, and their
        indices within the member."""
        members = self._offsets.searchsorted(indices, "right") - 1
        for member in np.unique(members).tolist():
            positions = np.flatnonzero(members == member)
            yield self._members[member], positions, indices[positions] - self._offsets[member]
