"""Find where a split's class labels end up in its samples, and in what form.

A split that declares its classes, by a `ClassLabel` or by torchvision's `class_to_idx`, has a name
for each number. Any other split may have labels as text, or as numbers with no names.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from lightning_sampling.cache.failures import BadRow
from lightning_sampling.errors import SamplingError
from lightning_sampling.mixture.used_split import UsedSplit
from lightning_sampling.sources.classes import Column, Renumbering, find_label_columns, iter_labels
from lightning_sampling.sources.digests import summarize_result
from lightning_sampling.sources.fields import as_mapping
from lightning_sampling.sources.in_memory import copy_row
from lightning_sampling.sources.randomness import fork_generators
from lightning_sampling.sources.reading import read_one_by_one
from lightning_sampling.sources.selection import evenly_spaced

_PROBED_ROWS = 8
_PROBED_CLASSES = 128


class DeclaredLabels(NamedTuple):
    """One column of numbers whose classes have names, in one split."""

    use: UsedSplit
    names: list[str]
    loaded: Column
    """Where the labels are in a row as loaded."""
    column: Column
    """Where they are in a sample, after `map`, `transform` and `fields`."""
    roles: list[str]
    """The roles whose samples have that column."""
    results: Mapping[int, Any] | None = None
    """What the user's functions return for each class number, if the number is not in that."""


def locate_labels(
    use: UsedSplit, loaded: Column, names: list[str], must_trace: bool
) -> list[DeclaredLabels]:
    """Return the places in a split's samples where the labels of a loaded column end up.

    Only with `must_trace` are the user's functions run, to see what they do with the labels.
    """
    roles, picked = list(use.sources), sorted(_after_fields(use, loaded), key=str)
    if _is_stacked(use, loaded):
        return [DeclaredLabels(use, names, loaded, (*picked, loaded)[0], roles, {})]
    if not (must_trace and _runs_user_code(use)):
        return [DeclaredLabels(use, names, loaded, column, roles) for column in picked]
    roles_by_column, hidden = dict[Column, list[str]](), []
    for role in roles:
        samples = _try_classes(use, role, loaded, len(names))
        found = [find_label_columns(sample, number) for number, sample in samples.items()]
        if len(names) < 2:
            # With one class, any column of zeros would pass.
            found.append(set(picked))
        columns = set.intersection(*found) if samples else set()
        for column in sorted(columns, key=str):
            roles_by_column.setdefault(column, []).append(role)
        if not columns and _depends_on_class(samples):
            hidden.append(DeclaredLabels(use, names, loaded, (*picked, loaded)[0], [role], samples))
    return [DeclaredLabels(use, names, loaded, *pair) for pair in roles_by_column.items()] + hidden


def map_keeps_labels(labels: DeclaredLabels) -> bool:
    """Return whether the labels are still where they were loaded when a transform gets the row."""
    samples = _try_classes(labels.use, None, labels.loaded, len(labels.names))
    found = (find_label_columns(sample, number) for number, sample in samples.items())
    return bool(samples) and all(labels.loaded in columns for columns in found)


def peek_samples(use: UsedSplit) -> list[Any]:
    """Return a few samples of each role of a split, without those that fail."""
    samples = []
    for sources in use.sources.values():
        source = next((each for each in sources if each.size != 0), None)
        if source is None or use.source.self_sharding:
            continue
        # A broken row is reported, with its number, if and when it is really used.
        with fork_generators(0), suppress(Exception):
            for value, _ in read_one_by_one(source, min(source.size or _PROBED_ROWS, _PROBED_ROWS)):
                if type(value) is not BadRow:
                    samples.append(source.postprocess(copy_row(value)))
    return samples


def list_cells(sample: Any) -> list[tuple[Column, Any]]:
    """Return the columns of a sample with their values."""
    cells = enumerate(sample) if type(sample) is tuple else (as_mapping(sample) or {}).items()
    return [((key,), value) for key, value in cells]


def read_text_labels(use: UsedSplit, column: Column) -> list[str] | None:
    """Return all the texts in a column of a split's samples, or None if setup cannot know them."""
    source, rows = use.source, getattr(use, "all_rows", None) or next(iter(use.rows.values()), None)
    is_streamed = "train" in use.sources and use.split.size is None
    has_transforms = any(use.builder.postprocesses[role].transforms for role in use.sources)
    if rows is None or is_streamed or has_transforms or (source.on_demand and source.map):
        return None
    name = dotted(column) if not source.fields else source.fields[str(column[0])]
    if isinstance(name, tuple):
        return None
    with suppress(SamplingError):
        texts = use.read_column(rows, "classes", name, _WithoutNulls()).texts
        return sorted(filter(None, texts))
    return None


def dotted(column: Column) -> str:
    return ".".join(map(str, column))


class _WithoutNulls:
    """Lets a column have rows without a label. Its `repr` is part of a cache key."""

    def __call__(self, text: str | None) -> str:
        return text or ""

    def __repr__(self) -> str:
        return "without nulls"


def _runs_user_code(use: UsedSplit) -> bool:
    source = use.source
    functions = source.map, source.transform, source.train_transform, source.eval_transform
    return any(functions) or use.split.is_custom


def _after_fields(use: UsedSplit, column: Column) -> set[Column]:
    """Return where `fields` puts a column, if the functions before it leave the column alone."""
    if not (fields := use.source.fields):
        return {column}
    return {(key,) for key, picked in fields.items() if str(picked) == dotted(column)}


def _is_stacked(use: UsedSplit, column: Column) -> bool:
    """Return whether `fields` stacks a column into a vector with others."""
    stacks = (given for given in (use.source.fields or {}).values() if type(given) is tuple)
    return any(dotted(column) in map(str, stack) for stack in stacks)


def _try_classes(use: UsedSplit, role: str | None, column: Column, count: int) -> dict[int, Any]:
    """Give one row each of some classes in turn, and return its sample by the class's number.

    The row goes through `map`, and with a role through its transforms and `fields` too. There are
    no samples if that fails.
    """
    # A broken row is reported, with its number, if and when it is really used.
    with suppress(Exception):
        with fork_generators(0):
            rows = use.split.sample_rows(_PROBED_ROWS)
        row = next(r for r in rows if any(n in range(count) for n in iter_labels(r, column)))
        samples = {}
        for number in evenly_spaced(count, _PROBED_CLASSES).tolist():
            labelled = Renumbering(column, dict.fromkeys(range(count), number))(copy_row(row))
            with fork_generators(0):
                sample = use.builder.pipeline.map_alone(labelled)
                if role:
                    postprocess = use.builder.postprocesses[role]
                    sample = postprocess.generators.call(0, postprocess, sample)
            samples[number] = sample
        return samples
    return {}


def _depends_on_class(samples: Mapping[int, Any]) -> bool:
    """Return whether some number in the samples varies with the class, or there is no telling."""
    summaries = {repr(summarize_result(sample, with_text=False)) for sample in samples.values()}
    return len(summaries) > 1 or len(samples) < 2
