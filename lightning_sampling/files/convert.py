"""Convert whole files to Arrow in the cache. A file is one shard, a large Parquet file several."""

import json
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from lightning_sampling.cache.entries import cached_value, entry_path
from lightning_sampling.cache.failures import NO_SHARD, BadRow, Failure, Failures
from lightning_sampling.cache.fingerprint import fingerprint
from lightning_sampling.cache.jobs import ShardedJob
from lightning_sampling.cache.shards import Advance, CacheShard, ShardRunner
from lightning_sampling.cache.stored import (
    ROWS_PER_FILE,
    Batch,
    StoredRows,
    join_rows,
    read_batches,
    write_shard,
)
from lightning_sampling.config.load import DelimitedOptions
from lightning_sampling.errors import SamplingError
from lightning_sampling.files.data_file import DataFile
from lightning_sampling.files.formats import format_of, read_chunks
from lightning_sampling.files.formats.cell_types import ColumnSummary
from lightning_sampling.files.formats.chunks import Bookmark
from lightning_sampling.files.formats.columnar import count_parquet_rows, open_parquet
from lightning_sampling.files.formats.delimited import scan_column_types
from lightning_sampling.files.formats.table_checks import find_shared_kinds
from lightning_sampling.files.identity import files_identity

_ONLY_BAD_ROWS = "blank"
"""A flag for a file that has no good row to hold the places of its bad ones."""
_COLUMNS = "column_summaries.json"
"""The `ColumnSummary` of each column of a CSV file."""
_SHARD_BYTES = 128 << 20


def read_files(
    files: list[DataFile], runner: ShardRunner | None = None
) -> tuple[StoredRows, list[Failure]]:
    """Return the rows of all files, and those that could not be parsed and must not be used."""
    where, runner = files[0].where, runner or ShardRunner()
    key = files_identity(files, whole=True, runner=runner)
    step = runner.add_step(where, "converting", {f"{where}.load": files[0].load})
    folder, failures = _ConvertJob(files, key).run(runner, step, entry_path(where, "joined", key))
    return StoredRows(folder), [failure._replace(shard=NO_SHARD) for failure in failures]


def count_rows(files: list[DataFile]) -> int:
    """Return the number of rows in Parquet files, which is read from their footers and cached."""
    where, key = files[0].where, files_identity(files)
    return cached_value(where, "count", key, lambda: sum(map(count_parquet_rows, files)))


class _FileRange(NamedTuple):
    """The rows of a file that one shard converts."""

    file: DataFile
    number: int
    """The file's index among the source's files."""
    start: Bookmark = Bookmark()
    size: int | None = None
    """The number of rows, or None for the whole file."""


class _ConvertJob(ShardedJob[_FileRange]):
    """Parses files into stored rows. `key` is the identity of all the files together."""

    def __init__(self, files: list[DataFile], key: str) -> None:
        super().__init__(files[0].where, files[0].max_bad_rows)
        self._files, self._key = files, key

    def split(self, runner: ShardRunner) -> list[CacheShard]:
        shards = []
        for number, (file, keyed_as) in enumerate(self._share_column_types(runner)):
            file_key = (
                self._key if len(self._files) == 1 else files_identity([keyed_as], whole=True)
            )
            for rows in _split_file(file, number):
                key = fingerprint(file_key, rows.start.row, rows.size) if rows.size else file_key
                folder = entry_path(self.where, "files", key)
                shards.append(
                    CacheShard(folder, partial(self.build_shard, rows), rows.size, number)
                )
        return shards

    def write(self, given: _FileRange, folder: Path, failures: Failures, advance: Advance) -> None:
        file = given.file
        chunks = read_chunks(file, given.start, whole=True)
        row_count = 0

        def parsed_batches() -> Iterator[Batch]:
            nonlocal row_count
            for rows, _, columns in chunks:
                if columns is not None:
                    (folder / _COLUMNS).write_text(json.dumps(columns))
                    continue
                if self.max_bad_rows and isinstance(rows, list):
                    for position, row in enumerate(rows, row_count):
                        failures.add_if_bad(row, position, given.number)
                row_count += len(rows)
                advance(len(rows))
                yield rows
                if row_count == given.size:
                    return

        batches = parsed_batches()
        write_shard(folder, _replace_bad_rows(batches) if self.max_bad_rows else batches)
        if not row_count and format_of(file) not in ("parquet", "arrow"):
            raise file.error("is empty. Write it again, or leave it out of path.")
        if 0 < len(list(failures)) == row_count:
            (folder / _ONLY_BAD_ROWS).touch()

    def make_relative(self, given: _FileRange, failures: list[Failure]) -> list[Failure]:
        prefix = _message_prefix(given.file)
        return [Failure(0, each.row, each.message.removeprefix(prefix)) for each in failures]

    def make_absolute(self, failure: Failure) -> Failure:
        prefix = _message_prefix(self._files[failure.shard])
        return failure._replace(message=prefix + failure.message)

    def join(self, folder: Path, shards: Sequence[CacheShard]) -> None:
        """Join the shards. Another file's row holds the places in a file with only bad rows."""
        rows_per_file = [0] * len(self._files)
        for shard in shards:
            rows_per_file[shard.file] += sum(map(len, read_batches(shard.folder)))
        (folder / ROWS_PER_FILE).write_text(json.dumps(rows_per_file))
        folders = [shard.folder for shard in shards]
        all_bad = {each for each in folders if (each / _ONLY_BAD_ROWS).exists()}
        others = (batch for each in folders if each not in all_bad for batch in read_batches(each))
        good = next(others, None) if all_bad else None
        if good is None:
            return join_rows(folder, folders)

        def batches(shard: Path) -> Iterable[pa.RecordBatch]:
            own = read_batches(shard)
            return [good[:1]] * sum(map(len, own)) if shard in all_bad else own

        join_rows(folder, folders, batches)

    def _share_column_types(self, runner: ShardRunner) -> list[tuple[DataFile, DataFile]]:
        """Make a column that is text in one CSV file text in all, even where it has only numbers.

        A column that one file leaves without values is nulls there, if another file has numbers.

        Returns:
            For each file, the file as it is to be read, and the file as it is keyed. The second
            has only those types that change its rows, so that most files keep their entries.
        """
        files = self._files
        tables = [file for file in files if format_of(file) in ("csv", "tsv")]
        given = files[0].options(DelimitedOptions).dtype if len(tables) > 1 else None
        if len(tables) < 2 or isinstance(given, str):
            return [(file, file) for file in files]

        shards = []
        for table in tables:
            key = files_identity([table], whole=True)
            find = partial(self._summarize_columns, table, entry_path(self.where, "files", key))
            shards.append(CacheShard(entry_path(self.where, "summaries", key), find))
        folders = runner.run(runner.add_step(self.where, "reading tables"), shards)
        summaries = {
            table.path: _read_summaries(folder)
            for table, folder in zip(tables, folders, strict=True)
        }
        shared = find_shared_kinds((table, summaries[table.path]) for table in tables)

        def with_types(file: DataFile, dtype: dict[str, str]) -> DataFile:
            return (
                replace(file, load={**file.load, "dtype": dtype | (given or {})}) if dtype else file
            )

        pairs = []
        for file in files:
            own = summaries.get(file.path, {})
            dtype = {
                name: "str" if shared[name] == "text" else "int"
                for name, column in own.items()
                if name in shared and (shared[name] == "text" or not column.is_typed)
            }
            changed = {name: kind for name, kind in dtype.items() if not own[name].is_text}
            pairs.append((with_types(file, dtype), with_types(file, changed)))
        return pairs

    def _summarize_columns(
        self, file: DataFile, converted: Path, folder: Path, advance: Advance
    ) -> None:
        """Summarize a CSV file's columns by converting it alone, which most files need anyway."""
        # The shared types may do away with an error. If they do not, it is raised again later.
        with suppress(SamplingError):
            shard = CacheShard(converted, partial(self.build_shard, _FileRange(file, 0)))
            shard.build(self.where, advance)
        if (converted / _COLUMNS).exists():
            shutil.copy(converted / _COLUMNS, folder)
        else:
            types = scan_column_types(file)
            (folder / _COLUMNS).write_text(json.dumps(types.summarize() if types else {}))


def _read_summaries(folder: Path) -> dict[str, ColumnSummary]:
    columns = json.loads((folder / _COLUMNS).read_text())
    return {name: ColumnSummary(*column) for name, column in columns.items()}


def _message_prefix(file: DataFile) -> str:
    return f"{file.where}: {file.name}"


def _split_file(file: DataFile, number: int) -> list[_FileRange]:
    """Split a large Parquet file at row groups. No other format says where its rows are."""
    whole_file = [_FileRange(file, number)]
    if format_of(file) != "parquet" or file.is_compressed or (file.size or 0) <= _SHARD_BYTES:
        return whole_file
    with open_parquet(file) as (parquet, _):
        metadata = parquet.metadata
    ranges, start, end_row, size_in_bytes = [], Bookmark(), 0, 0
    for index in range(metadata.num_row_groups):
        group = metadata.row_group(index)
        end_row += group.num_rows
        size_in_bytes += group.total_byte_size
        is_last = index + 1 == metadata.num_row_groups
        if end_row > start.row and (size_in_bytes >= _SHARD_BYTES or is_last):
            ranges.append(_FileRange(file, number, start, end_row - start.row))
            start, size_in_bytes = Bookmark(end_row, index + 1), 0
    return ranges or whole_file


def _replace_bad_rows(batches: Iterator[Batch]) -> Iterator[Batch]:
    """Put a copy of a good row in the place of each bad one.

    Unlike an empty row, a copy changes no column's type. The other rows keep their numbers, also
    when a line is mended.
    """
    replacement: Batch = []
    leading_bad_rows = 0
    for batch in batches:
        is_list = isinstance(batch, list)
        good = [row for row in batch if type(row) is not BadRow] if is_list else batch
        if len(good):
            replacement = good[:1]
        if not len(replacement):
            leading_bad_rows += len(batch)
            continue
        yield from [replacement] * leading_bad_rows
        leading_bad_rows = 0
        if len(good) == len(batch):
            yield batch
        elif good:
            yield [replacement[0] if type(row) is BadRow else row for row in batch]
        else:
            yield from [replacement] * len(batch)
    yield [{"text": ""}] * leading_bad_rows
