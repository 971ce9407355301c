"""The paths that Hugging Face `datasets` opens: saved datasets, Hub names and media folders.

Under `on_demand`, `datasets` only says which Parquet files a name stands for, and we read those.
"""

import os
import posixpath
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import PurePath
from typing import Any, NamedTuple

import datasets

from lightning_sampling.config.options import Options
from lightning_sampling.config.reading import FORMATS_WITHOUT_BLOCKS, Reading
from lightning_sampling.config.source import SourceConfig
from lightning_sampling.errors import SamplingError, describe_cause, join_names, safe_cause
from lightning_sampling.files import paths
from lightning_sampling.files.data_file import DataFile, redact_path
from lightning_sampling.files.formats import SUFFIXES
from lightning_sampling.files.paths import FoundFile
from lightning_sampling.sources.classes import Classes, classes_in_features

FILE_SELECTORS = ("name", "data_dir", "data_files")
"""The options of `load` that decide which files `datasets` reads."""
_BUILDER_OPTIONS = (*FILE_SELECTORS, "revision", "token", "storage_options", "cache_dir")
"""The options of `load` that `datasets` needs to find those files."""
_READER_OPTIONS = ("columns", "retries", "max_row_bytes")
"""The options of `load` that our Parquet reader takes."""
MEDIA_SUFFIXES = ".jpg .jpeg .png .bmp .gif .webp .tif .tiff .wav .flac .mp3 .ogg .mp4".split()


def load_saved(source: SourceConfig, path: str) -> Any:
    """Return the `Dataset` or `DatasetDict` that `save_to_disk` wrote to a folder."""
    Options(source.load, f"{source.where}.load", ["storage_options"])
    try:
        return datasets.load_from_disk(os.path.expanduser(path), **source.load)
    except Exception as error:
        raise SamplingError(
            f"{source.where}.path: the saved dataset {path} cannot be opened "
            f"({describe_cause(error)}). Save it again."
        ) from safe_cause(error)


def load_by_name(source: SourceConfig, path: str, **options: Any) -> Any:
    """Return what `datasets.load_dataset` makes of a Hub name or a local folder."""
    if "split" in source.load or "streaming" in source.load:
        raise SamplingError(
            f"{source.where}.load: {dict(source.load)} sets split or streaming. Put those on "
            "the source itself."
        )
    with _explain_load_errors(source, path):
        return datasets.load_dataset(
            path, streaming=bool(source.streaming), **source.load, **options
        )


class ParquetDataset(NamedTuple):
    """A Hub name or a local folder, resolved to the Parquet files that `datasets` would read."""

    urls: dict[str, list[str]]
    """The files of each split, in the order in which `datasets` numbers their rows."""
    load: Mapping[str, Any]
    """The `load` options with which our reader opens those files."""
    classes: Classes
    """The classes that the dataset card names."""


def resolve_parquet_dataset(source: SourceConfig, path: str) -> ParquetDataset:
    """Ask `datasets` for the files of a Hub name or a local folder, without downloading any."""
    Options(source.load, f"{source.where}.load", [*_BUILDER_OPTIONS, *_READER_OPTIONS])
    given = {key: value for key, value in source.load.items() if value is not None}
    with _explain_load_errors(source, path):
        arguments = {key: given[key] for key in _BUILDER_OPTIONS if key in given}
        builder = datasets.load_dataset_builder(path, **arguments)
    if builder.name != "parquet":
        subject = f"{source.where}.path: {path}, whose format is {builder.name},"
        raise FORMATS_WITHOUT_BLOCKS.error(Reading.ON_DEMAND, subject)
    if builder.config.filters is not None:
        raise SamplingError(
            f"{source.where}.path: the dataset card of {path} filters its rows, which needs a pass "
            "over all of them. Remove on_demand, or use streaming: true in its place."
        )
    urls = {str(name): list(map(str, files)) for name, files in builder.config.data_files.items()}
    load = {"format": "parquet", "columns": builder.config.columns}
    load |= {key: given[key] for key in (*_READER_OPTIONS, "storage_options") if key in given}
    classes = {
        column: names
        for column, names in classes_in_features(builder.info.features).items()
        if not load["columns"] or column[0] in load["columns"]
    }
    return ParquetDataset(urls, load, classes)


def list_parquet_files(source: SourceConfig, dataset: ParquetDataset, split: str) -> list[DataFile]:
    """Return the files of one split, with their sizes and versions."""
    urls, load = dataset.urls[split], dataset.load
    if all(url.startswith("hf://") for url in urls):
        given = load.get("storage_options", {})
        access = {"endpoint": datasets.config.HF_ENDPOINT, "token": source.load.get("token")}
        load = {**load, "storage_options": {**access, **given.get("hf", given)}}
        # One listing of the split's folder, since a request for each file would exceed the Hub's
        # rate limit.
        names = [url.removeprefix("hf://") for url in urls]
        folder = posixpath.commonpath(map(posixpath.dirname, names))
        found = paths.find_files(replace(source, load=load), [f"hf://{folder}/**"], [])
        listed = {entry.file.path: entry.file for entry in found}
        if missing := [name for name in names if name not in listed]:
            raise SamplingError(
                f"{source.where}.path: the Hub does not list "
                f"{join_names(map(redact_path, missing), 3)}. Name the files, as in hf://datasets/lab/corpus/data/*.parquet."
            )
        files = [listed[name] for name in names]
    else:
        files = [entry.file for entry in paths.find_files(replace(source, load=load), urls, [])]
    # Unlike our own listing, `datasets` makes no column of a folder's name such as `lang=en`.
    return [replace(file, partition={}) for file in files]


def local_files_by_split(source: SourceConfig, folder: str) -> dict[str, list[str]]:
    """Return the files that `datasets` reads of a local folder. It finds them by its own rules."""
    selectors = {key: source.load[key] for key in FILE_SELECTORS if key in source.load}
    listed = datasets.load_dataset_builder(folder, **selectors).config.data_files or {}
    return {str(name): list(filter(os.path.isfile, files)) for name, files in listed.items()}


def is_media_folder(found: list[FoundFile]) -> bool:
    """Return whether a folder holds pictures or sounds, and not data with a picture beside it."""
    files = [entry for entry in found if entry.is_in_folder]
    tables = sum(entry.file.suffix in SUFFIXES and not _is_metadata(entry) for entry in files)
    return sum(map(_is_media, files)) > tables


def media_warnings(
    found: list[FoundFile], unread: list[FoundFile], read: list[str], splits: Mapping[str, Any]
) -> list[str]:
    """Return a warning for each sign that a folder's media do not each give one labelled row.

    The folder holds `found`. `datasets` made `splits` of the files in `read`, and left `unread`.
    """
    warnings = []
    media = [file for file in read if PurePath(file).suffix.lower() in MEDIA_SUFFIXES]
    if lost := [entry.relative_path for entry in unread if _is_media(entry)]:
        warnings.append(
            f"Pictures or sounds in no split: {join_names(lost, 4)}. Look for linked folders, and "
            "for "
            "a class named like a split; name each split's folder, as in path: {train: ...}."
        )
    if repeated := len(media) - len(set(map(os.path.realpath, media))):
        warnings.append(f"Links repeat {repeated:,} of its pictures or sounds. Remove them.")
    if all(isinstance(split, datasets.Dataset) for split in splits.values()):
        if (missing := len(media) - sum(map(len, splits.values()))) > 0:
            warnings.append(
                f"{missing:,} of its pictures or sounds give no row. Check the metadata."
            )
    folders = {entry.relative_path.rpartition("/")[0] for entry in found if _is_media(entry)}
    has_label = any("label" in (split.features or ()) for split in splits.values())
    if len(splits) == len(folders) == 1 and all(folders) and not has_label:
        if not any(map(_is_metadata, found)) and "drop_labels" not in found[0].file.load:
            warnings.append(
                "One subfolder gives no label column. Set load.drop_labels: false for one."
            )
    return warnings


@contextmanager
def _explain_load_errors(source: SourceConfig, path: str) -> Iterator[None]:
    """Turn whatever `datasets` raises into an error that names the source and a fix."""
    try:
        yield
    except Exception as error:
        if isinstance(missing := error.__cause__ or error, ImportError):
            raise SamplingError(
                f"{source.where}.path: {path} needs a package that is not installed "
                f"({describe_cause(missing)}). Install it."
            ) from safe_cause(error)
        what = "" if os.path.exists(path) else "does not exist as a file or folder, and "
        raise SamplingError(
            f"{source.where}.path: {path} {what}could not be loaded as a Hugging Face dataset "
            f"({describe_cause(error)}). Check the spelling and load; write a local path as "
            f"./{path}."
        ) from safe_cause(error)


def _is_media(entry: FoundFile) -> bool:
    return entry.file.suffix in MEDIA_SUFFIXES


def _is_metadata(entry: FoundFile) -> bool:
    return is_metadata_name(entry.relative_path)


def is_metadata_name(path: str) -> bool:
    """Return whether a path names the table that describes a folder's pictures or sounds."""
    return PurePath(path).name.startswith("metadata.")
