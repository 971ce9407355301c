"""Find what a `path` means: files, a folder of them, a saved dataset or a Hub name."""

import glob
import os
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import PurePosixPath

from fsspec.implementations.local import LocalFileSystem

from lightning_sampling.config.load import FileOptions
from lightning_sampling.config.source import SourceConfig
from lightning_sampling.errors import SamplingError, listing, warn
from lightning_sampling.files.data_file import DataFile, shown
from lightning_sampling.files.formats import SUFFIXES
from lightning_sampling.files.listing import Listing
from lightning_sampling.files.remote_listing import has_remote_files, list_remote

_SPLIT_WORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev"),
    "test": ("test", "testing", "eval", "evaluation"),
}
_NOT_DATA = re.compile(
    r"(^|/)(\.|_[^/]*/|_[^/.]*$|(readme|licen[sc]e)(\.txt)?$|dataset_infos?\.json$)|\.md$", re.I
)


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

    def has(*names: str) -> bool:
        if _is_remote(path):
            return has_remote_files(source, path, list(names))
        return all(os.path.isfile(f"{_local_root(path)}/{name}") for name in names)

    return has("state.json", "dataset_info.json") or has("dataset_dict.json")


def find(source: SourceConfig, paths: list[str]) -> list[tuple[str | None, DataFile]]:
    """The files in a fixed order, each with its name inside its folder if it came from one."""
    with ThreadPoolExecutor(min(len(paths), 16)) as pool:
        lists = pool.map(lambda path: _list(source, path), paths)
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


def _is_remote(path: str) -> bool:
    return "://" in path and not path.startswith(("file://", "local://"))


def _local_root(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path.split("://")[-1])).replace(os.sep, "/")


def _list(source: SourceConfig, path: str) -> list[tuple[str | None, DataFile]]:
    root, is_folder, files = (list_remote if _is_remote(path) else _list_local)(source, path)
    found = []
    for file in files:
        inner = file.path.removeprefix(root.rstrip("/") + "/") if is_folder else None
        steps = PurePosixPath(file.path).parts
        is_hidden = any(step[0] == "." and step not in root for step in steps)
        if not (is_hidden or (inner and _NOT_DATA.search(inner))):
            found.append((inner, file))
    if not found:
        raise SamplingError(
            f"{source.where}.path: {shown(path)} matches no file. Check the pattern."
        )
    return found


def _list_local(source: SourceConfig, path: str) -> Listing:
    root, fs = _local_root(path), LocalFileSystem()
    if os.path.isfile(root):
        names = [root]
    elif os.path.isdir(root):
        walk = os.walk(root, followlinks=True)
        names = [f"{top}/{name}".replace(os.sep, "/") for top, _, held in walk for name in held]
    elif glob.has_magic(path):
        names = fs.glob(root) or fs.glob(root.replace("[", "[[]"))
    else:
        start = "" if os.path.isabs(path) else f" from {os.getcwd()}"
        raise SamplingError(
            f"{source.where}.path: {path} does not exist{start}. Check the spelling."
        )
    stats = {name: os.stat(name) for name in sorted(names) if not os.path.isdir(name)}
    files = [
        DataFile(source.where, source.load, name, None, s.st_size, f"{s.st_mtime_ns} {s.st_ino}")
        for name, s in stats.items()
    ]
    return Listing(root, os.path.isdir(root), files)
