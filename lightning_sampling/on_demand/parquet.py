"""Read Parquet files on demand. Each row group is a block."""

import hashlib
from collections import Counter
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from lightning_sampling.cache.columns import (
    ARROW_ERRORS,
    EXACT_PREFIX,
    has_promotions,
    is_number,
    is_pickled,
    pickled_field,
)
from lightning_sampling.cache.entries import cached, cached_value
from lightning_sampling.cache.fingerprint import fingerprint
from lightning_sampling.cache.merging import conform_batch, may_promote
from lightning_sampling.cache.rows import Rows, plain_columns
from lightning_sampling.cache.stored import (
    RowRestorer,
    StoredRows,
    features_of,
    strip_pickle_marks,
    write_rows,
)
from lightning_sampling.config.load import ColumnarOptions
from lightning_sampling.errors import describe_cause
from lightning_sampling.files.data_file import DataFile
from lightning_sampling.files.features import class_mismatch_error
from lightning_sampling.files.formats.columnar import (
    ParquetSummary,
    read_footer,
    read_row_group,
    summarize_parquet,
)
from lightning_sampling.files.formats.partitions import (
    add_partition_to_table,
    without_partition_columns,
)
from lightning_sampling.files.threads import map_in_threads
from lightning_sampling.on_demand.headers import block_file_key, recall_header
from lightning_sampling.on_demand.rows import BlockRows
from lightning_sampling.order.integers import Ints, ints, make_key
from lightning_sampling.sources.classes import Classes, classes_in_features

_GROUPS_AT_ONCE = 16


class _Survey(NamedTuple):
    """What the footers of all files say, so that a second setup opens only one cache entry."""

    schema: bytes
    classes: Classes
    footer_hashes: list[str]
    groups_per_file: list[int]
    group_rows: Ints
    group_bytes: Ints
    value_counts: Counter[str]
    null_columns: list[str]


class ParquetRows(BlockRows):
    """The rows of several Parquet files, under one schema that fits them all."""

    kind = "row groups"

    def __init__(self, files: list[DataFile]) -> None:
        options, self._stamps = files[0].options(ColumnarOptions), list(map(block_file_key, files))
        partitions = [repr(dict(file.partition)) for file in files]
        key = fingerprint(self._stamps, partitions, options.columns)
        survey = _Survey(
            *cached_value(files[0].where, "survey", key, lambda: _survey_files(files, self._stamps))
        )
        self._schema = pa.ipc.read_schema(pa.py_buffer(survey.schema))
        self.classes, self._value_counts = survey.classes, Counter(survey.value_counts)
        numbers = (field.name for field in self._schema if is_number(field.type))
        self.null_columns = [name for name in numbers if name in survey.null_columns]
        shape = fingerprint(survey.schema, options.max_row_bytes)
        identities = [
            f"{file_stamp}{make_key(shape, partition):x}"
            for file_stamp, partition in zip(self._stamps, partitions, strict=True)
        ]
        super().__init__(
            files,
            identities,
            survey.footer_hashes,
            survey.groups_per_file,
            survey.group_rows,
            survey.group_bytes,
        )
        self.has_promotions = has_promotions(self._schema)
        self._restore: RowRestorer | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_restore": None}

    @property
    def columns(self) -> list[str]:
        return [field.name for field in self._schema if not is_pickled(field)]

    def has_length(self, column: str, length: int) -> bool:
        """Return whether `length` is the mean length of a column's lists."""
        return self._value_counts[column] == length * len(self)

    def read(self, indices: Ints) -> list[Any]:
        return self._read(indices, is_uniform=False)

    def read_uniform(self, indices: Ints) -> list[Any]:
        return self._read(indices, is_uniform=True)

    def read_stored(self, indices: Ints) -> list[Any]:
        return RowRestorer(self._schema, decodes=False)(self._take(indices))

    def _read(self, indices: Ints, is_uniform: bool) -> list[Any]:
        self._restore = self._restore or RowRestorer(self._schema)
        return self._restore(self._take(indices), is_uniform)

    def _take(self, indices: Ints) -> pa.Table:
        rows = [table.slice(row, 1) for table, row in self._places(indices)]
        return pa.concat_tables(rows or [self._schema.empty_table()])

    @property
    def has_media(self) -> bool:
        features = features_of(self._schema) or {}
        return len(plain_columns(features)) < len(features)

    def fetch_column(self, where: str, column: Any) -> Rows:
        # A name with dots may lead into a nested column.
        name = column if column in self.columns else str(column).partition(".")[0]
        if name not in self.columns:
            return super().fetch_column(where, column)
        schema = pa.schema([self._schema.field(name)])

        def fetch(block: int) -> pa.Table:
            number, inside = self._place(block)
            file = self._files[number]
            footer = recall_header(file, self._stamps[number], read_footer)
            names = summarize_parquet(without_partition_columns(file), footer).schema.names
            if name not in names and name not in file.partition:
                return pa.table(
                    [pa.nulls(self.blocks.sizes[block], schema.types[0])], schema=schema
                )
            narrowed = replace(file, load={**file.load, "columns": [name]})
            return self._read_group(narrowed, number, inside, schema)

        def build(folder: Path) -> None:
            blocks = range(len(self.blocks.sizes))
            groups = (blocks[at : at + _GROUPS_AT_ONCE] for at in blocks[::_GROUPS_AT_ONCE])
            tables = (table for group in groups for table in map_in_threads(fetch, group))
            write_rows(folder, (batch for table in tables for batch in table.to_batches()))

        return StoredRows(cached(self.where, "column", fingerprint(self.identity, name), build))

    def _fetch(self, file: DataFile, number: int, block: int) -> pa.Table:
        return self._read_group(file, number, block, self._schema)

    def _read_group(self, file: DataFile, number: int, block: int, schema: pa.Schema) -> pa.Table:
        """Download a row group, and give it the columns and types of a schema."""
        footer = recall_header(file, self._stamps[number], read_footer)
        table = read_row_group(without_partition_columns(file), footer, block)
        table = add_partition_to_table(table, file)
        try:
            batches = [conform_batch(strip_pickle_marks(b), schema) for b in table.to_batches()]
            # An Arrow file allows one dictionary for each column.
            table = pa.Table.from_batches(batches, schema).unify_dictionaries()
            table.validate()
        except ARROW_ERRORS as error:
            raise file.error(
                "has values that do not fit the types of the other files "
                f"({describe_cause(error)}). Leave that column out of load.columns, or remove "
                "on_demand."
            ) from error
        return table


def _survey_files(files: list[DataFile], stamps: list[str]) -> _Survey:
    """Read the footers of all files, and return their common schema and their row groups."""

    def summarize(number: int) -> tuple[str, ParquetSummary]:
        file = files[number]
        footer = recall_header(file, stamps[number], read_footer)
        found = summarize_parquet(without_partition_columns(file), footer)
        schema = add_partition_to_table(pa.Table.from_batches([], found.schema), file).schema
        return hashlib.sha256(footer).hexdigest()[:16], found._replace(schema=schema)

    hashes, summaries = zip(*map_in_threads(summarize, range(len(files))), strict=True)
    schemas: dict[bytes, tuple[DataFile, pa.Schema]] = {}
    values = Counter[str]()
    has_rows = any(any(each.group_rows) for each in summaries)
    for file, each in zip(files, summaries, strict=True):
        # The writer of an empty file had to guess its types.
        if any(each.group_rows) or not has_rows:
            schemas.setdefault(each.schema.serialize().to_pybytes(), (file, each.schema))
        values.update(each.value_counts)
    names = [set(schema.names) for _, schema in schemas.values()]
    missing = set.union(*names) - set.intersection(*names)
    return _Survey(
        _unify_schemas(list(schemas.values())).serialize().to_pybytes(),
        _find_classes(list(schemas.values())),
        list(hashes),
        [len(each.group_rows) for each in summaries],
        ints(list(chain.from_iterable(each.group_rows for each in summaries))),
        ints(list(chain.from_iterable(each.group_bytes for each in summaries))),
        values,
        sorted(missing.union(*(each.null_columns for each in summaries))),
    )


def _unify_schemas(schemas: list[tuple[DataFile, pa.Schema]]) -> pa.Schema:
    """Return a schema with the columns of all files, each in a type that holds all its values.

    As in the cache, a column whose type changes some values has an exact column beside it.
    """
    fields: dict[str, pa.Field] = {}
    for file, schema in schemas:
        for field in schema:
            earlier = fields.get(field.name, field)
            types = [earlier.type, field.type]
            if types[0] != types[1]:
                types = [t.value_type if pa.types.is_dictionary(t) else t for t in types]
            both = [pa.schema([pa.field(field.name, each)]) for each in types]
            try:
                # Arrow would join text and bytes by turning the text into bytes.
                is_binary = {"binary" in str(f.type) for f in (earlier, field) if f.type != "null"}
                if len(is_binary) > 1:
                    raise pa.ArrowTypeError
                fields[field.name] = pa.unify_schemas(both, promote_options="permissive").field(0)
            except ARROW_ERRORS:
                raise file.error(
                    f"has {field.type} in {field.name!r}, and earlier files have {earlier.type}. "
                    "Leave it out of load.columns, make them two sources, or remove on_demand."
                ) from None
    for own in chain.from_iterable(schema for _, schema in schemas):
        if may_promote(fields[own.name].type, own.type):
            fields[EXACT_PREFIX + own.name] = pickled_field(EXACT_PREFIX + own.name)
    return pa.schema(fields.values(), schemas[0][1].metadata)


def _find_classes(schemas: list[tuple[DataFile, pa.Schema]]) -> Classes:
    """Return the class names that the files declare, which must be the same in all that do."""
    declared = [
        (file, found) for file, s in schemas if (found := classes_in_features(features_of(s)))
    ]
    for file, classes in declared:
        if classes != declared[0][1]:
            raise class_mismatch_error(file, declared[0][0])
    return declared[0][1] if declared else {}
