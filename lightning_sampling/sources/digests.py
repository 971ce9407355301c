"""Digests of what rows hold, which are the same in any format and under any package's version.

A value counts as its text, so a row is still known when its column has widened, or when the table
has gained a column of nulls.

>>> digest = RowDigester()
>>> digest({"id": 7, "tag": "a"}) == digest({"tag": "a", "id": 7.0, "note": None})
True

Checkpoints hold these digests, so the text of a value must never change.
"""

import math
import os
from collections.abc import Collection, Iterable
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import Path
from typing import Any
from uuid import UUID

import numpy as np
import torch
import xxhash

from lightning_sampling.cache.encoded import is_media_file
from lightning_sampling.cache.failures import BadRow
from lightning_sampling.cache.manifest import content_hash
from lightning_sampling.cache.rows import Rows
from lightning_sampling.order.integers import Ints
from lightning_sampling.sources.fields import as_mapping
from lightning_sampling.sources.media import is_decoded_media
from lightning_sampling.sources.selection import Selection
from lightning_sampling.sources.stored_rows import ListedValues

_PRINTED_TYPES = (date, time, timedelta, Decimal, UUID, Enum, complex, range)
_MOST_FLOATS = 16


class RowDigester:
    """Gives each row a digest of 64 bits.

    Args:
        columns: The columns that count, by default all.
        root: A folder that is cut from the start of any path, so that the data may move.
    """

    def __init__(self, columns: Collection[str] | None = None, root: str = "") -> None:
        self._columns, self._root = None if columns is None else set(columns), root
        self.has_met_objects = False
        """Whether some value's content could not be seen, so that two rows may share a digest."""

    def __call__(self, row: Any) -> int:
        return _hash_text(self._write(self._keep_columns(row)))

    def digest_together(self, rows: list[Any]) -> int:
        """Return one digest of some rows in their order."""
        return _hash_text(
            self._write(list(map(self._keep_columns, rows)) if self._columns else rows)
        )

    def _keep_columns(self, row: Any) -> Any:
        if self._columns is None or (columns := as_mapping(row)) is None:
            return row
        return {key: value for key, value in columns.items() if str(key) in self._columns}

    def _write(self, value: Any) -> str:
        """Return the text that a value counts as. That of a missing value is empty."""
        kind = type(value)
        if kind is str:
            return self._write_text(value)
        if kind is int or kind is bool:
            return str(value).lower()
        if value is None or kind is BadRow:
            return ""
        if isinstance(value, float):
            return self._write_float(float(value))
        if kind is ListedValues:
            self.has_met_objects = True
            return self._write(_without_folders(list(value)))
        if is_media_file(value):
            return f"{_digest_file(value):x}"
        if (columns := value if kind is dict else as_mapping(value)) is not None:
            texts = sorted((str(key), self._write(item)) for key, item in columns.items())
            return _bracket(f"{key}\1{text}" for key, text in texts if text)
        if isinstance(value, list | tuple):
            is_ids = set(map(type, value)) == {int}
            return _bracket(map(str if is_ids else self._write, value))
        return self._write_rare(value)

    def _write_rare(self, value: Any) -> str:
        if isinstance(value, torch.Tensor) and value.layout == torch.strided:
            value = value.detach().cpu()
            value = (value.float() if value.dtype == torch.bfloat16 else value).numpy()
        if isinstance(value, np.ndarray | np.generic):
            is_numeric = value.ndim and value.dtype.kind in "biufc"
            return self._write_array(value) if is_numeric else self._write(value.tolist())
        if is_decoded_media(value):
            encoded = getattr(value, "_hf_encoded", None)
            return self._write(encoded if encoded else np.asarray(value))
        if isinstance(value, bytes | bytearray):
            return xxhash.xxh3_64_hexdigest(bytes(value))
        if isinstance(value, str | os.PathLike):
            return self._write_text(str(value))
        if isinstance(value, set | frozenset):
            return _bracket(sorted(map(self._write, value)))
        if isinstance(value, (int, *_PRINTED_TYPES)):
            return str(value)
        self.has_met_objects = True
        return "object"

    def _write_text(self, text: str) -> str:
        return text.removeprefix(self._root)

    def _write_float(self, number: float) -> str:
        if math.isnan(number):
            return ""
        return str(int(number)) if number.is_integer() else repr(number)

    def _write_array(self, array: Any) -> str:
        return f"{array.shape} {xxhash.xxh3_64_hexdigest(array.tobytes())}"


class _ResultDigester(RowDigester):
    """Leaves floats and pixels out of the digest, and adds them up to be compared roughly."""

    def __init__(self, *, with_text: bool) -> None:
        super().__init__()
        self._with_text = with_text
        self.sums = [0.0] * _MOST_FLOATS
        self.count = 0

    def _write_text(self, text: str) -> str:
        if not self._with_text:
            return "text"
        return os.path.basename(text) if os.path.isabs(text) else text

    def _write_float(self, number: float) -> str:
        if not math.isfinite(number):
            return super()._write_float(number)
        # The weights differ, so that values which trade places change the sum.
        weight = 1 + self.count // _MOST_FLOATS % 7
        self.sums[self.count % _MOST_FLOATS] += weight * number
        self.count += 1
        return "float"

    def _write_array(self, array: Any) -> str:
        # A decoder or a resampling filter may round some pixels otherwise in its next version.
        if array.dtype.kind != "f" and array.dtype != np.uint8:
            return self._write(array.tolist())
        flat = np.nan_to_num(array.astype(np.float64).ravel(), posinf=0, neginf=0)
        return f"{array.shape} {self._write_float(float(flat @ (1 + np.arange(len(flat)) % 7)))}"


def summarize_result(value: Any, *, with_text: bool = True) -> tuple[int, list[float]]:
    """Return a digest of a function's result without its floats, and a few sums of those floats.

    Another version of a package may round a float otherwise, so the sums are compared roughly. A
    path counts as its last part, so that the data may move.
    """
    digester = _ResultDigester(with_text=with_text)
    return digester(value), digester.sums[: digester.count]


def digest_tokens(document: Any) -> list[int]:
    """Return the digest of a document's tokens, or none if it is empty or a `BadRow`."""
    if type(document) is BadRow or not len(document.tokens):
        return []
    return [xxhash.xxh3_64_intdigest(np.asarray(document.tokens).astype("<u4").tobytes())]


def digest_media_at(where: str, rows: Rows, addresses: Ints, are_decoded: bool) -> list[list[int]]:
    """Return what `digest_media` makes of some rows, as they are stored or once decoded."""
    whole = Selection.whole(where, rows)
    return list(
        map(digest_media, (whole.read_tolerantly if are_decoded else whole.read_stored)(addresses))
    )


def digest_media(row: Any) -> list[int]:
    """Return a digest of each picture, sound or film in the first column of a row that has any.

    Later columns are left out, since they are mostly masks, which many rows may share.
    """
    if is_media_file(row):
        return [_digest_file(row)]
    if is_decoded_media(row):
        return [RowDigester()(row)]
    if type(row) is list and row and (is_media_file(row[0]) or is_decoded_media(row[0])):
        return [digest for item in row for digest in digest_media(item)]
    cells = row if type(row) is tuple else (as_mapping(row) or {}).values()
    return next(filter(None, map(digest_media, cells)), [])


def _digest_file(file: dict[str, Any]) -> int:
    """Return a digest of a media file's bytes, or of its name if it is not on this machine."""
    if file["bytes"] is not None:
        return int(xxhash.xxh3_128_hexdigest(file["bytes"])[:16], 16)
    if os.path.isfile(path := str(file["path"])):
        return int(content_hash(Path(path))[:16], 16)
    return _hash_text(path.partition("::")[0])


def _without_folders(value: Any) -> Any:
    """Return a value in which each path is cut to its last part, so that the data may move."""
    if isinstance(value, str | os.PathLike):
        return os.path.basename(value)
    if type(value) is dict:
        return {key: _without_folders(item) for key, item in value.items()}
    return list(map(_without_folders, value)) if type(value) in (list, tuple) else value


def _bracket(texts: Iterable[str]) -> str:
    return "[" + "\0".join(texts) + "]"


def _hash_text(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.encode(errors="surrogatepass"))
