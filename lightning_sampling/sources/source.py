"""Open one source: limit it, filter and map it, and hold out its evaluation rows."""

import math
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any

from lightning_sampling.config.module import Config
from lightning_sampling.config.source import SourceConfig
from lightning_sampling.errors import SamplingError, listing, warn
from lightning_sampling.files.convert import read_files
from lightning_sampling.files.formats.tokens import TokenRows
from lightning_sampling.plan.integers import ints, make_key
from lightning_sampling.sources.functions import Function, resolve
from lightning_sampling.sources.parts import FilePart
from lightning_sampling.sources.preprocess import Preprocessor
from lightning_sampling.sources.rows import DatasetRows, Samples, Selection
from lightning_sampling.sources.splits import Splits, Streamed
from lightning_sampling.sources.stream import MOST_IN_VAIN, Head, Stream, find_end, read_head
from lightning_sampling.storage.rows import Rows

_SHUFFLE_BUFFER = 1000


@dataclass
class Source:
    config: SourceConfig
    transform: Function | None
    collate_fn: Function | None
    train: Samples | Stream | None = None
    held_out: dict[str, Samples] = field(default_factory=dict)
    """Under `val` and `test`."""
    rows: int | None = None
    """Of the training split, as loaded."""
    train_rows: int | None = 0
    """What the counts are based on. None for a stream of unknown length."""
    unused: dict[str, int] = field(default_factory=dict)
    """What is neither trained on nor evaluated, by reason."""
    first_row: list[Any] = field(default_factory=list)
    """A stream's, where its columns need checking."""
    is_table: bool = False
    """Whether it was stored by Arrow's types."""


def open_source(source: SourceConfig, config: Config) -> Source:
    return _Opener(source, config).open()


class _Opener:
    def __init__(self, source: SourceConfig, config: Config) -> None:
        self._source, self._config = source, config
        self._preprocessor = Preprocessor.of(source, config.split_seed)
        self._result = Source(
            source,
            resolve(source.transform, f"{source.where}.transform"),
            resolve(source.collate_fn, f"{source.where}.collate_fn"),
        )
        self._splits = Splits(source, config)

    def open(self) -> Source:
        source = self._source
        wanted = {part: own for part in ("test", "val") if (own := source.hold_out(part)[0])}
        if source.split is None and not wanted:
            wanted = {"val": self._only(["validation"])}
        carved = {part: own for part, own in wanted.items() if not isinstance(own, str)}
        if source.split is not None or carved:
            data = self._splits.open(source.split or self._only(["train"]), "split")
            source.check_kind(isinstance(data, Streamed))
            if isinstance(data, Streamed):
                self._open_stream(data, carved)
            else:
                self._open_sized(data, carved)
        for part, name in wanted.items():
            if isinstance(name, str):
                self._open_named(part, self._splits.open(name, f"{part}_split"))
        if source.split is None:
            self._result.train, self._result.train_rows = None, 0
        self._result.is_table = self._splits.has_tables
        return self._result

    def _only(self, preferred: list[str]) -> str:
        """The split that a source with `split: null` means when it names none."""
        names = self._splits.names
        fitting = [name for name in names if name in preferred] or names
        if len(fitting) > 1:
            raise SamplingError(
                f"{self._source.where}.split: null leaves open which of {listing(names)} to "
                "evaluate. Name one in val_split or test_split."
            )
        return fitting[0]

    def _key(self, purpose: str) -> int:
        return make_key(self._config.split_seed, purpose, self._source.name)

    def _keep(self, rows: Selection, size: int | None, option: str) -> Selection:
        kept, others = rows.split(size, self._key(option))
        self._count_unused(f"rows beyond {option}", len(others))
        return kept

    def _preprocessed(self, rows: Selection) -> Selection:
        kept = self._preprocessor.apply(rows)
        self._count_unused("rows filtered out", len(rows) - len(kept))
        return kept

    def _count_unused(self, reason: str, count: int) -> None:
        if count:
            self._result.unused[reason] = self._result.unused.get(reason, 0) + count

    def _open_sized(self, data: Rows, carved: dict[str, Fraction | int]) -> None:
        source, result = self._source, self._result
        result.rows = len(data)
        if isinstance(data, TokenRows):
            self._count_unused("tokens at the ends of files", data.remainder)
        rows = Selection.whole(source.where, data)
        rows = self._preprocessed(self._keep(rows, source.limit, "limit"))
        total = len(rows)
        # Test rows go first, so that they stay the same when the validation share is changed.
        for part, amount in carved.items():
            size = math.ceil(amount * total) if isinstance(amount, Fraction) else amount
            if size > len(rows):
                raise self._too_few(part, size, len(rows))
            held, rows = rows.split(size, self._key(part))
            result.held_out[part] = self._keep(
                held, source.hold_out(part)[1], f"max_{part}_samples"
            )
        result.train, result.train_rows = rows, len(rows)

    def _open_stream(self, data: Streamed, carved: dict[str, Fraction | int]) -> None:
        source, result, config = self._source, self._result, self._config
        parts, last_row, total = data.parts, None, source.num_rows
        if source.limit:
            last, last_row, total = find_end(data, source.where, source.limit)
            parts = parts[: last + 1]
        elif total is None and (source.fraction or not self._has_count()):
            total = data.count()

        sizes = {part: int(carved[part]) for part in ("val", "test") if part in carved}
        held = sum(sizes.values())
        shares_columns = len(config.sources) > 1 and not config.collate_fn
        probes = bool(source.fields or shares_columns or config.lm) and not source.self_sharding
        head = read_head(data, self._preprocessor, held or probes, source.limit or None)
        begin = 0
        for part, size in sizes.items():
            if begin + size > len(head.values):
                raise self._too_few(part, size, len(head.values) - begin)
            cap = source.hold_out(part)[1]
            kept = size if cap is None else min(size, cap)
            self._count_unused(f"rows beyond max_{part}_samples", size - kept)
            result.held_out[part] = self._selection(head, begin, begin + kept)
            begin += size

        first, first_row = head.ends[held - 1] if held else (0, 0)
        buffer = _SHUFFLE_BUFFER if source.shuffle_buffer is None else source.shuffle_buffer
        result.train = Stream(
            where=source.where,
            parts=parts[first:],
            preprocessor=self._preprocessor,
            seed=make_key(config.seed, "stream", source.name) if config.shuffle else None,
            window=max(buffer, 1),
            self_sharding=bool(source.self_sharding),
            first_row=first_row,
            last_row=last_row,
            is_trusted=source.path is not None,
        )
        if held or source.limit:
            _ = result.train.opening
        if probes and not head.values and not source.is_off:
            raise result.train.emptied()
        result.rows, result.first_row = total, head.values[:1]
        passed = head.numbers[held - 1] + 1 if held else 0
        result.train_rows = None if total is None else max(total - passed, 0)

    def _has_count(self) -> bool:
        source = self._source
        shared = source.weight is not None and self._config.epoch_size is not None
        return source.max_samples is not None or shared or source.is_off

    def _open_named(self, part: str, data: Rows | Streamed) -> None:
        source, option = self._source, f"max_{part}_samples"
        cap = source.hold_out(part)[1]
        if source.split is None:
            source.check_kind(isinstance(data, Streamed))
            caps = [own for own in (cap, source.limit) if own is not None]
            cap = min(caps, default=None)
        if isinstance(data, Streamed) and cap is None and data.identity:
            data = read_files([own.file for own in data.parts if isinstance(own, FilePart)])
        if isinstance(data, Rows):
            rows = self._preprocessed(self._keep(Selection.whole(source.where, data), cap, option))
        elif source.self_sharding:
            raise SamplingError(
                f"{source.where}.{part}_split: under self_sharding no reader sees all of this "
                "stream. Make it a source of its own, with split: null."
            )
        else:
            head = read_head(data, self._preprocessor, MOST_IN_VAIN if cap is None else cap, cap)
            if cap is None and len(head.values) == MOST_IN_VAIN:
                raise SamplingError(
                    f"{source.where}.{part}_split: this stream has over {MOST_IN_VAIN:,} rows and "
                    f"may not end. Set {option}."
                )
            rows = self._selection(head, 0, len(head.values))
        if not len(rows) and cap != 0:
            warn(f"{source.where}.{part}_split: has no rows to evaluate. Check it and the filter.")
        self._result.held_out[part] = rows

    def _selection(self, head: Head, begin: int, end: int) -> Selection:
        rows = Selection.whole(self._source.where, DatasetRows(head.values[begin:end]))
        return replace(rows, to_origin=ints(head.numbers[begin:end]).take)

    def _too_few(self, part: str, size: int, available: int) -> SamplingError:
        return SamplingError(
            f"{self._source.where}.{part}_split: {size:,} rows cannot be held out of "
            f"{available:,}. Hold out fewer, or raise limit."
        )
