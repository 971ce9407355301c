"""A stream's first rows, which `limit` and the hold-outs take. `identity` lets them be cached."""

import pickle
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from lightning_sampling.files.formats.chunks import Bookmark
from lightning_sampling.sources.preprocess import Preprocessor
from lightning_sampling.sources.randomness import borrowed
from lightning_sampling.storage.cache import cached, progress, remembered
from lightning_sampling.storage.failures import (
    BadRow,
    Failure,
    Failures,
    attempt,
    save_failures,
    saved_failures,
)
from lightning_sampling.storage.fingerprint import fingerprint
from lightning_sampling.streams.batched import Gap, as_mapped, open_part
from lightning_sampling.streams.parts import Part, PartReader
from lightning_sampling.streams.stream import MOST_IN_VAIN, Item, emptied


class Head(NamedTuple):
    """A stream's first rows after `filter` and `map`."""

    values: list[Any]
    numbers: list[int]
    """Their row numbers in the stream as loaded."""
    ends: list[tuple[int, int]]
    """The part and row that follow each."""
    failures: Sequence[Failure] = ()


def read_head(
    parts: list[Part],
    identity: str | None,
    preprocessor: Preprocessor,
    size: int,
    limit: int | None,
) -> Head:
    def processed(value: Any, number: int) -> list[Any]:
        if preprocessor.batched:
            return [] if value is Gap.FILTERED else [value]
        return [preprocessor.changed(value, number)] if preprocessor.keeps(value, number) else []

    def read() -> Head:
        head, misses, failures = Head([], [], []), 0, Failures(preprocessor.max_bad_rows)
        rows = enumerate(_in_order(parts, preprocessor.where, limit, preprocessor))
        for number, (value, part, row) in rows if size else ():
            kept = attempt(processed, as_mapped(value), number)
            if isinstance(kept, BadRow):
                failures.notes(kept, row, part)
                continue
            misses = 0 if kept else misses + 1
            if misses >= MOST_IN_VAIN:
                raise emptied(preprocessor.where, parts)
            if kept:
                head.values.extend(kept)
                head.numbers.append(number)
                head.ends.append((part, row + 1))
                if len(head.values) == size:
                    break
        return head._replace(failures=list(failures))

    def build(folder: Path) -> None:
        head = read()
        (folder / "value").write_bytes(pickle.dumps(head[:3]))
        save_failures(folder, head.failures, lambda _: preprocessor.where)

    with borrowed(0):
        if identity is None or not size:
            return read()
        # Batches are seeded by the source's name.
        seeded_by = [preprocessor.where] if preprocessor.batched else []
        key = preprocessor.key(identity, size, limit, *seeded_by)
        folder = cached(preprocessor.where, "first-rows", key, build)
        saved = pickle.loads((folder / "value").read_bytes())
        return Head(*saved)._replace(failures=saved_failures(folder, lambda _: preprocessor.where))


def find_end(
    parts: list[Part], identity: str | None, where: str, limit: int
) -> tuple[int, int, int]:
    """The part and row at which the first `limit` rows end, and how many there really are."""

    def find() -> tuple[int, int, int]:
        found = 0, 0, 0
        for number, (_, part, row) in enumerate(_in_order(parts, where, limit), start=1):
            found = part, row + 1, number
        return found

    if identity is None:
        return find()
    return remembered(where, "limit", fingerprint(identity, limit), find)


def _in_order(
    parts: list[Part], where: str, limit: int | None, preprocessor: Preprocessor | None = None
) -> Iterator[Item]:
    with progress(f"{where}: reading the stream's start") as bar:
        for index, part in enumerate(parts):
            start = part, 0, 0, Bookmark(), limit
            reader = open_part(*start, preprocessor, index) if preprocessor else PartReader(*start)
            while values := reader.take(64):
                bar.update(len(values))
                first = reader.row - len(values)
                yield from ((value, index, first + at) for at, value in enumerate(values))
            limit = None if limit is None else limit - reader.row
