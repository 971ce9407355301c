"""A stream's first rows, which `limit` and the hold-outs take.

They are cached under an `identity` of the files. An iterable has none, and is read at each setup.
"""

import pickle
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from lightning_sampling.cache.entries import cached, cached_value
from lightning_sampling.cache.failures import (
    Failure,
    Failures,
    save_failures,
    saved_failures,
)
from lightning_sampling.cache.fingerprint import fingerprint
from lightning_sampling.cache.folders import check_may_unpickle
from lightning_sampling.cache.progress import progress_bar
from lightning_sampling.files.formats.chunks import Bookmark
from lightning_sampling.sources.pipeline import RowPipeline
from lightning_sampling.sources.randomness import fork_generators
from lightning_sampling.streams.batched import filter_rows, map_rows, open_shard
from lightning_sampling.streams.shards import Shard, ShardReader
from lightning_sampling.streams.stream import MOST_ROWS_SEARCHED, empty_error


class Head(NamedTuple):
    """A stream's first rows after `filter` and `map`."""

    values: list[Any]
    numbers: list[int]
    """Their row numbers in the stream as loaded."""
    ends: list[tuple[int, int]]
    """The shard and row that follow each value."""
    failures: Sequence[Failure] = ()


def read_head(
    shards: list[Shard],
    identity: str | None,
    pipeline: RowPipeline,
    size: int,
    limit: int | None,
) -> Head:
    """Return the first `size` rows that pass the filter, among the first `limit` of the stream."""

    def read() -> Head:
        head, misses, failures = Head([], [], []), 0, Failures(pipeline.max_bad_rows)
        if not size:
            return head
        rows = _in_order(shards, pipeline.where, limit, pipeline)
        for number, (loaded, shard, row) in enumerate(rows):
            (verdict,) = filter_rows(pipeline, [loaded], [number])
            value = map_rows(pipeline, [loaded], [number], None)[0] if verdict is True else verdict
            if failures.add_if_bad(value, row, shard):
                continue
            misses = 0 if verdict else misses + 1
            if misses >= MOST_ROWS_SEARCHED:
                raise empty_error(pipeline.where, shards)
            if verdict:
                head.values.append(value)
                head.numbers.append(number)
                head.ends.append((shard, row + 1))
                if len(head.values) == size:
                    break
        return head._replace(failures=list(failures))

    def build(folder: Path) -> None:
        with pipeline.opened_files.recording():
            head = read()
        (folder / "value").write_bytes(pickle.dumps(head[:3]))
        save_failures(folder, head.failures, lambda _: pipeline.where)

    with fork_generators(0):
        if identity is None or not size:
            return read()
        # Batches are seeded by the source's name.
        seeded_by = [pipeline.where] if pipeline.batched else []
        key = pipeline.key(identity, size, limit, *seeded_by)
        folder = cached(pipeline.where, "first-rows", key, build)
        check_may_unpickle(folder / "value")
        saved = pickle.loads((folder / "value").read_bytes())
        return Head(*saved)._replace(failures=saved_failures(folder, lambda _: pipeline.where))


def find_end(
    shards: list[Shard], identity: str | None, where: str, limit: int
) -> tuple[int, int, int]:
    """Return the shard and row at which the first `limit` rows end, and how many rows that is."""

    def find() -> tuple[int, int, int]:
        found = 0, 0, 0
        for number, (_, shard, row) in enumerate(_in_order(shards, where, limit), start=1):
            found = shard, row + 1, number
        return found

    if identity is None:
        return find()
    return cached_value(where, "limit", fingerprint(identity, limit), find)


def read_loaded_rows(shards: list[Shard], numbers: list[int]) -> list[Any]:
    """Return the rows with these numbers as they are loaded, and None for any beyond the end."""
    wanted, limit = set(numbers), max(numbers, default=-1) + 1
    with fork_generators(0):
        rows = enumerate(_in_order(shards, shards[0].where, limit))
        found = {number: row for number, (row, _, _) in rows if number in wanted}
    return list(map(found.get, numbers))


def _in_order(
    shards: list[Shard], where: str, limit: int | None, pipeline: RowPipeline | None = None
) -> Iterator[tuple[Any, int, int]]:
    """Yield the first `limit` rows with their shards and numbers, after batched functions."""
    with progress_bar(f"{where}: reading the stream's start") as bar:
        for index, shard in enumerate(shards):
            start = shard, 0, 0, Bookmark(), limit
            reader = open_shard(*start, pipeline, index) if pipeline else ShardReader(*start)
            while values := reader.take(64):
                bar.update(len(values))
                first = reader.row - len(values)
                yield from ((value, index, first + at) for at, value in enumerate(values))
            limit = None if limit is None else limit - reader.row
