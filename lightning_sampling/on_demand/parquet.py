"""Parquet files, whose blocks are their row groups."""

import hashlib
from collections import Counter
from itertools import chain
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from lightning_sampling.config.load import ColumnarOptions
from lightning_sampling.errors import cause, harmless
from lightning_sampling.files.data_file import DataFile
from lightning_sampling.files.features import unlike_classes
from lightning_sampling.files.formats.columnar import Outline, outline_of, read_row_group
from lightning_sampling.files.formats.partitions import as_stored
from lightning_sampling.files.spans import SpanFile
from lightning_sampling.files.waiting import at_once
from lightning_sampling.on_demand.headers import header, stamp
from lightning_sampling.on_demand.rows import BlockRows
from lightning_sampling.plan.integers import Ints, ints, make_key
from lightning_sampling.sources.classes import Classes, declared_in
from lightning_sampling.storage.cache import remembered
from lightning_sampling.storage.columns import ARROW_ERRORS
from lightning_sampling.storage.fingerprint import fingerprint
from lightning_sampling.storage.stored import features_of, row_maker

_TAIL = 8
"""A footer ends with its length and a mark."""


class _Survey(NamedTuple):
    """Of all files, so that a second setup opens one entry of the cache and not one for each."""

    schema: bytes
    classes: Classes
    marks: list[str]
    counts: list[int]
    sizes: Ints
    weights: Ints
    values: Counter[str]


class ParquetRows(BlockRows):
    kind = "row groups"

    def __init__(self, files: list[DataFile]) -> None:
        options, self._stamps = files[0].options(ColumnarOptions), list(map(stamp, files))
        partitions = [repr(dict(file.partition)) for file in files]
        key = fingerprint(self._stamps, partitions, options.columns)
        survey = remembered(files[0].where, "survey", key, lambda: _survey(files, self._stamps))
        self._schema = pa.ipc.read_schema(pa.py_buffer(survey.schema))
        self.classes, self._values = survey.classes, survey.values
        shape = fingerprint(survey.schema, options.max_row_bytes)
        identities = [
            f"{of_file}{make_key(shape, partition):x}"
            for of_file, partition in zip(self._stamps, partitions, strict=True)
        ]
        super().__init__(files, identities, *survey[2:6])
        self._to_rows: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_to_rows": None}

    @property
    def columns(self) -> list[str]:
        return list(self._schema.names)

    def has_length(self, column: str, length: int) -> bool:
        """Whether that is the mean length of a column's lists."""
        return self._values[column] == length * len(self)

    def read(self, indices: Ints) -> list[Any]:
        self._to_rows = self._to_rows or row_maker(self._schema)
        rows = [table.slice(row, 1) for table, row in self._places(indices)]
        return self._to_rows(pa.concat_tables(rows)) if rows else []

    def _fetch(self, file: DataFile, number: int, block: int) -> pa.Table:
        metadata = _metadata(file, _footer(file, self._stamps[number]))
        table = _with_partition(read_row_group(_stored(file), metadata, block), file)
        try:
            columns = [
                table[field.name].cast(field.type)
                if field.name in table.column_names
                else pa.nulls(len(table), field.type)
                for field in self._schema
            ]
            # A file of Arrow has one dictionary for a column, and its cast can garble nulls.
            table = pa.table(columns, schema=self._schema).unify_dictionaries()
            table.validate()
        except ARROW_ERRORS as error:
            raise file.error(
                f"has values that do not fit the types of the other files ({cause(error)}). Leave "
                "that column out of load.columns, or remove on_demand."
            ) from error
        return table


def _stored(file: DataFile) -> DataFile:
    return as_stored(file, file.options(ColumnarOptions).columns)


def _with_partition(table: pa.Table, file: DataFile) -> pa.Table:
    for key, value in file.partition.items():
        if key not in table.column_names:
            table = table.append_column(key, pa.repeat(value, len(table)))
    return table.select(file.options(ColumnarOptions).columns or table.column_names)


def _footer(file: DataFile, key: str) -> bytes:
    """Exactly that, where Arrow would fetch 64 KB of each file."""

    def read(stream: SpanFile) -> bytes:
        size = file.size or 0
        tail = stream.between(max(size - _TAIL, 0), size)
        length = _TAIL + int.from_bytes(tail[:4], "little")
        if not tail.endswith(b"PAR1") or length > size:
            raise ValueError("it does not end with a Parquet footer")
        return stream.between(size - length, size)

    return header(file, key, read)


def _metadata(file: DataFile, footer: bytes) -> pq.FileMetaData:
    try:
        return pq.read_metadata(pa.BufferReader(b"PAR1" + footer))
    except (OSError, *ARROW_ERRORS) as error:
        raise file.error(
            f"has a damaged footer ({cause(error)}). Copy or write it again."
        ) from harmless(error)


def _survey(files: list[DataFile], stamps: list[str]) -> _Survey:
    def outline(number: int) -> tuple[str, Outline]:
        footer = _footer(file := files[number], stamps[number])
        found = outline_of(_stored(file), _metadata(file, footer))
        schema = _with_partition(pa.Table.from_batches([], found.schema), file).schema
        return hashlib.sha256(footer).hexdigest()[:16], found._replace(schema=schema)

    marks, outlines = zip(*at_once(outline, range(len(files))), strict=True)
    schemas: dict[bytes, tuple[DataFile, pa.Schema]] = {}
    values = Counter[str]()
    has_rows = any(any(each.rows) for each in outlines)
    for file, each in zip(files, outlines, strict=True):
        # The writer of an empty file had to guess its types.
        if any(each.rows) or not has_rows:
            schemas.setdefault(each.schema.serialize().to_pybytes(), (file, each.schema))
        values.update(each.values)
    return _Survey(
        _unified(list(schemas.values())).serialize().to_pybytes(),
        _classes(list(schemas.values())),
        list(marks),
        [len(each.rows) for each in outlines],
        ints(list(chain.from_iterable(each.rows for each in outlines))),
        ints(list(chain.from_iterable(each.weights for each in outlines))),
        values,
    )


def _unified(schemas: list[tuple[DataFile, pa.Schema]]) -> pa.Schema:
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
                if len({"binary" in str(f.type) for f in (earlier, field) if f.type != "null"}) > 1:
                    raise pa.ArrowTypeError
                fields[field.name] = pa.unify_schemas(both, promote_options="permissive").field(0)
            except ARROW_ERRORS:
                raise file.error(
                    f"has {field.type} in {field.name!r}, and earlier files have {earlier.type}. "
                    "Leave it out of load.columns, make them two sources, or remove on_demand."
                ) from None
    return pa.schema(fields.values(), schemas[0][1].metadata)


def _classes(schemas: list[tuple[DataFile, pa.Schema]]) -> Classes:
    declared = [(file, found) for file, s in schemas if (found := declared_in(features_of(s)))]
    for file, classes in declared:
        if classes != declared[0][1]:
            raise unlike_classes(file, declared[0][0])
    return declared[0][1] if declared else {}
