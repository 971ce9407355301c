"""An append-only list that stays cheap to copy, save and open however long it is.

>>> log = Log(tuple)
>>> for number in range(100):
...     log = log.with_entry((number, "a"))
>>> opened = Log.from_plain(tuple, log.to_plain())
>>> len(opened), opened[3], opened.first(70)[-1]
(100, (3, 'a'), (69, 'a'))
"""

import base64
import json
import zlib
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, Generic, TypeVar

import numpy as np

from lightning_sampling.order.integers import Ints, ints

T = TypeVar("T")

_CHUNK = 64


@dataclass(frozen=True, eq=False)
class Log(Generic[T]):
    """An immutable list of entries that `json` can write.

    Attributes:
        read: Makes an entry from what `json` has read.
        sealed: The older entries, in compressed chunks. They are opened only to look back.
        latest: The entries of the last chunk.
    """

    read: Callable[[Any], T]
    sealed: tuple[str, ...] = ()
    latest: tuple[T, ...] = ()

    def __len__(self) -> int:
        return len(self.sealed) * _CHUNK + len(self.latest)

    def __getitem__(self, index: int) -> T:
        chunk, inside = divmod(range(len(self))[index], _CHUNK)
        if chunk == len(self.sealed):
            return self.latest[inside]
        return self.read(_entries(self.sealed[chunk])[inside])

    def with_entry(self, entry: T) -> "Log[T]":
        """Return the log with one more entry at its end."""
        if len(self.latest) < _CHUNK:
            return Log(self.read, self.sealed, (*self.latest, entry))
        return Log(self.read, (*self.sealed, self._latest_packed), (entry,))

    def first(self, length: int) -> "Log[T]":
        """Return the log of the first `length` entries."""
        if length >= len(self):
            return self
        chunks = max(length - 1, 0) // _CHUNK
        latest = tuple(self[index] for index in range(chunks * _CHUNK, length))
        return Log(self.read, self.sealed[:chunks], latest)

    def count_until(self, most: Any, key: Callable[[T], Any]) -> int:
        """Return how many entries have a key of at most `most`. The keys must ascend."""
        is_recent = self.latest and key(self.latest[0]) <= most
        return bisect_right(self, most, len(self.sealed) * _CHUNK if is_recent else 0, key=key)

    def to_plain(self) -> list[str]:
        """Return the compressed chunks, as a checkpoint holds them."""
        return [*self.sealed, self._latest_packed] if self.latest else []

    @classmethod
    def from_plain(cls, read: Callable[[Any], T], chunks: Sequence[str]) -> "Log[T]":
        """Open what `to_plain` gave. Only the last chunk is decompressed."""
        return cls(
            read, tuple(chunks[:-1]), tuple(map(read, _entries(chunks[-1]) if chunks else ()))
        )

    @cached_property
    def _latest_packed(self) -> str:
        return pack(self.latest)


def pack(value: Any) -> str:
    """Return a value as compressed JSON, in base64."""
    text = json.dumps(value, separators=(",", ":"))
    return base64.b64encode(zlib.compress(text.encode())).decode()


def unpack(text: str) -> Any:
    """Return the value that `pack` was given."""
    return json.loads(zlib.decompress(base64.b64decode(text)))


_entries = lru_cache(32)(unpack)


def pack_ascending(rows: Ints) -> str:
    """Return ascending numbers as a short text, which holds their differences."""
    return pack(np.diff(rows, prepend=0).tolist())


@lru_cache(8)
def unpack_ascending(text: str) -> Ints:
    """Return the numbers that a text of ascending numbers holds. An empty text has none."""
    return ints(unpack(text) if text else []).cumsum()
