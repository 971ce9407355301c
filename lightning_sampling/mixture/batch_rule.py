"""Read the values that `distinct_by` or `class_batches` goes by, and check that it can be met."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import xxhash

from lightning_sampling.cache.failures import BadRow
from lightning_sampling.config.batch_rules import ROW
from lightning_sampling.config.conditions import FILE_COLUMN
from lightning_sampling.config.module import Config
from lightning_sampling.errors import SamplingError, short_repr
from lightning_sampling.mixture.used_split import UsedSplit
from lightning_sampling.order.classes import NO_CLASS, ClassOrder
from lightning_sampling.order.integers import Ints, Keys, hashed, ints, make_key
from lightning_sampling.order.layout import Layout, Rule, global_batches
from lightning_sampling.order.row_weights import WeightedOrder
from lightning_sampling.order.schedule import Schedule
from lightning_sampling.order.shuffles import Mask
from lightning_sampling.order.sorting import Floats
from lightning_sampling.sources.fields import pick_column
from lightning_sampling.sources.randomness import fork_generators
from lightning_sampling.sources.sized import SizedSource

_CHECKED_VALUES = 128
"""This many of each source's most frequent values are counted over all sources."""


class _SourceValues(NamedTuple):
    """The values of one source's or partition's training samples."""

    source: SizedSource
    values: Keys
    """The hashes of each sample's values, as a row."""
    is_kept: Mask
    """Whether each sample is given when it is drawn."""

    def count_shares(self) -> tuple[Keys, Floats]:
        """Return the different values in ascending order, and the share of draws that has each."""
        order, values = self.source.row_order, np.sort(self.values)
        if isinstance(order, ClassOrder):
            classes = np.unique(values[order.drawable])
            return classes, np.full(len(classes), 1 / len(classes))
        weights = order.weights if isinstance(order, WeightedOrder) else np.ones(len(values))
        # A value that a row has in two columns counts once.
        is_counted = self.is_kept[:, None] & (np.diff(values, prepend=~values[:, :1]) != 0)
        different, numbers = np.unique(values, return_inverse=True)
        totals = np.bincount(numbers.ravel(), (is_counted * weights[:, None]).ravel())
        return different, totals / (weights.sum(dtype=np.float64) or 1)


class BatchRule:
    """The rule of a mixture's training batches. Under `class_batches` it sets the sources' order.

    Args:
        uses: The open splits of each source.
        names: The names of the sources and partitions, by their numbers.
    """

    def __init__(
        self, config: Config, uses: Mapping[str, Sequence[UsedSplit]], names: Sequence[str]
    ) -> None:
        self._config, self._option = config, config.batch_rule or ""
        by_class = config.class_batches
        self._columns = (by_class.by,) if by_class else config.distinct_by or ()
        self._numbers = {name: number for number, name in enumerate(names)}
        self._sources: dict[int, _SourceValues] = {}
        trained = [own[0] for own in uses.values() if own[0].is_trained and own[0].rows["train"]]
        columns = [self._find_columns(use) for use in trained]
        for column in self._columns:
            if trained and not any(column in own for own in columns):
                _read_first_value(trained[0], self._option, column)
        for use, own in zip(trained, columns, strict=True):
            self._read_values(use, own)
        orders = [each.source.row_order for each in self._sources.values()]
        counts = [each.class_count for each in orders if isinstance(each, ClassOrder) and each.size]
        rows = by_class.rows if by_class else 0
        self.rule = Rule(bool(config.bucketing), rows, min(counts, default=0))

    def values_of(self, numbers: Ints, rows: Ints) -> tuple[Keys, Mask]:
        """Return the values of some samples, and whether each may be given.

        The values that a source had before it changed or left the config are unknown. Its samples
        get arbitrary ones here, and a lookup refuses the past steps that they were in.
        """
        values = np.arange(len(rows), dtype=np.uint64)[:, None].repeat(len(self._columns), 1)
        is_kept = np.ones(len(rows), bool)
        for number in self._sources.keys() & set(np.unique(numbers).tolist()):
            chosen, own = numbers == number, self._sources[number]
            values[chosen] = own.values.take(rows[chosen], 0, mode="clip")
            is_kept[chosen] = own.is_kept.take(rows[chosen], mode="clip")
        return values, is_kept

    def digest_of(self, number: int) -> str:
        own = self._sources[number]
        return xxhash.xxh3_64_hexdigest(own.values.astype("<u8").tobytes() + own.is_kept.tobytes())

    def check(self, schedule: Schedule, layout: Layout) -> None:
        """Raise if a stage has some value too often for each batch to hold it at most once."""
        if layout.buckets and layout.buckets.max_total:
            rows = int(layout.buckets.max_total / self._mean_length)
            layout = replace(layout, batch_size=max(min(rows, layout.max_rows or rows), 1))
        widest = replace(layout, batch_size=max(layout.batch_sizes))
        parents = [each.source.parent for each in self._sources.values()]
        sizes, frequent = global_batches(widest.sizes_key, parents), self._frequent_values
        option = "batch_size" if widest == layout else "the largest batch_size in schedule"
        numbers = [self._numbers.get(name) for name in schedule.ceilings.names]
        for stage in range(len(schedule.starts)):
            by_number = dict(zip(numbers, schedule.exact_counts(stage), strict=True))
            counts = [float(by_number.get(number, 0)) for number in self._sources]
            together: Any = Counter()
            for count, shares, size in zip(counts, frequent, sizes.tolist(), strict=True):
                own = {value: count * share for value, share in shares.items() if count}
                together.update(own)
                if self._config.batching == "per_source":
                    self._check_counts(own, count, size, layout.world_size, option)
            if self._config.batching != "per_source":
                self._check_counts(
                    together, sum(counts), widest.global_batch, layout.world_size, option
                )

    def _check_counts(
        self, counts: Mapping[int, float], total: float, global_batch: int, ranks: int, option: str
    ) -> None:
        """Raise if one of some values has too high a count among `total` samples."""
        value, most = max(counts.items(), key=itemgetter(1), default=(0, 0))
        if rows := self.rule.class_rows:
            classes = global_batch // ranks // rows
            if most * classes > total * (1 + 1e-9):
                raise SamplingError(
                    f"class_batches: a batch needs {classes:,} different classes, but there are "
                    f"too few. That of {self._name_row(value)} is 1 in {total / most:.3g} of those "
                    f"drawn. Lower {option}, raise rows, or give a source with few classes a "
                    "smaller share."
                )
        # A single step more than there would be leaves only the last batches short.
        elif round(most) > (steps := math.ceil(total / global_batch)) + 1:
            raise SamplingError(
                f"distinct_by: a value of {self._name_row(value)} comes {round(most):,} times in "
                f"an epoch of {steps:,} steps, and each step may hold it once. Lower {option} so "
                f"that all ranks together have at most {int(total / most):,} rows, draw that "
                "source less often, or drop such rows with filter."
            )

    @cached_property
    def _mean_length(self) -> float:
        """The mean length of a sample, in the source whose samples are longest."""
        lengths = (each.source.lengths for each in self._sources.values())
        return max((float(own.values.mean()) for own in lengths if own), default=0) or math.inf

    @cached_property
    def _frequent_values(self) -> list[dict[int, float]]:
        """For each source, its most frequent values with the share of its draws that has each."""
        frequent = []
        for values, shares in (each.count_shares() for each in self._sources.values()):
            top = np.argsort(-shares, kind="stable")[:_CHECKED_VALUES]
            frequent.append(dict(zip(values[top].tolist(), shares[top].tolist(), strict=True)))
        return frequent

    def _name_row(self, value: int) -> str:
        """Name the first training row that has a value."""
        for source, values, _ in self._sources.values():
            if len(found := np.flatnonzero((values == np.uint64(value)).any(axis=1))):
                return f"{source.where}, row {source.view.first_rows()[found[0]]},"
        raise AssertionError("every frequent value is some row's")

    def _find_columns(self, use: UsedSplit) -> list[str | int]:
        """Return the columns that a source has. Only in batches of its own may it lack some."""
        found, errors = [], []
        for column in self._columns:
            try:
                value = _read_first_value(use, self._option, column)
            except SamplingError as error:
                errors.append(error)
                continue
            if isinstance(value, list | tuple) and len(value) and isinstance(value[0], str):
                raise SamplingError(
                    f"{use.source.where}: the column {column!r} holds {short_repr(value)}, and "
                    f"{self._option} compares whole values. Make a column of each with map."
                )
            found.append(column)
        if errors and not (found and self._config.batching == "per_source"):
            raise errors[0]
        return found

    def _read_values(self, use: UsedSplit, columns: list[str | int]) -> None:
        """Read the values of a training split's samples, for each of its partitions."""
        rows, by_column = use.rows["train"], []
        numbers, is_read = rows.numbers(), np.ones(len(rows), bool)
        for column in columns:
            if column == ROW and self._config.distinct_by:
                by_column.append(hashed(make_key("row", use.builder.seed_name), numbers))
                continue
            keys = use.read_column(rows, self._option, use.find_column(column))
            use.builder.leave_out(keys.failures)
            by_column.append(keys.hashes[indices := keys.numbers(rows)])
            is_read &= indices >= 0
        # Repeating a column bars nothing more, and gives all sources the same number of them.
        table = np.stack(by_column + by_column[:1] * (len(self._columns) - len(columns)), axis=1)
        for source in use.sources["train"]:
            assert isinstance(source, SizedSource)
            if source.size:
                first_rows = source.view.first_rows()
                indices = numbers.searchsorted(first_rows)
                is_kept = is_read[indices] & ~np.isin(first_rows, source.excluded)
                self._add_source(source, table[indices], is_kept)

    def _add_source(self, source: SizedSource, values: Keys, is_kept: Mask) -> None:
        if options := self._config.class_batches:
            _, classes = np.unique(values[:, 0], return_inverse=True)
            # An excluded row is replaced by another of its class, if that has any.
            classes = np.where(np.isin(classes, classes[is_kept]), classes, NO_CLASS)
            digest = xxhash.xxh3_64_hexdigest(np.append(classes, options.rows).astype("<i8").data)
            source.row_order = ClassOrder(ints(classes), options.rows, digest)
            is_kept = np.ones_like(is_kept)
        elif source.bars_by_content:
            other_fix = "" if source.replaces_unlabelled else ", or set duplicates: keep"
            raise SamplingError(
                f"distinct_by: cannot hold for {source.where}, which replaces some rows only when "
                f"it has read them. Remove its on_demand{other_fix}."
            )
        self._sources[self._numbers[source.name]] = _SourceValues(source, values, is_kept)


def _read_first_value(use: UsedSplit, option: str, column: str | int) -> Any:
    """Return a column's value in the first training row, or raise if it has no such column."""
    if column == FILE_COLUMN or (column == ROW and option == "distinct_by"):
        return None
    where, column = f"{option} on {use.source.where}", use.find_column(column)
    rows = use.rows["train"].with_column(where, column)
    with fork_generators(0):
        (row,) = rows.read_tolerantly(rows.locate(ints([0])))
    # A row that cannot be read is reported when the whole column is.
    return None if isinstance(row, BadRow) else pick_column(where, row, column)
