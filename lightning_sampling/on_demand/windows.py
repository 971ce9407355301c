"""What the sources' windows mean for the disk and for the shuffle."""

from collections.abc import Mapping

from lightning_sampling.config.module import Config
from lightning_sampling.errors import SamplingError, listing
from lightning_sampling.on_demand.block_cache import BlockCache
from lightning_sampling.on_demand.samples import OnDemandSamples
from lightning_sampling.on_demand.source import OnDemandSource
from lightning_sampling.sources.source import Source

_LIMIT, _LIMIT_IN_WINDOWS = 20 * 10**9, 3
"""The default is the larger."""
_AHEAD_SHARE = 0.8
"""Of the limit. The rest is for readers that lag, and for what evicting frees in advance."""
_MOST_SAME_BLOCK, _MOST_WINDOW_BYTES = 0.25, 4 * 10**9


def share_cache(by_name: Mapping[str, Mapping[str, Source]], config: Config) -> None:
    """Among the sources of every role. The windows of those that are trained on are all open."""
    sources, windows, limit = list[OnDemandSource](), dict[str, int](), config.cache_limit
    for name, by_role in by_name.items():
        if own := [source for source in by_role.values() if isinstance(source, OnDemandSource)]:
            windows[name], sources = max(source.window_bytes for source in own), sources + own
    if not sources:
        return
    trained = (size for name, size in windows.items() if not config.sources[name].is_off)
    needed = max(sum(trained), *windows.values(), 1)
    if limit is not None and limit < needed:
        each = listing(f"{name}: {_size(size)}" for name, size in windows.items())
        raise SamplingError(
            f"cache_limit: {_size(limit)} is less than one window of blocks, {_size(needed)} "
            f"({each}), so each would be fetched many times. Raise it to twice that, lower "
            "shuffle_blocks, or name fewer columns in load.columns."
        )
    cache = BlockCache(limit or max(_LIMIT, _LIMIT_IN_WINDOWS * needed))
    cache.remove_abandoned()
    for source in sources:
        source.selection.rows.cache = cache
        source.room = int(_AHEAD_SHARE * cache.limit * windows[source.name] / needed)


def remarks(source: OnDemandSource, count: int, shuffles: bool) -> tuple[str, list[str]]:
    """A note and any warnings, for a source that gives so many samples in an epoch."""
    where, kind, order = source.where, source.selection.rows.kind, source.order
    blocks, size = len(order.blocks.sizes), _size(source.window_bytes)
    note, warnings = f"{where}: is read on demand from {blocks:,} {kind}", []
    if isinstance(source, OnDemandSamples) and source.may_truncate:
        warnings.append(
            f"{where}: under on_demand a row is one sample, so one that is longer than "
            "lm.max_length is truncated and not split. Set lm.overflow to truncate or error."
        )
    if not (shuffles and count):
        return f"{note}.", warnings
    # With keys of its own, so that the figure is the same for every seed and epoch.
    lap = order.lap(0, min(count, source.size), 0, 0)
    drawn, shares = len(lap.runs.sizes), order.blocks.sizes / source.size
    note += (
        f", {min(order.window, drawn):,} at a time ({size}). Two neighbouring samples share one "
        f"{lap.same_block:.1%} of the time; in a full shuffle, {(shares**2).sum():.2%}."
    )
    if lap.same_block > _MOST_SAME_BLOCK:
        fix = "Raise shuffle_blocks" if drawn > order.window else f"Write smaller {kind}"
        fix += ", or draw more of it in an epoch" * (drawn <= order.window < blocks)
        warnings.append(
            f"{where}: has too few {kind} in a window to shuffle well: two neighbouring samples "
            f"share one {lap.same_block:.0%} of the time. {fix}."
        )
    if source.window_bytes > _MOST_WINDOW_BYTES:
        warnings.append(
            f"{where}: its {kind} are too large to shuffle many: each start waits for a window of "
            f"{size}. Write smaller {kind}, or name fewer columns in load.columns."
        )
    return note, warnings


def _size(count: int) -> str:
    power = min((len(str(count)) - 1) // 3, 4)
    return f"{count / 1000**power:.4g} {'kMGT'[power - 1] if power else ''}B"
