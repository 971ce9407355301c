"""The three ways to read a source, and the one table of what each does not support.

The errors and the table in docs/large-data.md both come from `FEATURES`. Whatever has no row there
works in all three ways. A row needs a reason in the data, such as that a stream has no length.

>>> print(SLICES.error(Reading.STREAMED, "split: 'train[:80%]'"))  # doctest: +ELLIPSIS
split: 'train[:80%]' needs random access and a length, which a stream has not. Name whole ...
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum
from fractions import Fraction
from typing import TYPE_CHECKING, Any, NamedTuple

from lightning_sampling.config.batch_rules import ROW
from lightning_sampling.config.conditions import FILE_COLUMN, Condition
from lightning_sampling.config.source import SourceConfig
from lightning_sampling.errors import SamplingError, short_repr

if TYPE_CHECKING:
    from lightning_sampling.config.module import Config


class Reading(Enum):
    """A way to read a source. A dataset with random access counts as cached."""

    CACHED = "cached"
    STREAMED = "streamed"
    ON_DEMAND = "on demand"


class Refusal(NamedTuple):
    """Why a feature cannot work, and what to do about it."""

    reason: str
    """The rest of a sentence whose subject is the feature. `{source}` stands for the source."""
    fix: str


FindUse = Callable[[SourceConfig, "Config"], str | None]
"""A function that returns the config path and value that ask for a feature, if any do."""


@dataclass(frozen=True)
class Feature:
    """One row of the table: something that a user may ask for, and the ways that refuse it."""

    label: str
    refusals: Mapping[Reading, Refusal]
    find_use: FindUse | None = None
    """None where only the data shows that the feature is used. Its reader then raises `error`."""

    def error(self, reading: Reading, subject: str, source: str = "the source") -> SamplingError:
        """Return the error for a use of this feature. `subject` names the option or the file."""
        reason, fix = self.refusals[reading]
        return SamplingError(f"{subject} {reason.format(source=source)}. {fix}")


def check_reading(source: SourceConfig, config: "Config", *, is_stream: bool) -> None:
    """Raise if the config asks for something that the source's way of reading does not support.

    The constructor calls this where it can tell whether the source is a stream. For a `_target_`
    or a mapping of splits, that is known only at setup.
    """
    if source.on_demand:
        reading = Reading.ON_DEMAND
    elif is_stream:
        reading = Reading.STREAMED
    else:
        reading = Reading.CACHED
    if source.streaming not in (None, is_stream):
        problem = (
            "cannot hold for an iterable dataset"
            if is_stream
            else "needs a path or an iterable dataset"
        )
        raise SamplingError(f"{source.where}.streaming: {source.streaming} {problem}. Remove it.")
    for feature in FEATURES:
        if reading in feature.refusals and feature.find_use:
            if subject := feature.find_use(source, config):
                raise feature.error(reading, subject, source.where)


def markdown_table() -> str:
    """Return the table as the docs show it."""
    lines = [["with", *(reading.value for reading in Reading)], ["---"] * (1 + len(Reading))]
    for feature in FEATURES:
        cells = [feature.label]
        for reading in Reading:
            cells.append("No" if reading in feature.refusals else "Yes")
        lines.append(cells)
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def _any_of(*keys: str, when: Callable[[Any], bool] = lambda value: True) -> FindUse:
    """Return a function that finds the first of these options whose value is set and fits."""

    def find_use(source: SourceConfig, config: "Config") -> str | None:
        for key in keys:
            value = getattr(source, key)
            if value is not None and when(value):
                if isinstance(value, Fraction):
                    value = float(value)
                elif isinstance(value, tuple):
                    value = list(value)
                return f"{source.where}.{key}: {short_repr(value)}"
        return None

    return find_use


def _bucketing(source: SourceConfig, config: "Config") -> str | None:
    # A stream that is only evaluated is read at setup, so its lengths are known.
    return "bucketing:" if config.bucketing and not source.is_off else None


def _batch_rule(source: SourceConfig, config: "Config") -> str | None:
    return f"{config.batch_rule}:" if config.batch_rule and not source.is_off else None


def _class_batches(source: SourceConfig, config: "Config") -> str | None:
    return _batch_rule(source, config) if config.class_batches else None


def _weights_or_values_after_map(source: SourceConfig, config: "Config") -> str | None:
    if not source.map:
        return None
    if set(config.distinct_by or ()) - {ROW, FILE_COLUMN}:
        return _batch_rule(source, config)
    return _any_of("row_weights", when=lambda value: isinstance(value, str | int))(source, config)


def _first_rows_of_shards(source: SourceConfig, config: "Config") -> str | None:
    if not source.self_sharding:
        return None
    counts = _any_of("limit", "val_split", "test_split", when=lambda value: isinstance(value, int))
    return counts(source, config) or _any_of("exclude")(source, config)


def _length_under_packing(source: SourceConfig, config: "Config") -> str | None:
    if not config.is_packed([source]) or source.split is None:
        return None
    return _any_of("fraction", "num_rows", when=bool)(source, config)


def _documents_without_concat(source: SourceConfig, config: "Config") -> str | None:
    lm = config.lm_of(source)
    if lm and lm.packing == "concat" and lm.overflow in (None, "split"):
        return None
    return _documents(source)


def _documents_in_batches(source: SourceConfig, config: "Config") -> str | None:
    return _documents(source) if source.map and source.batched else None


def _column_after_map(source: SourceConfig, config: "Config") -> str | None:
    if not source.map:
        return None
    options = "hold_out_by", "stratify_by", "partition_by"
    return _any_of(*options, when=lambda column: bool(column != FILE_COLUMN))(source, config)


def _condition_after_map(source: SourceConfig, config: "Config") -> str | None:
    return _condition_on_column(source, config) if source.map else None


_condition_on_column = _any_of(
    "val_split",
    "test_split",
    when=lambda value: isinstance(value, Condition) and value.by != FILE_COLUMN,
)


def _documents(source: SourceConfig) -> str | None:
    return f"{source.where}.load.documents: True" if source.load.get("documents") is True else None


_NOT_IN_ADVANCE = {
    Reading.STREAMED: Refusal(
        "needs a pass over all rows, which a stream does not make in advance",
        "Remove streaming: true, or make a source of each part with filter.",
    )
}
_NO_STREAMED_CONDITION = {
    Reading.STREAMED: Refusal(
        "needs a pass over all rows, which a stream does not make in advance",
        "Remove streaming: true, or store those rows in files of their own.",
    )
}
_NOT_MAPPED_IN_ADVANCE = {
    Reading.ON_DEMAND: Refusal(
        "needs what map makes of every row, and on_demand maps only the rows that it draws",
        "Store the column in the files, and use transform in place of map.",
    )
}
_NO_LENGTHS = {
    Reading.STREAMED: Refusal(
        "needs the length of each row in advance, and {source} is a stream",
        "Remove its streaming: true, or for language models use lm.packing: best_fit, which works "
        "on a stream.",
    )
}
_OR_CACHE = "Or remove on_demand, and fill the cache with the prepare command."
_NO_TOKEN_STREAMS = Refusal(
    "only applies to token files, which are not streamed", "Remove streaming: true."
)
_ONLY_STREAMS = dict.fromkeys(
    (Reading.CACHED, Reading.ON_DEMAND),
    Refusal("only applies to a stream", "Remove it, or set streaming: true on a path."),
)

FORMATS_WITHOUT_BLOCKS = Feature(
    "A format other than Parquet and token files, or a saved dataset",
    {
        Reading.ON_DEMAND: Refusal(
            "has no index that says where its blocks lie, as Parquet and token files have",
            "Use streaming: true in place of on_demand, or remove on_demand. A small split can be "
            "a source of its own.",
        )
    },
)
WHOLE_FILE_ACCESS = Feature(
    "A compressed file, or one whose server gives no size or no ranges",
    {
        Reading.ON_DEMAND: Refusal(
            "can only be read from its start, so no block can be fetched from it",
            "Remove on_demand, or store the file uncompressed on a server that sends ranges.",
        )
    },
)
TOKEN_FILES = Feature(
    "A token file",
    {
        Reading.STREAMED: Refusal(
            "is one array with random access, and no sequence of rows to parse",
            "Remove streaming: true, or use on_demand: true in its place.",
        )
    },
)
SLICES = Feature(
    "A slice, such as `train[:80%]`",
    {
        Reading.STREAMED: Refusal(
            "needs random access and a length, which a stream has not",
            "Name whole splits, and take their first rows with limit or a whole number in "
            "val_split.",
        )
    },
)
EXCLUDE_IN_HUB_SLICE = Feature(
    "`exclude` with a Hub name and a slice that skips rows",
    {
        **SLICES.refusals,
        Reading.ON_DEMAND: Refusal(
            "is ambiguous, since datasets numbers a slice's rows from 0 and the files do not",
            "Name the files, as in hf://datasets/lab/corpus/data/*.parquet, and number the rows "
            "of the whole split.",
        ),
    },
)
SELF_SHARDED_SPLITS = Feature(
    "`self_sharding` with `limit`, `exclude`, held-out rows or `a+b`",
    {
        **_ONLY_STREAMS,
        Reading.STREAMED: Refusal(
            "needs the whole stream, and under self_sharding each reader sees only its share",
            "Do that inside the dataset, or make the evaluated rows a source with split: null.",
        ),
    },
    _first_rows_of_shards,
)
PACKING = Feature(
    "`lm.packing`, unless each row has `max_length` ids",
    {
        Reading.ON_DEMAND: Refusal(
            "needs the length of each row, and on_demand never reads all rows of {source}",
            "Use streaming: true, which packs as it goes, or token files, or rows of exactly "
            f"lm.max_length input_ids. {_OR_CACHE}",
        )
    },
)
RESIZING_OVERFLOW = Feature(
    "`lm.overflow: split` or `drop`, unless each row has `max_length` ids",
    {
        Reading.ON_DEMAND: Refusal(
            "needs all rows of {source} to count the samples, and would change their number",
            f"Use truncate or error. {_OR_CACHE}",
        )
    },
)
LENGTHS_OF_WHOLE_ROWS = Feature(
    "`bucketing` by tokens or a function, or after `map`",
    {
        **_NO_LENGTHS,
        Reading.ON_DEMAND: Refusal(
            "needs every whole row of {source}, and on_demand reads at most one column in advance",
            "Store the lengths in a column and name it in bucketing.by, or remove on_demand.",
        ),
    },
)

ROW_WEIGHTS = Feature(
    "`row_weights`, `reweight_rows`",
    {
        Reading.STREAMED: Refusal(
            "needs random access, which a stream has not",
            "Remove streaming: true, or make sources of the rows that are to weigh more.",
        )
    },
    lambda source, config: None if source.row_weights is None else f"{source.where}.row_weights:",
)
_NO_VALUES = {
    Reading.STREAMED: Refusal(
        "needs the values of each row in advance, and {source} is a stream",
        "Remove its streaming: true.",
    )
}

FEATURES = (
    Feature(
        "`dataset`",
        {
            Reading.ON_DEMAND: Refusal(
                "has no blocks to fetch", "Remove on_demand, or give a path."
            ),
        },
        _any_of("dataset"),
    ),
    FORMATS_WITHOUT_BLOCKS,
    WHOLE_FILE_ACCESS,
    TOKEN_FILES,
    Feature(
        "`num_rows`, `shuffle_buffer`, `self_sharding`",
        _ONLY_STREAMS,
        _any_of("num_rows", "shuffle_buffer", "self_sharding"),
    ),
    SELF_SHARDED_SPLITS,
    Feature(
        "`shuffle_blocks`",
        dict.fromkeys(
            (Reading.CACHED, Reading.STREAMED),
            Refusal("only applies to on_demand: true", "Remove it."),
        ),
        _any_of("shuffle_blocks"),
    ),
    Feature(
        "`num_proc`",
        dict.fromkeys(
            (Reading.STREAMED, Reading.ON_DEMAND),
            Refusal("only applies to rows that are prepared in advance", "Use num_workers."),
        ),
        _any_of("num_proc"),
    ),
    Feature(
        "`filter`",
        {
            Reading.ON_DEMAND: Refusal(
                "needs a pass over all rows, which on_demand never makes",
                "Filter the files beforehand, list the rows in exclude, or use streaming: true in "
                "its place.",
            )
        },
        _any_of("filter"),
    ),
    Feature(
        "`hold_out_by`, `stratify_by`, `partition_by`",
        _NOT_IN_ADVANCE,
        _any_of("hold_out_by", "stratify_by", "partition_by"),
    ),
    Feature(
        "One of those three after `map`",
        _NOT_IN_ADVANCE | _NOT_MAPPED_IN_ADVANCE,
        _column_after_map,
    ),
    Feature(
        "A condition in `val_split` or `test_split`, unless it is on `__file__`",
        _NO_STREAMED_CONDITION,
        _condition_on_column,
    ),
    Feature(
        "Such a condition after `map`",
        _NO_STREAMED_CONDITION | _NOT_MAPPED_IN_ADVANCE,
        _condition_after_map,
    ),
    Feature(
        "`folds`",
        {
            Reading.STREAMED: Refusal(
                "needs a pass over all rows, which a stream does not make in advance",
                "Remove streaming: true, or give each fold files of its own.",
            )
        },
        _any_of("folds"),
    ),
    Feature(
        "A share in `val_split` or `test_split`",
        {
            Reading.STREAMED: Refusal(
                "is a share of a length that is known only after a pass over all rows",
                "Give a whole number, to hold out the stream's first rows, or the name of a split.",
            )
        },
        _any_of("val_split", "test_split", when=lambda value: isinstance(value, Fraction)),
    ),
    SLICES,
    Feature(
        "`resample: random` or `never`",
        {
            Reading.STREAMED: Refusal(
                "needs random access, and a stream goes on where it stopped",
                "Remove it; for the same rows in every epoch, use limit.",
            )
        },
        _any_of("resample", when=lambda value: bool(value != "rotate")),
    ),
    EXCLUDE_IN_HUB_SLICE,
    Feature("`bucketing` by a column", _NO_LENGTHS, _bucketing),
    LENGTHS_OF_WHOLE_ROWS,
    ROW_WEIGHTS,
    Feature("`distinct_by`", _NO_VALUES, _batch_rule),
    Feature(
        "A column in `row_weights` or `distinct_by`, after `map`",
        _NOT_IN_ADVANCE | _NOT_MAPPED_IN_ADVANCE,
        _weights_or_values_after_map,
    ),
    Feature(
        "`class_batches`",
        {
            **_NO_VALUES,
            Reading.ON_DEMAND: Refusal(
                "takes a class's rows from all over {source}, and so needs all blocks at once",
                "Remove its on_demand.",
            ),
        },
        _class_batches,
    ),
    PACKING,
    RESIZING_OVERFLOW,
    Feature(
        "`fraction` or `num_rows` with `lm.packing`",
        {
            Reading.STREAMED: Refusal(
                "counts documents, but how many sequences a stream makes is not known",
                "Use max_samples, or a weight and epoch_size.",
            )
        },
        _length_under_packing,
    ),
    Feature(
        "`load.documents`, unless packed with `concat` and split",
        {
            Reading.STREAMED: _NO_TOKEN_STREAMS,
            Reading.ON_DEMAND: Refusal(
                "needs the length of each document, and on_demand never lists the documents",
                "Set lm.packing: concat and leave out lm.overflow, or remove on_demand.",
            ),
        },
        _documents_without_concat,
    ),
    Feature(
        "`load.documents` with a batched `map`",
        {
            Reading.STREAMED: _NO_TOKEN_STREAMS,
            Reading.ON_DEMAND: Refusal(
                "needs the documents' numbers to form batches, and on_demand never lists them",
                f"Remove batched. {_OR_CACHE}",
            ),
        },
        _documents_in_batches,
    ),
)
