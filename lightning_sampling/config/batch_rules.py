"""The options that set a rule for what a batch holds: `distinct_by` and `class_batches`."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from lightning_sampling.config.conditions import read_column
from lightning_sampling.config.options import Options, option, option_names
from lightning_sampling.errors import SamplingError

if TYPE_CHECKING:
    from lightning_sampling.config.module import Config

ROW = "row"
"""In `distinct_by`, this stands for the row itself."""


@dataclass(frozen=True, kw_only=True)
class ClassBatchesConfig:
    """The column that holds a row's class, and the rows of each class in a batch."""

    by: str | int = option(read_column)
    rows: int = option(Options.whole, least=1)


def read_distinct_by(options: Options, key: str) -> tuple[str | int, ...]:
    """Read one column, or a list of them."""
    given = options.get(key)
    columns = tuple(given) if isinstance(given, list | tuple) else (given,)
    if not columns or any(type(column) not in (str, int) or column == "" for column in columns):
        options.fail(key, "names no columns. Write it as [anchor, positive], or as row.")
    return tuple(dict.fromkeys(columns))


def read_class_batches(module: Options, key: str) -> ClassBatchesConfig:
    hints = {"m": "Use rows.", "classes": "Their number is batch_size / rows."}
    options = Options(module.get(key), key, option_names(ClassBatchesConfig), hints)
    if "by" not in options or "rows" not in options:
        module.fail(key, "needs both by and rows. Write it as {by: label, rows: 4}.")
    return options.read(ClassBatchesConfig)


def check_batch_rules(config: "Config", options: Options) -> None:
    """Raise if another option keeps the batches from following their rule."""
    if not (rule := config.batch_rule):
        return
    trained = [source for source in config.sources.values() if not source.is_off]
    if config.batching == "quota":
        options.fail(rule, "cannot arrange batches whose rows are set by quota. Keep one.")
    if config.is_packed(trained):
        options.fail(rule, "needs one row in each sample. Set lm.packing: none.")
    if config.class_batches:
        options.refuse(
            filter(options.get, ("bucketing", "distinct_by")),
            "conflicts with class_batches, which chooses each batch's rows. Keep one.",
        )
        sizes = {stage.where: stage.batch_size for stage in config.stages_with_batch_size}
        sizes |= {source.where: source.batch_size for source in trained}
        for where, size in sizes.items():
            check_class_rows(f"{where}.batch_size", size or 0, config)
        if config.uses_batch_size:
            check_class_rows("batch_size", config.batch_size, config)
        return
    for source in (source for source in trained if source.max_bad_rows):
        raise SamplingError(
            f"{source.where}.max_bad_rows: {source.max_bad_rows} conflicts with distinct_by, since "
            "two ranks could replace their bad rows by the same one. List those rows in exclude, "
            "or drop them with filter."
        )


def check_class_rows(where: str, batch_size: int, config: "Config") -> None:
    """Raise unless a batch size has room for a whole number of classes."""
    assert config.class_batches is not None
    each = config.class_batches.rows * config.repeat_each
    if batch_size % each:
        raise SamplingError(
            f"{where}: {batch_size} is no multiple of {each}, the rows that class_batches takes of "
            f"each class. Use {(batch_size // each + 1) * each}."
        )
