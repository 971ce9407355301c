"""Read whole files, once, into the cache."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from lightning_sampling.config.load import DelimitedOptions
from lightning_sampling.files.data_file import DataFile
from lightning_sampling.files.formats import format_of, read_chunks
from lightning_sampling.files.formats.chunks import Bookmark
from lightning_sampling.files.formats.columnar import count_parquet
from lightning_sampling.files.formats.delimited import text_columns
from lightning_sampling.files.identity import files_identity
from lightning_sampling.storage.cache import cached, progress, remembered
from lightning_sampling.storage.failures import (
    NO_PART,
    BadRow,
    Failure,
    Failures,
    save_failures,
    saved_failures,
)
from lightning_sampling.storage.stored import Batch, StoredRows, write_rows


def read_files(files: list[DataFile]) -> tuple[StoredRows, list[Failure]]:
    """All rows, and those among them that could not be parsed and must not be used."""
    where, failures = files[0].where, Failures(files[0].max_bad_rows)

    def batches() -> Iterator[Batch]:
        done = 0
        with progress(f"{where}: reading") as bar:
            for part, file in enumerate(_with_shared_types(files)):
                first = done
                for rows, _ in read_chunks(file, Bookmark(), whole=True):
                    if file.max_bad_rows and isinstance(rows, list):
                        for number, row in enumerate(rows, done):
                            failures.notes(row, number, part)
                    done += len(rows)
                    bar.update(len(rows))
                    yield rows
                if done == first and format_of(file) not in ("parquet", "arrow"):
                    raise file.error("is empty. Write it again, or leave it out of path.")

    def opening(part: int) -> str:
        return f"{where}: {files[part].name}"

    def convert(folder: Path) -> None:
        write_rows(folder, _filled(batches()) if files[0].max_bad_rows else batches())
        save_failures(folder, failures, opening)

    folder = cached(where, "files", files_identity(files, whole=True), convert)
    return StoredRows(folder), [f._replace(part=NO_PART) for f in saved_failures(folder, opening)]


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


def _with_shared_types(files: list[DataFile]) -> list[DataFile]:
    """A column that is text in one table is text in all, even where it looks like numbers."""
    tables = [file for file in files if format_of(file) in ("csv", "tsv")]
    given = files[0].options(DelimitedOptions).dtype if len(tables) > 1 else None
    if len(tables) < 2 or isinstance(given, str):
        return files
    found = {f.path: text_columns(f, prefer_tabs=format_of(f) == "tsv") for f in tables}
    texts = {name for columns in found.values() for name, is_text in columns.items() if is_text}

    def typed(file: DataFile) -> DataFile:
        dtype = dict.fromkeys(texts & found[file.path].keys(), "str")
        return replace(file, load={**file.load, "dtype": dtype | (given or {})})

    return [typed(file) if file.path in found else file for file in files]


def count_rows(files: list[DataFile]) -> int:
    where, key = files[0].where, files_identity(files)
    return remembered(where, "count", key, lambda: sum(map(count_parquet, files)))
