"""Slices such as `train[:80%]+validation`, with the boundaries that `datasets` gives them."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, combinations
from typing import NamedTuple

import datasets

from lightning_sampling.errors import SamplingError, listing
from lightning_sampling.mixture.carving import SizedSplit
from lightning_sampling.mixture.overlap import Holding
from lightning_sampling.on_demand.rows import BlockRows
from lightning_sampling.sources.joined import JoinedRows

_FORM = "Write it as train[:80%], train[100:200] or train[:-10]+validation, in whole numbers."
_SPELLING = re.compile(r"large_|_view|\b(item|element): |(?<=int)\d+")
"""What differs between Arrow types whose values are the same in Python."""


class Slice(NamedTuple):
    split: str
    begin: int
    end: int


def read_slices(spec: str, where: str, size_of: Callable[[str], int]) -> list[Slice]:
    slices = []
    for term in spec.split("+"):
        # Apart from the name, since `datasets` takes fewer names than a mapping does.
        name, bracket, bounds = term.strip().partition("[")
        size = size_of(name)
        try:
            instruction = datasets.ReadInstruction.from_spec(f"split{bracket}{bounds}")
            (span,) = instruction.to_absolute({"split": size})
        except ValueError as error:
            raise SamplingError(
                f"{where}: {spec!r} is no slice of {size:,} rows. {_FORM}"
            ) from error
        slices.append(Slice(name, span.from_, max(span.to, span.from_)))
    return slices


def check_units(spec: str, where: str) -> None:
    """`datasets` would take both bounds of `[10:50%]` for percentages."""
    if re.search(r"\[-?0*[1-9][\d_]*:[^\]]*%|%:-?0*[1-9][\d_]*\]", spec):
        raise SamplingError(f"{where}: {spec!r} mixes rows and percentages in one slice. {_FORM}")


def holdings_of(slices: Sequence[Slice], wholes: Mapping[str, SizedSplit]) -> list[Holding]:
    """`train[:10%]` is a part of `train`, though its name is another."""
    holdings = []
    for name, begin, end in slices:
        by_place = {holding.place: holding for holding in wholes[name].holdings}
        frame = hash((len(wholes[name].rows), *by_place))
        holdings += [held._replace(begin=begin, end=end, frame=frame) for held in by_place.values()]
    return holdings


def sliced(slices: Sequence[Slice], wholes: Mapping[str, SizedSplit], where: str) -> SizedSplit:
    """Its rows keep the numbers that they have in the whole splits, one after another."""
    splits = {name: wholes[name] for name, *_ in slices}
    sizes = (len(split.rows) for split in splits.values())
    first = dict(zip(splits, accumulate(sizes, initial=0), strict=False))
    whole = _joined(splits, first, where)
    spans = sorted((first[name] + begin, first[name] + end) for name, begin, end in slices)
    unparsed = [f for f in whole.unparsed if any(begin <= f.row < end for begin, end in spans)]
    return replace(whole, spans=spans, unparsed=unparsed, holdings=holdings_of(slices, wholes))


def count_left_out(slices: Sequence[Slice], size: int) -> int:
    """Of one split's rows."""
    covered = reached = 0
    for _, begin, end in sorted(slices):
        covered, reached = covered + max(end - max(begin, reached), 0), max(reached, end)
    return size - covered


def _joined(splits: Mapping[str, SizedSplit], first: Mapping[str, int], where: str) -> SizedSplit:
    members = list(splits.values())
    if len(members) == 1:
        return members[0]
    if isinstance(members[0].rows, BlockRows):
        raise SamplingError(
            f"{where}: cannot join {listing(splits)} under on_demand. List their files under one "
            "name in path."
        )
    for (name, split), (other_name, other) in combinations(splits.items(), 2):
        if difference := _difference(split, other):
            raise SamplingError(
                f"{where}: cannot join {name} and {other_name}, which differ in {difference}. Make "
                "each a source, or list their files under one name in path."
            )
    return SizedSplit(
        JoinedRows([split.rows for split in members]),
        any(split.is_table for split in members),
        sum(split.remainder for split in members),
        [f._replace(row=first[name] + f.row) for name in splits for f in splits[name].unparsed],
        classes=members[0].classes,
        is_custom=any(split.is_custom for split in members),
    )


def _difference(one: SizedSplit, other: SizedSplit) -> str | None:
    if one.classes() != other.classes():
        return "how they number their classes"
    if (view := one.rows.arrow) is None or (other_view := other.rows.arrow) is None:
        return None
    if lone := set(view.all_columns) ^ set(other_view.all_columns):
        return f"having {listing(sorted(lone))}"
    types, others = (
        {field.name: _SPELLING.sub("", str(field.type)) for field in each.table.schema}
        for each in (view, other_view)
    )
    for name in (name for name in types if name in others):
        if types[name] != others[name] and "null" not in types[name] + others[name]:
            return f"the type of {name} ({types[name]}, {others[name]})"
    return None
