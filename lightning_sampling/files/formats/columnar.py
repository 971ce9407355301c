"""Parquet and Arrow files."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from lightning_sampling.config.load import ColumnarOptions
from lightning_sampling.errors import SamplingError, listing
from lightning_sampling.files.data_file import DataFile
from lightning_sampling.files.formats.chunks import CHUNK_BYTES, Bookmark, Chunk
from lightning_sampling.files.spans import Span, SpanFile

_MOST_ROWS = 8192
_VALUE_BYTES = {"BOOLEAN": 1, "INT64": 8, "DOUBLE": 8}
"""The least that a Parquet value takes once it is decoded, if that is not 4."""


def read_parquet(file: DataFile, start: Bookmark) -> Iterator[Chunk]:
    limit = file.options(ColumnarOptions).max_row_bytes
    with file.open(read_ahead=False) as raw:
        stream = SpanFile(raw)
        # Arrow's own threads would call back into a Python file, and can hang a process's exit.
        parquet = pq.ParquetFile(stream, buffer_size=file.block, pre_buffer=False)
        columns, row = _columns(file, parquet.schema_arrow), start.row
        for number, stored, spans in _row_groups(parquet, columns, start.offset, file.block):
            if spans:
                stream.expect(spans, file.block)
            rows = parquet.metadata.row_group(number).num_rows
            size = sum(map(_least_bytes, stored))
            # Refused unread where the mean is too much, beyond what headers could add.
            if rows and size // rows > limit + CHUNK_BYTES:
                raise _too_large(file, f"a row from row {row} on", limit)
            # A value that is stored once may fill every row, so the first chunk tries the size.
            most = _chunk_rows(rows, size)
            first = min(most, max(limit // max(size, 1), 1))
            bookmark: Bookmark | None = Bookmark(row, number)
            for batch in parquet.iter_batches(first, [number], columns, use_threads=False):
                _check_rows(file, batch, row, limit)
                if first < most:
                    fitting = _chunk_rows(len(batch), batch.get_total_buffer_size())
                    parquet.reader.set_batch_size(min(most, fitting))
                yield Chunk(batch, bookmark)
                bookmark, row = None, row + len(batch)


def read_row_group(file: DataFile, metadata: pq.FileMetaData, number: int) -> pa.Table:
    """All of one, with one request for each run of wanted columns."""
    limit = file.options(ColumnarOptions).max_row_bytes
    first_row = sum(metadata.row_group(earlier).num_rows for earlier in range(number))
    with file.open_ranges() as stream:
        parquet = pq.ParquetFile(stream, metadata=metadata, pre_buffer=False)
        columns, group = _columns(file, parquet.schema_arrow), metadata.row_group(number)
        stored = list(map(group.column, _leaves(parquet, columns)))
        if sum(map(_least_bytes, stored)) // max(group.num_rows, 1) > limit + CHUNK_BYTES:
            raise _too_large(file, f"a row from row {first_row} on", limit)
        stream.expect(map(_span, stored), file.size or 0)
        # Now, so that no thread waits for a server from inside Arrow.
        stream.fetch_expected()
        # In batches, since one of a nested column cannot hold over 2 GB.
        batches = list(parquet.iter_batches(_MOST_ROWS, [number], columns, use_threads=False))
    for batch in batches:
        _check_rows(file, batch, first_row, limit)
        first_row += len(batch)
    return pa.Table.from_batches(batches)


class Outline(NamedTuple):
    """What a Parquet footer says of the wanted columns."""

    schema: pa.Schema
    rows: list[int]
    weights: list[int]
    """The least bytes that each row group takes once it is decoded."""
    values: dict[str, int]
    """By column. An empty list counts as one."""


def outline_of(file: DataFile, metadata: pq.FileMetaData) -> Outline:
    parquet = pq.ParquetFile(pa.BufferReader(b""), metadata=metadata)
    schema, paths = parquet.schema_arrow, parquet.reader.column_paths
    columns = _columns(file, schema)
    names, leaves = schema.names if columns is None else columns, _leaves(parquet, columns)
    schema = pa.schema(map(schema.field, names), schema.metadata)
    outline = Outline(schema, [], [], dict.fromkeys(names, 0))
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        stored = list(map(group.column, leaves))
        outline.rows.append(group.num_rows)
        outline.weights.append(sum(map(_least_bytes, stored)))
        for leaf, column in zip(leaves, stored, strict=True):
            outline.values[paths[leaf][0]] += column.num_values
    return outline


def count_parquet(file: DataFile) -> int:
    with file.open(read_ahead=False) as raw:
        return int(pq.ParquetFile(SpanFile(raw), pre_buffer=False).metadata.num_rows)


def read_arrow(file: DataFile, start: Bookmark) -> Iterator[Chunk]:
    limit, row = file.options(ColumnarOptions).max_row_bytes, 0
    with file.open() as stream:
        if stream.peek(6).startswith(b"ARROW1"):
            reader = pa.ipc.open_file(stream)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = reader = pa.ipc.open_stream(stream)
        columns = _columns(file, reader.schema)
        for batch in batches:
            # A damaged offset would otherwise be followed outside its buffer.
            batch.validate(full=True)
            batch = batch.select(columns) if columns else batch
            _check_rows(file, batch, row, limit)
            size, row = _chunk_rows(len(batch), batch.nbytes), row + len(batch)
            yield from (Chunk(batch.slice(begin, size)) for begin in range(0, len(batch), size))


def _row_groups(
    parquet: pq.ParquetFile, columns: list[str] | None, first: int, block: int
) -> Iterator[tuple[int, list[Any], list[Span]]]:
    """Each group's number and wanted columns, and once a block the small spans that come next."""
    metadata, wanted = parquet.metadata, _leaves(parquet, columns)
    groups, spans, ahead = [], [], 0
    for number in range(first, metadata.num_row_groups):
        stored = list(map(metadata.row_group(number).column, wanted))
        groups.append((number, stored))
        for column in stored:
            ahead += (size := column.total_compressed_size)
            if size <= block // 4:
                spans.append(_span(column))
        if ahead >= block or number == metadata.num_row_groups - 1:
            for group in groups:
                yield *group, spans
                spans = []
            groups, ahead = [], 0


def _leaves(parquet: pq.ParquetFile, columns: list[str] | None) -> list[int]:
    paths = enumerate(parquet.reader.column_paths)
    return [index for index, path in paths if columns is None or path[0] in columns]


def _span(column: Any) -> Span:
    start = min(filter(None, (column.dictionary_page_offset, column.data_page_offset)), default=0)
    return start, start + column.total_compressed_size


def _least_bytes(column: Any) -> int:
    decoded = column.num_values * _VALUE_BYTES.get(column.physical_type, 4)
    return int(max(column.total_uncompressed_size, decoded))


def _check_rows(file: DataFile, batch: pa.RecordBatch, first_row: int, limit: int) -> None:
    # What an empty slice still counts, such as a dictionary, belongs to no one row.
    if batch.get_total_buffer_size() <= limit or batch.nbytes - batch[:0].nbytes <= limit:
        return
    if len(batch) == 1:
        raise _too_large(file, f"row {first_row}", limit)
    half = len(batch) // 2
    _check_rows(file, batch[:half], first_row, limit)
    _check_rows(file, batch[half:], first_row + half, limit)


def _too_large(file: DataFile, which: str, limit: int) -> SamplingError:
    return file.error(
        f"{which} is larger than {limit:,} bytes. Split it, leave its column out of load.columns, "
        "or raise load.max_row_bytes."
    )


def _chunk_rows(rows: int, size: int) -> int:
    return min(max(rows * CHUNK_BYTES // max(size, 1), 1), _MOST_ROWS)


def _columns(file: DataFile, schema: pa.Schema) -> list[str] | None:
    columns = file.options(ColumnarOptions).columns
    if missing := [name for name in columns or () if name not in schema.names]:
        raise file.error(
            f"load.columns names {listing(missing)}, but it has {listing(schema.names)}."
        )
    counts = Counter(name for name in schema.names if columns is None or name in columns)
    if twice := [name for name, count in counts.items() if count > 1]:
        raise file.error(
            f"has several columns named {listing(twice)}. Rename them, or leave them out of "
            "load.columns."
        )
    return columns
