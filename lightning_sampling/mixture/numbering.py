"""Give a class the same number in all splits and sources, going by its name.

Under one key of the batch, the splits that have a class in common form a group. The first split
that is trained on keeps its numbers, and new names follow. So if training has `[cat, dog]` and
validation has `[bird, cat]`, validation's 0 becomes 2 and its 1 becomes 0.
"""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import pyarrow as pa

from lightning_sampling.cache.entries import cached_value
from lightning_sampling.cache.stored import features_of
from lightning_sampling.errors import SamplingError, join_names, warn
from lightning_sampling.files.data_file import DataFile
from lightning_sampling.files.features import class_mismatch_error, read_features
from lightning_sampling.files.formats import format_of
from lightning_sampling.files.identity import files_identity
from lightning_sampling.mixture.held_out import evenly_spaced
from lightning_sampling.mixture.roles import UsedSplit
from lightning_sampling.sources.classes import (
    Classes,
    Column,
    Renumbering,
    classes_in_features,
    find_label_columns,
    iter_labels,
)
from lightning_sampling.sources.in_memory import copy_row
from lightning_sampling.sources.randomness import fork_generators

_PROBED_ROWS = 8
_PROBED_CLASSES = 128


class _Labels(NamedTuple):
    """One column of class labels in one split."""

    use: UsedSplit
    column: Column
    """Where the labels are in a sample, after `map`, `transform` and `fields`."""
    names: list[str]
    roles: list[str]
    """The roles whose samples have that column."""


class ClassNumbering:
    """The classes' numbers in a batch. Creating it makes the sources renumber their labels."""

    def __init__(self, uses: Iterable[UsedSplit]) -> None:
        self.notes: list[str] = []
        self._names: dict[tuple[str, str], list[str]] = {}
        """The names of the classes, by source and batch key."""
        training_first = sorted(uses, key=lambda use: "train" not in use.sources)
        declared = [(use, *pair) for use in training_first for pair in use.split.classes().items()]
        name_lists = {tuple(names) for _, _, names in declared}
        by_key = defaultdict(list)
        for use, column, names in declared:
            conflicts = any(
                list(other) != names and set(other) & set(names) for other in name_lists
            )
            for labels in self._locate_labels(use, column, names, conflicts):
                by_key[_dotted(labels.column)].append(labels)
        for key, all_labels in by_key.items():
            groups = _group_by_common_names(all_labels)
            for group in groups:
                self._renumber(key, group)
            if len(groups) > 1:
                self.notes.append(
                    f"Under {key}, {join_names(group[0].use for group in groups)} have no class "
                    "name in common and keep their own numbers, so one number means different "
                    "classes."
                )

    def names(self, source: str | None, key: str | None) -> list[str]:
        """Return the classes' names by number. Source and key may be None if one list fits."""
        matches = {
            (of_source, of_key): names
            for (of_source, of_key), names in self._names.items()
            if source in (None, of_source) and key in (None, of_key)
        }
        if len(set(map(tuple, matches.values()))) != 1:
            known = join_names(f"{key} of {name}" for name, key in matches or self._names)
            raise SamplingError(
                f"class_names: source={source!r} and column={key!r} fit "
                f"{'several lists of' if matches else 'no'} classes. Name a source and a column; "
                f"those with classes are: {known}."
            )
        return list(next(iter(matches.values())))

    def _locate_labels(
        self, use: UsedSplit, column: Column, names: list[str], conflicts: bool
    ) -> list[_Labels]:
        """Return the places in a split's samples where the labels of a loaded column end up.

        `conflicts` says that another split numbers some of these classes differently. Only then are
        the user's functions run, to see where they put the labels.
        """
        must_trace = conflicts and _runs_user_code(use)
        by_role = {
            role: _trace_labels(use, role, column, names)
            if must_trace
            else _after_fields(use, column)
            for role in use.sources
        }
        # All roles are renumbered or none, or training and evaluation would not agree.
        columns = set[Column]().union(*by_role.values()) if all(by_role.values()) else set()
        if must_trace and not columns:
            self._warn(
                f"{use} numbers its classes unlike others, and is left so, since its map or "
                f"transform does not pass on the numbers in {column[-1]}. Check that they agree."
            )
        if conflicts and _is_stacked(use, column):
            self._warn(
                f"{use} numbers its classes unlike others, and fields stacks its own numbers "
                f"of {column[-1]}. Give that column a key of its own, or check that they agree."
            )
        return [
            _Labels(use, found, names, [role for role in by_role if found in by_role[role]])
            for found in sorted(columns, key=str)
        ]

    def _renumber(self, key: str, group: list[_Labels]) -> None:
        """Make all splits of a group use the first one's numbers, with new classes after those."""
        shared = list(group[0].names)
        number_of = {name: number for number, name in enumerate(shared)}
        for labels in group[1:]:
            for name in labels.names:
                if name not in number_of:
                    number_of[name] = len(shared)
                    shared.append(name)
        renumbered = []
        for labels in group:
            if labels.names != shared[: len(labels.names)]:
                renumbering = Renumbering(labels.column, [number_of[n] for n in labels.names])
                for role in labels.roles:
                    for source in labels.use.sources[role]:
                        renumberings = (*source.postprocess.renumberings, renumbering)
                        source.postprocess = replace(source.postprocess, renumberings=renumberings)
                renumbered.append(labels.use)
            self._names.setdefault((labels.use.builder.source.name, key), shared)
        if any(labels.names != shared for labels in group):
            self.notes.append(
                f"Under {key}, {join_names(labels.use for labels in group)} share one numbering of "
                f"{len(shared):,} classes by name: {join_names(shared, 8)}. Renumbered: "
                f"{join_names(renumbered)}."
            )

    def _warn(self, message: str) -> None:
        self.notes.append(message)
        warn(message)


def classes_in_files(files: list[DataFile], cached_schema: pa.Schema | None = None) -> Classes:
    """Return the classes that Parquet or Arrow files declare, and raise if the files disagree.

    `cached_schema` is that of the files' rows in the cache, if they have been converted.
    """
    tables = [file for file in files if format_of(file) in ("parquet", "arrow")]
    if not tables:
        return {}
    is_local = tables[0].url is None
    # Converted local files are cheap to open again. Of others, the first must declare classes
    # for the rest to be opened.
    checks_every_file = is_local and cached_schema is not None and len(tables) > 1

    def read_all() -> Classes:
        first, classes = None, Classes()
        for file in tables:
            declared = classes_in_features(read_features(file))
            if declared and first is None:
                first, classes = file, declared
            elif declared and first and declared != classes:
                raise class_mismatch_error(file, first)
            elif not (classes or checks_every_file):
                break
        return classes

    # Most files name no classes, and that shows without a request or an entry in the cache.
    if not checks_every_file and (is_local or cached_schema is not None):
        features = read_features(tables[0]) if cached_schema is None else features_of(cached_schema)
        classes = classes_in_features(features)
        if not classes or len(tables) == 1:
            return classes
    return cached_value(files[0].where, "classes", files_identity(files), read_all)


def _group_by_common_names(all_labels: list[_Labels]) -> list[list[_Labels]]:
    """Group the columns that share a class name, directly or through others, in order."""
    groups: list[tuple[set[str], list[int]]] = []
    for index, labels in enumerate(all_labels):
        names, members, others = set(labels.names), [index], []
        for group_names, group_members in groups:
            if group_names.isdisjoint(labels.names):
                others.append((group_names, group_members))
            else:
                names |= group_names
                members += group_members
        groups = [*others, (names, sorted(members))]
    in_order = sorted(members for _, members in groups)
    return [[all_labels[index] for index in members] for members in in_order]


def _dotted(column: Column) -> str:
    return ".".join(map(str, column))


def _runs_user_code(use: UsedSplit) -> bool:
    source = use.builder.source
    functions = source.map, source.transform, source.train_transform, source.eval_transform
    return any(functions) or use.split.is_custom


def _after_fields(use: UsedSplit, column: Column) -> set[Column]:
    """Return where `fields` puts a column, if the functions before it leave the column alone."""
    fields = use.builder.source.fields
    if not fields:
        return {column}
    return {(key,) for key, picked in fields.items() if str(picked) == _dotted(column)}


def _is_stacked(use: UsedSplit, column: Column) -> bool:
    """Return whether `fields` stacks a column into a vector with others."""
    stacks = (given for given in (use.builder.source.fields or {}).values() if type(given) is tuple)
    return any(_dotted(column) in map(str, stack) for stack in stacks)


def _trace_labels(use: UsedSplit, role: str, column: Column, names: list[str]) -> set[Column]:
    """Return the places in a sample that still hold a column's label after the user's functions.

    One row is given each class in turn and sent through `map`, `transform` and `fields`. A place
    counts if it holds that class's number every time.
    """
    postprocess = use.builder.postprocesses[role]
    # A broken row is reported, with its number, if and when it is really used.
    with fork_generators(0), suppress(Exception):
        rows = use.split.sample_rows(_PROBED_ROWS)
        row = next(r for r in rows if any(n in range(len(names)) for n in iter_labels(r, column)))
        found = []
        for number in evenly_spaced(len(names), _PROBED_CLASSES).tolist():
            labelled = Renumbering(column, [number] * len(names))(copy_row(row))
            sample = postprocess(use.builder.pipeline.map_alone(labelled))
            found.append(find_label_columns(sample, number))
        if len(names) < 2:
            # With one class, any column of zeros would pass.
            found.append(_after_fields(use, column))
        return set.intersection(*found)
    return set()
