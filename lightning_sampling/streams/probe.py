"""What a checkpoint keeps of a stream's `filter` and `map`, to tell when they have changed."""

from typing import NamedTuple

from lightning_sampling.cache.failures import Failures
from lightning_sampling.cache.fingerprint import fingerprint
from lightning_sampling.files.formats.chunks import Bookmark
from lightning_sampling.sources.randomness import forbid_draws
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
    left_out = 0
    if stream.pipeline.filter:
        items = _repeatable_items(stream)
        # Bad rows are counted when training meets them, and not here.
        failures = Failures(stream.pipeline.max_bad_rows)
        with forbid_draws(f"{stream.where}.filter"):
            verdicts = stream.filter_items(items, failures)
        for bit, (item, is_kept) in enumerate(zip(items, verdicts, strict=True)):
            if is_kept:
                stream.kept_by_probe.add(item[1:])
            else:
                left_out |= 1 << bit
    return Probe(f"{left_out:x}", stream.pipeline.digest)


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
