"""Hive partitions: columns that are kept in the names of folders, as in `lang=en/0.parquet`."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from lightning_sampling.cache.failures import BadRow
from lightning_sampling.config.load import ColumnarOptions
from lightning_sampling.files.data_file import DataFile

_NULL = "__HIVE_DEFAULT_PARTITION__"


def assign_partitions(files: list[DataFile], relative_paths: list[str]) -> list[DataFile]:
    """Return the files, each with the `partition` that the folders on its path give.

    As in Arrow, a column holds integers if all its values are integers, and otherwise text.
    """
    found = [dict(re.findall(r"(?:^|/)([^/=]+)=([^/]*)(?=/)", path)) for path in relative_paths]
    columns = {}
    for key in dict.fromkeys(key for pairs in found for key in pairs):
        texts = [None if pairs.get(key, _NULL) == _NULL else unquote(pairs[key]) for pairs in found]
        is_integer = all(text is None or re.fullmatch(r"-?[0-9]{1,18}", text) for text in texts)
        columns[unquote(key)] = [text and int(text) for text in texts] if is_integer else texts
    return [
        replace(file, partition={key: values[index] for key, values in columns.items()})
        for index, file in enumerate(files)
    ]


def add_partition_to_rows(rows: list[Any], partition: Mapping[str, Any]) -> list[Any]:
    """Return the rows with the partition's columns last. A column of the row itself wins."""
    return [
        row if type(row) is BadRow else row | {k: v for k, v in partition.items() if k not in row}
        for row in rows
    ]


def add_partition_to_table(table: Any, file: DataFile) -> Any:
    """Return an Arrow table or batch with its file's partition, in the order of `load.columns`."""
    for key, value in file.partition.items():
        if key not in table.schema.names:
            table = table.append_column(key, pa.repeat(value, len(table)))
    columns = file.options(ColumnarOptions).columns
    return table.select(columns) if columns else table


def without_partition_columns(file: DataFile) -> DataFile:
    """Return a Parquet or Arrow file whose `load.columns` names only what is stored inside it."""
    if not (file.partition and (columns := file.options(ColumnarOptions).columns)):
        return file
    stored = [column for column in columns if column not in file.partition]
    return replace(file, load={**file.load, "columns": stored})
