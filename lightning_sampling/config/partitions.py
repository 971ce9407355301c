"""How a source's samples are shared among its partitions."""

from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from lightning_sampling.config.options import Options

OTHERS = "*"


@dataclass(frozen=True)
class PartitionWeights:
    """With neither, by size."""

    temperature: Fraction | None = None
    weights: Mapping[Any, Fraction] | None = None
    """By value, as it was written."""


def read_partition_weights(options: Options, key: str) -> PartitionWeights:
    value = options.get(key)
    if value in ("size", "equal"):
        return PartitionWeights(weights={OTHERS: Fraction(1)} if value == "equal" else None)
    if not (isinstance(value, Mapping) and list(value) in (["temperature"], ["weights"])):
        options.fail(
            key, "is not a choice. Use size, equal, {temperature: 2} or {weights: {en: 3, de: 1}}."
        )
    inner = Options(value, options.where(key), value)
    if "weights" not in inner:
        return PartitionWeights(inner.number("temperature", least=Fraction(1, 100)))
    named = inner.mapping("weights", "{en: 3, de: 1}")
    weights = Options(named, inner.where("weights"), named)
    numbers = {name: number for name in named if (number := weights.number(name)) is not None}
    if not any(numbers.values()):
        inner.fail("weights", "gives no partition a weight. Raise one above 0.")
    return PartitionWeights(weights=numbers)
