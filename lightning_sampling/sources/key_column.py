"""Read and cache the column by which rows are grouped, as for `hold_out_by` or `partition_by`.

A value counts as its text, so that 7, 7.0 and "7" are one patient in any format.

>>> [key_text(value) for value in (7.0, "7", True, (512, 768), float("nan"))]
['7', '7', 'true', '512,768', None]
"""

import json
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
import xxhash

from lightning_sampling.cache.entries import CachedArray, cached
from lightning_sampling.cache.failures import Failure, Failures, save_failures, saved_failures
from lightning_sampling.cache.fingerprint import fingerprint
from lightning_sampling.cache.progress import progress_bar
from lightning_sampling.errors import SamplingError, short_repr
from lightning_sampling.order.integers import Ints, Keys, ints
from lightning_sampling.sources.bad_rows import BadRows
from lightning_sampling.sources.fields import pick_column
from lightning_sampling.sources.file_names import FileNames
from lightning_sampling.sources.randomness import fork_generators
from lightning_sampling.sources.selection import Selection

_MAX_NAMED_VALUES = 10_000
"""The most values whose texts are kept, and so the most partitions that a source can have."""
_TIMESTAMP = re.compile(r"(\d{4}-\d\d-\d\d)[T ](\d\d:\d\d:\d\d)(\.\d+)?(Z|[-+]\d\d:\d\d)?")
_CHUNK_ROWS = 256
_UNREAD = -1
"""The value number of a row that could not be read."""


@dataclass(frozen=True)
class KeyColumn:
    """A cached column, as the number of each row's value.

    Values are numbered in the order of their hashes, which does not depend on the rows' order.
    """

    where: str
    """The config path of the option that names the column."""
    column: str | int
    rows: Selection
    """The rows whose values were read."""
    folder: Path

    @cached_property
    def hashes(self) -> Keys:
        """Return the hashes of the distinct values, in ascending order."""
        return CachedArray(self.folder / "hashes.npy").values.view(np.uint64)

    @cached_property
    def texts(self) -> list[str]:
        """Return the texts of the distinct values, or raise if there are too many."""
        if len(self.hashes) > _MAX_NAMED_VALUES:
            raise SamplingError(
                f"{self.where}: the column {self.column!r} has {len(self.hashes):,} values, and at "
                f"most {_MAX_NAMED_VALUES:,} can be sources. Make a coarser column with map."
            )
        return list(json.loads((self.folder / "texts.json").read_text()))

    @property
    def failures(self) -> list[Failure]:
        """Return the rows that could not be read."""
        return saved_failures(self.folder, lambda _: self.rows.where)

    def without_bad_rows(self, rows: Selection) -> Selection:
        """Return a subset of the rows without those that could not be read."""
        if not self.failures:
            return rows
        return rows.without(np.flatnonzero(self.numbers(rows) == _UNREAD))

    def numbers(self, rows: Selection) -> Ints:
        """Return the number of each row's value, for a subset of the rows."""
        numbers = CachedArray(self.folder / "numbers.npy").values
        if len(rows) < len(self.rows):
            numbers = numbers[self.rows.addresses().searchsorted(rows.addresses())]
        return ints(numbers)


def read_keys(
    rows: Selection,
    option: str,
    column: str | int,
    names: list[str],
    bad_rows: BadRows,
    *,
    file_names: FileNames | None = None,
    relabel: Callable[[str | None], str | None] | None = None,
) -> KeyColumn:
    """Read a column of all rows, or find it in the cache. A missing value is an error.

    Args:
        option: The source's option that names the column.
        names: The names of the classes, if the column holds class numbers.
        file_names: The files of the rows, if those are the column.
        relabel: Gives the text to keep for a value's text. Its `repr` is part of the cache key.
    """
    where = f"{rows.where}.{option}"

    def build(folder: Path) -> None:
        failures, addresses = bad_rows.new_failures(), rows.addresses()
        if file_names:
            numbers, values = file_names.find(rows.origin_rows(addresses)), file_names.names
        else:
            from_arrow = _encode_arrow_column(rows, addresses, column)
            numbers, values = from_arrow or _encode_rows(rows, where, column, failures)
        used = np.flatnonzero(np.bincount(numbers + 1, minlength=len(values) + 1)[1:])
        texts = [_class_name_or_text(values[number], names) for number in used.tolist()]
        if relabel:
            texts = list(map(relabel, texts))
        if None in texts:
            lacking = np.isin(numbers, used[[text is None for text in texts]])
            first = rows.origin_rows(addresses[lacking][:1])[0]
            raise SamplingError(
                f"{where}: the column {column!r} is null or empty in {lacking.sum():,} of "
                f"{len(rows):,} rows, first in row {first}. Drop those with filter, or give them "
                "a value with map."
            )
        encoded = (str(text).encode(errors="surrogatepass") for text in texts)
        hashes = np.fromiter(map(xxhash.xxh64_intdigest, encoded), np.uint64, len(texts))
        hashes, firsts, merged = np.unique(hashes, return_index=True, return_inverse=True)
        # The extra last item is the one that `_UNREAD` indexes.
        renumbered = np.full(len(values) + 1, _UNREAD, np.min_scalar_type(-len(hashes) - 1))
        renumbered[used] = merged
        np.save(folder / "numbers.npy", renumbered[numbers])
        np.save(folder / "hashes.npy", hashes.view(np.int64))
        named = [texts[index] for index in firsts[:_MAX_NAMED_VALUES]]
        (folder / "texts.json").write_text(json.dumps(named))
        save_failures(folder, failures, lambda _: rows.where)

    key = fingerprint(rows.identity, column, names, file_names, repr(relabel))
    return KeyColumn(where, column, rows, cached(rows.where, "keys", key, build))


def key_text(value: Any) -> str | None:
    """Return the text that a value counts as, or None if the value is missing or empty."""
    value = _to_python(value)
    if isinstance(value, list | tuple):
        texts = list(map(key_text, value))
        return None if None in texts else ",".join(map(str, texts)) or None
    if type(value).__name__ in ("NoneType", "NAType") or value != value:
        return None
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float | Decimal):
        if math.isfinite(value) and value == int(value):
            return str(int(value))
        # A float32 that was widened counts as the digits that it would be written with.
        is_float32 = abs(float(value)) < 2**24 and float(np.float32(value)) == value
        return str(float(str(np.float32(value)) if is_float32 else value))
    text = value.hex() if isinstance(value, bytes) else str(value)
    if timestamp := _TIMESTAMP.fullmatch(text):
        day, time, fraction, zone = timestamp.groups("")
        time += fraction.rstrip("0").rstrip(".") + zone.replace("Z", "+00:00")
        return day if time == "00:00:00" else f"{day} {time}"
    return text or None


def _to_python(value: Any) -> Any:
    """Turn a NumPy or torch value into a Python one."""
    if isinstance(value, np.datetime64):
        return None if np.isnat(value) else str(value)
    return value.tolist() if hasattr(value, "tolist") else value


def _class_name_or_text(value: Any, names: list[str]) -> str | None:
    """Return the name of the class that a value numbers, or else the value's own text."""
    return names[value] if type(value) is int and 0 <= value < len(names) else key_text(value)


def _encode_arrow_column(
    rows: Selection, addresses: Ints, column: str | int
) -> tuple[Ints, list[Any]] | None:
    """Return each row's index into a list of values, and that list, without building any row.

    Return None if the source has no such Arrow column of plain values.
    """
    array, view = rows.rows.column(column), rows.rows.arrow
    if array is None and view and column in view.table.column_names:
        array = view.table[column]
        addresses = addresses if view.indices is None else view.indices[addresses]
    if array is None or pa.types.is_nested(array.type) or not len(addresses):
        return None
    rows.rows.check_files(None)
    try:
        plain = array.cast(array.type.value_type) if pa.types.is_dictionary(array.type) else array
        values = pc.unique(plain)
        numbers = pc.index_in(plain, values).to_numpy()
    except pa.ArrowNotImplementedError:
        return None
    return numbers[addresses], values.to_pylist()


def _encode_rows(
    rows: Selection, where: str, column: str | int, failures: Failures
) -> tuple[Ints, list[Any]]:
    """Return each row's index into a list of values, and that list, by reading every row."""
    numbers, known = list[int](), dict[Any, int]()
    with progress_bar(where, len(rows)) as bar, fork_generators(0):
        for addresses in rows.chunks(_CHUNK_ROWS):
            origins = rows.origin_rows(addresses).tolist()
            for row, origin in zip(rows.read_tolerantly(addresses), origins, strict=True):
                if failures.add_if_bad(row, origin):
                    numbers.append(_UNREAD)
                else:
                    numbers.append(known.setdefault(key_of(row, where, column), len(known)))
            bar.update(len(addresses))
    return ints(numbers), list(known)


def key_of(row: Any, where: str, column: str | int) -> int | str | None:
    """Return a row's key as text, or as an integer if it is one, since it may number a class."""
    value = pick_column(where, row, column)
    is_array = isinstance(value, np.ndarray | np.generic | torch.Tensor)
    is_large = is_array and np.prod(value.shape) > 64
    # The text of an arbitrary object holds its address in memory, which no other rank shares.
    is_opaque = not (is_array or isinstance(value, str | bytes)) and " at 0x" in str(value)
    if is_large or is_opaque or isinstance(value, Mapping):
        raise SamplingError(
            f"{where}: the column {column!r} holds {short_repr(value)}, which is no key. Name one "
            "with a number or a text, or make one with map."
        )
    value = _to_python(value)
    return value if type(value) is int else key_text(value)
