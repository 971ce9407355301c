"""An open split, sized or streamed, and how its rows are divided among the roles.

A training split gives rows to `train`, and to `val` and `test` if it holds some out. A split that
`val_split`, `test_split` or `predict_split` names gives all its rows to that one role.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, cast

from lightning_sampling.cache.columns import has_promotions
from lightning_sampling.cache.failures import BadRow, Failure
from lightning_sampling.cache.rows import Rows
from lightning_sampling.config.reading import SELF_SHARDED_SPLITS, Reading, check_reading
from lightning_sampling.config.source import Amount
from lightning_sampling.errors import SamplingError
from lightning_sampling.files.convert import read_files
from lightning_sampling.files.data_file import DataFile
from lightning_sampling.files.formats.chunks import Bookmark
from lightning_sampling.files.identity import files_identity
from lightning_sampling.mixture.builder import SourceBuilder
from lightning_sampling.mixture.held_out import (
    HeldOut,
    evenly_spaced,
    hold_out_first_rows,
    hold_out_rows,
)
from lightning_sampling.mixture.overlap import Extent
from lightning_sampling.order.integers import Ints, ints, make_key
from lightning_sampling.sources.batch_types import conform, template_of_schema
from lightning_sampling.sources.classes import Classes
from lightning_sampling.sources.in_memory import InMemoryRows, copy_row
from lightning_sampling.sources.key_column import KeyColumn, key_of, read_keys
from lightning_sampling.sources.pipeline import BATCH_ROWS
from lightning_sampling.sources.randomness import fork_generators
from lightning_sampling.sources.selection import Selection
from lightning_sampling.sources.source import Source
from lightning_sampling.streams.head import Head, find_end, read_head
from lightning_sampling.streams.probe import first_values
from lightning_sampling.streams.shards import Shard, ShardReader
from lightning_sampling.streams.stream import MOST_ROWS_SEARCHED, Stream

_DEFAULT_SHUFFLE_BUFFER = 1000
_PROBED_LABELS = 64
_LEAST_UNCHANGED_LABELS = 0.75
"""A `map` that leaves this share of the labels alone corrects some, and does not renumber them."""


class RoleSources(NamedTuple):
    """What a training split was divided into."""

    sources: dict[str, list[Source]]
    """For each role, one source for each partition."""
    loaded_rows: int | None
    """The rows of the split as loaded. A stream's may be unknown."""
    held_out: dict[str, HeldOut]
    """The held-out rows of each role."""


@dataclass(frozen=True, kw_only=True)
class _Split:
    """What sized and streamed splits have in common."""

    is_table: bool
    """Whether Arrow's types shaped the rows."""
    files: list[DataFile] | None = None
    """The files, where our own readers open them."""
    extents: Sequence[Extent] = ()
    """Where the rows come from, so that an overlap with another split can be found."""
    classes: Callable[[], Classes] = dict
    """Returns the names of the classes. It is a function since that may take a request."""
    is_custom: bool = False
    """Whether reading a row runs the user's code."""

    def read_key_columns(
        self, builder: SourceBuilder, rows: Selection, options: Sequence[str]
    ) -> tuple[Selection, dict[str, KeyColumn]]:
        """Read the columns that options such as `partition_by` name.

        Return the rows in which all of them could be read, and each option's column.
        """
        keys = {}
        for option in options:
            if (column := getattr(builder.source, option)) is not None:
                names = self._class_names(builder, rows, column)
                with_column = rows.with_column(f"{rows.where}.{option}", column)
                keys[option] = read_keys(with_column, option, column, names, builder.bad_rows)
                builder.leave_out(keys[option].failures)
                rows = keys[option].without_bad_rows(rows)
        return rows, keys

    def _class_names(self, builder: SourceBuilder, rows: Selection, column: str | int) -> list[str]:
        """Return the names that a column's numbers stand for, if they are class labels.

        Splits may number their classes differently, so rows are grouped by a class's name.
        """
        by_column = {".".join(map(str, path)): names for path, names in self.classes().items()}
        names = by_column.get(str(column), [])
        if names and builder.source.map and not self._map_keeps_labels(rows, column):
            return []
        return names

    def _map_keeps_labels(self, rows: Selection, column: str | int) -> bool:
        """Return whether a column's numbers are seen to mean the same classes after `map`."""
        return False


@dataclass(frozen=True)
class SizedSplit(_Split):
    """A split with a length and random access."""

    rows: Rows
    leftover_tokens: int = 0
    """The tokens at the ends of token files, which fill no row."""
    unparsed: Sequence[Failure] = ()
    """The rows that could not be parsed. They keep their numbers."""
    spans: Sequence[tuple[int, int]] | None = None
    """The ranges of `rows` that belong to the split, if it is a slice."""
    columns: Sequence[str] | None = None
    """The names of the columns, where they are known without reading a row."""

    def sample_rows(self, most: int) -> list[Any]:
        """Return a few rows as loaded, from all over the split."""
        return self.rows.read(evenly_spaced(len(self.rows), most))

    def divide_among_roles(
        self, builder: SourceBuilder, amounts: Mapping[str, Amount]
    ) -> RoleSources:
        """Hold out each role's amount of rows, and make the sources of all roles."""
        source = builder.source
        check_reading(source, builder.config, is_stream=False)
        builder.unused["tokens at the ends of files"] += self.leftover_tokens
        rows = builder.select_parsed(self.rows, self.unparsed).within(self.spans)
        rows = builder.preprocess(builder.cap(rows, source.limit, "limit"))
        options = ("hold_out_by", "stratify_by") if amounts else ()
        rows, keys = self.read_key_columns(builder, rows, (*options, "partition_by"))

        held_rows, training_rows = hold_out_rows(builder, rows, amounts, keys)
        may_read = self.is_table or not self.is_custom
        read = partial(self._read_before_map, rows) if may_read else None
        held_out, role_rows = {}, {}
        for role, held in held_rows.items():
            held_out[role] = HeldOut(held, read)
            role_rows[role] = builder.cap(held, source.hold_out(role)[1], f"max_{role}_samples")
        role_rows["train"] = training_rows

        excluded = builder.read_exclusions(training_rows, len(self.rows))
        sources = builder.make_role_sources(
            rows, role_rows, self.is_table, keys.get("partition_by")
        )
        if len(excluded):
            sources["train"] = [builder.excluding(each, excluded) for each in sources["train"]]
        return RoleSources(sources, len(self.rows), held_out)

    def select_for_evaluation(
        self, builder: SourceBuilder, role: str, cap: int | None
    ) -> Selection:
        """Return the rows of a split that is only evaluated: at most `cap`, before `filter`."""
        if builder.source.split is None:
            check_reading(builder.source, builder.config, is_stream=False)
        rows = builder.select_parsed(self.rows, self.unparsed).within(self.spans)
        return builder.preprocess(builder.cap(rows, cap, _cap_option(role)))

    def _map_keeps_labels(self, rows: Selection, column: str | int) -> bool:
        addresses = rows.locate(evenly_spaced(len(rows), _PROBED_LABELS))
        # A broken row or a missing column is reported when all rows are read.
        with fork_generators(0), suppress(Exception):
            pairs = zip(rows.read(addresses), self._read_before_map(rows, addresses), strict=True)
            unchanged = sum(key_of(a, "", column) == key_of(b, "", column) for a, b in pairs)
            return unchanged >= _LEAST_UNCHANGED_LABELS * len(addresses)
        return False

    def _read_before_map(self, rows: Selection, addresses: Ints) -> list[Any]:
        return self.rows.identifying_values(rows.origin_rows(addresses))


@dataclass(frozen=True)
class StreamedSplit(_Split):
    """A split that can only be read from start to end."""

    shards: list[Shard]
    count_rows: Callable[[], int | None]
    """Returns the number of rows that the metadata gives, if any. It may be slow."""

    def sample_rows(self, most: int) -> list[Any]:
        """Return a few rows as loaded, from the start of the split."""
        rows = ShardReader(self.shards[0], 0, 0, Bookmark(), None).take(most)
        return [row for row in rows if type(row) is not BadRow]

    def divide_among_roles(
        self, builder: SourceBuilder, amounts: Mapping[str, Amount]
    ) -> RoleSources:
        """Hold out the stream's first rows, and make the sources of all roles."""
        source, config = builder.source, builder.config
        check_reading(source, config, is_stream=True)
        sizes = cast(Mapping[str, int], amounts)
        shards, last_row, total = self._apply_limit(builder)

        # Setup checks `fields`, the shared columns and the form under `lm` on the first row.
        shares_columns = len(config.sources) > 1 and not config.collate_fn
        needs_example = bool(source.fields or shares_columns or config.lm)
        needs_example = needs_example and not source.self_sharding
        held = sum(sizes.values())
        head = self._read_head(builder, held or int(needs_example), source.limit or None)

        first_shard, first_row = head.ends[held - 1] if held else (0, 0)
        buffer = _DEFAULT_SHUFFLE_BUFFER if source.shuffle_buffer is None else source.shuffle_buffer
        stream = Stream(
            where=source.where,
            shards=shards[first_shard:],
            pipeline=builder.pipeline,
            seed=make_key(config.seed, "stream", source.name) if config.shuffle else None,
            window=max(buffer, 1),
            self_sharding=bool(source.self_sharding),
            first_shard=first_shard,
            first_row=first_row,
            last_row=last_row,
            is_from_files=source.path is not None,
        )
        excluded = builder.read_stream_exclusions(stream, self.shards)

        def map_first_rows() -> list[Any]:
            values = [*head.values, *first_values(stream, excluded)]
            # A filter may keep none of those.
            return (
                values or read_head(shards, None, builder.pipeline, BATCH_ROWS, source.limit).values
            )

        self._settle_types(builder, map_first_rows)

        sources, held_out = {}, {}
        for role, indices in hold_out_first_rows(source.where, sizes, len(head.values)).items():
            rows = _select_from_head(source.where, head, indices)
            held_out[role] = HeldOut(rows, rows.rows.read)
            capped = _select_from_head(source.where, head, indices[: source.hold_out(role)[1]])
            builder.unused[f"rows beyond max_{role}_samples"] += len(rows) - len(capped)
            sources[role] = builder.make_sources(capped, role, self.is_table)

        rows_before_training = head.numbers[held - 1] + 1 if held else 0
        size = None if total is None else max(total - rows_before_training, 0)
        training = builder.make_stream_source(
            stream, size, copy_row(head.values[:1]), self.is_table
        )
        sources["train"] = [training.excluding(excluded)]
        if held or source.limit:
            stream.digest()  # Raises if other rows would come first in training.
        if needs_example and not head.values and not source.is_off:
            raise stream.empty_error()
        return RoleSources(sources, total, held_out)

    def select_for_evaluation(
        self, builder: SourceBuilder, role: str, cap: int | None
    ) -> Selection:
        """Read and keep the rows of a split that is only evaluated: all, or the first `cap`."""
        source = builder.source
        if source.split is None:
            check_reading(source, builder.config, is_stream=True)
        if cap is None and self.files:
            return builder.preprocess(
                builder.select_parsed(*read_files(self.files, builder.runner))
            )
        if source.self_sharding:
            raise SELF_SHARDED_SPLITS.error(Reading.STREAMED, f"{source.where}.{role}_split:")
        head = self._read_head(builder, MOST_ROWS_SEARCHED if cap is None else cap, cap)
        self._settle_types(builder, lambda: head.values)
        if cap is None and len(head.values) == MOST_ROWS_SEARCHED:
            raise SamplingError(
                f"{source.where}.{role}_split: this stream has over {MOST_ROWS_SEARCHED:,} rows "
                f"and may not end. Set {_cap_option(role)}."
            )
        return _select_from_head(source.where, head, range(len(head.values)))

    @property
    def _identity(self) -> str | None:
        """A cache key for the rows. An iterable has none, since nothing tells when it changes."""
        return files_identity(self.files) if self.files else None

    def _apply_limit(self, builder: SourceBuilder) -> tuple[list[Shard], int | None, int | None]:
        """Return the shards within `limit`, the row at which the last one ends, and the length."""
        source = builder.source
        if source.limit:
            last, last_row, total = find_end(
                self.shards, self._identity, source.where, source.limit
            )
            return self.shards[: last + 1], last_row, total
        has_share = source.weight is not None and builder.config.epoch_size is not None
        has_count = source.max_samples is not None or has_share or source.is_off
        # Counting may take a request for each file, so it is done only where an epoch needs it.
        if source.num_rows is None and (source.fraction or not has_count):
            return self.shards, None, self.count_rows()
        return self.shards, None, source.num_rows

    def _settle_types(self, builder: SourceBuilder, map_rows: Callable[[], list[Any]]) -> None:
        """Give each column of streamed files one type. `map_rows` returns some results of `map`."""
        if builder.source.path is None or not builder.collates_rows:
            return
        schema = self.files[0].stream_schema if self.files else None
        template = None if schema is None else template_of_schema(schema)
        if builder.source.map:
            rows = self.sample_rows(1) if schema is not None and has_promotions(schema) else []
            uniform_rows = [conform(row, template) for row in rows]
            template = builder.template_after_map(map_rows(), uniform_rows)
        builder.settle_types(template)

    def _read_head(self, builder: SourceBuilder, size: int, limit: int | None) -> Head:
        """Return the first `size` rows that `filter` keeps among the first `limit`."""
        head = read_head(self.shards, self._identity, builder.pipeline, size, limit)
        builder.leave_out(head.failures)
        return head


Split = SizedSplit | StreamedSplit


@dataclass(frozen=True, eq=False)
class UsedSplit:
    """One split that a source uses, with the sources that were made of it for each role."""

    builder: SourceBuilder
    name: str
    split: Split
    sources: dict[str, list[Source]]

    def __str__(self) -> str:
        source = self.builder.source.name
        return source if self.name == "train" else f"{source}'s {self.name}"


def _cap_option(role: str) -> str:
    return "limit" if role == "predict" else f"max_{role}_samples"


def _select_from_head(where: str, head: Head, indices: range) -> Selection:
    """Return some of a stream's first rows, which keep their numbers in the stream."""
    chosen = slice(indices.start, indices.stop)
    rows = Selection.whole(where, InMemoryRows(where, head.values[chosen]))
    return replace(rows, to_origin=ints(head.numbers[chosen]).take)
