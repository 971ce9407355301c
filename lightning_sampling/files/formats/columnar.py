"""Read Parquet and Arrow files. `open_parquet` is the one place that opens Parquet."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from lightning_sampling.cache.columns import ARROW_ERRORS
from lightning_sampling.config.load import ColumnarOptions
from lightning_sampling.errors import SamplingError, describe_cause, join_names, safe_cause
from lightning_sampling.files.data_file import DataFile
from lightning_sampling.files.formats.chunks import CHUNK_BYTES, Bookmark, Chunk
from lightning_sampling.files.spans import Span, SpanFile

_MOST_CHUNK_ROWS = 8192
_VALUE_BYTES = {"BOOLEAN": 1, "INT64": 8, "DOUBLE": 8}
"""The least that a decoded Parquet value takes, for the types where that is not 4 bytes."""
_MAGIC = b"PAR1"
_TRAILER_BYTES = 8
"""A Parquet footer ends with its length and the magic bytes."""


class ParquetSummary(NamedTuple):
    """What a Parquet footer says about the columns that are read."""

    schema: pa.Schema
    group_rows: list[int]
    group_bytes: list[int]
    """The least that each row group takes once it is decoded."""
    value_counts: dict[str, int]
    """The number of values in each column. An empty list counts as one."""
    null_columns: set[str]


@contextmanager
def open_parquet(
    file: DataFile, footer: bytes | None = None
) -> Iterator[tuple[pq.ParquetFile, SpanFile]]:
    """Open a Parquet file, and give the stream below it too so that reads can be planned.

    With a `footer` from `read_footer`, that is not fetched again, and nothing is fetched but the
    ranges that are read.
    """
    metadata = None if footer is None else _parse_footer(file, footer)
    with file.open_ranges(may_download=footer is None) as stream:
        # Arrow's own threads would call back into a Python file, and can hang a process's exit.
        options = {"metadata": metadata, "buffer_size": file.block_bytes, "pre_buffer": False}
        yield pq.ParquetFile(stream, **options), stream


def read_footer(stream: SpanFile) -> bytes:
    """Fetch exactly a Parquet file's footer, where Arrow would fetch 64 KB."""
    trailer = stream.read_range(max(stream.size - _TRAILER_BYTES, 0), stream.size)
    length = _TRAILER_BYTES + int.from_bytes(trailer[:4], "little")
    if not trailer.endswith(_MAGIC) or length > stream.size:
        raise ValueError("it does not end with a Parquet footer")
    return stream.read_range(stream.size - length, stream.size)


def read_parquet(file: DataFile, start: Bookmark) -> Iterator[Chunk]:
    """Yield a Parquet file's rows from a bookmark on. Each row group starts with a bookmark."""
    limit, row = file.options(ColumnarOptions).max_row_bytes, start.row
    with open_parquet(file) as (parquet, stream):
        columns = _select_columns(file, parquet.schema_arrow)
        for number, stored in _plan_row_groups(parquet, stream, columns, start, file.block_bytes):
            rows, size = parquet.metadata.row_group(number).num_rows, _decoded_bytes(stored)
            _check_mean_row_size(file, rows, size, row, limit)
            # A value that is stored once may fill every row, so a small first batch tests the size.
            most = _rows_per_chunk(rows, size)
            first = min(most, max(limit // max(size, 1), 1))
            bookmark: Bookmark | None = Bookmark(row, number)
            for batch in parquet.iter_batches(first, [number], columns, use_threads=False):
                _check_row_sizes(file, batch, row, limit)
                if first < most:
                    fitting = _rows_per_chunk(len(batch), batch.get_total_buffer_size())
                    parquet.reader.set_batch_size(min(most, fitting))
                yield Chunk(batch, bookmark)
                bookmark, row = None, row + len(batch)


def read_row_group(file: DataFile, footer: bytes, number: int) -> pa.Table:
    """Return one whole row group, fetched with one request for each run of wanted columns."""
    limit = file.options(ColumnarOptions).max_row_bytes
    with open_parquet(file, footer) as (parquet, stream):
        columns, metadata = _select_columns(file, parquet.schema_arrow), parquet.metadata
        row = sum(metadata.row_group(earlier).num_rows for earlier in range(number))
        group = metadata.row_group(number)
        stored = list(map(group.column, _leaf_indices(parquet, columns)))
        _check_mean_row_size(file, group.num_rows, _decoded_bytes(stored), row, limit)
        stream.expect(map(_span_of, stored), stream.size)
        # Fetching first means that no thread waits for a server from inside Arrow.
        stream.fetch_expected()
        # One batch of a nested column cannot hold over 2 GB.
        batches = list(parquet.iter_batches(_MOST_CHUNK_ROWS, [number], columns, use_threads=False))
    for batch in batches:
        _check_row_sizes(file, batch, row, limit)
        row += len(batch)
    return pa.Table.from_batches(batches)


def summarize_parquet(file: DataFile, footer: bytes) -> ParquetSummary:
    """Return the schema and the sizes of the wanted columns, without fetching anything."""
    with open_parquet(file, footer) as (parquet, _):
        schema, metadata = parquet.schema_arrow, parquet.metadata
        columns = _select_columns(file, schema)
        leaves, paths = _leaf_indices(parquet, columns), parquet.reader.column_paths
    names = schema.names if columns is None else columns
    schema = pa.schema(map(schema.field, names), schema.metadata)
    summary = ParquetSummary(schema, [], [], dict.fromkeys(names, 0), set())
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        stored = list(map(group.column, leaves))
        summary.group_rows.append(group.num_rows)
        summary.group_bytes.append(_decoded_bytes(stored))
        for leaf, column in zip(leaves, stored, strict=True):
            summary.value_counts[paths[leaf][0]] += column.num_values
            if len(paths[leaf]) == 1 and column.is_stats_set and column.statistics.null_count:
                summary.null_columns.add(paths[leaf][0])
    return summary


def count_parquet_rows(file: DataFile) -> int:
    """Return the number of rows in a Parquet file, from its footer."""
    with open_parquet(file) as (parquet, _):
        return int(parquet.metadata.num_rows)


def count_row_group_rows(file: DataFile) -> list[int]:
    """Return the number of rows in each row group of a Parquet file, from its footer."""
    with open_parquet(file) as (parquet, _):
        metadata = parquet.metadata
        return [metadata.row_group(number).num_rows for number in range(metadata.num_row_groups)]


@contextmanager
def open_arrow(file: DataFile) -> Iterator[tuple[pa.Schema, Iterator[pa.RecordBatch]]]:
    """Give the schema and the batches of a file in Arrow's file format or its stream format."""
    with file.open() as stream:
        if stream.peek(6).startswith(b"ARROW1"):
            reader = pa.ipc.open_file(stream)
            yield reader.schema, map(reader.get_batch, range(reader.num_record_batches))
        else:
            reader = pa.ipc.open_stream(stream)
            yield reader.schema, iter(reader)


def read_arrow(file: DataFile) -> Iterator[Chunk]:
    """Yield an Arrow file's rows. It has no bookmarks."""
    limit, row = file.options(ColumnarOptions).max_row_bytes, 0
    with open_arrow(file) as (schema, batches):
        columns = _select_columns(file, schema)
        for batch in batches:
            # A damaged offset would otherwise be followed outside its buffer.
            batch.validate(full=True)
            batch = batch.select(columns) if columns else batch
            _check_row_sizes(file, batch, row, limit)
            size = _rows_per_chunk(len(batch), _count_bytes(batch))
            for begin in range(0, len(batch), size):
                yield Chunk(batch.slice(begin, size))
            row += len(batch)


def _parse_footer(file: DataFile, footer: bytes) -> pq.FileMetaData:
    try:
        return pq.read_metadata(pa.BufferReader(_MAGIC + footer))
    except (OSError, *ARROW_ERRORS) as error:
        raise file.error(
            f"has a damaged footer ({describe_cause(error)}). Copy or write it again."
        ) from safe_cause(error)


def _plan_row_groups(
    parquet: pq.ParquetFile,
    stream: SpanFile,
    columns: list[str] | None,
    start: Bookmark,
    block_bytes: int,
) -> Iterator[tuple[int, list[Any]]]:
    """Yield each row group's number and the metadata of its wanted columns.

    The stream is told of the small columns about a block ahead, so that they share requests.
    """
    metadata, leaves = parquet.metadata, _leaf_indices(parquet, columns)
    groups, spans, planned_bytes = [], [], 0
    for number in range(start.offset, metadata.num_row_groups):
        stored = list(map(metadata.row_group(number).column, leaves))
        groups.append((number, stored))
        for column in stored:
            planned_bytes += column.total_compressed_size
            if column.total_compressed_size <= block_bytes // 4:
                spans.append(_span_of(column))
        if planned_bytes >= block_bytes or number == metadata.num_row_groups - 1:
            stream.expect(spans, block_bytes)
            yield from groups
            groups, spans, planned_bytes = [], [], 0


def _select_columns(file: DataFile, schema: pa.Schema) -> list[str] | None:
    """Return `load.columns`, having checked that each wanted column exists exactly once."""
    columns = file.options(ColumnarOptions).columns
    if missing := [name for name in columns or () if name not in schema.names]:
        raise file.error(
            f"load.columns names {join_names(missing)}, but it has {join_names(schema.names)}."
        )
    counts = Counter(name for name in schema.names if columns is None or name in columns)
    if repeated := [name for name, count in counts.items() if count > 1]:
        raise file.error(
            f"has several columns named {join_names(repeated)}. Rename them, or leave them out of "
            "load.columns."
        )
    return columns


def _leaf_indices(parquet: pq.ParquetFile, columns: list[str] | None) -> list[int]:
    """Return the stored columns that make up the wanted ones. A nested column has several."""
    paths = enumerate(parquet.reader.column_paths)
    return [index for index, path in paths if columns is None or path[0] in columns]


def _span_of(column: Any) -> Span:
    start = min(filter(None, (column.dictionary_page_offset, column.data_page_offset)), default=0)
    return start, start + column.total_compressed_size


def _decoded_bytes(stored: list[Any]) -> int:
    """Return the least that these columns of a row group take once they are decoded."""
    total = 0
    for column in stored:
        values = column.num_values * _VALUE_BYTES.get(column.physical_type, 4)
        total += max(column.total_uncompressed_size, values)
    return total


def _rows_per_chunk(rows: int, size: int) -> int:
    """Return how many rows make a chunk, if `rows` of them take `size` bytes."""
    return min(max(rows * CHUNK_BYTES // max(size, 1), 1), _MOST_CHUNK_ROWS)


def _check_mean_row_size(file: DataFile, rows: int, size: int, first_row: int, limit: int) -> None:
    """Refuse a row group unread if its mean row passes the limit by more than headers explain."""
    if rows and size // rows > limit + CHUNK_BYTES:
        raise _too_large(file, f"a row from row {first_row} on", limit)


def _count_bytes(batch: pa.RecordBatch) -> int:
    """Return the size of a batch's rows. Its `nbytes` ends the process on an empty union."""
    return int(pa.ipc.get_record_batch_size(batch) - pa.ipc.get_record_batch_size(batch[:0]))


def _check_row_sizes(file: DataFile, batch: pa.RecordBatch, first_row: int, limit: int) -> None:
    if batch.get_total_buffer_size() <= limit or _count_bytes(batch) <= limit:
        return
    if len(batch) == 1:
        raise _too_large(file, f"row {first_row}", limit)
    half = len(batch) // 2
    _check_row_sizes(file, batch[:half], first_row, limit)
    _check_row_sizes(file, batch[half:], first_row + half, limit)


def _too_large(file: DataFile, which: str, limit: int) -> SamplingError:
    return file.error(
        f"{which} is larger than {limit:,} bytes. Split it, leave its column out of load.columns, "
        "or raise load.max_row_bytes."
    )
