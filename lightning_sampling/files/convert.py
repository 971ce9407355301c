"""Read whole files, once, into the cache. Each is a part, and a large Parquet file several."""

import json
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from lightning_sampling.config.load import DelimitedOptions
from lightning_sampling.errors import SamplingError
from lightning_sampling.files.data_file import DataFile
from lightning_sampling.files.formats import format_of, read_chunks
from lightning_sampling.files.formats.chunks import START_OVER, Bookmark
from lightning_sampling.files.formats.columnar import count_parquet
from lightning_sampling.files.formats.delimited import text_columns
from lightning_sampling.files.identity import files_identity
from lightning_sampling.files.spans import SpanFile
from lightning_sampling.storage.cache import entry, remembered
from lightning_sampling.storage.failures import (
    NO_PART,
    BadRow,
    Failure,
    Failures,
)
from lightning_sampling.storage.fingerprint import fingerprint
from lightning_sampling.storage.parts import (
    Advance,
    Joining,
    Part,
    Runner,
    assembled,
    keep_failures,
)
from lightning_sampling.storage.stored import Batch, StoredRows, batches_of, join_rows, write_part

_BLANK = "blank"
"""Marks a file that has only bad rows, and so no good one to hold their places."""
_TEXTS = "texts.json"
_PART_BYTES = 128 << 20


class _TakenBack(Exception):
    """The rows so far, none of which was bad."""


def read_files(
    files: list[DataFile], runner: Runner | None = None
) -> tuple[StoredRows, list[Failure]]:
    """All rows, and those among them that could not be parsed and must not be used."""
    where, runner = files[0].where, runner or Runner()
    key = files_identity(files, whole=True, runner=runner)

    def cut() -> list[Part]:
        parts = []
        for number, (file, keyed) in enumerate(_with_shared_types(files, runner)):
            own = key if len(files) == 1 else files_identity([keyed], whole=True)
            for start, size in _starts(file):
                folder = entry(where, "files", fingerprint(own, start.row, size) if size else own)
                parts.append(
                    Part(folder, partial(_convert, file, number, start, size), size, number)
                )
        return parts

    def named(failure: Failure) -> Failure:
        return failure._replace(message=_opening(files[failure.part]) + failure.message)

    work = runner.work(where, "converting", {f"{where}.load": files[0].load})
    joining = Joining(_join, named, files[0].max_bad_rows)
    folder, failures = assembled(runner, work, entry(where, "joined", key), cut, joining)
    return StoredRows(folder), [failure._replace(part=NO_PART) for failure in failures]


def _opening(file: DataFile) -> str:
    return f"{file.where}: {file.name}"


def _starts(file: DataFile) -> list[tuple[Bookmark, int | None]]:
    """Of a file's parts, with their rows. Only Parquet says where rows are before they are read."""
    starts, row, filling = list[tuple[Bookmark, int | None]](), 0, 0
    if format_of(file) == "parquet" and not file.is_compressed and (file.size or 0) > _PART_BYTES:
        with file.open(read_ahead=False) as raw:
            metadata = pq.ParquetFile(SpanFile(raw), pre_buffer=False).metadata
        start, groups = Bookmark(), map(metadata.row_group, range(metadata.num_row_groups))
        for following, group in enumerate(groups, 1):
            row, filling = row + group.num_rows, filling + group.total_byte_size
            if row > start.row and (filling >= _PART_BYTES or following == metadata.num_row_groups):
                starts.append((start, row - start.row))
                start, filling = Bookmark(row, following), 0
    return starts or [(Bookmark(), None)]


def _convert(
    file: DataFile, number: int, start: Bookmark, size: int | None, folder: Path, advance: Advance
) -> None:
    chunks, done = read_chunks(file, start, whole=True), 0

    def batches() -> Iterator[Batch]:
        nonlocal done
        for rows, bookmark, texts in chunks:
            if bookmark == START_OVER:
                raise _TakenBack
            if texts is not None:
                (folder / _TEXTS).write_text(json.dumps(texts))
                continue
            if file.max_bad_rows and isinstance(rows, list):
                for place, row in enumerate(rows, done):
                    failures.notes(row, place, number)
            done += len(rows)
            advance(len(rows))
            yield rows
            if done == size:
                break
        if not done and format_of(file) not in ("parquet", "arrow"):
            raise file.error("is empty. Write it again, or leave it out of path.")

    with Failures(file.max_bad_rows) as failures:
        while True:
            with suppress(_TakenBack):
                write_part(folder, _filled(batches()) if file.max_bad_rows else batches())
                break
            advance(-done)
            done = 0
    kept = [Failure(0, f.row, f.message.removeprefix(_opening(file))) for f in failures]
    keep_failures(folder, kept)
    if 0 < len(kept) == done:
        (folder / _BLANK).touch()


def _join(folder: Path, parts: Sequence[Part]) -> None:
    folders = [part.folder for part in parts]
    blanks = {part for part in folders if (part / _BLANK).exists()}
    others = (batch for part in folders if part not in blanks for batch in batches_of(part))
    if not blanks or (good := next(others, None)) is None:
        return join_rows(folder, folders)

    def batches(part: Path) -> Iterable[pa.RecordBatch]:
        own = batches_of(part)
        return [good[:1]] * sum(map(len, own)) if part in blanks else own

    join_rows(folder, folders, batches)


def _filled(batches: Iterator[Batch]) -> Iterator[Batch]:
    """A copy of a good row holds each bad one's place. Unlike a blank, it changes no column's type,
    and the rows keep their numbers when a line is mended."""
    good: Batch = []
    owed = 0
    for batch in batches:
        is_list = isinstance(batch, list)
        kept = [row for row in batch if type(row) is not BadRow] if is_list else batch
        good = kept[:1] if len(kept) else good
        if not len(good):
            owed += len(batch)
            continue
        yield from [good] * owed
        owed = 0
        if len(kept) == len(batch):
            yield batch
        elif kept:
            yield [good[0] if type(row) is BadRow else row for row in batch]
        else:
            yield from [good] * len(batch)
    yield [{"text": ""}] * owed


def _with_shared_types(files: list[DataFile], runner: Runner) -> list[tuple[DataFile, DataFile]]:
    """A column that is text in one table is text in all, even where it looks like numbers.

    Each file as it is read, and with only the options that change its rows, for its key.
    """
    where, tables = files[0].where, [file for file in files if format_of(file) in ("csv", "tsv")]
    given = files[0].options(DelimitedOptions).dtype if len(tables) > 1 else None
    if len(tables) < 2 or isinstance(given, str):
        return [(file, file) for file in files]
    keys = {file.path: files_identity([file], whole=True) for file in tables}
    parts = {
        f.path: Part(
            entry(where, "types", keys[f.path]),
            partial(_find_texts, f, entry(where, "files", keys[f.path])),
        )
        for f in tables
    }
    runner.run(runner.work(where, "reading tables"), list(parts.values()))
    found = {path: json.loads((part.folder / _TEXTS).read_text()) for path, part in parts.items()}
    texts = {name for columns in found.values() for name, is_text in columns.items() if is_text}

    def typed(file: DataFile, names: list[str]) -> DataFile:
        dtype = dict.fromkeys(names, "str") | (given or {})
        return replace(file, load={**file.load, "dtype": dtype}) if names else file

    def both(file: DataFile) -> tuple[DataFile, DataFile]:
        own = found.get(file.path, {})
        names = [name for name in own if name in texts]
        return typed(file, names), typed(file, [name for name in names if not own[name]])

    return list(map(both, files))


def _find_texts(file: DataFile, alone: Path, folder: Path, advance: Advance) -> None:
    """By converting it as if it were alone, which is all that most tables need."""
    # An error may be one that shared types do away with. If not, it comes again.
    with suppress(SamplingError):
        Part(alone, partial(_convert, file, 0, Bookmark(), None)).run(file.where, advance)
    if (alone / _TEXTS).exists():
        shutil.copy(alone / _TEXTS, folder)
    else:
        texts = text_columns(file, prefer_tabs=format_of(file) == "tsv")
        (folder / _TEXTS).write_text(json.dumps(texts))


def count_rows(files: list[DataFile]) -> int:
    where, key = files[0].where, files_identity(files)
    return remembered(where, "count", key, lambda: sum(map(count_parquet, files)))
