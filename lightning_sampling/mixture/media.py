"""Open a folder of pictures, sounds or films as datasets, with one row for each file.

A row has the file and its class, or else what a `metadata.csv`, `.jsonl` or `.parquet` says of it.
The rows are in the order of the paths or of the metadata, as in the folder builders of `datasets`.
"""

from __future__ import annotations

import os
import posixpath
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import pyarrow as pa

from lightning_sampling.cache.fingerprint import fingerprint
from lightning_sampling.config.load import DelimitedOptions, MediaOptions
from lightning_sampling.config.options import Options, option_names
from lightning_sampling.config.source import SourceConfig
from lightning_sampling.errors import SamplingError, describe_cause, join_names
from lightning_sampling.files.convert import read_files
from lightning_sampling.files.media_folders import (
    find_class_names,
    is_metadata,
    select_media,
    sort_into_splits,
)
from lightning_sampling.files.paths import FoundFile, drop_duplicate_files
from lightning_sampling.sources.media import EIGHT_BIT_MODES
from lightning_sampling.sources.selection import evenly_spaced

if TYPE_CHECKING:
    import datasets

_PROBED_PICTURES = 256


class MediaSplit(NamedTuple):
    dataset: datasets.Dataset
    files: list[FoundFile]
    """The media, and the metadata that describes them."""
    shards: int
    """The number of shards that a stream of it has. The order depends on it."""


def open_media_folder(
    source: SourceConfig, found: Sequence[FoundFile], unread: list[str], *, has_splits: bool
) -> dict[str, MediaSplit]:
    """Return the splits of some media. Without `has_splits`, all are `train`."""
    tables = list(filter(is_metadata, found))
    has_csv = any(table.file.suffix == ".csv" for table in tables)
    reads_csv = has_csv and not source.load.get("drop_metadata")
    known = [*option_names(MediaOptions), *(option_names(DelimitedOptions) if reads_csv else ())]
    options = Options(source.load, f"{source.where}.load", known).read(MediaOptions)
    tables = [] if options.drop_metadata else tables
    kind, media, others = select_media(found)
    paths = [entry.relative_path for entry in media]
    names, rests = ["train"] * len(media), [tuple(path.split("/")) for path in paths]
    if has_splits:
        names, rests = sort_into_splits(source.where, paths)
    by_split = defaultdict[str, list[int]](list)
    for index, name in enumerate(names):
        by_split[name].append(index)

    labels: dict[str, str] = {}
    if not (bool(tables) if options.drop_labels is None else options.drop_labels):
        for indices in by_split.values():
            own = [rests[index] for index in indices]
            classes = find_class_names(source.where, own, options)
            labels |= zip((media[index].file.path for index in indices), classes, strict=False)
    if options.class_folder and not labels:
        raise SamplingError(
            f"{source.where}.load.class_folder: is {options.class_folder}, but no folder is taken "
            "for a class. Remove it, or set load.drop_labels: false."
        )
    _check_others(source, media, others, has_labels=bool(labels or tables))
    unread += (entry.relative_path for entry in others)

    split_of = {entry.file.path: name for entry, name in zip(media, names, strict=True)}
    described = [_Metadata(table, kind, split_of) for table in tables]
    listed = {path for each in described for path in each.paths}
    splits = {}
    for name, indices in by_split.items():
        files = [media[index] for index in indices]
        if own_tables := [each for each in described if name in each.splits]:
            if missing := [e.relative_path for e in files if e.file.path not in listed]:
                raise SamplingError(
                    f"{source.where}.path: the metadata has no row for {join_names(missing, 4)}. "
                    "Add those or move them away, or set load.drop_metadata: true."
                )
            table = _join(source, [each.rows_of(name) for each in own_tables])
            columns, shards = own_tables[0].media_columns, len(own_tables)
            files += [each.entry for each in own_tables]
        else:
            files = drop_duplicate_files(files, unread, labels)
            table = pa.table({kind: [entry.file.path for entry in files]})
            columns, shards = [kind], 1
        dataset = _make_dataset(table, kind, columns, labels, files)
        splits[name] = MediaSplit(dataset, files, shards)
    return splits


class _Metadata:
    """One table of metadata, in which `file_name` and its like have become whole paths."""

    def __init__(self, entry: FoundFile, kind: str, split_of: dict[str, str]) -> None:
        own = set(option_names(MediaOptions))
        file = replace(
            entry.file,
            load={key: value for key, value in entry.file.load.items() if key not in own},
            partition={},
        )
        self.entry, self._file, view = entry, file, read_files([file])[0].arrow
        if view is None or len(view.all_columns) > view.table.num_columns:
            raise file.error("has a column with values of several types. Give each one type.")
        table, self.media_columns, self.paths = view.table, list[str](), list[str]()
        first_paths: list[Any] = []
        for index, column in enumerate(table.column_names):
            prefix, is_named, rest = f"_{column}".rpartition("_file_name")
            if is_named and rest in ("", "s"):
                values = list(map(self._locate, table[column].to_pylist()))
                self.media_columns.append(prefix[1:] or kind + rest)
                table = table.set_column(index, self.media_columns[-1], pa.array(values))
                first_paths = first_paths or [v[0] if type(v) is list and v else v for v in values]
        if not self.media_columns:
            raise file.error(
                f"has no column file_name, only {join_names(table.column_names)}. Rename the one "
                "with the files' names, or set load.drop_metadata: true."
            )
        usual = next(split_of[path] for path in (*self.paths, *split_of) if path in split_of)
        self._table, self._splits = table, [split_of.get(str(path), usual) for path in first_paths]
        self.splits = set(self._splits)

    def rows_of(self, split: str) -> pa.Table:
        return self._table.filter(pa.array([each == split for each in self._splits]))

    def _locate(self, name: Any) -> Any:
        """Return the path of a file that the metadata names, or of each in a list."""
        if isinstance(name, list) or name in (None, ""):
            return list(map(self._locate, name)) if name else None
        inner = posixpath.normpath(str(name).replace("\\", "/"))
        path = posixpath.join(posixpath.dirname(self._file.path), inner)
        # A table from elsewhere must not be able to name any file of this machine.
        if posixpath.isabs(inner) or inner.startswith("../") or not os.path.isfile(path):
            raise self._file.error(f"names {name!r}, which is no file in its folder. Mend the row.")
        self.paths.append(path)
        return path


def _join(source: SourceConfig, tables: list[pa.Table]) -> pa.Table:
    try:
        return pa.concat_tables(tables, promote_options="permissive")
    except (pa.ArrowInvalid, pa.ArrowTypeError) as error:
        raise SamplingError(
            f"{source.where}.path: its metadata files disagree ({describe_cause(error)}). Set that "
            "column's type in load.dtype."
        ) from error


def _check_others(
    source: SourceConfig, media: list[FoundFile], others: list[FoundFile], *, has_labels: bool
) -> None:
    """Raise for data beside the media, which may be their labels."""
    stems = {posixpath.splitext(entry.relative_path)[0] for entry in media} if others else set()
    # A labelled folder often comes with a list of its classes, or a description.
    lost = [
        entry.relative_path
        for entry in others
        if not (has_labels and entry.file.suffix in (".txt", ".json") and len(others) <= 4)
        or posixpath.splitext(entry.relative_path)[0] in stems
    ]
    if lost and others[0].is_in_folder:
        raise SamplingError(
            f"{source.where}.path: would not read {join_names(lost, 4)}, beside "
            f"{media[0].relative_path}. Put labels in a metadata.csv with a column file_name, or "
            "pick the files with a glob such as folder/**/*.png."
        )


def _make_dataset(
    table: pa.Table, kind: str, columns: list[str], labels: dict[str, str], files: list[FoundFile]
) -> datasets.Dataset:
    """Return a table as a dataset that decodes the paths in `columns`. `labels` are by path."""
    import datasets

    paths = table[columns[0]].to_pylist()
    features = datasets.Features.from_arrow_schema(table.schema.remove_metadata())
    for column in columns:
        feature = getattr(datasets, kind.title())()
        if kind == "image" and len(columns) == 1 and _has_several_modes(paths):
            feature = datasets.Image(mode="RGB")
        is_list = pa.types.is_list(table[column].type)
        features[column] = datasets.List(feature) if is_list else feature
    classes = sorted(set(labels.values()))
    if "label" not in features and isinstance(paths[0], str) and paths[0] in labels:
        number_of = {name: number for number, name in enumerate(classes)}
        numbers = [number_of.get(labels.get(path, "")) for path in paths]
        table = table.append_column("label", pa.array(numbers, pa.int64()))
        features["label"] = datasets.ClassLabel(names=classes)
    stamps = "\0".join(f"{e.file.path} {e.file.size} {e.file.version}" for e in files)
    key = fingerprint(stamps, repr(features), table.drop_columns(columns).to_pydict())
    table = datasets.table.table_cast(table.replace_schema_metadata(), features.arrow_schema)
    return datasets.Dataset(table, datasets.DatasetInfo(features=features), fingerprint=key)


def _has_several_modes(paths: list[Any]) -> bool:
    """Return whether a sample of pictures mixes modes, so that only RGB suits all batches."""
    modes = set()
    for index in evenly_spaced(len(paths), _PROBED_PICTURES).tolist():
        # A broken picture is reported, with its row, if and when it is really used.
        with suppress(Exception):
            from PIL import Image

            with Image.open(paths[index]) as picture:
                modes.add(picture.mode)
    return len(modes) > 1 and modes <= EIGHT_BIT_MODES
