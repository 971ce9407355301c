"""A source's options, with the checks that need neither its data nor the module's options."""

import numbers
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any

from lightning_sampling.config.conditions import Condition, read_column, read_condition
from lightning_sampling.config.datasets import (
    check_dataset,
    column_hints,
    is_bare_table,
    is_split_mapping,
)
from lightning_sampling.config.lm import SourceLanguageModelConfig, read_source_lm
from lightning_sampling.config.options import (
    Options,
    choice,
    is_target,
    option,
    option_names,
    to_builtin,
)
from lightning_sampling.config.row_weights import RowWeightsOption, read_row_weights
from lightning_sampling.config.tokens import read_tokens
from lightning_sampling.errors import SamplingError, short_repr


@dataclass(frozen=True)
class Fold:
    """One fold of a cross-validation. `number` counts from 0."""

    number: int
    count: int


@dataclass(frozen=True)
class PartitionWeights:
    """How a source's samples are shared among its partitions. With neither field, by their size."""

    temperature: Fraction | None = None
    weights: Mapping[Any, Fraction] | None = None
    """The weight of each value of the column, with the value as the user wrote it."""


OTHER_PARTITIONS = "*"
"""The key in `partition_weights.weights` that stands for every value that is not named."""

Amount = Fraction | int | Fold
"""How many rows to hold out: a share of them, a number of them, or one fold."""
Rule = Amount | Condition
"""How a role's rows are chosen from the training split."""
HoldOut = Rule | str | None
"""What `val_split` or `test_split` holds: a rule, or the name or slice of a split."""

TRANSFORMS = {
    "train": ("transform", "train_transform"),
    **dict.fromkeys(("val", "test", "predict"), ("transform", "eval_transform")),
}
"""For each role, the options whose functions run on each drawn row, in order."""

_NUMBER = re.compile(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)([eE][-+]?\d+|/\d+|%)?")

FOREIGN_OPTION_HINTS = {
    "size": "Use max_samples.",
    "train_max_samples": "Use max_samples.",
    "max_val_set": "Use max_val_samples.",
    "val_max_samples": "Use max_val_samples.",
    "probability": "Use weight.",
    **dict.fromkeys(("weights", "sample_weights"), "Use weight, or for each row row_weights."),
    "data_files": "Use path.",
    "_target_": "Put a dataset's config under dataset: {_target_: ...}.",
    **{key: f"Put it under load: {{{key}: ...}}." for key in ("name", "revision", "delimiter")},
}
"""What to write in place of the options that other libraries have."""


def _is_paths(value: object) -> bool:
    items = value if isinstance(value, list | tuple) and value else [value]
    return all(isinstance(item, str | os.PathLike) and item != "" for item in items)


def _read_path(options: Options, key: str) -> dict[str, list[str]] | list[str]:
    def paths(value: Any) -> list[str]:
        value = to_builtin(value, options.where(key))
        if not _is_paths(value):
            options.fail(key, "is not a path. Give one, a list, or a mapping from split names.")
        return [os.fspath(item) for item in (value if isinstance(value, list | tuple) else [value])]

    value = options.get(key)
    if isinstance(value, Mapping) and value:
        return {str(split): paths(given) for split, given in value.items()}
    return paths(value)


def _read_dataset(options: Options, key: str) -> Any:
    value, where = options.get(key), options.where(key)
    if is_split_mapping(value):
        value = {str(split): to_builtin(dataset, where) for split, dataset in value.items()}
        for split, dataset in value.items():
            if not is_target(dataset):
                check_dataset(dataset, f"{where}.{split}")
    elif not is_target(value):
        check_dataset(value, where)
    return value


def _read_fields(options: Options, key: str) -> dict[str, str | int | tuple[str | int, ...]]:
    def is_columns(given: Any) -> bool:
        columns = given if isinstance(given, list | tuple) and given else [given]
        return all(type(column) in (str, int) for column in columns)

    value = options.get(key)
    if not (isinstance(value, Mapping) and value) or not all(
        isinstance(name, str) and is_columns(given) for name, given in value.items()
    ):
        options.fail(
            key,
            "does not map batch keys to columns. Write it as {text: question}, or as "
            "{x: [age, height]} to stack numbers.",
        )
    return {name: tuple(given) if type(given) is list else given for name, given in value.items()}


def _read_max_samples(options: Options, key: str) -> int | None:
    if (tokens := read_tokens(options, key)) is not None:
        return tokens
    return options.cap(
        key, f" of rows. For a part of the source, use fraction: {options.get(key)}."
    )


def _read_split(options: Options, key: str) -> str | None:
    # YAML and the command line turn a name such as 2024 into a number.
    return str(options.get(key)) if type(options.get(key)) is int else options.text(key)


def _read_hold_out(options: Options, key: str) -> HoldOut:
    value = options.get(key)
    if isinstance(value, Mapping):
        return read_condition(options, key)
    if isinstance(value, str) and value and not _NUMBER.fullmatch(value):
        return value
    number = options.number(key)
    if not number or number < 1:
        return number or None
    if number == 1 and isinstance(value, float):
        options.fail(key, "could mean one row or all. Use 1 for one row, or split: null for all.")
    return options.whole(key, fix=" of rows. Use a share below 1, a whole number or a split name.")


def _read_predict_split(options: Options, key: str) -> str | None:
    value = options.get(key)
    if isinstance(value, float):
        options.fail(key, "is not the name of a split. To predict on a share, use test_split.")
    return _read_split(options, key)


_BY_FILE = "A stream also takes [[a.jsonl,3],[b.jsonl,5]] or {a.jsonl: [3,5]}."

ExcludedRow = int | tuple[str, int]
"""A row's number, or a stream's file and the row's number in that file."""


def _read_exclude(options: Options, key: str) -> tuple[ExcludedRow, ...] | str | None:
    """Return the excluded rows, or the path of the file that lists them."""
    value = options.get(key)
    if isinstance(value, str | os.PathLike) and value != "":
        return str(os.fspath(value))

    def read_list(given: Any) -> Any:
        rows = given.tolist() if hasattr(given, "tolist") else given
        if not isinstance(rows, list | tuple | set | frozenset | range):
            options.fail(
                key, f"is not a list of row numbers. Give one, such as [3,5], or a file. {_BY_FILE}"
            )
        return rows

    def read_number(row: Any) -> int:
        if isinstance(row, bool) or not isinstance(row, numbers.Integral) or int(row) < 0:
            options.fail(
                key,
                f"holds {short_repr(row)}. Give whole numbers from 0, as in origin.rows. "
                f"{_BY_FILE}",
            )
        return int(row)

    def read_row(row: Any) -> ExcludedRow:
        if (
            isinstance(row, list | tuple)
            and len(row) == 2
            and isinstance(row[0], str | os.PathLike)
        ):
            return str(os.fspath(row[0])), read_number(row[1])
        return read_number(row)

    if isinstance(value, Mapping):
        value = [(file, row) for file, rows in value.items() for row in read_list(rows)]
    return tuple(map(read_row, read_list(value))) or None


def _read_partition_weights(options: Options, key: str) -> PartitionWeights:
    """Return the rule by which a source's samples are shared among its partitions."""
    value = options.get(key)
    if value == "size":
        return PartitionWeights()
    if value == "equal":
        return PartitionWeights(weights={OTHER_PARTITIONS: Fraction(1)})
    if not (isinstance(value, Mapping) and list(value) in (["temperature"], ["weights"])):
        options.fail(
            key, "is not a choice. Use size, equal, {temperature: 2} or {weights: {en: 3, de: 1}}."
        )
    rule = Options(value, options.where(key), value)
    if "weights" not in rule:
        return PartitionWeights(rule.number("temperature", least=Fraction(1, 100)))
    named = rule.mapping("weights", "{en: 3, de: 1}")
    given = Options(named, rule.where("weights"), named)
    weights = {name: number for name in named if (number := given.number(name)) is not None}
    if not any(weights.values()):
        rule.fail("weights", "gives no partition a weight. Raise one above 0.")
    return PartitionWeights(weights=weights)


@dataclass(frozen=True, kw_only=True, repr=False)
class SourceConfig:
    """The options of one source. docs/options.md says what each means."""

    name: str
    groups: tuple[str, ...] = ()
    """The groups that the source is in, from the outermost one on."""
    path: Mapping[str, list[str]] | list[str] | None = option(_read_path)
    dataset: Any = option(_read_dataset)
    load: Mapping[str, Any] = option(Options.mapping, {}, example="{delimiter: ';'}")
    """The reader's options, unchecked, since only the files tell which reader they are for."""
    commits: Mapping[str, str] = field(default_factory=dict)
    """The commit at which each Hub repository in `path` is read. It comes from a checkpoint."""
    heads: dict[str, str] = field(default_factory=dict, compare=False)
    """The commit that each branch has been found at. All sources that open together share this."""
    split: str | None = option(_read_split, "train")
    streaming: bool | None = option(Options.flag)
    num_rows: int | None = option(Options.whole, least=1)
    shuffle_buffer: int | None = option(Options.whole)
    self_sharding: bool | None = option(lambda options, key: options.flag(key) or None)
    on_demand: bool = option(Options.flag, False)
    shuffle_blocks: int | None = option(Options.whole, least=1)
    limit: int | None = option(Options.cap)
    filter: Any = option(Options.function)
    map: Any = option(Options.function)
    batched: bool = option(Options.flag, False)
    num_proc: int | None = option(Options.whole, least=1)
    transform: Any = option(Options.function)
    train_transform: Any = option(Options.function)
    eval_transform: Any = option(Options.function)
    fields: Mapping[str, str | int | tuple[str | int, ...]] | None = option(_read_fields)
    as_chat: bool = option(Options.flag, False)
    lm: SourceLanguageModelConfig | None = option(read_source_lm)
    collate_fn: Any = option(Options.function)
    val_split: HoldOut = option(_read_hold_out)
    test_split: HoldOut = option(_read_hold_out)
    predict_split: str | None = option(_read_predict_split)
    folds: int | None = option(Options.whole, least=2)
    fold: int | None = option(Options.whole)
    hold_out_by: str | int | None = option(read_column)
    stratify_by: str | int | None = option(read_column)
    max_val_samples: int | None = option(Options.cap)
    max_test_samples: int | None = option(Options.cap)
    fraction: Fraction | None = option(Options.number)
    max_samples: int | None = option(_read_max_samples)
    weight: Fraction | None = option(Options.number)
    row_weights: RowWeightsOption | None = option(read_row_weights)
    partition_by: str | int | None = option(read_column)
    partition_weights: PartitionWeights = option(_read_partition_weights, PartitionWeights())
    batch_size: int | None = option(Options.whole, least=1)
    resample: str = choice("rotate", "random", "never")
    exclude: tuple[ExcludedRow, ...] | str | None = option(_read_exclude)
    max_bad_rows: int = option(Options.whole, 0)

    def __repr__(self) -> str:
        # `path`, `load` and any `_target_` may hold secrets.
        return f"SourceConfig(name={self.name!r})"

    @property
    def where(self) -> str:
        """The source's config path, with which its errors begin."""
        return config_path(self.name, self.groups)

    @property
    def is_off(self) -> bool:
        """Whether the source is never trained on, whatever the weights."""
        return self.split is None or 0 in (self.fraction, self.max_samples, self.limit)

    @property
    def objects(self) -> dict[str, Any]:
        """The options that are set and may hold a user's object, by their config paths."""
        keys = "dataset", "filter", "map", *TRANSFORMS["train"], "eval_transform", "collate_fn"
        given = {key: getattr(self, key) for key in keys} | {"load": self.load or None}
        return {f"{self.where}.{key}": value for key, value in given.items() if value is not None}

    @property
    def conditions(self) -> dict[str, Condition]:
        """The conditions by which rows are held out, by option."""
        given = {"test_split": self.test_split, "val_split": self.val_split}
        return {key: value for key, value in given.items() if isinstance(value, Condition)}

    @property
    def holds_out_amounts(self) -> bool:
        """Whether a share, a number or a fold of the rows is held out."""
        return any(isinstance(self.hold_out(role)[0], Amount) for role in ("val", "test"))

    def evaluation_cap(self, role: str) -> int | None:
        """Return the most rows that a role takes from a split that it names."""
        caps = self.hold_out(role)[1], self.limit if self.split is None else None
        return min((cap for cap in caps if cap is not None), default=None)

    def hold_out(self, role: str) -> tuple[HoldOut, int | None]:
        """Return the split of `val`, `test` or `predict`, and the cap on its rows."""
        if role == "predict":
            return self.predict_split, None
        fold = Fold(self.fold or 0, self.folds) if self.folds and role == "val" else None
        return fold or getattr(self, f"{role}_split"), getattr(self, f"max_{role}_samples")


def config_path(name: str, groups: Sequence[str]) -> str:
    """Return the config path of a source or a group that is in these groups.

    >>> config_path("web/books", ["web"])
    'sources.web.sources.books'
    """
    if not groups:
        return f"sources.{name}"
    return f"{config_path(groups[-1], groups[:-1])}.sources.{name[len(groups[-1]) + 1 :]}"


def read_source(
    name: str, value: Any, shared_columns: Sequence[Any] = (), groups: tuple[str, ...] = ()
) -> SourceConfig:
    """Check one entry of `sources`: a mapping of options, or a bare path or dataset.

    `shared_columns` are those that several sources name in `hold_out_by`.
    """
    where = config_path(name, groups)
    value = to_builtin(value, where)
    if _is_paths(value):
        value = {"path": value}
    elif not isinstance(value, Mapping) or type(value).__name__.endswith("DatasetDict"):
        value = {"dataset": value}
    elif is_bare_table(value):
        value = {"dataset": value}
    known = option_names(SourceConfig)
    hints = {
        key: f"Put it under lm: {{{key}: ...}}." for key in option_names(SourceLanguageModelConfig)
    }
    options = Options(
        value, where, known, column_hints(value, known) | hints | FOREIGN_OPTION_HINTS
    )
    if "path" in options:
        options.refuse(["dataset"], "conflicts with path. Keep one of them.")
        options.refuse(["self_sharding"], "only applies to an iterable dataset. Remove it.")
    elif "dataset" in options:
        if options.get("load"):
            options.fail("load", "only applies to a path. Pass these to the dataset itself.")
    else:
        raise SamplingError(f"{where}: has no data. Give it a path or a dataset.")
    if "filter" not in options and "map" not in options and options.get("batched"):
        options.fail("batched", "has no filter or map to run. Remove it.")
    if "partition_by" not in options:
        options.refuse(["partition_weights"], "has no partitions to weigh. Set partition_by too.")
    source = options.read(SourceConfig, name=name, groups=groups)
    if source.on_demand and source.streaming:
        options.fail("streaming", "conflicts with on_demand. Keep one of them.")
    if options.is_null("split"):
        source = replace(source, split=None)
    _check_splits(source, options, shared_columns)
    return source


def _is_amount(held: Any) -> bool:
    """Return whether a hold-out, as the user wrote it, is a share or a number."""
    return bool(_NUMBER.fullmatch(held)) if isinstance(held, str) else not isinstance(held, Mapping)


def _check_splits(source: SourceConfig, options: Options, shared_columns: Sequence[Any]) -> None:
    """Raise if the options that name splits or hold out rows conflict, or have no effect."""
    if source.folds is None:
        options.refuse(["fold"], "is one of no folds. Set folds too.")
    elif source.val_split is not None:
        options.fail(
            "val_split", "conflicts with folds, which choose the validation rows. Keep one."
        )
    elif (source.fold or 0) >= source.folds:
        options.fail("fold", f"is not below folds, {source.folds}. Count them from 0.")
    # A share of 0 is how a hold-out is turned off for one run.
    given = [options.get(key) for key in ("val_split", "test_split", "folds") if key in options]
    if source.split is not None and not given and source.predict_split is None:
        options.refuse(["eval_transform"], "has no rows to run on. Set val_split too.")
    if not (any(map(_is_amount, given)) or (source.conditions and "stratify_by" not in options)):
        # The groups that another source holds out must stay out of this one's training too.
        is_shared = source.hold_out_by in shared_columns
        options.refuse(
            ["stratify_by"] if is_shared else ["hold_out_by", "stratify_by"],
            "chooses the rows of a share, and none is held out. Set val_split or test_split to a "
            "share, or set folds.",
        )
    if source.conditions:
        options.refuse(
            ["hold_out_by"],
            "conflicts with a condition, which may divide a group. Remove it: a condition on that "
            "column keeps the groups whole by itself.",
        )
    for role in ("val", "test"):
        split, cap = source.hold_out(role)
        if split is not None and split == source.split:
            options.fail(f"{role}_split", "is also the training split. Name another, or a share.")
        named = source.split, source.test_split, source.predict_split
        # A source that names no split at all is validated on.
        has_rows = split is not None or (role == "val" and named == (None, None, None))
        if cap is not None and not has_rows and f"{role}_split" not in options:
            options.fail(f"max_{role}_samples", f"has no rows to cap. Set {role}_split too.")
    shares = [held for held in (source.val_split, source.test_split) if isinstance(held, Fraction)]
    if sum(shares) >= 1 and source.split is not None:
        options.fail("test_split", "and val_split leave no rows to train on. Lower them.")
    if source.split is None:
        keys = "fraction", "max_samples", "weight", "exclude", "train_transform"
        given = [key for key in keys if getattr(source, key)] + ["partition_weights", "row_weights"]
        options.refuse(given, "conflicts with split: null, which is never trained on. Remove it.")
