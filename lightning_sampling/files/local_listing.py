"""List the files at a path on disk.

fsspec silently passes over linked folders and folders that it cannot read, and `os.walk` follows
links in circles, so this module walks the folders itself.
"""

import glob
import os
import re
from collections import deque
from collections.abc import Callable
from fnmatch import fnmatchcase
from pathlib import PurePosixPath
from typing import NamedTuple

from fsspec.utils import glob_translate

from lightning_sampling.config.source import SourceConfig
from lightning_sampling.errors import SamplingError
from lightning_sampling.files.data_file import DataFile, Listing


def to_absolute_path(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path.split("://")[-1])).replace(os.sep, "/")


def is_hidden(name: str, root: str) -> bool:
    """Return whether a name is hidden. As in a shell, a path that spells it out reveals it."""
    return name.startswith(".") and name not in root


def list_local(source: SourceConfig, path: str) -> Listing:
    """Return the files that a local file name, folder or glob pattern matches."""
    root = to_absolute_path(path)
    try:
        if is_folder := os.path.isdir(root):
            names, skipped = _walk(root, root, lambda steps: True, skipped_prefixes=("_",))
        elif os.path.lexists(root) or not glob.has_magic(path):
            names, skipped = [root], []
        else:
            # Brackets are far more often part of a name than a pattern, but both must work.
            names, skipped = _glob(root)
            if not names:
                names, skipped = _glob(root.replace("[", "[[]"))
        files = [DataFile.local(source.where, source.load, name) for name in sorted(names)]
    except ValueError as error:
        raise SamplingError(
            f"{source.where}.path: {path} is no pattern ({error}). Write it as folder/**/*.jsonl."
        ) from error
    except OSError as error:
        raise SamplingError(f"{source.where}.path: {_explain(path, error)}") from error
    return Listing(root, is_folder, files, skipped)


def _explain(path: str, error: OSError) -> str:
    name = error.filename
    if os.path.islink(name) and not isinstance(error, PermissionError):
        return f"{name} is a link to {os.readlink(name)}, which is not there. Mend or remove it."
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        start = "" if os.path.isabs(path) else f" from {os.getcwd()}"
        return f"{path} does not exist{start}. Check the spelling."
    return (
        f"{name} cannot be read ({error.strerror}), so its rows would be lost. Make it readable, "
        "or leave it out with a glob."
    )


def _glob(pattern: str) -> tuple[list[str], list[str]]:
    """Return the files that match a pattern, and the folders that were not entered."""
    steps = PurePosixPath(pattern).parts
    fixed = next(index for index, step in enumerate(steps) if glob.has_magic(step))
    top, wanted = PurePosixPath(*steps[:fixed]).as_posix(), steps[fixed:]

    def may_hold_matches(folder: tuple[str, ...]) -> bool:
        for name, step in zip(folder, wanted, strict=False):
            if "**" in step:
                return True
            if not fnmatchcase(name, step):
                return False
        return len(folder) < len(wanted)

    if not os.path.isdir(top):
        return [], []
    names, skipped = _walk(top, pattern, may_hold_matches)
    matches = re.compile(glob_translate(pattern)).match
    return [name for name in names if matches(name)], skipped


class _Folder(NamedTuple):
    path: str
    steps: tuple[str, ...]
    """The names of the folders from the top down to this one."""
    real_paths: tuple[str, ...]
    """The paths without links of the top and of each of those folders."""


def _walk(
    top: str,
    root: str,
    is_wanted: Callable[[tuple[str, ...]], bool],
    skipped_prefixes: tuple[str, ...] = (),
) -> tuple[list[str], list[str]]:
    """Return the files below `top`, and the wanted folders that were not entered.

    `root` is the path as the user gave it. Each link is followed once, and never upwards.
    """
    names, skipped, followed_links = [], [], set()
    folders = deque([_Folder(top.rstrip("/"), (), (os.path.realpath(top),))])
    while folders:
        folder, steps, real_paths = folders.popleft()
        with os.scandir(f"{folder}/") as scan:
            entries = sorted(scan, key=lambda entry: entry.name)
        for entry in entries:
            name = f"{folder}/{entry.name}"
            if not (os.path.isdir(name) if entry.is_symlink() else entry.is_dir()):
                # An editor's lock is a hidden link to nothing.
                if not is_hidden(entry.name, root) or os.path.exists(name):
                    names.append(name)
                continue
            if not is_wanted((*steps, entry.name)):
                continue
            place = os.path.join(real_paths[-1], entry.name)
            real = os.path.realpath(name) if entry.is_symlink() else place
            leads_up = any(f"{path}{os.sep}".startswith(f"{real}{os.sep}") for path in real_paths)
            is_skipped = is_hidden(entry.name, root) or entry.name.startswith(skipped_prefixes)
            if is_skipped or leads_up or place in followed_links or entry.name == "lost+found":
                skipped.append(f"{name}/")
                continue
            if entry.is_symlink():
                followed_links.add(place)
            folders.append(_Folder(name, (*steps, entry.name), (*real_paths, real)))
    return names, skipped


def identify_file(path: str, real_folder: Callable[[str], str]) -> tuple[str, str]:
    """Return a key that all names of one file share, and the file's path without links.

    `real_folder` is `os.path.realpath`, which a caller with many files should cache.
    """
    folder, name = os.path.split(path)
    real = (
        os.path.realpath(path) if os.path.islink(path) else os.path.join(real_folder(folder), name)
    )
    # Some network file systems make inodes up, so they are used only for hard links.
    stat = os.stat(real)
    return f"{stat.st_dev} {stat.st_ino}" if stat.st_nlink > 1 and stat.st_ino else real, real
