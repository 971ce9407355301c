"""What a checkpoint keeps of a stream's `filter` and `map`, to tell when they have changed."""

from typing import NamedTuple

from lightning_sampling.files.formats.chunks import Bookmark
from lightning_sampling.sources.randomness import untouched
from lightning_sampling.streams.stream import Item, Stream

# Saved probes depend on both.
_ROWS, _PARTS = 256, 4


class Probe(NamedTuple):
    left_out: str
    """A bit for each of the first rows that the filter leaves out, in hexadecimal."""
    digest: str
    """Of both functions. It also moves with the versions of Python and of packages."""


def probe(stream: Stream) -> Probe:
    """Under `self_sharding` each reader has other first rows, so there is only the digest."""
    preprocessor = stream.preprocessor
    if preprocessor.filter and not stream.self_sharding:
        items = _first_items(stream)
        with untouched(f"{stream.where}.filter"):
            stream.verdicts.update({item[1:]: stream.keeps(item) for item in items})
    left_out = sum((not is_kept) << bit for bit, is_kept in enumerate(stream.verdicts.values()))
    return Probe(f"{left_out:x}", preprocessor.identity)


def _first_items(stream: Stream) -> list[Item]:
    items: list[Item] = []
    for part in range(min(len(stream.parts), _PARTS)):
        first = stream.start_of(part)
        values = stream.reader(part, 0, first, Bookmark()).take(_ROWS - len(items))
        items += [(value, part, row) for row, value in enumerate(values, first)]
    return items
