"""Parquet and Arrow files."""

from collections.abc import Iterator

import pyarrow as pa
import pyarrow.parquet as pq

from lightning_sampling.config.load import ColumnarOptions
from lightning_sampling.errors import listing
from lightning_sampling.files.data_file import DataFile
from lightning_sampling.files.formats.chunks import CHUNK_BYTES, Bookmark, Chunk

_MOST_ROWS = 8192


def read_parquet(file: DataFile, start: Bookmark) -> Iterator[Chunk]:
    with file.open() as stream:
        # Arrow's own threads would call back into a Python file, and can hang a process's exit.
        parquet = pq.ParquetFile(stream, buffer_size=CHUNK_BYTES, pre_buffer=False)
        columns, row = _columns(file, parquet.schema_arrow), start.row
        for number in range(start.offset, parquet.num_row_groups):
            group = parquet.metadata.row_group(number)
            size = _chunk_rows(group.num_rows, group.total_byte_size)
            bookmark: Bookmark | None = Bookmark(row, number)
            for batch in parquet.iter_batches(size, [number], columns, use_threads=False):
                yield Chunk(batch, bookmark)
                bookmark = None
            row += group.num_rows


def count_parquet(file: DataFile) -> int:
    with file.open() as stream:
        return int(pq.ParquetFile(stream, pre_buffer=False).metadata.num_rows)


def read_arrow(file: DataFile, start: Bookmark) -> Iterator[Chunk]:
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
            size = _chunk_rows(len(batch), batch.nbytes)
            yield from (Chunk(batch.slice(begin, size)) for begin in range(0, len(batch), size))


def _chunk_rows(rows: int, size: int) -> int:
    return min(max(rows * CHUNK_BYTES // max(size, 1), 1), _MOST_ROWS)


def _columns(file: DataFile, schema: pa.Schema) -> list[str] | None:
    columns = file.options(ColumnarOptions).columns
    if missing := [name for name in columns or () if name not in schema.names]:
        raise file.error(
            f"load.columns names {listing(missing)}, but it has {listing(schema.names)}."
        )
    return columns
