"""`filter` and `map`, for cached sources, streams and sources that are read on demand alike.

The pipeline calls the user's functions, names the row when one fails, and turns such a row into a
`BadRow`. Its callers decide only when rows pass through it, and with which seeds.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from lightning_sampling.cache.failures import BadRow, attempt
from lightning_sampling.cache.fingerprint import (
    CodeFingerprint,
    fingerprint,
    fingerprint_user_code,
)
from lightning_sampling.cache.opened_files import OpenedFiles
from lightning_sampling.config.source import SourceConfig
from lightning_sampling.errors import SamplingError, safe_cause
from lightning_sampling.sources.batched import call_batched, filter_batch, map_batch
from lightning_sampling.sources.functions import Function, resolve
from lightning_sampling.sources.media import map_with_references
from lightning_sampling.sources.randomness import (
    GENERATOR_LOCK,
    HeldGenerators,
    fork_generators,
    map_seeded,
)
from lightning_sampling.sources.selection import row_error

BATCH_ROWS = 256
"""The rows in one call of a batched function. Seeds and saved results depend on this number."""

_filters_before_use: dict[str, CodeFingerprint] = {}
"""For the digest of each filter that has remembered rows in this process, its first fingerprint."""


class Mapped(NamedTuple):
    """A row after `map`."""

    value: Any
    refers: bool
    """Whether it refers to pictures or sounds of the row as loaded, in place of holding them."""


@dataclass(frozen=True)
class RowPipeline:
    """A source's `filter` and `map`. Methods take rows, and a name of each row for messages."""

    where: str
    filter: Function | None
    map: Function | None
    batched: bool
    max_bad_rows: int
    examined: Mapping[str, CodeFingerprint]
    """Each function's fingerprint by option. It is taken before any call, since a function may
    change its own globals as it runs."""
    digest: str
    """A digest that stays the same while the functions seem to. It is empty if there are none."""
    opened_files: OpenedFiles
    """Work whose result is cached must record here the files that the functions read."""
    has_used_filter: bool = False
    """Whether the filter still remembers rows from an earlier opening. Its key is then that of
    the filter as it was before, so that it finds its entries, but it must not run."""

    @classmethod
    def of(cls, source: SourceConfig, split_seed: int) -> "RowPipeline":
        """Return a source's pipeline, with its functions resolved and fingerprinted."""
        keep = resolve(source.filter, f"{source.where}.filter")
        change = resolve(source.map, f"{source.where}.map")
        if keep is None and change is None:
            no_files = OpenedFiles(source.where, "")
            return cls(source.where, None, None, False, source.max_bad_rows, {}, "", no_files)
        # The modules that the functions import are imported now, and may draw or seed.
        with fork_generators(0):
            examined = {"filter": fingerprint_user_code(keep), "map": fingerprint_user_code(change)}
        unused = _filters_before_use.get(examined["filter"].digest)
        examined["filter"] = unused or examined["filter"]
        settings = (split_seed, "batched") if source.batched else (split_seed,)
        identity = fingerprint([each.identity() for each in examined.values()], *settings)
        return cls(
            where=source.where,
            filter=keep,
            map=change,
            batched=bool(source.batched),
            max_bad_rows=source.max_bad_rows,
            examined=examined,
            digest=fingerprint([each.digest for each in examined.values()], *settings),
            opened_files=OpenedFiles.of(source.where, identity, (keep, change)),
            has_used_filter=unused is not None,
        )

    @property
    def identity(self) -> str:
        """A key for the functions and their files. It is new if they could change unnoticed."""
        return self.opened_files.key

    @cached_property
    def generators(self) -> HeldGenerators:
        """The random generators that `map` holds."""
        return HeldGenerators(self.map)

    def examine(self) -> list[str]:
        """Return each function's fingerprint as it is now."""
        # Another thread's shard would take the seeding for a draw.
        with GENERATOR_LOCK, fork_generators(0):
            return [fingerprint_user_code(getattr(self, option)).digest for option in self.examined]

    def has_changed(self, before: list[str] | None = None) -> bool:
        """Return whether a function is no longer as `examine` found it, or as it was at first."""
        return self.examine() != (before or [each.digest for each in self.examined.values()])

    def note_used_filter(self) -> None:
        """Remember the filter's state if it has changed, so that a later opening knows it again."""
        before, (now, _) = self.examined["filter"], self.examine()
        if now != before.digest and not before.unseen:
            _filters_before_use[now] = before

    def key(self, *rows: object) -> str:
        """Return the cache key of what the functions make of the rows that the arguments name."""
        for option, examined in self.examined.items():
            examined.warn_if_incomplete(f"{self.where}.{option}")
        return fingerprint(self.identity, *rows)

    def run(
        self, rows: Sequence[Any], names: Sequence[object], may_refer: bool = False
    ) -> Iterator[Mapped | BadRow | None]:
        """Yield what becomes of each row, or None if the filter leaves the row out.

        Unless the functions are batched, each row passes through both before the next is touched.
        """
        step = max(len(rows), 1) if self.batched else 1
        for begin in range(0, len(rows), step):
            some, their_names = rows[begin : begin + step], names[begin : begin + step]
            verdicts = self.filter_rows(some, their_names)
            yield from self._map_kept_rows(verdicts, some, their_names, may_refer)

    def run_batch(
        self, rows: Sequence[Any], names: Sequence[object], key: int
    ) -> tuple[list[bool | BadRow], list[Any]]:
        """Run batched functions with all generators seeded. Return each row's verdict and value."""
        with fork_generators(key):
            verdicts = self.filter_rows(rows, names)
            results = self.generators.call(key, self._map_kept_rows, verdicts, rows, names)
        return verdicts, [each.value if isinstance(each, Mapped) else each for each in results]

    def filter_rows(self, rows: Sequence[Any], names: Sequence[object]) -> list[bool | BadRow]:
        """Return whether the filter keeps each row."""
        if self.batched and (keep := self.filter):
            return self._call_batched("filter", lambda some: filter_batch(keep, some), rows, names)
        return [attempt(self._keeps, row, name) for row, name in zip(rows, names, strict=True)]

    def _map_kept_rows(
        self,
        verdicts: Sequence[bool | BadRow],
        rows: Sequence[Any],
        names: Sequence[object],
        may_refer: bool = False,
    ) -> list[Mapped | BadRow | None]:
        """Map the rows that `filter_rows` kept, and return a result for each row as `run` does."""
        kept = [index for index, verdict in enumerate(verdicts) if verdict is True]
        mapped = iter(self._map([rows[i] for i in kept], [names[i] for i in kept], may_refer))
        return [next(mapped) if verdict is True else verdict or None for verdict in verdicts]

    def map_rows(
        self, rows: Sequence[Any], names: Sequence[object], keys: Iterable[int] | None
    ) -> Sequence[Any]:
        """Return rows after a `map` that is not batched, with each call seeded by the row's key.

        Under `max_bad_rows` a row that fails becomes a `BadRow`, and otherwise its error is raised.
        """
        if self.map is None:
            return rows

        def map_one(index: int, row: Any) -> Any:
            if self.max_bad_rows:
                return attempt(self._map_row, row, names[index])
            return self._map_row(row, names[index])

        return map_seeded(map_one, rows, keys, self.generators)

    def map_alone(self, row: Any) -> Any:
        """Return what `map` makes of one row by itself, or raise its error."""
        (result,) = self._map([row], [0], may_refer=False)
        if isinstance(result, BadRow):
            raise result.error
        return result.value

    def _map(self, rows: list[Any], names: list[object], may_refer: bool) -> list[Any]:
        """Return a `Mapped` or a `BadRow` for each row."""
        if (change := self.map) is None:
            return [Mapped(row, False) for row in rows]

        def call(some: list[Any], name: object = None) -> list[Mapped]:
            def map_all(given: list[Any]) -> list[Any]:
                return map_batch(change, given) if self.batched else [self._map_row(given[0], name)]

            if may_refer:
                return [Mapped(*pair) for pair in map_with_references(some, map_all)]
            return [Mapped(value, False) for value in map_all(some)]

        if self.batched:
            return self._call_batched("map", call, rows, names)
        pairs = zip(rows, names, strict=True)
        return [attempt(lambda row, name: call([row], name)[0], *pair) for pair in pairs]

    def _call_batched(
        self, option: str, call: Any, rows: Sequence[Any], names: Sequence[object]
    ) -> list[Any]:
        return call_batched(self.where, option, call, rows, names, bool(self.max_bad_rows))

    def _keeps(self, row: Any, name: object) -> bool:
        try:
            return self.filter is None or bool(self.filter(row))
        except Exception as error:
            raise row_error(self.where, str(name), "filter", error) from safe_cause(error)

    def _map_row(self, row: Any, name: object) -> Any:
        """Map one row. As in `datasets`, the columns that `map` returns join the row's own."""
        assert self.map is not None
        try:
            # A function that edits its argument must not edit the user's own dataset.
            row = dict(row) if type(row) is dict else row
            result = self.map(row)
            if result is None:
                raise SamplingError("map returned None. Return the row; to drop it, use filter.")
        except Exception as error:
            raise row_error(self.where, str(name), "map", error) from safe_cause(error)
        both_named = isinstance(row, Mapping) and isinstance(result, Mapping)
        return {**row, **result} if both_named else result
