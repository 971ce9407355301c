"""Find what a source's `path` means: files, a folder of them, a saved dataset or a Hub name."""

import math
import os
import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from itertools import islice
from pathlib import PurePosixPath
from typing import NamedTuple

from braceexpand import braceexpand

from lightning_sampling.config.load import FileOptions
from lightning_sampling.config.source import SourceConfig
from lightning_sampling.errors import SamplingError, join_names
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
    r"(^|/)(\.|_[^/]*/|_[^/.]*$|(readme|licen[sc]e)(\.txt)?$|dataset_infos?\.json$)|\.md$"
    r"|(^|/)(sample_?submission\.csv|dataset-metadata\.json)$",
    re.I,
)
MEDIA_SUFFIXES = ".jpg .jpeg .png .bmp .gif .webp .tif .tiff .wav .flac .mp3 .ogg .mp4".split()
_NOTICE = re.compile(
    r"\.(py|pyc|ipynb|sh|r|ya?ml|toml|cfg|ini|log|lock|pdf|html?|rst|docx?|bib|cff|svg|names|crc"
    r"|md5|sha\d*)$|(^|/)(thumbs\.db|makefile|(readme|licen[sc]e|notice|copying|citation|changelog"
    r"|version|requirements|(md5|sha\d*|b2|check)sums?)(\.\w+)?)$",
    re.I,
)
_SHARD_LIST = re.compile(r"(^|/)(sizes|index|info|meta(data)?|shard\w*|wids\w*|.*_stats)\.json$")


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
    is_file = PurePosixPath(path).suffix.lower() in SUFFIXES | SHARD_SUFFIXES
    if is_file or path.startswith(("http://", "https://")):
        return False

    def has(*names: str) -> bool:
        if _is_remote(path):
            return has_remote_files(source, path, list(names))
        return all(os.path.isfile(f"{to_absolute_path(path)}/{name}") for name in names)

    return has("state.json", "dataset_info.json") or has("dataset_dict.json")


def expand_braces(source: SourceConfig, paths: list[str]) -> list[str]:
    """Return the paths with their braces expanded as a shell would, as in `{a,b}-{08..10}.tar`.

    A path that exists as it is written keeps its braces. A Megatron prefix gets its `.bin`.
    """
    return [_complete_prefix(name) for path in paths for name in _expand_braces(source, path)]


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
    """Return the data files among those found, and add the names of notices to `unread`.

    Any other file of a folder that would go unread is an error.
    """
    companions = {
        replace_suffix(entry.file.path, entry.file.suffix, suffix)
        for entry in found
        for suffix in COMPANION_SUFFIXES.get(entry.file.suffix, ())
    }
    found = [entry for entry in found if entry.file.path not in companions]
    named = FileOptions.of(source.load, source.where).format
    shards = {_stem(entry) for entry in found if entry.file.suffix in SHARD_SUFFIXES}
    if named and not (shards and named == "webdataset"):
        return found
    tables = [entry for entry in found if entry.file.suffix in SUFFIXES]
    beside = [e for e in tables if shards and (named or _describes_shards(e, shards))]
    known = SHARD_SUFFIXES if shards and len(beside) == len(tables) else SUFFIXES
    others = [entry for entry in found if entry.is_in_folder and entry.file.suffix not in known]
    if len(others) == len(found):
        raise SamplingError(
            f"{source.where}.path: none of {join_names(e.relative_path for e in others)} has a "
            f"known extension ({join_names(SUFFIXES | SHARD_SUFFIXES, 30)}). Set load.format."
        )
    media = [entry for entry in others if entry.file.suffix in MEDIA_SUFFIXES]
    # A picture or two illustrate a dataset, but one for each table may be what the table labels.
    is_illustrated = {_stem(entry) for entry in media}.isdisjoint(map(_stem, tables))
    harmless = {entry.place for entry in (*beside, *(media if is_illustrated else ()))}
    if lost := [e.relative_path for e in others if not (is_notice(e) or e.place in harmless)]:
        raise SamplingError(
            f"{source.where}.path: would not read {join_names(lost, 6)}, which may hold data of "
            "another format than the rest. Pick the files with a glob, or set load.format to read "
            "them all alike."
        )
    unread += (entry.relative_path for entry in others)
    return [entry for entry in found if not entry.is_in_folder or entry.file.suffix in known]


def is_notice(entry: FoundFile) -> bool:
    """Return whether a file is code, documentation or a checksum, and so holds no rows."""
    return bool(_NOTICE.search(entry.relative_path))


def _stem(entry: FoundFile) -> str:
    return entry.relative_path.removesuffix(entry.file.suffix)


def _describes_shards(entry: FoundFile, shards: set[str]) -> bool:
    """Return whether a table is an index or a summary of tar shards, as their writers leave one."""
    is_twin = entry.file.suffix == ".parquet" and _stem(entry) in shards
    return is_twin or bool(_SHARD_LIST.search(entry.relative_path))


def drop_duplicate_files(
    found: list[FoundFile], unread: list[str], classes: Mapping[str, str] = {}
) -> list[FoundFile]:
    """Return each file once, preferably by its name without links. Add other names to `unread`.

    `classes` gives pictures' classes by path. A file that is linked into several is kept in each.
    """

    def key(entry: FoundFile) -> tuple[str, str | None]:
        return entry.place, classes.get(entry.file.path)

    kept: dict[tuple[str, str | None], FoundFile] = {}
    for entry in sorted(found, key=lambda entry: not entry.is_unlinked):
        if (first := kept.setdefault(key(entry), entry)) is not entry:
            unread.append(f"{entry.relative_path} (the same file as {first.relative_path})")
    return [entry for entry in found if kept[key(entry)] is entry]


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


def _complete_prefix(path: str) -> str:
    local = to_absolute_path(path)
    is_prefix = not (_is_remote(path) or os.path.exists(local)) and os.path.isfile(f"{local}.idx")
    return f"{path}.bin" if is_prefix and os.path.isfile(f"{local}.bin") else path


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
