"""Divide a source into one source for each value of a column, and share its weight among them.

With `partition_by: lang`, the source `web` becomes `web/de`, `web/en` and so on.
"""

import math
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any

from lightning_sampling.config.source import OTHER_PARTITIONS, SourceConfig
from lightning_sampling.errors import SamplingError, join_names, suggest
from lightning_sampling.order.shares import apply_temperature
from lightning_sampling.sources.key_column import KeyColumn, key_text
from lightning_sampling.sources.selection import Selection


def split_into_partitions(
    name: str, rows: Selection, keys: KeyColumn | None
) -> dict[str, Selection]:
    """Return each partition that has rows, by name. Without `keys`, that is the source itself."""
    if keys is None:
        return {name: rows}
    parts = rows.grouped(keys.folder.name, lambda: keys.numbers(rows), len(keys.texts))
    return {
        f"{name}/{text}": part for text, part in zip(keys.texts, parts, strict=True) if len(part)
    }


def partition_shares(
    source: SourceConfig, sizes: Mapping[str, int], worth: Callable[[str], Fraction]
) -> dict[str, Fraction]:
    """Return each partition's fraction of its source, in the unit of `weigh_by`.

    `sizes` has each partition's training samples, and `worth` gives its mean sample in that unit.
    """
    rule, where = source.partition_weights, f"{source.where}.partition_weights.weights"
    weights = dict.fromkeys(sizes, Fraction(0))
    if rule.weights is not None:
        weights |= _stated_weights(source, rule.weights, sizes, where)
    else:
        for name, size in sizes.items():
            if size:
                weights[name] = size * worth(name)
                if rule.temperature:
                    weights[name] = apply_temperature(math.ceil(weights[name]), rule.temperature)
    total = sum(weights.values())
    if not total and any(sizes.values()):
        raise SamplingError(f"{where}: gives no weight to a value with training rows. Raise one.")
    return {name: weight / (total or 1) for name, weight in weights.items()}


def _stated_weights(
    source: SourceConfig, stated: Mapping[Any, Fraction], sizes: Mapping[str, int], where: str
) -> dict[str, Fraction]:
    """Return the weight that the config gives each partition that has training rows."""
    names = {name.removeprefix(f"{source.name}/"): name for name in sizes}
    given = {key_text(value): weight for value, weight in stated.items()}
    for value in given:
        if value not in names and value != OTHER_PARTITIONS:
            raise SamplingError(
                f"{where}: {value!r} is no value in the column {source.partition_by!r}. "
                f"{suggest(value, names)}"
            )
    trained = {value: name for value, name in names.items() if sizes[name]}
    if OTHER_PARTITIONS not in given and (unset := sorted(trained.keys() - given.keys())):
        raise SamplingError(
            f"{where}: leaves out {join_names(unset)}. Name those, or give '*' a weight for all "
            "others, which may be 0."
        )
    return {
        name: given[value if value in given else OTHER_PARTITIONS]
        for value, name in trained.items()
    }
