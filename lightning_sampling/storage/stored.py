"""Rows of any shape in memory-mapped Arrow files.

The pickles in them are only ever ones that `write_part` made.
"""

import json
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any, TypeAlias

import datasets
import pyarrow as pa

from lightning_sampling.errors import SamplingError, cause
from lightning_sampling.plan.integers import Ints
from lightning_sampling.storage.arrow import ArrowReader
from lightning_sampling.storage.columns import EXACT, WHOLE_ROW, as_written, is_pickled, to_arrow
from lightning_sampling.storage.fingerprint import fingerprint
from lightning_sampling.storage.manifest import rest_on
from lightning_sampling.storage.merging import merged
from lightning_sampling.storage.rows import ArrowView, Rows, Stretch, undecoded

Batch: TypeAlias = list[Any] | pa.RecordBatch

_FILE, _UNMERGED, _PARTS = "rows.arrow", "unmerged.arrow", "parts.json"
_FEW_PARTS, _LEAST_PART_BYTES, _MOST_PARTS = 8, 8 << 20, 10_000
"""Parts are read where they lie, unless to check and map each at every start costs too much."""


class StoredRows(Rows):
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        if (folder / _FILE).exists():
            (self.table,) = _tables(folder / _FILE)
        else:
            files = (folder.parent / name / _FILE for name, _ in self._parts()[0])
            self.table = pa.concat_tables([table for file in files for table in _tables(file)])
        self.reader = ArrowReader([self.table])
        self._restore = _Restore(self.table.schema)

    def __reduce__(self) -> tuple[Any, ...]:
        return StoredRows, (self._folder,)

    def __len__(self) -> int:
        return len(self.table)

    @property
    def identity(self) -> str:
        return self._folder.name

    @property
    def stretches(self) -> list[Stretch]:
        """A part's rows also depend on the columns and types that all parts have between them."""
        (parts, is_mixed), schema = self._parts(), self.table.schema
        columns = [_as_read(field) for field in schema if field.name not in self._restore.exact]
        # Rows that merging has pickled whole show which columns all other rows have.
        others = is_mixed and WHOLE_ROW in schema.names and self.identity
        shared = fingerprint(columns, (schema.metadata or {}).get(b"huggingface"), others)
        return [Stretch(f"{name} {shared}", size) for name, size in parts]

    def _parts(self) -> tuple[list[tuple[str, int]], bool]:
        """The name and size of each, and whether their columns or types differ."""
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
        plain = set(columns if features is None else undecoded(features)) - set(pickled)
        return ArrowView(self.table.select([name for name in columns if name in plain]), columns)

    def read(self, indices: Ints) -> list[Any]:
        return self._restore(self.reader.table(indices)) if len(indices) else []

    def read_uniform(self, indices: Ints) -> list[Any]:
        return self._restore(self.reader.table(indices), is_uniform=True) if len(indices) else []


class _Restore:
    """The rows that were written, from some of a table."""

    def __init__(self, schema: pa.Schema) -> None:
        names = [field.name for field in schema if is_pickled(field)]
        self.exact = {name: name.removeprefix(EXACT) for name in names if name.startswith(EXACT)}
        self.pickled = [name for name in names if name not in self.exact]
        self._to_rows = row_maker(schema)

    def __call__(self, table: Any, is_uniform: bool = False) -> list[Any]:
        rows = self._to_rows(table)
        for name in self.pickled:
            for row in rows:
                row[name] = row[name] and pickle.loads(row[name])
        for second, name in self.exact.items():
            for row in rows:
                if (exact := row.pop(second)) and not is_uniform:
                    row[name] = as_written(pickle.loads(exact), row[name])
        if WHOLE_ROW in self.pickled:
            return [row if (whole := row.pop(WHOLE_ROW)) is None else whole[0] for row in rows]
        return rows


def row_maker(schema: pa.Schema) -> Callable[[Any], list[Any]]:
    """Arrow to Python rows, with images and audio decoded as `datasets` would."""
    features = features_of(schema)
    if features is None or len(undecoded(features)) == len(features):
        return _python_rows
    return lambda table: [features.decode_example(row) for row in _python_rows(table)]


def features_of(schema: pa.Schema) -> datasets.Features | None:
    has_features = b"huggingface" in (schema.metadata or {})
    return datasets.Features.from_arrow_schema(schema) if has_features else None


def write_rows(folder: Path, batches: Iterable[Batch]) -> None:
    write_part(folder, batches)
    _merge(folder)


def write_part(folder: Path, batches: Iterable[Batch]) -> None:
    """Each batch keeps its schema, so that types are settled over all parts as over one."""
    given = filter(len, batches)
    _write_runs(folder, (to_arrow(b) if isinstance(b, list) else _disarmed(b) for b in given))


def needs_merging(part: Path) -> bool:
    return (part / _UNMERGED).exists()


def batches_of(part: Path) -> Iterator[pa.RecordBatch]:
    for table in _tables(part / (_UNMERGED if needs_merging(part) else _FILE)):
        yield from table.to_batches()


def join_rows(
    folder: Path,
    parts: Sequence[Path],
    batches: Callable[[Path], Iterable[pa.RecordBatch]] = batches_of,
) -> None:
    """Make a folder beside the parts give the rows of them all."""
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
        batches is batches_of
        and len(parts) <= _MOST_PARTS
        and sum(file.stat().st_size for file in files if file.exists())
        >= _LEAST_PART_BYTES * (len(parts) - _FEW_PARTS)
    )
    is_even = is_cheap and sum(1 for _ in walk()) > 0 and len(schemas) == 1
    if is_even and not any(sizes[part] and needs_merging(part) for part in parts):
        rest_on(folder, [part / _FILE for part in parts if sizes[part]])
    else:
        _write_runs(folder, walk())
        _merge(folder)
    listed = [(part.name, sizes[part]) for part in parts if sizes[part]]
    (folder / _PARTS).write_text(json.dumps([listed, len(schemas) > 1]))


def _write_runs(folder: Path, batches: Iterable[pa.RecordBatch]) -> None:
    runs = groupby(batches, key=lambda batch: batch.schema.serialize())
    if _write(folder / _UNMERGED, ((pa.ipc.read_schema(schema), run) for schema, run in runs)) == 1:
        (folder / _UNMERGED).rename(folder / _FILE)


def _merge(folder: Path) -> None:
    if needs_merging(folder):
        tables = list(_tables(folder / _UNMERGED))
        _write(folder / _FILE, [merged(tables, lambda batch: _Restore(batch.schema)(batch))])
        (folder / _UNMERGED).unlink()


def _as_read(field: pa.Field) -> tuple[str, str]:
    """Plain values are read as they were written, whichever of their types a column comes to."""
    kinds = "null", "boolean", "integer", "floating", "string", "large_string"
    is_plain = any(getattr(pa.types, f"is_{kind}")(field.type) for kind in kinds)
    return field.name, "" if is_plain else f"{field.type} {is_pickled(field)}"


def _write(path: Path, tables: Iterable[tuple[pa.Schema, Iterable[pa.RecordBatch]]]) -> int:
    """One after another, and how many they were."""
    count = 0
    with pa.OSFile(str(path), "wb") as file:
        for schema, batches in tables:
            with pa.ipc.new_stream(file, schema) as writer:
                for batch in batches:
                    writer.write_batch(batch)
            count += 1
    return count


def _tables(path: Path) -> Iterator[pa.Table]:
    with pa.memory_map(str(path)) as file:
        while file.tell() < file.size():
            yield pa.ipc.open_stream(file).read_all()


def _python_rows(table: Any) -> list[Any]:
    try:
        return table.to_pylist()  # type: ignore[no-any-return]
    except (OverflowError, ValueError):
        for name in table.schema.names:
            try:
                table.column(name).to_pylist()
            except (OverflowError, ValueError) as error:
                raise SamplingError(
                    f"the column {name!r} holds a value that Python cannot ({cause(error)}). Mend "
                    "it in the file, or leave the column out with load.columns."
                ) from error
        raise


def _disarmed(batch: pa.RecordBatch) -> pa.RecordBatch:
    """A data file must not be able to mark its own bytes as ours to unpickle."""
    fields = [field.remove_metadata() if is_pickled(field) else field for field in batch.schema]
    return pa.record_batch(batch.columns, schema=pa.schema(fields, batch.schema.metadata))
