"""One numbering by name for the classes that several splits or sources share."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import pyarrow as pa

from lightning_sampling.errors import SamplingError, listing, warn
from lightning_sampling.files.data_file import DataFile
from lightning_sampling.files.features import file_features
from lightning_sampling.files.formats import format_of
from lightning_sampling.files.identity import files_identity
from lightning_sampling.mixture.carving import Use
from lightning_sampling.sources.classes import Classes, Column, Renumbering, declared_in, labels_in
from lightning_sampling.sources.randomness import borrowed
from lightning_sampling.storage.cache import remembered
from lightning_sampling.storage.stored import features_of

_PROBED_ROWS = 32


class _Labels(NamedTuple):
    use: Use
    column: Column
    names: list[str]

    @property
    def key(self) -> str:
        """What the column is called in a batch."""
        path, fields = ".".join(map(str, self.column)), self.use.recipe.source.fields or {}
        return next((key for key, column in fields.items() if str(column) == path), path)


class Numbering:
    """Making it renumbers the sources' samples. Under one key of the batch, splits that have a
    class in common form a group. The first that is trained on keeps its numbers; new names follow.
    """

    def __init__(self, uses: Iterable[Use]) -> None:
        self.notes: list[str] = []
        self._names: dict[tuple[str, str], list[str]] = {}
        by_key = defaultdict(list)
        for use in sorted(uses, key=lambda use: "train" not in use.sources):
            for column, names in use.split.classes().items():
                labels = _Labels(use, column, names)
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
            use, names = labels.use, shared
            if labels.names != shared[: len(labels.names)]:
                if _keeps_labels(labels):
                    renumbering = Renumbering(labels.column, [number_of[n] for n in labels.names])
                    for source in use.sources.values():
                        renumberings = (*source.finish.renumberings, renumbering)
                        source.finish = replace(source.finish, renumberings=renumberings)
                    renumbered.append(use)
                else:
                    names = labels.names
                    self.notes.append(
                        f"{use} numbers the classes under {key} unlike {group[0].use}, and is left "
                        "so, since its rows do not hold those numbers after map. Check that they "
                        "agree."
                    )
                    warn(self.notes[-1])
            self._names.setdefault((use.recipe.source.name, key), names)
        if any(labels.names != shared for labels in group):
            self.notes.append(
                f"Under {key}, {listing(labels.use for labels in group)} share one numbering of "
                f"{len(shared):,} classes by name: {listing(shared, 8)}. Renumbered: "
                f"{listing(renumbered)}."
            )


def classes_in_files(files: list[DataFile], converted: pa.Schema | None = None) -> Classes:
    tables = [file for file in files if format_of(file) in ("parquet", "arrow")]

    def read() -> Classes:
        classes = declared_in(file_features(tables[0]))
        for file in tables[1:] if classes else ():
            if declared_in(file_features(file)) not in (classes, {}):
                raise file.error(
                    f"numbers its classes unlike {tables[0].name}. Make them two sources, which "
                    "are given one numbering by name."
                )
        return classes

    if not tables:
        return {}
    # Most files name no classes, and that shows without a request or an entry in the cache.
    if converted is not None or tables[0].url is None:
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


def _keeps_labels(labels: _Labels) -> bool:
    """Whether rows still hold the dataset's own numbers after `map`, as far as a few show."""
    preprocessor, column = labels.use.recipe.preprocessor, labels.column
    if preprocessor.map is None and isinstance(column[0], str):
        return True
    # A broken row is reported, with its number, if and when it is really used.
    with borrowed(0), suppress(Exception):
        for row in labels.use.split.some_rows(_PROBED_ROWS):
            before = list(labels_in(row, column))
            if not before and not isinstance(column[0], str):
                return False
            if preprocessor.keeps(row, 0):
                if list(labels_in(preprocessor.changed(row, 0), column)) != before:
                    return False
    return True
