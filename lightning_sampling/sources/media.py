"""Keep the pictures and sounds that `map` leaves unchanged out of the cache.

Decoded, they would take tens of times the room of their files. The cached row holds a reference in
the place of each, and `ReferringRows` follows that back to the source when the row is read.
"""

import pickle
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from lightning_sampling.cache.rows import ArrowView, Rows, StoredShard
from lightning_sampling.order.integers import Ints
from lightning_sampling.sources.in_memory import copy_row

COLOUR_MODES = {"P", "PA", "CMYK", "YCbCr", "HSV", "RGBX"}
"""Pillow's modes whose numbers must be converted to give a picture's red, green and blue."""
EIGHT_BIT_MODES = {"1", "L", "LA", "RGB", "RGBA", *COLOUR_MODES}


@dataclass(frozen=True)
class _Reference:
    """Takes the place of a picture or sound in a cached row. It is pickled by this name."""

    key: Any
    """The column or position of that value in the row as it was loaded."""


def has_media(row: Any) -> bool:
    """Return whether a row holds a picture or a sound."""
    return any(_is_media(value) for _, value in _cells(row))


def map_with_references(
    rows: list[Any], change: Callable[[list[Any]], list[Any]]
) -> list[tuple[Any, bool]]:
    """Call `change` on rows, and put references in the place of the media that it left unchanged.

    Returns:
        Each changed row, and whether it holds any reference.
    """
    originals = [_find_media(row) for row in rows]
    return [_insert_references(*pair) for pair in zip(change(rows), originals, strict=True)]


class _Original(NamedTuple):
    """A picture or sound as it was before `map` ran."""

    key: Any
    value: Any
    """The object is kept alive, since a new one could otherwise be given its id."""
    snapshot: Any


def _find_media(row: Any) -> dict[int, _Original]:
    """Return a row's pictures and sounds by their ids."""
    return {
        id(value): _Original(key, value, _snapshot(value))
        for key, value in _cells(row)
        if _is_media(value)
    }


def _insert_references(changed: Any, originals: Mapping[int, _Original]) -> tuple[Any, bool]:
    references = {}
    for key, value in _cells(changed):
        original = originals.get(id(value))
        if original and original.snapshot == _snapshot(value):
            references[key] = _Reference(original.key)
    return _replace_cells(changed, references), bool(references)


class ReferringRows(Rows):
    """The cached results of `map`, with the source's pictures and sounds put back in.

    Args:
        changed: The cached rows, which hold references.
        loaded: The rows that `map` was given.
        addresses: Gives the address in `loaded` for an index in `changed`.
    """

    def __init__(self, changed: Rows, loaded: Rows, addresses: Callable[[Ints], Ints]) -> None:
        self._changed, self._loaded, self._addresses = changed, loaded, addresses

    def __len__(self) -> int:
        return len(self._changed)

    @property
    def identity(self) -> str:
        return self._changed.identity

    @property
    def stored_shards(self) -> list[StoredShard] | None:
        return self._changed.stored_shards

    @property
    def arrow(self) -> ArrowView | None:
        return self._changed.arrow

    def check_files(self, indices: Ints | None) -> None:
        self._loaded.check_files(None if indices is None else self._addresses(indices))

    def read(self, indices: Ints) -> list[Any]:
        return self._follow_references(self._changed.read(indices), indices)

    def read_uniform(self, indices: Ints) -> list[Any]:
        return self._follow_references(self._changed.read_uniform(indices), indices)

    def _follow_references(self, rows: list[Any], indices: Ints) -> list[Any]:
        """Replace each reference in some cached rows with the source's picture or sound."""
        references = [
            {key: value.key for key, value in _cells(row) if type(value) is _Reference}
            for row in rows
        ]
        positions = np.flatnonzero(list(map(bool, references)))
        if not len(positions):
            return rows
        originals = self._loaded.read(self._addresses(indices[positions]))
        for position, original in zip(positions.tolist(), originals, strict=True):
            cells, used = {}, set()
            for key, column in references[position].items():
                # A picture under two keys is copied, or a transform of one would change the other.
                cells[key] = copy_row(original[column]) if column in used else original[column]
                used.add(column)
            rows[position] = _replace_cells(rows[position], cells)
        return rows


def _cells(row: Any) -> Iterable[tuple[Any, Any]]:
    """Return the keys and values of a dict or tuple. Any other row has no cells."""
    if isinstance(row, dict):
        return row.items()
    return enumerate(row) if type(row) is tuple else ()


def _replace_cells(row: Any, cells: Mapping[Any, Any]) -> Any:
    if not cells:
        return row
    if isinstance(row, dict):
        return {**row, **cells}
    return tuple(cells.get(position, value) for position, value in enumerate(row))


def _is_media(value: Any) -> bool:
    if type(value) is list:
        return bool(value) and all(map(_is_media, value))
    return is_decoded_media(value)


def is_decoded_media(value: Any) -> bool:
    """Return whether a value is a picture, or the decoder of a sound or a film."""
    return _is_media_type(type(value))  # type: ignore[arg-type]


@cache
def _is_media_type(kind: type) -> bool:
    return any(base.__module__.startswith(("PIL.", "torchcodec.")) for base in kind.__mro__)


def _snapshot(value: Any) -> Any:
    """Return a value that shows a later edit. A picture can be edited in place, a decoder not."""
    if type(value) is list:
        return list(map(_snapshot, value))
    return pickle.dumps(value) if hasattr(value, "tobytes") else id(value)
