"""A split that one of a source's options uses, on its way to becoming a `Source` for each role.

A training split gives rows to `train`, and to `val` and `test` if it holds some out
(`training_split.py`, `training_stream.py`). A split that `val_split`, `test_split` or
`predict_split` names gives all its rows to that one role (`evaluated_split.py`). The code calls
either a `use`. A row is held out if a role evaluates it, and withheld if it is merely kept out of
training because another split holds it out.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from lightning_sampling.cache.columns import has_promotions
from lightning_sampling.config.conditions import FILE_COLUMN
from lightning_sampling.files.stream_types import find_null_columns
from lightning_sampling.mixture.builder import SourceBuilder
from lightning_sampling.mixture.matching import FoundRows
from lightning_sampling.mixture.recall import SourceRecall
from lightning_sampling.mixture.record import MOST_LISTED_ROWS
from lightning_sampling.mixture.split import SizedSplit, StreamedSplit
from lightning_sampling.mixture.split_content import SplitContent
from lightning_sampling.order.integers import MAX_SIZE, Ints, Keys, ints
from lightning_sampling.sources.batch_types import (
    conform,
    template_of_schema,
)
from lightning_sampling.sources.file_names import FileNames, no_files_error
from lightning_sampling.sources.in_memory import InMemoryRows
from lightning_sampling.sources.key_column import KeyColumn, key_of, read_keys
from lightning_sampling.sources.randomness import fork_generators
from lightning_sampling.sources.selection import Selection, evenly_spaced
from lightning_sampling.sources.source import Source
from lightning_sampling.streams.head import Head, read_head

WITHHELD = "rows that are held out elsewhere"

_PROBED_LABELS = 64
_LEAST_UNCHANGED_LABELS = 0.75
"""A `map` that leaves this share of the labels alone corrects some, and does not renumber them."""


class UsedSplit(ABC):
    """One split of one source, and the rows that each role takes from it.

    Args:
        option: The source's option that names the split, such as `split` or `val_split`.
        name: The split's name, as that option gives it.
    """

    def __init__(
        self,
        builder: SourceBuilder,
        option: str,
        name: str,
        content: SplitContent,
        recall: SourceRecall,
    ) -> None:
        self.builder, self.option, self.name = builder.for_split(name), option, name
        self.source, self.content, self.split = builder.source, content, content.split
        self.recall, self.match = recall, recall.matches.get(option)
        self.rows: dict[str, Selection] = {}
        """The rows of each role. A stream has none for `train`."""
        self.held_out: dict[str, Selection] = {}
        """The rows of `val` and `test`, with those beyond `max_val_samples` or its like."""
        self.rules: dict[str, str] = {}
        """For the same roles, the options that choose their rows, as text."""
        self.recalled: dict[str, FoundRows] = {}
        """For those of the roles that keep a checkpoint's rows, where those are."""
        self.held_groups: dict[str, Keys] = {}
        self.keys: dict[str, KeyColumn] = {}
        """The columns that options such as `partition_by` name, by option."""
        self.withheld = ints([])
        """The rows that are kept out of training, numbered as `Source.excluded` numbers them."""
        self.sources: dict[str, list[Source]] = {}
        """For each role, one source for each partition."""
        self.training_error: str | None = None
        """Why the split cannot be trained on, if it cannot. It may still be evaluated."""
        self._head: Head | None = None

    def __str__(self) -> str:
        return self.source.name if self.name == "train" else f"{self.source.name}'s {self.name}"

    @property
    def is_trained(self) -> bool:
        return self.option == "split" and not self.source.is_off

    @property
    def loaded_rows(self) -> int | None:
        """The number of rows as loaded. A stream's may be unknown."""
        return self.split.size

    @abstractmethod
    def make_sources(self) -> None:
        """Fill `sources`, once each role's rows are settled."""

    def has_saved_training_rows(self) -> bool:
        """Return whether the training rows are those that the checkpoint's run has always had."""
        if self.match is None or self.match.change:
            return False
        rows, saved = self.rows.get("train"), self.match.saved
        if rows is None:
            return saved.size is None
        sample = saved.roles["train"].numbers if "train" in saved.roles else ints([])
        return len(rows) == saved.training_size and len(rows.among(sample)) == len(sample)

    def find_rows_in_doubt(self, role: str) -> Selection | None:
        """Return a role's rows that the checkpoint did not hold out, or None if there are none."""
        rows, saved = self.held_out[role], self.recall.saved_rows(self.option, role)
        if self.match and saved:
            is_unlisted = not (saved.is_complete or self.match.change) and len(rows) == saved.size
            # Any other rows of a kept hold-out belong to its groups or meet its condition.
            if is_unlisted or (self.option == "split" and self.recall.was_trained):
                return None
            if found := self.match.find(role):
                rows = rows.without(rows.indices_of(found.numbers))
        if len(rows) > MOST_LISTED_ROWS:
            # No checkpoint will list them, so only the evaluated ones count.
            rows = self.rows[role]
        return rows or None

    @cached_property
    def first_rows(self) -> Ints:
        """The number of the first row in each of `content.ranges`."""
        if self._head is None:
            return np.cumsum([0, *(each.size or 0 for each in self.content.ranges)])[:-1]
        assert isinstance(self.split, StreamedSplit)
        firsts = np.full(len(self.split.shards), MAX_SIZE)
        for number, (shard, next_row) in zip(self._head.numbers, self._head.ends, strict=True):
            firsts[shard] = number - (next_row - 1)
        # A shard from which no row was kept counts as empty.
        return np.minimum.accumulate(firsts[::-1])[::-1]

    def find_column(self, name: str | int) -> Any:
        """Return the column that a name stands for, which may be a key in the source's `fields`."""
        return (self.source.fields or {}).get(str(name), name)

    def find_file_names(self, where: str) -> FileNames:
        """Return the rows' `__file__`, or raise an error that names the option `where`."""
        names = [each.name for each in self.content.ranges if each.name is not None]
        if not names or len(names) != len(self.first_rows):
            raise no_files_error(where)
        return FileNames(names, self.first_rows)

    def read_column(
        self,
        rows: Selection,
        option: str,
        column: str | int,
        relabel: Callable[[str | None], str | None] | None = None,
    ) -> KeyColumn:
        """Read the column that an option names, for some of the split's rows."""
        where, bad_rows = f"{rows.where}.{option}", self.builder.bad_rows
        if column == FILE_COLUMN:
            names = self.find_file_names(where)
            return read_keys(rows, option, column, [], bad_rows, file_names=names, relabel=relabel)
        classes, narrowed = self._class_names(rows, column), rows.with_column(where, column)
        return read_keys(narrowed, option, column, classes, bad_rows, relabel=relabel)

    def _read_key_columns(self, rows: Selection, options: Sequence[str]) -> Selection:
        """Fill `keys`, and return the rows in which all of those columns could be read."""
        for option in options:
            if (column := getattr(self.source, option)) is not None:
                rows = self._add_key_column(option, self.read_column(rows, option, column), rows)
        return rows

    def _add_key_column(self, option: str, column: KeyColumn, rows: Selection) -> Selection:
        self.keys[option] = column
        self.builder.leave_out(column.failures)
        return column.without_bad_rows(rows)

    @property
    def _needs_groups(self) -> bool:
        """Whether some source holds out groups of the column that `hold_out_by` names."""
        return any(
            other.hold_out_by == self.source.hold_out_by
            and (other.name != self.source.name or self.source.holds_out_amounts)
            for other in self.builder.config.sources.values()
        )

    def _class_names(self, rows: Selection, column: str | int) -> list[str]:
        """Return the names that a column's numbers stand for, if they are class labels.

        Splits may number their classes differently, so rows are grouped by a class's name.
        """
        by_column = {".".join(map(str, at)): names for at, names in self.split.classes().items()}
        names = by_column.get(str(column), [])
        if names and self.source.map and not self._map_keeps_labels(rows, column):
            return []
        return names

    def _map_keeps_labels(self, rows: Selection, column: str | int) -> bool:
        """Return whether a column's numbers are seen to mean the same classes after `map`."""
        if not isinstance(self.split, SizedSplit):
            return False
        addresses = rows.locate(evenly_spaced(len(rows), _PROBED_LABELS))
        # A broken row or a missing column is reported when all rows are read.
        with fork_generators(0), suppress(Exception):
            loaded = self.split.rows.read(rows.origin_rows(addresses))
            pairs = zip(rows.read(addresses), loaded, strict=True)
            unchanged = sum(key_of(a, "", column) == key_of(b, "", column) for a, b in pairs)
            return unchanged >= _LEAST_UNCHANGED_LABELS * len(addresses)
        return False

    def _give_file_names_to_fields(self) -> None:
        if FILE_COLUMN in (self.source.fields or {}).values() and not self.builder.config.lm:
            self.builder.name_files(self.find_file_names(f"{self.source.where}.fields"))

    def _cap(self, role: str, held: Selection) -> Selection:
        """Return those of a role's held-out rows that are evaluated."""
        cap, option = self.source.hold_out(role)[1], f"max_{role}_samples"
        found, saved = self.recalled.get(role), self.recall.saved_rows(self.option, role)
        if found and saved and saved.cap == cap and len(saved.evaluated):
            evaluated = held.only(held.indices_of(found.evaluated))
            self.builder.unused[f"rows beyond {option}"] += len(held) - len(evaluated)
            return evaluated
        return self.builder.cap(held, cap, option)

    # The rest is for streams.

    def _read_head(self, size: int, limit: int | None) -> Head:
        """Read the stream's first `size` rows that `filter` keeps among its first `limit`."""
        split, builder = self.split, self.builder
        assert isinstance(split, StreamedSplit)
        identity = split.stored_identity if size else None
        self._head = read_head(split.shards, identity, builder.pipeline, size, limit)
        builder.leave_out(self._head.failures)
        return self._head

    def _select_from_head(self, indices: range) -> Selection:
        """Return some of the stream's first rows, which keep their numbers in the stream."""
        assert self._head is not None
        where, chosen = self.source.where, slice(indices.start, indices.stop)
        rows = Selection.whole(where, InMemoryRows(where, self._head.values[chosen]))
        return replace(rows, to_origin=ints(self._head.numbers[chosen]).take)

    def _settle_stream_types(self, map_rows: Callable[[], list[Any]]) -> None:
        """Give each column of streamed files one type. `map_rows` returns some results of `map`."""
        builder, files = self.builder, self.split.files
        if self.source.path is None or not (builder.collates_rows or builder.keeps_columns):
            return
        schema = files[0].stream_schema if files else None
        template = None if schema is None else template_of_schema(schema)
        nulls = find_null_columns(files) if files else []
        if self.source.map or (nulls and self.source.filter):
            has_floats = schema is not None and has_promotions(schema)
            rows, mapped = self.split.sample_rows(2) if has_floats or nulls else [], map_rows()
            if self.source.map:
                uniform_rows = [conform(row, template) for row in rows[:1] if has_floats]
                template = builder.template_after_map(mapped, uniform_rows)
            nulls = builder.find_null_results(mapped, rows, nulls)
        builder.settle_types(template, nulls)
