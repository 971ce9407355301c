"""Try a stream's `filter` and `map` on its first rows.

A checkpoint keeps the outcome to tell when they have changed, and setup takes types from it.
"""

from typing import NamedTuple

import numpy as np

from lightning_sampling.cache.failures import Failures
from lightning_sampling.cache.fingerprint import fingerprint
from lightning_sampling.files.formats.chunks import Bookmark
from lightning_sampling.order.integers import Ints, ints
from lightning_sampling.sources.randomness import forbid_draws
from lightning_sampling.sources.replacements import exclusion_keys
from lightning_sampling.streams.stream import Items, Stream

# Saved probes depend on both.
_ROWS, _SHARDS = 256, 4


class Probe(NamedTuple):
    """What the filter does with a stream's first rows, and a digest of the functions."""

    left_out: str
    """A bit for each of the first rows that the filter leaves out, in hexadecimal."""
    digest: str
    """The digest of `filter` and `map`. It also changes with the versions of packages."""


def probe(stream: Stream) -> Probe:
    """Run the filter on the stream's first rows, and return what a checkpoint keeps of that."""
    verdicts = _filter(stream, _repeatable_items(stream, _ROWS)) if stream.pipeline.filter else []
    left_out = sum(1 << bit for bit, is_kept in enumerate(verdicts) if not is_kept)
    return Probe(f"{left_out:x}", stream.pipeline.digest)


def first_items(stream: Stream, excluded: Ints, most: int = _ROWS) -> Items:
    """Return the first rows that are trained on, before `map`."""
    items = _repeatable_items(stream, _ROWS if stream.pipeline.filter else most)
    keys = exclusion_keys(stream.first_shard + ints(items.shards), ints(items.rows))
    is_trained = np.array(_filter(stream, items), bool) & ~np.isin(keys, excluded)
    return items.only(np.flatnonzero(is_trained)[:most].tolist())


def _filter(stream: Stream, items: Items) -> list[bool]:
    """Return which items the filter keeps. It is asked once for each, as it may remember them."""
    places = [item[1:] for item in items]
    new = [index for index, place in enumerate(places) if place not in stream.probed]
    # Bad rows are counted when training meets them, and not here.
    failures = Failures(stream.pipeline.max_bad_rows)
    with forbid_draws(f"{stream.where}.filter"):
        verdicts = stream.filter_items(items.only(new), failures)
    stream.probed.update(zip(map(places.__getitem__, new), verdicts, strict=True))
    return [stream.probed[place] for place in places]


def _repeatable_items(stream: Stream, count: int) -> Items:
    """Return the first rows, or none if they differ between readers or between readings."""
    if stream.self_sharding:
        return Items.join([])
    items = _read_first(stream, count)
    if stream.is_from_files:
        return items
    is_repeatable = fingerprint(list(items)) == fingerprint(list(_read_first(stream, count)))
    return items if is_repeatable else Items.join([])


def _read_first(stream: Stream, count: int) -> Items:
    runs: list[Items] = []
    for shard in range(min(len(stream.shards), _SHARDS)):
        first = stream.start_of(shard)
        if wanted := count - sum(map(len, runs)):
            values = stream.reader(shard, 0, first, Bookmark()).take(wanted)
            runs.append(Items(values, [shard] * len(values), range(first, first + len(values))))
    return Items.join(runs)
