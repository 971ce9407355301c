"""Store rows of any shape in memory-mapped Arrow files.

Rows are written in parts, each a cache entry of its own, which `join_rows` then makes into one
table. Values that Arrow cannot hold are pickled.
"""

from __future__ import annotations

import json
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import pyarrow as pa

from lightning_sampling.cache.arrow import ArrowReader
from lightning_sampling.cache.columns import (
    EXACT_PREFIX,
    WHOLE_ROW,
    is_pickled,
    restore_exact,
    to_arrow,
)
from lightning_sampling.cache.encoded import unpickle_without_decoding
from lightning_sampling.cache.fingerprint import fingerprint
from lightning_sampling.cache.folders import check_may_unpickle
from lightning_sampling.cache.manifest import add_dependencies
from lightning_sampling.cache.merging import merge_schemas, merge_tables
from lightning_sampling.cache.rows import ArrowView, Rows, StoredShard, plain_columns
from lightning_sampling.errors import SamplingError, describe_cause
from lightning_sampling.order.integers import Ints

if TYPE_CHECKING:
    import datasets

Batch: TypeAlias = list[Any] | pa.RecordBatch

_FILE, _UNMERGED, _PARTS = "rows.arrow", "unmerged.arrow", "parts.json"
ROWS_PER_FILE = "rows_per_file.json"
"""The file in which rows that were converted from several files say how many each gave."""
_FEW_PARTS, _LEAST_PART_BYTES, _MOST_PARTS = 8, 8 << 20, 10_000
"""Parts are read where they lie, unless they are so many or small that opening them is slow."""


class StoredRows(Rows):
    """The rows in a folder that `write_rows` or `join_rows` has filled."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        if (folder / _FILE).exists():
            (self.table,) = _read_tables(folder / _FILE)
        else:
            files = (folder.parent / name / _FILE for name, _ in self._read_parts()[0])
            self.table = pa.concat_tables([table for file in files for table in _read_tables(file)])
        self.reader = ArrowReader([self.table])
        self._restore = RowRestorer(self.table.schema)

    def __reduce__(self) -> tuple[Any, ...]:
        return StoredRows, (self._folder,)

    def __len__(self) -> int:
        return len(self.table)

    @property
    def identity(self) -> str:
        return self._folder.name

    @property
    def stored_identity(self) -> str:
        return self.identity

    @property
    def rows_per_file(self) -> list[int]:
        listed = self._folder / ROWS_PER_FILE
        return list(json.loads(listed.read_text())) if listed.exists() else [len(self)]

    @property
    def stored_shards(self) -> list[StoredShard]:
        """The rows of each part, under a key that also covers the columns that all parts share."""
        (parts, is_mixed), schema = self._read_parts(), self.table.schema
        columns = [
            _describe_column(field) for field in schema if field.name not in self._restore.exact
        ]
        # Rows that merging has pickled whole depend on the columns of every other part.
        others = is_mixed and WHOLE_ROW in schema.names and self.identity
        shared = fingerprint(columns, (schema.metadata or {}).get(b"huggingface"), others)
        return [StoredShard(f"{name} {shared}", size) for name, size in parts]

    def _read_parts(self) -> tuple[list[tuple[str, int]], bool]:
        """Return the name and length of each part, and whether their schemas differ."""
        if not (self._folder / _PARTS).exists():
            return [(self._folder.name, len(self))], False
        return tuple(json.loads((self._folder / _PARTS).read_text()))

    @property
    def arrow(self) -> ArrowView | None:
        pickled, exact = self._restore.pickled, self._restore.exact
        if WHOLE_ROW in pickled:
            return None
        features = features_of(self.table.schema)
        columns = [name for name in self.table.column_names if name not in exact]
        plain = set(columns if features is None else plain_columns(features)) - set(pickled)
        return ArrowView(self.table.select([name for name in columns if name in plain]), columns)

    def read(self, indices: Ints) -> list[Any]:
        return self._restore(self.reader.table(indices)) if len(indices) else []

    def read_uniform(self, indices: Ints) -> list[Any]:
        return self._restore(self.reader.table(indices), is_uniform=True) if len(indices) else []

    def read_stored(self, indices: Ints) -> list[Any]:
        restore = RowRestorer(self.table.schema, decodes=False)
        return restore(self.reader.table(indices)) if len(indices) else []


class RowRestorer:
    """Turns rows of a stored table back into the values that were written."""

    def __init__(self, schema: pa.Schema, *, decodes: bool = True) -> None:
        """Without `decodes`, pictures and sounds are given as their files."""
        names = [field.name for field in schema if is_pickled(field)]
        self.exact = {
            name: name.removeprefix(EXACT_PREFIX) for name in names if name.startswith(EXACT_PREFIX)
        }
        self.pickled = [name for name in names if name not in self.exact]
        self._to_rows = make_row_decoder(schema) if decodes else _to_python
        self._unpickle = pickle.loads if decodes else unpickle_without_decoding

    def __call__(self, table: Any, is_uniform: bool = False) -> list[Any]:
        rows = self._to_rows(table)
        for name in self.pickled:
            for row in rows:
                row[name] = row[name] and self._unpickle(row[name])
        for exact_name, name in self.exact.items():
            for row in rows:
                if (exact := row.pop(exact_name)) and not is_uniform:
                    row[name] = restore_exact(pickle.loads(exact), row[name])
        if WHOLE_ROW in self.pickled:
            return [row if (whole := row.pop(WHOLE_ROW)) is None else whole[0] for row in rows]
        return rows


def make_row_decoder(schema: pa.Schema) -> Callable[[Any], list[Any]]:
    """Return a function from Arrow to Python rows, which decodes media as `datasets` would."""
    features = features_of(schema)
    if features is None or len(plain_columns(features)) == len(features):
        return _to_python
    return lambda table: [features.decode_example(row) for row in _to_python(table)]


def features_of(schema: pa.Schema) -> datasets.Features | None:
    """Return the Hugging Face features that a schema carries, if it has any."""
    import datasets

    has_features = b"huggingface" in (schema.metadata or {})
    return datasets.Features.from_arrow_schema(schema) if has_features else None


def write_rows(folder: Path, batches: Iterable[Batch]) -> None:
    """Store rows under one schema, ready for `StoredRows`."""
    write_shard(folder, batches)
    _merge(folder)


def write_shard(folder: Path, batches: Iterable[Batch]) -> None:
    """Store rows as one part. Each batch keeps its own schema until all parts are joined."""
    _write_runs(folder, _to_record_batches(batches))


def find_schema(batches: Iterable[Batch]) -> pa.Schema:
    """Return the schema with which these rows would be stored, without storing them."""
    tables = [pa.Table.from_batches([batch]) for batch in _to_record_batches(batches)]
    return merge_schemas(tables).remove_metadata()


def needs_merging(part: Path) -> bool:
    """Return whether a part's batches have different schemas."""
    return (part / _UNMERGED).exists()


def read_batches(part: Path) -> Iterator[pa.RecordBatch]:
    for table in _read_tables(part / (_UNMERGED if needs_merging(part) else _FILE)):
        yield from table.to_batches()


def join_rows(
    folder: Path,
    parts: Sequence[Path],
    batches: Callable[[Path], Iterable[pa.RecordBatch]] = read_batches,
) -> None:
    """Make a folder beside the parts give the rows of them all.

    The folder refers to the parts if they have one schema and are few or large. Otherwise it gets a
    merged copy. `batches` reads a part, and any other function than the default forces the copy.
    """
    sizes, schemas = dict.fromkeys(parts, 0), list[pa.Schema]()

    def walk() -> Iterator[pa.RecordBatch]:
        for part in parts:
            sizes[part] = 0
            for batch in batches(part):
                sizes[part] += len(batch)
                if len(schemas) < 2 and batch.schema not in schemas:
                    schemas.append(batch.schema)
                yield batch

    files = [part / _FILE for part in parts]
    is_cheap = (
        batches is read_batches
        and len(parts) <= _MOST_PARTS
        and sum(file.stat().st_size for file in files if file.exists())
        >= _LEAST_PART_BYTES * (len(parts) - _FEW_PARTS)
    )
    has_one_schema = is_cheap and sum(1 for _ in walk()) > 0 and len(schemas) == 1
    if has_one_schema and not any(sizes[part] and needs_merging(part) for part in parts):
        add_dependencies(folder, [part / _FILE for part in parts if sizes[part]])
    else:
        _write_runs(folder, walk())
        _merge(folder)
    listed = [(part.name, sizes[part]) for part in parts if sizes[part]]
    (folder / _PARTS).write_text(json.dumps([listed, len(schemas) > 1]))


def _to_record_batches(batches: Iterable[Batch]) -> Iterator[pa.RecordBatch]:
    for batch in filter(len, batches):
        yield to_arrow(batch) if isinstance(batch, list) else strip_pickle_marks(batch)


def _write_runs(folder: Path, batches: Iterable[pa.RecordBatch]) -> None:
    """Write each run of batches with one schema as a table. A single run needs no merging."""
    runs = groupby(batches, key=lambda batch: batch.schema.serialize())
    if (
        _write_tables(
            folder / _UNMERGED, ((pa.ipc.read_schema(schema), run) for schema, run in runs)
        )
        == 1
    ):
        (folder / _UNMERGED).rename(folder / _FILE)


def _merge(folder: Path) -> None:
    if needs_merging(folder):
        tables = list(_read_tables(folder / _UNMERGED))
        _write_tables(
            folder / _FILE, [merge_tables(tables, lambda batch: RowRestorer(batch.schema)(batch))]
        )
        (folder / _UNMERGED).unlink()


def _describe_column(field: pa.Field) -> tuple[str, str]:
    """Return what a column's rows depend on. A plain value reads the same whatever its type."""
    kinds = "null", "boolean", "integer", "floating", "string", "large_string"
    is_plain = any(getattr(pa.types, f"is_{kind}")(field.type) for kind in kinds)
    return field.name, "" if is_plain else f"{field.type} {is_pickled(field)}"


def _write_tables(path: Path, tables: Iterable[tuple[pa.Schema, Iterable[pa.RecordBatch]]]) -> int:
    """Write tables into one file, one after another, and return their number."""
    count = 0
    with pa.OSFile(str(path), "wb") as file:
        for schema, batches in tables:
            with pa.ipc.new_stream(file, schema) as writer:
                for batch in batches:
                    writer.write_batch(batch)
            count += 1
    return count


def _read_tables(path: Path) -> Iterator[pa.Table]:
    with pa.memory_map(str(path)) as file:
        while file.tell() < file.size():
            table = pa.ipc.open_stream(file).read_all()
            if any(map(is_pickled, table.schema)):
                check_may_unpickle(path)
            yield table


def _to_python(table: Any) -> list[Any]:
    """Return a table's rows, or raise an error that names a column which Python cannot hold."""
    try:
        return table.to_pylist()  # type: ignore[no-any-return]
    except (OverflowError, ValueError):
        for name in table.schema.names:
            try:
                table.column(name).to_pylist()
            except (OverflowError, ValueError) as error:
                raise SamplingError(
                    f"the column {name!r} holds a value that Python cannot "
                    f"({describe_cause(error)}). Mend it in the file, or leave the column out with "
                    "load.columns."
                ) from error
        raise


def strip_pickle_marks(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Return a batch in which no column is marked as pickled, as a data file might claim."""
    fields = [field.remove_metadata() if is_pickled(field) else field for field in batch.schema]
    return pa.record_batch(batch.columns, schema=pa.schema(fields, batch.schema.metadata))
