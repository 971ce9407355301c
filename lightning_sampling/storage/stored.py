"""Rows of any shape in one memory-mapped Arrow file.

The pickles in it are only ever ones that `write_rows` made.
"""

import pickle
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import Any, TypeAlias

import datasets
import pyarrow as pa

from lightning_sampling.errors import SamplingError, cause
from lightning_sampling.plan.integers import Ints
from lightning_sampling.storage.arrow import ArrowReader
from lightning_sampling.storage.columns import EXACT, WHOLE_ROW, as_written, is_pickled, to_arrow
from lightning_sampling.storage.merging import merged
from lightning_sampling.storage.rows import ArrowView, Rows, undecoded

Batch: TypeAlias = list[Any] | pa.RecordBatch

_FILE = "rows.arrow"


class StoredRows(Rows):
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        (self.table,) = _tables(folder / _FILE)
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
    given = filter(len, batches)
    arrows = (to_arrow(batch) if isinstance(batch, list) else _disarmed(batch) for batch in given)
    runs = groupby(arrows, key=lambda arrow: arrow.schema.serialize())
    draft = folder / "unmerged"
    if _write(draft, ((pa.ipc.read_schema(schema), run) for schema, run in runs)) == 1:
        draft.rename(folder / _FILE)
    else:
        _write(folder / _FILE, [merged(list(_tables(draft)), lambda b: _Restore(b.schema)(b))])
        draft.unlink()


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
