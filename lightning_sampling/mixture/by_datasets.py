"""Paths that `datasets` opens: saved datasets, Hub names, and folders of pictures or sounds."""

import os
from pathlib import PurePath
from typing import Any

import datasets

from lightning_sampling.config.options import Options
from lightning_sampling.config.source import SourceConfig
from lightning_sampling.errors import SamplingError, cause, harmless, listing
from lightning_sampling.files.formats import SUFFIXES
from lightning_sampling.files.paths import Found

CHOOSING = ("name", "data_dir", "data_files")
"""The options of `load` that decide which files `datasets` reads."""
_MEDIA = ".jpg .jpeg .png .bmp .gif .webp .tif .tiff .wav .flac .mp3 .ogg .mp4".split()


def load_saved(source: SourceConfig, path: str) -> Any:
    Options(source.load, f"{source.where}.load", ["storage_options"])
    try:
        return datasets.load_from_disk(os.path.expanduser(path), **source.load)
    except Exception as error:
        raise SamplingError(
            f"{source.where}.path: the saved dataset {path} cannot be opened ({cause(error)}). "
            "Save it again."
        ) from harmless(error)


def load_by_name(source: SourceConfig, path: str, **options: Any) -> Any:
    if "split" in source.load or "streaming" in source.load:
        raise SamplingError(
            f"{source.where}.load: {dict(source.load)} sets split or streaming. Put those on "
            "the source itself."
        )
    try:
        return datasets.load_dataset(
            path, streaming=bool(source.streaming), **source.load, **options
        )
    except Exception as error:
        if isinstance(missing := error.__cause__ or error, ImportError):
            raise SamplingError(
                f"{source.where}.path: {path} needs a package that is not installed "
                f"({cause(missing)}). Install it."
            ) from harmless(error)
        what = "" if os.path.exists(path) else "does not exist as a file or folder, and "
        raise SamplingError(
            f"{source.where}.path: {path} {what}could not be loaded as a Hugging Face dataset "
            f"({cause(error)}). Check the spelling and load; write a local path as ./{path}."
        ) from harmless(error)


def is_media(found: list[Found]) -> bool:
    """Whether a folder is one of pictures or sounds, and not data with a picture beside it."""
    files = [entry for entry in found if entry.is_in_folder]
    tables = sum(entry.file.suffix in SUFFIXES and not _is_metadata(entry) for entry in files)
    return sum(entry.file.suffix in _MEDIA for entry in files) > tables


def files_by_split(source: SourceConfig, folder: str) -> dict[str, list[str]]:
    """The local files that `datasets` reads of a folder. It finds them by rules of its own."""
    chosen = {key: source.load[key] for key in CHOOSING if key in source.load}
    listed = datasets.load_dataset_builder(folder, **chosen).config.data_files or {}
    return {str(name): list(filter(os.path.isfile, files)) for name, files in listed.items()}


def media_doubts(
    found: list[Found], unread: list[Found], files: list[str], splits: Any
) -> list[str]:
    """What shows that a folder's pictures or sounds do not each give one row, with its label."""
    doubts, media = [], [file for file in files if PurePath(file).suffix.lower() in _MEDIA]
    if lost := [entry.inner for entry in unread if entry.file.suffix in _MEDIA]:
        doubts.append(
            f"Pictures or sounds in no split: {listing(lost, 4)}. Look for linked folders, and for "
            "a class named like a split; name each split's folder, as in path: {train: ...}."
        )
    if repeated := len(media) - len(set(map(os.path.realpath, media))):
        doubts.append(f"Links repeat {repeated:,} of its pictures or sounds. Remove them.")
    if all(isinstance(split, datasets.Dataset) for split in splits.values()):
        if (missing := len(media) - sum(map(len, splits.values()))) > 0:
            doubts.append(f"{missing:,} of its pictures or sounds give no row. Check the metadata.")
    folders = {entry.inner.rpartition("/")[0] for entry in found if entry.file.suffix in _MEDIA}
    has_label = any("label" in (split.features or ()) for split in splits.values())
    if len(splits) == len(folders) == 1 and all(folders) and not has_label:
        if not any(map(_is_metadata, found)) and "drop_labels" not in found[0].file.load:
            doubts.append(
                "One subfolder gives no label column. Set load.drop_labels: false for one."
            )
    return doubts


def _is_metadata(entry: Found) -> bool:
    return entry.inner.rpartition("/")[2].startswith("metadata.")
