"""Paths that `datasets` opens: saved datasets, Hub names, and folders of pictures or sounds."""

import os
from collections.abc import Mapping
from typing import Any

import datasets

from lightning_sampling.config.options import Options
from lightning_sampling.config.source import SourceConfig
from lightning_sampling.errors import SamplingError, cause, harmless
from lightning_sampling.files.formats import SUFFIXES
from lightning_sampling.files.paths import Found

_MEDIA = ".jpg .jpeg .png .bmp .gif .webp .tif .tiff .wav .flac .mp3 .ogg .mp4".split()


def load_saved(source: SourceConfig, path: str) -> Any:
    Options(source.load, f"{source.where}.load", ["storage_options"])
    try:
        saved = datasets.load_from_disk(os.path.expanduser(path), **source.load)
    except Exception as error:
        raise SamplingError(
            f"{source.where}.path: the saved dataset {path} cannot be opened ({cause(error)}). "
            "Save it again."
        ) from harmless(error)
    if not source.streaming:
        return saved

    def streamed(split: datasets.Dataset) -> datasets.IterableDataset:
        return split.to_iterable_dataset(max(min(len(split.cache_files), len(split)), 1))

    if isinstance(saved, Mapping):
        return {name: streamed(split) for name, split in saved.items()}
    return streamed(saved)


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


def media_mismatch(found: list[Found], splits: Mapping[str, Any]) -> str | None:
    """`datasets` finds a folder's files by rules of its own, so its count is checked."""
    is_counted = all(isinstance(split, datasets.Dataset) for split in splits.values())
    if not is_counted or any(map(_is_metadata, found)):
        return None
    files = len({entry.place for entry in found if entry.file.suffix in _MEDIA})
    if (rows := sum(map(len, splits.values()))) == files:
        return None
    return (
        f"{files:,} different pictures or sounds give {rows:,} rows. Look for linked folders, "
        "files outside the splits' folders, and links to one file."
    )


def _is_metadata(entry: Found) -> bool:
    return entry.inner.rpartition("/")[2].startswith("metadata.")
