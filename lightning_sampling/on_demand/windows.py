"""Size the block cache for the sources' windows, and say how well those windows shuffle."""

from collections.abc import Collection, Mapping

from lightning_sampling.cache.blocks import BlockCache
from lightning_sampling.errors import SamplingError, join_names
from lightning_sampling.on_demand.view import BlockView
from lightning_sampling.sources.pipeline import BATCH_ROWS

_LIMIT, _LIMIT_IN_WINDOWS = 20 * 10**9, 3
"""The default `cache_limit` is this many bytes or this many windows, whichever is more."""
_AHEAD_SHARE = 0.8
"""The share of the cache for blocks that are fetched ahead. The rest is for readers that lag, and
for what evicting frees in advance."""
_MOST_SAME_BLOCK, _MOST_WINDOW_BYTES = 0.25, 4 * 10**9


def share_block_cache(
    views: Mapping[str, list[BlockView]], trained_names: Collection[str], limit: int | None
) -> None:
    """Give all sources one block cache, with room for a window of each that is trained on.

    `views` are those of each role, by the name of their source or partition.
    """
    if not views:
        return
    windows = {name: max(view.window_bytes for view in own) for name, own in views.items()}
    trained = (size for name, size in windows.items() if name in trained_names)
    needed = max(sum(trained), *windows.values(), 1)
    if limit is not None and limit < needed:
        each = join_names(f"{name}: {_size(size)}" for name, size in windows.items())
        raise SamplingError(
            f"cache_limit: {_size(limit)} is less than one window of blocks, {_size(needed)} "
            f"({each}), so each would be fetched many times. Raise it to twice that, lower "
            "shuffle_blocks, or name fewer columns in load.columns."
        )
    cache = BlockCache(limit or max(_LIMIT, _LIMIT_IN_WINDOWS * needed))
    cache.remove_abandoned()
    for name, own in views.items():
        for view in own:
            view.selection.rows.cache = cache
            view.prefetch_bytes = int(_AHEAD_SHARE * cache.limit * windows[name] / needed)


def describe_windows(
    where: str, view: BlockView, count: int, shuffles: bool
) -> tuple[str, list[str]]:
    """Return a note and any warnings for a source that gives `count` samples in an epoch."""
    rows, order = view.selection.rows, view.order
    kind, blocks, size = rows.kind, len(order.blocks.sizes), _size(view.window_bytes)
    note, warnings = f"{where}: is read on demand from {blocks:,} {kind}", list[str]()
    mapping = view.selection.map
    if mapping and mapping.pipeline.batched and (rows.blocks.begins % BATCH_ROWS).any():
        note += f" (and their neighbours, where a batch of {BATCH_ROWS} rows for map spans two)"
    if not (shuffles and count):
        return f"{note}.", warnings
    # With keys of its own, so that the figure is the same for every seed and epoch.
    first_pass = order.block_pass(0, min(count, view.size), 0, 0)
    drawn, shares = len(first_pass.runs.sizes), order.blocks.sizes / view.size
    note += (
        f", {min(order.window, drawn):,} at a time ({size}). Two neighbouring samples share one "
        f"{first_pass.same_block_chance:.1%} of the time; in a full shuffle, "
        f"{(shares**2).sum():.2%}."
    )
    if first_pass.same_block_chance > _MOST_SAME_BLOCK:
        fix = "Raise shuffle_blocks" if drawn > order.window else f"Write smaller {kind}"
        if drawn <= order.window < blocks:
            fix += ", or draw more of it in an epoch"
        warnings.append(
            f"{where}: has too few {kind} in a window to shuffle well: two neighbouring samples "
            f"share one {first_pass.same_block_chance:.0%} of the time. {fix}."
        )
    if view.window_bytes > _MOST_WINDOW_BYTES:
        warnings.append(
            f"{where}: its {kind} are too large to shuffle many: each start waits for a window of "
            f"{size}. Write smaller {kind}, or name fewer columns in load.columns."
        )
    return note, warnings


def _size(count: int) -> str:
    power = min((len(str(count)) - 1) // 3, 4)
    return f"{count / 1000**power:.4g} {'kMGT'[power - 1] if power else ''}B"
