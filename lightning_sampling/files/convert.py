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
from lightning_sampling.storage.rows import Rows
from lightning_sampling.storage.stored import Batch, StoredRows, write_rows


def read_files(files: list[DataFile]) -> Rows:
    def batches() -> Iterator[Batch]:
        with progress(f"{files[0].where}: reading") as bar:
            for file in _with_shared_types(files):
                rows = 0
                for chunk in read_chunks(file, Bookmark(), whole=True):
                    rows += len(chunk.rows)
                    bar.update(len(chunk.rows))
                    yield chunk.rows
                if not rows and format_of(file) not in ("parquet", "arrow"):
                    raise file.error("is empty. Write it again, or leave it out of path.")

    def convert(folder: Path) -> None:
        write_rows(folder, batches())

    return StoredRows(cached(files[0].where, "files", files_identity(files), convert))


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
