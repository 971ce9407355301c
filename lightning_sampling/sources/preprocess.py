"""`filter` and `map`: on one row or on a batch."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from lightning_sampling.config.source import SourceConfig
from lightning_sampling.errors import SamplingError, harmless
from lightning_sampling.sources.batched import Batched
from lightning_sampling.sources.functions import Function, resolve
from lightning_sampling.sources.media import with_references
from lightning_sampling.sources.randomness import HeldGenerators, borrowed
from lightning_sampling.sources.selection import row_error
from lightning_sampling.storage.failures import BadRow, attempt
from lightning_sampling.storage.fingerprint import Examined, examine, fingerprint

BATCH_ROWS = 256
"""Seeds depend on it, and so do the rows of a batched function that looks at their neighbours."""


@dataclass(frozen=True)
class Preprocessor:
    where: str
    filter: Function | None
    map: Function | None
    examined: Mapping[str, Examined]
    """By option. Taken before any call, since a function may change its own globals as it runs."""
    digest: str
    """The same in every run while the functions seem to be. Empty if there are none."""
    identity: str
    """The digest, unless they may have changed unseen: then no other run has it."""
    max_bad_rows: int
    batched: Batched | None = None

    @classmethod
    def of(cls, source: SourceConfig, split_seed: int) -> "Preprocessor":
        keep = resolve(source.filter, f"{source.where}.filter")
        change = resolve(source.map, f"{source.where}.map")
        if keep is None and change is None:
            return cls(source.where, None, None, {}, "", "", source.max_bad_rows)
        # The modules that they import are imported now, and may draw or seed.
        with borrowed(0):
            examined = {"filter": examine(keep), "map": examine(change)}
        settings = (split_seed, "batched") if source.batched else (split_seed,)
        digest = fingerprint([each.digest for each in examined.values()], *settings)
        identity = fingerprint([each.identity() for each in examined.values()], *settings)
        batched = Batched(source.where, bool(source.max_bad_rows)) if source.batched else None
        return cls(
            source.where, keep, change, examined, digest, identity, source.max_bad_rows, batched
        )

    @cached_property
    def generators(self) -> HeldGenerators:
        """Those that `map` holds."""
        return HeldGenerators(self.map)

    def has_changed(self) -> bool:
        """Whether a function is no longer what it was before any call."""
        with borrowed(0):
            return any(
                examine(getattr(self, option)).digest != before.digest
                for option, before in self.examined.items()
            )

    def key(self, *rows: object) -> str:
        """For the cache, of what it makes of some rows."""
        for option, examined in self.examined.items():
            examined.warn_of_unseen(f"{self.where}.{option}")
        return fingerprint(self.identity, *rows)

    def keeps(self, row: Any, number: object) -> bool:
        try:
            return self.filter is None or bool(self.filter(row))
        except Exception as error:
            raise row_error(self.where, str(number), "filter", error) from harmless(error)

    def changed(self, row: Any, number: object) -> Any:
        """As in `datasets`, columns that `map` returns are added to the row's own."""
        if self.map is None:
            return row
        if self.batched:
            (alone,) = self.batched.changed(self.map, [row], [number], False)
            if isinstance(alone, BadRow):
                raise alone.error
            return alone[0]
        try:
            # A function that edits its argument must not edit the user's own dataset.
            row = dict(row) if type(row) is dict else row
            result = self.map(row)
            if result is None:
                raise SamplingError("map returned None. Return the row; to drop it, use filter.")
        except Exception as error:
            raise row_error(self.where, str(number), "map", error) from harmless(error)
        both_named = isinstance(row, Mapping) and isinstance(result, Mapping)
        return {**row, **result} if both_named else result

    def verdicts(self, rows: list[Any], names: Sequence[object]) -> list[Any]:
        """For each row, whether it is kept, or a `BadRow`."""
        if self.batched and self.filter:
            return self.batched.verdicts(self.filter, rows, names)
        return [attempt(self.keeps, *pair) for pair in zip(rows, names, strict=True)]

    def processed(
        self, rows: list[Any], names: Sequence[object], may_refer: bool = False
    ) -> Iterable[Any]:
        """For each row: a `BadRow`, None if it is left out, or what it becomes and whether that
        refers to the one that was loaded."""
        if not self.batched:
            pairs = zip(rows, names, strict=True)
            return (attempt(self._processed, row, name, may_refer) for row, name in pairs)
        return self.after_filter(self.verdicts(rows, names), rows, names, may_refer)

    def after_filter(
        self, verdicts: list[Any], rows: list[Any], names: Sequence[object], may_refer: bool = False
    ) -> list[Any]:
        """The rest of `processed`, under `batched`."""
        assert self.batched
        kept = [at for at, verdict in enumerate(verdicts) if verdict is True]
        rows, names = [rows[at] for at in kept], [names[at] for at in kept]
        changed = iter(
            self.batched.changed(self.map, rows, names, may_refer)
            if self.map
            else [(row, False) for row in rows]
        )
        return [next(changed) if verdict is True else verdict or None for verdict in verdicts]

    def _processed(self, row: Any, number: object, may_refer: bool) -> tuple[Any, bool] | None:
        if not self.keeps(row, number):
            return None
        if self.map and may_refer:
            return with_references([row], lambda _: [self.changed(row, number)])[0]
        return self.changed(row, number), False
