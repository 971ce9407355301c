"""Find what a `path` means: files, a folder of them, a saved dataset or a Hub name."""

import glob
import os
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import PurePosixPath
from typing import Any

from fsspec.implementations.local import LocalFileSystem

from lightning_sampling.config.load import FileOptions
from lightning_sampling.config.source import SourceConfig
from lightning_sampling.errors import SamplingError, listing, warn
from lightning_sampling.files.data_file import DataFile, file_system, shown
from lightning_sampling.files.formats import SUFFIXES
from lightning_sampling.files.remote import describe, retrying

_SPLIT_WORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev"),
    "test": ("test", "testing", "eval", "evaluation"),
}
_NOT_DATA = re.compile(
    r"(^|/)(\.|_[^/]*/|_[^/.]*$|(readme|licen[sc]e)(\.txt)?$|dataset_infos?\.json$)|\.md$", re.I
)
_VERSION_KEYS = ("ETag", "etag", "Last-Modified", "LastModified", "mtime", "md5Hash", "blob_id")
_SETUP_RETRIES = 4
"""A wrong address should fail in seconds; once training runs, patience is worth more."""


def is_hub_name(path: str) -> bool:
    """Whether a path that is not on disk could be a Hub name, and does not look like a typo."""
    first, is_nested, _ = path.partition("/")
    return bool(
        re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", path)
        and not os.path.exists(path)
        and not (is_nested and os.path.isdir(first))
        and not re.search(r"\.[a-zA-Z][a-zA-Z0-9]{1,6}$", path)
    )


def is_saved_dataset(source: SourceConfig, path: str) -> bool:
    if path.startswith(("http://", "https://")) or PurePosixPath(path).suffix.lower() in SUFFIXES:
        return False

    def check() -> bool:
        fs, root = _resolve(source, path)
        saved = fs.isfile(f"{root}/state.json") and fs.isfile(f"{root}/dataset_info.json")
        return bool(saved or fs.isfile(f"{root}/dataset_dict.json"))

    return bool(_asking(source, path, check))


def find(source: SourceConfig, paths: list[str]) -> list[tuple[str | None, DataFile]]:
    """The files in a fixed order, each with its name inside its folder if it came from one."""
    with ThreadPoolExecutor(min(len(paths), 16)) as pool:
        lists = pool.map(lambda path: _asking(source, path, lambda: _list(source, path)), paths)
        found = [entry for entries in lists for entry in entries]
    for path, times in Counter(file.path for _, file in found).items():
        if times > 1:
            raise SamplingError(
                f"{source.where}.path: names {shown(path)} {times} times, which would repeat its "
                "rows. Name it once, and use fraction to repeat a source."
            )
    return found


def data_files(source: SourceConfig, found: list[tuple[str | None, DataFile]]) -> list[DataFile]:
    """Leave out what a folder holds beside its data, and say so."""
    forced = _access(source).format
    files = [file for inner, file in found if forced or inner is None or file.suffix in SUFFIXES]
    if len(files) < len(found):
        kept = {file.path for file in files}
        others = listing(inner for inner, file in found if file.path not in kept)
        if not files:
            raise SamplingError(
                f"{source.where}.path: none of {others} has a known extension "
                f"({listing(SUFFIXES, 30)}). Set load.format."
            )
        warn(f"{source.where}.path: not reading {others}, of no known format. Use a glob to pick.")
    return files


def by_split(
    source: SourceConfig, found: list[tuple[str | None, DataFile]]
) -> dict[str, list[DataFile]]:
    """Sort a folder's files by the words in their names, so that test.csv is not trained on."""
    inner_names = {file.path: inner for inner, file in found}
    splits: dict[str | None, list[DataFile]] = {}
    for file in data_files(source, found):
        words = re.split(r"[^a-z]+", (inner_names[file.path] or "").lower())
        stems = {word.removesuffix("set").removesuffix("data") for word in words}
        named = [
            split for split, spellings in _SPLIT_WORDS.items() if stems.intersection(spellings)
        ]
        if len(named) > 1:
            raise SamplingError(
                f"{source.where}.path: {file.name} could belong to {' or '.join(named)}. Say "
                "which is which, as in path: {train: ..., test: ...}."
            )
        splits.setdefault(named[0] if named else None, []).append(file)
    if None in splits and len(splits) > 1:
        named_file = next(files[0] for split, files in splits.items() if split)
        raise SamplingError(
            f"{source.where}.path: {named_file.name} is named after a split, but "
            f"{splits[None][0].name} is not. Say which is which, as in path: {{train: ..., "
            "test: ...}, or use a glob to read them all as one."
        )
    return {split or "train": files for split, files in splits.items()}


def _access(source: SourceConfig) -> FileOptions:
    return FileOptions.of(source.load, source.where)


def _resolve(source: SourceConfig, path: str) -> tuple[Any, str]:
    if "://" in path:
        return file_system(path, _access(source))
    return LocalFileSystem(), os.path.abspath(os.path.expanduser(path)).replace(os.sep, "/")


def _asking(source: SourceConfig, path: str, question: Any) -> Any:
    what = f"{source.where}.path: {shown(path)}"
    retries = min(_access(source).retries, _SETUP_RETRIES) if "://" in path else 0
    try:
        return retrying(question, what, retries)
    except SamplingError:
        raise
    except Exception as error:
        raise SamplingError(
            f"{what} cannot be reached ({describe(error)}). Check the address and "
            "load.storage_options."
        ) from error


def _list(source: SourceConfig, path: str) -> list[tuple[str | None, DataFile]]:
    fs, root = _resolve(source, path)
    is_local, is_web = isinstance(fs, LocalFileSystem), path.startswith(("http://", "https://"))
    fs.invalidate_cache()
    folder = None
    if is_web and "*" not in root:
        infos = {root: fs.info(root)}
    elif not is_web and fs.isfile(root):
        infos = {root: fs.info(root)}
    elif not is_web and fs.isdir(root):
        folder = root.rstrip("/") + "/"
        infos = _walk(root) if is_local else fs.find(root, detail=True)
    elif glob.has_magic(path):
        # Brackets are far more often part of a name than a pattern, but both must work.
        infos = fs.glob(root, detail=True) or fs.glob(root.replace("[", "[[]"), detail=True)
    else:
        start = "" if "://" in path or os.path.isabs(path) else f" from {os.getcwd()}"
        raise SamplingError(
            f"{source.where}.path: {shown(path)} does not exist{start}. Check the spelling."
        )

    found = []
    for name, info in sorted(infos.items()):
        inner = name.removeprefix(folder) if folder else None
        # As in a shell, a pattern matches a hidden file or folder only by spelling it out.
        is_hidden = any(step[0] == "." and step not in root for step in PurePosixPath(name).parts)
        is_folder = os.path.isdir(name) if is_local else info.get("type") == "directory"
        if is_folder or is_hidden or (inner and _NOT_DATA.search(inner)):
            continue
        if is_local:
            stat = os.stat(name)
            size, version = stat.st_size, f"{stat.st_mtime_ns} {stat.st_ino}"
        else:
            info = fs.info(name) if is_web and name != root else info
            size = info.get("size")
            version = " ".join(str(info[key]) for key in _VERSION_KEYS if key in info)
            if not version and not source.streaming:
                warn(
                    f"{source.where}.path: the server gives no version of {shown(name)}, so the "
                    "cache sees a change only in its size. Delete the cache if it changes."
                )
        url = None if is_local else path
        found.append((inner, DataFile(source.where, source.load, name, url, size, version)))
    if not found:
        raise SamplingError(
            f"{source.where}.path: {shown(path)} matches no file. Check the pattern."
        )
    return found


def _walk(root: str) -> dict[str, Any]:
    """Unlike fsspec's `find`, this follows links to folders, whose rows would otherwise be lost."""
    walk = os.walk(root, followlinks=True)
    return {f"{top}/{name}".replace(os.sep, "/"): {} for top, _, names in walk for name in names}
