"""Hive partitions: columns that are kept in the names of folders, as in `lang=en/0.parquet`."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from lightning_sampling.files.data_file import DataFile
from lightning_sampling.files.formats.chunks import Chunk
from lightning_sampling.storage.failures import BadRow

_NULL = "__HIVE_DEFAULT_PARTITION__"


def with_partitions(files: list[DataFile], inner_paths: list[str]) -> list[DataFile]:
    """As in Arrow, a column holds integers if all its values are such, and else text."""
    found = [dict(re.findall(r"(?:^|/)([^/=]+)=([^/]*)(?=/)", path)) for path in inner_paths]
    columns = {}
    for key in dict.fromkeys(key for pairs in found for key in pairs):
        texts = [None if pairs.get(key, _NULL) == _NULL else unquote(pairs[key]) for pairs in found]
        is_whole = all(text is None or re.fullmatch(r"-?[0-9]{1,18}", text) for text in texts)
        columns[unquote(key)] = [text and int(text) for text in texts] if is_whole else texts
    return [
        replace(file, partition={key: values[index] for key, values in columns.items()})
        for index, file in enumerate(files)
    ]


def as_stored(file: DataFile, columns: list[str] | None) -> DataFile:
    """With only those of the wanted columns that are in the file itself."""
    if not (columns and file.partition):
        return file
    stored = [column for column in columns if column not in file.partition]
    return replace(file, load={**file.load, "columns": stored})


def partitioned(
    chunks: Iterator[Chunk], partition: Mapping[str, Any], columns: list[str] | None
) -> Iterator[Chunk]:
    """A column that the file has itself stays as it is."""
    for rows, bookmark, texts in chunks:
        if isinstance(rows, list):
            rows = [
                row
                if type(row) is BadRow
                else row | {k: v for k, v in partition.items() if k not in row}
                for row in rows
            ]
        else:
            for key in (key for key in partition if key not in rows.schema.names):
                rows = rows.append_column(key, pa.repeat(partition[key], len(rows)))
            rows = rows.select(columns) if columns else rows
        yield Chunk(rows, bookmark, texts)
