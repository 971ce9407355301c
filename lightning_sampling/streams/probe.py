"""Try a stream's `filter` and `map` on its first rows.

A checkpoint keeps the outcome to tell when they have changed, and setup takes types from it.
"""

from itertools import compress
from typing import Any, NamedTuple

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
    verdicts = _filter(stream, _repeatable_items(stream)) if stream.pipeline.filter else []
    left_out = sum(1 << bit for bit, is_kept in enumerate(verdicts) if not is_kept)
    return Probe(f"{left_out:x}", stream.pipeline.digest)


def first_values(stream: Stream, excluded: Ints) -> list[Any]:
    """Return what `map` makes of the first rows that are trained on. Any may be a `BadRow`."""
    items = _repeatable_items(stream)
    keys = exclusion_keys(stream.first_shard + ints(items.shards), ints(items.rows))
    is_trained = np.array(_filter(stream, items), bool) & ~np.isin(keys, excluded)
    return list(stream.map_items(items.only(np.flatnonzero(is_trained).tolist())))


def _filter(stream: Stream, items: Items) -> list[bool]:
    """Return which items the filter keeps, and have the first pass keep them too."""
    # Bad rows are counted when training meets them, and not here.
    failures = Failures(stream.pipeline.max_bad_rows)
    with forbid_draws(f"{stream.where}.filter"):
        verdicts = stream.filter_items(items, failures)
    stream.kept_by_probe.update(item[1:] for item in compress(items, verdicts))
    return verdicts


def _repeatable_items(stream: Stream) -> Items:
    """Return the first rows, or none if they differ between readers or between readings."""
    if stream.self_sharding:
        return Items.join([])
    items = _first_items(stream)
    if stream.is_from_files or fingerprint(list(items)) == fingerprint(list(_first_items(stream))):
        return items
    return Items.join([])


def _first_items(stream: Stream) -> Items:
    runs: list[Items] = []
    for shard in range(min(len(stream.shards), _SHARDS)):
        first = stream.start_of(shard)
        values = stream.reader(shard, 0, first, Bookmark()).take(_ROWS - sum(map(len, runs)))
        runs.append(Items(values, [shard] * len(values), range(first, first + len(values))))
    return Items.join(runs)
