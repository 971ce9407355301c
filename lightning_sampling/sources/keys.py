"""The values of one column, by which rows are grouped. It is read once, and cached.

A value counts as its text, so that 7, 7.0 and "7" are one patient in any format.

>>> [key_text(value) for value in (7.0, "7", True, (512, 768), float("nan"))]
['7', '7', 'true', '512,768', None]
"""

import json
import math
import re
from collections.abc import Mapping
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

from lightning_sampling.errors import SamplingError, brief
from lightning_sampling.plan.integers import Ints, Keys, ints
from lightning_sampling.sources.bad_rows import BadRows
from lightning_sampling.sources.fields import pick_for
from lightning_sampling.sources.randomness import borrowed
from lightning_sampling.sources.selection import Selection
from lightning_sampling.storage.cache import SavedInts, cached, progress
from lightning_sampling.storage.failures import Failure, Failures, save_failures, saved_failures
from lightning_sampling.storage.fingerprint import fingerprint

MOST_NAMED = 10_000
_MOMENT = re.compile(r"(\d{4}-\d\d-\d\d)[T ](\d\d:\d\d:\d\d)(\.\d+)?(Z|[-+]\d\d:\d\d)?")
_CHUNK_ROWS, _UNREAD = 256, -1


@dataclass(frozen=True)
class KeyColumn:
    """Values are numbered in the order of their hashes, which no order of the rows changes."""

    where: str
    """The option that names it."""
    column: str | int
    rows: Selection
    """Those that were read."""
    folder: Path

    @cached_property
    def hashes(self) -> Keys:
        return SavedInts(self.folder / "hashes.npy").values.view(np.uint64)

    @cached_property
    def texts(self) -> list[str]:
        if len(self.hashes) > MOST_NAMED:
            raise SamplingError(
                f"{self.where}: the column {self.column!r} has {len(self.hashes):,} values, and at "
                f"most {MOST_NAMED:,} can be sources. Make a coarser column with map."
            )
        return list(json.loads((self.folder / "texts.json").read_text()))

    @property
    def failures(self) -> list[Failure]:
        return saved_failures(self.folder, lambda _: self.rows.where)

    def readable(self, rows: Selection) -> Selection:
        if not self.failures:
            return rows
        return rows.without(np.flatnonzero(self.numbers(rows) == _UNREAD))

    def numbers(self, rows: Selection) -> Ints:
        """Of the values of some of its rows."""
        numbers = SavedInts(self.folder / "numbers.npy").values
        if len(rows) < len(self.rows):
            numbers = numbers[self.rows.addresses().searchsorted(rows.addresses())]
        return ints(numbers)


def read_keys(
    rows: Selection, option: str, column: str | int, names: list[str], bad_rows: BadRows
) -> KeyColumn:
    """`names` are those of the classes, if the column numbers some."""
    where = f"{rows.where}.{option}"

    def build(folder: Path) -> None:
        failures, addresses = bad_rows.new_failures(), rows.addresses()
        numbers, values = _by_column(rows, addresses, column) or _by_row(
            rows, where, column, failures
        )
        used = np.flatnonzero(np.bincount(numbers + 1, minlength=len(values) + 1)[1:])
        texts = [_text_in(values[number], names) for number in used.tolist()]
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
        # Its last entry is where a row that could not be read lands.
        renumbered = np.full(len(values) + 1, _UNREAD, np.min_scalar_type(-len(hashes) - 1))
        renumbered[used] = merged
        np.save(folder / "numbers.npy", renumbered[numbers])
        np.save(folder / "hashes.npy", hashes.view(np.int64))
        (folder / "texts.json").write_text(json.dumps([texts[at] for at in firsts[:MOST_NAMED]]))
        save_failures(folder, failures, lambda _: rows.where)

    key = fingerprint(rows.identity, column, names)
    return KeyColumn(where, column, rows, cached(rows.where, "keys", key, build))


def key_text(value: Any) -> str | None:
    """None for a value that is missing."""
    value = _plain(value)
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
        # A float32 that was widened, by the digits that it would be written with.
        is_single = abs(float(value)) < 2**24 and float(np.float32(value)) == value
        return str(float(str(np.float32(value)) if is_single else value))
    text = value.hex() if isinstance(value, bytes) else str(value)
    if moment := _MOMENT.fullmatch(text):
        day, time, fraction, zone = moment.groups("")
        time += fraction.rstrip("0").rstrip(".") + zone.replace("Z", "+00:00")
        return day if time == "00:00:00" else f"{day} {time}"
    return text or None


def _plain(value: Any) -> Any:
    if isinstance(value, np.datetime64):
        return None if np.isnat(value) else str(value)
    return value.tolist() if hasattr(value, "tolist") else value


def _text_in(value: Any, names: list[str]) -> str | None:
    return names[value] if type(value) is int and 0 <= value < len(names) else key_text(value)


def _by_column(
    rows: Selection, addresses: Ints, column: str | int
) -> tuple[Ints, list[Any]] | None:
    """Each row's number among some values, if no row has to be made for that."""
    array, view = rows.rows.column(column), rows.rows.arrow
    if array is None and view and column in view.table.column_names:
        array = view.table[column]
        addresses = addresses if view.indices is None else view.indices[addresses]
    if array is None or pa.types.is_nested(array.type) or not len(addresses):
        return None
    rows.rows.check(None)
    try:
        plain = array.cast(array.type.value_type) if pa.types.is_dictionary(array.type) else array
        encoded = pc.dictionary_encode(plain, null_encoding="encode").unify_dictionaries()
    except pa.ArrowNotImplementedError:
        return None
    numbers = np.concatenate([chunk.indices.to_numpy() for chunk in encoded.chunks])
    return numbers[addresses], encoded.chunks[0].dictionary.to_pylist()


def _by_row(
    rows: Selection, where: str, column: str | int, failures: Failures
) -> tuple[Ints, list[Any]]:
    numbers, known = list[int](), dict[Any, int]()
    with progress(where, len(rows)) as bar, borrowed(0):
        for addresses in rows.chunks(_CHUNK_ROWS):
            origins = rows.origin_rows(addresses).tolist()
            for row, origin in zip(rows.read_tolerantly(addresses), origins, strict=True):
                if failures.notes(row, origin):
                    numbers.append(_UNREAD)
                else:
                    numbers.append(known.setdefault(key_of(row, where, column), len(known)))
            bar.update(len(addresses))
    return ints(numbers), list(known)


def key_of(row: Any, where: str, column: str | int) -> int | str | None:
    """A whole number stays one, since it may be that of a class."""
    value = pick_for(where, row, column)
    is_array = isinstance(value, np.ndarray | np.generic | torch.Tensor)
    is_large = is_array and np.prod(value.shape) > 64
    # The text of an arbitrary object holds its address in memory, which no other rank shares.
    is_opaque = not (is_array or isinstance(value, str | bytes)) and " at 0x" in str(value)
    if is_large or is_opaque or isinstance(value, Mapping):
        raise SamplingError(
            f"{where}: the column {column!r} holds {brief(value)}, which is no key. Name one with "
            "a number or a text, or make one with map."
        )
    value = _plain(value)
    return value if type(value) is int else key_text(value)
