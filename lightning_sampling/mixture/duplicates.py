"""Keep the duplicates of evaluated rows out of training, as `exclude` would.

Under `lm` a duplicate has the same tokens. Otherwise it has the same picture, sound or film. Rows
of a table may repeat by right, and are left alone.

A source that setup reads anyway is compared at setup, and its duplicates join its excluded rows. A
stream, a source on demand and a file of token rows are compared as their rows are drawn.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_sampling.cache.entries import CacheError, cached_value
from lightning_sampling.cache.fingerprint import fingerprint
from lightning_sampling.cache.progress import progress_bar
from lightning_sampling.errors import SamplingError
from lightning_sampling.lm.packed import PackedView, WindowPacker
from lightning_sampling.mixture.record import EVALUATED_ROLES
from lightning_sampling.mixture.split import SizedSplit
from lightning_sampling.mixture.used_split import UsedSplit
from lightning_sampling.order.integers import Ints, Keys, ints, keys
from lightning_sampling.sources.digests import digest_media, digest_media_at, digest_tokens
from lightning_sampling.sources.duplicates import HeldOutDigests
from lightning_sampling.sources.sized import SizedSource
from lightning_sampling.sources.source import Request, RowId, Source
from lightning_sampling.streams.source import StreamedSource

DUPLICATES = "duplicates of held-out rows"

_CHUNK_ROWS = 1024
_MOST_UNCACHED_ROWS = 1024
_MOST_EVALUATED_ROWS = 1 << 26
_PREVIEWED_ROWS, _PREVIEWED_SAMPLES_AT_ONCE = 4096, 16


def drop_duplicates(uses: Sequence[UsedSplit]) -> None:
    """Have each training source replace its duplicates of the rows that any source evaluates."""
    config = uses[0].builder.config
    trained = [
        use
        for use in uses
        if use.is_trained and (config.duplicates or not use.builder.keeps_release_rules)
    ]
    evaluated = [(use, source) for use in uses for source in _list_evaluated_sources(use)]
    if config.duplicates == "keep" or not trained:
        return
    if not config.lm:
        evaluated = [(use, source) for use, source in evaluated if use.content.has_media]
        trained = [use for use in trained if evaluated and use.content.has_media]
    if not (trained and evaluated):
        return
    if (count := sum(len(source.selection) for _, source in evaluated)) > _MOST_EVALUATED_ROWS:
        raise SamplingError(
            f"duplicates: {count:,} evaluated rows are too many to compare the training rows with. "
            "Set max_val_samples and max_test_samples, or duplicates: keep."
        )
    compared = [*trained, *(use for use, _ in evaluated)]
    # A stream does not keep its pictures' files, so all sources must then compare pixels.
    are_decoded = not config.lm and any(use.split.size is None for use in compared)
    digests = [_digest_all(use, source, are_decoded) for use, source in evaluated]
    if len(values := np.unique(np.concatenate(digests))):
        for use in trained:
            _drop_from(use, HeldOutDigests(values, are_decoded))


def count_drawn_duplicates(use: UsedSplit) -> dict[str, int]:
    """Return the preview's count for a split whose duplicates are found as they are drawn."""
    sources = [source for source in use.sources.get("train", ()) if source.held_out]
    if not sources or use.source.self_sharding:
        return {}
    scans = [_scan(source, _PREVIEWED_ROWS // len(sources) + 1) for source in sources]
    flags = [flag for found, _ in scans for flag in found.values()]
    is_whole = all(is_whole for _, is_whole in scans)
    label = DUPLICATES if is_whole else f"{DUPLICATES} among its first {len(flags):,} rows"
    return {label: sum(flags)} if any(flags) else {}


def _scan(source: Source, most: int) -> tuple[dict[RowId, bool], bool]:
    """Return whether each of a source's first rows is a duplicate, and whether those are all."""
    assert source.held_out is not None
    read, found, begin, is_whole = source.reader(), dict[RowId, bool](), 0, False
    # One long document may fill many samples.
    while max(len(found), begin) < most and not is_whole:
        end = begin + _PREVIEWED_SAMPLES_AT_ONCE
        if isinstance(source, SizedSource):
            end = min(end, source.size)
        numbers = np.arange(begin, end)
        samples = read(Request(source.locate(numbers), numbers))
        rows = chain.from_iterable(samples.row_ids().by_sample())
        found.update(zip(rows, samples.find_duplicates(source.held_out).tolist(), strict=True))
        is_whole = samples.lanes[0].current.pass_index > 0 if samples.lanes else end == source.size
        begin = end
    return found, is_whole


def _list_evaluated_sources(use: UsedSplit) -> list[SizedSource]:
    sources = chain.from_iterable(use.sources.get(role, ()) for role in EVALUATED_ROLES)
    return [source for source in sources if isinstance(source, SizedSource) and source.size]


def _drop_from(use: UsedSplit, held_out: HeldOutDigests) -> None:
    """Have the training sources of one split leave out their duplicates of held-out rows."""
    sources, count = [], 0
    for source in use.sources["train"]:
        if isinstance(source, SizedSource) and source.size and _is_read_at_setup(use, source):
            rows = np.setdiff1d(_find_duplicates(use, source, held_out), source.excluded)
            source = use.builder.without_duplicates(source, rows) if len(rows) else source
            count += len(rows)
        elif source.size != 0:
            source.held_out = held_out
        if isinstance(source, StreamedSource) and isinstance(source.stream.packer, WindowPacker):
            packer = replace(source.stream.packer, held_out=held_out)
            source.stream = replace(source.stream, packer=packer)
        sources.append(source)
    use.builder.unused[DUPLICATES] += count
    if not count or any(source.size for source in sources):
        use.sources["train"] = sources
        return
    use.training_error = (
        f"{use.source.where}: all of its {count:,} training rows are duplicates of held-out rows, "
        "so none is left. Evaluate other rows, or set duplicates: keep."
    )


def _is_read_at_setup(use: UsedSplit, source: SizedSource) -> bool:
    return (
        isinstance(source.view, PackedView) if use.builder.config.lm else not use.source.on_demand
    )


def _digest_all(use: UsedSplit, source: SizedSource, are_decoded: bool) -> Keys:
    """Return the digests of all rows of an evaluated source."""

    def digest(indices: Ints) -> Keys:
        return keys(list(chain.from_iterable(_digest_rows(use, source, indices, are_decoded))))

    return keys(_map_chunks(use, source, digest, "held-out", are_decoded))


def _find_duplicates(use: UsedSplit, source: SizedSource, held_out: HeldOutDigests) -> Ints:
    """Return the numbers of a training source's rows that have one of some digests."""

    def find(indices: Ints) -> Ints:
        is_held = held_out.find(_digest_rows(use, source, indices, held_out.are_decoded))
        return source.selection.numbers_at(indices[is_held])

    return ints(_map_chunks(use, source, find, "duplicates", held_out.values))


def _digest_rows(
    use: UsedSplit, source: SizedSource, indices: Ints, are_decoded: bool
) -> list[list[int]]:
    """Return the digests of each of some rows: of its tokens, or of its media before `map`."""
    if use.builder.config.lm:
        return list(map(digest_tokens, source.view.read_documents(indices)))
    numbers = source.selection.numbers_at(indices)
    if isinstance(use.split, SizedSplit):
        return digest_media_at(source.where, use.split.rows, numbers, are_decoded)
    return list(map(digest_media, use.content.read(numbers)))


def _map_chunks(
    use: UsedSplit,
    source: SizedSource,
    function: Callable[[Ints], NDArray[Any]],
    kind: str,
    *inputs: object,
) -> NDArray[Any]:
    """Return the joined results of a function for all indices of a source's rows, and cache it."""
    rows, is_stream = source.selection, use.split.size is None
    # A stream is read from its start for each chunk.
    step = len(rows) if is_stream else _CHUNK_ROWS

    def compute() -> NDArray[Any]:
        parts = []
        with progress_bar(f"{source.where}: finding duplicates", len(rows)) as bar:
            for begin in range(0, len(rows), step):
                parts.append(function(np.arange(begin, min(begin + step, len(rows)))))
                bar.update(min(step, len(rows) - begin))
        return np.concatenate(parts)

    if not use.builder.config.lm:
        return use.content.cached(kind, compute, len(rows), rows.numbers(), *inputs)
    if len(rows) > _MOST_UNCACHED_ROWS or use.source.on_demand:
        encoder = use.builder.encoder(use.split.is_table)
        key = fingerprint(rows.identity, rows.to_origin, encoder.identity, *inputs)
        with suppress(CacheError):
            return cached_value(source.where, kind, key, compute)
    return compute()
