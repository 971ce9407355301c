"""Measure the length of each of a source's rows by `bucketing.by`, and cache the lengths."""

import math
import numbers
import pkgutil
from collections.abc import Callable, Sized
from contextlib import nullcontext, suppress
from decimal import Decimal
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from lightning_sampling.cache.entries import CachedArray, cached
from lightning_sampling.cache.failures import attempt
from lightning_sampling.cache.fingerprint import fingerprint, fingerprint_user_code
from lightning_sampling.cache.opened_files import OpenedFiles
from lightning_sampling.cache.progress import progress_bar
from lightning_sampling.cache.rows import Rows
from lightning_sampling.errors import SamplingError, safe_cause, short_repr
from lightning_sampling.order.sorting import Floats
from lightning_sampling.sources.bad_rows import BadRows
from lightning_sampling.sources.fields import Fields, pick_column
from lightning_sampling.sources.functions import Function, resolve
from lightning_sampling.sources.randomness import fork_generators
from lightning_sampling.sources.selection import Selection, row_error

_CHUNK_ROWS = 256
_WHERE = "bucketing.by"


class Lengths:
    """The cached length of each sample. The array is pickled as its path in the cache.

    Args:
        measure: Computes the lengths if the cache has none for `key`.
    """

    def __init__(self, where: str, key: str, measure: Callable[[], Floats]) -> None:
        def build(folder: Path) -> None:
            np.save(folder / "lengths.npy", values := np.asarray(measure(), np.float64))
            (folder / "digest").write_text(xxhash.xxh3_64_hexdigest(values.data))

        self.key, folder = key, cached(where, "lengths", key, build)
        self._saved = CachedArray(folder / "lengths.npy")
        self.digest = (folder / "digest").read_text()
        """A hash of the lengths, by which a checkpoint notices that they have changed."""

    @property
    def values(self) -> Floats:
        """Return the lengths, indexed by a sample's number."""
        return self._saved.values.view(np.float64)

    @cached_property
    def short(self) -> float:
        """Return the length up to which a replacement is accepted, however short the row was."""
        return shortest_usual_length(self.values)


def shortest_usual_length(lengths: Floats) -> float:
    """Return the 0.1% quantile of some lengths. A replacement that short is still soon found."""
    return float(np.quantile(lengths, 0.001, method="lower"))


class LengthMeasurer:
    """Measures rows by a column or by a function.

    Args:
        by: The value of `bucketing.by`. A string names a function if it can be imported, and
            otherwise a column.
    """

    def __init__(self, by: Any, fields: Fields | None) -> None:
        self._function: Function | None = None
        if isinstance(by, str | int):
            with suppress(Exception):
                found = pkgutil.resolve_name(by) if "." in str(by) else None  # type: ignore[arg-type]
                self._function = found if callable(found) else None
        else:
            self._function = resolve(by, _WHERE)
        # `by` is a batch key, since sources that share a batch may name the column differently.
        self.column: Any = None if self._function else (fields or {}).get(by, by)
        self._table_lengths: dict[Rows, Floats | None] = {}

    def lengths(self, rows: Selection, bad_rows: BadRows) -> Lengths:
        """Return the lengths of some rows, from the cache if it has them."""
        with fork_generators(0):
            examined = fingerprint_user_code(self._function)
        examined.warn_if_incomplete(_WHERE)
        if self.column is not None:
            rows = rows.with_column(_WHERE, self.column)
        opened = OpenedFiles.of(rows.where, examined.identity(), self._function)
        key = fingerprint(rows.identity, self.column, opened.key, bool(bad_rows.limit))
        return Lengths(rows.where, key, lambda: self._measure(rows, bad_rows, opened))

    def _measure(self, rows: Selection, bad_rows: BadRows, opened: OpenedFiles) -> Floats:
        """Return the length of each row: from a whole column if there is one, or row by row."""
        if rows.rows not in self._table_lengths:
            self._table_lengths[rows.rows] = self._measure_table(rows)
        if (table_lengths := self._table_lengths[rows.rows]) is not None:
            is_whole = len(rows) == len(table_lengths)
            lengths = table_lengths if is_whole else table_lengths[rows.addresses()]
            if (np.isfinite(lengths) & (lengths >= 0)).all():
                return lengths
        # Reading row by row also names the row at fault, if the column has an invalid length.
        found, failures = [], bad_rows.new_failures()
        with progress_bar(f"{rows.where}: measuring", len(rows)) as bar, fork_generators(0):
            for addresses in rows.chunks(_CHUNK_ROWS):
                origins = rows.origin_rows(addresses).tolist()
                loaded = rows.read_tolerantly(addresses)
                with opened.recording() if self._function else nullcontext():
                    for row, number in zip(loaded, origins, strict=True):
                        length = attempt(self._measure_row, row, rows.where, number)
                        found.append(math.nan if failures.add_if_bad(length, number) else length)
                bar.update(len(addresses))
        # A bad row is counted when it is drawn, and its replacement needs room.
        lengths = np.array(found, np.float64)
        known = lengths[~np.isnan(lengths)]
        return np.nan_to_num(lengths, nan=float(np.median(known)) if len(known) else 0)

    def _measure_table(self, rows: Selection) -> Floats | None:
        """Measure a whole Arrow column at once, or return None if the rows must be read."""
        view = rows.rows.arrow
        if view is None or self.column not in view.table.column_names:
            return None
        rows.rows.check_files(None)
        column = view.table[self.column]
        if pa.types.is_string(column.type) or pa.types.is_large_string(column.type):
            column = pc.utf8_length(column)
        elif isinstance(column.type, pa.ListType | pa.LargeListType):
            column = pc.list_value_length(column)
        elif not (pa.types.is_integer(column.type) or pa.types.is_floating(column.type)):
            return None
        lengths = np.asarray(column.to_numpy(), np.float64)
        return lengths if view.indices is None else lengths[view.indices]

    def _measure_row(self, row: Any, where: str, number: int) -> float:
        """Return one row's length, or raise if `bucketing.by` gives no length for it."""
        try:
            value = self._function(row) if self._function else pick_column(_WHERE, row, self.column)
        except Exception as error:
            raise row_error(where, number, _WHERE, error) from safe_cause(error)
        if isinstance(shape := getattr(value, "shape", None), tuple):
            # Time comes first, or after the one channel of a sound.
            length = next((size for size in shape if size != 1), 1) if shape else value.item()
        else:
            length = len(value) if isinstance(value, Sized) and type(value) is not dict else value
        if not (isinstance(length, numbers.Real | Decimal) and 0 <= float(length) < math.inf):
            problem = SamplingError(
                f"{_WHERE} gives {short_repr(value)}, which is no length. It needs a number from "
                "0, a list, an array or a text. Mend the row, or drop it with filter."
            )
            raise row_error(where, number, _WHERE, problem)
        return float(length)
