"""Pictures and sounds that `map` leaves as they are stay in the source, and out of the cache.

Decoded, they would take tens of times the room of their files.
"""

import pickle
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from lightning_sampling.plan.integers import Ints
from lightning_sampling.sources.kept import copied
from lightning_sampling.storage.rows import ArrowView, Rows, Stretch


@dataclass(frozen=True)
class _Reference:
    key: Any
    """Its column or position in the row as loaded."""


def has_media(row: Any) -> bool:
    return any(_is_media(value) for _, value in _cells(row))


def with_references(
    rows: list[Any], change: Callable[[list[Any]], list[Any]]
) -> list[tuple[Any, bool]]:
    """Each changed row, and whether it refers to the one that it was made of."""
    # The value is held, or a new one could be given its id.
    media = [{id(v): (k, v, _content(v)) for k, v in _cells(row) if _is_media(v)} for row in rows]
    return [_referring(*pair) for pair in zip(change(rows), media, strict=True)]


def _referring(changed: Any, media: Mapping[int, tuple[Any, Any, Any]]) -> tuple[Any, bool]:
    references = {
        key: _Reference(media[id(value)][0])
        for key, value in (_cells(changed) if media else ())
        if id(value) in media and media[id(value)][2] == _content(value)
    }
    return _replaced(changed, references), bool(references)


class ReferringRows(Rows):
    """`addresses` gives, for each of `changed`, the one of `loaded` that it was made of."""

    def __init__(self, changed: Rows, loaded: Rows, addresses: Callable[[Ints], Ints]) -> None:
        self._changed, self._loaded, self._addresses = changed, loaded, addresses

    def __len__(self) -> int:
        return len(self._changed)

    @property
    def identity(self) -> str:
        return self._changed.identity

    @property
    def stretches(self) -> list[Stretch] | None:
        return self._changed.stretches

    @property
    def arrow(self) -> ArrowView | None:
        return self._changed.arrow

    def check(self, indices: Ints | None) -> None:
        self._loaded.check(None if indices is None else self._addresses(indices))

    def read(self, indices: Ints) -> list[Any]:
        return self._followed(self._changed.read(indices), indices)

    def read_uniform(self, indices: Ints) -> list[Any]:
        return self._followed(self._changed.read_uniform(indices), indices)

    def _followed(self, rows: list[Any], indices: Ints) -> list[Any]:
        keys = [{k: v.key for k, v in _cells(row) if type(v) is _Reference} for row in rows]
        referring = np.flatnonzero(list(map(bool, keys)))
        loaded = self._loaded.read(self._addresses(indices[referring])) if len(referring) else []
        for at, source in zip(referring.tolist(), loaded, strict=True):
            # A picture under two keys is two, or a transform of one would change the other.
            firsts = {column: key for key, column in reversed(keys[at].items())}
            cells = {
                k: source[c] if firsts[c] == k else copied(source[c]) for k, c in keys[at].items()
            }
            rows[at] = _replaced(rows[at], cells)
        return rows


def _cells(row: Any) -> Iterable[tuple[Any, Any]]:
    return row.items() if isinstance(row, dict) else enumerate(row) if type(row) is tuple else ()


def _replaced(row: Any, cells: Mapping[Any, Any]) -> Any:
    if not cells:
        return row
    if isinstance(row, dict):
        return {**row, **cells}
    return tuple(cells.get(position, value) for position, value in enumerate(row))


def _is_media(value: Any) -> bool:
    if type(value) is list:
        return bool(value) and all(map(_is_media, value))
    return _is_media_type(type(value))  # type: ignore[arg-type]


@cache
def _is_media_type(kind: type) -> bool:
    return any(base.__module__.startswith(("PIL.", "torchcodec.")) for base in kind.__mro__)


def _content(value: Any) -> Any:
    """A picture can be edited in place, and a decoder cannot."""
    if type(value) is list:
        return list(map(_content, value))
    return pickle.dumps(value) if hasattr(value, "tobytes") else id(value)
