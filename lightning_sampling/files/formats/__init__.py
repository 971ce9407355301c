"""File formats: which reader a file gets, and which `load` options that reader has.

The same readers serve cached sources and streams. Their rows can differ, since the cache settles
types and keys over all rows, and a stream decides from a table's first rows or from nearby lines.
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
from lightning_sampling.config.options import Options, names_of
from lightning_sampling.errors import SamplingError
from lightning_sampling.files.data_file import DataFile
from lightning_sampling.files.formats.chunks import Bookmark, Chunk
from lightning_sampling.files.formats.columnar import read_arrow, read_parquet
from lightning_sampling.files.formats.delimited import read_delimited
from lightning_sampling.files.formats.json_rows import read_json
from lightning_sampling.files.formats.partitions import as_stored, partitioned
from lightning_sampling.files.formats.text import read_text
from lightning_sampling.files.formats.webdataset import read_webdataset

SUFFIXES = {
    ".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "json", ".csv": "csv", ".tsv": "tsv",
    ".parquet": "parquet", ".pq": "parquet", ".arrow": "arrow", ".feather": "arrow",
    ".txt": "text", ".text": "text", ".npy": "tokens", ".bin": "tokens", ".ds": "tokens",
}  # fmt: skip
SHARD_SUFFIXES = {".tar": "webdataset", ".tgz": "webdataset"}
"""Apart from the others, since a tar file beside other data is most often a copy of that."""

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
    name = file.options(FileOptions).format or (SUFFIXES | SHARD_SUFFIXES).get(file.suffix)
    if name not in _OPTIONS:
        what = f"load.format {name!r}" if name else f"the extension {file.suffix!r}"
        raise file.error(f"{what} is no known format. Set load.format to {', '.join(_OPTIONS)}.")
    return str(name)


def check_load(files: list[DataFile]) -> None:
    """Refuse a `load` option that none of these files' readers would use."""
    formats = sorted({format_of(file) for file in files})
    where = files[0].where
    if {"tokens", "webdataset"}.intersection(formats) and len(formats) > 1:
        raise SamplingError(f"{where}.path: mixes {', '.join(formats)}. Use a source for each.")
    known = dict.fromkeys(key for name in formats for key in names_of(_OPTIONS[name]))
    options = Options(files[0].load, f"{where}.load", known)
    for name in formats:
        options.read(_OPTIONS[name])


def read_chunks(file: DataFile, start: Bookmark, *, whole: bool) -> Iterator[Chunk]:
    """A file's rows from a bookmark on. `whole` allows a first pass over all of the file."""
    if not (partition := file.partition):
        return _read_file(file, start, whole)
    is_columnar = format_of(file) in ("parquet", "arrow")
    columns = file.options(ColumnarOptions).columns if is_columnar else None
    return partitioned(_read_file(as_stored(file, columns), start, whole), partition, columns)


def _read_file(file: DataFile, start: Bookmark, whole: bool) -> Iterator[Chunk]:
    name = format_of(file)
    if name in ("csv", "tsv"):
        return read_delimited(file, prefer_tabs=name == "tsv", whole=whole)
    if name == "webdataset":
        return read_webdataset(file, start, whole=whole)
    readers = {"parquet": read_parquet, "arrow": read_arrow, "text": read_text}
    return readers[name](file, start) if name in readers else read_json(file, start, whole=whole)
