"""Choose each file's reader, and check the `load` options against it.

Each format has one reader, which serves both the cache and streams.
"""

from collections.abc import Iterator, Mapping

from lightning_sampling.config.load import (
    ColumnarOptions,
    DelimitedOptions,
    FileOptions,
    JsonOptions,
    TextOptions,
    TokenOptions,
)
from lightning_sampling.config.options import Options, option_names
from lightning_sampling.errors import SamplingError
from lightning_sampling.files.data_file import DataFile
from lightning_sampling.files.formats.chunks import Bookmark, Chunk
from lightning_sampling.files.formats.columnar import read_arrow, read_parquet
from lightning_sampling.files.formats.delimited import read_delimited
from lightning_sampling.files.formats.json_rows import read_json
from lightning_sampling.files.formats.partitions import (
    add_partition_to_rows,
    add_partition_to_table,
    without_partition_columns,
)
from lightning_sampling.files.formats.stream_schema import conform_to_schema
from lightning_sampling.files.formats.text import read_text
from lightning_sampling.files.formats.webdataset import read_webdataset

SUFFIXES = {
    ".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "json", ".csv": "csv", ".tsv": "tsv",
    ".parquet": "parquet", ".pq": "parquet", ".arrow": "arrow", ".feather": "arrow",
    ".txt": "text", ".text": "text", ".npy": "tokens", ".bin": "tokens", ".ds": "tokens",
}  # fmt: skip
SHARD_SUFFIXES = {".tar": "webdataset", ".tgz": "webdataset"}
"""These are kept apart, since a tar file beside other data is most often a copy of that data."""
COLUMNAR_FORMATS = "parquet", "arrow"
DELIMITED_FORMATS = "csv", "tsv"

_OPTIONS: Mapping[str, type[FileOptions]] = {
    "json": JsonOptions,
    "jsonl": JsonOptions,
    "csv": DelimitedOptions,
    "tsv": DelimitedOptions,
    "parquet": ColumnarOptions,
    "arrow": ColumnarOptions,
    "text": TextOptions,
    "tokens": TokenOptions,
    "webdataset": ColumnarOptions,
}


def format_of(file: DataFile) -> str:
    """Return the format that `load.format` names, or else the file's extension."""
    name = file.options(FileOptions).format or (SUFFIXES | SHARD_SUFFIXES).get(file.suffix)
    if name not in _OPTIONS:
        what = f"load.format {name!r}" if name else f"the extension {file.suffix!r}"
        raise file.error(f"{what} is no known format. Set load.format to {', '.join(_OPTIONS)}.")
    return str(name)


def check_load_options(files: list[DataFile]) -> None:
    """Refuse a `load` option that none of these files' readers would use."""
    formats = sorted({format_of(file) for file in files})
    where = files[0].where
    if {"tokens", "webdataset"}.intersection(formats) and len(formats) > 1:
        raise SamplingError(f"{where}.path: mixes {', '.join(formats)}. Use a source for each.")
    known = dict.fromkeys(key for name in formats for key in option_names(_OPTIONS[name]))
    options = Options(files[0].load, f"{where}.load", known)
    for name in formats:
        options.read(_OPTIONS[name])


def read_chunks(file: DataFile, start: Bookmark, *, whole: bool) -> Iterator[Chunk]:
    """Yield a file's rows from a bookmark on.

    `whole` is true when the file is read into the cache, and false for a stream. The cache gives
    all rows the same columns afterwards, whereas a stream's rows get theirs here.
    """
    for rows, bookmark, texts in _read_stored_rows(file, start, whole):
        if file.partition and isinstance(rows, list):
            rows = add_partition_to_rows(rows, file.partition)
        elif file.partition:
            rows = add_partition_to_table(rows, file)
        if not whole and file.stream_schema is not None:
            rows = conform_to_schema(rows, file.stream_schema)
        yield Chunk(rows, bookmark, texts)


def _read_stored_rows(file: DataFile, start: Bookmark, whole: bool) -> Iterator[Chunk]:
    match format_of(file):
        case "csv" | "tsv":
            return read_delimited(file, whole=whole)
        case "parquet":
            return read_parquet(without_partition_columns(file), start)
        case "arrow":
            return read_arrow(without_partition_columns(file))
        case "text":
            return read_text(file, start)
        case "webdataset":
            return read_webdataset(file, start, whole=whole)
        case _:
            return read_json(file, start, whole=whole)
