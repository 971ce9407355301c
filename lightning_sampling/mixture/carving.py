"""Carve a split into rows for training and rows that are held out, or evaluate it whole."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, cast

from lightning_sampling.config.source import Amount
from lightning_sampling.errors import SamplingError
from lightning_sampling.files.convert import read_files
from lightning_sampling.files.data_file import DataFile
from lightning_sampling.files.formats.chunks import Bookmark
from lightning_sampling.files.identity import files_identity
from lightning_sampling.mixture.held_out import HeldOut, spread
from lightning_sampling.mixture.holding import Holder
from lightning_sampling.mixture.overlap import Holding
from lightning_sampling.mixture.recipe import Recipe
from lightning_sampling.plan.integers import Ints, ints, make_key
from lightning_sampling.sources.classes import Classes
from lightning_sampling.sources.kept import KeptRows, copied
from lightning_sampling.sources.keys import KeyColumn, key_of, read_keys
from lightning_sampling.sources.randomness import borrowed
from lightning_sampling.sources.selection import Selection
from lightning_sampling.sources.source import Source
from lightning_sampling.storage.failures import BadRow, Failure
from lightning_sampling.storage.rows import Rows
from lightning_sampling.streams.head import Head, find_end, read_head
from lightning_sampling.streams.parts import Part, PartReader
from lightning_sampling.streams.stream import MOST_IN_VAIN, Stream

_SHUFFLE_BUFFER, _PROBED_LABELS = 1000, 64
_KEPT_SHARE = 0.75
"""Of the labels. A map that corrects some has not renumbered the classes."""

Amounts = Mapping[str, Amount]
"""By role, what to hold out."""


class Carved(NamedTuple):
    sources: dict[str, list[Source]]
    """By role, one for each partition."""
    loaded_rows: int | None
    held_out: dict[str, HeldOut]


@dataclass(frozen=True, kw_only=True)
class _Split:
    holdings: Sequence[Holding] = ()
    classes: Callable[[], Classes] = dict
    is_custom: bool = False
    """Whether reading a row runs the user's code."""

    def keyed(
        self, recipe: Recipe, rows: Selection, options: Sequence[str]
    ) -> tuple[Selection, dict[str, KeyColumn]]:
        """The columns that those options name, and the rows in which they could be read."""
        keys = {}
        for option in options:
            if (column := getattr(recipe.source, option)) is not None:
                names = self._class_names(recipe, rows, column)
                keys[option] = read_keys(rows, option, column, names, recipe.bad_rows)
                recipe.leave_out(keys[option].failures)
                rows = keys[option].readable(rows)
        return rows, keys

    def _class_names(self, recipe: Recipe, rows: Selection, column: str | int) -> list[str]:
        """Splits may number their classes differently, so a key is a class's name."""
        named = {".".join(map(str, path)): names for path, names in self.classes().items()}
        if (names := named.get(str(column), [])) and recipe.source.map:
            return names if self._keeps(rows, column) else []
        return names

    def _keeps(self, rows: Selection, column: str | int) -> bool:
        """Whether `map` has left a column's numbers their meaning."""
        return False


@dataclass(frozen=True)
class SizedSplit(_Split):
    rows: Rows
    is_table: bool
    """Whether Arrow's types shaped its rows."""
    remainder: int = 0
    """Tokens at the ends of token files, which fill no row."""
    unparsed: Sequence[Failure] = ()
    spans: Sequence[tuple[int, int]] | None = None
    """Of its rows, if it is a slice of them."""

    def some_rows(self, most: int) -> list[Any]:
        return self.rows.read(spread(len(self.rows), most))

    def carve(self, recipe: Recipe, amounts: Amounts) -> Carved:
        source, selections, held_out = recipe.source, {}, {}
        source.check_kind(is_stream=False)
        recipe.unused["tokens at the ends of files"] += self.remainder
        rows = recipe.parsed(self.rows, self.unparsed).within(self.spans)
        rows = recipe.preprocessed(recipe.capped(rows, source.limit, "limit"))
        options = ("hold_out_by", "stratify_by") if amounts else ()
        rows, keys = self.keyed(recipe, rows, (*options, "partition_by"))
        whole, holder, as_loaded = rows, Holder(recipe, rows, keys), partial(self._as_loaded, rows)
        for role, amount in amounts.items():
            held, rows = holder.split(rows, role, amount)
            held_out[role] = HeldOut(
                held, as_loaded if self.is_table or not self.is_custom else None
            )
            selections[role] = recipe.capped(held, source.hold_out(role)[1], f"max_{role}_samples")
        excluded = recipe.excluded(rows, len(self.rows))
        selections["train"] = rows
        by_role = recipe.carved(whole, selections, self.is_table, keys.get("partition_by"))
        if len(excluded):
            by_role["train"] = [recipe.excluding(each, excluded) for each in by_role["train"]]
        return Carved(by_role, len(self.rows), held_out)

    def evaluated(self, recipe: Recipe, role: str, cap: int | None) -> Selection:
        if recipe.source.split is None:
            recipe.source.check_kind(is_stream=False)
        rows = recipe.parsed(self.rows, self.unparsed).within(self.spans)
        option = "limit" if role == "predict" else f"max_{role}_samples"
        return recipe.preprocessed(recipe.capped(rows, cap, option))

    def _keeps(self, rows: Selection, column: str | int) -> bool:
        some = rows.locate(spread(len(rows), _PROBED_LABELS))
        # A broken row or a missing column is reported when all rows are read.
        with borrowed(0), suppress(Exception):
            pairs = zip(rows.read(some), self._as_loaded(rows, some), strict=True)
            kept = sum(key_of(a, "", column) == key_of(b, "", column) for a, b in pairs)
            return kept >= _KEPT_SHARE * len(some)
        return False

    def _as_loaded(self, rows: Selection, addresses: Ints) -> list[Any]:
        return self.rows.witnesses(rows.origin_rows(addresses))


@dataclass(frozen=True)
class StreamedSplit(_Split):
    parts: list[Part]
    is_table: bool
    count: int | Callable[[], int | None] | None
    """Its rows according to its metadata: a function where that is slow to ask."""
    files: list[DataFile] | None = None
    """An arbitrary iterable has none, and so nothing tells when its rows change."""

    @property
    def _identity(self) -> str | None:
        return files_identity(self.files) if self.files else None

    def some_rows(self, most: int) -> list[Any]:
        rows = PartReader(self.parts[0], 0, 0, Bookmark(), None).take(most)
        return [row for row in rows if type(row) is not BadRow]

    def carve(self, recipe: Recipe, amounts: Amounts) -> Carved:
        source, config, by_role, held_out = recipe.source, recipe.config, {}, {}
        source.check_kind(is_stream=True)
        parts, last_row, total = self.parts, None, source.num_rows
        is_shared_out = source.weight is not None and config.epoch_size is not None
        has_count = source.max_samples is not None or is_shared_out or source.is_off
        if source.limit:
            last, last_row, total = find_end(parts, self._identity, source.where, source.limit)
            parts = parts[: last + 1]
        elif total is None and (source.fraction or not has_count):
            total = self.count() if callable(self.count) else self.count

        sizes = {role: cast(int, amounts[role]) for role in ("val", "test") if role in amounts}
        held = sum(sizes.values())
        shares_columns = len(config.sources) > 1 and not config.collate_fn
        probes = bool(source.fields or shares_columns or config.lm) and not source.self_sharding
        head, begin = self._head(recipe, held or probes, source.limit or None), 0
        for role, size in sizes.items():
            if begin + size > len(head.values):
                raise recipe.too_few(role, size, len(head.values) - begin)
            cap = source.hold_out(role)[1]
            kept = size if cap is None else min(size, cap)
            recipe.unused[f"rows beyond max_{role}_samples"] += size - kept
            uncapped = _selection(source.where, head, slice(begin, begin + size))
            held_out[role] = HeldOut(uncapped, uncapped.rows.read)
            rows = _selection(source.where, head, slice(begin, begin + kept))
            by_role[role], begin = recipe.sized(rows, role, self.is_table), begin + size

        first, first_row = head.ends[held - 1] if held else (0, 0)
        buffer = _SHUFFLE_BUFFER if source.shuffle_buffer is None else source.shuffle_buffer
        stream = Stream(
            where=source.where,
            parts=parts[first:],
            preprocessor=recipe.preprocessor,
            seed=make_key(config.seed, "stream", source.name) if config.shuffle else None,
            window=max(buffer, 1),
            self_sharding=bool(source.self_sharding),
            first_part=first,
            first_row=first_row,
            last_row=last_row,
            is_trusted=source.path is not None,
        )
        passed = head.numbers[held - 1] + 1 if held else 0
        left = None if total is None else max(total - passed, 0)
        by_role["train"] = [recipe.streamed(stream, left, copied(head.values[:1]), self.is_table)]
        if held or source.limit:
            by_role["train"][0].digest()  # Raises if other rows would come first in training.
        if probes and not head.values and not source.is_off:
            raise stream.emptied()
        return Carved(by_role, total, held_out)

    def evaluated(self, recipe: Recipe, role: str, cap: int | None) -> Selection:
        source = recipe.source
        if source.split is None:
            source.check_kind(is_stream=True)
        if cap is None and self.files:
            return recipe.preprocessed(recipe.parsed(*read_files(self.files, recipe.runner)))
        if source.self_sharding:
            raise SamplingError(
                f"{source.where}.{role}_split: under self_sharding no reader sees all of this "
                "stream. Make it a source of its own, with split: null."
            )
        head = self._head(recipe, MOST_IN_VAIN if cap is None else cap, cap)
        if cap is None and len(head.values) == MOST_IN_VAIN:
            raise SamplingError(
                f"{source.where}.{role}_split: this stream has over {MOST_IN_VAIN:,} rows and "
                f"may not end. Set {'limit' if role == 'predict' else f'max_{role}_samples'}."
            )
        return _selection(source.where, head, slice(None))

    def _head(self, recipe: Recipe, size: int, limit: int | None) -> Head:
        head = read_head(self.parts, self._identity, recipe.preprocessor, size, limit)
        recipe.leave_out(head.failures)
        return head


Split = SizedSplit | StreamedSplit


@dataclass(frozen=True, eq=False)
class Use:
    """One split of a source, and by role what was made of it."""

    recipe: Recipe
    name: str
    split: Split
    sources: dict[str, list[Source]]

    def __str__(self) -> str:
        return self.recipe.source.name + f"'s {self.name}" * (self.name != "train")


def _selection(where: str, head: Head, chosen: slice) -> Selection:
    rows = Selection.whole(where, KeptRows(where, head.values[chosen]))
    return replace(rows, to_origin=ints(head.numbers[chosen]).take)
