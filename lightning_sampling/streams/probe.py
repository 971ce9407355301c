"""What a checkpoint keeps of a stream's `filter` and `map`, to tell when they have changed."""

from typing import NamedTuple

from lightning_sampling.files.formats.chunks import Bookmark
from lightning_sampling.sources.randomness import untouched
from lightning_sampling.storage.failures import Failures
from lightning_sampling.storage.fingerprint import fingerprint
from lightning_sampling.streams.stream import Item, Stream

# Saved probes depend on both.
_ROWS, _PARTS = 256, 4


class Probe(NamedTuple):
    left_out: str
    """A bit for each of the first rows that the filter leaves out, in hexadecimal."""
    digest: str
    """Of both functions. It also moves with the versions of Python and of packages."""


def probe(stream: Stream) -> Probe:
    preprocessor, left_out = stream.preprocessor, 0
    items = _steady_items(stream) if preprocessor.filter else []
    failures = Failures(preprocessor.max_bad_rows)  # They are counted when training meets them.
    with untouched(f"{stream.where}.filter"):
        for bit, item in enumerate(items):
            if stream.keeps(item, failures):
                stream.kept_by_probe.add(item[1:])
            else:
                left_out |= 1 << bit
    return Probe(f"{left_out:x}", preprocessor.digest)


def _steady_items(stream: Stream) -> list[Item]:
    """No rows where the first ones differ by reader or by reading. That leaves only the digest."""
    if stream.self_sharding:
        return []
    items = _first_items(stream)
    is_steady = stream.is_trusted or fingerprint(items) == fingerprint(_first_items(stream))
    return items if is_steady else []


def _first_items(stream: Stream) -> list[Item]:
    items: list[Item] = []
    for part in range(min(len(stream.parts), _PARTS)):
        first = stream.start_of(part)
        values = stream.reader(part, 0, first, Bookmark()).take(_ROWS - len(items))
        items += [(value, part, row) for row, value in enumerate(values, first)]
    return items
