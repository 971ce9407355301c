"""Find what a source's `path` means: files, a folder of them, a saved dataset or a Hub name."""

import math
import os
import re
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from itertools import islice
from pathlib import PurePosixPath
from typing import NamedTuple

from braceexpand import braceexpand

from lightning_sampling.config.load import FileOptions
from lightning_sampling.config.source import SourceConfig
from lightning_sampling.errors import SamplingError, join_names, warn
from lightning_sampling.files.companions import replace_suffix
from lightning_sampling.files.data_file import DataFile, redact_path
from lightning_sampling.files.formats import SHARD_SUFFIXES, SUFFIXES
from lightning_sampling.files.formats.partitions import assign_partitions
from lightning_sampling.files.formats.token_layouts import COMPANION_SUFFIXES
from lightning_sampling.files.local_listing import (
    identify_file,
    is_hidden,
    list_local,
    to_absolute_path,
)
from lightning_sampling.files.remote_listing import has_remote_files, list_remote
from lightning_sampling.files.threads import map_in_threads

_MOST_PATHS = 1_000_000
_NOT_DATA = re.compile(
    r"(^|/)(\.|_[^/]*/|_[^/.]*$|(readme|licen[sc]e)(\.txt)?$|dataset_infos?\.json$)|\.md$", re.I
)


class FoundFile(NamedTuple):
    """A file that a source's `path` matches."""

    file: DataFile
    relative_path: str
    """The file's path below the named folder, or below the fixed start of the pattern."""
    is_in_folder: bool
    """Whether only its folder was named, so that the file may hold no data or be of any split."""
    place: str
    """A key that is the same under all names and links of the file."""
    is_unlinked: bool
    """Whether `relative_path` reaches the file without a symbolic link."""


def is_hub_name(path: str) -> bool:
    """Return whether a path could be a Hub dataset's name, and not a file or a mistyped one."""
    first, is_nested, _ = path.partition("/")
    return bool(
        re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", path)
        and not os.path.exists(path)
        and not (is_nested and os.path.isdir(first))
        and not re.search(r"\.[a-zA-Z][a-zA-Z0-9]{1,6}$", path)
    )


def is_saved_dataset(source: SourceConfig, path: str) -> bool:
    """Return whether a path is a folder that `save_to_disk` of `datasets` wrote."""
    if path.startswith(("http://", "https://")) or PurePosixPath(path).suffix.lower() in SUFFIXES:
        return False

    def has(*names: str) -> bool:
        if _is_remote(path):
            return has_remote_files(source, path, list(names))
        return all(os.path.isfile(f"{to_absolute_path(path)}/{name}") for name in names)

    return has("state.json", "dataset_info.json") or has("dataset_dict.json")


def expand_braces(source: SourceConfig, paths: list[str]) -> list[str]:
    """Return the paths with their braces expanded as a shell would, as in `{a,b}-{08..10}.tar`.

    A path that exists as it is written keeps its braces.
    """
    return [name for path in paths for name in _expand_braces(source, path)]


def find_files(source: SourceConfig, paths: list[str], unread: list[str]) -> list[FoundFile]:
    """Return the files at these paths in a fixed order, adding the names of others to `unread`."""
    lists, passed_over = zip(*map_in_threads(partial(_list_path, source), paths), strict=True)
    unread += (name for names in passed_over for name in names)
    found = [entry for entries in lists for entry in entries]
    places = Counter(place for entries in lists for place in {entry.place for entry in entries})
    for entry in found:
        if places[entry.place] > 1:
            names = dict.fromkeys(other.file.name for other in found if other.place == entry.place)
            raise SamplingError(
                f"{source.where}.path: names {' or '.join(names)} {places[entry.place]} times, "
                "which would repeat its rows. Name it once, and use fraction to repeat a source."
            )
    # Only the folders below what all paths share can be Hive partitions.
    tops = [
        e.file.path.removesuffix(e.relative_path)
        for e in found
        if e.file.path.endswith(e.relative_path)
    ]
    shared = os.path.commonprefix(tops).rpartition("/")[0]
    below = [e.file.path.partition("?")[0].removeprefix(shared) if tops else "" for e in found]
    files = assign_partitions([entry.file for entry in found], below)
    return [
        entry._replace(file=replace(file, relative_name=name.lstrip("/") or entry.relative_path))
        for entry, file, name in zip(found, files, below, strict=True)
    ]


def select_data_files(
    source: SourceConfig, found: list[FoundFile], unread: list[str]
) -> list[FoundFile]:
    """Return the data files among those found. Warn of the others, and add them to `unread`."""
    companions = {
        replace_suffix(entry.file.path, entry.file.suffix, suffix)
        for entry in found
        for suffix in COMPANION_SUFFIXES.get(entry.file.suffix, ())
    }
    found = [entry for entry in found if entry.file.path not in companions]
    named = FileOptions.of(source.load, source.where).format
    suffixes = {entry.file.suffix for entry in found}
    may_be_shards = named == "webdataset" or (not named and suffixes.isdisjoint(SUFFIXES))
    known = SHARD_SUFFIXES if may_be_shards and suffixes & SHARD_SUFFIXES.keys() else SUFFIXES
    if named and known is SUFFIXES:
        return found
    others = [e.relative_path for e in found if e.is_in_folder and e.file.suffix not in known]
    if len(others) == len(found):
        raise SamplingError(
            f"{source.where}.path: none of {join_names(others)} has a known extension "
            f"({join_names(SUFFIXES | SHARD_SUFFIXES, 30)}). Set load.format."
        )
    if others:
        has_shards = not suffixes.isdisjoint(SHARD_SUFFIXES)
        reason = "of another kind than the rest" if has_shards else "of no known format"
        warn(
            f"{source.where}.path: not reading {join_names(others)}, {reason}. Use a glob to pick."
        )
    unread += others
    return [entry for entry in found if not entry.is_in_folder or entry.file.suffix in known]


def drop_duplicate_files(found: list[FoundFile], unread: list[str]) -> list[DataFile]:
    """Return each file once, preferably by its name without links. Add other names to `unread`."""
    kept: dict[str, FoundFile] = {}
    for entry in sorted(found, key=lambda entry: not entry.is_unlinked):
        if (first := kept.setdefault(entry.place, entry)) is not entry:
            unread.append(f"{entry.relative_path} (the same file as {first.relative_path})")
    return [entry.file for entry in found if kept[entry.place] is entry]


def _expand_braces(source: SourceConfig, path: str) -> list[str]:
    """Return the paths that a shell would make of one, unless it exists as written."""
    if not re.search(r"\{.*(,|\.\.).*\}", path):
        return [path]
    with suppress(SamplingError):
        _list_path(source, path)
        return [path]
    # braceexpand holds each range in memory before it gives a first name.
    ranges = re.findall(r"\{(-?\d+)\.\.(-?\d+)", path)
    if math.prod(abs(int(last) - int(first)) + 1 for first, last in ranges) <= _MOST_PATHS:
        try:
            names = list(islice(braceexpand(path, escape=False), _MOST_PATHS + 1))
        except ValueError:  # The braces do not balance.
            return [path]
        if len(names) <= _MOST_PATHS:
            return names
    raise SamplingError(
        f"{source.where}.path: {redact_path(path)} names over {_MOST_PATHS:,} files. Check its "
        "ranges."
    )


def _is_remote(path: str) -> bool:
    return "://" in path and not path.startswith(("file://", "local://"))


def _list_path(source: SourceConfig, path: str) -> tuple[list[FoundFile], list[str]]:
    """Return the files at one path that may hold data, and the names that were passed over."""
    root, is_folder, files, skipped_folders = (list_remote if _is_remote(path) else list_local)(
        source, path
    )
    is_named = len(files) == 1 and files[0].path == root
    start = root if is_named else re.split(r"[*?]|\[", root)[0]
    top = root.rstrip("/") + "/" if is_folder else start[: start.rfind("/") + 1]
    found, passed_over = [], [name.removeprefix(top) for name in skipped_folders]
    real_folder = cache(os.path.realpath)
    for file in files:
        inner = PurePosixPath(file.name).name if is_named else file.path.removeprefix(top)
        has_hidden_step = any(is_hidden(step, root) for step in PurePosixPath(file.path).parts)
        if has_hidden_step or (is_folder and _NOT_DATA.search(inner)):
            passed_over.append(inner)
        elif file.url:
            found.append(FoundFile(file, inner, is_folder, file.address, True))
        else:
            place, real = identify_file(file.path, real_folder)
            is_unlinked = real == os.path.normpath(os.path.join(real_folder(top), inner))
            found.append(FoundFile(file, inner, is_folder, place, is_unlinked))
    if not found:
        raise SamplingError(
            f"{source.where}.path: {redact_path(path)} matches no file. Check the pattern."
        )
    return found, passed_over
