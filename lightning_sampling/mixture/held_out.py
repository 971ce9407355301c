"""A digest of the rows that were carved out, by which a checkpoint knows them again."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from lightning_sampling.plan.integers import Ints
from lightning_sampling.sources.randomness import borrowed
from lightning_sampling.sources.selection import Selection

_MOST_NUMBERS, _MOST_ROWS = 1 << 16, 64


@dataclass(frozen=True)
class HeldOut:
    rows: Selection
    """Before any cap, since all of them are kept from training."""
    read: Callable[[Ints], list[Any]] | None
    """By address. None for a custom dataset, whose workers may need to be the first to read it."""

    @cached_property
    def digest(self) -> str:
        """Of the rows' numbers and some of their content. It holds no name, path or code."""
        rows = self.rows
        numbers = rows.origin_rows(rows.locate(spread(len(rows), _MOST_NUMBERS)))
        digest = hashlib.sha256(np.append(numbers, len(rows)).astype("<i8").tobytes())
        for address in rows.locate(spread(len(rows), _MOST_ROWS)) if self.read else ():
            # A broken row is reported, with its number, if and when it is really used.
            with borrowed(0), suppress(Exception):
                digest.update(b"\0".join(_content(self.read and self.read(address[None]))))
        return digest.hexdigest()[:32]


def spread(total: int, most: int) -> Ints:
    """Numbers below `total`, evenly apart."""
    count = min(total, most)
    return np.array([index * total // count for index in range(count)], np.int64)


def _content(value: Any) -> Iterator[bytes]:
    """Unlike a pickle, this is the same under other versions of Python and its packages."""
    if isinstance(value, Mapping):
        value = [value[key] for key in sorted(value, key=str)]
    if isinstance(value, list | tuple):
        for item in value:
            yield from _content(item)
    elif isinstance(value, str | bytes | int | float):
        yield ascii(value).encode()
    elif hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
        array = np.asarray(value)
        yield from _content(array.tolist()) if array.dtype == object else [array.tobytes()]
