"""One numbering by name for the classes that several splits or sources share."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import pyarrow as pa

from lightning_sampling.errors import SamplingError, listing, warn
from lightning_sampling.files.data_file import DataFile
from lightning_sampling.files.features import file_features, unlike_classes
from lightning_sampling.files.formats import format_of
from lightning_sampling.files.identity import files_identity
from lightning_sampling.mixture.carving import Use
from lightning_sampling.mixture.held_out import spread
from lightning_sampling.sources.classes import (
    Classes,
    Column,
    Renumbering,
    columns_of,
    declared_in,
    labels_in,
)
from lightning_sampling.sources.kept import copied
from lightning_sampling.sources.randomness import borrowed
from lightning_sampling.storage.cache import remembered
from lightning_sampling.storage.stored import features_of

_PROBED_ROWS, _PROBED_CLASSES = 8, 128


class _Labels(NamedTuple):
    use: Use
    column: Column
    """In a finished sample."""
    names: list[str]
    roles: list[str]
    """Those whose samples have that column."""

    @property
    def key(self) -> str:
        return ".".join(map(str, self.column))


class Numbering:
    """Making it renumbers the sources' samples. Under one key of the batch, splits that have a
    class in common form a group. The first that is trained on keeps its numbers; new names follow.
    """

    def __init__(self, uses: Iterable[Use]) -> None:
        self.notes: list[str] = []
        self._names: dict[tuple[str, str], list[str]] = {}
        by_key = defaultdict(list)
        ordered = sorted(uses, key=lambda use: "train" not in use.sources)
        declared = [(use, *pair) for use in ordered for pair in use.split.classes().items()]
        lists = {tuple(names) for *_, names in declared}
        for use, column, names in declared:
            is_disputed = any(list(other) != names and set(other) & set(names) for other in lists)
            by_role = {
                role: _followed(use, role, column, names) if is_disputed else _picked(use, column)
                for role in use.sources
            }
            # All or none, or training and evaluation would differ in their numbers.
            columns = set[Column]().union(*by_role.values()) if all(by_role.values()) else set()
            if not columns and is_disputed and _has_functions(use):
                self.notes.append(
                    f"{use} numbers its classes unlike others, and is left so, since its map or "
                    f"transform does not pass on the numbers in {column[-1]}. Check that they "
                    "agree."
                )
                warn(self.notes[-1])
            if is_disputed and _is_stacked(use, column):
                self.notes.append(
                    f"{use} numbers its classes unlike others, and fields stacks its own numbers "
                    f"of {column[-1]}. Give that column a key of its own, or check that they agree."
                )
                warn(self.notes[-1])
            for each in sorted(columns, key=str):
                labels = _Labels(use, each, names, [r for r in by_role if each in by_role[r]])
                by_key[labels.key].append(labels)
        for key, having in by_key.items():
            groups = _groups(having)
            for group in groups:
                self._number(key, group)
            if len(groups) > 1:
                self.notes.append(
                    f"Under {key}, {listing(group[0].use for group in groups)} have no class name "
                    "in common and keep their own numbers, so one number means different classes."
                )

    def names(self, source: str | None, key: str | None) -> list[str]:
        fitting = {
            place: names
            for place, names in self._names.items()
            if source in (None, place[0]) and key in (None, place[1])
        }
        if len(set(map(tuple, fitting.values()))) != 1:
            known = listing(f"{key} of {name}" for name, key in fitting or self._names)
            raise SamplingError(
                f"class_names: source={source!r} and column={key!r} fit "
                f"{'several lists of' if fitting else 'no'} classes. Name a source and a column; "
                f"those with classes are: {known}."
            )
        return list(next(iter(fitting.values())))

    def _number(self, key: str, group: list[_Labels]) -> None:
        shared = list(group[0].names)
        number_of = {name: number for number, name in enumerate(shared)}
        renumbered = []
        for labels in group[1:]:
            for name in labels.names:
                if number_of.setdefault(name, len(shared)) == len(shared):
                    shared.append(name)
        for labels in group:
            if labels.names != shared[: len(labels.names)]:
                renumbering = Renumbering(labels.column, [number_of[n] for n in labels.names])
                for source in chain.from_iterable(labels.use.sources[r] for r in labels.roles):
                    renumberings = (*source.finish.renumberings, renumbering)
                    source.finish = replace(source.finish, renumberings=renumberings)
                renumbered.append(labels.use)
            self._names.setdefault((labels.use.recipe.source.name, key), shared)
        if any(labels.names != shared for labels in group):
            self.notes.append(
                f"Under {key}, {listing(labels.use for labels in group)} share one numbering of "
                f"{len(shared):,} classes by name: {listing(shared, 8)}. Renumbered: "
                f"{listing(renumbered)}."
            )


def classes_in_files(files: list[DataFile], converted: pa.Schema | None = None) -> Classes:
    tables = [file for file in files if format_of(file) in ("parquet", "arrow")]

    def read() -> Classes:
        first, classes = None, Classes()
        for file in tables:
            if (declared := declared_in(file_features(file))) and first is None:
                first, classes = file, declared
            elif declared and first and declared != classes:
                raise unlike_classes(file, first)
            elif not (classes or is_read_anyway):
                break
        return classes

    if not tables:
        return {}
    is_local = tables[0].url is None
    is_read_anyway = is_local and converted is not None and len(tables) > 1
    # Most files name no classes, and that shows without a request or an entry in the cache.
    if not is_read_anyway and (is_local or converted is not None):
        features = file_features(tables[0]) if converted is None else features_of(converted)
        if not (first := declared_in(features)) or len(tables) == 1:
            return first
    return remembered(files[0].where, "classes", files_identity(files), read)


def _groups(having: list[_Labels]) -> list[list[_Labels]]:
    groups: list[tuple[set[str], list[int]]] = []
    for index, labels in enumerate(having):
        met = [group for group in groups if not group[0].isdisjoint(labels.names)]
        groups = [group for group in groups if group not in met]
        names = set(labels.names).union(*(names for names, _ in met))
        groups.append((names, [index, *(at for _, members in met for at in members)]))
    return [[having[at] for at in members] for members in sorted(sorted(m) for _, m in groups)]


def _has_functions(use: Use) -> bool:
    source = use.recipe.source
    functions = source.map, source.transform, source.train_transform, source.eval_transform
    return any(functions) or use.split.is_custom


def _picked(use: Use, column: Column) -> set[Column]:
    """Where `fields` puts a column, if the functions before it leave that alone."""
    fields, path = use.recipe.source.fields, ".".join(map(str, column))
    return {(key,) for key in fields if str(fields[key]) == path} if fields else {column}


def _is_stacked(use: Use, column: Column) -> bool:
    stacks = (given for given in (use.recipe.source.fields or {}).values() if type(given) is tuple)
    return any(".".join(map(str, column)) in map(str, stack) for stack in stacks)


def _followed(use: Use, role: str, column: Column, names: list[str]) -> set[Column]:
    """Where a finished sample holds a label's own number. To see that, one row is given each class
    in turn, and goes through `map`, `transform` and `fields`."""
    if not _has_functions(use):
        return _picked(use, column)
    finish = use.recipe.finishes[role]
    # A broken row is reported, with its number, if and when it is really used.
    with borrowed(0), suppress(Exception):
        rows = use.split.some_rows(_PROBED_ROWS)
        row = next(r for r in rows if any(n in range(len(names)) for n in labels_in(r, column)))
        found = []
        for number in spread(len(names), _PROBED_CLASSES).tolist():
            labelled = Renumbering(column, [number] * len(names))(copied(row))
            found.append(columns_of(finish(use.recipe.preprocessor.changed(labelled, 0)), number))
        # With one class, any column of zeros would pass.
        return set.intersection(*found, *[_picked(use, column)] * (len(names) < 2))
    return set()
