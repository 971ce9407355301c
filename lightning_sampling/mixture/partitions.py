"""A source as one source for each value of a column, and how its weight is shared among those."""

import math
from collections.abc import Callable, Mapping
from fractions import Fraction

import numpy as np

from lightning_sampling.config.partitions import OTHERS
from lightning_sampling.config.source import SourceConfig
from lightning_sampling.errors import SamplingError, listing, suggestion
from lightning_sampling.plan.integers import Ints
from lightning_sampling.plan.shares import tempered
from lightning_sampling.sources.keys import KeyColumn, key_text
from lightning_sampling.sources.selection import Selection


def partitioned(name: str, rows: Selection, keys: KeyColumn | None) -> dict[str, Selection]:
    """By the name of each that has rows, or the whole if there is no such column."""
    if keys is None:
        return {name: rows}
    parts = rows.grouped(keys.folder.name, lambda: keys.numbers(rows), len(keys.texts))
    return {
        f"{name}/{text}": part for text, part in zip(keys.texts, parts, strict=True) if len(part)
    }


def among(rows: Selection, excluded: Ints) -> Ints:
    """The excluded rows that a partition has. A history keeps each source's list."""
    return np.intersect1d(rows.origin_rows(rows.addresses()), excluded, assume_unique=True)


def shares_of(
    source: SourceConfig, sizes: Mapping[str, int], worth: Callable[[str], Fraction]
) -> dict[str, Fraction]:
    """Of what weights are shares of. `sizes` are the training samples of each partition."""
    rule, where = source.partition_weights, f"{source.where}.partition_weights.weights"
    if rule.weights is None:
        weights = {name: Fraction(size and size * worth(name)) for name, size in sizes.items()}
        if heat := rule.temperature:
            weights = {name: w and tempered(math.ceil(w), heat) for name, w in weights.items()}
    else:
        values = {name.removeprefix(f"{source.name}/"): name for name in sizes}
        given = {key_text(value): weight for value, weight in rule.weights.items()}
        for value in given.keys() - {*values, OTHERS}:
            raise SamplingError(
                f"{where}: {value!r} is no value in the column {source.partition_by!r}. "
                f"{suggestion(value, values)}"
            )
        trained = {value: name for value, name in values.items() if sizes[name]}
        if OTHERS not in given and (unset := sorted(trained.keys() - given.keys())):
            raise SamplingError(
                f"{where}: leaves out {listing(unset)}. Name those, or give '*' a weight for all "
                "others, which may be 0."
            )
        weights = dict.fromkeys(sizes, Fraction(0))
        weights |= {name: given[v if v in given else OTHERS] for v, name in trained.items()}
    if not (total := sum(weights.values())) and any(sizes.values()):
        raise SamplingError(f"{where}: gives no weight to a value with training rows. Raise one.")
    return {name: weight / (total or 1) for name, weight in weights.items()}
