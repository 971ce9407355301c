"""Settle a stream's columns and types at setup, from a sample of its files.

The cache settles them over all rows: 7, 8 and 2.5 make a float column, a key of any row is a key of
every row, and a CSV column that is text in one file is text in all. A stream applies the same rules
to a sample. That is the whole source if it is small, and otherwise the starts of a few files.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import TypeVar

import numpy as np
import pyarrow as pa

from lightning_sampling.cache.columns import is_number
from lightning_sampling.cache.entries import CacheError, cached_value
from lightning_sampling.cache.failures import BadRow
from lightning_sampling.cache.fingerprint import fingerprint
from lightning_sampling.cache.stored import Batch, find_schema
from lightning_sampling.files.data_file import DataFile
from lightning_sampling.files.formats import (
    COLUMNAR_FORMATS,
    DELIMITED_FORMATS,
    format_of,
    read_chunks,
)
from lightning_sampling.files.formats.chunks import CHUNK_BYTES, Bookmark
from lightning_sampling.files.formats.columnar import read_footer, summarize_parquet
from lightning_sampling.files.formats.delimited import scan_column_types
from lightning_sampling.files.formats.partitions import without_partition_columns
from lightning_sampling.files.formats.table_checks import find_shared_kinds
from lightning_sampling.files.identity import OPENING_BYTES, reading_identity
from lightning_sampling.files.threads import map_in_threads

_SMALL_SOURCE_BYTES = 8 << 20
_CHUNKS_OF_SMALL_FILE = 16
"""This bounds what a small compressed file can unpack to."""
_SAMPLED_FILES = 8

T = TypeVar("T")
_CellTypes = dict[str, str]


def settle_stream_types(files: list[DataFile]) -> list[DataFile]:
    """Return a source's files, each with the `stream_schema` and `cell_types` to stream it by."""
    formats = set(map(format_of, files))
    is_one_table = len(files) == 1 and formats.issubset(COLUMNAR_FORMATS)
    if is_one_table or formats == {"text"}:
        return files
    indices, chunks = _choose_sample(files)
    sample = [files[index] for index in indices]
    serialized, own_types, shared_types, nulls = _recall(
        sample, chunks, "stream-columns", partial(_find_types, sample, chunks)
    )
    schema = pa.ipc.read_schema(pa.py_buffer(serialized))
    by_index = dict(zip(indices, own_types, strict=True))
    return [
        replace(
            file,
            stream_schema=schema,
            cell_types=by_index.get(index, shared_types),
            null_columns=nulls,
        )
        for index, file in enumerate(files)
    ]


def find_null_columns(files: list[DataFile]) -> list[str]:
    """Return the columns of numbers that have a null in the sample, or by its Parquet footers."""
    tables = [file for file in files if format_of(file) == "parquet"]
    if not tables:
        return list(files[0].null_columns)
    sample = [tables[index] for index in _choose_sample(tables)[0]]

    def find_in(file: DataFile) -> set[str]:
        with file.open_ranges(may_download=True) as stream:
            found = summarize_parquet(without_partition_columns(file), read_footer(stream))
        return {name for name in found.null_columns if is_number(found.schema.field(name).type)}

    def find() -> list[str]:
        return sorted(set(files[0].null_columns).union(*map_in_threads(find_in, sample)))

    return _recall(sample, 0, "stream-nulls", find)


def _choose_sample(files: list[DataFile]) -> tuple[list[int], int]:
    """Return the indices of the files to read, and how many chunks to read of each."""
    sizes = [_SMALL_SOURCE_BYTES if file.size is None else file.size for file in files]
    if sum(sizes) + OPENING_BYTES * (len(files) - 1) <= _SMALL_SOURCE_BYTES:
        return list(range(len(files))), _CHUNKS_OF_SMALL_FILE
    count = min(len(files), _SAMPLED_FILES)
    return np.linspace(0, len(files) - 1, count, dtype=int).tolist(), _SAMPLED_FILES // count


def _recall(sample: list[DataFile], chunks: int, kind: str, find: Callable[[], T]) -> T:
    """Return a value from the cache, so that other ranks and later runs fetch nothing."""
    first, stamps = sample[0], [file.stamp() for file in sample]
    key = fingerprint(reading_identity(sample), stamps, chunks, bool(first.max_bad_rows))
    # A stream does not need a cache that it can write to.
    with suppress(CacheError):
        return cached_value(first.where, kind, key, find)
    return find()


def _find_types(
    sample: list[DataFile], chunks: int
) -> tuple[bytes, list[_CellTypes], _CellTypes, list[str]]:
    """Return the schema, the CSV cell types of sampled files and of others, and `null_columns`."""
    tables = [file for file in sample if format_of(file) in DELIMITED_FORMATS]
    scans = map_in_threads(lambda file: scan_column_types(file, chunks * CHUNK_BYTES), tables)
    scanned = {file.path: types for file, types in zip(tables, scans, strict=True) if types}
    summaries = [
        (file, types.summarize()) for file, types in zip(tables, scans, strict=True) if types
    ]
    shared = find_shared_kinds(summaries)
    own = [scanned[file.path].resolve(shared) if file.path in scanned else {} for file in sample]
    typed = [replace(file, cell_types=types) for file, types in zip(sample, own, strict=True)]
    starts = map_in_threads(lambda file: list(_read_start(file, chunks)), typed)
    schema = find_schema(batch for batches in starts for batch in batches)
    numbers = [field.name for field in schema if is_number(field.type)]
    nulls = [name for name in numbers if any(_has_null(batch, name) for batch in chain(*starts))]
    return schema.serialize().to_pybytes(), own, shared, nulls


def _has_null(batch: Batch, name: str) -> bool:
    if isinstance(batch, list):
        return any(row.get(name) is None for row in batch)
    return name not in batch.schema.names or bool(batch[name].null_count)


def _read_start(file: DataFile, chunks: int) -> Iterator[Batch]:
    """Yield the good rows of a file's first chunks."""
    name = format_of(file)
    # Rows are wanted as the cache gets them, but for that a CSV file would be scanned to its end.
    all_chunks = read_chunks(file, Bookmark(), whole=name not in DELIMITED_FORMATS)
    # All rows of a Parquet or Arrow file have the same types.
    for rows, _, _ in islice(all_chunks, 1 if name in COLUMNAR_FORMATS else chunks):
        yield [row for row in rows if type(row) is not BadRow] if isinstance(rows, list) else rows
